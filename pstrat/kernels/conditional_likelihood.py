"""Metropolis-Hastings proposals for one term's value, conditional on all other terms.

Every update proposes from the second-order Taylor expansion of the log-likelihood at the current
fit, under which normal priors are conjugate. The acceptance ratio uses the exact likelihood, and
the expansion at the proposed fit for the reverse proposal, so the posterior is invariant. If the
log-likelihood is quadratic, the proposal is a Gibbs step and is always accepted.
"""

import math
from typing import NamedTuple

import numpy as np

from pstrat.kernels import codegen, row_loops
from pstrat.kernels.jit import compile_inline, compile_kernel
from pstrat.kernels.priors import compute_log_prior, draw_chi_square
from pstrat.kernels.state import ConditionalLikelihood, Record
from pstrat.model.priors import UNIT_INDEX

#: The prior log odds of inclusion of a coefficient that has no spike at zero.
ALWAYS_INCLUDED = 1e4
#: A spike-and-slab distribution: the slab's mean and precision, and the log odds of inclusion.
type SpikeAndSlab = tuple[float, float, float]


class ScalePriorFactor(NamedTuple):
    """A factor in the conditional prior of a scale s.

    It equals s^power exp(-(square_weight s^2 + inverse_square_weight / s^2) / 2).
    """

    power: float
    square_weight: float
    inverse_square_weight: float


@compile_inline
def run_routine(
    address: int, likelihood: ConditionalLikelihood, state_index: int, start: int, stop: int
) -> float:
    """Run the compiled routine at `address` on rows `start:stop` of one state; return its sum."""
    return codegen.call_routine(
        address,
        likelihood.cell_bounds,
        likelihood.data,
        likelihood.term_values,
        likelihood.cache,
        likelihood.fit[state_index],
        likelihood.gradient[state_index],
        likelihood.curvature[state_index],
        likelihood.log_likelihood[state_index],
        start,
        stop,
    )


@compile_kernel
def select_term(likelihood: ConditionalLikelihood, term: Record, term_index: int) -> None:
    """Condition on all other terms, and evaluate the likelihood at this term's current value."""
    context, start, stop = likelihood.context[0], term.start, term.stop
    context.start, context.stop = start, stop
    context.evaluate_address, context.is_quadratic = term.evaluate_address, term.is_quadratic
    current = context.current
    row_loops.scale_rows(
        start, stop, 1.0, likelihood.term_values[term_index], likelihood.fit[current]
    )
    run_routine(term.prepare_address, likelihood, current, start, stop)
    context.log_likelihood[current] = run_routine(
        context.evaluate_address, likelihood, current, start, stop
    )
    if context.is_quadratic:
        curvature = likelihood.curvature
        row_loops.scale_rows(start, stop, 1.0, curvature[current], curvature[1 - current])


@compile_kernel
def get_scan_index(context: Record, iteration: int, n_updates: int) -> int:
    """Return the index of the update to run at `iteration` of a forward or reversed scan."""
    return n_updates - 1 - iteration if context.is_reversed else iteration


@compile_kernel
def propose_step(likelihood: ConditionalLikelihood, multiplier: float, basis: np.ndarray) -> float:
    """Propose the current fit plus `multiplier * basis`; return the change in log-likelihood."""
    context = likelihood.context[0]
    start, stop, current, proposed = (
        context.start,
        context.stop,
        context.current,
        1 - context.current,
    )
    if context.is_quadratic:
        gradient, curvature = likelihood.gradient, likelihood.curvature[current]
        change = row_loops.shift_gradient(
            start, stop, gradient[current], curvature, multiplier, basis, gradient[proposed]
        )
        context.log_likelihood[proposed] = context.log_likelihood[current] + change
    else:
        fit = likelihood.fit
        row_loops.add_scaled(start, stop, fit[current], multiplier, basis, fit[proposed])
        context.log_likelihood[proposed] = run_routine(
            context.evaluate_address, likelihood, proposed, start, stop
        )
    return context.log_likelihood[proposed] - context.log_likelihood[current]


@compile_kernel
def accept_or_reject_proposal(context: Record, log_ratio: float, rng: np.random.Generator) -> bool:
    """Apply the Metropolis-Hastings test, and return whether the proposal is now current.

    `log_ratio` is the log acceptance ratio without the likelihood ratio. Far from the typical set,
    the reverse proposal is so improbable that every move would be rejected. Early warm-up
    therefore sets `is_greedy`, which also accepts any proposal that increases the likelihood.
    """
    change = context.log_likelihood[1 - context.current] - context.log_likelihood[context.current]
    accept_greedily = (
        context.is_greedy and not context.is_quadratic and change > 0 and log_ratio > -np.inf
    )
    if accept_greedily or change + log_ratio > -rng.standard_exponential():
        context.current = 1 - context.current
        return True
    return False


@compile_kernel
def project_onto_basis(
    likelihood: ConditionalLikelihood, state_index: int, basis: np.ndarray
) -> tuple[float, float]:
    """Return the gradient and the curvature, clipped at 0, in the coefficient of `basis`."""
    context = likelihood.context[0]
    gradient, curvature = row_loops.project_derivatives(
        context.start,
        context.stop,
        basis,
        likelihood.gradient[state_index],
        likelihood.curvature[state_index],
    )
    return gradient, max(curvature, 0.0)


