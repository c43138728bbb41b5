"""Synthetic noncompliance designs that resemble applied studies.

In each `outcome_mean`, `w` is the treatment, and `always` and `never` are the indicators of
always-takers and never-takers.
"""

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtr

from pstrat.simulation.distributions import (
    draw_bernoulli,
    draw_indicator,
    draw_lognormal,
    draw_normal_covariates,
)
from pstrat.simulation.population import NoncompliancePopulation, define_design
from pstrat.simulation.sample import compute_propensity_score


@define_design(default_n=1000, covariate_count=20)
def simulate_reminder(n: int, rng: Generator) -> NoncompliancePopulation:
    """Binary outcome, randomised instrument, linear logits, high-risk always-takers."""
    age, frailty, visits = draw_normal_covariates(rng, n, 3)
    chronic = draw_indicator(rng, expit(age - 0.7), n)
    risk_logit = -0.6 + 0.5 * age + 0.7 * frailty + 0.6 * chronic
    return NoncompliancePopulation(
        covariates={"age": 65 + 9 * age, "frailty": frailty, "visits": visits, "chronic": chronic},
        propensity_score=0.5,
        complier_probability=expit(-0.9 + 0.5 * visits - 0.3 * frailty),
        always_taker_probability=expit(-0.9 + 0.8 * frailty + 0.5 * chronic),
        outcome_mean=lambda w, always, never: expit(
            risk_logit - 0.6 * w + 1.8 * always - 0.4 * never
        ),
        draw_outcome=draw_bernoulli,
    )


@define_design(default_n=5000, covariate_count=10)
def simulate_screening(n: int, rng: Generator) -> NoncompliancePopulation:
    """Rare binary outcome, randomised instrument, one-sided noncompliance, log odds ratio -1."""
    age, marker, schooling = draw_normal_covariates(rng, n, 3)
    smoker = draw_indicator(rng, expit(-1 - 0.5 * schooling), n)
    risk_logit = -3.5 + 0.5 * age + 0.9 * np.maximum(marker, 0) * smoker + 0.5 * smoker
    return NoncompliancePopulation(
        covariates={"age": age, "marker": marker, "schooling": schooling, "smoker": smoker},
        propensity_score=0.5,
        complier_probability=expit(0.6 + 0.6 * schooling - 0.6 * smoker),
        always_taker_probability=0.0,
        outcome_mean=lambda w, always, never: expit(risk_logit - 1.0 * w + 0.6 * never),
        draw_outcome=draw_bernoulli,
    )


@define_design(default_n=1500, covariate_count=15)
def simulate_training(n: int, rng: Generator) -> NoncompliancePopulation:
    """Zero-inflated earnings, 2:1 randomisation, a small effect that is larger for women."""
    age, history, schooling = draw_normal_covariates(rng, n, 3)
    female = draw_indicator(rng, 0.55, n)
    prior_earnings = np.where(history > -0.5, 4000 * np.exp(0.7 * history), 0)
    log_mean = 9.3 + 0.35 * np.tanh(history) - 0.12 * age**2 + 0.15 * schooling - 0.25 * female
    employment_probability = expit(0.6 + 0.8 * history)
    return NoncompliancePopulation(
        covariates={"age": age, "earned": prior_earnings, "schooling": schooling, "female": female},
        propensity_score=2 / 3,
        complier_probability=expit(0.3 + 0.4 * schooling + 0.3 * female),
        always_taker_probability=0.05,
        outcome_mean=lambda w, always, never: (
            employment_probability
            * np.exp(log_mean + w * (0.05 + 0.2 * female) + 0.3 * always - 0.15 * never)
        ),
        draw_outcome=lambda mean, rng: (
            draw_bernoulli(employment_probability, rng)
            * draw_lognormal(mean / employment_probability, rng, 0.7)
        ),
    )


@define_design(default_n=2000, covariate_count=12)
def simulate_savings(n: int, rng: Generator, overlap: float = 0.08) -> NoncompliancePopulation:
    """Skewed outcome, instrument confounded by income, a large effect that grows with income."""
    income, age, schooling = draw_normal_covariates(rng, n, 3)
    owner = draw_indicator(rng, expit(0.4 + 0.7 * income + 0.5 * age), n)
    assets = np.exp(9.0 + 0.6 * income + 0.3 * age + 0.3 * owner * (age > 0))
    effect = 7000 * np.exp(0.4 * income)
    return NoncompliancePopulation(
        covariates={
            "income": 35_000 * np.exp(0.6 * income),
            "age": age,
            "schooling": schooling,
            "owner": owner,
        },
        propensity_score=compute_propensity_score(
            np.tanh(-0.2 + 0.6 * income - 0.15 * age**2 + 0.2 * owner), overlap
        ),
        complier_probability=expit(0.7 + 0.5 * income + 0.2 * schooling),
        always_taker_probability=0.0,
        outcome_mean=lambda w, always, never: assets * (1 - 0.3 * never) + w * effect,
        draw_outcome=lambda mean, rng: draw_lognormal(mean, rng, 0.9),
    )


