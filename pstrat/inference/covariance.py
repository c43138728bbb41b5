"""Sampling covariance from the rows' influence, its small-sample corrections, and draws from it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pstrat.data.influence import sum_by_unit
from pstrat.inference.config import CONFIG


class SamplingUnits:
    """The independent units of each group: its rows, or its part of each cluster.

    Parameters
    ----------
    group_codes : ndarray of shape (n_rows,)
        Each row's group, or -1 for a row that is in none.
    unit_codes : ndarray of shape (n_rows,) or None
        Each row's cluster. With None, rows are independent.
    """

    def __init__(self, group_codes: np.ndarray, unit_codes: np.ndarray | None) -> None:
        self.group_count = int(group_codes.max()) + 1
        self._row_count, self._rows = len(group_codes), np.flatnonzero(group_codes >= 0)
        units = self._rows if unit_codes is None else unit_codes[self._rows]
        stride = int(units.max()) + 1
        pairs, self._pair_index = np.unique(
            group_codes[self._rows] * stride + units, return_inverse=True
        )
        self._pair_groups, self._pair_units = np.divmod(pairs, stride)
        self._group_starts = np.searchsorted(self._pair_groups, range(1, self.group_count))
        self._is_identity = np.array_equal(self._pair_index, np.arange(self._row_count))
        self._spans_groups = unit_codes is not None and len(np.unique(units)) < len(pairs)

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis from rows to (group, unit) pairs, which are sorted by group."""
        if self._is_identity:
            return values
        return sum_by_unit(values.take(self._rows, axis=-1), self._pair_index)

    def count_units(self, is_counted: np.ndarray) -> np.ndarray:
        """Count each group's units that hold a row where `is_counted` is true."""
        return self._sum_by_group(self.sum_rows(1.0 * is_counted) > 0)

    def _sum_by_group(self, pair_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._pair_groups, pair_values, self.group_count)

    def compute_leverage_factors(self, weights: np.ndarray) -> np.ndarray:
        """Return each row's factor 1 / sqrt(1 - h), for its unit's leverage h in a weighted mean.

        This is the HC2 or CR2 correction of a variance, for the mean having been estimated.
        """
        unit_weights = self.sum_rows(np.abs(weights))
        totals = np.maximum(self._sum_by_group(unit_weights), 1e-300)
        leverage = np.minimum(unit_weights / totals[self._pair_groups], CONFIG.max_leverage)
        factors = np.ones(self._row_count)
        factors[self._rows] = (1 - leverage[self._pair_index]) ** -0.5
        return factors

    def compute_degrees_of_freedom(self, weights: np.ndarray) -> np.ndarray:
        """Return each group's Satterthwaite degrees of freedom, less 2 for the arms' means."""
        variances = self.sum_rows(np.abs(weights)) ** 2
        effective_count = self._sum_by_group(variances) ** 2 / np.maximum(
            self._sum_by_group(variances**2), 1e-300
        )
        return np.maximum(effective_count - 2, CONFIG.min_degrees_of_freedom)

    def estimate_distribution(
        self, influence: np.ndarray, degrees_of_freedom: np.ndarray
    ) -> SamplingDistribution:
        """Estimate the errors' distribution from `influence` (n_moments, n_components, n_rows).

        The covariances of the components, which are taken as uncorrelated, are summed.
        """
        unit_influence = self.sum_rows(influence)
        blocks = (
            block.reshape(len(influence), -1).astype(np.float64, copy=False)
            for block in np.split(unit_influence, self._group_starts, axis=-1)
        )
        covariance = np.array([block @ block.T for block in blocks])
        is_joint = self._spans_groups and self.group_count <= CONFIG.max_joint_groups
        joint_covariance = self._compute_joint_covariance(unit_influence) if is_joint else None
        return SamplingDistribution(covariance, degrees_of_freedom, joint_covariance)

    def _compute_joint_covariance(self, unit_influence: np.ndarray) -> np.ndarray:
        moment_count, component_count, _ = unit_influence.shape
        stride = int(self._pair_units.max()) + 1
        row_index = np.arange(component_count)[:, None] * stride + self._pair_units
        column_index = self._pair_groups * moment_count + np.arange(moment_count)[:, None, None]
        indices = (
            np.broadcast_to(i, unit_influence.shape).ravel() for i in (row_index, column_index)
        )
        shape = component_count * stride, self.group_count * moment_count
        matrix = sparse.csr_array((unit_influence.ravel(), tuple(indices)), shape, np.float64)
        return (matrix.T @ matrix).toarray()


