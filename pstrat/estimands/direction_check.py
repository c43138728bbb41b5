"""A test of one direction of monotonicity, overall and within ranges of each covariate."""

from collections.abc import Iterator

import numpy as np
from scipy.special import stdtr

from pstrat.designs.moments import Moment, WeightFunction
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WeightedSample

#: The false alarm rate of the overall test, and that of all the subgroups' tests together.
_TEST_LEVEL = 0.01
#: Each covariate is split at these quantiles, since a reversal is usually in one of its tails.
_SPLIT_QUANTILES = (0.2, 0.5, 0.8)
#: A subgroup needs this many rows in each arm for the normal approximation.
_MIN_ARM_ROWS = 15
#: A grouping factor's levels are tested one by one if there are at most this many.
_MAX_LEVELS = 50


def check_direction(
    estimator: OneStepEstimator, sample: WeightedSample, monotonicity: str
) -> str | None:
    """Return an alert if the treatment significantly moves the event against `monotonicity`."""
    study, strata = sample.study, estimator.strata
    event_moments = [Moment.from_event_strata(strata, (arm, 1)) for arm in (0, 1)]
    if not all(moment.terms for moment in event_moments):
        return None
    sign = 1 if monotonicity == "increasing" else -1

    def test_rows(description: str, is_selected: np.ndarray) -> tuple[float, float, str]:
        """Return the one-sided p-value, the effect on the event's rate, and `description`."""
        function = WeightFunction(is_selected / (sample.population_weights @ is_selected))
        moments = [moment.with_weight_function(function) for moment in event_moments]
        control, treated = estimator.estimate_statistics(moments, sample).values()
        effect = treated - control
        t_statistic = sign * effect.value / (effect.compute_std_error(sample.unit_codes) + 1e-9)
        row_count = np.bincount(study.arm, is_selected).min()
        degrees_of_freedom = min(sample.degrees_of_freedom[0], row_count)
        return float(stdtr(degrees_of_freedom, t_statistic)), effect.value, description

    p_value, effect, description = test_rows("overall", np.ones(study.n_obs, bool))
    if not p_value < _TEST_LEVEL:
        tests = [
            test_rows(f"where {condition}", is_selected)
            for condition, is_selected in _iterate_subgroups(sample)
            if np.bincount(study.arm, is_selected).min() >= _MIN_ARM_ROWS
        ]
        p_value, effect, description = min(tests, default=(1.0, 0.0, ""))
        p_value *= max(len(tests), 1)
    if not p_value < _TEST_LEVEL:
        return None
    return (
        f"The data refute monotonicity={monotonicity!r}: {description}, "
        f"{study.roles[study.arm_role]!r} {'lowers' if effect < 0 else 'raises'} the rate of "
        f"{study.roles['intermediate']!r} by {abs(effect):.3g} (p = {p_value:.1g}). Results that "
        "assume that direction are biased. Use monotonicity='conditional'."
    )


def _iterate_subgroups(sample: WeightedSample) -> Iterator[tuple[str, np.ndarray]]:
    study = sample.study
    names = study.covariate_names
    for name, column in zip(names, study.covariates.T[: len(names)], strict=True):
        cuts = np.append(np.quantile(column, _SPLIT_QUANTILES, method="lower"), column.min())
        cuts = np.unique(cuts[cuts < column.max()])
        for cut in cuts:
            yield f"{name} <= {cut:.4g}", column <= cut
            yield f"{name} > {cut:.4g}", column > cut
    for grouping in study.groupings:
        for code, label in enumerate(grouping.labels if len(grouping) <= _MAX_LEVELS else ()):
            yield f"{grouping.name} is {label}", grouping.codes == code
