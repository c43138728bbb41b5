"""Nonparametric bounds on a principal stratum's effect and on the average treatment effect."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import truediv
from typing import Any, Unpack

from pstrat.comparators.cell_estimator import (
    build_cell_estimator,
    estimate_limits,
    weight_by_propensity,
)
from pstrat.comparators.complier_bounds import estimate_complier_bounds
from pstrat.comparators.crossfit import CrossFitter
from pstrat.comparators.guards import validate_two_arm_study
from pstrat.comparators.learners import Forest
from pstrat.comparators.principal import PrincipalScoreEstimator
from pstrat.comparators.truncation import truncate_propensity
from pstrat.data.study import Study
from pstrat.data.validation import DesignOptions, prepare_study
from pstrat.designs.intermediate import build_event_strata
from pstrat.designs.strata import EVENTS
from pstrat.estimands.balke_pearl import BalkePearlBounds, require_binary_study
from pstrat.estimands.fit_bounds import validate_bound_options
from pstrat.estimands.trimming_bounds import TrimmingBounds
from pstrat.inference.observation import ObservationModel
from pstrat.results.bounds import Bounds


def bounds(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    intermediate: str | None = None,
    instrument: str | None = None,
    covariates: Sequence[str] | str = (),
    stratum: str = "always",
    monotonicity: str | bool = "conditional",
    dominance: bool = False,
    event: str | None = None,
    horizon: float | None = None,
    random_seed: int = 0,
    **design: Unpack[DesignOptions],
) -> Bounds:
    """Estimate nonparametric bounds on an effect, with a confidence interval for the effect.

    With `intermediate`, the effect is that in a principal stratum, and the bounds are Lee's as
    Semenova generalises them, or Zhang and Rubin's. Covariates tighten them. With `instrument`, it
    is the average treatment effect, and the bounds are Balke and Pearl's. With both, it is the
    effect among the compliers in a principal stratum, and the bounds are Chen and Flores's.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column. With `instrument` alone it must be binary.
    treatment : str
        A binary column: the uptake with `instrument`, and otherwise the assignment.
    intermediate : str, optional
        The binary column of an event after assignment, such as survival.
    instrument : str, optional
        The binary assignment column.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    stratum : {"always", "if_treated", "if_control", "never"}, default "always"
        With `intermediate`, the principal stratum. All but "always" need outcomes in rows
        without the event.
    monotonicity : {"conditional", "increasing", "decreasing"} or bool, default "conditional"
        With `intermediate`, the direction in which the treatment can move the event. By default,
        or with True, there is one at any covariate values, and it may vary with them. A note says
        so if the data refute a prespecified direction. False assumes no monotonicity.
    dominance : bool, default False
        With `intermediate`, whether in each arm the mean outcome of the always stratum is at
        least that of the other units with the event.
    event : str, optional
        For right-censored times, a binary column that is 1 where the event was observed.
    horizon : float, optional
        For right-censored times, the upper limit of the restricted mean.
    random_seed : int, default 0
        The seed of the folds and the learners.
    **design
        `weights`, `cluster`, `blocks`, `counts`, `assignment_probability`, `levels` and
        `missing`, as in `ps.Model`.

    Returns
    -------
    Bounds
        The bounds `lower` and `upper`, and the confidence interval `interval()`.

    Raises
    ------
    TypeError
        If neither `intermediate` nor `instrument` is given.
    ValueError
        If a column is invalid, or `stratum` or `dominance` is set without `intermediate`.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> result = ps.bounds(ps.datasets.vitamin_a(), **roles)
    >>> print(f"{result.lower:.3f} {result.upper:.3f}")
    -0.195 0.005
    """
    if intermediate is None and instrument is None:
        raise TypeError("bounds needs intermediate=, an event such as survival, or instrument=.")
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "event": event}
    roles |= {"intermediate": intermediate, "instrument": instrument}
    study = prepare_study(data, **roles, covariates=covariates, monotone=False, **design)
    validate_bound_options(monotonicity, dominance)
    if study.has_joint_uptake:
        return estimate_complier_bounds(
            study, stratum, monotonicity, dominance, horizon, random_seed
        )
    if instrument is None:
        return _estimate_trimming_bounds(
            study, stratum, monotonicity, dominance, horizon, random_seed
        )
    if dominance or stratum != "always" or monotonicity not in (True, "conditional"):
        raise ValueError(
            "dominance and stratum require intermediate=, as does monotonicity. Balke and Pearl's "
            "bounds are on the average effect in everyone, and do not assume monotonicity; got "
            f"{dominance=}, {stratum=} and {monotonicity=}."
        )
    return _estimate_balke_pearl_bounds(study, random_seed)


def _estimate_trimming_bounds(
    study: Study,
    stratum: str,
    monotonicity: str | bool,
    dominance: bool,
    horizon: float | None,
    seed: int,
) -> Bounds:
    assumption = monotonicity if isinstance(monotonicity, str) else "conditional"
    principal = PrincipalScoreEstimator.from_study(study, "ps.bounds", horizon, seed, assumption)
    feasible_effect, increasing_probability, notes = None, None, []
    if monotonicity:
        feasible_effect = principal.estimate(stratum, "multiply_robust").estimate
        increasing_probability = principal.increasing_probability
        notes = principal.describe_direction()
    estimator, outcome_scale = principal.build_cell_estimator(stratum)
    sample = weight_by_propensity(principal.fitter, principal.propensity)
    estimand = TrimmingBounds(
        estimator, sample, outcome_scale, stratum, increasing_probability, dominance
    )
    evaluate_bounds = partial(estimand.evaluate_bounds, divide=truediv)
    limits = estimate_limits(estimand.build_moments(), evaluate_bounds, estimator, sample)
    result = estimand.build_result(limits, feasible_effect=feasible_effect)
    return replace(result, notes=(*notes, *sample.study.notes))


def _estimate_balke_pearl_bounds(study: Study, seed: int) -> Bounds:
    require_binary_study(study)
    validate_two_arm_study(study, "ps.bounds")
    learners = dict.fromkeys(("propensity", "outcome", "treatment"), Forest())
    fitter = CrossFitter.from_study(study, learners, 5, 1, seed, reweight=False)
    study, nuisances = fitter.study, fitter.fit_nuisances(0)
    assert nuisances.treatment is not None
    # Every pattern of uptake is allowed, so the strata assume nothing.
    strata = build_event_strata(list(EVENTS), is_truncated=False, is_ignorable=False)
    cell_means = {cell: nuisances.outcome[cell.arm] for cell in strata.cells}
    estimator, _ = build_cell_estimator(
        strata, ObservationModel(study), nuisances.treatment, cell_means
    )
    sample = weight_by_propensity(fitter, truncate_propensity(study, nuisances.propensity))
    estimand = BalkePearlBounds(strata, study)
    return estimand.build_result(
        estimate_limits(estimand.build_moments(), estimand.evaluate_bounds, estimator, sample)
    )
