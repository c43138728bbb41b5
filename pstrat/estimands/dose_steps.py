"""The weight of each step of a dose in the average causal response (Angrist and Imbens 1995)."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from pstrat.data.columns import get_labels
from pstrat.data.scales import compute_scores
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.designs.moments import Moment, OutcomeFunction
from pstrat.estimands.effects import ContrastEstimand
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import EstimandResult, compute_estimand
from pstrat.inference.estimates import MomentEstimates


@dataclass(frozen=True, eq=False)
class DoseSteps(ContrastEstimand):
    """The quantities "weight" and "share_moved", for each step between two `edges`.

    "share_moved" is the instrument's effect on the probability of passing the step. A weight is
    proportional to that times the step's length.
    """

    @cached_property
    def edges(self) -> np.ndarray:
        doses = self.context.study.treatment
        if len(edges := np.unique(doses)) <= CONFIG.max_dose_steps + 1:
            return edges
        return np.unique(np.quantile(doses, np.linspace(0, 1, 11), method="lower"))

    @property
    def edge_labels(self) -> list[str]:
        study = self.context.study
        column = study.table[study.roles["treatment"]]
        if not isinstance(column.dtype, pd.CategoricalDtype):
            return [f"{edge:z.4g}" for edge in self.edges]
        labels = get_labels(column.array)
        labels_by_score = dict(zip(compute_scores(labels), labels, strict=True))
        return [labels_by_score[edge] for edge in self.edges]

    @cached_property
    def _step_moments(self) -> list[Moment]:
        def build_moment(start: float, stop: float) -> Moment:
            function = OutcomeFunction(
                lambda doses: (doses.clip(start, stop) - start) / (stop - start)
            )
            return self.contrast_moments.denominator.with_outcome_function(function)

        return [build_moment(start, stop) for start, stop in pairwise(self.edges)]

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        design.require_capability(Capability.DOSE, "Fit.dose_weights")
        return self._step_moments

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        shares_moved = estimates.stack_moments(self._step_moments)
        increments = shares_moved * np.diff(self.edges)
        weights = estimates.compute_ratio(increments, increments.sum_columns())
        return {"weight": weights, "share_moved": shares_moved.draws}


def estimate_dose_steps(context: InferenceContext) -> tuple[DoseSteps, EstimandResult]:
    estimand = DoseSteps(context, context.design.primary_contrast)
    return estimand, compute_estimand(estimand, context)
