"""Effects in groups of rows, on a chosen scale and for a chosen population."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from pstrat.data.arguments import require_choice
from pstrat.data.follow_up import find_group_follow_up_ends
from pstrat.designs.capabilities import Capability, UnsupportedEstimandError
from pstrat.designs.strata import Cell
from pstrat.estimands.effects import ContrastEstimand, MeanEffect
from pstrat.estimands.groups import RowGroups
from pstrat.estimands.sample_effect import compute_sample_effect
from pstrat.estimands.survival import get_restriction, list_contrast_arms
from pstrat.inference.config import CONFIG
from pstrat.inference.engine import EstimandResult, Mode, compute_estimand
from pstrat.inference.estimates import Estimator
from pstrat.inference.population import Population
from pstrat.results.draws import compute_central_std_error

#: The people whom each value of `estimand=` averages over, given a plural noun for the stratum.
POPULATION_LABELS = {
    "population": "the population's {}",
    "mixed": "{} with the sample's covariates",
    "sample": "the sample's own {}",
    "treated": "the population's treated {}",
}
_SCALES = ("difference", "ratio", "odds_ratio")


@dataclass(frozen=True)
class EffectOptions:
    """The arguments of `Fit.effect` that define the estimand, other than its groups."""

    estimand: str = "population"
    scale: str = "difference"
    trim: float | None = None
    is_pairwise: bool = False

    def __post_init__(self) -> None:
        require_choice("estimand", self.estimand, POPULATION_LABELS)
        require_choice("scale", self.scale, _SCALES)
        if self.trim is not None and not 0 <= self.trim < 0.5:
            raise ValueError(f"trim must lie between 0 and 0.5, such as 0.05; got {self.trim!r}.")


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """The effect in each group, or the difference between each pair of groups.

    Attributes
    ----------
    result : EstimandResult
        `MeanEffect`'s quantities by group. They are NaN for a group with no estimate.
    index : pandas.Index of length n
    estimates, std_errors : ndarray of shape (n,)
    draws : ndarray of shape (n_draws, n)
        On the requested scale.
    """

    estimand: MeanEffect
    options: EffectOptions
    groups: RowGroups
    result: EstimandResult
    index: pd.Index
    estimates: np.ndarray
    std_errors: np.ndarray
    draws: np.ndarray

    @property
    def is_uncorrected(self) -> bool:
        return self.result.estimator is Estimator.POSTERIOR

    def compute_group_shares(self) -> np.ndarray:
        """Return each group's share of the contrast's strata, among the groups with an estimate."""
        codes, weights = self.groups.codes, self.estimand.context.study.weights
        masses = np.bincount(codes[codes >= 0], weights[codes >= 0]) * self.result[
            "first_stage"
        ].mean(0)
        return masses / (np.nansum(masses) or np.nan)


def estimate_group_effects(
    estimand: MeanEffect,
    groups: RowGroups,
    options: EffectOptions,
    summary_draws: Mapping[str, np.ndarray],
) -> GroupEffects:
    """Estimate the effects. `summary_draws` holds the fit's stored draws for the whole study."""
    context = estimand.context
    if options.scale != "difference":
        context.design.require_capability(Capability.DISCRETE_STRATA, f"scale={options.scale!r}")
    if options.scale == "odds_ratio" and not context.study.binary_outcome:
        raise ValueError(
            f"scale='odds_ratio' needs a binary outcome, which {context.study.roles['outcome']!r} "
            "is not. Use scale='ratio'."
        )
    if options.trim:
        groups = groups.select_rows(context.propensities.min(axis=0) >= options.trim)
    population = build_population(estimand, groups, options)
    if options.estimand == "sample":
        result = compute_sample_effect(estimand, population)
    else:
        mode = Mode.MODEL if options.estimand == "mixed" else Mode.REPORTED
        result = compute_estimand(estimand, context, population, mode)
    if options.estimand == "population" and population.is_whole_study:
        result = replace(result, draws={**result.draws, **summary_draws})
    if options.estimand != "mixed":
        result = _mask_groups_without_data(estimand, groups, result)

    index, (estimates, draws) = groups.labels, convert_to_scale(estimand, result, options.scale)
    if options.is_pairwise:
        first, second, index = _list_group_pairs(index)
        estimates, draws = estimates[second] - estimates[first], draws[:, second] - draws[:, first]
    std_errors = draws.std(axis=0)
    if options.scale != "difference":  # A ratio of means need not have a variance.
        std_errors = compute_central_std_error(draws)
    return GroupEffects(estimand, options, groups, result, index, estimates, std_errors, draws)


