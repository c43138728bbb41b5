"""The first stage without each unit's own contribution, which is what biases 2SLS."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.comparators.hat_blocks import HatBlocks
from pstrat.comparators.instrument_space import InstrumentSpace
from pstrat.data.influence import sum_by_unit
from pstrat.data.linear import Array
from pstrat.inference.covariance import combine_two_way_covariances


@dataclass(frozen=True, eq=False)
class _Partition:
    """One division of the rows into units, with its sign in the inclusion-exclusion of two ways."""

    unit_codes: np.ndarray | None
    controls: HatBlocks
    full: HatBlocks
    sign: int

    def apply_diagonal_block(self, values: Array) -> Array:
        return self.full.apply_hat(values) - self.controls.apply_hat(values)

    def estimate_errors(self, residual: Array, response: Array, exponent: float) -> Array:
        """Return M_gg^exponent @ `residual`: the leave-out errors for -1, and CR2's for -0.5.

        Where a unit is fitted exactly, all of the `response` may be error, and is counted as such.
        """
        exact_part = self.full.project_on_exact_fit(
            self.controls.apply_residual_power(response, exponent)
        )
        return self.full.apply_residual_power(residual, exponent) + exact_part

    def sum_rows(self, values: Array) -> Array:
        return values if self.unit_codes is None else sum_by_unit(values, self.unit_codes)


class Jackknife:
    """The UJIVE matrix G = H - diag(H_gg M_gg^-1) M, whose diagonal blocks are zero.

    H projects onto the instruments given the controls, M gives the first stage's residuals, and g
    is a row or a cluster. Directions that a unit fits exactly are removed from H_gg. The methods
    take and return columns in their own units.

    Parameters
    ----------
    space : InstrumentSpace
    """

    def __init__(self, space: InstrumentSpace) -> None:
        self._space, self._root_weights = space, np.sqrt(space.controls.weights)
        self._partitions: list[_Partition] = []
        clusterings = list(space.first_stage_clusters.values())
        for codes in clusterings:
            self._add_partition(codes, 1)
        if not clusterings:
            self._add_partition(None, 1)
        if len(clusterings) == 2:
            first, second = clusterings
            joint_codes = np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
            self._add_partition(joint_codes, -1)

    def _add_partition(self, codes: np.ndarray | None, sign: int) -> None:
        blocks = HatBlocks(self._space.controls, codes), HatBlocks(self._space.full, codes)
        self._partitions.append(_Partition(codes, *blocks, sign))

    @cached_property
    def predictions(self) -> Array:
        """G times the outcome and the treatment: shape (n_rows, 2)."""
        scale, space = self._root_weights, self._space
        predictions = space.fitted.copy()
        for partition in self._partitions:
            for index in range(2):
                diagonal_part = partition.estimate_errors(
                    scale * space.residuals[:, index], scale * space.responses[:, index], -1
                )
                predictions[:, index] -= (
                    partition.sign * partition.apply_diagonal_block(diagonal_part) / scale
                )
        return predictions

    def apply_transpose(self, values: Array) -> Array:
        """Return G' times a column."""
        scale, space = self._root_weights, self._space
        leave_out, exact = np.zeros((2, len(values)))
        for partition in self._partitions:
            diagonal_part = partition.sign * partition.apply_diagonal_block(scale * values)
            leave_out += partition.full.apply_residual_power(diagonal_part, -1) / scale
            exact_part = partition.full.project_on_exact_fit(diagonal_part)
            exact += partition.controls.apply_residual_power(exact_part, -1) / scale
        return space.controls.compute_residuals(values - exact) - space.full.compute_residuals(
            values + leave_out
        )

    def estimate_noise(self, is_classical: bool) -> Array:
        """Estimate E[u'H u] for the errors u of the reduced form and first stage: shape (2, 2).

        Its last element is the trace of the covariance of the first stage's coefficients.
        """
        scale, space = self._root_weights, self._space
        estimates = []
        for partition in self._partitions:
            errors = space.residuals.T * scale
            if not is_classical:
                errors = np.array(
                    [
                        partition.estimate_errors(residual, scale * response, -0.5)
                        for residual, response in zip(errors, space.responses.T, strict=True)
                    ]
                )
            estimates.append(
                errors @ np.transpose(list(map(partition.apply_diagonal_block, errors)))
            )
        return _combine_ways(estimates)

    def estimate_variance(self, scores: Array) -> float:
        """Return the variance of the weighted sum of `scores`, of shape (n_rows,)."""
        weighted = self._space.controls.weights * scores
        sums = [partition.sum_rows(weighted) for partition in self._partitions]
        return float(_combine_ways([np.atleast_2d(total @ total) for total in sums])[0, 0])

    @cached_property
    def quadratic_form(self) -> tuple[Array, Array]:
        """The polynomials in t of e'G e and its variance, for e = outcome - t * treatment.

        Their coefficients are in increasing powers. The variance holds if E[e] = 0.
        """
        scale, responses = self._root_weights, self._space.responses
        products = self._space.compute_inner_products(responses, self.predictions)
        transposed = np.array(list(map(self.apply_transpose, responses.T)))
        symmetric = scale * (self.predictions.T + transposed)
        covariances = []
        for partition in self._partitions:
            errors = np.array(
                [partition.controls.apply_residual_power(scale * row, -0.5) for row in responses.T]
            )
            terms = partition.sum_rows(_expand_quadratic(errors[:, None] * symmetric))
            covariances.append(terms @ terms.T / 2)
        reversed_covariance = np.fliplr(_combine_ways(covariances))
        variance = [reversed_covariance.trace(offset) for offset in range(2, -3, -1)]
        return _expand_quadratic(products), np.array(variance)


def _combine_ways(covariances: list[Array]) -> Array:
    return covariances[0] if len(covariances) == 1 else combine_two_way_covariances(*covariances)


def _expand_quadratic(products: Array) -> Array:
    """Return the coefficients in t of [1, -t] @ products @ [1, -t]."""
    return np.array([products[0, 0], -products[0, 1] - products[1, 0], products[1, 1]])
