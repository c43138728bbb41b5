"""Stratified fold assignment that keeps clusters intact and is invariant to row order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstrat.data.arguments import require_count
from pstrat.data.influence import subtract_median
from pstrat.data.linear import standardize_columns
from pstrat.data.study import Study


def compute_canonical_order(study: Study) -> NDArray[np.intp]:
    """Return a row permutation that is invariant to units, labels and the input order.

    It is shuffled, so that a learner's inner folds are not contiguous ranges of the outcome.
    """
    return _sort_rows_by_value(study)[np.random.default_rng(0).permutation(study.n_obs)]


def _sort_rows_by_value(study: Study) -> NDArray[np.intp]:
    outcome = np.nan_to_num(study.outcome, nan=np.nanmin(study.outcome))
    if len(np.unique(outcome)) == study.n_obs:
        return np.argsort(outcome)
    # Renaming a category's levels reorders its columns, so sort the columns by value too.
    signature = standardize_columns(subtract_median(outcome)) + np.pi * standardize_columns(
        study.arm
    )
    column_keys = np.round(signature @ standardize_columns(study.covariates) / study.n_obs, 9)
    columns = study.covariates.T[np.argsort(column_keys, kind="stable")]
    design_keys = [study.cluster, study.assignment_probability, study.weights]
    level_keys = [grouping.codes for grouping in study.groupings]
    keys = [*design_keys, *level_keys, *columns, outcome, study.uptake, study.arm]
    return np.lexsort([key for key in keys if key is not None])


def encode_units(cluster: NDArray | None, n_rows: int) -> NDArray[np.intp]:
    """Return each row's sampling unit code, numbered by first appearance."""
    if cluster is None:
        return np.arange(n_rows)
    _, first_indices, codes = np.unique(cluster, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[codes]


def assign_folds(
    strata: NDArray, units: NDArray, n_folds: int, rng: np.random.Generator
) -> NDArray:
    """Return each row's fold: round-robin over units sorted by mean stratum and size."""
    unit_sizes = np.bincount(units)
    order = np.lexsort(
        (rng.random(len(unit_sizes)), unit_sizes, np.bincount(units, strata) / unit_sizes)
    )
    return (np.argsort(order) % n_folds)[units]


def make_folds(study: Study, order: NDArray, n_folds: int, n_repeats: int, seed: int) -> NDArray:
    """Return fold indices of shape (n_repeats, n_rows), stratified by arm and uptake."""
    require_count("folds", n_folds, 2)
    require_count("n_repeats", n_repeats, 1)
    uptake = study.uptake > np.median(study.uptake) if study.has_dose else study.uptake
    cell_codes = (2 * study.arm + uptake)[order]
    units = encode_units(None if study.cluster is None else study.cluster[order], study.n_obs)
    rng = np.random.default_rng(seed)
    folds = np.empty((n_repeats, study.n_obs), dtype=np.intp)
    for repeat_folds in folds:
        repeat_folds[order] = assign_folds(cell_codes, units, n_folds, rng)
    return folds


def read_folds(study: Study, labels: Any) -> NDArray:
    """Convert user-supplied fold labels to indices of shape (n_repeats, n_rows)."""
    try:
        labels = np.atleast_2d(labels)
    except ValueError:  # ragged, such as (train, test) pairs
        labels = np.empty((0, 0))
    if labels.ndim != 2 or labels.shape[1] != study.n_obs or (labels != labels).any():
        raise ValueError(
            f"folds must be a number of folds, or a fold label for each of the {study.n_obs:,} "
            "rows used, or a list of such labellings, one per repeat. Labels must not be missing."
        )
    folds = np.array([np.unique(repeat_labels, return_inverse=True)[1] for repeat_labels in labels])
    if study.cluster is not None:
        n_clusters = len(np.unique(study.cluster))
        if any(
            len(np.unique(study.cluster + study.n_obs * repeat_folds)) > n_clusters
            for repeat_folds in folds
        ):
            raise ValueError("folds splits a cluster. Give all of a cluster's rows one label.")
    return folds
