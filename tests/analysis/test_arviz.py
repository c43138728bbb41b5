"""ArviZ's calls, written as in its guide, and their agreement with a fit's alerts."""

from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from scipy.signal import lfilter

import pstrat as ps
from pstrat.analysis import sampling_loop
from pstrat.diagnostics.convergence import collect_sampler_failures, find_unconverged_variables
from pstrat.sampling.convergence import ConvergenceDiagnostics

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z", "covariates": ["a", "b", "c"]}
GLM_COMPONENTS = {"strata_model": ps.GLM(), "outcome_model": ps.GLM()}
FIT_OPTIONS = {"random_seed": 1, "progressbar": False, "cores": 1}


@pytest.fixture(autouse=True)
def restore_arviz_settings():
    with az.rc_context({"plot.max_subplots": 40}):
        yield


@pytest.fixture(scope="module")
def trial():
    rng, row_count = np.random.default_rng(0), 300
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=ROLES["covariates"])
    z, rank = rng.integers(0, 2, row_count), rng.random(row_count)
    w = 1 * ((rank < 0.15) | ((rank < 0.8) & (z == 1)))
    return frame.assign(z=z, w=w, y=frame["a"] + w + rng.normal(size=row_count))


def fit_glm(frame, draws=200, **options):
    return ps.Model(frame, **ROLES, **GLM_COMPONENTS, **options).fit(draws, **FIT_OPTIONS)


def has_arviz_errors(idata):
    return az.diagnose(idata, show_diagnostics=False)


def test_default_forest_fit_passes_diagnose():
    sample = ps.simulation.simulate("C", n=2000, random_seed=1)
    fit = ps.Model(sample.data, **sample.roles).fit(**FIT_OPTIONS)
    assert not fit.alerts and not has_arviz_errors(fit.idata)
    state_names = {"strata_intercept", "outcome_intercept", "forests"}
    assert set(fit.idata["sampler_state"].data_vars) == state_names
    assert not {label.split("[")[0] for label in az.summary(fit.idata).index} & state_names


def test_default_glm_fit_passes_diagnose_with_its_coefficients(trial):
    fit = fit_glm(trial, None)
    assert not fit.alerts and not has_arviz_errors(fit.idata)
    assert {"outcome_coefficient", "sigma"} <= set(fit.idata["posterior"].data_vars)
    assert "sampler_state" not in fit.idata.children


def test_unidentified_shares_are_not_in_the_posterior(trial):
    rng = np.random.default_rng(1)
    arm = rng.integers(0, 3, len(trial))
    uptake = np.where(rng.random(len(trial)) < 0.6, arm, rng.integers(0, 3, len(trial)))
    arms = trial.assign(
        z=pd.Categorical.from_codes(arm, list("ABC")),
        w=pd.Categorical.from_codes(uptake, list("ABC")),
    )
    fit = fit_glm(arms, 10, levels={"z": list("ABC")})
    unidentified = set(fit.model.specification.design.unidentified_shares)
    posterior, state = fit.idata["posterior"], fit.idata["sampler_state"]
    assert unidentified and not unidentified & set(posterior["stratum"].values)
    assert "strata_coefficient" not in posterior and "strata_coefficient" in state
    np.testing.assert_allclose(state["stratum_share_mixed"].sum("stratum"), 1, atol=1e-5)


@pytest.mark.parametrize("chain_count", [2, 4, 8])
def test_unconverged_variables_match_diagnose(chain_count):
    rng, variables = np.random.default_rng(chain_count), {}
    for index, autocorrelation in enumerate(np.linspace(0.3, 0.92, 20)):
        draws = lfilter([1], [1, -autocorrelation], rng.normal(size=(2, chain_count, 1000)))
        variables[f"ar_{index}"] = ("chain", "draw", "entry"), np.moveaxis(draws, 0, -1)
    # Each chain stays in the lower tail for one run of draws, which only the tail ESS detects.
    sticky = rng.normal(size=(chain_count, 1000))
    sticky[:, 475:525] = -3 - rng.random((chain_count, 50))
    dataset = xr.Dataset(variables | {"sticky": (("chain", "draw"), sticky)})
    threshold = max(400, 100 * chain_count)
    ess = np.minimum(az.ess(dataset), az.ess(dataset, method="tail"))
    expected = {
        name
        for name, r_hat in az.rhat(dataset).items()
        if (r_hat > 1.01).any() or (ess[name] < threshold).any()
    }
    assert "sticky" in expected and len(expected) < len(dataset)
    assert set(find_unconverged_variables(dataset)) == expected


def test_slow_parameter_extends_sampling_and_raises_an_alert(trial, monkeypatch, tmp_path):
    failing = {"sigma": ConvergenceDiagnostics(120.0, 1.05)}
    monkeypatch.setattr(sampling_loop, "find_unconverged_variables", lambda dataset: failing)
    monkeypatch.setattr(sampling_loop, "MAX_SWEEPS", 3000)
    fit = fit_glm(trial, None)
    assert fit.idata["posterior"].attrs["sweeps"] > 2500
    assert fit.alerts[0].startswith("The variable 'sigma' has not converged: R-hat is 1.050")
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").alerts == fit.alerts


