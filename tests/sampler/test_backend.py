"""The PyMC backend: step methods, keywords, model edits, and PyMC and ArviZ calls on a fit."""

import gc

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pstrat as ps

FIT_OPTIONS = dict(random_seed=1, progressbar=False)
PM_SAMPLE_OPTIONS = dict(chains=2, cores=1, compute_convergence_checks=False, **FIT_OPTIONS)
GLM_COMPONENTS = dict(strata_model=ps.GLM(), outcome_model=ps.GLM())

pytestmark = pytest.mark.filterwarnings("ignore:Numba will use object mode to run .*_rv")


def build_model(design="C", n=300, **options):
    sample = ps.simulation.simulate(design, n, random_seed=1)
    roles = sample.roles | {"covariates": sample.roles["covariates"][:2]}
    return ps.Model(sample.data, **roles, **options)


def get_mixed_late(fit):
    return fit.idata.posterior["late_mixed"]


def assert_same_distribution(draws, expected):
    """Compare the mean and standard deviation, within the Monte Carlo error at an ESS of 150."""
    assert float(draws.mean()) == pytest.approx(
        float(expected.mean()), abs=0.3 * float(expected.std())
    )
    assert float(draws.std()) == pytest.approx(float(expected.std()), rel=0.25)


@pytest.fixture(scope="module")
def forest_fit():
    return build_model("tutoring").fit(150, 150, 2, **FIT_OPTIONS)


@pytest.mark.parametrize("cores", [1, 2])
def test_pm_sample_draws_match_the_threaded_sampler(cores):
    model, callback_calls = build_model(), []
    pymc_fit = model.fit(
        30,
        30,
        2,
        cores,
        **FIT_OPTIONS,
        callback=lambda **arguments: callback_calls.append(arguments),
    )
    assert len(callback_calls) == 2 * 60
    np.testing.assert_array_equal(
        pymc_fit.late.draws, model.fit(30, 30, 2, **FIT_OPTIONS).late.draws
    )


def test_pm_sample_selects_the_step_method_and_its_trace_saves(tmp_path):
    model = build_model()
    idata = pm.sample(600, tune=300, model=model.pymc_model, **PM_SAMPLE_OPTIONS)
    assert_same_distribution(
        idata.posterior["late_mixed"], get_mixed_late(model.fit(**FIT_OPTIONS))
    )
    assert idata.posterior["forests"].dims == ("chain", "draw", "forest", "profile")
    idata.to_netcdf(tmp_path / "trace.nc")
    with xr.open_datatree(tmp_path / "trace.nc") as saved:
        assert saved.posterior["late_mixed"].equals(idata.posterior["late_mixed"])


def test_nuts_samples_the_coefficients_of_a_forest_model():
    model = build_model("savings")
    options = dict(target_accept=0.9, discard_tuned_samples=False, idata_kwargs={"log_prior": True})
    fit, default_fit = (
        model.fit(400, 200, chains=2, cores=1, **options, **FIT_OPTIONS),
        model.fit(**FIT_OPTIONS),
    )
    assert float(fit.idata.sample_stats["acceptance_rate"].mean()) > 0.8
    assert fit.idata.warmup_posterior["late_mixed"].shape == (2, 200)
    assert "sigma" in fit.idata.log_prior
    assert_same_distribution(get_mixed_late(fit), get_mixed_late(default_fit))
    assert_same_distribution(fit.late.draws, default_fit.late.draws)


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_nuts_samples_a_glm_of_the_mean(sampler):
    model = build_model("tutoring", **GLM_COMPONENTS)
    fit = model.fit(400, 400, 2, 1, nuts_sampler=sampler, **FIT_OPTIONS)
    assert "diverging" in fit.idata.sample_stats
    assert_same_distribution(get_mixed_late(fit), get_mixed_late(model.fit(**FIT_OPTIONS)))


