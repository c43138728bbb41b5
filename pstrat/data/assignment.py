"""Calibration of propensity scores to grouping factors, and the independent sampling units."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pstrat.data.groupings import GroupingFactor
from pstrat.data.linear import Array

_RAKING_ITERATIONS = 25
#: A level with fewer units than this in some arm cannot estimate that arm's variance.
_MIN_UNITS_PER_ARM = 5


def rake_propensity_scores(
    scores: Array, arm: NDArray, weights: Array, groupings: Sequence[GroupingFactor]
) -> Array:
    """Rescale propensity scores so that they sum to each arm's weight within each level.

    This is iterative proportional fitting. Conditional on a level's arm sizes, these totals are
    correct under any assignment mechanism.

    Parameters
    ----------
    scores : ndarray of shape (n_arms, n_rows)
    arm, weights : ndarray of shape (n_rows,)
    groupings : sequence of GroupingFactor

    Returns
    -------
    ndarray of shape (n_arms, n_rows)
    """
    scores = scores.copy()
    target_totals = [
        [grouping.sum_by_level(weights * (arm == index)) for index in range(len(scores))]
        for grouping in groupings
    ]
    for _ in range(_RAKING_ITERATIONS):
        for grouping, arm_totals in zip(groupings, target_totals, strict=True):
            for arm_scores, total in zip(scores, arm_totals, strict=True):
                arm_scores *= (
                    total / np.maximum(grouping.sum_by_level(weights * arm_scores), 1e-300)
                )[grouping.codes]
            scores /= scores.sum(axis=0)
    return scores


def find_sampling_units(
    arm: NDArray, cluster: NDArray | None, groupings: Sequence[GroupingFactor]
) -> NDArray[np.intp] | None:
    """Return each row's independent unit, shape (n_rows,), or None if rows are independent.

    A small level is one unit, like a matched pair: its fixed effect cancels from the sum of its
    rows' influence, but not from each row's.
    """
    if not groupings:
        return cluster
    units = np.arange(len(arm)) if cluster is None else cluster
    grouping, n_arms = max(groupings, key=len), int(arm.max()) + 1
    unique_keys = np.unique((units * len(grouping) + grouping.codes) * n_arms + arm)
    unit_counts = np.bincount(
        unique_keys % (len(grouping) * n_arms), minlength=len(grouping) * n_arms
    )
    is_small = unit_counts.reshape(-1, n_arms).min(axis=1) < _MIN_UNITS_PER_ARM
    if is_small.sum() < 10:
        return cluster
    first_unit = np.full(len(grouping), len(arm))
    np.minimum.at(first_unit, grouping.codes, units)
    merged_units = np.where(is_small[grouping.codes], first_unit[grouping.codes], units)
    return np.unique(merged_units, return_inverse=True)[1]
