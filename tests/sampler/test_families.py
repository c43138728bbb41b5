"""Each family's likelihood, as `Fit` reports it, against SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.special import expit, softmax

import pstrat as ps
from pstrat.model.arithmetic import NUMPY
from pstrat.model.families import FAMILIES

DISTRIBUTIONS = {
    "bernoulli": lambda eta, k: stats.bernoulli(expit(eta)),
    "gaussian": lambda eta, k: stats.norm(eta, k),
    "lognormal": lambda eta, k: stats.lognorm(k, scale=np.exp(eta)),
    "gamma": lambda eta, k: stats.gamma(k, scale=np.exp(eta) / k),
    "inverse_gaussian": lambda eta, k: stats.invgauss(np.exp(eta) / k, scale=k),
    "poisson": lambda eta, k: stats.poisson(np.exp(eta)),
    "negative_binomial": lambda eta, k: stats.nbinom(k, k / (k + np.exp(eta))),
    "weibull": lambda eta, k: stats.weibull_min(k, scale=np.exp(-eta / k)),
    "bernoulli probit": lambda eta, k: stats.bernoulli(stats.norm.cdf(eta)),
    "bernoulli cloglog": lambda eta, k: stats.bernoulli(1 - np.exp(-np.exp(eta))),
    "gaussian log": lambda eta, k: stats.norm(np.exp(eta), k),
    "mean": lambda eta, k: stats.norm(eta, k),
}
CASES = [(family, False) for family in DISTRIBUTIONS] + [("lognormal", True), ("weibull", True)]


def fit_glm(family, censored):
    rng, n = np.random.default_rng(3), 200
    x, z, stratum = rng.normal(5, 2, n), rng.integers(0, 2, n), rng.integers(0, 3, n)
    w = np.where(stratum == 1, z, stratum // 2)
    eta = (
        (-3 if family == "weibull" else 1.5) * ("bernoulli" not in family) + 0.2 * (x - 5) + 0.4 * w
    )
    y = DISTRIBUTIONS[family](eta, 0.7 if family == "lognormal" else 3.0).rvs(random_state=rng)
    data = pd.DataFrame({"x": x, "z": z, "w": w, "y": y, "event": 1})
    if censored:
        censoring_time = rng.exponential(2 * y.mean(), n)
        data = data.assign(y=np.minimum(y, censoring_time), event=y <= censoring_time)
    name, _, link = family.partition(" ")
    model = ps.Model(
        data,
        **dict(outcome="y", treatment="w", instrument="z", covariates=["x"]),
        **dict(family=name, link=link or None),
        **dict(strata_model=ps.GLM(), outcome_model=ps.GLM(), event="event" if censored else None),
    )
    return data, model.fit(6, 100, chains=1, thin=10, random_seed=1, progressbar=False)


def compute_reference_log_likelihood(data, family, draw):
    """Return each row's log-likelihood, from the reported coefficients in the data's units."""
    design = np.array([np.ones(len(data)), data["x"] - data["x"].mean()])
    log_odds = np.vstack([np.zeros(len(data)), draw["strata_coefficient"].values @ design])
    never, complier, always = softmax(log_odds, axis=0)
    eta = draw["outcome_coefficient"].values @ design
    y, z, w = data[["y", "z", "w"]].to_numpy().T
    if family == "mean":
        p_uptake = np.where(w, always + z * complier, never + (1 - z) * complier)
        p_complier = (z == w) * complier / p_uptake
        complier_mean, other_mean = np.where(w, eta[2], eta[1]), np.where(w, eta[3], eta[0])
        mean = p_complier * complier_mean + (1 - p_complier) * other_mean
        sigma = draw["sigma"].sel(cell=[f"z{a:.0f}_w{b:.0f}" for a, b in zip(z, w, strict=True)])
        return np.log(p_uptake) + stats.norm(mean, sigma.values).logpdf(y)
    shape = draw.get("sigma", draw.get("shape", draw["outcome_mean"])).values[:, None]
    if family == "weibull":  # the intercept is the log cumulative hazard at the geometric mean time
        eta = eta - shape * np.log(data["y"]).mean()
    distribution = DISTRIBUTIONS[family](eta, shape)
    density = distribution.pmf(y) if hasattr(distribution, "pmf") else distribution.pdf(y)
    never_y, control_y, treated_y, always_y = np.where(data["event"], density, distribution.sf(y))
    untreated = never * never_y + (1 - z) * complier * control_y
    return np.log(np.where(w, always * always_y + z * complier * treated_y, untreated))


@pytest.mark.parametrize(("family", "censored"), CASES)
def test_log_likelihood_matches_scipy(family, censored):
    data, fit = fit_glm(family, censored)
    draws = fit.idata.posterior.to_dataset().isel(chain=0)
    expected = np.array(
        [compute_reference_log_likelihood(data, family, draws.isel(draw=d)) for d in range(6)]
    )
    actual = fit.compute_log_likelihood()["log_likelihood"]["outcome"].values[0]
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    assert np.ptp(expected.sum(axis=1)) > 0.5


@pytest.mark.parametrize("family", DISTRIBUTIONS)
def test_random_draws_and_mean_match_scipy(family):
    name, _, link = family.partition(" ")
    family_class = FAMILIES[name]
    instance = family_class(link or family_class.links[0])
    eta, shape = 0.4, 0.7 if name == "lognormal" else 3.0
    distribution = DISTRIBUTIONS[family](eta, shape)
    samples = instance.draw_values(np.full(40_000, eta), np.log(shape), np.random.default_rng(0))
    assert instance.compute_mean(eta, np.log(shape), NUMPY) == pytest.approx(
        distribution.mean(), rel=1e-6
    )
    quantiles = distribution.ppf([0.1, 0.4, 0.7, 0.95])
    np.testing.assert_allclose(
        (samples[:, None] <= quantiles).mean(axis=0), distribution.cdf(quantiles), atol=0.01
    )


@pytest.mark.parametrize("family", ["lognormal", "weibull"])
def test_restricted_mean_equals_integral_of_survival_function(family):
    eta = np.random.default_rng(0).normal(0, 1.5, (2, 50))
    shape = np.array([[0.7], [2.0]])
    family_class = FAMILIES[family]
    instance = family_class(family_class.links[0], horizon=3.0)
    restricted_mean = instance.compute_mean(eta, np.log(shape), NUMPY)
    area, _ = integrate.quad_vec(DISTRIBUTIONS[family](eta, shape).sf, 0, 3, epsabs=1e-7)
    np.testing.assert_allclose(restricted_mean, area, atol=1e-4)
