"""The estimates of the summary's moments, which all other outputs of a fit are tied to.

Each function is evaluated once for a fit, through `InferenceContext.get_cached`.
"""

from dataclasses import replace

import numpy as np

from pstrat.designs.capabilities import Assumption, Capability
from pstrat.designs.contrasts import Contrast
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.correction import correct_posterior_draws
from pstrat.inference.estimates import Estimator, MomentEstimates
from pstrat.inference.model_posterior import add_sampling_error, compute_model_draws
from pstrat.inference.population import WHOLE_STUDY
from pstrat.inference.ratios import compute_one_step_ratio, compute_posterior_ratio


def estimate_model_summary(context: InferenceContext) -> MomentEstimates:
    """Return the model's posterior at the sample's covariates."""
    draws = context.summary_model_draws
    if draws is None:
        draws = compute_model_draws(context.posterior, context.summary_moments)
    moments = context.summary_moments
    return MomentEstimates(moments, draws, draws, Estimator.POSTERIOR, context.posterior)


def estimate_posterior_summary(context: InferenceContext) -> MomentEstimates:
    """Return the model's posterior for the population, with the design's sampling error."""
    return add_sampling_error(context, context.get_cached(estimate_model_summary), WHOLE_STUDY)


def estimate_one_step_summary(context: InferenceContext) -> MomentEstimates:
    """Return the one-step estimates of the identified moments."""
    moments = list(filter(context.is_identified, context.summary_moments))
    corrected = correct_posterior_draws(context, moments, WHOLE_STUDY)
    estimates = corrected.draw_estimates(context.draw_count, context.create_generator(stream=0))
    model = context.get_cached(estimate_model_summary).select_moments(moments)
    return replace(estimates, model_draws=model.draws, posterior=context.posterior)


def estimate_shrunken_summary(context: InferenceContext) -> MomentEstimates:
    """Return the one-step estimates, moved towards the model's effect if overlap is poor.

    Every moment moves by its regression on the primary effect, so all outputs stay consistent.
    """
    estimates = context.get_cached(estimate_one_step_summary)
    if context.observation.missingness.uses_auxiliaries:  # The model's effect ignores them.
        return estimates
    moments = context.design.build_contrast_moments(context.design.primary_contrast)
    tapered_share = 1 - np.average(
        context.arm_weighting.compute_taper(), weights=context.study.weights
    )
    if tapered_share <= 0 or not all(map(context.is_identified, moments)):
        return estimates
    numerator = estimates[moments.treated] - estimates[moments.control]
    denominator = estimates[moments.denominator]
    effect = compute_one_step_ratio(numerator, denominator)
    model = context.get_cached(estimate_model_summary)
    model_effect = compute_posterior_ratio(
        model[moments.treated] - model[moments.control], model[moments.denominator]
    )
    max_shift = CONFIG.max_shrinkage_z * min(tapered_share / CONFIG.full_shrinkage_taper, 1)
    shift = _compute_shrinkage(effect[:, 0], model_effect[:, 0], max_shift)

    errors = (numerator - denominator * effect.mean()).draws[:, 0]
    errors = (errors - errors.mean()) / (errors.std() + 1e-300)
    covariances = np.tensordot(errors, estimates.draws, 1) / len(errors)
    return replace(estimates, draws=estimates.draws + shift * covariances)


def _compute_shrinkage(effect: np.ndarray, model_effect: np.ndarray, max_shift: float) -> float:
    """Return the shift towards the model's more precise mean, in standard errors of `effect`.

    It is the whole gap if that is within chance, at most `max_shift`, and 0 if the gap is so large
    that the model must be wrong.
    """
    error = effect.std() + 1e-100
    gap = (model_effect.mean() - effect.mean()) / error
    gap_error = np.sqrt(max(1 - model_effect.var() / error**2, CONFIG.min_gap_error_ratio**2))
    limit = min(gap_error, max_shift)
    weight = np.clip(CONFIG.max_shrinkage_gap_z - abs(gap) / gap_error, 0, 1)
    return float(np.clip(gap, -limit, limit) * weight)


def get_outcome_range(context: InferenceContext) -> tuple[float, float]:
    """Return the least and greatest possible mean outcome, on the standardised scale."""
    outcome, horizon = context.study.outcome, context.family.horizon
    limits = (np.nanmin(outcome), np.nanmax(outcome)) if horizon is None else (0.0, horizon)
    return context.standardise_outcome(limits[0]), context.standardise_outcome(limits[1])


def find_refuted_contrasts(context: InferenceContext) -> list[Contrast]:
    """Return the effects for which exclusion implies a mean outside the outcome's range."""
    design = context.design
    if Assumption.EXCLUSION not in design.assumptions or not design.supports(
        Capability.DISCRETE_STRATA
    ):
        return []
    lower, upper = get_outcome_range(context)

    def is_refuted(contrast: Contrast) -> bool:
        moments = design.build_contrast_moments(contrast)
        if not all(map(context.is_identified, moments)):
            return False
        estimates = context.get_cached(estimate_one_step_summary)
        share, *totals = (estimates[moment].draws for moment in moments)
        # Both margins are shares times distances, so they are not negative under a valid model.
        margins = [m for total in totals for m in (total - lower * share, upper * share - total)]
        return any(m.mean() < -CONFIG.refutation_z * m.std() - 1e-9 for m in margins)

    return list(filter(is_refuted, design.contrasts))
