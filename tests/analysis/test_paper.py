"""The results table, quantiles, counts, and export formats."""

import pickle
import shutil
import subprocess

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pstrat as ps

ROLES = dict(treatment="w", instrument="z", covariates=["x"])
SAMPLER_OPTIONS = dict(random_seed=1, cores=1, progressbar=False)
SPECIAL_CHARACTERS = "=$5 & <b>50%_"


@pytest.fixture(scope="module")
def trial_data(simulate_data):
    rows = simulate_data(1500, seed=4, confounded=False)
    return rows.assign(**{SPECIAL_CHARACTERS: rows.noise.where(rows.index % 5 > 0)}).set_axis(
        rows.index % 700
    )


@pytest.fixture(scope="module")
def table(trial_data):
    return ps.results_table(
        trial_data,
        outcomes=["y", "passed", SPECIAL_CHARACTERS],
        **ROLES,
        index={"y": 1, SPECIAL_CHARACTERS: -1},
        **SAMPLER_OPTIONS,
    )


def test_each_row_matches_a_separate_analysis_of_its_outcome(table, trial_data):
    for name in ("y", "passed", SPECIAL_CHARACTERS):
        row, roles = table.loc[name], dict(outcome=name, **ROLES, missing="drop")
        tsls, fit = ps.tsls(trial_data, **roles), table.fits[name]
        assert_allclose(
            row[["tsls", "tsls_std_error", "p_value", "n_obs"]].tolist(),
            [tsls.estimate, tsls.std_error, tsls.p_value, tsls.n_obs],
        )
        assert row.itt == pytest.approx(ps.itt(trial_data, **roles).estimate)
        assert row.posterior == pytest.approx(fit.late.estimate)
        assert row.control_complier_mean == pytest.approx(
            fit.summary().estimate["compliers' mean, control"]
        )
    assert not table.disagree.any() and table.fits["y"].membership().index.equals(trial_data.index)
    assert (
        table.fits["y"].model.prepared_model.feature_map.propensity
        is table.fits["passed"].model.prepared_model.feature_map.propensity
    )
    assert (table.adjusted_p_value >= table.p_value).iloc[:3].all()
    assert pickle.loads(pickle.dumps(table)).fits["y"].late.estimate == table.posterior["y"]


def test_summary_index_averages_standard_scores(table, trial_data):
    control = trial_data[trial_data.z == 0]
    scores = [
        sign * (trial_data[name] - control[name].mean()) / control[name].std(ddof=0)
        for name, sign in [("y", 1), (SPECIAL_CHARACTERS, -1)]
    ]
    imputed = [score.fillna(score.groupby(trial_data.z).transform("mean")) for score in scores]
    expected = ps.tsls(trial_data.assign(index=np.mean(imputed, axis=0)), outcome="index", **ROLES)
    assert table.tsls["summary index"] == pytest.approx(expected.estimate)


def test_grouped_table_applies_design_options(trial_data):
    design = dict(cluster="school", weights="weight")
    table = ps.results_table(
        trial_data, outcomes=["y", "passed"], **ROLES, by="region", **design, **SAMPLER_OPTIONS
    )
    south = ps.tsls(trial_data[trial_data.region == "south"], outcome="y", **ROLES, **design)
    assert_allclose(
        table.loc[("y", "south"), ["tsls", "tsls_std_error"]].tolist(),
        [south.estimate, south.std_error],
    )
    assert_allclose(table.posterior["y"], table.fits["y"].effect("region").estimate)
    table.plot().figure.canvas.draw()


def test_row_is_flagged_when_tsls_is_biased():
    sample = ps.simulation.simulate("D", 3000, random_seed=1)
    assert ps.results_table(sample.data, outcomes=["y"], **ROLES, **SAMPLER_OPTIONS).disagree.item()


def test_invalid_outcome_is_rejected_before_sampling(trial_data, monkeypatch):
    monkeypatch.setattr(ps.Model, "_sample_posterior", None)
    with pytest.raises(ValueError, match="'region' holds text"):
        ps.results_table(trial_data, outcomes=["y", "region"], **ROLES)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="TeX is not installed")
