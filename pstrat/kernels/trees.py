"""Metropolis-Hastings updates of one forest's trees.

Leaf values are conjugate under the quadratic expansion of the log-likelihood. The first stage
accepts or rejects a grow, prune or change move with the leaves integrated out, and then draws all
leaves. The second stage tests the result against the exact likelihood, as `conditional_likelihood`
describes. It is skipped if the log-likelihood is quadratic or `surrogate` has replaced it.

The tree prior does not depend on the data, so leaves may be empty. A node at depth d splits with
probability `split_probability[d]`, on a column drawn from a Polya urn, at a uniformly drawn cut.
"""

import math

import numpy as np

from pstrat.kernels import leaves, row_loops
from pstrat.kernels.conditional_likelihood import (
    accept_or_reject_proposal,
    get_scan_index,
    run_routine,
)
from pstrat.kernels.jit import compile_inline, compile_kernel
from pstrat.kernels.priors import draw_chi_square
from pstrat.kernels.regions import (
    add_region_steps,
    clip_curvatures,
    derive_first_region,
    sum_regions,
)
from pstrat.kernels.row_loops import RIGHT_FLAG
from pstrat.kernels.state import (
    LEAF,
    MAX_DEPTH,
    ConditionalLikelihood,
    ForestState,
    ModelArrays,
    Record,
    Workspace,
)
from pstrat.kernels.vectors import BLOCK_SIZE

NO_MOVE, GROW, PRUNE, CHANGE = range(4)


@compile_kernel
def list_nodes(tree: Record, regions: Record) -> tuple[int, int]:
    """Fill `regions.code` with the leaves, and `regions.prunable_node`; return both counts."""
    n_leaves = n_prunable = 0
    node = 1
    while node:
        while tree.column[node] != LEAF:
            node *= 2
        regions.code[n_leaves] = node
        n_leaves += 1
        if node & 1 == 0 and tree.column[node + 1] == LEAF:
            regions.prunable_node[n_prunable] = node >> 1
            n_prunable += 1
        while node & 1:
            node >>= 1
        node += node > 0
    # A row loop may read one region past the end, so append codes that match no row.
    for k in range(n_leaves, n_leaves + 3):
        regions.code[k] = 0
    return n_leaves, n_prunable


@compile_kernel
def sum_squared_leaves(forest: Record, tree: Record, regions: Record, n_leaves: int) -> float:
    """Return `n_trees` times the sum of squares of the leaves that `list_nodes` has listed."""
    total = 0.0
    for k in range(n_leaves):
        total += tree.value[regions.code[k]] ** 2
    return forest.n_trees * total


@compile_kernel
def draw_relative_precision(
    forest: Record, sum_of_squares: float, n_leaves: int, rng: np.random.Generator
) -> float:
    """Draw the factor on one tree's prior precision, given which its t leaves are normal.

    The factor is redrawn before each use, so it is not part of the chain's state.
    """
    if not forest.leaf_df:
        return 1.0
    rate = forest.leaf_df + sum_of_squares / (forest.scale * forest.scale)
    return draw_chi_square(forest.leaf_df + n_leaves, rng) / rate


@compile_kernel
def _draw_column(forest: Record, split_counts: np.ndarray, n_splits: int, uniform: float) -> int:
    """Draw a split column from the Polya urn of the forest's `n_splits` other splits."""
    threshold = uniform * (n_splits + forest.concentration)
    if threshold >= n_splits:
        fraction = (threshold - n_splits) / forest.concentration
        return min(int(fraction * forest.n_columns), forest.n_columns - 1)
    column = 0
    while threshold >= split_counts[column]:
        threshold -= split_counts[column]
        column += 1
    return column


@compile_kernel
def _choose_move(
    forest: Record, tree: Record, regions: Record, n_leaves: int, n_prunable: int, uniform: float
) -> tuple[int, int, float]:
    """Choose a leaf to grow, or a prunable node to prune or change.

    Returns the move, its node, and its prior ratio times its proposal ratio.
    """
    n_choices = n_leaves + n_prunable
    choice = int(uniform * 2 * n_choices)
    if choice < 2 * n_leaves:
        move, node = GROW, regions.code[choice >> 1]
    else:
        move, node = PRUNE + (choice & 1), regions.prunable_node[(choice >> 1) - n_leaves]
    depth = 0
    while node >> (depth + 1):
        depth += 1
    if depth == MAX_DEPTH:
        return NO_MOVE, node, 1.0
    if move == CHANGE:
        return move, node, 1.0
    p_split, p_leaf = forest.split_probability[depth], 1 - forest.split_probability[depth + 1]
    split_odds = p_split * p_leaf * p_leaf / (1 - p_split)
    # A split adds one leaf and one prunable node, but its parent may cease to be prunable.
    n_added = 1 if node > 1 and tree.column[node ^ 1] == LEAF else 2
    if move == GROW:
        return move, node, split_odds * n_choices / (2 * (n_choices + n_added))
    return move, node, 2 * n_choices / ((n_choices - n_added) * split_odds)


