"""A stratum's effect without monotonicity (Tong, Kahan, Harhay and Li 2025).

An odds ratio between the two potential events, given the covariates, fixes the stratum's
probability e(x) from its two cells' probabilities. Under principal ignorability, each arm's mean is
then E[e(X) m(X)] / E[e(X)], for the mean outcome m of the stratum's cell in that arm.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.moments import OUTCOME, Moment, WeightFunction
from pstrat.designs.strata import EVENTS
from pstrat.estimands.effects import ContrastEstimand
from pstrat.inference.estimates import MomentEstimates
from pstrat.inference.event_group import list_event_groups, predict_event_strata_share

#: Beyond this and its inverse, the probabilities are within 0.0005 of their limits.
MAX_ODDS_RATIO = 1e6


def compute_joint_probability(
    first: np.ndarray, second: np.ndarray, odds_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return P(both events) from their probabilities, and its derivatives of shape (2, n_rows).

    It is the root e of e (1 - first - second + e) = odds_ratio (first - e) (second - e).
    """
    excess = odds_ratio - 1
    linear = 1 + excess * (first + second)
    discriminant = 1 + 2 * excess * (first + second - 2 * first * second)
    root = np.sqrt(discriminant + (excess * (first - second)) ** 2)
    joint = 2 * odds_ratio * first * second / (np.abs(linear) + root)
    if excess < 0:  # Each form of the root is free of cancellation for one sign of `linear`.
        joint = np.where(linear < 0, (linear - root) / (2 * excess), joint)
    return joint, (odds_ratio * np.array([second, first]) - excess * joint) / root


@dataclass(frozen=True, eq=False)
class OddsRatioEffect(ContrastEstimand):
    """The quantity "effect", at a finite `odds_ratio`.

    E[e m] is expanded to first order about the fitted functions. That makes it a sum of the cells'
    moments with known weights, whose one-step estimate is the efficient one.
    """

    odds_ratio: float

    @property
    def name(self) -> str:
        return "Fit.sensitivity with odds_ratio"

    @property
    def required_assumptions(self) -> frozenset[Assumption]:
        return frozenset({Assumption.PRINCIPAL_IGNORABILITY})

    @cached_property
    def _summands(self) -> list[list[Moment]]:
        """The moments that sum to the stratum's share, and to its total in each arm."""
        estimator = self.context.mean_estimator
        groups = list_event_groups(estimator, self.contrast.name)
        # With an instrument, the probabilities and their odds ratio are those among compliers.
        population_share = np.maximum(predict_event_strata_share(estimator), 1e-6)
        probabilities = np.array([group.probability for group in groups]) / population_share
        probabilities = probabilities.clip(1e-9, 1 - 1e-9)
        # Negating one of two events inverts their odds ratio.
        odds_ratio = self.odds_ratio ** (1 if groups[0].event == groups[1].event else -1)
        joint, derivatives = compute_joint_probability(
            probabilities[0], probabilities[1], odds_ratio
        )
        intercept = joint - (derivatives * probabilities).sum(axis=0)
        moments = [Moment.from_event_strata(estimator.strata), *(g.build_moment() for g in groups)]

        def build_summands(factor: np.ndarray | float, slopes: np.ndarray) -> list[Moment]:
            return [
                moment.with_weight_function(WeightFunction(factor * weights))
                for moment, weights in zip(moments, [intercept, *slopes], strict=True)
            ]

        summands = [build_summands(1.0, derivatives)]
        for arm, group in enumerate(groups):
            cell_share, slopes = joint / probabilities[arm], derivatives.copy()
            slopes[arm] -= cell_share
            outcome_moment = group.build_moment(OUTCOME)
            summands.append(
                [
                    *build_summands(group.mean, slopes),
                    outcome_moment.with_weight_function(WeightFunction(cell_share)),
                ]
            )
        return summands

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        if self.contrast.name not in EVENTS:
            raise UnsupportedEstimandError(
                f"odds_ratio is for one of the strata {list(EVENTS)}; got {self.contrast.name!r}."
            )
        return [moment for moments in self._summands for moment in moments]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        share, *totals = (estimates.stack_moments(m).sum_columns() for m in self._summands)
        control_mean, treated_mean = (
            estimates.restrict_draws(
                estimates.compute_ratio(total, share), *estimates.outcome_limits
            )
            for total in totals
        )
        return {"effect": self.context.family.mean_units[1] * (treated_mean - control_mean)}
