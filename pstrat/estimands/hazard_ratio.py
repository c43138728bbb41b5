"""The marginal hazard ratio of a contrast's strata."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from pstrat.data.follow_up import build_life_table
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.designs.moments import EventTimeFunction
from pstrat.estimands.function_means import FunctionMeans
from pstrat.estimands.survival import (
    build_event_grid,
    build_incidence_function,
    estimate_risks,
    find_contrast_limit,
    list_contrast_arms,
    resolve_cause,
    restrict_risks,
)
from pstrat.inference.context import InferenceContext
from pstrat.inference.estimates import MomentEstimates

#: The risk sets are interpolated between this many event times, with an error of second order.
_TIME_COUNT = 30
#: Each step is at most 1, so this is also the absolute log ratio of a draw with no event in an arm.
_NEWTON_ITERATIONS = 12


@dataclass(frozen=True, eq=False)
class HazardRatio(FunctionMeans):
    """The quantities "ratio" and "estimate": the r that solves Cox's score equation,

        integral from 0 to `end` of G (S0 dF1 - r S1 dF0) / (S0 + r S1) = 0.

    S is an arm's survival curve, F its cumulative incidence of `cause`, and G the probability of
    being uncensored. This is the limit of a Cox regression on the arm alone, with Efron's ties, in
    a 1:1 trial of the strata. G matters only if the hazards are not proportional.

    Attributes
    ----------
    has_horizon : bool
        Whether G is 1. Otherwise it is the study's, pooled over the arms and taken as known.
    """

    end: float
    has_horizon: bool
    cause: int | None

    @classmethod
    def from_arguments(
        cls, context: InferenceContext, contrast: Contrast, horizon: Any, cause: Any
    ) -> Self:
        limit = find_contrast_limit(context, contrast, "estimate_hazard_ratio")
        end = limit.time if horizon is None else limit.require_supported("horizon", horizon)
        return cls(context, contrast, end, horizon is not None, resolve_cause(context.study, cause))

    @cached_property
    def _times(self) -> np.ndarray:
        return build_event_grid(self.context.study, None, self.end, _TIME_COUNT).thresholds

    @cached_property
    def outcome_functions(self) -> list[EventTimeFunction]:
        """The incidence of any event at each time, and then that of `cause`, if there is one."""
        causes = dict.fromkeys([None, self.cause])
        return [build_incidence_function(self.context, t, c) for c in causes for t in self._times]

    def _compute_time_weights(self) -> np.ndarray:
        """Return the mean of G over the events of each interval that ends at one of the times."""
        if self.has_horizon:
            return np.ones(len(self._times))
        study = self.context.study
        rows = np.isin(study.arm, list(list_contrast_arms(self.contrast))) & ~np.isnan(
            study.outcome
        )
        table = build_life_table(study, rows)
        intervals, masses = np.searchsorted(self._times, table.times), -np.diff(table.survival)
        observed, expected = (
            np.bincount(intervals, values, len(self._times))[: len(self._times)]
            for values in (masses * table.uncensored_probability[:-1], masses)
        )
        return observed / (expected + 1e-300)

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        parts = [
            np.split(draws, 1 if self.cause is None else 2, axis=1)
            for draws in self.compute_function_means(estimates).values()
        ]
        (risks, incidences), (risk_draws, incidence_draws) = (
            [np.array([summarize(part[index]) for part in parts]) for index in (0, -1)]
            for summarize in (estimate_risks, restrict_risks)
        )
        if not incidences[..., -1].all():
            raise UnsupportedEstimandError(
                f"By time {self.end:g}, the estimated risk of {self.contrast.name!r} is 0 "
                "in one arm, so the hazard ratio is 0 or infinite. Use "
                "Fit.restricted_mean."
            )
        weights = self._compute_time_weights()
        return {
            "estimate": solve_hazard_ratios(risks, weights * np.diff(incidences, prepend=0)),
            "ratio": solve_hazard_ratios(risk_draws, weights * np.diff(incidence_draws, prepend=0)),
        }


def solve_hazard_ratios(risks: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return shape (n, 1), from the treated and control curves, of shape (2, n, n_times).

    `risks` are cumulative, and of any event. `events` are each interval's counted events.
    """
    # Efron's risk sets decline linearly through tied events, which Gauss's rule integrates.
    nodes, node_weights = special.roots_sh_legendre(3)
    at_risk = 1 - risks[..., None] + np.diff(risks, prepend=0)[..., None] * nodes + 1e-12
    odds = (at_risk[0] / at_risk[1]).reshape(risks.shape[1], -1)
    totals = (events.sum(axis=0)[..., None] * node_weights).reshape(odds.shape)
    treated_events, log_ratios = events[0].sum(axis=1), np.zeros((len(odds), 1))
    for _ in range(_NEWTON_ITERATIONS):
        shares = 1 - 1 / (1 + np.exp(log_ratios) * odds)
        score = treated_events - np.sum(totals * shares, axis=1)
        step = score / (np.sum(totals * shares * (1 - shares), axis=1) + 1e-300)
        log_ratios += step.clip(-1, 1)[:, None]
    return np.exp(log_ratios)
