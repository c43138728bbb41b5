"""Several outcomes of one trial, each by its posterior and by 2SLS, with adjusted p-values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.comparators.linear import estimate_itt
from pstrat.comparators.multiplicity import compute_romano_wolf_p_values
from pstrat.comparators.tsls import estimate_tsls
from pstrat.data.rows import describe_differential_attrition
from pstrat.data.study import Study
from pstrat.designs.capabilities import Capability
from pstrat.diagnostics.disagreement import find_disagreements
from pstrat.estimands.group_effects import GroupEffects
from pstrat.inference.robust_regression import StdErrors
from pstrat.results import plots
from pstrat.results.estimate import Estimate

SUMMARY_INDEX_LABEL = "summary index"
_COLUMNS = [
    "control_complier_mean",
    *(name + suffix for name in ("itt", "tsls", "posterior") for suffix in ("", "_std_error")),
    "p_value",
    "adjusted_p_value",
    "n_obs",
]


class FittedOutcome(NamedTuple):
    """One outcome's effects.

    Attributes
    ----------
    is_observed : ndarray of shape (n_trial_rows,)
        Which of the trial's rows have the outcome, or its pseudo-value.
    imputed_values : ndarray of shape (n_trial_rows,) or None
        For a summary index, the mean-imputed values that give its least-squares estimates. Their
        standard errors come from the fitted values, whose variance allows for the imputation.
    """

    is_observed: np.ndarray
    effects: GroupEffects
    alerts: tuple[str, ...]
    imputed_values: np.ndarray | None = None


class OutcomeComparison(NamedTuple):
    """The rows of `ps.results_table`, indexed by outcome and group.

    Attributes
    ----------
    test_count : int
        The size of the family over which the p-values are adjusted.
    remarks : dict of list of str
        By outcome.
    tsls_estimates : list of Estimate or None
        For each row of `frame`; None where 2SLS is not possible.
    """

    frame: pd.DataFrame
    test_count: int
    remarks: dict[str, list[str]]
    tsls_estimates: list[Estimate | None]


class _GroupRow(NamedTuple):
    values: dict[str, Any]
    influence: np.ndarray
    remarks: list[str]
    tsls: Estimate | None = None


def compare_outcomes(
    trial: Study, outcomes: Mapping[str, FittedOutcome], std_errors: StdErrors
) -> OutcomeComparison:
    """`trial` has every row that any outcome may have."""
    unit_codes = np.arange(trial.n_obs) if trial.cluster is None else trial.cluster
    arm_rows = {label: trial.arm == arm for arm, label in enumerate(trial.get_labels("instrument"))}
    frames, influences, remarks = {}, [], {}
    tsls_estimates = []
    for name, (is_observed, effects, _, imputed_values) in outcomes.items():
        study = effects.estimand.context.observation.build_complete_study()
        imputed = None if imputed_values is None else imputed_values[is_observed]
        rows = [
            _compare_group(effects, study, group, std_errors, imputed)
            for group in range(len(effects.index))
        ]
        tsls_estimates += [row.tsls for row in rows]
        frames[name] = pd.DataFrame([row.values for row in rows], effects.index)
        influences += [
            np.bincount(unit_codes[is_observed], row.influence, unit_codes.max() + 1)
            for row in rows
        ]
        remarks[name] = [*effects.result.warnings, *(text for row in rows for text in row.remarks)]
        if not effects.estimand.context.study.missing.any():
            remarks[name] += describe_differential_attrition(
                name, ~is_observed, trial.roles["instrument"], arm_rows
            )
    frame = pd.concat(frames, names=["outcome"]).reindex(columns=_COLUMNS)
    p_values = frame["p_value"].to_numpy()
    is_tested = (frame.index.get_level_values(0) != SUMMARY_INDEX_LABEL) & ~np.isnan(p_values)
    adjusted_p_values = compute_romano_wolf_p_values(
        p_values[is_tested], np.array(influences)[is_tested]
    )
    frame.loc[is_tested, "adjusted_p_value"] = adjusted_p_values
    compared = frame[["posterior", "tsls", "tsls_std_error"]].to_numpy()
    frame["disagree"] = [bool(find_disagreements(*row)) for row in compared]
    return OutcomeComparison(frame, int(is_tested.sum()), remarks, tsls_estimates)


def _compare_group(
    effects: GroupEffects,
    complete_study: Study,
    group: int,
    std_errors: StdErrors,
    imputed_values: np.ndarray | None,
) -> _GroupRow:
    context = effects.estimand.context
    is_in_group = effects.groups.codes[context.observation.is_in_complete_study] == group
    values = {
        "posterior": effects.estimates[group],
        "posterior_std_error": effects.std_errors[group],
        "n_obs": np.sum(effects.groups.codes == group),
    }
    if context.design.supports(Capability.DISCRETE_STRATA):
        values["control_complier_mean"] = effects.result["control_mean"][:, group].mean()
    prefix = "" if is_in_group.all() else f"For {plots.format_index_key(effects.index[group])}: "
    influence = np.zeros(complete_study.n_obs)
    try:
        study = complete_study if is_in_group.all() else complete_study.select_rows(is_in_group)
        itt, tsls = estimate_itt(study, std_errors), estimate_tsls(study, std_errors)
        if imputed_values is not None:
            imputed_study = replace(study, outcome=imputed_values[is_in_group])
            itt = replace(itt, estimate=estimate_itt(imputed_study, "classical").estimate)
            tsls = replace(tsls, estimate=estimate_tsls(imputed_study, "classical").estimate)
    except ValueError as error:
        return _GroupRow(values, influence, [f"{prefix}2SLS is left out. {error}"])
    influence[is_in_group] = tsls.influence
    values |= {"itt": itt.estimate, "itt_std_error": itt.std_error, "p_value": tsls.p_value}
    values |= {"tsls": tsls.estimate, "tsls_std_error": tsls.std_error}
    return _GroupRow(
        values, influence, [prefix + note for note in tsls.notes if note not in study.notes], tsls
    )
