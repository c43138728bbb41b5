"""Each fitted row given its own data: its stratum's probabilities and its log-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pstrat.designs.capabilities import Capability
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.model.arithmetic import NUMPY
from pstrat.model.features import find_unique_rows
from pstrat.model.likelihood import Likelihood, RowData, compute_log_constants
from pstrat.model.specification import ModelSpecification
from pstrat.sampling.posterior import PredictorDraws


@dataclass(frozen=True, eq=False)
class ObservedRows:
    """Some of a study's rows. Its methods take predictors at the fitted covariate patterns."""

    specification: ModelSpecification
    row_indices: np.ndarray

    @classmethod
    def from_distinct_rows(
        cls, specification: ModelSpecification
    ) -> tuple[ObservedRows, np.ndarray]:
        """Return the rows that differ in their data, and each fitted row's index among them."""
        data = specification.rows
        keys = [
            values
            for values in (data.is_observed, data.is_uncensored, data.dose, data.outcome)
            if np.ndim(values)
        ]
        keys = [specification.inputs.pattern_indices, specification.cell_indices, *keys]
        distinct_indices, representative_rows = find_unique_rows(keys, specification.study.n_obs)
        return cls(specification, representative_rows), distinct_indices

    @cached_property
    def outcomes(self) -> np.ndarray:
        """In the user's units, with a placeholder where the outcome is missing."""
        outcomes = self.specification.modelled_outcome
        return np.nan_to_num(outcomes[self.row_indices], nan=np.nanmax(outcomes))

    @cached_property
    def _data(self) -> RowData:
        specification = self.specification
        data = RowData(*(v[self.row_indices] if np.ndim(v) else v for v in specification.rows))
        if not specification.layout.family.is_parametric:  # Its predictors are in single precision.
            data = data._replace(outcome=data.outcome.astype(np.float32))
        cell_indices = specification.cell_indices[self.row_indices]
        if np.ptp(cell_indices):
            return data
        arm, uptake = specification.layout.strata.cells[cell_indices[0]]
        return data._replace(arm=arm, uptake=uptake)

    @cached_property
    def _cell_partition(self) -> tuple[list[ObservedRows], np.ndarray]:
        """Each cell's rows, whose likelihood is cheaper, and the permutation back to row order."""
        cell_indices = self.specification.cell_indices[self.row_indices]
        cells = [
            ObservedRows(self.specification, self.row_indices[cell_indices == cell_index])
            for cell_index in np.unique(cell_indices)
        ]
        return cells, np.argsort(np.argsort(cell_indices, kind="stable"))

    def build_likelihood(self, predictors: PredictorDraws) -> Likelihood:
        pattern_indices = self.specification.inputs.pattern_indices[self.row_indices]
        return Likelihood(predictors.select_rows(pattern_indices), self._data)

    def compute_membership(self, predictors: PredictorDraws) -> np.ndarray:
        """Return P(stratum | the row's data), of shape (n_draws, n_strata, n_rows)."""
        return self.map_cells(ObservedRows._compute_cell_membership, predictors)

    def compute_log_likelihood(self, predictors: PredictorDraws) -> np.ndarray:
        """Return an array of shape (n_draws, n_rows)."""
        return self.map_cells(ObservedRows._compute_cell_log_likelihood, predictors)

    def map_cells(
        self,
        function: Callable[[ObservedRows, PredictorDraws], np.ndarray],
        predictors: PredictorDraws,
    ) -> np.ndarray:
        """Apply `function` to each cell's rows, and join the results' last axes in row order."""
        cells, row_order = self._cell_partition
        return np.concatenate([function(cell, predictors) for cell in cells], -1).take(
            row_order, -1
        )

    def _compute_cell_membership(self, predictors: PredictorDraws) -> np.ndarray:
        likelihood = self.build_likelihood(predictors)
        shape = predictors.shape[0], len(predictors.layout.strata), len(self.row_indices)
        weights = np.zeros(shape)
        for candidate, weight in zip(
            likelihood.candidates, likelihood.joint_weights[0], strict=True
        ):
            weights[:, candidate.stratum] = weight
        return weights / weights.sum(axis=1, keepdims=True)

    def _compute_cell_log_likelihood(self, predictors: PredictorDraws) -> np.ndarray:
        kernel = self.build_likelihood(predictors).joint_log_likelihood
        log_likelihood = np.add(kernel, self._log_base_measure, dtype=np.float64)
        return np.broadcast_to(log_likelihood, (predictors.shape[0], len(self.row_indices)))

    @cached_property
    def _log_base_measure(self) -> Any:
        return sum(
            compute_log_constants(self.specification.layout, self._data, self.outcomes, NUMPY)
        )


def compute_membership(context: InferenceContext) -> np.ndarray:
    """Return P(stratum | the row's data), of shape (n_rows, n_strata)."""
    context.design.require_capability(Capability.DISCRETE_STRATA, "Fit.membership")
    rows, distinct_indices = ObservedRows.from_distinct_rows(context.specification)
    posterior = context.thin_posterior(CONFIG.replication_budget, len(rows.row_indices))
    return posterior.compute_mean(rows.compute_membership).T[distinct_indices]
