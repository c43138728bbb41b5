"""BART regression of one response, as the posterior mean from one short chain.

It estimates nuisance functions: the propensity score, the probability that an outcome is observed,
density ratios, and the regressions of the comparators.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pstrat.data.groupings import is_constant_within
from pstrat.kernels.records import RECORD, SLOPE
from pstrat.model import assembly
from pstrat.model.arithmetic import NUMPY
from pstrat.model.bart_terms import compute_default_tree_count
from pstrat.model.columns import ComponentFeatures
from pstrat.model.components import BART
from pstrat.model.families import Bernoulli, Family, Mean
from pstrat.model.families.base import round_to_grid
from pstrat.model.features import (
    Feature,
    apply_features,
    build_outlier_indicators,
    find_unique_rows,
    fit_feature,
)
from pstrat.model.likelihood import RowData
from pstrat.sampling.chain import Chain
from pstrat.sampling.draws import ForestDraws, PaddedRows
from pstrat.sampling.packing import TrainingData, pack_model

#: The number of draws that are averaged.
_N_DRAWS = 40
#: The budget for n_sweeps * n_rows, and the minimum and maximum of n_sweeps.
_ROW_SWEEP_BUDGET, _SWEEP_LIMITS = 2.5e6, (160, 800)
_MAX_TREES = 45
#: With at least this many rows per column, the default number of trees is doubled.
_MIN_ROWS_PER_COLUMN = 40


@dataclass(frozen=True, eq=False)
class BARTRegression:
    """A fitted regression. Its methods take `raw` covariates of shape (n_columns, n_rows).

    Attributes
    ----------
    features : tuple of Feature
        The transformations from raw columns to the forest's inputs.
    forest : ForestDraws
        The posterior mean, stored as one draw of one forest.
    family : Family
    """

    features: tuple[Feature, ...]
    forest: ForestDraws
    family: Family

    @classmethod
    def from_constant(cls, predictor: float, family: Family) -> BARTRegression:
        return cls((), _wrap_records(np.array([(0, predictor, SLOPE, 0)], RECORD)), family)

    def predict_link(self, raw: np.ndarray) -> np.ndarray:
        """Return the prediction on the link scale of the standardised response, shape (n_rows,)."""
        rows = PaddedRows.from_covariates(
            apply_features(self.features, raw, np.empty((0, raw.shape[1])))
        )
        return self.forest.evaluate_forests(rows.padded)[0, 0, : rows.n_rows].astype(np.float64)

    def predict_mean(self, raw: np.ndarray) -> np.ndarray:
        """Return the predicted mean in the units of the response, shape (n_rows,)."""
        location, scale = self.family.mean_units
        return location + scale * self.family.compute_mean(self.predict_link(raw), 0.0, NUMPY)

    def add_residual_fit(
        self, raw: np.ndarray, y: np.ndarray, weights: np.ndarray, fraction: float
    ) -> BARTRegression:
        """Add `fraction` of a weighted least-squares fit to the residuals. Identity link only."""
        columns = apply_features(self.features, raw, np.empty((0, len(y)))).values
        residuals = self.family.standardise_values(y, NUMPY) - self.predict_link(raw)
        sqrt_weights = np.sqrt(weights)
        slopes = np.linalg.lstsq((columns * sqrt_weights).T, residuals * sqrt_weights, rcond=1e-3)[
            0
        ]
        records = np.array(
            [(j, fraction * slope, SLOPE, 0) for j, slope in enumerate(slopes)], RECORD
        )
        return replace(self, forest=_wrap_records(np.concatenate([self.forest.records, records])))


def _wrap_records(records: np.ndarray) -> ForestDraws:
    """Return `records` as one draw of one forest."""
    return ForestDraws(records, np.array([[len(records)]], np.int64))


def fit_bart_regression(
    raw: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    pattern_index: np.ndarray | None = None,
    *,
    linear_columns: Sequence[int] = (),
    cluster: np.ndarray | None = None,
    seed: int = 0,
) -> BARTRegression:
    """Fit a BART regression. The result depends on neither the row order nor the columns' units.

    Parameters
    ----------
    raw : ndarray of shape (n_columns, n_rows), or (n_columns, n_patterns) with `pattern_index`
    y : ndarray of shape (n_rows,)
        The link is logit if all values are 0 or 1, and otherwise the identity.
    weights : ndarray of shape (n_rows,)
    pattern_index : ndarray of shape (n_rows,), optional
        Each row's covariate pattern, as an index into the second axis of `raw`.
    linear_columns : sequence of int, default ()
        Columns that also get a linear coefficient with a wide prior.
    cluster : ndarray of shape (n_rows,), optional
        Cluster codes. If `y` is constant within clusters, each counts as one observation.
    seed : int, default 0

    Returns
    -------
    Regression
    """
    if cluster is not None and is_constant_within(y, cluster):
        weights = weights / np.bincount(cluster)[cluster]
    is_binary = bool(((y == 0) | (y == 1)).all())
    family = (
        Bernoulli.from_values(y, "logit")
        if is_binary
        else Mean.from_values(y, "identity").fit_noise_floor(y)
    )
    varying_columns = [j for j in range(len(raw)) if np.ptp(raw[j]) > 0]
    if not varying_columns or not np.ptp(y):
        family = type(family).from_values(np.array([np.average(y, weights=weights)]), family.link)
        return BARTRegression.from_constant(family.location, family)
    if pattern_index is None:
        pattern_index, source_rows = find_unique_rows([raw[j] for j in varying_columns], len(y))
        raw = raw[:, source_rows]
    counts = np.bincount(pattern_index, minlength=raw.shape[1])
    features = tuple(fit_feature(raw, j, counts, for_trees=True) for j in varying_columns)
    features += tuple(
        indicator for j in varying_columns for indicator in build_outlier_indicators(raw, j)
    )
    columns = ComponentFeatures(
        indices=tuple(range(1, len(features) + 1)),
        names=tuple(map(str, range(len(features)))),
        confounder_indices=tuple(
            varying_columns.index(j) for j in linear_columns if j in varying_columns
        ),
        n_nonbinary=sum(len(feature.cuts) > 1 for feature in features),
    )
    # With few rows per column, additional trees would mostly fit noise.
    has_many_rows = len(y) >= _MIN_ROWS_PER_COLUMN * len(varying_columns)
    component = BART(
        n_trees=min(compute_default_tree_count(len(y)) * (2 if has_many_rows else 1), _MAX_TREES)
    )
    layout = assembly.build_regression_layout(
        family, assembly.TermBuilder(component, columns, len(y))
    )
    rows = RowData(arm=0, uptake=0, outcome=round_to_grid(family.standardise_values(y, NUMPY)))
    training_data = TrainingData(
        rows, np.zeros(len(y), np.intp), pattern_index, np.maximum(round_to_grid(weights), 2.0**-20)
    )
    packed = pack_model(
        layout, apply_features(features, raw, np.empty((0, len(counts)))), training_data
    )

    n_sweeps = int(np.clip(_ROW_SWEEP_BUDGET / packed.n_rows, *_SWEEP_LIMITS))
    chain = Chain(packed, n_sweeps // 2, np.random.default_rng(seed))
    chain.warm_up(chain.tune)
    draws = chain.draw_samples(_N_DRAWS, chain.tune // _N_DRAWS)
    slopes = draws.coefficients[:, layout.coefficient_slices[0]].mean(axis=0)
    slope_records = [
        (coefficient.feature_index, slope, SLOPE, 0)
        for coefficient, slope in zip(layout.terms[0].coefficients, slopes, strict=True)
    ]
    records = np.concatenate(
        [draws.forests.compute_mean_records(), np.array(slope_records, RECORD)]
    )
    return BARTRegression(features, _wrap_records(records), family)
