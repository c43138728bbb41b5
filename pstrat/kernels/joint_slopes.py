"""The forests' slopes that HMC moves jointly with the coefficients.

`slopes` updates one slope at a time, which mixes slowly if covariates are collinear, or if the
slopes of several terms offset each other. So warm-up selects the large slopes, and each HMC
transition also moves those of them that are nonzero. That set does not change in a transition, so
the metric may depend on it.
"""

import math
from typing import NamedTuple

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.state import ForestState, ModelArrays


class JointSlopes(NamedTuple):
    """The selected slopes, and their part of the HMC metric.

    Attributes
    ----------
    entries : ndarray of JOINT_SLOPE, shape (n_slopes,)
    directions : ndarray of shape (n_slopes, n_coefficients + n_slopes)
        A unit step in each slope, with the step in the raw coefficients that best offsets it.
    curvature : ndarray of shape (n_slopes, n_slopes)
        The negative Hessian along `directions`, without the slopes' prior.
    cholesky_factor : ndarray of shape (n_slopes, n_slopes)
        Workspace for the lower triangular factor of the nonzero slopes' posterior precision.
    """

    entries: np.ndarray
    directions: np.ndarray
    curvature: np.ndarray
    cholesky_factor: np.ndarray


@compile_kernel
def load_slopes(forests: ForestState, slopes: JointSlopes, covariance_factor: np.ndarray) -> None:
    """Read the slopes' current state, and set their columns of `covariance_factor`.

    These are `directions`, whitened by the Cholesky factor. The column of a zero slope is zero.
    """
    entries, factor = slopes.entries, slopes.cholesky_factor
    offset = len(covariance_factor) - len(entries)
    for i in range(len(entries)):
        entry = entries[i]
        entry.value = forests.slopes[entry.forest_index, entry.column]
        entry.precision = forests.settings[entry.forest_index].slope_precision
        variance = slopes.curvature[i, i] + entry.precision
        for j in range(i):
            product = slopes.curvature[i, j]
            for k in range(j):
                product -= factor[i, k] * factor[j, k]
            factor[i, j] = product / factor[j, j] if entries[j].value != 0 else 0.0
            variance -= factor[i, j] * factor[i, j]
        factor[i, i] = math.sqrt(max(variance, entry.precision))
        for row in range(len(covariance_factor)):
            step = slopes.directions[i, row]
            for j in range(i):
                step -= factor[i, j] * covariance_factor[row, offset + j]
            covariance_factor[row, offset + i] = step / factor[i, i] if entry.value != 0 else 0.0


@compile_kernel
def store_slopes(model: ModelArrays, forests: ForestState, slopes: JointSlopes) -> None:
    """Add each slope's `step` to its forest, and reset it to 0."""
    for entry in slopes.entries:
        term, fit = model.terms[entry.term_index], forests.fit[entry.forest_index]
        column = model.features[entry.feature_index]
        row_loops.add_scaled(term.start, term.stop, fit, entry.step, column, fit)
        forests.slopes[entry.forest_index, entry.column] += entry.step
        entry.step = 0.0
