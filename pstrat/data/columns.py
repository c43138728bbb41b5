"""Conversion of a pandas column to one of three kinds: numbers, dates or text labels."""

from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

# An array of float64, int64, bool or datetime64, or a Categorical of text.
type Column = NDArray[Any] | pd.Categorical

_NUMERIC_KINDS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_MAX_EXACT_INTEGER = 2**53  # Beyond this, float64 would merge neighbouring integers.


def read_column(name: str, series: pd.Series) -> Column:
    """Copy a series into a `Column`. Blank text is missing, and durations become days."""
    series = decode_arrow(series)
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fib":
        wide_dtype = {"f": np.float64, "i": np.int64, "b": np.bool_}[dtype.kind]
        return np.array(series.to_numpy(), dtype=wide_dtype)
    if isinstance(dtype, pd.SparseDtype):
        return read_column(name, series.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if dtype == np.dtype(object) and infer_dtype(series) != "string":
        # A spreadsheet's blank cells must not turn a column of numbers into text.
        is_blank = [isinstance(value, str) and not value.strip() for value in series]
        series = series.mask(series.isna().to_numpy() | np.array(is_blank, dtype=bool), None)
    kind = infer_dtype(series)
    if kind in _NUMERIC_KINDS:
        return _read_numbers(name, series, kind)
    if kind in ("datetime64", "datetime", "date"):
        return pd.to_datetime(series, utc=True).dt.tz_localize(None).to_numpy("M8[us]", copy=True)
    if kind in ("timedelta64", "timedelta"):
        return series.astype("m8[us]").to_numpy() / np.timedelta64(1, "D")
    if kind == "complex":
        raise ValueError(f"Column {name!r} holds complex numbers. Expected real numbers.")
    return convert_to_labels(name, series)


def decode_arrow(series: pd.Series) -> pd.Series:
    """Convert an Arrow dictionary to a Categorical, and Arrow string views to strings."""
    if not isinstance(series.dtype, pd.ArrowDtype):
        return series
    import pyarrow as pa

    arrow_type = series.dtype.pyarrow_dtype
    if pa.types.is_string_view(arrow_type):
        decoded_type = pa.large_string()
    elif pa.types.is_dictionary(arrow_type):
        is_view = pa.types.is_string_view(arrow_type.value_type)
        value_type = pa.large_string() if is_view else arrow_type.value_type
        decoded_type = pa.dictionary(pa.int64(), value_type, arrow_type.ordered)
    else:
        return series
    decoded = pa.array(series.array).cast(decoded_type).to_pandas()
    return decoded.set_axis(series.index).rename(series.name)


def _read_numbers(name: str, series: pd.Series, kind: str) -> Column:
    values = series.to_numpy(np.float64, na_value=np.nan, copy=True)
    is_complete = not np.isnan(values).any()
    if kind == "boolean" and is_complete:
        return values.astype(bool)
    if kind == "integer" and (np.abs(values) >= _MAX_EXACT_INTEGER).any():
        return convert_to_labels(name, series)
    return values.astype(np.int64) if kind == "integer" and is_complete else values


def format_label(value: Any) -> str:
    """Format a value as text, normalizing whitespace, Unicode composition, and 1.0 to "1"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return normalize("NFC", " ".join(str(value).split()))


def convert_to_labels(name: str, values: pd.Series | Column) -> pd.Categorical:
    """Convert values to a Categorical of text, sorted unless the input is an ordered one."""
    if isinstance(values, pd.Series):
        values = decode_arrow(values)
    ordered = bool(getattr(values.dtype, "ordered", False))
    try:
        codes, distinct = pd.factorize(values, sort=ordered)
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"Column {name!r} holds lists or other containers. Expected one scalar value in each "
            "row."
        ) from error
    texts = [format_label(value) for value in distinct.tolist()]
    order = list(dict.fromkeys(filter(None, texts)))
    labels = build_categorical(codes, texts, order if ordered else sort_labels(order))
    return labels.as_ordered() if ordered else labels


def build_categorical(codes: NDArray[Any], texts: list[str], order: list[str]) -> pd.Categorical:
    """Build the Categorical `texts[codes]`. Code -1, and text absent from `order`, are missing."""
    index_by_text = {text: index for index, text in enumerate(order)}
    new_codes = np.array([*(index_by_text.get(text, -1) for text in texts), -1])
    return pd.Categorical.from_codes(new_codes[codes], pd.Index(order, dtype=str), validate=False)


def get_labels(column: pd.Categorical) -> list[str]:
    return column.categories.tolist()


def parse_numbers(labels: Sequence[str]) -> NDArray[np.float64]:
    """Parse each label as a number, with NaN where it is not one."""
    return np.asarray(pd.to_numeric(list(labels), errors="coerce"), np.float64)


def sort_labels(labels: list[str]) -> list[str]:
    """Sort labels numerically if all are numbers, and otherwise lexicographically."""
    labels = sorted(labels)
    try:
        return sorted(labels, key=float)
    except ValueError:
        return labels


def is_missing(column: Column) -> NDArray[np.bool_]:
    return pd.isna(column)


def select_rows(column: Column, rows: NDArray[np.bool_]) -> Column:
    """Select rows by a boolean mask, and drop the categories that no longer occur."""
    selected = column[rows]
    return selected.remove_unused_categories() if isinstance(selected, pd.Categorical) else selected


def get_column_kind(column: Column) -> str:
    """Return "text", "dates" or "numbers"."""
    if isinstance(column, pd.Categorical):
        return "text"
    return "dates" if column.dtype.kind == "M" else "numbers"


def convert_to_floats(column: Column) -> NDArray[np.float64]:
    """Convert numbers to float64, and dates to days since 1970."""
    if column.dtype.kind == "M":
        return (column - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return np.asarray(column, dtype=np.float64)


def convert_for_table(column: Column) -> Any:
    """Convert labels to strings, or to an ordered Categorical if their order is not lexical."""
    if not isinstance(column, pd.Categorical):
        return column
    if column.categories.is_monotonic_increasing:
        return column.categories.array.take(column.codes, allow_fill=True)
    return column.as_ordered()


def require_finite(name: str, column: Column) -> None:
    if column.dtype.kind == "f" and (count := np.isinf(column).sum()):
        raise ValueError(
            f"Column {name!r} has {count:,} infinite value(s). Correct them, or mark them as "
            "missing with data.replace([np.inf, -np.inf], np.nan)."
        )
