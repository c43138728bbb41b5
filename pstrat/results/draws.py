"""Summaries of posterior draws."""

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from pstrat.results.estimate import Estimate, compute_tail_probabilities


def describe_draws(draws: np.ndarray, index: Any, ci_prob: float) -> pd.DataFrame:
    """Return the mean, standard deviation and equal-tailed interval of each quantity.

    `draws` has shape (..., len(index)). The columns are `estimate`, `std_error`, `lower` and
    `upper`.
    """
    flat_draws = draws.reshape(-1, len(index))
    lower, upper = np.quantile(flat_draws, compute_tail_probabilities(ci_prob), axis=0)
    columns = {
        "estimate": flat_draws.mean(0),
        "std_error": flat_draws.std(0),
        "lower": lower,
        "upper": upper,
    }
    return pd.DataFrame(columns, index=index)


def compute_central_std_error(draws: np.ndarray) -> np.ndarray:
    """Return half of each column's 68% interval, which exists where a variance need not."""
    return np.diff(np.quantile(draws, [0.158655, 0.841345], axis=0), axis=0)[0] / 2


def compute_estimate_fields(draws: np.ndarray) -> dict[str, Any]:
    """Return the `estimate`, `std_error` and read-only `draws` fields of an `Estimate`."""
    flat_draws = np.array(draws, np.float64).ravel()
    flat_draws.flags.writeable = False
    return {
        "estimate": float(flat_draws.mean()),
        "std_error": float(flat_draws.std()),
        "draws": flat_draws,
    }


def build_estimate(draws: np.ndarray, **fields: Any) -> Estimate:
    """Summarise `draws` as an `Estimate`, whose other attributes are `fields`."""
    return Estimate(**compute_estimate_fields(draws), **fields)


def describe_normal(estimate: Any, std_error: Any, index: Any, ci_prob: float) -> pd.DataFrame:
    """Return the columns of `describe_draws`, with intervals from the normal approximation."""
    frame = pd.DataFrame({"estimate": estimate, "std_error": std_error}, index)
    margin = NormalDist().inv_cdf(compute_tail_probabilities(ci_prob)[1]) * frame["std_error"]
    return frame.assign(lower=frame["estimate"] - margin, upper=frame["estimate"] + margin)
