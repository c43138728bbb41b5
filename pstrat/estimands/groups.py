"""Groups of fitted rows, defined by their covariates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.arguments import require_count
from pstrat.model.inputs import ModelInputs

#: A numeric covariate with more values than this is cut into intervals.
_MAX_DISCRETE_VALUES = 10
_DEFAULT_BINS = 5
#: Each interval costs a pass over the draws, and a row of the result.
_MAX_BINS = 1000


@dataclass(frozen=True, eq=False)
class RowGroups:
    """A partition of the fitted rows.

    Attributes
    ----------
    codes : ndarray of shape (n_rows,)
        Each row's group, or -1 for none.
    labels : Index of length n_groups
    positions : ndarray of shape (n_groups,), optional
        Each group's median, if the groups are intervals of one numeric covariate.
    """

    codes: np.ndarray
    labels: pd.Index
    positions: np.ndarray | None = None

    def select_rows(self, rows: np.ndarray) -> RowGroups:
        """Keep the rows in the boolean mask `rows`, and drop the groups that become empty."""
        codes = np.where(rows, self.codes, -1)
        kept_codes = np.unique(codes[codes >= 0])
        if not len(kept_codes):
            raise ValueError(
                f"The selection keeps 0 of the {len(codes):,} rows. Relax it, as with a lower trim."
            )
        positions = None if self.positions is None else self.positions[kept_codes]
        return RowGroups(
            np.where(codes < 0, -1, np.searchsorted(kept_codes, codes)),
            self.labels[kept_codes],
            positions,
        )


def find_groups(
    table: pd.DataFrame, inputs: ModelInputs, by: Any, bins: int | Sequence[float] | None
) -> RowGroups:
    """Group the rows by each value or interval of the covariates `by`; None gives one group."""
    sources = inputs.sources
    is_list = isinstance(by, list | tuple) and str(by) not in sources
    names = [] if by is None else list(dict.fromkeys(map(str, by if is_list else [by])))
    for name in names:
        if name not in sources:
            raise ValueError(
                f"{name!r} is not a covariate, so the model cannot tell its groups apart. Refit "
                f"with it among the covariates, or choose from {list(sources)}."
            )
    numeric_names = [name for name in names if table[name].dtype.kind in "fiM"]
    if bins is not None and not numeric_names:
        raise ValueError(
            f"bins cuts a numeric covariate into intervals, but by={by!r} has none. Name one."
        )
    if not names:
        return RowGroups(np.zeros(len(table), np.intp), pd.Index(["all"]))
    continuous_names = [
        n
        for n in numeric_names
        if table[n].nunique() > _MAX_DISCRETE_VALUES and n not in inputs.categories
    ]
    binned_names = continuous_names if bins is None else numeric_names
    keys = [
        _cut_into_intervals(table[name], bins)
        if name in binned_names
        else _convert_whole_numbers(table[name])
        for name in names
    ]
    grouped = table.groupby(keys, observed=True, dropna=False)
    labels = grouped.size().index
    codes = grouped.ngroup().to_numpy()
    # A group of missing values has no position on a numeric axis.
    has_numeric_axis = binned_names == names == names[:1] and table[names[0]].notna().all()
    positions = grouped[names[0]].median().to_numpy() if has_numeric_axis else None
    is_outside_bins = np.any([key.isna() & table[key.name].notna() for key in keys], axis=0)
    if is_outside_bins.all():
        ranges = ", ".join(f"[{table[name].min()}, {table[name].max()}]" for name in binned_names)
        raise ValueError(f"No row is within bins={bins!r}: the range of by={by!r} is {ranges}.")
    return RowGroups(codes, labels, positions).select_rows(~is_outside_bins)


def _convert_whole_numbers(values: pd.Series) -> pd.Series:
    """Convert whole-number floats to integers, so that labels read 1 instead of 1.0."""
    is_integral = values.dtype.kind == "f" and values.notna().all() and not (values % 1).any()
    return values.astype(np.int64) if is_integral and values.abs().max() < 2**53 else values


def _cut_into_intervals(values: pd.Series, bins: int | Sequence[float] | None) -> pd.Series:
    if np.iterable(bins):
        bins = list(islice(bins, _MAX_BINS + 2))  # type: ignore[arg-type]
        if len(bins) > _MAX_BINS + 1:
            raise ValueError(f"bins must list at most {_MAX_BINS + 1:,} edges. Pass fewer.")
        edges = _format_edges(pd.Series(bins))
        labels = [f"over {lower} to {upper}" for lower, upper in pairwise(edges)]
        labels[:1] = [label.removeprefix("over ") for label in labels[:1]]
        return pd.cut(values, bins, labels=labels, include_lowest=True)
    count: Any = _DEFAULT_BINS if bins is None else bins
    require_count("bins", count, 1)
    if count > _MAX_BINS:
        raise ValueError(f"bins must be at most {_MAX_BINS:,}; got {count:,}.")
    return cut_at_quantiles(values, count)


def cut_at_quantiles(values: pd.Series, count: int) -> pd.Series:
    """Cut into at most `count` intervals of about equal size, labelled by their observed ranges.

    A minimum that fills a whole quantile, as zero often does, is an interval by itself.
    """
    edges = values.quantile(np.arange(1, count) / count, interpolation="lower").unique()
    codes = pd.Series(edges.searchsorted(values.array), values.index).where(values.notna())
    limits = values.groupby(codes).agg(["min", "max"])
    limit_labels = _format_edges(limits.stack())
    labels = [
        lower if lower == upper else f"{lower} to {upper}"
        for lower, upper in zip(limit_labels[::2], limit_labels[1::2], strict=True)
    ]
    ranges = pd.Categorical(codes, limits.index, ordered=True).rename_categories(labels)
    return pd.Series(ranges, values.index, name=values.name)


def _format_edges(values: pd.Series) -> list[str]:
    """Format with the fewest digits that keep integer parts and distinguish all values."""
    if values.dtype.kind == "M":
        return values.astype(str).tolist()
    min_digits = max(len(f"{values[np.isfinite(values)].abs().max():.0f}"), 3)
    candidates = ([f"{v:.{digits}g}" for v in values] for digits in range(min(min_digits, 17), 18))
    return next(texts for texts in candidates if len(set(texts)) == values.nunique())
