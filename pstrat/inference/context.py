"""`InferenceContext`: a posterior, with the nuisance estimates that every estimand shares."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from pstrat.data.groupings import is_constant_within
from pstrat.data.study import Study
from pstrat.designs.identification import is_moment_identified
from pstrat.designs.moments import OUTCOME, Moment
from pstrat.designs.summary_moments import list_summary_moments
from pstrat.inference.arm_weights import ArmWeighting
from pstrat.inference.config import CONFIG, WorkBudget
from pstrat.inference.direction import DirectionProbabilities, estimate_direction
from pstrat.inference.estimates import MomentEstimates
from pstrat.inference.nuisances import Nuisances, evaluate_nuisances
from pstrat.inference.observation import ObservationModel
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WHOLE_STUDY, Population, WeightedSample
from pstrat.model.inputs import EncodedGroupingFactor
from pstrat.model.priors import Prior
from pstrat.model.terms import MISSINGNESS
from pstrat.sampling.draws import PaddedRows
from pstrat.sampling.posterior import Posterior, PredictorDraws


class EffectPrior(NamedTuple):
    """A prior, and the function that gives its effect's draws (n_draws,) from the summary's."""

    prior: Prior
    compute_effect: Callable[[InferenceContext, MomentEstimates], np.ndarray]


class InferenceContext:
    """One fit's inputs to `compute_estimand`. Everything is computed on first use.

    Parameters
    ----------
    posterior : Posterior
    summary_model_draws : ndarray of shape (n_draws, 1, n_summary_moments), optional
        The model's draws of `summary_moments`, if sampling has already computed them.

    Attributes
    ----------
    effect_prior : EffectPrior or None
        The prior that reported estimates are conditioned on. Only `with_effect_prior` sets it.
    flat_context : InferenceContext
        The context without that prior.
    """

    def __init__(self, posterior: Posterior, summary_model_draws: np.ndarray | None = None) -> None:
        self.posterior, self.summary_model_draws = posterior, summary_model_draws
        self.specification = posterior.specification
        self.design, self.inputs = self.specification.design, self.specification.inputs
        self.family = posterior.layout.family
        self.draw_count = len(posterior.draws)
        self.summary_moments = list_summary_moments(self.design)
        self._results: dict[Callable[..., Any], Any] = {}
        self._whole_study_samples: dict[float, WeightedSample] = {}
        self.effect_prior: EffectPrior | None = None
        self._flat_context: Self | None = None

    @property
    def flat_context(self) -> Self:
        return self._flat_context or self

    def with_effect_prior(self, effect_prior: EffectPrior) -> Self:
        """Return a context that has `effect_prior`, and shares this one's nuisance estimates."""
        context = copy(self.flat_context)
        context.effect_prior, context._flat_context = effect_prior, self.flat_context
        context._results = {}
        return context

    def get_cached[T](self, compute: Callable[[InferenceContext], T]) -> T:
        """Return `compute(self)`, which is evaluated once for this fit."""
        if compute not in self._results:
            self._results[compute] = compute(self)
        return self._results[compute]

    @cached_property
    def study(self) -> Study:
        """The study, with every covariate and category that any component reads."""
        return self.inputs.add_component_covariates(self.specification.study)

    @property
    def uncorrected_reason(self) -> str | None:
        """Why the fit reports the model's posterior, or None if it reports one-step estimates."""
        return self.posterior.uncorrected_reason

    @property
    def propensities(self) -> np.ndarray:
        """P(arm | covariates), of shape (n_arms, n_rows)."""
        return self.posterior.prepared_model.propensity_scores

    @cached_property
    def observation(self) -> ObservationModel:
        # Strata that share their cell's mean also share its response rate.
        is_by_stratum = (
            MISSINGNESS in self.posterior.layout.responses and not self.design.strata.is_ignorable
        )
        horizon = self.family.horizon
        censoring = None if horizon is None else self.specification.censoring_model
        return ObservationModel(self.study, horizon, is_by_stratum, censoring)

    def is_identified(self, moment: Moment) -> bool:
        is_missing_by_stratum = self.observation.is_missing_by_stratum
        return is_moment_identified(self.design.strata, moment, is_missing_by_stratum)

    def get_response_unit(self, response: str | None) -> float:
        """Return the factor from the standardised scale of a response to the user's."""
        return 1.0 if response is None else self.posterior.layout.responses[response].mean_units[1]

    def standardise_outcome(self, values: Any) -> Any:
        origin, unit = self.family.mean_units
        return (values - origin) / unit

    def unstandardise_outcome(self, values: Any) -> Any:
        origin, unit = self.family.mean_units
        return origin + unit * values

    def create_generator(self, stream: int) -> np.random.Generator:
        """Return a generator that depends only on the fit and on `stream`."""
        return np.random.default_rng([self.posterior.seed, stream])

    def thin_posterior(self, budget: WorkBudget, row_count: int | None = None) -> Posterior:
        """Thin the draws to a budget, for `row_count` rows; by default the covariate patterns."""
        return self.posterior.thin_draws(
            budget.compute_count(row_count or len(self.inputs.pattern_counts))
        )

    @cached_property
    def arm_weighting(self) -> ArmWeighting:
        return ArmWeighting(self.posterior.prepared_model, self.study)

    def weight_population(
        self, population: Population, taper_factor: float = 1.0
    ) -> WeightedSample:
        if not population.is_whole_study:
            return self.arm_weighting.weight_population(population, taper_factor)
        if taper_factor not in self._whole_study_samples:
            sample = self.arm_weighting.weight_population(WHOLE_STUDY, taper_factor)
            self._whole_study_samples[taper_factor] = sample
        return self._whole_study_samples[taper_factor]

    def _remove_level_effects(self, is_removed: list[bool]) -> PaddedRows:
        rows = self.posterior.prepared_model.fitted_rows
        codes = rows.padded.codes.copy()
        codes[np.array(is_removed, bool)] = -1
        return PaddedRows(rows.padded._replace(codes=codes), rows.n_rows)

    @cached_property
    def marginal_rows(self) -> PaddedRows:
        """The covariate patterns without the effects of sampling units, which are error."""
        return self._remove_level_effects(
            list(map(self._is_sampling_unit, self.inputs.grouping_factors))
        )

    def _is_sampling_unit(self, factor: EncodedGroupingFactor) -> bool:
        """Whether its levels are clusters, or small blocks that each lie within one unit."""
        if factor.role == "cluster":
            return True
        grouping, unit_codes = factor.grouping, self.arm_weighting.unit_codes
        return (
            len(grouping.codes) < CONFIG.min_level_effect_rows * len(grouping)
            and factor.role != "site"
            and unit_codes is not None
            and is_constant_within(unit_codes, grouping.codes)
        )

    def _evaluate_nuisances(self, predictors: PredictorDraws) -> Nuisances:
        is_missing_by_stratum = self.observation.is_missing_by_stratum
        return evaluate_nuisances(predictors, self.design.responses, is_missing_by_stratum)

    @cached_property
    def direction(self) -> DirectionProbabilities | None:
        """The direction of monotonicity at each row, or None if it is the same in all."""
        if not self.design.strata.has_varying_direction:
            return None
        return estimate_direction(self.posterior, self.marginal_rows)

    @cached_property
    def mean_estimator(self) -> OneStepEstimator:
        """The one-step estimator at the posterior mean of the nuisance functions."""
        estimator = self._build_mean_estimator(self.marginal_rows)
        if not self._has_fitted_level_effects:
            return estimator
        return replace(estimator, get_basis_nuisances=lambda: self.covariate_estimator.nuisances)

    @property
    def _has_fitted_level_effects(self) -> bool:
        """Whether `marginal_rows` keeps the effects of some factor's levels."""
        return any(
            factor.has_level_effects and not self._is_sampling_unit(factor)
            for factor in self.inputs.grouping_factors
        )

    @cached_property
    def covariate_estimator(self) -> OneStepEstimator:
        """The same without any level's own effect, which a small level fits to its own outcomes."""
        if not self._has_fitted_level_effects:
            return self.mean_estimator
        return self._build_mean_estimator(
            self._remove_level_effects([True] * len(self.inputs.grouping_factors))
        )

    def _build_mean_estimator(self, rows: PaddedRows) -> OneStepEstimator:
        mean_terms = self.thin_posterior(CONFIG.mean_budget).compute_mean(
            lambda predictors: (
                self._evaluate_nuisances(predictors).stack_linear_terms().swapaxes(0, 1)
            ),
            rows,
        )
        nuisances = Nuisances.from_linear_terms(mean_terms[:, None], self.design.responses)
        observation = self.observation
        responses = {
            response: self.standardise_outcome(observation.outcomes) * observation.has_outcome
            if response == OUTCOME
            else self.specification.rows.dose
            for response in self.design.responses
        }
        row_nuisances = nuisances.select_rows(self.inputs.pattern_indices)
        cell_indices = self.specification.cell_indices
        return OneStepEstimator(
            self.design.strata,
            cell_indices,
            responses,
            observation,
            row_nuisances,
            increasing_probabilities=None if self.direction is None else self.direction.held_out,
        )

    def evaluate_row_nuisances(self, predictors: PredictorDraws) -> Nuisances:
        """Evaluate some draws at the study's rows, from their values at `marginal_rows`."""
        return self._evaluate_nuisances(predictors).select_rows(self.inputs.pattern_indices)
