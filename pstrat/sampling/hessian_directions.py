"""Detection of interactions during warm-up, by principal Hessian directions (Li 1992).

A product or a ridge function of several columns may have no marginal effect in any one of them, so
random proposals seldom find it. It is visible in the score-weighted second moments of the columns.
These changes to the state do not preserve the posterior, so they are valid only in warm-up.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from pstrat.kernels.state import MAX_RIDGE_COLUMNS, ForestState, ModelArrays

_MAX_ROWS, _MAX_COLUMNS, _MAX_DIRECTIONS = 50_000, 64, 6
#: How far a direction's z-score must exceed the expected maximum under the null hypothesis.
_Z_MARGIN = 0.5
#: The z-score above which a further column is added to a direction.
_MIN_Z_SCORE = 3.0
#: The pseudo-count that is added to a detected column's split count, so that trees propose it.
_PSEUDO_COUNT = 12


def initialize_from_directions(
    model: ModelArrays, forests: ForestState, scores: np.ndarray
) -> np.ndarray:
    """Set inactive ridge functions to the detected directions, and return split pseudo-counts.

    Parameters
    ----------
    model : ModelArrays
    forests : ForestState
        Its `ridges` are modified in place.
    scores : ndarray of shape (n_terms or more, n_rows)
        The gradient of each row's log-likelihood in each term's value.

    Returns
    -------
    ndarray of shape (n_forests, max_columns)
        Counts for the caller to add temporarily to `forests.split_counts`.
    """
    pseudo_counts = np.zeros_like(forests.split_counts)
    for term, score in zip(model.terms, scores, strict=False):
        index, start, stop = term["forest_index"], term["start"], term["stop"]
        if index < 0 or start == stop or not (forest := forests.settings[index])["n_trees"]:
            continue
        importance = forests.split_counts[index] + 3 * (forests.slopes[index] != 0)
        columns = np.argsort(-importance[: forest["n_columns"]], kind="stable")[:_MAX_COLUMNS]
        rows = slice(start, stop, 1 + (stop - start) // _MAX_ROWS)
        values = model.features[model.forest_columns[index, columns], rows].clip(-2, 2)
        ridges = forests.ridges[forest["first_ridge"] :][: forest["n_ridges"]]
        inactive = list(np.flatnonzero(ridges["amplitude"] == 0))
        for support, weights in islice(_find_directions(values, score[rows]), _MAX_DIRECTIONS):
            pseudo_counts[index, columns[support]] = _PSEUDO_COUNT
            if inactive:
                _initialize_ridge(ridges[inactive.pop()], columns[support], weights)
    return pseudo_counts


def _initialize_ridge(ridge: np.void, columns: np.ndarray, weights: np.ndarray) -> None:
    ridge["column"], ridge["weight"], ridge["knot"], ridge["sharpness"] = 0, 0.0, 0.0, 0
    ridge["column"][: len(columns)], ridge["weight"][: len(columns)] = columns, weights
    # With an amplitude of exactly 0, the next sweep would redraw the direction from the prior.
    ridge["amplitude"] = 1e-12


def _find_directions(
    values: np.ndarray, score: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the column indices and weights of each significant direction, strongest first.

    `values` has shape (n_columns, n_rows), and `score` has shape (n_rows,).
    """
    weighted = values * (score - score.mean())
    z_scores = weighted @ values.T / np.sqrt(weighted**2 @ (values**2).T + 1e-20)
    threshold = max(np.sqrt(2 * np.log(z_scores.size)) + _Z_MARGIN, _MIN_Z_SCORE)
    while np.abs(z_scores).max() > threshold:
        pivot = np.abs(z_scores).max(axis=1).argmax()
        others = np.argsort(-np.abs(z_scores[pivot]))
        others = others[(np.abs(z_scores[pivot, others]) > _MIN_Z_SCORE) & (others != pivot)]
        support = np.append(pivot, others[: MAX_RIDGE_COLUMNS - 1])
        eigenvalues, eigenvectors = np.linalg.eigh(z_scores[np.ix_(support, support)])
        for k in np.argsort(-np.abs(eigenvalues)):
            if abs(eigenvalues[k]) > threshold:
                yield support, eigenvectors[:, k]
        z_scores[np.ix_(support, support)] = 0
