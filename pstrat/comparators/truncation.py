"""Truncation of fitted propensity scores."""

import numpy as np

from pstrat.data.linear import Array
from pstrat.data.study import Study

#: By default an arm's propensity is at least this, or this fraction of the arm's share if that is
#: less. A fixed floor would lie above every propensity of a rare arm, and shrink its weights.
_DEFAULT_FLOOR, _MAX_FLOOR_FRACTION = 0.01, 0.2


def get_propensity_limits(study: Study, truncate: float | None = None) -> tuple[float, float]:
    """Return the range of P(arm 1 | X): `truncate` from each end, or the default floors."""
    if truncate is not None:
        return truncate, 1 - truncate
    shares = np.bincount(study.arm, study.weights) / study.weights.sum()
    control_floor, treated_floor = np.minimum(_DEFAULT_FLOOR, _MAX_FLOOR_FRACTION * shares)
    return float(treated_floor), 1 - float(control_floor)


def truncate_propensity(study: Study, propensity: Array, truncate: float | None = None) -> Array:
    """Truncate a fitted propensity score. A known one is returned as it is."""
    if study.assignment_probability is not None:
        return propensity
    return propensity.clip(*get_propensity_limits(study, truncate))
