"""Additions to the PyMC model of a forest fit, against importance sampling of the unedited fit."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pstrat as ps
from pstrat.analysis.edit_prior import tabulate_edit_prior
from pstrat.backend.effect_evidence import depends_only_on_effect, evaluate_added_logp
from pstrat.model.priors import GRID, GRID_PROBABILITIES

FIT_OPTIONS = dict(chains=2, cores=1, random_seed=1, progressbar=False)
MAX_Z_SCORE = 4.0


def build_model(**options):
    sample = ps.simulation.simulate("tutoring", 300, random_seed=1)
    roles = sample.roles | {"covariates": sample.roles["covariates"][:2]}
    return ps.Model(sample.data, **roles, **options)


@pytest.fixture(scope="module")
def unedited_fit():
    return build_model().fit(4000, **FIT_OPTIONS)


@pytest.fixture(scope="module")
def unedited_late(unedited_fit):
    return unedited_fit.idata.posterior["late_mixed"].values


def compute_mcse(values):
    return values.std() / np.sqrt(az.ess(values, method="mean"))


def assert_matches_importance_sampling(draws, unedited_draws, weights):
    """Compare the mean and the variance, within the Monte Carlo errors of both samples."""
    draws, weights = np.asarray(draws, float), weights / weights.mean()
    assert az.ess(draws) > 100
    centre = np.mean(weights * unedited_draws)
    for power in (1, 2):
        actual, reference = (draws - centre) ** power, (unedited_draws - centre) ** power
        expected = np.mean(weights * reference)
        error = np.hypot(compute_mcse(actual), compute_mcse(weights * (reference - expected)))
        assert actual.mean() == pytest.approx(expected, abs=MAX_Z_SCORE * error)


def assert_is_conjugate(estimate, unedited, result, standard_error, tolerance):
    """Compare with the precision-weighted mean, within `tolerance` of its standard error."""
    variance = 1 / (unedited.std_error**-2 + standard_error**-2)
    expected = variance * (unedited.estimate / unedited.std_error**2 + result / standard_error**2)
    assert estimate.estimate == pytest.approx(expected, abs=tolerance * np.sqrt(variance))
    assert estimate.std_error == pytest.approx(np.sqrt(variance), rel=tolerance / 2)


def test_fit_honours_an_earlier_trial_with_an_added_parameter(
    unedited_fit, unedited_late, tmp_path
):
    model, sd = build_model(), unedited_late.std()
    result = unedited_late.mean() + 2 * sd
    with model.pymc_model as graph:
        earlier_effect = pm.Normal("earlier_effect", graph["late_mixed"], 0.28 * sd)
        pm.Normal("earlier_trial", earlier_effect, 0.96 * sd, observed=result)
    fit = model.fit(1000, **FIT_OPTIONS)
    posterior, weights = fit.idata.posterior, stats.norm.pdf(result, unedited_late, sd)
    assert_matches_importance_sampling(posterior["late_mixed"], unedited_late, weights)
    noise = np.random.default_rng(1).normal(0, 0.28 * 0.96 * sd, unedited_late.shape)
    conditional_draws = 0.96**2 * unedited_late + 0.28**2 * result + noise
    assert_matches_importance_sampling(posterior["earlier_effect"], conditional_draws, weights)
    assert fit.idata.sample_stats["edit_acceptance"].mean() > 0.55

    assert_is_conjugate(fit.late, unedited_fit.late, result, sd, tolerance=0.2)
    assert "your edit in PyMC (earlier_effect, earlier_trial)" in repr(fit)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").effect("pretest").equals(fit.effect("pretest"))


def test_reported_effect_keeps_the_correction_under_a_potential(unedited_fit):
    model, unedited = build_model(), unedited_fit.late
    belief = unedited.estimate - 2 * unedited.std_error, 2 * unedited.std_error
    with model.pymc_model as graph:
        pm.Potential("belief", pm.logp(pm.Normal.dist(*belief), graph["late_mixed"]))
    fit = model.fit(400, 200, **FIT_OPTIONS)
    assert_is_conjugate(fit.late, unedited, *belief, tolerance=0.1)
    assert "not corrected" not in repr(fit)
    with pytest.raises(ValueError, match="would lose your edits"):
        fit.prior_sensitivity()


def test_only_an_edit_that_reads_nothing_but_the_effect_implies_a_prior():
    with build_model().pymc_model as graph:
        pm.Normal("trial", graph["late_mixed"], 2.0, observed=[1.0, 3.0])
        pm.Potential("positive", pm.math.switch(graph["late_mixed"] > 0, 0.0, -np.inf))
        pm.Potential("subgroup", graph["mean_treated"][:10].mean())
    assert depends_only_on_effect(graph, ["trial", "positive"])
    assert not depends_only_on_effect(graph, ["trial", "subgroup"])
    effects, expected = np.linspace(-10, 14, 2401), stats.truncnorm(-(2**0.5), np.inf, 2, 2**0.5)
    log_density = evaluate_added_logp(graph, ["trial", "positive"], effects)
    quantiles = tabulate_edit_prior("edit", effects, log_density).quantiles
    is_central = abs(GRID) < 4
    assert quantiles.min() >= 0
    np.testing.assert_allclose(
        quantiles[is_central], expected.ppf(GRID_PROBABILITIES[is_central]), atol=0.02
    )


def test_pm_sample_honours_a_constraint_a_potential_and_a_discrete_parameter(
    unedited_fit, unedited_late
):
    model, sigma = build_model(), unedited_fit.idata.sampler_state["sigma"].values[..., 0]
    threshold, sigma_belief = np.median(unedited_late), (sigma.mean() + sigma.std(), sigma.std())
    with model.pymc_model as graph:
        direction = np.sign(threshold)  # The initial point, at which the effect is 0, is allowed.
        is_allowed = direction * graph["late_mixed"] < direction * threshold
        pm.Potential("constraint", pm.math.switch(is_allowed, 0.0, -np.inf))
        is_believed = pm.Bernoulli("is_believed", 0.5)
        z_score = (graph["sigma"][0] - sigma_belief[0]) / sigma_belief[1]
        pm.Potential("belief", is_believed * (1 - z_score**2 / 2))
        posterior = pm.sample(
            700, tune=200, compute_convergence_checks=False, **FIT_OPTIONS
        ).posterior
    odds = np.exp(1 - ((sigma - sigma_belief[0]) / sigma_belief[1]) ** 2 / 2)
    weights = (direction * unedited_late < direction * threshold) * (1 + odds)
    believed_draws = np.random.default_rng(1).random(odds.shape) < odds / (1 + odds)
    assert (direction * posterior["late_mixed"] < direction * threshold).all()
    assert_matches_importance_sampling(posterior["late_mixed"], unedited_late, weights)
    assert_matches_importance_sampling(posterior["sigma"][..., 0], sigma, weights)
    assert_matches_importance_sampling(posterior["is_believed"], believed_draws, weights)


def test_edit_that_excludes_the_posterior_raises():
    model = build_model()
    with model.pymc_model as graph:
        pm.Potential("constraint", pm.math.switch(abs(graph["late_mixed"]) < 1e-12, 0.0, -np.inf))
    with pytest.raises(ValueError, match=r"\['constraint'\] is -inf after tune=8"):
        model.fit(5, 8, **FIT_OPTIONS)


def test_random_log_density_is_rejected_by_name():
    model = build_model()
    with model.pymc_model as graph:
        pm.Potential("noisy", graph["late_mixed"] * pm.Normal.dist())
    with pytest.raises(ValueError, match=r"\['noisy'\].*random"):
        model.fit(5, 5, **FIT_OPTIONS)


def test_pymc_bart_engine_rejects_an_addition_by_name():
    model = build_model(outcome_model=ps.BART(engine="pymc-bart", n_trees=5))
    with model.pymc_model as graph:
        pm.Potential("belief", -(graph["late_mixed"] ** 2))
    with pytest.raises(ValueError, match=r"\['belief'\].*pymc-bart"):
        model.fit(5, 5, **FIT_OPTIONS)
