"""How large a trial with noncompliance must be, by Bansak's (2020) conservative bound.

For an effect size k, a share of compliers c and a share p assigned, the Wald estimate's variance
in units of the outcome's is at most

    (sqrt(1 - R2_outcome) + |k| sqrt(v (1 - R2_uptake)))^2 * design effect / (n p (1 - p) c^2)

Here v bounds the variance of uptake within an arm: (1 - c^2) / 4 for equal arms, else 1 / 4.
"""

import math
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import Any, TypedDict, Unpack

from pstrat.data.arguments import require_positive

_NORMAL = NormalDist()
#: Clusters added to a cluster trial, to compensate for its few degrees of freedom.
_EXTRA_CLUSTERS = 4


class PowerOptions(TypedDict, total=False):
    """The options of the three power calculations, documented in `sample_size`."""

    alpha: float
    assigned_share: float
    r2_outcome: float
    r2_uptake: float
    cluster_size: float
    icc: float


def _require_proportion(name: str, value: Any, *, allowed_endpoint: float | None = None) -> None:
    if not isinstance(value, Real) or not (0 < float(value) < 1 or value == allowed_endpoint):
        raise ValueError(f"{name} must lie between 0 and 1; got {value!r}.")


@dataclass(frozen=True)
class _TrialPlan:
    compliance: float
    alpha: float = 0.05
    assigned_share: float = 0.5
    r2_outcome: float = 0.0
    r2_uptake: float = 0.0
    cluster_size: float = 1.0
    icc: float = 0.0

    def __post_init__(self) -> None:
        _require_proportion("compliance", self.compliance, allowed_endpoint=1)
        for name in ("alpha", "assigned_share"):
            _require_proportion(name, getattr(self, name))
        for name in ("r2_outcome", "r2_uptake", "icc"):
            _require_proportion(name, getattr(self, name), allowed_endpoint=0)
        if not isinstance(self.cluster_size, Real) or self.cluster_size < 1:
            raise ValueError(f"cluster_size must be at least 1; got {self.cluster_size!r}.")
        if self.icc and self.cluster_size == 1:
            raise ValueError(
                f"icc={self.icc!r} needs cluster_size, the number of rows in a cluster, above 1."
            )

    @property
    def critical_value(self) -> float:
        return _NORMAL.inv_cdf(1 - self.alpha / 2)

    def compute_required_z_score(self, power: float) -> float:
        """Return the ratio of effect to standard error that gives `power`."""
        _require_proportion("power", power)
        if power <= self.alpha:
            raise ValueError(f"power must be above alpha, {self.alpha:g}; got {power!r}.")
        return self.critical_value + _NORMAL.inv_cdf(power)

    @property
    def std_error_terms(self) -> tuple[float, float]:
        """For n = 1, the standard error under no effect, and its slope in the effect size."""
        assigned_share, compliance = self.assigned_share, self.compliance
        uptake_variance = (
            (1 - compliance**2) / 4 if assigned_share == 0.5 or compliance == 1 else 1 / 4
        )
        # Covariates are assumed to explain none of the between-cluster variance.
        cluster_inflation = (self.cluster_size - 1) * self.icc
        scale = 1 / (compliance * math.sqrt(assigned_share * (1 - assigned_share)))
        null_std_error = math.sqrt(
            1 - self.r2_outcome + cluster_inflation + self.r2_outcome * self.icc
        )
        return scale * null_std_error, scale * math.sqrt(
            uptake_variance * (1 - self.r2_uptake + cluster_inflation)
        )

    @property
    def extra_row_count(self) -> float:
        return _EXTRA_CLUSTERS * self.cluster_size * (self.cluster_size > 1)

    def compute_sqrt_sample_size(self, n: float) -> float:
        require_positive("n", n)
        if n <= self.extra_row_count:
            raise ValueError(f"n must cover more than {_EXTRA_CLUSTERS} clusters; got {n!r} rows.")
        return math.sqrt(n - self.extra_row_count)


def _validate_effect_size(effect_size: float) -> float:
    require_positive(
        "The absolute value of effect_size",
        abs(effect_size) if isinstance(effect_size, Real) else effect_size,
    )
    return abs(effect_size)


