"""A noise floor must not widen the reported averages."""

import numpy as np
import pytest
import statsmodels.api as sm

import pstrat as ps
from pstrat.estimands.effects import MeanEffect
from pstrat.inference import correction
from pstrat.inference.context import InferenceContext
from pstrat.inference.dispersion import compute_spread_factors, estimate_dispersion
from pstrat.inference.engine import compute_estimand

from .studies import fit_model, simulate_data


def test_dispersion_of_a_mean_gives_its_hc2_variance():
    outcome = np.random.default_rng(0).normal(size=12)
    regression = sm.OLS(outcome, np.ones(12)).fit(cov_type="HC2")
    noise_variances = np.full(12, 9.0)
    dispersion = estimate_dispersion(
        regression.resid, noise_variances / 12, noise_variances, np.ones(12)
    )
    assert dispersion * 9 / 12 == pytest.approx(regression.bse.item() ** 2)


def test_spread_is_never_widened():
    ones = np.ones(5)
    assert estimate_dispersion(10 * ones, 0.1 * ones, ones, ones) == 1


def test_fit_without_a_floor_is_not_rescaled(trial):
    assert compute_spread_factors(trial) is None


@pytest.fixture(scope="module")
def nearly_linear():
    """Uptake depends on x, so the cells' covariates differ."""
    data = simulate_data(400)
    noise = np.random.default_rng(1).normal(size=400)
    data = data.assign(w=1 * (data.x + noise < 2 * data.z - 1), y=data.x + 0.002 * noise[::-1])
    forests = {"strata_model": ps.BART(), "outcome_model": ps.BART()}
    return data, fit_model(data, 100, covariates=["x"], assignment_probability=0.5, **forests)


def test_rescaling_removes_the_floors_share_of_the_standard_error(nearly_linear, monkeypatch):
    """The floor is ten times the noise, and the effect is 0."""
    fit = nearly_linear[1]
    monkeypatch.setattr(correction, "compute_spread_factors", lambda context: None)
    context = InferenceContext(fit.posterior)
    unscaled = compute_estimand(MeanEffect(context, context.design.primary_contrast), context)
    assert fit.late.std_error < 0.7 * unscaled["effect"].std()
    assert abs(fit.late.estimate) < 3 * fit.late.std_error


def test_spread_is_kept_where_weights_are_tapered(nearly_linear, monkeypatch):
    context = InferenceContext(nearly_linear[1].posterior)
    taper = 1.0 * (np.arange(400) > 9)
    monkeypatch.setattr(context.arm_weighting, "compute_taper", lambda: taper)
    factors = compute_spread_factors(context)
    assert (factors[:10] == 1).all() and (factors[10:] < 1).all()
