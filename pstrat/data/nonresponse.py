"""Numeric codes for nonresponse, such as -99 or 999, among a column's real values."""

import re

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammainc

from pstrat.data.columns import Column, format_label

#: Magnitudes that surveys reserve: 77, 88, 96 to 99, 666, 999.9, 9998 and so on.
_LONG_CODE = re.compile(r"(9+[4-9]|77+|88+|666+|99+0|9+\.9+)")
#: Positive single digits are reserved only on scales that end below them.
_SHORT_CODES = (7, 8, 9)
_MAX_CODE_COUNT = 5
#: Fewer rows than this cannot show where the real values end.
_MIN_ROW_COUNT = 20
#: An extreme value with this many rows, and over half the mode's, is a boundary and not a tail.
_BOUNDARY_ROW_COUNT = 10
#: Candidates that are more probable than this under the fitted tail are real values.
_MIN_TAIL_PROBABILITY = 1e-5


def check_nonresponse_codes(name: str, role: str, column: Column) -> list[str]:
    """Refuse a numeric column that appears to hold nonresponse codes.

    Returns
    -------
    list of str
        A note, in place of the error, for single-digit codes in a covariate. Those are often
        real categories, and the estimators do not require a covariate's spacing to be right.

    Raises
    ------
    ValueError
        If `find_nonresponse_codes` finds any other code.
    """
    codes = find_nonresponse_codes(column) if column.dtype.kind in "if" else []
    if not codes:
        return []
    is_code = np.isin(column, codes)
    listed_codes = _format_codes(codes)
    message = (
        f"The {role} {name!r} has the value(s) {listed_codes} in {is_code.sum():,} row(s), and "
        f"otherwise ranges from {np.nanmin(column[~is_code]):.10g} to "
        f"{np.nanmax(column[~is_code]):.10g}. If those are nonresponse codes, use "
        f"data[{name!r}].replace({listed_codes}, np.nan) and set missing=. If they are real "
        f"values, pass levels={{{name!r}: float}}."
    )
    if role == "covariate" and max(map(abs, codes)) < 10:
        return [f"{message} They are read as numbers."]
    raise ValueError(message)


def check_new_row_codes(name: str, column: Column, fitted_column: Column) -> None:
    """Refuse nonresponse codes in new rows of a numeric covariate.

    The rows are judged together with the fitted ones, so even one row can be checked. A value
    within the fitted range is real, and single digits are read as numbers, as in the fitted rows.
    """
    lower, upper = np.nanmin(fitted_column), np.nanmax(fitted_column)
    if not ((column < lower) | (column > upper)).any():
        return
    pooled_codes = find_nonresponse_codes(np.concatenate([fitted_column, column]))
    codes = [code for code in pooled_codes if not lower <= code <= upper]
    if max(map(abs, codes), default=0) < 10:
        return
    raise ValueError(
        f"In {np.isin(column, codes).sum():,} new row(s) the covariate {name!r} has the value(s) "
        f"{_format_codes(codes)}, but it ranges from {lower:.10g} to {upper:.10g} in the fitted "
        "data. If those are nonresponse codes, fill or drop those rows. If they are real values, "
        f"the data say nothing of them: use data[{name!r}].clip({lower:.10g}, {upper:.10g})."
    )


def check_target_weight_codes(name: str, weights: Column) -> None:
    """Refuse nonresponse codes in the survey weights of a target population."""
    if codes := find_nonresponse_codes(weights):
        raise ValueError(
            f"The target's weights {name!r} have the value(s) {_format_codes(codes)}, which are "
            "detached from the others. If those are nonresponse codes, drop those rows. If they "
            "are real, divide the weights by their mean: their scale does not matter."
        )


def _format_codes(codes: list[float]) -> str:
    return f"[{', '.join(map(format_label, codes))}]"