def test_latex_compiles_without_overfull_boxes(table, continuous_fit, tmp_path):
    tables = [
        table.to_latex(errors="parentheses"),
        continuous_fit.summary().to_latex(),
        continuous_fit.effect("x").to_latex(),
    ]
    preamble = r"\documentclass{article}\usepackage[margin=2cm]{geometry}\usepackage{booktabs}"
    (tmp_path / "t.tex").write_text(
        "\n".join([preamble, r"\begin{document}", *tables, r"\end{document}"])
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout


def test_every_format_preserves_title_notes_and_labels(table, tmp_path):
    latex = table.to_latex(errors="parentheses")
    assert r"\caption{Effects of" in latex and "Romano" in latex and "std" not in latex
    assert f"({table.tsls_std_error['y']:.3f})" in latex and r"=\$5 \& " in latex
    assert "&lt;b&gt;50%" in table.to_html() and "Romano" in table.to_html()
    assert r"=\$5 &amp; &lt;b&gt;50%\_" in table.to_markdown()
    table.to_docx(tmp_path / "t.docx")
    document = docx.Document(tmp_path / "t.docx")
    assert (
        document.tables[0].cell(3, 0).text == SPECIAL_CHARACTERS
        and "Romano" in document.paragraphs[1].text
    )
    table.to_excel(tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert (sheet["A5"].value, sheet["A5"].data_type) == (SPECIAL_CHARACTERS, "s")
    assert sheet["E3"].value == pytest.approx(table.tsls["y"], rel=1e-12)


def test_labels_contain_no_internal_notation(fit_model, data):
    fit = fit_model(data.assign(old=1.0 * (data.noise > 0.5)), ["x", "old"], draws=20)
    assert fit.effect("old", contrasts=True).index.tolist() == ["(old = 1) minus (old = 0)"]
    assert not any("(" in label or "]" in label for label in fit.effect("x").index)
    assert not any("_z" in label for label in fit.check_fit().index)
    assert not fit.effect("x").plot().collections[0].get_paths()[0].vertices[2:].size


def test_jtpa_quantile_intervals_include_published_values(read_public_data, fit_model):
    roles = dict(outcome="earnings", treatment="training", instrument="assignmt")
    table = fit_model(read_public_data("jtpa").query("sex == 1"), [], **roles, draws=500).quantiles(
        [0.15, 0.25, 0.5, 0.75, 0.85], ci_prob=0.8
    )
    assert (table.lower < [282, 560, 1435, 2551, 4020]).all()
    assert (table.upper > [282, 560, 1435, 2551, 4020]).all()


def test_quantiles_of_skewed_outcome_are_recovered(fit_model, simulate_data, is_near_truth):
    rows, rng = simulate_data(5000, seed=5), np.random.default_rng(5)
    control_outcome = np.exp(
        rows.x + 0.8 * (rows.stratum == "always_taker") + 0.6 * rng.normal(size=5000)
    )
    table = fit_model(rows.assign(y=control_outcome * (1 + rows.w)), ["x"]).quantiles(
        [0.25, 0.5, 0.75]
    )
    truth = control_outcome[rows.stratum == "complier"].quantile([0.25, 0.5, 0.75]).values
    assert is_near_truth(table, truth, 0.08 * truth) and np.allclose(
        table.control, truth, rtol=0.08
    )


def test_ordinal_outcome_has_an_effect_per_category(fit_model, simulate_data, is_near_truth):
    rows, rng = simulate_data(4000, seed=6, confounded=False), np.random.default_rng(6)
    names, cut_points = ["poor", "fair", "good"], [-np.inf, 0, 1, np.inf]
    latent = rng.normal(size=4000) + 0.7 * rows.w - (rows.stratum == "never_taker")
    table = fit_model(rows.assign(y=pd.cut(latent, cut_points, labels=names)), []).distribution()
    assert table.index.tolist() == names
    assert is_near_truth(
        table, np.diff(stats.norm(0.7).cdf(cut_points) - stats.norm.cdf(cut_points)), 0.035
    )
    table.plot().figure.canvas.draw()


def test_counts_match_expanded_rows():
    rows = ps.datasets.vitamin_a()
    roles = dict(outcome="survived", treatment="received", instrument="assigned")
    counted = rows.value_counts().rename("people").reset_index()
    fits = (ps.Model(counted, **roles, counts="people"), ps.Model(rows, **roles))
    counted_fit, expanded_fit = (model.fit(100, 100, 2, **SAMPLER_OPTIONS) for model in fits)
    assert_allclose(counted_fit.late.draws, expanded_fit.late.draws, rtol=1e-6)
    for method in (ps.wald, ps.tsls, ps.kappa, ps.dml, ps.itt):
        assert method(counted, **roles, counts="people").std_error == pytest.approx(
            method(rows, **roles).std_error
        )
    with pytest.raises(ValueError, match="counts='people'"):
        ps.Model(counted, **roles, weights="people")
