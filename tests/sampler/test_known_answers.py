"""Default fits against published estimates and exact posteriors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import expit, logit

import pstrat as ps
from pstrat.sampling.chain import Chain

FIT_OPTIONS = dict(random_seed=1, progressbar=False)


@pytest.mark.parametrize(
    "name",
    [
        "vitamin_a_wald",
        "jobs2_job_seek_tsls",
        "jobs2_depress2_tsls",
        "jtpa_men_tsls",
        "jtpa_women_tsls",
        "k401_dml_forest",
        "oregon_tsls",
        "oregon_tsls_weighted_clustered",
        "flu_shot_tsls",
        "sipp_draft_tsls",
    ],
)
def test_default_fit_converges_and_matches_reference(load_reference, name):
    entry, data, roles = load_reference(name)
    model = ps.Model(data, **roles, weights=entry["weights"], cluster=entry["cluster"])
    fit = model.fit(**FIT_OPTIONS)
    assert abs(fit.late.estimate - entry["estimate"]) < entry["std_error"]
    assert 0.6 < fit.late.std_error / entry["std_error"] < 1.3
    row = fit.summary().loc["LATE"]
    assert row["r_hat"] <= 1.01 and row["ess"] >= 400


@pytest.mark.parametrize("exclusion", [True, False])
def test_vitamin_a_matches_exact_posterior(load_reference, exclusion):
    entry, data, roles = load_reference("vitamin_a_bayes" + "_no_exclusion" * (not exclusion))
    model = ps.Model(
        data,
        **roles,
        strata=["complier", ps.Stratum("never_taker", exclusion=exclusion)],
        strata_model=ps.GLM(probability=pm.Uniform.dist(0, 1)),
        outcome_model=ps.GLM(probability=pm.Beta.dist(2, 2)),
    )
    fit = model.fit(4000, thin=10, **FIT_OPTIONS)
    mcse = entry["std_error"] / np.sqrt(fit.summary().loc["LATE", "ess"])
    assert mcse < 0.02 * entry["std_error"]
    assert fit.late.estimate == pytest.approx(entry["estimate"], abs=3.5 * mcse)
    assert fit.late.std_error == pytest.approx(entry["std_error"], abs=3.5 * mcse)


def test_noise_covariates_do_not_bias_late_towards_as_treated_estimate():
    """Few compliers, strong selection, and covariates that are independent of the stratum."""
    standardized_differences = []
    for seed in range(8):
        rng, n = np.random.default_rng(seed), 2000
        x, z = rng.normal(size=(n, 8)), rng.integers(0, 2, n)
        stratum = rng.choice(3, n, p=[0.5, 0.2, 0.3])
        w = np.where(stratum == 1, z, stratum // 2)
        data = pd.DataFrame(x).add_prefix("x").assign(z=z, w=w, y=rng.normal(2.0 * stratum))
        roles = dict(outcome="y", treatment="w", instrument="z", covariates=list(data)[:8])
        late = ps.Model(data, **roles).fit(200, 100, chains=1, **FIT_OPTIONS).late
        difference = late.estimate - ps.tsls(data, **roles).estimate
        standardized_differences.append(difference / late.std_error)
    assert abs(np.mean(standardized_differences)) < 0.3


def test_chains_avoid_mode_with_defiers_and_compliers_swapped():
    rng, n = np.random.default_rng(0), 1000
    z, stratum = rng.integers(0, 2, n), rng.choice(4, n, p=[0.25, 0.5, 0.15, 0.1])
    w = np.choose(stratum, [0 * z, z, 0 * z + 1, 1 - z])
    y = np.array([-0.8, 0, 1, 3])[stratum] + 0.5 * w + rng.normal(0, 0.5, n)
    model = ps.Model(
        pd.DataFrame({"z": z, "w": w, "y": y}),
        **dict(outcome="y", treatment="w", instrument="z", family="gaussian"),
        strata=["never_taker", "complier", "always_taker", "defier"],
    )
    chain_means = model.fit(100, 150, chains=16, **FIT_OPTIONS).idata.posterior["late"].mean("draw")
    assert np.abs(chain_means - 0.5).max() < 0.2


def sample_without_surrogate(model, draw_count):
    chain = Chain(model.prepared_model.pack_model(), 200, np.random.default_rng(1))
    chain.warm_up(200)
    # A forest uses the exact likelihood while its sweep count is below a small positive number.
    chain.forests.settings["n_sweeps"] = -(10**9)
    return chain.draw_samples(draw_count, 1)


@pytest.mark.parametrize("uses_surrogate", [True, False])
def test_split_probability_of_one_tree_matches_quadrature(uses_surrogate):
    """With few events and a wide prior, the quadratic expansion alone would be inaccurate."""
    x, y = np.repeat([0, 1], 30), np.repeat([1, 0, 1, 0], [1, 29, 5, 25])
    data = pd.DataFrame({"x": np.tile(x, 2), "y": np.tile(y, 2), "z": np.repeat([0, 1], 60)})
    stump = ps.BART(n_trees=1, alpha=0.5, beta=40, shared=False)
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=["x"])
    model = ps.Model(
        data.assign(w=data["z"]), **roles, outcome_model=stump, assignment_probability=0.5
    )
    if uses_surrogate:
        draws = model.fit(10_000, **FIT_OPTIONS).posterior.draws
    else:
        draws = sample_without_surrogate(model, 40_000)
    n_splits = draws.forests.counts - 1

    grid, step = np.linspace(-15, 10, 501, retstep=True)
    left, right = (expit(grid) ** events * expit(-grid) ** (30 - events) for events in (1, 5))
    prior_mean, intercept_variance, leaf_variance = logit(y.mean()), 2.0**2, (1.5 * 1.7) ** 2
    unsplit_prior = stats.norm(prior_mean, np.sqrt(intercept_variance + leaf_variance))
    unsplit_evidence = step * (left * right) @ unsplit_prior.pdf(grid)
    covariance = intercept_variance + leaf_variance * np.eye(2)
    split_prior = stats.multivariate_normal([prior_mean] * 2, covariance)
    split_evidence = step**2 * left @ split_prior.pdf(np.dstack(np.meshgrid(grid, grid))) @ right
    expected = split_evidence / (split_evidence + unsplit_evidence)
    assert n_splits.mean() == pytest.approx(expected, abs=0.015)
