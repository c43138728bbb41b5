"""Outcome regression, inverse probability weighting, AIPW and double machine learning."""

from collections.abc import Sequence
from typing import Any, Unpack, cast

from pstrat.comparators.effects import (
    AIPW,
    DML,
    IPW,
    OUTCOME_REGRESSION,
    CrossFitEstimate,
    CrossFitSettings,
    DMLEstimate,
    estimate_effect,
)
from pstrat.comparators.guards import validate_two_arm_study
from pstrat.data.study import Study
from pstrat.data.validation import DesignOptions, prepare_study
from pstrat.inference.robust_regression import StdErrors


class CrossFitOptions(DesignOptions, total=False):
    """The design options, and the estimator options documented in `dml`."""

    outcome_learner: Any
    treatment_learner: Any
    propensity_learner: Any
    folds: Any
    n_repeats: int
    truncate: float
    n_boot: int
    random_seed: Any
    std_errors: StdErrors


_SHARED_OPTIONS = ("folds", "n_repeats", "random_seed", "std_errors")
_OPTIONS_BY_METHOD = {
    DML: (
        "outcome_learner",
        "treatment_learner",
        "propensity_learner",
        "truncate",
        *_SHARED_OPTIONS,
    ),
    AIPW: ("outcome_learner", "propensity_learner", "truncate", *_SHARED_OPTIONS),
    IPW: ("propensity_learner", "truncate", "n_boot", *_SHARED_OPTIONS),
    OUTCOME_REGRESSION: ("outcome_learner", "n_boot", *_SHARED_OPTIONS),
}


def dml(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    instrument: str,
    covariates: Sequence[str] | str = (),
    **options: Unpack[CrossFitOptions],
) -> DMLEstimate:
    """Estimate the LATE by doubly robust, cross-fitted double machine learning.

        LATE = E[score(Y)] / E[score(W)]
        score(V) = m1 - m0 + Z (V - m1) / e - (1 - Z) (V - m0) / (1 - e)

    Here e = P(Z = 1 | X) is the propensity score and mz = E(V | Z = z, X). The estimate is
    consistent if either e or all four means are correctly specified.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    treatment : str
        The treatment column, W: binary or a dose.
    instrument : str
        The binary instrument column, Z.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    **options
        The design options of `ps.Model`, and the following.

        - `outcome_learner`, `treatment_learner`, `propensity_learner` (scikit-learn estimator,
          default `Forest()`): the learners of E(Y | Z, X), E(W | Z, X) and P(Z = 1 | X).
        - `folds` (int or array-like, default 5): the number of folds, or fold labels of shape
          (n_rows,) or (n_repeats, n_rows).
        - `n_repeats` (int, default 1): the number of splits. The estimate is their median.
        - `truncate` (float in [0, 0.5), optional): fitted propensity scores are clipped to
          [truncate, 1 - truncate]. By default each arm's probability is at least 0.01, or a
          fifth of that arm's share of the sample if that is less.
        - `random_seed` (int or Generator, default 0): the seed of the folds, and of learners
          without a seed.
        - `std_errors` ({"leverage", "classical"}, default "leverage"): as in `ps.wald`.

    Returns
    -------
    DMLEstimate
        The LATE, with the methods of both `CrossFitEstimate` and `RatioEstimate`.

    Raises
    ------
    TypeError
        If an option does not apply to this estimator.
    ValueError
        If a column or an option is invalid, outcomes are missing, the arms do not overlap, or
        the instrument has no effect on the treatment.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> round(ps.dml(ps.datasets.vitamin_a(), **roles).estimate, 4)
    0.0032
    """
    roles = {"outcome": outcome, "treatment": treatment, "instrument": instrument}
    study, estimator_options = _prepare_study(data, roles, covariates, options)
    return estimate_dml(study, **estimator_options)


def aipw(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    covariates: Sequence[str] | str = (),
    **options: Unpack[CrossFitOptions],
) -> CrossFitEstimate:
    """Estimate the average treatment effect by augmented inverse probability weighting.

        ATE = E[m1 - m0 + W (Y - m1) / e - (1 - W) (Y - m0) / (1 - e)]

    Here e = P(W = 1 | X) and mw = E(Y | W = w, X), both cross-fitted. The estimate is
    consistent if X includes all confounders and either e or both means are correctly specified.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    treatment : str
        The binary treatment column, W.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    **options
        The options of `dml`, except `treatment_learner`.

    Returns
    -------
    CrossFitEstimate
        The average treatment effect, with diagnostics of the nuisance functions.

    Raises
    ------
    TypeError
        If an option does not apply to this estimator.
    ValueError
        If a column or an option is invalid, outcomes are missing, or the arms do not overlap.

    Examples
    --------
    >>> import pstrat as ps
    >>> data = ps.datasets.vitamin_a()
    >>> round(ps.aipw(data, outcome="survived", treatment="assigned").estimate, 4)
    0.0026
    """
    study, estimator_options = _prepare_study(
        data, {"outcome": outcome, "treatment": treatment}, covariates, options
    )
    return estimate_aipw(study, **estimator_options)


