"""Performance metrics over repetitions, each with its Monte Carlo standard error (MCSE)."""

import numpy as np
import pandas as pd

_SCENARIO_COLUMNS = ["design", "n", "overlap"]


def summarize_repetitions(repetitions: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return the metrics of each scenario and estimator, with MSE relative to `baseline`."""
    fits = repetitions.assign(deviation=repetitions["estimate"] - repetitions["true_late"])
    dataset_columns = [*_SCENARIO_COLUMNS, "repetition"]
    baseline_fits = fits.loc[fits["estimator"] == baseline, [*dataset_columns, "deviation"]]
    fits = fits.merge(baseline_fits, how="left", on=dataset_columns, suffixes=("", "_baseline"))
    index_columns = [*_SCENARIO_COLUMNS, "estimator"]
    rows = [
        dict(zip(index_columns, key, strict=True)) | _compute_metrics(group)
        for key, group in fits.groupby(index_columns, sort=False, dropna=False)
    ]
    return pd.DataFrame(rows).set_index(index_columns)


def _compute_metrics(fits: pd.DataFrame) -> dict[str, float]:
    """Return one summary row. Failed fits enter only `repetitions`, `failures` and `seconds`."""
    successful = fits[fits["error"].isna()]
    paired = successful.dropna(subset="deviation_baseline")
    is_covered = successful["true_late"].between(successful["lower"], successful["upper"])
    metrics = {
        "bias": _estimate_mean(successful["deviation"]),
        "mse": _estimate_mean(successful["deviation"] ** 2),
        "relative_mse": _estimate_ratio(
            paired["deviation"] ** 2, paired["deviation_baseline"] ** 2
        ),
        "coverage": _estimate_mean(is_covered.astype(float)),
        "width": _estimate_mean(successful["upper"] - successful["lower"]),
    }
    row: dict[str, float] = {"repetitions": len(fits), "failures": len(fits) - len(successful)}
    for name, (value, mcse) in metrics.items():
        row |= {name: value, f"{name}_mcse": mcse}
    return row | {"seconds": fits["seconds"].mean()}


def _estimate_mean(values: pd.Series) -> tuple[float, float]:
    """Return the mean and its MCSE."""
    return values.mean(), values.sem()


def _estimate_ratio(numerator: pd.Series, denominator: pd.Series) -> tuple[float, float]:
    """Return the ratio of two paired means, and its MCSE by the delta method."""
    if not denominator.mean() > 0:
        return np.nan, np.nan
    ratio = numerator.mean() / denominator.mean()
    return ratio, (numerator - ratio * denominator).sem() / denominator.mean()
