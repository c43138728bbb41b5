"""Coverage for each option and outcome family: `python benchmarks/option_coverage.py`."""

import argparse
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import pstrat as ps
from pstrat.simulation import Sample

ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=["x", "group", "noise"])
GLM_COMPONENTS = dict(strata_model=ps.GLM(), outcome_model=ps.GLM())
POPULATION_SIZE = 1_000_000
HORIZON = 3.0


def draw_population(n, rng, *, cluster_size=1, defier_share=0.0):
    """Draw covariates, strata and treatment. `baseline` and `effect` are on the link scale."""
    x, group, cluster = rng.normal(size=n), rng.integers(0, 2, n), np.arange(n) // cluster_size
    odds = np.exp([0 * x, 0.8 + 0.5 * x, -0.5 + 0 * x]).T
    probabilities = np.column_stack(
        [odds / odds.sum(1, keepdims=True) * (1 - defier_share), defier_share + 0 * x]
    )
    stratum = (rng.random((n, 1)) > probabilities.cumsum(1)[:, :3]).sum(1)
    z = rng.integers(0, 2, cluster[-1] + 1)[cluster]
    data = pd.DataFrame({"x": x, "group": group, "noise": rng.normal(size=n), "cluster": cluster})
    return data.assign(
        z=z,
        w=np.choose(stratum, [0 * z, z, 0 * z + 1, 1 - z]),
        stratum=stratum,
        baseline=0.4 * x + np.array([-0.4, 0, 0.5, 1.5])[stratum],
        effect=0.3 + 0.3 * group + 0.15 * x,
    )


@cache
def get_population_compliers():
    return draw_population(POPULATION_SIZE, np.random.default_rng(0)).query("stratum == 1")


def draw_gaussian_data(n, rng, **options):
    data = draw_population(n, rng, **options)
    return data.assign(y=data["baseline"] + data["w"] * data["effect"] + rng.normal(size=n))


