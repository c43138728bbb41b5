"""The weights by which each arm's share of a block or level is measured."""

from collections.abc import Sequence

import numpy as np

from pstrat.data.groupings import GroupingFactor
from pstrat.data.linear import Array

#: A weighted share has a ratio bias of order one over the arm's rows in the level. It does not
#: average out over the levels, so it must be negligible in each.
_MIN_ROWS_FOR_WEIGHTED_SHARE = 50


def compute_assignment_weights(
    arm: np.ndarray, weights: Array, groupings: Sequence[GroupingFactor]
) -> Array:
    """Return the sampling weights, with the arm's mean weight in place of those in small levels.

    In a matched pair, say, each row has probability 1/2 of its arm whatever the two rows' weights
    are. Weighted shares would cancel the weights there, and so undo their correction for sampling.
    """
    arm_count, is_in_small_level = int(arm.max()) + 1, np.zeros(len(arm), bool)
    for grouping in groupings:
        counts = np.array(
            [grouping.sum_by_level(1.0 * (arm == value)) for value in range(arm_count)]
        )
        level_means = grouping.average_by_level(weights, np.ones(len(arm)))[grouping.codes]
        varies = grouping.sum_by_level(np.abs(weights - level_means)) > 1e-9
        is_in_small_level |= (varies & (counts.min(axis=0) < _MIN_ROWS_FOR_WEIGHTED_SHARE))[
            grouping.codes
        ]
    arm_means = np.bincount(arm, weights) / np.bincount(arm)
    return np.where(is_in_small_level, arm_means[arm], weights)
