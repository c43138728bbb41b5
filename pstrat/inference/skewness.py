"""The skewness of a linear estimator, which rare or skewed outcomes in unequal arms cause."""

from collections.abc import Sequence

import numpy as np

from pstrat.data.linear import Array

#: Below this skewness, the t test's size at a level of 0.5% is within a tenth of that level.
_MIN_SKEWNESS = 0.05
#: Residuals count as symmetric unless their skewness is this many standard errors from zero.
_MIN_SKEWNESS_Z = 2.0
#: Blocks of 2 leave no information on skewness, so the correction stops at that for blocks of 3.
_MAX_LEVEL_LEVERAGE = 1 / 3


def estimate_skewness(
    linear_weights: Array,
    residuals: Array,
    std_error: float,
    cluster_codes: Sequence[np.ndarray],
    level_count: int,
) -> float:
    """Estimate the skewness of `linear_weights @ outcome`, or return 0 if it is negligible.

    The residuals' moments are pooled over the arms, since an arm with no event has no information
    on its own. Skewness may come from single rows or from whole clusters; the larger is returned.
    `level_count` is the number of absorbed fixed effects.
    """
    magnitudes = np.abs(linear_weights)
    slopes = [_estimate_variance_slope(linear_weights, residuals, magnitudes > 0, level_count)]
    for codes in cluster_codes:
        totals = np.maximum(np.bincount(codes, magnitudes), 1e-300)
        slopes.append(
            _estimate_variance_slope(
                np.bincount(codes, linear_weights),
                np.bincount(codes, magnitudes * residuals) / totals,
                np.bincount(codes, magnitudes > 0),
                level_count,
            )
        )
    skewness = max(slopes, key=abs) / (std_error or np.inf)
    return skewness if abs(skewness) >= _MIN_SKEWNESS else 0.0


def _estimate_variance_slope(
    unit_weights: Array, unit_residuals: Array, unit_sizes: np.ndarray, level_count: int
) -> float:
    """Return the estimator's third cumulant over its variance, if the units share one distribution.

    This is the derivative of the variance with respect to the true value.
    """
    scale, weight_squares = np.abs(unit_residuals).max(), unit_weights @ unit_weights
    if not scale or not weight_squares:
        return 0.0
    shares, scaled = unit_sizes / unit_sizes.sum(), unit_residuals / scale
    squares = scaled * scaled
    second_moment, third_moment = shares @ squares, shares @ (squares * scaled)
    if third_moment**2 <= _MIN_SKEWNESS_Z**2 * 6 * (shares @ shares) * second_moment**3:
        return 0.0
    # Demeaning within levels of m units multiplies the ratio of these moments by 1 - 2 / m.
    attenuation = 1 - 2 * min(level_count / np.count_nonzero(unit_sizes), _MAX_LEVEL_LEVERAGE)
    weight_ratio = unit_weights**2 @ unit_weights / weight_squares
    return float(weight_ratio * scale * third_moment / second_moment / attenuation)
