"""Selection of the slopes that HMC moves jointly; see `pstrat.kernels.joint_slopes`."""

import numpy as np

from pstrat.kernels.state import JOINT_SLOPE, NONE, ForestState, ModelArrays

#: A slope within this many conditional standard errors of zero mixes by its own update.
_MIN_Z_SCORE = 3.0
#: Each slope adds two passes over the rows to every leapfrog step.
MAX_JOINT_SLOPES = 32


def select_new_slopes(
    model: ModelArrays, forests: ForestState, scores: np.ndarray, selected: np.ndarray
) -> np.ndarray:
    """Return the JOINT_SLOPE entries of the large slopes that `selected` lacks, largest first.

    `scores` has shape (n_terms or more, n_rows): each row's gradient in each term's value.
    """
    candidates = forests.slopes.copy()
    candidates[selected["forest_index"], selected["column"]] = 0
    entries, z_scores = [], []
    for term_index, (term, score) in enumerate(zip(model.terms, scores, strict=False)):
        forest_index, rows = term["forest_index"], slice(term["start"], term["stop"])
        if forest_index == NONE:
            continue
        for column in np.flatnonzero(candidates[forest_index]):
            feature_index = model.forest_columns[forest_index, column]
            root_information = np.linalg.norm(score[rows] * model.features[feature_index, rows])
            z_scores.append(abs(candidates[forest_index, column]) * root_information)
            entries.append((term_index, forest_index, column, feature_index, 0.0, 0.0, 0.0))
    count = min(np.sum(np.greater(z_scores, _MIN_Z_SCORE)), MAX_JOINT_SLOPES - len(selected))
    return np.array(entries, JOINT_SLOPE)[np.argsort(z_scores)[::-1][:count]]
