"""A positive response with the cumulative hazard exp(eta) t^shape: proportional hazards."""

from typing import Any, Self

import numpy as np

from pstrat.model.arithmetic import NUMPY
from pstrat.model.families.base import Family, round_to_grid
from pstrat.model.priors import Prior


class Weibull(Family):
    name = "weibull"
    support = "positive"
    links = ("log hazard",)
    shape = "shape"

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        log_values = np.log(y)
        shape = float(round_to_grid(np.pi / np.sqrt(6) / log_values.std()))
        return cls(link, float(log_values.mean()), location=-0.6, typical_shape=shape)

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        log_hazard = eta + xp.exp(log_shape) * y
        return log_hazard + log_shape - xp.exp(log_hazard)

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        return -xp.log(values)

    def compute_log_survival(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        return -xp.exp(eta + xp.exp(log_shape) * y)

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        power = xp.exp(-log_shape)
        unrestricted_mean = xp.exp(xp.gammaln(1 + power) - eta * power)
        if self.horizon is None:
            return unrestricted_mean
        hazard = -self.compute_log_survival(
            float(np.log(self.horizon)) - self.origin, eta, log_shape, xp
        )
        return unrestricted_mean * xp.gammainc(power, hazard)

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        log_hazard = np.log(rng.standard_exponential(np.shape(eta)))
        return NUMPY.exp(self.origin + (log_hazard - eta) * np.exp(-log_shape))

    @property
    def coefficient_units(self) -> tuple[float, float]:
        # The intercept is the log cumulative hazard at the typical time.
        return 0.0, 1.0

    def build_shape_prior(self, width: float = 0.6) -> Prior:
        return super().build_shape_prior(width)
