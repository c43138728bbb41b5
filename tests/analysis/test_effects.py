"""Effects, predictions and profiles, against the truth and against sums of `Fit.predict`."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import pstrat as ps

SUMMARY_COLUMNS = ["estimate", "std_error", "lower", "upper"]


def summarise_draws(draws):
    return [draws.mean(), draws.std(), *np.quantile(draws, [0.025, 0.975])]


def estimate_aipw_late(data, outcome, weights):
    """Return the LATE and its standard error, from the true propensity score and least squares.

    `weights` sum to 1. No code of pstrat is used.
    """
    features = np.column_stack([pd.get_dummies(data.region), data.x, data.x**2]).astype(float)
    responses = data[[outcome, "w"]].to_numpy(float)
    scores = np.zeros_like(responses)
    for arm, sign, probability in [
        (1, 1, data.propensity_score),
        (0, -1, 1 - data.propensity_score),
    ]:
        is_in_arm = data.z == arm
        means = features @ np.linalg.lstsq(features[is_in_arm], responses[is_in_arm])[0]
        inverse_weights = (is_in_arm / probability).to_numpy()[:, None]
        scores += sign * (means + inverse_weights * (responses - means))
    itt, first_stage = weights @ scores
    late = itt / first_stage
    return late, np.linalg.norm(weights * (scores @ [1, -late])) / first_stage


def test_late_draws_is_the_weighted_ratio():
    complier_probability, treated_mean = [[0.2, 0.6], [0.5, 0.5]], [3, 5]
    assert_allclose(ps.late_draws(complier_probability, treated_mean, 1), [(0.4 + 2.4) / 0.8, 3])
    assert_allclose(ps.late_draws(complier_probability, treated_mean, 1, weights=[3, 1]), [3, 2.5])
    assert_allclose(ps.late_draws(0.4, treated_mean, [True, False]), 3.5)


def test_summary_recovers_the_truth(
    continuous_fit, data, is_near_truth, compute_late_from_predictions
):
    shares = data.stratum.value_counts(normalize=True)
    late = data.gain[data.stratum == "complier"].mean()
    truth = [late, late * shares.complier, *shares[list(continuous_fit.model.strata)]]
    control_mean = data.x[data.stratum == "complier"].mean() + 0.5
    max_std_errors = [0.12, 0.1, 0.025, 0.03, 0.025, 0.1, 0.1]
    assert is_near_truth(
        continuous_fit.summary(), [*truth, control_mean + late, control_mean], max_std_errors
    )
    assert_allclose(
        continuous_fit.idata.posterior.late_mixed,
        compute_late_from_predictions(continuous_fit, data),
        rtol=1e-5,
    )
    assert continuous_fit.late.std_error > continuous_fit.idata.posterior.late_mixed.std()


@pytest.mark.parametrize(
    ("fit_name", "outcome", "weight_column"),
    [("continuous_fit", "y", None), ("binary_fit", "passed", "weight")],
)
def test_overall_effect_matches_aipw_ratio(fit_name, outcome, weight_column, data, request):
    weights = data[weight_column] if weight_column else np.ones(len(data))
    estimate, std_error = estimate_aipw_late(data, outcome, weights / weights.sum())
    actual = request.getfixturevalue(fit_name).effect().iloc[0]
    # Both estimators are efficient, so they differ by less than their sampling error.
    assert actual.estimate == pytest.approx(estimate, abs=0.5 * std_error)
    assert actual.std_error == pytest.approx(std_error, rel=0.15)
    assert actual.upper - actual.lower == pytest.approx(2 * 1.96 * std_error, rel=0.15)


def test_group_effects_and_contrasts_match_predictions(
    binary_fit, data, compute_late_from_predictions
):
    table = binary_fit.effect("region", estimand="mixed", threshold=0.4)
    draws = {
        region: compute_late_from_predictions(binary_fit, rows, rows.weight)
        for region, rows in data.groupby("region")
    }
    assert_allclose(
        table[SUMMARY_COLUMNS],
        [summarise_draws(group_draws) for group_draws in draws.values()],
        rtol=1e-4,
    )
    assert_allclose(
        table.prob_above, [(group_draws > 0.4).mean() for group_draws in draws.values()]
    )
    assert table.n_obs.to_dict() == data.region.value_counts().to_dict()
    contrast = binary_fit.effect("region", estimand="mixed", contrasts=True).loc["south minus east"]
    assert_allclose(contrast, summarise_draws(draws["south"] - draws["east"]), atol=1e-5)


def test_effects_along_a_covariate_recover_the_truth(continuous_fit, data, is_near_truth):
    compliers = data[data.stratum == "complier"]
    quintile = pd.qcut(data.x, 5, labels=False)
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=["x", "region"])
    max_std_errors = [1.15 * ps.tsls(rows, **roles).std_error for _, rows in data.groupby(quintile)]
    assert is_near_truth(
        continuous_fit.effect("x"), compliers.gain.groupby(quintile).mean().values, max_std_errors
    )
    table = continuous_fit.effect(["x", "region"], bins=[0, 0.5, 1])
    assert is_near_truth(
        table, compliers.groupby([data.x > 0.5, "region"]).gain.mean().values, 0.35
    )
    assert (
        continuous_fit.effect("x", bins=[0.2, 0.4]).n_obs.item() == data.x.between(0.2, 0.4).sum()
    )
    assert continuous_fit.effect("x", bins=np.int64(3)).n_obs.tolist() == [400] * 3


def test_effect_groups_by_skewed_date_and_categorical_columns(fit_model, data):
    rows = data.assign(
        income=np.where(data.noise < 0.85, 0, 1e4 * data.noise),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta((data.x * 300).round(), "D"),
        size=pd.Categorical(data.region, ["south", "east", "north"], ordered=True),
    )
    fit = fit_model(rows, "income + day + size + C(school)", draws=20)
    assert fit.effect("income").n_obs.tolist() == (rows.income > 0).value_counts().tolist()
    assert fit.effect("school").index.tolist() == list(range(40))
    assert fit.effect("size").index.tolist() == ["south", "east", "north"]
    assert fit.effect("day", bins=2).index[0].startswith("2020-01-01 to 2020-0")
    assert len(fit.effect(("size", "income"))) == 6
    assert "day <= 2020-" in fit.effect_tree().index[0]
    fit.effect("day").plot().figure.canvas.draw()


def test_treated_estimand_weights_by_propensity_score(continuous_fit, data):
    compliers = data[data.stratum == "complier"]
    expected = (
        np.average(compliers.gain, weights=compliers.propensity_score) - compliers.gain.mean()
    )
    actual = (
        continuous_fit.effect(estimand="treated").estimate.item() - continuous_fit.late.estimate
    )
    assert expected > 0.06 and actual == pytest.approx(expected, abs=0.03)


def test_sample_effect_uses_observed_outcomes(fit_model, data):
    # Compliance is perfect, so a draw is a mean of observed outcomes and Bernoulli imputations.
    rows = data.assign(w=data.z).head(300)
    fit = fit_model(rows, [], outcome="passed", draws=1000)
    control_mean, treated_mean = np.moveaxis(fit.idata.posterior.outcome_mean_mixed.values, -1, 0)
    treated_count, control_count = rows.z.sum(), (1 - rows.z).sum()
    mean = (
        rows.passed @ (2 * rows.z - 1) + control_count * treated_mean - treated_count * control_mean
    ) / 300
    variance = (
        mean.var()
        + (
            control_count * treated_mean * (1 - treated_mean)
            + treated_count * control_mean * (1 - control_mean)
        ).mean()
        / 300**2
    )
    # The correction adds the same variance to the sample effect as to the population effect.
    variance += max(fit.late.draws.var() - fit.idata.posterior.late_mixed.var().item(), 0)
    correction = fit.late.estimate - fit.idata.posterior.late_mixed.mean().item()
    table = fit.effect(estimand="sample")
    assert table.estimate.item() == pytest.approx(mean.mean() + correction, abs=0.003)
    assert table.std_error.item() == pytest.approx(np.sqrt(variance), rel=0.06)


def test_ratio_scales_match_ratios_of_mean_draws(binary_fit):
    means = binary_fit.idata.posterior.outcome_mean
    treated_mean, control_mean = (
        means.sel(outcome_predictor=f"complier_{arm}") for arm in ("treated", "control")
    )
    formulas = {"ratio": lambda a, b: a / b, "odds_ratio": lambda a, b: a / (1 - a) / (b / (1 - b))}
    for scale, compute_ratio in formulas.items():
        quantiles = np.quantile(
            compute_ratio(treated_mean, control_mean), [0.025, 0.158655, 0.841345, 0.975]
        )
        estimate, std_error = (
            compute_ratio(treated_mean.mean(), control_mean.mean()),
            np.diff(quantiles)[1] / 2,
        )
        actual = binary_fit.effect(scale=scale)[SUMMARY_COLUMNS].iloc[0]
        assert_allclose(actual, [estimate, std_error, *quantiles[[0, 3]]], rtol=1e-4)


def test_trimming_selects_rows_and_labels_the_estimand(
    fit_model, data, compute_late_from_predictions
):
    fit = fit_model(data, assignment_probability="propensity_score", draws=50)
    retained_rows = data[data.propensity_score.between(0.4, 0.6)]
    table = fit.effect(trim=0.4, estimand="mixed")
    assert_allclose(
        table[SUMMARY_COLUMNS].iloc[0],
        summarise_draws(compute_late_from_predictions(fit, retained_rows)),
        rtol=1e-4,
    )
    assert f"[0.4, 0.6] ({len(retained_rows)} rows)" in table.title


def test_exclusion_restriction_gives_zero_effect_with_a_note(continuous_fit):
    table = continuous_fit.effect(stratum="never_taker")
    assert table.upper.item() == 0 and "assumed" in table.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(by="weight"), "not a covariate"),
        (dict(by="region", bins=3), "numeric"),
        (dict(by="x", bins=0), "whole number"),
        (dict(by="x", bins=[5, 6]), "No row"),
        (dict(contrasts=True), "two groups"),
        (dict(estimand="all"), "population"),
        (dict(scale="odds_ratio"), "binary"),
        (dict(stratum="defier"), "must be one of"),
        (dict(trim=0.5), "trim"),
        (dict(ci_prob=95), "0.95"),
    ],
)
def test_effect_rejects_invalid_arguments(continuous_fit, options, message):
    with pytest.raises(ValueError, match=message):
        continuous_fit.effect(**options)


def test_tree_rules_select_their_rows(continuous_fit, data, is_near_truth):
    table, true_effects = continuous_fit.effect_tree(depth=3), []
    for rule, row in table.iterrows():
        query = re.sub(r"is (\w+)", r"== '\1'", re.sub(r"is not (\w+)", r"!= '\1'", rule))
        rows = data.query(query)
        assert len(rows) == row.n_obs and "noise" not in rule
        true_effects.append(rows.gain[rows.stratum == "complier"].mean())
    assert is_near_truth(table, true_effects, 0.8)
    assert table.n_held_out.sum() == len(data) // 2
    assert table.n_obs.sum() == len(data)
    with pytest.raises(ValueError, match="min_share"):
        continuous_fit.effect_tree(min_share=10)


def test_importance_is_by_covariate_not_by_term(fit_model, data):
    table = fit_model(data, "x + I(x**2) + noise + region", glm=True).importance()
    # Permutation changes an additive term by sqrt(2) times its standard deviation.
    truth = np.sqrt(2) * np.array([2 * data.x.std(), (data.region == "south").std()])
    assert_allclose(table.effect[["x", "region"]], truth, rtol=0.4)
    assert table.index[-1] == "noise" and len(table) == 3
    assert table.complier_probability.idxmax() == "x"


def test_predict_preserves_labels_and_needs_only_covariates(continuous_fit, data):
    rows = data[["region", "x", "noise"]].iloc[[5, 5, 2]]
    predictions = continuous_fit.predict(
        rows.set_axis(pd.MultiIndex.from_tuples([("a", 1), ("a", 1), (2, 3)]))
    )
    assert predictions.row.values.tolist() == [("a", 1), ("a", 1), (2, 3)]
    assert_allclose(
        predictions.effect, continuous_fit.predict(data.head(6)).effect[..., [5, 5, 2]], rtol=1e-5
    )
    assert_allclose(predictions.stratum_probability.sum("stratum"), 1)
    assert continuous_fit.predict(rows.head(0)).effect.shape == (2, 500, 0)
    with pytest.raises(ValueError, match="west"):
        continuous_fit.predict(rows.assign(region="west"))
    with pytest.raises(ValueError, match="'x' is not in the data"):
        continuous_fit.predict(rows.drop(columns="x"))


def test_fit_without_covariates_predicts_late_and_rejects_covariate_methods(fit_model, data):
    fit = fit_model(data, [], draws=50)
    rows = pd.DataFrame(index=range(3))
    model_effects = fit.predict(rows, corrected=False).effect
    assert_allclose(model_effects[..., 2], fit.idata.posterior.late_mixed, rtol=1e-6)
    assert_allclose(fit.predict(rows).effect.mean(), fit.late.estimate, rtol=1e-6)
    for method in (fit.profile, fit.importance, fit.effect_tree):
        with pytest.raises(ValueError, match="no covariates"):
            method()


def test_glm_coefficients_are_in_the_units_of_the_data(fit_model, data):
    outcome_model = ps.GLM(random_intercepts="school")
    fit = fit_model(data, "log(x + 1)", glm=True, outcome_model=outcome_model, draws=30)
    posterior = fit.idata.posterior

    def compute_arm_difference(draws):
        treated, control = (f"complier_{arm}" for arm in ("treated", "control"))
        return draws.sel(outcome_predictor=treated) - draws.sel(outcome_predictor=control)

    slopes, site_effects = (
        compute_arm_difference(posterior.outcome_coefficient),
        compute_arm_difference(posterior.outcome_site_effect),
    )
    centred = np.log(1.3) - np.log1p(data.x).mean()
    expected = slopes[..., 0] + slopes[..., 1] * centred + site_effects.sel(outcome_site="7")
    new_row = pd.DataFrame({"x": [0.3], "school": [7]})
    assert_allclose(fit.predict(new_row, corrected=False).effect[..., 0], expected, atol=1e-4)
    assert len(fit.effect("school")) == 40
    with pytest.raises(ValueError, match="99"):
        fit.predict(new_row.assign(school=99))


def test_membership_and_log_likelihood_follow_bayes_rule(fit_model, data):
    fit = fit_model(data.set_index(data.index + 7), [], outcome="passed", draws=50)
    posterior = fit.idata.posterior
    never_taker_share, complier_share, _ = np.moveaxis(posterior.stratum_share_mixed.values, -1, 0)
    never_taker_mean, complier_mean, *_ = np.moveaxis(posterior.outcome_mean_mixed.values, -1, 0)
    likelihood = never_taker_share * never_taker_mean + complier_share * complier_mean
    row = data.query("z == 0 and w == 0 and passed == 1").index[0]
    complier_probability = (complier_share * complier_mean / likelihood).mean()
    assert_allclose(
        fit.membership().loc[row + 7],
        [1 - complier_probability, complier_probability, 0],
        rtol=1e-5,
    )
    log_likelihood = fit.compute_log_likelihood().log_likelihood.outcome
    assert_allclose(log_likelihood[..., row], np.log(likelihood), rtol=1e-5)
    assert (fit.membership().always_taker.values[(data.z == 0) & (data.w == 1)] == 1).all()


def test_profile_recovers_stratum_means(binary_fit, data, is_near_truth):
    wide_table, table = binary_fit.profile(), binary_fit.profile(intervals=True).loc["x"]
    assert wide_table.columns.tolist() == ["never_taker", "complier", "always_taker", "all"]
    assert_allclose(wide_table.loc["x"], table.estimate)
    assert table.estimate["all"] == pytest.approx(
        np.average(data.x, weights=data.weight), abs=0.002
    )
    assert is_near_truth(table.iloc[:3], data.groupby("stratum").x.mean()[table.index[:3]], 0.035)


def test_imputed_covariates_are_not_treated_as_observed(fit_model, data):
    rows = data.assign(x=(data.x**4).where(data.noise < 0.5))
    outcome_model = ps.GLM(covariates=["x", "region"])
    fit = fit_model(rows, ["x"], missing="model", outcome_model=outcome_model, draws=100)
    leaf_sizes = fit.effect_tree().n_obs
    assert leaf_sizes.filter(like="missing").sum() >= rows.x.isna().sum()
    table = fit.profile()
    assert table.index.is_unique
    assert table.loc["x", "all"] == pytest.approx(rows.x.mean(), abs=0.003)
    assert table.loc["x is missing", "all"] == pytest.approx(rows.x.isna().mean(), abs=0.005)


def test_transport_matches_predictions(
    continuous_fit, simulate_data, is_near_truth, compute_late_from_predictions
):
    target = simulate_data(400, seed=5).assign(weight=lambda d: np.exp(3 * d.x))
    transported = continuous_fit.transport(target, weights="weight")
    effects = continuous_fit.predict(target).effect.values
    expected = np.average(effects, axis=-1, weights=target.weight)
    assert transported.estimate == pytest.approx(expected.mean(), abs=0.5 * transported.std_error)
    assert is_near_truth(transported, np.average(target.gain, weights=target.weight), 0.13)
    compliers = continuous_fit.transport(target, among="compliers")
    assert compliers.estimate == pytest.approx(
        compute_late_from_predictions(continuous_fit, target).mean(), abs=0.04
    )
    assert compliers.coverage_score > 0.95
    # Duplicates of a row within its cluster add no information.
    small_target = target.head(12).assign(unit=range(12))
    duplicated = continuous_fit.transport(pd.concat([small_target] * 30), cluster="unit")
    assert duplicated.std_error == pytest.approx(
        continuous_fit.transport(small_target).std_error, rel=0.12
    )
    assert duplicated.std_error > 1.3 * continuous_fit.transport(target).std_error


@pytest.mark.parametrize("min_x", [0.4, 0.7])
def test_coverage_score_is_the_bhattacharyya_coefficient(min_x, continuous_fit, simulate_data):
    target = simulate_data(seed=5).query(f"x > {min_x}")
    # The density of x is (0.3 + 0.5 x) / 0.55 among compliers, and uniform in the target.
    expected, _ = quad(lambda x: np.sqrt((0.3 + 0.5 * x) / 0.55 / (1 - min_x)), min_x, 1)
    assert continuous_fit.transport(target).coverage_score == pytest.approx(expected, abs=0.05)


def test_transport_imputes_missing_covariates_from_similar_rows(fit_model, data):
    rows = data.assign(band=np.where(data.x + 0.3 * data.noise > 0.65, "high", "low"))
    fit, target = fit_model(rows, ["x", "band"], draws=100), rows[rows.band == "high"]
    with pytest.raises(ValueError, match=r"lacking=\['x'\]"):
        fit.transport(target[["band"]])
    imputed, complete = fit.transport(target[["band"]], lacking=["x"]), fit.transport(target)
    assert imputed.estimate == pytest.approx(complete.estimate, abs=0.01)
    assert imputed.std_error == pytest.approx(complete.std_error, rel=0.1)
    all_imputed = fit.transport(target[[]].assign(other=1), lacking=["x", "band"])
    assert all_imputed.estimate == pytest.approx(fit.transport(rows).estimate, abs=0.01)
    extrapolated = fit.transport(target.assign(x=target.x + 2))
    assert extrapolated.outside_share > 0.9 and any(
        "extrapolation" in note for note in extrapolated.notes
    )


def test_transport_bound_includes_zero_at_tipping_point(continuous_fit, data):
    transported = continuous_fit.transport(data.head(100))
    tipping_point = transported.sensitivity(modifier_sd=1.5).attrs["tipping_point"]
    table = transported.sensitivity([1, 4, tipping_point], modifier_sd=1.5)
    assert_allclose(table.iloc[0][["lower", "upper"]], transported.interval())
    # The worst case: a density ratio of 4 on a fifth of the mass and 1/4 on the rest.
    modifier = 1.5 * np.array([2, -0.5])
    assert table.max_bias.iloc[1] == pytest.approx(modifier @ [0.8, 0.2])
    assert table.lower.iloc[2] == pytest.approx(0, abs=1e-9)
