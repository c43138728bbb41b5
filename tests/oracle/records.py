"""One reported number beside its true value, and the criteria that it must meet."""

import math
from dataclasses import dataclass

#: The largest error, in standard errors.
MAX_Z_SCORE = 4.0
#: The largest ratio of a reported standard error to the plain reference estimator's. The reference
#: knows every nuisance probability, and its bootstrap standard error has a relative error of 7%.
MAX_WIDTH_RATIO = 2.5
NORMAL_QUANTILE = 1.959964
_ROUNDING_ERROR = 1e-9


@dataclass(frozen=True)
class Record:
    """An estimate with its 95% interval, and the oracle's value.

    Attributes:
        std_error, lower, upper: NaN if the output reports none.
        truth, truth_upper: The range of correct values; equal unless the estimand depends on how
            well the covariates are used, as a tightened bound does.
        resolution: An error that is not counted, for the quantiles of a discrete outcome.
        is_model_based: The docs promise no frequentist calibration, so the error is measured in
            the larger of the reported and the reference standard errors.
    """

    label: str
    estimate: float
    std_error: float
    lower: float
    upper: float
    truth: float
    truth_upper: float
    reference_std_error: float
    resolution: float = 0.0
    is_model_based: bool = False

    @property
    def z_score(self):
        if math.isnan(self.estimate):
            return math.nan
        error = self.estimate - min(max(self.estimate, self.truth), self.truth_upper)
        if abs(error) <= self.resolution + _ROUNDING_ERROR:
            return 0.0
        error -= math.copysign(self.resolution, error)
        scale = self.std_error
        if self.is_model_based and not scale > self.reference_std_error:
            scale = self.reference_std_error
        return error / scale if scale else math.copysign(math.inf, error)

    @property
    def is_covered(self):
        """None if the output has no interval."""
        if math.isnan(self.lower) and math.isnan(self.upper):
            return None
        lower, upper = self.lower - _ROUNDING_ERROR, self.upper + _ROUNDING_ERROR
        return bool(lower <= self.truth_upper and self.truth <= upper)

    @property
    def width_ratio(self):
        """NaN if either standard error is undefined."""
        reference = self.reference_std_error + self.resolution
        return (self.std_error + self.resolution) / reference if reference > 0 else math.nan

    def list_violations(self):
        violations = []
        if not abs(self.z_score) <= MAX_Z_SCORE:
            violations.append("error")
        if self.width_ratio > MAX_WIDTH_RATIO:
            violations.append("too wide")
        return violations

    def __str__(self):
        truth = f"{self.truth:.4g}"
        if self.truth_upper != self.truth:
            truth += f" to {self.truth_upper:.4g}"
        return (
            f"{self.label}: estimate {self.estimate:.4g} (std_error {self.std_error:.3g}), truth "
            f"{truth}, z {self.z_score:.1f}, reference std_error {self.reference_std_error:.3g}"
        )


def build_record(label, estimate, std_error, interval, expectation, truth_range=None, **options):
    """`interval` is None for the normal approximation."""
    if interval is None:
        interval = estimate - NORMAL_QUANTILE * std_error, estimate + NORMAL_QUANTILE * std_error
    truth_range = sorted(truth_range or [expectation.truth] * 2)
    numbers = estimate, std_error, *interval, *truth_range, expectation.reference_std_error
    return Record(label, *map(float, numbers), **options)


def read_row(label, row, expectation, **options):
    """From a table's row with the columns estimate, std_error, lower and upper."""
    interval = row["lower"], row["upper"]
    return build_record(label, row["estimate"], row["std_error"], interval, expectation, **options)


def read_estimate(label, result, expectation, **options):
    """From a `ps.Estimate`."""
    numbers = result.estimate, result.std_error, result.interval()
    return build_record(label, *numbers, expectation, **options)


def read_interval(label, estimate, lower, upper, expectation, **options):
    """Infer the standard error from the half of the interval on the side of the truth."""
    margin = upper - estimate if expectation.truth > estimate else estimate - lower
    return build_record(
        label, estimate, margin / NORMAL_QUANTILE, (lower, upper), expectation, **options
    )
