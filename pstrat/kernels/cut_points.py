"""Random-walk Metropolis updates of a tree's cut points, at any depth, with its leaf values fixed.

Grow, prune and change moves cannot alter a split that has splits below it. Without this update, an
inaccurate cut near the root persists, and other trees have to compensate for it.
"""

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.conditional_likelihood import (
    accept_or_reject_proposal,
    get_scan_index,
    propose_step,
)
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.regions import add_region_steps
from pstrat.kernels.state import (
    LEAF,
    N_NODES,
    ConditionalLikelihood,
    ForestState,
    ModelArrays,
    Record,
    Workspace,
)
from pstrat.kernels.trees import list_nodes

#: The probability that a tree gets a proposal in one sweep.
_PROPOSAL_PROBABILITY = 0.15
#: The maximum distance of a proposal, in cut points.
_MAX_SHIFT = 6


@compile_kernel
def assign_leaves(
    model: ModelArrays,
    forest_index: int,
    tree: Record,
    context: Record,
    out: np.ndarray,
    workspace: Workspace,
) -> None:
    """Set `out` to each row's leaf index in `tree`, which belongs to forest `forest_index`."""
    start, stop = context.start, context.stop
    row_loops.fill_rows(start, stop, 1, out)
    for node in range(1, N_NODES // 2):
        if tree.column[node] != LEAF:
            bins = model.bins[model.forest_columns[forest_index, tree.column[node]]]
            row_loops.route_rows(start, stop, bins, tree.cut[node], node, out, workspace.right_mask)


@compile_kernel
def update_cut_points(
    model: ModelArrays,
    forests: ForestState,
    forest_index: int,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    rng: np.random.Generator,
) -> None:
    """Propose shifting one cut in each of a random subset of the forest's trees.

    The proposal is symmetric and the prior is uniform, so the test uses only the likelihood ratio.
    """
    forest, columns = forests.settings[forest_index], model.forest_columns[forest_index]
    context, regions, step = likelihood.context[0], workspace.regions[0], workspace.step
    start, stop, tree_sum = context.start, context.stop, forests.tree_sum[forest_index]
    for iteration in range(forest.n_trees):
        tree_index = forest.first_tree + get_scan_index(context, iteration, forest.n_trees)
        tree = forests.trees[tree_index]
        if tree.column[1] == LEAF or rng.random() >= _PROPOSAL_PROBABILITY:
            continue
        n_leaves, _ = list_nodes(tree, regions)
        node = regions.code[int(rng.random() * n_leaves)] >> 1
        while node > 1 and rng.random() < 0.5:
            node >>= 1
        old_cut, uniform = np.int64(tree.cut[node]), 2 * rng.random() - 1
        shift = 1 + int(_MAX_SHIFT * uniform * uniform)
        new_cut = old_cut + shift if uniform > 0 else old_cut - shift
        if not 0 <= new_cut < model.n_cuts[columns[tree.column[node]]]:
            continue

        tree.cut[node] = new_cut
        old_leaf_index, new_leaf_index = forests.leaf_indices[tree_index], workspace.region_codes
        assign_leaves(model, forest_index, tree, context, new_leaf_index, workspace)
        # `step` becomes the tree's proposed value minus its current value, at each row.
        for k in range(n_leaves):
            regions.step[k] = -tree.value[regions.code[k]]
        add_region_steps(start, stop, workspace.zeros, old_leaf_index, regions, n_leaves, step)
        for k in range(n_leaves):
            regions.step[k] = -regions.step[k]
        add_region_steps(start, stop, step, new_leaf_index, regions, n_leaves, step)
        propose_step(likelihood, 1.0, step)
        if accept_or_reject_proposal(context, 0.0, rng):
            row_loops.copy_rows(start, stop, new_leaf_index, old_leaf_index)
            row_loops.add_scaled(start, stop, tree_sum, 1.0, step, tree_sum)
        else:
            tree.cut[node] = old_cut
