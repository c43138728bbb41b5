"""A journal's instrumental-variables table, for several specifications in one call."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from pstrat.analysis.model import Model
from pstrat.comparators.specification import SpecificationRegressions
from pstrat.comparators.tsls import prepare_iv_study
from pstrat.data.validation import DesignOptions
from pstrat.inference.robust_regression import StdErrors, validate_std_errors
from pstrat.report.specifications import SpecificationResult, format_specifications
from pstrat.results.regression_table import RegressionTable

_REQUIRED_ROLES = ("outcome", "treatment", "instrument")
_REGRESSION_ARGUMENTS = {*_REQUIRED_ROLES, "covariates", *DesignOptions.__annotations__}
_MODEL_ARGUMENTS = {"family", "link", "strata", "strata_model", "outcome_model"}
_DEFAULT_STAR_LEVELS = (0.1, 0.05, 0.01)


def tabulate_iv(
    data: Any,
    specifications: Mapping[Any, Mapping[str, Any]] | Sequence[Mapping[str, Any]] = ({},),
    *,
    posterior: bool = True,
    labels: Mapping[Any, str] | None = None,
    stars: bool | Sequence[float] = False,
    std_errors: StdErrors = "leverage",
    random_seed: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
    **roles: Any,
) -> RegressionTable:
    """Tabulate OLS, the first stage, the reduced form, 2SLS and the posterior side by side.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    specifications : dict or list of dict, default one specification
        For each column, the arguments that replace those in `roles`, and optionally its own
        `data`. A dict's keys are the headers; a list is numbered "(1)", "(2)" and so on.
    posterior : bool, default True
        Whether to fit `ps.Model` to each specification. One that it does not accept has an empty
        cell and a note.
    labels : dict, optional
        The text to print for a column of `data`, a specification, or a row such as "2SLS".
    stars : bool or sequence of float, default False
        The significance levels to mark. True means 0.1, 0.05 and 0.01. The posterior has no stars.
    std_errors : {"leverage", "classical"}, default "leverage"
        As in `ps.tsls`.
    random_seed : int or numpy.random.Generator, optional
        The seed of the posteriors.
    cores : int, optional
        The chains to run at once. By default, one for each core.
    progressbar : bool, default True
        Whether to show the samplers' progress.
    **roles
        The arguments that the specifications share: those of `ps.tsls`, and `family`, `link`,
        `strata`, `strata_model` and `outcome_model` of `ps.Model`.

    Returns
    -------
    Table
        One column for each specification. The rows are "OLS", "First stage", "Reduced form",
        "2SLS" and "Posterior", each followed by its "... std. error"; "Effective F"; the limits
        "Anderson-Rubin lower" and "Anderson-Rubin upper"; the controls; and "N".
        `.results[key]` holds a specification's `regressions` and `fit`.

    Raises
    ------
    TypeError
        If a specification is not a dict, lacks a role, or has an unknown argument.
    ValueError
        If `stars` is not between 0 and 1, or `ps.tsls` refuses a specification.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> table = ps.tabulate_iv(ps.datasets.vitamin_a(), **roles, posterior=False)
    >>> table.loc[["OLS", "First stage", "2SLS"], "(1)"].round(4).tolist()
    [0.0065, 0.8, 0.0032]
    """
    validate_std_errors(std_errors)
    star_levels, printed_labels = _read_star_levels(stars), _read_labels(labels)
    arguments = _read_specifications(specifications, {"data": data, **roles})
    # All are validated before any is sampled.
    regressions = {
        name: _run_regressions(name, entry, std_errors) for name, entry in arguments.items()
    }
    results = {}
    for name, seed in zip(
        arguments, np.random.default_rng(random_seed).spawn(len(arguments)), strict=True
    ):
        model, refusal = _build_model(arguments[name]) if posterior else (None, None)
        fit = model and model.fit(cores=cores, random_seed=seed, progressbar=progressbar)
        results[name] = SpecificationResult(regressions[name], fit, refusal)
    return format_specifications(results, printed_labels, star_levels)


def _read_specifications(specifications: Any, shared: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    if isinstance(specifications, list | tuple):
        specifications = {f"({number})": entry for number, entry in enumerate(specifications, 1)}
    if not (
        isinstance(specifications, Mapping)
        and specifications
        and all(isinstance(entry, Mapping) for entry in specifications.values())
    ):
        raise TypeError(
            "specifications must be a list or dict of dicts of arguments, such as "
            f"[{{}}, {{'covariates': ['age']}}]; got {specifications!r}."
        )
    arguments = {name: shared | dict(entry) for name, entry in specifications.items()}
    accepted = {"data", *_REGRESSION_ARGUMENTS, *_MODEL_ARGUMENTS}
    for name, entry in arguments.items():
        if unknown := sorted(map(str, entry.keys() - accepted)):
            raise TypeError(
                f"Specification {name!r} has the unknown arguments {unknown}. "
                f"It takes {sorted(accepted)}."
            )
        if missing := [role for role in _REQUIRED_ROLES if entry.get(role) is None]:
            raise TypeError(
                f"Specification {name!r} lacks {missing}. Pass them in it, or as keywords for all."
            )
    return arguments


def _read_star_levels(stars: Any) -> list[float]:
    if isinstance(stars, bool):
        return list(_DEFAULT_STAR_LEVELS) if stars else []
    if np.ndim(stars) != 1 or not all(isinstance(p, Real) and 0 < float(p) < 1 for p in stars):
        raise ValueError(
            f"stars must be True, False or levels between 0 and 1, such as [0.05]; got {stars!r}."
        )
    return sorted(set(stars), reverse=True)


def _read_labels(labels: Any) -> dict[Any, str]:
    if labels is not None and not isinstance(labels, Mapping):
        raise TypeError(f"labels must be a dict, such as {{'y': 'Earnings'}}; got {labels!r}.")
    return {name: str(text) for name, text in (labels or {}).items()}


def _run_regressions(
    name: Any, arguments: dict[str, Any], std_errors: StdErrors
) -> SpecificationRegressions:
    roles = {key: value for key, value in arguments.items() if key in _REGRESSION_ARGUMENTS}
    try:
        study = prepare_iv_study(arguments["data"], **roles)
        return SpecificationRegressions.from_study(study, std_errors)
    except ValueError as error:
        raise ValueError(f"In specification {name!r}: {error}") from error


def _build_model(arguments: dict[str, Any]) -> tuple[Model | None, str | None]:
    """Return the model, or else the reason why it has no posterior comparable with 2SLS."""
    try:
        model = Model(**arguments)
    except ValueError as error:
        if arguments.keys() & _MODEL_ARGUMENTS:  # The error may be in those arguments.
            raise
        return None, str(error)
    if (arm_count := model.specification.study.n_arms) > 2:
        return None, f"The instrument has {arm_count} arms, so ps.Model reports several effects."
    return model, None
