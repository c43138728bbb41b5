"""The test that several estimates are all zero."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from pstrat.data.influence import Statistic
from pstrat.results.reference import ReferenceDistribution

#: With fewer denominator degrees of freedom, Hotelling's test has almost no power.
_MIN_RESIDUAL_DEGREES = 2.5


class JointTest(NamedTuple):
    """A Wald statistic, the number of independent estimates in it, and its p-value's method."""

    statistic: float
    df: int
    p_value: float
    method: str

    def __str__(self) -> str:
        statistic = f"statistic {self.statistic:.1f} on {self.df} df"
        return f"{statistic}, p = {self.p_value:.3g} ({self.method})"


def compute_joint_test(
    estimates: Sequence[tuple[Statistic, ReferenceDistribution]], cluster: np.ndarray | None
) -> JointTest:
    """Test by Hotelling's T-squared, with the smallest of the estimates' degrees of freedom.

    Where the estimates leave too few degrees of freedom, Bonferroni's bound is used instead.
    """
    if not estimates:
        return JointTest(np.nan, 0, np.nan, "none")
    values = np.array([statistic.value for statistic, _ in estimates])
    scores = np.array([statistic.sum_influence_by_unit(cluster) for statistic, _ in estimates])
    std_errors = np.linalg.norm(scores, axis=1)
    if (std_errors <= 1e-12 * np.abs(values)).any():
        return JointTest(np.inf, len(values), 0.0, "an exact difference")
    t_statistics, scores = values / std_errors, scores / std_errors[:, None]
    references = [reference for _, reference in estimates]
    p_values = np.array(
        list(map(ReferenceDistribution.compute_p_value, references, t_statistics, strict=True))
    )
    degrees = np.array([reference.degrees_of_freedom for reference in references])

    # A skewed estimate's variance is raised to that at which a t test gives its p-value.
    is_skewed = np.array([bool(reference.skewness) for reference in references])
    equivalent_t = -special.stdtrit(degrees, p_values.clip(1e-100) / 2)
    variance_ratios = np.maximum(t_statistics**2, 1) / np.maximum(equivalent_t**2, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(scores @ scores.T)
    basis = eigenvectors[:, eigenvalues > 1e-8]
    covariance = scores @ scores.T + np.diag(is_skewed * np.maximum(variance_ratios - 1, 0))
    components = t_statistics @ basis
    wald = float(components @ np.linalg.solve(basis.T @ covariance @ basis, components))

    rank, min_degrees = basis.shape[1], degrees.min()
    if np.isinf(min_degrees):
        return JointTest(wald, rank, float(special.chdtrc(rank, wald)), "chi-squared test")
    residual_degrees = min_degrees - rank + 1
    if residual_degrees < _MIN_RESIDUAL_DEGREES:
        p_value = min(len(values) * float(p_values.min()), 1.0)
        return JointTest(wald, rank, p_value, "Bonferroni's bound")
    f_statistic = wald * residual_degrees / (min_degrees * rank)
    p_value = float(special.fdtrc(rank, residual_degrees, f_statistic))
    return JointTest(wald, rank, p_value, "Hotelling's test")
