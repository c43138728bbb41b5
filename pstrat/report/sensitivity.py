"""Tables of sensitivity analyses."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pstrat.diagnostics.sensitivity import BoundsSensitivity, EffectSensitivity
from pstrat.results import plots
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table


def format_sensitivity(analysis: EffectSensitivity | BoundsSensitivity, ci_prob: float) -> Table:
    if isinstance(analysis, BoundsSensitivity):
        table = _format_bounds(analysis, ci_prob)
    else:
        table = _format_effect(analysis, ci_prob)
    table.attrs["tipping_point"] = analysis.tipping_point
    return table


def _format_effect(analysis: EffectSensitivity, ci_prob: float) -> Table:
    verdict = "No tipping point: no such violation changes whether the interval holds zero."
    if analysis.tipping_point is not None:
        change = "stops including" if analysis.includes_zero else "first includes"
        verdict = (
            f"Tipping point: the {100 * ci_prob:g}% interval {change} zero at "
            f"{analysis.parameter_name} = {analysis.tipping_point:.4g}."
        )
    xlabel, ylabel = analysis.axis_labels
    is_odds_ratio = analysis.parameter_name == "odds_ratio"
    plot_curve = _plot_odds_ratio_curve if is_odds_ratio else plot_sensitivity_curve
    return Table(
        describe_draws(
            analysis.draws, pd.Index(analysis.sizes, name=analysis.parameter_name), ci_prob
        ),
        title=analysis.title,
        draw=partial(plot_curve, xlabel=xlabel, ylabel=ylabel),
        notes=[verdict, *analysis.notes],
    )


def _format_bounds(analysis: BoundsSensitivity, ci_prob: float) -> Table:
    interval, stratum = f"{100 * ci_prob:g}% interval", analysis.excluded_stratum
    if analysis.tipping_point is None:
        verdict = f"No share that the data allow brings zero into the {interval}."
    elif analysis.tipping_point:
        share = analysis.tipping_point
        verdict = f"Tipping point: the {interval} holds zero from a share of {share:.3g}."
    else:
        verdict = (
            f"The {interval} holds zero even under monotonicity, so there is no tipping point."
        )
    rows = [(bounds.lower, bounds.upper, *bounds.interval(ci_prob)) for bounds in analysis.bounds]
    columns = ["lower_bound", "upper_bound", "lower", "upper"]
    return Table(
        pd.DataFrame(rows, pd.Index(analysis.sizes, name="defier_share"), columns),
        title="Sensitivity of the bounds on the effect in 'always' to monotonicity",
        draw=partial(_plot_bounds, xlabel=f"share of {stratum}"),
        notes=[
            f"The share is that of {stratum}, whom monotonicity rules out; "
            f"at most {analysis.max_share:.3g}.",
            verdict,
        ],
    )


def plot_sensitivity_curve(table: Table, ax: Any = None, *, xlabel: str, ylabel: str) -> Any:
    """Plot an effect along the size of a violation, and mark the tipping point."""
    ax = plots.plot_interval_band(table.sort_index(), ax, label=ylabel)
    if _mark_tipping_point(table, ax):
        plots.add_legend_above(ax)
    ax.set_xlabel(xlabel)
    return ax


def _plot_odds_ratio_curve(table: Table, ax: Any = None, *, xlabel: str, ylabel: str) -> Any:
    """Plot the finite odds ratios on a log scale, and the effect under monotonicity as a line."""
    ax, is_finite = plots.prepare_axes(ax), np.isfinite(table.index)
    if is_finite.any():
        plots.plot_interval_band(table[is_finite].sort_index(), ax, label=ylabel)
    for estimate in table["estimate"][~is_finite][:1]:
        ax.axhline(estimate, color="C1", linestyle=":", label="under monotonicity")
    if _mark_tipping_point(table[is_finite], ax) or not is_finite.all():
        plots.add_legend_above(ax)
    ax.set(xlabel=xlabel, xscale="log")
    # The default labels of a log axis are mathtext, which these plots do not parse.
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(lambda value, _: "")
    return ax


def _plot_bounds(table: Table, ax: Any = None, *, xlabel: str) -> Any:
    ax, rows = plots.prepare_axes(ax), table.sort_index()
    for label, suffix, alpha in (("interval", "", 0.2), ("bounds", "_bound", 0.6)):
        lower, upper = rows[f"lower{suffix}"], rows[f"upper{suffix}"]
        ax.fill_between(rows.index, lower, upper, alpha=alpha, label=label, color="C0", linewidth=0)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.set(xlabel=xlabel, ylabel="effect")
    _mark_tipping_point(table, ax)
    plots.add_legend_above(ax)
    return ax


def _mark_tipping_point(table: Table, ax: Any) -> bool:
    """Draw the tipping point if it is in the plotted range, and return whether it is."""
    point = table.attrs["tipping_point"]
    is_visible = bool(point) and table.index.min() <= point <= table.index.max()
    if is_visible:
        ax.axvline(point, color="k", linestyle="--", label=f"tipping point, {point:.3g}")
    return is_visible
