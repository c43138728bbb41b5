"""Readers of bounds and of sensitivity analyses."""

import numpy as np

import pstrat as ps

from . import estimands
from .conditions import (
    INSTRUMENT_DESIGNS,
    LATENT_REFUSAL,
    has_complete_outcomes,
    has_exclusion,
    has_intermediate,
    runs_cross_fitting,
)
from .records import build_record, read_row
from .registry import Refusal, define_output
from .study import summarize_replicates

ENDS = ("lower", "upper")
DEFIER_SHARE, ODDS_RATIOS = 0.04, (0.5, 4.0)
BOUND_OPTIONS = ({}, {"monotonicity": False}, {"dominance": True})


def compute_bound_expectations(study, **options):
    """For each end: its name, the plain bound's expectation, and the tightened bound's range.

    A tightened bound lies between the plain one and the sharp one given the covariates.
    """
    plain = estimands.compute_trimming_bounds(study.population, **options)[:, 0]
    sharp = estimands.compute_trimming_bounds(study.population, by_cell=True, **options)[:, 0]
    replicates = estimands.compute_trimming_bounds(study.reference, **options)
    for k, end in enumerate(ENDS):
        yield end, summarize_replicates(plain[k], replicates[k]), (plain[k], sharp[k])


def _read_end(label, bounds, end, expectation, truth_range=None):
    numbers = getattr(bounds, end), getattr(bounds, f"{end}_std_error")
    return build_record(f"{label}{end}", *numbers, None, expectation, truth_range)


def _read_trimming_bounds(study, bounds, **options):
    label = "".join(f"{name}={value}, " for name, value in options.items())
    for end, expectation, truth_range in compute_bound_expectations(study, **options):
        yield _read_end(label, bounds, end, expectation, truth_range)
        yield _read_end(f"{label}plain ", bounds.plain, end, expectation)


def _read_instrument_bounds(study, bounds):
    for k, end in enumerate(ENDS):
        expectation = study.compute_expectation(estimands.compute_instrument_bound, k)
        yield _read_end("", bounds, end, expectation)


def _has_instrument_bounds(study):
    return study.axes.design in INSTRUMENT_DESIGNS and study.model.has_binary_outcome


@define_output("bounds: trimming", "Fit.bounds", has_intermediate)
def read_fit_trimming_bounds(study):
    for options in BOUND_OPTIONS:
        yield from _read_trimming_bounds(study, study.call_fit("bounds", **options), **options)


@define_output(
    "bounds: instrument",
    "Fit.bounds",
    has_exclusion,
    [Refusal(lambda study: not _has_instrument_bounds(study), "binary"), LATENT_REFUSAL],
)
def read_fit_instrument_bounds(study):
    return _read_instrument_bounds(study, study.fit.bounds())


@define_output(
    "ps.bounds: trimming",
    "ps.bounds",
    lambda s: has_intermediate(s) and s.axes.missingness == "none" and runs_cross_fitting(s),
)
def read_standalone_trimming_bounds(study):
    return _read_trimming_bounds(study, ps.bounds(study.data, **study.comparator_arguments))


@define_output(
    "ps.bounds: instrument",
    "ps.bounds",
    lambda study: _has_instrument_bounds(study) and has_complete_outcomes(study),
)
def read_standalone_instrument_bounds(study):
    return _read_instrument_bounds(study, ps.bounds(study.data, **study.comparator_arguments))


def _expect_violation(study, **violation):
    formula = estimands.compute_violated_effect
    return study.compute_expectation(formula, study.primary_stratum, **violation)


@define_output(
    "sensitivity: direct_effect",
    "Fit.sensitivity",
    refusals=[Refusal(lambda study: not has_exclusion(study), "direct_effect")],
)
def read_direct_effect_sensitivity(study):
    # Its sign moves the effect towards zero, so that the result is a possible effect.
    sign = np.sign(estimands.compute_effect(study.population, study.primary_stratum)[0])
    size = 0.1 * sign * study.outcome_sd
    row = study.fit.sensitivity(direct_effect=[size]).iloc[0]
    yield read_row("0.1 sd", row, _expect_violation(study, direct_effect=size))


@define_output(
    "sensitivity: defiers", "Fit.sensitivity", lambda study: study.axes.design == "two_sided"
)
def read_defier_sensitivity(study):
    effect = 0.5 * study.outcome_sd
    row = study.fit.sensitivity(defier_share=[DEFIER_SHARE], defier_effect=effect).iloc[0]
    expectation = _expect_violation(study, defier_share=DEFIER_SHARE, defier_effect=effect)
    yield read_row(f"share {DEFIER_SHARE}", row, expectation)


@define_output(
    "sensitivity: outcome_gap", "Fit.sensitivity", refusals=[Refusal(has_exclusion, "outcome_gap")]
)
def read_outcome_gap_sensitivity(study):
    gap, stratum = 0.5 * study.outcome_sd, study.primary_stratum
    row = study.fit.sensitivity(outcome_gap=[gap]).iloc[0]
    expectation = study.compute_expectation(estimands.compute_effect, stratum)
    truth = expectation.truth + gap * estimands.compute_gap_slope(study.population, stratum)
    yield read_row("0.5 sd", row, expectation._replace(truth=truth))


def _compute_always_probability(people, odds_ratio):
    """Solve for P(the event in both arms), by bisection on the odds ratio of the 2 x 2 table."""
    control, treated = people.uptake_probability
    lower, upper = np.maximum(control + treated - 1, 0), np.minimum(control, treated)
    for _ in range(25):
        both = (lower + upper) / 2
        neither = 1 - control - treated + both
        is_too_large = both * neither > odds_ratio * (control - both) * (treated - both)
        lower, upper = np.where(is_too_large, lower, both), np.where(is_too_large, both, upper)
    return both


@define_output(
    "sensitivity: odds_ratio",
    "Fit.sensitivity",
    refusals=[Refusal(lambda study: not has_intermediate(study), "intermediate")],
)
def read_odds_ratio_sensitivity(study):
    """An odds ratio changes only the covariates of "always", so its members are reweighted."""
    for odds_ratio, row in study.fit.sensitivity(odds_ratio=ODDS_RATIOS).iterrows():

        def compute_weight(people, odds_ratio=odds_ratio):
            probability = _compute_always_probability(people, odds_ratio)
            return probability / people.uptake_probability.min(axis=0)

        formula = estimands.compute_effect, study.primary_stratum, compute_weight
        yield read_row(f"odds ratio {odds_ratio}", row, study.compute_expectation(*formula))


@define_output(
    "bounds: prespecified",
    "Fit.bounds",
    lambda study: has_intermediate(study) and not study.model.has_varying_direction,
)
def read_prespecified_bounds(study):
    direction = "decreasing" if study.model.lowers_event else "increasing"
    return _read_trimming_bounds(study, study.fit.bounds(monotonicity=direction))


@define_output("sensitivity: bounds", "Fit.sensitivity", has_intermediate)
def read_bound_sensitivity(study):
    """The table has no standard errors, so each is inferred from a one-sided 95% margin."""
    row = study.fit.sensitivity(defier_share=[DEFIER_SHARE]).iloc[0]
    expectations = compute_bound_expectations(study, defier_share=DEFIER_SHARE)
    for end, expectation, truth_range in expectations:
        bound = row[f"{end}_bound"]
        std_error = abs(row[end] - bound) / 1.644854
        yield build_record(end, bound, std_error, None, expectation, truth_range)
