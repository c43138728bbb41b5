"""Monotonicity whose direction varies with the covariates, is prespecified, or is relaxed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import pstrat as ps
from pstrat.estimands.odds_ratio_sensitivity import compute_joint_probability
from pstrat.estimands.trimming_thresholds import find_upper_thresholds

SAMPLER_OPTIONS = dict(draws=150, tune=100, chains=2, cores=1, random_seed=1, progressbar=False)
ROLES = dict(outcome="y", treatment="z", intermediate="s")
#: By the covariate x: (the event's rate, the mean outcome with the event) in each arm.
CELLS = {0: [(0.8, 0.0), (0.4, 1.0)], 1: [(0.3, 2.0), (0.9, 5.0)]}
ROW_COUNTS = {0: 400, 1: 600}


def build_exact_table(cells=CELLS):
    """Rows whose rates and means are exactly those of `cells`. Outcomes are uniform, of width 2."""
    frames = []
    for x, arms in cells.items():
        for z, (rate, mean) in enumerate(arms):
            event_count, y = round(rate * ROW_COUNTS[x]), np.full(ROW_COUNTS[x], np.nan)
            y[:event_count] = mean - 1 + (2 * np.arange(event_count) + 1) / event_count
            frames.append(pd.DataFrame(dict(x=x, z=z, s=1 * ~np.isnan(y), y=y)))
    return pd.concat(frames, ignore_index=True)


def compute_exact_effect(compute_share):
    weights = [ROW_COUNTS[x] * compute_share(c[0], t[0]) for x, (c, t) in CELLS.items()]
    return np.average([t[1] - c[1] for c, t in CELLS.values()], weights=weights)


#: Keeping a fraction f of a uniform outcome of width 2 moves its mean by at most 1 - f.
EXACT_BOUNDS = compute_exact_effect(min) + np.array([-1, 1]) * (160 / 2 + 180 * 2 / 3) / 340


@pytest.fixture(scope="module")
def two_way_fit():
    return ps.Model(build_exact_table(), **ROLES, covariates=["x"]).fit(**SAMPLER_OPTIONS)


def test_estimate_and_shares_follow_each_direction(two_way_fit):
    summary = two_way_fit.summary()["estimate"]
    assert summary["effect in always"] == pytest.approx(compute_exact_effect(min), abs=0.005)
    assert_allclose(summary.filter(like="share"), [0.14, 0.36, 0.34, 0.16], atol=0.002)
    assert "raises 's' in 60% of rows and lowers it in 40%" in " ".join(two_way_fit.summary().notes)


def test_bounds_match_the_generalised_lee_bounds(two_way_fit):
    for bounds in two_way_fit.bounds(), ps.bounds(build_exact_table(), **ROLES, covariates=["x"]):
        assert_allclose([bounds.lower, bounds.upper], EXACT_BOUNDS, atol=0.02)
        assert bounds.increasing_share == pytest.approx(0.6, abs=0.001)


def test_other_outputs_use_the_same_directions(two_way_fit):
    probabilities = two_way_fit.predict(pd.DataFrame({"x": [0, 1]}))["stratum_probability"]
    expected = [[0.2, 0, 0.4, 0.4], [0.1, 0.6, 0.3, 0]]
    assert_allclose(probabilities.mean(["chain", "draw"]), expected, atol=0.02)
    assert two_way_fit.profile().loc["x", "always"] == pytest.approx(180 / 340, abs=0.005)
    comparison = two_way_fit.compare()["estimate"].drop("Naive difference")
    assert_allclose(comparison, compute_exact_effect(min), atol=0.02)


def test_outcome_gap_has_one_sign_in_both_directions(two_way_fit):
    # The others are 1/2 of the control cell at x = 0, and 2/3 of the treated cell at x = 1.
    slope = np.diff(two_way_fit.sensitivity(outcome_gap=[0, 1])["estimate"]).item()
    assert slope == pytest.approx((160 / 2 - 180 * 2 / 3) / 340, abs=0.005)


def test_saved_fit_keeps_its_assumption(two_way_fit, tmp_path):
    two_way_fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").summary().equals(two_way_fit.summary())


@pytest.mark.parametrize("name", ["format_2_deaths", "format_4_deaths"])
def test_earlier_formats_keep_their_one_direction(name):
    model = ps.load(Path(__file__).parent / "saved" / f"{name}.nc").model
    assert len(model.strata) == 3 and model.variant().strata == model.strata
    assert model.model_arguments.arguments["monotonicity"] == "increasing"


@pytest.mark.parametrize("odds_ratio", [1e-6, 0.2, 1, 7, 1e6])
def test_joint_probability_has_the_odds_ratio_and_its_derivatives(odds_ratio):
    first, second = np.random.default_rng(0).uniform(0.05, 0.95, (2, 50))
    joint, derivatives = compute_joint_probability(first, second, odds_ratio)
    ratio = joint * (1 - first - second + joint) / ((first - joint) * (second - joint))
    assert_allclose(ratio, odds_ratio, rtol=1e-3)
    for derivative, step in zip(derivatives, 1e-5 * np.eye(2), strict=True):
        shifted, _ = compute_joint_probability(first + step[0], second + step[1], odds_ratio)
        assert_allclose(derivative, (shifted - joint) / 1e-5, atol=2e-3)


def test_odds_ratio_sensitivity_matches_closed_forms(two_way_fit):
    table = two_way_fit.sensitivity(odds_ratio=[1e-6, 1, np.inf])
    shares = lambda a, b: a + b - 1, lambda a, b: a * b, min
    assert_allclose(table["estimate"], list(map(compute_exact_effect, shares)), atol=0.005)
    assert table.loc[np.inf, "estimate"] == pytest.approx(two_way_fit.late.estimate)
    assert table.attrs["tipping_point"] is None


def test_odds_ratio_tipping_point_puts_an_endpoint_at_zero():
    # The effects are -1 and 1.3, and a lower odds ratio moves weight to the first.
    cells = {0: [(0.9, 1.0), (0.8, 0.0)], 1: [(0.5, 0.0), (0.6, 1.3)]}
    fit = ps.Model(build_exact_table(cells), **ROLES, covariates=["x"]).fit(**SAMPLER_OPTIONS)
    table = fit.sensitivity(odds_ratio=True)
    tipping_point = table.attrs["tipping_point"]
    assert (table["lower"][table.index > tipping_point] > 0).all()
    assert fit.sensitivity(odds_ratio=tipping_point)["lower"].item() == pytest.approx(0, abs=1e-3)
    assert table.plot().get_xscale() == "log"


@pytest.mark.parametrize("value", [0, -1, np.nan, [], [[1, 2]], 1e9, False])
def test_invalid_odds_ratios_are_rejected(two_way_fit, value):
    with pytest.raises(ValueError, match="odds_ratio must be"):
        two_way_fit.sensitivity(odds_ratio=value)


def test_a_reversal_in_a_subgroup_refutes_a_prespecified_direction():
    model = ps.Model(build_exact_table(), **ROLES, covariates=["x"], monotonicity="increasing")
    fit = model.fit(**SAMPLER_OPTIONS)
    assert model.strata == ("never", "if_treated", "always")
    assert "refute monotonicity='increasing': where x <= 0, 'z' lowers" in fit.alerts[0]
    with pytest.raises(ValueError, match="needs each row's direction"):
        fit.bounds(monotonicity="conditional")


def test_prespecified_direction_is_honoured_against_the_data():
    data, roles = ps.datasets.ardsnet(), dict(outcome="y", treatment="assigned")
    bounds = ps.bounds(data, **roles, intermediate="survived", monotonicity="decreasing")
    assert bounds.lower == bounds.upper == pytest.approx(54 / 322 - 59 / 277)
    assert "refute monotonicity='decreasing': overall" in bounds.notes[1]
    consistent = ps.bounds(data, **roles, intermediate="survived", monotonicity="increasing")
    assert consistent.lower == pytest.approx(-0.176016, abs=1e-6) and len(consistent.notes) == 1


def test_prespecified_direction_allows_a_nonsignificant_reversal():
    data = build_exact_table({0: [(0.7, 0.0), (0.68, 1.0)]})
    fit = ps.Model(data, **ROLES, monotonicity="increasing").fit(**SAMPLER_OPTIONS)
    assert fit.late.estimate == pytest.approx(1, abs=0.005)
    assert fit.bounds().lower <= fit.late.estimate <= fit.bounds().upper
    assert not any("refute" in alert for alert in fit.alerts)


def test_stratum_of_an_absent_direction_is_refused():
    data = build_exact_table({0: [(0.5, 0.0), (0.8, 1.0)], 1: [(0.3, 2.0), (0.9, 5.0)]})
    data["y"] = data["y"].fillna(pd.Series(np.sin(data.index)))
    fit = ps.Model(data, **ROLES, covariates=["x"]).fit(**SAMPLER_OPTIONS)
    # An empty stratum's interval allows for about one row.
    share = fit.summary().loc["share of if_control"]
    assert share["lower"] == 0 and 1 < share["upper"] * len(data) < 3
    assert list(fit.profile()) == ["never", "if_treated", "always", "all"]
    for method in fit.effect, fit.bounds, fit.sensitivity, fit.quantiles, fit.compare:
        with pytest.raises(ValueError, match="nobody in stratum='if_control'"):
            method(stratum="if_control")
    with pytest.raises(ValueError, match="nobody in stratum='if_control'"):
        ps.principal_score(data, **ROLES, covariates=["x"], stratum="if_control")


def test_stratum_of_the_minority_direction_has_an_effect():
    data = build_exact_table()
    data["y"] = data["y"].fillna(pd.Series(np.sin(data.index)))
    fit = ps.Model(data, **ROLES, covariates=["x"]).fit(**SAMPLER_OPTIONS)
    # Its members have x = 0, where both of its cells have a mean outcome of 0.
    assert fit.effect(stratum="if_control")["estimate"].item() == pytest.approx(0, abs=0.02)
    # "never" is 1/3 of its treated cell, and "always" is 1/2 of its control cell.
    table = fit.sensitivity(outcome_gap=[1], stratum="if_control")
    assert table["estimate"].item() == pytest.approx(-1 / 3 - 1 / 2, abs=0.03)


def test_share_of_always_is_unbiased_where_survival_is_equal():
    """The mean error has a standard error of 0.003. In-sample directions would make it -0.028."""
    errors = []
    for seed in range(16):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(rng.normal(size=(400, 5)), columns=[*"abcd", "y"])
        data = data.assign(z=np.arange(400) % 2, s=1 * (rng.random(400) < 0.6))
        components = dict(strata_model=ps.GLM(), outcome_model=ps.GLM(covariates=[]))
        model = ps.Model(data, **ROLES, covariates=[*"abcd"], **components)
        share = model.fit(**SAMPLER_OPTIONS).summary().loc["share of always", "estimate"]
        errors.append(share - data["s"].mean())
    assert abs(np.mean(errors)) < 0.012


def test_small_trial_has_stable_bounds_that_contain_the_estimate():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(172, 2)), columns=["a", "b"]).assign(z=np.arange(172) % 2)
    data["s"] = 1 * (rng.random(172) < expit(0.8 + data["a"]))
    data["y"] = (data["b"] + rng.gamma(2, size=172)).where(data["s"] == 1)
    model, intervals = ps.Model(data, **ROLES, covariates=["a", "b"]), []
    for seed in range(3):
        fit = model.fit(**SAMPLER_OPTIONS | dict(draws=1000, random_seed=seed))
        bounds = fit.bounds()
        assert bounds.lower - 1e-9 <= fit.late.estimate <= bounds.upper + 1e-9
        intervals.append(bounds.interval())
    assert np.std(intervals, axis=0, ddof=1).max() < 0.1 * bounds.lower_std_error


def test_bound_just_at_the_outcome_limit_has_a_standard_error():
    # "always" is at least 2/3 of each arm's survivors, and 68% of them have the extreme outcome.
    counts = [(0, 0, np.nan, 50), (0, 1, 0, 102), (0, 1, 1, 48)]
    counts += [(1, 0, np.nan, 50), (1, 1, 1, 102), (1, 1, 0, 48)]
    data = pd.DataFrame(counts, columns=["z", "s", "y", "n"])
    bounds = ps.bounds(data, **ROLES, counts="n", monotonicity=False)
    assert bounds.upper == pytest.approx(1) and 0.03 < bounds.upper_std_error < 0.2


def test_smoothed_thresholds_are_continuous_for_a_binary_outcome():
    outcomes, fractions = np.arange(1000) % 2 * 1.0, np.linspace(0.2, 0.8, 1000)
    thresholds = find_upper_thresholds(outcomes, np.ones(1000), fractions, fraction_error=0.03)
    assert_allclose(thresholds[[0, -1]], [1, 0], atol=1e-9)
    assert np.abs(np.diff(thresholds)).max() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(monotonicity="up"), "monotonicity must be"),
        (dict(monotonicity=False), "monotonicity must be"),
        (dict(monotonicity="decreasing", strata=["never", "if_treated", "always"]), "nobody is in"),
        (dict(monotonicity="increasing", intermediate=None, instrument="x"), "needs intermediate="),
    ],
)
def test_invalid_monotonicity_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        ps.Model(build_exact_table(), **ROLES | options)
