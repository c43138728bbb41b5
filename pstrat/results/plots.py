"""The matplotlib plots that result tables share. Each `ax=None` creates a new figure."""

from collections.abc import Mapping
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

#: In characters: a wrapped row label, and a legend above Axes that have such labels.
_LABEL_WIDTH, _LEGEND_WIDTH = 42, 60
#: In inches.
_LINE_HEIGHT = 0.17
#: Series differ in these styles as well as in colour, so that a plot is legible in greyscale.
MARKERS, LINE_STYLES, HATCHES = "osD^v<>", ("-", "--", ":", "-."), ("", "////", "....", "xxxx")


def prepare_axes(ax: Any, height: float = 3.6) -> Any:
    """Return `ax`, or the Axes of a new figure of `height` inches, without two spines."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(7, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_index_key(key: Any) -> str:
    """Format an index key, or a MultiIndex tuple, as one line of text."""
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def format_row_labels(table: pd.DataFrame) -> list[str]:
    """Format each index key of `table` as a tick label."""
    return [format_index_key(key) for key in table.index]


def _wrap_row_labels(table: pd.DataFrame) -> list[str]:
    return [fill(text, _LABEL_WIDTH) for text in format_row_labels(table)]


def compute_rows_height(table: pd.DataFrame, row_height: float) -> float:
    """Return the rows' height in inches: `row_height` each, or what the longest label needs."""
    line_count = 1 + max(text.count("\n") for text in _wrap_row_labels(table))
    return max(row_height, 0.08 + _LINE_HEIGHT * line_count) * len(table)


def prepare_row_axes(
    table: pd.DataFrame, ax: Any, *, margin: float, row_height: float
) -> tuple[Any, np.ndarray]:
    """Return Axes with a wrapped label for each row, and the rows' vertical positions.

    A new figure's height is `margin` inches, plus that of `compute_rows_height`.
    """
    ax = prepare_axes(ax, margin + compute_rows_height(table, row_height))
    positions = -np.arange(len(table))
    ax.set_yticks(positions, _wrap_row_labels(table))
    ax.set_ylim(0.4 - len(table), 0.6)
    return ax, positions


def plot_intervals(
    table: pd.DataFrame, ax: Any = None, *, label: str = "", reference: float | None = 0.0
) -> Any:
    """Plot a point at `estimate` and a horizontal line from `lower` to `upper`, for each row."""
    ax, positions = prepare_row_axes(table, ax, margin=1.3, row_height=0.3)
    ax.hlines(positions, table["lower"], table["upper"], color="C0", linewidth=2)
    ax.plot(table["estimate"], positions, "o", color="C0")
    if reference is not None:
        ax.axvline(reference, color="0.6", linewidth=0.8, zorder=0)
    level_names = ", ".join(str(name) for name in table.index.names if name is not None)
    ax.set(xlabel=label, ylabel=level_names)
    return ax


def plot_grouped_intervals(
    series: Mapping[str, pd.DataFrame], ax: Any = None, *, label: str
) -> Any:
    """Plot the intervals of several tables that share an index, grouped by row."""
    first_table = next(iter(series.values()))
    row_height = 0.12 + 0.1 * len(series)
    ax, positions = prepare_row_axes(first_table, ax, margin=1.5, row_height=row_height)
    for series_index, (name, table) in enumerate(series.items()):
        shifted_positions = positions - 0.6 / len(series) * (series_index - (len(series) - 1) / 2)
        style = {
            "color": f"C{series_index}",
            "markersize": 5,
            "markerfacecolor": "white" if series_index % 2 else f"C{series_index}",
        }
        ax.hlines(shifted_positions, table["lower"], table["upper"], color=f"C{series_index}")
        ax.plot(
            table["estimate"],
            shifted_positions,
            MARKERS[series_index % len(MARKERS)],
            label=name,
            **style,
        )
    ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
    ax.set_xlabel(label)
    add_legend_above(ax)
    return ax


def _plot_curve_with_band(
    ax: Any, estimates: pd.Series, lower: pd.Series, upper: pd.Series, **line_options: Any
) -> None:
    """Plot a line in a shaded band. A single point gets a vertical line in place of the band."""
    if len(estimates) == 1:
        ax.vlines(estimates.index, lower, upper, color=line_options["color"], linewidth=2)
    ax.fill_between(
        estimates.index,
        lower,
        upper,
        color=line_options["color"],
        alpha=0.25,
        linewidth=0,
        step="post" if "drawstyle" in line_options else None,
    )
    ax.plot(estimates.index, estimates, marker="o" if len(estimates) <= 10 else "", **line_options)


def build_round_grid(stop: float, max_steps: int) -> np.ndarray:
    """Return a grid from 0 to at most `stop`, with a round step and at most `max_steps` steps."""
    exponent = int(np.floor(np.log10(stop / max_steps)))
    step = next(base for base in (1, 2, 2.5, 5, 10) if base * 10.0**exponent * max_steps >= stop)
    n_steps = int(stop / (step * 10.0**exponent))
    return np.array(
        [min(float(f"{index * step}e{exponent}"), stop) for index in range(n_steps + 1)]
    )


