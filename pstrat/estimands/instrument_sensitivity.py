"""The compliers' effect if exclusion or monotonicity fails by a given amount.

The data determine the instrument's effects on uptake, s, and on the outcome, s * LATE. With a
direct effect d of the instrument on everyone, and a share f of defiers whose effect is t,

    complier effect = (s * LATE - d + f * t) / (s + f)
"""

from dataclasses import dataclass

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.moments import ContrastMoments
from pstrat.estimands.effects import ContrastEstimand
from pstrat.inference.estimates import MomentEstimates


@dataclass(frozen=True, eq=False)
class ViolatedInstrumentEffect(ContrastEstimand):
    """The quantity "effect", for each entry of the three violations, which broadcast."""

    direct_effect: np.ndarray | float = 0.0
    defier_share: np.ndarray | float = 0.0
    defier_effect: float = 0.0

    @property
    def name(self) -> str:
        return "Fit.sensitivity with direct_effect or defier_share"

    @property
    def required_assumptions(self) -> frozenset[Assumption]:
        return frozenset({Assumption.EXCLUSION, Assumption.MONOTONICITY})

    def build_moments(self, design: StudyDesign) -> ContrastMoments:
        if design.strata.has_joint_uptake:
            design.require_capability(Capability.BINARY_COMPLIANCE, "direct_effect")
        if not design.is_treatment_effect(self.contrast):
            raise UnsupportedEstimandError(
                f"{self.name} is for a stratum whose treatment the instrument changes, which "
                f"stratum={self.contrast.name!r} is not. Its effect is the direct effect itself."
            )
        return self.contrast_moments

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        denominator, treated, control = self.get_contrast_draws(estimates)
        unit, pair_count = self.context.family.mean_units[1], self.contrast.arm_pair_count
        defier_total = self.defier_share * self.defier_effect
        shift = pair_count * (defier_total - self.direct_effect) / unit
        denominator = denominator + self.defier_share
        means = [
            estimates.compute_ratio(total, denominator) for total in (treated + shift, control)
        ]
        if self.context.design.supports(Capability.DISCRETE_STRATA):
            # The violation can move these two ratios out of the outcome's range by this much.
            lower, upper = estimates.outcome_limits
            magnitude = max(
                (abs(limit) for limit in (lower, upper) if np.isfinite(limit)), default=0
            )
            displacement = np.abs(shift) + self.defier_share * magnitude
            slack = displacement / np.abs(denominator.draws.mean(axis=0))
            means = [estimates.restrict_draws(mean, lower - slack, upper + slack) for mean in means]
        return {"effect": unit * (means[0] - means[1])}
