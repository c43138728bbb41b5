"""Linear estimators of a restricted mean, as regressions of its pseudo-values."""

from collections.abc import Callable
from dataclasses import replace

from pstrat.data.events import describe_restricted_mean
from pstrat.data.follow_up import choose_horizon
from pstrat.data.study import Study
from pstrat.data.validation import DesignOptions
from pstrat.results.estimate import Estimate

#: Each arm needs enough rows for a life table of its own.
_MAX_ARM_COUNT = 20


class CensoringOptions(DesignOptions, total=False):
    """The design options of an estimator that takes censored times."""

    event: str | None
    censored: str | None
    cause: int | None


def estimate_mean_effect[T: Estimate](
    estimate_effect: Callable[[Study], T], study: Study, horizon: float | None
) -> T:
    """Apply `estimate_effect` to the outcome, or to the restricted mean of censored times."""
    if study.event is not None and study.n_arms > _MAX_ARM_COUNT:
        raise ValueError(
            f"With censored times the instrument may have at most {_MAX_ARM_COUNT} values, but "
            f"{study.roles['instrument']!r} has {study.n_arms:,}. Group its values."
        )
    if (horizon := choose_horizon(study, horizon)) is None:
        return estimate_effect(study)
    # It loads numba, which the estimators of uncensored outcomes do not need.
    from pstrat.inference.observation import ObservationModel

    result = estimate_effect(ObservationModel(study, horizon).build_uncensored_study())
    outcome = describe_restricted_mean(horizon, study.roles["cause"])
    return replace(result, estimand=f"{result.estimand} on {outcome}")
