"""The one-step posterior correction (Yiu, Fong, Holmes and Rousseau 2025).

The model may shrink, so a moment's plug-in value gets the weighted sum of its residuals. That
cancels the model's error wherever the data can check it, and the posterior spread with it. The
sampling error of the corrected estimate takes its place. Where an arm is rare, the correction is
tapered and the posterior spread remains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from pstrat.designs.moments import Moment
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.covariance import (
    SamplingDistribution,
    compute_matrix_power,
    decorrelate_draws,
)
from pstrat.inference.dispersion import compute_spread_factors, rescale_outcome_means
from pstrat.inference.estimates import Estimator, MomentEstimates, repeat_draws
from pstrat.inference.nuisances import Nuisances
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WHOLE_STUDY, Population, WeightedSample
from pstrat.inference.pseudo_observations import (
    compute_function_pseudo_influence,
    compute_response_pseudo_covariance,
)
from pstrat.sampling.posterior import Posterior, PredictorDraws


@dataclass(frozen=True, eq=False)
class CorrectedMoments:
    """One-step estimates of some moments, before their errors are drawn.

    Attributes
    ----------
    values : ndarray of shape (n_groups, n_moments)
    model_draws : ndarray of shape (n_posterior_draws, n_groups, n_moments)
        The plug-in values under each draw of `posterior`.
    remaining_errors : ndarray of the same shape
        The deviations of those draws that the correction does not cancel.
    """

    moments: Sequence[Moment]
    sample: WeightedSample
    values: np.ndarray
    distribution: SamplingDistribution
    posterior: Posterior
    model_draws: np.ndarray
    remaining_errors: np.ndarray

    def draw_estimates(self, draw_count: int, rng: np.random.Generator) -> MomentEstimates:
        remaining_errors = repeat_draws(self.remaining_errors, draw_count)
        errors = remaining_errors - remaining_errors.mean(axis=0)
        sampling_errors = decorrelate_draws(self.distribution.draw_errors(draw_count, rng), errors)
        draws = self.values + errors + sampling_errors
        model_draws = repeat_draws(self.model_draws, draw_count)
        return MomentEstimates(
            self.moments, draws, model_draws, Estimator.ONE_STEP, self.posterior, self.sample
        )

    def benchmark_groups(self, overall_values: np.ndarray) -> CorrectedMoments:
        """Adjust groups that partition the study, so that they average to `overall_values`.

        Each group has arm weights of its own, so their average differs a little from the whole
        study's estimate. Generalised least squares allocates that gap, which also counts as error.
        """
        shares = self.sample.group_shares
        deviations = self.remaining_errors.swapaxes(0, 1)
        remaining_covariance = deviations.swapaxes(1, 2) @ deviations / deviations.shape[1]
        covariance = self.distribution.covariance + remaining_covariance
        precision = compute_matrix_power(np.tensordot(shares**2, covariance, 1), -1)
        gap = overall_values - shares @ self.values
        shifts = shares[:, None] * (covariance @ (precision @ gap))
        shifts += gap - shares @ shifts  # Any part of the gap in a direction without variance.
        distribution = self.distribution.add_covariance(shifts[:, :, None] * shifts[:, None, :])
        return replace(self, values=self.values + shifts, distribution=distribution)


def correct_posterior_draws(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> CorrectedMoments:
    """Estimate moments of the responses themselves, allowing for the nuisances' posterior."""
    sample, estimator = context.weight_population(population), context.mean_estimator
    context.get_cached(compute_spread_factors)  # Before several threads read it.
    estimates = estimator.estimate_moments(moments, sample)
    overfitting = _compute_influence_deviations(context, estimator, moments, sample)
    influence = np.concatenate([estimates.influence[:, None], overfitting], axis=1)
    distribution = sample.estimate_distribution(influence).add_covariance(
        compute_response_pseudo_covariance(estimator, moments, sample)
    )

    def sum_scores(nuisances: Nuisances) -> tuple[np.ndarray, np.ndarray]:
        scores = estimator.with_nuisances(nuisances).iterate_scores(moments)
        plug_in, correction, _ = zip(*starmap(sample.sum_scores, scores), strict=True)
        return np.stack(plug_in, axis=-1), np.stack(correction, axis=-1)

    def summarize_draws(predictors: PredictorDraws) -> dict[str, np.ndarray]:
        nuisances = context.evaluate_row_nuisances(predictors)
        rescaled = _rescale_spread(context, nuisances)
        plug_in, correction = sum_scores(rescaled)
        model = plug_in if rescaled is nuisances else sum_scores(nuisances)[0]
        return {"model": model, "plug_in": plug_in, "correction": correction}

    row_count = context.study.n_obs + population.extra_row_count
    posterior = context.thin_posterior(CONFIG.correction_budget, row_count)
    sums = posterior.map_chunks(summarize_draws, context.marginal_rows)
    remaining_errors = _compute_remaining_errors(sums["plug_in"], sums["correction"])
    return CorrectedMoments(
        moments,
        sample,
        estimates.values,
        distribution,
        posterior,
        sums["model"],
        remaining_errors,
    )


