"""Tables of distributions: quantiles, categories and the steps of a dose."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from pstrat.estimands.distribution import OutcomeDistribution, OutcomeQuantiles
from pstrat.estimands.dose_steps import DoseSteps
from pstrat.estimands.effects import ContrastEstimand
from pstrat.estimands.function_means import ARM_NAMES
from pstrat.inference.engine import EstimandResult
from pstrat.results import plots
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table


def get_contrast_labels(estimand: ContrastEstimand) -> tuple[str, tuple[str, str]]:
    """Return the names of the contrast's members, and of its two arms."""
    design = estimand.context.design
    return design.get_member_label(estimand.contrast), design.get_arm_labels(estimand.contrast)


def _tabulate_arms(
    result: EstimandResult, index: pd.Index, arm_labels: tuple[str, str], ci_prob: float
) -> pd.DataFrame:
    """Tabulate the difference, and then each arm with its own interval."""
    frame = describe_draws(result["treated"] - result["control"], index, ci_prob)
    for name, label in zip(ARM_NAMES, arm_labels, strict=True):
        arm_frame = describe_draws(result[name], index, ci_prob)
        frame[[label, f"{label}_lower", f"{label}_upper"]] = arm_frame[
            ["estimate", "lower", "upper"]
        ]
    return frame


def format_quantiles(
    estimand: OutcomeQuantiles, result: EstimandResult, alerts: Sequence[str], ci_prob: float
) -> Table:
    members, arm_labels = get_contrast_labels(estimand)
    return Table(
        _tabulate_arms(result, pd.Index(estimand.levels, name="quantile"), arm_labels, ci_prob),
        title=f"Effects on the quantiles of the {members}",
        draw=partial(plots.plot_vertical_intervals, label="difference between the two quantiles"),
        alerts=alerts,
        notes=["Each row compares the two distributions, not one person's two outcomes."],
    )


def format_distribution(
    estimand: OutcomeDistribution, result: EstimandResult, alerts: Sequence[str], ci_prob: float
) -> Table:
    members, arm_labels = get_contrast_labels(estimand)
    outcome, grid = estimand.context.study.roles["outcome"], estimand.grid
    if grid.category_labels is None:
        index, subject, plot = pd.Index(grid.thresholds), "at or below each value", _plot_cdfs
    else:
        index, subject, plot = pd.Index(grid.category_labels), "in each category", _plot_categories
    return Table(
        _tabulate_arms(result, index.rename(outcome), arm_labels, ci_prob),
        title=f"The share of the {members} {subject}",
        draw=partial(plot, arm_labels=arm_labels),
        alerts=alerts,
        notes=[f"The estimate is the {arm_labels[0]} share less the {arm_labels[1]} share."],
    )


def _plot_cdfs(table: Table, ax: Any = None, *, arm_labels: tuple[str, str]) -> Any:
    # The last value is the largest outcome, which would compress a skewed distribution's axis.
    ax = plots.plot_arm_curves(table.iloc[:-1], ax, arm_labels, steps=True)
    ax.set(xlabel=table.index.name, ylabel="share at or below")
    return ax


def _plot_categories(table: Table, ax: Any = None, *, arm_labels: tuple[str, str]) -> Any:
    ax, positions = plots.prepare_axes(ax), np.arange(len(table))
    plots.plot_grouped_bars(ax, positions, table[list(arm_labels[::-1])], 0.9)
    for offset, label in zip((0.2, -0.2), arm_labels, strict=True):
        lower, upper = table[f"{label}_lower"], table[f"{label}_upper"]
        ax.vlines(positions + offset, lower, upper, color="k", linewidth=1)
    ax.set_xticks(positions, plots.format_row_labels(table))
    ax.set(xlabel=table.index.name, ylabel="share")
    return ax


def format_dose_steps(
    estimand: DoseSteps, result: EstimandResult, alert: str | None, ci_prob: float
) -> Table:
    labels = [f"{start} to {stop}" for start, stop in pairwise(estimand.edge_labels)]
    frame = describe_draws(result["weight"], pd.Index(labels, name="step"), ci_prob)
    dose = estimand.context.study.roles["treatment"]
    return Table(
        frame.assign(share_moved=result["share_moved"].mean(axis=0)),
        title=f"The weight of each step of {dose!r} in the average response",
        draw=partial(plots.plot_intervals, label="weight"),
        alerts=[alert] if alert else [],
        notes=["The share moved is that of people whom the instrument carries over the step."],
    )