@dataclass(frozen=True, eq=False)
class SamplingDistribution:
    """A multivariate t distribution of the errors of some moments, in each group.

    Attributes
    ----------
    covariance : ndarray of shape (n_groups, n_moments, n_moments)
    degrees_of_freedom : ndarray of shape (n_groups,)
    joint_covariance : ndarray of shape (n_groups * n_moments, n_groups * n_moments) or None
        Its off-diagonal blocks are the covariances between groups that share clusters.
    """

    covariance: np.ndarray
    degrees_of_freedom: np.ndarray
    joint_covariance: np.ndarray | None = None

    def add_covariance(self, covariance: np.ndarray) -> SamplingDistribution:
        """Add errors that are independent between groups."""
        return replace(self, covariance=self.covariance + covariance)

    def draw_errors(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw errors of shape (draw_count, n_groups, n_moments), whose mean is exactly zero."""
        group_count, moment_count, _ = self.covariance.shape
        pair_count = draw_count // 2
        normal = _draw_standard_normals((pair_count, group_count, moment_count), rng)
        if self.joint_covariance is None:
            errors = (normal.swapaxes(0, 1) @ _factorize(self.covariance)).swapaxes(0, 1)
        else:
            joint = self.joint_covariance.reshape((group_count, moment_count) * 2).copy()
            joint[range(group_count), :, range(group_count)] = self.covariance
            factor = _factorize(joint.reshape(self.joint_covariance.shape))
            errors = (normal.reshape(pair_count, len(factor)) @ factor).reshape(normal.shape)
        # Rounding keeps the random stream the same when the rows' order changes.
        degrees = self.degrees_of_freedom.round(3)
        errors *= np.sqrt(degrees / rng.chisquare(degrees, (pair_count, group_count)))[..., None]
        unpaired = np.zeros((draw_count % 2, group_count, moment_count))
        return np.concatenate([errors, -errors, unpaired])[rng.permutation(draw_count)]


def decorrelate_draws(errors: np.ndarray, other_errors: np.ndarray) -> np.ndarray:
    """Remove the chance correlation of `errors` with independent, centred `other_errors`.

    Their variances then add exactly, so that the standard error of their sum has no seed noise.
    Both have shape (n_draws, n_groups, n_moments).
    """
    draw_count, _, moment_count = errors.shape
    if draw_count < 20 * moment_count:  # Too few draws to project without distorting them.
        return errors
    basis = other_errors.swapaxes(0, 1).astype(np.float64)
    basis = basis @ compute_matrix_power(basis.swapaxes(1, 2) @ basis, -0.5)
    by_group = errors.swapaxes(0, 1)
    residuals = by_group - basis @ (basis.swapaxes(1, 2) @ by_group)
    lost_dimensions = np.sum(basis**2, axis=(1, 2), keepdims=True)
    return (residuals / np.sqrt(1 - lost_dimensions / draw_count)).swapaxes(0, 1)


def _draw_standard_normals(shape: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    """Draw normals whose second moments are exact, so that a standard error has no seed noise."""
    normal = rng.standard_normal(shape)
    draw_count, _, moment_count = shape
    if draw_count < 4 * moment_count:  # Too few to decorrelate without distorting the tails.
        return normal / np.sqrt(np.sum(normal**2, axis=0) / max(draw_count, 1))
    by_group = normal.swapaxes(0, 1)
    root = np.linalg.cholesky(by_group.swapaxes(1, 2) @ by_group / draw_count, upper=True)
    return (by_group @ np.linalg.inv(root)).swapaxes(0, 1)


def _factorize(covariance: np.ndarray) -> np.ndarray:
    """Return F with F'F = `covariance`. It is continuous, and equivariant to each one's scale."""
    scales = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1).clip(1e-300))
    correlation = covariance / scales[..., :, None] / scales[..., None, :]
    return compute_matrix_power(correlation, 0.5) * scales[..., None, :]


def combine_two_way_covariances(
    first: np.ndarray, second: np.ndarray, intersection: np.ndarray
) -> np.ndarray:
    """Return `first + second - intersection`, with each way's variance component clipped at zero.

    The result is positive semidefinite and at least as large as either one-way covariance.
    """
    total = first + second + intersection
    scales = np.sqrt(np.diag(total).clip(1e-300))
    correlation = total / scales / scales[:, None]
    # Clipping in whitened coordinates makes the result equivariant to linear transformations.
    whitening = compute_matrix_power(correlation, -0.5) / scales
    root = scales[:, None] * compute_matrix_power(correlation, 0.5)
    components = whitening @ (np.array([first, second]) - intersection) @ whitening.T
    return intersection + root @ compute_matrix_power(components, 1).sum(axis=0) @ root.T


def compute_matrix_power(
    matrix: np.ndarray, exponent: float, max_eigenvalue: float = np.inf
) -> np.ndarray:
    """Raise symmetric matrices to a power. Negative and negligible eigenvalues count as zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_positive = eigenvalues > 1e-10 * np.abs(eigenvalues).max(axis=-1, keepdims=True) + 1e-300
    powers = np.where(is_positive, np.minimum(eigenvalues, max_eigenvalue), 1) ** exponent
    return (eigenvectors * (powers * is_positive)[..., None, :]) @ eigenvectors.swapaxes(-1, -2)
