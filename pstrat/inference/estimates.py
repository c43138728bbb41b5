"""`MomentEstimates`: joint draws of some moments, as an estimand receives them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

from pstrat.designs.moments import Moment
from pstrat.inference.population import WeightedSample
from pstrat.inference.ratios import (
    MomentDraws,
    compute_one_step_ratio,
    compute_posterior_ratio,
    truncate_draws,
)
from pstrat.sampling.posterior import Posterior


class Estimator(StrEnum):
    """The source of an estimate's draws."""

    ONE_STEP = "one-step estimator"
    POSTERIOR = "model posterior"


@dataclass(frozen=True, eq=False)
class MomentEstimates:
    """Joint draws of `moments` in each group of a population.

    Attributes
    ----------
    draws, model_draws : ndarray of shape (n_draws, n_groups, n_moments)
        As in `MomentDraws`.
    posterior : Posterior
        The posterior draws behind `model_draws`, which repeats them in order.
    sample : WeightedSample or None
        The weighted rows, if the draws have a sampling error.
    outcome_limits : tuple of float
        The range of a mean outcome, on the standardised scale.
    overall : MomentEstimates or None
        The whole study's estimates, if the groups were adjusted to average to them.
    """

    moments: Sequence[Moment]
    draws: np.ndarray
    model_draws: np.ndarray
    estimator: Estimator
    posterior: Posterior
    sample: WeightedSample | None = None
    outcome_limits: tuple[float, float] = (-np.inf, np.inf)
    overall: MomentEstimates | None = None

    @cached_property
    def _moment_indices(self) -> dict[Moment, int]:
        return {moment: index for index, moment in enumerate(self.moments)}

    def __getitem__(self, moment: Moment) -> MomentDraws:
        """Return draws of shape (n_draws, n_groups)."""
        index = self._moment_indices[moment]
        return MomentDraws(self.draws[..., index], self.model_draws[..., index])

    def select_moments(self, moments: Iterable[Moment]) -> MomentEstimates:
        moments = list(moments)
        indices = [self._moment_indices[moment] for moment in moments]
        draws, model_draws = self.draws[..., indices], self.model_draws[..., indices]
        return replace(self, moments=moments, draws=draws, model_draws=model_draws)

    def stack_moments(self, moments: Iterable[Moment]) -> MomentDraws:
        """Return draws of shape (n_draws, n_moments), for a population that has one group."""
        selected = self.select_moments(moments)
        return MomentDraws(selected.draws[:, 0], selected.model_draws[:, 0])

    def compute_ratio(self, numerator: MomentDraws, denominator: MomentDraws) -> np.ndarray:
        if self.estimator is Estimator.POSTERIOR:
            return compute_posterior_ratio(numerator, denominator)
        return compute_one_step_ratio(numerator, denominator)

    def compute_mean(self, total: Moment, share: Moment, lower: float, upper: float) -> np.ndarray:
        """Return draws of `total / share`, restricted to a range.

        A group's wider draws move further from a limit than the whole study's do. Groups that
        partition the study are therefore contracted towards that limit, by the factor that makes
        them average to the mean of `overall`.
        """
        means = self.compute_ratio(self[total], self[share])
        restricted = self.restrict_draws(means, lower, upper)
        if self.overall is None or self.sample is None or np.array_equal(restricted, means):
            return restricted
        weights = self.sample.group_shares * self[share].draws.mean(axis=0).clip(0)
        if not weights.any():
            return restricted
        average = np.average(restricted.mean(axis=0), weights=weights)
        target = self.overall.compute_mean(total, share, lower, upper).mean()
        limit = lower if average > target else upper
        if not np.isfinite(limit) or average == limit:
            return restricted
        return limit + (restricted - limit) * (target - limit) / (average - limit)

    def restrict_draws(
        self, draws: np.ndarray, lower: float | np.ndarray, upper: float | np.ndarray
    ) -> np.ndarray:
        """Restrict draws to a range that the quantity is known to lie in."""
        if self.estimator is Estimator.ONE_STEP:
            return truncate_draws(draws, lower, upper)
        # The model's draws are in the range already, and only the added error can leave it. The
        # margin keeps a later ratio of these draws finite.
        return draws.clip(lower + 1e-12, upper - 1e-12)


def repeat_draws(draws: np.ndarray, draw_count: int) -> np.ndarray:
    """Repeat the leading axis cyclically until it has `draw_count` entries."""
    return draws[np.arange(draw_count) % len(draws)]
