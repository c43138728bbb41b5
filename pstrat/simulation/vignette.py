"""Designs A to D of the princeBART vignette: one uniform covariate and a binary outcome.

With (e0, e1, v) standard normal and corr(e1, v) = 0.5,

    W(z) = 1[g0 + g1 x + g2 z > v],   Y(0) = 1[e0 < 0],   Y(1) = 1[m(x) + e1 > its median].
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from pstrat.simulation.sample import Sample, compute_propensity_score, draw_observed_sample


class _SelectionCoefficients(NamedTuple):
    """The coefficients g0, g1 and g2 of the treatment's selection equation."""

    intercept: float
    covariate: float
    instrument: float


_ERROR_CORRELATION = 0.5
_CONSTANT_COMPLIANCE = _SelectionCoefficients(0.0, 0.0, 4.0)
_VARYING_COMPLIANCE = _SelectionCoefficients(-1.0, 2.0, 2.122)


def simulate_design_a(n: int, rng: Generator, overlap: float = 0.02) -> Sample:
    """Neither compliance nor the outcome depends on x."""
    return _draw_sample(n, rng, overlap, _CONSTANT_COMPLIANCE)


def simulate_design_b(n: int, rng: Generator, overlap: float = 0.02) -> Sample:
    """Compliance depends on x."""
    return _draw_sample(n, rng, overlap, _VARYING_COMPLIANCE)


def simulate_design_c(n: int, rng: Generator, overlap: float = 0.02) -> Sample:
    """Compliance depends on x, and the treated outcome is nearly a step function of x."""
    return _draw_sample(n, rng, overlap, _VARYING_COMPLIANCE, heterogeneous_effect=True)


def simulate_design_d(n: int, rng: Generator, overlap: float = 0.02) -> Sample:
    """Design C, with a propensity score whose logit is quadratic in x."""
    return _draw_sample(
        n, rng, overlap, _VARYING_COMPLIANCE, heterogeneous_effect=True, quadratic_propensity=True
    )


def _compute_latent_mean(x: NDArray[np.float64], heterogeneous_effect: bool) -> NDArray[np.float64]:
    """Return m(x), the conditional mean of the latent variable of Y(1)."""
    return (3 * (x + 3)) ** 2 if heterogeneous_effect else np.zeros_like(x)


def _draw_sample(
    n: int,
    rng: Generator,
    overlap: float,
    selection: _SelectionCoefficients,
    *,
    heterogeneous_effect: bool = False,
    quadratic_propensity: bool = False,
) -> Sample:
    x = rng.random(n)
    control_error, selection_error, independent_error = rng.standard_normal((3, n))
    latent_outcome = (
        _compute_latent_mean(x, heterogeneous_effect)
        + _ERROR_CORRELATION * selection_error
        + np.sqrt(1 - _ERROR_CORRELATION**2) * independent_error
    )
    selection_index = selection.intercept + selection.covariate * x
    propensity_index = x + x**2 - 1 if quadratic_propensity else 2 * x - 1
    return draw_observed_sample(
        covariates=pd.DataFrame({"x": x}),
        propensity_score=compute_propensity_score(propensity_index, overlap),
        potential_treatments=(
            selection_index > selection_error,
            selection_index + selection.instrument > selection_error,
        ),
        potential_outcomes=(control_error < 0, latent_outcome > np.median(latent_outcome)),
        late=_compute_late(selection, heterogeneous_effect),
        rng=rng,
    )


@cache
def _compute_late(selection: _SelectionCoefficients, heterogeneous_effect: bool) -> float:
    """Integrate over x by the midpoint rule, and over the compliers' v by Gauss-Legendre."""
    x = (np.arange(2000)[:, None] + 0.5) / 2000
    latent_mean = _compute_latent_mean(x, heterogeneous_effect)
    latent_median = brentq(
        lambda threshold: ndtr(latent_mean - threshold).mean() - 0.5,
        latent_mean.min() - 1,
        latent_mean.max() + 1,
    )
    nodes, weights = np.polynomial.legendre.leggauss(32)
    selection_error = (
        selection.intercept + selection.covariate * x + selection.instrument * (nodes + 1) / 2
    )
    treated_mean = ndtr(
        (latent_mean - latent_median + _ERROR_CORRELATION * selection_error)
        / np.sqrt(1 - _ERROR_CORRELATION**2)
    )
    density = np.exp(-(selection_error**2) / 2)
    return float(np.average(treated_mean, weights=weights * density) - 0.5)
