"""The LATE as a ratio: its first stage, and weak-instrument-robust inference."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from numpy.typing import NDArray

from pstrat.comparators.guards import build_interval_notes
from pstrat.data.influence import Statistic
from pstrat.data.roles import has_full_compliance
from pstrat.data.study import Study
from pstrat.results.estimate import Estimate, compute_tail_probabilities
from pstrat.results.reference import ReferenceDistribution

WEAK_INSTRUMENT_F = 10
#: Montiel Olea and Pflueger's 5% critical value for a bias of 10% of the worst case. It is exact
#: for one instrument and an upper bound for several.
MIN_EFFECTIVE_F = 23.1
#: The t test's tails differ by an amount that grows with |correlation| / sqrt(F). Switching to it
#: on F alone would combine its larger tail with Anderson-Rubin's other, for a size of 9%.
_MAX_TAIL_ASYMMETRY = 0.05
_NORMAL_REFERENCE = ReferenceDistribution("unspecified")
# A share of compliers, or its standard error, below this is rounding error.
ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class FirstStage:
    """The instrument's effect on uptake, which is the share of compliers.

    Attributes
    ----------
    estimate, std_error : float
        The effect and its robust standard error.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> round(ps.wald(ps.datasets.vitamin_a(), **roles).first_stage.estimate, 2)
    0.8
    """

    estimate: float
    std_error: float

    @classmethod
    def from_statistic(cls, uptake: Statistic, cluster: NDArray | None) -> FirstStage:
        """Summarise the instrument's effect on uptake, with errors clustered by `cluster`."""
        return cls(uptake.value, uptake.compute_std_error(cluster))

    @property
    def f_statistic(self) -> float:
        """The squared robust t statistic; infinite under perfect compliance."""
        if abs(self.estimate) < ROUNDING_TOLERANCE:
            return 0.0
        return (
            math.inf
            if self.std_error < ROUNDING_TOLERANCE
            else (self.estimate / self.std_error) ** 2
        )


@dataclass(frozen=True, repr=False)
class ConfidenceSet:
    """A union of intervals, possibly none. `value in confidence_set` tests membership.

    Attributes
    ----------
    intervals : tuple of (float, float)
        The lower and upper limit of each interval. Limits may be infinite.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> confidence_set = ps.wald(ps.datasets.vitamin_a(), **roles).anderson_rubin()
    >>> confidence_set.bounded, 0 in confidence_set
    (True, False)
    """

    intervals: tuple[tuple[float, float], ...]

    @classmethod
    def from_segments(cls, segments: Iterable[tuple[float, float]]) -> Self:
        """Join sorted segments wherever one ends at the start of the next."""
        intervals: list[tuple[float, float]] = []
        for lower, upper in segments:
            is_adjacent = bool(intervals) and intervals[-1][1] == lower
            intervals.append((intervals.pop()[0] if is_adjacent else lower, upper))
        return cls(tuple(intervals))

    @property
    def bounded(self) -> bool:
        """Whether every limit is finite."""
        return all(math.isfinite(end) for interval in self.intervals for end in interval)

    def __contains__(self, value: float) -> bool:
        return any(lower <= value <= upper for lower, upper in self.intervals)

    def __repr__(self) -> str:
        return self.format_limits("{:.4g}".format)

    def format_limits(self, format_limit: Callable[[float], str]) -> str:
        """Return the set as text, with each limit formatted by `format_limit`."""
        text = " or ".join(f"[{format_limit(a)}, {format_limit(b)}]" for a, b in self.intervals)
        return text.replace("[-inf", "(-inf").replace("inf]", "inf)") or "empty"


class AndersonRubinTest(Protocol):
    """A test that the instruments have no effect on outcome - t * treatment, for any effect t."""

    def compute_p_value(self, value: float) -> float:
        """Return the p-value of the hypothesis that the effect is `value`."""

    def compute_confidence_set(self, ci_prob: float) -> ConfidenceSet:
        """Return the effects that are not rejected."""


