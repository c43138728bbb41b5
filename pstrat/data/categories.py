"""Validation of categorical columns: declared levels, numbers stored as text, and identifiers."""

import re
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from pstrat.data.binary import BOOLEAN_WORDS
from pstrat.data.columns import (
    Column,
    build_categorical,
    convert_to_labels,
    format_label,
    get_labels,
    sort_labels,
)
from pstrat.data.frames import format_values

_SIGNS = r"[-+\u2212(\s$€£¥₹]*"
_NUMBER = re.compile(rf"{_SIGNS}[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[-)%\s$€£¥₹]*")
_MEASURE = re.compile(r"[\d.,]+ [^\W\d]+")
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}).*")
_NO_VALUE = re.compile(r"[-.?*\u2013\u2014]+|\.[a-z]|#.*|n[./]?a\.?|nan|null|missing|-?inf", re.I)
_UNKNOWN = re.compile(
    r"unknown|refus(ed|al)( to \w+)?|declined( to \w+)?|(don.?t|do not|doesn.?t) know.*|dk(/\w+)*"
    r"|not (known|recorded|applicable|asked|answered|stated|sure|ascertained|in universe)|unsure"
    r"|no (answer|response|opinion)|(prefer|rather) not (to )?\w+|can(.?t|not) (say|choose)"
    r"|inapplicable|iap|niu|skipped|(system )?missing( data| value)?",
    re.I,
)
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id)|.*[a-z](Id|ID)|Unnamed: 0")
#: Text with this many distinct numbers is numeric, even if a few of its labels are words.
_MIN_DISTINCT_COUNT = 10


def is_nonresponse_label(text: str) -> bool:
    """Whether the label means that no value was recorded. "-" may be a grade, as "+" is."""
    is_grade = not text.strip("-*")
    return not is_grade and bool(_NO_VALUE.fullmatch(text) or _UNKNOWN.fullmatch(text))


def apply_declared_levels(name: str, column: Column, levels: Sequence[Any]) -> pd.Categorical:
    """Convert a column to a Categorical whose categories follow the order of `levels`."""
    labels = convert_to_labels(name, column)
    order = list(dict.fromkeys(map(format_label, levels)))
    if unlisted := set(get_labels(labels)) - set(order):
        raise ValueError(
            f"Column {name!r} holds {format_values(sorted(unlisted))}, which levels[{name!r}] "
            "does not list. List every level."
        )
    return build_categorical(labels.codes, get_labels(labels), order).remove_unused_categories()


def match_fitted_levels(name: str, values: pd.Categorical, levels: list[str]) -> pd.Categorical:
    """Recode `values` to the fitted `levels`, ignoring case where that is unambiguous."""
    folded = {level.casefold(): level for level in levels}
    texts = get_labels(values)
    if len(folded) == len(levels):
        texts = [folded.get(text.casefold(), text) for text in texts]
    if unseen := sorted(set(texts) - set(levels)):
        raise ValueError(
            f"{name!r} has the unseen category {format_values(unseen)}; the fitted data had only "
            f"{format_values(levels, 12)}. Use one of those, or drop the rows."
        )
    return build_categorical(values.codes, texts, levels)


def normalize_label_case(name: str, column: pd.Categorical, *, categorical: bool) -> pd.Categorical:
    """Case-fold boolean words, and raise ValueError if other labels differ only by case.

    Case can be significant (genotypes Aa and aa), so a `categorical` source is accepted as it is.
    """
    labels = get_labels(column)
    folded = [text.casefold() for text in labels]
    if set(folded) <= BOOLEAN_WORDS.keys():
        return build_categorical(column.codes, folded, sort_labels(list(set(folded))))
    folded = [normalize("NFKC", text).rstrip(".") for text in folded]
    if not categorical and len(set(folded)) < len(labels):
        duplicates = pd.Series(labels, index=folded)[pd.Index(folded).duplicated(keep=False)]
        raise ValueError(
            f"Column {name!r} has labels that differ only by case, width or a final stop: "
            f"{format_values(duplicates.sort_index())}. If they mean the same, use "
            f"data[{name!r}].str.normalize('NFKC').str.lower().str.rstrip('.'); if not, "
            f"data[{name!r}].astype('category')."
        )
    return column


