"""The tables and plots of `Fit.compare_strata` and `Fit.extrapolate_effect`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pstrat.estimands.extrapolation import ExtrapolatedEffects
from pstrat.estimands.strata_means import ALWAYS, NEVER, StrataMeans, compute_wald_test
from pstrat.inference.engine import EstimandResult
from pstrat.inference.summary_estimates import get_outcome_range
from pstrat.results import plots
from pstrat.results.draws import build_estimate, describe_draws
from pstrat.results.table import Table

_RESISTANCES = np.linspace(0, 1, 41)
_ASSUMPTION_NOTE = (
    "The estimates assume that each potential outcome's mean is linear in the resistance to "
    "treatment, with one slope at all values of the covariates. Two arms cannot test the linearity."
)


def format_strata_means(
    estimand: StrataMeans,
    result: EstimandResult,
    alerts: Sequence[str],
    notes: Sequence[str],
    ci_prob: float,
) -> Table:
    statistic, p_value = compute_wald_test(result["differences"])
    test_note = (
        f"Test of no difference: chi-squared({result['differences'].shape[1]}) = {statistic:.3g}, "
        f"p = {p_value:.2g}. The means are not adjusted for the strata's different covariates."
    )
    table = Table(
        describe_draws(result["table"], pd.Index(estimand.row_labels), ci_prob),
        title=f"Mean of {estimand.context.study.roles['outcome']!r} in each stratum",
        draw=partial(_plot_strata_means, group_count=len(estimand.groups)),
        alerts=alerts,
        notes=(test_note, *result.warnings, *notes),
    )
    table.attrs.update(statistic=statistic, p_value=p_value)
    return table


def _plot_strata_means(table: Table, ax: Any = None, *, group_count: int) -> Any:
    return plots.plot_intervals(table.iloc[:group_count], ax, label="mean outcome", reference=None)


def format_extrapolation(
    estimand: ExtrapolatedEffects,
    result: EstimandResult,
    alerts: Sequence[str],
    notes: Sequence[str],
    ci_prob: float,
) -> Table:
    context = estimand.context
    frame = describe_draws(result["effects"], pd.Index(["ATE", "ATT", "ATU"]), ci_prob).assign(
        lower_bound=result["lower_bounds"].mean(axis=0),
        upper_bound=result["upper_bounds"].mean(axis=0),
    )
    lowest, highest = map(context.unstandardise_outcome, np.array(get_outcome_range(context)))
    bounds_note = (
        "The bounds do not assume linearity, only that the unobserved mean outcomes lie in "
        f"[{round(lowest, 10) + 0:.4g}, {highest:.4g}]."
    )
    is_outside = (frame["estimate"] < frame["lower_bound"] - 1e-9) | (
        frame["estimate"] > frame["upper_bound"] + 1e-9
    )
    if is_outside.any():
        alerts = (
            *alerts,
            f"The estimate of the {' and the '.join(frame.index[is_outside])} is outside its "
            "bounds: the line is too uncertain or too steep to extrapolate. Report the bounds.",
        )
    curve = result["effects"][:, :1] + result["slope"] * (_RESISTANCES - 0.5)
    table = Table(
        frame,
        title="Average effects on everyone, the treated and the untreated",
        draw=partial(
            _plot_marginal_effect,
            curve=describe_draws(curve, pd.Index(_RESISTANCES), ci_prob),
            late=describe_draws(result["late"], [0], ci_prob).iloc[0],
            complier_range=(result["always_share"].mean(), 1 - result["never_share"].mean()),
        ),
        alerts=alerts,
        notes=(_describe_identification(estimand), bounds_note, *result.warnings, *notes),
    )
    if curve.size and np.isfinite(curve).all():
        table.attrs["slope"] = build_estimate(
            result["slope"],
            n_obs=context.study.n_obs,
            estimand="Slope of the marginal treatment effect",
            method="posterior",
        )
    return table


def _describe_identification(estimand: ExtrapolatedEffects) -> str:
    has_always, has_never = (label in estimand.groups for label in (ALWAYS, NEVER))
    if has_always == has_never:
        return _ASSUMPTION_NOTE if has_always else "Every row is a complier: nothing is assumed."
    stratum, outcome, unidentified, identified = (
        ("always-takers", "treated", "ATU", "ATT")
        if has_never
        else ("never-takers", "untreated", "ATT", "ATU")
    )
    return (
        f"With no {stratum}, only the compliers show the {outcome} outcome, so its slope, the ATE "
        f"and the {unidentified} are not identified. The {identified} needs no extrapolation."
    )


def _plot_marginal_effect(
    table: Table,
    ax: Any = None,
    *,
    curve: pd.DataFrame,
    late: pd.Series,
    complier_range: tuple[float, float],
) -> Any:
    """Plot the marginal treatment effect, averaged over the covariates, and the LATE."""
    ax = plots.plot_interval_band(curve, ax, label="effect of the treatment")
    if curve["estimate"].notna().all():
        ax.lines[0].set_label("marginal treatment effect")
    ax.axvspan(*complier_range, color="0.92", zorder=-1, label="compliers, on average")
    centre = np.mean(complier_range)
    ax.vlines(centre, late["lower"], late["upper"], color="C1", linewidth=2)
    ax.plot(centre, late["estimate"], "s", color="C1", label="LATE")
    ax.set(xlim=(0, 1), xlabel="resistance to treatment, from always-takers to never-takers")
    plots.add_legend_above(ax)
    return ax
