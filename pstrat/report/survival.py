"""Tables and plots of censored times: curves with numbers at risk, quantiles and hazard ratios."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.estimands.function_means import ARM_NAMES
from pstrat.estimands.group_curves import GroupCurves
from pstrat.estimands.hazard_ratio import HazardRatio
from pstrat.estimands.survival import EventQuantiles
from pstrat.inference.engine import EstimandResult
from pstrat.report.distributions import get_contrast_labels
from pstrat.results import plots
from pstrat.results.draws import compute_central_std_error, compute_estimate_fields, describe_draws
from pstrat.results.estimate import Estimate, compute_tail_probabilities
from pstrat.results.table import Table

#: The probability within one standard deviation of a normal mean.
_ONE_SD_PROBABILITY = 0.682689
_AT_RISK_TICK_COUNT = 7


class _CurvePanel(NamedTuple):
    """One group's plot: its curves, and its numbers at risk by arm label and time."""

    title: str
    curves: pd.DataFrame
    at_risk: pd.DataFrame


def _tabulate_group(
    curves: GroupCurves, group: int, is_survival: bool, ci_prob: float
) -> pd.DataFrame:
    estimand, result = curves.estimand, curves.results[group]
    index, labels = pd.Index(estimand.times, name="time"), get_contrast_labels(estimand)[1]
    columns = ["estimate", "std_error", "lower", "upper"]
    columns += [label + suffix for label in labels for suffix in ("", "_lower", "_upper")]
    frame = pd.DataFrame(np.nan, index, columns)
    if result is not None:
        values = {name: 1 - v if is_survival else v for name, v in result.draws.items()}
        if estimand.is_ratio:
            frame[columns[:4]] = _describe_risk_ratios(result, index, ci_prob)
        else:
            frame[columns[:4]] = describe_draws(
                values["treated"] - values["control"], index, ci_prob
            ).assign(estimate=values["treated_estimate"][0] - values["control_estimate"][0])
        for name, label in zip(ARM_NAMES, labels, strict=True):
            limits = describe_draws(values[name], index, ci_prob)[["lower", "upper"]].round(12)
            frame[label] = values[f"{name}_estimate"][0]
            frame[[f"{label}_lower", f"{label}_upper"]] = limits
        frame.loc[index > curves.ends[group]] = np.nan
    frame[[f"{label}_at_risk" for label in labels]] = curves.count_at_risk(group, estimand.times).T
    return frame


def _describe_risk_ratios(result: EstimandResult, index: pd.Index, ci_prob: float) -> pd.DataFrame:
    draws = result["treated_positive"] / result["control_positive"]
    treated, control = result["treated_estimate"][0], result["control_estimate"][0]
    frame = describe_draws(draws, index, ci_prob)
    frame["estimate"] = treated / np.where(control > 0, control, np.nan)
    frame["std_error"] = compute_central_std_error(draws)
    frame["lower"] = frame["lower"].where(treated > 0, 0.0)
    return frame.where(frame["estimate"].notna(), axis=0)


def format_curves(
    curves: GroupCurves, is_survival: bool, alerts: Sequence[str], ci_prob: float
) -> Table:
    """Tabulate survival or cumulative incidence, by group if there are several."""
    estimand, groups = curves.estimand, curves.groups
    members, labels = get_contrast_labels(estimand)
    is_grouped = groups.labels.names != [None]
    frames = [
        _tabulate_group(curves, group, is_survival, ci_prob) for group in range(len(groups.labels))
    ]
    ticks = plots.build_round_grid(estimand.times[-1] or 1.0, _AT_RISK_TICK_COUNT)
    panels = [
        _CurvePanel(
            _format_group_title(groups.labels, group) if is_grouped else "",
            frame,
            pd.DataFrame(curves.count_at_risk(group, ticks), list(labels), ticks),
        )
        for group, frame in enumerate(frames)
    ]
    rows = [frame.loc[curves.table_times] for frame in frames]
    quantity = "survival" if is_survival else "cumulative incidence"
    if estimand.cause is not None:
        quantity += f" of cause {estimand.cause}"
    elif estimand.context.study.roles["cause"] is not None:
        quantity = "event-free survival"
    return Table(
        pd.concat(rows, keys=groups.labels, names=groups.labels.names) if is_grouped else rows[0],
        title=f"{quantity.capitalize()} {'of' if is_survival else 'among'} the {members}",
        draw=partial(
            _plot_curves,
            panels=panels,
            axis_labels=(estimand.context.study.roles["outcome"], quantity),
            is_survival=is_survival,
            has_steps=len(estimand.times) > 10,
        ),
        alerts=alerts,
        notes=_list_curve_notes(curves, labels),
    )


