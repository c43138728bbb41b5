"""A count that is Poisson about a gamma-distributed mean."""

from typing import Any

import numpy as np

from pstrat.model.arithmetic import compute_log_gamma_remainder
from pstrat.model.families.poisson import Poisson


class NegativeBinomial(Poisson):
    name = "negative_binomial"
    shape = "shape"

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        shape = xp.exp(log_shape)
        count_term = y * (eta - xp.log(xp.maximum(y, 1.0)))
        shape_term = (shape + y) * xp.log((shape + xp.exp(eta)) / (shape + y))
        return (
            count_term
            - shape_term
            + (compute_log_gamma_remainder(shape + y, xp) - compute_log_gamma_remainder(shape, xp))
        )

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(rng.gamma(np.exp(log_shape), np.exp(np.minimum(eta, 30) - log_shape)))
