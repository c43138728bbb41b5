"""The change in an effect if the missing outcomes differ from their prediction.

Missingness at random gives a missing outcome the mean of comparable recorded ones. Adding a shift
to that mean in some arms replaces Y by Y + shift * M, where M indicates a missing outcome in those
arms. Every moment is linear in Y, so the effect moves by the shift times the same effect on M.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.moments import IS_MISSING, Moment, OutcomeFunction
from pstrat.estimands.effects import ContrastEstimand
from pstrat.inference.estimates import MomentEstimates

ARM_NAMES = ("treated", "control")


@dataclass(frozen=True, eq=False)
class MissingShiftSlopes(ContrastEstimand):
    """The quantities "treated" and "control": the change in the effect for each unit of shift.

    "control" is the contrast's lowest control arm, and "treated" is every other arm.
    """

    @property
    def name(self) -> str:
        return "Fit.sensitivity with missing_shift"

    @cached_property
    def arm_masks(self) -> dict[str, np.ndarray]:
        control_arm = min(comparison.control_arm for comparison in self.contrast.comparisons)
        is_control = self.context.study.arm == control_arm
        return {"treated": ~is_control, "control": is_control}

    @cached_property
    def _indicator_moments(self) -> dict[str, list[Moment]]:
        """By shifted arm, the contrast's treated and control moments of M."""

        def build_pair(is_in_arm: np.ndarray) -> list[Moment]:
            function = OutcomeFunction(lambda _: self.context.study.missing & is_in_arm)
            totals = self.contrast_moments.treated, self.contrast_moments.control
            return [replace(m, response=IS_MISSING, outcome_function=function) for m in totals]

        return {name: build_pair(mask) for name, mask in self.arm_masks.items()}

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        study = self.context.study
        if not study.missing.any():
            raise UnsupportedEstimandError(
                f"{self.name} needs missing outcomes, and every fitted row has "
                f"{study.roles['outcome']!r}. To keep the rows that lack it, pass missing='model'."
            )
        if self.context.observation.is_missing_by_stratum:
            raise UnsupportedEstimandError(
                f"{self.name} measures departures from missingness='at_random'; this fit has "
                "missingness='latent_ignorable'. Refit with the default."
            )
        pairs = self._indicator_moments.values()
        return [self.contrast_moments.denominator, *(moment for pair in pairs for moment in pair)]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        share = self.contrast_moments.denominator
        denominator = estimates[share] * self.context.get_response_unit(share.response)
        return {
            name: estimates.compute_ratio(estimates[treated] - estimates[control], denominator)
            for name, (treated, control) in self._indicator_moments.items()
        }
