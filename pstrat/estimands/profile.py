"""The mean of each covariate in each stratum."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.intermediate import find_empty_stratum
from pstrat.designs.moments import Moment, WeightFunction, build_population_moment
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.estimates import MomentEstimates

_POPULATION_LABEL = "all"


class _Covariate(NamedTuple):
    """A standardised column. `is_observed` selects the rows to average, or is None for all."""

    mean: float
    scale: float
    standard_scores: WeightFunction
    is_observed: WeightFunction | None


@dataclass(frozen=True, eq=False)
class _CovariateMeans:
    """The quantity "standard_score": each covariate's standardised mean in each subpopulation."""

    covariates: tuple[_Covariate, ...]
    subpopulations: tuple[Moment, ...]
    name: str = "the strata's covariate means"
    required_assumptions: frozenset[Assumption] = frozenset()

    @cached_property
    def _numerators(self) -> list[Moment]:
        return self._weight_subpopulations(
            covariate.standard_scores for covariate in self.covariates
        )

    @cached_property
    def _denominators(self) -> list[Moment]:
        return self._weight_subpopulations(covariate.is_observed for covariate in self.covariates)

    def _weight_subpopulations(self, functions: Iterable[WeightFunction | None]) -> list[Moment]:
        return [
            moment.with_weight_function(function)
            for function in functions
            for moment in self.subpopulations
        ]

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [*self._numerators, *self._denominators]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        numerators = estimates.stack_moments(self._numerators)
        denominators = estimates.stack_moments(self._denominators)
        return {"standard_score": estimates.compute_ratio(numerators, denominators)}


class CovariateProfile(NamedTuple):
    """The covariates' means in each subpopulation.

    Attributes
    ----------
    column_indices : list of int
        The covariates' indices among the encoded columns.
    subpopulation_names : list of str
        The design's subpopulations, followed by "all" for the whole population.
    means, standard_scores : ndarray of shape (n_draws, n_covariates, n_subpopulations)
        Draws in the covariates' units, and in their standard deviations.
    """

    column_indices: list[int]
    subpopulation_names: list[str]
    means: np.ndarray
    standard_scores: np.ndarray


def estimate_covariate_profile(context: InferenceContext) -> CovariateProfile:
    """Estimate E[X | S] = E[X P(S | X)] / E[P(S | X)] for each covariate X and subpopulation S."""
    inputs = context.inputs
    if not inputs.n_covariates:
        raise UnsupportedEstimandError(
            "The model has no covariates to describe the strata by. Refit with covariates=."
        )
    # A covariate that both components use is encoded twice, and is reported once.
    index_by_name = {name: index for index, name in enumerate(inputs.names[: inputs.n_covariates])}
    column_indices = list(index_by_name.values())
    subpopulations = context.design.list_subpopulations()
    if context.direction is not None:
        empty_stratum = find_empty_stratum(context.specification.study, context.direction.in_sample)
        subpopulations = {k: v for k, v in subpopulations.items() if k != empty_stratum}
    moments = (*subpopulations.values(), build_population_moment(context.design.strata))
    # The design-based mode keeps the outcome's priors from affecting a covariate's mean.
    mode = Mode.DESIGN_BASED if all(map(context.is_identified, moments)) else Mode.REPORTED

    means, standard_scores = [], []
    for batch in batched(column_indices, CONFIG.profile_batch_size, strict=False):
        covariates = tuple(_standardise_covariate(context, index) for index in batch)
        result = compute_estimand(_CovariateMeans(covariates, moments), context, mode=mode)
        scores = result["standard_score"].reshape(-1, len(covariates), len(moments))
        standard_scores.append(scores)
        for index, covariate in enumerate(covariates):
            means.append(covariate.mean + covariate.scale * scores[:, index])
    return CovariateProfile(
        column_indices=column_indices,
        subpopulation_names=[*subpopulations, _POPULATION_LABEL],
        means=np.stack(means, axis=1),
        standard_scores=np.hstack(standard_scores),
    )


def _standardise_covariate(context: InferenceContext, column_index: int) -> _Covariate:
    inputs = context.inputs
    is_observed = ~inputs.find_imputed_patterns(column_index)[inputs.pattern_indices]
    values = inputs.patterns.raw[column_index, inputs.pattern_indices]
    weights = context.study.weights * is_observed
    mean = np.average(values, weights=weights)
    scale = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    standard_scores = WeightFunction(is_observed * (values - mean) / (scale or 1))
    observed_function = None if is_observed.all() else WeightFunction(1.0 * is_observed)
    return _Covariate(mean, scale, standard_scores, observed_function)
