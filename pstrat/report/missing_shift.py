"""The table and plots of the sensitivity to missingness at random."""

from functools import partial
from typing import Any

import numpy as np

from pstrat.diagnostics.missing_shift import MissingShiftSensitivity
from pstrat.results import plots
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table


def format_missing_shift(
    analysis: MissingShiftSensitivity, alerts: tuple[str, ...], ci_prob: float
) -> Table:
    varied_arms = [arm for arm, shifts in analysis.shifts.items() if len(shifts) > 1]
    primary_arm = (varied_arms or list(analysis.shifts))[0]
    quantity = "probability of 1" if analysis.is_binary else "mean"
    shares = analysis.missing_shares
    definition = (
        f"A shift is added to the {quantity} that missingness at random gives a missing "
        f"{analysis.outcome_name!r}, in the {' and the '.join(analysis.shifts)} arm. "
        f"{shares['treated']:.1%} are missing in the treated arm, and {shares['control']:.1%} in "
        "the control arm."
    )
    draw = partial(_plot_curve, arm=primary_arm, margin=analysis.margin)
    if len(varied_arms) > 1:
        draw = partial(_plot_regions, margin=analysis.margin)
    table = Table(
        describe_draws(analysis.draws, analysis.index, ci_prob),
        title="Sensitivity of the effect to the missing outcomes",
        draw=draw,
        alerts=alerts,
        notes=[*(_describe_tipping_point(analysis, arm, ci_prob) for arm in shares), definition],
    )
    table.attrs["tipping_point"] = analysis.tipping_points[primary_arm]
    table.attrs["tipping_points"] = dict(analysis.tipping_points)
    return table


def _format_margin(margin: float) -> str:
    return f"the margin {margin:g}" if margin else "zero"


def _describe_tipping_point(analysis: MissingShiftSensitivity, arm: str, ci_prob: float) -> str:
    point, margin = analysis.tipping_points[arm], _format_margin(analysis.margin)
    condition = "".join(
        f", with the {other} arm's at {shift:g}"
        for other, shift in analysis.fixed_shifts.items()
        if other != arm and shift
    )
    if point is None:
        return (
            f"No tipping point in the {arm} arm{condition}: no possible shift changes whether the "
            f"interval includes {margin}."
        )
    change = "stops including" if analysis.includes_margin[arm] else "first includes"
    return (
        f"Tipping point in the {arm} arm: the {100 * ci_prob:g}% interval {change} {margin} at a "
        f"shift of {point:.4g}{condition}."
    )


def _label_shift(arm: str) -> str:
    return f"shift of the {arm} arm's missing outcomes"


def _plot_curve(table: Table, ax: Any = None, *, arm: str, margin: float) -> Any:
    level = f"{arm}_shift" if table.index.nlevels > 1 else 0
    curve = table.set_axis(table.index.get_level_values(level)).sort_index()
    ax = plots.plot_interval_band(curve, ax, label="effect", reference=margin)
    point = table.attrs["tipping_point"]
    if point is not None and curve.index.min() <= point <= curve.index.max():
        label = f"tipping point against {_format_margin(margin)}, {point:.3g}"
        ax.axvline(point, color="k", linestyle="--", label=label)
        plots.add_legend_above(ax)
    ax.set_xlabel(_label_shift(arm))
    return ax


def _plot_regions(table: Table, ax: Any = None, *, margin: float) -> Any:
    """Plot contours of the estimate, and shade where the interval excludes the margin."""
    from matplotlib.patches import Patch

    ax = plots.prepare_axes(ax, height=4.6)
    rows = table[~table.index.duplicated()].reset_index()
    estimates, lower, upper = (
        rows.pivot(index="control_shift", columns="treated_shift", values=column)
        for column in ("estimate", "lower", "upper")
    )
    axes, handles = (estimates.columns, estimates.index), []
    regions = (("above", lower - margin, "C0", ""), ("below", margin - upper, "C1", ".."))
    for side, excess, color, hatch in regions:
        if (excess > 0).any(axis=None):
            ax.contourf(*axes, excess, [0, np.inf], colors=color, alpha=0.25, hatches=[hatch])
            label = f"interval {side} {_format_margin(margin)}"
            handles.append(Patch(facecolor=color, alpha=0.25, hatch=hatch, label=label))
    contours = ax.contour(*axes, estimates, colors="0.3", linewidths=0.8, linestyles="-")
    # A minus sign that is aligned with its contour cannot be told from the line.
    for text in ax.clabel(contours, fmt="%g"):
        text.set(rotation=0, bbox={"facecolor": "white", "linewidth": 0, "pad": 1})
    handles += ax.plot([], [], color="0.3", linewidth=0.8, label="estimate")
    if all(values.min() <= 0 <= values.max() for values in axes):
        handles += ax.plot(0, 0, "ko", label="no shift", clip_on=False)
    ax.legend(handles=handles, frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
    ax.set(xlabel=_label_shift("treated"), ylabel=_label_shift("control"))
    return ax
