"""Priors, represented by tabulated quantile functions.

Every parameter is sampled as a standard normal "raw" value and mapped through a table of
quantiles. One sampler therefore supports any continuous prior, and a prior is saved as an array.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

#: The raw values at which quantiles are tabulated. Tables are extrapolated linearly.
GRID = np.linspace(-7, 7, 897)
GRID_SPACING = float(GRID[1] - GRID[0])
#: The index of the raw value 1.
UNIT_INDEX = int(np.searchsorted(GRID, 1))
#: The standard normal distribution function at `GRID`.
GRID_PROBABILITIES = np.array([math.erfc(-raw / math.sqrt(2)) / 2 for raw in GRID])


@dataclass(frozen=True, eq=False)
class Prior:
    """A prior's display label, and its quantiles at the raw values `GRID`."""

    label: str
    quantiles: np.ndarray

    def __repr__(self) -> str:
        return self.label

    @property
    def is_normal(self) -> bool:
        steps = np.diff(self.quantiles)
        return bool(np.ptp(steps) < 1e-7 * steps[0])

    @property
    def width(self) -> float:
        """The change in the parameter as its raw value goes from 0 to 1."""
        return float(self.quantiles[UNIT_INDEX] - self.quantiles[len(GRID) // 2])

    @cached_property
    def increasing_quantiles(self) -> np.ndarray:
        """The quantiles, plus a small linear term if it is needed to break ties at a bound."""
        return self.quantiles + 1e-9 * GRID * (np.diff(self.quantiles).min() < 1e-12)

    def transform_to_raw(self, value: Any, xp: Any = np) -> tuple[Any, Any]:
        """Return a parameter's raw value, and the parameter's derivative with respect to it.

        `xp` is numpy or pytensor.tensor.
        """
        quantiles = self.increasing_quantiles
        lower_index = xp.clip(xp.searchsorted(quantiles, value) - 1, 0, len(GRID) - 2)
        slope = xp.take(np.diff(quantiles), lower_index) / GRID_SPACING
        return xp.take(GRID, lower_index) + (value - xp.take(quantiles, lower_index)) / slope, slope

    def compute_log_density(self, value: Any, xp: Any = np) -> Any:
        raw, slope = self.transform_to_raw(value, xp)
        return -(raw * raw + math.log(2 * math.pi)) / 2 - xp.log(slope)

    def apply_standardisation(self, shift: float = 0.0, unit: float = 1.0) -> Prior:
        """Return the implied prior of (x - shift) / unit."""
        return Prior(self.label, (self.quantiles - shift) / unit)

    def apply_log(self) -> Prior:
        """Return the implied prior of log(x)."""
        if self.quantiles[0] < 0:
            raise ValueError(f"{self} allows negative values; use a prior such as pm.HalfNormal.")
        return Prior(self.label, np.log(np.maximum(self.quantiles, 1e-12)))

    def apply_logit(self) -> Prior:
        """Return the implied prior of log(x / (1 - x))."""
        if self.quantiles[0] < 0 or self.quantiles[-1] > 1:
            raise ValueError(f"{self} is not a prior on a probability; use one such as pm.Beta.")
        p = np.clip(self.quantiles, 1e-14, 1 - 1e-14)
        return Prior(f"logit of {self}", np.log(p / (1 - p)))

    def scale_about_median(self, factor: float) -> Prior:
        """Return the prior with each quantile's distance from the median multiplied by `factor`."""
        if factor == 1:
            return self
        median = self.quantiles[len(GRID) // 2]
        return Prior(
            f"{self} widened {factor:g} times", median + factor * (self.quantiles - median)
        )

    def transform_from_raw(self, raw: Any, xp: Any = np) -> Any:
        """Return the parameter at the given raw values. `xp` is numpy or pytensor.tensor."""
        quantiles, grid_coordinate = self.increasing_quantiles, (raw - GRID[0]) / GRID_SPACING
        lower_index = xp.clip(xp.floor(grid_coordinate), 0, len(GRID) - 2).astype("int64")
        return xp.take(quantiles, lower_index) + (grid_coordinate - lower_index) * xp.take(
            np.diff(quantiles), lower_index
        )


@lru_cache(maxsize=256)
def build_normal_prior(mean: float, sd: float) -> Prior:
    return Prior(f"Normal({mean:.3g}, {sd:.3g})", mean + sd * GRID)


def _tabulate_log_prior(label: str, log_density: Any, unit: float, limit: float) -> Prior:
    """Return the prior of log(x), where x <= `limit` and x / `unit` has `log_density`."""
    log_values = np.linspace(-32, np.log(limit / unit), 20_001)
    density = np.exp(log_density(np.exp(log_values)) + log_values)
    cumulative_density = np.cumsum(np.append(0, density[1:] + density[:-1]))
    return Prior(
        label,
        np.log(unit)
        + np.interp(GRID_PROBABILITIES, cumulative_density / cumulative_density[-1], log_values),
    )


@cache
def build_log_half_normal_prior(sd: float) -> Prior:
    return _tabulate_log_prior(f"HalfNormal({sd:.3g})", lambda x: -x * x / 2, sd, 8 * sd)


@cache
def build_log_half_t_prior(width: float, limit: float) -> Prior:
    """Return the prior of log(x), for a truncated half-t x with three degrees of freedom."""
    label = f"HalfStudentT(3, {width:.3g}) up to {limit:.3g}"
    return _tabulate_log_prior(label, lambda x: -2 * np.log1p(x * x / 3), width, limit)


@cache
def build_log_rayleigh_t_prior(width: float, limit: float) -> Prior:
    """Return the prior of log(x), for the truncated norm x of a bivariate t(3) variable.

    The density of x vanishes at zero.
    """
    label = f"RayleighT(3, {width:.3g}) up to {limit:.3g}"
    return _tabulate_log_prior(label, lambda x: np.log(x) - 2.5 * np.log1p(x * x / 3), width, limit)


def convert_to_prior(distribution: Any) -> Prior:
    """Tabulate an unnamed scalar PyMC distribution, such as `pm.Normal.dist(0, 1)`."""
    if isinstance(distribution, Prior):
        return distribution
    advice = "Give a continuous PyMC distribution with fixed parameters, as in pm.Normal.dist(0, 1)"
    if getattr(distribution, "owner", None) is None or distribution.ndim:
        raise TypeError(f"{distribution!r} is not a prior for one number. {advice}.")
    import pymc as pm

    op = distribution.owner.op
    name = getattr(op, "_print_name", (type(op).__name__,))[0]
    try:
        quantiles = pm.icdf(distribution, GRID_PROBABILITIES).eval(mode="FAST_COMPILE")
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise ValueError(f"PyMC has no quantile function for this {name}. {advice}.") from error
    if distribution.dtype.startswith("int") or not np.isfinite(quantiles).all():
        raise ValueError(f"This {name} cannot serve as a prior. {advice}.")
    lower, median, upper = np.interp([-1.96, 0, 1.96], GRID, quantiles)
    return Prior(f"{name}(median {median:.3g}, 95% in [{lower:.3g}, {upper:.3g}])", quantiles)
