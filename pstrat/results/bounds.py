"""Bounds on a partially identified effect, and the confidence interval for that effect."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.results import plots
from pstrat.results.estimate import compute_tail_probabilities

_NORMAL = NormalDist()


class Limit(NamedTuple):
    """One estimated lower or upper bound."""

    value: float
    std_error: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bounds:
    """Lower and upper bounds on an effect, as returned by `ps.bounds` and `Fit.bounds`.

    Attributes
    ----------
    lower_limits, upper_limits : tuple of Limit
        Every estimated lower and upper bound, each a `(value, std_error)` pair. `lower` and
        `upper` are the tightest.
    n_obs : int
        The number of rows used.
    estimand : str
        The name of the bounded effect.
    method : str
        The name of the method, such as "Lee".
    plain : Bounds or None
        The bounds without covariates, if these bounds are tightened by covariates.
    draws : ndarray of shape (n_draws, 2) or None
        Posterior draws of the lower and upper bound, for `Fit.bounds`.
    increasing_share : float or None
        Under monotonicity, the expected share of rows in which the treatment raises the event.
    notes : tuple of str
        Assumptions and caveats, printed below the bounds.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> bounds = ps.bounds(ps.datasets.vitamin_a(), **roles)
    >>> round(bounds.lower, 2), round(bounds.upper, 2)
    (-0.19, 0.01)
    """

    lower_limits: tuple[Limit, ...]
    upper_limits: tuple[Limit, ...]
    n_obs: int
    estimand: str
    method: str
    plain: Bounds | None = None
    draws: np.ndarray | None = None
    increasing_share: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def lower(self) -> float:
        """The largest estimated lower bound."""
        return max(self.lower_limits).value

    @property
    def upper(self) -> float:
        """The smallest estimated upper bound."""
        return min(self.upper_limits).value

    @property
    def lower_std_error(self) -> float:
        """The standard error of `lower`."""
        return max(self.lower_limits).std_error

    @property
    def upper_std_error(self) -> float:
        """The standard error of `upper`."""
        return min(self.upper_limits).std_error

    def interval(self, ci_prob: float = 0.95) -> tuple[float, float]:
        """Compute a confidence interval for the effect itself (Imbens and Manski 2004).

        The critical value is two-sided where the bounds are equal, and tends to the one-sided
        value as they separate. If the estimated bounds cross, the interval also contains the
        two-sided interval of their average, so it is never empty.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The coverage probability.

        Returns
        -------
        lower, upper : float
            The endpoints of the interval.

        Raises
        ------
        ValueError
            If `ci_prob` is not strictly between 0 and 1.

        Examples
        --------
        >>> import pstrat as ps
        >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
        >>> lower, upper = ps.bounds(ps.datasets.vitamin_a(), **roles).interval(0.9)
        >>> round(lower, 2), round(upper, 2)
        (-0.2, 0.01)
        """
        std_error = max(self.lower_std_error, self.upper_std_error)
        scaled_width = max(self.upper - self.lower, 0) / std_error if std_error else math.inf
        tail_probability = _solve_tail_probability(scaled_width, ci_prob)
        negated_limits = tuple(Limit(-limit.value, limit.std_error) for limit in self.upper_limits)
        lower = _compute_lower_endpoint(self.lower_limits, tail_probability)
        upper = -_compute_lower_endpoint(negated_limits, tail_probability)
        if self.lower <= self.upper:
            return lower, upper
        average = _average_limits(max(self.lower_limits), min(self.upper_limits))
        margin = -_NORMAL.inv_cdf(tail_probability) * average.std_error
        return min(lower, average.value - margin), max(upper, average.value + margin)

    def plot(self, ax: Any = None, ci_prob: float = 0.95) -> Any:
        """Plot the bounds as a thick bar, on a line that spans the confidence interval.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.
        ci_prob : float, default 0.95
            The coverage probability of the interval.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> import pstrat as ps
        >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
        >>> ps.bounds(ps.datasets.vitamin_a(), **roles).plot().get_xlabel()
        'Average effect on everyone'
        """
        rows = [self] if self.plain is None else [self.plain, self]
        endpoints = [(row.lower, row.upper, *row.interval(ci_prob)) for row in rows]
        columns = ["lower_bound", "upper_bound", "lower", "upper"]
        frame = pd.DataFrame(endpoints, [row.method for row in rows], columns)
        return plots.plot_bounds(frame, ax, label=self.estimand)

    def __repr__(self) -> str:
        lower, upper = self.interval()
        summary = (
            f"{self.estimand} ({self.method}): between {self.lower:.4g} and {self.upper:.4g}, "
            f"95% interval [{lower:.4g}, {upper:.4g}], n = {self.n_obs:,}"
        )
        return "\n".join([summary, *self.notes])


def _solve_tail_probability(scaled_width: float, ci_prob: float) -> float:
    """Return Phi(-c), where Phi(c + scaled_width) - Phi(-c) = ci_prob.

    `scaled_width` is the distance between the bounds, in standard errors.

    Returns
    -------
    float
        The one-sided error rate of each endpoint.
    """
    from scipy.optimize import brentq

    two_sided_tail, _ = compute_tail_probabilities(ci_prob)
    if math.isnan(scaled_width):
        return two_sided_tail

    def compute_excess_error_rate(critical_value: float) -> float:
        error_rate = _NORMAL.cdf(-critical_value) + _NORMAL.cdf(-critical_value - scaled_width)
        return error_rate - 2 * two_sided_tail

    return _NORMAL.cdf(-brentq(compute_excess_error_rate, -40, 40))


def _compute_lower_endpoint(limits: tuple[Limit, ...], tail_probability: float) -> float:
    """Return a one-sided lower confidence limit for the maximum of `limits`.

    The maximum of several estimates is biased upwards, so a Bonferroni correction divides
    `tail_probability` among the limits that are within one standard error of it.

    Returns
    -------
    float
        The confidence limit.
    """
    largest = max(limits)
    candidates = {
        round(limit.value, 12): limit
        for limit in (largest, *limits)
        if not largest.value - limit.value > math.hypot(largest.std_error, limit.std_error)
    }
    critical_value = -_NORMAL.inv_cdf(tail_probability / len(candidates))
    return max(limit.value - critical_value * limit.std_error for limit in candidates.values())


def _average_limits(lower: Limit, upper: Limit) -> Limit:
    """Return the mean of two limits, weighted by their inverse standard errors.

    Its standard error assumes a correlation of 1, which is the worst case.

    Returns
    -------
    Limit
        The weighted mean and its standard error.
    """
    total_error = lower.std_error + upper.std_error
    weight = upper.std_error / total_error if total_error else 0.5
    return Limit(
        weight * lower.value + (1 - weight) * upper.value,
        weight * lower.std_error + (1 - weight) * upper.std_error,
    )
