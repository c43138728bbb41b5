"""Strata of an event after assignment: published figures, known truths, and invalid data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import pstrat as ps
from pstrat.simulation.deaths import FRAIL_SURVIVORS_OUTCOME_GAP

SAMPLER_OPTIONS = dict(draws=250, tune=150, chains=2, cores=1, random_seed=1, progressbar=False)
ARDSNET_ROLES = dict(outcome="y", treatment="assigned", intermediate="survived")
ROLES = dict(outcome="y", treatment="z", intermediate="s", covariates=["x"])


def simulate_intermediate_event(row_count=3000, seed=0):
    """Simulate outcomes for all rows. Effects: always 1 + x, if_treated 3 + x, never 0.5."""
    rng = np.random.default_rng(seed)
    x, u = rng.normal(size=row_count), rng.random(row_count)
    z = rng.random(row_count) < expit(0.5 * x)
    has_event_in_control, has_event_if_treated = u < expit(x - 0.3), u < expit(x + 1)
    s = has_event_in_control | (has_event_if_treated & z)
    y = np.where(s, 2 + z * (1 + x), 0.5 * z) + x + rng.normal(size=row_count)
    stratum = np.where(
        has_event_in_control, "always", np.where(has_event_if_treated, "if_treated", "never")
    )
    return pd.DataFrame(dict(y=y, z=1 * z, s=1 * s, x=x, stratum=stratum))


@pytest.fixture(scope="module")
def truncated_data():
    return simulate_intermediate_event().assign(y=lambda d: d.y.where(d.s == 1))


@pytest.fixture(scope="module")
def survivor_fit(truncated_data):
    return ps.Model(truncated_data, **ROLES).fit(**SAMPLER_OPTIONS)


def compute_survivor_effect(rows):
    return 1 + rows.x[rows.stratum == "always"].mean()


def test_ardsnet_counts_match_the_public_file(read_public_data):
    counts = (
        rows.value_counts(dropna=False).sort_index()
        for rows in (ps.datasets.ardsnet(), read_public_data("ardsnet"))
    )
    pd.testing.assert_series_equal(*counts)


def test_ardsnet_bounds_match_ding():
    data = ps.datasets.ardsnet()
    bounds = ps.bounds(data, **ARDSNET_ROLES)
    assert_allclose([bounds.lower, bounds.upper], [-0.176016, -0.018955], atol=5e-7)
    lower, upper = bounds.interval()
    assert lower < bounds.lower and 0 < upper < 0.06
    fit = ps.Model(data, **ARDSNET_ROLES).fit(**SAMPLER_OPTIONS)
    assert_allclose(fit.bounds().draws.mean(axis=0), [bounds.lower, bounds.upper], atol=1e-5)
    assert fit.summary().index[:2].tolist() == ["lower bound", "upper bound"]
    assert "principal ignorability" in repr(fit) and "Monotonicity" in repr(fit)
    assert fit.late.estimate == pytest.approx(54 / 322 - 59 / 277, abs=0.003)


def test_bounds_without_monotonicity_match_zhang_and_rubin():
    survival_rates, outcome_rates = np.array([277 / 429, 322 / 431]), np.array([59 / 277, 54 / 322])
    always_survivor_shares = (survival_rates.sum() - 1) / survival_rates
    lower_means, upper_means = (
        np.maximum(1 - (1 - outcome_rates) / always_survivor_shares, 0),
        np.minimum(outcome_rates / always_survivor_shares, 1),
    )
    bounds = ps.bounds(ps.datasets.ardsnet(), **ARDSNET_ROLES, monotonicity=False)
    assert_allclose(
        [bounds.lower, bounds.upper],
        [lower_means[1] - upper_means[0], upper_means[1] - lower_means[0]],
    )


def test_job_corps_matches_lee_bounds_and_converges(read_public_data):
    data = read_public_data("jobcorps_week208")
    roles = dict(outcome="log_wage", treatment="assigned", intermediate="employed")
    unadjusted = ps.bounds(data, **roles)
    assert_allclose([unadjusted.lower, unadjusted.upper], [-0.017006, 0.085488], atol=5e-7)
    model = ps.Model(data, **roles, covariates=list(data.columns[4:]), missing="model")
    fit = model.fit(random_seed=1, progressbar=False)
    assert fit.alerts == () and unadjusted.lower < fit.late.estimate < unadjusted.upper


def test_jobs_ii_matches_principal_score_weighting(read_public_data):
    data = read_public_data("jobs2").assign(comply=lambda d: d.comply * d.treat)
    roles = dict(outcome="job_seek", treatment="treat", intermediate="comply", method="weighting")
    roles["covariates"] = ["sex", "age", "marital", "nonwhite", "educ", "income"]
    actual = [
        ps.principal_score(data, **roles, stratum=stratum).estimate
        for stratum in ("if_treated", "never")
    ]
    assert_allclose(actual, [0.092889, 0.024089], atol=5e-7)


def test_survivor_effect_is_recovered(survivor_fit, truncated_data, is_near_truth):
    table = survivor_fit.compare()
    assert is_near_truth(
        table.loc[["Posterior", "Multiply robust"]], compute_survivor_effect(truncated_data), 0.1
    )
    assert {"Naive difference", "Principal-score weighting"} <= set(table.index)
    group_effects = truncated_data.groupby(truncated_data.x > 0).apply(compute_survivor_effect)
    assert is_near_truth(survivor_fit.effect("x", bins=[-9, 0, 9]), group_effects.values, 0.15)
    shares = truncated_data.stratum.value_counts(normalize=True).reindex(
        survivor_fit.model.strata, fill_value=0
    )
    assert is_near_truth(survivor_fit.summary().filter(like="share", axis=0), shares.values, 0.02)


def test_covariates_tighten_the_bounds(truncated_data):
    bounds = ps.bounds(truncated_data, **ROLES)
    assert (
        bounds.plain.lower
        < bounds.lower
        < compute_survivor_effect(truncated_data)
        < bounds.upper
        < bounds.plain.upper
    )


def test_survivor_fit_supports_ratios_profile_predict_report_and_save(
    survivor_fit, truncated_data, tmp_path
):
    assert survivor_fit.effect(scale="ratio").lower.item() > 1
    assert survivor_fit.profile().loc["x", "always"] > survivor_fit.profile().loc["x", "never"]
    assert survivor_fit.predict(pd.DataFrame({"x": [1.0]})).effect.mean() == pytest.approx(
        2, abs=0.3
    )
    survivor_fit.report(tmp_path / "report.html")
    assert "is left out" not in (tmp_path / "report.html").read_text()
    survivor_fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").summary().equals(survivor_fit.summary())
    with pytest.raises(ValueError, match="does not exist"):
        survivor_fit.effect(stratum="if_treated")
    with pytest.raises(ValueError, match="instrument"):
        survivor_fit.instrument_strength()


def test_each_stratum_has_an_effect_if_the_outcome_exists_for_all(is_near_truth):
    rows = simulate_intermediate_event()
    fit, means = ps.Model(rows, **ROLES).fit(**SAMPLER_OPTIONS), rows.groupby("stratum").x.mean()
    for name, truth in dict(
        always=1 + means.always, if_treated=3 + means.if_treated, never=0.5
    ).items():
        assert is_near_truth(fit.effect(stratum=name), truth, 0.15)
        assert is_near_truth(ps.principal_score(rows, **ROLES, stratum=name), truth, 0.15)


def test_monotonicity_direction_is_inferred_from_data(truncated_data, is_near_truth):
    fit = ps.Model(truncated_data.assign(z=1 - truncated_data.z), **ROLES).fit(**SAMPLER_OPTIONS)
    assert "if_control" in fit.model.strata and is_near_truth(
        fit.late, -compute_survivor_effect(truncated_data), 0.1
    )


def test_sensitivity_at_the_true_gap_recovers_the_truth(is_near_truth):
    sample = ps.simulation.simulate("frail_survivors", 4000, random_seed=1)
    fit = ps.Model(sample.data, **sample.roles).fit(**SAMPLER_OPTIONS)
    assert not is_near_truth(fit.late, sample.late, np.inf)
    assert is_near_truth(fit.sensitivity(outcome_gap=FRAIL_SURVIVORS_OUTCOME_GAP), sample.late, 0.5)
    lower, upper = fit.bounds().interval()
    assert lower < sample.late < upper
    tipping_point = fit.sensitivity().attrs["tipping_point"]
    assert fit.sensitivity(outcome_gap=tipping_point).lower.item() == pytest.approx(0, abs=0.02)


def test_bounds_widen_with_defier_share(survivor_fit):
    table = survivor_fit.sensitivity(defier_share=True)
    assert table.lower_bound.is_monotonic_decreasing and table.upper_bound.is_monotonic_increasing
    assert table.lower_bound.iloc[0] == pytest.approx(survivor_fit.bounds().lower)
    tipping_point_table = survivor_fit.sensitivity(defier_share=table.attrs["tipping_point"])
    assert tipping_point_table.lower.item() == pytest.approx(0, abs=0.01)
    table.plot().figure.canvas.draw()


@pytest.mark.parametrize("design", ["missing", "weights", "cluster", "blocks", "censored"])
def test_design_options_recover_survivor_effect(truncated_data, design, is_near_truth):
    rng, rows, options = np.random.default_rng(1), truncated_data.copy(), {}
    if design == "missing":
        rows.loc[rng.random(len(rows)) < 0.6 * rows.z * (rows.x > 0), "y"] = np.nan
        options = dict(missing="model")
    elif design == "weights":
        rows = rows.assign(v=np.where(rows.x > 0, 2.5, 1))[(rows.x <= 0) | (rng.random(3000) < 0.4)]
        options = dict(weights="v")
    elif design == "censored":
        time, censoring_time = rows.y + 9, rng.uniform(8, 40, len(rows))
        rows = rows.assign(
            y=np.minimum(time, censoring_time), observed=(time <= censoring_time).where(rows.s == 1)
        )
        options = dict(event="observed", horizon=17)
    else:
        rows["site"], options = rng.integers(50, size=len(rows)), {design: "site"}
    fit = ps.Model(rows, **ROLES, **options).fit(**SAMPLER_OPTIONS)
    assert is_near_truth(
        fit.compare().loc[["Posterior", "Multiply robust"]],
        compute_survivor_effect(truncated_data),
        0.16,
    )
    assert fit.bounds().lower < compute_survivor_effect(truncated_data) < fit.bounds().upper


@pytest.mark.parametrize(
    ("modify_data", "options", "message"),
    [
        (lambda d: d.assign(s=1 - d.s), {}, "reversed"),
        (lambda d: d.assign(s=1, y=d.x), {}, "'s' is constant"),
        (lambda d: d, dict(principal_ignorability=False), "family"),
    ],
)
def test_invalid_intermediate_data_are_rejected(truncated_data, modify_data, options, message):
    with pytest.raises(ValueError, match=message):
        ps.Model(modify_data(truncated_data), **ROLES, **options)


def test_instrument_model_suggests_intermediate_for_truncated_outcomes(truncated_data):
    with pytest.raises(ValueError, match="intermediate="):
        ps.Model(
            truncated_data.assign(w=truncated_data.z), outcome="y", treatment="w", instrument="z"
        )


def test_principal_ignorability_can_replace_exclusion(is_near_truth):
    rows = simulate_intermediate_event().rename(columns={"s": "w"})
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=["x"])
    fit = ps.Model(rows, **roles, principal_ignorability=True).fit(**SAMPLER_OPTIONS)
    assert is_near_truth(fit.late, 3 + rows.x[rows.stratum == "if_treated"].mean(), 0.15)
    assert is_near_truth(fit.effect(stratum="never_taker"), 0.5, 0.15)
