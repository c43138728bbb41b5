"""Stored draws of a model's parameters and forests, and the evaluation of its terms from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pstrat.kernels.records import PROJECTION, RECORD, RIDGE_BASIS, EvaluationWorkspace, add_forests
from pstrat.kernels.vectors import PADDING
from pstrat.model.features import FeatureMatrix
from pstrat.model.layout import ParameterLayout


@dataclass(frozen=True, eq=False)
class ForestDraws:
    """Draws of several forests, serialised as `pstrat.kernels.records` describes.

    Attributes
    ----------
    records : ndarray of RECORD, shape (n_records,)
        Ordered by draw, and then by forest.
    counts : ndarray of shape (n_draws, n_forests)
        The number of records of each forest in each draw.
    """

    records: np.ndarray
    counts: np.ndarray

    @classmethod
    def create_empty(cls, n_draws: int, n_forests: int) -> ForestDraws:
        return cls(np.empty(0, RECORD), np.zeros((n_draws, n_forests), np.int64))

    @classmethod
    def concatenate_draws(cls, parts: Sequence[ForestDraws]) -> ForestDraws:
        records = np.concatenate([part.records for part in parts])
        return cls(records, np.concatenate([part.counts for part in parts]))

    @cached_property
    def _offsets(self) -> np.ndarray:
        """The index of the first record of each draw of each forest, followed by `n_records`."""
        return np.concatenate([[0], np.cumsum(self.counts, dtype=np.int64)])

    def __getitem__(self, draws: Any) -> ForestDraws:
        """Select draws by a slice, or by an increasing array of indices."""
        if isinstance(draws, slice) and draws.step in (None, 1):
            start, stop, _ = draws.indices(len(self.counts))
            record_slice = slice(*self._offsets[np.array([start, stop]) * self.counts.shape[1]])
            return ForestDraws(self.records[record_slice], self.counts[draws])
        mask = np.zeros(len(self.counts), bool)
        mask[draws] = True
        return ForestDraws(self.records[np.repeat(mask, self.counts.sum(1))], self.counts[mask])

    @cached_property
    def _component_indices(self) -> np.ndarray:
        """For each record, the index of the tree, slope or ridge function that it belongs to."""
        node = self.records["node"]
        starts_ridge = (node == PROJECTION) & (self.records["column"] == 0)
        in_ridge = np.cumsum(starts_ridge) - np.cumsum(np.append(False, node[:-1] == RIDGE_BASIS))
        return np.cumsum(starts_ridge | ((in_ridge == 0) & (node <= 1)))

    def filter_by_features(self, features: np.ndarray) -> ForestDraws:
        """Keep only the trees, slopes and ridge functions that use any index in `features`."""
        uses_feature = np.zeros(len(self.records) + 1, bool)
        uses_feature[self._component_indices[np.isin(self.records["column"], features)]] = True
        mask = uses_feature[self._component_indices]
        counts = np.diff(np.append(0, np.cumsum(mask))[self._offsets])
        return ForestDraws(self.records[mask], counts.reshape(self.counts.shape))

    def compute_mean_records(self) -> np.ndarray:
        """Return the records of the mean over draws. It requires `n_forests == 1`."""
        records = self.records.copy()
        records["step"][records["node"] != PROJECTION] /= len(self.counts)
        return records

    def evaluate_forests(self, covariates: FeatureMatrix) -> np.ndarray:
        """Return an array of shape (n_draws, n_forests, n_rows). `covariates` must be padded."""
        n_rows = covariates.n_rows
        assert n_rows % PADDING == 0
        out = np.zeros((self.counts.size, n_rows), np.float32)
        if out.size:
            workspace = EvaluationWorkspace.allocate_buffers(n_rows)
            add_forests(
                self.records, self._offsets, covariates.values, covariates.bins, workspace, out
            )
        return out.reshape(*self.counts.shape, n_rows)


@dataclass(frozen=True, eq=False)
class PaddedRows:
    """Covariates at which to evaluate a model.

    Attributes
    ----------
    padded : Covariates
        With the last row repeated up to a multiple of PADDING rows, as the kernels require.
    n_rows : int
        The number of rows before padding.
    """

    padded: FeatureMatrix
    n_rows: int

    @classmethod
    def from_covariates(cls, covariates: FeatureMatrix) -> PaddedRows:
        n_rows = covariates.n_rows
        row_indices = np.minimum(np.arange(-(-n_rows // PADDING) * PADDING), n_rows - 1)
        return cls(covariates.select_rows(row_indices), n_rows)


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws of all parameters, in standardised units.

    Attributes
    ----------
    coefficients : ndarray of shape (n_draws, n_coefficients)
    log_sds : ndarray of shape (n_draws, n_sets)
        The log standard deviation of each set of random effects.
    effects : ndarray of shape (n_draws, n_effects)
        The random effects of all sets, concatenated.
    scales : ndarray of shape (n_draws, n_forests)
        The prior standard deviation of each forest's sum of trees.
    acceptance : ndarray of shape (n_draws,)
        The mean HMC acceptance probability since the previous draw.
    forests : ForestDraws
    tabulated : dict of int to ndarray of shape (n_draws, n_patterns)
        By term index, the values of pymc-bart's forests at the fitted covariate patterns. Those
        forests have no records, so they cannot be evaluated at other rows.
    """

    coefficients: np.ndarray
    log_sds: np.ndarray
    effects: np.ndarray
    scales: np.ndarray
    acceptance: np.ndarray
    forests: ForestDraws
    tabulated: dict[int, np.ndarray] = field(default_factory=dict)

    #: These names are part of the format of saved fits.
    ARRAY_FIELDS = ("coefficients", "log_sds", "effects", "scales", "acceptance")

    @classmethod
    def concatenate_draws(cls, parts: Sequence[Draws]) -> Draws:
        arrays = {
            name: np.concatenate([getattr(p, name) for p in parts]) for name in cls.ARRAY_FIELDS
        }
        tabulated = {t: np.concatenate([p.tabulated[t] for p in parts]) for t in parts[0].tabulated}
        forests = ForestDraws.concatenate_draws([part.forests for part in parts])
        return cls(**arrays, forests=forests, tabulated=tabulated)

    def __len__(self) -> int:
        return len(self.coefficients)

    def __getitem__(self, draws: Any) -> Draws:
        """Select draws by a slice, or by an increasing array of indices."""
        arrays = {name: getattr(self, name)[draws] for name in self.ARRAY_FIELDS}
        tabulated = {t: table[draws] for t, table in self.tabulated.items()}
        return replace(self, **arrays, forests=self.forests[draws], tabulated=tabulated)

    def evaluate_terms(self, layout: ParameterLayout, rows: PaddedRows) -> list[np.ndarray]:
        """Return each term's value, of shape (n_draws, n_rows), or (n_draws, 1) if constant."""
        covariates, unpadded = rows.padded, slice(rows.n_rows)
        forest_values = self.forests.evaluate_forests(covariates)
        values = []
        for t, term in enumerate(layout.terms):
            columns = [coefficient.feature_index for coefficient in term.coefficients]
            value = self.coefficients[:, layout.coefficient_slices[t]].astype(np.float32)
            if columns != [0]:
                value = value @ covariates.values[columns, unpadded]
            if term.forest is not None:
                forest_index = layout.forest_term_indices.index(t)
                value = value + self.tabulated.get(t, forest_values[:, forest_index, unpadded])
            values.append(value)
        for (t, effect_set), effect_slice in zip(
            layout.level_effects, layout.level_slices, strict=True
        ):
            codes = covariates.codes[effect_set.factor_index, unpadded]
            effects = self.effects[:, effect_slice][:, codes]
            multiplier = covariates.values[effect_set.feature_index, unpadded] * (codes >= 0)
            values[t] = values[t] + effects * multiplier
        return values
