"""The results of `Fit.test_heterogeneity`, `Fit.project_effect` and `Fit.estimate_qini_curve`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pstrat.data.frames import format_values
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.heterogeneity import QINI_SHARES, HeterogeneityDraws, QiniDraws
from pstrat.estimands.projection import ProjectionDraws
from pstrat.results import plots
from pstrat.results.draws import build_estimate, compute_estimate_fields, describe_draws
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table

CROSS_FITTED_METHOD = "cross-fitted"
_GROUP_LABELS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeterogeneityTest(Estimate):
    """The change in the effect per standard deviation of its held-out prediction.

    It is zero if the effect is constant, and at most the standard deviation of the conditional
    effects.

    Attributes
    ----------
    groups : Table
        The effect in each quarter of the population, by held-out prediction: `estimate`,
        `std_error`, `lower` and `upper`.

    Examples
    --------
    >>> fit.test_heterogeneity().groups.index[0]
    'lowest quarter'
    """

    groups: Table

    @property
    def p_value(self) -> float:
        """The one-sided p-value for the hypothesis that the covariates do not modify the effect."""
        return float(special.ndtr(-self.estimate / self.std_error)) if self.std_error else 1.0

    def plot(self, **options: Any) -> Any:
        """Plot `groups` beside the average effect.

        Parameters
        ----------
        **options
            `ax`, the Axes to draw on.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> fit.test_heterogeneity().plot().get_ylabel()
        'predicted effect'
        """
        return self.groups.plot(**options)

    def __repr__(self) -> str:
        summary, *notes = super().__repr__().split("\n")
        p_value = "below 0.001" if self.p_value < 0.001 else f"{self.p_value:.2g}"
        return "\n".join([summary, f"p-value for a constant effect: {p_value}", *notes])


def _describe_effect(effect: MeanEffect) -> str:
    return f"effect of {effect.cause_label}"


def format_heterogeneity(
    effect: MeanEffect, draws: HeterogeneityDraws, alerts: Sequence[str], notes: Sequence[str]
) -> HeterogeneityTest:
    label, notes = _describe_effect(effect), (*draws.warnings, *notes)
    index = pd.Index(_GROUP_LABELS, name="predicted effect")
    groups = Table(
        describe_draws(draws.group_effects, index, 0.95),
        title=f"The {label} by its held-out prediction, with 95% intervals",
        draw=partial(plots.plot_intervals, label=label, reference=draws.group_effects.mean()),
        alerts=alerts,
        notes=notes,
    )
    return HeterogeneityTest(
        **compute_estimate_fields(draws.statistic),
        n_obs=effect.context.study.n_obs,
        estimand=f"Spread of the {label}",
        method=CROSS_FITTED_METHOD,
        notes=(*alerts, *notes),
        groups=groups,
    )


def format_qini_curve(
    effect: MeanEffect,
    draws: QiniDraws,
    alerts: Sequence[str],
    notes: Sequence[str],
    ci_prob: float,
) -> Table:
    frame = describe_draws(draws.gains, pd.Index(QINI_SHARES, name="share"), ci_prob)
    frame["at_random"] = QINI_SHARES * frame["estimate"].iloc[-1]
    area = build_estimate(
        draws.area,
        n_obs=effect.context.study.n_obs,
        estimand="Qini area",
        method=CROSS_FITTED_METHOD,
    )
    lower, upper = area.interval(ci_prob)
    area_note = (
        f"The area between the curve and at_random is {area.estimate:.3g}, with "
        f"{100 * ci_prob:g}% interval [{lower:.3g}, {upper:.3g}]."
    )
    table = Table(
        frame,
        title=f"Qini curve of the {_describe_effect(effect)} among {effect.population_label}",
        draw=partial(
            _plot_qini_curve,
            label=f"{'fall' if draws.is_reduction else 'rise'} in the mean outcome",
            population_label=effect.population_label,
        ),
        alerts=alerts,
        notes=(area_note, *draws.warnings, *notes),
    )
    table.attrs["area"] = area
    return table


def _plot_qini_curve(table: Table, ax: Any = None, *, label: str, population_label: str) -> Any:
    ax = plots.plot_interval_band(table, ax, label=label)
    ax.lines[0].set_label("by predicted effect")
    ax.plot(table.index, table["at_random"], "--", color="0.3", label="at random")
    ax.set(xlabel=f"share selected, of {population_label}", xlim=(0, 1))
    plots.add_legend_above(ax)
    return ax


def format_projection(
    effect: MeanEffect,
    draws: ProjectionDraws,
    alerts: Sequence[str],
    notes: Sequence[str],
    ci_prob: float,
) -> Table:
    label = _describe_effect(effect)
    index = pd.Index(["intercept", *draws.names], name="term")
    if draws.omitted_names:
        omitted = format_values(draws.omitted_names)
        notes = (f"Left out as reference levels or as collinear: {omitted}.", *notes)
    return Table(
        describe_draws(draws.coefficients, index, ci_prob),
        title=f"Best linear projection of the {label} among {effect.population_label}",
        draw=partial(_plot_slopes, scales=draws.scales, label=label),
        alerts=alerts,
        notes=(*draws.warnings, *notes),
    )


def _plot_slopes(table: Table, ax: Any = None, *, scales: np.ndarray, label: str) -> Any:
    """Plot the slopes per standard deviation, so that they share an axis."""
    slopes = table.iloc[1:].mul(scales, axis=0)
    return plots.plot_intervals(slopes, ax, label=f"change in the {label} per standard deviation")
