"""Simulation experiments on the theory of doubly robust estimation."""

from pstrat.simulation.theory_bias import Bias, Truth, aipw_bias
from pstrat.simulation.theory_curves import Histogram, learning_curve, quadratic
from pstrat.simulation.theory_studies import rate_study, two_by_two

__all__ = [
    "Bias",
    "Histogram",
    "Truth",
    "aipw_bias",
    "learning_curve",
    "quadratic",
    "rate_study",
    "two_by_two",
]
