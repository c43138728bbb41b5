"""`compute_estimand`: the one route from a fit to an estimate and its uncertainty."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.moments import Moment
from pstrat.inference import summary_estimates
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.correction import (
    CorrectedMoments,
    condition_on_summary,
    correct_posterior_draws,
    correct_posterior_mean,
)
from pstrat.inference.effect_prior import (
    apply_effect_prior,
    condition_on_effect,
    condition_on_overall,
    get_primary_moments,
)
from pstrat.inference.estimates import Estimator, MomentEstimates
from pstrat.inference.model_posterior import add_sampling_error, estimate_model_moments
from pstrat.inference.population import WHOLE_STUDY, Population


class Mode(Enum):
    """Which of a fit's three answers is requested."""

    #: What the fit reports, under all of its assumptions and priors.
    REPORTED = auto()
    #: The one-step estimate alone, free of priors and shrinkage: for bounds and checks.
    DESIGN_BASED = auto()
    #: The model's posterior at the sample's covariates, with no correction or sampling error.
    MODEL = auto()


class Estimand(Protocol):
    """A function of population moments."""

    @property
    def name(self) -> str:
        """The subject of an error message, such as "Fit.quantiles for 'complier'"."""

    @property
    def required_assumptions(self) -> frozenset[Assumption]:
        """The assumptions that its formula needs, beyond the identification of its moments."""

    def build_moments(self, design: StudyDesign) -> Sequence[Moment]: ...

    def combine_moments(self, estimates: MomentEstimates) -> Mapping[str, np.ndarray]:
        """Return draws of each named quantity, of shape (n_draws, n_rows_of_the_table)."""


@dataclass(frozen=True, eq=False)
class EstimandResult:
    """The draws of an estimand's quantities, which `result[name]` returns.

    Attributes
    ----------
    estimator : Estimator
        The source of the draws.
    assumptions : frozenset of Assumption
        The design's assumptions.
    warnings : tuple of str
        Remarks on how the errors of some groups were measured.
    """

    draws: Mapping[str, np.ndarray]
    estimator: Estimator
    assumptions: frozenset[Assumption]
    warnings: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> np.ndarray:
        return self.draws[name]


def compute_estimand(
    estimand: Estimand,
    context: InferenceContext,
    population: Population = WHOLE_STUDY,
    mode: Mode = Mode.REPORTED,
) -> EstimandResult:
    """Estimate `estimand` in each group of `population`.

    Raises
    ------
    UnsupportedEstimandError
        If the fit lacks a required assumption, or if neither the one-step estimator nor the
        model's posterior determines the moments.
    """
    design = context.design
    if absent := sorted(estimand.required_assumptions - design.assumptions):
        raise UnsupportedEstimandError(
            f"{estimand.name} needs a model that assumes {' and '.join(absent)}. This one assumes "
            f"{' and '.join(sorted(design.assumptions)) or 'random assignment alone'}."
        )
    moments = list(dict.fromkeys(estimand.build_moments(design)))
    is_identified = all(map(context.is_identified, moments))
    is_modelled = all(moment.is_modelled for moment in moments)
    if not (is_identified or (is_modelled and mode is not Mode.DESIGN_BASED)):
        raise UnsupportedEstimandError(
            f"Under these strata the data do not identify {estimand.name}, unless a distribution "
            "is assumed. Refit with the default strata."
        )

    if mode is Mode.MODEL:
        estimates = _estimate_under_model(context.flat_context, moments, population)
    elif mode is Mode.DESIGN_BASED:
        estimates = _estimate_design_based(context.flat_context, moments, population)
    elif is_modelled and (context.uncorrected_reason or not is_identified):
        estimates = _estimate_under_posterior(context, moments, population)
    elif context.uncorrected_reason or _is_primary_identified(context):
        estimates = _estimate_corrected(context, moments, population)
    else:  # The one-step summary does not hold the effect that a prior would be on.
        estimates = _estimate_corrected(context.flat_context, moments, population)

    draws = estimand.combine_moments(_add_outcome_limits(context, estimates))
    return _build_result(draws, estimates, design)


def _is_primary_identified(context: InferenceContext) -> bool:
    return all(map(context.is_identified, get_primary_moments(context)))


def _estimate_posterior_summary(context: InferenceContext) -> MomentEstimates:
    summary = context.flat_context.get_cached(summary_estimates.estimate_posterior_summary)
    return apply_effect_prior(context, _add_outcome_limits(context, summary))


def _estimate_reported_summary(context: InferenceContext) -> MomentEstimates:
    if context.uncorrected_reason:
        return context.get_cached(_estimate_posterior_summary)
    summary = context.flat_context.get_cached(summary_estimates.estimate_shrunken_summary)
    return apply_effect_prior(context, _add_outcome_limits(context, summary))


