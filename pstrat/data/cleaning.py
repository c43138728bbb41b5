"""Selection of the rows and columns in use, and validation of each column against its role."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from pstrat.data.categories import (
    apply_declared_levels,
    check_not_identifier,
    check_text_labels,
    normalize_label_case,
)
from pstrat.data.columns import (
    Column,
    decode_arrow,
    is_missing,
    read_column,
    require_finite,
    select_rows,
)
from pstrat.data.events import read_event_column
from pstrat.data.frames import select_columns
from pstrat.data.nonresponse import check_nonresponse_codes
from pstrat.data.responses import read_response, require_numbers
from pstrat.data.roles import EXCLUSIVE_ROLES, list_role_columns
from pstrat.data.rows import select_complete_rows
from pstrat.data.terms import FormulaTerm, get_source_columns, parse_terms


def clean_columns(
    frame: pd.DataFrame,
    roles: Mapping[str, Any],
    terms: list[FormulaTerm],
    *,
    trusted: bool = False,
) -> tuple[dict[str, Column], NDArray[np.bool_], list[str]]:
    """Read and validate the columns that `roles` and `terms` use.

    A `trusted` frame was validated before, so the heuristic checks of its values are skipped.

    Returns
    -------
    columns : dict of str to Column
        The kept rows of each column.
    is_kept : ndarray of bool, shape (len(frame),)
    notes : list of str
        Messages about dropped rows and suspected nonresponse codes.
    """
    role_by_name: dict[str, str] = {}
    for role, name in list_role_columns(roles):
        role_by_name.setdefault(
            name, role
        )  # An instrument that is a cluster is read as the former.
    terms = [*terms, *parse_terms(roles["auxiliary"])]  # They are read as covariates are.
    covariates = get_source_columns(terms)
    selected = select_columns(frame, dict.fromkeys([*role_by_name, *covariates]))
    select_columns(frame, roles["levels"])
    numeric_names = {name for name, entry in roles["levels"].items() if entry is float}
    levels = {name: entry for name, entry in roles["levels"].items() if entry is not float}
    series = {name: decode_arrow(values) for name, values in selected.items()}
    for name, values in series.items():
        if name in numeric_names or _is_numeric_role(role_by_name.get(name), values):
            series[name] = _convert_numeric_categorical(values)
    columns = {name: read_column(name, values) for name, values in series.items()}

    is_weighted, notes = _find_weighted_rows(columns, roles["weights"], len(frame))
    is_kept, row_notes = select_complete_rows(
        frame, columns, {**roles, "levels": levels}, is_weighted
    )
    notes = row_notes + notes
    if not is_kept.any():
        raise ValueError(
            f"data has no rows with values (shape {frame.shape}); expected at least one. "
            "Check how it was read and filtered."
        )
    if (name := roles["weights"]) is not None:
        check_weights(name, columns[name], is_kept)
    if not is_kept.all():
        columns = {name: select_rows(column, is_kept) for name, column in columns.items()}

    # In C(zip_code), the user has said that the column is a category.
    bare_covariates = {
        source
        for term in terms
        for factor in term
        if factor.name[:2] != "C("
        for source in factor.sources
    }
    for name, column in columns.items():
        require_finite(name, column)
        role, levels_entry = role_by_name.get(name, "covariate"), levels.get(name)
        is_verified = trusted or name in numeric_names
        if name in numeric_names:
            require_numbers(name, role, column)
        if role == "event":
            columns[name] = read_event_column(name, column, levels_entry, roles, is_verified)
        elif role in EXCLUSIVE_ROLES:
            columns[name] = read_response(
                name,
                role,
                column,
                levels_entry,
                timed=roles["event"] is not None,
                source_dtype=series[name].dtype,
                is_verified=is_verified,
            )
        elif role in ("weights", "assignment_probability"):
            require_numbers(name, role, column)
        else:
            is_categorical = isinstance(series[name].dtype, pd.CategoricalDtype)
            columns[name] = _read_baseline_column(
                name, column, levels_entry, is_categorical, name in bare_covariates
            )
            if name in bare_covariates:
                check_not_identifier(name, columns[name])
        is_quantity = name in bare_covariates or role in (
            "outcome",
            "treatment",
            "instrument",
            "weights",
        )
        if is_quantity and not is_verified:
            role = "covariate" if name in bare_covariates else role
            notes += check_nonresponse_codes(name, role, columns[name])
    return columns, is_kept, notes


def _is_numeric_role(role: str | None, series: pd.Series) -> bool:
    """Whether the role reads a Categorical of numbers as numbers. An instrument's are arms."""
    if role == "instrument":
        return series.dtype == "category" and series.nunique() <= 2
    return role in (*EXCLUSIVE_ROLES, "weights", "assignment_probability")


def _convert_numeric_categorical(series: pd.Series) -> pd.Series:
    """Convert a Categorical of numbers to float64, and return any other series unchanged."""
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return series
    # Removing the labelled values of a partly labelled column leaves numbers of dtype object.
    observed = series.cat.remove_unused_categories()
    is_numeric = observed.cat.categories.infer_objects().dtype.kind in "iuf"
    return observed.astype(np.float64) if is_numeric else series


def _find_weighted_rows(
    columns: Mapping[str, Column], name: str | None, row_count: int
) -> tuple[NDArray[np.bool_], list[str]]:
    """Return the mask of rows with nonzero weight, and a note that counts the others."""
    if name is None:
        return np.ones(row_count, bool), []
    require_numbers(name, "weights", columns[name])
    is_zero = np.asarray(columns[name] == 0)
    if is_zero.any() and (is_zero | is_missing(columns[name])).all():
        check_weights(name, columns[name], is_zero)
    note = f"Dropped {is_zero.sum():,} row(s) with zero weight in {name!r}."
    return ~is_zero, [note] if is_zero.any() else []


def check_weights(name: str, column: Column, is_kept: NDArray[np.bool_]) -> Column:
    """Return `column`, or raise ValueError if its kept rows are negative or all zero."""
    require_numbers(name, "weights", column)
    weights = column[is_kept]
    if (weights < 0).any() or not weights.any():
        cause = f"negative in {(weights < 0).sum():,} row(s)" if weights.any() else "all zero"
        raise ValueError(f"The weights {name!r} are {cause}. Pass positive sampling weights.")
    return column


def _read_baseline_column(
    name: str, column: Column, levels: Any, is_categorical: bool, is_bare: bool
) -> Column:
    """Validate a covariate, cluster or block column. `is_bare` means a covariate outside C()."""
    if is_list_like(levels):
        return apply_declared_levels(
            name, column, sorted(levels) if isinstance(levels, set) else levels
        )
    if levels is not None:
        raise TypeError(
            f"levels[{name!r}] must list the category's levels; got {levels!r}. A single value, "
            "the one that counts as 1, is only for the outcome, treatment, instrument or an event."
        )
    if not isinstance(column, pd.Categorical):
        return column
    if is_bare:
        check_text_labels(name, column, categorical=is_categorical, covariate=True)
    return normalize_label_case(name, column, categorical=is_categorical)
