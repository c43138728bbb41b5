"""The one-step estimator with given nuisance functions."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.formula.api as smf
from linearmodels.iv import IV2SLS
from scipy import stats
from scipy.special import expit

from pstrat.designs.moments import DOSE, OUTCOME, OutcomeFunction, WeightFunction
from pstrat.inference.nuisances import Nuisances

from .studies import (
    build_estimator,
    build_model,
    build_sample,
    evaluate_cells,
    get_complier_moments,
    simulate_data,
)

#: The intention-to-treat effect as a combination of the compliers' moments.
ITT_COEFFICIENTS = np.array([0, 1, -1])


def predict_uptake(x, arm):
    return expit(2 * arm - 1 + 0.3 * x)


def predict_outcome(x, arm, uptake):
    return 4 + arm + uptake * (2 + x) + 0.5 * x


def predict_arm_outcome(x, arm):
    uptake = predict_uptake(x, arm)
    return uptake * predict_outcome(x, arm, 1) + (1 - uptake) * predict_outcome(x, arm, 0)


def build_misspecified_estimator(model, x):
    probabilities = evaluate_cells(
        model, lambda arm, uptake: stats.bernoulli.pmf(uptake, predict_uptake(x, arm))
    )
    means = evaluate_cells(model, lambda arm, uptake: predict_outcome(x, arm, uptake))
    return build_estimator(model, Nuisances(probabilities, probabilities, {OUTCOME: means}))


def estimate_compliers(model, x=0.0, propensity=0.5):
    """Return the compliers' moments and their covariance."""
    sample = build_sample(model.specification.study, propensity)
    estimator = build_misspecified_estimator(model, x)
    estimates = estimator.estimate_moments(get_complier_moments(model), sample)
    return estimates.values[0], sample.estimate_distribution(
        estimates.influence[:, None]
    ).covariance[0]


def compute_late(values, covariance):
    """Return the ratio of the moments and its delta-method standard error."""
    late = ITT_COEFFICIENTS @ values / values[0]
    gradient = np.array([-late, 1, -1]) / values[0]
    return late, np.sqrt(gradient @ covariance @ gradient)


@pytest.mark.parametrize("weights", [None, "weight"])
def test_constant_nuisances_give_the_wald_estimate(trial_data, weights):
    late, std_error = compute_late(*estimate_compliers(build_model(trial_data, weights=weights)))
    expected = IV2SLS.from_formula(
        "y ~ 1 + [w ~ z]", trial_data, weights=weights and trial_data[weights]
    ).fit(cov_type="robust")
    assert late == pytest.approx(expected.params["w"])
    # linearmodels has no leverage correction, which is of the order of 1 / n_rows.
    assert 1 < std_error / expected.std_errors["w"] < 1.005


def test_itt_variance_is_hc2(trial_data):
    _, covariance = estimate_compliers(build_model(trial_data))
    expected = smf.ols("y ~ z", trial_data).fit(cov_type="HC2").bse["z"] ** 2
    assert ITT_COEFFICIENTS @ covariance @ ITT_COEFFICIENTS == pytest.approx(expected)


def test_cluster_randomised_itt_matches_welch_test_of_cluster_means(trial_data):
    data = trial_data.assign(z=1 * (trial_data.site < 8))
    values, covariance = estimate_compliers(build_model(data, cluster="site"))
    means = data.groupby("site").y.mean()
    statistic = (
        ITT_COEFFICIENTS @ values / np.sqrt(ITT_COEFFICIENTS @ covariance @ ITT_COEFFICIENTS)
    )
    assert statistic == pytest.approx(
        stats.ttest_ind(means[:8], means[8:], equal_var=False).statistic
    )


