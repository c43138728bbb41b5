"""A working regression of any function of a response, built on the model of its mean."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pstrat.data.linear import Array, compute_gram_matrix, standardize_columns
from pstrat.inference.config import CONFIG


@dataclass(frozen=True, eq=False)
class WorkingRegression:
    """Within one cell, E[f(Y) | x] is approximated by b m(x) + h(x).

    Here m is the modelled mean of Y, b is the least-squares slope of f(Y) on Y, and h is a ridge
    regression of f(Y) - b Y on basis functions of m. The fit is linear in f and reproduces m when
    f is the identity, so estimates of different functions of one outcome are consistent.
    At each of the cell's own rows, h is a leave-one-out prediction, so the residuals do not shrink.

    Attributes
    ----------
    row_indices : ndarray of shape (n_cell_rows,)
        The cell's rows that have the response.
    basis : ndarray of shape (n_columns, n_rows)
        The basis functions at every row of the study.
    solver : ndarray of shape (n_columns, n_cell_rows)
        Maps f(Y) at those rows to the coefficients of `basis`.
    model_residuals, leverage_odds : ndarray of shape (n_cell_rows,)
        Y - m, and v / (1 - v) for the row's leverage v in the ridge regression.
    """

    row_indices: np.ndarray
    basis: Array
    solver: Array
    model_residuals: Array
    leverage_odds: Array

    @classmethod
    def from_cell(
        cls, response: Array, modelled_mean: Array, weights: Array, basis_mean: Array | None = None
    ) -> Self:
        """Prepare the regression. All arguments have shape (n_rows,).

        `weights` is 0 outside the cell. `basis_mean` replaces m in the basis functions.
        """
        rows = np.flatnonzero(weights)
        if not len(rows):
            return cls(rows, np.zeros((1, len(response))), np.zeros((1, 0)), *np.zeros((2, 0)))
        shares = weights[rows] / weights[rows].sum()
        centred_response = response[rows] - shares @ response[rows]
        centred_response *= np.ptp(response[rows]) > 0  # A constant leaves only rounding error.
        slope_solver = shares * centred_response / (shares @ centred_response**2 + 1e-20)

        columns = _build_basis_functions(modelled_mean if basis_mean is None else basis_mean)
        columns -= shares @ columns[rows]
        ridge = CONFIG.ridge_rows * columns.shape[1] * (shares @ shares) * np.eye(columns.shape[1])
        ridge_solver = np.linalg.solve(
            compute_gram_matrix(columns[rows], shares) + ridge, columns[rows].T * shares
        )
        remainder_solver = np.vstack([shares, ridge_solver])
        remainder_solver -= np.outer(remainder_solver @ response[rows], slope_solver)
        basis = np.vstack([modelled_mean, np.ones(len(response)), columns.T])
        leverage = np.sum(columns[rows].T * ridge_solver, axis=0).clip(0, CONFIG.max_leverage)
        solver = np.vstack([slope_solver, remainder_solver])
        return cls(rows, basis, solver, (response - modelled_mean)[rows], leverage / (1 - leverage))

    def predict_function(self, values: Array) -> Array:
        """Map f(Y) at every row to its fitted mean in this cell, at every row's covariates."""
        cell_values = values[self.row_indices]
        coefficients = self.solver @ cell_values
        means = coefficients @ self.basis
        residuals = cell_values - means[self.row_indices] - coefficients[0] * self.model_residuals
        means[self.row_indices] -= self.leverage_odds * residuals
        return means


def _build_basis_functions(modelled_mean: Array) -> Array:
    """Return the mean and a cubic in its rank: an indicator of Y is nonlinear in the mean of Y."""
    if np.ptp(modelled_mean) < 1e-6:
        return np.empty((len(modelled_mean), 0))
    _, value_index, counts = np.unique(modelled_mean, return_inverse=True, return_counts=True)
    rank = ((np.cumsum(counts) - counts / 2) / len(modelled_mean) - 0.5)[value_index]
    return standardize_columns(np.column_stack([modelled_mean, rank, rank**2, rank**3]))
