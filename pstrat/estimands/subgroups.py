"""The effect in each level of several factors, taken one at a time, with interaction tests."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pstrat.data.arguments import require_choice
from pstrat.data.follow_up import find_group_follow_up_ends
from pstrat.data.study import Study
from pstrat.data.terms import normalize_names
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.group_effects import (
    EffectOptions,
    GroupEffects,
    build_population,
    convert_to_scale,
    estimate_group_effects,
    find_side_rows,
)
from pstrat.estimands.groups import RowGroups, find_groups
from pstrat.estimands.hazard_ratio import HazardRatio
from pstrat.estimands.summary import FitSummary
from pstrat.estimands.survival import list_contrast_arms
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.covariance import compute_matrix_power
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.population import Population
from pstrat.results.draws import compute_central_std_error

_SCALES = ("difference", "ratio", "odds_ratio", "hazard_ratio")


class InteractionTest(NamedTuple):
    """The Wald test that some groups' effects are equal. Without a test, `df` is 0."""

    statistic: float = np.nan
    df: int = 0
    p_value: float = np.nan


class FactorEffects(NamedTuple):
    """The effect in each level of one factor. It is NaN for a level with no estimate.

    Attributes
    ----------
    estimates, std_errors : ndarray of shape (n_levels,)
    draws : ndarray of shape (n_draws, n_levels)
    mean_effects : GroupEffects or None
        The source of these values; None for hazard ratios.
    """

    groups: RowGroups
    estimates: np.ndarray
    std_errors: np.ndarray
    draws: np.ndarray
    test: InteractionTest
    warnings: tuple[str, ...]
    mean_effects: GroupEffects | None = None


class SubgroupEffects(NamedTuple):
    """A contrast's effect on `scale`: in the whole study, and by the name of each factor."""

    context: InferenceContext
    contrast: Contrast
    scale: str
    overall: FactorEffects
    by_factor: dict[str, FactorEffects]


def estimate_subgroup_effects(
    context: InferenceContext,
    contrast: Contrast,
    factors: Any,
    bins: Mapping[str, Any] | None,
    scale: str,
    summary: FitSummary,
) -> SubgroupEffects:
    """Validate the arguments of `Fit.compare_subgroups`, and estimate each factor's levels."""
    require_choice("scale", scale, _SCALES)
    groups = _find_factor_groups(context, factors, {} if bins is None else bins)

    def estimate_levels(levels: RowGroups) -> FactorEffects:
        if scale == "hazard_ratio":
            return _estimate_hazard_ratios(context, contrast, levels)
        stored_draws = summary.get_effect_draws(context.design, contrast)
        options = EffectOptions(scale=scale)
        effects = estimate_group_effects(
            MeanEffect(context, contrast), levels, options, stored_draws
        )
        values = effects.estimates, effects.std_errors, effects.draws
        return FactorEffects(
            levels, *values, _test_means(effects), effects.result.warnings, effects
        )

    overall = estimate_levels(find_groups(context.study.table, context.inputs, None, None))
    by_factor = {name: estimate_levels(levels) for name, levels in groups.items()}
    return SubgroupEffects(context, contrast, scale, overall, by_factor)


def _find_factor_groups(
    context: InferenceContext, factors: Any, bins: Mapping[str, Any]
) -> dict[str, RowGroups]:
    if not (names := normalize_names("factors", factors)):
        raise ValueError(
            f"factors must name some of {list(context.inputs.sources)}; got {factors!r}."
        )
    if not isinstance(bins, Mapping):
        raise TypeError(f"bins must be a dict by factor, such as bins={{'age': 2}}; got {bins!r}.")
    bins = {str(name): value for name, value in bins.items()}
    if unknown := sorted(bins.keys() - set(names)):
        raise ValueError(f"bins names {unknown}, which factors={names} does not. Add or remove it.")
    groups = {}
    for name in names:
        groups[name] = find_groups(context.study.table, context.inputs, name, bins.get(name))
        if (level_count := len(groups[name].labels)) > CONFIG.max_joint_groups:
            raise ValueError(
                f"The factor {name!r} has {level_count:,} levels, and at most "
                f"{CONFIG.max_joint_groups} are compared. Merge levels, or use Fit.effect."
            )
    return groups


def _test_means(effects: GroupEffects) -> InteractionTest:
    """Test the groups that have an estimate, other than the group of missing values."""
    estimand, scale = effects.estimand, effects.options.scale
    estimates, draws = effects.estimates, effects.draws
    is_tested = ~np.isnan(estimates) & ~effects.groups.labels.isna()
    if not all(
        map(estimand.context.is_identified, estimand.build_moments(estimand.context.design))
    ):
        return InteractionTest()
    if is_tested.sum() < 2:
        return InteractionTest()
    if effects.is_uncorrected:  # The model's posterior shrinks the differences that are tested.
        population = build_population(estimand, effects.groups, effects.options)
        result = compute_estimand(estimand, estimand.context, population, Mode.DESIGN_BASED)
        estimates, draws = convert_to_scale(estimand, result, scale)
        is_tested &= ~np.isnan(estimates)
    estimates, draws = estimates[is_tested], draws[:, is_tested]
    if scale != "difference":
        estimates, draws = (np.log(x.clip(np.finfo(float).tiny)) for x in (estimates, draws))
    return compute_interaction_test(estimates, np.cov(draws, rowvar=False))