@compile_kernel
def _list_regions(move: int, node: int, n_leaves: int, tree: Record, regions: Record) -> int:
    """Append the regions that the proposed cut creates, and map each to its leaf in both trees.

    Resets the regions' sums, and returns the number of regions.
    """
    n_regions = n_leaves
    if move == GROW:
        regions.code[n_regions] = node + RIGHT_FLAG
        n_regions += 1
    elif move == CHANGE:
        regions.code[n_regions] = 2 * node + RIGHT_FLAG
        regions.code[n_regions + 1] = 2 * node + 1 + RIGHT_FLAG
        n_regions += 2
    for k in range(n_regions):
        code = regions.code[k]
        old_leaf = new_leaf = code & (RIGHT_FLAG - 1)
        if (move == GROW and old_leaf == node) or (move == CHANGE and old_leaf >> 1 == node):
            new_leaf = 2 * node + (code >= RIGHT_FLAG)
        elif move == PRUNE and old_leaf >> 1 == node:
            new_leaf = node
        regions.node[0, k], regions.node[1, k] = old_leaf, new_leaf
        regions.value[0, k] = tree.value[old_leaf]
        regions.gradient[k] = regions.curvature[k] = 0.0
        for structure in range(2):
            representative = 0
            while regions.node[structure, representative] != regions.node[structure, k]:
                representative += 1
            regions.representative[structure, k] = representative
    return n_regions


@compile_inline
def _evaluate_proposal(
    likelihood: ConditionalLikelihood,
    region_codes: np.ndarray,
    zeros: np.ndarray,
    regions: Record,
    n_regions: int,
) -> None:
    """Propose `regions.step`, and recompute the regions' sums at the proposed fit.

    The three loops share each block of rows, so that it stays in the CPU cache.
    """
    context, fit = likelihood.context[0], likelihood.fit
    current, proposed = context.current, 1 - context.current
    for k in range(n_regions):
        regions.gradient[k] = regions.curvature[k] = 0.0
    log_likelihood = 0.0
    for start in range(context.start, context.stop, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, context.stop)
        add_region_steps(start, stop, fit[current], region_codes, regions, n_regions, fit[proposed])
        log_likelihood += run_routine(context.evaluate_address, likelihood, proposed, start, stop)
        gradient, curvature = likelihood.gradient[proposed], likelihood.curvature[proposed]
        sum_regions(
            start, stop, region_codes, gradient, curvature, zeros, regions, np.int64(0), n_regions
        )
    context.log_likelihood[proposed] = log_likelihood
    clip_curvatures(n_regions, regions)


