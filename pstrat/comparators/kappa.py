"""Abadie's kappa weighting, in the variants of Słoczyński, Uysal and Wooldridge's kappalate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import log_ndtr

from pstrat.comparators.guards import (
    compute_level_propensities,
    drop_single_arm_levels,
    validate_two_arm_study,
)
from pstrat.comparators.late import FirstStage, build_late_notes, compute_late, get_estimand_name
from pstrat.comparators.regression import Loss, compute_logit_loss, fit_binary_regression
from pstrat.comparators.scores import compute_inverse_probability_weights
from pstrat.comparators.small_sample import SmallSampleCorrection
from pstrat.data.arguments import require_choice
from pstrat.data.assignment import find_sampling_units
from pstrat.data.groupings import GroupingFactor, is_high_cardinality
from pstrat.data.influence import Statistic, estimate_mean, subtract_median
from pstrat.data.linear import Array, build_orthonormal_basis, compute_gram_matrix
from pstrat.data.study import Study
from pstrat.data.validation import DesignOptions, prepare_study
from pstrat.inference.robust_regression import StdErrors
from pstrat.results.estimate import Estimate

VARIANTS = ("tau_u", "tau_a10", "tau_a", "tau_a1", "tau_a0")
# A propensity score this close to 0 or 1 violates overlap. kappalate has the same tolerance.
OVERLAP_TOLERANCE = 1e-5
# With a larger fraction of violations, the estimate would not represent the sample.
_MAX_VIOLATION_FRACTION = 0.1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KappaEstimate(Estimate):
    """The result of `ps.kappa`: an `Estimate` with the rows that violate overlap.

    Attributes
    ----------
    violations : Index
        The index labels of the rows in a level with only one arm, and of those whose propensity
        score is within 1e-5 of 0 or 1, as in kappalate's `osample`.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> len(ps.kappa(ps.datasets.vitamin_a(), **roles).violations)
    0
    """

    violations: pd.Index


def kappa(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    instrument: str,
    covariates: Sequence[str] | str = (),
    variant: str = "tau_u",
    propensity: str = "cbps",
    std_errors: StdErrors = "leverage",
    **design: Unpack[DesignOptions],
) -> KappaEstimate:
    """Estimate the LATE by Abadie's kappa weighting.

    With p = P(Z = 1 | X) and d = Z / p - (1 - Z) / (1 - p), the weights are k1 = d W,
    k0 = d (W - 1) and k = 1 - W (1 - Z) / (1 - p) - (1 - W) Z / p.

        tau_u      the Wald ratio of means weighted by 1 / p and 1 / (1 - p)
        tau_a10    E(k1 Y) / E(k1) - E(k0 Y) / E(k0)
        tau_a      E(d Y) / E(k);  tau_a1 and tau_a0 divide by E(k1) and E(k0)

    The standard error accounts for the estimation of the propensity score p.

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
    variant : {"tau_u", "tau_a10", "tau_a", "tau_a1", "tau_a0"}, default "tau_u"
        The estimator. Only "tau_u" supports a dose. The last three can change if a constant is
        added to Y.
    propensity : {"cbps", "logit", "probit"}, default "cbps"
        The propensity score model. "cbps" is a logit that balances X exactly. A known
        `assignment_probability` replaces the model.
    std_errors : {"leverage", "classical"}, default "leverage"
        "leverage" is HC2 or CR2 with Satterthwaite's degrees of freedom, and a score test for a
        rare or skewed outcome. "classical" is HC0 or CR0 with the normal distribution.
    **design
        `weights`, `cluster`, `blocks`, `counts`, `assignment_probability`, `levels` and
        `missing`, as in `ps.Model`.

    Returns
    -------
    KappaEstimate
        The LATE, with the rows that violate overlap.

    Raises
    ------
    ValueError
        If a column or an option is invalid, outcomes are missing, the covariates almost
        determine the instrument, or the instrument has no effect on the treatment.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> round(ps.kappa(ps.datasets.vitamin_a(), **roles).estimate, 4)
    0.0032
    """
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "instrument": instrument}
    return estimate_kappa(
        prepare_study(data, **roles, covariates=covariates, **design),
        variant,
        propensity,
        std_errors,
    )


def estimate_kappa(
    study: Study,
    variant: str = "tau_u",
    propensity: str = "cbps",
    std_errors: StdErrors = "leverage",
) -> KappaEstimate:
    """Compute `kappa` for a prepared study."""
    require_choice("variant", variant, VARIANTS)
    require_choice("propensity", propensity, _PROPENSITY_MODELS)
    validate_two_arm_study(study, "ps.kappa")
    if study.has_dose and variant != "tau_u":
        raise ValueError(
            f"variant={variant!r} requires a binary treatment. For a dose use 'tau_u'."
        )
    original_index, study = study.index, _drop_overlap_violations(study)
    z, w = study.arm, study.treatment
    sign = 2.0 * z - 1
    units = find_sampling_units(z, study.cluster, study.groupings)
    weighting = _fit_weighting(study, propensity)
    compute_weighted_mean, notes = weighting.compute_mean, weighting.notes
    correction = SmallSampleCorrection(
        z, study.weights * weighting.inverse_probability, units, std_errors, weighting.covariates
    )
    if study.assignment_probability is not None:
        propensity = "known propensity"

    def compute_arm_contrast(values: NDArray) -> Statistic:
        return compute_weighted_mean(z * values) / compute_weighted_mean(z) - compute_weighted_mean(
            (1 - z) * values
        ) / compute_weighted_mean(1 - z)

    y, uptake = subtract_median(study.outcome), compute_arm_contrast(w)
    if variant == "tau_u":
        late = compute_late(compute_arm_contrast(y), uptake)
    elif variant == "tau_a10":
        treated_mean, control_mean = (
            compute_late(
                compute_weighted_mean(kappa_weights * y), compute_weighted_mean(kappa_weights)
            )
            for kappa_weights in (sign * w, sign * (w - 1))
        )
        late = treated_mean - control_mean
    else:
        if propensity != "cbps":  # which makes the signed weights sum to zero
            y = study.outcome
            notes += (f"{variant} depends on where the outcome's zero lies; tau_u does not.",)
        if variant == "tau_a":
            complier_share = Statistic(1.0, np.zeros(study.n_obs)) - compute_weighted_mean(w != z)
        else:
            complier_share = compute_weighted_mean(sign * (w if variant == "tau_a1" else w - 1))
        late = compute_late(compute_weighted_mean(sign * y), complier_share)

    late = correction.correct_statistic(late)
    first_stage = FirstStage.from_statistic(correction.correct_statistic(uptake), units)
    return KappaEstimate(
        violations=original_index.difference(study.index[~weighting.is_violation], sort=False),
        estimate=late.value,
        std_error=late.compute_std_error(units),
        n_obs=study.n_obs,
        estimand=get_estimand_name(study),
        method=f"kappa, {variant}, {propensity}",
        reference=correction.build_reference(late),
        notes=build_late_notes(study, late, first_stage) + notes,
    )


def _drop_overlap_violations(study: Study) -> Study:
    """Drop the levels with only one arm, for which no propensity model has a solution."""
    study = drop_single_arm_levels(study)
    for column_index, name in enumerate(study.covariate_names[: study.covariates.shape[1]]):
        column = study.covariates[:, column_index]
        if (
            np.isin(column, (0, 1)).all()
            and min(column.mean(), 1 - column.mean()) < _MAX_VIOLATION_FRACTION
        ):
            study = drop_single_arm_levels(
                study, (GroupingFactor(name, ("0", "1"), column.astype(np.intp)),)
            )
    return study


def _build_design_matrix(study: Study) -> Array:
    """Return the propensity design matrix. A grouping with many levels enters as log odds."""
    columns = [study.covariates]
    for grouping, propensity in zip(
        study.groupings, compute_level_propensities(study).T.clip(1e-3, 1 - 1e-3), strict=True
    ):
        has_many_levels = is_high_cardinality(len(grouping), study.n_obs)
        columns.append(
            np.log(propensity / (1 - propensity))[:, None]
            if has_many_levels
            else grouping.build_indicators()
        )
    return build_orthonormal_basis(np.hstack(columns), study.weights)


class _Weighting(NamedTuple):
    """A propensity model. `compute_mean` is the function g -> E{g / P(observed Z | X)}."""

    compute_mean: Callable[[NDArray], Statistic]
    inverse_probability: Array
    covariates: Array
    is_violation: NDArray[np.bool_]
    notes: tuple[str, ...]


def _fit_weighting(study: Study, model: str) -> _Weighting:
    z, weights = study.arm, study.weights
    if study.assignment_probability is not None:
        if model != "cbps":
            raise ValueError(
                f"With a known assignment_probability no {model} model is fitted. Leave out "
                "one of assignment_probability= and propensity=."
            )
        inverse_weights = compute_inverse_probability_weights(z, study.assignment_probability)
        return _Weighting(
            lambda values: estimate_mean(inverse_weights * values, weights),
            inverse_weights,
            np.empty((len(z), 0)),
            np.zeros(len(z), bool),
            (),
        )

    sign = 2.0 * z - 1
    design = _build_design_matrix(study)
    loss, likelihood = _PROPENSITY_MODELS[model]
    margin = sign * (design @ fit_binary_regression(design, z, weights, loss))
    negative_log_likelihood, hazard, _ = likelihood(margin)
    arm_probability = np.exp(-negative_log_likelihood)
    boundary_distance = np.minimum(arm_probability, 1 - arm_probability)
    is_violation = boundary_distance < OVERLAP_TOLERANCE
    if is_violation.mean() > _MAX_VIOLATION_FRACTION or arm_probability.min() < OVERLAP_TOLERANCE:
        raise ValueError(
            f"The covariates almost determine the instrument in {is_violation.sum():,} "
            f"of {study.n_obs:,} rows (propensity within {OVERLAP_TOLERANCE:g} of 0 or 1), so "
            "they cannot be weighted. Merge rare categories, use fewer covariates or "
            "leave those rows out."
        )
    _, slope, curvature = loss(margin)
    hessian = compute_gram_matrix(design, weights * curvature)

    def compute_weighted_mean(values: NDArray) -> Statistic:
        # A row influences the mean directly, and through the propensity coefficients.
        direct_mean = estimate_mean(values / arm_probability, weights)
        gradient = -design.T @ (weights * sign * hazard * values / arm_probability) / weights.sum()
        propensity_influence = (
            weights * sign * slope * (design @ np.linalg.solve(hessian, gradient))
        )
        return Statistic(direct_mean.value, direct_mean.influence + propensity_influence)

    notes = []
    if extreme_count := np.sum(boundary_distance < 0.01):
        notes.append(f"Overlap is poor: {extreme_count:,} propensities lie outside [0.01, 0.99].")
    if is_violation.any():
        notes.append(
            f"{is_violation.sum():,} of them are within {OVERLAP_TOLERANCE:g} of 0 or 1: "
            "see .violations."
        )
    return _Weighting(
        compute_weighted_mean, 1 / arm_probability, design, is_violation, tuple(notes)
    )


def _compute_cbps_loss(margin: Array) -> tuple[Array, Array, Array]:
    """Return the CBPS loss. Its slope is the inverse probability, so its minimum balances X."""
    odds = np.exp(-margin)
    return odds - margin, odds + 1, odds


def _compute_probit_loss(margin: Array) -> tuple[Array, Array, Array]:
    loss = -log_ndtr(margin)
    hazard = np.exp(loss - margin**2 / 2) / np.sqrt(2 * np.pi)
    return loss, hazard, hazard * (hazard + margin)


# Each model's training loss, and the negative log-likelihood that gives its probabilities.
_PROPENSITY_MODELS: dict[str, tuple[Loss, Loss]] = {
    "cbps": (_compute_cbps_loss, compute_logit_loss),
    "logit": (compute_logit_loss, compute_logit_loss),
    "probit": (_compute_probit_loss, _compute_probit_loss),
}
