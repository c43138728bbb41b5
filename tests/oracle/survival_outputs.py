"""Readers of censored times: ratios, subgroups, competing risks and the linear comparators."""

from functools import lru_cache

import numpy as np

import pstrat as ps

from . import estimands
from .conditions import (
    DOSE_REFUSAL,
    LATENT_REFUSAL,
    TIME_REFUSAL,
    has_binary_instrument,
    has_dose,
    has_times,
    is_linear_iv_consistent,
    is_selected,
    is_wald_consistent,
)
from .distribution_outputs import SHORT_HORIZON, SURVIVAL_TIMES, read_sides
from .effect_outputs import expect_effect
from .records import NORMAL_QUANTILE, build_record, read_estimate, read_row
from .registry import define_output
from .simulator import HORIZON
from .tables import GROUP_LABELS

REFUSALS = [TIME_REFUSAL, DOSE_REFUSAL, LATENT_REFUSAL]
#: Between the multiples of 0.5 at which times may be tied.
HAZARD_GRID = np.arange(0.05, SHORT_HORIZON + 0.1, 0.1).clip(max=SHORT_HORIZON)


def has_curves(study):
    return has_times(study) and not has_dose(study)


def assign_causes(times):
    """A third of the events have cause 2. As a function of the time, it needs no more draws."""
    return 1 + (np.floor(2 * np.nan_to_num(times)) % 3 == 1)


def _read_log_ratio(label, estimate, lower, upper, expectation):
    estimate, lower, upper = np.log([estimate, lower, upper])
    std_error = (upper - lower) / (2 * NORMAL_QUANTILE)
    return build_record(label, estimate, std_error, (lower, upper), expectation)


