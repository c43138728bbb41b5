"""Anderson-Rubin tests that several instruments have no effect on outcome - t * treatment."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.polynomial import Polynomial
from scipy import linalg, special

from pstrat.comparators.late import ConfidenceSet
from pstrat.data.linear import Array
from pstrat.inference.covariance import compute_matrix_power
from pstrat.results.estimate import compute_tail_probabilities

#: A root this large, in units of the outcome's over the treatment's spread, is rounding error.
_MAX_ROOT = 1e9


@dataclass(frozen=True, eq=False)
class _PolynomialTest(ABC):
    """An `AndersonRubinTest` whose set is found from the roots of a polynomial, with no grid.

    Attributes
    ----------
    unit : float
        The effect's unit. Subclasses work with t / unit, for numerical stability.
    """

    unit: float

    @abstractmethod
    def _compute_scaled_p_value(self, value: float) -> float: ...

    @abstractmethod
    def _find_boundaries(self, level: float) -> np.ndarray:
        """Return complex numbers that include every scaled t whose p-value is `level`."""

    def compute_p_value(self, value: float) -> float:
        """Return the p-value of the hypothesis that the effect is `value`."""
        return self._compute_scaled_p_value(value / self.unit)

    def compute_confidence_set(self, ci_prob: float) -> ConfidenceSet:
        """Return the effects that are not rejected. The set may be empty or unbounded."""
        level = 2 * compute_tail_probabilities(ci_prob)[0]
        roots = self._find_boundaries(level)
        boundaries = np.unique(roots[np.abs(roots) < _MAX_ROOT].real).tolist()
        margin = 1 + 2 * max(map(abs, boundaries), default=0)
        return ConfidenceSet.from_segments(
            (self.unit * lower, self.unit * upper)
            for lower, upper in pairwise([-math.inf, *boundaries, math.inf])
            if self._compute_scaled_p_value((max(lower, -margin) + min(upper, margin)) / 2) > level
        )


@dataclass(frozen=True, eq=False)
class ChiSquaredTest(_PolynomialTest):
    """The test m' V^-1 m of the instruments' coefficients m, for few instruments.

    Attributes
    ----------
    coefficients : ndarray of shape (2, n_instruments)
        Those of the reduced form and of the first stage.
    covariance : ndarray of shape (2, n_instruments, 2, n_instruments)
    """

    coefficients: Array
    covariance: Array

    def _compute_scaled_p_value(self, value: float) -> float:
        contrast = np.array([1, -value])
        moments = contrast @ self.coefficients
        covariance = np.einsum("a,aibj,b->ij", contrast, self.covariance, contrast)
        statistic = moments @ compute_matrix_power(covariance, -1) @ moments
        return float(special.chdtrc(len(moments), statistic))

    def _find_boundaries(self, level: float) -> np.ndarray:
        # The statistic equals c where det(c V - m m') = 0, a quadratic eigenvalue problem in t.
        count = self.coefficients.shape[1]
        terms = special.chdtri(count, level) * self.covariance - np.multiply.outer(
            self.coefficients, self.coefficients
        )
        terms /= np.abs(terms).max()
        identity, zeros = np.eye(count), np.zeros((count, count))
        return linalg.eigvals(
            np.block([[zeros, identity], [-terms[0, :, 0], terms[0, :, 1] + terms[1, :, 0]]]),
            linalg.block_diag(identity, terms[1, :, 1]),
        )


@dataclass(frozen=True, eq=False)
class JackknifeTest(_PolynomialTest):
    """The one-sided normal test of e'G e, for many instruments. It inverts no covariance.

    Attributes
    ----------
    statistic, variance : Polynomial
        e'G e and its variance, as functions of the scaled t.
    """

    statistic: Polynomial
    variance: Polynomial

    @classmethod
    def from_quadratic_form(cls, unit: float, statistic: Array, variance: Array) -> JackknifeTest:
        """Build the test from polynomial coefficients in the unscaled t."""
        scaled_value = Polynomial([0, unit])
        return cls(unit, Polynomial(statistic)(scaled_value), Polynomial(variance)(scaled_value))

    def compute_z_statistic(self, value: float) -> float:
        """Return the standardized statistic at the effect `value`."""
        scaled = value / self.unit
        variance = self.variance(scaled)
        return float(self.statistic(scaled) / math.sqrt(variance)) if variance > 0 else 0.0

    def _compute_scaled_p_value(self, value: float) -> float:
        return float(special.ndtr(-self.compute_z_statistic(value * self.unit)))

    def _find_boundaries(self, level: float) -> np.ndarray:
        return (self.statistic**2 - special.ndtri(level) ** 2 * self.variance).roots()
