"""Hamiltonian Monte Carlo (HMC) on the intercepts, coefficients, shapes and large slopes."""

import math
from typing import NamedTuple

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.conditional_likelihood import run_routine
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.joint_slopes import JointSlopes, load_slopes, store_slopes
from pstrat.kernels.priors import transform_raw
from pstrat.kernels.random_effects import add_random_effects
from pstrat.kernels.state import (
    NONE,
    ConditionalLikelihood,
    ForestState,
    LinearState,
    ModelArrays,
    Record,
)
from pstrat.kernels.vectors import BLOCK_SIZE

MAX_LEAPFROG_STEPS = 100
#: An absolute energy error of this size marks a divergent trajectory.
_DIVERGENCE_THRESHOLD = 1e7


class HMCState(NamedTuple):
    """One chain's HMC metric and buffers. The position is `LinearState.raw`, then `slopes`.

    Attributes
    ----------
    covariance_factor : ndarray of shape (size, size)
        A matrix L such that L @ L.T, the inverse mass matrix, approximates the posterior
        covariance of the position.
    shear : ndarray of shape (size, n_effects)
        A step d in the position moves the random effects by `-d @ shear`. Without this
        shear transformation, a coefficient that is collinear with random effects mixes slowly.
    slopes : JointSlopes
    momentum : ndarray of shape (size,)
        In whitened coordinates, so it is standard normal.
    gradient, effect_gradient : ndarray of shape (size,) and (n_effects,)
        Of the log posterior, in the position and in the random effects.
    initial_raw, initial_effects : ndarray of shape (n_coefficients,) and (n_effects,)
        The start of the trajectory.
    """

    covariance_factor: np.ndarray
    shear: np.ndarray
    slopes: JointSlopes
    momentum: np.ndarray
    gradient: np.ndarray
    effect_gradient: np.ndarray
    initial_raw: np.ndarray
    initial_effects: np.ndarray


