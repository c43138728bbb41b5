"""Conversion of a parameter layout and its data to the arrays that the kernels read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pstrat.kernels import state
from pstrat.kernels.codegen import compile_routines
from pstrat.kernels.likelihood_routines import DATA_COLUMNS, DataFlags, SymbolicLikelihood
from pstrat.kernels.state import MAX_DEPTH, NONE, ModelArrays
from pstrat.kernels.vectors import PADDING
from pstrat.model.families import Family, Mean
from pstrat.model.features import FeatureMatrix, find_unique_rows
from pstrat.model.layout import ParameterLayout
from pstrat.model.likelihood import RowData
from pstrat.model.priors import Prior


class TrainingData(NamedTuple):
    """The rows to fit.

    Attributes
    ----------
    rows : Row
        Each field is an array of shape (n_rows,), or a scalar that applies to all rows.
    cell_index, pattern_index, weight : ndarray of shape (n_rows,)
        Each row's cell, covariate pattern and likelihood weight.
    """

    rows: RowData
    cell_index: np.ndarray
    pattern_index: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False)
class PackedModel:
    """A model and its data, with rows merged, sorted by cell and padded. Chains share it.

    Attributes
    ----------
    layout : Layout
    arrays : ModelArrays
    cell_bounds : ndarray of shape (n_cells + 1,)
        The first row of each cell, followed by `n_rows`.
    data : ndarray of shape (len(DATA_COLUMNS), n_rows)
    pattern_index : ndarray of shape (n_rows,)
        Each packed row's covariate pattern.
    forest_settings, effect_sets : ndarray of FOREST and of EFFECT_SET
        Initial values, which each chain copies.
    n_cache_columns : int
        The number of cache columns that the compiled routines need.
    """

    layout: ParameterLayout
    arrays: ModelArrays
    cell_bounds: np.ndarray
    data: np.ndarray
    pattern_index: np.ndarray
    forest_settings: np.ndarray
    effect_sets: np.ndarray
    n_cache_columns: int

    @property
    def n_rows(self) -> int:
        return self.data.shape[1]


def pack_model(
    layout: ParameterLayout, covariates: FeatureMatrix, training_data: TrainingData
) -> PackedModel:
    """Pack the data and compile the likelihood. `covariates` has one row per covariate pattern."""
    data, source_rows = _merge_rows(training_data, layout.family)
    cells = list(layout.strata.cells)
    merged_rows, is_data, cell_bounds = _pad_cells(
        training_data.cell_index[source_rows], len(cells)
    )
    data = np.ascontiguousarray(data[:, merged_rows], np.float32)
    data[DATA_COLUMNS.index("weight")] *= is_data
    pattern_index = training_data.pattern_index[source_rows][merged_rows]

    rows, priors = training_data.rows, _PriorTable()
    flags = DataFlags(
        has_missing=rows.is_observed is not True, has_censoring=rows.is_uncensored is not True
    )
    likelihood = SymbolicLikelihood(layout, cells, flags)
    terms, n_cache_columns = pack_terms(layout, likelihood, cell_bounds)
    coefficients = [
        (each.feature_index, priors.register_prior(each.prior)) for each in layout.coefficients
    ]
    forest_settings, forest_columns = _pack_forests(layout, priors)
    effect_sets = _pack_effect_sets(layout, priors)
    arrays = ModelArrays(
        *covariates.select_rows(pattern_index),
        terms=terms,
        coefficients=np.array(coefficients, state.COEFFICIENT),
        forest_columns=forest_columns,
        prior_quantiles=np.array([prior.increasing_quantiles for prior in priors]),
        gradient_address=compile_routines([likelihood.build_gradient_routine()])[0],
    )
    return PackedModel(
        layout,
        arrays,
        cell_bounds,
        data,
        pattern_index,
        forest_settings,
        effect_sets,
        n_cache_columns,
    )


class _PriorTable(dict[Prior, int]):
    """Maps each distinct prior to its row of `ModelArrays.prior_quantiles`."""

    def register_prior(self, prior: Prior) -> int:
        return self.setdefault(prior, len(self))


def _merge_rows(training_data: TrainingData, family: Family) -> tuple[np.ndarray, np.ndarray]:
    """Merge rows that have the same likelihood, and sum their weights.

    In the "mean" family, rows may differ in their outcome, whose mean and variance are sufficient.
    Returns data of shape (len(DATA_COLUMNS), n_merged), and one original row index per merged row.
    """
    n_rows, weight = len(training_data.cell_index), training_data.weight
    merge_outcomes = not family.is_mixture
    noise_floor = family.noise_floor if isinstance(family, Mean) else 0.0
    fields = dict[str, Any](training_data.rows._asdict(), weight=weight, noise_floor=noise_floor)
    data = {name: np.broadcast_to(fields[name], n_rows).astype(np.float64) for name in DATA_COLUMNS}
    keys = [
        data[name]
        for name in ("is_observed", "is_uncensored", "dose", "outcome")[
            : 3 if merge_outcomes else 4
        ]
    ]
    group, source_rows = find_unique_rows(
        [training_data.cell_index, training_data.pattern_index, *keys], n_rows
    )
    merged = {name: values[source_rows] for name, values in data.items()}
    merged["weight"] = group_weight = np.bincount(group, weight)
    if merge_outcomes:
        y = data["outcome"]
        merged["outcome"] = mean = np.bincount(group, weight * y) / group_weight
        merged["outcome_variance"] = (
            np.bincount(group, weight * (y - mean[group]) ** 2) / group_weight
        )
    return np.array([merged[name] for name in DATA_COLUMNS]), source_rows


def _pad_cells(cell_index: np.ndarray, n_cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pad each cell to a multiple of PADDING rows by repeating its last row.

    `cell_index` must be sorted. Returns each padded row's source index, a mask that is False for
    the repeats, and the padded cells' bounds.
    """
    bounds = np.searchsorted(cell_index, range(n_cells + 1))
    padded_sizes = -(-np.diff(bounds) // PADDING) * PADDING
    padded_bounds = np.append(0, np.cumsum(padded_sizes))
    index = np.arange(padded_bounds[-1]) - np.repeat(padded_bounds[:-1] - bounds[:-1], padded_sizes)
    last_index = np.repeat(bounds[1:] - 1, padded_sizes)
    return np.minimum(index, last_index), index <= last_index, padded_bounds


def pack_terms(
    layout: ParameterLayout, likelihood: SymbolicLikelihood, cell_bounds: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the TERM array, and the number of cache columns that the routines need."""
    terms = np.zeros(len(layout.terms), state.TERM)
    n_cache_columns = len(layout.terms)
    first_set = 0
    for t, (term, record) in enumerate(zip(layout.terms, terms, strict=True)):
        cells, coefficients = likelihood.find_cell_range(t), layout.coefficient_slices[t]
        record["start"], record["stop"] = cell_bounds[cells.start], cell_bounds[cells.stop]
        record["first_coefficient"] = coefficients.start
        record["last_coefficient"] = coefficients.stop
        record["first_set"] = first_set
        record["last_set"] = first_set = first_set + len(term.level_effects)
        record["forest_index"] = layout.forest_term_indices.index(t) if term.forest else NONE
        record["prepare_address"] = record["evaluate_address"] = NONE
        if term.forest or term.level_effects:
            routines = likelihood.build_term_routines(t)
            addresses = compile_routines([routines.prepare, routines.evaluate])
            record["prepare_address"], record["evaluate_address"] = addresses
            record["is_quadratic"] = routines.is_quadratic
            n_cache_columns = max(n_cache_columns, routines.n_cache_columns)
    return terms, n_cache_columns


def _pack_forests(layout: ParameterLayout, priors: _PriorTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the FOREST array, and `ModelArrays.forest_columns`."""
    forests = [term.forest for term in layout.terms if term.forest]
    settings = np.zeros(len(forests), state.FOREST)
    max_columns = max((len(forest.feature_indices) for forest in forests), default=0)
    forest_columns = np.zeros((len(forests), max_columns), np.int64)
    for forest, record, columns in zip(forests, settings, forest_columns, strict=True):
        columns[: len(forest.feature_indices)] = forest.feature_indices
        record["n_columns"] = len(forest.feature_indices)
        record["is_sampled"] = forest.engine == "numba"
        record["n_trees"] = forest.n_trees * record["is_sampled"]
        record["n_ridges"] = forest.n_ridges
        depths = np.arange(1.0, MAX_DEPTH + 1)
        record["split_probability"][:MAX_DEPTH] = forest.alpha / depths**forest.beta
        record["concentration"] = forest.concentration
        record["scale"] = forest.scale
        record["scale_prior_index"] = (
            priors.register_prior(forest.scale_prior) if forest.scale_prior else NONE
        )
        record["leaf_df"] = forest.leaf_df
        record["slope_scale"] = forest.slope_scale
        record["slope_sparsity"] = forest.slope_sparsity
        record["slope_scale_ratio"] = forest.slope_scale_ratio
        record["sigmoid_probability"] = forest.sigmoid_probability
    settings["first_tree"] = np.cumsum(settings["n_trees"]) - settings["n_trees"]
    settings["first_ridge"] = np.cumsum(settings["n_ridges"]) - settings["n_ridges"]
    return settings, forest_columns


def _pack_effect_sets(layout: ParameterLayout, priors: _PriorTable) -> np.ndarray:
    """Return the EFFECT_SET array, with each `log_sd` at its prior median."""
    effect_sets = np.zeros(len(layout.level_effects), state.EFFECT_SET)
    for record, (_, effects), effect_slice in zip(
        effect_sets, layout.level_effects, layout.level_slices, strict=True
    ):
        record["grouping"], record["column"] = effects.factor_index, effects.feature_index
        record["first"], record["last"] = effect_slice.start, effect_slice.stop
        record["prior_index"] = priors.register_prior(effects.sd_prior)
        record["log_sd"] = effects.sd_prior.transform_from_raw(0.0)
    return effect_sets