@compile_kernel
def update_trees(
    model: ModelArrays,
    forests: ForestState,
    forest_index: int,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    """Update each tree of one forest once, and its `tree_sum`.

    If the log-likelihood is quadratic, the rows' gradients are held at `tree_sum = 0` throughout,
    and the sums over all rows are maintained, so that region 0's sums follow by subtraction.
    """
    forest, split_counts = forests.settings[forest_index], forests.split_counts[forest_index]
    context, regions = likelihood.context[0], workspace.regions[0]
    start, stop, zeros = context.start, context.stop, workspace.zeros
    typical_precision = forest.n_trees / (forest.scale * forest.scale)
    # Indices of the current and proposed tree. numba would specialise each callee on a literal.
    old, new = np.int64(0), np.int64(1)
    zero, one = np.int64(0), np.int64(1)
    n_splits = 0
    for column in range(forest.n_columns):
        n_splits += split_counts[column]
    tree_sum, total_gradient, total_curvature = forests.tree_sum[forest_index], 0.0, 0.0
    if context.is_quadratic:
        gradient, curvature = (
            likelihood.gradient[context.current],
            likelihood.curvature[context.current],
        )
        total_gradient, total_curvature = row_loops.sum_derivatives(
            start, stop, gradient, curvature
        )
        row_loops.shift_gradient(start, stop, gradient, curvature, -1.0, tree_sum, gradient)

    for iteration in range(forest.n_trees):
        tree_index = forest.first_tree + get_scan_index(context, iteration, forest.n_trees)
        tree, leaf_index = forests.trees[tree_index], forests.leaf_indices[tree_index]
        n_leaves, n_prunable = list_nodes(tree, regions)
        sum_of_squares = sum_squared_leaves(forest, tree, regions, n_leaves)
        prior_precision = typical_precision * draw_relative_precision(
            forest, sum_of_squares, n_leaves, rng
        )
        move, node, move_ratio = _choose_move(
            forest, tree, regions, n_leaves, n_prunable, rng.random()
        )
        if tree.column[node] != LEAF:
            split_counts[tree.column[node]] -= 1
            n_splits -= 1
        codes, column, cut = leaf_index, LEAF, 0
        if move != NO_MOVE and move != PRUNE:
            column = _draw_column(forest, split_counts, n_splits, rng.random())
            feature = model.forest_columns[forest_index, column]
            cut = int(rng.random() * model.n_cuts[feature])
            first_leaf, second_leaf = (node, node) if move == GROW else (2 * node, 2 * node + 1)
            codes = workspace.region_codes
            row_loops.mark_right_rows(
                start, stop, leaf_index, model.bins[feature], cut, first_leaf, second_leaf, codes
            )
        n_regions = _list_regions(move, node, n_leaves, tree, regions)

        # First stage: choose the structure with the leaves integrated out, and draw its leaves.
        gradient, curvature = (
            likelihood.gradient[context.current],
            likelihood.curvature[context.current],
        )
        if context.is_quadratic:
            sum_regions(start, stop, codes, gradient, curvature, tree_sum, regions, one, n_regions)
            if not derive_first_region(total_gradient, total_curvature, n_regions, regions):
                sum_regions(start, stop, codes, gradient, curvature, tree_sum, regions, zero, one)
            accepted = leaves.has_proper_posteriors(n_regions, prior_precision, regions)
        else:
            sum_regions(start, stop, codes, gradient, curvature, zeros, regions, zero, n_regions)
            clip_curvatures(n_regions, regions)
            accepted = True
        forward_ratio = leaves.compute_acceptance_ratio(
            move_ratio, old, n_regions, prior_precision, regions
        )
        structure = np.int64(move != NO_MOVE and rng.random() < forward_ratio)
        if structure:
            leaves.compute_posteriors(structure, old, n_regions, prior_precision, regions)
        leaves.draw_values(structure, n_regions, regions, rng)

        # Second stage: correct for the error of the quadratic expansion.
        if not context.is_quadratic:
            log_ratio = leaves.compute_log_weight(
                structure, new, n_regions, prior_precision, regions
            )
            _evaluate_proposal(likelihood, codes, zeros, regions, n_regions)
            reverse_ratio = leaves.compute_acceptance_ratio(
                move_ratio, new, n_regions, prior_precision, regions
            )
            log_ratio -= leaves.compute_log_weight(old, old, n_regions, prior_precision, regions)
            if structure:
                log_ratio += math.log(
                    move_ratio * min(1.0, 1 / reverse_ratio) / min(1.0, forward_ratio)
                )
            elif move != NO_MOVE:
                log_ratio += math.log(max(1 - reverse_ratio, 1e-300) / (1 - forward_ratio))
            accepted = accept_or_reject_proposal(context, log_ratio, rng)

        if accepted:
            add_region_steps(start, stop, tree_sum, codes, regions, n_regions, tree_sum)
            for k in range(n_regions):
                total_gradient -= regions.step[k] * regions.curvature[k]
                new_leaf = regions.node[structure, k]
                tree.value[new_leaf] = regions.value[1, k]
                if new_leaf != regions.node[0, k]:
                    row_loops.relabel_region(
                        start, stop, codes, regions.code[k], new_leaf, leaf_index
                    )
            if structure:
                tree.column[node], tree.cut[node] = column, cut
        if tree.column[node] != LEAF:
            split_counts[tree.column[node]] += 1
            n_splits += 1

    if context.is_quadratic:
        gradient, curvature = (
            likelihood.gradient[context.current],
            likelihood.curvature[context.current],
        )
        row_loops.shift_gradient(start, stop, gradient, curvature, 1.0, tree_sum, gradient)
