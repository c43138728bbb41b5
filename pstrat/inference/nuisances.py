"""Nuisance functions: what a model predicts of each cell, given the covariates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.model.families import Bernoulli
from pstrat.model.terms import MISSINGNESS
from pstrat.sampling.posterior import PredictorDraws


@dataclass(frozen=True, eq=False)
class Nuisances:
    """Arrays of shape (n_cells, n_draws, n_rows). Means are on the standardised scale.

    Attributes
    ----------
    cell_probabilities : ndarray
        P(the cell's uptake | its arm, x).
    respondent_probabilities : ndarray
        P(that uptake and an observed outcome | arm, x), if missingness depends on the stratum.
        Otherwise it is `cell_probabilities`.
    cell_means : dict of ndarray
        By response, its mean among the cell's rows in which it is observed.
    dose_slope : ndarray of shape (n_draws, n_rows) or None
        The slope of the outcome on the dose within an arm.
    """

    cell_probabilities: np.ndarray
    respondent_probabilities: np.ndarray
    cell_means: dict[str, np.ndarray]
    dose_slope: np.ndarray | None = None

    def select_rows(self, row_indices: np.ndarray) -> Self:
        return self.map_arrays(lambda values: values.take(row_indices, axis=-1))

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        probabilities = respondents = function(self.cell_probabilities)
        if self.respondent_probabilities is not self.cell_probabilities:
            respondents = function(self.respondent_probabilities)
        means = {name: function(values) for name, values in self.cell_means.items()}
        slope = None if self.dose_slope is None else function(self.dose_slope)
        return type(self)(probabilities, respondents, means, slope)

    def stack_linear_terms(self) -> np.ndarray:
        """Stack the terms in which the scores are linear, so that they can be averaged.

        The result has shape (n_terms, n_draws, n_rows), and `from_linear_terms` inverts it.
        """
        respondents = self.respondent_probabilities
        terms = [self.cell_probabilities, respondents]
        terms += [respondents * means for means in self.cell_means.values()]
        return np.concatenate(terms + ([] if self.dose_slope is None else [self.dose_slope[None]]))

    @classmethod
    def from_linear_terms(cls, terms: np.ndarray, responses: tuple[str, ...]) -> Self:
        terms, slope = (terms[:-1], terms[-1]) if DOSE in responses else (terms, None)
        probabilities, respondents, *products = np.split(terms, 2 + len(responses))
        means = {
            name: p / (respondents + 1e-300) for name, p in zip(responses, products, strict=True)
        }
        return cls(probabilities, respondents, means, slope)


def evaluate_nuisances(
    predictors: PredictorDraws, responses: tuple[str, ...], is_missing_by_stratum: bool
) -> Nuisances:
    """Evaluate some posterior draws' nuisance functions at the rows of `predictors`."""
    strata, dtype = predictors.layout.strata, predictors.values[0].dtype

    def sum_within_cells(compute_value: Any) -> np.ndarray:
        sums = np.zeros((len(strata.cells), *predictors.shape), dtype)
        for cell_sum, cell in zip(sums, strata.cells, strict=True):
            for stratum in strata.get_cell_members(cell):
                cell_sum += compute_value(stratum, cell.arm)
        return sums

    def compute_respondent_probability(stratum: int, arm: int) -> Any:
        share, label = predictors.stratum_probabilities[stratum], strata.mean_labels[stratum][arm]
        if not is_missing_by_stratum or label is None:
            return share
        family = cast(Bernoulli, predictors.layout.responses[MISSINGNESS])
        return share * family.compute_probability(
            1.0, predictors.get_predictor(MISSINGNESS, label), predictors.xp
        )

    probabilities = respondents = sum_within_cells(
        lambda stratum, _: predictors.stratum_probabilities[stratum]
    )
    if is_missing_by_stratum:
        respondents = sum_within_cells(compute_respondent_probability)

    def compute_cell_means(response: str) -> np.ndarray:
        products = sum_within_cells(
            lambda stratum, arm: (
                compute_respondent_probability(stratum, arm)
                * predictors.compute_response_mean(response, stratum, arm)
            )
        )
        return products / (respondents + np.finfo(dtype).tiny)

    slope = None
    if DOSE in responses:
        slope = predictors.broadcast_values(
            predictors.dose_effect + predictors.get_predictor(OUTCOME, "selection")
        )
    means = {response: compute_cell_means(response) for response in responses}
    return Nuisances(probabilities, respondents, means, slope)
