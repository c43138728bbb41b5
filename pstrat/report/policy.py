"""The text, table and plots of a policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pstrat.estimands.policy import FittedRule, OfferGain, PolicyOptions
from pstrat.estimands.tree_rules import describe_rule, find_leaf_indices
from pstrat.results import plots
from pstrat.results.draws import build_estimate
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table

_GAIN_LABEL = "predicted gain from an offer, net of costs"


def format_policy_value(
    gain: OfferGain, draws: np.ndarray, method: str, notes: Sequence[str]
) -> Estimate:
    return build_estimate(
        draws,
        n_obs=gain.effect.context.study.n_obs,
        estimand="Net gain per person over no offers",
        method=method,
        notes=tuple(notes),
    )


def describe_policy(options: PolicyOptions, offer_share: float) -> str:
    costs = {"cost": options.cost, "uptake_cost": options.uptake_cost, "budget": options.budget}
    settings = ", ".join(f"{name}={value:g}" for name, value in costs.items() if value)
    aim = "lower" if options.minimize else "raise"
    suffix = f" ({settings})" if settings else ""
    return f"Policy to {aim} the outcome: offer to {offer_share:.1%} of the population{suffix}"


def format_policy_rules(gain: OfferGain, fitted: FittedRule) -> Table:
    context, leaves = gain.effect.context, fitted.rule.leaves
    inputs, weights = context.inputs, context.study.weights
    codes = find_leaf_indices(leaves, inputs.patterns.raw)[inputs.pattern_indices]
    leaf_weights = np.bincount(codes, weights)
    columns = {
        "offer": fitted.rule.leaf_offers,
        "share": leaf_weights / weights.sum(),
        "predicted_gain": np.bincount(codes, weights * fitted.gains) / leaf_weights,
    }
    index = pd.Index([describe_rule(context, leaf) for leaf in leaves], name="group")
    return Table(pd.DataFrame(columns, index), title="Rules of the policy", draw=_plot_rules)


def _plot_rules(table: Table, ax: Any = None) -> Any:
    gains = table["predicted_gain"]
    labels = [f"{rule}: {'offer' if offer else 'no offer'}" for rule, offer in table.offer.items()]
    intervals = pd.DataFrame({"estimate": gains, "lower": gains, "upper": gains}).set_axis(labels)
    return plots.plot_intervals(intervals, ax, label=_GAIN_LABEL)


def plot_policy_gains(gain: OfferGain, fitted: FittedRule, ax: Any) -> Any:
    ax, weights = plots.prepare_axes(ax), gain.effect.context.study.weights
    width = (np.ptp(fitted.gains) or 1) / 40
    # One edge lies at the threshold, so that no bar mixes the two decisions.
    steps = (fitted.gains - fitted.rule.threshold) / width
    edges = fitted.rule.threshold + width * np.arange(np.floor(steps.min()), steps.max() + 1.001)
    styles = {"no offer": {"color": "0.7"}, "offer": {"color": "C0"}}
    baseline = np.zeros(len(edges) - 1)
    for is_offered, (label, style) in enumerate(styles.items()):
        row_shares = weights / weights.sum() * (fitted.offers == is_offered)
        heights = baseline + np.histogram(fitted.gains, edges, weights=row_shares)[0]
        ax.stairs(heights, edges, baseline=baseline, fill=True, label=label, **style)
        baseline = heights
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set(xlabel=_GAIN_LABEL, ylabel="share of the population")
    plots.add_legend_above(ax)
    return ax
