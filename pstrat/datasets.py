"""Example data sets that are distributed with the package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def vitamin_a() -> pd.DataFrame:
    """Load a trial of vitamin A supplements and child survival in Indonesia.

    The rows are expanded from the six counts in Sommer and Zeger (1991), Statistics in Medicine
    10. Noncompliance is one-sided: no child in the control arm could receive the supplement.

    Returns
    -------
    DataFrame of shape (23682, 3)
        One row per child, with the 0/1 columns `assigned` (the instrument), `received` (the
        treatment) and `survived` (the outcome).

    Examples
    --------
    >>> import pstrat as ps
    >>> trial = ps.datasets.vitamin_a()
    >>> trial.groupby("assigned")["received"].mean().round(2).tolist()
    [0.0, 0.8]
    """
    counts = {
        (0, 0, 0): 74,
        (0, 0, 1): 11_514,
        (1, 0, 0): 34,
        (1, 0, 1): 2_385,
        (1, 1, 0): 12,
        (1, 1, 1): 9_663,
    }
    return _expand_counts(counts, ["assigned", "received", "survived"])


def ardsnet() -> pd.DataFrame:
    """Load a trial of low tidal volume ventilation for acute lung injury.

    The rows are expanded from the counts of the ARDS Network (2000), as Yang and Small (2016)
    tabulate them.

    Returns
    -------
    DataFrame of shape (860, 3)
        One row per patient, with the 0/1 columns `assigned` (1 for low volume), `survived` and
        `y` (1 if the patient could not breathe unassisted by day 28). `y` is NaN for patients who
        died.

    Examples
    --------
    >>> import pstrat as ps
    >>> trial = ps.datasets.ardsnet()
    >>> trial.groupby("assigned")["survived"].mean().round(2).tolist()
    [0.65, 0.75]
    """
    counts = {
        (0, 0, np.nan): 152,
        (0, 1, 0): 218,
        (0, 1, 1): 59,
        (1, 0, np.nan): 109,
        (1, 1, 0): 268,
        (1, 1, 1): 54,
    }
    return _expand_counts(counts, ["assigned", "survived", "y"])


def _expand_counts(counts: Mapping[Any, int], columns: list[str]) -> pd.DataFrame:
    """Repeat each key of `counts`, a tuple of values of `columns`, as many rows as its count."""
    cells = pd.DataFrame(list(counts), columns=columns)
    return cells.loc[cells.index.repeat(list(counts.values()))].reset_index(drop=True)