@compile_kernel
def approximate_posterior(
    gradient: float, curvature: float, value: float, prior_precision: float, prior_log_odds: float
) -> SpikeAndSlab:
    """Return a coefficient's posterior under the log-likelihood's expansion at `value`.

    The prior is a spike at zero and, with `prior_log_odds`, a normal slab with `prior_precision`.
    """
    precision_mean, precision = gradient + curvature * value, curvature + prior_precision
    log_bayes_factor = (
        precision_mean * precision_mean / precision - math.log(precision / prior_precision)
    ) / 2
    return precision_mean / precision, precision, prior_log_odds + log_bayes_factor


@compile_kernel
def draw_coefficient(distribution: SpikeAndSlab, rng: np.random.Generator) -> float:
    mean, precision, log_odds = distribution
    if log_odds < 40 and rng.random() * (1 + math.exp(min(-log_odds, 300.0))) >= 1:
        return 0.0
    return mean + rng.standard_normal() / math.sqrt(precision)


@compile_kernel
def compute_log_weight(
    value: float, prior_precision: float, prior_log_odds: float, proposal: SpikeAndSlab
) -> float:
    """Return log(prior density / proposal density) at `value`, up to a constant."""
    mean, precision, log_odds = proposal
    log_odds_against = log_odds if value == 0 else -log_odds
    log_weight = max(log_odds_against, 0.0) + math.log1p(math.exp(-abs(log_odds_against)))
    if value != 0:
        deviation = value - mean
        exponent = precision * deviation * deviation - prior_precision * value * value
        log_weight += prior_log_odds + (exponent - math.log(precision / prior_precision)) / 2
    return log_weight


@compile_kernel
def propose_coefficient(
    likelihood: ConditionalLikelihood,
    basis: np.ndarray,
    value: float,
    prior_precision: float,
    prior_log_odds: float,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Propose a new coefficient of `basis`, whose current coefficient is `value`.

    Returns the proposed value and the `log_ratio` for `accept_or_reject_proposal`. If the proposed
    value equals `value`, no proposed state is evaluated and the caller must skip the test.
    """
    current = likelihood.context[0].current
    gradient, curvature = project_onto_basis(likelihood, current, basis)
    forward = approximate_posterior(gradient, curvature, value, prior_precision, prior_log_odds)
    proposed_value = draw_coefficient(forward, rng)
    if proposed_value == value:
        return value, 0.0
    change = propose_step(likelihood, proposed_value - value, basis)
    if likelihood.context[0].is_quadratic and curvature > 0:  # A Gibbs step: the ratio is 1.
        return proposed_value, -change
    gradient, curvature = project_onto_basis(likelihood, 1 - current, basis)
    reverse = approximate_posterior(
        gradient, curvature, proposed_value, prior_precision, prior_log_odds
    )
    log_ratio = compute_log_weight(proposed_value, prior_precision, prior_log_odds, forward)
    return proposed_value, log_ratio - compute_log_weight(
        value, prior_precision, prior_log_odds, reverse
    )


@compile_kernel
def _compute_log_scale_prior(
    scale: float, quantiles: np.ndarray, factor: ScalePriorFactor
) -> float:
    log_scale = math.log(scale)
    penalty = factor.square_weight * scale * scale + factor.inverse_square_weight / (scale * scale)
    return compute_log_prior(quantiles, log_scale) + factor.power * log_scale - penalty / 2


@compile_kernel
def update_scale(
    likelihood: ConditionalLikelihood,
    basis: np.ndarray,
    scale: float,
    n_values: int,
    sum_of_squares: float,
    quantiles: np.ndarray,
    prior_factor: ScalePriorFactor,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Update the standard deviation of `n_values` normal values, which add `basis` to the fit.

    It interweaves a centred update, which mixes well if the data determine the values, with a
    non-centred update, which mixes well otherwise. `quantiles` tabulates the prior of the log
    scale. Returns the new scale, and the multiplier that the caller must apply to the values.
    """
    # Each update is reversible and their composition is not, so `is_reversible` runs only one.
    is_reversible = likelihood.context[0].is_reversible != 0
    skip_centred = is_reversible and rng.random() < 0.5
    log_density = _compute_log_scale_prior(scale, quantiles, prior_factor)
    proposed_scale = math.sqrt(sum_of_squares / draw_chi_square(n_values * 1.0, rng))
    proposed_log_density = _compute_log_scale_prior(proposed_scale, quantiles, prior_factor)
    if not skip_centred and proposed_log_density - log_density > -rng.standard_exponential():
        scale, log_density = proposed_scale, proposed_log_density
    if is_reversible and not skip_centred:
        return scale, 1.0

    # The proposal assumes a normal prior of similar scale; the acceptance ratio corrects for it.
    ratio = scale / math.exp(quantiles[UNIT_INDEX])
    multiplier, log_ratio = propose_coefficient(
        likelihood, basis, 1.0, ratio * ratio, ALWAYS_INCLUDED, rng
    )
    magnitude = abs(multiplier)
    log_ratio += (
        _compute_log_scale_prior(scale * magnitude, quantiles, prior_factor)
        - math.log(magnitude)
        - log_density
    )
    log_ratio += ratio * ratio * (magnitude * magnitude - 1) / 2
    if multiplier != 1 and accept_or_reject_proposal(likelihood.context[0], log_ratio, rng):
        return scale * magnitude, multiplier
    return scale, 1.0
