"""Frequency tables, in which a row represents several people."""

import re
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.columns import read_column
from pstrat.data.frames import select_columns
from pstrat.data.responses import require_numbers
from pstrat.data.terms import normalize_name

_MAX_TOTAL_COUNT = 50_000_000
_COUNT_NAME = re.compile(r"(?i)n|counts?|freq(uency)?|people|size")


def expand_counts(frame: pd.DataFrame, counts: Any) -> pd.DataFrame:
    """Repeat each row as many times as the column named by `counts` specifies."""
    name = normalize_name("counts", counts)
    frame = frame.dropna(how="all")
    column = read_column(name, select_columns(frame, [name])[name])
    require_numbers(name, "counts", column)
    with np.errstate(invalid="ignore"):
        is_invalid = ~((column >= 0) & (column % 1 == 0))
    if is_invalid.any():
        raise ValueError(
            f"The counts {name!r} must be whole numbers of at least 0, but one is "
            f"{column[is_invalid][0]:g}. Correct it; or, for sampling weights, use weights=."
        )
    if (total := column.sum(dtype=np.float64)) > _MAX_TOTAL_COUNT:
        raise ValueError(
            f"The counts {name!r} add up to {total:,.0f} people; the limit is "
            f"{_MAX_TOTAL_COUNT:,}. Check the column; for sampling weights, use weights=."
        )
    return frame.iloc[np.repeat(np.arange(len(frame)), column.astype(np.intp))]


def check_weights_are_not_counts(table: pd.DataFrame, name: str) -> list[str]:
    """Raise ValueError if the weights are evidently counts; return a note if they may be."""
    weights = table[name].to_numpy(np.float64)
    if (weights % 1).any() or weights.max() <= 1:
        return []
    remedy = f"If each row stands for that many people, pass counts={name!r} instead of weights=."
    other_columns = table.drop(columns=name)
    # Individual records repeat when few combinations are possible. A cross-tabulation's do not.
    distinct_counts, n_rows = other_columns.nunique(dropna=False).tolist(), len(table)
    expects_duplicates = max(distinct_counts) <= n_rows / 2 and prod(distinct_counts) <= max(
        n_rows**2 / 20, 2 * n_rows
    )
    if expects_duplicates and not other_columns.duplicated().any():
        raise ValueError(
            f"The weights {name!r} look like counts: they are whole numbers, and no two rows are "
            f"alike. As sampling weights they would make a study of {len(table)} people. {remedy}"
        )
    if _COUNT_NAME.fullmatch(name):
        return [f"{name!r} is read as sampling weights. {remedy}"]
    return []
