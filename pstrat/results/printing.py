"""Text formatting of tables, with numbers rounded according to their standard errors."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pstrat.results.headers import format_index_header, parse_column_name

#: The decimal places of statistics that are not in the units of their row's estimate.
_FIXED_DECIMALS: dict[str | None, int] = {
    "adjusted_p_value": 3,
    "ess": 0,
    "f_statistic": 1,
    "interaction_p_value": 3,
    "p_value": 3,
    "prob_above": 3,
    "r_hat": 3,
    "shift": 2,
    "std_difference": 3,
}
#: The relative error that summing a million float64 values can leave.
_RELATIVE_ROUNDING_ERROR = 1e-13
#: Characters that XML or LaTeX rejects. Tabs and line breaks are allowed.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character by its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_number(value: float) -> str:
    """Format with four significant digits, and without an exponent from 1e3 to 1e9."""
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:z.4g}"


@dataclass(frozen=True)
class FormattedTable:
    """The text of a table, ready for any export format.

    Attributes
    ----------
    title : str
    headers : list of str
        One for each index level, and then one for each of `columns`.
    rows : list of list of str
        The cells, in the order of `headers`.
    columns : list
        The names of the frame's columns that are shown.
    n_index_levels : int
        The number of leading cells in each row that hold its labels.
    is_numeric : list of bool
        For each header, whether its cells are numbers.
    notes : list of str
        The alerts, and then the notes.
    """

    title: str
    headers: list[str]
    rows: list[list[str]]
    columns: list[Any]
    n_index_levels: int
    is_numeric: list[bool]
    notes: list[str]

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        title: str,
        alerts: Sequence[str],
        notes: Sequence[str],
        errors: str,
    ) -> FormattedTable:
        """Format `frame`. `errors="parentheses"` adds a row of standard errors below each row."""
        if errors not in ("column", "parentheses"):
            raise ValueError(f"errors must be 'column' or 'parentheses'; got {errors!r}.")
        error_columns = _find_error_columns(frame) if errors == "parentheses" else {}
        text_frame = format_frame(frame)
        columns = [name for name in text_frame.columns if name not in error_columns.values()]
        rows = []
        for key, cells in zip(text_frame.index, text_frame.to_dict("records"), strict=True):
            labels = list(key) if frame.index.nlevels > 1 else [key]
            rows.append(labels + [cells[name] for name in columns])
            if error_columns:
                std_errors = (cells.get(error_columns.get(name), "") for name in columns)
                rows.append([""] * len(labels) + [text and f"({text})" for text in std_errors])
        index_headers = list(map(format_index_header, frame.index.names))
        headers = index_headers + [parse_column_name(name).header for name in columns]
        footnotes = [
            *(f"Warning: {alert}" for alert in alerts),
            *(["Standard errors are in parentheses."] if error_columns else []),
            *notes,
        ]
        return cls(
            title=escape_control_characters(title),
            headers=list(map(escape_control_characters, headers)),
            rows=[list(map(escape_control_characters, row)) for row in rows],
            columns=columns,
            n_index_levels=len(index_headers),
            is_numeric=[False] * len(index_headers)
            + [frame[name].dtype.kind in "iuf" for name in columns],
            notes=list(map(escape_control_characters, footnotes)),
        )

    def compute_padding(self) -> list[list[str]]:
        """Return, for each cell, the invisible suffix that aligns its column's decimal points."""
        padding = [[""] * len(self.headers) for _ in self.rows]
        for column_index in np.flatnonzero(self.is_numeric):
            cells = [row[column_index] for row in self.rows]
            fractions = [cell.lstrip("(<-").lstrip("0123456789,").rstrip(")") for cell in cells]
            width = max(map(len, fractions), default=0)
            template = ("." + "0" * width)[:width]
            parenthesis = ")" if any(cell.endswith(")") for cell in cells) else ""
            for row_padding, cell, fraction in zip(padding, cells, fractions, strict=True):
                if cell:
                    closing = "" if cell.endswith(")") else parenthesis
                    row_padding[column_index] = template[len(fraction) :] + closing
        return padding


