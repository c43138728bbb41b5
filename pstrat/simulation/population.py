"""Structural models of a population, and the decorator that turns one into a design."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray

from pstrat.simulation.distributions import ArrayOrScalar, add_noise_covariates
from pstrat.simulation.sample import Sample, SimulationDesign, draw_observed_sample

type OutcomeSampler = Callable[[NDArray[np.float64], Generator], NDArray[Any]]
type PopulationFactory = Callable[..., NoncompliancePopulation | TruncationPopulation]


@dataclass(frozen=True, kw_only=True)
class NoncompliancePopulation:
    """The covariates of n rows, and the conditional distribution of their strata and outcomes.

    Attributes
    ----------
    covariates : dict of ndarray of shape (n,)
        The covariates that the other attributes depend on.
    propensity_score : float or ndarray of shape (n,)
        P(Z = 1 | X).
    complier_probability : ndarray of shape (n,)
        P(complier | X).
    always_taker_probability : float or ndarray of shape (n,)
        P(always-taker | X, not a complier).
    outcome_mean : callable
        Maps the treatment and the indicators of always-takers and never-takers to the
        conditional mean outcome, of shape (n,).
    draw_outcome : callable
        Maps conditional means and a random generator to outcomes.
    """

    covariates: dict[str, NDArray[Any]]
    propensity_score: ArrayOrScalar
    complier_probability: NDArray[np.float64]
    always_taker_probability: ArrayOrScalar
    outcome_mean: Callable[[int, ArrayOrScalar, ArrayOrScalar], NDArray[np.float64]]
    draw_outcome: OutcomeSampler

    def compute_effect_totals(self) -> tuple[float, float]:
        """Return the expected sum of the compliers' effects, and their expected count."""
        effects = self.outcome_mean(1, 0, 0) - self.outcome_mean(0, 0, 0)
        return np.sum(self.complier_probability * effects), np.sum(self.complier_probability)

    def draw_sample(self, covariate_count: int, true_effect: float, rng: Generator) -> Sample:
        n = len(self.complier_probability)
        is_complier = rng.random(n) < self.complier_probability
        is_always_taker = ~is_complier & (rng.random(n) < self.always_taker_probability)
        is_never_taker = ~is_complier & ~is_always_taker
        # Common random numbers: Y(0) and Y(1) differ only through their conditional means.
        outcome_seed = rng.integers(2**63)
        y0, y1 = (
            self.draw_outcome(
                self.outcome_mean(w, is_always_taker, is_never_taker),
                np.random.default_rng(outcome_seed),
            )
            for w in (0, 1)
        )
        return draw_observed_sample(
            covariates=pd.DataFrame(add_noise_covariates(self.covariates, covariate_count, rng)),
            propensity_score=np.broadcast_to(self.propensity_score, n),
            potential_treatments=(is_always_taker, ~is_never_taker),
            potential_outcomes=(y0, y1),
            late=true_effect,
            rng=rng,
        )


@dataclass(frozen=True, kw_only=True)
class TruncationPopulation:
    """The same as `NoncompliancePopulation`, for an outcome that is truncated by death.

    Attributes
    ----------
    covariates : dict of ndarray of shape (n,)
        The covariates that the other attributes depend on.
    propensity_score : float or ndarray of shape (n,)
        P(treated | X).
    always_survivor_probability : ndarray of shape (n,)
        P(survives in both arms | X).
    protected_probability : float or ndarray of shape (n,)
        P(survives only if treated | X, not an always-survivor).
    control_mean, treated_mean : ndarray of shape (n,)
        The conditional mean outcome of always-survivors in each arm.
    draw_outcome : callable
        Maps conditional means and a random generator to outcomes.
    outcome_gap : float, default 0
        The mean outcome of the protected stratum minus `treated_mean`. Principal ignorability
        holds if it is 0.
    """

    covariates: dict[str, NDArray[Any]]
    propensity_score: ArrayOrScalar
    always_survivor_probability: NDArray[np.float64]
    protected_probability: ArrayOrScalar
    control_mean: NDArray[np.float64]
    treated_mean: NDArray[np.float64]
    draw_outcome: OutcomeSampler
    outcome_gap: float = 0.0

    def compute_effect_totals(self) -> tuple[float, float]:
        """Return the expected sum of the always-survivors' effects, and their expected count."""
        probability = self.always_survivor_probability
        return np.sum(probability * (self.treated_mean - self.control_mean)), np.sum(probability)

    def draw_sample(self, covariate_count: int, true_effect: float, rng: Generator) -> Sample:
        n = len(self.always_survivor_probability)
        is_always_survivor = rng.random(n) < self.always_survivor_probability
        is_protected = ~is_always_survivor & (rng.random(n) < self.protected_probability)
        z = rng.random(n) < self.propensity_score
        survived = is_always_survivor | (is_protected & z)
        outcome_mean = np.where(z, self.treated_mean, self.control_mean)
        y = self.draw_outcome(outcome_mean, rng) + self.outcome_gap * is_protected
        covariates = add_noise_covariates(self.covariates, covariate_count, rng)
        observed = {"y": np.where(survived, y, np.nan), "survived": 1 * survived, "z": 1 * z}
        roles = {"outcome": "y", "treatment": "z", "intermediate": "survived"}
        stratum = pd.Categorical.from_codes(
            2 * is_always_survivor + is_protected, ("never", "if_treated", "always")
        )
        return Sample(
            data=pd.DataFrame(observed | covariates),
            roles=roles | {"covariates": list(covariates)},
            late=true_effect,
            truth=pd.DataFrame({"stratum": stratum, "propensity": self.propensity_score}),
        )


def define_design(
    *, default_n: int, covariate_count: int
) -> Callable[[PopulationFactory], SimulationDesign]:
    """Return a decorator that turns a function that builds a population into a design.

    The design draws `default_n` rows unless given `n`, and adds noise covariates until there are
    `covariate_count`. Its true effect is computed on first use, and cached.
    """

    def create_design(build_population: PopulationFactory) -> SimulationDesign:
        get_true_effect = cache(lambda: _compute_true_effect(build_population))

        @wraps(build_population)
        def simulate_sample(n: int, rng: Generator, *args: float, **kwargs: float) -> Sample:
            population = build_population(n, rng, *args, **kwargs)
            return population.draw_sample(covariate_count, get_true_effect(), rng)

        design_signature = signature(build_population).replace(return_annotation=Sample)
        vars(simulate_sample).update(default_n=default_n, __signature__=design_signature)
        return simulate_sample

    return create_design


def _compute_true_effect(build_population: PopulationFactory) -> float:
    """Integrate the conditional effect over the covariates of a million rows, by Monte Carlo."""
    rng = np.random.default_rng(0)
    batch_totals = [build_population(50_000, rng).compute_effect_totals() for _ in range(20)]
    effect_sum, stratum_size = np.sum(batch_totals, axis=0)
    return float(effect_sum / stratum_size)
