"""A forest plot: a column of intervals between columns of text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pstrat.results.plots import prepare_axes

#: Lengths in points.
_FONT_SIZE, _LINE_HEIGHT, _COLUMN_GAP, _PANEL_WIDTH, _MARGIN = 9, 15, 14, 210, 50
#: The axis ends this many typical margins beyond the estimates. A longer interval gets an arrow.
_MAX_MARGIN_COUNT = 2.5
#: Sets of log-axis ticks within a decade, from sparse to dense.
_LOG_MANTISSAS = ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7))
_MIN_TICK_COUNT = 4


class ForestRow(NamedTuple):
    """One line. A heading has no interval, and a summary is drawn as a diamond.

    Attributes
    ----------
    cells : mapping of str to str
        The text, by column header.
    limits : tuple of float
        The estimate, and the lower and upper ends of its interval.
    share : float
        The fraction of the rows, to which the marker's area is proportional.
    """

    cells: Mapping[str, str]
    limits: tuple[float, float, float] = (np.nan, np.nan, np.nan)
    share: float = 0.0
    is_bold: bool = False


def plot_forest(
    rows: Sequence[ForestRow],
    ax: Any = None,
    *,
    left_headers: Sequence[str],
    right_headers: Sequence[str],
    label: str,
    is_ratio: bool,
) -> Any:
    """Plot `rows`, of which the first is the overall effect. A ratio gets a log axis."""
    line_counts = np.array(
        [max(text.count("\n") for text in row.cells.values()) + 1 for row in rows]
    )
    heights = 0.25 + 0.75 * line_counts + 0.35 * np.array([row.is_bold for row in rows])
    positions = 0.125 + 0.375 * line_counts - np.cumsum(heights)
    widths = {
        header: _COLUMN_GAP + _measure_width([header, *(row.cells.get(header, "") for row in rows)])
        for header in (*left_headers, *right_headers)
    }
    is_new_figure = ax is None
    ax = prepare_axes(ax, (_LINE_HEIGHT * (heights.sum() + 2) + _MARGIN) / 72)
    if is_new_figure:
        ax.figure.set_figwidth((sum(widths.values()) + _PANEL_WIDTH) / 72)
    ax.spines["left"].set_visible(False)
    ax.set(yticks=[], ylim=(-heights.sum() - 0.3, 0))
    ax.set_xlabel(label, fontsize=_FONT_SIZE)
    ax.tick_params(labelsize=_FONT_SIZE)
    _draw_intervals(ax, rows, positions, is_ratio)

    left_offset = -sum(widths[header] for header in left_headers)
    for edge, offset, headers in ((0, left_offset, left_headers), (1, _COLUMN_GAP, right_headers)):
        for header in headers:
            style = {
                "xytext": (offset, 0),
                "xycoords": ax.get_yaxis_transform(),
                "textcoords": "offset points",
                "fontsize": _FONT_SIZE,
                "annotation_clip": False,
            }
            ax.annotate(header, (edge, 0.1), va="bottom", weight="bold", **style)
            for row, position in zip(rows, positions, strict=True):
                if text := row.cells.get(header):
                    weight = "bold" if row.is_bold and header == left_headers[0] else "normal"
                    ax.annotate(text, (edge, position), va="center", weight=weight, **style)
            offset += widths[header]
    return ax


def _measure_width(texts: Sequence[str]) -> float:
    """Return the width in points of the longest line, in bold."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(size=_FONT_SIZE, weight="bold")
    lines = {line for text in texts for line in text.splitlines()}
    return max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines)


def _draw_intervals(
    ax: Any, rows: Sequence[ForestRow], positions: np.ndarray, is_ratio: bool
) -> None:
    limits = np.array([row.limits for row in rows])
    left, right = _select_axis_limits(limits, is_ratio)
    if is_ratio:
        _set_log_axis(ax, left, right)
    estimates, lower, upper = limits.clip(left, right).T
    ax.axvline(float(is_ratio), color="0.4", linewidth=0.8, zorder=0)
    ax.axvline(estimates[0], color="0.6", linewidth=0.8, linestyle=":", zorder=0)
    corners = [lower[0], estimates[0], upper[0], estimates[0]]
    ax.fill(corners, positions[0] + np.array([0, 0.35, 0, -0.35]), color="k", linewidth=0)
    ax.hlines(positions[1:], lower[1:], upper[1:], color="C0", linewidth=1.3)
    areas = [6 + 70 * row.share for row in rows[1:]]
    ax.scatter(estimates[1:], positions[1:], areas, "C0", marker="s", linewidths=0)
    for end, is_clipped, marker in (
        (left, limits[:, 1] < left, "<"),
        (right, limits[:, 2] > right, ">"),
    ):
        ends = np.full(is_clipped.sum(), end)
        ax.plot(ends, positions[is_clipped], marker, color="C0", markersize=4, clip_on=False)
    ax.set_xlim(left, right)


def _select_axis_limits(limits: np.ndarray, is_ratio: bool) -> np.ndarray:
    """Span no effect, every estimate and the intervals, unless one is far longer than most."""
    limits = np.log(limits.clip(1e-12, 1e12)) if is_ratio else limits
    estimates, lower, upper = limits[~np.isnan(limits).any(axis=1)].T
    if not len(estimates):
        estimates = lower = upper = np.zeros(1)
    max_margin = _MAX_MARGIN_COUNT * np.median(upper - lower) / 2
    left = min(0, max(lower.min(), estimates.min() - max_margin))
    right = max(0, min(upper.max(), estimates.max() + max_margin))
    padded = np.array([left, right]) + np.array([-0.04, 0.04]) * (right - left or 1)
    return np.exp(padded) if is_ratio else padded


def _set_log_axis(ax: Any, left: float, right: float) -> None:
    """Use a log scale with ticks at round ratios, written as plain numbers."""
    from matplotlib import ticker

    ax.set_xscale("log")
    for mantissas in _LOG_MANTISSAS:
        locator: ticker.Locator = ticker.LogLocator(subs=mantissas, numticks=9)
        ticks = np.asarray(locator.tick_values(left, right))
        if np.sum((ticks >= left) & (ticks <= right)) >= _MIN_TICK_COUNT:
            break
    else:
        locator = ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())
