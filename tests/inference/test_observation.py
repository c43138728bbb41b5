"""Pseudo-values for censored times, and weights for missing outcomes."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

from pstrat.designs.moments import DOSE, OUTCOME, EventTimeFunction
from pstrat.inference.observation import ObservationModel

from .studies import build_model, simulate_data

HORIZON = 6


@pytest.fixture(scope="module", params=[None, "weight"])
def censored_study(request, trial_data):
    """Integer times, so that events tie with censorings."""
    rng = np.random.default_rng(1)
    times, censoring_times = rng.geometric([0.15, 0.08], (len(trial_data), 2)).T
    data = trial_data.assign(
        y=np.minimum(times, censoring_times), event=1 * (times <= censoring_times)
    )
    return build_model(data, event="event", weights=request.param).specification.study


def compute_kaplan_meier(study, rows, times):
    curve = SurvfuncRight(study.outcome[rows], study.event[rows], freq_weights=study.weights[rows])
    return np.append(1, curve.surv_prob)[np.searchsorted(curve.surv_times, times, side="right")]


@pytest.mark.parametrize("time", [2, 9])
def test_pseudo_values_average_to_kaplan_meier(censored_study, time):
    function = EventTimeFunction(lambda times: times > time)
    values = ObservationModel(censored_study, HORIZON).evaluate_function(OUTCOME, function)
    for rows in censored_study.cell == np.arange(4)[:, None]:
        mean = np.average(values[rows], weights=censored_study.weights[rows])
        assert mean == pytest.approx(compute_kaplan_meier(censored_study, rows, time))


def test_outcomes_and_exact_weights_give_the_restricted_mean(censored_study):
    observation = ObservationModel(censored_study, HORIZON)
    for rows in censored_study.cell == np.arange(4)[:, None]:
        expected = compute_kaplan_meier(censored_study, rows, np.arange(HORIZON)).sum()
        weights = censored_study.weights * rows
        assert np.average(observation.outcomes, weights=weights) == pytest.approx(expected)
        exact_mean = np.average(
            observation.exact_outcomes, weights=weights * observation.exact_weights
        )
        assert exact_mean == pytest.approx(expected)


@pytest.fixture(scope="module")
def incomplete_data():
    """Outcomes are observed with probability 0.4 where `is_high` is 1, and 0.9 elsewhere."""
    data = simulate_data(3000)
    data["response_probability"] = np.where(data.is_high, 0.4, 0.9)
    is_observed = np.random.default_rng(1).random(len(data)) < data.response_probability
    return data.assign(y=data.y.where(is_observed))


@pytest.fixture(scope="module")
def observation(incomplete_data):
    model = build_model(incomplete_data, covariates=["is_high"], weights="weight", missing="model")
    return ObservationModel(model.specification.study)


def test_response_weights_are_normalised_inverse_probabilities(incomplete_data, observation):
    study, weights = observation.study, observation.get_residual_weights(OUTCOME)
    assert not weights[study.missing].any()
    cell_totals = np.bincount(study.cell, study.weights * weights)
    np.testing.assert_allclose(cell_totals, np.bincount(study.cell, study.weights))
    means = pd.Series(weights)[~study.missing].groupby(incomplete_data.is_high).mean()
    np.testing.assert_allclose(means, [1 / 0.9, 1 / 0.4], rtol=0.08)


def test_complete_study_has_sampling_times_response_weights(incomplete_data, observation):
    expected = (incomplete_data.weight * observation.inverse_response_weights)[
        incomplete_data.y.notna()
    ]
    np.testing.assert_allclose(
        observation.build_complete_study().weights, expected / expected.mean()
    )


def test_residuals_are_not_reweighted_under_latent_ignorability_or_for_a_dose(observation):
    latent = ObservationModel(observation.study, is_missing_by_stratum=True)
    np.testing.assert_array_equal(latent.get_residual_weights(OUTCOME), ~observation.study.missing)
    np.testing.assert_array_equal(observation.get_residual_weights(DOSE), 1)
