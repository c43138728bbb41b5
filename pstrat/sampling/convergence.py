"""Convergence diagnostics: rank-normalised split R-hat and bulk effective sample size (ESS).

They follow Vehtari and others (2021), and match ArviZ. They are computed here because importing
ArviZ takes longer than a small fit.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

MAX_R_HAT, MIN_ESS = 1.01, 400


@dataclass(frozen=True)
class ConvergenceDiagnostics:
    """The bulk ESS and split R-hat of one scalar quantity."""

    ess: float
    r_hat: float

    @classmethod
    def from_draws(cls, draws: np.ndarray) -> ConvergenceDiagnostics:
        """Compute both diagnostics from `draws` of shape (n_chains, n_draws).

        Both are NaN if `n_draws < 8`, or if the draws are constant or not all finite.
        """
        if not _is_diagnosable(draws):
            return cls(np.nan, np.nan)
        split_chains = _split_chains(draws)
        bulk = _normalize_ranks(split_chains)
        folded = _normalize_ranks(np.abs(split_chains - np.median(split_chains)))
        with np.errstate(divide="ignore", invalid="ignore"):
            return cls(_compute_ess(bulk), max(_compute_r_hat(bulk), _compute_r_hat(folded)))

    @property
    def is_converged(self) -> bool:
        return self.r_hat <= MAX_R_HAT and self.ess >= MIN_ESS


def compute_indicator_ess(indicators: np.ndarray) -> float:
    """Return the bulk ESS of booleans of shape (n_chains, n_draws), or NaN as `from_draws` does.

    Rank normalisation is an affine map of two values, which leaves the ESS unchanged.
    """
    draws = indicators.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        return _compute_ess(_split_chains(draws)) if _is_diagnosable(draws) else np.nan


def _is_diagnosable(draws: np.ndarray) -> bool:
    return draws.shape[1] >= 8 and bool(0 < np.ptp(draws) < np.inf)


def _split_chains(draws: np.ndarray) -> np.ndarray:
    half_length = draws.shape[1] // 2
    return np.vstack([draws[:, :half_length], draws[:, -half_length:]])


def _normalize_ranks(draws: np.ndarray) -> np.ndarray:
    """Return the normal scores of `draws`, with average ranks for ties."""
    _, inverse, counts = np.unique(draws, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts - 1) / 2
    return special.ndtri((ranks - 3 / 8) / (draws.size + 1 / 4))[inverse].reshape(draws.shape)


def _compute_variances(chains: np.ndarray) -> tuple[float, float]:
    """Return the within-chain variance, and the estimate of the marginal posterior variance."""
    within = chains.var(axis=1, ddof=1).mean()
    return within, chains.var(axis=1).mean() + chains.mean(axis=1).var(ddof=1)


def _compute_r_hat(chains: np.ndarray) -> float:
    within, marginal = _compute_variances(chains)
    return float(np.sqrt(marginal / within))


def _compute_ess(chains: np.ndarray) -> float:
    """Return the ESS, from Geyer's (1992) initial monotone sequence of autocorrelations."""
    n_draws, (within, marginal) = chains.shape[1], _compute_variances(chains)
    spectrum = np.abs(np.fft.rfft(chains - chains.mean(axis=1, keepdims=True), 2 * n_draws)) ** 2
    autocovariance = np.fft.irfft(spectrum.mean(axis=0))[:n_draws] / n_draws
    autocorrelation = np.append(1, 1 - (within - autocovariance[1:]) / marginal)
    pair_sums = autocorrelation[: 2 * ((n_draws - 1) // 2)].reshape(-1, 2).sum(axis=1)
    n_pairs = int(np.append(pair_sums[:-1] > 0, False).argmin())
    monotone_sum = np.minimum.accumulate(pair_sums[:n_pairs]).sum()
    autocorrelation_time = 2 * monotone_sum - 1 + max(autocorrelation[2 * n_pairs], 0)
    return float(chains.size / max(autocorrelation_time, 1 / np.log10(chains.size)))