@define_design(default_n=300, covariate_count=30)
def simulate_tutoring(n: int, rng: Generator, overlap: float = 0.15) -> NoncompliancePopulation:
    """Heteroscedastic linear outcome, confounded instrument, no effect, strong selection."""
    pretest, parents, absences = draw_normal_covariates(rng, n, 3)
    urban = draw_indicator(rng, 0.5, n)
    score = 50 + 6 * pretest + 2 * parents - 2 * absences + 1.5 * urban
    outcome_sd = 5 * np.exp(0.4 * absences - 0.2 * pretest)
    return NoncompliancePopulation(
        covariates={"pretest": pretest, "parents": parents, "absences": absences, "urban": urban},
        propensity_score=compute_propensity_score(
            np.clip(0.3 * pretest + 0.5 * urban - 0.25, -1, 1), overlap
        ),
        complier_probability=expit(0.1 - 0.4 * pretest),
        always_taker_probability=expit(-0.4 + 0.8 * parents),
        outcome_mean=lambda w, always, never: score + 8 * always - 3 * never,
        draw_outcome=lambda mean, rng: rng.normal(mean, outcome_sd),
    )


@define_design(default_n=800, covariate_count=25)
def simulate_surgery(n: int, rng: Generator, overlap: float = 0.1) -> NoncompliancePopulation:
    """Binary outcome with steps and interactions, confounded instrument, effect by severity."""
    age, severity, distance, fitness = draw_normal_covariates(rng, n, 4)
    diabetic = draw_indicator(rng, expit(-1 + 0.5 * age), n)
    recovery_probit = (
        0.1 - 0.8 * (age > 0.5) - 0.4 * severity * (1 + diabetic) + 0.4 * np.sin(2 * fitness)
    )
    effect = 0.5 + 0.8 * (severity > 0)
    return NoncompliancePopulation(
        covariates={
            "age": age,
            "severity": severity,
            "distance": np.exp(distance),
            "fitness": fitness,
            "diabetic": diabetic,
        },
        propensity_score=compute_propensity_score(
            np.tanh(0.3 - 0.5 * distance - 0.7 * (age > 0.5)), overlap
        ),
        complier_probability=expit(0.2 - 0.6 * severity**2 + 0.3 * fitness),
        always_taker_probability=expit(-0.3 + 1.2 * severity),
        outcome_mean=lambda w, always, never: ndtr(
            recovery_probit + w * effect - 1.0 * always + 0.3 * never
        ),
        draw_outcome=draw_bernoulli,
    )


@define_design(default_n=4000, covariate_count=40)
def simulate_vaccine(n: int, rng: Generator, overlap: float = 0.2) -> NoncompliancePopulation:
    """Rare binary outcome, confounded instrument, linear logits, 12% compliers, no effect."""
    age, illness, contacts = draw_normal_covariates(rng, n, 3)
    insured = draw_indicator(rng, 0.7, n)
    risk_logit = -3.3 + 0.5 * age + 0.6 * illness + 0.3 * contacts
    return NoncompliancePopulation(
        covariates={"age": age, "illness": illness, "contacts": contacts, "insured": insured},
        propensity_score=compute_propensity_score(
            np.clip(0.3 * age + 0.2 * illness + 0.4 * insured - 0.3, -1, 1), overlap
        ),
        complier_probability=expit(-2.3 + 0.3 * age + 0.4 * insured),
        always_taker_probability=expit(-1.0 + 0.6 * illness + 0.4 * age),
        outcome_mean=lambda w, always, never: expit(risk_logit + 0.8 * always - 0.2 * never),
        draw_outcome=draw_bernoulli,
    )


@define_design(default_n=2000, covariate_count=10)
def simulate_insurance(n: int, rng: Generator) -> NoncompliancePopulation:
    """Overdispersed counts, a propensity score that depends only on household size."""
    age, health, income = draw_normal_covariates(rng, n, 3)
    household = 1 + rng.binomial(2, 0.2, n)
    log_rate = 0.3 + 0.2 * age - 0.45 * health - 0.15 * household
    return NoncompliancePopulation(
        covariates={"age": age, "health": health, "income": income, "household": household},
        propensity_score=1 - 0.6**household,
        complier_probability=expit(-1.1 - 0.5 * income),
        always_taker_probability=expit(-1.6 - 0.6 * health),
        outcome_mean=lambda w, always, never: np.exp(
            log_rate + 0.5 * w + 0.6 * always + 0.1 * never
        ),
        draw_outcome=lambda mean, rng: rng.negative_binomial(0.7, 0.7 / (0.7 + mean)),
    )


