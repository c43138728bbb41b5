"""Readers of whole distributions: quantiles, categories, survival, doses and inequalities."""

from itertools import pairwise

import numpy as np

from . import estimands
from .conditions import (
    DOSE_REFUSAL,
    INSTRUMENT_REFUSAL,
    LATENT_REFUSAL,
    TIME_REFUSAL,
    has_dose,
    has_intermediate,
    has_times,
    is_linear_iv_consistent,
    runs_slow_outputs,
)
from .effect_outputs import expect_effect
from .records import read_interval, read_row
from .registry import Refusal, define_output
from .simulator import HORIZON, MAX_DOSE
from .tables import ORDINAL_LABELS

QUANTILE_LEVELS = (0.25, 0.5, 0.75)
SURVIVAL_TIMES = (3.2, 8.2)
SHORT_HORIZON = 7.0


def read_sides(study, label, row, formula, resolution=0.0, **options):
    """The difference in a row, and its treated and control columns."""
    stratum = study.primary_stratum
    expectation = study.compute_expectation(formula, stratum, **options)
    yield read_row(label, row, expectation, resolution=resolution)
    for side, arm in enumerate(("treated", "control")):
        expectation = study.compute_expectation(formula, stratum, side, **options)
        numbers = row[arm], row[f"{arm}_lower"], row[f"{arm}_upper"]
        yield read_interval(f"{label}, {arm}", *numbers, expectation, resolution=resolution)


def _compute_true_quantiles(study, level):
    population, stratum = study.population, study.primary_stratum
    return [estimands.compute_quantile(population, stratum, k, level=level)[0] for k in (0, 1)]


@define_output(
    "quantiles",
    "Fit.quantiles",
    lambda study: not study.model.has_binary_outcome,
    [DOSE_REFUSAL, LATENT_REFUSAL],
)
def read_quantiles(study):
    levels = QUANTILE_LEVELS
    if has_times(study) and not has_dose(study):
        # A quantile near the oracle's horizon has no reference standard error.
        levels = [0.1, 0.25, 0.5]
        levels = [p for p in levels if max(_compute_true_quantiles(study, p)) < 0.7 * HORIZON]
    resolution = study.model.outcome_resolution
    for level, row in study.fit.quantiles(levels).iterrows():
        formula = estimands.compute_quantile
        yield from read_sides(study, f"level {level}", row, formula, resolution, level=level)


def read_outcome_values(study, index):
    """The numeric outcome behind each row label of `Fit.distribution`."""
    if study.axes.outcome == "ordinal":
        return np.array([ORDINAL_LABELS.index(label) for label in index])
    return np.array([float(label) for label in index])


@define_output("distribution", "Fit.distribution", refusals=[DOSE_REFUSAL, LATENT_REFUSAL])
def read_distribution(study):
    table = study.call_fit("distribution")
    values = read_outcome_values(study, table.index)
    is_cumulative = table["treated"].sum() > 1.5
    if is_cumulative:
        medians = _compute_true_quantiles(study, 0.5)
        thresholds = np.mean(_compute_true_quantiles(study, 0.25)), np.mean(medians)
        distances = np.abs(values[:, None] - thresholds)
        distances[has_times(study) & (values >= HORIZON)] = np.inf
        indices = np.unique(distances.argmin(axis=0))
    else:
        indices = [1] if study.model.has_binary_outcome else [0, 2]
    compare = np.less_equal if is_cumulative else np.equal
    for index in indices:
        yield from read_sides(
            study,
            f"y {'<=' if is_cumulative else '=='} {values[index]:.4g}",
            table.iloc[index],
            estimands.compute_mean,
            outcome_function=lambda outcome, value=values[index]: compare(outcome, value),
        )


@define_output("survival", "Fit.survival", refusals=[TIME_REFUSAL, DOSE_REFUSAL, LATENT_REFUSAL])
def read_survival(study):
    for time, row in study.fit.survival(SURVIVAL_TIMES).iterrows():
        yield from read_sides(
            study,
            f"time {time}",
            row,
            estimands.compute_mean,
            outcome_function=lambda outcome, time=time: outcome > time,
        )


@define_output("restricted_mean", "Fit.restricted_mean", refusals=[TIME_REFUSAL, LATENT_REFUSAL])
def read_restricted_mean(study):
    row = study.call_fit("restricted_mean", SHORT_HORIZON).iloc[0]
    expectation = expect_effect(study, outcome_function=lambda y: np.minimum(y, SHORT_HORIZON))
    yield read_row(f"horizon {SHORT_HORIZON}", row, expectation)


@define_output(
    "dose_weights", "Fit.dose_weights", refusals=[Refusal(lambda s: not has_dose(s), "dose")]
)
def read_dose_weights(study):
    table = study.fit.dose_weights()
    for dose in range(1, MAX_DOSE + 1):
        label = f"{dose - 1} to {dose}"
        expectation = study.compute_expectation(estimands.compute_dose_weight, dose)
        yield read_row(label, table.loc[label], expectation)


@define_output(
    "inequalities",
    "Fit.inequalities",
    # Without exclusion the differences between the arms are not masses of compliers.
    lambda study: study.axes.design != "principal_ignorability",
    [
        Refusal(has_intermediate, "instrument"),
        LATENT_REFUSAL,
        Refusal(lambda study: has_dose(study) or study.model.arm_count > 2, "binary|dose|arms"),
    ],
)
def read_inequalities(study):
    table = study.fit.inequalities(bins=4)
    for side, treatment in enumerate(("treated", "untreated")):
        rows = table.loc[treatment]
        ranges = [[float(end) for end in str(label).split(" to ")] for label in rows.index]
        # The labels are rounded, so an edge is taken midway between two adjacent ranges.
        edges = [-np.inf, *((a[-1] + b[0]) / 2 for a, b in pairwise(ranges)), np.inf]
        for (low, high), (label, row) in zip(pairwise(edges), rows.iterrows(), strict=True):
            expectation = study.compute_expectation(
                estimands.compute_outcome_mass,
                study.primary_stratum,
                side,
                lambda outcome, low=low, high=high: (low < outcome) & (outcome <= high),
            )
            yield read_row(f"{treatment}, {label}", row, expectation)


@define_output(
    "instrument_strength", "Fit.instrument_strength", runs_slow_outputs, [INSTRUMENT_REFUSAL]
)
def read_instrument_strength(study):
    keys = {study.builder.get_stratum_name(key): key for key in study.model.strata}
    for label, row in study.fit.instrument_strength().iterrows():
        if label.startswith("first stage (linear)") and not is_linear_iv_consistent(study):
            continue
        _, _, name = label.partition("), ")
        stratum = study.model.strata[keys[name]] if name else study.primary_stratum
        formula = estimands.compute_share, stratum
        if study.model.has_noncompliers:
            formula = (lambda source: source.get_exposures(1).compute_total(),)
        yield read_row(label, row, study.compute_expectation(*formula))
