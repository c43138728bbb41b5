"""The prior on the effect that an edit of a forest model implies, if it concerns nothing else.

Forests shrink, so their posterior is too narrow to report without the one-step correction, and the
correction would cancel an edit. An edit that reads only `late_mixed` multiplies the posterior by a
function of the effect. That function is applied to the corrected effect, as `effect_prior` is.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pstrat.analysis.sampling_loop import SamplingOptions, SamplingRound, iterate_thread_rounds
from pstrat.estimands.effects import MeanEffect
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.model.priors import GRID, GRID_PROBABILITIES, Prior
from pstrat.sampling.cores import count_available_cores
from pstrat.sampling.draws import Draws
from pstrat.sampling.posterior import Posterior, PreparedModel

#: A prior must be proper, so the edit's function is multiplied by a normal density whose standard
#: deviation is this multiple of the edited effect's.
_ENVELOPE_SCALE = 50.0
#: Points at which that function is evaluated, in standard deviations from the edited mean.
_Z_SCORES = np.sinh(np.linspace(-1, 1, 8001) * np.arcsinh(7 * _ENVELOPE_SCALE))
#: The lower limit of an edit's precision over the unedited effect's, whose estimate is noisy.
_MIN_PRECISION_RATIO = 0.01


def tabulate_edit_prior(label: str, effects: np.ndarray, log_density: np.ndarray) -> Prior:
    """Return the prior with an unnormalised `log_density` at increasing `effects`."""
    log_density = np.where(np.isnan(log_density), -np.inf, log_density)
    density = np.exp(log_density - log_density.max())
    # The minimum keeps an interval that crosses a hard constraint out of the support.
    cumulative = np.cumsum(np.append(0, np.minimum(density[1:], density[:-1]) * np.diff(effects)))
    return Prior(label, np.interp(GRID_PROBABILITIES, cumulative / cumulative[-1], effects))


def estimate_normal_edit_prior(label: str, edited: np.ndarray, unedited: np.ndarray) -> Prior:
    """Return the normal prior that takes the mean and variance of `unedited` to `edited`'s."""
    variance_ratio = unedited.var() / edited.var()
    precision_ratio = max(variance_ratio - 1, _MIN_PRECISION_RATIO)
    mean = edited.mean() + (edited.mean() - unedited.mean()) / precision_ratio
    return Prior(label, mean + unedited.std() / np.sqrt(precision_ratio) * GRID)


def _build_context(prepared_model: PreparedModel, chains: list[Draws]) -> InferenceContext:
    draws, cores = Draws.concatenate_draws(chains), count_available_cores()
    return InferenceContext(Posterior(prepared_model, draws, len(chains), 0, cores))


def _compute_model_effect(context: InferenceContext) -> np.ndarray:
    estimand = MeanEffect(context, context.design.primary_contrast)
    return compute_estimand(estimand, context, mode=Mode.MODEL)["effect"][:, 0]


def add_edit_priors(
    rounds: Iterator[SamplingRound],
    prepared_model: PreparedModel,
    pymc_model: Any,
    options: SamplingOptions,
    seed: int,
) -> Iterator[SamplingRound]:
    """Set `edit_prior` in each round, if the edit implies one and the fit would be corrected.

    Without added parameters the prior is tabulated from the edit's density. With them that would
    need an integral, so it is the normal prior that matches an unedited run to the edited one.
    """
    from pstrat.backend import effect_evidence
    from pstrat.backend.edits import find_model_edits

    specification = prepared_model.specification
    names = find_model_edits(pymc_model, prepared_model).added
    is_effect_edit = (
        names
        and specification.layout.nonparametric_term_indices
        and specification.uncorrected_reason is None
        and specification.effect_prior is None
        and effect_evidence.depends_only_on_effect(pymc_model, names)
    )
    label = f"your edit in PyMC ({', '.join(names)})"
    design = specification.design
    for latest in rounds:
        context = _build_context(prepared_model, latest.chains) if is_effect_edit else None
        moments = design.build_contrast_moments(design.primary_contrast)
        if context is None or not all(map(context.is_identified, moments)):
            yield latest
            continue
        edited = _compute_model_effect(context)
        if not np.ptp(edited):  # One draw, or a chain that never moved, gives no scale.
            yield latest
        elif effect_evidence.has_added_parameters(pymc_model, names):
            unedited_options = replace(options, thin=latest.thin)
            unedited_round = next(iterate_thread_rounds(prepared_model, unedited_options, seed + 1))
            unedited = _compute_model_effect(_build_context(prepared_model, unedited_round.chains))
            yield replace(latest, edit_prior=estimate_normal_edit_prior(label, edited, unedited))
        else:
            effects = edited.mean() + edited.std() * _Z_SCORES
            log_density = effect_evidence.evaluate_added_logp(pymc_model, names, effects)
            log_density -= (_Z_SCORES / _ENVELOPE_SCALE) ** 2 / 2
            yield replace(latest, edit_prior=tabulate_edit_prior(label, effects, log_density))
