"""Validation of the rows without the intermediate event, and of those whose event is unknown."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstrat.data.binary import read_binary
from pstrat.data.columns import Column, format_label, is_missing, select_rows

#: The share of rows without the intermediate event that must have an outcome, for the outcome to
#: count as defined there. It is lower with missing="model", where many may be missing by design.
MIN_OBSERVED_SHARE = 0.5
MIN_MODELLED_SHARE = 0.2


class TruncatedRows(NamedTuple):
    """The rows in which the outcome is undefined, and notes on how it was read."""

    mask: NDArray[np.bool_]
    notes: list[str]


def truncate_outcome(
    columns: dict[str, Column], roles: Mapping[str, Any], is_kept: NDArray[np.bool_]
) -> TruncatedRows:
    """Mark the outcome as undefined without the event, unless enough such rows have one.

    Any values that are recorded in the marked rows are removed from `columns`.

    Raises
    ------
    ValueError
        If the event appears to be reversed, or is unknown in some rows without missing="drop".
    """
    name, outcome = roles["intermediate"], roles["outcome"]
    event = np.full(len(is_kept), np.nan)
    event[is_kept] = read_binary(
        name, "intermediate", select_rows(columns[name], is_kept), roles["levels"].get(name)
    )
    notes = _check_unknown_events(name, np.isnan(event[is_kept]).sum(), roles["missing"])
    is_observed = ~is_missing(columns[outcome])
    lacks_event, has_event = is_kept & (event == 0), is_kept & (event == 1)
    min_share = MIN_MODELLED_SHARE if roles["missing"] == "model" else MIN_OBSERVED_SHARE
    if (
        has_event.any()
        and lacks_event.any()
        and is_observed[has_event].mean() < min_share
        and is_observed[lacks_event].mean() > MIN_OBSERVED_SHARE
    ):
        event_label = format_label(columns[name][lacks_event][0])
        raise ValueError(
            f"The outcome {outcome!r} is missing where the intermediate {name!r} is 1, and seen "
            "where it is 0, so the intermediate is reversed. It must be 1 where the outcome "
            f"exists: pass levels={{{name!r}: {event_label!r}}}."
        )
    observed_count, row_count = (is_observed & lacks_event).sum(), lacks_event.sum()
    if observed_count in (0, row_count):
        return TruncatedRows(lacks_event & ~is_observed, notes)

    description = (
        f"{outcome!r} is recorded in {observed_count:,} of the {row_count:,} rows where {name!r} "
        "is 0."
    )
    if observed_count >= min_share * row_count:
        note = (
            f"{description} The others are taken to be missing at random, which the effect in "
            "'always' does not depend on."
        )
        return TruncatedRows(np.zeros_like(lacks_event), [*notes, note])
    note = (
        f"{description} Those values are not used, so only 'always' has an effect, which does not "
        "depend on them."
    )
    if observed_count >= MIN_MODELLED_SHARE * row_count:
        note += " For the other strata's effects, pass missing='model' to ps.Model."
    columns[outcome] = columns[outcome].copy()
    columns[outcome][lacks_event] = np.nan
    return TruncatedRows(lacks_event, [*notes, note])


def _check_unknown_events(name: str, unknown_count: int, missing: str) -> list[str]:
    """Refuse rows whose event is unknown; with missing="drop", return a note on the bias."""
    if not unknown_count:
        return []
    cause = (
        f"The intermediate {name!r} is missing in {unknown_count:,} row(s). If follow-up ended "
        "before it was known, the other rows over-represent early events, such as deaths, so an "
        "analysis of those alone is biased."
    )
    remedy = (
        f"Code {name!r} as 1 where the event is known to have occurred, and as 0 elsewhere: "
        "'always' then means those who would be followed up, and have the event, in either arm."
    )
    if missing == "drop":
        return [f"{cause} {remedy}"]
    raise ValueError(f"{cause} A censored intermediate is not modelled. {remedy}")
