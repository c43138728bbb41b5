"""`MomentEstimates` forms ratios and ranges as its estimator requires."""

import numpy as np
import pytest
from scipy import stats

from pstrat.inference.estimates import Estimator, MomentEstimates

DRAWS = np.random.default_rng(0).uniform(1, 2, (50, 1, 2))


def build_estimates(estimator):
    return MomentEstimates(["total", "share"], DRAWS, DRAWS, estimator, None)


def test_posterior_ratio_is_by_draw_and_one_step_ratio_is_of_the_means():
    posterior, one_step = build_estimates(Estimator.POSTERIOR), build_estimates(Estimator.ONE_STEP)
    total, share = posterior["total"], posterior["share"]
    np.testing.assert_allclose(posterior.compute_ratio(total, share), DRAWS[..., 0] / DRAWS[..., 1])
    expected = DRAWS[..., 0].mean() / DRAWS[..., 1].mean()
    assert one_step.compute_ratio(total, share).mean() == pytest.approx(expected)


def test_one_step_draws_are_truncated_and_posterior_draws_are_clipped():
    draws = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)[:, None]
    truncated = build_estimates(Estimator.ONE_STEP).restrict_draws(draws, 0, np.inf)
    assert truncated.mean() == pytest.approx(stats.halfnorm.mean(), rel=0.005)
    clipped = build_estimates(Estimator.POSTERIOR).restrict_draws(draws, 0, np.inf)
    np.testing.assert_allclose(clipped, np.maximum(draws, 0), atol=1e-9)


def test_selected_moments_are_in_the_requested_order():
    stacked = build_estimates(Estimator.ONE_STEP).stack_moments(["share", "total"])
    np.testing.assert_array_equal(stacked.draws, DRAWS[:, 0, ::-1])
