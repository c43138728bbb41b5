"""The plot of a simulation study: relative MSE above coverage, in one panel per design."""

from math import ceil
from typing import Any

import numpy as np
import pandas as pd

from pstrat.results.plots import prepare_axes

_MAX_COLUMN_COUNT = 5


def plot_summary(summary: pd.DataFrame, *, baseline: str) -> Any:
    """Return axes of shape (2, n_designs). Error bars span two Monte Carlo standard errors."""
    import matplotlib.pyplot as plt

    table = summary.reset_index()
    designs = table["design"].unique()
    estimators = list(table["estimator"].unique())
    row_count = ceil(len(designs) / _MAX_COLUMN_COUNT)
    column_count = ceil(len(designs) / row_count)
    figure_size = (max(6, 1 + 2.5 * column_count), 0.5 + 4.4 * row_count)
    figure = plt.figure(figsize=figure_size, layout="constrained")
    grid = figure.add_gridspec(2 * row_count, column_count)
    axes = np.empty((2, len(designs)), dtype=object)
    metrics = [
        ("relative_mse", 1, f"MSE relative to {baseline}"),
        ("coverage", 0.95, "Coverage of 95% intervals"),
    ]
    for design_index, design in enumerate(designs):
        row, column = divmod(design_index, column_count)
        for metric_index, (metric, reference_value, axis_label) in enumerate(metrics):
            ax = axes[metric_index, design_index] = prepare_axes(
                figure.add_subplot(
                    grid[2 * row + metric_index, column], sharey=axes[metric_index, 0]
                )
            )
            handles = _plot_metric(ax, table[table["design"] == design], metric, estimators)
            ax.axhline(reference_value, color="0.6", linewidth=0.8, zorder=0)
            ax.tick_params(labelbottom=metric == "coverage")
            if column == 0:
                ax.set_ylabel(axis_label)
        axes[0, design_index].set_title(design)
    _set_log_scale(axes[0, 0])
    axes[1, 0].set_ylim(min(0.85, axes[1, 0].get_ylim()[0]), 1.02)
    figure.legend(
        handles, estimators, loc="outside upper center", ncols=2 + column_count, frameon=False
    )
    return axes


def _plot_metric(ax: Any, rows: pd.DataFrame, metric: str, estimators: list[str]) -> list[Any]:
    """Plot `metric` by scenario for each estimator, and return the legend's handles."""
    scenario_labels = [
        f"n = {n:,}" + ("" if np.isnan(overlap) else f"\noverlap {overlap:g}")
        for n, overlap in zip(rows["n"], rows["overlap"], strict=True)
    ]
    scenario_indices, labels = pd.factorize(pd.Series(scenario_labels))
    handles = []
    for index, estimator in enumerate(estimators):
        mask = (rows["estimator"] == estimator).to_numpy()
        x = scenario_indices[mask] + 0.7 * ((index + 0.5) / len(estimators) - 0.5)
        value, margin = rows.loc[mask, metric], 2 * rows.loc[mask, f"{metric}_mcse"]
        if metric == "coverage":
            limits = (value - margin).clip(lower=0), (value + margin).clip(upper=1)
        else:  # Symmetric on the log scale, so that the lower limit is positive.
            limits = value * np.exp(-margin / value), value * np.exp(margin / value)
        ax.vlines(x, *limits, color=f"C{index}")
        handles += ax.plot(x, value, "osD^vPX"[index % 7], color=f"C{index}", markersize=5)
    ax.set_xticks(range(len(labels)), labels, fontsize="small", rotation=90 * (len(labels) > 2))
    ax.set_xlim(-0.5, len(labels) - 0.5)
    return handles


def _set_log_scale(ax: Any) -> None:
    """Use a log y-axis with decimal tick labels, because tables plot with mathtext disabled."""
    from matplotlib.ticker import LogLocator, NullFormatter

    ax.set_yscale("log")
    lower, upper = ax.get_ylim()
    lower, upper = ax.set_ylim(min(lower, 0.45), max(upper, 2.2))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if upper / lower < 500 else (1,)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter(NullFormatter())
