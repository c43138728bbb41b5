"""The survey design of a table that has covariates only."""

from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.cleaning import check_weights
from pstrat.data.columns import is_missing, read_column, require_finite
from pstrat.data.frames import select_columns
from pstrat.data.nonresponse import check_target_weight_codes


def read_survey_design(
    frame: pd.DataFrame, weights: Any, cluster: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Read the weights and clusters of a target population.

    Returns
    -------
    is_kept : ndarray of bool, shape (len(frame),)
        The rows with nonzero weight.
    weights : ndarray of shape (n_kept,)
        Scaled to mean 1.
    cluster_codes : ndarray of shape (n_kept,) or None
    """
    selected = select_columns(frame, [str(name) for name in (weights, cluster) if name is not None])
    columns = {name: read_column(name, series) for name, series in selected.items()}
    values = np.ones(len(frame))
    if weights is not None:
        values = values * check_weights(str(weights), columns[str(weights)], values > 0)
    is_kept = values != 0
    for name, column in columns.items():
        require_finite(name, column[is_kept])
        if missing_count := is_missing(column[is_kept]).sum():
            raise ValueError(
                f"{name!r} is missing in {missing_count:,} row(s). Fill or drop those rows."
            )
    if weights is not None:
        check_target_weight_codes(str(weights), values[is_kept])
    codes = None if cluster is None else pd.factorize(columns[str(cluster)][is_kept], sort=True)[0]
    return is_kept, values[is_kept] / values[is_kept].mean(), codes
