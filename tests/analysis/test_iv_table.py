"""The numbers, options and exports of `ps.tabulate_iv`."""

import pickle
from io import BytesIO

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import pstrat as ps

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}
SPECIFICATIONS = {
    "plain": {},
    "adjusted": {"covariates": ["x"], "blocks": "site", "cluster": "village"},
    "two": {"instrument": ["z", "u"]},
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, u, error, noise = rng.normal(size=(4, 600))
    z = rng.integers(2, size=600)
    w = (1.5 * z + 0.4 * u + error > 0.8) * 1
    columns = {"y": w + x + error + noise, "w": w, "z": z, "x": x, "u": u}
    return pd.DataFrame(columns).assign(site=np.arange(600) % 4, village=np.arange(600) // 10)


def build_table(data, specifications=SPECIFICATIONS, **options):
    return ps.tabulate_iv(data, specifications, **ROLES | {"posterior": False} | options)


def test_rows_match_statsmodels_and_tsls(data):
    table = build_table(data)
    for row, response, regressors in [
        ("OLS", "y", ["w"]),
        ("First stage: z", "w", ["z", "u"]),
        ("First stage: u", "w", ["u", "z"]),
        ("Reduced form: u", "y", ["u", "z"]),
    ]:
        fit = sm.OLS(data[response], sm.add_constant(data[regressors])).fit(cov_type="HC2")
        expected = fit.params[regressors[0]], fit.bse[regressors[0]]
        assert_allclose(table.loc[[row, f"{row} std. error"], "two"], expected)
    tsls = ps.tsls(data, **ROLES, **SPECIFICATIONS["adjusted"])
    rows = [
        "2SLS",
        "2SLS std. error",
        "Effective F",
        "Anderson-Rubin lower",
        "Anderson-Rubin upper",
    ]
    expected = tsls.estimate, tsls.std_error, tsls.effective_f, *tsls.anderson_rubin().intervals[0]
    column = table["adjusted"]
    assert_allclose(column[rows], expected)
    assert column["Reduced form: z"] / column["First stage: z"] == pytest.approx(tsls.estimate)
    assert column[["Clusters: village", "Fixed effects: site", "N"]].tolist() == [60, 1, 600]


def test_posterior_is_the_fits_and_a_refusal_is_a_note(data):
    specifications = [{"strata_model": ps.GLM(), "outcome_model": ps.GLM()}, {"instrument": "u"}]
    table = build_table(data, specifications, posterior=True, random_seed=1, progressbar=False)
    late = table.results["(1)"].fit.late
    posterior = table.loc[["Posterior", "Posterior std. error"]]
    assert posterior["(1)"].tolist() == [late.estimate, late.std_error]
    assert posterior["(2)"].isna().all()
    assert any(note.startswith("(2): There is no posterior.") for note in table.notes)
    assert len(table.plot().get_legend().get_texts()) == 3


def test_stars_follow_the_p_values(data):
    assert "*" not in repr(build_table(data))
    result = ps.tsls(data, **ROLES)
    levels = [result.p_value / 2, 2 * result.p_value, 3 * result.p_value]
    lines = repr(build_table(data, [{}], stars=levels)).splitlines()
    index = next(index for index, line in enumerate(lines) if line.startswith("2SLS"))
    assert lines[index].split() == ["2SLS", f"{result.estimate:.3f}**"]
    assert lines[index + 1].split() == [f"({result.std_error:.3f})"]


@pytest.mark.parametrize("export", ["to_latex", "to_html", "to_markdown", "__repr__"])
def test_renaming_keeps_the_formatting(data, export):
    table = build_table(data, stars=True)
    expected = getattr(table, export)().replace("2SLS", "TSLS").replace("plain", "basic")
    renamed = table.rename(index={"2SLS": "TSLS"}, columns={"plain": "basic"})
    labelled = build_table(data, stars=True, labels={"2SLS": "TSLS", "plain": "basic"})
    assert getattr(labelled, export)() == expected
    assert getattr(renamed, export)().replace("plain", "basic") == expected
    assert "2SLS" in table.index


def test_edited_values_are_printed(data):
    table = pickle.loads(pickle.dumps(build_table(data)))
    table.loc["2SLS", "plain"] = 123.0
    assert "123" in repr(table)


def test_user_text_stays_text(data, tmp_path):
    text = "=1+1 <b>50% & $x_1$ *"
    table = build_table(data, {text: {}, "estimate": {}}, labels={"y": text, "OLS": text})
    assert table.to_html().count("=1+1 &lt;b&gt;50% &amp; $x_1$ *") == 3
    assert table.to_latex().count(r"\$x\_1\$") == 3
    assert table.to_markdown().count(r"\$x\_1\$ \*") == 3
    table.to_excel(workbook := BytesIO())
    sheet = openpyxl.load_workbook(workbook).active
    assert [(sheet[c].value, sheet[c].data_type) for c in ("B2", "A3")] == [(text, "s")] * 2
    assert (sheet["C2"].value, sheet["B4"].value) == ("estimate", pytest.approx(table.iloc[1, 0]))
    table.to_docx(tmp_path / "table.docx")
    assert docx.Document(tmp_path / "table.docx").tables[0].cell(1, 0).text == text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"specifications": {"covariates": ["x"]}}, TypeError, "list or dict of dicts"),
        ({"specifications": [{"covariate": ["x"]}]}, TypeError, r"unknown arguments \['covariate"),
        ({"specifications": [{"instrument": None}]}, TypeError, r"lacks \['instrument'\]"),
        ({"specifications": [{}, {"outcome": "q"}]}, ValueError, r"specification '\(2\)'.*'q'"),
        ({"stars": [5]}, ValueError, r"stars must .*\[5\]"),
        ({"labels": ["y"]}, TypeError, "labels must be a dict"),
        ({"labels": {"plain": "two"}}, ValueError, "the same name"),
    ],
)
def test_invalid_arguments_are_named(data, options, error, message):
    with pytest.raises(error, match=message):
        build_table(data, **options)