def find_nonresponse_codes(column: Column) -> list[float]:
    """The conventional codes at either end of the values that are detached from the others."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if counts.sum() < _MIN_ROW_COUNT:
        return []
    low_count = _count_code_candidates(values, is_upper=False)
    high_count = _count_code_candidates(values[::-1], is_upper=True)
    # The candidates at one end must not widen the range against which the other is tested.
    inner_stop = len(values) - high_count if values[-1] > 10 else len(values)
    if inner_stop - low_count < 2:
        inner_stop = len(values)
    start = next(
        (
            size
            for size in range(low_count, 0, -1)
            if _has_lower_codes(values[:inner_stop], counts[:inner_stop], size)
        ),
        0,
    )
    upper_size = next(
        (
            size
            for size in range(high_count, 0, -1)
            if _has_upper_codes(values[start:], counts[start:], size)
        ),
        0,
    )
    return [*values[:start].tolist(), *values[len(values) - upper_size :].tolist()]


def _count_code_candidates(values: NDArray, *, is_upper: bool) -> int:
    """How many of the leading values are conventional codes for that end of the range."""
    for index, value in enumerate(values[:_MAX_CODE_COUNT].tolist()):
        is_short = value in _SHORT_CODES if is_upper else value in range(-9, 0)
        # Seven digits undo the rounding of a code such as 99.9 to single precision.
        magnitude = format_label(abs(value)) if value % 1 == 0 else f"{abs(value):.7g}"
        if not (is_short or ((value > 0) == is_upper and _LONG_CODE.fullmatch(magnitude))):
            return index
    return min(len(values), _MAX_CODE_COUNT)


def _is_lower_tail(values: NDArray, counts: NDArray, size: int) -> bool:
    """Whether the first `size` of the sorted distinct values continue the others' lower tail.

    An exponential tail is fitted to the lowest 5% of the other rows, and at least 20. It gives the
    Poisson probability that the gap is empty and that the candidates have at least their rows.
    """
    real_values, real_counts = values[size:].astype(np.float64), counts[size:]
    if real_counts[0] >= _BOUNDARY_ROW_COUNT and 2 * real_counts[0] > real_counts.max():
        return False
    tail_size = np.searchsorted(real_counts.cumsum(), max(20, 0.05 * real_counts.sum())) + 1
    tail_values, tail_counts = real_values[:tail_size], real_counts[:tail_size]
    resolution = np.diff(real_values).min()
    threshold = tail_values[-1] + resolution / 2
    scale = np.average(threshold - tail_values, weights=tail_counts)

    def count_expected_rows(start: NDArray | float, stop: NDArray | float) -> float:
        masses = np.exp((stop - threshold) / scale) - np.exp((start - threshold) / scale)
        return float(tail_counts.sum() * max(masses.sum(), 0))

    starts, stops = values[:size] - resolution / 2, values[:size] + resolution / 2
    gap_probability = np.exp(-count_expected_rows(stops[-1], real_values[0] - resolution / 2))
    count_probability = gammainc(counts[:size].sum(), count_expected_rows(starts, stops))
    return bool(gap_probability * count_probability > _MIN_TAIL_PROBABILITY)


def _has_lower_codes(values: NDArray, counts: NDArray, size: int) -> bool:
    """Whether the first `size` of the sorted distinct values are negative codes."""
    real_values, code_rows = values[size:].astype(np.float64), counts[:size].sum()
    if len(real_values) < 2:
        return False
    code, minimum = values[size - 1], real_values[0]
    gap, real_range = minimum - code, np.ptp(real_values)
    if minimum < 0:
        return bool(code <= -9 and gap > (1 if code_rows > 1 else 2) * real_range)
    if code < -9:
        return True
    if _is_lower_tail(values, counts, size):
        return False
    spacing = np.diff(real_values[:4]).max()
    if gap > 2 * spacing or (code, minimum, spacing) == (-1, 1, 1):
        return bool(code_rows > 1 or gap > real_range)
    # Beside 0, a code shows as a spike, or as the only negative value of a long scale.
    is_spike = code_rows >= 10 + 3 * counts[size : size + 3].max()
    is_isolated = code_rows >= 5 and real_range > 1000 * gap
    return bool(len(real_values) >= 10 and (is_spike or is_isolated))


def _has_upper_codes(values: NDArray, counts: NDArray, size: int) -> bool:
    """Whether the last `size` of the sorted distinct values are positive codes."""
    real_values, real_counts = values[:-size].astype(np.float64), counts[:-size]
    if len(real_values) < 2:
        return False
    if _is_lower_tail(-values[::-1], counts[::-1], size):
        return False
    code, code_rows = values[-size], counts[-size:].sum()
    gap, real_range = code - real_values[-1], np.ptp(real_values)
    spacing = np.diff(real_values[len(real_values) // 2 - 1 :]).max()
    if code < 10:
        # A count's frequencies decay towards its maximum, whereas a rating scale ends abruptly.
        is_scale = real_values[0] in (0, 1) and (np.diff(real_values) == 1).all()
        required_rows = 10 if gap > 2 or code_rows >= 5 else 30
        is_abrupt = gap > 2 * real_range or real_counts[-1] >= required_rows
        return bool(is_scale and gap >= 2 and is_abrupt and code_rows < real_counts.sum() / 3)
    if gap < 3 * spacing:
        return False
    if code_rows < 3:
        return bool(gap > (3 if code_rows == 1 else 1) * real_range)
    return bool(gap > (0.25 if code_rows < 10 else 0.1) * real_range)
