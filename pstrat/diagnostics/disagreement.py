"""The test of whether an estimate differs from a design-based one of the same quantity."""

from statistics import NormalDist
from typing import Any

import numpy as np

from pstrat.inference.config import CONFIG


def find_disagreements(estimates: Any, references: Any, reference_errors: Any) -> np.ndarray:
    """Test each estimate against its reference, with a Bonferroni correction for their number.

    Both use the same rows and the reference assumes less, so its standard error bounds that of
    their difference (Hausman 1978). A pair with a NaN does not disagree.
    """
    critical_value = NormalDist().inv_cdf(1 - CONFIG.disagreement_level / 2 / np.size(estimates))
    tolerance = critical_value * reference_errors + 1e-9 * np.abs(references)
    return np.abs(np.subtract(estimates, references)) > tolerance


def find_draw_disagreements(draws: np.ndarray, reference_draws: np.ndarray) -> np.ndarray:
    """Test draws of shape (n_draws, ...) by their means."""
    return find_disagreements(draws.mean(0), reference_draws.mean(0), reference_draws.std(0))
