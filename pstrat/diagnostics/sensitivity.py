"""Sensitivity analyses: an effect as a function of a violation's size, and its tipping point."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.designs.intermediate import get_monotonicity
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.fit_bounds import build_trimming_bounds, estimate_trimming_bounds
from pstrat.estimands.ignorability_sensitivity import OutcomeGapSlope
from pstrat.estimands.instrument_sensitivity import ViolatedInstrumentEffect
from pstrat.estimands.odds_ratio_sensitivity import MAX_ODDS_RATIO, OddsRatioEffect
from pstrat.estimands.summary import FitSummary
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import compute_estimand
from pstrat.results import plots
from pstrat.results.bounds import Bounds
from pstrat.results.estimate import compute_tail_probabilities

#: The default grid extends to this multiple of the tipping point.
GRID_MARGIN_FACTOR = 1.3
_MAX_DEFIER_SHARE = 0.5
_SIZE_PARAMETERS = ("direct_effect", "defier_share", "outcome_gap", "odds_ratio")
_DEFAULT_ODDS_RATIOS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, np.inf)
#: The effect need not be monotone in the odds ratio, so these are searched in order.
_SEARCHED_ODDS_RATIOS = (MAX_ODDS_RATIO, 1e3, 100, 30, 10, 3, 1, 0.3, 0.1, 0.01, 1 / MAX_ODDS_RATIO)


@dataclass(frozen=True)
class Violation:
    """The arguments of `Fit.sensitivity` that state a violation."""

    direct_effect: Any = None
    defier_share: Any = None
    defier_effect: float | None = None
    outcome_gap: Any = None
    odds_ratio: Any = None


@dataclass(frozen=True, eq=False)
class EffectSensitivity:
    """Draws of shape (n_draws, n_sizes) of an effect, at each size of one violation.

    Attributes
    ----------
    parameter_name : str
        The argument of `Fit.sensitivity` that `sizes` are values of.
    tipping_point : float or None
        The smallest violation that changes whether the interval includes zero.
    includes_zero : bool
        Whether the interval includes zero with no violation.
    """

    parameter_name: str
    sizes: np.ndarray
    draws: np.ndarray
    tipping_point: float | None
    includes_zero: bool
    title: str
    axis_labels: tuple[str, str]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class BoundsSensitivity:
    """The bounds at each share of `excluded_stratum`, which monotonicity rules out."""

    sizes: np.ndarray
    bounds: list[Bounds]
    tipping_point: float | None
    max_share: float
    excluded_stratum: str


def analyse_sensitivity(
    context: InferenceContext,
    summary: FitSummary,
    contrast: Contrast,
    violation: Violation,
    ci_prob: float,
) -> EffectSensitivity | BoundsSensitivity:
    """Vary the violation that is given, or by default the design's assumption on the outcome."""
    design = context.design
    _validate_violation(violation, design)
    if violation.odds_ratio is not None:
        return _vary_odds_ratio(context, summary, contrast, violation.odds_ratio, ci_prob)
    if violation.defier_share is not None:
        if design.supports(Capability.INTERMEDIATE_EVENT):
            return _vary_excluded_stratum(context, contrast, violation.defier_share, ci_prob)
        return _vary_defier_share(context, summary, contrast, violation, ci_prob)
    is_gap_default = violation.direct_effect is None and design.strata.is_ignorable
    if violation.outcome_gap is not None or is_gap_default:
        return _vary_outcome_gap(context, summary, contrast, violation.outcome_gap, ci_prob)
    return _vary_direct_effect(context, contrast, violation.direct_effect, ci_prob)


def _validate_violation(violation: Violation, design: StudyDesign) -> None:
    names = [name for name in _SIZE_PARAMETERS if getattr(violation, name) is not None]
    if len(names) > 1:
        raise ValueError(f"Vary one violation at a time; got {' and '.join(names)}.")
    if not design.has_default_assumptions:
        raise UnsupportedEstimandError(
            f"This model already allows {' and '.join(design.list_relaxed_assumptions())}. For "
            "Fit.sensitivity, refit with the default strata."
        )
    if violation.defier_effect is not None and design.strata.has_joint_uptake:
        design.require_capability(Capability.BINARY_COMPLIANCE, "defier_effect")
    if violation.defier_effect is not None and (
        violation.defier_share is None or Assumption.EXCLUSION not in design.assumptions
    ):
        raise ValueError(
            f"defier_effect={violation.defier_effect!r} needs defier_share, the shares of defiers "
            "to try, and a model that assumes exclusion."
        )


