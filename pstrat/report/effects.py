"""Tables of effects: by group, and between groups."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.events import describe_restricted_mean
from pstrat.designs.capabilities import Capability
from pstrat.estimands.group_effects import POPULATION_LABELS, GroupEffects
from pstrat.estimands.survival import get_restriction
from pstrat.results import plots
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table


def format_effects(
    effects: GroupEffects,
    horizon: float | None,
    threshold: float | None,
    alerts: Sequence[str],
    ci_prob: float,
) -> Table:
    """Tabulate each group, or each pair of groups."""
    options, groups = effects.options, effects.groups
    design, contrast = effects.estimand.context.design, effects.estimand.contrast
    row_counts = np.bincount(groups.codes[groups.codes >= 0])
    frame = describe_draws(effects.draws, effects.index, ci_prob)
    frame = frame.assign(estimate=effects.estimates, std_error=effects.std_errors)
    if threshold is not None:
        probabilities = (effects.draws > threshold).mean(axis=0)
        frame["prob_above"] = np.where(np.isnan(effects.estimates), np.nan, probabilities)

    label, reference = f"effect of {effects.estimand.cause_label}", 0.0
    if options.scale != "difference":
        label, reference = f"{label} ({options.scale.replace('_', ' ')})", 1.0
    positions = groups.positions
    if options.is_pairwise:
        label, reference, positions = f"difference in the {label}", 0.0, None
    else:
        frame["n_obs"] = row_counts
    population = POPULATION_LABELS[options.estimand].format(effects.estimand.member_label)
    if options.estimand == "population":
        population = effects.estimand.population_label
    title = f"The {label} among {population}"
    if design.supports(Capability.FULL_COMPLIANCE) and options.estimand == "population":
        title = f"The {label} among all {design.get_member_label(contrast)}"
    if trim := options.trim:
        title += f" whose propensity is in [{trim:g}, {1 - trim:g}] ({row_counts.sum():,} rows)"
    table = Table(
        frame,
        title=title,
        draw=partial(_plot_effects, positions=positions, label=label, reference=reference),
        alerts=alerts,
        notes=_list_notes(effects, horizon, threshold),
    )
    if not options.is_pairwise:
        table.attrs["share"] = effects.compute_group_shares().tolist()
    return table


def _list_notes(effects: GroupEffects, horizon: float | None, threshold: float | None) -> list[str]:
    design, contrast, notes = effects.estimand.context.design, effects.estimand.contrast, []
    if threshold is not None:
        notes.append(f"prob_above is the posterior probability of exceeding {threshold}.")
    if contrast.is_zero_by_exclusion(design.strata):
        notes.append(
            f"This is assumed. To estimate it, refit without exclusion for {contrast.name}."
        )
    elif not design.is_identified(contrast):
        notes.append(
            "The data do not identify this effect: the prior and the model's shape decide."
        )
    if effects.options.estimand == "mixed":
        notes.append("These are the model's own averages, with shrinkage and no correction.")
    if effects.options.scale != "difference":
        notes.append(
            "The estimate compares the two posterior means. std_error is half of the 68% interval."
        )
    if horizon is not None:
        _, cause = get_restriction(effects.estimand)
        notes.append(f"The outcome is {describe_restricted_mean(horizon, cause)}.")
    return [*notes, *effects.result.warnings]


def _plot_effects(
    table: Table, ax: Any = None, *, positions: np.ndarray | None, label: str, reference: float
) -> Any:
    if positions is None:
        return plots.plot_intervals(table, ax, label=label, reference=reference)
    positioned = table.set_axis(pd.Index(positions, name=table.index.name))
    return plots.plot_vertical_intervals(positioned, ax, label=label, reference=reference)
