"""The variance that a few more rows in each cell would add, as under Jeffreys's prior.

A sandwich variance is zero where a cell has had no event. These terms keep the interval open there,
and are negligible in a large cell. They are linear in the moments, so consistency is preserved.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from pstrat.data.censoring import recover_event_times
from pstrat.designs.moments import OUTCOME, EventTimeFunction, Moment, OutcomeFunction
from pstrat.inference.config import CONFIG
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WeightedSample
from pstrat.inference.scores import CellScores, ResponseFit


def compute_response_pseudo_covariance(
    estimator: OneStepEstimator, moments: Sequence[Moment], sample: WeightedSample
) -> np.ndarray:
    """Return the covariance (n_groups, n_moments, n_moments) of two more rows in each cell.

    It is for moments of the responses themselves. The rows' outcomes are 0 and 1 if the outcome is
    binary, and otherwise one residual standard deviation from the mean of the group's cell.
    """
    strata, observation = estimator.strata, estimator.observation
    cell_arms = np.array([cell.arm for cell in strata.cells])
    groups, cell_indices, is_upper = np.indices((sample.group_count, len(cell_arms), 2)).reshape(
        3, -1
    )
    # Every cell's mean is averaged over the same rows. Otherwise the cells' different covariates
    # would count as noise, which dominates where the covariates determine the outcome.
    nuisances = estimator.nuisances.map_arrays(
        lambda values: _average_rows(sample, values)[..., groups]
    )
    has_outcome = np.ones(len(groups), bool) if observation.is_missing_by_stratum else None
    cell_scores = CellScores(strata, cell_indices, nuisances, has_outcome)

    fits: dict[str | None, ResponseFit | None] = {None: None}
    for response, means in nuisances.cell_means.items():
        residuals = (2.0 * is_upper[None] - 1) * _compute_residual_scale(estimator, response)
        if response == OUTCOME and observation.study.binary_outcome:
            outcomes = estimator.responses[OUTCOME][observation.has_outcome]
            extremes = np.array([outcomes.min(), outcomes.max()])
            residuals = extremes[is_upper] - cell_scores.select_observed_cell(means)
        response_weights = _compute_typical_response_weights(estimator, response)
        fits[response] = ResponseFit(means, response_weights[cell_indices] * residuals)

    row_weights = sample.typical_arm_weights[groups, cell_arms[cell_indices]]
    influence = np.empty((sample.group_count, len(moments), 2 * len(cell_arms)))
    for index, moment in enumerate(moments):
        scores = cell_scores.score_moment(moment.with_weight_function(None), fits[moment.response])
        factors = row_weights
        if moment.weight_function is not None:
            factors = factors * sample.average_by_group(moment.weight_function.values)[groups]
        influence[:, index] = (factors * scores.residuals).reshape(sample.group_count, -1)
    return CONFIG.pseudo_observation_weight * influence @ influence.swapaxes(1, 2)


def _average_rows(sample: WeightedSample, values: np.ndarray) -> np.ndarray:
    """Average the last axis from rows to groups."""
    averages = sample.average_by_group(values.reshape(-1, values.shape[-1]))
    return averages.reshape(*values.shape[:-1], -1)


def _compute_typical_response_weights(estimator: OneStepEstimator, response: str) -> np.ndarray:
    """Return each cell's mean weight for missingness, among its rows that have the response."""
    weights, cell_count = (
        estimator.observation.get_residual_weights(response),
        len(estimator.strata.cells),
    )
    totals = np.bincount(estimator.cell_indices, weights, cell_count)
    counts = np.bincount(estimator.cell_indices, weights > 0, cell_count)
    return np.where(counts, totals / counts.clip(1), 1)


def _compute_residual_scale(estimator: OneStepEstimator, response: str) -> float:
    observation, means = estimator.observation, estimator.nuisances.cell_means[response]
    residuals = (
        estimator.responses[response] - estimator.build_cell_scores().select_observed_cell(means)[0]
    )
    weights = observation.study.weights * observation.get_residual_weights(response)
    return float(np.sqrt(np.average(residuals**2, weights=weights)))


