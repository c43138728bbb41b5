"""Cumulative incidence curves, quantiles and restricted means, for a right-censored outcome."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pstrat.data.censoring import get_event_times, list_causes, restrict_times
from pstrat.data.events import validate_cause_code
from pstrat.data.follow_up import FollowUpLimit, find_follow_up_limit
from pstrat.data.study import Study
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.designs.moments import EventTimeFunction
from pstrat.estimands.distribution import OutcomeGrid, invert_cdfs, select_thresholds
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.function_means import FunctionMeans
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.estimates import MomentEstimates
from pstrat.model.arithmetic import NUMPY
from pstrat.model.families import Family


def list_contrast_arms(contrast: Contrast) -> set[int]:
    return {arm for c in contrast.comparisons for arm in (c.treated_arm, c.control_arm)}


def find_contrast_limit(
    context: InferenceContext, contrast: Contrast, method_name: str
) -> FollowUpLimit:
    """Return the last time that the contrast's cells support, for a method that needs times."""
    if context.study.event is None:
        raise UnsupportedEstimandError(
            f"Fit.{method_name} is for censored times. Fit a Model with event= or censored=."
        )
    return find_follow_up_limit(context.study, list_contrast_arms(contrast))


def resolve_cause(study: Study, cause: Any) -> int | None:
    """Validate a method's `cause`, which defaults to the model's."""
    if cause is None:
        return study.roles["cause"]
    if (code := validate_cause_code(cause)) not in list_causes(study):
        raise ValueError(
            f"cause={cause!r} does not occur in {study.roles['event']!r}, whose causes are "
            f"{list_causes(study)}."
        )
    return code


def build_event_grid(study: Study, cause: int | None, end: float, count: int) -> OutcomeGrid:
    """Select about `count` of the times of events of `cause`, up to `end`, and then `end`."""
    times = get_event_times(study, cause)
    return select_thresholds(np.append(np.sort(times[times <= end]), end), count)


def build_incidence_function(
    context: InferenceContext, time: float, cause: int | None
) -> EventTimeFunction:
    """Build 1{T <= time, and the event has `cause`}."""

    def compute_model_risk(family: Family, predictor: Any, log_shape: Any) -> Any:
        standardised_time = family.standardise_values(max(time, 1e-300), NUMPY)
        return -np.expm1(
            family.compute_log_survival(standardised_time, predictor, log_shape, NUMPY)
        )

    model_mean = compute_model_risk if context.family.is_parametric else None
    return EventTimeFunction(lambda event_times: event_times <= time, model_mean, cause)


def restrict_risks(draws: np.ndarray) -> np.ndarray:
    """Clip curves of shape (n, n_times) to [0, 1], and rearrange each to be non-decreasing."""
    return np.sort(draws.clip(0, 1))


def estimate_risks(draws: np.ndarray) -> np.ndarray:
    """Return the point estimate of shape (1, n_times), from unrestricted `draws`.

    The mean of restricted draws would be biased away from 0 and 1. The area under it would then
    differ from the restricted mean, and without covariates it would not be Kaplan-Meier's.
    """
    return restrict_risks(draws.mean(axis=0, keepdims=True).round(12))


@dataclass(frozen=True, eq=False)
class CumulativeIncidence(FunctionMeans):
    """P(T <= t, and the event has `cause`) at each of the sorted `times`; with None, any cause.

    For each arm's name, the quantities are its draws, `{name}_estimate`, and if `is_ratio`, the
    strictly positive draws `{name}_positive`.
    """

    times: np.ndarray
    cause: int | None = None
    is_ratio: bool = False

    @cached_property
    def outcome_functions(self) -> list[EventTimeFunction]:
        return [build_incidence_function(self.context, time, self.cause) for time in self.times]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        quantities: dict[str, np.ndarray] = {}
        for name, draws in self.compute_function_means(estimates).items():
            quantities |= {name: restrict_risks(draws), f"{name}_estimate": estimate_risks(draws)}
            if self.is_ratio:
                quantities[f"{name}_positive"] = estimates.restrict_draws(draws, 0, 1).clip(1e-12)
        return quantities


@dataclass(frozen=True, eq=False)
class EventQuantiles(FunctionMeans):
    """The times at which the cumulative incidence of the model's cause reaches `levels`.

    The quantities are named as in `CumulativeIncidence`, and are infinite beyond the follow-up.
    """

    levels: np.ndarray

    @cached_property
    def grid(self) -> OutcomeGrid:
        study = self.context.study
        end = find_contrast_limit(self.context, self.contrast, "quantiles").time
        count = CONFIG.threshold_budget.compute_count(study.n_obs)
        return build_event_grid(study, study.roles["cause"], end, count)

    @cached_property
    def incidence(self) -> CumulativeIncidence:
        cause = self.context.study.roles["cause"]
        return CumulativeIncidence(self.context, self.contrast, self.grid.thresholds, cause)

    @property
    def outcome_functions(self) -> list[EventTimeFunction]:
        return self.incidence.outcome_functions

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        curves = self.incidence.combine_moments(estimates)
        return {name: invert_cdfs(cdfs, self.grid, self.levels) for name, cdfs in curves.items()}


@dataclass(frozen=True, eq=False)
class RestrictedMeanFunction(EventTimeFunction):
    """The time before an event up to `horizon`, or with a `cause` the time lost to it."""

    horizon: float = np.inf


def get_restriction(estimand: MeanEffect) -> tuple[float | None, int | None]:
    """Return the horizon and the cause of the estimand's outcome."""
    if isinstance(function := estimand.outcome_function, RestrictedMeanFunction):
        return function.horizon, function.cause
    return estimand.context.family.horizon, estimand.context.study.roles["cause"]


def build_restricted_mean_effect(
    context: InferenceContext, contrast: Contrast, horizon: float, cause: Any = None
) -> MeanEffect:
    """Build the effect on E[min(T, horizon)], or on the mean time lost to a cause by then."""
    limit = find_contrast_limit(context, contrast, "restricted_mean")
    horizon, cause = (
        limit.require_supported("horizon", horizon),
        resolve_cause(context.study, cause),
    )
    if (horizon, cause) == get_restriction(fitted_effect := MeanEffect(context, contrast)):
        return fitted_effect

    def compute_outcomes(event_times: Any) -> Any:
        return context.standardise_outcome(restrict_times(event_times, horizon, cause))

    def compute_model_mean(family: Family, predictor: Any, log_shape: Any) -> Any:
        mean = replace(family, horizon=horizon).compute_mean(predictor, log_shape, NUMPY)
        return compute_outcomes(context.unstandardise_outcome(mean))

    model_mean = compute_model_mean if context.family.is_parametric else None
    function = RestrictedMeanFunction(compute_outcomes, model_mean, cause, horizon)
    limits = context.standardise_outcome(0.0), context.standardise_outcome(horizon)
    return MeanEffect(context, contrast, function, limits)
