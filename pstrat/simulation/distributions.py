"""Random covariates and outcomes for the built-in designs."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type ArrayOrScalar = NDArray[Any] | float


def draw_normal_covariates(rng: Generator, n: int, covariate_count: int) -> NDArray[np.float64]:
    """Draw standard normals of shape (covariate_count, n), with pairwise correlation 0.2."""
    common_factor = rng.standard_normal(n)
    return np.sqrt(0.2) * common_factor + np.sqrt(0.8) * rng.standard_normal((covariate_count, n))


def draw_indicator(rng: Generator, probability: ArrayOrScalar, n: int) -> NDArray[np.int64]:
    """Draw a 0/1 covariate of shape (n,)."""
    return (rng.random(n) < probability).astype(np.int64)


def add_noise_covariates(
    covariates: dict[str, NDArray[Any]], total_count: int, rng: Generator
) -> dict[str, NDArray[Any]]:
    """Extend `covariates` to `total_count` columns with noise columns named x1, x2, ...

    The noise columns are correlated with each other and independent of everything else. They
    cycle through normal, balanced binary, lognormal and rare binary distributions.
    """
    n = len(next(iter(covariates.values())))
    common_factor = rng.standard_normal(n)
    transforms = (lambda u: u, lambda u: (u > 0).astype(int), np.exp, lambda u: (u > 1).astype(int))
    return covariates | {
        f"x{j + 1}": transforms[j % 4](0.5 * common_factor + np.sqrt(0.75) * rng.standard_normal(n))
        for j in range(total_count - len(covariates))
    }


def draw_bernoulli(mean: NDArray[np.float64], rng: Generator) -> NDArray[np.bool_]:
    return rng.random(len(mean)) < mean


def draw_lognormal(mean: NDArray[Any], rng: Generator, sigma: float) -> NDArray[np.float64]:
    """Draw lognormal outcomes with expectation `mean` and log-scale standard deviation `sigma`."""
    return mean * rng.lognormal(-(sigma**2) / 2, sigma, len(mean))
