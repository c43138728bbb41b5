"""Conversion of two-valued columns to 0 and 1."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.data.columns import Column, convert_to_labels, format_label, get_labels
from pstrat.data.frames import format_values

BOOLEAN_WORDS = {"no": 0, "yes": 1, "false": 0, "true": 1}
_BINARY_CODES = BOOLEAN_WORDS | {"0": 0, "1": 1, "0.0": 0, "1.0": 1}


def _normalize_label(text: str) -> int | str:
    """Return 0 or 1 for a conventional binary label, and otherwise the case-folded text."""
    return _BINARY_CODES.get(text.casefold(), text.casefold())


def has_many_values(column: Column) -> bool:
    """Whether the column has more than two distinct values after normalizing binary labels."""
    if isinstance(column, pd.Categorical):
        return len(set(map(_normalize_label, get_labels(column)))) > 2
    observed = column[~pd.isna(column)]
    return len(observed) > 0 and bool(
        ((observed != observed.min()) & (observed != observed.max())).any()
    )


def read_binary(
    name: str, role: str, column: Column, positive_level: Any = None
) -> NDArray[np.float64]:
    """Convert a column to 0, 1 and NaN. `positive_level` is its entry in `levels`, if any."""
    if positive_level is None and column.dtype.kind in "bif":
        values = np.asarray(column, dtype=np.float64)
        if ((values == 0) | (values == 1) | np.isnan(values)).all():
            return values
    categorical = convert_to_labels(name, column)
    labels = get_labels(categorical)
    folded = [text.casefold() for text in labels]
    if positive_level is None and set(folded) <= _BINARY_CODES.keys():
        binary_codes = [_BINARY_CODES[text] for text in folded]
    elif has_many_values(categorical):
        raise ValueError(
            f"The {role} {name!r} must be binary, but it has {len(labels):,} values: "
            f"{format_values(labels)}. Recode it to 0 and 1, with NaN for what is missing."
        )
    elif positive_level is not None:
        binary_codes = _match_positive_level(name, labels, positive_level)
    elif len(set(folded)) == 1:
        raise create_constant_error(name, role)
    else:
        raise ValueError(
            f"The {role} {name!r} has the values {format_values(labels)}, and which counts as 1 is "
            f"ambiguous. Name it, as in levels={{{name!r}: {labels[-1]!r}}}."
        )
    return np.array([*binary_codes, np.nan])[categorical.codes]


def _match_positive_level(name: str, labels: list[str], positive_level: Any) -> list[int]:
    binary_codes = [
        int(_normalize_label(text) == _normalize_label(format_label(positive_level)))
        for text in labels
    ]
    if not any(binary_codes):
        raise ValueError(
            f"levels names {positive_level!r} for column {name!r}, which holds only "
            f"{format_values(labels)}. Name the one of those that counts as 1."
        )
    return binary_codes


def create_constant_error(name: str, role: str) -> ValueError:
    return ValueError(
        f"The {role} {name!r} is constant in the rows used, so there is nothing to compare. "
        "Check that it is the right column, and any filter on the rows."
    )
