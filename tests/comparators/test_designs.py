"""Design options, invariances and edge cases, for every comparator."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.comparators.learners import Parametric

pytestmark = pytest.mark.filterwarnings("error")

LATE_ESTIMATORS = ["wald", "tsls", "kappa", "dml"]
ALL_ESTIMATORS = [*LATE_ESTIMATORS, "aipw", "ipw", "outcome_regression"]


def run_estimator(name, data, covariates=("a", "b"), **options):
    """Run the estimator `name`. The ATE estimators use z as the treatment."""
    roles = {"treatment": "w", "instrument": "z"} if name in LATE_ESTIMATORS else {"treatment": "z"}
    if name in ("ipw", "outcome_regression"):
        options = {"n_boot": 20} | options
    if name in ALL_ESTIMATORS[3:]:
        options = {"folds": 2} | options
    covariates = [] if name == "wald" else list(covariates)
    return getattr(ps, name)(data, outcome="y", **roles, covariates=covariates, **options)


def assert_estimates_equal(result, expected, scale=1.0, rel=1e-7):
    assert result.estimate / scale == pytest.approx(expected.estimate, rel=rel)
    assert result.std_error / scale == pytest.approx(expected.std_error, rel=rel)


@pytest.mark.parametrize("name", ALL_ESTIMATORS)
@pytest.mark.parametrize("discrete", [False, True])
def test_estimates_are_invariant_to_row_order_units_and_labels(make_trial, name, discrete):
    data = make_trial().assign(site=lambda d: (d.g % 3).map("s{}".format))
    if discrete:
        data = data.assign(y=data.y.round(), a=data.a.round(), v=1 + data.g % 2)
    fit = partial(run_estimator, name, covariates=["a", "b", "site"], weights="v", cluster="g")
    transformed_data = data.sample(frac=1, random_state=0).assign(
        y=lambda d: 1e-12 * (d.y + 7),
        a=lambda d: 1e9 * d.a - 3e9,
        b=lambda d: d.b / 7e5,
        v=lambda d: 1e6 * d.v,
        z=lambda d: d.z.map({0: "placebo", 1: "active"}),
        site=lambda d: d.site.map({"s0": "north", "s1": "east", "s2": "west"}),
    )
    assert_estimates_equal(fit(transformed_data, levels={"z": "active"}), fit(data), scale=1e-12)


@pytest.mark.parametrize("name", ALL_ESTIMATORS)
def test_outcomes_near_1e12_keep_precision(make_trial, name):
    data = make_trial().assign(y=lambda d: (d.y * 64).round() / 64)  # exact after the shift
    expected = run_estimator(name, data)
    assert_estimates_equal(run_estimator(name, data.assign(y=data.y * 1e12)), expected, scale=1e12)
    assert_estimates_equal(run_estimator(name, data.assign(y=data.y + 1e12)), expected, rel=1e-3)


@pytest.mark.parametrize("name", ALL_ESTIMATORS)
def test_missing_outcomes_are_dropped_or_raise(make_trial, name):
    data = make_trial(200)
    incomplete_data = data.assign(y=data.y.mask(data.index < 7))
    result = run_estimator(name, incomplete_data, missing="drop")
    assert_estimates_equal(result, run_estimator(name, data[7:]))
    assert result.n_obs == 193
    assert any("7" in note for note in result.notes)
    with pytest.raises(ValueError, match='missing="drop"'):
        run_estimator(name, incomplete_data, missing="model")


@pytest.mark.parametrize("name", ALL_ESTIMATORS)
@pytest.mark.parametrize("option", ["assignment_probability", "weights"])
def test_design_options_remove_selection_bias(name, option):
    """An unobserved confounder determines the effect size, and assignment or sampling."""
    rng, n = np.random.default_rng(0), 6000
    confounder = rng.random(n) < 0.5
    p = np.where(confounder, 0.9, 0.5) if option != "weights" else np.full(n, 0.5)
    z = rng.random(n) < p
    w = z & (rng.random(n) < 0.7) if name in LATE_ESTIMATORS else z
    y = 4 * confounder * w + 2 * confounder + rng.normal(size=n)
    data = pd.DataFrame({"y": y, "w": w, "z": z, "a": rng.random(n), "known": p})
    if option == "weights":
        data = data.assign(known=np.where(confounder, 4, 1))[~confounder | (rng.random(n) < 0.25)]
    adjusted, unadjusted = (
        run_estimator(name, data, ["a"], **{option: "known"}),
        run_estimator(name, data, ["a"]),
    )
    assert abs(adjusted.estimate - 2) < 3 * adjusted.std_error < abs(unadjusted.estimate - 2)


@pytest.mark.parametrize("name", ["wald", "tsls", "kappa", "dml"])
def test_coverage_when_clusters_are_assigned(name):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(50), 20)
    fast_learners = {
        f"{role}_learner": Parametric() for role in ("outcome", "treatment", "propensity")
    }
    covered = []
    for _ in range(200):
        z, a = rng.permutation(50)[g] % 2, rng.normal(size=1000)
        w = z * (rng.random(1000) < 0.7)
        y = w + 0.3 * a + rng.normal(0, 0.1**0.5, 50)[g] + rng.normal(0, 0.9**0.5, 1000)
        data = pd.DataFrame({"y": y, "w": w, "z": z, "a": a, "g": g})
        lower, upper = run_estimator(
            name, data, ["a"], cluster="g", **fast_learners if name == "dml" else {}
        ).interval()
        covered.append(lower < 1 < upper)
    assert np.mean(covered) >= 0.92


def make_edge_case(case, make_trial):
    """Return the data, its covariates, and the estimators that must raise ValueError."""
    data, rng, columns = make_trial(), np.random.default_rng(0), ["a", "b"]
    match case:
        case "30 rows":
            return make_trial(30), columns, []
        case "empty cell":
            return data[(data.z == 1) | (data.w == 0)], columns, []
        case "one-row cell":
            rare = data.query("z == 0 and w == 1")
            return data.drop(rare.index[1:]), columns, []
        case "one-row arm":
            return (
                pd.concat([data.query("z == w == 1"), data.query("z == w == 0")[:1]]),
                [],
                ALL_ESTIMATORS,
            )
        case "perfect compliance":
            return data.assign(w=data.z), columns, []
        case "no compliers":
            return pd.concat([data.assign(z=0), data.assign(z=1)]), [], LATE_ESTIMATORS
        case "separation":
            z = (data.a > 0).astype(int)
            return data.assign(z=z, w=z * data.w), columns, ALL_ESTIMATORS[2:]
        case "copied instrument":
            return data.assign(b=3.0 * data.z), columns, ALL_ESTIMATORS[1:]
        case "wide":
            noise = pd.DataFrame(rng.normal(size=(60, 80))).add_prefix("x")
            rejecting_estimators = ["tsls", "kappa", "ipw", "outcome_regression"]
            return make_trial(60).join(noise), [*columns, *noise], rejecting_estimators
        case "500 levels":
            data = make_trial(1500).assign(site=[f"s{i % 500}" for i in range(1500)])
            return data, [*columns, "site"], []
        case "outlier":
            return data.assign(y=data.y.mask(data.index == 3, 1e9)), columns, []
        case "covariate outlier":
            return data.assign(b=data.b.mask(data.index == 3, 10**9)), columns, ["kappa"]


EDGE_CASES = [
    *("30 rows", "empty cell", "one-row cell", "one-row arm", "perfect compliance"),
    *("no compliers", "separation", "copied instrument", "wide", "500 levels", "outlier"),
    "covariate outlier",
]


@pytest.mark.parametrize("name", ALL_ESTIMATORS)
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_give_valid_estimate_or_raise(make_trial, case, name):
    data, covariates, rejecting_estimators = make_edge_case(case, make_trial)
    if name in rejecting_estimators:
        error_pattern = "determine the|only 1 row|no compliers|covariate columns"
        with pytest.raises(ValueError, match=error_pattern):
            run_estimator(name, data, covariates)
        return
    result = run_estimator(name, data, covariates)
    assert np.isfinite(result.estimate)
    assert 0 < result.std_error < np.inf
    if case == "outlier" and name in ALL_ESTIMATORS[:5]:
        assert result.notes
    if case in ("30 rows", "wide", "500 levels", "outlier", "covariate outlier") and name != "wald":
        assert (
            abs(result.estimate - (2 if name in LATE_ESTIMATORS else 1.2)) < 3.5 * result.std_error
        )


def test_perfect_compliance_gives_infinite_first_stage_f(make_trial):
    data = make_trial().assign(w=lambda d: d.z)
    for result in (run_estimator("tsls", data), run_estimator("dml", data)):
        assert result.first_stage_f == np.inf
        assert result.anderson_rubin().intervals[0] == pytest.approx(result.interval())
    assert_estimates_equal(run_estimator("dml", data), run_estimator("aipw", data))


@pytest.mark.parametrize("name", LATE_ESTIMATORS)
def test_weak_instrument_warning_is_first_note(make_trial, name):
    assert "weak" in run_estimator(name, make_trial(compliers=0.05)).notes[0]
    assert not run_estimator(name, make_trial()).notes


@pytest.mark.parametrize("name", ALL_ESTIMATORS)
def test_one_dominant_weight_raises(make_trial, name):
    data = make_trial().assign(v=lambda d: d.v.mask(d.index == 3, 1e9))
    with pytest.raises(ValueError, match="only 1 row"):
        run_estimator(name, data, weights="v")


@pytest.mark.parametrize("name", LATE_ESTIMATORS)
def test_zero_standard_error_adds_note(make_trial, name):
    assert "fitted exactly" in run_estimator(name, make_trial().assign(y=lambda d: d.w)).notes[0]
