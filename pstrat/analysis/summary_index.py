"""The summary index of Kling, Liebman and Katz (2007)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pstrat.comparators.guards import compute_arm_weights
from pstrat.data.linear import Array
from pstrat.data.study import Study


class SummaryIndex(NamedTuple):
    """Two forms of the index, with the same mean in each arm. Both are NaN without any outcome.

    Attributes
    ----------
    imputed : ndarray of shape (n_rows,)
        The mean of the standard scores, with its arm's mean in place of each missing one.
    linearized : ndarray of shape (n_rows,)
        The same, with each observed deviation from the arm's mean divided by the response rate.
        Its variance includes the error of the imputed means, which that of `imputed` omits.
    """

    imputed: Array
    linearized: Array


def compute_standard_scores(name: str, study: Study) -> Array:
    """Standardise the outcome `name` by the control arm's mean and standard deviation."""
    is_control = (study.arm == 0) & ~study.missing
    outcomes, weights = study.outcome[is_control], study.weights[is_control]
    if not np.ptp(outcomes):
        raise ValueError(f"{name!r} is constant in the control arm. Leave it out of index.")
    scale = np.sqrt(np.cov(outcomes, aweights=weights, ddof=0))
    return (study.outcome - np.average(outcomes, weights=weights)) / scale


def build_summary_index(
    scores: Mapping[str, Array], study: Study, group_codes: np.ndarray
) -> SummaryIndex:
    """Average the signed standard `scores`, imputing within each arm of each group of rows."""
    has_outcome = ~np.isnan(list(scores.values())).all(axis=0)
    weights = compute_arm_weights(study)[has_outcome]
    cells = np.unique((2 * group_codes + study.arm)[has_outcome], return_inverse=True)[1]
    imputed, linearized = np.where([has_outcome, has_outcome], 0.0, np.nan)
    for name, all_values in scores.items():
        values = all_values[has_outcome]
        is_observed = ~np.isnan(values)
        observed_weights = np.bincount(cells, weights * is_observed)[cells]
        if not observed_weights.all():
            raise ValueError(
                f"{name!r} is missing in every row of one arm of a group, so the summary index "
                "cannot impute it. Leave it out of index, or merge the groups of by."
            )
        means = np.bincount(cells, weights * np.nan_to_num(values))[cells] / observed_weights
        deviations = np.nan_to_num(values - means)
        response_rates = observed_weights / np.bincount(cells, weights)[cells]
        imputed[has_outcome] += means + deviations
        linearized[has_outcome] += means + deviations / response_rates
    return SummaryIndex(imputed / len(scores), linearized / len(scores))
