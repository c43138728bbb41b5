"""Each moment's efficient influence function, as a plug-in value and a residual for every row.

The one-step estimate is the population's mean of the plug-in values, plus each arm's weighted mean
of the residuals. All arrays have shape (n_draws, n_rows), after any leading axis of cells.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pstrat.designs.identification import MomentPart, Strategy, decompose_moment
from pstrat.designs.moments import Moment
from pstrat.designs.strata import Strata
from pstrat.inference.config import CONFIG
from pstrat.inference.nuisances import Nuisances


class Scores(NamedTuple):
    plug_in: np.ndarray
    residuals: np.ndarray


@dataclass(frozen=True, eq=False)
class CellScores:
    """The scores of some rows under some draws of the nuisance functions.

    Attributes
    ----------
    cell_indices : ndarray of shape (n_rows,)
        Each row's index in `strata.cells`.
    has_outcome : ndarray of shape (n_rows,) or None
        Whether each row's outcome is observed, if that depends on the stratum.
    rate_nuisances : Nuisances or None
        The source of the strata's response rates in that case; by default `nuisances`. Like the
        propensity score they are weights, and are held fixed while the draws vary.
    min_relative_rate : float
        The floor on a stratum's response rate, as a fraction of the rate in its cells.
    increasing_probabilities : ndarray of shape (n_rows,) or None
        If the direction of monotonicity varies, the probability that the treatment raises the
        event. It too is held fixed. By default the cell probabilities give the direction.
    """

    strata: Strata
    cell_indices: np.ndarray
    nuisances: Nuisances
    has_outcome: np.ndarray | None = None
    rate_nuisances: Nuisances | None = None
    min_relative_rate: float = 0.0
    increasing_probabilities: np.ndarray | None = None

    @cached_property
    def is_in_cell(self) -> np.ndarray:
        return self.cell_indices == np.arange(len(self.strata.cells))[:, None, None]

    @cached_property
    def _is_in_arm(self) -> np.ndarray:
        cell_arms = np.array([cell.arm for cell in self.strata.cells])
        return cell_arms[self.cell_indices] == cell_arms[:, None, None]

    @cached_property
    def cell_residuals(self) -> np.ndarray:
        """Each cell's indicator less its probability, for the cells of the row's own arm."""
        return self.is_in_cell - self._is_in_arm * self.nuisances.cell_probabilities

    @cached_property
    def respondent_residuals(self) -> np.ndarray:
        """The same for being in the cell and having an outcome."""
        assert self.has_outcome is not None
        is_respondent = self.is_in_cell & self.has_outcome
        return is_respondent - self._is_in_arm * self.nuisances.respondent_probabilities

    @cached_property
    def _decreasing_weights(self) -> np.ndarray:
        probabilities = self.nuisances.cell_probabilities
        if self.increasing_probabilities is not None:
            return (1 - self.increasing_probabilities).astype(probabilities.dtype)
        signs = np.array([(2 * arm - 1) * (uptake % 2) for arm, uptake in self.strata.cells])
        return _combine_cells(signs.astype(probabilities.dtype), probabilities) < 0

    def select_observed_cell(self, values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, self.cell_indices[None, None], axis=0)[0]

    def score_moment(self, moment: Moment, response: ResponseFit | None) -> Scores:
        """Score `moment`, given the fit of its response, or None if it is a probability."""
        parts = decompose_moment(self.strata, moment, self.has_outcome is not None)
        first, *others = [self._score_part(part, response) for part in parts]
        plug_in, residuals = first
        for other in others:
            plug_in, residuals = plug_in + other.plug_in, residuals + other.residuals
        if moment.weight_function is None:
            return Scores(plug_in, residuals)
        weights = moment.weight_function.values.astype(plug_in.dtype, copy=False)
        return Scores(weights * plug_in, weights * residuals)

    def _score_part(self, part: MomentPart, response: ResponseFit | None) -> Scores:
        coefficients = part.cell_coefficients.astype(self.cell_residuals.dtype)
        if response is None:
            return self._score_share(part)
        match part.strategy:
            case Strategy.CELL_SUMS:
                return self._score_cell_sums(coefficients, response)
            case Strategy.SHARED_MEAN:
                assert part.mean_coefficients is not None
                coefficients = part.mean_coefficients.astype(coefficients.dtype)
                return self._score_shared_mean(self._score_share(part), coefficients, response)
            case Strategy.RESPONDENT_MEAN:
                return self._score_respondent_mean(coefficients, response)

    def _score_share(self, part: MomentPart) -> Scores:
        """Score the probability of the part's strata, in each row's direction of monotonicity."""
        dtype = self.cell_residuals.dtype
        plug_in, residuals = self._score_probability(part.cell_coefficients.astype(dtype))
        if part.decreasing_coefficients is None:
            return Scores(plug_in, residuals)
        decreasing = self._score_probability(part.decreasing_coefficients.astype(dtype))
        weights = self._decreasing_weights
        return Scores(
            (1 - weights).astype(dtype) * plug_in + weights * decreasing.plug_in,
            (1 - weights).astype(dtype) * residuals + weights * decreasing.residuals,
        )

    def _score_probability(self, coefficients: np.ndarray) -> Scores:
        return Scores(
            _combine_cells(coefficients, self.nuisances.cell_probabilities),
            _combine_cells(coefficients, self.cell_residuals),
        )

    def _score_cell_sums(self, coefficients: np.ndarray, response: ResponseFit) -> Scores:
        """Under exclusion, with outcomes missing at random."""
        plug_in = _combine_cells(coefficients, self.nuisances.cell_probabilities, response.means)
        residuals = _combine_cells(coefficients, self.cell_residuals, response.means)
        return Scores(plug_in, residuals + coefficients[self.cell_indices] * response.residuals)

    def _score_shared_mean(
        self, share_scores: Scores, coefficients: np.ndarray, response: ResponseFit
    ) -> Scores:
        """Under principal ignorability (Jiang, Yang and Ding 2022)."""
        share, share_residuals = share_scores
        probabilities = self.nuisances.cell_probabilities
        holder_share = _combine_cells(coefficients, probabilities)
        residuals = coefficients[self.cell_indices] * response.residuals
        if np.count_nonzero(coefficients) == 1:
            mean = response.means[coefficients.argmax()]
            principal_score = share / (holder_share + 1e-30)
        else:  # The mean is the compliers', a ratio of differences between two cells.
            total = _combine_cells(coefficients, probabilities, response.means)
            mean, principal_score = (_divide_shares(v, holder_share) for v in (total, share))
            residuals = residuals + _combine_cells(
                coefficients, self.cell_residuals, response.means - mean
            )
        return Scores(share * mean, share_residuals * mean + principal_score * residuals)

    def _score_respondent_mean(self, coefficients: np.ndarray, response: ResponseFit) -> Scores:
        """Under exclusion and latent ignorability (Frangakis and Rubin 1999)."""
        share, share_residuals = self._score_probability(coefficients)
        respondents = self.nuisances.respondent_probabilities
        mean = _divide_shares(
            _combine_cells(coefficients, respondents, response.means),
            _combine_cells(coefficients, respondents),
        )
        inverse_rate = self._compute_inverse_rate(coefficients)
        residuals = _combine_cells(coefficients, self.respondent_residuals, response.means - mean)
        residuals += coefficients[self.cell_indices] * response.residuals
        return Scores(share * mean, share_residuals * mean + inverse_rate * residuals)

    def _compute_inverse_rate(self, coefficients: np.ndarray) -> np.ndarray:
        """Return 1 / P(outcome observed | stratum, x).

        The data show that rate only as a difference between cells, so a model can put it near 0
        by chance. It is floored relative to the cells' own rate, which they show directly. As with
        the taper of the arm weights, the posterior spread remains where the floor applies.
        """
        rates = self.rate_nuisances or self.nuisances
        stratum_rate, cell_rate = (
            _divide_shares(
                _combine_cells(factors, rates.respondent_probabilities),
                _combine_cells(factors, rates.cell_probabilities),
            )
            for factors in (coefficients, np.abs(coefficients))
        )
        floor = np.maximum(self.min_relative_rate * cell_rate, CONFIG.min_response_probability)
        return 1 / np.maximum(stratum_rate, floor)


class ResponseFit(NamedTuple):
    """A regression of one function of a response.

    Attributes
    ----------
    means : ndarray of shape (n_cells, n_draws, n_rows)
    residuals : ndarray of shape (n_draws, n_rows)
        The function less the mean of the row's own cell, weighted for missingness.
    """

    means: np.ndarray
    residuals: np.ndarray


def _combine_cells(
    coefficients: np.ndarray, values: np.ndarray, factors: np.ndarray | None = None
) -> np.ndarray:
    """Return the sum over cells of `coefficients` * `values` * `factors`."""
    total = np.zeros(values.shape[1:], values.dtype)
    for index in np.flatnonzero(coefficients):
        term = values[index] if factors is None else values[index] * factors[index]
        total += coefficients[index] * term
    return total


def _divide_shares(numerator: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Divide by a difference of probabilities, which single precision resolves only to 1e-6."""
    return numerator / np.copysign(np.abs(share).clip(1e-6), share)
