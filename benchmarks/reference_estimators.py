"""Design-based estimates of every quantity in stress_coverage.py.

These use pstrat's private interface for two reasons. It supplies the adjusted outcomes for
censoring and missingness, and it lets all DML and AIPW estimates share one set of nuisances.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

import pstrat as ps
from pstrat.comparators.crossfit import HeldOutPredictions
from pstrat.comparators.doubly_robust import estimate_dml
from pstrat.comparators.effects import estimate_from_predictions
from pstrat.comparators.kappa import estimate_kappa
from pstrat.comparators.linear import estimate_itt
from pstrat.comparators.tsls import estimate_tsls
from pstrat.inference.observation import ObservationModel

SHARE_LABELS = [f"share of {name}" for name in ("never_taker", "complier", "always_taker")]
MEAN_LABELS = ["compliers' mean, treated", "compliers' mean, control"]
SUBGROUP_LABELS = ["group 0", "group 1"]


def compute_reference_estimates(data, roles, subgroup_masks):
    """Return (method, quantity, estimate, lower, upper) for Wald, 2SLS, kappa, DML and AIPW.

    `subgroup_masks` maps a quantity's label to the boolean mask of its rows in `data`.
    """
    specification = ps.Model(data, **roles).specification
    study = specification.inputs.add_component_covariates(specification.study)
    full_study = ObservationModel(study, specification.layout.family.horizon).build_complete_study()
    estimates = {}
    for generate_tasks in (generate_linear_tasks, generate_cross_fitted_tasks):
        for method, quantity, estimator, study in generate_tasks(full_study, subgroup_masks):
            with suppress(ValueError):  # The metrics exclude an estimator that often raises.
                estimates[method, quantity] = estimator(study)
    records = [(*key, result.estimate, *result.interval()) for key, result in estimates.items()]
    for method in ("Wald", "2SLS", "Kappa", "DML"):
        first, second = (estimates.get((method, label)) for label in SUBGROUP_LABELS)
        if first and second:
            difference = second.estimate - first.estimate
            margin = 1.96 * np.hypot(first.std_error, second.std_error)
            records.append(
                (method, "contrast", difference, difference - margin, difference + margin)
            )
    return records


def build_difference_outcomes(y, w, z):
    """Map the ITT effect and each share to the outcome whose mean difference by `z` it equals."""
    outcomes = (y, z * (1.0 - w), 1.0 * w, (z - 1.0) * w)
    return dict(zip(("intention to treat", *SHARE_LABELS), outcomes, strict=True))


def generate_linear_tasks(full_study, subgroup_masks):
    """Yield (method, quantity, estimator, study) for Wald, 2SLS and kappa weighting."""
    unadjusted_study = replace(full_study, covariates=full_study.covariates[:, :0])
    y, w, z = full_study.outcome, full_study.treatment, full_study.instrument
    ratio_outcomes = dict(zip(("LATE", *MEAN_LABELS), (y, y * w, y * (w - 1)), strict=True))
    for method, estimator, study in (
        ("Wald", estimate_tsls, unadjusted_study),
        ("2SLS", estimate_tsls, full_study),
        ("Kappa", estimate_kappa, full_study),
    ):
        for quantity, outcome in ratio_outcomes.items():
            yield method, quantity, estimator, replace(study, outcome=outcome)
        for quantity, mask in subgroup_masks.items():
            yield method, quantity, estimator, study.select_rows(mask[study.index])
        if method != "Kappa":
            for quantity, outcome in build_difference_outcomes(y, w, z).items():
                yield method, quantity, estimate_itt, replace(study, outcome=outcome)


def generate_cross_fitted_tasks(full_study, subgroup_masks):
    """Yield (method, quantity, estimator, study) for DML and AIPW, with shared nuisances."""
    try:
        dml_result = estimate_dml(full_study)
    except ValueError:
        return
    study, [nuisances] = dml_result.fitter.study, dml_result.nuisances

    def build_estimator(method, *predictions):
        def estimate_effect(study):
            fitter = replace(dml_result.fitter, study=study)
            return estimate_from_predictions(
                fitter, method, dml_result.settings, (HeldOutPredictions(*predictions),)
            )

        return estimate_effect

    propensity_score = nuisances.propensity
    outcome_means, treatment_means = nuisances.outcome, nuisances.treatment
    yield "DML", "LATE", lambda _: dml_result, study
    for quantity, mask in subgroup_masks.items():
        rows = mask[study.index]
        estimator = build_estimator(
            "DML", propensity_score[rows], outcome_means[:, rows], treatment_means[:, rows]
        )
        yield "DML", quantity, estimator, study.select_rows(rows)
    outcomes = build_difference_outcomes(study.outcome, study.treatment, study.instrument)
    # Given z, each outcome is linear in y and w, so the same formulas give its conditional means.
    means = build_difference_outcomes(outcome_means, treatment_means, np.array([[0], [1]]))
    for quantity, outcome in outcomes.items():
        itt_study = replace(study, outcome=outcome, treatment=study.instrument, instrument=None)
        estimator = build_estimator("AIPW", propensity_score, means[quantity], None)
        yield "AIPW", quantity, estimator, itt_study
