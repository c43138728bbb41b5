"""The leaves of a tree as conditions on the encoded covariates, and their text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.data.terms import normalize_names
from pstrat.inference.context import InferenceContext
from pstrat.model.inputs import ModelInputs


class SplitCondition(NamedTuple):
    """Whether the raw column `column_index` is above `cutpoint`, or else at most `cutpoint`."""

    column_index: int
    cutpoint: float
    is_above: bool


#: The conditions on the path from the root to a leaf.
type LeafRule = tuple[SplitCondition, ...]


def list_covariate_columns(inputs: ModelInputs) -> list[int]:
    """Return the indices of the raw columns, without the levels' arm shares."""
    share_indices = {index for reading in inputs.selections for index in reading.arm_share_indices}
    return [index for index in range(len(inputs.names)) if index not in share_indices]


def select_split_columns(inputs: ModelInputs, covariates: Any) -> list[int]:
    """Return those of `list_covariate_columns` that encode `covariates`; by default all."""
    names, indices = normalize_names("covariates", covariates), list_covariate_columns(inputs)
    choices = list(dict.fromkeys(inputs.column_sources[index] for index in indices))
    if unknown := [name for name in names if name not in choices]:
        raise ValueError(
            f"covariates={unknown} are not covariates of the model, or are categories with many "
            f"levels. Choose from {choices}."
        )
    if not indices:
        raise ValueError("The model has only categories with many levels. Use Fit.effect(by=).")
    return [index for index in indices if not names or inputs.column_sources[index] in names]


def split_rule(
    context: InferenceContext, rule: LeafRule, column_index: int, lower: float, upper: float
) -> tuple[LeafRule, LeafRule]:
    """Split `rule` between two consecutive values of a column, at a number with few digits."""
    cutpoint = float(lower)
    if not _is_date(context, column_index):
        values = lower, (lower + upper) / 2
        rounded = (float(f"{value:.{digits}g}") for digits in range(4, 18) for value in values)
        cutpoint = next(value for value in rounded if lower <= value < upper)
    below, above = (SplitCondition(column_index, cutpoint, is_above) for is_above in (False, True))
    return (*rule, below), (*rule, above)


def find_leaf_indices(rules: Sequence[LeafRule], raw: np.ndarray) -> np.ndarray:
    """Return the leaf of each row of `raw`, which has shape (n_columns, n_rows)."""
    indices = np.zeros(raw.shape[1], np.intp)
    for index, rule in enumerate(rules):
        is_in_leaf = np.ones(raw.shape[1], bool)
        for column_index, cutpoint, is_above in rule:
            is_in_leaf &= (raw[column_index] > cutpoint) == is_above
        indices[is_in_leaf] = index
    return indices


def describe_rule(context: InferenceContext, rule: LeafRule) -> str:
    """Write one condition for each column and side: a later one is always the tighter."""
    texts = {
        (context.inputs.names[condition.column_index], -condition.is_above): _describe_condition(
            context, condition
        )
        for condition in rule
    }
    return " and ".join(text for _, text in sorted(texts.items())) or "all"


def _describe_condition(context: InferenceContext, condition: SplitCondition) -> str:
    inputs, (column_index, cutpoint, is_above) = context.inputs, condition
    name, source = inputs.names[column_index], inputs.column_sources[column_index]
    values = inputs.patterns.raw[column_index]
    is_indicator = np.isin(values, [0, 1]).all()
    if is_indicator and name.startswith(f"{source}["):
        text = f"{source} {'is' if is_above else 'is not'} {name[len(source) + 1 : -1]}"
    elif is_indicator:
        text = name if is_above else f"not {name}"
    elif _is_date(context, column_index):
        date = str(pd.Timestamp(cutpoint, unit="D").round("s")).removesuffix(" 00:00:00")
        text = f"{name} {'>' if is_above else '<='} {date}"
    else:
        numbers = (f"{cutpoint:.{digits}g}" for digits in range(4, 18))
        number = next(number for number in numbers if float(number) == cutpoint)
        text = f"{name} {'>' if is_above else '<='} {number}"
    imputed_values = values[inputs.find_imputed_patterns(column_index)]
    return text + " (or missing)" * bool(((imputed_values > cutpoint) == is_above).any())


def _is_date(context: InferenceContext, column_index: int) -> bool:
    name, table = context.inputs.names[column_index], context.study.table
    return name in table and table[name].dtype.kind == "M"
