"""The rows over which an estimand averages, and the weights with which they do."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pstrat.data.study import Study
from pstrat.inference.config import CONFIG
from pstrat.inference.covariance import SamplingDistribution, SamplingUnits


@dataclass(frozen=True, eq=False)
class Population:
    """Groups of rows that the covariates define. By default there is one group of all rows.

    Attributes
    ----------
    group_codes : ndarray of shape (n_rows,) or None
        Each row's group, or -1 for a row that is in none.
    importance_weights : ndarray of shape (n_rows,) or None
        A function of the covariates that multiplies the sampling weights.
    extra_row_count : int
        Further rows at which the estimand evaluates the same draws, for the work budget.
    """

    group_codes: np.ndarray | None = None
    importance_weights: np.ndarray | None = None
    extra_row_count: int = 0

    @property
    def covers_all_rows(self) -> bool:
        """Whether the groups partition the study's own population."""
        is_complete = self.group_codes is None or self.group_codes.min() >= 0
        return is_complete and self.importance_weights is None

    @property
    def is_whole_study(self) -> bool:
        return self.covers_all_rows and (self.group_codes is None or not self.group_codes.any())

    def get_group_codes(self, row_count: int) -> np.ndarray:
        return np.zeros(row_count, np.intp) if self.group_codes is None else self.group_codes

    def compute_row_weights(self, study: Study) -> np.ndarray:
        """Return each row's weight in its group. Each group's weights sum to 1."""
        codes = self.get_group_codes(study.n_obs)
        weights = study.weights * (codes >= 0)
        if self.importance_weights is not None:
            weights = weights * self.importance_weights
        return weights / np.bincount(codes.clip(0), weights)[codes]


WHOLE_STUDY = Population()


def build_averaging_matrix(
    weights: np.ndarray, indices: tuple[np.ndarray, np.ndarray], shape: Any = None
) -> Any:
    """Return a sparse matrix, or a dense one if it has so few rows that its products are faster."""
    matrix = sparse.csr_array((weights, indices), shape)
    return matrix.toarray() if matrix.shape[0] <= CONFIG.max_dense_averages else matrix


class ScoreSums(NamedTuple):
    """The weighted sums of a moment's scores. Each has a leading axis of draws.

    Attributes
    ----------
    plug_in, correction : ndarray of shape (n_draws, n_groups)
    arm_corrections : ndarray of shape (n_draws, n_groups * n_arms)
    """

    plug_in: np.ndarray
    correction: np.ndarray
    arm_corrections: np.ndarray


