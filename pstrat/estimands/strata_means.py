"""The mean outcomes of always-takers and never-takers, beside those of compliers (Huber 2013)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.moments import OUTCOME, Moment, MomentTerm
from pstrat.inference.context import InferenceContext
from pstrat.inference.covariance import compute_matrix_power
from pstrat.inference.estimates import MomentEstimates

ALWAYS, TREATED_COMPLIER = "always-takers, treated", "compliers, treated"
UNTREATED_COMPLIER, NEVER = "compliers, untreated", "never-takers, untreated"
#: Each observable group's uptake in the two arms, and an arm that shows its outcome.
_GROUPS = {
    ALWAYS: ((1, 1), 0),
    TREATED_COMPLIER: ((0, 1), 1),
    UNTREATED_COMPLIER: ((0, 1), 0),
    NEVER: ((0, 0), 1),
}
_DIFFERENCES = {
    "always-takers minus compliers, treated": (ALWAYS, TREATED_COMPLIER),
    "compliers minus never-takers, untreated": (UNTREATED_COMPLIER, NEVER),
}


class GroupMoments(NamedTuple):
    """P(stratum), and E[1{stratum} Y] at one uptake."""

    share: Moment
    total: Moment


@dataclass(frozen=True, eq=False)
class ComplianceEstimand:
    """The base of the estimands that compare compliers with the two other strata."""

    context: InferenceContext
    name: str
    required_assumptions = frozenset({Assumption.EXCLUSION, Assumption.MONOTONICITY})

    def __post_init__(self) -> None:
        design = self.context.design
        design.require_capability(Capability.BINARY_COMPLIANCE, self.name)
        uptakes = design.strata.uptake
        if (0, 1) not in uptakes or len(set(uptakes)) < len(uptakes):
            raise UnsupportedEstimandError(
                f"{self.name} needs compliers, and one stratum for each pattern of uptake; this "
                f"model has {list(design.strata.names)}. Refit with the default strata."
            )

    @cached_property
    def groups(self) -> dict[str, GroupMoments]:
        """The moments of the groups whose strata the model has."""
        strata, groups = self.context.design.strata, {}
        for label, (uptake, arm) in _GROUPS.items():
            if uptake in strata.uptake:
                terms = [MomentTerm(strata.uptake.index(uptake), arm)]
                share, total = (Moment.from_terms(strata, terms, r) for r in (None, OUTCOME))
                groups[label] = GroupMoments(share, total)
        return groups

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [moment for moments in self.groups.values() for moment in moments]


@dataclass(frozen=True, eq=False)
class StrataMeans(ComplianceEstimand):
    """The quantities "table", of `row_labels`, and "differences", without range restrictions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._pairs:
            raise UnsupportedEstimandError(
                f"{self.name} needs always-takers or never-takers, and every row is a complier."
            )

    @cached_property
    def _pairs(self) -> dict[str, tuple[str, str]]:
        return {name: pair for name, pair in _DIFFERENCES.items() if set(pair) <= set(self.groups)}

    @property
    def row_labels(self) -> list[str]:
        return [*self.groups, *self._pairs]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        ratios, means = {}, {}
        for label, (share, total) in self.groups.items():
            ratios[label] = estimates.compute_ratio(estimates[total], estimates[share])
            restricted = estimates.restrict_draws(ratios[label], *estimates.outcome_limits)
            means[label] = self.context.unstandardise_outcome(restricted)
        pairs = self._pairs.values()
        return {
            "table": np.hstack([*means.values(), *(means[a] - means[b] for a, b in pairs)]),
            "differences": np.hstack([ratios[a] - ratios[b] for a, b in pairs]),
        }


def compute_wald_test(differences: np.ndarray) -> tuple[float, float]:
    """Return the chi-squared statistic and p-value for zero means of draws (n_draws, n)."""
    means, covariance = differences.mean(axis=0), np.atleast_2d(np.cov(differences.T))
    statistic = float(means @ compute_matrix_power(covariance, -1) @ means)
    return statistic, float(special.chdtrc(len(means), statistic))