def sample_size(
    *, effect_size: float, compliance: float, power: float = 0.8, **options: Unpack[PowerOptions]
) -> float:
    """Compute the sample size that gives at least the requested power for the LATE.

    Parameters
    ----------
    effect_size : float
        The LATE, in within-arm standard deviations of the outcome.
    compliance : float
        The share of compliers, in (0, 1].
    power : float, default 0.8
        The probability of a significant result.
    **options
        Any of the following floats.

        - `alpha` (default 0.05): the significance level of the two-sided test.
        - `assigned_share` (default 0.5): the proportion of rows in the encouraged arm.
        - `r2_outcome`, `r2_uptake` (default 0): the proportion of the within-arm variance of
          the outcome, and of uptake, that covariates explain.
        - `cluster_size` (default 1): the rows per cluster, if whole clusters are assigned.
        - `icc` (default 0): the intraclass correlation of both the outcome and uptake.

    Returns
    -------
    float
        The number of rows in both arms together. Round it up.

    Raises
    ------
    ValueError
        If an argument is out of range, or `icc` is given without `cluster_size`.

    Examples
    --------
    >>> import pstrat as ps
    >>> round(ps.sample_size(effect_size=0.4, compliance=0.6), 1)
    733.4
    """
    trial, magnitude = _TrialPlan(compliance, **options), _validate_effect_size(effect_size)
    null_std_error, std_error_slope = trial.std_error_terms
    return (
        trial.compute_required_z_score(power) * (null_std_error / magnitude + std_error_slope)
    ) ** 2 + trial.extra_row_count


def power(
    *, n: float, effect_size: float, compliance: float, **options: Unpack[PowerOptions]
) -> float:
    """Compute a lower bound on the power of the test of the LATE.

    Parameters
    ----------
    n : float
        The number of rows in both arms together.
    effect_size : float
        The LATE, in within-arm standard deviations of the outcome.
    compliance : float
        The share of compliers, in (0, 1].
    **options
        `alpha`, `assigned_share`, `r2_outcome`, `r2_uptake`, `cluster_size` and `icc`, as in
        `sample_size`.

    Returns
    -------
    float
        The minimum probability of a significant result.

    Raises
    ------
    ValueError
        If an argument is out of range, or `n` covers 4 clusters or fewer.

    Examples
    --------
    >>> import pstrat as ps
    >>> round(ps.power(n=734, effect_size=0.4, compliance=0.6), 2)
    0.8
    """
    trial, magnitude = _TrialPlan(compliance, **options), _validate_effect_size(effect_size)
    null_std_error, std_error_slope = trial.std_error_terms
    return _NORMAL.cdf(
        trial.compute_sqrt_sample_size(n) / (null_std_error / magnitude + std_error_slope)
        - trial.critical_value
    )


def detectable_effect(
    *, n: float, compliance: float, power: float = 0.8, **options: Unpack[PowerOptions]
) -> float:
    """Compute the minimum detectable LATE for a sample size and power.

    Parameters
    ----------
    n : float
        The number of rows in both arms together.
    compliance : float
        The share of compliers, in (0, 1].
    power : float, default 0.8
        The probability of a significant result.
    **options
        `alpha`, `assigned_share`, `r2_outcome`, `r2_uptake`, `cluster_size` and `icc`, as in
        `sample_size`.

    Returns
    -------
    float
        The effect size, in within-arm standard deviations of the outcome.

    Raises
    ------
    ValueError
        If an argument is out of range, or no effect size is guaranteed to reach `power`.

    Examples
    --------
    >>> import pstrat as ps
    >>> round(ps.detectable_effect(n=734, compliance=0.6), 2)
    0.4
    """
    trial = _TrialPlan(compliance, **options)
    null_std_error, std_error_slope = trial.std_error_terms
    margin = (
        trial.compute_sqrt_sample_size(n) / trial.compute_required_z_score(power) - std_error_slope
    )
    if margin <= 0:
        raise ValueError(
            f"With {n:,g} rows and compliance {compliance:g}, the instrument is too weak to "
            f"guarantee power={power:g} for any effect. Raise n or compliance."
        )
    return null_std_error / margin