def _estimate_hazard_ratios(
    context: InferenceContext, contrast: Contrast, groups: RowGroups
) -> FactorEffects:
    """Estimate each level by itself, over the follow-up that it supports."""
    if context.study.event is None:
        raise UnsupportedEstimandError(
            "scale='hazard_ratio' is for censored times. Fit a Model with event=."
        )
    estimand = HazardRatio.from_arguments(context, contrast, None, None)
    estimates, draws, warnings = _compute_level_ratios(estimand, groups, Mode.REPORTED)
    std_errors, test = compute_central_std_error(draws), InteractionTest()
    if len(estimates) > 1:
        tested_estimates, tested_draws = estimates, draws
        if context.uncorrected_reason or context.effect_prior:  # Either makes the levels dependent.
            tested_estimates, tested_draws, _ = _compute_level_ratios(
                estimand, groups, Mode.DESIGN_BASED
            )
        is_tested = ~np.isnan(tested_estimates) & ~groups.labels.isna()
        # A draw with no event in an arm is an outlier, which would inflate a variance.
        variances = compute_central_std_error(np.log(tested_draws[:, is_tested])) ** 2
        test = compute_interaction_test(np.log(tested_estimates[is_tested]), np.diag(variances))
    return FactorEffects(groups, estimates, std_errors, draws, test, warnings)


def _compute_level_ratios(
    estimand: HazardRatio, groups: RowGroups, mode: Mode
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the levels' estimates, their draws and any warnings."""
    context, study = estimand.context, estimand.context.study
    if not groups.codes.any():
        result = compute_estimand(estimand, context, mode=mode)
        return result["estimate"][0], result["ratio"], result.warnings
    ends = find_group_follow_up_ends(study, groups.codes, list_contrast_arms(estimand.contrast))
    has_event, side_rows, results = find_event_rows(study), find_side_rows(estimand), {}
    for level, end in enumerate(ends.clip(max=estimand.end).tolist()):
        is_in_level = groups.codes == level
        event_rows = is_in_level & has_event & (study.outcome <= end)
        if all((event_rows & rows).any() for rows in side_rows):
            population = Population(np.where(is_in_level, 0, -1))
            with suppress(UnsupportedEstimandError):  # The estimated risk is 0 in one arm.
                results[level] = compute_estimand(
                    replace(estimand, end=end), context, population, mode
                )
    draw_count = max((len(result["ratio"]) for result in results.values()), default=1)
    estimates, draws = np.full(len(ends), np.nan), np.full((draw_count, len(ends)), np.nan)
    for level, result in results.items():
        estimates[level], draws[:, level] = result["estimate"].item(), result["ratio"][:, 0]
    warnings = [warning for result in results.values() for warning in result.warnings]
    if absent_count := len(ends) - len(results):
        warnings.append(f"{absent_count} level(s) have no hazard ratio: one arm has no event.")
    return estimates, draws, tuple(dict.fromkeys(warnings))


def compute_interaction_test(estimates: np.ndarray, covariance: np.ndarray) -> InteractionTest:
    """Test that `estimates` (n_groups,) are equal, given `covariance` (n_groups, n_groups)."""
    if len(estimates) < 2:
        return InteractionTest()
    differences = np.diff(estimates)
    covariance = np.diff(np.diff(covariance), axis=0)
    precision = compute_matrix_power(covariance, -1)
    if not (df := round(np.trace(precision @ covariance))):
        return InteractionTest()
    statistic = float(differences @ precision @ differences)
    return InteractionTest(statistic, df, float(special.chdtrc(df, statistic)))


def get_contrast_arm_rows(context: InferenceContext, contrast: Contrast) -> dict[str, np.ndarray]:
    """Return the masks of the rows in the contrast's "treated" and "control" arms."""
    return {
        "treated": np.isin(context.study.arm, [c.treated_arm for c in contrast.comparisons]),
        "control": np.isin(context.study.arm, [c.control_arm for c in contrast.comparisons]),
    }


def find_event_rows(study: Study) -> np.ndarray | None:
    """Return the mask of rows with the outcome's event, or None if it is not binary or a time."""
    if study.event is None:
        return study.outcome == 1 if study.binary_outcome else None
    return (study.event == (study.roles["cause"] or 1)) & ~np.isnan(study.outcome)
