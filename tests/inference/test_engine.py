"""The engine's choice of estimator, the consistency of its results, and its refusals."""

from dataclasses import replace

import numpy as np
import pytest

import pstrat as ps
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.moments import OutcomeFunction
from pstrat.estimands.effects import MeanEffect
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.estimates import Estimator
from pstrat.inference.population import WHOLE_STUDY, Population

from .studies import RawMoments, estimate_moments, fit_model, get_complier_moments


@pytest.fixture(scope="module")
def edited(trial):
    """A fit that reports its posterior, as one with the user's priors does."""
    return InferenceContext(replace(trial.posterior, is_edited=True))


@pytest.fixture(scope="module")
def without_exclusion(trial_data):
    strata = [ps.Stratum("never_taker", exclusion=False), "complier", "always_taker"]
    fit = fit_model(trial_data, 20, strata=strata, family="gaussian", assignment_probability=0.5)
    return InferenceContext(fit.posterior), get_complier_moments(fit.model).control


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize(
    ("context_name", "mode", "expected"),
    [
        ("trial", Mode.REPORTED, Estimator.ONE_STEP),
        ("trial", Mode.DESIGN_BASED, Estimator.ONE_STEP),
        ("trial", Mode.MODEL, Estimator.POSTERIOR),
        ("edited", Mode.REPORTED, Estimator.POSTERIOR),
        ("edited", Mode.DESIGN_BASED, Estimator.ONE_STEP),
    ],
)
def test_estimator_follows_the_mode_and_the_fit(
    request, moments, halves, is_grouped, context_name, mode, expected
):
    context, population = (
        request.getfixturevalue(context_name),
        halves if is_grouped else WHOLE_STUDY,
    )
    estimates = estimate_moments(context, moments, population, mode)
    assert estimates.estimator is expected
    assert np.array_equal(estimates.draws, estimates.model_draws) == (mode is Mode.MODEL)


def test_groups_average_to_the_whole_study(weighted_trial, trial_data, moments, halves):
    group_means = estimate_moments(weighted_trial, moments, halves).draws.mean(axis=0)
    average = np.average(group_means, 0, trial_data.groupby("is_high").weight.sum())
    expected = estimate_moments(weighted_trial, moments).draws.mean(axis=0)[0]
    np.testing.assert_allclose(average, expected, atol=1e-7)


def test_function_of_the_outcome_follows_an_uncorrected_posterior(edited, moments):
    moment = moments.treated.with_outcome_function(OutcomeFunction(edited.standardise_outcome))
    expected = estimate_moments(edited, [moments.treated]).draws
    np.testing.assert_allclose(estimate_moments(edited, [moment]).draws, expected, atol=1e-5)


def test_absent_assumption_is_refused(trial, moments):
    estimand = RawMoments(moments, frozenset({Assumption.PRINCIPAL_IGNORABILITY}))
    with pytest.raises(UnsupportedEstimandError, match="model that assumes principal ignorability"):
        compute_estimand(estimand, trial)


def test_unidentified_moment_is_estimated_only_by_the_model(without_exclusion, halves):
    context, moment = without_exclusion
    assert estimate_moments(context, [moment]).estimator is Estimator.POSTERIOR
    with pytest.raises(UnsupportedEstimandError, match="do not identify the test estimand"):
        estimate_moments(context, [moment], halves, Mode.DESIGN_BASED)
    with pytest.raises(UnsupportedEstimandError, match="do not identify the test estimand"):
        estimate_moments(context, [moment.with_outcome_function(OutcomeFunction(np.square))])


def test_group_with_one_cluster_in_an_arm_has_no_estimate(trial_data, moments):
    data = trial_data.assign(z=trial_data.site % 2)
    context = InferenceContext(
        fit_model(data, 20, cluster="site", assignment_probability=0.5).posterior
    )
    population = Population(1 * (data.site.to_numpy() >= 3))
    result = compute_estimand(RawMoments(moments), context, population)
    assert np.isnan(result[moments.treated]).mean(axis=0).tolist() == [1, 0]
    assert [warning.split(":")[0] for warning in result.warnings] == ["1 group(s) have no estimate"]


def test_groups_of_a_rare_outcome_average_to_the_overall_mean(trial_data, halves):
    """Restriction to [0, 1] raises each half's mean by more than the whole study's."""
    data = trial_data.assign(y=trial_data.index % 100 == 0)
    context = InferenceContext(fit_model(data, 100, assignment_probability=0.5).posterior)
    estimand = MeanEffect(context, context.design.primary_contrast)
    overall, groups = (compute_estimand(estimand, context, p) for p in (WHOLE_STUDY, halves))
    weights = np.bincount(halves.group_codes) * groups["first_stage"].mean(axis=0)
    for name in ("treated_mean", "control_mean"):
        average = np.average(groups[name].mean(axis=0), weights=weights)
        assert average == pytest.approx(overall[name].mean(), rel=1e-4)
