"""Surrogate transitions: update a whole forest under a quadratic likelihood, then test once.

The exact likelihood costs several times as much per row as its second-order expansion. The
surrogate is the expansion at the running mean of the term's value, the expansion point. The
forest's updates scan forwards or backwards with equal probability, so their composition is
reversible under the surrogate. One Metropolis-Hastings test of the exact likelihood against the
surrogate then leaves the posterior invariant (Liu 2001, section 9.4.3).

Far from the expansion point nearly every such transition is rejected, so some sweeps test each
update against the exact likelihood instead. The expansion point has diminishing adaptation, as
Roberts and Rosenthal (2007) require.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pstrat.kernels import row_loops
from pstrat.kernels.conditional_likelihood import (
    accept_or_reject_proposal,
    propose_step,
    run_routine,
)
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.state import ConditionalLikelihood, ForestSnapshot, ForestState, Record

#: The rejection rate at which the surrogate saves no time.
_BREAK_EVEN_REJECTION_RATE = 0.75
#: The number of a forest's initial sweeps that use the exact likelihood.
_INITIAL_EXACT_SWEEPS = 4
#: After those, the minimum probability of an exact sweep, and also of a surrogate sweep.
_MIN_SWEEP_PROBABILITY = 0.04
#: A running mean has most of its weight on the last 1 / _FORGETTING_RATE of the sweeps.
_FORGETTING_RATE = 4.0
#: Newton's method for the expansion point's offset. The damping is added to the curvature.
_MAX_NEWTON_STEPS, _NEWTON_DAMPING, _NEWTON_TOLERANCE = 3, 4.0, 0.08


@compile_kernel
def _compute_update_weight(n_previous: int) -> float:
    """Return the weight of the newest value in a running mean of `n_previous` earlier values."""
    return _FORGETTING_RATE / (_FORGETTING_RATE + n_previous)


@compile_kernel
def update_expansion_point(
    forests: ForestState, forest_index: int, context: Record, term_value: np.ndarray
) -> None:
    """Add `term_value` to the forest's running mean."""
    forest, point = forests.settings[forest_index], forests.expansion_points[forest_index]
    weight = _compute_update_weight(forest.n_sweeps)
    row_loops.update_running_mean(context.start, context.stop, weight, term_value, point)


@compile_kernel
def choose_surrogate(forest: Record, context: Record, rng: np.random.Generator) -> bool:
    """Draw whether this sweep uses the surrogate. The probability falls with its rejection rate."""
    if context.is_quadratic or context.is_greedy or forest.n_sweeps < _INITIAL_EXACT_SWEEPS:
        return False
    ratio = forest.surrogate_rejection_rate / _BREAK_EVEN_REJECTION_RATE
    return rng.random() >= min(
        _MIN_SWEEP_PROBABILITY + ratio * ratio * ratio, 1 - _MIN_SWEEP_PROBABILITY
    )


@compile_kernel
def switch_to_surrogate(expansion_point: np.ndarray, likelihood: ConditionalLikelihood) -> None:
    """Replace the selected term's likelihood by its expansion at `expansion_point + offset`.

    With few compliers, the terms' intercepts vary widely and are strongly correlated. Newton steps
    therefore choose a constant offset. It depends only on the other terms, which keeps the
    transition reversible.
    """
    context = likelihood.context[0]
    start, stop, current, proposed = (
        context.start,
        context.stop,
        context.current,
        1 - context.current,
    )
    point, gradient, curvature = likelihood.fit[proposed], likelihood.gradient, likelihood.curvature
    offset = 0.0
    for _ in range(_MAX_NEWTON_STEPS):
        row_loops.add_scalar(start, stop, expansion_point, offset, point)
        run_routine(context.evaluate_address, likelihood, proposed, start, stop)
        score, information = row_loops.sum_derivatives(
            start, stop, gradient[proposed], curvature[proposed]
        )
        step = min(max(score / (abs(information) + _NEWTON_DAMPING), -1.0), 1.0)
        if abs(step) < _NEWTON_TOLERANCE:
            break
        offset += step
    displacement = point  # Overwritten in place.
    row_loops.add_scaled(start, stop, likelihood.fit[current], -1.0, point, displacement)
    row_loops.shift_gradient(
        start, stop, gradient[proposed], curvature[proposed], 1.0, displacement, gradient[current]
    )
    row_loops.scale_rows(start, stop, 1.0, curvature[proposed], curvature[current])
    context.is_quadratic, context.exact_log_likelihood = True, context.log_likelihood[current]


@compile_kernel
def accept_or_reject_sweep(
    forest: Record,
    likelihood: ConditionalLikelihood,
    initial_value: np.ndarray,
    step: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Restore the exact likelihood, and test the term's move to `initial_value + step`.

    After a rejection, the caller must restore the forest and call `select_term` again.
    """
    context = likelihood.context[0]
    log_ratio = propose_step(likelihood, -1.0, step)
    context.is_quadratic = False
    context.log_likelihood[context.current] = context.exact_log_likelihood
    row_loops.scale_rows(
        context.start, context.stop, 1.0, initial_value, likelihood.fit[context.current]
    )
    propose_step(likelihood, 1.0, step)
    accepted = accept_or_reject_proposal(context, log_ratio, rng)
    forest.n_surrogate_sweeps += 1
    weight = _compute_update_weight(_INITIAL_EXACT_SWEEPS + forest.n_surrogate_sweeps)
    forest.surrogate_rejection_rate += weight * (1 - accepted - forest.surrogate_rejection_rate)
    return accepted


def _declare_copy_array(context: Any, source: Any, out: Any) -> Any:
    """Copy a contiguous array to the start of `out`. A loop over records would compile slowly."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        origin, destination = (
            context.make_array(source)(context, builder, value) for value in values
        )
        cgutils.raw_memcpy(builder, destination.data, origin.data, origin.nitems, origin.itemsize)

    return types.void(source, out), generate_code


_copy_array: Any = intrinsic(_declare_copy_array)


@compile_kernel
def save_forest(forests: ForestState, forest_index: int, snapshot: ForestSnapshot) -> None:
    """Copy a forest's parameters to `snapshot`. Its arrays by row can be recomputed from them."""
    forest = forests.settings[forest_index]
    _copy_array(forests.trees[forest.first_tree :][: forest.n_trees], snapshot.trees)
    _copy_array(forests.ridges[forest.first_ridge :][: forest.n_ridges], snapshot.ridges)
    _copy_array(forests.slopes[forest_index], snapshot.slopes)
    _copy_array(forests.split_counts[forest_index], snapshot.split_counts)


@compile_kernel
def restore_forest(forests: ForestState, forest_index: int, snapshot: ForestSnapshot) -> None:
    forest = forests.settings[forest_index]
    _copy_array(snapshot.trees[: forest.n_trees], forests.trees[forest.first_tree :])
    _copy_array(snapshot.ridges[: forest.n_ridges], forests.ridges[forest.first_ridge :])
    _copy_array(snapshot.slopes, forests.slopes[forest_index])
    _copy_array(snapshot.split_counts, forests.split_counts[forest_index])
