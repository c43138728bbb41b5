"""Ridge functions: the smooth nonlinear component of a forest, as in projection pursuit.

A ridge function is amplitude * basis(u), where u is a unit-norm linear combination of up to four
columns, minus a knot. There are two basis functions:

- The hinge basis is a smoothed |u| with its linear trend removed. Sums of these approximate
  curves and products of columns.
- The sigmoid basis is u / sqrt(u^2 + smoothing). It acts as a soft split whose step can be much
  larger than the prior of a tree's leaves allows.

Amplitudes have a spike-and-slab prior, so the data determine how many ridge functions are active.
"""

import math

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.conditional_likelihood import (
    ALWAYS_INCLUDED,
    accept_or_reject_proposal,
    approximate_posterior,
    compute_log_weight,
    draw_coefficient,
    get_scan_index,
    project_onto_basis,
    propose_coefficient,
    propose_step,
)
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.row_loops import HINGE_SMOOTHING
from pstrat.kernels.state import (
    MAX_RIDGE_COLUMNS,
    ConditionalLikelihood,
    ForestState,
    ModelArrays,
    Record,
    Workspace,
)

#: The prior inclusion probability of each column after the first.
COLUMN_PROBABILITY = 0.2
#: The prior standard deviation of the knot.
KNOT_SD = 0.7
#: An amplitude's prior standard deviation, in units of `slope_scale`. A forest with a nonzero
#: `slope_scale_ratio` uses its `scale` instead.
AMPLITUDE_SCALE = 2.0
#: The inclusion probability of a ridge function is Beta(1, RIDGE_SPARSITY).
RIDGE_SPARSITY = 3.0
#: A sigmoid's sharpness is uniform on the integers from 1 to MAX_SHARPNESS.
MAX_SHARPNESS = 4


@compile_kernel
def compute_sigmoid_smoothing(sharpness: int) -> float:
    """Return the sigmoid's smoothing constant, about the square of its half-width."""
    return 8.0 ** (1 - sharpness)


@compile_kernel
def compute_normalization(ridge: Record) -> tuple[float, float, float]:
    """Return the norm of the weights, and the slope and intercept that are added to the basis.

    For normal columns, they approximately detrend and centre a hinge. A sigmoid is only centred.
    """
    sum_of_squares = 0.0
    for k in range(MAX_RIDGE_COLUMNS):
        sum_of_squares += ridge.weight[k] * ridge.weight[k]
    slope = math.tanh(0.8 * ridge.knot)
    if ridge.sharpness:
        return (
            math.sqrt(sum_of_squares),
            0.0,
            slope / math.sqrt(1 + compute_sigmoid_smoothing(ridge.sharpness)),
        )
    intercept = ridge.knot * slope - math.sqrt(
        ridge.knot * ridge.knot + HINGE_SMOOTHING + 2 / math.pi
    )
    return math.sqrt(sum_of_squares), slope, intercept


@compile_kernel
def _evaluate_basis(
    ridge: Record, features: np.ndarray, columns: np.ndarray, context: Record, out: np.ndarray
) -> None:
    """Set `out` to the ridge function at each row, for an amplitude of 1."""
    start, stop = context.start, context.stop
    norm, slope, intercept = compute_normalization(ridge)
    row_loops.fill_rows(start, stop, -ridge.knot, out)
    for k in range(MAX_RIDGE_COLUMNS):
        if ridge.weight[k] != 0:
            values = features[columns[ridge.column[k]]]
            row_loops.add_scaled(start, stop, out, ridge.weight[k] / norm, values, out)
    if ridge.sharpness:
        smoothing = compute_sigmoid_smoothing(ridge.sharpness)
        row_loops.apply_sigmoid_basis(start, stop, out, 1.0, smoothing, intercept, out)
    else:
        row_loops.apply_hinge_basis(start, stop, out, 1.0, slope, intercept, out)


@compile_kernel
def _draw_column(ridge: Record, k: int, n_columns: int, rng: np.random.Generator) -> None:
    """Draw `ridge.column[k]` and `ridge.weight[k]` from the prior."""
    ridge.column[k] = int(rng.random() * n_columns)
    ridge.weight[k] = rng.standard_normal() if k == 0 or rng.random() < COLUMN_PROBABILITY else 0.0


@compile_kernel
def _copy_basis_parameters(source: Record, out: Record) -> None:
    out.knot, out.sharpness = source.knot, source.sharpness
    for k in range(MAX_RIDGE_COLUMNS):
        out.column[k], out.weight[k] = source.column[k], source.weight[k]


@compile_kernel
def _propose_basis_parameters(ridge: Record, n_columns: int, rng: np.random.Generator) -> float:
    """Perturb the sharpness, one column, or the knot and weights, in place.

    Returns the logarithm of the prior ratio times the proposal ratio.
    """
    if ridge.sharpness and rng.random() < 0.2:
        ridge.sharpness = 1 + int(rng.random() * MAX_SHARPNESS)
        return 0.0
    uniform = rng.random()
    if uniform < 0.5:
        # A birth is proposed much more often than the prior includes a column.
        k = int(uniform * 2 * MAX_RIDGE_COLUMNS)
        was_included = ridge.weight[k] != 0
        ridge.column[k] = int(rng.random() * n_columns)
        if k and was_included and rng.random() < 0.5:
            ridge.weight[k] = 0.0
            return math.log(2 * (1 - COLUMN_PROBABILITY) / COLUMN_PROBABILITY)
        ridge.weight[k] = rng.standard_normal()
        return (
            0.0 if was_included else math.log(COLUMN_PROBABILITY / (2 * (1 - COLUMN_PROBABILITY)))
        )
    # A preconditioned Crank-Nicolson step. Its size is log-uniform, to suit any sample size.
    step_size = math.exp(-0.5 - 8 * (uniform - 0.5))
    correlation = math.sqrt(1 - step_size * step_size)
    ridge.knot = correlation * ridge.knot + step_size * KNOT_SD * rng.standard_normal()
    for k in range(MAX_RIDGE_COLUMNS):
        if ridge.weight[k] != 0:
            ridge.weight[k] = correlation * ridge.weight[k] + step_size * rng.standard_normal()
    return 0.0


