"""The weights with which each arm's rows represent a population.

They start as inverse propensity scores, and are adjusted in three steps.

1. Where an arm is rare, every arm's weights are tapered equally, so that a few rows cannot
   dominate. The model alone estimates the part that the taper removes.
2. Within each block or level, the arms get the same total.
3. Each arm's weights are calibrated to the population's covariate means, so the model's shrinkage
   of a slope cannot bias the estimate.
"""

from functools import cached_property

import numpy as np

from pstrat.data.assignment import find_sampling_units
from pstrat.data.assignment_weights import compute_assignment_weights
from pstrat.data.auxiliary import uses_auxiliaries
from pstrat.data.linear import compute_gram_matrix, standardize_columns
from pstrat.data.study import Study
from pstrat.inference.config import CONFIG
from pstrat.inference.population import Population, WeightedSample
from pstrat.model.features import compute_winsorization_limits
from pstrat.sampling.posterior import PreparedModel


class ArmWeighting:
    """Computes the arm weights of any population of one study."""

    def __init__(self, prepared_model: PreparedModel, study: Study) -> None:
        self._prepared_model, self._study = prepared_model, study
        self._inputs, self._propensities = (
            prepared_model.specification.inputs,
            prepared_model.propensity_scores,
        )

    @cached_property
    def unit_codes(self) -> np.ndarray | None:
        """Each row's independent unit, or None if that is the row itself."""
        clusters, sites = self._study.cluster, self._inputs.randomised_sites
        if clusters is None and sites is not None:
            clusters = sites.codes
        return find_sampling_units(self._study.arm, clusters, self._study.groupings)

    def compute_taper(self, threshold_factor: float = 1.0) -> np.ndarray:
        """Return each row's factor in (0, 1], which is 1 wherever no arm is rare."""
        study = self._study
        if uses_auxiliaries(study):  # The model ignores them, so it cannot replace tapered rows.
            threshold_factor = min(threshold_factor, CONFIG.unmodelled_taper_factor)
        arm_shares = self._propensities @ study.weights / study.n_obs
        threshold = threshold_factor * CONFIG.taper_scale / study.n_obs ** (1 / 3)
        relative_propensity = (self._propensities / arm_shares[:, None]).min(axis=0)
        return np.minimum(relative_propensity / min(threshold, CONFIG.max_taper_threshold), 1)

    def weight_population(
        self, population: Population, threshold_factor: float = 1.0
    ) -> WeightedSample:
        study = self._study
        group_codes = population.get_group_codes(study.n_obs)
        taper = self.compute_taper(threshold_factor)
        target_weights = study.weights * taper
        weights = study.weights * self._compute_inverse_propensities(taper)
        if population.importance_weights is not None:
            target_weights = target_weights * population.importance_weights
            weights = weights * population.importance_weights

        arm_weights, order = np.zeros(study.n_obs), np.argsort(group_codes, kind="stable")
        group_starts = np.searchsorted(group_codes[order], range(group_codes.max() + 1))
        for rows in np.split(order, group_starts)[1:]:
            arm_weights[rows] = self._calibrate_group(rows, target_weights[rows], weights[rows])
        population_weights = population.compute_row_weights(study)
        return WeightedSample(study, group_codes, population_weights, arm_weights, self.unit_codes)

    def _compute_inverse_propensities(self, taper: np.ndarray) -> np.ndarray:
        study, groupings = self._study, self._inputs.confounding_factors
        inverse = taper / np.maximum(self._propensities[study.arm, np.arange(study.n_obs)], 1e-12)
        if study.assignment_probability is not None:
            return inverse
        weights = compute_assignment_weights(study.arm, study.weights, groupings)
        for grouping in sorted(groupings, key=len):
            level_arm_codes = grouping.codes * study.n_arms + study.arm
            arm_totals = np.maximum(np.bincount(level_arm_codes, weights * inverse), 1e-300)
            level_totals = grouping.sum_by_level(weights * taper)
            inverse = inverse * level_totals[grouping.codes] / arm_totals[level_arm_codes]
        return inverse

    @cached_property
    def _balancing_columns(self) -> np.ndarray:
        """The covariates and the arms' log odds, of shape (n_patterns, n_columns)."""
        covariates, limit = self._inputs.patterns.raw, CONFIG.max_standard_score
        if not len(covariates):
            return covariates.T
        winsorized = [
            np.clip(column, *compute_winsorization_limits(np.unique(column)))
            for column in covariates
        ]
        # The log odds are not standardised, so a nearly constant propensity has little effect.
        log_odds = self._prepared_model.feature_map.propensity.predict_log_odds(covariates)
        return np.hstack([standardize_columns(np.transpose(winsorized)), log_odds.T]).clip(
            -limit, limit
        )

    @cached_property
    def _ridge_factor(self) -> float:
        """Near 1 under randomisation, where imbalance is noise; near 0 where it is confounding."""
        log_propensities = np.log(np.maximum(self._propensities, 1e-3))
        confounding = log_propensities.std(axis=1).sum() ** 2
        return max(float(np.exp(-6 * confounding)), 0.003)

    def _calibrate_group(
        self, rows: np.ndarray, target_weights: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Apply ridge-penalised linear calibration to each arm of one group."""
        study, calibrated = self._study, np.zeros(len(rows))
        columns = self._balancing_columns[self._inputs.pattern_indices[rows]]
        target_means = target_weights @ columns / target_weights.sum()
        for arm in range(study.n_arms):
            is_in_arm = study.arm[rows] == arm
            if weights[is_in_arm].sum() <= 1e-9 * weights.sum():
                continue
            shares = weights[is_in_arm] / weights[is_in_arm].sum()
            arm_means = shares @ columns[is_in_arm]
            centred = columns[is_in_arm] - arm_means
            unit_shares = shares
            if study.cluster is not None and study.assigned_by_cluster:
                unit_shares = np.bincount(study.cluster[rows[is_in_arm]], shares)
            # The full penalty returns as the columns approach half of the effective units.
            columns_per_unit = columns.shape[1] * (unit_shares @ unit_shares)
            ridge_factor = min(max(self._ridge_factor, (2 * columns_per_unit) ** 4), 1)
            ridge = CONFIG.ridge_rows * columns_per_unit * ridge_factor * np.eye(columns.shape[1])
            slopes = np.linalg.solve(
                compute_gram_matrix(centred, shares) + ridge, target_means - arm_means
            )
            calibrated[is_in_arm] = shares * (1 + centred @ slopes)
        return calibrated