def _vary_direct_effect(
    context: InferenceContext, contrast: Contrast, sizes: Any, ci_prob: float
) -> EffectSensitivity:
    def compute_draws(direct_effect: Any) -> np.ndarray:
        estimand = ViolatedInstrumentEffect(context, contrast, direct_effect)
        return compute_estimand(estimand, context)["effect"]

    compute_draws(0.0)  # Raises UnsupportedEstimandError if the analysis does not apply.
    itt = compute_estimand(MeanEffect(context, contrast), context)["itt"]
    if sizes is None:
        grid_limit = np.abs(np.quantile(itt, compute_tail_probabilities(ci_prob))).max()
        sizes = build_symmetric_grid(GRID_MARGIN_FACTOR * grid_limit, 10)
    limit = 2 * np.abs(itt).max()
    curve = _compute_effect_curve("direct_effect", sizes, compute_draws, (-limit, limit), ci_prob)
    return replace(curve, axis_labels=("direct effect of the instrument on the outcome", "LATE"))


def _vary_defier_share(
    context: InferenceContext,
    summary: FitSummary,
    contrast: Contrast,
    violation: Violation,
    ci_prob: float,
) -> EffectSensitivity:
    context.design.require_capability(Capability.BINARY_COMPLIANCE, "defier_share")
    defier_effect = 0.0 if violation.defier_effect is None else violation.defier_effect
    if np.ndim(defier_effect) or not np.isfinite(defier_effect):
        raise ValueError(f"defier_effect must be one finite number; got {defier_effect!r}.")
    sizes = validate_sizes("defier_share", violation.defier_share)
    if sizes.min() < 0 or sizes.max() > _MAX_DEFIER_SHARE:
        raise ValueError(
            f"defier_share must lie between 0 and {_MAX_DEFIER_SHARE}; "
            f"got {violation.defier_share!r}."
        )

    def compute_draws(defier_share: Any) -> np.ndarray:
        estimand = ViolatedInstrumentEffect(context, contrast, 0.0, defier_share, defier_effect)
        return compute_estimand(estimand, context)["effect"]

    limits = [_MAX_DEFIER_SHARE] if defier_effect else []
    curve = _compute_effect_curve("defier_share", sizes, compute_draws, limits, ci_prob)
    share_by_uptake = dict(
        zip(context.design.strata.uptake, summary.reported["stratum_share"].mean(0), strict=True)
    )
    # Defiers are observed as never-takers in one arm and as always-takers in the other.
    max_share = min(share_by_uptake.get((0, 0), 0.0), share_by_uptake.get((1, 1), 0.0))
    return replace(
        curve,
        axis_labels=(f"share of defiers, whose effect is {defier_effect:g}", "LATE"),
        notes=(f"The data allow a share of defiers of about {max_share:.3g} at most.",),
    )


def _get_reported_effect(
    context: InferenceContext, summary: FitSummary, contrast: Contrast
) -> np.ndarray:
    stored_draws = summary.get_effect_draws(context.design, contrast)
    return (stored_draws or compute_estimand(MeanEffect(context, contrast), context))["effect"]


