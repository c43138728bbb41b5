"""A response of 0 or 1."""

from statistics import NormalDist
from typing import Any, Self

import numpy as np

from pstrat.model.arithmetic import NUMPY, compute_normal_log_survival
from pstrat.model.families.base import Family


class Bernoulli(Family):
    name = "bernoulli"
    support = "binary"
    links = ("logit", "probit", "cloglog")
    is_parametric = False

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        p = float(np.clip(y.mean(), 1e-6, 1 - 1e-6))
        location = {
            "logit": np.log(p / (1 - p)),
            "probit": NormalDist().inv_cdf(p),
            "cloglog": np.log(-np.log1p(-p)),
        }
        return cls(link, location=float(location[link]))

    def compute_probability(self, y: Any, eta: Any, xp: Any) -> Any:
        """Return P(Y = y)."""
        if self.link == "logit":
            odds = xp.exp(eta)
            return (y * odds + (1 - y)) / (1 + odds)
        if self.link == "probit":
            return xp.exp(compute_normal_log_survival((1 - 2 * y) * eta, xp))
        hazard = xp.exp(eta)
        zero_probability = xp.exp(-hazard)
        one_probability = xp.where(hazard > 0.01, 1 - zero_probability, hazard * (1 - hazard / 2))
        return y * one_probability + (1 - y) * zero_probability

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        return xp.log(self.compute_probability(y, eta, xp))

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        return self.compute_probability(1.0, eta, xp)

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        return (rng.random(np.shape(eta)) < self.compute_mean(eta, 0, NUMPY)).astype(np.int8)
