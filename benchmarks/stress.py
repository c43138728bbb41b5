"""Stress-test designs for the default model, used by stress_coverage.py and the tests.

A design takes a random generator and a multiplier of its default size. It returns every row's
potential treatments and outcomes, so any true value is an average over one large sample.

REGRESSION designs reproduce known failures of an uncorrected posterior. Defaults may be tuned on
those and on TUNING. HELD_OUT is reserved for evaluation.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit


@dataclass
class StressSample:
    """One sample from a design, with both potential outcomes.

    Attributes
    ----------
    covariates : DataFrame of shape (n, n_covariates)
        The observed covariates.
    z : ndarray of shape (n,)
        The instrument.
    stratum : ndarray of shape (n,)
        0 for a never-taker, 1 for a complier and 2 for an always-taker.
    y0, y1 : ndarray of shape (n,)
        The potential outcomes.
    conditional_effect : float or ndarray of shape (n,)
        The compliers' average effect at each row's covariates.
    subgroup_rule : str or None
        What defines two subgroups: a 0/1 covariate ("old") or a threshold ("x0>0").
    target_mask : ndarray of shape (n,) or None
        The rows in the target population of a transported effect.
    roles : dict
        Additional keyword arguments for the estimators.
    extra_columns : dict
        Additional observed columns. The key "y" replaces the outcome.
    weight : float or ndarray of shape (n,)
        The sampling weights.
    """

    covariates: pd.DataFrame
    z: np.ndarray
    stratum: np.ndarray
    y0: np.ndarray
    y1: np.ndarray
    conditional_effect: np.ndarray | float
    subgroup_rule: str | None = None
    target_mask: np.ndarray | None = None
    roles: dict = field(default_factory=dict)
    extra_columns: dict = field(default_factory=dict)
    weight: np.ndarray | float = 1.0

    @property
    def w(self):
        """The treatment received."""
        return np.where(self.stratum == 1, self.z, self.stratum == 2).astype(int)

    def build_observed_data(self):
        """Return the observed data and the roles of their columns."""
        y = np.where(self.w, self.y1, self.y0)
        columns = {"y": y, "w": self.w, "z": self.z.astype(int)} | self.extra_columns
        roles = dict(outcome="y", treatment="w", instrument="z", covariates=list(self.covariates))
        return self.covariates.assign(**columns), roles | self.roles


def draw_strata(rng, n, complier_share, always_taker_share):
    u = rng.random(n)
    return np.where(u < complier_share, 1, np.where(u < complier_share + always_taker_share, 2, 0))


def assign_threshold_strata(resistance, threshold, instrument_effect):
    """Return the strata of the model W(z) = 1[resistance < threshold + z * instrument_effect]."""
    return 1 * (resistance < threshold) + 1 * (resistance < threshold + instrument_effect)


def build_covariate_frame(x, **named_columns):
    return pd.DataFrame(x).add_prefix("x").assign(**named_columns)


def draw_bernoulli(rng, probability, n):
    return rng.random(n) < probability


def draw_binary_outcomes(rng, control_probability, treated_probability):
    """Draw both potential outcomes from one uniform variable per row."""
    u = rng.random(len(control_probability))
    return 1.0 * (u < control_probability), 1.0 * (u < treated_probability)


def simulate_subgroup(rng, scale=1):
    """A 20% subgroup has no effect among its compliers, but has one among its always-takers."""
    n = 3000 * scale
    x = rng.normal(size=(n, 5))
    minority = draw_bernoulli(rng, 0.2, n)
    stratum = draw_strata(rng, n, 0.4, 0.45)
    y0 = x[:, 0] + np.sin(2 * x[:, 1]) + rng.normal(size=n)
    y1 = y0 + 0.6 * ~(minority & (stratum == 1))
    covariates = build_covariate_frame(x, minority=1 * minority)
    return StressSample(
        covariates=covariates,
        z=draw_bernoulli(rng, 0.5, n),
        stratum=stratum,
        y0=y0,
        y1=y1,
        conditional_effect=0.6 * ~minority,
        subgroup_rule="minority",
        target_mask=minority,
    )


def simulate_rare_large_effect(rng, scale=1):
    """2% of the rows have an effect of ten standard deviations."""
    n = 3000 * scale
    x, y0 = rng.random((n, 2)), rng.normal(size=n)
    upper_tail = x[:, 0] > 0.98
    z, stratum = draw_bernoulli(rng, 0.5, n), draw_strata(rng, n, 0.7, 0.1)
    return StressSample(
        covariates=build_covariate_frame(x),
        z=z,
        stratum=stratum,
        y0=y0,
        y1=y0 + 10 * upper_tail,
        conditional_effect=10.0 * upper_tail,
        subgroup_rule="x0>0.98",
        target_mask=upper_tail,
    )


def simulate_rare_purchases(rng, scale=1):
    """The outcome is 99.7% zeros, except for treated rows in the top decile of x0."""
    n = 10_000 * scale
    x, amount = rng.uniform(0, 100, (n, 1)), rng.gamma(20, 50, n)
    upper_tail = x[:, 0] > 90
    y0, y1 = (
        amount * purchased
        for purchased in draw_binary_outcomes(rng, np.full(n, 0.003), 0.003 + 0.25 * upper_tail)
    )
    target_mask = (x[:, 0] > 60) & (x[:, 0] < 88)
    return StressSample(
        covariates=build_covariate_frame(x),
        z=draw_bernoulli(rng, 0.5, n),
        stratum=draw_strata(rng, n, 0.7, 0),
        y0=y0,
        y1=y1,
        conditional_effect=250.0 * upper_tail,
        subgroup_rule="x0>90",
        target_mask=target_mask,
    )


def simulate_unequal_spread(rng, scale=1):
    """20% of the rows have five times the standard deviation, and most of the compliers."""
    n = 2000 * scale
    large = draw_bernoulli(rng, 0.2, n)
    stratum = draw_strata(rng, n, np.where(large, 0.8, 0.05), 0)
    y0 = np.where(large, 5, 1) * rng.normal(size=n)
    return StressSample(
        covariates=pd.DataFrame({"large": 1 * large}),
        z=draw_bernoulli(rng, 0.5, n),
        stratum=stratum,
        y0=y0,
        y1=y0 + 1,
        conditional_effect=1.0,
        subgroup_rule="large",
        target_mask=large,
    )


def simulate_small_lotteries(rng, scale=1):
    """Blocks of four have one or three rows assigned, which confounds the instrument."""
    group_count = 300 * scale
    lottery, assigned_count = np.repeat(np.arange(group_count), 4), rng.choice([1, 3], group_count)
    z = (rng.random((group_count, 4)).argsort(axis=1) < assigned_count[:, None]).ravel()
    block_intercept = 0.75 * assigned_count - 1.5 + 0.3 * rng.normal(size=group_count)
    y0 = block_intercept[lottery] + rng.normal(size=len(z))
    covariates = pd.DataFrame({"lottery": pd.Categorical(lottery)})
    return StressSample(
        covariates, z, draw_strata(rng, len(z), 0.6, 0.15), y0, y0 + 1, conditional_effect=1.0
    )


def simulate_clustered_lotteries(rng, scale=1):
    """The design `small_lotteries`, with each block declared as a cluster."""
    sample = simulate_small_lotteries(rng, scale)
    sample.roles = {"cluster": "lottery"}
    return sample


def simulate_clustered_uptake(rng, scale=1):
    """Forty clusters have complier shares that are uniform on [0, 1]."""
    clinic = np.repeat(np.arange(40 * scale), 100)
    n = len(clinic)
    stratum, y0 = draw_strata(rng, n, rng.random(40 * scale)[clinic], 0), 0.5 * rng.normal(size=n)
    options = dict(roles={"cluster": "clinic"}, extra_columns={"clinic": clinic})
    return StressSample(
        covariates=pd.DataFrame(index=range(n)),
        z=draw_bernoulli(rng, 0.5, n),
        stratum=stratum,
        y0=y0,
        y1=y0 + 2,
        conditional_effect=2.0,
        **options,
    )


def simulate_many_weak_confounders(rng, scale=1):
    """Sixty covariates are each a weak linear confounder."""
    n = 1000 * scale
    x, resistance = rng.normal(size=(n, 60)), rng.normal(size=n)
    index = x.sum(axis=1) / np.sqrt(60)
    y0 = 1.5 * index - 0.5 * resistance + rng.normal(size=n)
    stratum = assign_threshold_strata(resistance, -0.6, 1.2)
    return StressSample(
        covariates=build_covariate_frame(x),
        z=draw_bernoulli(rng, expit(index), n),
        stratum=stratum,
        y0=y0,
        y1=y0 + 0.5,
        conditional_effect=0.5,
        subgroup_rule="x0>0",
        target_mask=x[:, 1] > 0,
    )


def simulate_strong_selection(rng, scale=1):
    """There are 8% compliers and no effect, with strong selection on the outcome."""
    n = 3000 * scale
    x, resistance = rng.normal(size=(n, 6)), rng.normal(size=n)
    y0 = 0.5 * x[:, 0] - 0.9 * resistance + 0.45 * rng.normal(size=n)
    stratum = assign_threshold_strata(resistance, 0.8 * x[:, 1] - 0.1, 0.27)
    return StressSample(
        covariates=build_covariate_frame(x),
        z=draw_bernoulli(rng, expit(0.5 * x[:, 0]), n),
        stratum=stratum,
        y0=y0,
        y1=y0,
        conditional_effect=0.0,
        subgroup_rule="x2>0",
        target_mask=x[:, 0] > -0.5,
    )


def simulate_curved_confounding(rng, scale=1):
    """The confounder is an interaction plus a cosine, so linear adjustment fails."""
    n = 4000 * scale
    x = rng.normal(size=(n, 12))
    confounder = np.sign(x[:, 0]) * x[:, 1].clip(-1, 1) + 0.7 * np.cos(2 * x[:, 2])
    y0, stratum = confounder + rng.normal(size=n), draw_strata(rng, n, 0.6, 0.15)
    return StressSample(
        covariates=build_covariate_frame(x),
        z=draw_bernoulli(rng, expit(confounder), n),
        stratum=stratum,
        y0=y0,
        y1=y0 + 0.5,
        conditional_effect=0.5,
        subgroup_rule="x0>0",
        target_mask=x[:, 1] > 0,
    )


def apply_censoring(sample, censoring_time, horizon):
    """Restrict the potential event times to `horizon`, and censor the observed time."""
    event_time = np.where(sample.w, sample.y1, sample.y0)
    sample.y0, sample.y1 = np.minimum(sample.y0, horizon), np.minimum(sample.y1, horizon)
    sample.extra_columns |= {
        "y": np.minimum(event_time, censoring_time),
        "event": event_time <= censoring_time,
    }
    sample.roles |= {"event": "event", "horizon": horizon}
    return sample


def simulate_cure_fraction(rng, scale=1):
    """Half of the rows never have the event, which misspecifies every parametric family."""
    n = 1000 * scale
    event_time = np.where(draw_bernoulli(rng, 0.5, n), np.inf, 2 * rng.weibull(1.5, n))
    sample = StressSample(
        covariates=pd.DataFrame(index=range(n)),
        z=draw_bernoulli(rng, 0.5, n),
        stratum=draw_strata(rng, n, 0.6, 0.15),
        y0=event_time,
        y1=event_time,
        conditional_effect=0.0,
    )
    return apply_censoring(sample, rng.uniform(6, 14, n), 10)


def simulate_harmed_minority(rng, scale=1):
    """A binary outcome has a negative effect in a sixth of the rows, and positive elsewhere."""
    n = 2500 * scale
    x, frail = rng.normal(size=(n, 4)), draw_bernoulli(rng, 1 / 6, n)
    stratum, baseline = draw_strata(rng, n, expit(0.3 * x[:, 1]), 0.2), 0.8 * x[:, 0] - 0.3
    effect_logit = np.where(frail, -0.5, 0.7)
    y0, y1 = draw_binary_outcomes(
        rng, expit(baseline + (stratum == 2)), expit(baseline + (stratum == 2) + effect_logit)
    )
    effect = expit(baseline + effect_logit) - expit(baseline)
    return StressSample(
        covariates=build_covariate_frame(x, frail=1 * frail),
        z=draw_bernoulli(rng, 0.5, n),
        stratum=stratum,
        y0=y0,
        y1=y1,
        conditional_effect=effect,
        subgroup_rule="frail",
        target_mask=x[:, 0] > 0.5,
    )


def simulate_cluster_trial(rng, scale=1):
    """Thirty unequal clusters are randomised, with a cluster covariate and a binary outcome."""
    group_count = 30 * scale
    village = np.repeat(np.arange(group_count), rng.integers(20, 100, group_count))
    n = len(village)
    wealth, random_intercept, compliance_intercept = rng.normal(size=(3, group_count))[:, village]
    z = (rng.permutation(group_count) < group_count // 2)[village]
    woman = draw_bernoulli(rng, 0.5, n)
    age = rng.normal(size=n)
    baseline, effect_logit = 0.5 * wealth + 0.6 * random_intercept + 0.5 * age, 0.3 + 0.5 * woman
    y0, y1 = draw_binary_outcomes(rng, expit(baseline), expit(baseline + effect_logit))
    covariates = pd.DataFrame({"wealth": wealth, "age": age, "woman": 1 * woman})
    stratum = draw_strata(rng, n, expit(0.5 + 0.7 * compliance_intercept), 0)
    options = dict(roles={"cluster": "village"}, extra_columns={"village": village})
    return StressSample(
        covariates, z, stratum, y0, y1, conditional_effect=y1 - y0, subgroup_rule="woman", **options
    )


def simulate_informative_weights(rng, scale=1):
    """The sampling weights depend on an unobserved effect modifier."""
    n = 2000 * scale
    x, unobserved, urban = rng.normal(size=(n, 3)), rng.normal(size=n), draw_bernoulli(rng, 0.4, n)
    weight, y0 = np.exp(0.7 * unobserved), x[:, 0] + 0.5 * unobserved + rng.normal(size=n)
    y1 = y0 + 0.5 + 0.8 * unobserved + 0.4 * urban
    covariates = build_covariate_frame(x, urban=1 * urban)
    z, stratum = draw_bernoulli(rng, 0.5, n), draw_strata(rng, n, 0.5, 0.2)
    options = dict(roles={"weights": "weight"}, extra_columns={"weight": weight}, weight=weight)
    return StressSample(
        covariates,
        z,
        stratum,
        y0,
        y1,
        conditional_effect=y1 - y0,
        subgroup_rule="urban",
        target_mask=x[:, 0] > 0,
        **options,
    )


def simulate_heavy_tails(rng, scale=1):
    """The outcome is lognormal with sigma 1.2, and the instrument is confounded."""
    n = 3000 * scale
    x = rng.normal(size=(n, 5))
    old = draw_bernoulli(rng, 0.3, n)
    stratum = draw_strata(rng, n, 0.55, 0.15)
    baseline = np.exp(0.6 * x[:, 0] + 0.5 * old)
    y0 = baseline * np.where(stratum == 2, 1.6, 1) * rng.lognormal(-0.72, 1.2, n)
    z = draw_bernoulli(rng, expit(0.6 * x[:, 0]), n)
    return StressSample(
        covariates=build_covariate_frame(x, old=1 * old),
        z=z,
        stratum=stratum,
        y0=y0,
        y1=1.4 * y0,
        conditional_effect=0.4 * baseline,
        subgroup_rule="old",
        target_mask=x[:, 1] > 0,
    )


def simulate_patchy_uptake(rng, scale=1):
    """Compliance and the effect share an interaction, and always-takers have high outcomes."""
    n = 2500 * scale
    x = rng.normal(size=(n, 6))
    high_compliance = (x[:, 0] > 0) == (x[:, 1] > 0)
    stratum = draw_strata(rng, n, np.where(high_compliance, 0.65, 0.15), 0.3)
    y0 = np.abs(x[:, 2]) + 1.5 * (stratum == 2) - 0.7 * (stratum == 0) + rng.normal(size=n)
    effect = 0.2 + 0.6 * high_compliance
    z = draw_bernoulli(rng, expit(0.8 * np.abs(x[:, 2]) - 0.6), n)
    return StressSample(
        build_covariate_frame(x),
        z,
        stratum,
        y0,
        y0 + effect,
        conditional_effect=effect,
        subgroup_rule="x0>0",
        target_mask=x[:, 3] > 0,
    )


def simulate_missing_outcomes(rng, scale=1):
    """A third of the outcomes are missing at random, given the treatment and x0 squared."""
    n = 2000 * scale
    x, young = rng.normal(size=(n, 4)), draw_bernoulli(rng, 0.4, n)
    y0, effect = x[:, 0] ** 2 + x[:, 1] + rng.normal(size=n), 0.4 + 0.5 * young
    covariates, y1 = build_covariate_frame(x, young=1 * young), y0 + effect
    z, stratum = draw_bernoulli(rng, 0.5, n), draw_strata(rng, n, 0.55, 0.15)
    sample = StressSample(
        covariates,
        z,
        stratum,
        y0,
        y1,
        conditional_effect=effect,
        subgroup_rule="young",
        target_mask=x[:, 1] > 0,
        roles={"missing": "model"},
    )
    is_missing = draw_bernoulli(
        rng, expit(np.minimum(x[:, 0] ** 2, 2.5) * (1.1 - sample.w) - 1.2), n
    )
    sample.extra_columns = {"y": np.where(is_missing, np.nan, np.where(sample.w, sample.y1, y0))}
    return sample


def simulate_rare_events(rng, scale=1):
    """A binary outcome has a prevalence of about 2%, and the instrument is confounded."""
    n = 5000 * scale
    x = rng.normal(size=(n, 8))
    smoker = draw_bernoulli(rng, 0.3, n)
    stratum = draw_strata(rng, n, 0.5, 0.15)
    baseline = -4.2 + 0.7 * x[:, 0] + 0.8 * smoker
    y0, y1 = draw_binary_outcomes(
        rng, expit(baseline + 0.5 * (stratum == 0)), expit(baseline - 0.7)
    )
    z = draw_bernoulli(rng, expit(0.5 * x[:, 0] + 0.4 * smoker), n)
    effect = expit(baseline - 0.7) - expit(baseline)
    return StressSample(
        covariates=build_covariate_frame(x, smoker=1 * smoker),
        z=z,
        stratum=stratum,
        y0=y0,
        y1=y1,
        conditional_effect=effect,
        subgroup_rule="smoker",
        target_mask=x[:, 0] > 0,
    )


def simulate_matched_pairs(rng, scale=1):
    """One row per pair is assigned, with a binary outcome and random intercepts and effects."""
    group_count = 400 * scale
    pair, n = np.repeat(np.arange(group_count), 2), 2 * group_count
    z = np.tile([True, False], group_count)
    baseline, effect_logit = rng.normal(size=(2, group_count))[:, pair]
    x, woman = rng.normal(size=(n, 2)), draw_bernoulli(rng, 0.5, n)
    baseline = 1.5 * baseline + 0.5 * x[:, 0]
    y0, y1 = draw_binary_outcomes(
        rng, expit(baseline), expit(baseline + 0.3 + effect_logit + 0.6 * woman)
    )
    options = dict(roles={"blocks": "pair"}, extra_columns={"pair": pair})
    covariates, stratum = build_covariate_frame(x, woman=1 * woman), draw_strata(rng, n, 0.65, 0.1)
    return StressSample(
        covariates,
        z,
        stratum,
        y0,
        y1,
        conditional_effect=y1 - y0,
        subgroup_rule="woman",
        target_mask=x[:, 0] > 0,
        **options,
    )


def simulate_poor_overlap(rng, scale=1):
    """The effect is largest where the propensity score is closest to 1."""
    n = 2000 * scale
    x = rng.uniform(-1, 1, (n, 4))
    y0 = np.sin(3 * x[:, 0]) + x[:, 1] + rng.normal(size=n)
    effect = 0.3 + 1.5 * np.maximum(x[:, 0], 0) ** 2
    z = draw_bernoulli(rng, expit(3.3 * x[:, 0]), n)
    return StressSample(
        covariates=build_covariate_frame(x),
        z=z,
        stratum=draw_strata(rng, n, 0.6, 0.15),
        y0=y0,
        y1=y0 + effect,
        conditional_effect=effect,
        subgroup_rule="x0>0",
        target_mask=x[:, 0] > -0.3,
    )


def simulate_tiny_trial(rng, scale=1):
    """There are 120 rows, ten covariates and a skewed outcome."""
    n = 120 * scale
    x = rng.normal(size=(n, 9))
    woman = draw_bernoulli(rng, 0.5, n)
    stratum = draw_strata(rng, n, 0.7, 0.05)
    y0, effect = x[:, 0] + 0.5 * x[:, 1] - (stratum == 0) + rng.gamma(2, 0.7, n), 0.3 + 0.8 * woman
    return StressSample(
        covariates=build_covariate_frame(x, woman=1 * woman),
        z=draw_bernoulli(rng, 0.5, n),
        stratum=stratum,
        y0=y0,
        y1=y0 + effect,
        conditional_effect=effect,
        subgroup_rule="woman",
        target_mask=x[:, 0] > 0,
    )


def simulate_unequal_schools(rng, scale=1):
    """Counts in sixty clusters of 6 to 80 rows, whose propensity scores and effects covary."""
    group_count = 60 * scale
    school = np.repeat(
        np.arange(group_count), np.round(np.exp(rng.uniform(1.8, 4.4, group_count))).astype(int)
    )
    n = len(school)
    offer_intercept, random_intercept = rng.normal(size=(2, group_count))[:, school]
    x, girl = rng.normal(size=(n, 2)), draw_bernoulli(rng, 0.5, n)
    rate = np.exp(0.8 + 0.3 * offer_intercept + 0.2 * random_intercept + 0.3 * x[:, 0])
    log_rate_ratio = 0.25 + 0.1 * offer_intercept + 0.15 * girl
    y0, y1 = rng.poisson(rate), rng.poisson(rate * np.exp(log_rate_ratio))
    covariates = build_covariate_frame(x, girl=1 * girl, school=pd.Categorical(school))
    z = draw_bernoulli(rng, expit(0.6 * offer_intercept + 0.4 * x[:, 0]), n)
    stratum = draw_strata(rng, n, 0.6, 0.1)
    return StressSample(
        covariates=covariates,
        z=z,
        stratum=stratum,
        y0=y0,
        y1=y1,
        conditional_effect=rate * np.expm1(log_rate_ratio),
        subgroup_rule="girl",
        roles={"cluster": "school"},
    )


def simulate_crossing_hazards(rng, scale=1):
    """The hazards of the two arms cross, and censoring depends on a prognostic covariate."""
    n = 1500 * scale
    x = rng.normal(size=(n, 3))
    old = draw_bernoulli(rng, 0.4, n)
    stratum = draw_strata(rng, n, 0.6, 0.1)
    time_scale = np.exp(-0.6 * x[:, 0] - 0.4 * old - 0.4 * (stratum == 0))
    cumulative_hazard = rng.standard_exponential(n)
    covariates, z = build_covariate_frame(x, old=1 * old), draw_bernoulli(rng, 0.5, n)
    y0 = 4 * time_scale * cumulative_hazard ** (1 / 2)
    y1 = 6 * time_scale * cumulative_hazard ** (1 / 0.8)
    sample = apply_censoring(
        StressSample(
            covariates,
            z,
            stratum,
            y0,
            y1,
            conditional_effect=0.0,
            subgroup_rule="old",
            target_mask=x[:, 1] > 0,
        ),
        rng.exponential(12 * np.exp(-0.6 * x[:, 0])),
        5,
    )
    is_complier = sample.stratum == 1
    sample.conditional_effect = np.where(is_complier, sample.y1 - sample.y0, 0) / is_complier.mean()
    return sample


REGRESSION = (
    simulate_subgroup,
    simulate_rare_large_effect,
    simulate_rare_purchases,
    simulate_unequal_spread,
    simulate_small_lotteries,
    simulate_clustered_lotteries,
    simulate_clustered_uptake,
    simulate_many_weak_confounders,
    simulate_strong_selection,
    simulate_curved_confounding,
    simulate_cure_fraction,
)
TUNING = (
    simulate_harmed_minority,
    simulate_cluster_trial,
    simulate_informative_weights,
    simulate_heavy_tails,
    simulate_patchy_uptake,
    simulate_missing_outcomes,
)
HELD_OUT = (
    simulate_rare_events,
    simulate_matched_pairs,
    simulate_poor_overlap,
    simulate_tiny_trial,
    simulate_unequal_schools,
    simulate_crossing_hazards,
)
# The index of a design in DESIGNS is part of its seed, so add new designs at the end.
DESIGNS = {
    design.__name__.removeprefix("simulate_"): design
    for design in (*REGRESSION, *TUNING, *HELD_OUT)
}