def _vary_outcome_gap(
    context: InferenceContext, summary: FitSummary, contrast: Contrast, sizes: Any, ci_prob: float
) -> EffectSensitivity:
    estimand = OutcomeGapSlope(context, contrast)
    slope = compute_estimand(estimand, context)["slope"]
    effect = _get_reported_effect(context, summary, contrast)

    def compute_draws(outcome_gap: Any) -> np.ndarray:
        return effect + slope * outcome_gap

    outcome_sd = context.observation.exact_outcomes[context.observation.has_outcome].std()
    limits = -100 * outcome_sd, 100 * outcome_sd
    if sizes is None:
        curve = _compute_effect_curve("outcome_gap", 0.0, compute_draws, limits, ci_prob)
        grid_limit = np.clip(
            GRID_MARGIN_FACTOR * abs(curve.tipping_point or np.inf), outcome_sd, 4 * outcome_sd
        )
        sizes = build_symmetric_grid(grid_limit, 8)
    outcome, names = context.study.roles["outcome"], context.design.strata.names
    descriptions: dict[int, list[str]] = {1: [], -1: []}
    for arm, strata in estimand.other_strata.items():
        members = " and ".join(repr(names[stratum]) for stratum in strata)
        descriptions[estimand.gap_signs[arm]].append(f"{members} in arm {arm}")
    first_description, other_descriptions = " and ".join(descriptions[1]), descriptions[-1]
    definition = (
        f"The gap is how much higher the mean of {outcome!r} is for {first_description} than for "
        f"{contrast.name!r} with the same covariates, in its own units"
        + "".join(f"; and how much lower for {other}" for other in other_descriptions)
        + ". Principal ignorability says that it is 0."
    )
    return replace(
        _compute_effect_curve("outcome_gap", sizes, compute_draws, limits, ci_prob),
        title=f"Sensitivity of the effect in {contrast.name!r} to principal ignorability",
        axis_labels=(
            f"gap in {outcome!r} between the other strata and {contrast.name!r}",
            "effect",
        ),
        notes=(definition,),
    )


def _vary_odds_ratio(
    context: InferenceContext, summary: FitSummary, contrast: Contrast, sizes: Any, ci_prob: float
) -> EffectSensitivity:
    """Replace monotonicity by an odds ratio between the potential events."""
    from scipy.optimize import brentq

    context.design.require_capability(Capability.INTERMEDIATE_EVENT, "odds_ratio")
    odds_ratios = _validate_odds_ratios(_DEFAULT_ODDS_RATIOS if sizes is True else sizes)

    @cache
    def compute_draws(odds_ratio: float) -> np.ndarray:
        if odds_ratio == np.inf:
            return _get_reported_effect(context, summary, contrast)
        return compute_estimand(OddsRatioEffect(context, contrast, odds_ratio), context)["effect"]

    def compute_interval(odds_ratio: float) -> np.ndarray:
        return np.quantile(compute_draws(odds_ratio), compute_tail_probabilities(ci_prob))

    def compute_endpoint(log_odds_ratio: float, index: int) -> float:
        return float(compute_interval(np.exp(log_odds_ratio))[index])

    monotone_interval, tipping_point = compute_interval(np.inf), None
    for larger, smaller in pairwise([np.inf, *np.log(_SEARCHED_ODDS_RATIOS)]):
        is_crossed = compute_interval(np.exp(smaller)) * monotone_interval < 0
        roots = [
            brentq(compute_endpoint, smaller, larger, args=(index,), xtol=1e-3)
            if larger < np.inf
            else smaller
            for index in np.flatnonzero(is_crossed)
        ]
        if roots:
            tipping_point = float(np.exp(max(roots)))
            break
    return EffectSensitivity(
        "odds_ratio",
        odds_ratios,
        np.hstack([compute_draws(odds_ratio) for odds_ratio in odds_ratios]),
        tipping_point,
        includes_zero=bool(monotone_interval[0] < 0 < monotone_interval[1]),
        title=f"Sensitivity of the effect in {contrast.name!r} to monotonicity",
        axis_labels=("odds ratio between the potential events", "effect"),
        notes=(
            f"The odds ratio is between {context.study.roles['intermediate']!r} under treatment "
            "and under control, given the covariates. It is infinite under monotonicity, and 1 if "
            "they are independent. Principal ignorability is still assumed.",
        ),
    )


def _validate_odds_ratios(values: Any) -> np.ndarray:
    odds_ratios = np.atleast_1d(np.asarray(values, np.float64))
    is_valid = (odds_ratios == np.inf) | (
        (odds_ratios >= 1 / MAX_ODDS_RATIO) & (odds_ratios <= MAX_ODDS_RATIO)
    )
    if odds_ratios.ndim > 1 or not odds_ratios.size or not is_valid.all():
        raise ValueError(
            f"odds_ratio must be True, or numbers from {1 / MAX_ODDS_RATIO:g} to "
            f"{MAX_ODDS_RATIO:g}, or inf for monotonicity; got {values!r}."
        )
    return odds_ratios