@dataclass(frozen=True, eq=False)
class WeightedSample:
    """A population's rows with their weights and independent units. Arrays have shape (n_rows,).

    Attributes
    ----------
    population_weights : ndarray
        They sum to 1 within each group.
    arm_weights : ndarray
        They sum to 1 within each arm of each group, or are 0 if the arm has no usable weight.
    unit_codes : ndarray or None
        The study's independent units, or None if those are the rows.
    """

    study: Study
    group_codes: np.ndarray
    population_weights: np.ndarray
    arm_weights: np.ndarray
    unit_codes: np.ndarray | None

    @cached_property
    def group_count(self) -> int:
        return int(self.group_codes.max()) + 1

    @cached_property
    def group_shares(self) -> np.ndarray:
        """Each group's share of the study's weight."""
        weights = self.study.weights * (self.group_codes >= 0)
        return np.bincount(self.group_codes.clip(0), weights) / self.study.weights.sum()

    @cached_property
    def _group_arm_codes(self) -> np.ndarray:
        return self.group_codes.clip(0) * self.study.n_arms + self.study.arm

    @cached_property
    def _unit_selection(self) -> tuple[SamplingUnits, np.ndarray]:
        """The units, and which groups are conditional on their few clusters or blocks.

        The variance between a handful of units cannot be estimated. Such a group's effect is that
        of those very units, and its error is measured over the next smaller ones: the clusters
        within a block, and then the rows, unless clusters were assigned whole.
        """
        study, codes = self.study, self.unit_codes
        units, is_conditional = (
            SamplingUnits(self.group_codes, codes),
            np.zeros(self.group_count, bool),
        )
        smaller_units = [] if study.cluster is None else [study.cluster]
        smaller_units += [] if study.assigned_by_cluster else [np.arange(study.n_obs)]
        for smaller_codes in smaller_units:
            has_few = units.count_units(self.group_codes >= 0) < CONFIG.min_group_units
            if codes is None or not has_few.any():
                break
            codes = np.where(has_few[self.group_codes], codes.max() + 1 + smaller_codes, codes)
            units, is_conditional = SamplingUnits(self.group_codes, codes), is_conditional | has_few
        return units, is_conditional

    @property
    def units(self) -> SamplingUnits:
        return self._unit_selection[0]

    @property
    def is_conditional_on_units(self) -> np.ndarray:
        return self._unit_selection[1]

    @cached_property
    def has_variance_estimate(self) -> np.ndarray:
        """By group: false if one cluster, assigned whole, makes up an arm."""
        if not self.study.assigned_by_cluster:
            return np.ones(self.group_count, bool)
        counts = [self.units.count_units(self.study.arm == a) for a in range(self.study.n_arms)]
        return ~np.any(np.equal(counts, 1), axis=0)

    @cached_property
    def degrees_of_freedom(self) -> np.ndarray:
        return self.units.compute_degrees_of_freedom(self.arm_weights)

    @cached_property
    def typical_arm_weights(self) -> np.ndarray:
        """One over the effective number of rows, of shape (n_groups, n_arms)."""
        return (self._arm_matrix**2).sum(axis=1).reshape(self.group_count, -1)

    @cached_property
    def _population_matrix(self) -> Any:
        indices = self.group_codes.clip(0), np.arange(self.study.n_obs)
        return build_averaging_matrix(self.population_weights, indices)

    @cached_property
    def _arm_matrix(self) -> Any:
        indices = self._group_arm_codes, np.arange(self.study.n_obs)
        shape = self.group_count * self.study.n_arms, self.study.n_obs
        return build_averaging_matrix(self.arm_weights, indices, shape)

    @cached_property
    def _influence_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The population and arm weights, times their leverage corrections."""
        arm_weights = np.zeros(self.study.n_obs)
        for arm in range(self.study.n_arms):
            weights = self.arm_weights * (self.study.arm == arm)
            arm_weights += weights * self.units.compute_leverage_factors(weights)
        factors = self.units.compute_leverage_factors(self.population_weights)
        return self.population_weights * factors, arm_weights

    def average_by_group(self, values: np.ndarray) -> np.ndarray:
        """Average `values` of shape (n, n_rows) to shape (n, n_groups)."""
        return (self._population_matrix @ values.T).T

    def sum_scores(self, plug_in: np.ndarray, residuals: np.ndarray) -> ScoreSums:
        """Sum scores of shape (n_draws, n_rows)."""
        arm_corrections = (self._arm_matrix @ residuals.T).T
        correction = arm_corrections.reshape(len(residuals), self.group_count, -1).sum(axis=-1)
        return ScoreSums(self.average_by_group(plug_in), correction, arm_corrections)

    def compute_covariate_influence(self, values: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Return the influence of each row's covariates on `means`, the groups' average values."""
        return self._influence_weights[0] * (values - means.take(self.group_codes, axis=-1))

    def compute_residual_influence(self, residuals: np.ndarray, sums: ScoreSums) -> np.ndarray:
        arm_means = sums.arm_corrections.take(self._group_arm_codes, axis=-1)
        return self._influence_weights[1] * (residuals - arm_means)

    def compute_influence(
        self, plug_in: np.ndarray, residuals: np.ndarray, sums: ScoreSums
    ) -> np.ndarray:
        """Return each row's influence on the one-step estimate, of shape (n_draws, n_rows)."""
        covariate_influence = self.compute_covariate_influence(plug_in, sums.plug_in)
        return covariate_influence + self.compute_residual_influence(residuals, sums)

    def estimate_distribution(self, influence: np.ndarray) -> SamplingDistribution:
        """Estimate the errors' distribution from `influence` (n_moments, n_components, n_rows)."""
        return self.units.estimate_distribution(influence, self.degrees_of_freedom)