def _format_group_title(labels: pd.Index, group: int) -> str:
    key = labels[group] if labels.nlevels > 1 else [labels[group]]
    return ", ".join(f"{name}: {part}" for name, part in zip(labels.names, key, strict=True))


def _list_curve_notes(curves: GroupCurves, labels: tuple[str, str]) -> list[str]:
    notes = [f"The estimate is the {labels[0]} curve less the {labels[1]} curve."]
    if curves.estimand.is_ratio:
        notes = [
            f"The estimate is the {labels[0]} risk over the {labels[1]} risk, where that is above "
            "0. std_error is half of the 68% interval."
        ]
    if len(curves.estimand.context.design.strata) > 1:
        notes.append(
            "The numbers at risk count every row with the stratum's assignment and uptake, since "
            "its own members are not identified."
        )
    if short_count := np.sum(curves.ends < curves.table_times.max()):
        notes.append(f"{short_count} group(s) have no estimate beyond their own follow-up.")
    if empty_count := curves.results.count(None):
        notes.append(f"{empty_count} group(s) have no estimate: one arm has no time there.")
    warnings = (text for result in curves.results if result for text in result.warnings)
    return [*notes, *dict.fromkeys(warnings)]


def _plot_curves(
    table: Table,
    ax: Any = None,
    *,
    panels: list[_CurvePanel],
    axis_labels: tuple[str, str],
    is_survival: bool,
    has_steps: bool,
) -> Any:
    axes = _create_panel_axes(ax, len(panels))
    labels = tuple(panels[0].at_risk.index)
    top = 1.0
    if not is_survival:
        uppers = pd.concat([p.curves[[f"{label}_upper" for label in labels]] for p in panels])
        top = min(1.1 * uppers.max(axis=None), 1.0) or 1.0
    for panel_ax, panel in zip(axes, panels, strict=True):
        supported_curves = panel.curves.dropna(subset=labels[0])
        plots.plot_arm_curves(supported_curves, panel_ax, labels, steps=has_steps)
        end = panel.curves.index[-1] or 1.0
        panel_ax.set(xlabel=axis_labels[0], ylabel=axis_labels[1], ylim=(0, 1.02 * top))
        panel_ax.set(xticks=panel.at_risk.columns, xlim=(-0.04 * end, 1.04 * end))
        panel_ax.set_title(panel.title, loc="left", fontsize="medium")
        _annotate_at_risk(panel_ax, panel.at_risk)
    return axes[0] if len(axes) == 1 else axes


def _create_panel_axes(ax: Any, panel_count: int) -> np.ndarray:
    if panel_count == 1:
        return np.array([plots.prepare_axes(ax, height=4.4)])
    if ax is not None:
        raise ValueError(f"ax= is for a plot with one panel, but this has {panel_count} groups.")
    import matplotlib.pyplot as plt

    row_count = (panel_count + 1) // 2
    figure = plt.figure(figsize=(10, 4 * row_count), layout="constrained")
    return np.array([figure.add_subplot(row_count, 2, k + 1) for k in range(panel_count)])


def _annotate_at_risk(ax: Any, at_risk: pd.DataFrame) -> None:
    """Write a row of counts for each arm below the axis label."""

    def write_cell(text: str, x: float, line: int, is_label: bool, color: str = "k") -> None:
        ax.annotate(
            text,
            (x, 0),
            (-8 * is_label, -42 - 12 * line),
            xycoords=("axes fraction" if is_label else "data", "axes fraction"),
            textcoords="offset points",
            ha="right" if is_label else "center",
            color=color,
            fontsize="small",
            annotation_clip=False,
        )

    write_cell("at risk", 0, 0, True)
    for arm, (label, counts) in enumerate(at_risk.iterrows()):
        write_cell(label.replace("_", " "), 0, arm + 1, True, f"C{arm}")
        for time, count in counts.items():
            write_cell(f"{count:,}", time, arm + 1, False, f"C{arm}")


