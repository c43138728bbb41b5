"""Validation of the outcome, treatment, instrument and events: binary, numeric or labelled."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from pstrat.data.binary import create_constant_error, has_many_values, read_binary
from pstrat.data.categories import (
    apply_declared_levels,
    check_text_labels,
    find_nonbinary_labels,
    normalize_label_case,
)
from pstrat.data.columns import (
    Column,
    format_label,
    get_column_kind,
    get_labels,
    is_missing,
    parse_numbers,
)
from pstrat.data.frames import format_values
from pstrat.data.scales import check_partial_labels, check_scale

#: Values other than a binary pair are errors, not doses or arms, below this share of the rows.
_MAX_INVALID_SHARE = 0.05


def read_response(
    name: str,
    role: str,
    column: Column,
    levels_entry: Any,
    *,
    timed: bool,
    source_dtype: Any = None,
    is_verified: bool = False,
) -> Column:
    """Read the outcome, a treatment, an instrument or an event.

    Parameters
    ----------
    name, role : str
    column : Column
    levels_entry : scalar, list or None
        The column's entry in `levels`.
    timed : bool
        Whether the outcome is a time to an event.
    source_dtype : dtype, optional
        The dtype in the user's frame. A Categorical's includes the unobserved levels.
    is_verified : bool
        Whether every value is known to be real, so that the heuristic checks are skipped.

    Returns
    -------
    Column
        int64 if binary and complete, a Categorical for labels, and otherwise float64.
    """
    allows_many = role in ("treatment", "instrument")
    is_categorical = isinstance(source_dtype, pd.CategoricalDtype)
    is_ordered = isinstance(column, pd.Categorical) and column.ordered
    has_many = has_many_values(column)
    if is_categorical and has_many and levels_entry is None and not is_verified:
        _check_categorical(name, role, column, timed)
    if is_list_like(levels_entry):
        if not allows_many and not (role == "outcome" and len(levels_entry) > 2):
            raise TypeError(
                f"levels[{name!r}] must be the one value of the {role} that counts as 1; "
                f"got {levels_entry!r}."
            )
        values: Column = apply_declared_levels(name, column, list(levels_entry)).as_ordered()
    elif is_verified and is_ordered and levels_entry is None and (allows_many or role == "outcome"):
        values = column
    elif (
        role == "outcome"
        and levels_entry is None
        and (timed or _is_quantitative(column, is_verified))
    ):
        values = _read_quantitative_outcome(name, column, timed)
    elif role == "outcome" and timed:
        raise ValueError(
            f"With event=, the outcome {name!r} holds times, but levels[{name!r}] is "
            f"{levels_entry!r}. Remove that entry."
        )
    elif allows_many and levels_entry is None and has_many:
        is_final = is_ordered or (is_verified and isinstance(column, pd.Categorical))
        values = (
            column
            if is_final
            else _read_multivalued_column(name, role, column, is_categorical, is_verified)
        )
    else:
        values = read_binary(name, role, column, levels_entry)
        if not np.isnan(values).any():
            values = values.astype(np.int64)
    require_variation(name, role, values)
    return values


def _check_categorical(name: str, role: str, column: Column, timed: bool) -> None:
    """Raise ValueError if a Categorical of three or more labels may misstate its values."""
    if not isinstance(column, pd.Categorical) or role in ("intermediate", "event"):
        return
    if role == "instrument":
        check_text_labels(name, column, categorical=True, covariate=True)
    else:
        check_partial_labels(name, role, column)
    if column.ordered and not (timed and role == "outcome"):
        check_scale(name, role, column)


def _is_quantitative(column: Column, is_verified: bool) -> bool:
    """Whether an outcome is not binary. The pair 0 and 100 is quantitative; 1 and 2 are codes."""
    if has_many_values(column):
        return True
    if get_column_kind(column) != "numbers" or is_missing(column).all():
        return False
    minimum, maximum = np.nanmin(column), np.nanmax(column)
    is_coded = not is_verified and minimum == 1 and maximum in range(2, 10)
    return minimum < maximum and not is_coded and (minimum, maximum) != (0, 1)


def _read_quantitative_outcome(name: str, column: Column, timed: bool) -> Column:
    if isinstance(column, pd.Categorical) and column.ordered and not timed:
        return column
    require_numbers(name, "outcome", column)
    if timed and (count := (column < 0).sum()):
        raise ValueError(
            f"With event=, the outcome {name!r} must hold times from 0, but {count:,} are "
            "negative. Correct them: dropping the earliest events would bias the effect."
        )
    return np.asarray(column, dtype=np.float64)


def _read_multivalued_column(
    name: str, role: str, column: Column, is_categorical: bool, is_verified: bool
) -> Column:
    """Read a dose, a numeric instrument, or unordered labels of several arms or treatments."""
    if isinstance(column, pd.Categorical):
        is_declared = is_categorical and role == "instrument"
        check_text_labels(name, column, categorical=is_declared, covariate=True)
        column = normalize_label_case(name, column, categorical=False)
    else:
        require_numbers(name, role, column)
        column = np.asarray(column, dtype=np.float64)
    if not is_verified and (
        invalid_values := _find_nonbinary_values(pd.Series(column).value_counts())
    ):
        strata_hint = " For separate treatments, list strata=." if role == "treatment" else ""
        raise ValueError(
            f"The {role} {name!r} must be binary, but besides its two main values it has "
            f"{format_values(invalid_values)}. Recode those, with NaN for what is missing. If "
            f"they are real, list every level in order: levels={{{name!r}: [...]}}.{strata_hint}"
        )
    return column


def _find_nonbinary_values(counts: pd.Series) -> list[str]:
    """Return the invalid values of a nearly binary column: rare ones, or codes such as -99."""
    if counts.index.dtype.kind == "f":
        pair = [0, 1] if {0, 1} <= set(counts.index) else sorted(counts.index[:2])
        if pair[1] - pair[0] != 1:
            return []
        other_counts = counts.drop(pair)
        are_codes = (
            len(other_counts) <= 3
            and ((other_counts.index < pair[0]) | (other_counts.index > pair[1] + 3)).all()
        )
    else:
        if nonbinary_labels := find_nonbinary_labels(list(counts.index)):
            return nonbinary_labels
        if not np.isnan(values := parse_numbers(counts.index)).any():
            return _find_nonbinary_values(counts.set_axis(values))
        other_counts, are_codes = counts.iloc[2:], False
    are_rare = other_counts.sum() < max(_MAX_INVALID_SHARE * counts.sum(), 3)
    return sorted(map(format_label, other_counts.index)) if are_rare or are_codes else []


def require_numbers(name: str, role: str, column: Column) -> None:
    """Raise ValueError if the column holds text or dates."""
    if isinstance(column, pd.Categorical):
        check_text_labels(name, column, categorical=False, covariate=False)
    if get_column_kind(column) != "numbers":
        label_list = (
            f" ({format_values(get_labels(column))})" if isinstance(column, pd.Categorical) else ""
        )
        ordinal_hint = (
            ", or make it an ordered Categorical" if role == "outcome" and label_list else ""
        )
        file_hint = " If those are value labels, read with convert_categoricals=False." * bool(
            label_list
        )
        raise ValueError(
            f"The {role} column {name!r} holds {get_column_kind(column)}{label_list}. Recode it as "
            f"numbers{ordinal_hint}.{file_hint}"
        )


def require_variation(name: str, role: str, values: Column) -> None:
    """Raise ValueError if the values are all missing or constant, or an event never occurs."""
    observed = values[~is_missing(values)]
    if not len(observed):
        raise ValueError(f"The {role} {name!r} is missing in every row. Check how it was read.")
    if role == "event":
        if not observed.any():
            raise ValueError(
                f"The event {name!r} is 0 in every row. Expected 1 where an event was observed."
            )
    elif (observed == observed[0]).all():
        raise create_constant_error(name, role)
