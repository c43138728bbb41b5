import numpy as np
import pytest
from scipy.integrate import quad
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from pstrat.simulation import theory


def test_aipw_bias_matches_integrated_score():
    truth, x = theory.Truth(), (np.arange(20_000) + 0.5) / 10_000 - 1

    def compute_expected_score(x):
        propensity, (control_mean, treated_mean) = truth.propensity(x), truth.means(np.float64(x))
        fitted_propensity, fitted_control, fitted_treated = 0.5 + 0.2 * x, 1 + x, 3 - x
        return (
            fitted_treated
            - fitted_control
            + propensity * (treated_mean - fitted_treated) / fitted_propensity
            - (1 - propensity) * (control_mean - fitted_control) / (1 - fitted_propensity)
        )

    result = theory.aipw_bias(truth.propensity(x), truth.means(x), 0.5 + 0.2 * x, (1 + x, 3 - x))
    assert result.bias == pytest.approx(quad(compute_expected_score, -1, 1)[0] / 2 - 1, rel=1e-6)
    assert abs(result.bias) < result.bound


def test_bound_is_attained_by_constant_errors():
    result = theory.aipw_bias([0.3], ([0.0], [0.0]), [0.5], ([1.0], [2.0]))
    assert result.bias == pytest.approx(result.bound) == pytest.approx(1.2)


@pytest.mark.parametrize("estimand", ["ATE", "LATE"])
def test_estimators_are_biased_only_under_misspecification(estimand):
    table = theory.two_by_two(estimand)
    for (estimator, propensity, outcome), row in table.iterrows():
        required_models = {"outcome regression": [outcome], "IPW": [propensity]}
        if "right" in required_models.get(estimator, [propensity, outcome]):
            assert abs(row["bias"]) < 3 * row["mc_error"]
        else:
            assert abs(row["bias"]) > 10 * row["mc_error"]
    both_misspecified = table.loc["AIPW", "wrong", "wrong"]
    assert (
        abs(both_misspecified["bias"] - both_misspecified["formula"])
        < 3 * both_misspecified["mc_error"]
    )
    assert (
        both_misspecified["coverage"]
        < 0.5
        < 0.9
        <= table.loc[("AIPW", "right", "right"), "coverage"]
    )
    table.plot().figure.canvas.draw()


def test_nominal_coverage_requires_rate_sum_above_one_half():
    table = theory.rate_study(sizes=(200, 6400))
    largest_sample = table.xs(6400, level="n")["coverage"]
    assert min(largest_sample[0.35, 0.35], largest_sample[0.1, 0.6]) >= 0.92
    assert largest_sample[0.15, 0.15] < min(0.5, table.loc[(0.15, 0.15, 200), "coverage"])
    assert ((table["bias"] - table["formula"]).abs() < 3.5 * table["std_error"] / 400**0.5).all()
    assert (table["formula"].abs() <= table["bound"]).all()
    table.plot().figure.canvas.draw()


def test_learning_curve_slopes_match_theoretical_rates():
    learners = {
        "quadratic": make_pipeline(PolynomialFeatures(2), LinearRegression()),
        "histogram": theory.Histogram(),
        "linear": LinearRegression(),
    }
    table = theory.learning_curve(learners)
    largest_sample = table.xs(6400, level="n")
    np.testing.assert_allclose(largest_sample["slope"], [-1 / 2, -1 / 3, 0], atol=0.04)
    assert largest_sample.loc["linear", "error"] == pytest.approx(5**-0.5, rel=0.005)
    np.testing.assert_allclose(largest_sample["minimax"], 6400 ** (-1 / 3))
    table.plot().figure.canvas.draw()


def test_misspecified_model_converges_to_projection_at_root_n():
    table = theory.learning_curve(LinearRegression(), target=lambda x: 1.5 + 1.25 * x)
    # One size has a Monte Carlo error near 4.6%, and the six together 1.9%.
    assert np.mean(table["root_n_error"] ** 2) ** 0.5 == pytest.approx(1.222, rel=0.05)
    assert table["slope"].iloc[0] == pytest.approx(-0.5, abs=0.04)


def test_learning_curve_supports_multiple_covariates():
    options = {"n_covariates": 3, "smoothness": 2, "sizes": (100, 400), "n_repeats": 200}
    table = theory.learning_curve(LinearRegression(), lambda a, b, c: a - b + c, **options)
    np.testing.assert_allclose(table["root_n_error"], 0.7 * 4**0.5, rtol=0.1)
    assert table["minimax"].iloc[0] == pytest.approx(100 ** (-2 / 7))
