"""The bias of a stratum's effect if principal ignorability fails.

Suppose that, at the same covariates, the other strata in a cell have a mean outcome that is higher
by some gap. The stratum's mean is then the cell's, less the gap times the others' share of it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.moments import Moment, MomentTerm, WeightFunction
from pstrat.estimands.effects import ContrastEstimand
from pstrat.inference.estimates import MomentEstimates


@dataclass(frozen=True, eq=False)
class OutcomeGapSlope(ContrastEstimand):
    """The quantity "slope": the change in the stratum's effect for each unit of the gap.

    If it shares its cell in both arms, the gap has opposite signs in them, so the biases add. If
    the direction of monotonicity varies, "always" and "never" share only one cell at any covariate
    values, and the gap has the same sign in both.
    """

    @property
    def name(self) -> str:
        return "Fit.sensitivity with outcome_gap"

    @property
    def required_assumptions(self) -> frozenset[Assumption]:
        return frozenset({Assumption.PRINCIPAL_IGNORABILITY, Assumption.MONOTONICITY})

    @cached_property
    def other_strata(self) -> dict[int, list[int]]:
        """By arm, treated first: the other strata in the stratum's cell, where there are any."""
        strata, (stratum, *arms) = self.context.design.strata, self.contrast.comparisons[0]
        members = {arm: strata.get_mean_holders(stratum, arm) for arm in arms}
        return {
            arm: [s for s in cell if s != stratum] for arm, cell in members.items() if len(cell) > 1
        }

    @cached_property
    def gap_signs(self) -> dict[int, int]:
        """By arm: 1 if a positive gap puts the other strata's mean higher, and otherwise -1."""
        is_unaffected = self.contrast.name in ("always", "never")
        if self.context.design.strata.has_varying_direction and is_unaffected:
            return dict.fromkeys(self.other_strata, 1)
        return dict(zip(self.other_strata, (1, -1), strict=False))

    @cached_property
    def _numerator_moments(self) -> list[Moment]:
        """E[p q / (p + q)], for the stratum's probability p and the others' q in each shared cell.

        That function is homogeneous, so it equals p and q times its two derivatives. With those
        held at their estimates, the error is of second order.
        """
        strata, share_moment = self.context.design.strata, self.contrast_moments.denominator
        treated_arm, moments = self.contrast.comparisons[0].treated_arm, []
        for arm, others in self.other_strata.items():
            pair = share_moment, Moment.from_terms(strata, (MomentTerm(s, arm) for s in others))
            share, other_share = (
                scores.plug_in[0] for scores in self.context.mean_estimator.iterate_scores(pair)
            )
            fraction = np.clip(other_share / np.maximum(share + other_share, 1e-9), 0, 1)
            # A higher mean of the others lowers the stratum's own.
            sign = self.gap_signs[arm] * (-1 if arm == treated_arm else 1)
            derivatives = (WeightFunction(sign * d**2) for d in (fraction, 1 - fraction))
            moments += [m.with_weight_function(d) for m, d in zip(pair, derivatives, strict=True)]
        return moments

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        if not self.other_strata:
            raise UnsupportedEstimandError(
                f"The stratum {self.contrast.name!r} has its cells to itself, so outcome_gap does "
                "not affect it."
            )
        return [self.contrast_moments.denominator, *self._numerator_moments]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        numerator = estimates.stack_moments(self._numerator_moments).sum_columns()
        denominator = estimates[self.contrast_moments.denominator]
        return {"slope": estimates.compute_ratio(numerator, denominator)}
