"""Grouping factors: blocks and high-cardinality categories, stored as integer codes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class GroupingFactor:
    """A categorical variable. `codes`, of shape (n_rows,), holds indices into `labels`."""

    name: str
    labels: tuple[str, ...]
    codes: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, rows: NDArray) -> GroupingFactor:
        """Select rows, and keep every label."""
        return replace(self, codes=self.codes[rows])

    def sum_by_level(self, values: NDArray) -> NDArray[np.float64]:
        """Sum `values` within each level: shape (n_levels,)."""
        return np.bincount(self.codes, values, len(self))

    def average_by_level(self, values: NDArray, weights: NDArray) -> NDArray[np.float64]:
        """Return each level's weighted mean, or 0 if it has no weight: shape (n_levels,)."""
        level_weights = self.sum_by_level(weights)
        return self.sum_by_level(weights * values) / np.where(level_weights > 0, level_weights, 1)

    def build_indicators(self) -> NDArray[np.float64]:
        """Return the one-hot encoding: shape (n_rows, n_levels)."""
        return (self.codes[:, None] == np.arange(len(self))).astype(np.float64)


def is_high_cardinality(n_levels: int, n_rows: int) -> bool:
    """Whether a category has too many levels, or too few rows per level, for one-hot encoding."""
    return n_levels > 30 or (n_levels > 10 and n_rows < 15 * n_levels)


def is_constant_within(values: NDArray, units: NDArray) -> bool:
    """Whether all the rows of each unit have the same value."""
    unit_values = np.zeros(units.max() + 1, values.dtype)
    unit_values[units] = values
    return bool((unit_values[units] == values).all())
