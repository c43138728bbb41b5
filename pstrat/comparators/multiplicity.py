"""Multiple-testing adjustment of p-values."""

import numpy as np
from scipy import special

_N_REPLICATES = 20_000


def compute_romano_wolf_p_values(p_values: np.ndarray, influences: np.ndarray) -> np.ndarray:
    """Return two-sided p-values that control the family-wise error rate (Romano and Wolf 2005).

    `influences` has shape (n_tests, n_units). Each statistic is compared with the maximum of
    itself and the less significant ones, under the joint normal distribution that `influences`
    implies. So correlated tests are penalised less than by Holm's method.
    """
    order, test_count = np.argsort(p_values), len(p_values)
    scores = (
        influences[order] / np.maximum(np.linalg.norm(influences[order], axis=1), 1e-300)[:, None]
    )
    eigenvalues, eigenvectors = np.linalg.eigh(scores @ scores.T)
    correlation_root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
    # A fixed seed makes the adjusted p-values a deterministic function of the data.
    null_statistics = np.abs(
        np.random.default_rng(0).standard_normal((_N_REPLICATES, test_count)) @ correlation_root
    )
    stepdown_maxima = np.maximum.accumulate(null_statistics[:, ::-1], axis=1)[:, ::-1]
    sorted_p_values = p_values[order]
    simulated = (stepdown_maxima >= -special.ndtri(sorted_p_values / 2)).mean(axis=0)
    # The exact value lies between the unadjusted and Holm's. Clipping limits Monte Carlo error.
    adjusted = np.maximum.accumulate(
        np.clip(simulated, sorted_p_values, sorted_p_values * np.arange(test_count, 0, -1))
    )
    return adjusted[np.argsort(order)]
