"""A contrast's two means of several bounded functions of the outcome: the base of its curves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.designs.moments import Moment, OutcomeFunction
from pstrat.estimands.effects import ContrastEstimand
from pstrat.inference.estimates import MomentEstimates

ARM_NAMES = ("treated", "control")


@dataclass(frozen=True, eq=False)
class FunctionMeans(ContrastEstimand):
    """Estimands of the form E[f_k(Y(arm)) | strata], for the functions `outcome_functions`."""

    @property
    def name(self) -> str:
        return f"the distributions of {self.contrast.name!r}"

    @property
    def outcome_functions(self) -> Sequence[OutcomeFunction]:
        raise NotImplementedError

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        design.require_capability(Capability.DISCRETE_STRATA, "A distribution or a survival curve")
        denominator, *totals = self.contrast_moments
        functions = self.outcome_functions
        return [denominator, *(m.with_outcome_function(f) for f in functions for m in totals)]

    def compute_function_means(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        """Return, by arm name, unrestricted draws of shape (n_draws, n_functions)."""
        denominator, *totals = self.contrast_moments
        return {
            name: estimates.compute_ratio(
                estimates.stack_moments(map(total.with_outcome_function, self.outcome_functions)),
                estimates[denominator],
            )
            for name, total in zip(ARM_NAMES, totals, strict=True)
        }
