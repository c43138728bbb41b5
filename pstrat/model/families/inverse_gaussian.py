"""A positive response whose variance grows as the cube of its mean."""

from typing import Any

import numpy as np

from pstrat.model.arithmetic import LOG_ROOT_TWO_PI, NUMPY
from pstrat.model.families.gamma import Gamma


class InverseGaussian(Gamma):
    name = "inverse_gaussian"

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        relative_error = xp.exp(xp.minimum(y - eta, 18.0)) - 1
        return (log_shape - xp.exp(log_shape - y) * relative_error * relative_error) / 2

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        return self.origin / 2 - LOG_ROOT_TWO_PI - 1.5 * xp.log(values)

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        return self.shape_unit * rng.wald(NUMPY.exp(np.clip(eta, -30, 30)), np.exp(log_shape))

    @property
    def shape_unit(self) -> float:
        return float(np.exp(self.origin))
