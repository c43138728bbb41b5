"""Another population, given as a sample of its covariates."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from pstrat.data.frames import convert_to_frame
from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study
from pstrat.data.survey import read_survey_design
from pstrat.inference.config import CONFIG
from pstrat.model.families.base import round_to_grid
from pstrat.model.features import find_unique_rows
from pstrat.model.inputs import EncodedRows, ModelInputs


@dataclass(frozen=True, eq=False)
class BayesianBootstrap:
    """A Bayesian bootstrap over sampling units, summed within covariate patterns.

    Attributes
    ----------
    totals : ndarray of shape (n_patterns,)
        Each pattern's total weight.
    multiplicities : ndarray of shape (n_units,)
        The number of identical units that each unit represents.
    unit_weights : sparse array of shape (n_patterns, n_units), or None
        The weight that a unit gives each pattern, or None if the units are the patterns.
    """

    totals: np.ndarray
    multiplicities: np.ndarray
    unit_weights: sparse.csr_array | None

    @classmethod
    def from_rows(
        cls, pattern_indices: np.ndarray, weights: np.ndarray, cluster_codes: np.ndarray | None
    ) -> Self:
        weights = np.maximum(round_to_grid(weights), 2.0**-20)
        totals = np.bincount(pattern_indices, weights)
        if cluster_codes is None and np.ptp(weights) == 0:
            return cls(totals, np.bincount(pattern_indices), None)
        if cluster_codes is None:
            unit_codes, _ = find_unique_rows([pattern_indices, weights], len(weights))
            multiplicities = np.bincount(unit_codes)
        else:
            unit_codes, multiplicities = cluster_codes, np.ones(cluster_codes.max() + 1, np.intp)
        entries = weights / multiplicities[unit_codes], (pattern_indices, unit_codes)
        return cls(totals, multiplicities, sparse.csr_array(entries))

    @property
    def effective_size(self) -> float:
        """Kish's effective number of independent units."""
        if self.unit_weights is None:
            weights = self.totals / self.multiplicities
        else:
            weights = self.unit_weights.sum(axis=0)
        return float(self.totals.sum() ** 2 / (self.multiplicities @ weights**2))

    def draw_weights(self, rng: np.random.Generator, draw_count: int) -> np.ndarray:
        """Draw unnormalised weights, of shape (draw_count, n_patterns)."""
        shape = draw_count, len(self.multiplicities)
        if self.multiplicities.max() == 1:
            weights = rng.standard_exponential(shape)
        else:
            weights = rng.standard_gamma(self.multiplicities, shape)
        return weights if self.unit_weights is None else (self.unit_weights @ weights.T).T


@dataclass(frozen=True, eq=False)
class HotDeckImputation:
    """Completed rows: each is a target pattern whose absent covariates come from a source pattern.

    Attributes
    ----------
    recipient_indices, donor_indices : ndarray of shape (n_completed_rows,)
        Each completed row's target pattern and source pattern.
    fractions : ndarray of shape (n_completed_rows,)
        The fraction of the recipient's weight that the row carries.
    pool_codes : ndarray of shape (n_source_patterns,)
        Each source pattern's pool of similar donors.
    """

    recipient_indices: np.ndarray
    donor_indices: np.ndarray
    fractions: np.ndarray
    pool_codes: np.ndarray

    def distribute_weights(
        self, target_draws: np.ndarray, source_draws: np.ndarray, source_totals: np.ndarray
    ) -> np.ndarray:
        """Spread the target's bootstrap weights over the completed rows, tilted by the source's."""
        donors = self.donor_indices
        pool_draws = np.array([np.bincount(self.pool_codes, draw) for draw in source_draws])
        pool_factors = pool_draws / np.bincount(self.pool_codes, source_totals)
        donor_factors = source_draws[:, donors] / source_totals[donors]
        tilt = donor_factors / pool_factors[:, self.pool_codes[donors]]
        return target_draws[:, self.recipient_indices] * self.fractions * tilt


@dataclass(frozen=True, eq=False)
class TargetPopulation:
    """The target's distinct rows, completed from the source where it lacks a covariate.

    Attributes
    ----------
    rows : Encoded
        The completed rows.
    bootstrap : BayesianBootstrap
        Over the target's own patterns.
    """

    rows: EncodedRows
    imputation: HotDeckImputation | None
    bootstrap: BayesianBootstrap
    imputed_columns: tuple[str, ...]
    row_count: int

    @property
    def weights(self) -> np.ndarray:
        """The weight of each completed row."""
        totals, imputation = self.bootstrap.totals, self.imputation
        if imputation is None:
            return totals
        return totals[imputation.recipient_indices] * imputation.fractions


