"""The factor by which a noise floor overstates the posterior spread of the outcome's means.

A floor lets the trees mix, but the model then assumes more noise than the residuals have. As in a
sandwich variance, the spread of a fitted mean is rescaled to the observed residuals.
"""

from dataclasses import replace

import numpy as np

from pstrat.designs.moments import OUTCOME
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.nuisances import Nuisances
from pstrat.model.families import Mean
from pstrat.sampling.posterior import PredictorDraws


def estimate_dispersion(
    residuals: np.ndarray,
    mean_variances: np.ndarray,
    noise_variances: np.ndarray,
    weights: np.ndarray,
) -> float:
    """Return the HC2 variance of the fitted means over their posterior variance, at most 1.

    All arguments have shape (n_rows,). A row's leverage is `mean_variances / noise_variances`.
    """
    leverage = np.minimum(mean_variances / noise_variances, CONFIG.max_leverage)
    squared_scores = residuals**2 / noise_variances / (1 - leverage)
    return min(float(np.average(squared_scores, weights=weights * mean_variances + 1e-300)), 1.0)


def compute_spread_factors(context: InferenceContext) -> np.ndarray | None:
    """Return each row's factor on its means' posterior deviations, or None with no noise floor.

    Where the arm weights are tapered, the spread is the prior's, and is kept.
    """
    family, estimator = context.family, context.mean_estimator
    if not (isinstance(family, Mean) and family.noise_floor):
        return None
    cell_scores, rows = estimator.build_cell_scores(), context.specification.rows
    fitted = cell_scores.select_observed_cell(estimator.nuisances.cell_means[OUTCOME])[0]

    def compute_variances(predictors: PredictorDraws) -> np.ndarray:
        means = context.evaluate_row_nuisances(predictors).cell_means[OUTCOME]
        deviations = cell_scores.select_observed_cell(means) - fitted
        row_predictors = predictors.select_rows(context.inputs.pattern_indices)
        noise = family.compute_variance(row_predictors.compute_log_sigma(OUTCOME, rows), np)
        return np.stack(np.broadcast_arrays(deviations**2, noise), axis=1)

    posterior = context.thin_posterior(CONFIG.variance_budget, context.study.n_obs)
    mean_variances, noise_variances = posterior.compute_mean(
        compute_variances, context.marginal_rows
    )
    dispersion = estimate_dispersion(
        estimator.responses[OUTCOME] - fitted,
        mean_variances,
        noise_variances,
        context.study.weights * context.observation.has_outcome,
    )
    return 1 - context.arm_weighting.compute_taper() * (1 - np.sqrt(dispersion))


def rescale_outcome_means(draws: Nuisances, mean: Nuisances, factors: np.ndarray) -> Nuisances:
    """Multiply the deviations of the outcome's means from those of `mean` by each row's factor."""
    values = draws.cell_means[OUTCOME]
    centre = mean.cell_means[OUTCOME].astype(values.dtype)
    rescaled = centre + factors.astype(values.dtype) * (values - centre)
    return replace(draws, cell_means=draws.cell_means | {OUTCOME: rescaled})