def _is_in_summary(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> bool:
    return population.is_whole_study and set(moments) <= set(context.summary_moments)


def _estimate_under_model(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> MomentEstimates:
    if _is_in_summary(context, moments, population):
        return context.get_cached(summary_estimates.estimate_model_summary)
    return estimate_model_moments(context, moments, population)


def _estimate_under_posterior(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> MomentEstimates:
    if context.posterior.edit_prior is not None:  # The model's draws already include the edit.
        context = context.flat_context
    if _is_in_summary(context, moments, population):
        return context.get_cached(_estimate_posterior_summary)
    if context.effect_prior is None:
        estimates = estimate_model_moments(context, moments, population)
        return add_sampling_error(context, estimates, population)
    if not population.is_whole_study:
        return _condition_on_prior(context, moments, population, _estimate_under_posterior)
    primary_moments = get_primary_moments(context)
    moments = list(dict.fromkeys([*moments, *primary_moments]))
    estimates = _estimate_under_posterior(context.flat_context, moments, population)
    summary = context.get_cached(_estimate_posterior_summary)
    return condition_on_overall(estimates, summary.select_moments(primary_moments), np.ones(1))


def _condition_on_prior(
    context: InferenceContext,
    moments: Sequence[Moment],
    population: Population,
    estimate_moments: Callable[[InferenceContext, Sequence[Moment], Population], MomentEstimates],
) -> MomentEstimates:
    """Estimate a population other than the whole study, and update it for the effect's prior."""
    flat_context = context.flat_context
    estimates = estimate_moments(flat_context, moments, population)
    if population.covers_all_rows:
        overall = estimate_moments(context, moments, WHOLE_STUDY).select_moments(moments)
        assert estimates.sample is not None
        return condition_on_overall(estimates, overall, estimates.sample.group_shares)
    flat_summary, summary = (
        estimate_moments(c, get_primary_moments(context), WHOLE_STUDY)
        for c in (flat_context, context)
    )
    return condition_on_effect(flat_context, estimates, flat_summary, summary)


def _correct_moments(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> CorrectedMoments:
    if population.is_whole_study or any(moment.outcome_function for moment in moments):
        return correct_posterior_mean(context, moments, population)
    return correct_posterior_draws(context, moments, population)


def _estimate_design_based(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> MomentEstimates:
    if _is_in_summary(context, moments, population):
        return context.get_cached(summary_estimates.estimate_one_step_summary)
    corrected = _correct_moments(context, moments, population)
    rng = context.create_generator(stream=1)
    return corrected.draw_estimates(CONFIG.design_based_draw_count, rng)


def _estimate_corrected(
    context: InferenceContext, moments: Sequence[Moment], population: Population
) -> MomentEstimates:
    """Compute one-step estimates that agree with the summary, whichever estimator that uses."""
    if population.is_whole_study:
        summary = context.get_cached(_estimate_reported_summary)
        if _is_in_summary(context, moments, population):
            return summary
        return condition_on_summary(context.flat_context, moments, summary)
    if context.effect_prior is not None:
        return _condition_on_prior(context, moments, population, _estimate_corrected)
    corrected = _correct_moments(context, moments, population)
    overall = None
    if population.covers_all_rows:
        overall = _estimate_corrected(context, moments, WHOLE_STUDY).select_moments(moments)
        corrected = corrected.benchmark_groups(overall.draws.mean(axis=0)[0])
    estimates = corrected.draw_estimates(context.draw_count, context.create_generator(stream=1))
    return replace(estimates, overall=overall)


def _add_outcome_limits(context: InferenceContext, estimates: MomentEstimates) -> MomentEstimates:
    limits = _get_outcome_limits(context.flat_context, estimates.estimator)
    return replace(estimates, outcome_limits=limits)


def _get_outcome_limits(context: InferenceContext, estimator: Estimator) -> tuple[float, float]:
    """Return the range of a mean outcome, which is unlimited if the instrument is refuted."""
    if estimator is Estimator.POSTERIOR:
        support_limits = {"real": (-np.inf, np.inf), "binary": (0.0, 1.0)}
        return support_limits.get(context.family.support, (0.0, np.inf))
    if context.get_cached(summary_estimates.find_refuted_contrasts):
        return -np.inf, np.inf
    return summary_estimates.get_outcome_range(context)


def _build_result(
    draws: Mapping[str, np.ndarray], estimates: MomentEstimates, design: StudyDesign
) -> EstimandResult:
    sample, warnings = estimates.sample, []
    if sample is not None and not sample.has_variance_estimate.all():
        draws = {k: np.where(sample.has_variance_estimate, v, np.nan) for k, v in draws.items()}
        warnings.append(
            f"{np.sum(~sample.has_variance_estimate)} group(s) have no estimate: one cluster makes "
            "up an arm, so its variance is unknown. Use larger groups."
        )
    if sample is not None and (
        count := np.sum(sample.is_conditional_on_units & sample.has_variance_estimate)
    ):
        warnings.append(
            f"{count} group(s) hold fewer than {CONFIG.min_group_units} clusters or blocks. Their "
            "intervals are for the effect in those very ones."
        )
    return EstimandResult(draws, estimates.estimator, design.assumptions, tuple(warnings))
