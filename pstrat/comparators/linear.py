"""The Wald estimator, the intention-to-treat effect and the first stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from pstrat.comparators.censored_times import CensoringOptions, estimate_mean_effect
from pstrat.comparators.guards import (
    build_interval_notes,
    compute_design_weights,
    compute_level_propensities,
    drop_single_arm_levels,
    validate_two_arm_study,
)
from pstrat.comparators.late import (
    FirstStage,
    RatioEstimate,
    RatioStatistics,
    build_late_notes,
    get_estimand_name,
)
from pstrat.data.assignment import find_sampling_units
from pstrat.data.assignment_weights import compute_assignment_weights
from pstrat.data.influence import subtract_median
from pstrat.data.linear import Array, Projection
from pstrat.data.regressor import Regressor
from pstrat.data.study import Study
from pstrat.data.validation import prepare_study
from pstrat.inference.robust_regression import RobustRegression, StdErrors
from pstrat.results.estimate import Estimate


def wald(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    instrument: str,
    covariates: Sequence[str] | str = (),
    std_errors: StdErrors = "leverage",
    horizon: float | None = None,
    **design: Unpack[CensoringOptions],
) -> RatioEstimate:
    """Estimate the LATE by the Wald ratio, for an unconditionally randomised instrument.

        LATE = {E(Y | Z = 1) - E(Y | Z = 0)} / {E(W | Z = 1) - E(W | Z = 0)}

    With blocks, each difference is taken within blocks and averaged by block size.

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
        Must be empty. `ps.tsls` adjusts for covariates.
    std_errors : {"leverage", "classical"}, default "leverage"
        "leverage" is HC2 or CR2 with Satterthwaite's degrees of freedom, and a score test for a
        rare or skewed outcome. "classical" is HC0 or CR0 with the normal distribution.
    horizon : float, optional
        For censored times, the upper limit of the restricted mean, as in `ps.Model`.
    **design
        `weights`, `cluster`, `blocks`, `counts`, `assignment_probability`, `levels`,
        `missing`, `event`, `censored` and `cause`, as in `ps.Model`.

    Returns
    -------
    RatioEstimate
        The LATE, with its first stage and Anderson-Rubin confidence set.

    Raises
    ------
    ValueError
        If covariates are given, a column is invalid, outcomes are missing, or the instrument
        has no effect on the treatment.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> round(ps.wald(ps.datasets.vitamin_a(), **roles).estimate, 4)
    0.0032
    """
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "instrument": instrument}
    study = prepare_study(data, **roles, covariates=covariates, **design)
    return estimate_mean_effect(partial(estimate_wald, std_errors=std_errors), study, horizon)


def itt(
    data: Any,
    *,
    outcome: str,
    instrument: str,
    covariates: Sequence[str] | str = (),
    treatment: str | None = None,
    std_errors: StdErrors = "leverage",
    horizon: float | None = None,
    **design: Unpack[CensoringOptions],
) -> Estimate:
    """Estimate the intention-to-treat effect by regressing the outcome on the instrument.

    It is the numerator of 2SLS, with the same covariates, blocks and standard errors.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column, Y.
    instrument : str
        The binary assignment column.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    treatment : str, optional
        Ignored. It is accepted so that one dict of roles serves every estimator.
    std_errors : {"leverage", "classical"}, default "leverage"
        "leverage" is HC2 or CR2 with Satterthwaite's degrees of freedom, and a score test for a
        rare or skewed outcome. "classical" is HC0 or CR0 with the normal distribution.
    horizon : float, optional
        For censored times, the upper limit of the restricted mean, as in `ps.Model`.
    **design
        `weights`, `cluster`, `blocks`, `counts`, `assignment_probability`, `levels`,
        `missing`, `event`, `censored` and `cause`, as in `ps.Model`.

    Returns
    -------
    Estimate
        The instrument's coefficient, with a robust or clustered standard error.

    Raises
    ------
    ValueError
        If a column is invalid, outcomes are missing, or the covariates determine the instrument.

    Examples
    --------
    >>> import pstrat as ps
    >>> data = ps.datasets.vitamin_a()
    >>> round(ps.itt(data, outcome="survived", instrument="assigned").estimate, 4)
    0.0026
    """
    roles: dict[str, Any] = {"outcome": outcome, "treatment": None, "instrument": instrument}
    study = prepare_study(data, **roles, covariates=covariates, **design)
    return estimate_mean_effect(partial(estimate_itt, std_errors=std_errors), study, horizon)


def estimate_wald(study: Study, std_errors: StdErrors = "leverage") -> RatioEstimate:
    """Compute `wald` for a prepared study."""
    validate_two_arm_study(study, "ps.wald")
    if study.covariates.shape[1] or len(study.groupings) > (study.blocks is not None):
        raise ValueError(
            "ps.wald cannot adjust for covariates. Use ps.tsls, which does, or leave them out."
        )
    if study.blocks is not None and study.assignment_probability is None:
        study = drop_single_arm_levels(study)
        study = replace(study, assignment_probability=compute_level_propensities(study)[:, 0])
    responses, units = [subtract_median(study.outcome), study.treatment], study.cluster
    assignment_weights = compute_assignment_weights(study.arm, study.weights, study.groupings)
    if np.array_equal(assignment_weights, study.weights):
        regression = build_instrument_regression(study, std_errors)
    else:
        # Fixed effects of small blocks would cancel the sampling weights within them.
        units = find_sampling_units(study.arm, study.cluster, study.groupings)
        responses = [values - _predict_from_block(study, values) for values in responses]
        unblocked_study = replace(study, groupings=(), cluster=units)
        regression = build_instrument_regression(unblocked_study, std_errors)
    effect, uptake = map(regression.estimate_slope, responses)
    ratio = RatioStatistics.from_effects(effect, uptake, units)
    _, residuals = regression.estimate_coefficients(responses[0] - ratio.estimate * responses[1])
    return RatioEstimate(
        estimate=ratio.estimate,
        std_error=ratio.std_error,
        n_obs=study.n_obs,
        estimand=get_estimand_name(study),
        method="Wald",
        reference=regression.build_reference(residuals / uptake.value),
        notes=build_late_notes(study, effect / uptake, ratio.first_stage),
        first_stage=ratio.first_stage,
        ratio=ratio,
    )


def _predict_from_block(study: Study, values: Array) -> Array:
    """Predict `values` by the midpoint of the arms' means in the block, less the row's unit."""
    # The prediction is independent of the row's arm and weight, so subtracting it removes the
    # block's effect without bias. It is the overall mean where an arm of the block has one unit.
    (blocks,) = study.groupings
    units = np.arange(study.n_obs) if study.cluster is None else study.cluster
    cells = np.unique(units * len(blocks) + blocks.codes, return_inverse=True)[1]

    def sum_other_units(row_values: Array) -> Array:
        return blocks.sum_by_level(row_values)[blocks.codes] - np.bincount(cells, row_values)[cells]

    arm_masks = [1.0 * (study.arm == arm) for arm in (0, 1)]
    counts = np.array([sum_other_units(mask) for mask in arm_masks])
    means = np.array([sum_other_units(mask * values) for mask in arm_masks]) / counts.clip(1)
    is_predictable = blocks.sum_by_level(counts.min(axis=0) == 0)[blocks.codes] == 0
    return np.where(is_predictable, means.mean(axis=0), values.mean())


def estimate_itt(study: Study, std_errors: StdErrors = "leverage") -> Estimate:
    """Compute `itt` for a prepared study."""
    validate_two_arm_study(study, "ps.itt")
    regression, outcome = (
        build_instrument_regression(study, std_errors),
        subtract_median(study.outcome),
    )
    effect = regression.estimate_slope(outcome)
    return Estimate(
        estimate=effect.value,
        std_error=effect.compute_std_error(study.cluster),
        n_obs=study.n_obs,
        estimand="Intention to treat",
        method="least squares",
        reference=regression.build_reference(regression.estimate_coefficients(outcome)[1]),
        notes=build_interval_notes(study, effect),
    )


def build_projection(study: Study) -> Projection:
    """Return the projection on the covariates and blocks, under the design weights."""
    if study.assignment_probability is None:
        return study.projection
    return Projection.from_covariates(
        study.covariates, study.groupings, compute_design_weights(study)
    )


def build_instrument_regression(
    study: Study, std_errors: StdErrors = "leverage"
) -> RobustRegression:
    """Return the regression on the arm, given the covariates and blocks."""
    regressor = Regressor.from_column(study.arm, build_projection(study), study.arm_role)
    return RobustRegression(regressor.projection, regressor.residual, study.cluster, std_errors)


def estimate_linear_first_stage(study: Study) -> FirstStage:
    """Estimate a binary instrument's coefficient in the regression of uptake on it and X.

    Returns
    -------
    FirstStage
        The coefficient and its standard error.

    Raises
    ------
    ValueError
        If the covariates determine the instrument, or leave no residual degrees of freedom.
    """
    return FirstStage.from_statistic(
        build_instrument_regression(study).estimate_slope(study.uptake), study.cluster
    )