def _find_error_columns(frame: pd.DataFrame) -> dict[Any, str]:
    """Map each column of estimates to its column of standard errors."""
    candidates = {
        name: "std_error" if name == "estimate" else f"{name}_std_error" for name in frame
    }
    return {
        name: error_name
        for name, error_name in candidates.items()
        if error_name in frame and parse_column_name(error_name).statistic == "std_error"
    }


def format_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Format every value and row label as a string, and drop the columns that are blank."""
    statistics = [parse_column_name(name).statistic for name in frame.columns]
    rows = [
        _remove_rounding_error(row, statistics) for row in frame.itertuples(index=False, name=None)
    ]
    decimals = [_select_decimals(row, statistics) for row in rows]
    if "std_error" in frame and frame["std_error"].max() < 3 * frame["std_error"].min():
        # Rows with similar standard errors are compared down the column, so they round alike.
        decimals = [decimals[frame["std_error"].argmin()]] * len(rows)
    cells = [
        list(map(_format_cell, row, statistics, row_decimals, strict=True))
        for row, row_decimals in zip(rows, decimals, strict=True)
    ]
    text_frame = pd.DataFrame(cells, frame.index, frame.columns).rename(index=format_index_label)
    return text_frame.loc[:, (text_frame != "").any()] if rows else text_frame


def _remove_rounding_error(row: Sequence[Any], statistics: Sequence[str | None]) -> list[Any]:
    """Replace by 0 each standard error that is within floating-point error of the row's values."""
    largest = max(_find_magnitudes(row, statistics).values(), default=0.0)
    return [
        0.0 if statistic == "std_error" and value < _RELATIVE_ROUNDING_ERROR * largest else value
        for value, statistic in zip(row, statistics, strict=True)
    ]


def _find_magnitudes(row: Sequence[Any], statistics: Sequence[str | None]) -> dict[int, float]:
    """Return, by column index, each finite nonzero magnitude that is in the estimate's units."""
    return {
        index: abs(value)
        for index, value in enumerate(row)
        if isinstance(value, float)
        and 0 < abs(value) < np.inf
        and statistics[index] not in _FIXED_DECIMALS
    }


def format_index_label(value: Any) -> str:
    """Format a row label. A whole number has no decimals, and NaN is blank."""
    if isinstance(value, pd.Interval):
        return f"{format_index_label(value.left)} to {format_index_label(value.right)}"
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    return f"{value:.0f}" if value.is_integer() else f"{value:.6g}"


def _select_decimals(row: Sequence[Any], statistics: Sequence[str | None]) -> list[int | None]:
    """Return each cell's decimal places, or None for four significant digits.

    They show two digits of the row's smallest standard error. A row without one may mix units, so
    each value gets three digits or three decimals, and at least the decimals of the largest value.
    """
    magnitudes = _find_magnitudes(row, statistics)
    if not magnitudes:
        return [0] * len(row)
    std_errors = [size for index, size in magnitudes.items() if statistics[index] == "std_error"]
    scale = 10 * min(std_errors) if std_errors else max(magnitudes.values())
    if not 1e-6 <= scale < 1e12:
        return [None] * len(row)
    row_decimals = _count_decimals(scale)
    decimals: list[int | None] = [row_decimals] * len(row)
    if not std_errors:
        for index, magnitude in magnitudes.items():
            decimals[index] = max(row_decimals, min(_count_decimals(magnitude), 3))
    return decimals


def _count_decimals(magnitude: float) -> int:
    """Return the decimal places that show three significant digits of `magnitude`."""
    return max(2 - math.floor(math.log10(magnitude)), 0)


def _format_cell(value: Any, statistic: str | None, decimals: int | None) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else ""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    if statistic in ("p_value", "adjusted_p_value", "interaction_p_value") and value < 0.001:
        return "<0.001"
    decimals = _FIXED_DECIMALS.get(statistic, decimals)
    if decimals is None or np.isnan(value):
        return format_number(float(value))
    return f"{value:z,.{decimals}f}"