def ipw(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    covariates: Sequence[str] | str = (),
    **options: Unpack[CrossFitOptions],
) -> CrossFitEstimate:
    """Estimate the average treatment effect by normalised inverse probability weighting.

        ATE = E[W Y / e] / E[W / e] - E[(1 - W) Y / (1 - e)] / E[(1 - W) / (1 - e)]

    The default learner of the propensity score e is a logistic regression. The standard error
    is bootstrapped if e is fitted on covariates.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    treatment : str
        The binary treatment column, W.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    **options
        The options of `aipw` except `outcome_learner`, and `n_boot` (int, default 200), the
        number of bootstrap refits.

    Returns
    -------
    CrossFitEstimate
        The average treatment effect, with diagnostics of the nuisance functions.

    Raises
    ------
    TypeError
        If an option does not apply to this estimator.
    ValueError
        If a column or an option is invalid, outcomes are missing, or the arms do not overlap.

    Examples
    --------
    >>> import pstrat as ps
    >>> data = ps.datasets.vitamin_a()
    >>> round(ps.ipw(data, outcome="survived", treatment="assigned").estimate, 4)
    0.0026
    """
    study, estimator_options = _prepare_study(
        data, {"outcome": outcome, "treatment": treatment}, covariates, options
    )
    return estimate_ipw(study, **estimator_options)


def outcome_regression(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    covariates: Sequence[str] | str = (),
    **options: Unpack[CrossFitOptions],
) -> CrossFitEstimate:
    """Estimate the average treatment effect from a regression of the outcome in each arm.

        ATE = E[m1(X) - m0(X)]

    The default learner is a linear or logistic regression. With covariates the standard error is
    bootstrapped. A known `assignment_probability` weights the regressions.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    treatment : str
        The binary treatment column, W.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    **options
        The options of `aipw` except `propensity_learner` and `truncate`, and `n_boot` (int,
        default 200), the number of bootstrap refits.

    Returns
    -------
    CrossFitEstimate
        The average treatment effect, with diagnostics of the nuisance functions.

    Raises
    ------
    TypeError
        If an option does not apply to this estimator.
    ValueError
        If a column or an option is invalid, outcomes are missing, or the arms do not overlap.

    Examples
    --------
    >>> import pstrat as ps
    >>> data = ps.datasets.vitamin_a()
    >>> round(ps.outcome_regression(data, outcome="survived", treatment="assigned").estimate, 4)
    0.0026
    """
    study, estimator_options = _prepare_study(
        data, {"outcome": outcome, "treatment": treatment}, covariates, options
    )
    return estimate_outcome_regression(study, **estimator_options)


def estimate_dml(study: Study, **options: Any) -> DMLEstimate:
    """Compute `dml` for a prepared study."""
    return cast(DMLEstimate, _validate_and_estimate(study, DML, options))


def estimate_aipw(study: Study, **options: Any) -> CrossFitEstimate:
    """Compute `aipw` for a prepared study."""
    return _validate_and_estimate(study, AIPW, options)


def estimate_ipw(study: Study, **options: Any) -> CrossFitEstimate:
    """Compute `ipw` for a prepared study."""
    return _validate_and_estimate(study, IPW, options)


def estimate_outcome_regression(study: Study, **options: Any) -> CrossFitEstimate:
    """Compute `outcome_regression` for a prepared study."""
    return _validate_and_estimate(study, OUTCOME_REGRESSION, options)


def _prepare_study(
    data: Any, roles: dict[str, Any], covariates: Sequence[str] | str, options: CrossFitOptions
) -> tuple[Study, dict[str, Any]]:
    """Return the prepared study, and the options that are not design options."""
    estimator_options: dict[str, Any] = dict(options)
    design = {
        name: estimator_options.pop(name)
        for name in DesignOptions.__annotations__
        if name in estimator_options
    }
    return prepare_study(data, **roles, covariates=covariates, **design), estimator_options


def _validate_and_estimate(study: Study, method: str, options: dict[str, Any]) -> CrossFitEstimate:
    function_name = "ps." + method.lower().replace(" ", "_")
    if unknown_options := [
        option for option in options if option not in _OPTIONS_BY_METHOD[method]
    ]:
        choices = ", ".join([*_OPTIONS_BY_METHOD[method], *DesignOptions.__annotations__])
        raise TypeError(
            f"{function_name} has no option {unknown_options[0]!r}. Its options are: {choices}."
        )
    validate_two_arm_study(study, function_name, instrument=method == DML)
    if study.assignment_probability is not None:
        for option in ("propensity_learner", "truncate"):
            if options.get(option) is not None:
                raise ValueError(
                    f"A known assignment_probability is neither fitted nor truncated. Leave out "
                    f"one of assignment_probability= and {option}=."
                )
    return estimate_effect(study, method, CrossFitSettings(**options))
