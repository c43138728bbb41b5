"""A positive response whose standard deviation is in proportion to its mean."""

from typing import Any, Self

import numpy as np

from pstrat.model.arithmetic import NUMPY, compute_log_gamma_remainder
from pstrat.model.families.base import Family, round_to_grid


class Gamma(Family):
    name = "gamma"
    support = "positive"
    links = ("log",)
    shape = "shape"

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        shape = float(round_to_grid(1 / np.var(y / y.mean()))) + 0.01
        return cls(link, float(np.log(y.mean())), typical_shape=shape)

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        shape, log_ratio = xp.exp(log_shape), y - eta
        return shape * (log_ratio - (xp.exp(log_ratio) - 1)) - compute_log_gamma_remainder(
            shape, xp
        )

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        return -xp.log(values)

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        return xp.exp(eta)

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        return rng.gamma(np.exp(log_shape), NUMPY.exp(self.origin + eta - log_shape))
