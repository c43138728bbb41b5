"""Arithmetic that runs unchanged on NumPy arrays, PyTensor tensors and kernel expressions.

Functions take `xp`, the array namespace of their arguments: `NUMPY`, `pytensor.tensor`, or
`pstrat.kernels.expressions`. The formulas are stable in single precision, which the kernels use.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np


def _wrap_scipy_function(name: str) -> Any:
    """Return a function of `scipy.special` that imports SciPy on its first call."""

    def call_function(*arguments: Any) -> Any:
        from scipy import special

        return getattr(special, name)(*arguments)

    return call_function


NUMPY = SimpleNamespace(
    # As in the kernels, an exponential is capped so that a product of two stays finite.
    exp=lambda x: np.exp(np.minimum(x, 300.0 if np.result_type(x) == np.float64 else 40.0)),
    log=lambda x: np.log(np.maximum(x, np.finfo(np.result_type(x, 1.0)).tiny)),
    **{name: getattr(np, name) for name in ("sqrt", "abs", "maximum", "minimum", "where")},
    eq=np.equal,
    # These are for means, which no kernel computes.
    **{name: _wrap_scipy_function(name) for name in ("gammaln", "gammainc")},
)

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def where(condition: Any, if_true: Any, if_false: Any, xp: Any) -> Any:
    """Return `xp.where(...)`, or one branch directly if `condition` is a Python bool."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return xp.where(condition, if_true, if_false)


def compare_equal(code: Any, value: int, xp: Any) -> Any:
    return code == value if isinstance(code, int) else xp.eq(code, value)


def select_by_code(code: Any, options: Sequence[Any], xp: Any) -> Any:
    """Return `options[code]` for each row."""
    if isinstance(code, int):
        return options[code]
    selected = options[0]
    for k, option in enumerate(options):
        if option is not options[0]:
            selected = xp.where(xp.eq(code, k), option, selected)
    return selected


def evaluate_polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Evaluate a polynomial by Horner's rule. `coefficients` start at the highest power."""
    value: Any = float(coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + float(coefficient)
    return value


def _fit_normal_tail() -> np.ndarray:
    """Fit P in Phi(-a) = t exp(P(2t - 1) - a^2 / 2), where t = 1 / (1 + a / 3) and a >= 0."""
    t = 0.54 + 0.46 * np.cos(np.linspace(0, np.pi, 200))
    a = 3 / t - 3
    tail = np.array([math.erfc(x / math.sqrt(2)) / 2 for x in a])
    return np.polyfit(2 * t - 1, np.log(tail / t) + a**2 / 2, 10)


_TAIL_COEFFICIENTS = _fit_normal_tail().tolist()


def compute_normal_log_survival(z: Any, xp: Any) -> Any:
    """Return log P(Z > z) for a standard normal Z, to seven digits."""
    t = 1 / (1 + xp.abs(z) / 3)
    log_smaller_tail = xp.log(t) + evaluate_polynomial(_TAIL_COEFFICIENTS, 2 * t - 1) - z * z / 2
    return xp.where(z > 0, log_smaller_tail, xp.log(1 - xp.exp(log_smaller_tail)))


def compute_log_gamma_remainder(x: Any, xp: Any) -> Any:
    """Return log Gamma(x) - (x log x - x), without cancellation at large `x`."""
    # Stirling's series needs an argument above 4, so a smaller one is shifted by 4.
    clipped = xp.minimum(x, 4.0)
    shifted = xp.where(x > 4, x, clipped + 4)
    inverse = 1 / shifted
    series = inverse * evaluate_polynomial([1 / 1260, -1 / 360, 1 / 12], inverse * inverse)
    shift_term = (clipped + 4) * xp.log(clipped + 4) - clipped * xp.log(clipped) - 4
    log_rising_factorial = xp.log(clipped * (clipped + 1) * (clipped + 2) * (clipped + 3))
    return (
        LOG_ROOT_TWO_PI
        - xp.log(shifted) / 2
        + series
        + xp.where(x > 4, 0.0, shift_term - log_rising_factorial)
    )
