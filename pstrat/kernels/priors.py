"""Priors in the kernels, interpolated linearly from quantiles at standard normal grid points."""

import math

import numpy as np

from pstrat.kernels.jit import compile_kernel
from pstrat.model.priors import GRID, GRID_SPACING

_GRID_START, _LAST_INTERVAL = float(GRID[0]), len(GRID) - 2


@compile_kernel
def transform_raw(quantiles: np.ndarray, raw: float) -> tuple[float, float]:
    """Return the parameter at the standard normal value `raw`, and its derivative in `raw`."""
    position = (raw - _GRID_START) / GRID_SPACING
    lower = int(min(position, _LAST_INTERVAL)) if position > 0 else 0
    width = quantiles[lower + 1] - quantiles[lower]
    return quantiles[lower] + (position - lower) * width, width / GRID_SPACING


@compile_kernel
def compute_log_prior(quantiles: np.ndarray, value: float) -> float:
    """Return the log prior density of the parameter at `value`, up to a constant."""
    if not quantiles[0] < value < quantiles[_LAST_INTERVAL + 1]:
        return -np.inf
    lower = np.searchsorted(quantiles[: _LAST_INTERVAL + 2], value) - 1
    width = quantiles[lower + 1] - quantiles[lower]
    raw = _GRID_START + GRID_SPACING * (lower + (value - quantiles[lower]) / width)
    return -raw * raw / 2 - math.log(width)


@compile_kernel
def draw_chi_square(degrees_of_freedom: float, rng: np.random.Generator) -> float:
    return 2 * rng.standard_gamma(degrees_of_freedom / 2)
