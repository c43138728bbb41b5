"""Binary regression by Newton's method, for any convex loss."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pstrat.data.linear import Array, compute_gram_matrix

# Maps each row's margin (its linear predictor, signed by its response) to the loss, its negative
# first derivative and its second derivative.
Loss = Callable[[Array], tuple[Array, Array, Array]]


def compute_logit_loss(margin: Array) -> tuple[Array, Array, Array]:
    """Return the negative log-likelihood of a logistic regression, as a `Loss`."""
    loss = np.logaddexp(0, -margin)
    error_probability = -np.expm1(-loss)
    return loss, error_probability, error_probability * (1 - error_probability)


def fit_binary_regression(
    design: Array, response: NDArray, weights: Array, loss: Loss, penalty: Array | float = 0.0
) -> Array:
    """Return the coefficients that minimise a convex loss plus a ridge penalty.

    If the design separates the responses, no minimum exists. The fitted probabilities are then
    close to 0 and 1, which the caller must check.
    """
    sign = 2.0 * response - 1
    ridge = np.broadcast_to(penalty, design.shape[1])

    def evaluate_objective(coefficients: Array) -> tuple[float, Array, Array]:
        with np.errstate(over="ignore", invalid="ignore"):  # the line search rejects these steps
            value, slope, curvature = loss(sign * (design @ coefficients))
            return weights @ value + ridge @ coefficients**2 / 2, slope, curvature

    coefficients = np.zeros(design.shape[1])
    value, slope, curvature = evaluate_objective(coefficients)
    for _ in range(50):
        negative_gradient = design.T @ (weights * sign * slope) - ridge * coefficients
        hessian = compute_gram_matrix(design, weights * curvature) + np.diag(ridge)
        try:
            step = np.linalg.solve(hessian, negative_gradient)
        except np.linalg.LinAlgError:
            break
        if abs(negative_gradient @ step) < 1e-13 * weights.sum():
            return coefficients + step
        for step_size in 0.5 ** np.arange(30):
            candidate = evaluate_objective(coefficients + step_size * step)
            if candidate[0] < value:
                break
        else:
            break
        coefficients = coefficients + step_size * step
        value, slope, curvature = candidate
    return coefficients
