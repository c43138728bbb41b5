"""Each arm's uptake of each treatment, adjusted for the blocks and covariates."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from pstrat.data.influence import sum_by_unit
from pstrat.data.linear import Array, Projection
from pstrat.data.study import Study


@dataclass(frozen=True, eq=False)
class UptakeRates:
    """Regressions of each treatment's indicator on the arms, blocks and covariates.

    Attributes
    ----------
    rates : ndarray of shape (n_arms, n_treatments)
        The adjusted share of each arm that takes each treatment.
    differences, std_errors : ndarray of shape (n_arms, n_arms, n_treatments)
        The second arm's rate less the first's, and its robust standard error. Each uses the rows
        of its two arms alone: a regression on all arms lets a third arm's heterogeneous uptake
        contaminate the difference (Goldsmith-Pinkham, Hull and Kolesar 2024).
    """

    rates: Array
    differences: Array
    std_errors: Array

    @classmethod
    def from_study(cls, study: Study) -> UptakeRates:
        """Estimate the rates of a study whose arms and treatments are codes."""
        arm_count, treatment_count = study.n_arms, study.uptake.max() + 1
        differences, std_errors = np.zeros((2, arm_count, arm_count, treatment_count))
        for first, second in combinations(range(arm_count), 2):
            difference, std_error = _compare_arms(study, first, second)
            differences[first, second], differences[second, first] = difference, -difference
            std_errors[first, second] = std_errors[second, first] = std_error
        # A robust error is 0 where uptake is constant, so the share of one row is its minimum.
        resolution = 1 / np.bincount(study.arm)
        std_errors = np.maximum(std_errors, np.maximum.outer(resolution, resolution)[..., None])
        return cls(estimate_uptake_rates(study), differences, std_errors)

    def compute_z_scores(self, reference_arm: int) -> Array:
        """Each rate less `reference_arm`'s, in standard errors: shape (n_arms, n_treatments)."""
        return self.differences[reference_arm] / self.std_errors[reference_arm]

    def compute_fallback_rates(self) -> Array:
        """Each treatment's summed rate outside the arm that takes it most: shape (n_treatments,).

        It is highest for the treatment that people take when they decline an offer.
        """
        return self.rates.sum(axis=0) - self.rates.max(axis=0)

    def estimate_control_arm(self) -> int:
        """The arm with the highest rate of the fallback treatment."""
        return int(self.rates[:, self.compute_fallback_rates().argmax()].argmax())


def estimate_uptake_rates(study: Study) -> Array:
    """Return the regression-adjusted rates, of shape (n_arms, n_treatments)."""
    weights, indicators = study.weights, np.eye(study.n_arms)[study.arm]
    regressors = study.projection.compute_residuals(indicators)
    weighted = regressors * weights[:, None]
    # The indicators sum to 1, so only differences between coefficients are identified.
    solver = weighted @ np.linalg.pinv(weighted.T @ regressors, rtol=1e-10, hermitian=True)
    slopes = np.array([np.bincount(study.uptake, column) for column in solver.T])
    arm_shares = weights @ indicators / weights.sum()
    return np.bincount(study.uptake, weights) / weights.sum() + slopes - arm_shares @ slopes


def _compare_arms(study: Study, first_arm: int, second_arm: int) -> tuple[Array, Array]:
    """Return two arms' difference in each treatment's rate, and its standard error."""
    is_selected = np.isin(study.arm, [first_arm, second_arm])
    uptake, weights = study.uptake[is_selected], study.weights[is_selected]
    groupings = [grouping.select_rows(is_selected) for grouping in study.groupings]
    projection = Projection.from_covariates(study.covariates[is_selected], groupings, weights)
    regressor = projection.compute_residuals(1.0 * (study.arm[is_selected] == second_arm))
    differences, std_errors = np.zeros((2, study.uptake.max() + 1))
    if np.abs(regressor).max() < 1e-8:  # The arms share no block, so they cannot be compared.
        return differences, std_errors
    solver = weights * regressor / (weights @ regressor**2)
    for treatment in np.unique(uptake):
        response = projection.compute_residuals(1.0 * (uptake == treatment))
        differences[treatment] = solver @ response
        influence = solver * (response - differences[treatment] * regressor)
        variance = influence @ influence
        if study.cluster is not None:
            cluster_sums = sum_by_unit(influence, study.cluster[is_selected])
            variance = max(variance, cluster_sums @ cluster_sums)
        std_errors[treatment] = np.sqrt(variance)
    return differences, std_errors
