"""The model's own draws of moments, and the errors that its likelihood ignores."""

import numpy as np
import pytest

from pstrat.designs.moments import OUTCOME, Moment, MomentTerm, WeightFunction
from pstrat.inference.model_posterior import (
    _compute_design_excess,
    add_sampling_error,
    compute_model_draws,
    estimate_model_moments,
)
from pstrat.inference.population import WHOLE_STUDY


def predict_compliers(context):
    """Return P(complier | x) times the compliers' effect, of shape (n_draws, n_rows)."""
    complier = context.design.strata.get_index("complier")

    def compute_product(predictors):
        control, treated = (predictors.compute_response_mean(OUTCOME, complier, a) for a in (0, 1))
        return {"product": predictors.stratum_probabilities[complier] * (treated - control)}

    products = context.posterior.map_chunks(compute_product)["product"]
    return products[:, context.inputs.pattern_indices]


@pytest.fixture(scope="module")
def itt_moment(trial):
    complier = trial.design.strata.get_index("complier")
    return Moment((MomentTerm(complier, 1), MomentTerm(complier, 0, -1.0)), OUTCOME)


def test_model_draws_are_weighted_averages_of_predictions(
    weighted_trial, trial_data, halves, itt_moment
):
    x = trial_data.x.to_numpy()
    moment = itt_moment.with_weight_function(WeightFunction(x))
    draws = compute_model_draws(weighted_trial.posterior, [moment], halves)
    for group in (0, 1):
        weights = trial_data.weight * (trial_data.is_high == group)
        expected = np.average(x * predict_compliers(weighted_trial), 1, weights)
        np.testing.assert_allclose(draws[:, group, 0], expected, atol=1e-5)


def test_sampling_error_is_the_variance_of_a_mean_over_covariates(trial, itt_moment):
    estimates = estimate_model_moments(trial, [itt_moment], WHOLE_STUDY)
    errors = add_sampling_error(trial, estimates, WHOLE_STUDY).draws - estimates.draws
    expected = predict_compliers(trial).var(axis=1).mean() / trial.study.n_obs
    # The variance is averaged over 24 draws, between which it varies by a quarter.
    assert errors.var() == pytest.approx(expected, rel=0.2)


def test_unweighted_independent_rows_have_no_design_excess(trial, moments):
    estimates = estimate_model_moments(trial, moments, WHOLE_STUDY)
    excess = _compute_design_excess(trial, estimates, trial.weight_population(WHOLE_STUDY))
    np.testing.assert_allclose(excess, 0, atol=1e-12)


def test_weights_inflate_the_posterior_variance_by_the_kish_design_effect(weighted_trial, moments):
    estimates = estimate_model_moments(weighted_trial, moments[:1], WHOLE_STUDY)
    errors = add_sampling_error(weighted_trial, estimates, WHOLE_STUDY).draws - estimates.draws
    expected = np.mean(weighted_trial.study.weights**2) - 1
    assert errors.var() / estimates.draws.var() == pytest.approx(expected, rel=0.25)
