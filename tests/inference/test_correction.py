"""The posterior correction, the benchmarking of groups, and conditioning on the summary."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import optimize

from pstrat.designs.moments import OutcomeFunction
from pstrat.inference.config import CONFIG
from pstrat.inference.correction import (
    CorrectedMoments,
    _compute_remaining_errors,
    condition_on_summary,
    correct_posterior_draws,
    correct_posterior_mean,
)
from pstrat.inference.covariance import SamplingDistribution
from pstrat.inference.population import WHOLE_STUDY
from pstrat.inference.pseudo_observations import compute_response_pseudo_covariance
from pstrat.inference.summary_estimates import estimate_one_step_summary

from .studies import build_model, build_sample

VALUES, VARIANCES = np.array([1.0, 3.0]), np.array([0.04, 0.25])
REMAINING_VARIANCES = np.array([0.09, 0.0])


@pytest.fixture(scope="module")
def corrected_groups(trial_data, halves):
    """One moment in two groups, with known values and variances."""
    sample = build_sample(
        build_model(trial_data, weights="weight").specification.study, population=halves
    )
    distribution = SamplingDistribution(VARIANCES[:, None, None], np.full(2, 1e12))
    remaining = np.outer([1, -1], np.sqrt(REMAINING_VARIANCES))[..., None]
    return CorrectedMoments(
        ["moment"], sample, VALUES[:, None], distribution, None, remaining, remaining
    )


def test_draws_have_the_sampling_plus_the_remaining_variance(corrected_groups):
    draws = corrected_groups.draw_estimates(20_000, np.random.default_rng(0))["moment"].draws
    np.testing.assert_allclose(draws.mean(axis=0), VALUES)
    np.testing.assert_allclose(draws.var(axis=0), VARIANCES + REMAINING_VARIANCES, rtol=0.03)


def test_benchmarking_solves_the_constrained_least_squares_problem(corrected_groups, trial_data):
    shares = (trial_data.groupby("is_high").weight.sum() / trial_data.weight.sum()).to_numpy()
    expected = optimize.minimize(
        lambda values: np.sum((values - VALUES) ** 2 / (VARIANCES + REMAINING_VARIANCES)),
        VALUES,
        constraints=optimize.LinearConstraint(shares, 2, 2),
        tol=1e-12,
    ).x
    benchmarked = corrected_groups.benchmark_groups(np.array([2.0]))
    np.testing.assert_allclose(benchmarked.values[:, 0], expected, rtol=1e-5)
    expected_variances = VARIANCES + (expected - VALUES) ** 2
    np.testing.assert_allclose(
        benchmarked.distribution.covariance.ravel(), expected_variances, rtol=1e-4
    )


@pytest.mark.parametrize("cancelled_share", [0, 0.4, 1])
def test_remaining_variance_is_the_posterior_variance_less_the_cancelled_part(cancelled_share):
    plug_in = np.random.default_rng(0).normal(3, 2, (100, 1, 1))
    errors = _compute_remaining_errors(plug_in, 7 - cancelled_share * plug_in)
    assert np.mean(errors**2) == pytest.approx((1 - cancelled_share**2) * plug_in.var())


def test_corrected_itt_in_a_trial_matches_interacted_regression(trial, trial_data, moments):
    corrected = correct_posterior_draws(trial, moments, WHOLE_STUDY)
    coefficients = np.array([0, 1, -1]) * trial.family.mean_units[1]
    draws = corrected.draw_estimates(4000, np.random.default_rng(0)).draws[:, 0] @ coefficients
    data = trial_data.assign(x=trial_data.x - trial_data.x.mean())
    regression = smf.ols("y ~ z * x", data).fit(cov_type="HC2")
    covariate_variance = regression.params["z:x"] ** 2 * data.x.var() / len(data)
    std_error = np.sqrt(regression.bse["z"] ** 2 + covariate_variance)
    assert draws.mean() == pytest.approx(regression.params["z"], abs=0.1 * std_error)
    assert draws.std() == pytest.approx(std_error, rel=0.03)


def test_remaining_error_is_the_gap_between_the_population_and_the_tapered_arm(poor_overlap):
    """The always-takers' share is corrected by the uptake in arm 0 alone."""
    stratum = poor_overlap.design.strata.get_index("always_taker")
    moment = poor_overlap.design.build_share_moment(stratum)
    corrected = correct_posterior_draws(poor_overlap, [moment], WHOLE_STUDY)
    shares = corrected.posterior.map_chunks(
        lambda predictors: {"share": predictors.stratum_probabilities[stratum]}
    )["share"][:, poor_overlap.inputs.pattern_indices]
    arm_means = shares @ (corrected.sample.arm_weights * (poor_overlap.study.arm == 0))
    gaps = shares.mean(axis=1) - arm_means
    inflated_variance = max(gaps.var(), shares.mean(axis=1).var() - arm_means.var())
    expected = (gaps - gaps.mean()) * np.sqrt(inflated_variance / gaps.var())
    np.testing.assert_allclose(corrected.remaining_errors.ravel(), expected, atol=1e-5)


def test_variance_includes_the_posterior_variance_of_the_influence(trial):
    stratum = trial.design.strata.get_index("always_taker")
    moments = [trial.design.build_share_moment(stratum)]
    corrected, estimator = (
        correct_posterior_draws(trial, moments, WHOLE_STUDY),
        trial.mean_estimator,
    )
    sample = corrected.sample
    excess = (
        corrected.distribution.covariance
        - np.sum(estimator.estimate_moments(moments, sample).influence ** 2)
        - compute_response_pseudo_covariance(estimator, moments, sample)
    )
    shares = trial.thin_posterior(CONFIG.variance_budget).map_chunks(
        lambda predictors: {"share": predictors.stratum_probabilities[stratum]}
    )["share"][:, trial.inputs.pattern_indices]
    population_part, arm_part = (
        weights * (shares - (shares @ weights)[:, None])
        for weights in (sample.population_weights, sample.arm_weights * (trial.study.arm == 0))
    )
    expected = np.var(population_part - arm_part, axis=0, ddof=1).sum()
    assert excess.item() == pytest.approx(expected, rel=0.01)  # The leverages are 1 / 300.


def test_combination_of_summary_moments_has_exactly_their_draws(trial, moments):
    summary = trial.get_cached(estimate_one_step_summary)
    summary = replace(summary, draws=2 * summary.draws - summary.draws[0])
    function = OutcomeFunction(lambda y: 2 * trial.standardise_outcome(y) + 3)
    moment = moments.treated.with_outcome_function(function)
    expected = summary[moments.treated] * 2 + summary[moments.denominator] * 3
    draws = condition_on_summary(trial, [moment], summary)[moment].draws
    np.testing.assert_allclose(draws, expected.draws, atol=1e-5)


def test_conditioning_keeps_the_marginal_distribution_of_another_moment(trial, moments):
    moment = moments.treated.with_outcome_function(OutcomeFunction(lambda y: y > 6))
    draws = condition_on_summary(trial, [moment], trial.get_cached(estimate_one_step_summary)).draws
    marginal = correct_posterior_mean(trial, [moment], WHOLE_STUDY)
    assert draws.mean() == pytest.approx(marginal.values.item())
    assert draws.var() == pytest.approx(marginal.distribution.covariance.item(), rel=0.15)
