"""Life tables of censored times, the time that their follow-up supports, and the horizon."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pstrat.data.linear import Array
from pstrat.data.study import Study

#: A time is supported while one event moves its arm's curve by at most 1 over this number.
_MIN_FOLLOWED_ROWS = 10
#: The default horizon is this quantile of the times, unless the probability of being uncensored
#: has fallen below `_DEFAULT_MIN_FOLLOWED_SHARE` in some cell.
_DEFAULT_HORIZON_LEVEL, _DEFAULT_MIN_FOLLOWED_SHARE = 0.9, 0.1
#: A cell sets no limit if its last survivors are within this many of the largest standard error of
#: the arm's curve, and if also it has a minor share of the arm or they are very few.
_MAX_SURVIVOR_Z, _MINOR_CELL_SHARE, _MAX_SURVIVOR_ROWS = 0.5, 0.25, 3


def accumulate_backwards(values: Array) -> Array:
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]


@dataclass(frozen=True, eq=False)
class LifeTable:
    """Product-limit estimates from some rows. Events precede tied censorings.

    Attributes
    ----------
    times : ndarray of shape (n_times,)
        The distinct observed times, sorted.
    time_indices, exit_codes, weights : ndarray of shape (n_rows,)
        An exit code is 0 for censoring, and otherwise 1 plus the index of the event's cause.
    hazards : ndarray of shape (1 + n_causes, n_times)
        The discrete hazard of each exit code.
    at_risk : ndarray of shape (n_times,)
        The weight of the rows whose time is at least each of `times`.
    """

    times: Array
    time_indices: np.ndarray
    exit_codes: np.ndarray
    weights: Array
    hazards: Array
    at_risk: Array

    @classmethod
    def from_rows(
        cls, row_times: Array, exit_codes: np.ndarray, weights: Array, cause_count: int = 1
    ) -> LifeTable:
        times, time_indices = np.unique(row_times, return_inverse=True)
        exits = np.bincount(
            exit_codes * len(times) + time_indices, weights, (1 + cause_count) * len(times)
        ).reshape(-1, len(times))
        at_risk = accumulate_backwards(exits.sum(axis=0))
        hazards = exits / at_risk
        hazards[0] = exits[0] / (np.append(at_risk[1:], 0) + exits[0] + 1e-300)
        return cls(times, time_indices, exit_codes, weights, hazards, at_risk)

    @cached_property
    def survival(self) -> Array:
        """P(no event) before each time, and then after the last: shape (n_times + 1,)."""
        return np.cumprod(np.append(1, (1 - self.hazards[1:].sum(axis=0)).clip(0)))

    @cached_property
    def uncensored_probability(self) -> Array:
        """P(not censored) before each time, and then after the last: shape (n_times + 1,)."""
        return np.cumprod(np.append(1, 1 - self.hazards[0]))

    def find_follow_up_end(self, min_probability: float) -> int | None:
        """Return the index of the first time after which P(not censored) < `min_probability`."""
        is_below = self.uncensored_probability[1:] < min_probability
        return int(is_below.argmax()) if is_below.any() else None


def build_life_table(study: Study, rows: np.ndarray) -> LifeTable:
    """Build the table of events of any cause, from the rows in the boolean mask `rows`."""
    assert study.event is not None
    return LifeTable.from_rows(
        study.outcome[rows], 1 * (study.event[rows] > 0), study.weights[rows]
    )


class FollowUpLimit(NamedTuple):
    """The last supported time, and a description of the rows that set it."""

    time: float
    source: str

    def require_supported(self, parameter: str, value: Any) -> float:
        """Return `value` as a float, or raise ValueError unless it is in (0, `time`]."""
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not 0 < float(value) <= self.time:
            raise ValueError(
                f"{parameter} must be positive and within the follow-up, which ends at "
                f"{self.time:.10g} {self.source}; got {value!r}. Choose an earlier time."
            )
        return float(value)


def find_follow_up_limit(
    study: Study, arms: Collection[int] | None = None, min_followed_share: float = 0.0
) -> FollowUpLimit:
    """Return the last time that every cell of `arms`, by default of every arm, supports."""
    has_time = ~np.isnan(study.outcome) & (arms is None or np.isin(study.arm, list(arms)))
    limits = [FollowUpLimit(float(study.outcome[has_time].max()), "in the study")]
    cell_codes = np.where(has_time, study.cell, -1)
    for code in np.unique(cell_codes[has_time]):
        rows = cell_codes == code
        first_row, table = int(rows.argmax()), build_life_table(study, rows)
        arm_weights = study.weights[has_time & (study.arm == study.arm[first_row])]
        min_probability = max(min(_MIN_FOLLOWED_ROWS / len(arm_weights), 0.5), min_followed_share)
        if (end := table.find_follow_up_end(min_probability)) is None:
            continue
        share = table.at_risk[0] / arm_weights.sum()
        survivor_rows = share * table.survival[end + 1] * len(arm_weights)
        is_negligible = survivor_rows < _MAX_SURVIVOR_Z * np.sqrt(len(arm_weights) / 4) and (
            share < _MINOR_CELL_SHARE or survivor_rows < _MAX_SURVIVOR_ROWS
        )
        if not is_negligible:
            limits.append(FollowUpLimit(float(table.times[end]), _describe_cell(study, first_row)))
    return min(limits, key=lambda limit: limit.time)


def _describe_cell(study: Study, row: int) -> str:
    roles = [study.arm_role, *[study.uptake_role] * (not study.has_dose)]
    if study.has_joint_uptake:
        roles[1:] = "treatment", "intermediate"
    conditions = [
        f"{study.roles[role]!r} is {study.get_labels(role)[getattr(study, role)[row]]}"
        for role in roles
        if study.roles[role] is not None
    ]
    return f"where {' and '.join(conditions)}"


def find_group_follow_up_ends(
    study: Study, group_codes: np.ndarray, arms: Collection[int]
) -> Array:
    """Return, by group, the time after which one of `arms` has survivors and follows none of them.

    A group shares its cells' hazard models with the others, so it needs fewer rows than a study.
    """
    assert study.event is not None
    ends = np.full(group_codes.max() + 1, np.inf)
    for arm in arms:
        rows = (study.arm == arm) & (group_codes >= 0) & ~np.isnan(study.outcome)
        last_times = np.full((2, len(ends)), -1.0)
        np.maximum.at(
            last_times, (1 * (study.event[rows] > 0), group_codes[rows]), study.outcome[rows]
        )
        last_censoring, last_event = last_times
        is_open = last_censoring >= last_event.clip(0)
        ends = np.minimum(ends, np.where(is_open, last_censoring, np.inf))
    return ends


def choose_horizon(study: Study, horizon: float | None) -> float | None:
    """Validate the restricted mean's horizon, or choose the default one."""
    if study.event is None:
        if horizon is not None:
            raise ValueError(
                f"horizon={horizon!r} is for censored times. Name the column of events in event=."
            )
        return None
    if horizon is not None:
        return find_follow_up_limit(study).require_supported("horizon", horizon)
    limit = find_follow_up_limit(study, min_followed_share=_DEFAULT_MIN_FOLLOWED_SHARE)
    if limit.time == 0:
        raise ValueError(
            f"The follow-up of {study.roles['outcome']!r} ends at time 0 {limit.source}, so no "
            "restricted mean is defined. Check those rows' times."
        )
    quantile = float(np.nanquantile(study.outcome, _DEFAULT_HORIZON_LEVEL))
    return min(quantile or limit.time, limit.time)
