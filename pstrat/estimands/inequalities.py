"""The testable implications of a valid binary instrument."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from pstrat.data.arguments import require_count
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.designs.moments import OUTCOME, Moment, MomentTerm, OutcomeFunction
from pstrat.estimands.effects import ContrastEstimand
from pstrat.estimands.groups import cut_at_quantiles
from pstrat.inference.estimates import MomentEstimates


@dataclass(frozen=True, eq=False)
class InstrumentInequalities(ContrastEstimand):
    """The quantity "share": the compliers with each treatment and each of `bin_count` outcome bins.

    P(Y in B, W = 1 | Z = 1) - P(Y in B, W = 1 | Z = 0) >= 0,  and the reverse for W = 0
    """

    bin_count: int

    @property
    def name(self) -> str:
        return "Fit.inequalities"

    @cached_property
    def _outcome_bins(self) -> dict[str, OutcomeFunction]:
        require_count("bins", self.bin_count, 2)
        observation = self.context.observation
        outcomes = pd.Series(observation.exact_outcomes[observation.exact_weights > 0])
        if outcomes.nunique() <= self.bin_count:
            upper_edges = {f"{value:g}": value for value in np.unique(outcomes)}
        else:
            bins = cut_at_quantiles(outcomes, self.bin_count)
            upper_edges = outcomes.groupby(bins, observed=True).max().to_dict()
        inner_edges = np.array(list(upper_edges.values())[:-1])

        def build_indicator(bin_index: int) -> OutcomeFunction:
            return OutcomeFunction(lambda values: inner_edges.searchsorted(values) == bin_index)

        return {str(label): build_indicator(index) for index, label in enumerate(upper_edges)}

    @property
    def index(self) -> pd.MultiIndex:
        levels = ["untreated", "treated"], list(self._outcome_bins)
        return pd.MultiIndex.from_product(levels, names=["treatment", "outcome"])

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        design.require_capability(Capability.BINARY_COMPLIANCE, self.name)
        stratum, *arms = self.contrast.comparisons[0]
        uptake, moments = design.strata.uptake, list[Moment]()
        for arm, other_arm in (arms[::-1], arms):
            terms = [
                MomentTerm(member, term_arm, sign)
                for term_arm, sign in ((arm, 1.0), (other_arm, -1.0))
                for member in range(len(uptake))
                if uptake[member][term_arm] == uptake[stratum][arm]
            ]
            moment = Moment.from_terms(design.strata, terms, OUTCOME)
            moments += map(moment.with_outcome_function, self._outcome_bins.values())
        return moments

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        return {"share": estimates.stack_moments(self.build_moments(self.context.design)).draws}
