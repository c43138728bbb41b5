"""A paper's main table: several outcomes, by 2SLS and by the posterior, in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pstrat.analysis.fit import Fit
from pstrat.analysis.model import Model
from pstrat.analysis.summary_index import SummaryIndex, build_summary_index, compute_standard_scores
from pstrat.comparators.guards import validate_two_arm_study
from pstrat.data.auxiliary import uses_auxiliaries
from pstrat.data.columns import is_missing, read_column
from pstrat.data.counts import expand_counts
from pstrat.data.events import describe_restricted_mean
from pstrat.data.frames import convert_to_frame, get_column_names, select_columns
from pstrat.data.study import Study
from pstrat.data.terms import add_covariates, normalize_names
from pstrat.data.validation import DesignOptions, prepare_study
from pstrat.diagnostics.outcome_comparison import (
    SUMMARY_INDEX_LABEL,
    FittedOutcome,
    compare_outcomes,
)
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.group_effects import EffectOptions
from pstrat.estimands.groups import RowGroups, find_groups
from pstrat.inference.robust_regression import StdErrors, validate_std_errors
from pstrat.report.outcomes import ResultsTable, format_outcomes
from pstrat.sampling.posterior import PreparedModel


def results_table(
    data: Any,
    *,
    outcomes: Sequence[str],
    treatment: str,
    instrument: str,
    covariates: Sequence[str] | str = (),
    by: str | list[str] | None = None,
    bins: int | Sequence[float] | None = None,
    index: bool | Mapping[str, int] = False,
    std_errors: StdErrors = "leverage",
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
    **options: Any,
) -> ResultsTable:
    """Estimate the effect on each of several outcomes, by 2SLS and by the posterior.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcomes : sequence of str
        The columns, each binary, numeric, ordered or a censored time.
    treatment : str
        The uptake: binary, or a dose.
    instrument : str
        The binary assignment.
    covariates : sequence of str, or str, optional
        A list of columns, or one formula.
    by : str or list of str, optional
        Columns that define a row for each group. They join the covariates.
    bins : int or sequence of float, optional
        For a numeric `by`, as in `Fit.effect`.
    index : bool or dict, default False
        Whether to add the average of the outcomes, each in standard deviations of the control arm.
        As in Kling, Liebman and Katz (2007), a row that has some of them gets its arm's mean for
        the others. A dict gives the outcomes to use, with 1 where more is better and -1 where it
        is worse.
    std_errors : {"leverage", "classical"}, default "leverage"
        "leverage" is HC2 or CR2 with Satterthwaite's degrees of freedom, and a score test for a
        rare or skewed outcome. "classical" is HC0 or CR0 with the normal distribution.
    random_seed : int or numpy.random.Generator, optional
        The seed of the random draws.
    cores : int, optional
        The chains to run at once. By default, one for each core.
    progressbar : bool, default True
        Whether to display a progress bar.
    **options
        Any other arguments of `ps.Model`, such as `blocks`, `cluster` and `weights`. With
        `missing="model"`, missing outcomes are modelled as in `ps.Model`. Otherwise each outcome
        is estimated on the rows that have it, and `missing` is the rule for the other columns.
        For censored times, `event` or `censored` is a dict by outcome, or with one outcome a
        column. `cause` and `horizon` are each a dict by outcome, or one value for all the times.

    Returns
    -------
    Table
        For each outcome and group: `control_complier_mean`; `itt`, `tsls` and `posterior`, each
        with its `_std_error`; 2SLS's `p_value`; `adjusted_p_value`, by Romano and Wolf's step-down
        over the whole table; `n_obs`; and `disagree`, which is true where the posterior and 2SLS
        differ significantly. `.fits` holds each outcome's `Fit`.

    Raises
    ------
    TypeError
        If `outcomes` is empty, or `outcome=` or `intermediate=` is given.
    ValueError
        If a column is invalid for its role.

    Examples
    --------
    >>> import pstrat as ps
    >>> trial = ps.datasets.vitamin_a()
    >>> roles = dict(treatment="received", instrument="assigned")
    >>> table = ps.results_table(trial, outcomes=["survived"], **roles, random_seed=1)
    >>> table["tsls"].round(4).tolist()
    [0.0032]
    """
    names = list(dict.fromkeys(normalize_names("outcomes", outcomes)))
    if not names or options.keys() & {"outcome", "intermediate"}:
        raise TypeError(
            "results_table takes a list of columns as outcomes=, and no outcome= or "
            "intermediate=. For those, use ps.Model."
        )
    validate_std_errors(std_errors)
    time_arguments = _pop_time_arguments(options, names)
    frame = convert_to_frame(data)
    if (counts := options.pop("counts", None)) is not None:
        frame = expand_counts(frame, counts)
    covariates = add_covariates(covariates, normalize_names("by", by), get_column_names(frame))
    roles = {"treatment": treatment, "instrument": instrument, "covariates": covariates}
    trial = _Trial.from_frame(frame, roles | options)

    # All are validated before any is fitted.
    models = {name: trial.build_model(name, **time_arguments[name]) for name in names}
    groups = find_groups(trial.study.table, models[names[0]].specification.inputs, by, bins)
    if index is not False:
        signs = dict.fromkeys(names, 1) if index is True else index
        summary_index = trial.compute_summary_index(signs, models, groups)
        index_column = {SUMMARY_INDEX_LABEL: summary_index.linearized}
        trial = replace(trial, frame=trial.frame.assign(**index_column))
        models[SUMMARY_INDEX_LABEL] = trial.build_model(SUMMARY_INDEX_LABEL)
    _share_propensity_models(models, trial)
    seeds = np.random.default_rng(random_seed).spawn(len(models))
    fits = {
        name: model._fit_from_short_run(seed, cores, progressbar)
        for (name, model), seed in zip(models.items(), seeds, strict=True)
    }
    fitted = {name: _estimate_outcome(fit, name, trial, groups) for name, fit in fits.items()}
    if index is not False:
        fitted[SUMMARY_INDEX_LABEL] = fitted[SUMMARY_INDEX_LABEL]._replace(
            imputed_values=summary_index.imputed
        )
    table = format_outcomes(
        trial.study, fitted, compare_outcomes(trial.study, fitted, std_errors), by is not None
    )
    table.notes = (*table.notes, *_describe_time_outcomes(models))
    table.fits = fits
    return table


def _pop_time_arguments(options: dict[str, Any], names: list[str]) -> dict[str, dict[str, Any]]:
    """Remove the arguments of censored times from `options`, and return them by outcome."""
    arguments: dict[str, dict[str, Any]] = {name: {} for name in names}
    for parameter in ("event", "censored", "cause", "horizon"):
        if (values := options.pop(parameter, None)) is None:
            continue
        if not isinstance(values, Mapping):
            if parameter in ("event", "censored") and len(names) > 1:
                raise TypeError(
                    f"With several outcomes, {parameter} must be a dict by outcome, such as "
                    f"{{{names[0]!r}: {values!r}}}; got {values!r}."
                )
            values = dict.fromkeys([name for name in names if arguments[name]] or names, values)
        for name, value in values.items():
            if str(name) not in arguments:
                raise ValueError(f"{parameter} has the key {name!r}; the outcomes are {names}.")
            arguments[str(name)][parameter] = value
    return arguments


def _describe_time_outcomes(models: Mapping[str, Model]) -> list[str]:
    return [
        f"For {name!r}, the outcome is "
        f"{describe_restricted_mean(horizon, model.specification.study.roles['cause'])}."
        for name, model in models.items()
        if (horizon := model.specification.layout.family.horizon) is not None
    ]


@dataclass(frozen=True, eq=False)
class _Trial:
    """The rows that are usable for any outcome, and the arguments that all the models share."""

    frame: pd.DataFrame
    arguments: dict[str, Any]
    study: Study

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, arguments: dict[str, Any]) -> Self:
        role_names = {"treatment", "instrument", "covariates", "auxiliary"}
        role_names |= DesignOptions.__annotations__.keys()
        roles = {name: value for name, value in arguments.items() if name in role_names}
        study = prepare_study(frame.reset_index(drop=True), outcome=None, **roles)
        validate_two_arm_study(study, "ps.results_table")
        return cls(frame.iloc[study.index], arguments, study)

    def find_observed_rows(self, outcome: str) -> np.ndarray:
        return ~is_missing(read_column(outcome, select_columns(self.frame, [outcome])[outcome]))

    def find_fitted_rows(self, outcome: str) -> np.ndarray:
        return self.find_observed_rows(outcome) | (self.arguments.get("missing") == "model")

    def build_model(self, outcome: str, **time_arguments: Any) -> Model:
        if not self.find_observed_rows(outcome).any():
            raise ValueError(f"The outcome {outcome!r} is missing in every row. Leave it out.")
        # One outcome may be an auxiliary variable of the others.
        names = normalize_names("auxiliary", self.arguments.get("auxiliary"))
        arguments = self.arguments | time_arguments
        arguments["auxiliary"] = [name for name in names if name != outcome]
        return Model(self.frame[self.find_fitted_rows(outcome)], outcome=outcome, **arguments)

    def compute_summary_index(
        self, signs: Mapping[str, int], models: Mapping[str, Model], groups: RowGroups
    ) -> SummaryIndex:
        if not signs or not signs.keys() <= models.keys() or not set(signs.values()) <= {1, -1}:
            raise ValueError(
                f"index takes True, or a dict from some of {list(models)} to 1 or -1; "
                f"got {signs!r}."
            )
        if any(uses_auxiliaries(models[name].specification.study) for name in signs):
            raise ValueError(
                "index= gives a missing outcome its arm's mean, and so cannot use auxiliary=. "
                "Compute the index as a column, and list it in outcomes=."
            )
        if timed_names := [n for n in signs if models[n].specification.study.event is not None]:
            raise ValueError(
                f"index cannot average the censored times {timed_names}. Pass a dict of the other "
                "outcomes as index=."
            )
        scores = {name: np.full(len(self.frame), np.nan) for name in signs}
        for name, sign in signs.items():
            standard_scores = compute_standard_scores(name, models[name].specification.study)
            scores[name][self.find_fitted_rows(name)] = sign * standard_scores
        return build_summary_index(scores, self.study, groups.codes)


def _share_propensity_models(models: Mapping[str, Model], trial: _Trial) -> None:
    """Fit the propensity score once for all the outcomes that use the same rows."""
    first_models: dict[bytes, Model] = {}
    for name, model in models.items():
        first_model = first_models.setdefault(trial.find_fitted_rows(name).tobytes(), model)
        if model is not first_model:
            propensity = first_model.prepared_model.feature_map.propensity
            model.prepared_model = PreparedModel.from_specification(model.specification, propensity)


def _estimate_outcome(fit: Fit, name: str, trial: _Trial, trial_groups: RowGroups) -> FittedOutcome:
    is_fitted = trial.find_fitted_rows(name)
    is_observed = is_fitted.copy()
    is_observed[is_fitted] = fit._context.observation.is_in_complete_study
    groups = trial_groups.select_rows(is_fitted)
    groups = replace(groups, codes=groups.codes[is_fitted])
    estimand = MeanEffect(fit._context, fit._design.primary_contrast)
    return FittedOutcome(
        is_observed, fit._estimate_groups(estimand, groups, EffectOptions()), fit.alerts
    )
