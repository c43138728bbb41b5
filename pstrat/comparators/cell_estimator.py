"""The inference engine's one-step estimator, on cross-fitted nuisance functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pstrat.comparators.crossfit import CrossFitter
from pstrat.data.influence import Statistic
from pstrat.data.linear import Array
from pstrat.designs.moments import OUTCOME, Moment
from pstrat.designs.strata import Cell, Strata
from pstrat.inference.nuisances import Nuisances
from pstrat.inference.observation import ObservationModel
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WeightedSample
from pstrat.results.bounds import Limit


def build_cell_estimator(
    strata: Strata,
    observation: ObservationModel,
    uptake_probabilities: Array,
    cell_means: dict[Cell, Array],
) -> tuple[OneStepEstimator, tuple[float, float]]:
    """Build the estimator of a study with two arms, and the origin and unit of its outcome scale.

    `uptake_probabilities` has shape (2, n_rows). `cell_means` has the cells that are needed.
    """
    study, outcomes = observation.study, observation.outcomes[observation.has_outcome]
    origin, unit = float(outcomes.mean()), float(outcomes.std()) or 1.0
    probabilities = np.array(
        [
            uptake_probabilities[arm] if uptake else 1 - uptake_probabilities[arm]
            for arm, uptake in strata.cells
        ]
    )[:, None]
    means = np.array([cell_means.get(cell, np.full(study.n_obs, origin)) for cell in strata.cells])
    nuisances = Nuisances(probabilities, probabilities, {OUTCOME: (means[:, None] - origin) / unit})
    cell_table = np.array(
        [[strata.cells.index(Cell(arm, uptake)) for uptake in (0, 1)] for arm in (0, 1)]
    )
    responses = {OUTCOME: (observation.outcomes - origin) / unit * observation.has_outcome}
    estimator = OneStepEstimator(
        strata, cell_table[study.arm, study.uptake], responses, observation, nuisances
    )
    return estimator, (origin, unit)


def weight_by_propensity(fitter: CrossFitter, propensity: Array) -> WeightedSample:
    """Weight the whole study by normalised inverse propensity scores."""
    study = fitter.study
    weights = study.weights / np.where(study.arm == 1, propensity, 1 - propensity)
    arm_weights = weights / np.bincount(study.arm, weights)[study.arm]
    group_codes, population_weights = (
        np.zeros(study.n_obs, np.intp),
        study.weights / study.weights.sum(),
    )
    return WeightedSample(study, group_codes, population_weights, arm_weights, fitter.units)


def estimate_limits(
    moments: list[Moment],
    evaluate_bounds: Callable[[Callable[[Moment], Any]], list[Statistic]],
    estimator: OneStepEstimator,
    sample: WeightedSample,
) -> list[Limit]:
    """Estimate bounds that are functions of `moments`, with delta-method standard errors."""
    statistics = estimator.estimate_statistics(moments, sample)
    bounds = evaluate_bounds(statistics.__getitem__)
    return [
        Limit(float(bound.value), bound.compute_std_error(sample.unit_codes)) for bound in bounds
    ]
