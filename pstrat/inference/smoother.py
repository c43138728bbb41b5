"""`RidgeSmoother`: a flexible regression whose predictions are linear in the response.

One fit therefore serves every function of an outcome, and its leave-one-out residuals and its
balancing weights have closed forms.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from typing import Self

import numpy as np

from pstrat.data.linear import Array, compute_gram_matrix, standardize_columns
from pstrat.inference.config import CONFIG

#: Only this many inputs get splines and pairwise products, which makes at most 68 columns.
_MAX_NONLINEAR_INPUTS = 8
_KNOT_LEVELS = (0.15, 0.38, 0.62, 0.85)
#: The candidate ridge penalties, in rows, of the covariates' slopes and of the nonlinear columns.
_SLOPE_PENALTIES = (1.0, 10.0, 100.0, 1e3)
_NONLINEAR_PENALTIES = (1.0, 4.0, 16.0, 64.0, 256.0, 1e3, 1e4, 1e6)
#: The slopes of the priority columns are shrunk only enough to be defined.
_PRIORITY_PENALTY = 0.25
#: Plain generalised cross-validation often undersmooths, so degrees of freedom count extra.
_DEGREES_OF_FREEDOM_FACTOR = 1.4


@dataclass(frozen=True, eq=False)
class RidgeSmoother:
    """A ridge regression on some rows, with predictions at all of them.

    Attributes
    ----------
    basis : ndarray of shape (n_rows, n_columns)
        An intercept, the inputs, and splines and products of the most predictive ones.
    weights : ndarray of shape (n_rows,)
        They are 0 outside the training rows, and average 1 within them.
    inverse_gram : ndarray of shape (n_columns, n_columns)
        The inverse of the penalised Gram matrix.
    leverages : ndarray of shape (n_rows,)
    """

    basis: Array
    weights: Array
    inverse_gram: Array
    leverages: Array

    @classmethod
    def from_columns(
        cls, priority_columns: Array, covariates: Array, response: Array, weights: Array
    ) -> Self:
        """Choose the basis and the penalties that predict `response` where `weights` is positive.

        `priority_columns` and `covariates` have shape (n_rows, n_columns), and may have none.
        """
        weights = weights * np.count_nonzero(weights) / weights.sum()
        response = response - weights @ response / weights.sum()
        limit = CONFIG.max_standard_score
        priority_columns = standardize_columns(priority_columns)
        covariates = standardize_columns(covariates).clip(-limit, limit)
        ranked_columns = [
            _rank_columns(columns, weights * response) for columns in (priority_columns, covariates)
        ]
        inputs = np.hstack(ranked_columns)[:, :_MAX_NONLINEAR_INPUTS].clip(-limit, limit)
        blocks = [np.ones((len(weights), 1)), priority_columns, covariates, _expand_inputs(inputs)]
        basis = np.hstack(blocks)
        inverse_gram = _select_inverse_gram(
            basis, [block.shape[1] for block in blocks], response, weights
        )
        leverages = weights * np.einsum("ij,ij->i", basis @ inverse_gram, basis)
        return cls(basis, weights, inverse_gram, leverages.clip(max=CONFIG.max_leverage))

    def predict_function(self, values: Array) -> Array:
        """Regress `values` (n_rows,). A training row is predicted from the other rows alone."""
        fitted = self.basis @ (self.inverse_gram @ ((self.weights * values) @ self.basis))
        return (fitted - self.leverages * values) / (1 - self.leverages)

    def compute_balancing_weights(self, coefficients: Array) -> Array:
        """Return the weight of each row's value in the sum of `coefficients` * fitted values."""
        return self.weights * (self.basis @ (self.inverse_gram @ (coefficients @ self.basis)))


def _rank_columns(columns: Array, weighted_response: Array) -> Array:
    """Sort standardised columns by their association with the response, the strongest first."""
    strengths = np.abs(weighted_response @ columns).round(9)
    return columns[:, np.argsort(-strengths, kind="stable")]


def _expand_inputs(inputs: Array) -> Array:
    """Return the inputs' squares and products, and hinges of those with over two values."""
    columns = [first * second for first, second in combinations_with_replacement(inputs.T, 2)]
    for values in inputs.T:
        knots = np.unique(np.quantile(values, _KNOT_LEVELS, method="inverted_cdf"))
        is_interior = (values.min() < knots) & (knots < values.max())
        # Hinges that open away from the centre do not depend on the sign of the input.
        columns += [np.maximum((values - k) * np.copysign(1, k), 0) for k in knots[is_interior]]
    return standardize_columns(np.reshape(columns, (len(columns), len(inputs))).T)


def _select_inverse_gram(
    basis: Array, block_sizes: list[int], response: Array, weights: Array
) -> Array:
    """Choose the penalties by generalised cross-validation."""
    gram, products = compute_gram_matrix(basis, weights), (weights * response) @ basis
    row_count, total = weights.sum(), weights @ response**2

    def invert_gram(penalties: tuple[float, float]) -> Array:
        diagonal = np.repeat([0, _PRIORITY_PENALTY, *penalties], block_sizes)
        return np.linalg.inv(gram + np.diag(diagonal))

    def compute_error(inverse_gram: Array) -> float:
        slopes = inverse_gram @ products
        # The floor makes the choice for a constant response independent of rounding error.
        residual_sum = max(total - 2 * slopes @ products + slopes @ gram @ slopes, 1e-12 * total)
        spent = _DEGREES_OF_FREEDOM_FACTOR * np.sum(inverse_gram * gram)
        return float(residual_sum / (row_count - spent) ** 2) if spent < row_count else np.inf

    # Ties go to the strongest penalties.
    candidates = product(_SLOPE_PENALTIES[::-1], _NONLINEAR_PENALTIES[::-1])
    return min(map(invert_gram, candidates), key=compute_error)
