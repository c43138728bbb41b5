"""The validated data from which every estimator starts."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pstrat.data.columns import convert_to_labels, format_label, get_labels, read_column
from pstrat.data.encoder import DesignMatrixEncoder
from pstrat.data.frames import get_column_names, select_columns
from pstrat.data.groupings import GroupingFactor, is_constant_within
from pstrat.data.linear import Projection
from pstrat.data.responses import require_variation
from pstrat.data.roles import EXCLUSIVE_ROLES, check_role_conflicts, get_role_columns
from pstrat.data.terms import get_source_columns, normalize_covariates, parse_terms

_MIN_CLUSTERS = 5
_JOINT_ROLE = "treatment_and_intermediate"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Study:
    """The kept rows of a DataFrame, as arrays by role.

    Attributes
    ----------
    outcome : ndarray of shape (n_obs,)
        NaN where it is missing or undefined. Ordered words are scored from 0.
    binary_outcome : bool
        Whether the outcome is coded 0 and 1.
    treatment : ndarray of shape (n_obs,)
        Floats for a dose; otherwise indices into `get_labels("treatment")`.
    instrument : ndarray of shape (n_obs,) or None
        Indices into `get_labels("instrument")`.
    intermediate : ndarray of shape (n_obs,) or None
        1 where the event after assignment occurred.
    event : ndarray of shape (n_obs,) or None
        0 where the time is censored; otherwise 1, or with `roles["cause"]` the code of the cause.
    covariates : ndarray of shape (n_obs, n_covariates)
        In their own units, without an intercept, constant columns or `groupings`.
    groupings : tuple of GroupingFactor
        The high-cardinality categories, followed by the blocks.
    encoder : DesignMatrixEncoder
        Encodes new rows in the same way as `covariates`.
    weights : ndarray of shape (n_obs,)
        Sampling weights, scaled to mean 1.
    cluster : ndarray of shape (n_obs,) or None
        Codes from 0, in the order of the sorted labels.
    assignment_probability : ndarray of shape (n_obs,) or None
        The known propensity scores.
    table : pandas.DataFrame
        The validated columns in use, with their names as strings.
    index : pandas.Index
        The kept rows' labels in the input.
    roles : dict
        The arguments with which `prepare_study(table, **roles)` rebuilds this study.
    notes : tuple of str
        Messages for the report, such as the number of dropped rows.
    """

    outcome: NDArray[np.float64]
    binary_outcome: bool
    treatment: NDArray[Any]
    instrument: NDArray[np.intp] | None
    intermediate: NDArray[np.intp] | None
    event: NDArray[np.intp] | None
    covariates: NDArray[np.float64]
    groupings: tuple[GroupingFactor, ...]
    encoder: DesignMatrixEncoder
    weights: NDArray[np.float64]
    cluster: NDArray[np.intp] | None
    assignment_probability: NDArray[np.float64] | None
    table: pd.DataFrame
    index: pd.Index
    roles: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def n_obs(self) -> int:
        return len(self.outcome)

    @property
    def covariate_names(self) -> tuple[str, ...]:
        return self.encoder.names

    @property
    def arm_role(self) -> str:
        """The role of the assignment: the instrument, or the treatment if there is none."""
        return "treatment" if self.instrument is None else "instrument"

    @property
    def arm(self) -> NDArray[Any]:
        return getattr(self, self.arm_role)

    @property
    def n_arms(self) -> int:
        return int(self.arm.max()) + 1

    @property
    def has_joint_uptake(self) -> bool:
        """Whether both the treatment and an intermediate event follow the assignment."""
        return self.instrument is not None and self.intermediate is not None

    @property
    def uptake_role(self) -> str:
        """The role that defines the strata: the treatment, the intermediate event, or both."""
        if self.has_joint_uptake:
            return _JOINT_ROLE
        return "treatment" if self.intermediate is None else "intermediate"

    @property
    def uptake(self) -> NDArray[Any]:
        if self.has_joint_uptake:
            return 2 * self.treatment + self.intermediate
        return getattr(self, self.uptake_role)

    @property
    def has_dose(self) -> bool:
        return self.treatment.dtype.kind == "f"

    @property
    def cell(self) -> NDArray[np.intp]:
        """A code for each row's arm and uptake; with a dose, for its arm alone."""
        return self.arm + (0 if self.has_dose else self.n_arms * self.uptake)

    @property
    def observation_predictors(self) -> NDArray[np.float64]:
        """The columns that may predict missingness or censoring within a cell."""
        return np.column_stack([self.covariates, *[self.treatment] * self.has_dose])

    @property
    def blocks(self) -> GroupingFactor | None:
        return None if self.roles["blocks"] is None else self.groupings[-1]

    @cached_property
    def assigned_by_cluster(self) -> bool:
        return self.cluster is not None and is_constant_within(self.arm, self.cluster)

    @cached_property
    def truncated(self) -> bool:
        """Whether the outcome exists only in rows with the intermediate event."""
        if self.intermediate is None:
            return False
        return bool(np.isnan(self.outcome[self.intermediate == 0]).all())

    @cached_property
    def missing(self) -> NDArray[np.bool_]:
        """The mask of rows whose outcome is defined but not recorded."""
        return np.isnan(self.outcome) & (self.intermediate == 1 if self.truncated else True)

    @cached_property
    def projection(self) -> Projection:
        """The regression on the covariates and groupings, under the sampling weights."""
        return Projection.from_covariates(self.covariates, self.groupings, self.weights)

    def get_labels(self, role: str) -> tuple[str, ...]:
        """Return the label of each code of the instrument, treatment or intermediate."""
        if role == _JOINT_ROLE:
            treatment, event = self.roles["treatment"], self.roles["intermediate"]
            return tuple(f"{treatment}={code // 2} and {event}={code % 2}" for code in range(4))
        names = get_role_columns(self.roles, role)
        codes, arrays = _factorize_columns([self.table[name] for name in names])
        first_rows = np.unique(codes, return_index=True)[1]
        return tuple(", ".join(format_label(array[row]) for array in arrays) for row in first_rows)

    def build_encoder(self, covariates: Any, *, wide: bool | None = None) -> DesignMatrixEncoder:
        """Fit an encoder on `table` for another covariate list or formula."""
        terms = parse_terms(normalize_covariates(covariates, get_column_names(self.table)))
        check_role_conflicts(self.roles, get_source_columns(terms))
        series = select_columns(self.table, get_source_columns(terms))
        return DesignMatrixEncoder(
            terms, {name: read_column(name, values) for name, values in series.items()}, wide
        )

    def select_rows(self, mask: ArrayLike) -> Study:
        """Select rows by a boolean mask of shape (n_obs,), keeping the covariate columns."""
        is_selected = np.asarray(mask)
        if is_selected.dtype != bool or is_selected.shape != (self.n_obs,):
            raise TypeError(
                f"mask must hold one boolean for each of the {self.n_obs:,} rows; got dtype "
                f"{is_selected.dtype} and shape {is_selected.shape}."
            )
        if not is_selected.any():
            raise ValueError(f"mask selects 0 of {self.n_obs:,} rows; expected at least 1.")
        table = self.table[is_selected].reset_index(drop=True)
        arrays = {role: getattr(self, role) for role in EXCLUSIVE_ROLES}
        arrays = {
            role: values[is_selected] for role, values in arrays.items() if values is not None
        }
        for role, values in arrays.items():
            if self.roles[role] is not None:
                require_variation(self.roles[role], role, values)
        probability, weights = self.assignment_probability, self.weights[is_selected]
        cluster = None if self.cluster is None else pd.Series(self.cluster[is_selected])
        return replace(
            self,
            **arrays,
            covariates=self.covariates[is_selected],
            groupings=tuple(grouping.select_rows(is_selected) for grouping in self.groupings),
            weights=weights / weights.mean(),
            cluster=None if cluster is None else encode_clusters(self.roles["cluster"], cluster),
            assignment_probability=None if probability is None else probability[is_selected],
            table=table,
            index=self.index[is_selected],
        )

    def __repr__(self) -> str:
        return f"Study of {self.n_obs:,} rows and {len(self.covariate_names):,} covariate columns"


