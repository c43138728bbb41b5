"""Readers of the frequentist comparators. Each runs only where its own assumptions hold."""

import numpy as np

import pstrat as ps

from . import estimands
from .conditions import (
    has_binary_instrument,
    has_complete_outcomes,
    has_dose,
    has_exclusion,
    has_intermediate,
    has_latent_missingness,
    has_principal_scores,
    is_linear_iv_consistent,
    is_logit_propensity_correct,
    is_score_weighting_consistent,
    is_selected,
    is_wald_consistent,
    runs_cross_fitting,
    runs_slow_outputs,
)
from .effect_outputs import expect_effect
from .records import build_record, read_estimate, read_interval, read_row
from .registry import define_output


def _is_iv_row_valid(study):
    return has_exclusion(study) and not has_latent_missingness(study)


def _define_comparison_row(label, condition, may_be_absent=lambda study: False):
    def read_records(study):
        table = study.call_fit("compare")
        if label in table.index:
            yield read_row(label, table.loc[label], expect_effect(study))
        elif not may_be_absent(study):
            notes = [note for note in table.notes if label in note]
            raise KeyError(f"Fit.compare has no row {label!r}. Its notes: {notes}")

    def is_valid(study):
        return runs_slow_outputs(study) and condition(study)

    return define_output(f"compare: {label}", "Fit.compare", is_valid)(read_records)


read_posterior_row = _define_comparison_row("Posterior", lambda study: True)
read_doubly_robust_row = _define_comparison_row(
    "Doubly robust posterior", lambda study: True, has_latent_missingness
)
read_tsls_row = _define_comparison_row(
    "2SLS", lambda study: _is_iv_row_valid(study) and is_linear_iv_consistent(study)
)
read_kappa_row = _define_comparison_row(
    "Kappa", lambda study: _is_iv_row_valid(study) and is_logit_propensity_correct(study)
)
read_dml_row = _define_comparison_row("DML", _is_iv_row_valid)
read_multiply_robust_row = _define_comparison_row("Multiply robust", has_principal_scores)
read_score_weighting_row = _define_comparison_row(
    "Principal-score weighting",
    lambda study: has_principal_scores(study) and is_score_weighting_consistent(study),
)


@define_output("ps.compare", "ps.compare")
def read_comparison(study):
    yield read_row("fit", ps.compare({"fit": study.fit}).loc["fit"], expect_effect(study))


def _define_late_estimator(name, condition, **overrides):
    def read_records(study):
        result = getattr(ps, name)(study.data, **study.comparator_arguments | overrides)
        yield read_estimate(name, result, expect_effect(study))

    def is_valid(study):
        return has_binary_instrument(study) and has_complete_outcomes(study) and condition(study)

    return define_output(f"ps.{name}", f"ps.{name}", is_valid)(read_records)


read_wald = _define_late_estimator("wald", is_wald_consistent, covariates=())
read_tsls = _define_late_estimator("tsls", is_linear_iv_consistent)
read_ujive = _define_late_estimator("estimate_iv", is_linear_iv_consistent)
read_kappa = _define_late_estimator("kappa", is_logit_propensity_correct)
read_dml = _define_late_estimator("dml", runs_cross_fitting)


@define_output(
    "ps.estimate_iv: liml",
    "ps.estimate_iv",
    lambda s: has_binary_instrument(s) and has_complete_outcomes(s) and is_linear_iv_consistent(s),
)
def read_liml(study):
    """LIML, and its Anderson-Rubin set if that is one bounded interval."""
    result = ps.estimate_iv(study.data, **study.comparator_arguments, method="liml")
    yield read_estimate("liml", result, expect_effect(study))
    intervals = result.anderson_rubin().intervals
    if len(intervals) == 1 and np.isfinite(intervals[0]).all():
        yield read_interval("Anderson-Rubin", result.estimate, *intervals[0], expect_effect(study))


def _define_assignment_estimator(name, arm_role, condition):
    """With the arm as its treatment or instrument, it estimates the intention to treat."""

    def read_records(study):
        builder = study.builder
        roles = {"outcome": builder.columns["outcome"], arm_role: builder.columns["arm"]}
        options = builder.build_design_options(with_uptake=False)
        result = getattr(ps, name)(study.data, **roles, covariates=builder.covariates, **options)
        yield read_estimate(name, result, study.compute_expectation(estimands.compute_itt))

    def is_valid(study):
        has_itt = study.model.arm_count == 2 and not study.model.is_truncated
        return has_itt and has_complete_outcomes(study) and condition(study)

    return define_output(f"ps.{name}", f"ps.{name}", is_valid)(read_records)


read_itt = _define_assignment_estimator("itt", "instrument", is_linear_iv_consistent)
read_aipw = _define_assignment_estimator("aipw", "treatment", lambda s: is_selected(s, 0, 3))
read_ipw = _define_assignment_estimator(
    "ipw",
    "treatment",
    lambda study: is_selected(study, 1, 3) and is_logit_propensity_correct(study),
)
read_outcome_regression = _define_assignment_estimator(
    "outcome_regression",
    "treatment",
    lambda study: is_selected(study, 2, 3) and is_linear_iv_consistent(study),
)


@define_output(
    "ps.principal_score",
    "ps.principal_score",
    lambda s: (
        has_intermediate(s)
        and has_principal_scores(s)
        and s.axes.missingness == "none"
        and runs_cross_fitting(s)
    ),
)
def read_principal_score(study):
    key = study.model.effect_strata[study.seed % len(study.model.effect_strata)]
    result = ps.principal_score(study.data, **study.comparator_arguments, stratum=key)
    expectation = study.compute_expectation(estimands.compute_effect, study.model.strata[key])
    yield read_estimate(key, result, expectation)


@define_output(
    "ps.tabulate_iv",
    "ps.tabulate_iv",
    lambda s: has_binary_instrument(s) and has_complete_outcomes(s) and is_linear_iv_consistent(s),
)
def read_iv_table(study):
    """The posterior's row is `Fit.late`, which has its own oracle."""
    column = ps.tabulate_iv(study.data, **study.comparator_arguments, posterior=False)["(1)"]
    itt = study.compute_expectation(estimands.compute_itt)
    for row, expectation in {"2SLS": expect_effect(study), "Reduced form": itt}.items():
        yield build_record(row, column[row], column[f"{row} std. error"], None, expectation)


def has_results_table(study):
    # It samples until convergence, which takes minutes with a GLM effect for each pair.
    if study.axes.assignment == "pairs" and study.axes.components == "glm":
        return False
    is_selected_study = study.axes.missingness != "none" or is_selected(study, 1, 2)
    return has_binary_instrument(study) and is_selected_study


@define_output("ps.results_table", "ps.results_table", has_results_table)
def read_results_table(study):
    row = study.results_table.iloc[0]
    expectations = {"posterior": expect_effect(study)}
    if has_complete_outcomes(study) and is_linear_iv_consistent(study):
        expectations["tsls"] = expectations["posterior"]
        expectations["itt"] = study.compute_expectation(estimands.compute_itt)
    for column, expectation in expectations.items():
        yield build_record(column, row[column], row[f"{column}_std_error"], None, expectation)
    if not has_dose(study):
        column = "control_complier_mean"
        expectation = study.compute_expectation(estimands.compute_mean, study.primary_stratum, 1)
        yield build_record(column, row[column], np.nan, None, expectation, is_model_based=True)
