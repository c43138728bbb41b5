"""Cumulative incidence curves in groups of rows, with their numbers at risk."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pstrat.data.arguments import require_choice
from pstrat.data.follow_up import FollowUpLimit, find_group_follow_up_ends
from pstrat.designs.contrasts import Contrast
from pstrat.estimands.group_effects import find_side_rows
from pstrat.estimands.groups import RowGroups
from pstrat.estimands.survival import (
    CumulativeIncidence,
    build_event_grid,
    list_contrast_arms,
)
from pstrat.inference.config import CONFIG, WorkBudget
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import EstimandResult, compute_estimand
from pstrat.inference.population import Population
from pstrat.results.plots import build_round_grid

_DEFAULT_TIME_COUNT = 30
#: The event times at which a default curve steps, for its plot.
_STEP_BUDGET = WorkBudget(2e6, 30, 100)
#: The covariance of the curves grows as the square of this.
_MAX_TIME_COUNT = 1000


@dataclass(frozen=True, eq=False)
class GroupCurves:
    """The two curves of each group.

    Attributes
    ----------
    table_times : ndarray
        The requested times. `estimand.times` also has any event times that were added for a plot.
    results : list of EstimandResult or None
        None for a group that has no time in one of the two arms.
    ends : ndarray of shape (n_groups,)
        The last time that each group's follow-up supports.
    followed_times : list of list of ndarray
        By group and then by arm, the sorted times of the cells that hold the contrast's strata.
    """

    estimand: CumulativeIncidence
    table_times: np.ndarray
    groups: RowGroups
    results: list[EstimandResult | None]
    ends: np.ndarray
    followed_times: list[list[np.ndarray]]

    def count_at_risk(self, group: int, times: np.ndarray) -> np.ndarray:
        """Count the rows whose time is at least each of `times`: shape (2, n_times)."""
        return np.array([len(t) - np.searchsorted(t, times) for t in self.followed_times[group]])


def estimate_group_curves(
    context: InferenceContext,
    contrast: Contrast,
    groups: RowGroups,
    limit: FollowUpLimit,
    times: Any,
    cause: int | None,
    scale: str,
) -> GroupCurves:
    """Estimate each group by itself, so that its interval is open even if it has no event."""
    require_choice("scale", scale, ("difference", "ratio"))
    study, group_count = context.study, len(groups.labels)
    if group_count > CONFIG.max_joint_groups:
        raise ValueError(
            f"by={list(groups.labels.names)} has {group_count:,} groups; curves are estimated for "
            f"at most {CONFIG.max_joint_groups}. Use a coarser column."
        )
    ends = np.full(1, np.inf)
    if group_count > 1:
        ends = find_group_follow_up_ends(study, groups.codes, list_contrast_arms(contrast))
    if times is None:
        table_times = build_round_grid(limit.time, _DEFAULT_TIME_COUNT)
        step_count = _STEP_BUDGET.compute_count(study.n_obs * group_count)
        step_times = build_event_grid(study, cause, limit.time, step_count).thresholds
        times = [*table_times, *step_times, *ends.clip(max=limit.time)]
    else:
        table_times = times = _validate_times(times, limit)
    estimand = CumulativeIncidence(context, contrast, np.unique(times), cause, scale == "ratio")
    estimand.build_moments(context.design)  # Refuses a dose, whose cells hold no strata.

    side_rows = find_side_rows(estimand)
    results, followed_times = [], []
    for is_in_group in groups.codes == np.arange(group_count)[:, None]:
        followed_times.append([np.sort(study.outcome[rows & is_in_group]) for rows in side_rows])
        population = Population(np.where(is_in_group, 0, -1))
        has_times = all(map(len, followed_times[-1]))
        results.append(compute_estimand(estimand, context, population) if has_times else None)
    return GroupCurves(estimand, table_times, groups, results, ends, followed_times)


def _validate_times(times: Any, limit: FollowUpLimit) -> np.ndarray:
    values = np.asarray(times).ravel()
    if values.size > _MAX_TIME_COUNT:
        raise ValueError(f"times may list at most {_MAX_TIME_COUNT:,} values; got {values.size:,}.")
    is_numeric = values.size and values.dtype.kind in "iuf"
    if not (is_numeric and ((values >= 0) & (values <= limit.time)).all()):
        raise ValueError(
            f"times must be numbers within the follow-up, which runs from 0 to {limit.time:.10g} "
            f"{limit.source}; got {np.array2string(values, threshold=6)}."
        )
    return values.astype(np.float64)
