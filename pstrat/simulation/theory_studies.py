"""Simulation studies of misspecified and slowly converging nuisance functions."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LinearRegression

from pstrat.comparators.doubly_robust import dml
from pstrat.comparators.effects import AIPW, IPW, OUTCOME_REGRESSION, estimate_arm_effect
from pstrat.comparators.learners import Parametric
from pstrat.comparators.scores import compute_aipw_score
from pstrat.data.arguments import require_choice, require_count
from pstrat.data.influence import Statistic, estimate_mean
from pstrat.results import plots
from pstrat.results.table import Table
from pstrat.simulation.theory_bias import Truth, aipw_bias

_MODEL_COVARIATES = {"right": ["x", "x2", "x3"], "wrong": ["x"]}


def two_by_two(
    estimand: str = "ATE", *, n: int = 4000, n_repeats: int = 100, random_seed: int | None = 0
) -> Table:
    """Estimate the bias of three estimators under correct and misspecified nuisance models.

    The estimators are outcome regression, inverse probability weighting (IPW) and augmented IPW
    (AIPW). The data come from `Truth`. A model labelled "right" is cubic in X, one labelled
    "wrong" is linear, and both are cross-fitted. A correct model is still estimated, so pairing
    it with a misspecified one leaves a bias of order 1 / n.

    Parameters
    ----------
    estimand : {"ATE", "LATE"}, default "ATE"
        The estimand. For the LATE, the outcome model's specification also applies to the model
        of the treatment.
    n : int, default 4000
        The number of rows per data set.
    n_repeats : int, default 100
        The number of data sets.
    random_seed : int or None, default 0
        The seed of the data.

    Returns
    -------
    Table
        Indexed by `estimator`, `propensity` and `outcome` (each "right" or "wrong"), with the
        columns `bias`, `mc_error` (its Monte Carlo standard error), `lower` and `upper` (its 95%
        limits), `formula` (the bias from `aipw_bias`), `rmse` and `coverage` (of the 95%
        interval). `formula` and `coverage` are missing except for AIPW.

    Raises
    ------
    ValueError
        If `estimand` is unknown, or `n_repeats` is below 2.

    Examples
    --------
    >>> from pstrat.simulation import theory
    >>> bias = theory.two_by_two("ATE", n=1000, n_repeats=5)["bias"].abs()
    >>> bool(bias["AIPW", "right", "wrong"] < bias["AIPW", "wrong", "wrong"])
    True
    """
    require_choice("estimand", estimand, ("ATE", "LATE"))
    require_count("n_repeats", n_repeats, 2)
    truth = Truth(noncompliance=estimand == "LATE")
    rng = np.random.default_rng(random_seed)
    runs = pd.DataFrame(
        [row for _ in range(n_repeats) for row in _simulate_specifications(truth, n, rng)]
    )
    specifications = runs.groupby(["estimator", "propensity", "outcome"], sort=False)
    bias, mc_error = specifications["error"].mean(), specifications["error"].sem()
    frame = pd.DataFrame(
        {
            "bias": bias,
            "mc_error": mc_error,
            "lower": bias - 1.96 * mc_error,
            "upper": bias + 1.96 * mc_error,
            "formula": specifications["formula"].mean(),
            "rmse": specifications["error"].agg(lambda error: np.mean(error**2) ** 0.5),
            "coverage": specifications["covered"].mean(),
        }
    )
    title = f"Bias for the {estimand}: {n_repeats:,} studies of {n:,} rows"
    return Table(frame, title=title, draw=partial(_plot_bias, label=f"Bias for the {estimand}"))


def _simulate_specifications(
    truth: Truth, n: int, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Draw one data set, and return a record per estimator and pair of model specifications.

    Each estimate is a ratio of effects on Y and on W. If W = Z, the denominator is 1.

    Returns
    -------
    list of dict
        The records.
    """
    data = truth.sample(n, rng).assign(x2=lambda d: d["x"] ** 2, x3=lambda d: d["x"] ** 3)
    nuisances = {
        label: dml(
            data,
            outcome="y",
            treatment="w",
            instrument="z",
            covariates=covariates,
            outcome_learner=Parametric(),
            propensity_learner=Parametric(),
            treatment_learner=LinearRegression(),
            folds=rng.permutation(n) % 5,
        ).nuisances[0]
        for label, covariates in _MODEL_COVARIATES.items()
    }
    x, z, w, y = (data[name].to_numpy() for name in "xzwy")
    outcome_effect, treatment_effect = truth.contrasts()
    true_effect = outcome_effect / treatment_effect
    rows = []
    for method, propensity, outcome in product(
        (OUTCOME_REGRESSION, IPW, AIPW), nuisances, nuisances
    ):
        propensity_score = np.clip(nuisances[propensity].propensity, 0.01, 0.99)
        fit = nuisances[outcome]
        assert fit.treatment is not None
        effect = estimate_arm_effect(method, y, z, propensity_score, fit.outcome, np.ones(n))
        estimate = effect / estimate_arm_effect(
            method, w, z, propensity_score, fit.treatment, np.ones(n)
        )
        row = {"estimator": method, "propensity": propensity, "outcome": outcome}
        metrics = {"error": estimate.value - true_effect}
        if method == AIPW:
            outcome_bias = aipw_bias(
                truth.propensity(x), truth.means(x), propensity_score, fit.outcome
            ).bias
            treatment_bias = aipw_bias(
                truth.propensity(x), truth.uptake(x), propensity_score, fit.treatment
            ).bias
            expected_estimate = (outcome_effect + outcome_bias) / (
                treatment_effect + treatment_bias
            )
            metrics["formula"] = expected_estimate - true_effect
            metrics["covered"] = _compute_coverage_indicator(estimate, true_effect)
        rows.append(row | metrics)
    return rows


