"""From draws of moments to draws of their ratios, and to draws within a known range."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pstrat.inference.config import CONFIG


@dataclass(frozen=True, eq=False)
class MomentDraws:
    """Draws of a linear function of moments. Arrays have a leading axis of draws.

    Attributes
    ----------
    draws : ndarray
        With the correction, if any, and the sampling error.
    model_draws : ndarray
        The model's own posterior, at the sample's covariates.
    """

    draws: np.ndarray
    model_draws: np.ndarray

    def __add__(self, other: MomentDraws | np.ndarray | float) -> MomentDraws:
        if isinstance(other, MomentDraws):
            return MomentDraws(self.draws + other.draws, self.model_draws + other.model_draws)
        return MomentDraws(self.draws + other, self.model_draws + other)

    def __mul__(self, factor: np.ndarray | float) -> MomentDraws:
        return MomentDraws(self.draws * factor, self.model_draws * factor)

    def __neg__(self) -> MomentDraws:
        return self * -1.0

    def __sub__(self, other: MomentDraws | np.ndarray | float) -> MomentDraws:
        return self + -other

    def sum_columns(self) -> MomentDraws:
        """Sum the last axis, keeping it with length 1."""
        draws, model_draws = (d.sum(axis=-1, keepdims=True) for d in (self.draws, self.model_draws))
        return MomentDraws(draws, model_draws)

    def subtract_model(self) -> MomentDraws:
        """Return the correction and the sampling error alone."""
        return MomentDraws(self.draws - self.model_draws, 0 * self.model_draws)


def _estimate_model_ratio(numerator: MomentDraws, denominator: MomentDraws) -> np.ndarray:
    """Return the least-squares ratio of the model's draws, which is finite at any denominator."""
    products = np.mean(numerator.model_draws * denominator.model_draws, axis=0)
    return products / (np.mean(denominator.model_draws**2, axis=0) + 1e-300)


def compute_one_step_ratio(numerator: MomentDraws, denominator: MomentDraws) -> np.ndarray:
    """Return draws of a ratio. They are linear in the numerator, and always finite.

    Their mean is the ratio of the two estimates. If the denominator is within
    `min_denominator_z` standard errors of zero, the model's ratio supplies the shortfall.
    """
    size = denominator.draws.mean(axis=0)
    floored_size = (
        np.maximum(size, CONFIG.min_denominator_z * denominator.draws.std(axis=0)) + 1e-300
    )
    model_ratio = _estimate_model_ratio(numerator, denominator)
    estimate = model_ratio + (numerator.draws.mean(axis=0) - model_ratio * size) / floored_size

    errors = numerator.draws - estimate * denominator.draws
    # Half of the denominator's error gives the skewness of a ratio without its infinite variance.
    divisors = np.maximum(floored_size + (denominator.draws - size) / 2, floored_size / 3)
    errors = (errors - errors.mean(axis=0)) / divisors
    if (shortfall := 1 - np.clip(size / floored_size, 0, 1)).any():
        model_sizes = np.abs(denominator.model_draws)
        model_divisors = np.maximum(model_sizes, model_sizes.mean(axis=0) / 3) + 1e-300
        model_errors = numerator.model_draws - model_ratio * denominator.model_draws
        errors = errors + shortfall * model_errors / model_divisors
    return estimate + errors - errors.mean(axis=0)


def compute_posterior_ratio(numerator: MomentDraws, denominator: MomentDraws) -> np.ndarray:
    """Return the ratio of the model's draws, plus the linearised effect of their sampling error."""
    model_ratio = _estimate_model_ratio(numerator, denominator)
    numerator_errors = numerator.draws - numerator.model_draws
    errors = numerator_errors - model_ratio * (denominator.draws - denominator.model_draws)
    ratios = numerator.model_draws / denominator.model_draws
    return ratios + errors / denominator.model_draws.mean(axis=0)


def truncate_draws(
    draws: np.ndarray, lower: float | np.ndarray, upper: float | np.ndarray
) -> np.ndarray:
    """Condition approximately normal draws on lying in a range, by mapping their quantiles.

    This is the posterior under a flat prior on the range. A quantity whose draws are all in the
    range is unchanged.
    """
    exceeds_range = ((draws < lower) | (draws > upper)).any(axis=0)
    if not exceeds_range.any():
        return draws
    arrays = np.broadcast_arrays(draws, lower, upper)
    truncated = arrays[0].copy()
    truncated[:, exceeds_range] = _map_quantiles(*(array[:, exceeds_range] for array in arrays))
    return truncated


def _map_quantiles(draws: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    mean, scale = draws.mean(axis=0), draws.std(axis=0) + 1e-100
    probabilities = special.ndtr(((draws - mean) / scale).clip(-7, 7))
    # An estimate far outside the range would otherwise get an interval of no width.
    margin = CONFIG.refutation_z * scale
    mean = mean.clip(lower - margin, upper + margin)
    lower_tail, upper_tail = (special.ndtr((limit - mean) / scale) for limit in (lower, upper))
    quantiles = special.ndtri(lower_tail + probabilities * (upper_tail - lower_tail))
    return (mean + scale * quantiles).clip(lower, upper)
