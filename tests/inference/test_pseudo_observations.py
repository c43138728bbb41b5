"""Half an event and half a non-event in each cell keep an interval open."""

import numpy as np
import pytest

from pstrat.designs.moments import OUTCOME, OutcomeFunction, WeightFunction
from pstrat.inference.nuisances import Nuisances
from pstrat.inference.pseudo_observations import (
    compute_function_pseudo_influence,
    compute_response_pseudo_covariance,
)

from .studies import (
    build_estimator,
    build_model,
    build_sample,
    evaluate_cells,
    get_complier_moments,
)


def build_inputs(data, **options):
    """Return an estimator at the cells' empirical means, the compliers' moments and the sample."""
    model = build_model(data, **options)
    probabilities = evaluate_cells(model, lambda arm, w: (data.w[data.z == arm] == w).mean())
    means = evaluate_cells(model, lambda *cell: data.groupby(["z", "w"]).y.mean()[cell])
    estimator = build_estimator(model, Nuisances(probabilities, probabilities, {OUTCOME: means}))
    return estimator, get_complier_moments(model), build_sample(model.specification.study)


@pytest.fixture(scope="module")
def no_control_events(trial_data):
    return trial_data.assign(y=trial_data.w * (trial_data.y > 7))


def test_cells_without_events_get_the_variance_of_half_an_event(no_control_events):
    estimator, moments, sample = build_inputs(no_control_events)
    assert not estimator.estimate_moments([moments.control], sample).influence.any()
    expected = 0.5 * np.sum(no_control_events.z.value_counts() ** -2.0)
    covariance = compute_response_pseudo_covariance(estimator, [moments.control], sample)
    assert covariance.item() == pytest.approx(expected)


def test_indicator_without_events_gets_the_variance_of_half_an_event(trial_data):
    estimator, moments, sample = build_inputs(trial_data)
    function = OutcomeFunction(lambda y: y > trial_data.y[trial_data.w == 0].max())
    moment = moments.control.with_outcome_function(function)
    influence = compute_function_pseudo_influence(estimator, [moment], sample)
    assert np.sum(influence**2) == pytest.approx(0.5 * np.sum(trial_data.z.value_counts() ** -2.0))


def test_continuous_outcome_gets_one_row_at_the_residual_standard_deviation(trial_data):
    data = trial_data.assign(y=trial_data.y - trial_data.groupby(["z", "w"]).y.transform("mean"))
    estimator, moments, sample = build_inputs(data)
    expected = data.y.var(ddof=0) * np.sum(data.z.value_counts() ** -2.0)
    covariance = compute_response_pseudo_covariance(estimator, [moments.control], sample)
    assert covariance.item() == pytest.approx(expected)


def test_pseudo_outcomes_have_the_response_weights(no_control_events):
    """With half of the outcomes missing, an event counts twice."""
    is_missing = no_control_events.groupby(["z", "w"]).cumcount() % 2 == 0
    data = no_control_events.assign(y=no_control_events.y.mask(is_missing))
    estimator, moments, sample = build_inputs(data, missing="model")
    expected = 4 * 0.5 * np.sum(data.z.value_counts() ** -2.0)
    covariance = compute_response_pseudo_covariance(estimator, [moments.control], sample)
    assert covariance.item() == pytest.approx(expected, rel=0.05)
    influence = compute_function_pseudo_influence(estimator, [moments.control], sample)
    assert np.sum(influence**2) == pytest.approx(expected, rel=0.05)


def test_category_absent_from_a_stratum_gets_the_variance_of_half_a_row(trial_data):
    """Only the cell z = 1, w = 0 shows never-takers, and the category is that cell's complement."""
    estimator, _, sample = build_inputs(trial_data)
    design = build_model(trial_data).specification.design
    is_never_taker = (trial_data.z == 1) & (trial_data.w == 0)
    moment = design.build_share_moment(design.strata.get_index("never_taker"))
    moment = moment.with_weight_function(WeightFunction(1.0 * ~is_never_taker.to_numpy()))
    influence = compute_function_pseudo_influence(estimator, [moment], sample)
    arm_count, share = trial_data.z.sum(), is_never_taker.sum() / trial_data.z.sum()
    assert np.sum(influence**2) == pytest.approx(0.5 * ((1 - share) ** 2 + share**2) / arm_count**2)
