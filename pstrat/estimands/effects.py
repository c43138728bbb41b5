"""A contrast's effect on the mean outcome, with its share and its two means."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, Capability
from pstrat.designs.contrasts import Contrast
from pstrat.designs.intermediate import require_nonempty_stratum
from pstrat.designs.moments import ContrastMoments, OutcomeFunction
from pstrat.designs.strata import EVENTS
from pstrat.inference.context import InferenceContext
from pstrat.inference.estimates import MomentEstimates
from pstrat.inference.ratios import MomentDraws


class ContrastDraws(NamedTuple):
    """Draws of a contrast's moments. The denominator is in the user's units."""

    denominator: MomentDraws
    treated: MomentDraws
    control: MomentDraws


@dataclass(frozen=True, eq=False)
class ContrastEstimand:
    """The base of the estimands that concern one contrast of one fit."""

    context: InferenceContext
    contrast: Contrast

    def __post_init__(self) -> None:
        context, name = self.context, self.contrast.name
        is_optional = name in EVENTS and self.contrast not in context.design.contrasts
        if is_optional and context.direction is not None:
            require_nonempty_stratum(context.specification.study, name, context.direction.in_sample)

    @property
    def name(self) -> str:
        return f"the effect for {self.contrast.name!r}"

    @property
    def required_assumptions(self) -> frozenset[Assumption]:
        return frozenset()

    @property
    def cause_label(self) -> str:
        return self.context.design.get_cause_label(self.contrast)

    @property
    def member_label(self) -> str:
        return self.context.design.get_member_label(self.contrast)

    @property
    def population_label(self) -> str:
        return f"the population's {self.member_label}"

    @property
    def contrast_moments(self) -> ContrastMoments:
        return self.context.design.build_contrast_moments(self.contrast)

    def get_contrast_draws(self, estimates: MomentEstimates) -> ContrastDraws:
        denominator, treated, control = self.contrast_moments
        unit = self.context.get_response_unit(denominator.response)
        return ContrastDraws(estimates[denominator] * unit, estimates[treated], estimates[control])


@dataclass(frozen=True, eq=False)
class MeanEffect(ContrastEstimand):
    """The quantities "effect", "treated_mean", "control_mean", "first_stage" and "itt".

    "first_stage" is the share of the contrast's strata, or the instrument's effect on a dose. "itt"
    is their contribution to the instrument's effect on everyone.

    Attributes
    ----------
    outcome_function : OutcomeFunction or None
        A function to use in place of the outcome, with values on the standardised scale.
    outcome_limits : tuple of float or None
        The range of that function.
    """

    outcome_function: OutcomeFunction | None = None
    outcome_limits: tuple[float, float] | None = None

    @property
    def contrast_moments(self) -> ContrastMoments:
        denominator, *totals = super().contrast_moments
        treated, control = (m.with_outcome_function(self.outcome_function) for m in totals)
        return ContrastMoments(denominator, treated, control)

    def build_moments(self, design: StudyDesign) -> ContrastMoments:
        return self.contrast_moments

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        denominator, treated, control = self.get_contrast_draws(estimates)
        first_stage = denominator.draws / self.contrast.arm_pair_count
        if self.context.design.supports(Capability.DISCRETE_STRATA):
            limits = self.outcome_limits or estimates.outcome_limits
            share, *totals = self.contrast_moments
            means = [estimates.compute_mean(total, share, *limits) for total in totals]
            first_stage = estimates.restrict_draws(first_stage, 0, 1)
        else:
            means = [estimates.compute_ratio(total, denominator) for total in (treated, control)]
        unit = self.context.family.mean_units[1]
        return {
            "effect": unit * (means[0] - means[1]),
            "treated_mean": self.context.unstandardise_outcome(means[0]),
            "control_mean": self.context.unstandardise_outcome(means[1]),
            "first_stage": first_stage,
            "itt": unit * (treated - control).draws / self.contrast.arm_pair_count,
        }
