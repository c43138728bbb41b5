"""The table of posterior predictive checks."""

from typing import Any

import numpy as np
import pandas as pd

from pstrat.results import plots
from pstrat.results.table import Table

#: A statistic raises an alert if it is this far into either tail of its replicates.
_ALERT_TAIL_PROBABILITY = 0.005


def format_predictive_checks(checks: pd.DataFrame) -> Table:
    tail_probability = np.minimum(checks["p_value"], 1 - checks["p_value"])
    failed = list(checks.index[tail_probability < _ALERT_TAIL_PROBABILITY])
    return Table(
        checks,
        title="The data beside the model's replicates",
        draw=_plot_checks,
        alerts=[f"The model does not reproduce the {'; '.join(failed)}."] if failed else [],
        notes=["The p-value is the share of replicates above the data."],
    )


def _plot_checks(table: Table, ax: Any = None) -> Any:
    scale = table["std_error"].where(table["std_error"] > 0, 1)
    centred = table[["observed", "estimate", "lower", "upper"]].sub(table["estimate"], axis=0)
    standardised = centred.div(scale, axis=0)
    ax = plots.plot_intervals(
        standardised, ax, label="standard deviations from the replicates' mean"
    )
    ax.plot(standardised["observed"], -np.arange(len(table)), "x", color="k", label="observed")
    plots.add_legend_above(ax)
    return ax
