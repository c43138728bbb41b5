"""Conditioning the estimates of moments on a prior for the primary effect.

The prior updates the effect's draws, and the summary's moments follow by their regression on it.
Every other estimate is then conditioned on the summary. Each step assumes that the moments are
jointly normal given the effect, whose own distribution may have any shape.
"""

from dataclasses import replace

import numpy as np

from pstrat.designs.capabilities import Capability
from pstrat.designs.moments import OUTCOME, ContrastMoments
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.covariance import compute_matrix_power
from pstrat.inference.estimates import Estimator, MomentEstimates, repeat_draws
from pstrat.inference.model_posterior import compute_model_draws
from pstrat.inference.population import WHOLE_STUDY
from pstrat.inference.prior_update import update_draws
from pstrat.sampling.convergence import ConvergenceDiagnostics

#: The effect's draws are matched to this share of their standard deviation.
_TOLERANCE, _MAX_ITERATIONS = 1e-4, 500


def get_primary_moments(context: InferenceContext) -> ContrastMoments:
    return context.design.build_contrast_moments(context.design.primary_contrast)


def _compute_covariance(draws: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Return the covariance of `controls` (n_draws, ...) with `draws` (n_draws, ...)."""
    return np.tensordot(controls - controls.mean(axis=0), draws, (0, 0)) / len(draws)


def _get_ratio_terms(context: InferenceContext, estimates: MomentEstimates) -> np.ndarray:
    """Return the primary effect's numerator and denominator in its units: (n_draws, 2)."""
    moments = get_primary_moments(context)
    denominator, treated, control = estimates.stack_moments(moments).draws.T
    numerator = (treated - control) * context.family.mean_units[1]
    unit = context.get_response_unit(moments.denominator.response)
    return np.column_stack([numerator, denominator * unit])


def _shift_draws(
    estimates: MomentEstimates, shift: np.ndarray, model_shift: np.ndarray
) -> MomentEstimates:
    """Add `shift` to the draws and, if they are the model's posterior, `model_shift` to its own.

    That estimator divides the model's draws. So no share in them is changed by more than half of
    itself, and the remainder of the shift is linearised as a sampling error is.
    """
    estimates = replace(estimates, draws=estimates.draws + shift)
    if estimates.estimator is Estimator.ONE_STEP:
        return estimates
    is_share = [m.response != OUTCOME and m.weight_function is None for m in estimates.moments]
    changes = np.abs(model_shift / (np.abs(estimates.model_draws) + 1e-300))[..., is_share]
    divisors = np.max(2 * changes, axis=-1, keepdims=True, initial=1)
    return replace(estimates, model_draws=estimates.model_draws + model_shift / divisors)


def apply_effect_prior(context: InferenceContext, summary: MomentEstimates) -> MomentEstimates:
    """Return joint draws of the summary's moments whose primary effect has the prior."""
    if context.effect_prior is None:
        return summary
    prior, compute_effect = context.effect_prior
    effect = compute_effect(context, summary)
    ess = ConvergenceDiagnostics.from_draws(context.posterior.reshape_by_chain(effect)).ess
    limit = np.inf
    if context.design.supports(Capability.DISCRETE_STRATA):
        limit = np.ptp(summary.outcome_limits) * context.family.mean_units[1]
    target = update_draws(effect, prior, np.fmin(ess, len(effect)), limit)

    # The effect is t where numerator - t * denominator is 0, which is linear in the moments.
    terms = _get_ratio_terms(context, summary)
    covariance = _compute_covariance(summary.draws, terms)
    term_covariance = _compute_covariance(terms, terms)
    coefficients = np.column_stack([np.ones(len(target)), -target])
    variances = np.sum(coefficients @ term_covariance * coefficients, axis=1) + 1e-300
    steps = (target - effect) * terms[:, 1] / variances
    shift = np.tensordot(steps[:, None] * coefficients, covariance, 1)
    summary = _shift_draws(summary, shift, shift)

    # The reported effect is a stabilised and truncated ratio, so that step misses `target` a
    # little, which matters under a narrow prior. The numerator alone is adjusted for the rest.
    slope = term_covariance[0, 1] / (term_covariance[1, 1] + 1e-300)
    numerator_residuals = terms[:, 0] - slope * terms[:, 1]
    direction = (covariance[0] - slope * covariance[1]) / (numerator_residuals.var() + 1e-300)
    denominator = _get_ratio_terms(context, summary)[:, 1]
    step_size = denominator.mean()
    if summary.estimator is Estimator.ONE_STEP:  # Its divisors are at least a third of this floor.
        step_size = max(step_size, CONFIG.min_denominator_z * denominator.std()) / 2
    for _ in range(_MAX_ITERATIONS):
        errors = target - compute_effect(context, summary)
        if np.abs(errors).max() <= _TOLERANCE * target.std():
            break
        shift = step_size * errors[:, None, None] * direction
        summary = replace(summary, draws=summary.draws + shift)
    return summary


def _estimate_slopes(estimates: MomentEstimates, controls: np.ndarray) -> np.ndarray:
    """Regress the draws on `controls` (n_draws, k); the result is (k, n_groups, n_moments)."""
    precision = compute_matrix_power(_compute_covariance(controls, controls), -1)
    return np.tensordot(precision, _compute_covariance(estimates.draws, controls), 1)


def condition_on_overall(
    estimates: MomentEstimates, overall: MomentEstimates, group_shares: np.ndarray
) -> MomentEstimates:
    """Condition groups that partition the study, so that in each draw they average to `overall`."""
    selected = estimates.select_moments(overall.moments)
    averages = group_shares @ selected.draws
    slopes = _estimate_slopes(estimates, averages)
    gaps = overall.draws[:, 0] - averages
    model_gaps = overall.model_draws[:, 0] - group_shares @ selected.model_draws
    estimates = _shift_draws(
        estimates, np.tensordot(gaps, slopes, 1), np.tensordot(model_gaps, slopes, 1)
    )
    return replace(estimates, overall=estimates.overall and overall)


def condition_on_effect(
    context: InferenceContext,
    estimates: MomentEstimates,
    flat_summary: MomentEstimates,
    summary: MomentEstimates,
) -> MomentEstimates:
    """Update the estimates of any population by their regression on the primary effect's error.

    They were not drawn jointly with `flat_summary`, the summary without the prior. So that error
    is drawn again given them, and is then replaced by its draws in `summary`.
    """
    flat_terms = _get_ratio_terms(context, flat_summary)
    numerator, denominator = flat_terms.mean(axis=0)
    coefficients = np.array([denominator, -numerator])  # The error has mean 0 without the prior.
    variance = np.var(flat_terms @ coefficients) + 1e-300
    if estimates.estimator is Estimator.POSTERIOR:
        moments = get_primary_moments(context)
        draws = repeat_draws(compute_model_draws(estimates.posterior, moments), context.draw_count)
        model = replace(flat_summary, moments=moments, draws=draws, model_draws=draws)
        predicted = _get_ratio_terms(context, model) @ coefficients
    else:
        predicted = _predict_effect_error(context, estimates, coefficients)
    predicted = (predicted - predicted.mean()) / max(predicted.std() / np.sqrt(variance), 1)
    noise = context.create_generator(stream=4).standard_normal(len(predicted))
    errors = predicted + np.sqrt(max(variance - predicted.var(), 0)) * (noise - noise.mean())
    gaps = _get_ratio_terms(context, summary) @ coefficients - errors
    shift = np.tensordot(gaps[:, None], _estimate_slopes(estimates, errors[:, None]), 1)
    return replace(estimates, draws=estimates.draws + shift)


def _predict_effect_error(
    context: InferenceContext, estimates: MomentEstimates, coefficients: np.ndarray
) -> np.ndarray:
    """Return the linear prediction of that error from each draw of one-step `estimates`."""
    sample, whole_study = estimates.sample, context.weight_population(WHOLE_STUDY)
    assert sample is not None
    estimator, moments = context.mean_estimator, get_primary_moments(context)
    influence = estimator.estimate_moments(moments, whole_study).influence.T[:, None]
    row_terms = replace(estimates, moments=moments, draws=influence, model_draws=influence)
    row_errors = _get_ratio_terms(context, row_terms) @ coefficients
    if (units := whole_study.unit_codes) is not None:
        row_errors = np.bincount(units, row_errors)[units]
    influence = estimator.estimate_moments(estimates.moments, sample).influence
    codes = sample.group_codes
    cross_covariance = np.column_stack(
        [np.bincount(codes[codes >= 0], row[codes >= 0]) for row in influence * row_errors]
    )
    deviations = (estimates.draws - estimates.draws.mean(axis=0)).swapaxes(0, 1)
    precision = compute_matrix_power(
        sample.estimate_distribution(influence[:, None]).covariance, -1
    )
    return (deviations @ precision @ cross_covariance[..., None]).sum(axis=0)[:, 0]
