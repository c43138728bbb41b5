"""The skewness of a difference in means of a rare event."""

import numpy as np
import pytest
from scipy import stats

from pstrat.inference.skewness import estimate_skewness


@pytest.mark.parametrize("treated_count", [100, 1000, 1900])
def test_skewness_matches_the_cumulants_of_two_binomials(treated_count):
    counts, probability = np.array([treated_count, 2000 - treated_count]), 0.02
    factors = np.array([1, -1]) / counts
    variances, skewnesses = stats.binom.stats(counts, probability, moments="vs")
    std_error = np.sqrt(factors**2 @ variances)
    expected = factors**3 @ (skewnesses * variances**1.5) / std_error**3
    residuals = (np.arange(2000) % 50 == 0) - probability
    skewness = estimate_skewness(np.repeat(factors, counts), residuals, std_error, [], 0)
    assert skewness == pytest.approx(expected)
