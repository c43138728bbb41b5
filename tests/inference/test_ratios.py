"""Draws of ratios, and their truncation to a range."""

import numpy as np
import pytest
from scipy import stats

from pstrat.inference.ratios import (
    MomentDraws,
    compute_one_step_ratio,
    compute_posterior_ratio,
    truncate_draws,
)

PROBABILITIES = (np.arange(4000) + 0.5) / 4000
NORMAL_QUANTILES = stats.norm.ppf(PROBABILITIES)[:, None]


def draw_normals(count):
    """Return `count` arrays of shape (4000, 1), with mean 0 and identity covariance exactly."""
    normals = np.random.default_rng(0).normal(size=(4000, count))
    return np.sqrt(4000) * np.linalg.qr(normals - normals.mean(axis=0))[0].T[..., None]


def test_one_step_ratio_matches_the_delta_method():
    first, second = draw_normals(2)
    ones = np.ones_like(first)
    draws = compute_one_step_ratio(
        MomentDraws(1.5 + 0.02 * first, 9 * ones), MomentDraws(0.5 + 0.01 * second, ones)
    )
    assert draws.mean() == pytest.approx(3)
    assert draws.std() == pytest.approx(np.hypot(0.02, 3 * 0.01) / 0.5, rel=1e-3)


def test_one_step_ratio_is_linear_in_the_numerator():
    first, second, denominator = (MomentDraws(0.4 + d, 0.5 + d / 9) for d in draw_normals(3))
    expected = compute_one_step_ratio(first, denominator) - 2 * compute_one_step_ratio(
        second, denominator
    )
    np.testing.assert_allclose(
        compute_one_step_ratio(first - second * 2, denominator), expected, atol=1e-9
    )


def test_zero_denominator_gives_the_models_ratio_and_its_spread():
    first, second = draw_normals(2)
    denominator = MomentDraws(0.1 * first, np.full_like(first, 0.5))
    numerator = MomentDraws(3 * denominator.draws, 1.5 + second)
    np.testing.assert_allclose(
        compute_one_step_ratio(numerator, denominator), 3 + 2 * second, atol=1e-9
    )


def test_posterior_ratio_linearises_the_sampling_errors():
    first, second = 1e-4 * draw_normals(2)
    ones = np.ones_like(first)
    numerator, denominator = (
        MomentDraws(1.5 + first, 1.5 * ones),
        MomentDraws(0.5 + second, 0.5 * ones),
    )
    draws = compute_posterior_ratio(numerator, denominator)
    np.testing.assert_allclose(draws, numerator.draws / denominator.draws, atol=1e-5)


@pytest.mark.parametrize("mean", [-0.2, 0.1, 0.9])
def test_truncated_draws_are_quantiles_of_the_truncated_normal(mean):
    draws = truncate_draws(mean + 0.2 * NORMAL_QUANTILES, 0, 1)
    expected = stats.truncnorm.ppf(PROBABILITIES, -mean / 0.2, (1 - mean) / 0.2, mean, 0.2)
    np.testing.assert_allclose(draws[:, 0], expected, atol=1e-3)


def test_truncation_keeps_columns_in_range_and_leaves_distant_ones_a_width():
    draws = np.array([0.5, 3]) + 0.01 * NORMAL_QUANTILES
    truncated = truncate_draws(draws, 0, 1)
    np.testing.assert_array_equal(truncated[:, 0], draws[:, 0])
    assert truncated[:, 1].std() == pytest.approx(0.01 * stats.truncnorm.std(3, np.inf), rel=0.01)
