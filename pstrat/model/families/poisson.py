"""A count whose variance is its mean."""

from typing import Any, Self

import numpy as np

from pstrat.model.families.base import Family


def compute_saturated_log_density(y: Any, xp: Any) -> Any:
    """Return the Poisson log density of the count `y` at the mean `y`."""
    return y * xp.log(xp.maximum(y, 1)) - y - xp.gammaln(y + 1)


class Poisson(Family):
    name = "poisson"
    support = "count"
    links = ("log",)

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        return cls(link, location=float(np.log(y.mean())), typical_shape=2.0)

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        # Subtracting the saturated log density avoids cancellation at large counts.
        return y * (eta - xp.log(xp.maximum(y, 1.0))) - (xp.exp(eta) - y)

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        return compute_saturated_log_density(values, xp)

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        return xp.exp(eta)

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(np.exp(np.minimum(eta, 35)))