def test_chain_starts_at_initvals():
    model, options = build_model("tutoring"), dict(discard_tuned_samples=False, **FIT_OPTIONS)
    fit = model.fit(2, 2, 1, initvals={"outcome_intercept": np.array([500.0, 0, 0, 0])}, **options)
    default_fit = model.fit(2, 2, 1, **options)
    custom_start, default_start = (
        result.idata.warmup_posterior["outcome_intercept"][0, 0, 0] for result in (fit, default_fit)
    )
    assert default_start < 100 < custom_start


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(var_names=["late"]), "var_names"),
        (dict(drawz=10), "drawz"),
        (dict(init="nonsense"), "init='nonsense'"),
        (dict(nuts_sampler="nutpie"), "nutpie.*forests"),
        (dict(nuts={"max_depth": 3}), "max_depth"),
        (dict(idata_kwargs={"coords": {}}), "coords"),
        (dict(target_accept=0.9, thin=2), "thin"),
    ],
)
def test_unsupported_keywords_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_model().fit(10, 10, 1, **options, **FIT_OPTIONS)


def test_posterior_predictive_never_draws_forests_from_their_prior(forest_fit):
    graph = forest_fit.model.pymc_model
    with pytest.raises(ValueError, match="sampler_state"):
        pm.sample_posterior_predictive(forest_fit.idata, model=graph, **FIT_OPTIONS)


def test_pymc_computes_posterior_predictive_and_log_likelihood(forest_fit):
    graph, study = forest_fit.model.pymc_model, forest_fit.posterior.study
    trace = xr.DataTree.from_dict({"posterior": forest_fit.idata["sampler_state"].to_dataset()})
    replicates = pm.sample_posterior_predictive(
        trace, model=graph, **FIT_OPTIONS
    ).posterior_predictive
    means = replicates.mean(["chain", "draw"])
    assert float(means["outcome"].mean()) == pytest.approx(study.outcome.mean(), abs=0.5)
    assert np.corrcoef(means["outcome"], study.outcome)[0, 1] > 0.5
    assert float(means["treatment"].mean()) == pytest.approx(study.treatment.mean(), abs=0.02)

    options = dict(model=graph, extend_inferencedata=False, progressbar=False)
    pymc_log_likelihood = pm.compute_log_likelihood(trace, **options)
    pstrat_log_likelihood = forest_fit.compute_log_likelihood().log_likelihood["outcome"]
    np.testing.assert_allclose(
        pymc_log_likelihood["treatment"] + pymc_log_likelihood["outcome"],
        pstrat_log_likelihood,
        atol=1e-4,
    )


def test_forest_keys_resolve_only_while_idata_is_referenced(tmp_path):
    model = build_model()
    idata, graph = model.fit(5, 5, 1, **FIT_OPTIONS).idata, model.pymc_model
    gc.collect()
    options = dict(model=graph, var_names=["late_mixed"], progressbar=False)
    repeated = pm.compute_deterministics(idata.sampler_state.dataset, **options)["late_mixed"]
    np.testing.assert_allclose(repeated, idata.posterior["late_mixed"], atol=1e-6)
    detached_posterior = idata.sampler_state.to_dataset().copy(deep=True)
    del idata
    gc.collect()
    with pytest.raises(ValueError, match="not open here"):
        pm.compute_deterministics(detached_posterior, **options)


def test_arviz_diagnostics_accept_a_fit(forest_fit):
    idata = forest_fit.compute_posterior_predictive()
    assert np.isfinite(az.psense(idata, var_names=["late_mixed"])["late_mixed"])
    az.plot_loo_pit(idata, var_names=["outcome"])


def test_potential_changes_the_glm_posterior():
    model = build_model("tutoring", **GLM_COMPONENTS)
    unedited_draws = get_mixed_late(model.fit(**FIT_OPTIONS))
    belief_mean, belief_sd = float(unedited_draws.mean()) + 4, float(unedited_draws.std())
    with model.pymc_model as graph:
        pm.Potential("belief", pm.logp(pm.Normal.dist(belief_mean, belief_sd), graph["late_mixed"]))
        bias = pm.Normal("bias", 1, 0.1)
        pm.Deterministic("unbiased", graph["late_mixed"] - bias)
    fit = model.fit(500, 500, 2, 1, **FIT_OPTIONS)
    assert fit.late.estimate == pytest.approx(belief_mean - 2, abs=0.25 * belief_sd)
    assert "you edited it" in repr(fit)
    assert float((get_mixed_late(fit) - fit.idata.posterior["unbiased"]).mean()) == pytest.approx(
        1, abs=0.02
    )


