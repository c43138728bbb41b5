"""Random effects: one normal effect for each level of a grouping factor, such as a site.

The effects of one set are conditionally independent, so one loop over the rows evaluates all their
proposals, and each is accepted or rejected separately. The number of loops does not depend on the
number of levels.
"""

import math

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.conditional_likelihood import (
    ALWAYS_INCLUDED,
    ScalePriorFactor,
    SpikeAndSlab,
    approximate_posterior,
    compute_log_weight,
    draw_coefficient,
    propose_step,
    update_scale,
)
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.state import ConditionalLikelihood, LinearState, ModelArrays, Record, Workspace


@compile_kernel
def add_random_effects(
    start: int,
    stop: int,
    effects: np.ndarray,
    codes: np.ndarray,
    column: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `effects[codes] * column` to `out`, in rows `start:stop`."""
    for i in range(np.uint64(start), np.uint64(stop)):
        out[i] += effects[np.uint32(codes[i])] * column[i]


@compile_kernel
def _sum_by_level(
    likelihood: ConditionalLikelihood,
    state_index: int,
    codes: np.ndarray,
    column: np.ndarray,
    levels: np.ndarray,
    slot: int,
) -> None:
    """Sum one state's log-likelihood and derivatives by level, into index `slot` of `levels`."""
    context = likelihood.context[0]
    gradient, curvature = likelihood.gradient[state_index], likelihood.curvature[state_index]
    for level in levels:
        level.gradient[slot] = level.curvature[slot] = level.log_likelihood[slot] = 0.0
    for i in range(np.uint64(context.start), np.uint64(context.stop)):
        level = levels[np.uint32(codes[i])]
        level.gradient[slot] += column[i] * gradient[i]
        level.curvature[slot] += column[i] * column[i] * curvature[i]
        level.log_likelihood[slot] += likelihood.log_likelihood[state_index, i]


@compile_kernel
def _approximate_level_posterior(level: Record, slot: int, prior_precision: float) -> SpikeAndSlab:
    gradient, curvature = level.gradient[slot], max(level.curvature[slot], 0.0)
    return approximate_posterior(
        gradient, curvature, level.value[slot], prior_precision, ALWAYS_INCLUDED
    )


@compile_kernel
def _propose_effects(
    likelihood: ConditionalLikelihood,
    codes: np.ndarray,
    column: np.ndarray,
    levels: np.ndarray,
    step: np.ndarray,
) -> None:
    """Evaluate the likelihood at every level's proposed value. `step` is overwritten."""
    context = likelihood.context[0]
    for i in range(np.uint64(context.start), np.uint64(context.stop)):
        level = levels[np.uint32(codes[i])]
        step[i] = (level.value[1] - level.value[0]) * column[i]
    propose_step(likelihood, 1.0, step)


@compile_kernel
def update_random_effects(
    model: ModelArrays,
    linear: LinearState,
    set_index: int,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    """Update the effects of `linear.sets[set_index]`, and then their standard deviation."""
    effect_set, context = linear.sets[set_index], likelihood.context[0]
    effects = linear.effects[effect_set.first : effect_set.last]
    levels = workspace.levels[: effect_set.last - effect_set.first]
    codes, column = model.codes[effect_set.grouping], model.features[effect_set.column]
    old = np.int64(0)
    new = np.int64(1)
    prior_precision = math.exp(-2 * effect_set.log_sd)

    _sum_by_level(likelihood, context.current, codes, column, levels, old)
    for k in range(len(levels)):
        levels[k].value[old] = effects[k]
        forward = _approximate_level_posterior(levels[k], old, prior_precision)
        levels[k].value[new] = draw_coefficient(forward, rng)
    _propose_effects(likelihood, codes, column, levels, workspace.step)
    if not context.is_quadratic:
        _sum_by_level(likelihood, 1 - context.current, codes, column, levels, new)
        for level in levels:
            forward = _approximate_level_posterior(level, old, prior_precision)
            reverse = _approximate_level_posterior(level, new, prior_precision)
            change = level.log_likelihood[new] - level.log_likelihood[old]
            log_ratio = change + compute_log_weight(
                level.value[new], prior_precision, ALWAYS_INCLUDED, forward
            )
            log_ratio -= compute_log_weight(
                level.value[old], prior_precision, ALWAYS_INCLUDED, reverse
            )
            if not (log_ratio > -rng.standard_exponential() or (context.is_greedy and change > 0)):
                level.value[new] = level.value[old]
        _propose_effects(likelihood, codes, column, levels, workspace.step)
    context.current = 1 - context.current
    for k in range(len(levels)):
        effects[k] = levels[k].value[new]
    if not context.is_reversible:
        update_effect_sd(model, linear, set_index, likelihood, workspace, rng)


@compile_kernel
def update_effect_sd(
    model: ModelArrays,
    linear: LinearState,
    set_index: int,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    """Update the standard deviation of `linear.sets[set_index]`, and rescale its effects."""
    effect_set, context = linear.sets[set_index], likelihood.context[0]
    effects = linear.effects[effect_set.first : effect_set.last]
    codes, column = model.codes[effect_set.grouping], model.features[effect_set.column]
    sum_of_squares = 0.0
    for k in range(len(effects)):
        sum_of_squares += effects[k] * effects[k]
    row_loops.fill_rows(context.start, context.stop, 0.0, workspace.basis)
    add_random_effects(context.start, context.stop, effects, codes, column, workspace.basis)
    quantiles, sd = model.prior_quantiles[effect_set.prior_index], math.exp(effect_set.log_sd)
    unit_factor = ScalePriorFactor(0.0, 0.0, 0.0)
    sd, multiplier = update_scale(
        likelihood, workspace.basis, sd, len(effects), sum_of_squares, quantiles, unit_factor, rng
    )
    effect_set.log_sd = math.log(sd)
    for k in range(len(effects)):
        effects[k] *= multiplier
