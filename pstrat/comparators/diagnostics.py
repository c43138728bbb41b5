"""Diagnostic tables and plots for cross-fitted nuisance functions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.comparators.balance import BALANCE_THRESHOLD
from pstrat.comparators.crossfit import HeldOutPredictions
from pstrat.data.influence import estimate_mean
from pstrat.data.linear import Array, standardize_columns
from pstrat.data.study import Study
from pstrat.results import plots
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table


def tabulate_overlap(study: Study, propensity: Array) -> Table:
    """Tabulate quantiles of the propensity score by arm. The plot is a mirrored histogram."""
    scores_by_arm = {label: propensity[rows] for label, rows in _build_arm_masks(study).items()}
    quantile_levels = {"min": 0, "5%": 0.05, "median": 0.5, "95%": 0.95, "max": 1}
    rows = {
        label: {
            "rows": len(values),
            **{name: np.quantile(values, level) for name, level in quantile_levels.items()},
            "extreme": np.mean((values < 0.05) | (values > 0.95)),
        }
        for label, values in scores_by_arm.items()
    }
    frame = pd.DataFrame.from_dict(rows, orient="index")
    extreme_fraction = np.average(frame["extreme"], weights=frame["rows"])
    return Table(
        frame,
        title=f"Propensity of the {study.arm_role}, by arm",
        draw=partial(_draw_overlap, groups=scores_by_arm),
        alerts=[f"{extreme_fraction:.0%} of rows have an extreme propensity."]
        if extreme_fraction > 0.1
        else [],
        notes=["extreme: the share of rows outside [0.05, 0.95]."],
    )


def tabulate_weight_tails(study: Study, weights: Array) -> Table:
    """Tabulate the upper tail of each arm's weights. The plot is their concentration curve."""
    weights_by_arm = {
        arm_label: np.sort(weights[arm_rows])[::-1] / weights[arm_rows].mean()
        for arm_label, arm_rows in _build_arm_masks(study).items()
    }
    rows = {
        label: {
            "rows": len(values),
            "effective_rows": values.sum() ** 2 / (values @ values),
            "median": np.median(values),
            "99%": np.quantile(values, 0.99),
            "max": values[0],
            "top_1%_share": values[: -(-len(values) // 100)].sum() / values.sum(),
        }
        for label, values in weights_by_arm.items()
    }
    return Table(
        pd.DataFrame.from_dict(rows, orient="index"),
        title="Inverse probability weights, scaled to a mean of 1 in each arm",
        draw=partial(_draw_weights, groups=weights_by_arm),
        alerts=[
            f"The {row['rows']:,} rows with {label} count as only {row['effective_rows']:,.0f}."
            for label, row in rows.items()
            if row["effective_rows"] < row["rows"] / 4
        ],
    )


def tabulate_balance(study: Study, weights: Array) -> Table:
    """Tabulate standardised mean differences between arms, before and after weighting."""
    if not study.covariates.shape[1]:
        raise ValueError("There are no covariates to balance. Pass covariates= to the estimator.")
    columns = standardize_columns(study.covariates)
    arm_masks = list(_build_arm_masks(study).values())

    def compute_arm_means(values: Array, weights: Array) -> Array:
        return np.array(
            [np.average(values[mask], axis=0, weights=weights[mask]) for mask in arm_masks]
        )

    unadjusted_means, adjusted_means = (
        compute_arm_means(columns, study.weights),
        compute_arm_means(columns, weights),
    )
    pooled_sd = np.sqrt(
        np.maximum(compute_arm_means(columns**2, study.weights) - unadjusted_means**2, 1e-12).mean(
            axis=0
        )
    )
    frame = pd.DataFrame(
        {
            "before": (unadjusted_means[1] - unadjusted_means[0]) / pooled_sd,
            "after": (adjusted_means[1] - adjusted_means[0]) / pooled_sd,
        },
        index=pd.Index(study.covariate_names, name="covariate"),
    )
    # In a small study, sampling error alone can exceed the conventional threshold.
    std_error = np.sqrt(
        sum(np.sum(weights[mask] ** 2) / weights[mask].sum() ** 2 for mask in arm_masks)
    )
    unbalanced_names = frame.index[frame["after"].abs() > max(BALANCE_THRESHOLD, 2 * std_error)]
    names = ", ".join(map(str, unbalanced_names[:5])) + (
        f" and {len(unbalanced_names) - 5} more" if len(unbalanced_names) > 5 else ""
    )
    return Table(
        frame,
        title="Standardised mean differences between arms, before and after weighting",
        draw=_draw_balance,
        alerts=[f"Weighting leaves unbalanced: {names}."] if len(unbalanced_names) else [],
    )


def tabulate_calibration(study: Study, nuisances: HeldOutPredictions) -> Table:
    """Tabulate each nuisance function's held-out error. The plot is a calibration curve."""
    arm_masks = _build_arm_masks(study)
    samples = {("propensity", "all rows"): (study.arm, nuisances.propensity, study.weights)}
    for role in ("outcome", "treatment"):
        if (predictions := getattr(nuisances, role)) is not None:
            for values, (label, arm_rows) in zip(predictions, arm_masks.items(), strict=True):
                samples[role, label] = (
                    getattr(study, role)[arm_rows],
                    values[arm_rows],
                    study.weights[arm_rows],
                )
    samples = {key: sample for key, sample in samples.items() if np.ptp(sample[0]) > 0}
    frame = pd.DataFrame([_compute_calibration_metrics(*sample) for sample in samples.values()])
    frame.index = pd.MultiIndex.from_tuples(list(samples), names=["nuisance", "arm"])
    return Table(
        frame,
        title="Held-out loss and calibration",
        draw=partial(
            _draw_calibration,
            curves={key: _compute_calibration_curve(*sample) for key, sample in samples.items()},
        ),
        alerts=[
            f"The {role} learner ({label}) predicts worse than a constant."
            for role, label in frame.index[frame["r_squared"] < -0.1]
        ],
        notes=["A calibrated learner has bias 0 and slope 1. Constant targets are left out."],
    )


def tabulate_stability(estimates: Mapping[tuple[str, str], Estimate]) -> Table:
    """Tabulate estimates with their distance from the first, in its standard errors."""
    reference = next(iter(estimates.values()))
    frame = pd.DataFrame(
        [(result.estimate, result.std_error, *result.interval()) for result in estimates.values()],
        index=pd.MultiIndex.from_tuples(list(estimates), names=["change", "to"]),
        columns=["estimate", "std_error", "lower", "upper"],
    )
    frame["shift"] = (frame["estimate"] - reference.estimate) / (reference.std_error or np.inf)
    unstable_labels = "; ".join(plots.format_row_labels(frame[frame["shift"].abs() > 1]))
    return Table(
        frame,
        title=f"Stability of the {reference.estimand}",
        draw=partial(plots.plot_intervals, label=reference.estimand, reference=reference.estimate),
        alerts=[f"The estimate moves by over a standard error with: {unstable_labels}."]
        if unstable_labels
        else [],
        notes=["shift: the change in the estimate, in standard errors of the first row."],
    )


def _build_arm_masks(study: Study) -> dict[str, NDArray[np.bool_]]:
    return {f"{study.arm_role} = {value}": study.arm == value for value in (0, 1)}


def _compute_calibration_metrics(
    observed: NDArray, predicted: Array, weights: Array
) -> dict[str, float]:
    def compute_mean(values: Array) -> float:
        return estimate_mean(values, weights).value

    centred_observed, centred_predicted = (
        observed - compute_mean(observed),
        predicted - compute_mean(predicted),
    )
    mean_squared_error, variance = (
        compute_mean((observed - predicted) ** 2),
        compute_mean(centred_observed**2),
    )
    return {
        "rows": len(centred_observed),
        "rmse": mean_squared_error**0.5,
        "r_squared": 1 - mean_squared_error / variance if variance else np.nan,
        "bias": compute_mean(predicted - observed),
        "slope": compute_mean(centred_predicted * centred_observed)
        / compute_mean(centred_predicted**2)
        if np.ptp(predicted)
        else np.nan,
    }


def _compute_calibration_curve(observed: NDArray, predicted: Array, weights: Array) -> list[Array]:
    """Return the mean prediction and mean observation in up to ten bins of the prediction."""
    n_bins = int(np.clip(len(observed) // 20, 2, 10))
    bin_indices = np.searchsorted(np.quantile(predicted, np.arange(1, n_bins) / n_bins), predicted)
    bin_weights = np.bincount(bin_indices, weights)
    return [
        np.bincount(bin_indices, weights * values)[bin_weights > 0] / bin_weights[bin_weights > 0]
        for values in (predicted, observed)
    ]


def _draw_overlap(table: Table, ax: Any = None, *, groups: dict[str, Array]) -> Any:
    ax = plots.prepare_axes(ax)
    for sign, (label, values) in zip((-1, 1), groups.items(), strict=True):
        counts, edges = np.histogram(np.clip(values, 0, 1), bins=40, range=(0, 1))
        hatch = plots.HATCHES[sign < 0]
        ax.stairs(sign * counts, edges, fill=True, hatch=hatch, edgecolor="white", label=label)
    ax.yaxis.set_major_formatter(lambda count, _: f"{abs(count):,g}")
    ax.set(xlabel="Propensity", ylabel="Rows", xlim=(0, 1))
    ax.legend(frameon=False, reverse=True)
    return ax


def _draw_weights(table: Table, ax: Any = None, *, groups: dict[str, Array]) -> Any:
    ax = plots.prepare_axes(ax)
    for style, (label, values) in zip(plots.LINE_STYLES, groups.items(), strict=False):
        cumulative_fraction = np.r_[0, values.cumsum() / values.sum()]
        ax.plot(
            np.linspace(0, 1, len(cumulative_fraction)), cumulative_fraction, style, label=label
        )
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=0.8, label="equal weights")
    ax.set(xlabel="Share of rows, heaviest first", ylabel="Share of the weight")
    ax.legend(frameon=False)
    return ax


def _draw_balance(table: Table, ax: Any = None, **options: Any) -> Any:
    differences = table.rename(columns={"before": "before weighting"})
    return plots.plot_balance(differences, ax, threshold=BALANCE_THRESHOLD, **options)


def _draw_calibration(table: Table, *, curves: dict[tuple[str, str], list[Array]]) -> Any:
    import matplotlib.pyplot as plt

    roles = list(dict.fromkeys(role for role, _ in curves))
    _, axes = plt.subplots(1, len(roles), figsize=(3.3 * len(roles), 3.4), layout="constrained")
    panels = dict(zip(roles, np.ravel(axes), strict=True))
    for (role, label), (predicted, observed) in curves.items():
        style_index = {"0": 0, "1": 1}.get(label[-1], 2)
        style = plots.MARKERS[style_index] + plots.LINE_STYLES[style_index]
        panels[role].plot(
            predicted, observed, style, color=f"C{style_index}", markersize=4, label=label
        )
    for role, ax in panels.items():
        axis_limits = np.array([*ax.get_xlim(), *ax.get_ylim()])
        ax.plot(*[[axis_limits.min(), axis_limits.max()]] * 2, color="0.6", linewidth=0.8, zorder=0)
        plots.prepare_axes(ax).set(title=role, xlabel="Predicted", ylabel="Observed")
        ax.legend(frameon=False)
    return axes