def build_population(estimand: MeanEffect, groups: RowGroups, options: EffectOptions) -> Population:
    if options.estimand != "treated":
        return Population(groups.codes)
    context, contrast = estimand.context, estimand.contrast
    context.design.require_capability(Capability.DISCRETE_STRATA, "estimand='treated'")
    if not context.design.is_treatment_effect(contrast):
        raise UnsupportedEstimandError(
            f"estimand='treated' is for a stratum that is treated in one arm only, which "
            f"{contrast.name!r} is not."
        )
    treated_arms = sorted({comparison.treated_arm for comparison in contrast.comparisons})
    return Population(groups.codes, context.propensities[treated_arms].sum(axis=0))


def find_side_rows(estimand: ContrastEstimand) -> list[np.ndarray]:
    """Return, for the treated and control sides, the rows with an outcome in the strata's cells."""
    context, masks = estimand.context, []
    strata = context.design.strata
    for side in (1, 2):
        cells = [
            strata.cells.index(Cell(c[side], strata.uptake[c.stratum][c[side]]))
            for c in estimand.contrast.comparisons
        ]
        masks.append(
            np.isin(context.specification.cell_indices, cells) & context.observation.has_outcome
        )
    return masks


def _mask_groups_without_data(
    estimand: MeanEffect, groups: RowGroups, result: EstimandResult
) -> EstimandResult:
    """Give no estimate to a group that has no outcome where the contrast's strata would be."""
    context, has_data = estimand.context, np.ones(len(groups.labels), bool)
    for is_counted in find_side_rows(estimand):
        has_data &= np.isin(range(len(has_data)), groups.codes[is_counted])
    horizon, _ = get_restriction(estimand)
    if horizon is not None and len(has_data) > 1:
        arms = list_contrast_arms(estimand.contrast)
        has_data &= find_group_follow_up_ends(context.study, groups.codes, arms) >= horizon
    if has_data.all():
        return result
    warning = (
        f"{np.sum(~has_data)} group(s) have no estimate: no row there shows the outcome of "
        f"{estimand.member_label} in one of the two arms"
        f"{'' if horizon is None else ', up to the horizon'}."
    )
    draws = {name: np.where(has_data, values, np.nan) for name, values in result.draws.items()}
    return replace(result, draws=draws, warnings=(warning, *result.warnings))


def convert_to_scale(
    estimand: MeanEffect, result: EstimandResult, scale: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return estimates and draws. A ratio's estimate is the ratio of the two estimated means."""
    if scale == "difference":
        return result["effect"].mean(axis=0), result["effect"]
    treated, control = result["treated_mean"], result["control_mean"]
    upper_limit = 1 if scale == "odds_ratio" else np.inf
    if ((control <= 0) | (treated < 0) | (treated >= upper_limit) | (control > upper_limit)).any():
        raise UnsupportedEstimandError(
            f"In some draws the mean outcome of {estimand.contrast.name!r} is not positive, or a "
            f"risk is not below 1, so scale={scale!r} is not defined. Use scale='difference', or "
            "the population estimand and larger groups."
        )

    def compute_ratio(treated: np.ndarray, control: np.ndarray) -> np.ndarray:
        ratio = treated / control
        return ratio * (1 - control) / (1 - treated) if scale == "odds_ratio" else ratio

    return compute_ratio(treated.mean(axis=0), control.mean(axis=0)), compute_ratio(
        treated, control
    )


def _list_group_pairs(labels: pd.Index) -> tuple[np.ndarray, np.ndarray, pd.Index]:
    """Return the indices of each pair's first and second group, and the pairs' labels."""
    if not 2 <= len(labels) <= CONFIG.max_joint_groups:
        raise ValueError(
            f"contrasts=True needs from two groups to {CONFIG.max_joint_groups}, not "
            f"{len(labels)}. Change by= or bins=."
        )
    names = []
    for key in labels:
        parts = zip(labels.names, key if labels.nlevels > 1 else [key], strict=True)
        # A bare number or truth value says nothing without its column.
        text = ", ".join(
            part if isinstance(part, str) else f"{name} = {part}" for name, part in parts
        )
        names.append(f"({text})" if " " in text else text)
    pairs = list(combinations(range(len(labels)), 2))
    pair_labels = [f"{names[second]} minus {names[first]}" for first, second in pairs]
    first_indices, second_indices = np.transpose(pairs)
    return first_indices, second_indices, pd.Index(pair_labels, name="contrast")
