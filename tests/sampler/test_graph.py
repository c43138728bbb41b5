"""The PyMC graph has the same density as the compiled sampler, excluding the trees' prior."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pstrat as ps
from pstrat.backend.step import SweepStep
from pstrat.model.families import FAMILIES

N_ROWS = 160
ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=["x"])
GLM_COMPONENTS = dict(strata_model=ps.GLM(), outcome_model=ps.GLM())
LATENT_IGNORABLE = dict(missing="model", missingness="latent_ignorable")


def simulate_data(support="real", has_missing=False):
    rng = np.random.default_rng(2)
    x, z, stratum = rng.normal(5, 2, N_ROWS), rng.integers(0, 2, N_ROWS), rng.integers(0, 3, N_ROWS)
    w = np.where(stratum == 1, z, stratum // 2)
    mean = np.exp(0.5 + 0.1 * (x - 5) + 0.4 * w)
    y = {
        "real": rng.normal(10 * mean, 4),
        "binary": 1.0 * (rng.random(N_ROWS) < mean / 4),
        "positive": rng.gamma(3, 7 * mean),
        "count": 1.0 * rng.poisson(mean),
    }[support]
    y[has_missing & (rng.random(N_ROWS) < 0.2)] = np.nan
    design_columns = dict(
        v=rng.uniform(0.5, 3, N_ROWS),
        event=rng.random(N_ROWS) < 0.7,
        site=rng.integers(0, 40, N_ROWS),
    )
    return pd.DataFrame(dict(x=x, z=z, w=w, y=y, **design_columns))


def build_family_model(name, **options):
    data = simulate_data(FAMILIES[name].support, has_missing=True)
    return ps.Model(
        data, **ROLES, family=name, weights="v", **GLM_COMPONENTS | LATENT_IGNORABLE | options
    )


def build_truncated_model():
    data = simulate_data().assign(y=lambda frame: frame.y.where(frame.w == 1))
    return ps.Model(data, outcome="y", treatment="z", intermediate="w", covariates=["x"])


def build_three_arm_model():
    data = simulate_data().assign(z=lambda frame: frame.z + (frame.w * (frame.x > 5)))
    return ps.Model(data, **ROLES, **GLM_COMPONENTS)


MODEL_BUILDERS = {name: lambda name=name: build_family_model(name) for name in FAMILIES} | {
    "censored lognormal": lambda: build_family_model("lognormal", event="event"),
    "censored weibull": lambda: build_family_model(
        "weibull", event="event", missingness="at_random"
    ),
    "censored mean": lambda: ps.Model(
        simulate_data("positive"), **ROLES, event="event", **GLM_COMPONENTS
    ),
    "probit": lambda: build_family_model("bernoulli", link="probit", missingness="at_random"),
    "forests": lambda: ps.Model(
        simulate_data(has_missing=True), **ROLES, weights="v", missing="model"
    ),
    "binary forests in blocks": lambda: ps.Model(simulate_data("binary"), **ROLES, blocks="site"),
    "random effects and custom priors": lambda: ps.Model(
        simulate_data(),
        **ROLES,
        strata_model=ps.GLM(probability=pm.Beta.dist(2, 2)),
        outcome_model=ps.GLM(random_intercepts="site", random_slopes={"site": "x"}),
    ),
    "a dose": lambda: ps.Model(
        simulate_data().assign(w=lambda frame: frame.w + frame.z + frame.site % 3), **ROLES
    ),
    "deaths": build_truncated_model,
    "three arms": build_three_arm_model,
}


def compute_omitted_log_prior(chain):
    """Return the log prior terms of the level effects that differ between graph and kernel."""
    linear, layout = chain.linear, chain.packed.layout
    named_indices = [
        index
        for index, (term_index, _) in enumerate(layout.level_effects)
        if term_index not in layout.nonparametric_term_indices
    ]
    log_prior = 0.0
    for index, (level_state, (_, levels)) in enumerate(
        zip(linear.sets, layout.level_effects, strict=True)
    ):
        if index in named_indices:
            log_prior -= levels.sd_prior.transform_to_raw(level_state["log_sd"])[0] ** 2 / 2
        else:  # The graph folds BART's level effects into `forests`, whose log density is 0.
            effects = linear.effects[level_state["first"] : level_state["last"]]
            log_prior += np.sum(effects**2) * np.exp(-2 * level_state["log_sd"]) / 2
    return log_prior


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_graph_density_matches_the_sampler(name):
    model = MODEL_BUILDERS[name]()
    graph = model.pymc_model
    step = SweepStep(graph.free_RVs, model=graph, prepared_model=model.prepared_model)
    step.setup_chain(np.random.default_rng(0), 30, 6)
    logp, point = graph.compile_logp(mode="FAST_COMPILE"), graph.initial_point()
    graph_logp, sampler_logp = [], []
    for sweep in range(36):
        point, _ = step.step(point)
        if sweep >= 30:
            graph_logp.append(logp(point))
            sampler_logp.append(
                step._chain.compute_log_posterior() + compute_omitted_log_prior(step._chain)
            )
    assert np.ptp(graph_logp) > 0.5
    np.testing.assert_allclose(np.diff(sampler_logp), np.diff(graph_logp), atol=2e-3)


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_sampler_gradient_matches_finite_differences(name):
    prepared_model = MODEL_BUILDERS[name]().prepared_model
    chain = prepared_model.initialize_chain(
        prepared_model.pack_model(), 30, np.random.default_rng(0)
    )
    chain.warm_up(30)
    finite_differences = []
    for position in (chain.linear.raw, chain.hmc.slopes.entries["step"]):
        for index in range(len(position)):
            log_densities = []
            for increment in (0.004, -0.008):
                position[index] += increment
                log_densities.append(chain.compute_log_posterior())
            position[index] += 0.004
            finite_differences.append((log_densities[0] - log_densities[1]) / 0.008)
    chain.compute_log_posterior()
    np.testing.assert_allclose(chain.hmc.gradient, finite_differences, rtol=0.01, atol=0.05)
