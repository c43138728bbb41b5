"""Alerts, comparisons, predictive checks, instrument checks and sensitivity."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pstrat as ps

ROLES = dict(outcome="y", treatment="w", instrument="z")
SUMMARY_COLUMNS = ["estimate", "std_error", "lower", "upper"]


def get_summary_first_line(fit):
    return repr(fit.summary()).splitlines()[0]


@pytest.fixture(scope="module")
def trial_data(simulate_data):
    return simulate_data(4000, seed=2, confounded=False)


@pytest.fixture(scope="module")
def converged_fit(fit_model, trial_data):
    return fit_model(trial_data, [], draws=None)


def test_converged_fit_has_no_alerts(converged_fit):
    assert converged_fit.alerts == () and get_summary_first_line(converged_fit).startswith(
        "LATE of 'w' on 'y'"
    )
    expected = az.summary(converged_fit.idata, var_names="late_mixed", round_to="none").iloc[0]
    actual = converged_fit.summary().loc["LATE"]
    assert_allclose(actual[["ess", "r_hat"]], expected[["ess_bulk", "r_hat"]], rtol=2e-3)


def test_summary_starts_with_convergence_alert(fit_model, data):
    fit = fit_model(data, draws=20)
    assert "not converged" in get_summary_first_line(fit)
    assert "not converged" in fit.effect("region").alerts[0]


def test_summary_starts_with_weak_instrument_alert(fit_model, data):
    unrelated_instrument = (data.noise < 0.5) * 1
    fit = fit_model(data.assign(z=unrelated_instrument), [], outcome="passed", draws=None)
    assert "weak" in get_summary_first_line(fit) and fit.instrument_strength().alerts


def test_summary_starts_with_misspecified_family_alert(fit_model, trial_data):
    rng = np.random.default_rng(0)
    skewed = trial_data.assign(y=np.exp(1.2 * rng.normal(size=len(trial_data))))
    fit = fit_model(skewed, [], family="gaussian")
    assert "differs significantly from the moment" in get_summary_first_line(fit)
    assert "differs significantly" in ps.compare({"mixture": fit}).alerts[0]


def test_summary_starts_with_identification_alert(fit_model, data):
    strata = [ps.Stratum("never_taker", exclusion=False), "complier", "always_taker"]
    fit = fit_model(data, [], outcome="passed", strata=strata, draws=None)
    assert "no exclusion for never_taker" in get_summary_first_line(fit)
    row = fit.summary().loc["effect in never_taker", SUMMARY_COLUMNS]
    assert_allclose(row, fit.effect(stratum="never_taker")[SUMMARY_COLUMNS].iloc[0], atol=1e-6)


def test_compare_matches_each_estimator(binary_fit, data):
    roles = ROLES | dict(outcome="passed", covariates=["x", "region"], weights="weight")
    estimators = {"2SLS": ps.tsls, "Kappa": ps.kappa, "DML": ps.dml}
    expected = ps.compare(
        {"Posterior": binary_fit}
        | {label: estimator(data, **roles) for label, estimator in estimators.items()},
        0.8,
    )
    pd.testing.assert_frame_equal(binary_fit.compare(0.8).loc[expected.index], expected.copy())
    assert_allclose(expected.lower.iloc[0], np.quantile(binary_fit.late.draws, 0.1))
    with pytest.raises(TypeError, match="not a Fit"):
        ps.compare({"frame": data})


def test_reported_effect_is_robust_to_misspecified_outcome_model(
    fit_model, trial_data, is_near_truth
):
    rng = np.random.default_rng(3)
    propensity_score = np.where(trial_data.x > 0.5, 0.8, 0.2)
    z = rng.random(len(trial_data)) < propensity_score
    w = np.where(trial_data.stratum == "complier", z, trial_data.w)
    rows = trial_data.assign(z=z, w=w, y=w + 3 * trial_data.x + rng.normal(size=len(trial_data)))
    intercept_only = ps.BART(covariates=[])
    fit = fit_model(rows, ["x"], strata_model=intercept_only, outcome_model=intercept_only)
    uncorrected = fit.effect(estimand="mixed")
    assert uncorrected.lower.item() > 2 and "significantly" in uncorrected.alerts[-1]
    assert is_near_truth(
        fit.compare().loc[["Posterior", "Doubly robust posterior", "DML"]], 1, 0.15
    )


def test_compare_alerts_when_prior_biases_the_posterior(fit_model, data):
    narrow_prior_model = ps.GLM(prior_scale=0.01)
    assert "significantly" in fit_model(data, outcome_model=narrow_prior_model).compare().alerts[-1]


def test_doubly_robust_posterior_matches_wald_without_covariates(converged_fit, trial_data):
    row, wald = converged_fit.compare().loc["Doubly robust posterior"], ps.wald(trial_data, **ROLES)
    assert row.estimate == pytest.approx(wald.estimate, abs=0.1 * wald.std_error)
    assert row.std_error == pytest.approx(wald.std_error, rel=0.06)


def test_checks_are_valid_when_missingness_depends_on_treatment(
    fit_model, trial_data, is_near_truth
):
    rows = trial_data.assign(y=trial_data.y + 5 * (trial_data.stratum == "always_taker"))
    late = ps.wald(rows, **ROLES).estimate
    rows["y"] = rows.y.where((rows.noise < 0.3) | (rows.z * rows.w == 0))
    fit = fit_model(rows, [], missing="model")
    assert is_near_truth(fit.compare(), late, 0.25) and len(fit.compare()) == 5
    assert not is_near_truth(ps.wald(rows, **ROLES, missing="drop"), late, np.inf)
    assert not fit.inequalities().alerts


def test_arviz_accepts_the_datatrees(continuous_fit, binary_fit, fit_model, data):
    names = ["late", "stratum_share"]
    assert len(az.summary(continuous_fit.idata)) > 10
    for plot in (az.plot_trace, az.plot_rank, az.plot_forest, az.plot_dist):
        plot(binary_fit.idata, var_names=names)
    az.plot_ppc_dist(
        continuous_fit.posterior_predictive(10), var_names="outcome_z0_w0", num_samples=5
    )
    prior = continuous_fit.model.prior_predictive(10, random_seed=0)
    az.plot_ppc_dist(prior, group="prior_predictive", var_names="outcome_z1_w1", num_samples=5)
    rows = data.head(300)
    fits = {
        label: fit_model(rows, covariates, glm=True)
        for label, covariates in {"some": ["x", "region"], "none": []}.items()
    }
    datatrees = {label: fit.compute_log_likelihood() for label, fit in fits.items()}
    assert az.compare(datatrees).index[0] == "some"
    assert 5 < az.loo(datatrees["none"]).p < 15  # The model has ten parameters.


def test_posterior_predictive_matches_fitted_means(continuous_fit, data):
    datatree = continuous_fit.posterior_predictive(300)
    cell = data.query("z == 1 and w == 1")
    assert_allclose(datatree.observed_data.outcome_z1_w1, cell.y)
    replicates = datatree.posterior_predictive.outcome_z1_w1
    assert replicates.shape == (1, 300, len(cell))
    assert replicates.mean() == pytest.approx(cell.y.mean(), abs=0.04)
    assert np.corrcoef(replicates.mean(["chain", "draw"]), cell.gain)[0, 1] > 0.8
    table = continuous_fit.check_fit()
    assert table.observed.iloc[0] == pytest.approx(data.w[data.z == 0].mean())
    assert table.p_value.between(0.1, 0.9).all() and not table.alerts


def test_check_fit_detects_overdispersion(fit_model, data):
    counts = data.assign(y=np.random.default_rng(0).negative_binomial(0.5, 0.1, len(data)))
    assert "sd of outcome" in fit_model(counts, [], family="poisson").check_fit().alerts[0]
    assert not fit_model(counts, [], family="negative_binomial").check_fit().alerts


def test_prior_predictive_uses_custom_prior(build_model, data):
    import pymc as pm

    outcome_model = ps.GLM(probability=pm.Beta.dist(8, 2))
    datatree = build_model(
        data, [], outcome="passed", outcome_model=outcome_model
    ).prior_predictive(400, 0)
    assert datatree.prior.outcome_mean.mean() == pytest.approx(0.8, abs=0.015)
    assert datatree.prior_predictive.outcome_z1_w0.mean() == pytest.approx(0.8, abs=0.025)


def test_prior_sensitivity_matches_a_refit(fit_model, build_model, data):
    fit = fit_model(data.head(200), [])
    options = dict(draws=200, chains=2, cores=1, random_seed=4, progressbar=False)
    table = fit.prior_sensitivity([0.05, 1], **options)
    narrow = ps.BART(n_trees=10, prior_scale=0.05)
    refit = build_model(data.head(200), [], strata_model=narrow, outcome_model=narrow).fit(
        **options
    )
    assert table.estimate.tolist() == [refit.late.estimate, fit.late.estimate]
    assert table["shift"][0.05] < -2
    with pytest.raises(ValueError, match="positive"):
        fit.prior_sensitivity([1, -1])


def test_instrument_strength_and_overlap_match_references(continuous_fit, data):
    expected = ps.tsls(data, **ROLES, covariates=["x", "noise", "region"])
    table = continuous_fit.instrument_strength()
    assert table.f_statistic.iloc[1] == pytest.approx(expected.first_stage_f)
    counts = continuous_fit.overlap()
    assert counts.sum().tolist() == np.bincount(data.z).tolist()
    mean_propensity = np.average(counts.index.mid, weights=counts["instrument 1"])
    assert mean_propensity == pytest.approx(data.propensity_score[data.z == 1].mean(), abs=0.03)


def test_inequalities_are_differences_of_shares(fit_model, trial_data):
    table = fit_model(trial_data, [], outcome="passed", draws=8).inequalities()
    indicator_by_arm = (trial_data.passed * (1 - trial_data.w)).groupby(trial_data.z)
    expected = [
        -indicator_by_arm.mean().diff()[1],
        np.sqrt((indicator_by_arm.var() / indicator_by_arm.size()).sum()),
    ]
    estimate, std_error = table.loc[("untreated", "1"), ["estimate", "std_error"]]
    assert estimate == pytest.approx(expected[0], rel=1e-7)
    # The small-sample corrections add at most three rows' variance to an arm of about 2,000.
    assert expected[1] < std_error < expected[1] * np.sqrt(1 + 3 / (0.13 * 2000))
    assert (table.verdict == "holds").all()
    direct_effect_data = trial_data.assign(y=trial_data.y + 4 * trial_data.z)
    assert fit_model(direct_effect_data, [], draws=8).inequalities().alerts


def test_flu_shot_inequality_verdict_is_strained(fit_model, load_reference):
    _, rows, roles = load_reference("flu_shot_wald")
    table = fit_model(rows, **roles, draws=8).inequalities()
    assert table.verdict["treated", "1"] == "strained" and not table.alerts


def test_sensitivity_matches_fit_at_zero_and_includes_zero_at_tipping_point(converged_fit):
    expected = converged_fit.summary().loc["LATE", SUMMARY_COLUMNS]
    assert_allclose(converged_fit.sensitivity(0).iloc[0], expected)
    assert_allclose(converged_fit.sensitivity(defier_share=0, defier_effect=9).iloc[0], expected)
    tipping_point = converged_fit.sensitivity().attrs["tipping_point"]
    assert converged_fit.sensitivity(tipping_point).lower.item() == pytest.approx(0, abs=1e-3)
    tipping_point = converged_fit.sensitivity(defier_share=0.1, defier_effect=-9).attrs[
        "tipping_point"
    ]
    table = converged_fit.sensitivity(defier_share=tipping_point, defier_effect=-9)
    assert table.lower.item() == pytest.approx(0, abs=1e-3)


def test_sensitivity_corrects_for_direct_effect(fit_model, data, is_near_truth):
    truth = data.gain[data.stratum == "complier"].mean()
    fit = fit_model(data.assign(y=data.y + 0.6 * data.z))
    assert is_near_truth(fit.sensitivity(0.6), truth, 0.15) and not is_near_truth(
        fit.late, truth, np.inf
    )


def test_sensitivity_corrects_for_defiers(fit_model, trial_data, is_near_truth):
    is_defier = trial_data.noise < 0.12
    rows = trial_data.assign(w=trial_data.w.mask(is_defier, 1 - trial_data.z))
    rows["y"] = rows.y.mask(is_defier, -2.0 * rows.w)
    truth, fit = rows.gain[~is_defier & (rows.stratum == "complier")].mean(), fit_model(rows, [])
    assert is_near_truth(
        fit.sensitivity(defier_share=is_defier.mean(), defier_effect=-2), truth, 0.15
    )
    assert not is_near_truth(fit.late, truth, np.inf)


@pytest.mark.parametrize(
    "options",
    [
        dict(direct_effect=1, defier_share=0.1),
        dict(defier_effect=1),
        dict(defier_share=5),
        dict(defier_effect=[1, 2], defier_share=0.1),
        dict(direct_effect=np.nan),
    ],
)
def test_sensitivity_rejects_invalid_arguments(converged_fit, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        converged_fit.sensitivity(**options)


def test_misspecified_glm_has_alert_and_corrected_late(fit_model, data, is_near_truth):
    rng, curve = np.random.default_rng(1), 12 * (data.x - 0.5) ** 2
    rows = data.assign(z=1 * (rng.random(len(data)) < 0.2 + curve / 5))
    fit = fit_model(rows.assign(w=rows.z, y=rows.z + 3 * curve + rows.noise), ["x"], glm=True)
    assert any(
        "so the model is misspecified" in alert and "predict" in alert for alert in fit.alerts
    )
    assert is_near_truth(fit.late, 1, 0.2)