@compile_kernel
def _propose_basis_swap(
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    amplitude: float,
    prior_precision: float,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Propose replacing `amplitude * workspace.basis` by a multiple of `workspace.proposed_basis`.

    Returns the proposed amplitude and its contribution to the log acceptance ratio.
    """
    context, old_basis, new_basis = likelihood.context[0], workspace.basis, workspace.proposed_basis
    start, stop, current = context.start, context.stop, context.current
    gradient, curvature = project_onto_basis(likelihood, current, new_basis)
    gradient += amplitude * row_loops.sum_cross_curvature(
        start, stop, old_basis, new_basis, likelihood.curvature[current]
    )
    forward = approximate_posterior(gradient, curvature, 0.0, prior_precision, ALWAYS_INCLUDED)
    new_amplitude = draw_coefficient(forward, rng)

    row_loops.scale_rows(start, stop, new_amplitude, new_basis, workspace.step)
    row_loops.add_scaled(start, stop, workspace.step, -amplitude, old_basis, workspace.step)
    propose_step(likelihood, 1.0, workspace.step)
    gradient, curvature = project_onto_basis(likelihood, 1 - current, old_basis)
    gradient += new_amplitude * row_loops.sum_cross_curvature(
        start, stop, old_basis, new_basis, likelihood.curvature[1 - current]
    )
    reverse = approximate_posterior(gradient, curvature, 0.0, prior_precision, ALWAYS_INCLUDED)
    log_ratio = compute_log_weight(new_amplitude, prior_precision, ALWAYS_INCLUDED, forward)
    log_ratio -= compute_log_weight(amplitude, prior_precision, ALWAYS_INCLUDED, reverse)
    return new_amplitude, log_ratio


@compile_kernel
def update_ridges(
    model: ModelArrays,
    forests: ForestState,
    forest_index: int,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    """Update each ridge function of one forest, and add it to the forest's `fit`."""
    forest, fit = forests.settings[forest_index], forests.fit[forest_index]
    context, proposal = likelihood.context[0], workspace.proposed_ridge[0]
    columns, basis = model.forest_columns[forest_index], workspace.basis
    prior_sd = forest.scale if forest.slope_scale_ratio else AMPLITUDE_SCALE * forest.slope_scale
    prior_precision = 1 / (prior_sd * prior_sd)
    first, last = forest.first_ridge, forest.first_ridge + forest.n_ridges
    n_active = 0
    for ridge_index in range(first, last):
        n_active += forests.ridges[ridge_index].amplitude != 0

    for iteration in range(forest.n_ridges):
        ridge = forests.ridges[first + get_scan_index(context, iteration, forest.n_ridges)]
        if ridge.amplitude == 0:  # The full conditional of the basis parameters is their prior.
            ridge.knot = KNOT_SD * rng.standard_normal()
            is_sigmoid = rng.random() < forest.sigmoid_probability
            ridge.sharpness = is_sigmoid * (1 + int(rng.random() * MAX_SHARPNESS))
            for k in range(MAX_RIDGE_COLUMNS):
                _draw_column(ridge, k, forest.n_columns, rng)
        _evaluate_basis(ridge, model.features, columns, context, basis)
        n_active -= ridge.amplitude != 0
        log_odds = math.log((1 + n_active) / (RIDGE_SPARSITY + forest.n_ridges - 1 - n_active))
        for move in range(2):  # The amplitude and then the basis, or the reverse.
            if move == context.is_reversed:
                amplitude, log_ratio = propose_coefficient(
                    likelihood, basis, ridge.amplitude, prior_precision, log_odds, rng
                )
                if amplitude != ridge.amplitude and accept_or_reject_proposal(
                    context, log_ratio, rng
                ):
                    ridge.amplitude = amplitude
            elif ridge.amplitude != 0:
                _copy_basis_parameters(ridge, proposal)
                basis_log_ratio = _propose_basis_parameters(proposal, forest.n_columns, rng)
                _evaluate_basis(
                    proposal, model.features, columns, context, workspace.proposed_basis
                )
                amplitude, log_ratio = _propose_basis_swap(
                    likelihood, workspace, ridge.amplitude, prior_precision, rng
                )
                if accept_or_reject_proposal(context, log_ratio + basis_log_ratio, rng):
                    _copy_basis_parameters(proposal, ridge)
                    ridge.amplitude = amplitude
                    row_loops.scale_rows(
                        context.start, context.stop, 1.0, workspace.proposed_basis, basis
                    )
        if ridge.amplitude != 0:
            n_active += 1
            row_loops.add_scaled(context.start, context.stop, fit, ridge.amplitude, basis, fit)
