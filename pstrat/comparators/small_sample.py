"""The small-sample correction of weighting estimators, taken from a working regression."""

from dataclasses import replace

import numpy as np

from pstrat.data.influence import Statistic
from pstrat.data.linear import Array, Projection
from pstrat.inference.robust_regression import RobustRegression, StdErrors
from pstrat.results.reference import ReferenceDistribution


class SmallSampleCorrection:
    """The leverage and degrees of freedom of an inverse-probability-weighted contrast of two arms.

    They are those of the regression on the arm that has the same weights and covariates.

    Parameters
    ----------
    arm : ndarray of shape (n_rows,)
    weights : ndarray of shape (n_rows,)
        The sampling weights over the probability of the row's arm.
    units : ndarray of shape (n_rows,) or None
        The codes of the independent units.
    std_errors : {"leverage", "classical"}
    covariates : ndarray of shape (n_rows, n_columns), or None
        The columns that the estimator fits in sample, besides the arms' means. None means that
        its residuals are held out, and so need no leverage factor.
    """

    def __init__(
        self,
        arm: np.ndarray,
        weights: Array,
        units: np.ndarray | None,
        std_errors: StdErrors,
        covariates: Array | None,
    ) -> None:
        columns = np.empty((len(arm), 0)) if covariates is None else covariates
        projection = Projection.from_covariates(columns, [], weights)
        self._regression = RobustRegression(
            projection, projection.compute_residuals(1.0 * arm), units, std_errors
        )
        self._contrast_weights = (2 * arm - 1) * weights / np.bincount(arm, weights)[arm]
        self._is_held_out = covariates is None
        if self._is_held_out:
            self._factors = np.ones(len(arm))
        elif projection.rank == 1:  # The estimator is this regression, so the adjustment is exact.
            self._factors = self._regression.compute_influence(1 / self._contrast_weights)
        else:
            self._factors = self._regression.compute_leverage_factors()

    def correct_statistic(self, statistic: Statistic) -> Statistic:
        """Scale each unit's influence by its leverage factor."""
        return Statistic(statistic.value, statistic.influence * self._factors)

    def build_reference(self, statistic: Statistic) -> ReferenceDistribution:
        """Return the reference distribution of a statistic that `correct_statistic` returned."""
        residuals = statistic.influence / self._factors / self._contrast_weights
        reference = self._regression.build_reference(residuals)
        if self._is_held_out and reference.degrees_of_freedom < np.inf:
            return replace(reference, covariance_type="cross-fitted")
        return reference
