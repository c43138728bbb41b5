"""The outcome quantiles at which trimming bounds cut a cell."""

import numpy as np

from pstrat.inference.config import CONFIG

#: A smoothed threshold is the mean quantile at these offsets from its level, in standard errors.
_LEVEL_OFFSETS = np.linspace(-2.5, 2.5, 11)
_OFFSET_WEIGHTS = np.exp(-(_LEVEL_OFFSETS**2) / 4) / np.exp(-(_LEVEL_OFFSETS**2) / 4).sum()


def find_upper_thresholds(
    outcomes: np.ndarray,
    weights: np.ndarray,
    fractions: np.ndarray,
    fitted_means: np.ndarray | None = None,
    fraction_error: float | None = None,
) -> np.ndarray:
    """Return, at each row, the outcome that cuts off the highest `fractions` of the weighted rows.

    Parameters
    ----------
    outcomes, weights, fractions : ndarray of shape (n_rows,)
        `weights` is 0 outside the cell, and negative in a cell that is subtracted from it.
    fitted_means : ndarray of shape (n_rows,), optional
        With them, the quantiles are those of the residuals, within bins of the fitted mean.
    fraction_error : float, optional
        The standard error of `fractions`. With it, each threshold is averaged over the plausible
        fractions. Any threshold gives a valid bound, and this one is continuous in the data: it
        neither jumps between a discrete outcome's values nor rests on the one most extreme row.
    """
    is_used = weights > 0
    bin_indices, centres = np.zeros(len(outcomes), np.intp), np.zeros(len(outcomes))
    if fitted_means is not None:
        # A difference of two cells is as precise as this many rows of one.
        row_count = round(is_used.sum() * (weights.sum() / np.abs(weights).sum()) ** 2)
        bin_count = int(np.clip(row_count // CONFIG.trimming_bin_rows, 1, CONFIG.max_trimming_bins))
        edges = np.quantile(fitted_means[is_used], np.arange(1, bin_count) / bin_count)
        bin_indices = np.searchsorted(np.unique(edges), fitted_means)
        # The quantiles of an outcome with few values do not shift with its mean.
        centres = fitted_means * (len(np.unique(outcomes[is_used])) > CONFIG.max_outcome_categories)
    residuals, thresholds = outcomes - centres, np.empty(len(outcomes))
    for bin_index in np.unique(bin_indices):
        is_in_bin = bin_indices == bin_index
        rows = np.flatnonzero(is_in_bin * weights if weights @ is_in_bin > 0 else is_used)
        rows = rows[np.argsort(-residuals[rows], kind="stable")]
        thresholds[is_in_bin] = centres[is_in_bin] + _compute_quantiles(
            residuals[rows],
            weights[rows] / weights[rows].sum(),
            fractions[is_in_bin],
            fraction_error,
        )
    return thresholds.clip(outcomes[is_used].min(), outcomes[is_used].max())


def _compute_quantiles(
    sorted_values: np.ndarray, shares: np.ndarray, levels: np.ndarray, level_error: float | None
) -> np.ndarray:
    cumulative_shares, variance_factor = _accumulate_shares(shares), shares @ shares
    if level_error is None:
        ranks = np.searchsorted(cumulative_shares, levels - 1e-12)
        return sorted_values[ranks.clip(max=len(shares) - 1)]
    levels, margin = levels.clip(0, 1), min(level_error / 2, 0.25)
    errors = np.sqrt(level_error**2 + levels * (1 - levels) * variance_factor)
    # Integrating the quantile function between offsets leaves no step at a discrete value.
    half_step = (_LEVEL_OFFSETS[1] - _LEVEL_OFFSETS[0]) / 2 * errors + 1e-9
    knots = np.append(0, cumulative_shares)
    integrals = np.append(0, np.cumsum(np.diff(knots) * sorted_values))
    quantiles = np.zeros(len(levels))
    for offset, weight in zip(_LEVEL_OFFSETS, _OFFSET_WEIGHTS, strict=True):
        centres = (levels + offset * errors).clip(margin, 1 - margin)
        lower, upper = (centres - half_step).clip(0), (centres + half_step).clip(max=1)
        areas = np.interp(upper, knots, integrals) - np.interp(lower, knots, integrals)
        quantiles += weight * areas / (upper - lower)
    return quantiles


def _accumulate_shares(shares: np.ndarray) -> np.ndarray:
    """Return the distribution function, as the mean of its two monotone envelopes."""
    totals = np.cumsum(shares)
    envelopes = np.maximum.accumulate(totals), np.minimum.accumulate(totals[::-1])[::-1]
    return np.mean(envelopes, axis=0).clip(0, 1)
