"""Sandwich covariances, degrees of freedom, and draws of the errors."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import linalg, stats

from pstrat.inference.covariance import (
    SamplingDistribution,
    SamplingUnits,
    combine_two_way_covariances,
    compute_matrix_power,
    decorrelate_draws,
)

COVARIANCE = np.array([[4.0, 0.3], [0.3, 0.04]])
NORMAL_DEGREES = 1e12


def test_covariance_of_group_means_matches_statsmodels_under_clusters(trial_data):
    groups, clusters = trial_data.is_high.to_numpy(), trial_data.site.to_numpy()
    expected = sm.OLS(trial_data.y.to_numpy(), np.eye(2)[groups]).fit(
        cov_type="cluster", cov_kwds={"groups": clusters, "use_correction": False}
    )
    influence = expected.resid / np.bincount(groups)[groups]
    distribution = SamplingUnits(groups, clusters).estimate_distribution(
        influence[None, None], np.full(2, NORMAL_DEGREES)
    )
    np.testing.assert_allclose(distribution.covariance.ravel(), expected.bse**2)
    assert distribution.joint_covariance == pytest.approx(expected.cov_params())


def test_rows_outside_every_group_are_ignored_and_components_are_summed():
    units = SamplingUnits(np.array([1, -1, 0, 1]), None)
    distribution = units.estimate_distribution(np.array([[[1, 9, 2, 3], [4, 9, 5, 6]]]), np.ones(2))
    assert distribution.covariance.ravel().tolist() == [4 + 25, 1 + 9 + 16 + 36]


def test_leverage_factors_match_the_hat_matrix(trial_data):
    weights = trial_data.weight.to_numpy()[:30]
    regression = sm.OLS(trial_data.y[:30], np.sqrt(weights)).fit()
    factors = SamplingUnits(np.zeros(30, int), None).compute_leverage_factors(weights)
    np.testing.assert_allclose(factors, (1 - regression.get_influence().hat_matrix_diag) ** -0.5)


@pytest.mark.parametrize(
    ("cluster_sizes", "expected"),
    [([5] * 12, 10), ([1] * 10 + [2] * 10, 50**2 / 170 - 2), ([100] + [1] * 20, 3)],
)
def test_degrees_of_freedom_count_effective_clusters(cluster_sizes, expected):
    clusters = np.repeat(np.arange(len(cluster_sizes)), cluster_sizes)
    units = SamplingUnits(0 * clusters, clusters)
    assert units.compute_degrees_of_freedom(np.ones(len(clusters))) == pytest.approx([expected])


def test_errors_have_zero_mean_and_the_exact_covariance():
    distribution = SamplingDistribution(COVARIANCE[None], np.array([NORMAL_DEGREES]))
    errors = distribution.draw_errors(200, np.random.default_rng(0))[:, 0]
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(np.cov(errors.T, bias=True), COVARIANCE, rtol=1e-5)


def test_errors_follow_each_groups_t_distribution():
    degrees = np.array([4.0, 30.0])
    distribution = SamplingDistribution(np.full((2, 1, 1), 9.0), degrees)
    errors = distribution.draw_errors(200_001, np.random.default_rng(0))[..., 0]
    expected = stats.t.ppf(0.975, degrees, scale=3)
    np.testing.assert_allclose(np.quantile(errors, 0.975, axis=0), expected, rtol=0.02)


def test_joint_errors_have_the_covariance_between_groups_and_the_added_variance():
    joint = np.array([[1.0, 0.8], [0.8, 1.0]])
    distribution = SamplingDistribution(np.ones((2, 1, 1)), np.full(2, NORMAL_DEGREES), joint)
    errors = distribution.add_covariance(np.ones((2, 1, 1))).draw_errors(
        40_000, np.random.default_rng(0)
    )
    np.testing.assert_allclose(np.cov(errors[..., 0].T), joint + np.eye(2), atol=0.05)


def test_matrix_power_matches_scipy():
    singular = np.outer([1.0, 2.0], [1.0, 2.0])
    np.testing.assert_allclose(compute_matrix_power(COVARIANCE, 0.5), linalg.sqrtm(COVARIANCE))
    np.testing.assert_allclose(compute_matrix_power(singular, -1), linalg.pinv(singular))
    clipped = compute_matrix_power(np.diag([-1.0, 0.25, 9.0]), 0.5, max_eigenvalue=1)
    np.testing.assert_allclose(clipped, np.diag([0, 0.5, 1]))


def test_decorrelated_errors_are_orthogonal_and_keep_their_variance():
    errors, other_errors = np.random.default_rng(0).normal(size=(2, 100, 2000, 1))
    decorrelated = decorrelate_draws(errors, other_errors)
    np.testing.assert_allclose(np.sum(decorrelated * other_errors, axis=0), 0, atol=1e-9)
    assert np.mean(decorrelated**2) == pytest.approx(np.mean(errors**2), rel=0.002)


def test_two_way_covariance_clips_each_negative_component():
    combined = combine_two_way_covariances(np.diag([5.0, 1]), np.diag([3.0, 4]), 2 * np.eye(2))
    np.testing.assert_allclose(combined, np.diag([5 + 3 - 2, 4]), atol=1e-12)
