"""The shallow tree whose offers have the largest total gain.

The search is exhaustive over two levels at a time, on binned columns. A greedy regression tree
would split where the gain varies most, which need not be where it changes sign.
"""

from dataclasses import dataclass

import numpy as np

from pstrat.estimands.tree_rules import LeafRule, find_leaf_indices, split_rule
from pstrat.inference.context import InferenceContext

#: A deeper tree has up to 32 leaves, which nobody reads.
MAX_DEPTH = 4
#: The search costs the square of each of these.
_BIN_COUNT, _MAX_COLUMNS = 40, 12
#: Each split must add this share of the mean absolute gain, which keeps trivial leaves out.
_SPLIT_PENALTY = 0.005
#: The bisection steps on the price of an offer that meets a budget.
_PRICE_STEPS = 10

type PolicyLeaves = tuple[tuple[LeafRule, ...], tuple[bool, ...]]


def search_policy_tree(
    context: InferenceContext,
    column_indices: list[int],
    gains: np.ndarray,
    shares: np.ndarray,
    depth: int,
    budget: float,
) -> PolicyLeaves:
    """Return the leaves, and whether each gets an offer. Arrays have shape (n_patterns,).

    If the best tree exceeds `budget`, a price on each offer is raised until the tree meets it.
    """
    raw = context.inputs.patterns.raw
    column_indices = _screen_columns(raw, column_indices, gains, shares)
    bins = np.array([_bin_column(raw[index], shares) for index in column_indices])
    penalty = _SPLIT_PENALTY * np.abs(gains) @ shares

    def find_tree(price: float) -> tuple[PolicyLeaves, np.ndarray]:
        search = _TreeSearch(context, column_indices, bins, shares * (gains - price), penalty)
        leaves, leaf_offers = zip(
            *search.grow_leaves((), np.arange(len(gains)), depth), strict=True
        )
        return (leaves, leaf_offers), np.array(leaf_offers)[find_leaf_indices(leaves, raw)]

    tree, offers = find_tree(0.0)
    if offers @ shares <= budget + 1e-9:
        return tree
    best_tree: PolicyLeaves = ((),), (False,)
    best_value, lower, upper = 0.0, 0.0, float(gains.max())
    for _ in range(_PRICE_STEPS):
        price = (lower + upper) / 2
        tree, offers = find_tree(price)
        if offers @ shares > budget + 1e-9:
            lower = price
            continue
        upper = price
        if (value := offers @ (shares * gains)) > best_value:
            best_tree, best_value = tree, value
    return best_tree


def _screen_columns(
    raw: np.ndarray, column_indices: list[int], gains: np.ndarray, shares: np.ndarray
) -> list[int]:
    """Keep the columns that matter most in a deep regression tree of the gains."""
    if len(column_indices) <= _MAX_COLUMNS:
        return column_indices
    from sklearn.tree import DecisionTreeRegressor

    bins = np.transpose([_bin_column(raw[index], shares) for index in column_indices])
    regressor = DecisionTreeRegressor(max_depth=8, random_state=0)
    importances = regressor.fit(bins, gains / (gains.std() or 1), shares).feature_importances_
    return [column_indices[k] for k in np.argsort(-importances, kind="stable")[:_MAX_COLUMNS]]


def _bin_column(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return each value's rank if there are few, or else its weighted quantile interval."""
    ranks = np.unique(values, return_inverse=True)[1]
    if ranks.max() < _BIN_COUNT:
        return ranks
    rank_shares = np.bincount(ranks, shares)
    midpoints = np.cumsum(rank_shares) - rank_shares / 2
    return np.minimum(midpoints * _BIN_COUNT, _BIN_COUNT - 1).astype(np.intp)[ranks]


@dataclass(frozen=True, eq=False)
class _TreeSearch:
    """Maximises the sum of the `rewards` of the rows with an offer, less `penalty` per split.

    Attributes
    ----------
    bins : ndarray of shape (n_columns, n_patterns)
        The bins of the raw columns `column_indices`.
    """

    context: InferenceContext
    column_indices: list[int]
    bins: np.ndarray
    rewards: np.ndarray
    penalty: float

    def grow_leaves(
        self, rule: LeafRule, rows: np.ndarray, depth: int
    ) -> list[tuple[LeafRule, bool]]:
        total = self.rewards[rows].sum()
        leaf = [(rule, bool(total > 0))]
        if depth == 0:
            return leaf
        values = self._evaluate_splits(rows, has_children=depth > 1) - self.penalty
        column, cut = np.unravel_index(values.argmax(), values.shape)
        is_above = self.bins[column, rows] > cut
        if values[column, cut] <= max(total, 0) or is_above.all() or not is_above.any():
            return leaf
        column_index = self.column_indices[column]
        raw = self.context.inputs.patterns.raw[column_index, rows]
        limits = raw[~is_above].max(), raw[is_above].min()
        below, above = split_rule(self.context, rule, column_index, *limits)
        return [
            *self.grow_leaves(below, rows[~is_above], depth - 1),
            *self.grow_leaves(above, rows[is_above], depth - 1),
        ]

    def _evaluate_splits(self, rows: np.ndarray, has_children: bool) -> np.ndarray:
        """Return the value of each split (n_columns, n_bins), with each child's best split."""
        bins, rewards = self.bins[:, rows], self.rewards[rows]
        below = np.array([np.bincount(column, rewards, _BIN_COUNT) for column in bins]).cumsum(1)
        totals = np.array([below, below[:, -1:] - below])
        child_values = totals.clip(0)
        for index, column in enumerate(bins * _BIN_COUNT if has_children else ()):
            cell_sums = np.array([np.bincount(column + b, rewards, _BIN_COUNT**2) for b in bins])
            corners = cell_sums.reshape(-1, _BIN_COUNT, _BIN_COUNT).cumsum(1).cumsum(2)
            for side, parts in enumerate((corners, corners[:, -1:] - corners)):
                best_part = np.maximum(parts, totals[side, index, :, None] - parts).max(axis=(0, 2))
                child_values[side, index] = np.maximum(
                    child_values[side, index], best_part - self.penalty
                )
        return child_values.sum(axis=0)
