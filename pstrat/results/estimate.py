"""A point estimate with its standard error and interval."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pstrat.results.reference import ReferenceDistribution

_NORMAL_REFERENCE = ReferenceDistribution("unspecified")


def compute_tail_probabilities(ci_prob: float) -> tuple[float, float]:
    """Return the two quantile levels of an equal-tailed interval of probability `ci_prob`."""
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, such as 0.95; got {ci_prob!r}.")
    return (1 - ci_prob) / 2, (1 + ci_prob) / 2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate:
    """An estimate of one scalar estimand.

    Attributes
    ----------
    estimate : float
        The point estimate. For a posterior, its mean.
    std_error : float
        The standard error. For a posterior, its standard deviation.
    n_obs : int
        The number of rows used.
    estimand : str
        The name of the estimand, such as "LATE".
    method : str
        The name of the estimator, such as "2SLS".
    draws : ndarray of shape (n_draws,) or None
        Posterior or bootstrap draws, if the interval is computed from their quantiles.
    reference : ReferenceDistribution or None
        The method of a frequentist interval and p-value, with its `covariance_type`,
        `degrees_of_freedom` and `skewness`. With None they come from `draws`, or else from the
        normal distribution.
    notes : tuple of str
        Caveats, such as the number of dropped rows, printed below the estimate.

    Examples
    --------
    >>> import pstrat as ps
    >>> late = ps.Estimate(estimate=2, std_error=1, n_obs=50, estimand="LATE", method="2SLS")
    >>> late
    LATE (2SLS): 2, std. error 1, 95% interval [0.04004, 3.96], n = 50
    >>> round(late.p_value, 3)
    0.046
    """

    estimate: float
    std_error: float
    n_obs: int
    estimand: str
    method: str
    draws: NDArray[np.float64] | None = None
    reference: ReferenceDistribution | None = None
    notes: tuple[str, ...] = ()

    @property
    def p_value(self) -> float | None:
        """The two-sided p-value for an effect of zero, or None if `draws` is set."""
        if self.draws is not None:
            return None
        if not self.std_error:
            return float(not self.estimate)
        return (self.reference or _NORMAL_REFERENCE).compute_p_value(self.estimate / self.std_error)

    def interval(self, ci_prob: float = 0.95) -> tuple[float, float]:
        """Compute an equal-tailed interval, from `draws` or else from `reference`.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the interval.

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
        >>> late = ps.Estimate(estimate=2, std_error=1, n_obs=50, estimand="LATE", method="2SLS")
        >>> [round(endpoint, 2) for endpoint in late.interval(0.9)]
        [0.36, 3.64]
        """
        quantile_levels = compute_tail_probabilities(ci_prob)
        if self.draws is not None:
            lower, upper = np.quantile(self.draws, quantile_levels)
            return float(lower), float(upper)
        lower, upper = (self.reference or _NORMAL_REFERENCE).compute_margins(quantile_levels[1])
        return self.estimate + lower * self.std_error, self.estimate + upper * self.std_error

    def __repr__(self) -> str:
        lower, upper = self.interval()
        summary = (
            f"{self.estimand} ({self.method}): {self.estimate:.4g}, std. error "
            f"{self.std_error:.4g}, 95% interval [{lower:.4g}, {upper:.4g}], n = {self.n_obs:,}"
        )
        method_lines = [] if self.reference is None else [f"Inference: {self.reference}."]
        return "\n".join([summary, *method_lines, *self.notes])
