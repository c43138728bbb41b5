"""Weighted least squares on covariates and fixed effects, invariant to their units."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pstrat.data.groupings import GroupingFactor

if TYPE_CHECKING:
    from pstrat.data.absorption import CrossedEffects

type Array = NDArray[np.float64]

#: Dense indicators cost rows times levels squared. Above this cost they are absorbed sparsely.
_MAX_DENSE_OPERATIONS = 2e8


def standardize_columns(columns: NDArray) -> Array:
    """Scale columns to mean 0 and variance 1; a constant column becomes zeros."""
    # Subtracting a row first makes a constant column exactly zero.
    scaled = np.subtract(columns, columns[0], dtype=float)
    scaled -= scaled.mean(axis=0)
    std = np.sqrt(np.einsum("i...,i...->...", scaled, scaled) / len(scaled))
    scaled /= np.where(std > 0, std, 1)
    return scaled


def build_orthonormal_basis(covariates: Array, weights: Array) -> Array:
    """Return B, shape (n_rows, rank), spanning 1 and the covariates: B' diag(weights) B = I."""
    return orthonormalize_columns(
        np.column_stack([np.ones(len(weights)), standardize_columns(covariates)]), weights
    )


def orthonormalize_columns(columns: Array, weights: Array) -> Array:
    """Return a weighted orthonormal basis, shape (n_rows, rank), of columns of about unit scale."""
    # The Gram matrix is much faster than a QR decomposition but halves the precision. A second
    # pass restores it, and distinguishes exact from near collinearity.
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram_matrix(columns, weights))
    min_eigenvalue = 1e-12 * max(eigenvalues.max(initial=0), weights.sum())
    columns = columns @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, min_eigenvalue)))
    eigenvalues, eigenvectors = np.linalg.eigh(compute_gram_matrix(columns, weights))
    is_independent = eigenvalues > 1e-7
    return columns @ (eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent]))


def compute_gram_matrix(columns: Array, weights: Array) -> Array:
    """Return X' diag(weights) X: shape (n_columns, n_columns)."""
    scaled = columns * np.sqrt(weights)[:, None]
    return scaled.T @ scaled


@dataclass(frozen=True, eq=False)
class Projection:
    """The weighted projection onto an intercept, the covariates and the fixed effects.

    The factor with most levels is absorbed by demeaning, so the cost is not O(n_rows * n_levels).

    Attributes
    ----------
    weights : ndarray of shape (n_rows,)
    absorbed : GroupingFactor
        That factor, or a single level if there is none.
    columns : ndarray of shape (n_rows, n_columns)
        An orthonormal basis of the other regressors, orthogonal to `absorbed` and `crossed`.
    crossed : CrossedEffects or None
        The other factors, if they have too many levels to be among `columns`.
    """

    weights: Array
    absorbed: GroupingFactor
    columns: Array
    crossed: CrossedEffects | None = None

    @classmethod
    def from_covariates(
        cls,
        covariates: Array,
        groupings: Sequence[GroupingFactor],
        weights: Array,
        exact_leverage: bool = False,
    ) -> Projection:
        """Build the projection. Without `exact_leverage`, that of `crossed` is approximate."""
        intercept = GroupingFactor("", ("",), np.zeros(len(weights), np.intp))
        absorbed, *other_groupings = sorted(groupings, key=len, reverse=True) or [intercept]
        crossed = None
        if len(weights) * sum(map(len, other_groupings)) ** 2 > _MAX_DENSE_OPERATIONS:
            from pstrat.data.absorption import CrossedEffects

            crossed = CrossedEffects(absorbed, other_groupings, weights, exact_leverage)
            other_groupings = []
        columns = standardize_columns(
            np.hstack([covariates, *(grouping.build_indicators() for grouping in other_groupings)])
        )
        if groupings:
            for column in columns.T:
                column -= absorbed.average_by_level(column, weights)[absorbed.codes]
                if crossed is not None:
                    column[:] = crossed.compute_residuals(column)
        else:
            columns -= weights @ columns / weights.sum()
        return cls(weights, absorbed, orthonormalize_columns(columns, weights), crossed)

    @cached_property
    def _level_weights(self) -> Array:
        return self.absorbed.sum_by_level(self.weights)

    @cached_property
    def rank(self) -> int:
        level_count = int(np.count_nonzero(self._level_weights))
        return level_count + self.columns.shape[1] + (self.crossed.rank if self.crossed else 0)

    @property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix: shape (n_rows,)."""
        inverse_level_weights = 1 / self._level_weights[self.absorbed.codes]
        leverage = self.weights * (
            inverse_level_weights + np.einsum("ij,ij->i", self.columns, self.columns)
        )
        return leverage if self.crossed is None else leverage + self.crossed.leverage

    def compute_residuals(self, values: NDArray) -> Array:
        """Return the residuals of `values`, of shape (n_rows,) or (n_rows, n_columns)."""
        if values.ndim == 2:
            return np.column_stack([self.compute_residuals(column) for column in values.T])
        level_sums = self.absorbed.sum_by_level(self.weights * values)
        means = level_sums / np.where(self._level_weights > 0, self._level_weights, 1)
        demeaned = values - means[self.absorbed.codes]
        if self.crossed is not None:
            demeaned = self.crossed.compute_residuals(demeaned)
        return demeaned - self.columns @ (self.columns.T @ (self.weights * demeaned))
