"""`Family`: the base class of response distributions."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from pstrat.model.priors import GRID, Prior


@dataclass(frozen=True)
class Family:
    """A distribution for a response, with that response's standardisation.

    The predictors `eta` and `log_shape` refer to the standardised response and are of order one.
    Only `standardise_values`, `compute_log_constant` and `draw_values` use the data's units.

    Attributes
    ----------
    link : str
        One of `links`.
    origin, unit : float
        The standardised response is (y - origin) / unit, with log(y) if the support is positive.
    location, typical_shape : float
        The approximate predictor and shape of a model without covariates.
    horizon : float or None
        For censored times, the upper limit of the restricted mean.
    """

    name: ClassVar[str]
    #: "binary", "real", "positive" or "count".
    support: ClassVar[str]
    #: The supported link functions. The first is the default.
    links: ClassVar[tuple[str, ...]]
    #: The name of the second parameter, if there is one.
    shape: ClassVar[str | None] = None
    #: Whether it makes assumptions about a stratum's outcome distribution beyond its mean.
    is_parametric: ClassVar[bool] = True
    #: Whether the likelihood averages the strata's densities instead of their means.
    is_mixture: ClassVar[bool] = True

    link: str
    origin: float = 0.0
    unit: float = 1.0
    location: float = 0.0
    typical_shape: float = 1.0
    horizon: float | None = None

    @classmethod
    def from_values(cls, y: np.ndarray, link: str) -> Self:
        """Return the family with a standardisation estimated from the observed values `y`."""
        raise NotImplementedError

    def compute_log_density(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        """Return the log density of the standardised `y`, without `compute_log_constant`."""
        raise NotImplementedError

    def compute_log_constant(self, values: Any, xp: Any) -> Any:
        """Return the parameter-free terms of the log density at unstandardised `values`."""
        return 0.0

    def compute_log_survival(self, y: Any, eta: Any, log_shape: Any, xp: Any) -> Any:
        """Return log P(Y > y). Only the families for censored times implement it."""
        raise NotImplementedError

    def compute_mean(self, eta: Any, log_shape: Any, xp: Any) -> Any:
        """Return the mean or restricted mean, in `mean_units`."""
        raise NotImplementedError

    def draw_values(self, eta: Any, log_shape: Any, rng: np.random.Generator) -> np.ndarray:
        """Draw one value in the data's units for each entry of `eta`."""
        raise NotImplementedError

    def standardise_values(self, values: Any, xp: Any) -> Any:
        return (
            (xp.log(values) if self.support == "positive" else values) - self.origin
        ) / self.unit

    @property
    def mean_units(self) -> tuple[float, float]:
        """The origin and unit of the result of `compute_mean`."""
        if self.support == "positive":
            return 0.0, float(np.exp(self.origin))
        return self.origin, self.unit

    @property
    def coefficient_units(self) -> tuple[float, float]:
        """The intercept's offset and the coefficients' factor that convert to the data's units."""
        return self.origin, self.unit

    @property
    def shape_unit(self) -> float:
        return self.unit

    def build_shape_prior(self, width: float = 1.0) -> Prior:
        """Return the log shape's prior. Its lower bound prevents degenerate mixture components."""
        label = f"LogNormal(log {self.typical_shape * self.shape_unit:.3g}, {width:g})"
        return Prior(label, np.log(self.typical_shape * (0.005 + np.exp(width * GRID))))


def round_to_grid(values: Any) -> Any:
    """Round standardised values, so that they are bit-identical after a change of units."""
    return np.round(values * 2.0**20) / 2.0**20
