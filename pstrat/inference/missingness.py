"""`MissingnessModel`: the probability that an outcome is recorded, and the imputation of the rest.

With auxiliary variables V, a function f of the outcome is replaced in every row by

    m + R / p * (f(Y) - m),

where R indicates a recorded outcome, p is its probability, and m is the regression of f(Y), both
given the cell, the covariates and V. Its mean given the cell and the covariates is that of f(Y) if
either p or m is right. If dropout also removes V, this is applied to each stage of the dropout in
turn, from the last to the first (Bang and Robins 2005).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pstrat.data.auxiliary import encode_auxiliaries, uses_auxiliaries
from pstrat.data.linear import Array
from pstrat.data.study import Study
from pstrat.inference.config import CONFIG
from pstrat.inference.smoother import RidgeSmoother
from pstrat.sampling.regression import fit_bart_regression

#: A stage needs this many rows that continue. Otherwise its dropouts join the previous stage's.
_MIN_STAGE_ROWS = 5
#: A factor with more levels enters the response probability alone, and not the imputation.
_MAX_INDICATOR_LEVELS = 50


class _Stage(NamedTuple):
    """The rows of one cell that have the same auxiliary variables, some of which drop out next.

    Attributes
    ----------
    rows : ndarray of shape (n_stage_rows,)
    inverse_weights : ndarray of shape (n_stage_rows,)
        1 / P(continuing), or 0 for a dropout.
    is_extrapolated : ndarray of shape (n_stage_rows,)
        Whether that probability is below its floor.
    regression : RidgeSmoother or None
        The imputation, if there are auxiliary variables.
    residual_weights : ndarray of shape (n_stage_rows,)
        `inverse_weights`, adjusted to balance the regression's columns.
    """

    rows: np.ndarray
    inverse_weights: Array
    is_extrapolated: np.ndarray
    regression: RidgeSmoother | None
    residual_weights: Array

    def impute_values(self, values: Array) -> Array:
        means = 0.0 if self.regression is None else self.regression.predict_function(values)
        return means + self.residual_weights * (values - means)


@dataclass(frozen=True, eq=False)
class MissingnessModel:
    """The missingness of one study's outcome, under missingness at random."""

    study: Study

    @cached_property
    def uses_auxiliaries(self) -> bool:
        return uses_auxiliaries(self.study)

    @cached_property
    def _has_outcome(self) -> np.ndarray:
        return ~np.isnan(self.study.outcome)

    @cached_property
    def is_defined(self) -> np.ndarray:
        """The mask of rows whose outcome exists, whether or not it is recorded."""
        return self._has_outcome | self.study.missing

    @cached_property
    def inverse_response_weights(self) -> Array:
        """1 / P(outcome observed | cell, covariates, auxiliaries), or 0 where it is not."""
        weights = self._has_outcome.astype(np.float64)
        for stage in self._stages:
            weights[stage.rows] *= stage.inverse_weights
        return weights

    @cached_property
    def has_pseudo_value(self) -> np.ndarray:
        """The mask of rows whose outcome is defined, in cells where some outcome is recorded."""
        return self.is_defined & np.isin(self.study.cell, self.study.cell[self._has_outcome])

    def build_imputed_study(self, outcomes: Array) -> Study:
        """Return the study with pseudo-values of the uncensored `outcomes` in their place."""
        outcome = np.where(self.has_pseudo_value, self.impute_values(outcomes), np.nan)
        return replace(self.study, outcome=outcome, event=None, binary_outcome=False)

    @property
    def is_extrapolated(self) -> np.ndarray:
        """The mask of rows that have almost no probability of a recorded outcome."""
        mask = np.zeros(self.study.n_obs, bool)
        for stage in self._stages:
            mask[stage.rows] |= stage.is_extrapolated
        return mask

    def impute_values(self, values: Array) -> Array:
        """Map f(Y) at the recorded outcomes to pseudo-values at every row; 0 if Y is undefined.

        Without auxiliary variables, they are the inverse probability weighted values.
        """
        values = np.where(self._has_outcome, values, 0.0)
        for stage in self._stages:
            values[stage.rows] = stage.impute_values(values[stage.rows])
        return values

    def fit_indicator_regression(self, is_in_cell: np.ndarray) -> RidgeSmoother:
        """Regress the indicator of a missing outcome on the covariates alone, within one cell."""
        study = self.study
        covariates = np.hstack([study.covariates, self._level_indicators])
        # No row's residual uses the mean of an empty cell, so the whole study can supply it.
        weights = study.weights * is_in_cell if is_in_cell.any() else study.weights
        return RidgeSmoother.from_columns(
            covariates[:, :0], covariates, study.missing.astype(np.float64), weights
        )

    @cached_property
    def _level_indicators(self) -> Array:
        indicators = [
            grouping.codes[:, None] == np.arange(len(grouping))
            for grouping in self.study.groupings
            if len(grouping) <= _MAX_INDICATOR_LEVELS
        ]
        return np.hstack([np.empty((self.study.n_obs, 0)), *indicators])

    def _iterate_histories(self) -> Iterator[tuple[np.ndarray, Array]]:
        """Yield the rows that reach each stage and their auxiliaries, the last stage first."""
        variables = encode_auxiliaries(self.study) if self.uses_auxiliaries else []
        history = [np.empty((self.study.n_obs, 0)), *(variable.columns for variable in variables)]
        while variables and not variables[-1].is_recorded[self.is_defined].all():
            yield variables.pop().is_recorded, np.hstack(history)
            history.pop()
        yield self.is_defined, np.hstack(history)

    @cached_property
    def _stages(self) -> list[_Stage]:
        study, stages = self.study, []
        is_known, values = self._has_outcome.copy(), np.nan_to_num(study.outcome)
        for is_reached, history in self._iterate_histories():
            min_count = 1 if is_reached[self.is_defined].all() else _MIN_STAGE_ROWS
            for code in np.unique(study.cell[is_reached & self.is_defined & ~is_known]):
                rows = np.flatnonzero(is_reached & (study.cell == code))
                if is_known[rows].sum() >= min_count:
                    stage = self._fit_stage(rows, history[rows], is_known[rows], values[rows])
                    values[rows], is_known[rows] = stage.impute_values(values[rows]), True
                    stages.append(stage)
        return stages

    def _fit_stage(
        self, rows: np.ndarray, history: Array, is_known: np.ndarray, values: Array
    ) -> _Stage:
        weights = self.study.weights[rows]
        probability = _estimate_response_probability(self.study, rows, history, 1.0 * is_known)
        inverse = is_known / np.maximum(probability, CONFIG.min_response_probability)
        inverse *= weights.sum() / (weights @ inverse)
        is_extrapolated = probability < CONFIG.min_response_probability
        if not self.uses_auxiliaries:
            return _Stage(rows, inverse, is_extrapolated, None, inverse)
        covariates = np.hstack(
            [self.study.observation_predictors[rows], self._level_indicators[rows]]
        )
        regression = RidgeSmoother.from_columns(history, covariates, values, weights * is_known)
        # Where the weights leave an imbalance, the regression extrapolates. Its error belongs in
        # the pseudo-values, or their variance would be too small.
        adjustment = regression.compute_balancing_weights(weights * (1 - inverse)) / weights
        return _Stage(rows, inverse, is_extrapolated, regression, inverse + adjustment)


