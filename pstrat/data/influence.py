"""Statistics with their influence functions, from which standard errors are computed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pstrat.data.linear import Array


@dataclass(frozen=True, eq=False)
class Statistic:
    """A value whose sampling error is, to first order, the sum of its rows' `influence`.

    Sums, differences and ratios follow the delta method.
    """

    value: float
    influence: Array

    def __neg__(self) -> Statistic:
        return Statistic(-self.value, -self.influence)

    def __add__(self, other: Statistic) -> Statistic:
        return Statistic(self.value + other.value, self.influence + other.influence)

    def __sub__(self, other: Statistic) -> Statistic:
        return Statistic(self.value - other.value, self.influence - other.influence)

    def __mul__(self, factor: float) -> Statistic:
        return Statistic(self.value * factor, self.influence * factor)

    def __truediv__(self, other: Statistic) -> Statistic:
        ratio = self.value / other.value
        return Statistic(ratio, (self.influence - ratio * other.influence) / other.value)

    def sum_influence_by_unit(self, cluster: NDArray | None) -> Array:
        """Sum the influence within each cluster; with None, return each row's."""
        return self.influence if cluster is None else sum_by_unit(self.influence, cluster)

    def compute_std_error(self, cluster: NDArray | None) -> float:
        """The robust (HC0) or clustered (CR0) standard error."""
        return float(np.linalg.norm(self.sum_influence_by_unit(cluster)))


def sum_by_unit(values: NDArray, unit_codes: NDArray) -> Array:
    """Sum the last axis of `values` from rows to their independent units."""
    sums = [np.bincount(unit_codes, row) for row in values.reshape(-1, len(unit_codes))]
    return np.reshape(sums, (*values.shape[:-1], -1))


def estimate_mean(values: NDArray, weights: Array) -> Statistic:
    """Estimate the weighted mean of `values`, with its influence function."""
    normalized_weights = weights / weights.sum()
    value = float(normalized_weights @ values)
    return Statistic(value, normalized_weights * (values - value))


def subtract_median(outcome: Array) -> Array:
    """Subtract the median, so that a large offset does not reduce floating-point precision."""
    return outcome - np.median(outcome)
