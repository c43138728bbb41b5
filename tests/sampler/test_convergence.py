"""Convergence diagnostics against ArviZ, and the sampling rounds of the stopping rule."""

import arviz as az
import numpy as np
import pytest
from scipy.signal import lfilter

import pstrat as ps
from pstrat.analysis import sampling_loop
from pstrat.estimands.summary import compute_summary
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode
from pstrat.sampling.convergence import ConvergenceDiagnostics, compute_indicator_ess


@pytest.mark.parametrize("autocorrelation", [-0.5, 0.0, 0.7, 0.98])
@pytest.mark.parametrize(("n_draws", "offset", "digits"), [(1000, 0, 9), (301, 0.5, 9), (60, 0, 0)])
def test_rhat_and_ess_match_arviz(autocorrelation, n_draws, offset, digits):
    innovations = np.random.default_rng(0).standard_t(3, (4, n_draws))
    draws = lfilter([1], [1, -autocorrelation], innovations)
    draws = (draws + offset * np.arange(4)[:, None]).round(digits)
    diagnostics = ConvergenceDiagnostics.from_draws(draws)
    assert diagnostics.r_hat == pytest.approx(az.rhat(draws), rel=1e-9)
    assert diagnostics.ess == pytest.approx(az.ess(draws), rel=0.002)
    indicators = draws <= np.quantile(draws, 0.1)
    assert compute_indicator_ess(indicators) == pytest.approx(az.ess(1.0 * indicators), rel=0.002)


@pytest.mark.parametrize("is_large", [False, True])
def test_late_draws_cached_across_rounds_match_recomputation(is_large, monkeypatch):
    monkeypatch.setattr(sampling_loop, "MAX_SWEEPS", 3000)
    monkeypatch.setattr(sampling_loop, "LARGE_PATTERN_COUNT", 0 if is_large else 10**6)
    monkeypatch.setattr(ConvergenceDiagnostics, "is_converged", False)
    sample = ps.simulation.simulate("C", 200, random_seed=0)
    fit = ps.Model(sample.data, **sample.roles).fit(chains=2, random_seed=0, progressbar=False)
    assert fit.idata.posterior.attrs["sweeps"] > 2500
    recomputed = compute_summary(InferenceContext(fit.posterior), Mode.MODEL)["late"]
    np.testing.assert_allclose(fit.idata.posterior.late_mixed.values.ravel(), recomputed, atol=1e-6)