def _estimate_response_probability(
    study: Study, rows: np.ndarray, auxiliary_columns: Array, is_observed: Array
) -> Array:
    """Regress `is_observed` on the auxiliaries, covariates and levels of `rows`, by BART."""
    weights, level_columns = study.weights[rows], []
    residuals = weights * (is_observed - np.average(is_observed, weights=weights))
    for grouping in study.groupings:
        codes = grouping.codes[rows]
        level_columns.append(grouping.average_by_level(study.arm > 0, study.weights)[codes])
        level_columns.append(_estimate_level_effects(codes, residuals, weights))
    columns = np.vstack([auxiliary_columns.T, study.observation_predictors[rows].T, *level_columns])
    regression = fit_bart_regression(
        columns, is_observed, weights, linear_columns=range(auxiliary_columns.shape[1])
    )
    return regression.predict_mean(columns)


def _estimate_level_effects(codes: np.ndarray, residuals: Array, weights: Array) -> Array:
    """Return the empirical Bayes estimate of the mean residual in each row's level.

    `residuals` are already multiplied by `weights`. The effects are 0 unless the levels differ by
    more than chance, so that a small level's own missingness is not mistaken for a prediction.
    """
    totals, sizes = np.bincount(codes, residuals), np.bincount(codes, weights)
    noise = residuals @ residuals
    noise_sd = np.sqrt(2 * np.sum(np.bincount(codes, residuals**2) ** 2))
    variance = max(totals @ totals - noise - 2 * noise_sd, 0) / (sizes @ sizes)
    return (variance * totals / (variance * sizes + noise / weights.sum() + 1e-300))[codes]
