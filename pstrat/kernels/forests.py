"""One forest's update: its trees, cut points, slopes and ridge functions, then its scale."""

import numpy as np

from pstrat.kernels import row_loops, surrogate
from pstrat.kernels.conditional_likelihood import (
    ScalePriorFactor,
    get_scan_index,
    select_term,
    update_scale,
)
from pstrat.kernels.cut_points import assign_leaves, update_cut_points
from pstrat.kernels.jit import compile_inline, compile_kernel
from pstrat.kernels.regions import add_region_steps
from pstrat.kernels.ridge_functions import update_ridges
from pstrat.kernels.slopes import SLOPE_DF, draw_slope_precision, update_slopes
from pstrat.kernels.state import (
    N_NODES,
    NONE,
    ConditionalLikelihood,
    ForestState,
    ModelArrays,
    Record,
    Workspace,
)
from pstrat.kernels.trees import (
    draw_relative_precision,
    list_nodes,
    sum_squared_leaves,
    update_trees,
)

TREES, CUT_POINTS, SLOPES, RIDGES = range(4)
N_COMPONENTS = 4
#: Sweeps between recomputations of `tree_sum`, whose incremental updates accumulate rounding error.
_RECOMPUTE_INTERVAL = 32


@compile_kernel
def _recompute_tree_sum(
    forests: ForestState, forest_index: int, context: Record, regions: Record
) -> None:
    forest, tree_sum = forests.settings[forest_index], forests.tree_sum[forest_index]
    start, stop = context.start, context.stop
    row_loops.fill_rows(start, stop, 0.0, tree_sum)
    for tree_index in range(forest.first_tree, forest.first_tree + forest.n_trees):
        tree, leaf_index = forests.trees[tree_index], forests.leaf_indices[tree_index]
        n_leaves, _ = list_nodes(tree, regions)
        for k in range(n_leaves):
            regions.step[k] = tree.value[regions.code[k]]
        add_region_steps(start, stop, tree_sum, leaf_index, regions, n_leaves, tree_sum)


@compile_kernel
def _compute_scale_prior_factor(forests: ForestState, forest: Record) -> ScalePriorFactor:
    """Return the prior of the slope precision and ridge amplitudes, as a function of `scale`."""
    if not forest.slope_scale_ratio:
        return ScalePriorFactor(0.0, 0.0, 0.0)
    n_active, sum_of_squares = 0, 0.0
    for ridge in forests.ridges[forest.first_ridge : forest.first_ridge + forest.n_ridges]:
        n_active += ridge.amplitude != 0
        sum_of_squares += ridge.amplitude * ridge.amplitude
    square_weight = (
        SLOPE_DF * forest.slope_scale_ratio * forest.slope_scale_ratio * forest.slope_precision
    )
    return ScalePriorFactor(SLOPE_DF - n_active, square_weight, sum_of_squares)


@compile_kernel
def update_tree_scale(
    model: ModelArrays,
    forests: ForestState,
    forest_index: int,
    likelihood: ConditionalLikelihood,
    regions: Record,
    rng: np.random.Generator,
) -> None:
    """Update the forest's `scale`, and rescale its leaf values accordingly."""
    forest = forests.settings[forest_index]
    tree_sum, fit = forests.tree_sum[forest_index], forests.fit[forest_index]
    trees = forests.trees[forest.first_tree : forest.first_tree + forest.n_trees]
    n_values, sum_of_squares = np.int64(0), 0.0
    for tree in trees:
        n_leaves, _ = list_nodes(tree, regions)
        n_values += n_leaves
        tree_squares = sum_squared_leaves(forest, tree, regions, n_leaves)
        sum_of_squares += tree_squares * draw_relative_precision(
            forest, tree_squares, n_leaves, rng
        )
    quantiles, context = model.prior_quantiles[forest.scale_prior_index], likelihood.context[0]
    forest.scale, multiplier = update_scale(
        likelihood,
        tree_sum,
        forest.scale,
        n_values,
        sum_of_squares,
        quantiles,
        _compute_scale_prior_factor(forests, forest),
        rng,
    )
    row_loops.add_scaled(context.start, context.stop, fit, multiplier - 1, tree_sum, fit)
    row_loops.scale_rows(context.start, context.stop, multiplier, tree_sum, tree_sum)
    for tree in trees:
        for node in range(N_NODES):
            tree.value[node] *= multiplier


@compile_inline
def update_forest(
    model: ModelArrays,
    forests: ForestState,
    term_index: int,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    """Update the forest of term `term_index`, which `select_term` must have selected."""
    term, initial_value = model.terms[term_index], likelihood.term_values[term_index]
    context, regions, snapshot = likelihood.context[0], workspace.regions[0], workspace.snapshot
    forest_index, start, stop = term.forest_index, context.start, context.stop
    forest, fit = forests.settings[forest_index], forests.fit[forest_index]
    if forest.slope_scale:
        draw_slope_precision(forests, forest_index, rng)
    use_surrogate = surrogate.choose_surrogate(forest, context, rng)
    context.is_reversed = (use_surrogate or context.is_reversible != 0) and rng.random() < 0.5
    if use_surrogate:
        surrogate.save_forest(forests, forest_index, snapshot)
        row_loops.scale_rows(start, stop, 1.0, fit, snapshot.fit)
        surrogate.switch_to_surrogate(forests.expansion_points[forest_index], likelihood)

    row_loops.fill_rows(start, stop, 0.0, fit)
    for iteration in range(N_COMPONENTS):
        component = get_scan_index(context, iteration, np.int64(N_COMPONENTS))
        if component == TREES:
            update_trees(model, forests, forest_index, likelihood, workspace, rng)
        elif component == CUT_POINTS:
            update_cut_points(model, forests, forest_index, likelihood, workspace, rng)
        elif component == SLOPES and forest.slope_scale:
            update_slopes(model, forests, forest_index, likelihood, rng)
        elif component == RIDGES and forest.slope_scale:
            update_ridges(model, forests, forest_index, likelihood, workspace, rng)
    if forest.n_sweeps % _RECOMPUTE_INTERVAL == 0:
        _recompute_tree_sum(forests, forest_index, context, regions)
    row_loops.add_scaled(start, stop, fit, 1.0, forests.tree_sum[forest_index], fit)

    if use_surrogate:
        row_loops.add_scaled(start, stop, fit, -1.0, snapshot.fit, workspace.step)
        if not surrogate.accept_or_reject_sweep(
            forest, likelihood, initial_value, workspace.step, rng
        ):
            surrogate.restore_forest(forests, forest_index, snapshot)
            for tree_index in range(forest.first_tree, forest.first_tree + forest.n_trees):
                tree, leaf_index = forests.trees[tree_index], forests.leaf_indices[tree_index]
                assign_leaves(model, forest_index, tree, context, leaf_index, workspace)
            _recompute_tree_sum(forests, forest_index, context, regions)
            row_loops.scale_rows(start, stop, 1.0, snapshot.fit, fit)
            select_term(likelihood, term, term_index)

    if forest.scale_prior_index != NONE and not context.is_reversible:
        update_tree_scale(model, forests, forest_index, likelihood, regions, rng)
    if not context.is_quadratic:
        surrogate.update_expansion_point(
            forests, forest_index, context, likelihood.fit[context.current]
        )
    forest.n_sweeps += 1