@dataclass(frozen=True)
class RatioStatistics:
    """The sufficient statistics of the Anderson-Rubin test for a ratio N / D.

    Attributes
    ----------
    estimate, std_error : float
        N / D and its delta-method standard error.
    first_stage : FirstStage
        The denominator D.
    correlation : float
        The correlation between the estimation errors of N / D and of D.
    reference : ReferenceDistribution
        The distribution of the test statistic; by default the normal.
    """

    estimate: float
    std_error: float
    first_stage: FirstStage
    correlation: float
    reference: ReferenceDistribution = _NORMAL_REFERENCE

    @classmethod
    def from_effects(
        cls, effect: Statistic, uptake: Statistic, cluster: NDArray | None
    ) -> RatioStatistics:
        """Build the statistics from the instrument's effects on the outcome and on uptake."""
        late = compute_late(effect, uptake)
        first_stage = FirstStage.from_statistic(uptake, cluster)
        std_error = late.compute_std_error(cluster)
        std_error_product = std_error * first_stage.std_error
        covariance = float(
            late.sum_influence_by_unit(cluster) @ uptake.sum_influence_by_unit(cluster)
        )
        return cls(
            late.value,
            std_error,
            first_stage,
            covariance / std_error_product if std_error_product else 0.0,
        )

    @property
    def has_unequal_tails(self) -> bool:
        """Whether the t test of N / D rejects more than about 3.8% of the time in one tail."""
        return self.correlation**2 > _MAX_TAIL_ASYMMETRY**2 * self.first_stage.f_statistic

    def compute_p_value(self, value: float) -> float:
        """Return the p-value of the hypothesis that N - `value` * D has mean zero."""
        difference = value - self.estimate
        shift = difference * self.first_stage.std_error / self.first_stage.estimate
        variance = self.std_error**2 - 2 * self.correlation * self.std_error * shift + shift**2
        if variance <= 0:
            return float(not difference)
        return self.reference.compute_p_value(-difference / math.sqrt(variance))

    def compute_confidence_set(self, ci_prob: float) -> ConfidenceSet:
        """Return the set of all t with (N - t D)^2 <= z^2 Var(N - t D)."""
        # A skewed reference has one critical value z below the estimate and another above it.
        below, above = self.reference.compute_margins(compute_tail_probabilities(ci_prob)[1])
        segments = [
            (lower, min(upper, 0)) for lower, upper in self._invert_test(-below) if lower < 0
        ]
        segments += [
            (max(lower, 0), upper) for lower, upper in self._invert_test(above) if upper > 0
        ]

        def convert_units(u: float) -> float:
            return self.estimate + u * self.std_error if math.isfinite(u) else u

        return ConfidenceSet.from_segments(
            (convert_units(lower), convert_units(upper)) for lower, upper in segments
        )

    def _invert_test(self, z: float) -> list[tuple[float, float]]:
        """Return the accepted intervals of u = (t - estimate) / std_error, for critical value z."""
        # In u the test is a u^2 + 2 b u <= z^2, which is free of units.
        relative_error = self.first_stage.std_error / self.first_stage.estimate
        a, b = 1 - (z * relative_error) ** 2, z**2 * self.correlation * relative_error
        discriminant = b**2 + a * z**2
        if discriminant <= 0 or a == 0:
            return [(-math.inf, math.inf)]
        lower, upper = sorted((sign * math.sqrt(discriminant) - b) / a for sign in (-1, 1))
        return [(lower, upper)] if a > 0 else [(-math.inf, lower), (upper, math.inf)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RatioEstimate(Estimate):
    """An `Estimate` of the LATE as the ratio of the instrument's effects on outcome and uptake.

    Attributes
    ----------
    first_stage : FirstStage
        The denominator's `estimate` and `std_error`.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> ps.wald(ps.datasets.vitamin_a(), **roles).first_stage_f > 10
    True
    """

    first_stage: FirstStage
    ratio: AndersonRubinTest

    @property
    def first_stage_f(self) -> float:
        """The robust first-stage F statistic. A value below 10 indicates a weak instrument."""
        return self.first_stage.f_statistic

    @property
    def uses_anderson_rubin(self) -> bool:
        """Whether `interval` and `p_value` are Anderson-Rubin's, as a t test is unreliable."""
        # The classical standard errors, HC0 and CR0, keep the classical interval.
        is_classical = self.reference is None or self.reference.covariance_type.endswith("0")
        if is_classical or not isinstance(self.ratio, RatioStatistics):
            return False
        return self.first_stage_f < MIN_EFFECTIVE_F or self.ratio.has_unequal_tails

    @property
    def _test(self) -> AndersonRubinTest:
        if isinstance(self.ratio, RatioStatistics) and self.reference is not None:
            return replace(self.ratio, reference=self.reference)
        return self.ratio

    @property
    def p_value(self) -> float | None:
        """The two-sided p-value for an effect of zero."""
        return self._test.compute_p_value(0) if self.uses_anderson_rubin else super().p_value

    def interval(self, ci_prob: float = 0.95) -> tuple[float, float]:
        """Compute the confidence interval.

        With `uses_anderson_rubin`, it is the smallest that holds the Anderson-Rubin set.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The confidence level.

        Returns
        -------
        lower, upper : float
            The endpoints, which may be infinite if the instrument is weak.

        Raises
        ------
        ValueError
            If `ci_prob` is not strictly between 0 and 1.

        Examples
        --------
        >>> import pstrat as ps
        >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
        >>> lower, upper = ps.wald(ps.datasets.vitamin_a(), **roles).interval()
        >>> 0 < lower < 0.0032 < upper
        True
        """
        if self.uses_anderson_rubin and (intervals := self.anderson_rubin(ci_prob).intervals):
            return intervals[0][0], intervals[-1][1]
        return super().interval(ci_prob)

    def anderson_rubin(self, ci_prob: float = 0.95) -> ConfidenceSet:
        """Compute the Anderson-Rubin confidence set, which is valid with a weak instrument.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The confidence level.

        Returns
        -------
        ConfidenceSet
            With one instrument its `intervals` are one interval, two rays or the real line. With
            several it is empty if they disagree about the effect.

        Raises
        ------
        ValueError
            If `ci_prob` is not between 0 and 1.

        Examples
        --------
        >>> import pstrat as ps
        >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
        >>> 0 in ps.wald(ps.datasets.vitamin_a(), **roles).anderson_rubin(ci_prob=0.9)
        False
        """
        return self._test.compute_confidence_set(ci_prob)

    def __repr__(self) -> str:
        if not self.uses_anderson_rubin:
            return super().__repr__()
        summary = (
            f"{self.estimand} ({self.method}): {self.estimate:.4g}, std. error "
            f"{self.std_error:.4g}, 95% interval {self.anderson_rubin()}, n = {self.n_obs:,}"
        )
        method_line = "Inference: Anderson-Rubin test, which is valid with weak instruments."
        return "\n".join([summary, method_line, *self.notes])


def compute_late(effect: Statistic, uptake: Statistic) -> Statistic:
    """Divide `effect` by the first stage `uptake`, which must not be zero."""
    require_first_stage(uptake.value)
    return effect / uptake


def require_first_stage(first_stage: float) -> None:
    """Raise ValueError if the instrument's effect on uptake is zero."""
    if abs(first_stage) < ROUNDING_TOLERANCE:
        raise ValueError(
            "The instrument has no effect on the treatment, so there are no compliers and "
            "no LATE. Check the two columns, and that no covariate is a copy of the treatment."
        )


def build_late_notes(study: Study, late: Statistic, first_stage: FirstStage) -> tuple[str, ...]:
    """Return the interval notes, preceded by a warning of a weak or negative first stage."""
    notes = build_interval_notes(study, late)
    if first_stage.f_statistic < WEAK_INSTRUMENT_F:
        weak_instrument_note = (
            f"The instrument is weak (first-stage F = {first_stage.f_statistic:.3g}, below "
            f"{WEAK_INSTRUMENT_F}), so a t interval is unreliable. "
            "Use .anderson_rubin() of ps.wald, ps.tsls or ps.dml."
        )
        return (weak_instrument_note, *notes)
    if first_stage.estimate < 0 and study.n_arms == 2:
        return ("Once adjusted, the instrument lowers uptake: check how it is coded.", *notes)
    return notes


def get_estimand_name(study: Study) -> str:
    """Return the label of the instrumental-variable estimand of `study`."""
    if has_full_compliance(study.roles):
        return "Treatment effect"
    return "Average causal response" if study.has_dose else "LATE"
