"""The people who have one value of the intermediate event in one arm, and their fitted functions.

Without an instrument they are a cell. With one they are the compliers in a cell: that cell, less
the other arm's cell with the same treatment and event.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.identification import solve_total_coefficients
from pstrat.designs.moments import OUTCOME, Moment
from pstrat.designs.strata import EVENTS
from pstrat.inference.one_step import OneStepEstimator


@dataclass(frozen=True, eq=False)
class EventGroup:
    """The members of the strata of `EVENTS` whose event in `arm` is `event`."""

    estimator: OneStepEstimator
    arm: int
    event: int

    def build_moment(self, response: str | None = None) -> Moment:
        return Moment.from_event_strata(self.estimator.strata, (self.arm, self.event), response)

    @cached_property
    def _cell_coefficients(self) -> np.ndarray:
        return solve_total_coefficients(self.estimator.strata, self.build_moment(OUTCOME).terms)

    @property
    def row_signs(self) -> np.ndarray:
        """The coefficient of each row's cell in the group's distribution: 1, -1 or 0."""
        return self._cell_coefficients[self.estimator.cell_indices]

    @cached_property
    def probability(self) -> np.ndarray:
        """The group's fitted probability at each row's covariates."""
        return self._cell_coefficients @ self.estimator.nuisances.cell_probabilities[:, 0]

    @cached_property
    def mean(self) -> np.ndarray:
        """The group's fitted mean outcome at each row's covariates, on the standardised scale."""
        nuisances, coefficients = self.estimator.nuisances, self._cell_coefficients
        means = nuisances.cell_means[OUTCOME][:, 0]
        if np.count_nonzero(coefficients) == 1:  # A cell has a mean even where it is improbable.
            return coefficients @ means
        totals = coefficients @ (nuisances.cell_probabilities[:, 0] * means)
        return totals / np.maximum(self.probability, 1e-6)


def list_event_groups(estimator: OneStepEstimator, stratum_name: str) -> list[EventGroup]:
    """Return, by arm, the group that contains the stratum."""
    if stratum_name not in EVENTS:
        raise UnsupportedEstimandError(
            f"Exclusion fixes the effect in stratum={stratum_name!r} at 0. Pass one of the "
            f"compliers' strata, {list(EVENTS)}."
        )
    return [EventGroup(estimator, *pair) for pair in enumerate(EVENTS[stratum_name])]


def predict_event_strata_share(estimator: OneStepEstimator) -> np.ndarray:
    """Return each row's fitted probability of the strata of `EVENTS`: 1, or that of compliance."""
    return next(estimator.iterate_scores([Moment.from_event_strata(estimator.strata)])).plug_in[0]
