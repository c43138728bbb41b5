"""The doubly robust score, on plain arrays."""

import numpy as np
from numpy.typing import NDArray

from pstrat.data.linear import Array


def compute_aipw_score(
    response: NDArray,
    arm: NDArray,
    propensity: Array | float,
    mean_1: Array | float,
    mean_0: Array | float,
) -> Array:
    """Return each row's augmented inverse probability weighting score. Arguments broadcast.

        m1 - m0 + A (Y - m1) / e - (1 - A) (Y - m0) / (1 - e)

    Its mean is the average effect of A on Y if either e, or both m1 and m0, are correct.

    Parameters
    ----------
    response : ndarray of shape (n_rows,)
        Y: the outcome, or the treatment for the denominator of a LATE.
    arm : ndarray of shape (n_rows,)
        A, 0 or 1: the instrument, or the treatment if there is no instrument.
    propensity : ndarray or float
        e = P(A = 1 | X), strictly between 0 and 1.
    mean_1, mean_0 : ndarray or float
        m1 = E(Y | A = 1, X) and m0 = E(Y | A = 0, X).
    """
    correction_1 = arm / propensity * (response - mean_1)
    correction_0 = (1 - arm) / (1 - propensity) * (response - mean_0)
    return mean_1 - mean_0 + correction_1 - correction_0


def compute_inverse_probability_weights(arm: NDArray, propensity: Array) -> Array:
    """Return the reciprocal of the probability of each row's observed arm."""
    return 1 / np.where(arm == 1, propensity, 1 - propensity)