def test_results_table_alert_advises_no_argument_of_fit(trial, monkeypatch):
    monkeypatch.setattr(sampling_loop, "MAX_SWEEPS", 0)
    monkeypatch.setattr(ConvergenceDiagnostics, "is_converged", False)
    roles = {"treatment": "w", "instrument": "z"}
    table = ps.results_table(trial, outcomes=["y"], **roles, **FIT_OPTIONS)
    [alert] = [alert for alert in table.alerts if "not converged" in alert]
    assert "ps.Model" in alert and not any(name in alert for name in ("tune", "thin", "draws"))


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")
def test_divergences_raise_an_alert(trial, tmp_path):
    model = ps.Model(trial, **ROLES | {"covariates": []}, **GLM_COMPONENTS)
    fit = model.fit(40, 0, 2, nuts_sampler="pymc", nuts={"step_scale": 5}, **FIT_OPTIONS)
    divergence_count = int(fit.idata["sample_stats"]["diverging"].sum())
    assert divergence_count > 0
    assert any(f"{divergence_count} of 80 transitions were divergent" in a for a in fit.alerts)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").alerts == fit.alerts


def test_tree_depth_and_bfmi_match_diagnose(trial):
    rng = np.random.default_rng(0)
    energy = np.array([lfilter([1], [1, -rho], rng.normal(size=200)) for rho in (0, 0.5, 0.95, 1)])
    statistics = {"energy": energy, "reached_max_treedepth": rng.random((4, 200)) < 0.1}
    fit = fit_glm(trial)
    fit.idata["sample_stats"] = xr.Dataset(
        {name: (("chain", "draw"), values) for name, values in statistics.items()}
    )
    _, expected = az.diagnose(fit.idata, show_diagnostics=False, return_diagnostics=True)
    summary = replace(fit._summary, failures=collect_sampler_failures({}, statistics, "draws"))
    alert = ps.Fit(fit.model, fit._context, summary, fit.idata).alerts[0]
    assert f"{expected['treedepth']['n_max']} of 800 transitions reached the maximum" in alert
    assert f"{len(expected['bfmi']['failed_chains'])} chain(s) have an E-BFMI" in alert


@pytest.mark.parametrize("plot", [az.plot_trace, az.plot_dist])
def test_plots_accept_a_glm_with_three_covariates(trial, plot):
    collection = plot(fit_glm(trial, 20).idata)
    assert sum(axes.get_visible() for axes in collection.viz["figure"].item().axes) >= 50


def test_users_subplot_limit_is_kept(trial):
    with az.rc_context({"plot.max_subplots": 12}):
        assert "posterior" in fit_glm(trial, 20).idata.children
        assert az.rcParams["plot.max_subplots"] == 12


def remove_outcomes(frame):
    return frame.assign(y=frame["y"].where(np.random.default_rng(2).random(len(frame)) < 0.7))


def censor_times(frame, unit=1.0):
    times = 900 * np.exp(frame["y"] / 2)
    censoring_times = np.random.default_rng(3).exponential(3000, len(frame))
    return frame.assign(y=np.minimum(times, censoring_times) / unit, event=times < censoring_times)


@pytest.mark.parametrize("has_missing_outcomes", [False, True])
def test_loo_pit_is_uniform_under_the_true_model(trial, has_missing_outcomes):
    frame = remove_outcomes(trial) if has_missing_outcomes else trial
    idata = fit_glm(frame, missing="model").compute_posterior_predictive()
    az.plot_loo_pit(idata)
    az.plot_ppc_dist(idata, num_samples=5)
    assert stats.kstest(az.loo_pit(idata, pareto_pit=True)["outcome"], "uniform").pvalue > 0.01


def test_missingness_models_have_comparable_log_likelihoods(trial):
    frame = remove_outcomes(trial)
    trees = {
        name: fit_glm(frame, missing="model", missingness=name).compute_log_likelihood()
        for name in ("at_random", "latent_ignorable")
    }
    # The indicator's entropy is 300 * 0.61, or about 180.
    assert az.compare(trees, round_to="none")["elpd_diff"].abs().max() < 5


def test_censored_families_rank_the_same_in_any_unit(trial):
    differences = []
    for unit in (1, 3650):
        fits = [
            fit_glm(censor_times(trial, unit), event="event", family=family)
            for family in ("weibull", "lognormal")
        ]
        weibull, lognormal = (
            float(fit.compute_log_likelihood()["log_likelihood"]["outcome"].sum("row").mean())
            for fit in fits
        )
        differences.append(weibull - lognormal)
    assert differences[0] < -3 and differences[1] == pytest.approx(differences[0], abs=0.5)


def test_pseudo_values_cannot_be_compared_with_censored_times(trial):
    trees = {
        family: fit_glm(
            censor_times(trial), event="event", family=family
        ).compute_posterior_predictive()
        for family in ("mean", "weibull")
    }
    for var_name in (None, "outcome", "treatment", "restricted_time"):
        with pytest.raises(TypeError, match="ELPD"):
            az.compare(trees, var_name=var_name)
    uptake = trees["mean"]["log_likelihood"]["treatment"]
    assert float(uptake.mean()) == pytest.approx(-stats.bernoulli(0.175).entropy(), abs=0.08)
    assert set(az.loo_pit(trees["mean"]).data_vars) == {"treatment", "restricted_time"}