def rate_study(
    rates: Sequence[tuple[float, float]] = ((0.35, 0.35), (0.1, 0.6), (0.25, 0.25), (0.15, 0.15)),
    *,
    sizes: Sequence[int] = (200, 800, 3200, 12800),
    n_repeats: int = 400,
    random_seed: int | None = 0,
) -> Table:
    """Estimate the coverage of AIPW's 95% interval at given convergence rates of its nuisances.

    For rates (a, b), the propensity score of `Truth` has error n^-a on the logit scale, and the
    outcome means have error n^-b. The bias is then of order n^-(a + b) and the standard error of
    order n^-1/2, so coverage tends to 95% if a + b > 1/2 and to zero if a + b < 1/2.

    Parameters
    ----------
    rates : sequence of (float, float)
        The pairs (a, b). The default is (0.35, 0.35), (0.1, 0.6), (0.25, 0.25) and (0.15, 0.15).
    sizes : sequence of int, default (200, 800, 3200, 12800)
        The sample sizes.
    n_repeats : int, default 400
        The number of data sets per sample size.
    random_seed : int or None, default 0
        The seed of the data.

    Returns
    -------
    Table
        Indexed by `propensity_rate`, `outcome_rate` and `n`, with the columns `bias` (simulated),
        `formula` and `bound` (from `aipw_bias`), `std_error` (the mean over data sets) and
        `coverage`.

    Raises
    ------
    ValueError
        If `n_repeats` is below 2.

    Examples
    --------
    >>> from pstrat.simulation import theory
    >>> table = theory.rate_study([(0.25, 0.25)], sizes=(200, 800), n_repeats=10)
    >>> bool((table["formula"].abs() <= table["bound"]).all())
    True
    """
    require_count("n_repeats", n_repeats, 2)
    truth, rng = Truth(), np.random.default_rng(random_seed)
    true_ate, _ = truth.contrasts()
    grid = (np.arange(2000) + 0.5) / 1000 - 1

    rows = {}
    for n in sizes:
        runs: dict[tuple[float, float], list[Any]] = {(a, b): [] for a, b in rates}
        for _ in range(n_repeats):
            x, z, _w, y = truth.sample(n, rng).to_numpy().T
            true_nuisances = truth.propensity(x), truth.means(x)
            for rate_pair, results in runs.items():
                propensity_score, means = _perturb_nuisances(*true_nuisances, n, *rate_pair)
                fit = estimate_mean(
                    compute_aipw_score(y, z, propensity_score, means[1], means[0]), np.ones(n)
                )
                results.append(
                    (
                        fit.value - true_ate,
                        fit.compute_std_error(None),
                        _compute_coverage_indicator(fit, true_ate),
                    )
                )
        true_nuisances = truth.propensity(grid), truth.means(grid)
        for rate_pair, results in runs.items():
            exact = aipw_bias(*true_nuisances, *_perturb_nuisances(*true_nuisances, n, *rate_pair))
            bias, std_error, coverage = np.mean(results, axis=0)
            rows[*rate_pair, n] = bias, exact.bias, exact.bound, std_error, coverage
    frame = pd.DataFrame(
        list(rows.values()),
        index=pd.MultiIndex.from_tuples(list(rows), names=["propensity_rate", "outcome_rate", "n"]),
        columns=["bias", "formula", "bound", "std_error", "coverage"],
    )
    title = f"AIPW with nuisance errors of n^-rate: {n_repeats:,} studies of each size"
    return Table(frame.sort_index(), title=title, draw=_plot_coverage)


def _perturb_nuisances(
    propensity_score: Any, means: Any, n: int, propensity_rate: float, outcome_rate: float
) -> tuple[Any, Any]:
    """Add n^-propensity_rate to the propensity score's logit, and n^-outcome_rate to the means."""
    log_odds = np.log(propensity_score / (1 - propensity_score))
    return expit(log_odds + n**-propensity_rate), means + n**-outcome_rate


def _compute_coverage_indicator(estimate: Statistic, true_value: float) -> float:
    """Return 1 if the 95% Wald interval contains `true_value`, and otherwise 0."""
    return float(abs(estimate.value - true_value) <= 1.96 * estimate.compute_std_error(None))


def _plot_bias(table: Table, ax: Any = None, *, label: str) -> Any:
    bias_table = table.rename(columns={"bias": "estimate"})
    bias_table.index = [
        f"{name}: propensity {propensity}, outcome {outcome}"
        for name, propensity, outcome in table.index
    ]
    ax = plots.plot_intervals(bias_table, ax, label=label)
    y_positions = -np.arange(len(table))
    ax.plot(
        table["formula"], y_positions, "|", color="C1", markersize=14, mew=2, label="exact formula"
    )
    ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
    return ax


def _plot_coverage(table: Table, ax: Any = None) -> Any:
    ax = plots.prepare_axes(ax)
    for index, ((propensity_rate, outcome_rate), rows) in enumerate(table.groupby(level=[0, 1])):
        sizes = rows.index.get_level_values("n")
        marker = plots.MARKERS[index % len(plots.MARKERS)]
        label = f"{propensity_rate:g} + {outcome_rate:g} = {propensity_rate + outcome_rate:g}"
        ax.plot(sizes, rows["coverage"], marker=marker, label=label)
    ax.axhline(0.95, color="0.6", linewidth=0.8, zorder=0)
    ax.set(xscale="log", xlabel="n", ylabel="Coverage of the 95% interval", ylim=(0, 1))
    ax.set_xticks(sizes, [f"{n:,}" for n in sizes])
    ax.minorticks_off()
    ax.legend(title="Propensity rate + outcome rate", frameon=False)
    return ax
