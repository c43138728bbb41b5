"""The span of a study's instruments, given its covariates and fixed effects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pstrat.comparators.guards import compute_design_weights
from pstrat.comparators.linear import build_projection
from pstrat.data.groupings import GroupingFactor
from pstrat.data.linear import Array, Projection, orthonormalize_columns, standardize_columns
from pstrat.data.regressor import Regressor
from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study, compute_joint_codes
from pstrat.inference.robust_regression import RobustRegression, StdErrors

#: Labels become dense indicators, which Hansen's test needs, if there are at most this many, or
#: if rows times labels squared is within the budget. Otherwise they are absorbed.
_MAX_DENSE_LABELS, _MAX_DENSE_OPERATIONS = 100, 2e9
#: Numeric instruments are always dense.
_MAX_NUMERIC_OPERATIONS = 2e10
#: With fewer of its rows in labels that span clusters, an instrument is nested in the clusters.
_MAX_SPLIT_SHARE = 0.1
#: Beyond this many degrees of freedom, the t quantile is within 0.13% of the normal one.
_MIN_APPROXIMATE_DEGREES = 1000


class _ManyLevelRegression(RobustRegression):
    """With thousands of fixed effects, exact degrees of freedom would double the running time."""

    @cached_property
    def degrees_of_freedom(self) -> float:
        """The effective number of units times their residual share, if that is large."""
        if self._is_classical or len(self.projection.absorbed) < _MIN_APPROXIMATE_DEGREES:
            return self.compute_degrees_of_freedom()
        squares, unit_counts = self.linear_weights[:, 0] ** 2, []
        for units in self._clusterings:
            sums = squares if units.unit_codes is None else np.bincount(units.unit_codes, squares)
            unit_counts.append(sums.sum() ** 2 / (sums @ sums))
        degrees = float(min(unit_counts)) * (1 - self.projection.rank / len(squares))
        return degrees if degrees > _MIN_APPROXIMATE_DEGREES else self.compute_degrees_of_freedom()


@dataclass(frozen=True, eq=False)
class InstrumentSpace:
    """The projections onto the controls W, and onto W and the instruments together.

    Attributes
    ----------
    study : Study
    controls, full : Projection
    basis : ndarray of shape (n_rows, n_instruments) or None
        The instruments, orthonormal and orthogonal to W; None if `full` absorbs their labels.
    """

    study: Study
    controls: Projection
    full: Projection
    basis: Array | None

    @classmethod
    def from_study(cls, study: Study, exact_leverage: bool = False) -> Self:
        """Build the projections; raise ValueError if the controls determine the instruments."""
        columns, factors = read_instruments(study)
        numeric, weights = _stack_columns(columns, study), compute_design_weights(study)
        label_count = sum(map(len, factors))
        is_dense = (
            label_count <= _MAX_DENSE_LABELS
            or study.n_obs * label_count**2 <= _MAX_DENSE_OPERATIONS
        )
        controls = (
            build_projection(study)
            if is_dense and not exact_leverage
            else Projection.from_covariates(study.covariates, study.groupings, weights, True)
        )
        if is_dense:
            dense = np.hstack([numeric, *(factor.build_indicators() for factor in factors)])
            basis = orthonormalize_columns(
                controls.compute_residuals(standardize_columns(dense)), weights
            )
            full = replace(controls, columns=np.hstack([controls.columns, basis]))
            space = cls(study, controls, full, basis)
        else:
            regressors, groupings = np.hstack([study.covariates, numeric]), study.groupings
            full = Projection.from_covariates(regressors, [*groupings, *factors], weights, True)
            space = cls(study, controls, full, None)
        if not space.instrument_count or space.full.rank >= study.n_obs:
            # This raises if the controls alone are the cause.
            Regressor.from_column(numeric[:, 0] if columns else factors[0].codes, controls)
            raise ValueError(
                f"instrument={study.roles['instrument']!r} gives {space.instrument_count:,} "
                f"instrument columns, which with the controls fit the {study.n_obs:,} rows "
                "exactly. Each label needs at least 2 rows: merge the labels."
            )
        return space

    @property
    def instrument_count(self) -> int:
        """The number of linearly independent instrument columns."""
        return self.full.rank - self.controls.rank if self.basis is None else self.basis.shape[1]

    @cached_property
    def responses(self) -> Array:
        """The outcome and the treatment with W partialled out: shape (n_rows, 2)."""
        # Centring first keeps a large offset from reducing the precision.
        columns = (column - column.mean() for column in (self.study.outcome, self.study.treatment))
        return np.array(list(map(self.controls.compute_residuals, columns))).T

    @cached_property
    def fitted(self) -> Array:
        """The projection of `responses` onto the instruments: shape (n_rows, 2)."""
        if self.basis is None:
            return self.responses - self.full.compute_residuals(self.responses)
        return (self.compute_inner_products(self.responses, self.basis) @ self.basis.T).T

    @cached_property
    def residuals(self) -> Array:
        """The residuals of the reduced form and the first stage: shape (n_rows, 2)."""
        return self.responses - self.fitted

    @cached_property
    def clusters(self) -> dict[str, np.ndarray]:
        """The codes of each way of clustering, by column name."""
        names = get_role_columns(self.study.roles, "cluster")
        return {name: compute_joint_codes(self.study.table, [name]) for name in names}

    @cached_property
    def first_stage_clusters(self) -> dict[str, np.ndarray]:
        """The ways of clustering that can measure the error of the instruments' coefficients.

        If each instrument lies within one cluster, as when judges are both, every cluster's score
        is zero and the clustered F statistic is infinite.
        """
        if self.instrument_count == 1:
            return self.clusters
        columns, factors = read_instruments(self.study)
        return {
            name: codes
            for name, codes in self.clusters.items()
            if not any(_is_nested(factor, codes) for factor in factors)
            and (factors or any(np.ptp(codes[column != 0]) for column in columns.values()))
        }

    def build_regression(
        self, regressors: Array, clusters: dict[str, np.ndarray], std_errors: StdErrors
    ) -> RobustRegression:
        """Return the regression on `regressors`, which have W partialled out, and on W."""
        codes = np.column_stack(list(clusters.values())) if clusters else None
        return _ManyLevelRegression(self.controls, regressors, codes, std_errors)

    def compute_inflation(self, std_errors: StdErrors) -> float:
        """Return the residuals' factor for sparse fixed effects, which CR2 does not adjust for."""
        crossed = self.controls.crossed
        if crossed is None or not self.clusters or std_errors == "classical":
            return 1.0
        level_count = max(map(crossed.count_levels_across, self.clusters.values()))
        return (1 + level_count / (self.study.n_obs - self.controls.rank)) ** 0.5

    def compute_inner_products(self, left: Array, right: Array) -> Array:
        """Return left' diag(weights) right."""
        return (left.T * self.controls.weights) @ right


