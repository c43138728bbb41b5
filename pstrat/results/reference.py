"""The reference distribution from which a frequentist interval and p-value are computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

#: The skewness is estimated from all arms pooled, so it can be wrong for the smallest. It moves an
#: interval's end towards the estimate by no more than this value implies, which bounds the loss.
_MAX_INWARD_SKEWNESS = 0.15


@dataclass(frozen=True)
class ReferenceDistribution:
    """The distribution of an estimate's error, in standard errors.

    With no skewness it is Student's t. Otherwise the variance depends on the true value, as that
    of a count of rare events does. The test then evaluates the variance at the null value, as a
    score test does: it treats the estimate as a scaled Poisson count of 1 / skewness^2 events, and
    uses the Wilson-Hilferty approximation to Jeffreys's interval for that count's mean.

    Attributes
    ----------
    covariance_type : str
        The name of the variance estimator, such as "CR2".
    degrees_of_freedom : float, default inf
        Infinite for the normal distribution.
    skewness : float, default 0
        The estimator's third cumulant over its cubed standard error.

    Examples
    --------
    >>> reference = ReferenceDistribution("CR2", degrees_of_freedom=8)
    >>> print(reference)
    CR2 standard error, t test with 8 df
    >>> [round(margin, 3) for margin in reference.compute_margins(0.975)]
    [-2.306, 2.306]
    """

    covariance_type: str
    degrees_of_freedom: float = math.inf
    skewness: float = 0.0

    def compute_critical_value(self, quantile_level: float) -> float:
        """Return the t distribution's quantile at `quantile_level`, ignoring the skewness.

        Parameters
        ----------
        quantile_level : float
            A probability, such as 0.975.

        Returns
        -------
        float
            The quantile.

        Examples
        --------
        >>> round(ReferenceDistribution("HC0").compute_critical_value(0.975), 2)
        1.96
        """
        from scipy import special

        return float(special.stdtrit(self.degrees_of_freedom, quantile_level))

    def compute_margins(self, quantile_level: float) -> tuple[float, float]:
        """Return the interval's ends minus the estimate, in standard errors.

        Parameters
        ----------
        quantile_level : float
            The level of the upper end: 0.975 for a 95% interval.

        Returns
        -------
        tuple of float
            The lower and the upper margin.

        Examples
        --------
        >>> lower, upper = ReferenceDistribution("HC2", skewness=0.3).compute_margins(0.975)
        >>> upper > -lower
        True
        """
        critical_value = self.compute_critical_value(quantile_level)
        margins = [
            _convert_to_margin(sign * critical_value, skewness)
            for sign in (-1, 1)
            for skewness in self._list_skewnesses()
        ]
        return min(margins), max(margins)

    def compute_p_value(self, t_statistic: float) -> float:
        """Return the two-sided p-value of (estimate - null value) / standard error.

        Parameters
        ----------
        t_statistic : float
            That ratio.

        Returns
        -------
        float
            The p-value.

        Examples
        --------
        >>> round(ReferenceDistribution("HC0").compute_p_value(1.96), 3)
        0.05
        """
        from scipy import special

        quantiles = [
            _convert_to_quantile(-t_statistic, skewness) for skewness in self._list_skewnesses()
        ]
        if min(quantiles) < 0 < max(quantiles):
            return 1.0
        return float(2 * special.stdtr(self.degrees_of_freedom, -min(map(abs, quantiles))))

    def _list_skewnesses(self) -> tuple[float, float]:
        return self.skewness, max(-_MAX_INWARD_SKEWNESS, min(self.skewness, _MAX_INWARD_SKEWNESS))

    def __str__(self) -> str:
        return describe_references([self])


def describe_references(references: Sequence[ReferenceDistribution]) -> str:
    """Name the variance estimator and the tests of some estimates, with their range of df."""
    degrees = [reference.degrees_of_freedom for reference in references]
    symmetric_test = "z test" if math.isinf(min(degrees)) else "t test"
    tests = {"score test" if reference.skewness else symmetric_test for reference in references}
    text = f"{references[0].covariance_type} standard error, {' or '.join(sorted(tests))}"
    if math.isinf(min(degrees)):
        return text
    limits = (f"{round(df, 1 if df < 100 else 0):,.10g}" for df in (min(degrees), max(degrees)))
    return f"{text} with {' to '.join(dict.fromkeys(limits))} df"


def _convert_to_margin(quantile: float, skewness: float) -> float:
    """Map a quantile of the t distribution to (null value - estimate) / standard error."""
    if not skewness:
        return quantile
    event_count = skewness**-2
    shape = event_count + 0.5
    cube_root = 1 - 1 / (9 * shape) + math.copysign(1, skewness) * quantile / (3 * shape**0.5)
    return skewness * (shape * cube_root**3 - event_count)


def _convert_to_quantile(margin: float, skewness: float) -> float:
    """Invert `_convert_to_margin`."""
    if not skewness:
        return margin
    event_count = skewness**-2
    shape = event_count + 0.5
    cube_root = math.cbrt((margin / skewness + event_count) / shape)
    return math.copysign(1, skewness) * (cube_root - 1 + 1 / (9 * shape)) * 3 * shape**0.5
