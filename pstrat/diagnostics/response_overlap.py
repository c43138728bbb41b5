"""An alert for missing outcomes that no comparable recorded outcome represents."""

import numpy as np

from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext

#: The share of the rows above which their extrapolation can matter to an average.
_MAX_EXTRAPOLATED_SHARE = 0.03


def check_response_overlap(context: InferenceContext) -> str | None:
    study, observation = context.study, context.observation
    if not study.missing.any() or observation.is_missing_by_stratum:
        return None
    share = np.average(observation.missingness.is_extrapolated, weights=study.weights)
    if share < _MAX_EXTRAPOLATED_SHARE:
        return None
    return (
        f"In {share:.0%} of the rows, {study.roles['outcome']!r} has a probability below "
        f"{CONFIG.min_response_probability:g} of being recorded, so it is extrapolated there. See "
        "Fit.sensitivity(missing_shift=True)."
    )