def compute_log_risk_ratio(source, stratum, time):
    treated, control = (
        estimands.compute_mean(source, stratum, side, outcome_function=lambda y: y <= time)
        for side in (0, 1)
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.log(treated / control)


def compute_log_hazard_ratio(source, stratum, cause=None):
    """Bisect Cox's score, with each bin's events spread evenly over the bin."""
    events, exits = [], []
    for arm in stratum.compared_arms:
        measure = source.get_outcomes(stratum, arm)
        bins, weights = np.searchsorted(HAZARD_GRID, measure.outcome), measure.weights
        weights = weights / weights.sum(axis=1, keepdims=True)
        is_counted = cause is None or assign_causes(measure.outcome) == cause
        for sums, values in ((events, weights * is_counted), (exits, weights)):
            sums.append([np.bincount(bins, row, len(HAZARD_GRID) + 1)[:-1] for row in values])
    events, exits = np.array(events)[..., None], np.array(exits)[..., None]
    at_risk = (1 - exits.cumsum(axis=2) + exits * np.linspace(0.05, 0.95, 10)).clip(1e-9)
    log_ratios = np.zeros((events.shape[1], 1, 1))
    for step in 4 / 2 ** np.arange(20):
        shares = 1 / (1 + np.exp(-log_ratios) * at_risk[1] / at_risk[0])
        score = np.sum(events[0] - events.sum(axis=0) * shares, axis=(1, 2), keepdims=True)
        log_ratios += step * np.sign(score)
    return log_ratios.ravel()


def _read_hazard_ratio(study, fit, cause=None):
    result = fit.estimate_hazard_ratio(SHORT_HORIZON)
    expectation = study.compute_expectation(compute_log_hazard_ratio, study.primary_stratum, cause)
    return _read_log_ratio("log hazard ratio", result.estimate, *result.interval(), expectation)


@define_output("hazard_ratio", "Fit.estimate_hazard_ratio", refusals=REFUSALS)
def read_hazard_ratio(study):
    yield _read_hazard_ratio(study, study.fit)


@define_output("incidence", "Fit.estimate_cumulative_incidence", refusals=REFUSALS)
def read_incidence(study):
    time = SURVIVAL_TIMES[0]
    row = study.fit.estimate_cumulative_incidence(time).iloc[0]
    yield from read_sides(
        study, f"time {time}", row, estimands.compute_mean, outcome_function=lambda y: y <= time
    )


@define_output("survival: ratio", "Fit.survival", has_curves)
def read_risk_ratio(study):
    time = SURVIVAL_TIMES[1]
    row = study.fit.survival(time, scale="ratio").iloc[0]
    expectation = study.compute_expectation(compute_log_risk_ratio, study.primary_stratum, time)
    yield _read_log_ratio(f"time {time}", *row[["estimate", "lower", "upper"]], expectation)


@define_output("survival: subgroups", "Fit.survival", has_curves)
def read_subgroup_survival(study):
    time = SURVIVAL_TIMES[1]
    table = study.fit.survival(time, by=study.builder.columns["group"])
    for code, label in enumerate(GROUP_LABELS):
        expectation = expect_effect(
            study,
            weight=lambda people, code=code: people.group == code,
            outcome_function=lambda y: y > time,
        )
        yield read_row(label, table.loc[label, time], expectation)


@define_output("restricted_mean: strata", "Fit.restricted_mean", has_curves)
def read_stratum_restricted_means(study):
    for key in sorted(set(study.model.effect_strata) - {study.primary_key}):
        table = study.fit.restricted_mean(
            SHORT_HORIZON, stratum=study.builder.get_stratum_name(key)
        )
        expectation = study.compute_expectation(
            estimands.compute_effect,
            study.model.strata[key],
            outcome_function=lambda y: np.minimum(y, SHORT_HORIZON),
        )
        yield read_row(key, table.iloc[0], expectation)


def has_competing_fit(study):
    return has_curves(study) and is_selected(study, 0, 2)


@lru_cache(maxsize=1)
def fit_competing_risks(study):
    data = study.data
    data = data.assign(event=data["event"] * assign_causes(data[study.builder.columns["outcome"]]))
    return ps.Model(data, **study.model_arguments, cause=1).fit(**study.fit_options)


def compute_time_lost(times, horizon, cause):
    return (assign_causes(times) == cause) * (horizon - times).clip(0)


@define_output("competing risks: time lost", "Fit.restricted_mean", has_competing_fit)
def read_time_lost(study):
    fit = fit_competing_risks(study)
    expectation = expect_effect(study, outcome_function=lambda y: compute_time_lost(y, HORIZON, 1))
    yield read_estimate("cause 1", fit.late, expectation)
    expectation = expect_effect(
        study, outcome_function=lambda y: compute_time_lost(y, SHORT_HORIZON, 2)
    )
    yield read_row("cause 2", fit.restricted_mean(SHORT_HORIZON, cause=2).iloc[0], expectation)


@define_output("competing risks: incidence", "Fit.estimate_cumulative_incidence", has_competing_fit)
def read_cause_incidences(study):
    time = SURVIVAL_TIMES[1]
    for cause in (1, 2):
        yield from read_sides(
            study,
            f"cause {cause}",
            fit_competing_risks(study).estimate_cumulative_incidence(time, cause).iloc[0],
            estimands.compute_mean,
            outcome_function=lambda y, cause=cause: (y <= time) & (assign_causes(y) == cause),
        )


@define_output("competing risks: hazard ratio", "Fit.estimate_hazard_ratio", has_competing_fit)
def read_cause_hazard_ratio(study):
    yield _read_hazard_ratio(study, fit_competing_risks(study), cause=1)


def _define_comparator(name, condition, **overrides):
    def read_records(study):
        result = getattr(ps, name)(study.data, **study.comparator_arguments | overrides)
        is_itt = name == "itt"
        expected = (
            study.compute_expectation(estimands.compute_itt) if is_itt else expect_effect(study)
        )
        yield read_estimate(name, result, expected)

    def is_valid(study):
        is_complete = has_times(study) and study.axes.missingness == "none"
        return is_complete and has_binary_instrument(study) and condition(study)

    return define_output(f"ps.{name}: censored", f"ps.{name}", is_valid)(read_records)


read_tsls = _define_comparator("tsls", is_linear_iv_consistent)
# Without the treatment or the covariates, dependent censoring is informative.
read_itt = _define_comparator(
    "itt", lambda study: is_linear_iv_consistent(study) and not study.model.has_dependent_censoring
)
read_wald = _define_comparator(
    "wald",
    lambda study: is_wald_consistent(study) and not study.model.has_dependent_censoring,
    covariates=(),
)
