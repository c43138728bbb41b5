"""Validation of a DataFrame and its roles, and construction of the `Study`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.data import plausibility
from pstrat.data.auxiliary import check_auxiliary_roles, validate_auxiliaries
from pstrat.data.cleaning import clean_columns
from pstrat.data.columns import Column, convert_for_table, decode_arrow, format_label, get_labels
from pstrat.data.counts import check_weights_are_not_counts, expand_counts
from pstrat.data.encoder import DesignMatrixEncoder
from pstrat.data.events import describe_event_coding, validate_event_arguments
from pstrat.data.frames import convert_to_frame, get_column_names, select_columns
from pstrat.data.roles import (
    check_role_conflicts,
    get_role_columns,
    has_full_compliance,
    read_roles,
)
from pstrat.data.scales import apply_scale, compute_scores, describe_scores
from pstrat.data.study import Study, build_grouping, compute_joint_codes, encode_clusters
from pstrat.data.terms import FormulaTerm, get_source_columns, parse_terms


class DesignOptions(TypedDict, total=False):
    """The keyword arguments that every estimator shares with `ps.Model`."""

    weights: str | None
    cluster: Any
    blocks: Any
    counts: str | None
    assignment_probability: Any
    levels: Mapping[str, Any] | None
    missing: Any


def prepare_study(
    data: Any,
    *,
    outcome: Any,
    treatment: Any,
    instrument: Any = None,
    intermediate: Any = None,
    covariates: Any = (),
    weights: Any = None,
    cluster: Any = None,
    blocks: Any = None,
    counts: Any = None,
    assignment_probability: Any = None,
    event: Any = None,
    censored: Any = None,
    cause: Any = None,
    levels: Mapping[Any, Any] | None = None,
    missing: str = "raise",
    auxiliary: Any = (),
    extra: Sequence[Any] = (),
    monotone: bool = True,
    allow_instrument_interactions: bool = False,
    allow_instrument_cluster: bool = False,
    categorical_treatment: bool = False,
    trusted: bool = False,
) -> Study:
    """Validate a DataFrame against its roles, without modifying it.

    Parameters
    ----------
    data : pandas.DataFrame or polars.DataFrame
    outcome : str or None
        A numeric, binary or ordered column; with `event`, times from 0. It and `treatment` may be
        None for a call that uses only the instrument.
    treatment : str, list of str or None
        A binary column, a dose, labels of several treatments, or several columns.
    instrument : str or list of str, optional
        A binary column, labels of several arms, or several columns.
    intermediate : str, optional
        A binary event after assignment.
    covariates : list of str or str, default ()
        Column names, or one formula.
    weights, counts : str, optional
        Sampling weights, and the number of people that each row represents.
    cluster : str or list of str, optional
        Labels of groups of dependent rows.
    blocks : str or list of str, optional
        The columns within whose values the assignment was randomized.
    assignment_probability : float or str, optional
        The known propensity score.
    event : str, optional
        A binary column: 1 where the event was observed, 0 where the time is censored. With `cause`,
        each positive code is a cause.
    censored : str, optional
        In place of `event`: 0 where the event was observed, and a positive code elsewhere. The
        study holds it recoded, in the role "event".
    cause : int, optional
        The code of the cause of interest. The other causes compete.
    levels : mapping, optional
        By column: the value coded as 1, the list of its levels, or `float` to declare that none of
        its numbers is a code.
    missing : {"raise", "drop", "model"}, default "raise"
        "model" keeps rows that lack the outcome or covariates.
    auxiliary : list of str, default ()
        Columns that only predict missing outcomes.
    extra : sequence, default ()
        Further covariate lists or formulas, for `Study.build_encoder`.
    monotone : bool, default True
        Whether to reject an instrument that significantly lowers uptake.
    allow_instrument_interactions : bool, default False
        Whether a formula may interact a covariate with the instrument.
    allow_instrument_cluster : bool, default False
        Whether a column may be both an instrument and a cluster.
    categorical_treatment : bool, default False
        Whether the treatment's values are labels, and never a dose.
    trusted : bool, default False
        Whether `data` was validated before, so that plausibility checks are skipped.

    Returns
    -------
    Study

    Raises
    ------
    TypeError
        If an argument has the wrong type.
    ValueError
        If a column is absent, or its values do not suit its role.
    """
    frame = convert_to_frame(data)
    arguments = {
        "outcome": outcome,
        "treatment": treatment,
        "instrument": instrument,
        "intermediate": intermediate,
        "covariates": covariates,
        "weights": weights,
        "cluster": cluster,
        "blocks": blocks,
        "assignment_probability": assignment_probability,
        "event": event if censored is None else censored,
        "cause": validate_event_arguments(event, censored, cause),
        "levels": levels,
        "missing": missing,
        "auxiliary": auxiliary,
        "extra": extra,
    }
    roles = read_roles(arguments, get_column_names(frame))
    categorical_treatment = categorical_treatment or has_full_compliance(roles)
    if counts is not None:
        frame = expand_counts(frame, counts)
    term_lists = [parse_terms(entries) for entries in [roles["covariates"], *roles["extra"]]]
    interacting_instruments = (
        get_role_columns(roles, "instrument")
        if allow_instrument_interactions and isinstance(roles["covariates"], str)
        else []
    )
    # The instrument's own term, which `x * z` also makes, is already in the regression.
    term_lists[0] = tuple(
        term
        for term in term_lists[0]
        if len(term) > 1 or term[0].name not in interacting_instruments
    )
    terms = list(dict.fromkeys(term for entries in term_lists for term in entries))
    check_role_conflicts(
        roles,
        (name for name in get_source_columns(terms) if name not in interacting_instruments),
        allow_instrument_cluster,
    )
    check_auxiliary_roles(roles, get_source_columns(terms))
    columns, is_kept, notes = clean_columns(
        frame, roles | {"censored": censored}, terms, trusted=trusted
    )
    notes += _describe_recodings(roles["levels"])
    notes += describe_event_coding(columns, roles, is_recoded=censored is not None)
    if trusted:
        for name in get_role_columns(roles, "treatment"):
            columns[name] = _restore_category_order(
                columns[name], select_columns(frame, [name])[name]
            )
    for role in ("outcome",) if categorical_treatment else ("outcome", "treatment"):
        if isinstance(name := roles[role], str):
            columns[name] = _restore_scale(
                columns[name], role, roles, select_columns(frame, [name])[name]
            )
    study = _build_study(columns, roles, term_lists[0], frame.index[is_kept])
    if not trusted:
        # With several arms, `order_arms` may yet read a treatment's words as labels.
        is_dose = study.has_dose and study.n_arms == 2 and not categorical_treatment
        for role in ("outcome", "treatment") if is_dose else ("outcome",):
            if roles[role] is not None:
                notes += describe_scores(roles[role], columns[roles[role]])
        full_study = study
        if len(terms) > len(term_lists[0]):
            full_study = _build_study(columns, roles, tuple(terms), study.index)
        notes += _check_plausibility(full_study, monotone)
        verified_names = [name for name, entry in roles["levels"].items() if entry is float]
        notes += plausibility.describe_repeated_outliers(full_study, verified_names)
    notes += validate_auxiliaries(study)
    if categorical_treatment:
        study = replace(
            study, treatment=compute_joint_codes(study.table, get_role_columns(roles, "treatment"))
        )
    return replace(study, notes=tuple(notes)) if notes else study


def _restore_scale(
    column: Column, role: str, roles: Mapping[str, Any], source: pd.Series
) -> Column:
    """Give an ordinal outcome or dose the levels that `levels`, or else `source`, declares."""
    if not isinstance(column, pd.Categorical) or not column.ordered:
        return column
    if role == "treatment" and len(column.categories) <= 2:
        return column
    declared = roles["levels"].get(roles[role])
    if declared is None:
        declared = decode_arrow(source).cat.categories
    return apply_scale(column, list(dict.fromkeys(filter(None, map(format_label, declared)))))


def _restore_category_order(column: Column, source: pd.Series) -> Column:
    """Restore the order of categories that `order_arms` gave to `source`."""
    if not isinstance(column, pd.Categorical) or column.ordered or source.dtype != "category":
        return column
    observed = set(get_labels(column))
    return column.reorder_categories([text for text in source.cat.categories if text in observed])


def _describe_recodings(levels: Mapping[str, Any]) -> list[str]:
    """Return a note for each binary column whose value coded as 1 was named in `levels`."""
    return [
        f"{name!r} is recoded: here 1 stands for its value {format_label(entry)!r}, and 0 for "
        "the other."
        for name, entry in levels.items()
        if entry is not float and np.ndim(entry) == 0 and format_label(entry) not in ("1", "True")
    ]


def _build_study(
    columns: Mapping[str, Any],
    roles: dict[str, Any],
    terms: tuple[FormulaTerm, ...],
    index: pd.Index,
) -> Study:
    """Assemble a `Study` from validated columns."""
    categoricals = {
        name: column for name, column in columns.items() if isinstance(column, pd.Categorical)
    }
    responses = [
        roles["outcome"],
        *get_role_columns(roles, "treatment"),
        *get_role_columns(roles, "instrument"),
    ]
    # Binary columns are now 0 and 1. Listing the levels lets categories be stored as plain text.
    # A response stays a Categorical, because its dtype records whether its levels are ordered.
    levels = {
        name: get_labels(column) for name, column in categoricals.items() if name not in responses
    }
    table_columns = {
        name: column if name in responses else convert_for_table(column)
        for name, column in columns.items()
    }
    # The table holds observed levels only, so a scale with unobserved ones is listed too.
    for name in categoricals.keys() & responses:
        table_columns[name] = categoricals[name].remove_unused_categories()
        if len(table_columns[name].categories) < len(categoricals[name].categories):
            levels[name] = get_labels(categoricals[name])
    roles = roles | {"levels": levels}
    table = pd.DataFrame(table_columns, copy=False)

    def encode_role(role: str) -> Any:
        names = get_role_columns(roles, role)
        if len(names) == 1 and table[names[0]].dtype == np.int64:
            codes = table[names[0]].to_numpy(np.intp, copy=True)
            if (codes.min(), codes.max()) == (0, 1):  # A binary column is its own codes.
                return codes
        return compute_joint_codes(table, names) if names else None

    outcome = (
        np.zeros(len(table))
        if roles["outcome"] is None
        else _convert_to_scores(columns[roles["outcome"]])
    )
    treatment = encode_role("instrument" if roles["treatment"] is None else "treatment")
    if _is_dose(table, roles["treatment"]):
        treatment = _convert_to_scores(columns[roles["treatment"]])
    is_binary = roles["event"] is None and np.isin(outcome[~np.isnan(outcome)], (0, 1)).all()
    event = None if roles["event"] is None else table[roles["event"]].fillna(1).to_numpy(np.intp)
    encoder = DesignMatrixEncoder(terms, columns)
    groupings = encoder.build_groupings(columns)
    if blocks := get_role_columns(roles, "blocks"):
        block = build_grouping(table, blocks)
        groupings = (*(grouping for grouping in groupings if grouping.name != block.name), block)
    clusters = [encode_clusters(name, table[name]) for name in get_role_columns(roles, "cluster")]
    return Study(
        outcome=outcome,
        binary_outcome=bool(is_binary),
        treatment=treatment,
        instrument=encode_role("instrument"),
        intermediate=encode_role("intermediate"),
        event=event,
        covariates=encoder.encode(columns, len(table)),
        groupings=groupings,
        encoder=encoder,
        weights=_normalize_weights(table, roles["weights"]),
        cluster=clusters[0] if clusters else None,
        assignment_probability=_read_assignment_probability(roles["assignment_probability"], table),
        table=table,
        index=index,
        roles=roles,
        notes=(),
    )


def _convert_to_scores(column: Column) -> NDArray[np.float64]:
    if not isinstance(column, pd.Categorical):
        return np.array(column, np.float64)
    return np.append(compute_scores(get_labels(column)), np.nan)[column.codes]


def _is_dose(table: pd.DataFrame, name: Any) -> bool:
    if not isinstance(name, str):
        return False
    dtype = table[name].dtype
    ordered = isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    return dtype.kind == "f" or (ordered and len(dtype.categories) > 2)


def _normalize_weights(table: pd.DataFrame, name: str | None) -> NDArray[np.float64]:
    weights = np.ones(len(table)) if name is None else table[name].to_numpy(np.float64, copy=True)
    weights /= weights.max()  # The sum of huge weights could overflow.
    return weights / weights.mean()


def _read_assignment_probability(
    argument: str | float | None, table: pd.DataFrame
) -> NDArray[np.float64] | None:
    if argument is None:
        return None
    values = np.full(
        len(table), table[argument] if isinstance(argument, str) else argument, np.float64
    )
    if (invalid_values := values[~((values > 0) & (values < 1))]).size:
        raise ValueError(
            f"assignment_probability={argument!r} must lie strictly between 0 and 1, not at "
            f"{invalid_values[0]:g}. Give proportions, and drop rows whose assignment was certain."
        )
    return values


def _check_plausibility(study: Study, monotone: bool) -> list[str]:
    """Raise ValueError for implausible values, and return notes on doubtful ones."""
    roles = study.roles
    notes = (
        []
        if roles["weights"] is None
        else check_weights_are_not_counts(study.table, roles["weights"])
    )
    plausibility.check_assignment_probability(study)
    if study.arm.dtype.kind == "i" and study.n_arms == 2:
        notes += plausibility.check_integer_covariates(study)
        is_ordered = study.has_dose or (
            isinstance(roles["treatment"], str) and study.treatment.max() == 1
        )
        if monotone and study.instrument is not None and is_ordered:
            plausibility.check_instrument_direction(study)
    return notes