@compile_kernel
def compute_term_value(
    model: ModelArrays,
    linear: LinearState,
    forest_fits: np.ndarray,
    term: Record,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    """Set `out[start:stop]` to the sum of a term's forest, coefficients and random effects."""
    if term.forest_index == NONE:
        row_loops.fill_rows(start, stop, 0.0, out)
    else:
        row_loops.scale_rows(start, stop, 1.0, forest_fits[term.forest_index], out)
    for k in range(term.first_coefficient, term.last_coefficient):
        column = model.features[model.coefficients[k].column]
        row_loops.add_scaled(start, stop, out, linear.coefficients[k], column, out)
    for set_index in range(term.first_set, term.last_set):
        effect_set = linear.sets[set_index]
        codes, column = model.codes[effect_set.grouping], model.features[effect_set.column]
        add_random_effects(start, stop, linear.effects[effect_set.first :], codes, column, out)


@compile_kernel
def compute_log_posterior(
    model: ModelArrays,
    linear: LinearState,
    forest_fits: np.ndarray,
    likelihood: ConditionalLikelihood,
    hmc: HMCState,
) -> float:
    """Return the log posterior of the position and the random effects, given all else.

    It also sets `linear.coefficients`, `likelihood.term_values` and both gradients in `hmc`, and
    leaves each row's gradient in the value of term t in `likelihood.cache[t]`.
    """
    gradient, effect_gradient, slopes = hmc.gradient, hmc.effect_gradient, hmc.slopes.entries
    log_density, n_coefficients = 0.0, len(linear.raw)
    for k in range(len(slopes)):
        slope = slopes[k]
        gradient[n_coefficients + k] = -slope.precision * (slope.value + slope.step)
        log_density -= slope.precision * slope.step * (slope.value + slope.step / 2)
    for k in range(n_coefficients):
        quantiles = model.prior_quantiles[model.coefficients[k].prior_index]
        linear.coefficients[k] = transform_raw(quantiles, linear.raw[k])[0]
        gradient[k] = 0.0
    for effect_set in linear.sets:
        precision = math.exp(-2 * effect_set.log_sd)
        for k in range(effect_set.first, effect_set.last):
            effect_gradient[k] = -precision * linear.effects[k]
            log_density += effect_gradient[k] * linear.effects[k] / 2

    for block_start in range(0, likelihood.cell_bounds[-1], BLOCK_SIZE):
        block_stop = block_start + BLOCK_SIZE
        for term_index in range(len(model.terms)):
            term, term_value = model.terms[term_index], likelihood.term_values[term_index]
            start, stop = max(block_start, term.start), min(block_stop, term.stop)
            compute_term_value(model, linear, forest_fits, term, start, stop, term_value)
        for slope in slopes:
            term, value = model.terms[slope.term_index], likelihood.term_values[slope.term_index]
            start, stop = max(block_start, term.start), min(block_stop, term.stop)
            if slope.step != 0:
                column = model.features[slope.feature_index]
                row_loops.add_scaled(start, stop, value, slope.step, column, value)
        log_density += run_routine(model.gradient_address, likelihood, 0, block_start, block_stop)
        for k in range(len(slopes)):
            term, score = model.terms[slopes[k].term_index], likelihood.cache[slopes[k].term_index]
            start, stop = max(block_start, term.start), min(block_stop, term.stop)
            column = model.features[slopes[k].feature_index]
            gradient[n_coefficients + k] += row_loops.sum_products(start, stop, score, column)
        for term_index in range(len(model.terms)):
            term, score = model.terms[term_index], likelihood.cache[term_index]
            start, stop = max(block_start, term.start), min(block_stop, term.stop)
            for k in range(term.first_coefficient, term.last_coefficient):
                column = model.features[model.coefficients[k].column]
                gradient[k] += row_loops.sum_products(start, stop, score, column)
            for set_index in range(term.first_set, term.last_set):
                effect_set = linear.sets[set_index]
                codes, column = model.codes[effect_set.grouping], model.features[effect_set.column]
                for i in range(start, stop):
                    effect_gradient[effect_set.first + codes[i]] += score[i] * column[i]

    for k in range(n_coefficients):
        raw, quantiles = linear.raw[k], model.prior_quantiles[model.coefficients[k].prior_index]
        gradient[k] = gradient[k] * transform_raw(quantiles, raw)[1] - raw
        log_density -= raw * raw / 2
    return log_density


@compile_kernel
def _sum_products(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@compile_kernel
def _add_scaled(multiplier: float, values: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        out[k] += multiplier * values[k]


@compile_kernel
def _copy_array(values: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        out[k] = values[k]


@compile_kernel
def _update_momentum(hmc: HMCState, step_size: float) -> None:
    for k in range(len(hmc.gradient)):
        sheared_gradient = hmc.gradient[k] - _sum_products(hmc.shear[k], hmc.effect_gradient)
        _add_scaled(step_size * sheared_gradient, hmc.covariance_factor[k], hmc.momentum)


@compile_kernel
def run_hmc_transition(
    model: ModelArrays,
    linear: LinearState,
    forests: ForestState,
    likelihood: ConditionalLikelihood,
    hmc: HMCState,
    max_step_size: float,
    rng: np.random.Generator,
) -> float:
    """Run one HMC transition, and return its acceptance probability.

    With `max_step_size=0`, it only recomputes the terms' values and returns 1.
    """
    momentum, forest_fits, n_coefficients = hmc.momentum, forests.fit, len(linear.raw)
    load_slopes(forests, hmc.slopes, hmc.covariance_factor)
    initial_log_joint = compute_log_posterior(model, linear, forest_fits, likelihood, hmc)
    if max_step_size == 0:
        return 1.0
    _copy_array(linear.raw, hmc.initial_raw)
    _copy_array(linear.effects, hmc.initial_effects)
    for k in range(len(momentum)):
        momentum[k] = rng.standard_normal()
    initial_log_joint -= _sum_products(momentum, momentum) / 2

    # For a standard normal posterior, a path of length pi / 2 gives an independent draw.
    path_length = math.pi / 2 * (0.5 + rng.random())
    n_steps = min(math.ceil(path_length / max_step_size), MAX_LEAPFROG_STEPS)
    step_size, log_ratio = min(path_length / n_steps, max_step_size), 0.0
    for _ in range(n_steps):
        _update_momentum(hmc, step_size / 2)
        for k in range(len(momentum)):
            change = step_size * _sum_products(hmc.covariance_factor[k], momentum)
            if k < n_coefficients:
                linear.raw[k] += change
            else:
                hmc.slopes.entries[k - n_coefficients].step += change
            _add_scaled(-change, hmc.shear[k], linear.effects)
        log_density = compute_log_posterior(model, linear, forest_fits, likelihood, hmc)
        _update_momentum(hmc, step_size / 2)
        log_ratio = log_density - _sum_products(momentum, momentum) / 2 - initial_log_joint
        if not abs(log_ratio) < _DIVERGENCE_THRESHOLD:
            break
    acceptance = math.exp(min(log_ratio, 0.0)) if abs(log_ratio) < _DIVERGENCE_THRESHOLD else 0.0
    if rng.random() < acceptance:
        store_slopes(model, forests, hmc.slopes)
    else:
        for slope in hmc.slopes.entries:
            slope.step = 0.0
        _copy_array(hmc.initial_raw, linear.raw)
        _copy_array(hmc.initial_effects, linear.effects)
        compute_log_posterior(model, linear, forest_fits, likelihood, hmc)
    return acceptance
