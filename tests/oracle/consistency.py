"""Pairs of outputs that describe one quantity, and so must agree."""

from typing import NamedTuple

import numpy as np

from .comparator_outputs import has_results_table
from .conditions import has_dose, has_exclusion, has_intermediate, has_times, runs_slow_outputs
from .distribution_outputs import SHORT_HORIZON, read_outcome_values
from .effect_outputs import GROUPS
from .registry import describe_exception
from .simulator import HORIZON

#: Tolerances, in standard errors of the primary effect.
ROUNDING_TOLERANCE = 0.005
#: The midpoint rule on `GRID_STEP`, applied to step functions.
QUADRATURE_TOLERANCE, GRID_STEP = 0.05, 0.1
#: The largest systematic difference between two Monte Carlo estimates of one quantity.
MAX_SHIFT = 0.1
COLUMNS = ["estimate", "std_error", "lower", "upper"]


def compute_monte_carlo_tolerance(effective_draw_count):
    """`MAX_SHIFT`, plus three standard deviations of the difference of two independent means."""
    return MAX_SHIFT + 3 * np.sqrt(2 / effective_draw_count)


class Comparison(NamedTuple):
    label: str
    actual: float
    expected: float
    tolerance: float = ROUNDING_TOLERANCE


def _compare_rows(label, actual, expected, columns=COLUMNS):
    for column in columns:
        yield Comparison(f"{label}, {column}", actual[column], expected[column])


def compare_primary_effects(study):
    late = study.fit.late
    expected = dict(zip(COLUMNS, (late.estimate, late.std_error, *late.interval()), strict=True))
    summary = study.call_fit("summary")
    violation = "direct_effect" if has_exclusion(study) else "outcome_gap"
    rows = {
        "effect()": study.call_fit("effect").iloc[0],
        "summary()": summary.drop(["lower bound", "upper bound"], errors="ignore").iloc[0],
        f"sensitivity({violation}=0)": study.fit.sensitivity(**{violation: [0]}).iloc[0],
    }
    if runs_slow_outputs(study):
        rows["compare()"] = study.call_fit("compare").loc["Posterior"]
    if study.axes.design == "two_sided":
        rows["sensitivity(defier_share=0)"] = study.fit.sensitivity(defier_share=[0]).iloc[0]
    if study.axes.missingness in ("at_random", "auxiliary"):
        rows["sensitivity(missing_shift=0)"] = study.fit.sensitivity(missing_shift=[0]).iloc[0]
    if has_times(study):
        rows["restricted_mean()"] = study.fit.restricted_mean(HORIZON).iloc[0]
    for label, row in rows.items():
        yield from _compare_rows(f"{label} against late", row, expected)


def compare_stratum_effects(study):
    summary = study.call_fit("summary")
    for key in set(study.model.effect_strata) - {study.primary_key}:
        name = study.builder.get_stratum_name(key)
        labels = [f"effect in {name}", f"effect in {name!r}", f"effect of {name}"]
        if study.model.has_varying_direction and not summary.index.isin(labels).any():
            continue  # The summary omits the effect in the stratum of the minority's direction.
        expected = summary.loc[summary.index.isin(labels)].iloc[0]
        actual = study.call_fit("effect", stratum=name).iloc[0]
        yield from _compare_rows(f"effect(stratum={key}) against summary()", actual, expected)


def compare_means(study):
    if not has_dose(study):
        estimates = study.call_fit("summary")["estimate"]
        treated, control = (
            estimates[estimates.index.str.endswith(f", {arm}")].item()
            for arm in ("treated", "control")
        )
        yield Comparison("treated - control mean", treated - control, study.fit.late.estimate)


def compare_distribution(study):
    if has_dose(study) or not (study.model.has_binary_outcome or study.axes.outcome == "ordinal"):
        return
    table = study.call_fit("distribution")
    shift = read_outcome_values(study, table.index) @ table["estimate"]
    yield Comparison("mean of distribution()", shift, study.fit.late.estimate)
    if study.model.has_binary_outcome:
        expected = study.call_fit("effect").iloc[0]
        yield from _compare_rows("distribution()", table.iloc[1], expected, COLUMNS[1:])


def compare_survival(study):
    if has_times(study) and not has_dose(study):
        times = np.arange(GRID_STEP / 2, HORIZON, GRID_STEP)
        differences = study.fit.survival(times)["estimate"].to_numpy()
        for horizon in (SHORT_HORIZON, HORIZON):
            area = GRID_STEP * differences[times < horizon].sum()
            mean = study.call_fit("restricted_mean", horizon)["estimate"].item()
            yield Comparison(f"survival() area to {horizon:g}", area, mean, QUADRATURE_TOLERANCE)


def compare_bounds(study):
    if not has_intermediate(study):
        return
    bounds, summary = study.call_fit("bounds"), study.call_fit("summary")
    columns = ["lower_bound", "upper_bound", "lower", "upper"]
    expected = dict(zip(columns, (bounds.lower, bounds.upper, *bounds.interval()), strict=True))
    row = study.fit.sensitivity(defier_share=[0]).iloc[0]
    yield from _compare_rows("sensitivity(defier_share=0) against bounds()", row, expected, columns)
    for end in ("lower", "upper"):
        actual = summary.loc[f"{end} bound", "estimate"]
        yield Comparison(f"summary() against bounds(), {end}", actual, getattr(bounds, end))


def compare_subgroups(study):
    group_name = study.builder.columns["group"]
    effects = study.call_fit("effect", group_name)["estimate"]
    contrasts = study.call_fit("effect", group_name, contrasts=True)["estimate"]
    expected = effects["north"] - effects["east"]
    yield Comparison("contrast of subgroups", contrasts["north minus east"], expected)
    if study.model.arm_count == 2:
        profile = study.call_fit("profile", intervals=True)["estimate"]
        shares = [profile[f"{group_name}[{label}]", study.primary_key] for label in GROUPS]
        average = np.dot(shares, effects[list(GROUPS)])
        yield Comparison("average of subgroups", average, study.fit.late.estimate, MAX_SHIFT)


def compare_results_table(study):
    if has_results_table(study):
        actual = study.results_table["posterior"].item()
        tolerance = compute_monte_carlo_tolerance(study.draw_count)
        yield Comparison("results_table against late", actual, study.fit.late.estimate, tolerance)


#: Each check, with the kinds of output whose expected refusal makes it inapplicable.
CHECKS = {
    compare_primary_effects: (),
    compare_stratum_effects: (),
    compare_means: (),
    compare_distribution: ("distribution",),
    compare_survival: ("survival", "restricted_mean"),
    compare_bounds: (),
    compare_subgroups: (),
    compare_results_table: (),
}


def list_inconsistencies(study, refused_kinds=()):
    """By label, a message for each comparison that exceeds its tolerance or raises."""
    messages = {}
    for check, required_kinds in CHECKS.items():
        if any(kind in refused_kinds for kind in required_kinds):
            continue
        try:
            comparisons = list(check(study))
        except Exception as error:
            messages[check.__name__] = describe_exception(error)
            continue
        for label, actual, expected, tolerance in comparisons:
            distance = abs(actual - expected) / study.fit.late.std_error
            if not distance <= tolerance:
                messages[label] = (
                    f"{actual:.5g} against {expected:.5g}: {distance:.3f} standard errors apart, "
                    f"with a tolerance of {tolerance:.3f}"
                )
    return messages
