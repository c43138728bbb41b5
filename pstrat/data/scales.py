"""Numeric scores for the levels of an ordinal outcome or dose."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.data.binary import BOOLEAN_WORDS
from pstrat.data.categories import is_nonresponse_label
from pstrat.data.columns import Column, get_labels, parse_numbers
from pstrat.data.frames import format_values


def compute_scores(labels: Sequence[str]) -> NDArray[np.float64]:
    """Each level's own value if all are numbers, and otherwise its index."""
    values = parse_numbers(labels)
    return np.arange(len(values), dtype=np.float64) if np.isnan(values).any() else values


def describe_scores(name: str, column: Column) -> list[str]:
    """A note with the scores of ordered words, which may differ from a file's numeric codes."""
    if not isinstance(column, pd.Categorical):
        return []
    labels = get_labels(column)
    if not np.isnan(parse_numbers(labels)).any():
        return []
    return [f"The levels of {name!r} count as 0 to {len(labels) - 1}: {format_values(labels, 12)}."]


def apply_scale(column: pd.Categorical, scale: Sequence[str]) -> pd.Categorical:
    """The column with the categories from which `compute_scores` gives the right scores.

    Words keep the unobserved levels of `scale`, which hold the others' indices in position.
    Numbers are sorted, because results list the labels in ascending order of score.
    """
    observed = get_labels(column)
    values = parse_numbers(observed)
    if not np.isnan(values).any():
        return column.reorder_categories([observed[index] for index in np.argsort(values)])
    excluded = set(_find_nonresponse_levels(scale)) - set(observed)
    return column.set_categories([text for text in scale if text not in excluded])


def _find_nonresponse_levels(scale: Sequence[str]) -> list[str]:
    """Those at either end. In the middle of a scale, "not sure" is a real response."""
    ends = (takewhile(is_nonresponse_label, labels) for labels in (scale, reversed(scale)))
    return list(dict.fromkeys(text for end in ends for text in end))


def check_scale(name: str, role: str, column: pd.Categorical) -> None:
    """Raise ValueError if the indices of an ordered column's levels may misstate its values."""
    labels = get_labels(column)
    remedy = f"If they are levels of one scale, list all in order: levels={{{name!r}: [...]}}."
    if nonresponses := _find_nonresponse_levels(labels):
        raise ValueError(
            f"The {role} {name!r} has {format_values(nonresponses)} at an end of its ordered "
            "levels, where nonresponse would count as an extreme value. Use "
            f"data[{name!r}].cat.remove_categories({nonresponses}) and set missing=. {remedy}"
        )
    answers = [BOOLEAN_WORDS.get(text.casefold()) for text in labels]
    if (1, 0) in pairwise(answers):
        raise ValueError(
            f"The {role} {name!r} has the ordered levels {format_values(labels)}, so yes would "
            f"count as less than no. Recode it to 0 and 1, with NaN for what is missing. {remedy}"
        )


def check_partial_labels(name: str, role: str, column: pd.Categorical) -> None:
    """Raise ValueError if value labels have replaced some of a response's numbers."""
    labels = np.array(get_labels(column))
    values = parse_numbers(labels.tolist())
    is_word = np.isnan(values)
    if is_word.all() or not is_word.any():
        return
    # In 0, 1, 2, "3+" each label states its value, and the indices differ from them by a constant.
    offsets = (values - np.arange(len(values)))[~is_word]
    if not np.ptp(offsets) and all(re.search(r"\d", text) for text in labels[is_word]):
        return
    raise ValueError(
        f"The {role} {name!r} mixes numbers ({format_values(labels[~is_word].tolist(), 3)}) with "
        "labels "
        f"({format_values(labels[is_word].tolist(), 3)}), whose values are unknown. Read a Stata "
        "or SPSS "
        "file with convert_categoricals=False, or replace each label with its number or NaN. To "
        f"count the levels as 0, 1, 2 and so on, list all in order: levels={{{name!r}: [...]}}."
    )