def read_target_population(
    study: Study, inputs: ModelInputs, data: Any, weights: Any, cluster: Any, lacking: Any
) -> TargetPopulation:
    """Encode the arguments of `Fit.transport`. Absent blocks need not be named in `lacking`."""
    frame = convert_to_frame(data).rename(columns=str).reset_index(drop=True)
    lacking = tuple(map(str, [lacking] if isinstance(lacking, str) else lacking))
    if unknown := [name for name in lacking if name not in inputs.sources]:
        raise ValueError(f"lacking names {unknown}, but the covariates are {list(inputs.sources)}.")
    blocks = get_role_columns(study.roles, "blocks")
    lacking += tuple(name for name in blocks if name not in (*frame.columns, *lacking))
    if absent := [name for name in inputs.sources if name not in (*frame.columns, *lacking)]:
        raise ValueError(
            f"The target has no column {absent}. Rename it if it is there under another name; "
            f"otherwise pass lacking={absent} to fill it in from similar source rows."
        )
    if not len(frame):
        raise ValueError("The target has no rows. Pass a sample of that population's covariates.")
    is_kept, row_weights, cluster_codes = read_survey_design(frame, weights, cluster)
    if cluster_codes is not None and cluster_codes.max() == 0:
        raise ValueError(f"The target's {cluster!r} has one cluster only. Leave cluster out.")
    # A column of the source's clusters would name other clusters here.
    frame = frame.loc[is_kept, [name for name in inputs.sources if name not in lacking]]

    def encode_with_donors(rows: pd.DataFrame, donor_indices: np.ndarray) -> EncodedRows:
        donors = study.table.iloc[inputs.representative_rows[donor_indices]]
        return inputs.encode_rows(rows.assign(**{name: donors[name].array for name in lacking}))

    row_count = len(frame)
    rows = encode_with_donors(frame, np.zeros(row_count, np.intp))
    # An imputed column can hide a supplied one that it multiplies, so those count too.
    supplied_codes = [pd.factorize(frame[name])[0] for name in frame if lacking]
    pattern_indices, pattern_rows = find_unique_rows(
        [*rows.raw, *rows.codes, *supplied_codes], row_count
    )
    bootstrap = BayesianBootstrap.from_rows(pattern_indices, row_weights, cluster_codes)
    frame, rows = frame.iloc[pattern_rows], rows.select_rows(pattern_rows)
    if not lacking:
        return TargetPopulation(rows, None, bootstrap, (), row_count)

    # An encoded column is shared if it is the same whichever donor completes the row.
    indices = np.arange(max(len(inputs.pattern_counts), len(frame)))
    completed = encode_with_donors(
        frame.iloc[indices % len(frame)], indices % len(inputs.pattern_counts)
    )
    is_shared = (completed.raw == rows.raw[:, indices % len(frame)]).all(axis=1)
    imputation = _draw_donors(study, inputs, rows.raw, is_shared, bootstrap.totals)
    rows = encode_with_donors(frame.iloc[imputation.recipient_indices], imputation.donor_indices)
    return TargetPopulation(rows, imputation, bootstrap, lacking, row_count)


def _draw_donors(
    study: Study, inputs: ModelInputs, target: np.ndarray, is_shared: np.ndarray, totals: np.ndarray
) -> HotDeckImputation:
    """Draw source patterns from the same leaf of a tree that predicts the absent columns."""
    from sklearn.tree import DecisionTreeRegressor

    source, source_weights = inputs.patterns.raw, np.bincount(inputs.pattern_indices, study.weights)
    centre, scale = source.mean(axis=1, keepdims=True), source.std(axis=1, keepdims=True)
    source, target = (source - centre) / scale, (target - centre) / scale
    source_leaves = np.zeros(source.shape[1], np.intp)
    target_leaves = np.zeros(target.shape[1], np.intp)
    if is_shared.any() and not is_shared.all():
        min_fraction = min(CONFIG.min_donor_pool_rows / study.n_obs, 0.5)
        tree = DecisionTreeRegressor(min_weight_fraction_leaf=min_fraction, random_state=0)
        tree.fit(source[is_shared].T, source[~is_shared].T, sample_weight=source_weights)
        source_leaves, target_leaves = (
            tree.apply(source[is_shared].T),
            tree.apply(target[is_shared].T),
        )
    copies = np.ceil(CONFIG.imputed_row_count * totals / totals.sum()).astype(np.intp)
    recipients = np.repeat(np.arange(len(totals)), copies)
    # Systematic sampling of each pool adds little noise of its own.
    offsets = np.random.default_rng(0).random(len(totals)) - (np.cumsum(copies) - copies)
    levels = (np.arange(len(recipients)) + offsets[recipients]) / copies[recipients]
    donors = np.empty_like(recipients)
    for leaf in np.unique(target_leaves):
        pool, is_in_leaf = np.flatnonzero(source_leaves == leaf), target_leaves[recipients] == leaf
        cumulative = np.cumsum(source_weights[pool])
        donors[is_in_leaf] = pool[
            np.searchsorted(cumulative[:-1], levels[is_in_leaf] * cumulative[-1])
        ]
    (recipients, donors), counts = np.unique([recipients, donors], axis=1, return_counts=True)
    pool_codes = np.unique(source_leaves, return_inverse=True)[1]
    return HotDeckImputation(recipients, donors, counts / copies[recipients], pool_codes)
