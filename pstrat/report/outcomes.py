"""The table of several outcomes, each by 2SLS and by its posterior."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from pstrat.data.roles import get_role_columns, has_full_compliance
from pstrat.data.study import Study
from pstrat.diagnostics.outcome_comparison import (
    SUMMARY_INDEX_LABEL,
    FittedOutcome,
    OutcomeComparison,
)
from pstrat.report.comparison import attribute_remarks
from pstrat.results import plots
from pstrat.results.reference import describe_references
from pstrat.results.table import Table


class ResultsTable(Table):
    """A `Table` whose attribute `fits` holds each outcome's `Fit`, by name."""

    _metadata: ClassVar[list[str]] = [*Table._metadata, "fits"]
    fits: dict[str, Any]


def format_outcomes(
    trial: Study,
    outcomes: Mapping[str, FittedOutcome],
    comparison: OutcomeComparison,
    is_grouped: bool,
) -> ResultsTable:
    frame = comparison.frame
    scales = {
        name: 1.0
        if name == SUMMARY_INDEX_LABEL
        else np.nanstd(outcome.effects.estimand.context.study.outcome)
        for name, outcome in outcomes.items()
    }
    tsls_margins = [
        np.full(2, np.nan) if tsls is None else np.subtract(tsls.interval(), tsls.estimate)
        for tsls in comparison.tsls_estimates
    ]
    title, estimator = f"Effects of {trial.roles['treatment']!r}", ("2SLS", "tsls")
    if has_full_compliance(trial.roles):  # 2SLS is then the intention-to-treat regression.
        frame = frame.drop(columns=["tsls", "tsls_std_error"])
        frame = frame.rename(columns={"control_complier_mean": "control_mean"})
        estimator = "least squares", "itt"
    else:
        title += " among the compliers"
    notes = _list_notes(trial, comparison, estimator[0], SUMMARY_INDEX_LABEL in outcomes)
    return ResultsTable(
        frame if is_grouped else frame.droplevel(1),
        title=title,
        draw=partial(
            _plot_outcomes,
            scales=frame.index.get_level_values(0).map(scales).to_numpy(),
            estimator=estimator,
            tsls_margins=np.transpose(tsls_margins),
        ),
        alerts=attribute_remarks({name: outcome.alerts for name, outcome in outcomes.items()}),
        notes=[*notes, *attribute_remarks(comparison.remarks)],
    )


def _list_notes(
    trial: Study, comparison: OutcomeComparison, estimator: str, has_summary_index: bool
) -> list[str]:
    adjustment = f", and adjusted p allows for all {comparison.test_count} tests (Romano and Wolf)"
    notes = [f"p is that of {estimator}{adjustment if comparison.test_count > 1 else ''}."]
    if references := [
        tsls.reference for tsls in comparison.tsls_estimates if tsls and tsls.reference
    ]:
        notes.append(f"Inference for {estimator}: {describe_references(references)}.")
    if blocks := get_role_columns(trial.roles, "blocks"):
        notes.append(f"Arms are compared within {' and '.join(map(repr, blocks))}.")
    if trial.cluster is not None:
        notes.append(f"Standard errors are clustered by {trial.roles['cluster']!r}.")
    if trial.roles["missing"] == "model":
        method = "inverse probability weighting"
        if auxiliary := trial.roles["auxiliary"]:
            method = f"doubly robust pseudo-values, from {' and '.join(map(repr, auxiliary))}"
        notes.append(f"Missing outcomes are modelled. ITT and {estimator} use {method}.")
    if has_summary_index:
        notes.append(
            "The index averages the outcomes, in standard deviations of the control arm. "
            "A missing one gets its arm's mean."
        )
    if comparison.frame["disagree"].any():
        notes.append(f"In the rows marked, the posterior and {estimator} differ significantly.")
    return [*notes, *trial.notes]


def _plot_outcomes(
    table: Table,
    ax: Any = None,
    *,
    scales: np.ndarray,
    estimator: tuple[str, str],
    tsls_margins: np.ndarray,
) -> Any:
    posterior_margins = np.outer([-1.96, 1.96], table["posterior_std_error"])
    series = {}
    for label, estimate, (lower, upper) in (
        ("posterior", table["posterior"], posterior_margins),
        (estimator[0], table[estimator[1]], tsls_margins),
    ):
        limits = {"estimate": estimate, "lower": estimate + lower, "upper": estimate + upper}
        series[label] = pd.DataFrame(limits).div(scales, axis=0)
    label = "effect in standard deviations of the outcome, with 95% intervals"
    return plots.plot_grouped_intervals(series, ax, label=label)
