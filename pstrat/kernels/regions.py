"""Sums and steps by region, for one tree's update.

A region is a set of rows that share a leaf in both the current and the proposed tree. The regions
are the common refinement of the two partitions, so their sums give the leaf sums of both trees.
"""

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.state import Record

#: Below this fraction of the total curvature, a sum by subtraction suffers from cancellation.
_MIN_CURVATURE_FRACTION = 0.01


@compile_kernel
def sum_regions(
    start: int,
    stop: int,
    region_codes: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    offset: np.ndarray,
    regions: Record,
    first: int,
    last: int,
) -> None:
    """Add the derivatives of rows `start:stop` to the sums of regions `first:last`.

    The gradient is that of the quadratic expansion at the fit plus `offset`.
    """
    for k in range(first, last, 4):
        codes, gradients, curvatures = regions.code[k:], regions.gradient[k:], regions.curvature[k:]
        if last - k == 1:
            row_loops.sum_1_region(
                start, stop, region_codes, gradient, curvature, offset, codes, gradients, curvatures
            )
        elif last - k == 2:
            row_loops.sum_2_regions(
                start, stop, region_codes, gradient, curvature, offset, codes, gradients, curvatures
            )
        elif last - k == 3:
            row_loops.sum_3_regions(
                start, stop, region_codes, gradient, curvature, offset, codes, gradients, curvatures
            )
        else:
            row_loops.sum_4_regions(
                start, stop, region_codes, gradient, curvature, offset, codes, gradients, curvatures
            )


@compile_kernel
def add_region_steps(
    start: int,
    stop: int,
    base: np.ndarray,
    region_codes: np.ndarray,
    regions: Record,
    n_regions: int,
    out: np.ndarray,
) -> None:
    """Set `out` to `base` plus the step of each row's region."""
    codes, steps, first_step = regions.code[1:], regions.step[1:], regions.step[0]
    if n_regions <= 2:
        row_loops.add_1_step(start, stop, base, region_codes, codes, steps, first_step, out)
    elif n_regions == 3:
        row_loops.add_2_steps(start, stop, base, region_codes, codes, steps, first_step, out)
    elif n_regions == 4:
        row_loops.add_3_steps(start, stop, base, region_codes, codes, steps, first_step, out)
    else:
        row_loops.add_4_steps(start, stop, base, region_codes, codes, steps, first_step, out)
    for k in range(5, n_regions, 2):  # The rows of these regions have received `first_step`.
        for j in range(2):
            regions.step_difference[j] = regions.step[k + j] - first_step
        row_loops.add_2_steps(
            start, stop, out, region_codes, regions.code[k:], regions.step_difference, 0.0, out
        )


@compile_kernel
def derive_first_region(gradient: float, curvature: float, n_regions: int, regions: Record) -> bool:
    """Set region 0's sums to those over all rows, `gradient` and `curvature`, minus the others'.

    Returns False, and sets nothing, if the subtraction would lose too much precision.
    """
    total_curvature = abs(curvature)
    for k in range(1, n_regions):
        gradient -= regions.gradient[k]
        curvature -= regions.curvature[k]
    if not curvature > _MIN_CURVATURE_FRACTION * total_curvature:
        return False
    regions.gradient[0], regions.curvature[0] = gradient, curvature
    return True


@compile_kernel
def clip_curvatures(n_regions: int, regions: Record) -> None:
    """Clip at 0, since a mixture's curvature can be negative. Valid only for tested proposals."""
    for k in range(n_regions):
        regions.curvature[k] = max(regions.curvature[k], 0.0)