def plot_interval_band(
    table: pd.DataFrame, ax: Any = None, *, label: str = "", reference: float = 0.0
) -> Any:
    """Plot `estimate` against the index, shaded from `lower` to `upper`."""
    ax = prepare_axes(ax)
    _plot_curve_with_band(ax, table["estimate"], table["lower"], table["upper"], color="C0")
    ax.axhline(reference, color="0.6", linewidth=0.8, zorder=0)
    ax.set(xlabel=str(table.index.name), ylabel=label)
    return ax


def plot_vertical_intervals(
    table: pd.DataFrame, ax: Any = None, *, label: str = "", reference: float = 0.0
) -> Any:
    """Plot a point and a vertical interval for each row, against the index."""
    ax = prepare_axes(ax)
    ax.vlines(table.index, table["lower"], table["upper"], color="C0", linewidth=2)
    ax.plot(table.index, table["estimate"], "o", color="C0")
    if table.index.dtype.kind == "M":
        ax.tick_params(axis="x", labelrotation=30)
    ax.axhline(reference, color="0.6", linewidth=0.8, zorder=0)
    ax.set(xlabel=str(table.index.name), ylabel=label)
    return ax


def plot_bounds(table: pd.DataFrame, ax: Any = None, *, label: str = "") -> Any:
    """Plot a thick bar from `lower_bound` to `upper_bound` on each row's interval."""
    ax = plot_intervals(table.assign(estimate=np.nan), ax, label=label)
    endpoints = table["lower_bound"], table["upper_bound"]
    ax.hlines(-np.arange(len(table)), *endpoints, color="C0", linewidth=9)
    return ax


def plot_balance(
    differences: pd.DataFrame, ax: Any = None, *, threshold: float, max_rows: int = 25
) -> Any:
    """Plot the rows with the largest standardised differences, one series for each column.

    The region within `threshold` of zero is shaded.
    """
    order = np.argsort(-differences.abs().max(axis=1).to_numpy(), kind="stable")
    largest = differences.iloc[order[:max_rows]]
    ax, positions = prepare_row_axes(largest, ax, margin=1.6, row_height=0.25)
    ax.axvspan(-threshold, threshold, color="0.93", zorder=0)
    ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
    for series_index, (name, values) in enumerate(largest.items()):
        fill_style = "full" if series_index == largest.shape[1] - 1 else "none"
        marker = MARKERS[series_index % len(MARKERS)]
        ax.plot(values, positions, marker, fillstyle=fill_style, label=name)
    selection = f" (the largest {max_rows} of {len(order)})" if max_rows < len(order) else ""
    ax.set_xlabel(f"standardised mean difference{selection}")
    if largest.shape[1] > 1:
        add_legend_above(ax)
    return ax


def plot_grouped_bars(
    ax: Any, positions: Any, columns: pd.DataFrame, group_width: float, *, horizontal: bool = False
) -> None:
    """Plot each column as bars, in a group of width `group_width` at each position."""
    bar_width = 0.88 * group_width / columns.shape[1]
    for series_index, (name, values) in enumerate(columns.items()):
        offset = (series_index - (columns.shape[1] - 1) / 2) * bar_width * (-1 if horizontal else 1)
        style = {
            "hatch": HATCHES[series_index % len(HATCHES)],
            "edgecolor": "white",
            "linewidth": 0,
        }
        (ax.barh if horizontal else ax.bar)(
            positions + offset, values, bar_width, label=name, **style
        )
    add_legend_above(ax)


def plot_histograms(table: pd.DataFrame, ax: Any = None, *, xlabel: str, ylabel: str) -> Any:
    """Plot each column as a histogram. The index holds the bins, which lie within [0, 1]."""
    ax = prepare_axes(ax)
    plot_grouped_bars(ax, table.index.mid, table, table.index.length[0])
    ax.set(xlim=(0, 1), xlabel=xlabel, ylabel=ylabel)
    return ax


def plot_arm_curves(
    table: pd.DataFrame, ax: Any, arm_names: tuple[str, str], *, steps: bool = False
) -> Any:
    """Plot the columns `arm_names`, each in a band from `{name}_lower` to `{name}_upper`."""
    ax, sorted_table = prepare_axes(ax), table.sort_index()
    for series_index, name in enumerate(arm_names):
        columns = (sorted_table[name + suffix] for suffix in ("", "_lower", "_upper"))
        style = {"drawstyle": "steps-post"} if steps else {}
        _plot_curve_with_band(
            ax,
            *columns,
            color=f"C{series_index}",
            linestyle=LINE_STYLES[series_index],
            label=name.replace("_", " "),
            **style,
        )
    ax.set_ylim(0, 1.02)
    add_legend_above(ax)
    return ax


def add_legend_above(ax: Any) -> None:
    """Add a legend above the Axes, where it cannot overlap the data, in the columns that fit."""
    handles, labels = ax.get_legend_handles_labels()
    column_count = int(np.clip(_LEGEND_WIDTH // (max(map(len, labels), default=0) + 4), 1, 4))
    ax.legend(
        handles,
        [fill(label, _LEGEND_WIDTH) for label in labels],
        frameon=False,
        ncols=column_count,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
    )
