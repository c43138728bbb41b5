"""The summary table of a fit."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd

from pstrat.data.frames import format_values
from pstrat.designs.capabilities import Capability
from pstrat.designs.intermediate import describe_direction_shares
from pstrat.diagnostics.convergence import SummaryConvergence
from pstrat.estimands.summary import FitSummary, label_summary_rows
from pstrat.results import plots
from pstrat.results.bounds import Bounds
from pstrat.results.draws import describe_draws
from pstrat.results.table import Table
from pstrat.sampling.posterior import Posterior

_SHARE_LABEL = "share"


def format_summary(
    posterior: Posterior,
    summary: FitSummary,
    convergence: SummaryConvergence,
    bounds: Bounds | None,
    alerts: Sequence[str],
    model_notes: Sequence[str],
    ci_prob: float,
) -> Table:
    """Tabulate any bounds, and then the effects, the strata's shares and the two means."""
    design, study, family = posterior.specification.design, posterior.study, posterior.layout.family
    effects, shares, means = label_summary_rows(design, summary.reported)
    notes = []
    if bounds is not None and bounds.draws is not None:
        effects = {"lower bound": bounds.draws[:, 0], "upper bound": bounds.draws[:, 1]} | effects
        lower, upper = bounds.interval(ci_prob)
        notes.append(
            f"Without an assumption about the outcome, the effect lies between the two bounds; its "
            f"{100 * ci_prob:g}% interval is then [{lower:.4g}, {upper:.4g}]."
        )
        if design.strata.has_varying_direction and bounds.increasing_share is not None:
            notes.append(describe_direction_shares(study, bounds.increasing_share))
        if posterior.specification.effect_prior is not None:
            notes.append("effect_prior is not used by the two bounds.")
    if design.strata.is_ignorable:
        notes.append(f"{design.ignorability_note} See Fit.sensitivity.")
    if unidentified := design.unidentified_shares:
        notes.append(
            f"The data do not identify the shares of {format_values(unidentified)}, so they are "
            "not shown."
        )
    if posterior.edit_prior is not None:
        notes.append(f"The corrected effect is updated by {posterior.edit_prior}, as by a prior.")
    if reason := posterior.uncorrected_reason:
        has_design_effect = study.cluster is not None or np.ptp(study.weights) > 0
        notes.append(
            f"This is the model's own posterior"
            f"{', widened for weights and clusters' if has_design_effect else ''}. "
            f"It has no one-step correction, because {reason}."
        )
    notes.append(
        f"{study.n_obs:,} rows; {family.name} family; {posterior.n_chains} chains of "
        f"{len(posterior.draws) // posterior.n_chains:,} draws"
        f"{', cut short' if summary.is_interrupted else ''}."
    )
    rows = effects | shares | means
    frame = pd.concat(describe_draws(draws, [label], ci_prob) for label, draws in rows.items())
    frame["ess"] = pd.Series({label: np.round(row.ess) for label, row in convergence.items()})
    frame["r_hat"] = pd.Series({label: row.r_hat for label, row in convergence.items()})
    panels = {"effect on the outcome": len(effects), _SHARE_LABEL: len(shares)}
    if design.supports(Capability.DOSE):
        panels["units of the dose"] = len(means)
    return Table(
        frame,
        title=f"{design.format_title(study, family.horizon)}, with {100 * ci_prob:g}% intervals",
        draw=partial(_plot_summary, row_counts={k: n for k, n in panels.items() if n}),
        alerts=alerts,
        notes=[*notes, *model_notes],
    )


def _plot_summary(table: pd.DataFrame, *, row_counts: dict[str, int]) -> np.ndarray:
    """Plot consecutive rows in panels. `row_counts` has each panel's size, by its axis label."""
    import matplotlib.pyplot as plt

    limits = pairwise([0, *accumulate(row_counts.values())])
    sections = [table.iloc[start:stop] for start, stop in limits]
    heights = [plots.compute_rows_height(rows, 0.3) for rows in sections]
    size = (7, 0.9 * len(heights) + sum(heights))
    _, axes = plt.subplots(len(heights), figsize=size, height_ratios=heights, layout="constrained")
    axes = np.ravel(axes)
    for ax, label, rows in zip(axes, row_counts, sections, strict=True):
        if label == _SHARE_LABEL:
            plots.plot_intervals(rows, ax, label=label, reference=None).set_xlim(0, 1.02)
        else:
            plots.plot_intervals(rows, ax, label=label)
    return axes