def read_instruments(study: Study) -> tuple[dict[str, Array], list[GroupingFactor]]:
    """Return the numeric and binary instruments by name, and the instruments that are labels."""
    names = get_role_columns(study.roles, "instrument")
    columns, factors = {}, []
    for name in names:
        column = study.table[name]
        if column.dtype != "category":
            columns[name] = column.to_numpy(np.float64)
            continue
        codes, labels = pd.factorize(column, sort=True)
        if len(labels) == 2:
            columns[name] = codes.astype(np.float64)
        else:
            factors.append(GroupingFactor(name, tuple(map(str, labels)), codes))
    return columns, factors


def _is_nested(factor: GroupingFactor, cluster_codes: np.ndarray) -> bool:
    """Whether nearly all rows have a label that occurs in only one cluster."""
    label_clusters = np.zeros(len(factor), np.intp)
    label_clusters[factor.codes] = cluster_codes
    is_split = factor.sum_by_level(label_clusters[factor.codes] != cluster_codes) > 0
    return bool(is_split[factor.codes].mean() < _MAX_SPLIT_SHARE)


def _stack_columns(columns: dict[str, Array], study: Study) -> Array:
    limit = int((_MAX_NUMERIC_OPERATIONS / study.n_obs) ** 0.5)
    if len(columns) > limit:
        raise ValueError(
            f"instrument= lists {len(columns):,} numeric columns; the limit with {study.n_obs:,} "
            f"rows is {limit:,}. If they are indicators, pass one column of their labels."
        )
    return np.column_stack([np.empty((study.n_obs, 0)), *columns.values()])