@define_design(default_n=600, covariate_count=50)
def simulate_credit(n: int, rng: Generator) -> NoncompliancePopulation:
    """Skewed outcome, randomised instrument, an effect only for established firms."""
    size, experience, market = draw_normal_covariates(rng, n, 3)
    established = draw_indicator(rng, expit(-0.3 + 0.8 * experience), n)
    log_mean = 6 + 0.5 * size + 0.25 * np.abs(market) + 0.2 * size * np.tanh(experience)
    effect = established * (0.3 + 0.5 * expit(2 * size))
    return NoncompliancePopulation(
        covariates={
            "capital": 900 * np.exp(size),
            "experience": experience,
            "market": market,
            "established": established,
        },
        propensity_score=0.5,
        complier_probability=expit(-0.9 + 0.8 * established + 0.4 * size * established),
        always_taker_probability=expit(-1.3 + 0.6 * size),
        outcome_mean=lambda w, always, never: np.exp(
            log_mean + w * effect + 0.4 * always - 0.2 * never
        ),
        draw_outcome=lambda mean, rng: draw_lognormal(mean, rng, 0.7),
    )


@define_design(default_n=200, covariate_count=10)
def simulate_therapy(n: int, rng: Generator) -> NoncompliancePopulation:
    """Heavy-tailed, heteroscedastic, linear outcome, randomised instrument, a large effect."""
    baseline, support, age = draw_normal_covariates(rng, n, 3)
    symptoms = 24 + 4 * baseline - 1.5 * support
    return NoncompliancePopulation(
        covariates={"baseline": 24 + 5 * baseline, "support": support, "age": 40 + 11 * age},
        propensity_score=0.5,
        complier_probability=expit(0.9 + 0.5 * support + 0.2 * age),
        always_taker_probability=0.25,
        outcome_mean=lambda w, always, never: (
            symptoms - w * (6 + 1.5 * baseline) + 5 * always + 2 * never
        ),
        draw_outcome=lambda mean, rng: (
            mean + 3.5 * np.exp(0.04 * (mean - 22)) * rng.standard_t(5, n)
        ),
    )


@define_design(default_n=6808, covariate_count=48)
def simulate_hard(n: int, rng: Generator) -> NoncompliancePopulation:
    """Mimic princeBART's application: 5% compliers, confounding, collinear covariates."""
    age, schooling, wealth, children = draw_normal_covariates(rng, n, 4)
    region = rng.integers(6, size=n)
    faith = rng.choice(3, n, p=[0.5, 0.4, 0.1])
    urban = draw_indicator(rng, expit(wealth - 0.4), n)
    items = {
        f"item{j + 1}": draw_indicator(rng, expit(j % 5 / 2 - 2 + wealth / 2), n) for j in range(34)
    }
    # No reference level is dropped, so each set of indicators is collinear with the intercept.
    region_indicators = {f"region{j + 1}": (region == j).astype(int) for j in range(6)}
    faith_indicators = {f"faith{j + 1}": (faith == j).astype(int) for j in range(3)}
    is_northern = region < 2
    instrument_index = (
        0.6 * schooling + 0.5 * wealth + 0.6 * urban - 0.9 * is_northern + 0.4 * items["item3"]
    )
    uptake_index = 0.8 * children - 0.3 * age**2 + 0.4 * (faith == 0) - 0.3 * items["item9"]
    outcome_index = (
        np.tanh(age) + 0.3 * schooling + 0.3 * children - 0.7 * is_northern + 0.4 * items["item5"]
    )
    return NoncompliancePopulation(
        covariates={"age": age, "schooling": schooling, "wealth": wealth, "children": children}
        | {"urban": urban, **region_indicators, **faith_indicators, **items},
        propensity_score=expit(0.26 + 1.27 * instrument_index),
        complier_probability=expit(-3.15 + 0.4 * urban - 0.2 * age),
        always_taker_probability=expit(-1.43 + 0.61 * uptake_index - 0.06 * instrument_index),
        outcome_mean=lambda w, always, never: expit(
            0.93 + 1.29 * outcome_index + w * (0.7 - 0.4 * urban) - 0.4 * always
        ),
        draw_outcome=draw_bernoulli,
    )
