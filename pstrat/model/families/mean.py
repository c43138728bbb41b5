"""A real response of which only the conditional mean is modelled.

A row's outcome is normal about the average of its compatible strata's means:

    y | z, w, x ~ Normal(sum_s P(s | z, w, x) m_s(x), sqrt(noise_floor^2 + sigma_zw(x)^2))

The outcome therefore informs the strata only through its mean. A normal mixture would use the
strata to fit the skewness of the outcome, which gives biased estimates with narrow intervals.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pstrat.model.families.gaussian import Gaussian
from pstrat.model.priors import GRID, Prior

#: Outcomes within this many standard deviations of the mean need no noise floor.
_OUTLIER_Z_SCORE = 4.0


@dataclass(frozen=True)
class Mean(Gaussian):
    """The mean of a response, with normal noise.

    Attributes
    ----------
    noise_floor : float
        The minimum standard deviation of the noise. Without it, forests isolate single outliers
        and the chains do not mix. Downweighting the outliers instead would bias the mean.
    """

    name = "mean"
    links = ("identity",)
    is_parametric = False
    is_mixture = False

    noise_floor: float = 0.0

    def fit_noise_floor(self, y: np.ndarray) -> Self:
        """Return the family with a `noise_floor` that grows with the largest outlier in `y`."""
        max_z_score = np.abs(y - self.origin).max() / self.unit
        noise_floor = 0.62 * (max_z_score - _OUTLIER_Z_SCORE) / len(y) ** 0.25
        return replace(self, noise_floor=round(max(float(noise_floor), 0.0), 2))

    def compute_variance(self, log_shape: Any, xp: Any) -> Any:
        return self.noise_floor * self.noise_floor + xp.exp(2 * log_shape)

    def compute_log_density(
        self, y: Any, eta: Any, log_shape: Any, xp: Any, outcome_variance: Any = 0.0
    ) -> Any:
        """Return the mean log density of values with mean `y` and variance `outcome_variance`."""
        residual, variance = y - eta, self.compute_variance(log_shape, xp)
        return -((residual * residual + outcome_variance) / variance + xp.log(variance)) / 2

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        return self.origin + self.unit * rng.normal(
            eta, np.sqrt(self.compute_variance(log_shape, np))
        )

    def build_shape_prior(self, width: float = 1.0) -> Prior:
        # The lower bound keeps sigma positive in a cell whose outcomes are all equal.
        min_sigma = 0.04
        label = f"{min_sigma * self.unit:.3g} + LogNormal(log {0.8 * self.unit:.3g}, {width:g})"
        return Prior(label, np.log(min_sigma + 0.8 * np.exp(width * GRID)))
