"""Least-squares coefficients with robust covariances and their reference distributions."""

from dataclasses import replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from pstrat.data.influence import Statistic, sum_by_unit
from pstrat.data.linear import Array, Projection, compute_gram_matrix
from pstrat.inference.covariance import combine_two_way_covariances, compute_matrix_power
from pstrat.inference.leverage import UnitLeverage
from pstrat.inference.skewness import estimate_skewness
from pstrat.results.reference import ReferenceDistribution

StdErrors = Literal["leverage", "classical"]


def validate_std_errors(std_errors: object) -> None:
    """Raise ValueError unless `std_errors` is one of `StdErrors`."""
    if not isinstance(std_errors, str) or std_errors not in get_args(StdErrors):
        raise ValueError(
            "std_errors must be 'leverage' (HC2 or CR2, with Satterthwaite's degrees of freedom) "
            f"or 'classical' (HC0 or CR0, with the normal distribution); got {std_errors!r}."
        )


class RobustRegression:
    """The regression of any response on some regressors, given covariates and fixed effects.

    Parameters
    ----------
    projection : Projection
        The covariates, fixed effects and weights.
    regressors : ndarray of shape (n_rows,) or (n_rows, n_regressors)
        Linearly independent columns, with `projection` already partialled out.
    clusters : ndarray of shape (n_rows,), (n_rows, 1) or (n_rows, 2), or None
        Cluster codes from 0, in one or two ways.
    std_errors : {"leverage", "classical"}, default "leverage"

    Attributes
    ----------
    linear_weights : ndarray of shape (n_rows, n_regressors)
        The coefficients are `linear_weights.T @ response`.
    """

    def __init__(
        self,
        projection: Projection,
        regressors: Array,
        clusters: np.ndarray | None,
        std_errors: StdErrors = "leverage",
    ) -> None:
        validate_std_errors(std_errors)
        self.projection, self._is_classical = projection, std_errors == "classical"
        self.regressors = regressors.reshape(len(regressors), -1)
        scales = np.sqrt(projection.weights @ self.regressors**2)
        scaled = self.regressors / scales
        inverse_root = compute_matrix_power(compute_gram_matrix(scaled, projection.weights), -0.5)
        basis = scaled @ inverse_root
        self.linear_weights = projection.weights[:, None] * (basis @ inverse_root) / scales
        whole = replace(projection, columns=np.hstack([projection.columns, basis]))
        self._clusterings = [UnitLeverage(whole, codes) for codes in _list_unit_codes(clusters)]

    @cached_property
    def _adjusted_weights(self) -> list[Array]:
        return [
            self.linear_weights if self._is_classical else units.adjust_weights(self.linear_weights)
            for units in self._clusterings
        ]

    def estimate_coefficients(self, response: Array) -> tuple[Array, Array]:
        """Return the coefficients and the residuals of a response, or of each of its columns."""
        partial_residuals = self.projection.compute_residuals(response)
        coefficients = self.linear_weights.T @ partial_residuals
        return coefficients, partial_residuals - self.regressors @ coefficients

    def compute_influence(self, residuals: Array, index: int = 0) -> Array:
        """Return each row's influence on coefficient `index`, adjusted for the first clustering."""
        return self._adjusted_weights[0][:, index] * residuals

    def compute_leverage_factors(self) -> Array:
        """Return, for each row, the factor by which the adjustment scales its unit's weights."""
        codes = self._clusterings[0].unit_codes
        squares = np.array([self._adjusted_weights[0][:, 0], self.linear_weights[:, 0]]) ** 2
        adjusted, unadjusted = squares if codes is None else sum_by_unit(squares, codes)[:, codes]
        return np.sqrt(np.maximum(adjusted / np.maximum(unadjusted, 1e-300), 1))

    def estimate_slope(self, response: Array) -> Statistic:
        """Estimate the first coefficient. Its influence, summed by cluster, gives its variance."""
        coefficients, residuals = self.estimate_coefficients(response)
        return Statistic(float(coefficients[0]), self.compute_influence(residuals))

    def compute_covariance(self, residuals: Array) -> Array:
        """Return the coefficients' covariance, from `residuals` (n_rows,) or (n_rows, n_responses).

        Its side is n_responses * n_regressors, and the regressors vary fastest.
        """
        residual_rows = residuals.reshape(len(residuals), -1).T
        covariances = []
        for units, adjusted in zip(self._clusterings, self._adjusted_weights, strict=True):
            scores = (residual_rows[:, None] * adjusted.T).reshape(-1, len(residuals))
            if units.unit_codes is not None:
                scores = sum_by_unit(scores, units.unit_codes)
            covariances.append(scores @ scores.T)
        if len(covariances) == 1:
            return covariances[0]
        first, second, intersection = covariances
        if self._is_classical:
            return first + second - intersection
        return combine_two_way_covariances(first, second, intersection)

    def compute_degrees_of_freedom(self, index: int = 0) -> float:
        """Return the degrees of freedom of coefficient `index`: the smaller of two clusterings'."""
        if self._is_classical:
            return np.inf
        return min(
            units.compute_degrees_of_freedom(adjusted[:, index])
            for units, adjusted in zip(self._clusterings[:2], self._adjusted_weights, strict=False)
        )

    @cached_property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of the first coefficient."""
        return self.compute_degrees_of_freedom()

    def build_reference(self, residuals: Array) -> ReferenceDistribution:
        """Return the first coefficient's reference distribution, from `residuals` (n_rows,).

        For a ratio of coefficients, pass the structural residuals divided by the denominator.
        """
        cluster_codes = [u.unit_codes for u in self._clusterings[:2] if u.unit_codes is not None]
        prefix = ("HC", "CR", "two-way CR")[len(cluster_codes)]
        if self._is_classical:
            return ReferenceDistribution(f"{prefix}0")
        skewness = estimate_skewness(
            self.linear_weights[:, 0],
            residuals,
            float(np.sqrt(self.compute_covariance(residuals)[0, 0])),
            cluster_codes,
            int(np.count_nonzero(np.bincount(self.projection.absorbed.codes))),
        )
        return ReferenceDistribution(f"{prefix}2", self.degrees_of_freedom, skewness)


def _list_unit_codes(clusters: np.ndarray | None) -> list[np.ndarray | None]:
    """Return the codes of each way of clustering, followed by those of two ways' intersection."""
    if clusters is None:
        return [None]
    first, *others = clusters.reshape(len(clusters), -1).T
    if not others:
        return [first]
    (second,) = others
    return [first, second, np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]]
