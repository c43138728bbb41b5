"""Tables of the covariates: their importance, and their means in each stratum."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.estimands.profile import CovariateProfile
from pstrat.model.inputs import ModelInputs
from pstrat.results import plots
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table

_MAX_PLOTTED_COVARIATES, _MAX_PLOTTED_LEVELS = 15, 3


def format_importance(importance: pd.DataFrame, design: StudyDesign) -> Table:
    if design.supports(Capability.FULL_COMPLIANCE):
        importance = importance.drop(columns=design.first_stage_column)
    return Table(
        importance,
        title="Importance of each covariate",
        draw=_plot_importance,
        notes=["Root mean square change in the fitted value when the covariate is shuffled."],
    )


def _plot_importance(table: Table, ax: Any = None) -> Any:
    relative = (table / table.max().replace(0, 1)).head(_MAX_PLOTTED_COVARIATES)
    ax, positions = plots.prepare_row_axes(relative, ax, margin=1.5, row_height=0.3)
    columns = relative.rename(columns=lambda name: name.replace("_", " "))
    plots.plot_grouped_bars(ax, positions, columns, 0.9, horizontal=True)
    ax.set_xlabel("importance, relative to the most important covariate")
    return ax


def format_profile(
    profile: CovariateProfile,
    inputs: ModelInputs,
    notes: Sequence[str],
    has_intervals: bool,
    ci_prob: float,
) -> Table:
    """Tabulate each covariate's mean in each stratum and in everyone."""
    names = [inputs.names[index] for index in profile.column_indices]
    sources = [inputs.column_sources[index] for index in profile.column_indices]
    strata = profile.subpopulation_names
    index = pd.MultiIndex.from_product([names, strata], names=["covariate", "stratum"])
    # Rounding removes the floating-point error of a stratum that holds everyone.
    differences = (profile.standard_scores - profile.standard_scores[..., -1:]).round(10)
    mean_differences = differences.mean(axis=0)
    frame = pd.DataFrame(profile.means.mean(axis=0), pd.Index(names, name="covariate"), strata)
    if has_intervals:
        frame = describe_draws(profile.means, index, ci_prob)
        frame["std_difference"] = mean_differences.ravel()
        notes = [
            *notes,
            "The standardised difference is the gap from everyone, in standard deviations.",
        ]
    largest = pd.Series(np.abs(mean_differences).max(axis=1), names).sort_values(ascending=False)
    largest = largest.groupby(dict(zip(names, sources, strict=True))).head(_MAX_PLOTTED_LEVELS)
    plotted_names = [name for name in names if name in largest.index[:_MAX_PLOTTED_COVARIATES]]
    plotted = describe_draws(differences, index, ci_prob).loc[plotted_names]
    plot = partial(_plot_profile, differences=plotted, covariate_count=len(names))
    return Table(frame, title="Mean covariates of each stratum", draw=plot, notes=notes)


def _plot_profile(
    table: Table, ax: Any = None, *, differences: pd.DataFrame, covariate_count: int
) -> Any:
    strata = differences.index.unique("stratum")[:-1]
    series = {name.replace("_", "-"): differences.xs(name, level="stratum") for name in strata}
    ax = plots.plot_grouped_intervals(
        series, ax, label="difference from everyone, in standard deviations"
    )
    if (plotted_count := len(differences.index.unique("covariate"))) < covariate_count:
        ax.set_ylabel(f"{plotted_count} of {covariate_count} covariates, of those that differ most")
    return ax
