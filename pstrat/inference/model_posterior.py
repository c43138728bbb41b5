"""Moments under the model's own posterior, and its adjustment for weights and clusters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from pstrat.designs.moments import Moment, MomentTerm
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.covariance import SamplingDistribution, SamplingUnits, compute_matrix_power
from pstrat.inference.estimates import Estimator, MomentEstimates, repeat_draws
from pstrat.inference.population import (
    WHOLE_STUDY,
    Population,
    WeightedSample,
    build_averaging_matrix,
)
from pstrat.model.terms import get_shape_submodel
from pstrat.sampling.posterior import Posterior, PredictorDraws


def _evaluate_term(predictors: PredictorDraws, moment: Moment, term: MomentTerm) -> Any:
    value, response = predictors.stratum_probabilities[term.stratum], moment.response
    if response is not None and moment.outcome_function is None:
        value = value * predictors.compute_response_mean(response, term.stratum, term.arm)
    elif response is not None and moment.outcome_function is not None:
        assert moment.outcome_function.compute_model_mean is not None
        label = predictors.layout.strata.mean_labels[term.stratum][term.arm]
        parameters = (
            predictors.get_predictor(response, label),
            predictors.get_predictor(get_shape_submodel(response), label),
        )
        family = predictors.layout.responses[response]
        value = value * moment.outcome_function.compute_model_mean(family, *parameters)
    return value if term.coefficient == 1 else term.coefficient * value


def _iterate_model_values(
    predictors: PredictorDraws, moments: Sequence[Moment]
) -> Iterator[np.ndarray]:
    """Yield each moment's integrand, without w(X), of shape (n_draws, n_patterns)."""
    for moment in moments:
        first, *others = (_evaluate_term(predictors, moment, term) for term in moment.terms)
        yield predictors.broadcast_values(sum(others, first))


def compute_model_draws(
    posterior: Posterior, moments: Sequence[Moment], population: Population = WHOLE_STUDY
) -> np.ndarray:
    """Return the model's draws at the sample's covariates: (n_draws, n_groups, n_moments)."""
    study, inputs = posterior.study, posterior.inputs
    row_weights = population.compute_row_weights(study)
    indices = population.get_group_codes(study.n_obs).clip(0), inputs.pattern_indices

    matrices = {
        function: build_averaging_matrix(
            row_weights * (function.values if function else 1), indices
        )
        for function in {moment.weight_function for moment in moments}
    }

    def average_moments(predictors: PredictorDraws) -> dict[str, np.ndarray]:
        values = _iterate_model_values(predictors, moments)
        averages = [
            (matrices[moment.weight_function] @ moment_values.T).T
            for moment, moment_values in zip(moments, values, strict=True)
        ]
        return {"moments": np.stack(averages, axis=-1)}

    return posterior.map_chunks(average_moments)["moments"]


def estimate_model_moments(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> MomentEstimates:
    """Evaluate the model's posterior of `moments`, with no sampling error."""
    function_count = len({moment.outcome_function for moment in moments})
    row_count = len(context.inputs.pattern_counts) * function_count + population.extra_row_count
    posterior = context.thin_posterior(CONFIG.interval_budget, row_count)
    draws = repeat_draws(compute_model_draws(posterior, moments, population), context.draw_count)
    return MomentEstimates(moments, draws, draws, Estimator.POSTERIOR, posterior)


def add_sampling_error(
    context: InferenceContext, estimates: MomentEstimates, population: Population
) -> MomentEstimates:
    """Add the errors that the likelihood ignores: the covariates' and the design's."""
    sample = context.weight_population(population)
    distribution = _estimate_covariate_error(context, estimates.moments, sample)
    if context.study.cluster is not None or np.ptp(context.study.weights):
        distribution = distribution.add_covariance(
            _compute_design_excess(context, estimates, sample)
        )
    errors = distribution.draw_errors(context.draw_count, context.create_generator(stream=3))
    return replace(estimates, draws=estimates.model_draws + errors, sample=sample)


def _estimate_covariate_error(
    context: InferenceContext, moments: Sequence[Moment], sample: WeightedSample
) -> SamplingDistribution:
    posterior = context.thin_posterior(CONFIG.variance_budget, context.study.n_obs * len(moments))

    def compute_influence(predictors: PredictorDraws) -> np.ndarray:
        influence = []
        for moment, values in zip(moments, _iterate_model_values(predictors, moments), strict=True):
            values = values.take(context.inputs.pattern_indices, axis=1)
            if moment.weight_function is not None:
                values = values * moment.weight_function.values
            influence.append(
                sample.compute_covariate_influence(values, sample.average_by_group(values))
            )
        return np.array(influence)

    influence = np.concatenate(
        list(posterior.iterate_chunks(compute_influence, context.marginal_rows)), axis=1
    )
    return sample.estimate_distribution(influence / np.sqrt(len(posterior.draws)))


def _compute_design_excess(
    context: InferenceContext, estimates: MomentEstimates, sample: WeightedSample
) -> np.ndarray:
    """Return the covariance that weights and clusters add to the posterior's.

    In coordinates where the likelihood's sampling covariance is the identity, let V be the
    posterior covariance and D the design's. The excess is V^(1/2) (D - I) V^(1/2). So a design
    effect multiplies the posterior variance, and a direction that the prior fixes stays fixed. V is
    capped at I, since a direction that the data do not inform has no design effect.
    """
    study = context.study
    influence = np.array(
        [
            sample.compute_residual_influence(scores.residuals, sample.sum_scores(*scores))
            for scores in context.mean_estimator.iterate_scores(estimates.moments)
        ]
    )
    design_covariance = sample.estimate_distribution(influence).covariance
    if study.cluster is not None:
        t_ratio = special.stdtrit(sample.degrees_of_freedom, 0.975) / special.ndtri(0.975)
        design_covariance = design_covariance * t_ratio[:, None, None] ** 2
    # The likelihood takes a weight for a count of independent rows.
    likelihood_covariance = (
        SamplingUnits(sample.group_codes, None)
        .estimate_distribution(influence / np.sqrt(study.weights), sample.degrees_of_freedom)
        .covariance
    )
    whitening = compute_matrix_power(likelihood_covariance, -0.5)
    deviations = (estimates.model_draws - estimates.model_draws.mean(axis=0)).swapaxes(0, 1)
    posterior_covariance = deviations.swapaxes(1, 2) @ deviations / len(estimates.draws)
    gain = compute_matrix_power(whitening @ posterior_covariance @ whitening, 0.5, max_eigenvalue=1)
    excess = whitening @ (design_covariance - likelihood_covariance) @ whitening
    loadings = compute_matrix_power(likelihood_covariance, 0.5) @ gain
    return loadings @ compute_matrix_power(excess, 1) @ loadings.swapaxes(1, 2)
