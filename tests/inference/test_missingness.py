"""The imputation regression, and the doubly robust pseudo-values that auxiliary variables give."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from pstrat.data.validation import prepare_study
from pstrat.inference import missingness
from pstrat.inference.missingness import MissingnessModel
from pstrat.inference.smoother import RidgeSmoother


@pytest.fixture(scope="module")
def smoother_data():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-2, 2, (400, 3))
    mean = inputs[:, 0] ** 2 + inputs[:, 0] * inputs[:, 1]
    response = mean + 0.5 * rng.normal(size=400)
    weights = rng.uniform(0.5, 2, 400) * (np.arange(400) < 300)
    smoother = RidgeSmoother.from_columns(inputs[:, :1], inputs[:, 1:], response, weights)
    return smoother, response, mean


def test_smoother_predicts_a_square_and_a_product_in_new_rows(smoother_data):
    smoother, response, mean = smoother_data
    assert np.std((smoother.predict_function(response) - mean)[300:]) < 0.2


def test_training_rows_get_leave_one_out_predictions(smoother_data):
    smoother, response, _ = smoother_data
    changed = smoother.predict_function(response + 100 * (np.arange(400) == 7))
    assert changed[7] == pytest.approx(smoother.predict_function(response)[7])


def test_balancing_weights_reproduce_a_sum_of_predictions(smoother_data):
    smoother, response, _ = smoother_data
    is_new = 1.0 * (smoother.weights == 0)
    expected = is_new @ smoother.predict_function(response)
    assert smoother.compute_balancing_weights(is_new) @ response == pytest.approx(expected)


def simulate_dropout(row_count=3000):
    """Two visits, after each of which the rows with low values tend to leave."""
    rng = np.random.default_rng(1)
    first, second, outcome = rng.normal(size=(3, row_count)).cumsum(axis=0)
    has_second = rng.random(row_count) < expit(1.5 + first)
    has_outcome = has_second & (rng.random(row_count) < expit(1.5 + 0.7 * second))
    data = pd.DataFrame({"first": first, "second": np.where(has_second, second, np.nan)})
    data["y"], data["w"] = np.where(has_outcome, outcome, np.nan), np.arange(row_count) % 2
    return data, outcome


def build_missingness(data, auxiliary=("second", "first")):
    study = prepare_study(data, outcome="y", treatment="w", missing="model", auxiliary=auxiliary)
    return MissingnessModel(study)


def ignore_auxiliaries_in_weights(monkeypatch):
    def predict_constant(study, rows, auxiliary_columns, is_observed):
        return np.full(len(rows), is_observed.mean())

    monkeypatch.setattr(missingness, "_estimate_response_probability", predict_constant)


def ignore_auxiliaries_in_regression(monkeypatch):
    fit_smoother = RidgeSmoother.from_columns
    monkeypatch.setattr(
        RidgeSmoother, "from_columns", lambda columns, *rest: fit_smoother(columns[:, :0], *rest)
    )


@pytest.mark.parametrize(
    "break_model", [ignore_auxiliaries_in_weights, ignore_auxiliaries_in_regression]
)
def test_either_model_removes_the_bias_of_dropout(break_model, monkeypatch):
    data, outcome = simulate_dropout()
    break_model(monkeypatch)
    model = build_missingness(data)
    for function in (np.asarray, lambda values: values < 0):
        errors = model.impute_values(function(data["y"].to_numpy())) - function(outcome)
        std_error = errors.std() / np.sqrt(len(errors))
        complete_case_bias = function(outcome)[data["y"].notna()].mean() - function(outcome).mean()
        assert abs(errors.mean()) < 3 * std_error < abs(complete_case_bias) / 2


def test_pseudo_values_are_affine_and_independent_of_order_and_units():
    data = simulate_dropout(300)[0]
    model, outcomes = build_missingness(data), data["y"].to_numpy()
    expected = model.impute_values(outcomes)
    np.testing.assert_allclose(model.impute_values(2 * outcomes + 3), 2 * expected + 3, atol=1e-8)
    reversed_model = build_missingness(data[::-1].eval("first = 8 * first"), ["first", "second"])
    np.testing.assert_allclose(
        reversed_model.impute_values(outcomes[::-1])[::-1], expected, atol=1e-6
    )


def test_a_row_that_skips_a_visit_and_returns_keeps_its_outcome():
    data = simulate_dropout(300)[0].drop(columns="first").dropna(subset="second")
    skipped_rows = np.flatnonzero(data["y"].notna())[:10]
    data.iloc[skipped_rows, 0] = np.nan
    values = build_missingness(data, ["second"]).impute_values(data["y"].to_numpy())
    np.testing.assert_array_equal(values[skipped_rows], data["y"].iloc[skipped_rows])


def test_an_undefined_outcome_has_no_weight():
    data = simulate_dropout(300)[0].assign(alive=np.arange(300) % 5 > 0)
    data["y"] = data["y"].where(data["alive"])
    roles = {"outcome": "y", "treatment": "w", "intermediate": "alive", "missing": "model"}
    model = MissingnessModel(prepare_study(data, **roles, auxiliary="first"))
    assert not model.inverse_response_weights[~data["alive"]].any()
    np.testing.assert_allclose(model.impute_values(np.ones(300)), data["alive"], atol=1e-8)
