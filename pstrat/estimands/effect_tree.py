"""A shallow tree of the conditional effects, with sample splitting (Athey and Imbens 2016).

The model is refitted to each half of the rows. The first half's posterior selects the leaves. The
second half's rows and posterior estimate their effects, independently of that selection.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.data.arguments import require_count
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.group_effects import EffectOptions, GroupEffects, estimate_group_effects
from pstrat.estimands.groups import RowGroups
from pstrat.estimands.prediction import compute_mean_contrast, require_covariates
from pstrat.estimands.tree_rules import (
    LeafRule,
    describe_rule,
    find_leaf_indices,
    select_split_columns,
    split_rule,
)
from pstrat.inference.context import InferenceContext
from pstrat.inference.cross_fitting import (
    LONG_CHAIN,
    SHORT_CHAIN,
    build_refit_context,
    fit_row_subsets,
)


class SampleSplit(NamedTuple):
    """The refits to two halves of the rows. `is_held_out` marks the rows of `estimation`."""

    selection: InferenceContext
    estimation: InferenceContext
    is_held_out: np.ndarray


class TreeEffects(NamedTuple):
    """The leaves' effects in the held-out rows, and each leaf's count of all fitted rows."""

    effects: GroupEffects
    row_counts: pd.Series


def fit_sample_split(context: InferenceContext, is_held_out: np.ndarray) -> SampleSplit:
    primary_moments = context.design.build_contrast_moments(context.design.primary_contrast)
    is_corrected = not context.specification.uncorrected_reason and all(
        map(context.is_identified, primary_moments)
    )
    posteriors = fit_row_subsets(
        context, [~is_held_out, is_held_out], SHORT_CHAIN if is_corrected else LONG_CHAIN
    )
    selection, estimation = (build_refit_context(context, posterior) for posterior in posteriors)
    return SampleSplit(selection, estimation, is_held_out)


def validate_tree_options(
    context: InferenceContext, depth: int, min_share: float, covariates: Any
) -> list[int]:
    """Check the arguments of `Fit.effect_tree`, and return the columns that it may split on."""
    require_covariates(context)
    require_count("depth", depth, 1)
    if not 0 <= min_share <= 0.5:
        raise ValueError(f"min_share must lie between 0 and 0.5; got {min_share!r}.")
    return select_split_columns(context.inputs, covariates)


def estimate_tree_effects(
    split: SampleSplit, depth: int, min_share: float, column_indices: list[int]
) -> TreeEffects:
    context, inputs = split.estimation, split.estimation.inputs
    rules = _find_leaf_rules(split.selection, depth, min_share, column_indices)
    codes = find_leaf_indices(rules, inputs.patterns.raw)[inputs.pattern_indices]
    labels = pd.Index([describe_rule(context, rule) for rule in rules], name="group")
    groups = RowGroups(codes, labels).select_rows(split.is_held_out)
    estimand = MeanEffect(context, context.design.primary_contrast)
    effects = estimate_group_effects(estimand, groups, EffectOptions(), {})
    return TreeEffects(effects, pd.Series(np.bincount(codes), labels))


def _find_leaf_rules(
    context: InferenceContext, depth: int, min_share: float, column_indices: list[int]
) -> list[LeafRule]:
    """Fit a tree to the posterior mean effects, with each row weighted by its first stage."""
    from sklearn.tree import DecisionTreeRegressor

    inputs, contrast = context.inputs, context.design.primary_contrast
    first_stage, effect = compute_mean_contrast(context, contrast, context.marginal_rows)
    weights = first_stage.clip(0) * np.bincount(inputs.pattern_indices, context.study.weights)
    if not weights.any():
        return [()]
    values, ranks = zip(
        *(np.unique(column, return_inverse=True) for column in inputs.patterns.raw[column_indices]),
        strict=True,
    )
    regressor = DecisionTreeRegressor(
        max_depth=depth, min_weight_fraction_leaf=min_share, random_state=0
    ).fit(np.transpose(ranks), effect / (effect.std() or 1), sample_weight=weights)

    tree, rules = regressor.tree_, dict[int, LeafRule]({0: ()})
    for node in np.flatnonzero(tree.children_left >= 0).tolist():
        feature, rank = tree.feature[node], int(tree.threshold[node])
        rules[tree.children_left[node]], rules[tree.children_right[node]] = split_rule(
            context, rules.pop(node), column_indices[feature], *values[feature][rank : rank + 2]
        )
    return [rules[leaf] for leaf in sorted(rules)]
