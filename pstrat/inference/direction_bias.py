"""The bias of the strata's shares that comes from rows whose direction is mistaken.

The one-step share of "always" is unbiased for the mean of the event's probability in whichever arm
the estimated direction selects. That exceeds the mean of the two arms' minimum wherever the
direction is wrong. The excess is 0 if the arms are equal, which the posterior cannot confirm, so
the estimates are kept, and their intervals widen to allow for it.
"""

import numpy as np

from pstrat.designs.moments import WeightFunction
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.covariance import decorrelate_draws
from pstrat.inference.model_posterior import compute_model_draws

#: The sign of each share's bias. Other strata, which are noncompliers, have none.
_BIAS_SIGNS = {"always": 1, "never": 1, "if_treated": -1, "if_control": -1}


def estimate_direction_bias(context: InferenceContext) -> float:
    """Return the posterior mean share of people who move against their row's direction."""
    design, direction = context.design, context.direction
    assert direction is not None
    error_probabilities = {"if_treated": 1 - direction.held_out, "if_control": direction.held_out}
    moments = [
        design.build_share_moment(design.strata.get_index(name)).with_weight_function(
            WeightFunction(probabilities)
        )
        for name, probabilities in error_probabilities.items()
    ]
    draws = compute_model_draws(context.thin_posterior(CONFIG.mean_budget), moments)
    return float(draws.sum(axis=-1).mean())


def allow_for_direction_bias(context: InferenceContext, name: str, draws: np.ndarray) -> np.ndarray:
    """Adjust one-step draws of the share of the stratum `name`.

    One more row than the posterior expects may be mistaken, so that a stratum that seems empty
    keeps an interval. All shares get the same noise, so the errors added to them nearly cancel.
    """
    weights = context.study.weights
    max_bias = context.flat_context.get_cached(estimate_direction_bias)
    max_bias += float(weights @ weights / weights.sum() ** 2)
    noise = context.create_generator(stream=5).standard_normal(draws.shape)
    return allow_for_bias(draws, _BIAS_SIGNS.get(name, 0) * max_bias, noise)


def allow_for_bias(draws: np.ndarray, max_bias: float, noise: np.ndarray) -> np.ndarray:
    """Widen the draws about their mean, so that each end of a 95% interval moves by 1.5 `max_bias`.

    `draws` and the independent `noise` have shape (n_draws, 1).
    """
    errors = draws - draws.mean()
    noise = decorrelate_draws((noise - noise.mean())[..., None], errors[..., None])[..., 0]
    added_variance = (errors.std() + 0.75 * abs(max_bias)) ** 2 - errors.var()
    added_errors = np.sqrt(max(added_variance, 0)) * noise / (noise.std() + 1e-100)
    return draws + np.sign(max_bias) * added_errors
