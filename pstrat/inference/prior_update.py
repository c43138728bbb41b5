"""Bayes's rule in one dimension: from an effect's draws to its draws under a prior.

The draws' density is estimated, multiplied by the prior's on a grid, and inverted at each draw's
own probability. So the accuracy does not depend on the prior's width, a flat prior changes no
draw, and the draws keep their order and autocorrelation. Importance resampling would keep only a
few distinct draws under a narrow prior, and none beyond the range of the draws.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from pstrat.model.priors import GRID, Prior

_MAX_COMPONENT_COUNT, _MAX_EM_ITERATIONS, _EM_TOLERANCE = 8, 200, 1e-5
#: The minimum standard deviation of a component, over the draws' interquartile range.
_MIN_SCALE_RATIO = 0.02
#: The grid points between the likelihood and the prior, and then within the posterior's range.
_GRID_SIZE = 4000


class NormalMixture(NamedTuple):
    """A mixture of normal distributions. Each array has shape (n_components,)."""

    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray

    def _compute_z_scores(self, values: np.ndarray) -> np.ndarray:
        return (values - self.means[:, None]) / self.scales[:, None]

    def compute_component_log_densities(self, values: np.ndarray) -> np.ndarray:
        """Return shape (n_components, n_values), with the weights and up to a constant."""
        return np.log(self.weights / self.scales)[:, None] - self._compute_z_scores(values) ** 2 / 2

    def compute_log_density(self, values: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self.compute_component_log_densities(values))

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return self.weights @ special.ndtr(self._compute_z_scores(values))


def fit_normal_mixture(draws: np.ndarray, effective_size: float) -> NormalMixture:
    """Add components while BIC improves, so that normal draws get exactly normal tails."""
    min_scale = _MIN_SCALE_RATIO * (np.ptp(np.quantile(draws, [0.25, 0.75])) or draws.std())
    best = NormalMixture(np.ones(1), draws.mean(keepdims=True), draws.std(keepdims=True))
    best_score = best.compute_log_density(draws).mean()
    penalty = 1.5 * np.log(max(effective_size, 8)) / effective_size
    while len(best.weights) < _MAX_COMPONENT_COUNT:
        fits = [_run_em(draws, initial, min_scale) for initial in _split_components(best)]
        score, mixture = max(fits, key=lambda fit: fit[0])
        if score - best_score <= penalty:
            break
        best, best_score = mixture, score
    return best


def _split_components(mixture: NormalMixture) -> list[NormalMixture]:
    """Return initial values with one more component: each one split by location, and by scale."""
    mixtures = []
    for index, (weight, mean, scale) in enumerate(zip(*mixture, strict=True)):
        others = np.delete(mixture, index, axis=1)
        by_location = [weight / 2] * 2, [mean - 0.7 * scale, mean + 0.7 * scale], [0.7 * scale] * 2
        by_scale = [0.8 * weight, 0.2 * weight], [mean] * 2, [0.7 * scale, 1.7 * scale]
        mixtures += [NormalMixture(*np.hstack([others, pair])) for pair in (by_location, by_scale)]
    return mixtures


def _run_em(
    draws: np.ndarray, mixture: NormalMixture, min_scale: float
) -> tuple[float, NormalMixture]:
    """Return the mean log density and the mixture, at a local maximum of the likelihood."""
    score = -np.inf
    for _ in range(_MAX_EM_ITERATIONS):
        log_densities = mixture.compute_component_log_densities(draws)
        maxima = log_densities.max(axis=0)
        densities = np.exp(log_densities - maxima)
        totals = densities.sum(axis=0)
        previous_score, score = score, float(np.mean(maxima + np.log(totals)))
        if score - previous_score < _EM_TOLERANCE:
            break
        responsibilities = densities / totals
        counts = responsibilities.sum(axis=1) + 1e-12
        means = responsibilities @ draws / counts
        variances = np.maximum(responsibilities @ draws**2 / counts - means**2, min_scale**2)
        mixture = NormalMixture(counts / counts.sum(), means, np.sqrt(variances))
    return score, mixture


def update_draws(
    draws: np.ndarray, prior: Prior, effective_size: float, limit: float = np.inf
) -> np.ndarray:
    """Map `draws` monotonically to draws from their density times the prior's.

    Parameters
    ----------
    draws : ndarray of shape (n_draws,)
    effective_size : float
        Their effective sample size.
    limit : float
        The maximum absolute value of the quantity.
    """
    if not np.ptp(draws):
        return draws
    center, scale = np.median(draws), draws.std()
    standardised, prior = (draws - center) / scale, prior.apply_standardisation(center, scale)
    likelihood = fit_normal_mixture(standardised, effective_size)

    def integrate_posterior(edges: np.ndarray) -> np.ndarray:
        midpoints = (edges[1:] + edges[:-1]) / 2
        log_masses = likelihood.compute_log_density(midpoints) + np.log(np.diff(edges))
        log_masses += prior.compute_log_density(midpoints)
        cdf = np.append(0, np.cumsum(np.exp(log_masses - log_masses.max())))
        return cdf / cdf[-1]

    likelihood_knots = likelihood.means[:, None] + likelihood.scales[:, None] * GRID
    knots = np.concatenate([likelihood_knots.ravel(), prior.increasing_quantiles, standardised])
    knots = knots.clip((-limit - center) / scale, (limit - center) / scale)
    edges = np.union1d(knots, np.linspace(knots.min(), knots.max(), _GRID_SIZE))
    first, last = np.searchsorted(integrate_posterior(edges), [1e-10, 1 - 1e-10])
    edges = np.union1d(edges, np.linspace(edges[first - 1], edges[last], _GRID_SIZE))
    probabilities = likelihood.compute_cdf(standardised).clip(1e-12, 1 - 1e-12)
    return center + scale * np.interp(probabilities, integrate_posterior(edges), edges)
