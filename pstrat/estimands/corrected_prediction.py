"""Predictions that agree with the one-step estimates: on average, and along each covariate."""

import numpy as np

from pstrat.designs.capabilities import Capability
from pstrat.designs.contrasts import Contrast
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.offer import compute_row_contributions, predict_row_effects
from pstrat.estimands.prediction import predict_draws
from pstrat.estimands.summary import compute_summary
from pstrat.estimands.tree_rules import list_covariate_columns
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.local_correction import (
    CorrectionTerm,
    EffectResiduals,
    add_correction_terms,
    draw_correction_terms,
)
from pstrat.model.components import BART
from pstrat.model.inputs import EncodedRows

#: A smaller share is rescaled as if it had this size, since it may be exactly 0.
_MIN_RESCALED_SHARE = 0.02


def predict_conditional_draws(
    context: InferenceContext, contrast: Contrast, rows: EncodedRows, is_corrected: bool
) -> dict[str, np.ndarray]:
    """Return `predict_draws`, corrected if `is_corrected` and the fit's summary is."""
    context = context.flat_context
    effect = MeanEffect(context, contrast)
    draws = predict_draws(context, contrast, context.posterior.prepare_rows(rows))
    if not is_corrected or context.uncorrected_reason:
        return draws
    if "first_stage" in draws:
        draws["first_stage"] += _compute_effect_offsets(effect, "first_stage")
    elif not context.design.unidentified_shares:
        probabilities = draws["stratum_probability"]
        probabilities *= context.get_cached(_compute_share_factors)[..., None]
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    is_identified = all(map(context.is_identified, effect.contrast_moments))
    if is_identified and not contrast.is_zero_by_exclusion(context.design.strata):
        _correct_effect(effect, draws["effect"], rows)
    return draws


def _correct_effect(effect: MeanEffect, draws: np.ndarray, rows: EncodedRows) -> None:
    """Correct `draws` in place. A GLM's shape is the user's assumption, so only its level moves."""
    context = effect.context
    if isinstance(context.specification.components[1], BART) and context.inputs.sources:
        terms_by_contrast = context.get_cached(_create_term_cache)
        if effect.contrast not in terms_by_contrast:
            terms_by_contrast[effect.contrast] = _draw_terms(effect)
        add_correction_terms(draws, terms_by_contrast[effect.contrast], rows.raw)
    else:
        draws += _compute_effect_offsets(effect, "effect")
    if context.study.binary_outcome and context.design.supports(Capability.DISCRETE_STRATA):
        np.clip(draws, -1, 1, out=draws)


def _compute_offsets(reported: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Return what gives the model's draws the reported mean, and at least the reported variance."""
    excess_share = np.clip(1 - model.var(axis=0) / (reported.var(axis=0) + 1e-300), 0, 1)
    mean = reported.mean(axis=0)
    return mean - model.mean(axis=0) + np.sqrt(excess_share) * (reported - mean)


def _compute_effect_offsets(effect: MeanEffect, quantity: str) -> np.ndarray:
    """Return offsets of shape (n_draws, 1)."""
    reported, model = (
        compute_estimand(effect, effect.context, mode=mode)[quantity]
        for mode in (Mode.REPORTED, Mode.MODEL)
    )
    return _compute_offsets(reported, model)


def _compute_share_factors(context: InferenceContext) -> np.ndarray:
    """Return factors (n_draws, n_strata) that rake the probabilities to the summary's shares."""
    reported, model = (
        compute_summary(context, mode)["stratum_share"] for mode in (Mode.REPORTED, Mode.MODEL)
    )
    sizes = np.maximum(model.mean(axis=0), _MIN_RESCALED_SHARE)
    return np.maximum(1 + _compute_offsets(reported, model) / sizes, 0.01)


def _create_term_cache(context: InferenceContext) -> dict[Contrast, list[CorrectionTerm]]:
    return {}


def _draw_terms(effect: MeanEffect) -> list[CorrectionTerm]:
    context, inputs, study = effect.context, effect.context.inputs, effect.context.study
    denominators, effects = predict_row_effects(effect, context)
    row_numerators, row_denominators = compute_row_contributions(effect)
    data = EffectResiduals(
        effects=effects,
        weights=denominators * study.weights / study.weights.sum(),
        residuals=row_numerators - effects * row_denominators,
        unit_codes=context.arm_weighting.unit_codes,
    )
    # The outcome's model may have been denied a covariate on purpose.
    outcome_columns = set(inputs.selections[1].column_indices)
    columns = {
        index: inputs.patterns.raw[index, inputs.pattern_indices]
        for index in list_covariate_columns(inputs)
        if index in outcome_columns
    }
    return draw_correction_terms(data, columns, context.draw_count, context.create_generator(13))
