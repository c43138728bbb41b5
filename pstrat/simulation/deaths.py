"""Designs with truncation by death. The true effect is the average in the "always" stratum."""

from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from pstrat.simulation.distributions import (
    draw_bernoulli,
    draw_indicator,
    draw_lognormal,
    draw_normal_covariates,
)
from pstrat.simulation.population import TruncationPopulation, define_design

#: The true `outcome_gap` of the design "frail_survivors".
FRAIL_SURVIVORS_OUTCOME_GAP = -12.0


@define_design(default_n=1000, covariate_count=8)
def simulate_intensive_care(n: int, rng: Generator) -> TruncationPopulation:
    """Skewed outcome, 35% mortality, a propensity score that is U-shaped in severity."""
    age, severity, fitness = draw_normal_covariates(rng, n, 3)
    log_mean = 3.2 - 0.25 * np.abs(severity) - 0.15 * age**2 + 0.3 * fitness
    return TruncationPopulation(
        covariates={"age": 62 + 12 * age, "severity": severity, "fitness": fitness},
        propensity_score=expit(-0.6 + 0.8 * np.abs(severity) + 0.5 * (age < -0.5)),
        always_survivor_probability=expit(0.7 - 0.7 * age - 0.5 * severity - 0.3 * severity**2),
        protected_probability=expit(-0.6 + 0.6 * fitness),
        control_mean=np.exp(log_mean),
        treated_mean=np.exp(log_mean + 0.15 + 0.1 * severity),
        draw_outcome=partial(draw_lognormal, sigma=0.5),
    )


@define_design(default_n=1500, covariate_count=12)
def simulate_heart_failure(n: int, rng: Generator) -> TruncationPopulation:
    """Skewed outcome, 5% mortality, a propensity score with an interaction."""
    age, ejection, baseline = draw_normal_covariates(rng, n, 3)
    diabetic = draw_indicator(rng, expit(-0.8 + 0.4 * age), n)
    log_mean = 5.6 + 0.3 * np.tanh(1.5 * baseline) + 0.12 * age * ejection - 0.15 * diabetic
    return TruncationPopulation(
        covariates={"age": age, "ejection": ejection, "baseline": baseline, "diabetic": diabetic},
        propensity_score=expit(0.5 * np.clip(age * ejection, -2, 2) + 0.4 * baseline),
        always_survivor_probability=expit(3.0 - 0.6 * age + 0.6 * ejection),
        protected_probability=0.5,
        control_mean=np.exp(log_mean),
        treated_mean=np.exp(log_mean) + 25,
        draw_outcome=partial(draw_lognormal, sigma=0.25),
    )


@define_design(default_n=1200, covariate_count=10)
def simulate_sepsis(n: int, rng: Generator) -> TruncationPopulation:
    """Skewed outcome, 60% mortality, confounding that is unimodal in lactate."""
    lactate, age, organs = draw_normal_covariates(rng, n, 3)
    log_mean = 9.5 + 0.6 * np.exp(-(lactate**2)) + 0.35 * np.maximum(organs, 0) - 0.2 * age
    return TruncationPopulation(
        covariates={"lactate": np.exp(0.5 * lactate), "age": age, "organs": organs},
        propensity_score=expit(-0.9 + 1.5 * np.exp(-(lactate**2)) + 0.3 * organs),
        always_survivor_probability=expit(-0.8 - 0.7 * lactate - 0.6 * age - 0.4 * (organs > 0.5)),
        protected_probability=expit(-1.3 + 0.5 * organs),
        control_mean=np.exp(log_mean),
        treated_mean=np.exp(log_mean - 0.1),
        draw_outcome=partial(draw_lognormal, sigma=0.5),
    )


@define_design(default_n=2000, covariate_count=10)
def simulate_stroke(n: int, rng: Generator) -> TruncationPopulation:
    """Binary outcome, 20% mortality, confounding by a quadratic term and a step."""
    severity, delay, age = draw_normal_covariates(rng, n, 3)
    recovery_logit = 0.9 - 0.6 * severity - 0.6 * severity**2 - 0.8 * (delay > 0.3) - 0.4 * age
    return TruncationPopulation(
        covariates={"severity": severity, "delay": np.exp(0.6 * delay), "age": age},
        propensity_score=expit(0.9 - 0.5 * np.minimum(severity**2, 3) - 1.0 * (delay > 0.3)),
        always_survivor_probability=expit(1.5 - 0.8 * severity - 0.5 * age),
        protected_probability=expit(-0.8 - 0.5 * delay),
        control_mean=expit(recovery_logit),
        treated_mean=expit(recovery_logit + 0.5),
        draw_outcome=draw_bernoulli,
    )


@define_design(default_n=1500, covariate_count=6)
def simulate_frail_survivors(n: int, rng: Generator) -> TruncationPopulation:
    """Randomised treatment, with principal ignorability violated by a nonzero `outcome_gap`."""
    age, baseline = draw_normal_covariates(rng, n, 2)
    score = 60 + 9 * baseline - 3 * age
    return TruncationPopulation(
        covariates={"age": 70 + 8 * age, "baseline": 55 + 12 * baseline},
        propensity_score=0.5,
        always_survivor_probability=expit(0.4 - 0.7 * age + 0.4 * baseline),
        protected_probability=0.4,
        control_mean=score,
        treated_mean=score + 4,
        draw_outcome=lambda mean, rng: mean + 8 * (rng.gamma(4, 0.5, n) - 2),
        outcome_gap=FRAIL_SURVIVORS_OUTCOME_GAP,
    )
