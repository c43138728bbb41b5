"""How well the source's members of a stratum cover a target population."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pstrat.estimands.transport import TransportedEffect

_BIN_EDGES = np.linspace(0, 1, 11)


class TargetCoverage(NamedTuple):
    """A comparison of the two populations' selection scores.

    Attributes
    ----------
    shares : pandas.DataFrame
        The share of the "compliers" and of the "target" in each bin of the score.
    coverage_score : float
        The Bhattacharyya coefficient of those two distributions.
    outside_share : float
        The share of the target whose score is above the 99th percentile of the compliers'.
    """

    shares: pd.DataFrame
    coverage_score: float
    outside_share: float


def measure_target_coverage(estimand: TransportedEffect) -> TargetCoverage:
    source_scores, target_scores = estimand.selection_scores
    source_weights, target_weights = (
        estimand.member_weights,
        estimand.target.weights * estimand.is_kept,
    )
    samples = {
        "compliers": (source_scores, source_weights),
        "target": (target_scores, target_weights),
    }
    shares = pd.DataFrame(
        {
            name: np.histogram(scores, _BIN_EDGES, weights=weights / weights.sum())[0]
            for name, (scores, weights) in samples.items()
        },
        pd.IntervalIndex.from_breaks(_BIN_EDGES.round(1), closed="left", name="selection score"),
    )
    limit = np.quantile(source_scores, 0.99, weights=source_weights, method="inverted_cdf")
    outside_share = np.average(target_scores > limit + 1e-9, weights=target_weights)
    return TargetCoverage(shares, float(np.sqrt(shares.prod(axis=1)).sum()), float(outside_share))