def compute_function_pseudo_influence(
    estimator: OneStepEstimator, moments: Sequence[Moment], sample: WeightedSample
) -> np.ndarray:
    """Return the influence (n_moments, n_extra_rows) of more outcomes in each cell of one group.

    It is for any functions of the outcome. Each cell gets the study's least and greatest outcome,
    or each outcome if there are few, so every indicator takes both of its values. So does a binary
    covariate that weights a probability.
    """
    observation, cell_indices = estimator.observation, estimator.cell_indices
    cell_arms = [cell.arm for cell in estimator.strata.cells]
    exact_rows = np.flatnonzero(observation.exact_weights)
    values, first_indices = np.unique(observation.exact_outcomes[exact_rows], return_index=True)
    is_categorical = len(values) <= CONFIG.max_outcome_categories
    donor_rows = exact_rows[first_indices if is_categorical else first_indices[[0, -1]]]
    cell_weights = observation.has_outcome * (cell_indices == np.arange(len(cell_arms))[:, None])
    cell_weights = cell_weights / np.maximum(cell_weights.sum(axis=1, keepdims=True), 1)
    cell_scores = estimator.build_cell_scores()
    unit_fit = ResponseFit(
        0 * estimator.nuisances.cell_probabilities, observation.get_residual_weights(OUTCOME)[None]
    )

    @cache
    def compute_cell_coefficients(moment: Moment) -> np.ndarray:
        """Return the influence of a unit residual in each cell."""
        residuals = cell_scores.score_moment(moment, unit_fit).residuals[0]
        return sample.typical_arm_weights[0, cell_arms] * (cell_weights @ residuals)

    @cache
    def compute_deviations(function: OutcomeFunction | None) -> np.ndarray:
        """Return each donor's value less each cell's mean, of shape (n_cells, n_donors)."""
        values = estimator.responses[OUTCOME]
        if function is not None:
            values = observation.evaluate_function(OUTCOME, function)
        donor_values = values[donor_rows]
        if isinstance(function, EventTimeFunction):  # A donor's own cause may be another one.
            assert observation.horizon is not None
            outcomes, cause = observation.exact_outcomes, observation.study.roles["cause"]
            times = recover_event_times(outcomes[donor_rows], observation.horizon, cause)
            donor_values = function.evaluate(times)
        return donor_values - (cell_weights @ values)[:, None]

    influence = np.zeros((len(moments), len(cell_arms), len(donor_rows)))
    for index, moment in enumerate(moments):
        if moment.response == OUTCOME:
            coefficients = compute_cell_coefficients(moment.with_outcome_function(None))
            influence[index] = coefficients[:, None] * compute_deviations(moment.outcome_function)
    indicator_influence = _compute_indicator_influence(cell_scores, moments, sample)
    influence = np.concatenate([influence, indicator_influence], axis=-1)
    return np.sqrt(CONFIG.pseudo_observation_weight) * influence.reshape(len(moments), -1)


def _compute_indicator_influence(
    cell_scores: CellScores, moments: Sequence[Moment], sample: WeightedSample
) -> np.ndarray:
    """Return the influence (n_moments, n_cells, 2) of both values of a binary weight function.

    It is for probabilities, such as that of a stratum and of a category that none of its rows has.
    """
    cell_arms = [cell.arm for cell in cell_scores.strata.cells]
    cell_weights = cell_scores.is_in_cell[:, 0]
    cell_weights = cell_weights / np.maximum(cell_weights.sum(axis=1, keepdims=True), 1)
    influence = np.zeros((len(moments), len(cell_arms), 2))
    for index, moment in enumerate(moments):
        if moment.response is not None or moment.weight_function is None:
            continue
        values = moment.weight_function.values
        extremes = np.array([values.min(), values.max()])
        if np.isin(values, extremes).all():
            residuals = cell_scores.score_moment(moment.with_weight_function(None), None).residuals
            coefficients = sample.typical_arm_weights[0, cell_arms] * (cell_weights @ residuals[0])
            influence[index] = coefficients[:, None] * (extremes - (cell_weights @ values)[:, None])
    return influence
