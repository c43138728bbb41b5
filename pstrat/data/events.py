"""Validation of the column that says how each follow-up ended: `event=` or `censored=`."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from pstrat.data.binary import has_many_values, read_binary
from pstrat.data.columns import Column, format_label, get_column_kind, is_missing
from pstrat.data.frames import format_values
from pstrat.data.responses import read_response, require_variation

#: Each cause has a hazard model, and an array of rows by time intervals.
MAX_CAUSE_COUNT = 10
#: The names of columns in which 0 is the event, as in CDISC's ADTTE. "cens" is used both ways.
_CENSORING_NAME = re.compile(r"(.*[\W_])?(cnsr|censored)([\W_].*)?", re.IGNORECASE)


def validate_event_arguments(event: Any, censored: Any, cause: Any) -> int | None:
    """Raise for an invalid combination of the three arguments, and return `cause` as an int."""
    if event is not None and censored is not None:
        raise ValueError(f"Give event= or censored=, not both; got {event!r} and {censored!r}.")
    if cause is None:
        return None
    if event is None:
        raise ValueError(
            f"cause={cause!r} needs event=, a column that is 0 where the time is censored and "
            "otherwise the code of the event's cause."
        )
    return validate_cause_code(cause)


def validate_cause_code(cause: Any) -> int:
    if isinstance(cause, bool) or not isinstance(cause, Integral) or int(cause) < 1:
        raise ValueError(
            f"cause must be a positive integer code of the event column, in which 0 is censored; "
            f"got {cause!r}."
        )
    return int(cause)


def read_event_column(
    name: str, column: Column, levels_entry: Any, roles: Mapping[str, Any], is_verified: bool
) -> Column:
    """Return 0 where the time is censored, and otherwise 1 or the code of the cause.

    `roles["censored"]` is not None if the column holds censoring codes.
    """
    if roles["censored"] is not None:
        return _read_censoring_codes(name, column, levels_entry)
    if levels_entry is None and not is_verified and _CENSORING_NAME.fullmatch(name):
        raise ValueError(
            f"event={name!r} is named like a censoring flag, in which 0 is the event. If it is "
            f"one, pass censored={name!r} instead. If 1 is the event, pass levels={{{name!r}: 1}}."
        )
    if roles["cause"] is not None and levels_entry is None:
        return _read_cause_codes(name, column, roles["cause"])
    if roles["cause"] not in (None, 1):
        raise ValueError(
            f"cause={roles['cause']} reads the codes of {name!r} as they are, but levels[{name!r}] "
            f"is {levels_entry!r}. Remove that entry."
        )
    if has_many_values(column) and get_column_kind(column) == "numbers":
        raise ValueError(
            f"The event {name!r} must be binary, but it has the values {_format_codes(column)}. "
            "If they are competing causes, with 0 for censored, name one in cause=. If they are "
            f"reasons for censoring, with 0 for the event, pass censored={name!r} instead."
        )
    return read_response(name, "event", column, levels_entry, timed=True, is_verified=is_verified)


def _read_censoring_codes(name: str, column: Column, levels_entry: Any) -> Column:
    if levels_entry is None and get_column_kind(column) == "numbers":
        codes = _require_codes(name, "censored", column, "0 for an event")
    else:
        codes = read_binary(name, "censoring flag", column, levels_entry)
    if not (codes == 0).any():
        raise ValueError(
            f"censored={name!r} is never 0, so no event was observed; it has the values "
            f"{_format_codes(codes)}. Expected 0 for an event, and positive codes for censoring."
        )
    return _convert_to_integers(np.where(np.isnan(codes), np.nan, codes == 0))


def _read_cause_codes(name: str, column: Column, cause: int) -> Column:
    codes = _require_codes(name, "event", column, "0 for a censored time")
    require_variation(name, "event", codes)
    if cause not in codes:
        raise ValueError(
            f"cause={cause} does not occur in {name!r}, which has the codes {_format_codes(codes)}."
        )
    if (cause_count := len(np.unique(codes[codes > 0]))) > MAX_CAUSE_COUNT:
        raise ValueError(
            f"The event {name!r} has {cause_count:,} causes; at most {MAX_CAUSE_COUNT} are "
            "supported. Give the competing causes one code."
        )
    return _convert_to_integers(codes)


def _require_codes(name: str, parameter: str, column: Column, zero_meaning: str) -> np.ndarray:
    if get_column_kind(column) == "numbers":
        codes = np.asarray(column, np.float64)
        if (np.isnan(codes) | ((codes >= 0) & (codes < 2**31) & (codes % 1 == 0))).all():
            return codes
    raise ValueError(
        f"{parameter}={name!r} must hold non-negative integer codes, with {zero_meaning}; it has "
        f"the values {_format_codes(column)}. Recode it."
    )


def _format_codes(column: Column) -> str:
    return format_values([format_label(v) for v in np.unique(column[~is_missing(column)])])


def _convert_to_integers(codes: np.ndarray) -> np.ndarray:
    return codes if np.isnan(codes).any() else codes.astype(np.int64)


def describe_event_coding(
    columns: Mapping[str, Column], roles: Mapping[str, Any], is_recoded: bool
) -> list[str]:
    """Return a note on how `censored=` or `cause=` read the column."""
    name, cause = roles["event"], roles["cause"]
    if is_recoded:
        return [f"{name!r} is recoded: here 1 stands for an event, and 0 for any censoring code."]
    if cause is None:
        return []
    codes = columns[name][~is_missing(columns[roles["outcome"]])]
    return [
        f"In {name!r}, {np.sum(codes == cause):,} events have cause {cause}, "
        f"{np.sum((codes > 0) & (codes != cause)):,} have a competing cause, and "
        f"{np.sum(codes == 0):,} times are censored (code 0)."
    ]


def describe_restricted_mean(horizon: float, cause: int | None) -> str:
    """Name the mean outcome of censored times."""
    lost_to = "" if cause is None else f" lost to cause {cause}"
    digits = 4 if horizon < 1e4 else 8
    return f"the restricted mean time{lost_to} up to {horizon:.{digits}g}"
