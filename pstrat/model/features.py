"""Features: the winsorized, standardised and binned columns that terms use."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pstrat.model.families.base import round_to_grid

MAX_CUTS = 100
#: A value is an outlier if its distance from the other values exceeds their range by this factor.
_OUTLIER_RANGE_RATIO = 3.0


class FeatureMatrix(NamedTuple):
    """The features and grouping factors of some rows.

    Attributes
    ----------
    values : ndarray of shape (1 + n_features, n_rows)
        A row of ones, and then the standardised features.
    bins : ndarray of shape (1 + n_features, n_rows)
        The number of the feature's cut points below each value.
    n_cuts : ndarray of shape (1 + n_features,)
        Each feature's number of cut points.
    codes : ndarray of shape (n_factors, n_rows)
        Each row's level of each grouping factor, or -1 for a level that was not fitted.
    """

    values: np.ndarray
    bins: np.ndarray
    n_cuts: np.ndarray
    codes: np.ndarray

    @property
    def n_rows(self) -> int:
        return self.values.shape[1]

    def select_rows(self, rows: np.ndarray) -> FeatureMatrix:
        values, bins, codes = (a.take(rows, axis=1) for a in (self.values, self.bins, self.codes))
        return FeatureMatrix(values, bins, self.n_cuts, codes)


def find_unique_rows(columns: list[np.ndarray], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index among the sorted unique rows, and one row index for each of them."""
    codes, n_codes = np.zeros(n_rows, np.intp), 1
    for column in columns:
        if n_codes == n_rows:
            break
        values, ranks = np.unique(column, return_inverse=True)
        unique_codes, codes = np.unique(codes * len(values) + ranks, return_inverse=True)
        n_codes = len(unique_codes)
    representative_rows = np.empty(n_codes, np.intp)
    representative_rows[codes] = np.arange(n_rows)
    return codes, representative_rows


@dataclass(frozen=True, eq=False)
class Feature:
    """The transform (clip(raw[source_index]) - centre) / unit, and the trees' cut points."""

    source_index: int
    centre: float = 0.0
    unit: float = 1.0
    lower_limit: float = -np.inf
    upper_limit: float = np.inf
    cuts: tuple[float, ...] = ()

    def standardise_values(self, raw: np.ndarray) -> np.ndarray:
        values = (
            np.clip(raw[self.source_index], self.lower_limit, self.upper_limit) - self.centre
        ) / self.unit
        return round_to_grid(values).astype(np.float32)


def compute_winsorization_limits(unique_values: np.ndarray) -> tuple[float, float]:
    """Return clipping limits that bound the leverage of outliers, given sorted unique values."""
    if len(unique_values) < 3:
        return -np.inf, np.inf
    tail_count = -(-len(unique_values) // 20)
    lower_quantile, upper_quantile = unique_values[tail_count], unique_values[-1 - tail_count]
    margin = (upper_quantile - lower_quantile or np.diff(unique_values).min()) / 2
    return lower_quantile - margin, upper_quantile + margin


def fit_feature(
    raw: np.ndarray,
    source_index: int,
    counts: np.ndarray,
    *,
    for_trees: bool,
    unit: float | None = None,
    winsorize: bool = True,
) -> Feature:
    """Fit the standardisation of `raw[source_index]` and, if `for_trees`, its limits and cuts.

    `raw` has shape (n_columns, n_patterns), and `counts` holds each covariate pattern's row count.
    With `winsorize=False`, the limits are widened to include every row.
    """
    values, unique_values = raw[source_index], np.unique(raw[source_index])
    lower_limit, upper_limit = (
        compute_winsorization_limits(unique_values) if for_trees else (-np.inf, np.inf)
    )
    if not winsorize:
        lower_limit, upper_limit = min(lower_limit, values.min()), max(upper_limit, values.max())
    values = np.clip(values, lower_limit, upper_limit)
    centre = float(np.average(values, weights=counts))
    if unit is None:
        sd = np.sqrt(np.average((values - centre) ** 2, weights=counts))
        unit = float(np.ptp(unique_values) if len(unique_values) == 2 else sd)
    unit = unit or 1.0
    feature = Feature(source_index, centre, unit, float(lower_limit), float(upper_limit))
    if not for_trees:
        return feature
    sorted_values = np.sort(feature.standardise_values(raw))
    unique_scores = np.unique(sorted_values).astype(np.float64)
    cut_indices = np.arange(len(unique_scores) - 1)
    if len(cut_indices) > MAX_CUTS:
        quantiles = sorted_values[
            np.linspace(0, len(sorted_values) - 1, MAX_CUTS + 2).astype(int)[1:-1]
        ]
        cut_indices = np.unique(
            np.minimum(np.searchsorted(unique_scores, quantiles), cut_indices[-1])
        )
    cuts = tuple(((unique_scores[cut_indices] + unique_scores[cut_indices + 1]) / 2).tolist()) or (
        float(unique_scores[0]),
    )
    return Feature(source_index, centre, unit, float(lower_limit), float(upper_limit), cuts)


def build_outlier_indicators(raw: np.ndarray, source_index: int) -> list[Feature]:
    """Build an indicator for a minimum or maximum far from all other values, such as a code 999.

    After winsorization, its rows would be indistinguishable from those at the end of the range.
    """
    unique_values = np.unique(raw[source_index]).tolist()
    if len(unique_values) < 3:
        return []
    lowest, second_lowest, second_highest, highest = (
        unique_values[0],
        unique_values[1],
        unique_values[-2],
        unique_values[-1],
    )
    indicators = []
    if second_lowest - lowest > _OUTLIER_RANGE_RATIO * (highest - second_lowest):
        indicators.append(
            Feature(
                source_index,
                second_lowest,
                second_lowest - lowest,
                lowest,
                second_lowest,
                cuts=(-0.5,),
            )
        )
    if highest - second_highest > _OUTLIER_RANGE_RATIO * (second_highest - lowest):
        indicators.append(
            Feature(
                source_index,
                second_highest,
                highest - second_highest,
                second_highest,
                highest,
                cuts=(0.5,),
            )
        )
    return indicators


def apply_features(
    features: tuple[Feature, ...], raw: np.ndarray, codes: np.ndarray
) -> FeatureMatrix:
    """Transform `raw`, of shape (n_columns, n_rows), into standardised and binned features."""
    values = np.ones((len(features) + 1, raw.shape[1]), np.float32)
    bins = np.zeros(values.shape, np.uint8)
    for j, feature in enumerate(features, start=1):
        values[j] = feature.standardise_values(raw)
        if feature.cuts:
            bins[j] = np.searchsorted(feature.cuts, values[j])
    n_cuts = np.array([0, *(len(feature.cuts) for feature in features)], np.int64)
    return FeatureMatrix(values, bins, n_cuts, np.ascontiguousarray(codes, np.int32))
