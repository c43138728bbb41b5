"""Simulation of data from the model, on NumPy arrays."""

from itertools import accumulate
from typing import Any

import numpy as np

from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.model.likelihood import Likelihood


def _draw_categorical(
    weights: list[Any], shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Draw an array of indices into `weights`, with probabilities proportional to them."""
    *cumulative_weights, total = accumulate(weights)
    variates, indices = rng.random(shape) * total, np.zeros(shape, np.int16)
    for cumulative_weight in cumulative_weights:
        indices += variates >= cumulative_weight
    return indices


def draw_uptake(
    likelihood: Likelihood, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Draw the treatment, event or dose, given the arm."""
    predictors, row = likelihood.predictors, likelihood.row
    if dose_family := predictors.layout.responses.get(DOSE):
        mean = np.broadcast_to(likelihood.dose_mean, shape)
        return dose_family.draw_values(mean, predictors.compute_log_sigma(DOSE, row), rng)
    uptake = np.array(predictors.layout.strata.uptake, np.int8)
    return uptake[_draw_categorical(predictors.odds, shape, rng), row.arm]


def draw_outcome(
    likelihood: Likelihood, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Draw the outcome in the data's units, given the arm, the uptake and its missingness."""
    predictors, family = likelihood.predictors, likelihood.predictors.layout.family
    if not family.is_mixture:
        mean = np.broadcast_to(likelihood.cell_mean, shape)
        return family.draw_values(mean, predictors.compute_log_sigma(OUTCOME, likelihood.row), rng)
    candidates = likelihood.candidates
    candidate_indices = _draw_categorical([c.weight for c in candidates], shape, rng)
    eta, log_shape = np.zeros(shape), np.zeros(shape)
    for k, candidate in enumerate(candidates):
        eta = np.where(candidate_indices == k, candidate.eta, eta)
        log_shape = np.where(candidate_indices == k, candidate.log_shape, log_shape)
    return family.draw_values(eta, log_shape, rng)