def check_text_labels(
    name: str, column: pd.Categorical, *, categorical: bool, covariate: bool
) -> None:
    """Raise ValueError if the labels are numbers or dates stored as text.

    A `categorical` source is accepted unless it mixes numbers and words, as a partly labelled Stata
    or SPSS variable does. For a `covariate`, the message also explains how to declare levels.
    """
    labels = get_labels(column)
    values = [text for text in labels if not _NO_VALUE.fullmatch(text)]
    category_hint = (
        f" If it is a category, list its levels: levels={{{name!r}: [...]}}." if covariate else ""
    )
    if values and not categorical and all(map(_DATE.fullmatch, values)):
        raise ValueError(
            f"Column {name!r} holds dates as text ({format_values(values, 3)}). Convert it with "
            f"pandas.to_datetime(..., format=...).{category_hint}"
        )
    numbers = [text for text in values if _NUMBER.fullmatch(text)]
    if not numbers and not categorical and len(values) >= _MIN_DISTINCT_COUNT:
        numbers = [text for text in values if _MEASURE.fullmatch(text)]
    words = sorted(set(labels) - set(numbers))
    is_mostly_numeric = len(numbers) >= max(_MIN_DISTINCT_COUNT, 2 * len(words))
    if (
        numbers
        and (is_mostly_numeric or len(numbers) == len(values))
        and (words or not categorical)
    ):
        word_list = f", beside {format_values(words, 3)}" if words else ""
        raise ValueError(
            f"Column {name!r} holds numbers as text ({format_values(numbers, 3)}{word_list}). "
            "Remove any "
            "symbols and convert it with pandas.to_numeric, or read the file with thousands=, "
            "decimal= or na_values=; a Stata or SPSS file with "
            f"convert_categoricals=False.{category_hint}"
        )


def find_nonbinary_labels(labels: Sequence[str]) -> list[str]:
    """Return the labels other than a yes/no pair, or the nonresponse labels beside any pair."""
    responses = [
        text for text in labels if not (_NO_VALUE.fullmatch(text) or _UNKNOWN.fullmatch(text))
    ]
    boolean_labels = [text for text in labels if text.casefold() in BOOLEAN_WORDS]
    binary_labels = (
        boolean_labels
        if len({BOOLEAN_WORDS[text.casefold()] for text in boolean_labels}) == 2
        else responses
    )
    return (
        [text for text in labels if text not in binary_labels]
        if binary_labels is boolean_labels or len(binary_labels) == 2
        else []
    )


def check_not_identifier(name: str, column: Column) -> None:
    """Raise ValueError if a covariate appears to be a row identifier."""
    if _is_identifier(name, column):
        raise ValueError(
            f"Column {name!r} looks like an identifier: it has {len(pd.unique(column)):,} "
            f"distinct values in {len(column):,} rows. Leave it out of the covariates; if it "
            "marks groups of related rows, pass it as cluster=, or matched sets as blocks=."
        )


def _is_identifier(name: str, column: Column) -> bool:
    row_count = len(column)
    if row_count < _MIN_DISTINCT_COUNT:
        return False
    if isinstance(column, pd.Categorical):
        # Matched pairs have half as many levels as rows, and more once some lose a row.
        return len(column.categories) > 0.75 * row_count
    # The first rows rule out most covariates without a pass over the whole column.
    head = column[:1000]
    if column.dtype.kind not in "if" or (head != np.round(head)).any():
        return False
    if _ID_NAME.fullmatch(name):
        return len(pd.unique(column)) > row_count / 2
    if len(pd.unique(head)) < len(head) or (column != np.round(column)).any():
        return False
    # n measurements among `span` integers all differ with probability at most about
    # exp(-n^2 / (2 span)). Below 1e-6, the values are taken to be serial numbers.
    span = float(column.max()) - float(column.min()) + 1
    return (span == row_count or row_count * row_count / (2 * span) > 14) and len(
        pd.unique(column)
    ) == row_count
