"""Conversion of the `data` argument, and column lookup by name."""

from collections.abc import Iterable
from difflib import get_close_matches
from os import PathLike
from typing import Any

import pandas as pd


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Convert a pandas or Polars DataFrame to pandas; raise TypeError for any other type."""
    if isinstance(data, pd.DataFrame):
        return data
    if type(data).__module__.startswith("polars.") and type(data).__name__ == "DataFrame":
        return data.to_pandas()
    if isinstance(data, str | PathLike):
        raise TypeError(
            f"data must be a DataFrame, not a path. Read it first: pandas.read_csv({str(data)!r})."
        )
    raise TypeError(
        f"data must be a pandas or Polars DataFrame, not {type(data).__name__}. Build one with "
        "pandas.DataFrame(...), or collect a lazy table first."
    )


def format_values(values: Iterable[Any], limit: int = 6) -> str:
    """Format the first `limit` values for a message, with a count of the remainder."""
    values = list(values)
    text = ", ".join(map(repr, values[:limit]))
    return text if len(values) <= limit else f"{text} and {len(values) - limit:,} more"


def get_column_names(frame: pd.DataFrame) -> list[str]:
    """Return the column names as strings, so that any name can be serialized."""
    return [str(name) for name in frame.columns]


def select_columns(frame: pd.DataFrame, requested_names: Iterable[str]) -> dict[str, pd.Series]:
    """Return the requested columns by name; raise ValueError if one is absent or duplicated."""
    names = get_column_names(frame)
    columns = {}
    for name in requested_names:
        if name not in names:
            is_in_index = name in frame.index.names
            hint = (
                "It is in the index: use data.reset_index()."
                if is_in_index
                else _suggest_column(name, names)
            )
            raise ValueError(f"Column {name!r} is not in the data. {hint}")
        if names.count(name) > 1:
            raise ValueError(
                f"Column {name!r} is duplicated: {names.count(name)} columns have that name. "
                "Drop or rename all but one."
            )
        columns[name] = frame[frame.columns[names.index(name)]]
    return columns


def _suggest_column(name: str, names: list[str]) -> str:
    """Return the likeliest remedy for a `name` that is not among `names`."""
    for candidate in names:
        if candidate.strip() == name:
            return (
                f"The header {candidate!r} is padded with spaces: "
                "use data.rename(columns=str.strip) to remove them."
            )
        for separator in ";\t|,":
            if len(names) <= 2 and name in (
                part.strip(' "') for part in candidate.split(separator)
            ):
                return (
                    f"The file seems to have been read as one column, {candidate!r}: "
                    f"use pandas.read_csv(..., sep={separator!r})."
                )
    folded = {candidate.casefold(): candidate for candidate in names}
    if close_matches := get_close_matches(name.casefold(), folded):
        return f"Did you mean {' or '.join(repr(folded[match]) for match in close_matches)}?"
    if sum(candidate.startswith("Unnamed: ") for candidate in names) > len(names) / 2:
        return "Most columns have no name: skip any title above the header with skiprows=."
    return f"Choose from its columns: {format_values(names, 20)}."
