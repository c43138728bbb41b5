"""The model's conditional effects and stratum probabilities, at any covariate values."""

import numpy as np

from pstrat.designs.capabilities import Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.sampling.draws import PaddedRows
from pstrat.sampling.posterior import PredictorDraws


def require_covariates(context: InferenceContext) -> None:
    if not context.inputs.sources:
        raise UnsupportedEstimandError(
            "The model has no covariates, so effects cannot differ. Refit with covariates=."
        )


def evaluate_contrast_draws(
    context: InferenceContext, contrast: Contrast, predictors: PredictorDraws
) -> np.ndarray:
    """Return the first stage and the standardised effect, of shape (n_draws, 2, n_rows)."""
    conditional = context.design.evaluate_contrast(predictors, contrast)
    return np.stack(
        [
            predictors.broadcast_values(conditional.first_stage),
            predictors.broadcast_values(conditional.effect),
        ],
        1,
    )


def compute_mean_contrast(
    context: InferenceContext, contrast: Contrast, rows: PaddedRows | None = None
) -> np.ndarray:
    """Return the posterior mean of `evaluate_contrast_draws`; by default at the fitted patterns."""
    posterior = context.thin_posterior(CONFIG.mean_budget)
    return posterior.compute_mean(
        lambda predictors: evaluate_contrast_draws(context, contrast, predictors), rows
    )


def predict_draws(
    context: InferenceContext, contrast: Contrast, rows: PaddedRows
) -> dict[str, np.ndarray]:
    """Return draws of "effect", and of "stratum_probability" or a dose's "first_stage".

    Their shapes are (n_draws, n_rows), and (n_draws, n_strata, n_rows) for the probabilities.
    """
    has_strata = context.design.supports(Capability.DISCRETE_STRATA)

    def evaluate_draws(predictors: PredictorDraws) -> dict[str, np.ndarray]:
        predictors = predictors.to_float64()
        conditional = context.design.evaluate_contrast(predictors, contrast)
        effect = {
            "effect": predictors.broadcast_values(context.family.mean_units[1] * conditional.effect)
        }
        if not has_strata:
            return {"first_stage": predictors.broadcast_values(conditional.first_stage)} | effect
        shares = np.stack(
            [predictors.broadcast_values(share) for share in predictors.stratum_probabilities],
            axis=1,
        )
        return {"stratum_probability": shares} | effect

    return context.posterior.map_chunks(evaluate_draws, rows)