def test_observe_and_do_change_the_glm_posterior():
    model = build_model("tutoring", **GLM_COMPONENTS)
    graph, study = model.pymc_model, model.specification.study
    shifted_graph = pm.observe(graph, {"outcome": study.outcome + 10 * study.treatment})
    late = pm.sample(300, tune=300, model=shifted_graph, **PM_SAMPLE_OPTIONS).posterior[
        "late_mixed"
    ]
    assert float(late.mean() - get_mixed_late(model.fit(**FIT_OPTIONS)).mean()) == pytest.approx(
        10, abs=0.6
    )
    model.pymc_model = shifted_graph
    with pytest.raises(ValueError, match=r"other data at \['outcome'\]"):
        model.fit(**FIT_OPTIONS)
    model.pymc_model = pm.do(graph, {"strata_coefficient": np.zeros((2, 3))})
    shares = model.fit(50, 50, 1, **FIT_OPTIONS).idata.posterior["stratum_share_mixed"]
    np.testing.assert_allclose(shares, 1 / 3, rtol=1e-5)


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda graph: pm.observe(graph, {"outcome": np.zeros(300)}), "outcome"),
        (lambda graph: pm.do(graph, {"sigma": np.ones(4)}), "sigma"),
    ],
)
def test_forest_model_rejects_a_replaced_variable_by_name(edit, name):
    model = build_model("tutoring")
    model.pymc_model = edit(model.pymc_model)
    for sample in (model.fit, lambda **options: pm.sample(model=model.pymc_model, **options)):
        with pytest.raises(ValueError, match=rf"edited at \['{name}'\]"):
            sample(draws=5, tune=5, chains=1, **FIT_OPTIONS)


def test_forest_model_accepts_an_added_deterministic():
    model = build_model("tutoring")
    is_high_pretest = model.specification.study.table["pretest"].to_numpy() > 0
    with model.pymc_model as graph:
        components = (graph[name] for name in ("p_complier", "mean_treated", "mean_control"))
        pm.Deterministic("high", ps.late_draws(*components, weights=is_high_pretest))
    fit = model.fit(20, 20, 1, **FIT_OPTIONS)
    expected = fit.effect("pretest", bins=[0, np.inf], estimand="mixed").estimate.item()
    assert float(fit.idata.posterior["high"].mean()) == pytest.approx(expected, abs=1e-3)


def test_pymc_bart_chains_are_seeded_and_independent_and_reject_new_rows(tmp_path):
    pymc_bart_forest = ps.BART(engine="pymc-bart", n_trees=10)
    model = build_model("screening", 600, strata_model=pymc_bart_forest, outcome_model=ps.GLM())
    fit, repeated = (
        model.fit(150, 100, 2, 1, discard_tuned_samples=False, **FIT_OPTIONS) for _ in range(2)
    )
    np.testing.assert_array_equal(fit.late.draws, repeated.late.draws)
    # Each chain starts from empty trees, and its first sweep updates only one tree.
    first_draws = fit.idata.warmup_posterior["strata_complier_forest"].values[:, 0]
    assert (
        not np.array_equal(*first_draws)
        and max(len(np.unique(values)) for values in first_draws) < 20
    )
    assert_same_distribution(
        fit.late.draws,
        build_model("screening", 600, outcome_model=ps.GLM()).fit(**FIT_OPTIONS).late.draws,
    )
    assert any("pymc-bart" in alert for alert in fit.alerts)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").effect().equals(fit.effect())
    with pytest.raises(ValueError, match="fitted rows only"):
        fit.predict(model.specification.study.table)
