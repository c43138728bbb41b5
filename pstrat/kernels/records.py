"""Forests serialised as one record per split or slope, and their evaluation from those records.

| `node` | Meaning of the record |
|---|---|
| 1 to 31 | A split, which adds `step` to the rows that it sends right. Node 1 starts a tree. |
| SLOPE | Adds `step` times its column. Column 0 is all ones, so its slope is the intercept. |
| PROJECTION | Adds `step` times its column to the projection u of the next ridge function. |
| RIDGE_BASIS | Adds `step` times the basis at u, and resets u to 0. `cut` holds the sharpness. |
"""

from typing import NamedTuple

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.jit import compile_entry_point, compile_kernel
from pstrat.kernels.ridge_functions import compute_normalization, compute_sigmoid_smoothing
from pstrat.kernels.state import LEAF, MAX_RIDGE_COLUMNS, N_NODES, ForestState, Record
from pstrat.kernels.vectors import BLOCK_SIZE

#: Its field names and the `node` codes are part of the format of saved fits.
RECORD = np.dtype([("column", "i4"), ("step", "f4"), ("node", "u1"), ("cut", "u1")])
SLOPE, PROJECTION, RIDGE_BASIS = 0, 254, 255


def count_max_records(settings: np.ndarray) -> int:
    """Return an upper bound on the records in one draw of the FOREST array `settings`."""
    n_split_records = settings["n_trees"] * (N_NODES // 2)
    n_ridge_records = settings["n_ridges"] * (2 * MAX_RIDGE_COLUMNS + 2)
    return int((n_split_records + n_ridge_records + settings["n_columns"] + 1).sum())


@compile_kernel
def _write_record(
    records: np.ndarray, offset: int, column: int, step: float, node: int, cut: int
) -> int:
    record = records[offset]
    record.column, record.step, record.node, record.cut = column, step, node, cut
    return offset + 1


@compile_kernel
def _get_leftmost_value(tree: Record, node: int) -> float:
    while tree.column[node] != LEAF:
        node *= 2
    return tree.value[node]


@compile_kernel
def write_forest(
    forests: ForestState, forest_index: int, columns: np.ndarray, records: np.ndarray, offset: int
) -> int:
    """Write one forest to `records[offset:]`, and return the offset after its last record."""
    forest, slopes, intercept = forests.settings[forest_index], forests.slopes[forest_index], 0.0
    # numba would specialise `_write_record` on each literal.
    zero = np.int64(0)
    slope_code = np.int64(SLOPE)
    projection_code = np.int64(PROJECTION)
    basis_code = np.int64(RIDGE_BASIS)
    for tree_index in range(forest.first_tree, forest.first_tree + forest.n_trees):
        tree = forests.trees[tree_index]
        intercept += _get_leftmost_value(tree, zero + 1)
        for node in range(1, N_NODES // 2):
            if tree.column[node] != LEAF:
                step = _get_leftmost_value(tree, 2 * node + 1) - _get_leftmost_value(tree, node)
                column, cut = columns[tree.column[node]], zero + tree.cut[node]
                offset = _write_record(records, offset, column, step, node, cut)
    for j in range(forest.n_columns):
        if slopes[j] != 0:
            offset = _write_record(records, offset, columns[j], slopes[j], slope_code, zero)
    for ridge_index in range(forest.first_ridge, forest.first_ridge + forest.n_ridges):
        ridge = forests.ridges[ridge_index]
        if ridge.amplitude != 0:
            norm, basis_slope, basis_intercept = compute_normalization(ridge)
            intercept += ridge.amplitude * (basis_intercept - basis_slope * ridge.knot)
            offset = _write_record(records, offset, zero, -ridge.knot, projection_code, zero)
            for k in range(MAX_RIDGE_COLUMNS):
                column, weight = columns[ridge.column[k]], ridge.weight[k] / norm
                if weight != 0:
                    offset = _write_record(records, offset, column, weight, projection_code, zero)
                if weight * basis_slope != 0:
                    step = ridge.amplitude * basis_slope * weight
                    offset = _write_record(records, offset, column, step, slope_code, zero)
            offset = _write_record(
                records, offset, zero, ridge.amplitude, basis_code, ridge.sharpness
            )
    return _write_record(records, offset, zero, intercept, slope_code, zero)


class EvaluationWorkspace(NamedTuple):
    """Buffers for `add_forests`, which batches four splits into one row loop.

    Attributes
    ----------
    node_index : ndarray of shape (n_rows,)
        Each row's node in the tree that is being evaluated.
    right_masks : ndarray of shape (4, n_rows)
        The rows that each pending split sends right.
    steps : ndarray of shape (4,)
        The step of each pending split.
    projection : ndarray of shape (n_rows,)
        The argument u of the next ridge function.
    """

    node_index: np.ndarray
    right_masks: np.ndarray
    steps: np.ndarray
    projection: np.ndarray

    @classmethod
    def allocate_buffers(cls, n_rows: int) -> EvaluationWorkspace:
        codes = np.zeros((5, n_rows), np.uint8)
        return cls(codes[0], codes[1:], np.zeros(4), np.zeros(n_rows, np.float32))


@compile_kernel
def _flush_splits(start: int, stop: int, workspace: EvaluationWorkspace, out: np.ndarray) -> None:
    masks, steps = workspace.right_masks, workspace.steps
    row_loops.add_split_steps(start, stop, masks[0], masks[1], masks[2], masks[3], steps, out)
    for k in range(4):
        steps[k] = 0.0


@compile_entry_point
def add_forests(
    records: np.ndarray,
    offsets: np.ndarray,
    features: np.ndarray,
    bins: np.ndarray,
    workspace: EvaluationWorkspace,
    out: np.ndarray,
) -> None:
    """Add the forest in `records[offsets[k]:offsets[k + 1]]` to `out[k]`, for each k.

    `out` has shape (n_forests, n_rows), and `n_rows` must be a multiple of PADDING.
    """
    projection = workspace.projection
    for start in range(0, out.shape[1], BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, out.shape[1])
        for k in range(len(out)):
            n_pending = 0
            for record_index in range(offsets[k], offsets[k + 1]):
                record = records[record_index]
                node, column, step = record.node, record.column, record.step
                cut = np.int64(record.cut)
                if node == RIDGE_BASIS:
                    if cut:
                        smoothing = compute_sigmoid_smoothing(cut)
                        row_loops.apply_sigmoid_basis(
                            start, stop, projection, step, smoothing, 0.0, projection
                        )
                    else:
                        row_loops.apply_hinge_basis(
                            start, stop, projection, step, 0.0, 0.0, projection
                        )
                    row_loops.add_scaled(start, stop, out[k], 1.0, projection, out[k])
                    row_loops.fill_rows(start, stop, 0.0, projection)
                elif node == SLOPE or node == PROJECTION:  # noqa: SIM109 (numba is slow with `in`)
                    total = out[k] if node == SLOPE else projection
                    row_loops.add_scaled(start, stop, total, step, features[column], total)
                else:
                    mask = workspace.right_masks[n_pending]
                    row_loops.route_rows(
                        start, stop, bins[column], cut, node, workspace.node_index, mask
                    )
                    workspace.steps[n_pending], n_pending = step, (n_pending + 1) % 4
                    if not n_pending:
                        _flush_splits(start, stop, workspace, out[k])
            if n_pending:
                _flush_splits(start, stop, workspace, out[k])
