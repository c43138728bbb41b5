"""The table and forest plot of the effect in the levels of several factors."""

from collections.abc import Sequence
from functools import partial
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.events import describe_restricted_mean
from pstrat.designs.capabilities import Capability
from pstrat.diagnostics.alerts import check_group_disagreement
from pstrat.estimands.subgroups import (
    FactorEffects,
    SubgroupEffects,
    find_event_rows,
    get_contrast_arm_rows,
)
from pstrat.report.comparison import attribute_remarks
from pstrat.report.effects import format_effects
from pstrat.results.draws import describe_draws
from pstrat.results.forest_plot import ForestRow, plot_forest
from pstrat.results.printing import format_frame, format_index_label
from pstrat.results.table import Table

_LABEL_WIDTH = 32
#: Only a draw with no event in an arm exceeds this, where the solver stops short of infinity.
_MAX_HAZARD_RATIO = 1e4


def format_subgroups(subgroups: SubgroupEffects, alerts: Sequence[str], ci_prob: float) -> Table:
    """Tabulate the overall effect, and then each factor's levels."""
    sections = [("overall", subgroups.overall), *subgroups.by_factor.items()]
    frames = [_tabulate_levels(subgroups, *section, ci_prob) for section in sections]
    title, notes = _describe_effect(subgroups, ci_prob)
    remarks = {name: effects.warnings for name, effects in subgroups.by_factor.items()}
    disagreements = {
        name: [alert]
        for name, effects in sections
        if effects.mean_effects and (alert := check_group_disagreement(effects.mean_effects))
    }
    table = Table(
        pd.concat(frames),
        title=f"{title}, by subgroup, with {100 * ci_prob:g}% intervals",
        draw=partial(
            _plot_subgroups,
            level_counts=[len(frame) for frame in frames],
            label=_format_axis_label(subgroups),
            is_ratio=subgroups.scale != "difference",
            ci_prob=ci_prob,
        ),
        alerts=[*alerts, *attribute_remarks(disagreements)],
        notes=[*notes, *_list_notes(subgroups), *attribute_remarks(remarks)],
    )
    table.attrs["interaction_tests"] = {
        name: effects.test._asdict() for name, effects in subgroups.by_factor.items()
    }
    return table


def _tabulate_levels(
    subgroups: SubgroupEffects, name: str, effects: FactorEffects, ci_prob: float
) -> pd.DataFrame:
    context, codes, labels = subgroups.context, effects.groups.codes, effects.groups.labels
    levels = ["missing" if pd.isna(label) else format_index_label(label) for label in labels]
    index = pd.MultiIndex.from_product([[name], levels], names=["factor", "level"])
    arm_rows = get_contrast_arm_rows(context, subgroups.contrast)
    masks = {"n_obs": codes >= 0} | {f"{arm}_rows": rows for arm, rows in arm_rows.items()}
    if (has_event := find_event_rows(context.study)) is not None:
        masks |= {f"{arm}_events": rows & has_event for arm, rows in arm_rows.items()}
    frame = describe_draws(effects.draws, index, ci_prob).assign(
        estimate=effects.estimates,
        std_error=effects.std_errors,
        **{k: np.bincount(codes[m & (codes >= 0)], minlength=len(index)) for k, m in masks.items()},
        interaction_p_value=[effects.test.p_value, *[np.nan] * (len(index) - 1)],
    )
    if subgroups.scale == "hazard_ratio":
        frame.loc[frame["lower"] < 1 / _MAX_HAZARD_RATIO, "lower"] = 0.0
        for column in ("upper", "std_error"):
            frame.loc[frame[column] > _MAX_HAZARD_RATIO, column] = np.inf
    return frame


def _describe_effect(subgroups: SubgroupEffects, ci_prob: float) -> tuple[str, Sequence[str]]:
    """Return the effect's name, and notes on its definition."""
    context, contrast = subgroups.context, subgroups.contrast
    if (effects := subgroups.overall.mean_effects) is not None:
        table = format_effects(effects, context.family.horizon, None, (), ci_prob)
        return table.title, table.notes
    notes = [
        "Each marginal hazard ratio is over the follow-up that its level supports. std_error is "
        "half of the 68% interval."
    ]
    if context.study.cluster is not None:
        notes.append("The tests take the levels as independent, even where they share a cluster.")
    cause, members = (
        context.design.get_cause_label(contrast),
        context.design.get_member_label(contrast),
    )
    return f"The hazard ratio of {cause} among the {members}", notes