def simulate_clusters(n, rng):
    """The instrument is assigned to clusters of 20, with an intraclass correlation of 0.1."""
    data = draw_gaussian_data(n, rng, cluster_size=20)
    data["y"] += rng.normal(0, np.sqrt(0.1 / 0.9) * data["y"].std(), n // 20)[data["cluster"]]
    return Sample(data, ROLES | {"cluster": "cluster"}, get_population_compliers()["effect"].mean())


def simulate_sampling_weights(n, rng):
    """The sampling probability increases with the outcome, from 0.1 to 0.6."""
    data = draw_gaussian_data(3 * n, rng)
    data["weight"] = 1 / (0.1 + 0.5 * expit(1.5 * (data["y"] - 0.3)))
    data = data[rng.random(len(data)) < 1 / data["weight"]]
    return Sample(data, ROLES | {"weights": "weight"}, get_population_compliers()["effect"].mean())


def simulate_missing_outcomes(n, rng, *, latent):
    """About 30% of outcomes are missing, given x and the treatment or, if `latent`, the stratum."""
    data = draw_gaussian_data(n, rng)
    missingness_shift = (
        data["stratum"].map({0: 1.0, 1: -0.6, 2: 0.3}) if latent else 0.5 - data["w"]
    )
    data["y"] = data["y"].mask(rng.random(n) < expit(-0.9 + 0.6 * data["x"] + missingness_shift))
    options = {"missing": "model", "missingness": "latent_ignorable" if latent else "at_random"}
    return Sample(data, ROLES | options, get_population_compliers()["effect"].mean())


def simulate_subgroup(n, rng, *, group):
    true_effect = get_population_compliers().query(f"group == {group}")["effect"].mean()
    return Sample(
        draw_gaussian_data(n, rng),
        ROLES | {"extract_effect": lambda fit: fit.effect("group").loc[group]},
        true_effect,
    )


def simulate_transport(n, rng, *, lacking):
    """The target population's mean of x is half a standard deviation higher."""
    target = draw_population(500, rng).assign(x=rng.normal(0.5, 1, 500)).drop(columns=lacking)
    options = GLM_COMPONENTS | {
        "extract_effect": lambda fit: fit.transport(target, lacking=lacking)
    }
    return Sample(draw_gaussian_data(n, rng), ROLES | options, 0.3 + 0.3 * 0.5 + 0.15 * 0.5)


def simulate_defiers(n, rng):
    data = draw_population(n, rng, defier_share=0.1)
    data["y"] = 2 * data["baseline"] + data["w"] * data["effect"] + rng.normal(0, 0.5, n)
    strata = ["never_taker", "complier", "always_taker", "defier"]
    options = GLM_COMPONENTS | {"family": "gaussian", "strata": strata}
    return Sample(data, ROLES | options, get_population_compliers()["effect"].mean())


DISTRIBUTIONS = {
    "bernoulli": lambda eta: stats.bernoulli(expit(eta)),
    "gaussian": lambda eta: stats.norm(eta, 1),
    "lognormal": lambda eta: stats.lognorm(0.6, scale=np.exp(eta)),
    "gamma": lambda eta: stats.gamma(3, scale=np.exp(eta) / 3),
    "inverse_gaussian": lambda eta: stats.invgauss(np.exp(eta) / 6, scale=6),
    "poisson": lambda eta: stats.poisson(np.exp(eta)),
    "negative_binomial": lambda eta: stats.nbinom(3, 3 / (3 + np.exp(eta))),
    "weibull": lambda eta: stats.weibull_min(1.5, scale=np.exp(eta)),
}


@cache
def compute_true_effect(family, censored):
    rows = get_population_compliers().iloc[:100_000]
    distributions = [
        DISTRIBUTIONS[family]((rows["baseline"] + w * rows["effect"]).to_numpy()) for w in (1, 0)
    ]
    if not censored:
        return np.mean(distributions[0].mean() - distributions[1].mean())
    times = (np.arange(60) + 0.5) * HORIZON / 60
    return HORIZON * np.mean(
        [distributions[0].sf(time) - distributions[1].sf(time) for time in times]
    )


def simulate_family(n, rng, *, family, censored=False, components=GLM_COMPONENTS):
    data, options = draw_population(n, rng), components | {"family": family}
    data["y"] = DISTRIBUTIONS[family](data["baseline"] + data["w"] * data["effect"]).rvs(
        random_state=rng
    )
    if censored:
        censoring_time = rng.uniform(0.5, 6, n)
        data = data.assign(
            event=data["y"] <= censoring_time, y=np.minimum(data["y"], censoring_time)
        )
        options |= {"event": "event", "horizon": HORIZON}
    return Sample(data, ROLES | options, compute_true_effect(family, censored))


FAMILIES = {family: partial(simulate_family, family=family) for family in DISTRIBUTIONS} | {
    "censored weibull": partial(simulate_family, family="weibull", censored=True),
    "censored lognormal": partial(simulate_family, family="lognormal", censored=True),
    "censored lognormal, BART": partial(
        simulate_family, family="lognormal", censored=True, components={}
    ),
    "defiers": simulate_defiers,
}
DESIGNS = FAMILIES | {
    "clusters": simulate_clusters,
    "sampling weights": simulate_sampling_weights,
    "missing at random": partial(simulate_missing_outcomes, latent=False),
    "latent ignorability": partial(simulate_missing_outcomes, latent=True),
    "subgroup 0": partial(simulate_subgroup, group=0),
    "subgroup 1": partial(simulate_subgroup, group=1),
    "transport": partial(simulate_transport, lacking=[]),
    "transport, one covariate lacking": partial(simulate_transport, lacking=["group"]),
}


def fit_one_chain(data, *, random_seed, extract_effect=lambda fit: fit.late, **roles):
    fit = ps.Model(data, **roles).fit(
        draws=600, tune=200, chains=1, cores=1, random_seed=random_seed, progressbar=False
    )
    effect = extract_effect(fit)
    if isinstance(effect, ps.Estimate):
        return effect
    metadata = dict(n_obs=len(data), estimand="subgroup", method="posterior")
    # With two draws at each endpoint, the draws' quantiles equal the table's interval.
    endpoint_draws = effect[["lower", "upper"]].to_numpy(float).repeat(2)
    return ps.Estimate(
        estimate=effect["estimate"], std_error=effect["std_error"], draws=endpoint_draws, **metadata
    )


if __name__ == "__main__":
    import option_coverage  # A cached function is pickled by reference, so not from __main__.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(DESIGNS))
    parser.add_argument("--repetitions", type=int, default=200)
    arguments = parser.parse_args()
    Path("output").mkdir(exist_ok=True)
    table = ps.simulation.run(
        {name: option_coverage.DESIGNS[name] for name in arguments.names},
        {"pstrat": fit_one_chain},
        n=1000,
        repetitions=arguments.repetitions,
        random_seed=2027,
        checkpoint="output/coverage.jsonl",
    ).summary()
    table["bias / width"] = table["bias"] / table["width"]
    print(*table.alerts, sep="\n")
    print(table.droplevel([1, 2, 3])[["coverage", "bias / width", "failures"]].round(3).to_string())
