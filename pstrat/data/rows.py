"""Selection of rows under the `missing` policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.data.columns import Column, decode_arrow, format_label, is_missing
from pstrat.data.event_rows import truncate_outcome
from pstrat.data.roles import get_role_columns, list_role_columns

type Mask = NDArray[np.bool_]


def select_complete_rows(
    frame: pd.DataFrame, columns: dict[str, Column], roles: Mapping[str, Any], candidates: Mask
) -> tuple[Mask, list[str]]:
    """Return the mask of `candidates` that the `missing` policy keeps, and notes on the rest."""
    outcome = roles["outcome"]
    is_empty = _find_empty_rows(frame, is_missing(next(iter(columns.values()))))
    is_kept = candidates & ~is_empty
    notes = [f"Ignored {is_empty.sum():,} empty row(s)."] if is_empty.any() else []
    missing_masks = {name: is_missing(column) & is_kept for name, column in columns.items()}
    if roles["intermediate"] is not None:
        is_undefined, event_notes = truncate_outcome(columns, roles, is_kept)
        notes += event_notes
        for name in (outcome, *get_role_columns(roles, "event")):
            missing_masks[name] &= ~is_undefined
    missing_masks = {name: mask for name, mask in missing_masks.items() if mask.any()}
    if not missing_masks:
        return is_kept, notes
    arms = _build_arm_masks(columns, roles, is_kept)
    _check_treatment_recorded(arms, roles, missing_masks)
    attrition_notes = []
    if outcome in missing_masks:
        attrition_notes = describe_differential_attrition(
            outcome, missing_masks[outcome], roles["instrument"], arms
        )
    if roles["missing"] == "raise":
        attrition = " ".join(attrition_notes)
        raise ValueError(
            f"Missing values in {_format_missing_counts(missing_masks)}. Fill them, or pass "
            "missing='drop' to leave those rows out; ps.Model also takes missing='model'. "
            f"{attrition}".rstrip()
        )
    notes += attrition_notes
    if roles["missing"] == "drop":
        if roles["intermediate"] is not None and outcome in missing_masks:
            # Dropping them would lower the event's rate, from which the strata are learned.
            kept_count = missing_masks.pop(outcome).sum()
            notes.append(
                f"Kept {kept_count:,} row(s) that lack only {outcome!r}, as missing at random."
            )
        if not missing_masks:
            return is_kept, notes
        is_incomplete, summary = _summarize_missing_rows(missing_masks, is_kept)
        if not (is_kept & ~is_incomplete).any():
            raise ValueError(f"No row is left after dropping {summary} Leave out empty columns.")
        return is_kept & ~is_incomplete, [*notes, f"Dropped {summary}"]
    required_names = [name for role, name in list_role_columns(roles) if role != "outcome"]
    if required_masks := {
        name: mask for name, mask in missing_masks.items() if name in required_names
    }:
        raise ValueError(
            f"Missing values in {_format_missing_counts(required_masks)}. missing='model' covers "
            "only the outcome and covariates: fill these values, or drop their rows first."
        )
    return is_kept, [
        *notes,
        f"The model keeps the {_summarize_missing_rows(missing_masks, is_kept)[1]}",
    ]


def _format_missing_counts(missing_masks: Mapping[str, Mask]) -> str:
    return ", ".join(f"{name!r} ({mask.sum():,})" for name, mask in missing_masks.items())


def _summarize_missing_rows(missing_masks: Mapping[str, Mask], is_kept: Mask) -> tuple[Mask, str]:
    is_incomplete = np.any(list(missing_masks.values()), axis=0)
    counts = _format_missing_counts(missing_masks)
    text = f"{is_incomplete.sum():,} of {is_kept.sum():,} rows with missing values: {counts}."
    return is_incomplete, text


def _find_empty_rows(frame: pd.DataFrame, candidates: Mask) -> Mask:
    """Return the mask of `candidates` that are empty in every column, used or not."""
    rows = np.flatnonzero(candidates)
    for column_index in range(frame.shape[1]):
        if rows.size:
            cells = decode_arrow(frame.iloc[:, column_index]).iloc[rows]
            is_blank = [isinstance(cell, str) and not cell.strip() for cell in cells]
            rows = rows[cells.isna().to_numpy() | is_blank]
    is_empty = np.zeros(len(frame), dtype=bool)
    is_empty[rows] = True
    return is_empty


def _build_arm_masks(
    columns: Mapping[str, Column], roles: Mapping[str, Any], is_kept: Mask
) -> dict[str, Mask]:
    """Return each arm's mask of kept rows by label, for one instrument with 2 to 12 values."""
    if not isinstance(roles["instrument"], str):
        return {}
    codes = np.full(len(is_kept), -1)
    codes[is_kept], values = pd.factorize(columns[roles["instrument"]][is_kept], sort=True)
    return (
        {format_label(value): codes == code for code, value in enumerate(values)}
        if 1 < len(values) <= 12
        else {}
    )


def _check_treatment_recorded(
    arms: Mapping[str, Mask], roles: Mapping[str, Any], missing_masks: Mapping[str, Mask]
) -> None:
    """Raise ValueError if the treatment is missing in every row of some arms, but not all."""
    for name in set(get_role_columns(roles, "treatment")) & missing_masks.keys():
        blank_arms = [value for value, rows in arms.items() if missing_masks[name][rows].all()]
        if 0 < len(blank_arms) < len(arms):
            raise ValueError(
                f"The treatment {name!r} is blank in every row where {roles['instrument']!r} is "
                f"{blank_arms[0]}. If nobody in that arm could be treated, fill it in as untreated "
                f"there, as in data[{name!r}].fillna(0)."
            )


def describe_differential_attrition(
    outcome: str, is_absent: Mask, instrument: Any, arms: Mapping[str, Mask]
) -> list[str]:
    """Return a note if the outcome's missingness rate differs significantly between arms."""
    if not arms:
        return []
    rates = {value: is_absent[rows].mean() for value, rows in arms.items()}
    highest_arm = max(rates, key=rates.__getitem__)
    lowest_arm = min(rates, key=rates.__getitem__)
    pooled_rate = is_absent[arms[highest_arm] | arms[lowest_arm]].mean()
    std_error = np.sqrt(
        pooled_rate * (1 - pooled_rate) * (1 / arms[highest_arm].sum() + 1 / arms[lowest_arm].sum())
    )
    if rates[highest_arm] - rates[lowest_arm] < max(0.05, 3 * std_error):
        return []
    return [
        f"{outcome!r} is missing in {rates[highest_arm]:.0%} of the rows where {instrument!r} is "
        f"{highest_arm}, against {rates[lowest_arm]:.0%} where it is {lowest_arm}, so those left "
        "are selected. If it does not exist there, as after death, pass the assignment as "
        "treatment= and the event as intermediate=, to ps.Model or ps.bounds."
    ]
