"""Conjugate normal posteriors of a tree's leaves, from the derivative sums of its regions.

`structure` selects the current tree (0) or the proposed tree (1). `value_index` likewise selects
the current or proposed leaf values in `regions.value`.
"""

import math

import numpy as np

from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.state import Record


@compile_kernel
def compute_posteriors(
    structure: int, value_index: int, n_regions: int, prior_precision: float, regions: Record
) -> tuple[float, float]:
    """Store each leaf's posterior in `regions`, from sums taken at the values `value_index`.

    Returns `(quadratic_form, determinant)`. The tree's marginal likelihood is proportional to
    exp(quadratic_form / 2) / sqrt(determinant).
    """
    for k in range(n_regions):
        leaf, curvature = regions.representative[structure, k], regions.curvature[k]
        if leaf == k:
            regions.precision_mean[k], regions.precision[k] = 0.0, prior_precision
        regions.precision_mean[leaf] += (
            regions.gradient[k] + curvature * regions.value[value_index, k]
        )
        regions.precision[leaf] += curvature
    quadratic_form, determinant = 0.0, 1.0
    for k in range(n_regions):
        if regions.representative[structure, k] == k:
            quadratic_form += (
                regions.precision_mean[k] * regions.precision_mean[k] / regions.precision[k]
            )
            determinant *= regions.precision[k] / prior_precision
    return quadratic_form, determinant


@compile_kernel
def has_proper_posteriors(n_regions: int, prior_precision: float, regions: Record) -> bool:
    """Return whether a lower bound on the leaf precisions of both trees is safely positive."""
    min_precision = prior_precision
    for k in range(n_regions):
        min_precision += min(regions.curvature[k], 0.0)
    return min_precision > prior_precision / 4


@compile_kernel
def compute_acceptance_ratio(
    move_ratio: float, value_index: int, n_regions: int, prior_precision: float, regions: Record
) -> float:
    """Return `move_ratio` times the marginal likelihood ratio of the proposed to the current tree.

    On return, `regions` holds the posteriors of the current tree's leaves.
    """
    new_form, new_determinant = compute_posteriors(
        np.int64(1), value_index, n_regions, prior_precision, regions
    )
    old_form, old_determinant = compute_posteriors(
        np.int64(0), value_index, n_regions, prior_precision, regions
    )
    exponent = min(max((new_form - old_form) / 2, -300.0), 300.0)
    return move_ratio * math.exp(exponent) * math.sqrt(old_determinant / new_determinant)


@compile_kernel
def draw_values(structure: int, n_regions: int, regions: Record, rng: np.random.Generator) -> None:
    """Draw the proposed leaf values from the stored posteriors, and set `regions.step`."""
    for k in range(n_regions):
        leaf = regions.representative[structure, k]
        if leaf == k:
            noise = rng.standard_normal() * math.sqrt(regions.precision[k])
            regions.value[1, k] = (regions.precision_mean[k] + noise) / regions.precision[k]
        regions.value[1, k] = regions.value[1, leaf]
        regions.step[k] = regions.value[1, k] - regions.value[0, k]


@compile_kernel
def compute_log_weight(
    structure: int, value_index: int, n_regions: int, prior_precision: float, regions: Record
) -> float:
    """Return log(prior density / proposal density) of the leaves, under the stored posteriors."""
    exponent, determinant = 0.0, 1.0
    for k in range(n_regions):
        if regions.representative[structure, k] == k:
            value, precision = regions.value[value_index, k], regions.precision[k]
            deviation = precision * value - regions.precision_mean[k]
            exponent += deviation * deviation / precision - prior_precision * value * value
            determinant *= precision / prior_precision
    return (exponent - math.log(determinant)) / 2
