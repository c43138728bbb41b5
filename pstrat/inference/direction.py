"""The direction of monotonicity at each row, where it may vary with the covariates.

The share of "always" is the mean of min(p_0(x), p_1(x)), for the event's probability p_z in each
arm. Its score is that of p_0 where the treatment raises the event, and that of p_1 elsewhere. Each
row mixes the two by the posterior probability of its direction, so that estimates are continuous in
the draws. Where p_0 = p_1, every mixture is correct.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pstrat.designs.strata import EVENT_PREDICTORS
from pstrat.inference.config import CONFIG
from pstrat.model.terms import STRATA
from pstrat.sampling.draws import PaddedRows
from pstrat.sampling.posterior import Posterior, PredictorDraws

#: The limit of a log importance weight, which keeps its exponential finite in single precision.
_MAX_LOG_WEIGHT = 30.0


class DirectionProbabilities(NamedTuple):
    """The probability that the treatment raises the event, of shape (n_rows,).

    Attributes
    ----------
    in_sample : ndarray
        Given all rows. It follows their noise, so where p_0 = p_1 it understates their minimum.
        That widens bounds, which is the safe error for them.
    held_out : ndarray
        Given the other rows. It is independent of the row's own residual, so it has no such bias.
    """

    in_sample: np.ndarray
    held_out: np.ndarray


def estimate_direction(
    posterior: Posterior, patterns: PaddedRows | None = None
) -> DirectionProbabilities:
    """Summarise the posterior of the log odds ratio of the event, by a normal approximation.

    A row is held out by importance sampling: each draw is divided by its uptake's likelihood.
    """
    study, pattern_indices = posterior.study, posterior.inputs.pattern_indices
    is_compatible = np.array(posterior.layout.strata.uptake)[:, study.arm] == study.uptake

    def compute_weighted_powers(predictors: PredictorDraws) -> np.ndarray:
        control, treated = (
            predictors.broadcast_values(predictors.get_predictor(STRATA, label))[:, pattern_indices]
            for label in EVENT_PREDICTORS
        )
        likelihoods = sum(
            is_member * predictors.broadcast_values(share)[:, pattern_indices]
            for is_member, share in zip(
                is_compatible, predictors.stratum_probabilities, strict=True
            )
        )
        log_losses = -np.log(likelihoods + 1e-30)
        weights = np.exp(np.minimum(study.weights * log_losses, _MAX_LOG_WEIGHT))
        shift = (treated - control).astype(np.float64)
        powers = np.stack([np.ones(shift.shape), shift, shift**2], axis=1)
        return np.stack([powers, weights[:, None] * powers], axis=1)

    draw_count = CONFIG.replication_budget.compute_count(study.n_obs)
    sums = posterior.thin_draws(draw_count).compute_mean(compute_weighted_powers, patterns)
    means, squares = sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0]
    return DirectionProbabilities(*ndtr(means / np.sqrt(np.maximum(squares - means**2, 1e-12))))
