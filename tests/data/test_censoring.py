"""Doubly robust pseudo-values, against product-limit estimators and known hazards."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

from pstrat.data import censoring
from pstrat.data.censoring import CensoringModel
from pstrat.data.validation import prepare_study

HORIZON = 2.0


def build_study(times, censoring_times, causes=1, columns=None, **roles):
    data = pd.DataFrame(columns).assign(
        time=np.minimum(times, censoring_times),
        status=causes * (times <= censoring_times),
        z=np.arange(len(times)) % 2,
    )
    return prepare_study(
        data, outcome="time", treatment=None, instrument="z", event="status", **roles
    )


@pytest.fixture(scope="module", params=["continuous", "tied"])
def competing_study(request):
    rng = np.random.default_rng(0)
    times = rng.exponential([[2], [3]], (2, 400))
    times = np.floor(2 * times) / 2 if request.param == "tied" else times
    return build_study(*times, rng.integers(1, 3, 400), cause=1)


def test_mean_and_variance_are_kaplan_meier_and_greenwood(competing_study):
    study = competing_study
    rows = study.arm == 1
    values = CensoringModel(study).compute_pseudo_values(lambda times: times > HORIZON)[rows]
    curve = SurvfuncRight(study.outcome[rows], study.event[rows] > 0)
    index = np.searchsorted(curve.surv_times, HORIZON, side="right") - 1
    assert values.mean() == pytest.approx(curve.surv_prob[index])
    assert values.std() / np.sqrt(len(values)) == pytest.approx(curve.surv_prob_se[index])


@pytest.mark.filterwarnings("ignore::RuntimeWarning:statsmodels")  # Its variance at the last time.
@pytest.mark.parametrize("cause", [1, 2])
def test_mean_incidence_is_aalen_johansen(competing_study, cause):
    study = competing_study
    rows = study.arm == 0
    values = CensoringModel(study).compute_pseudo_values(lambda times: times <= HORIZON, cause)
    curves = CumIncidenceRight(study.outcome[rows], study.event[rows])
    index = np.searchsorted(curves.times, HORIZON, side="right") - 1
    assert values[rows].mean() == pytest.approx(curves.cinc[cause - 1][index])


def simulate_dependent_censoring(kind, row_count=6000):
    """One unnamed risk factor raises the hazards of both the event and censoring."""
    rng = np.random.default_rng(1)
    x, site = rng.standard_normal((row_count, 3)), rng.integers(60, size=row_count)
    is_at_risk = {
        "interval": np.abs(x[:, 0]) < 0.7,
        "interaction": (x[:, 0] > 0) & (x[:, 1] > 0),
        "few blocks": site % 6 < 3,
        "many levels": site % 2 == 0,
    }[kind]
    times = rng.exponential(np.where(is_at_risk, 0.8, 5))
    censoring_times = rng.exponential(np.where(is_at_risk, 1, 20))
    columns = dict(zip("abc", x.T, strict=True)) | {"site": site.astype(str), "block": site % 6}
    roles = {
        "few blocks": {"blocks": "block"},
        "many levels": {"covariates": "C(site)"},
    }.get(kind, {"covariates": list("abc")})
    return build_study(times, censoring_times, columns=columns, **roles), times


def compute_error(study, times):
    """Return the error of the mean restricted time, in standard errors due to censoring."""
    errors = CensoringModel(study).compute_restricted_outcomes(HORIZON) - times.clip(0, HORIZON)
    return errors.mean() / errors.std() * np.sqrt(len(errors))


@pytest.mark.parametrize("kind", ["interval", "interaction", "few blocks", "many levels"])
def test_dependent_censoring_leaves_no_bias(kind):
    assert abs(compute_error(*simulate_dependent_censoring(kind))) < 3


@pytest.mark.parametrize("ignored_exit_codes", [{0}, {1}, {0, 1}])
def test_one_correct_hazard_model_suffices(monkeypatch, ignored_exit_codes):
    fit_hazards, exit_codes = censoring.fit_relative_hazards, iter(range(2))

    def fit_some_hazards(data, *arguments):
        is_ignored = next(exit_codes) in ignored_exit_codes
        return np.ones(data.counts.shape) if is_ignored else fit_hazards(data, *arguments)

    monkeypatch.setattr(censoring, "fit_relative_hazards", fit_some_hazards)
    error = compute_error(*simulate_dependent_censoring("few blocks"))
    assert error > 6 if len(ignored_exit_codes) == 2 else abs(error) < 3


def test_without_censoring_pseudo_values_are_the_outcomes():
    rng = np.random.default_rng(2)
    x, causes = rng.standard_normal(500), rng.integers(1, 3, 500)
    times = rng.exponential(np.exp(x))
    study = build_study(times, HORIZON, causes, {"x": x}, covariates=["x"], cause=2)
    expected = (causes == 2) * (HORIZON - times).clip(0)
    actual = CensoringModel(study).compute_restricted_outcomes(HORIZON)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_pseudo_values_do_not_depend_on_the_row_order():
    study, _ = simulate_dependent_censoring("interval", 600)
    reversed_study = prepare_study(study.table[::-1], **study.roles)
    first, second = (
        CensoringModel(s).compute_restricted_outcomes(HORIZON) for s in (study, reversed_study)
    )
    np.testing.assert_allclose(first, second[::-1], atol=1e-8)


def test_drawn_censoring_times_follow_each_block():
    study, _ = simulate_dependent_censoring("few blocks")
    draws = CensoringModel(study).draw_censoring_times(20, np.random.default_rng(0))
    shares = [np.mean(draws[:, study.blocks.codes == code] > 1) for code in (0, 5)]
    np.testing.assert_allclose(shares, np.exp([-1, -1 / 20]), atol=0.05)
