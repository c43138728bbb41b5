"""The bounds of a fit, from its own nuisance functions and weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from pstrat.designs.capabilities import Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.designs.intermediate import (
    AFFECTED_STRATA,
    MONOTONICITY_CHOICES,
    describe_direction_shares,
    describe_monotonicity,
    get_monotonicity,
    require_possible_stratum,
    resolve_monotonicity,
)
from pstrat.estimands.balke_pearl import BalkePearlBounds
from pstrat.estimands.direction_check import check_direction
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.trimming_bounds import TrimmingBounds
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import EstimandResult, Mode, compute_estimand
from pstrat.inference.population import WHOLE_STUDY
from pstrat.results.bounds import Bounds, Limit


def validate_bound_options(monotonicity: Any, dominance: Any) -> None:
    if monotonicity not in (True, False, *MONOTONICITY_CHOICES):
        raise ValueError(
            f"monotonicity must be True or False, or one of {MONOTONICITY_CHOICES}; "
            f"got {monotonicity!r}."
        )
    if dominance not in (True, False):
        raise ValueError(f"dominance must be True or False; got {dominance!r}.")


def estimate_fit_bounds(
    context: InferenceContext, stratum: str | None, monotonicity: bool | str, dominance: bool
) -> Bounds:
    """Estimate a stratum's trimming bounds or, with an instrument, Balke and Pearl's."""
    validate_bound_options(monotonicity, dominance)
    if context.design.supports(Capability.INTERMEDIATE_EVENT):
        contrast = context.design.get_contrast(stratum)
        return _estimate_stratum_bounds(context, contrast, monotonicity, dominance)
    is_given = {
        "stratum": stratum is not None,
        "monotonicity": monotonicity not in (True, "conditional"),
        "dominance": dominance,
    }
    if names := [name for name in is_given if is_given[name]]:
        raise UnsupportedEstimandError(
            f"With an instrument, Fit.bounds gives Balke and Pearl's bounds on everyone's effect. "
            f"Leave out {' and '.join(names)}: that is for a model with intermediate=."
        )
    balke_pearl = BalkePearlBounds(context.design.strata, context.study)
    result = compute_estimand(balke_pearl, context, mode=Mode.DESIGN_BASED)
    return balke_pearl.build_result(_summarise_limits(result))


def _estimate_stratum_bounds(
    context: InferenceContext, contrast: Contrast, requested: bool | str, dominance: bool
) -> Bounds:
    study, monotonicity = context.study, _select_monotonicity(context, requested)
    require_possible_stratum(study, contrast.name, monotonicity)
    estimand = replace(
        build_trimming_bounds(context, contrast, monotonicity), has_dominance=dominance
    )
    bounds = estimate_trimming_bounds(estimand, context)
    if monotonicity is None or bounds.increasing_share is None:
        return bounds
    if monotonicity == "conditional":
        remark: str | None = describe_direction_shares(study, bounds.increasing_share)
    else:
        remark = check_direction(estimand.estimator, estimand.sample, monotonicity)
    return replace(
        bounds, notes=(describe_monotonicity(study, monotonicity), *filter(None, [remark]))
    )


def _select_monotonicity(context: InferenceContext, requested: bool | str) -> str | None:
    """Return the assumption that `Fit.bounds` makes: a key of `MONOTONICITY_CHOICES`, or None."""
    fitted = get_monotonicity(context.design.strata)
    if not isinstance(requested, str):
        return fitted if requested else None
    resolved = resolve_monotonicity(context.study, requested)
    if resolved == "conditional" != fitted:
        raise UnsupportedEstimandError(
            "Fit.bounds(monotonicity='conditional') needs each row's direction, which a model with "
            f"the strata {context.design.strata.names} does not estimate. Refit with "
            "monotonicity='conditional' and no strata=, or use ps.bounds."
        )
    return resolved


def build_trimming_bounds(
    context: InferenceContext, contrast: Contrast, monotonicity: str | None
) -> TrimmingBounds:
    increasing_probability: np.ndarray | float | None = None
    if monotonicity == "conditional" and context.direction is not None:
        increasing_probability = context.direction.in_sample
    elif monotonicity is not None:
        increasing_probability = float(monotonicity == "increasing")
    return TrimmingBounds(
        context.covariate_estimator,
        context.weight_population(WHOLE_STUDY, CONFIG.unmodelled_taper_factor),
        context.family.mean_units,
        contrast.name,
        increasing_probability,
    )


def estimate_trimming_bounds(estimand: TrimmingBounds, context: InferenceContext) -> Bounds:
    result = compute_estimand(estimand, context, mode=Mode.DESIGN_BASED)
    feasible_effect = _estimate_ignorable_effect(context.flat_context, estimand.stratum_name)
    return estimand.build_result(_summarise_limits(result), result["bounds"], feasible_effect)


def _estimate_ignorable_effect(context: InferenceContext, stratum: str) -> float | None:
    """Return the one-step effect under principal ignorability, or None if it is not assumed."""
    if not context.design.has_default_assumptions:
        return None
    estimand = MeanEffect(context, context.design.get_contrast(stratum))
    mode = Mode.DESIGN_BASED if context.uncorrected_reason else Mode.REPORTED
    return float(compute_estimand(estimand, context, mode=mode)["effect"].mean())


def check_fit_direction(context: InferenceContext) -> str | None:
    """Return an alert if the fit assumes one direction of monotonicity that the data refute."""
    if not context.design.supports(Capability.INTERMEDIATE_EVENT):
        return None
    monotonicity = get_monotonicity(context.design.strata)
    if monotonicity is None or monotonicity not in AFFECTED_STRATA:
        return None
    sample = context.weight_population(WHOLE_STUDY, CONFIG.unmodelled_taper_factor)
    return check_direction(context.covariate_estimator, sample, monotonicity)


def _summarise_limits(result: EstimandResult) -> list[Limit]:
    return [Limit(float(draws.mean()), float(draws.std())) for draws in result["bounds"].T]
