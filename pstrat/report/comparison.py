"""Tables of several estimates."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pstrat.diagnostics.comparison import EstimatorComparison
from pstrat.results import plots
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table


def compare(results: Mapping[Any, Any], ci_prob: float = 0.95) -> Table:
    """Tabulate fits and estimates together.

    Parameters
    ----------
    results : dict
        Maps each row's label to a `Fit` or an `Estimate`.
    ci_prob : float, default 0.95
        The probability of the intervals.

    Returns
    -------
    Table
        One row for each result, with the columns `estimate`, `std_error`, `lower`, `upper`,
        `n_obs` and `estimand`. Its `.plot()` draws the first posterior above the intervals.

    Raises
    ------
    TypeError
        If `results` is not a non-empty dict of fits and estimates.

    Examples
    --------
    >>> import pstrat as ps
    >>> trial = ps.datasets.vitamin_a()
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> table = ps.compare({"Wald": ps.wald(trial, **roles), "ITT": ps.itt(trial, **roles)})
    >>> table["estimate"].round(4).tolist()
    [0.0032, 0.0026]
    """
    if not isinstance(results, Mapping) or not results:
        raise TypeError(
            "results must be a dict of labels, such as {'BART': fit, '2SLS': estimate}; got "
            f"{'an empty dict' if isinstance(results, Mapping) else type(results).__name__}."
        )
    estimates = {label: getattr(result, "late", result) for label, result in results.items()}
    for label, estimate in estimates.items():
        if not isinstance(estimate, Estimate):
            raise TypeError(f"{label!r} is a {type(estimate).__name__}, not a Fit or an Estimate.")
    alerts = {label: getattr(result, "alerts", ()) for label, result in results.items()}
    notes = {k: [note for note in e.notes if note not in alerts[k]] for k, e in estimates.items()}
    return _tabulate_estimates(
        estimates, ci_prob, attribute_remarks(alerts), attribute_remarks(notes)
    )


def attribute_remarks(remarks: Mapping[Any, Sequence[str]]) -> list[str]:
    """Return each remark once, prefixed by the labels that it applies to."""
    labels_by_remark: dict[str, list[str]] = {}
    for label, label_remarks in remarks.items():
        for remark in label_remarks:
            labels_by_remark.setdefault(remark, []).append(str(label))
    return [f"{', '.join(labels)}: {remark}" for remark, labels in labels_by_remark.items()]


def format_comparison(
    comparison: EstimatorComparison,
    alerts: Sequence[str],
    model_notes: Sequence[str],
    ci_prob: float,
) -> Table:
    """Build the table of `Fit.compare`, with an alert if an estimator disagrees."""
    refusals = [f"{label} is left out. {reason}" for label, reason in comparison.refusals.items()]
    notes = [*comparison.notes, *model_notes, *refusals]
    remarks = {
        label: [note for note in estimate.notes if note not in (*notes, *alerts)]
        for label, estimate in list(comparison.estimates.items())[1:]
    }
    if comparison.disagreeing_labels:
        disagreement = (
            "The posterior differs significantly from: "
            f"{', '.join(comparison.disagreeing_labels)}. "
            "Find out why before reporting either: see Fit.check_fit, Fit.overlap and "
            "Fit.prior_sensitivity."
        )
        alerts = [*alerts, disagreement]
    return _tabulate_estimates(
        comparison.estimates, ci_prob, alerts, notes + attribute_remarks(remarks)
    )


def format_prior_sensitivity(
    estimates: Mapping[float, Estimate],
    shifts: np.ndarray,
    unconverged_scales: Sequence[float],
    ci_prob: float,
) -> Table:
    """Tabulate one effect under priors of several scales."""
    frame = _tabulate_estimates(estimates, ci_prob).iloc[:, :4].rename_axis("prior_scale")
    estimand = next(iter(estimates.values())).estimand
    alert = f"The fits at prior_scale {unconverged_scales} have not converged."
    return Table(
        frame.assign(shift=shifts),
        title=f"{estimand} under narrower and wider priors",
        draw=partial(plots.plot_intervals, label=estimand),
        alerts=[alert] if unconverged_scales else [],
        notes=[
            "At other scales the model's own posterior is shown, since a correction would cancel "
            "the prior. The shift is in that posterior's mean, in the fit's standard errors."
        ],
    )


def _tabulate_estimates(
    estimates: Mapping[Any, Estimate],
    ci_prob: float,
    alerts: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Table:
    rows = [
        (e.estimate, e.std_error, *e.interval(ci_prob), e.n_obs, e.estimand)
        for e in estimates.values()
    ]
    columns = ["estimate", "std_error", "lower", "upper", "n_obs", "estimand"]
    posteriors = ((str(label), e.draws) for label, e in estimates.items() if e.draws is not None)
    posterior_label, draws = next(posteriors, ("", None))
    return Table(
        pd.DataFrame(rows, list(estimates), columns),
        title=f"Estimates, with {100 * ci_prob:g}% intervals",
        draw=partial(_plot_estimates, draws=draws, posterior_label=posterior_label),
        alerts=alerts,
        notes=notes,
    )


def _plot_estimates(
    table: Table, ax: Any = None, *, draws: np.ndarray | None, posterior_label: str
) -> Any:
    from scipy.stats import gaussian_kde

    label = " or ".join(table["estimand"].unique())
    if draws is None or not np.ptp(draws):
        return plots.plot_intervals(table, ax, label=label)
    ax = plots.plot_intervals(table, plots.prepare_axes(ax, 2.6 + 0.3 * len(table)), label=label)
    lower, upper = np.quantile(draws, [0.0005, 0.9995])
    grid = np.linspace(lower, upper, 300)
    # Extreme draws of a ratio would inflate the bandwidth.
    density = gaussian_kde(draws.clip(2 * lower - upper, 2 * upper - lower), "silverman")(grid)
    baseline, height = 0.7, 4.0
    curve = baseline + height * density / density.max()
    ax.fill_between(grid, baseline, curve, alpha=0.3, linewidth=0)
    ax.plot(grid, curve, linewidth=1)
    ax.set_ylim(top=baseline + 1.08 * height)
    suffix = "" if posterior_label == "Posterior" else f": {posterior_label}"
    ax.set_title(f"Posterior density{suffix}", loc="left", fontsize="medium")
    return ax
