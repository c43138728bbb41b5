"""A positive response whose logarithm is normal: accelerated failure time, if censored."""

from typing import Any, Self

import numpy as np

from pstrat.model.arithmetic import LOG_ROOT_TWO_PI, compute_normal_log_survival
from pstrat.model.families.base import Family
from pstrat.model.families.gaussian import compute_normal_log_density


class LogNormal(Family):
    name = "lognormal"
    support = "positive"
    links = ("mean of log",)
    shape = "sigma"

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        log_values = np.log(y)
        return cls(link, float(log_values.mean()), float(log_values.std()), typical_shape=0.8)

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        return compute_normal_log_density(y, eta, log_shape, xp)

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        return -LOG_ROOT_TWO_PI - np.log(self.unit) - xp.log(values)

    def compute_log_survival(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        return compute_normal_log_survival((y - eta) * xp.exp(-log_shape), xp)

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        sigma = self.unit * xp.exp(log_shape)
        log_mean = self.unit * eta + sigma * sigma / 2
        if self.horizon is None:
            return xp.exp(log_mean)
        log_horizon = float(np.log(self.horizon)) - self.origin
        z = (log_horizon - self.unit * eta) / sigma
        partial_mean = xp.exp(log_mean + compute_normal_log_survival(sigma - z, xp))
        return partial_mean + xp.exp(log_horizon + compute_normal_log_survival(z, xp))

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        log_values = self.origin + self.unit * rng.normal(eta, np.exp(log_shape))
        return np.exp(np.minimum(log_values, 300))
