"""The one-step estimator of any moments, given nuisance functions from any source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pstrat.data.influence import Statistic
from pstrat.designs.moments import DOSE, IS_MISSING, OUTCOME, Moment, OutcomeFunction
from pstrat.designs.strata import Strata
from pstrat.inference.config import CONFIG
from pstrat.inference.nuisances import Nuisances
from pstrat.inference.observation import ObservationModel
from pstrat.inference.population import WeightedSample
from pstrat.inference.regression import WorkingRegression
from pstrat.inference.scores import CellScores, ResponseFit, Scores
from pstrat.inference.smoother import RidgeSmoother

type _Regression = WorkingRegression | RidgeSmoother


class OneStepEstimates(NamedTuple):
    """Estimates of some moments in each group.

    Attributes
    ----------
    values, plug_in_values : ndarray of shape (n_groups, n_moments)
        With and without the correction.
    influence : ndarray of shape (n_moments, n_rows)
    """

    values: np.ndarray
    plug_in_values: np.ndarray
    influence: np.ndarray


@dataclass(frozen=True, eq=False)
class OneStepEstimator:
    """Scores moments at the rows of one study.

    Attributes
    ----------
    cell_indices : ndarray of shape (n_rows,)
        Each row's index in `strata.cells`.
    responses : dict of ndarray of shape (n_rows,)
        Each response on the scale of the nuisance functions; 0 where it is missing.
    nuisances : Nuisances
        At the study's rows. Only the moments of a response itself allow more than one draw.
    rate_nuisances : Nuisances or None
        As in `CellScores`.
    get_basis_nuisances : callable or None
        Returns the nuisances whose means give the working regressions' basis functions, if not
        `nuisances`. A mean that was fitted to a row's own outcome would overstate their fit.
    increasing_probabilities : ndarray of shape (n_rows,) or None
        As in `CellScores`.
    """

    strata: Strata
    cell_indices: np.ndarray
    responses: dict[str, np.ndarray]
    observation: ObservationModel
    nuisances: Nuisances
    rate_nuisances: Nuisances | None = None
    get_basis_nuisances: Callable[[], Nuisances] | None = None
    increasing_probabilities: np.ndarray | None = None
    _regressions: dict[str, Sequence[_Regression]] = field(default_factory=dict, init=False)

    def with_nuisances(self, nuisances: Nuisances) -> OneStepEstimator:
        return replace(self, nuisances=nuisances, rate_nuisances=self.nuisances)

    def build_cell_scores(self) -> CellScores:
        observation = self.observation
        has_outcome = observation.has_outcome if observation.is_missing_by_stratum else None
        return CellScores(
            self.strata,
            self.cell_indices,
            self.nuisances,
            has_outcome,
            self.rate_nuisances,
            CONFIG.compute_min_relative_rate(len(self.cell_indices)),
            self.increasing_probabilities,
        )

    def iterate_scores(self, moments: Sequence[Moment]) -> Iterator[Scores]:
        """Score each moment. Consecutive moments of one function share its regression."""
        cell_scores = self.build_cell_scores()
        response_fits: dict[str, ResponseFit] = {}
        last_function, function_fit = None, None
        for moment in moments:
            response, function = moment.response, moment.outcome_function
            if response is None:
                yield cell_scores.score_moment(moment, None)
            elif function is None:
                if response not in response_fits:
                    response_fits[response] = self._fit_response(cell_scores, response)
                yield cell_scores.score_moment(moment, response_fits[response])
            else:
                if function is not last_function:
                    last_function = function
                    function_fit = self._fit_function(cell_scores, response, function)
                yield cell_scores.score_moment(moment, function_fit)

    def estimate_moments(
        self, moments: Sequence[Moment], sample: WeightedSample
    ) -> OneStepEstimates:
        values, plug_in_values = np.empty((2, sample.group_count, len(moments)))
        influence = np.empty((len(moments), len(self.cell_indices)))
        for index, scores in enumerate(self.iterate_scores(moments)):
            sums = sample.sum_scores(*scores)
            plug_in_values[:, index] = sums.plug_in[0]
            values[:, index] = sums.plug_in[0] + sums.correction[0]
            influence[index] = sample.compute_influence(*scores, sums)[0]
        return OneStepEstimates(values, plug_in_values, influence)

    def estimate_statistics(
        self, moments: Sequence[Moment], sample: WeightedSample
    ) -> dict[Moment, Statistic]:
        """Estimate the moments of one group, for use with the delta method."""
        values, _, influence = self.estimate_moments(moments, sample)
        return {m: Statistic(float(values[0, k]), influence[k]) for k, m in enumerate(moments)}

    def _fit_response(self, cell_scores: CellScores, response: str) -> ResponseFit:
        means = self.nuisances.cell_means[response]
        return self._build_fit(cell_scores, response, self.responses[response], means)

    def _fit_function(
        self, cell_scores: CellScores, response: str, function: OutcomeFunction
    ) -> ResponseFit:
        values = self.observation.evaluate_function(response, function)
        means = [
            regression.predict_function(values) for regression in self._get_regressions(response)
        ]
        return self._build_fit(cell_scores, response, values, np.array(means)[:, None], False)

    def _build_fit(
        self,
        cell_scores: CellScores,
        response: str,
        values: np.ndarray,
        means: np.ndarray,
        is_response_itself: bool = True,
    ) -> ResponseFit:
        if response == OUTCOME and (missingness := self.observation.missingness).uses_auxiliaries:
            pseudo_values = missingness.impute_values(values).astype(means.dtype)
            residuals = pseudo_values - cell_scores.select_observed_cell(means)
            return ResponseFit(means, missingness.has_pseudo_value * residuals)
        weights = self.observation.get_residual_weights(response).astype(means.dtype, copy=False)
        residuals = weights * (values.astype(means.dtype) - cell_scores.select_observed_cell(means))
        slope = self.nuisances.dose_slope
        if is_response_itself and response == OUTCOME and slope is not None:
            # The observed dose predicts part of a missing outcome's residual.
            residuals += (1 - weights) * slope * self._fit_response(cell_scores, DOSE).residuals
        return ResponseFit(means, residuals)

    def _get_regressions(self, response: str) -> Sequence[_Regression]:
        if response == IS_MISSING and response not in self._regressions:
            self._regressions[response] = [
                self.observation.missingness.fit_indicator_regression(self.cell_indices == index)
                for index in range(len(self.strata.cells))
            ]
        if response not in self._regressions:
            weights = self.observation.study.weights * self.observation.get_residual_weights(
                response
            )
            basis = self.get_basis_nuisances() if self.get_basis_nuisances else self.nuisances
            self._regressions[response] = [
                WorkingRegression.from_cell(
                    self.responses[response],
                    means[0],
                    weights * (self.cell_indices == cell_index),
                    basis.cell_means[response][cell_index, 0],
                )
                for cell_index, means in enumerate(self.nuisances.cell_means[response])
            ]
        return self._regressions[response]
