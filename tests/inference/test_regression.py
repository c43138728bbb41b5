"""The working regression of a function of the outcome."""

import numpy as np
import statsmodels.api as sm
from scipy import stats

from pstrat.inference.regression import WorkingRegression


def test_affine_function_is_predicted_by_the_same_function_of_the_modelled_mean(trial_data):
    y, mean = trial_data.y.to_numpy(), np.sin(trial_data.x.to_numpy())
    regression = WorkingRegression.from_cell(y, mean, (trial_data.weight * trial_data.z).to_numpy())
    np.testing.assert_allclose(regression.predict_function(2 - 3 * y), 2 - 3 * mean, atol=1e-9)


def test_constant_modelled_mean_gives_the_weighted_least_squares_prediction(trial_data):
    y, weights = trial_data.y.to_numpy(), (trial_data.weight * trial_data.z).to_numpy()
    regression = WorkingRegression.from_cell(y, np.full(len(y), 6.0), weights)
    expected = sm.WLS(y**2, sm.add_constant(y), weights).fit().predict([1, 6]).item()
    np.testing.assert_allclose(regression.predict_function(y**2), expected)


def test_indicator_regression_approximates_the_normal_probability():
    mean, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    regression = WorkingRegression.from_cell(mean + noise, mean, np.ones(len(mean)))
    errors = regression.predict_function(1.0 * (mean + noise > 0)) - stats.norm.cdf(mean)
    assert np.sqrt(np.mean(errors**2)) < 0.015


def test_constant_response_is_predicted_as_a_constant(trial_data):
    y, weights = np.full(len(trial_data), 0.7), trial_data.weight.to_numpy()
    for scale in np.linspace(1, 2, 20):  # The weighted mean's rounding error varies with it.
        regression = WorkingRegression.from_cell(scale * y, trial_data.x.to_numpy(), weights)
        np.testing.assert_allclose(regression.predict_function(np.ones(len(y))), 1)


def test_training_rows_get_leave_one_out_predictions():
    """In sample, each basis function would explain about one row's worth of pure noise."""
    rng = np.random.default_rng(0)
    response, mean = rng.normal(size=(2, 60))
    regression = WorkingRegression.from_cell(response, mean, np.ones(60))
    noise = rng.normal(size=(2000, 60))
    optimism = np.mean([regression.predict_function(row) @ row for row in noise])
    linear_part = 1 + np.polyfit(response, mean, 1)[0]  # The intercept and the slope on Y.
    assert abs(optimism - linear_part) < 0.5