def _rescale_spread(context: InferenceContext, nuisances: Nuisances) -> Nuisances:
    factors = context.get_cached(compute_spread_factors)
    if factors is None:
        return nuisances
    return rescale_outcome_means(nuisances, context.mean_estimator.nuisances, factors)


def _compute_influence_deviations(
    context: InferenceContext,
    estimator: OneStepEstimator,
    moments: Sequence[Moment],
    sample: WeightedSample,
) -> np.ndarray:
    """Return influence components of shape (n_moments, n_draws, n_rows) for in-sample fitting.

    The posterior mean's residuals are too small by about the posterior variance of the fitted
    values. The sum of these components' covariances restores it.
    """

    def compute_influence(predictors: PredictorDraws) -> np.ndarray:
        nuisances = _rescale_spread(context, context.evaluate_row_nuisances(predictors))
        draw_estimator = estimator.with_nuisances(nuisances)
        return np.array(
            [
                sample.compute_influence(*scores, sample.sum_scores(*scores))
                for scores in draw_estimator.iterate_scores(moments)
            ]
        )

    posterior = context.thin_posterior(CONFIG.variance_budget, context.study.n_obs)
    influence = np.concatenate(
        list(posterior.iterate_chunks(compute_influence, context.marginal_rows)), axis=1
    )
    influence -= influence.mean(axis=1, keepdims=True)
    return influence / np.sqrt(max(len(posterior.draws) - 1, 1))


def _compute_remaining_errors(plug_in: np.ndarray, correction: np.ndarray) -> np.ndarray:
    """Return the centred draws of the corrected moments, inflated for their covariance.

    The part of a draw that the correction leaves was fitted to the same rows as the correction, so
    its error covaries with the sampling error. The inflation adds twice that covariance.
    """
    remaining = plug_in + correction
    remaining -= remaining.mean(axis=0)
    cancelled = correction.mean(axis=0) - correction
    variance, covariance = (
        np.sum(remaining * other, axis=(0, 2)) for other in (remaining, cancelled)
    )
    return remaining * np.sqrt(1 + 2 * np.maximum(covariance, 0) / (variance + 1e-12))[:, None]


def correct_posterior_mean(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> CorrectedMoments:
    """Estimate any identified moments, at the posterior mean of the nuisance functions."""
    sample = context.weight_population(population, CONFIG.unmodelled_taper_factor)
    estimates = context.mean_estimator.estimate_moments(moments, sample)
    distribution = sample.estimate_distribution(estimates.influence[:, None])
    if sample.group_count == 1:
        pseudo_influence = compute_function_pseudo_influence(
            context.mean_estimator, moments, sample
        )
        distribution = distribution.add_covariance(pseudo_influence @ pseudo_influence.T)
    plug_in = estimates.plug_in_values[None]
    return CorrectedMoments(
        moments, sample, estimates.values, distribution, context.posterior, plug_in, 0 * plug_in
    )


def condition_on_summary(
    context: InferenceContext, moments: Sequence[Moment], summary: MomentEstimates
) -> MomentEstimates:
    """Estimate identified moments of the whole study, jointly with the summary's draws.

    Each moment's error is regressed on the errors of the summary's moments, and the fitted part is
    replaced by `summary`. So a prior or shrinkage reaches every output, and a moment that is a
    combination of the summary's has exactly their draws.
    """
    summary = summary.select_moments(filter(context.is_identified, summary.moments))
    sample = context.weight_population(WHOLE_STUDY, CONFIG.unmodelled_taper_factor)
    controls = context.mean_estimator.estimate_moments(summary.moments, sample)
    estimates = context.mean_estimator.estimate_moments(moments, sample)

    control_sums = sample.units.sum_rows(controls.influence)
    # With fewer clusters than moments, the rows' own products decide the undetermined directions.
    row_weight = 1e-6
    control_products = control_sums @ control_sums.T
    control_products += row_weight * controls.influence @ controls.influence.T
    cross_products = sample.units.sum_rows(estimates.influence) @ control_sums.T
    cross_products += row_weight * (estimates.influence @ controls.influence.T)
    slopes = cross_products @ compute_matrix_power(control_products, -1)

    residual_influence = estimates.influence
    residual_influence -= slopes @ controls.influence
    pseudo_influence, control_pseudo_influence = (
        compute_function_pseudo_influence(context.mean_estimator, requested, sample)
        for requested in (moments, summary.moments)
    )
    pseudo_influence -= slopes @ control_pseudo_influence
    distribution = sample.estimate_distribution(residual_influence[:, None]).add_covariance(
        pseudo_influence @ pseudo_influence.T
    )
    errors = distribution.draw_errors(len(summary.draws), context.create_generator(stream=2))
    draws = estimates.values + (summary.draws - controls.values) @ slopes.T + errors
    model_draws = estimates.values + (summary.model_draws - controls.values) @ slopes.T
    return replace(summary, moments=moments, draws=draws, model_draws=model_draws)
