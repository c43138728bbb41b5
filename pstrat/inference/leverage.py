"""The HC2 and CR2 adjustment of a regression, and its Bell-McCaffrey degrees of freedom.

No matrix of a cluster's rows by its rows is formed, so the cost is linear in the rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pstrat.data.influence import sum_by_unit
from pstrat.data.linear import Array, Projection, compute_gram_matrix

#: The binomial series of (1 - h)^(-1/2) reaches the tolerance within this many terms for any
#: leverage h up to 0.95. Above that, truncation limits the factor to about 25.
_MAX_SERIES_TERMS, _SERIES_TOLERANCE = 500, 1e-11
#: Below these sizes, dense products are faster than sparse ones.
_MAX_DENSE_CELLS, _MAX_DENSE_LEVELS = 5000, 50


@dataclass(frozen=True, eq=False)
class UnitLeverage:
    """The diagonal blocks of a regression's hat matrix, one for each independent unit.

    Attributes
    ----------
    projection : Projection
        The whole regression: fixed effects, covariates and the regressors of interest.
    unit_codes : ndarray of shape (n_rows,) or None
        Each row's cluster, from 0. With None, rows are independent.
    """

    projection: Projection
    unit_codes: np.ndarray | None

    def adjust_weights(self, linear_weights: Array) -> Array:
        """Map the weights c of estimates c'y, shape (n_rows, n_estimates), to adjusted weights a.

        With residuals e, the sum over units g of (a_g' e_g)^2 is the HC2 or CR2 variance.
        """
        if self.unit_codes is None:
            residual_share = 1 - self.projection.leverage
            # A row with leverage 1 has no residual, and its rounding error must not be amplified.
            factors = np.where(residual_share > 1e-9, residual_share, np.inf) ** -0.5
            return linear_weights * factors[:, None]
        root_weights = np.sqrt(self.projection.weights)[:, None]
        blocks, term = self._build_block_basis(self.unit_codes), linear_weights / root_weights
        total, tolerance = term.copy(), _SERIES_TOLERANCE * np.abs(term).max(axis=0)
        transposed = blocks.T
        for order in range(1, _MAX_SERIES_TERMS):
            term = blocks @ (transposed @ term) * (1 - 0.5 / order)
            total += term
            if (np.abs(term) <= tolerance).all():
                break
        return total * root_weights

    def compute_degrees_of_freedom(self, adjusted_weights: Array) -> float:
        """Return Satterthwaite's degrees of freedom of one estimate's HC2 or CR2 variance.

        They are tr(G)^2 / tr(G^2), where G is the covariance of the units' scores a_g' e_g under
        independent errors of equal variance (Bell and McCaffrey 2002). G is a diagonal matrix
        plus L R' + R L', where L and R have a sparse part for the absorbed levels and a dense part
        for the other columns.
        """
        weights, columns = self.projection.weights, self.projection.columns
        adjusted = adjusted_weights / np.abs(adjusted_weights).max()
        level_codes, level_values = self.projection.absorbed.codes, self._level_values
        level_products = weights**2 * level_values
        level_gram = np.bincount(level_codes, level_products * level_values)
        cross_gram = _sum_rows(level_products[:, None] * columns, level_codes)
        right = (
            self._sum_by_unit_and_level(adjusted * level_values),
            _sum_rows(adjusted[:, None] * columns, self.unit_codes),
        )
        level_terms = adjusted * level_values * (level_gram[level_codes] / 2 - weights)
        left = (
            self._sum_by_unit_and_level(level_terms),
            right[0] @ cross_gram
            + right[1] @ compute_gram_matrix(columns, weights**2) / 2
            - _sum_rows((adjusted * weights)[:, None] * columns, self.unit_codes),
        )
        diagonal = _sum_rows(adjusted[:, None] ** 2, self.unit_codes)[:, 0]
        product_diagonal = 2 * sum((a * b).sum(axis=1) for a, b in zip(left, right, strict=True))
        trace = np.sum(diagonal + product_diagonal)
        squared_norm = diagonal @ (diagonal + 2 * product_diagonal) + 2 * sum(
            _compute_trace_term(left[i], right[i], left[j], right[j])
            for i in range(2)
            for j in range(2)
        )
        return max(float(trace**2 / squared_norm), 1.0) if squared_norm > 0 else 1.0

    @cached_property
    def _level_values(self) -> Array:
        """Each row's value in its level's indicator, normalised under the weights."""
        absorbed = self.projection.absorbed
        return absorbed.sum_by_level(self.projection.weights)[absorbed.codes] ** -0.5

    def _sum_by_unit_and_level(self, values: Array) -> Any:
        """Return sums of shape (n_units, n_levels), sparse unless they are few."""
        units = np.arange(len(values)) if self.unit_codes is None else self.unit_codes
        levels = self.projection.absorbed.codes
        shape = int(units.max()) + 1, int(levels.max()) + 1
        if (size := shape[0] * shape[1]) > max(len(values), _MAX_DENSE_CELLS) or shape[
            1
        ] > _MAX_DENSE_LEVELS:
            return sparse.csr_array((values, (units, levels)), shape)
        return np.bincount(units * shape[1] + levels, values, size).reshape(shape)

    def _build_block_basis(self, unit_codes: np.ndarray) -> sparse.csr_array:
        """Return a matrix B for which B B' is the symmetric hat matrix, zeroed between units."""
        projection = self.projection
        row_count, column_count = projection.columns.shape
        cell_codes = np.unique(
            unit_codes * len(projection.absorbed) + projection.absorbed.codes, return_inverse=True
        )[1]
        values = np.column_stack([projection.columns, self._level_values])
        values *= np.sqrt(projection.weights)[:, None]
        indices = np.column_stack(
            [
                unit_codes[:, None] * column_count + np.arange(column_count),
                (unit_codes.max() + 1) * column_count + cell_codes,
            ]
        )
        row_starts = np.arange(row_count + 1) * (column_count + 1)
        return sparse.csr_array((values.ravel(), indices.ravel(), row_starts))


def _sum_rows(values: Array, codes: np.ndarray | None) -> Array:
    """Sum the rows of `values` that share a code; with None, return them all."""
    return values if codes is None else sum_by_unit(values.T, codes).T


def _compute_trace_term(left: Any, right: Any, other_left: Any, other_right: Any) -> float:
    """Return tr(P'Q) + tr(P Q), for P = left right' and Q = other_left other_right'."""
    if sparse.issparse(right) and sparse.issparse(other_right):
        # Few clusters that cross many levels have a small unit-by-unit product.
        costs = [np.sum(right.count_nonzero(axis).astype(float) ** 2) for axis in (0, 1)]
        if costs[0] < costs[1]:
            product = left @ right.T
            return float((product * (product + product.T)).sum())
    return float(
        ((left.T @ other_left) * (right.T @ other_right)).sum()
        + ((left.T @ other_right) * (right.T @ other_left)).sum()
    )