def _format_axis_label(subgroups: SubgroupEffects) -> str:
    study, scale = subgroups.context.study, subgroups.scale
    outcome, cause = repr(study.roles["outcome"]), study.roles["cause"]
    if scale in ("odds_ratio", "hazard_ratio"):
        return (
            f"{scale.replace('_', ' ')} of {outcome}{'' if cause is None else f', cause {cause}'}"
        )
    if study.has_dose:
        return f"effect on {outcome}, per unit of the dose"
    if (horizon := subgroups.context.family.horizon) is not None:
        return f"{scale} of {describe_restricted_mean(horizon, cause)}, for {outcome}"
    return f"{'risk' if study.binary_outcome else 'mean'} {scale} of {outcome}"


def _list_notes(subgroups: SubgroupEffects) -> list[str]:
    context, _, scale, _, by_factor = subgroups
    quantity = scale if scale == "difference" else f"log {scale.replace('_', ' ')}"
    notes = [
        f"Each p-value is a Wald test that the factor's levels have the same {quantity}, with no "
        "adjustment for multiplicity."
    ]
    if any(effects.groups.labels.hasnans for effects in by_factor.values()):
        notes.append("The level 'missing' is not among those tested.")
    if untested := [name for name, effects in by_factor.items() if not effects.test.df]:
        notes.append(f"{untested} have no test: the data estimate fewer than two of their levels.")
    if context.uncorrected_reason and len(untested) < len(by_factor):
        notes.append("The tests use one-step estimates, because this posterior shrinks the levels.")
    if not context.design.supports(Capability.FULL_COMPLIANCE):
        arm_column = context.study.roles[context.study.arm_role]
        notes.append(f"The counts are of all rows in the arms of {arm_column!r}, in any stratum.")
    return notes


def _plot_subgroups(
    table: Table,
    ax: Any = None,
    *,
    level_counts: list[int],
    label: str,
    is_ratio: bool,
    ci_prob: float,
) -> Any:
    unit = "events / rows" if "treated_events" in table else "rows"
    count_headers = {arm: f"{arm.capitalize()} arm\n{unit}" for arm in ("treated", "control")}
    estimate_header, test_header = f"Estimate\n({100 * ci_prob:g}% interval)", "Interaction\np"
    texts = format_frame(table).to_dict("records")
    # Every line has the decimals that show two digits of the narrowest interval's width.
    width = (table["upper"] - table["lower"]).min()
    decimals = max(1 - int(np.floor(np.log10(width))), 0) if width > 0 else 0
    first_indices, rows = np.cumsum(level_counts)[:-1], []
    for index, ((factor, level), values) in enumerate(table.iterrows()):
        text = texts[index]
        if index in first_indices:
            heading = {"Subgroup": fill(factor, _LABEL_WIDTH)}
            heading[test_header] = text.get("interaction_p_value", "")
            rows.append(ForestRow(heading, is_bold=True))
        name = fill(level, _LABEL_WIDTH, initial_indent="   ", subsequent_indent="   ")
        cells = {"Subgroup": name if index else "Overall", estimate_header: "not estimable"}
        for arm, header in count_headers.items():
            cells[header] = " / ".join(
                text[k] for k in (f"{arm}_events", f"{arm}_rows") if k in text
            )
        limits = values["estimate"], values["lower"], values["upper"]
        if not np.isnan(limits).any():
            cells[estimate_header] = "{:z,.{n}f} ({:z,.{n}f} to {:z,.{n}f})".format(
                *limits, n=decimals
            )
        rows.append(ForestRow(cells, limits, values["n_obs"] / table["n_obs"].iloc[0], not index))
    return plot_forest(
        rows,
        ax,
        left_headers=["Subgroup", *count_headers.values()],
        right_headers=[estimate_header, test_header],
        label=fill(label, 45),
        is_ratio=is_ratio,
    )