def test_estimate_and_error_match_doubleml_with_the_same_nuisances():
    import doubleml
    from doubleml.utils import DMLDummyClassifier, DMLDummyRegressor

    data = simulate_data(4000, confounding=0.5)
    x, propensity = data.x.to_numpy(), data.propensity.to_numpy()
    # DoubleML's own `normalize_ipw` normalises within treatment groups, and not within arms.
    treated_total, control_total = (
        np.mean(data.z / propensity),
        np.mean((1 - data.z) / (1 - propensity)),
    )
    normalised = np.where(data.z, propensity * treated_total, 1 - (1 - propensity) * control_total)
    predictions = {"ml_m": normalised[:, None]}
    for arm, probability in enumerate([1 - propensity, propensity]):
        for name, values, predict in (
            ("g", data.y, predict_arm_outcome),
            ("r", data.w, predict_uptake),
        ):
            # Normalised weights centre each arm's residuals, which DoubleML's variance omits.
            offset = np.average(values - predict(x, arm), weights=(data.z == arm) / probability)
            predictions[f"ml_{name}{arm}"] = (predict(x, arm) + offset)[:, None]
    expected = doubleml.DoubleMLIIVM(
        doubleml.DoubleMLData(data, "y", "w", ["x"], "z"),
        DMLDummyRegressor(),
        DMLDummyClassifier(),
        DMLDummyClassifier(),
    ).fit(external_predictions={"w": predictions})
    late, std_error = compute_late(*estimate_compliers(build_model(data), x, propensity))
    assert late == pytest.approx(expected.coef[0])
    assert std_error == pytest.approx(expected.se[0], rel=0.001)


def test_weight_function_gives_the_aipw_estimate_of_the_product():
    data = simulate_data(confounding=1)
    model, x, factor = build_model(data), data.x.to_numpy(), data.weight.to_numpy()
    sample = build_sample(model.specification.study, data.propensity)
    moments = [m.with_weight_function(WeightFunction(factor)) for m in get_complier_moments(model)]
    values = build_misspecified_estimator(model, x).estimate_moments(moments, sample).values[0]
    arm_means = []
    for arm, probability in enumerate([1 - data.propensity, data.propensity]):
        fitted = predict_arm_outcome(x, arm)
        correction = np.average(factor * (data.y - fitted), weights=(data.z == arm) / probability)
        arm_means.append(np.mean(factor * fitted) + correction)
    assert ITT_COEFFICIENTS @ values == pytest.approx(arm_means[1] - arm_means[0])


def test_outcome_functions_give_wald_estimates_of_the_transformed_outcomes(trial_data):
    model, functions = build_model(trial_data), [np.square, lambda y: y > 6]
    treated = get_complier_moments(model).treated
    moments = [treated.with_outcome_function(OutcomeFunction(f)) for f in functions]
    sample = build_sample(model.specification.study)
    values = build_misspecified_estimator(model, 0.0).estimate_moments(moments, sample).values[0]
    for value, function in zip(values, functions, strict=True):
        arm_means = (function(trial_data.y) * trial_data.w).groupby(trial_data.z).mean()
        assert value == pytest.approx(arm_means[1] - arm_means[0])


def test_identity_function_has_the_scores_of_the_outcome(trial_data):
    model = build_model(trial_data)
    treated = get_complier_moments(model).treated
    estimator = build_misspecified_estimator(model, trial_data.x.to_numpy())
    expected, scores = estimator.iterate_scores(
        [treated, treated.with_outcome_function(OutcomeFunction(np.asarray))]
    )
    np.testing.assert_allclose(scores, expected, atol=1e-9)


def test_dose_recovers_missing_outcomes_that_it_determines(trial_data):
    dose = 2 * trial_data.z + trial_data.weight
    data = trial_data.assign(w=dose, y=(3 * dose).mask(trial_data.site < 5))
    model = build_model(data, missing="model")
    ones = evaluate_cells(model, lambda arm, uptake: 1.0)
    nuisances = Nuisances(ones, ones, {OUTCOME: 6 * ones, DOSE: 2 * ones}, 3 * ones[0])
    estimator = build_estimator(model, nuisances)
    estimator = replace(estimator, responses=estimator.responses | {DOSE: dose.to_numpy()})
    sample = build_sample(model.specification.study)
    _, treated, control = estimator.estimate_moments(get_complier_moments(model), sample).values[0]
    np.testing.assert_allclose([control, treated], 3 * dose.groupby(data.z).mean())
