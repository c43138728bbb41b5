"""A normal response."""

from typing import Any, ClassVar, Self

import numpy as np

from pstrat.model.arithmetic import LOG_ROOT_TWO_PI, NUMPY
from pstrat.model.families.base import Family


def compute_normal_log_density(y: Any, mean: Any, log_sigma: Any, xp: Any) -> Any:
    """Return the normal log density without its constant."""
    residual = y - mean
    return -residual * residual * xp.exp(-2 * log_sigma) / 2 - log_sigma


class Gaussian(Family):
    name = "gaussian"
    support = "real"
    links: ClassVar[tuple[str, ...]] = ("identity", "log")
    shape = "sigma"

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        centre, sd = float(y.mean()), float(y.std()) or 1.0
        if link == "identity":
            return cls(link, centre, sd, typical_shape=0.8)
        if centre <= 0:
            raise ValueError(f"link='log' needs an outcome whose mean is positive; got {centre:g}.")
        return cls(link, 0.0, sd, float(np.log(centre / sd)), typical_shape=0.8)

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        return compute_normal_log_density(y, self.compute_mean(eta, log_shape, xp), log_shape, xp)

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        return -LOG_ROOT_TWO_PI - np.log(self.unit)

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        return eta if self.link == "identity" else xp.exp(eta)

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        mean = self.compute_mean(eta, log_shape, NUMPY)
        return self.origin + self.unit * rng.normal(mean, np.exp(log_shape))

    @property
    def coefficient_units(self) -> tuple[float, float]:
        return (self.origin, self.unit) if self.link == "identity" else (np.log(self.unit), 1.0)
