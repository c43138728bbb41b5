"""Balke and Pearl's (1997) bounds on the average effect in the whole population."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.moments import OUTCOME, Moment, OutcomeFunction
from pstrat.designs.strata import Strata
from pstrat.inference.estimates import MomentEstimates
from pstrat.results.bounds import Bounds, Limit


@dataclass(frozen=True, eq=False)
class BalkePearlBounds:
    """The quantity "bounds": eight lower and eight upper bounds, each linear in P(y, w | z)."""

    strata: Strata
    study: Study
    name: str = "Balke and Pearl's bounds"
    required_assumptions: frozenset[Assumption] = frozenset()

    def __post_init__(self) -> None:
        require_binary_study(self.study)

    @cached_property
    def _joint_moments(self) -> dict[tuple[int, int, int], Moment]:
        """P(Y = y, W = w | Z = z) by (y, w, z), for the cells that the strata allow."""
        indicators = OutcomeFunction(lambda y: y == 0), OutcomeFunction(lambda y: y == 1)
        return {
            (outcome, cell.uptake, cell.arm): (
                Moment.from_cell(self.strata, cell, OUTCOME).with_outcome_function(indicator)
            )
            for outcome, indicator in enumerate(indicators)
            for cell in self.strata.cells
        }

    def build_moments(self, design: StudyDesign | None = None) -> list[Moment]:
        return list(self._joint_moments.values())

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        return {"bounds": np.hstack(self.evaluate_bounds(lambda moment: estimates[moment].draws))}

    def evaluate_bounds(self, get_estimate: Callable[[Moment], Any]) -> list[Any]:
        """Evaluate each bound on estimates that can be added and scaled."""
        joint = {key: get_estimate(moment) for key, moment in self._joint_moments.items()}
        zero = next(iter(joint.values())) * 0.0

        def list_lower_bounds(success: int) -> list[Any]:
            def get_probability(is_success: int, uptake: int, arm: int) -> Any:
                return joint.get((success if is_success else 1 - success, uptake, arm), zero)

            p, bounds = get_probability, []
            for z, other in ((0, 1), (1, 0)):
                discordant = p(0, 1, z) + p(1, 0, z)
                bounds += [
                    p(0, 0, other) - discordant - p(0, 0, z),
                    -discordant,
                    p(1, 1, z) - discordant - p(1, 1, other) - p(1, 0, other),
                    p(0, 0, z) - discordant - p(0, 0, other) - p(0, 1, other),
                ]
            return bounds

        return [*list_lower_bounds(1), *(-bound for bound in list_lower_bounds(0))]

    def build_result(self, limits: list[Limit]) -> Bounds:
        lower_limits, upper_limits = tuple(limits[:8]), tuple(limits[8:])
        are_crossed = max(lower_limits).value > min(upper_limits).value + 1e-12
        note = "The bounds cross, so the data contradict a random instrument with exclusion."
        return Bounds(
            lower_limits=lower_limits,
            upper_limits=upper_limits,
            n_obs=self.study.n_obs,
            estimand="Average effect on everyone",
            method="Balke and Pearl",
            notes=(*[note] * are_crossed, *self.study.notes),
        )


def require_binary_study(study: Study) -> None:
    is_binary = (
        study.binary_outcome and study.n_arms == 2 and np.isin(study.treatment, (0, 1)).all()
    )
    if not is_binary:
        raise UnsupportedEstimandError(
            f"Balke and Pearl's bounds need a binary instrument, treatment and outcome. Cut "
            f"{study.roles['outcome']!r}, or whichever is not binary, at a threshold that matters."
        )