def _vary_excluded_stratum(
    context: InferenceContext, contrast: Contrast, sizes: Any, ci_prob: float
) -> BoundsSensitivity:
    """Vary the share of people who have the event only in the arm where it is rarer."""
    if contrast.name != "always":
        raise UnsupportedEstimandError(
            f"defier_share is for stratum='always'; got stratum={contrast.name!r}."
        )
    monotonicity = get_monotonicity(context.design.strata)
    estimand = build_trimming_bounds(context, contrast, monotonicity)
    # Each such person replaces one in "always", and one in "never".
    always_share, never_share = estimand.estimate_share(), 0.0
    if "never" in context.design.strata.names:
        never_share = replace(estimand, stratum_name="never").estimate_share()
    max_share = max(min(0.99 * always_share, never_share), 0.0)
    if sizes is True:
        sizes = plots.build_round_grid(max_share, 10)
    else:
        sizes = validate_sizes("defier_share", sizes)
    if sizes.min() < 0 or sizes.max() > max_share:
        raise ValueError(
            f"The data allow a defier_share from 0 to {max_share:.3g} only; got {sizes.tolist()}."
        )

    @cache
    def estimate_bounds(share: float) -> Bounds:
        relaxed_estimand = replace(estimand, defier_fraction=share / always_share)
        return estimate_trimming_bounds(relaxed_estimand, context)

    lower, upper = estimate_bounds(0.0).interval(ci_prob)
    tipping_point: float | None = 0.0
    if not lower <= 0 <= upper:
        tipping_point = find_tipping_point(
            lambda share: estimate_bounds(share).interval(ci_prob), [max_share], tolerance=1e-4
        )
    excluded_stratum = {"increasing": "if_control", "decreasing": "if_treated"}.get(
        str(monotonicity), "people moved against the direction at their covariates"
    )
    bounds = list(map(estimate_bounds, sizes))
    return BoundsSensitivity(sizes, bounds, tipping_point, max_share, excluded_stratum)


def _compute_effect_curve(
    parameter_name: str,
    sizes: Any,
    compute_draws: Callable[[Any], np.ndarray],
    limits: Iterable[float],
    ci_prob: float,
) -> EffectSensitivity:
    sizes = validate_sizes(parameter_name, sizes)

    def compute_interval(size: float) -> np.ndarray:
        return np.quantile(compute_draws(size), compute_tail_probabilities(ci_prob))

    lower, upper = compute_interval(0.0)
    return EffectSensitivity(
        parameter_name,
        sizes,
        compute_draws(sizes),
        find_tipping_point(compute_interval, limits),
        includes_zero=bool(lower < 0 < upper),
        title="Sensitivity of the LATE",
        axis_labels=(parameter_name, "effect"),
    )


def find_tipping_point(
    compute_interval: Callable[[float], Any], limits: Iterable[float], tolerance: float = 1e-8
) -> float | None:
    """Return the size nearest 0, up to any of `limits`, at which an end of the interval is zero."""
    from scipy.optimize import brentq

    def compute_endpoint(size: float, index: int) -> float:
        return float(compute_interval(size)[index])

    roots = [
        brentq(compute_endpoint, 0.0, limit, args=(index,), xtol=tolerance * abs(limit))
        for limit in limits
        for index in (0, 1)
        if compute_endpoint(0.0, index) * compute_endpoint(limit, index) < 0
    ]
    return min(roots, key=abs, default=None)


def build_symmetric_grid(grid_limit: float, max_steps: int) -> np.ndarray:
    steps = plots.build_round_grid(grid_limit, max_steps)
    return np.concatenate([-steps[:0:-1], steps])


def validate_sizes(parameter_name: str, values: Any) -> np.ndarray:
    sizes = np.atleast_1d(np.asarray(values, np.float64))
    if sizes.ndim > 1 or not sizes.size or not np.isfinite(sizes).all():
        raise ValueError(
            f"{parameter_name} must be a number or a list of finite numbers; got {values!r}."
        )
    return sizes
