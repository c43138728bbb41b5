"""The result of a linear instrumental-variable estimator."""

from dataclasses import dataclass
from typing import NamedTuple

from pstrat.comparators.late import RatioEstimate
from pstrat.data.linear import Array


class Overidentification(NamedTuple):
    """Hansen's J test that several instruments identify the same effect.

    Valid instruments can fail it if the effect is heterogeneous.

    Attributes
    ----------
    statistic : float
        The J statistic.
    df : int
        The degrees of freedom: the number of instrument columns minus 1.
    p_value : float
        The chi-squared p-value.
    """

    statistic: float
    df: int
    p_value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TslsEstimate(RatioEstimate):
    """The result of `ps.tsls` or `ps.estimate_iv`: a `RatioEstimate` with instrument diagnostics.

    Attributes
    ----------
    first_stage : FirstStage
        With one instrument, its coefficient. With several, the standard deviation of the
        treatment that they predict, with the standard error that reproduces their joint F, or
        the effective F if there are more than 30.
    effective_f : float
        The effective F statistic of Montiel Olea and Pflueger. Below 23.1, 2SLS may be biased.
    homoskedastic_f : float
        The first-stage F statistic for independent errors of equal variance.
    instrument_count : int
        The number of linearly independent instrument columns.
    overidentification : Overidentification or None
        With several instruments, Hansen's J `statistic`, its degrees of freedom `df`, and its
        `p_value`. None if its covariance is singular.
    influence : ndarray of shape (n_rows,)
        Each row's contribution to the estimation error.

    Examples
    --------
    >>> import pstrat as ps
    >>> study = ps.simulation.simulate("C", n=500, random_seed=1)
    >>> result = ps.tsls(study.data, **study.roles)
    >>> result.effective_f > 23.1, result.overidentification
    (True, None)
    """

    effective_f: float
    homoskedastic_f: float
    instrument_count: int
    overidentification: Overidentification | None
    influence: Array
    _is_robust: bool

    @property
    def uses_anderson_rubin(self) -> bool:
        """Whether `interval` and `p_value` are Anderson-Rubin's, for weak or many instruments."""
        return self._is_robust or super().uses_anderson_rubin