def _factorize_columns(columns: list[pd.Series]) -> tuple[NDArray[np.intp], list[Any]]:
    """Return the sorted code of each row's combination of values, and the columns as arrays."""
    codes = np.zeros(len(columns[0]), np.intp)
    for column in columns:
        column_codes, values = pd.factorize(column, sort=True)
        codes = pd.factorize(codes * len(values) + column_codes, sort=True)[0]
    return codes, [column.array for column in columns]


def compute_joint_codes(table: pd.DataFrame, names: list[str]) -> NDArray[np.intp]:
    """Return the sorted code of each row's combination of values: shape (n_rows,)."""
    return _factorize_columns([table[name] for name in names])[0]


def build_grouping(table: pd.DataFrame, names: list[str]) -> GroupingFactor:
    """Build a grouping factor with a level for each combination of the columns' values."""
    labels = build_joint_labels(table, names)
    return GroupingFactor(
        " and ".join(names), tuple(get_labels(labels)), labels.codes.astype(np.intp)
    )


def build_joint_labels(frame: pd.DataFrame, names: list[str]) -> pd.Categorical:
    """Label each row with its values in the columns `names`, joined by commas."""
    first_labels, *other_labels = (
        convert_to_labels(name, series) for name, series in select_columns(frame, names).items()
    )
    if not other_labels:
        return first_labels
    joined = (
        pd.Series(first_labels)
        .astype("string")
        .str.cat([pd.Series(labels) for labels in other_labels], sep=", ")
    )
    return convert_to_labels("", joined)


def encode_clusters(name: Any, labels: pd.Series) -> NDArray[np.intp]:
    """Return sorted cluster codes; raise ValueError if there are too few clusters."""
    codes, distinct = pd.factorize(labels, sort=True)
    if len(distinct) < _MIN_CLUSTERS:
        raise ValueError(
            f"The cluster column {name!r} has only {len(distinct)} cluster(s), too few to measure "
            f"the variation between them (at least {_MIN_CLUSTERS}). Use it as a covariate instead."
        )
    return codes