def _compute_open_interval(
    treated: np.ndarray, control: np.ndarray, end: float, ci_prob: float
) -> list[np.ndarray]:
    """Return limits of `treated - control`, in which infinity stands for any time after `end`."""
    extremes = np.minimum(treated, end) - control, treated - np.minimum(control, end)
    return [
        np.quantile(draws, level, axis=0, method="nearest")
        for draws, level in zip(extremes, compute_tail_probabilities(ci_prob), strict=True)
    ]


def _mask_infinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def format_event_quantiles(
    estimand: EventQuantiles, result: EstimandResult, alerts: Sequence[str], ci_prob: float
) -> Table:
    members, labels = get_contrast_labels(estimand)
    end, cause = estimand.grid.thresholds[-1], estimand.incidence.cause
    estimates = [_mask_infinite(result[f"{name}_estimate"][0]) for name in ARM_NAMES]
    draws = result["treated"], result["control"]
    lower, upper = _compute_open_interval(*draws, end, _ONE_SD_PROBABILITY)
    columns = {
        "estimate": estimates[0] - estimates[1],
        "std_error": _mask_infinite(upper - lower) / 2,
    }
    columns["lower"], columns["upper"] = _compute_open_interval(*draws, end, ci_prob)
    notes = ["Each row compares the two distributions, not one person's two outcomes."]
    if cause is not None:
        notes.append(f"A quantile is the time at which cause {cause} reaches that incidence.")
    for label, estimate, arm_draws in zip(labels, estimates, draws, strict=True):
        limits = _compute_open_interval(arm_draws, np.zeros(1), end, ci_prob)
        columns |= {label: estimate, f"{label}_lower": limits[0], f"{label}_upper": limits[1]}
        if (unreached := estimand.levels[np.isnan(estimate)]).size:
            notes.append(
                f"The {label} quantile is not reached by the end of follow-up, {end:.6g}, at "
                f"level {', '.join(f'{level:g}' for level in unreached)}."
            )
    return Table(
        pd.DataFrame(columns, pd.Index(estimand.levels, name="quantile")),
        title=f"Effects on the quantiles of the {members}",
        draw=_plot_event_quantiles,
        alerts=alerts,
        notes=notes,
    )


def _plot_event_quantiles(table: Table, ax: Any = None) -> Any:
    reached = table[table["estimate"].notna()]
    finite = reached[["estimate", "lower", "upper"]].where(np.isfinite)
    # An open interval is drawn beyond the axis, whose limits are those of the finite values.
    limits = np.fmin(finite.min(axis=None), 0), np.fmax(finite.max(axis=None), 0)
    margin = 0.1 * (limits[1] - limits[0]) or 1.0
    clipped = reached.clip(limits[0] - 2 * margin, limits[1] + 2 * margin)
    ax = plots.plot_vertical_intervals(clipped, ax, label="difference between the two quantiles")
    for level in table.index[table["estimate"].isna()]:
        ax.annotate("not reached", (level, 0), ha="center", va="center", rotation=90, color="0.4")
    ax.set(xlim=(0, 1), ylim=(limits[0] - margin, limits[1] + margin))
    return ax


def format_hazard_ratio(
    estimand: HazardRatio, result: EstimandResult, notes: Sequence[str]
) -> Estimate:
    members, _ = get_contrast_labels(estimand)
    name = "Hazard ratio" if estimand.cause is None else f"Hazard ratio of cause {estimand.cause}"
    period = f" up to {estimand.end:.6g}" if estimand.has_horizon else ""
    return Estimate(
        estimate=result["estimate"].item(),
        std_error=compute_central_std_error(result["ratio"]).item(),
        draws=compute_estimate_fields(result["ratio"])["draws"],
        n_obs=estimand.context.study.n_obs,
        estimand=f"{name} among the {members}{period}",
        method="posterior",
        notes=tuple(notes),
    )
