"""Time the comparators beside DoubleML and linearmodels, and check that their results agree.

    python benchmarks/comparators.py [--rows 400 23000 200000] [--repeats 3]

Each timing runs from the DataFrame to the standard error, on one thread, excluding imports.
"""

import argparse
import time
import warnings
from functools import partial

import doubleml
import numpy as np
import pandas as pd
from linearmodels.iv import IV2SLS
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from threadpoolctl import threadpool_limits

import pstrat as ps

COVARIATES = [f"x{j}" for j in range(10)]
ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}
BOOSTING_OPTIONS = {"max_iter": 20, "early_stopping": False, "random_state": 0}
LEARNERS = {
    "linear": (LinearRegression(), LogisticRegression()),
    "boosting": (
        HistGradientBoostingRegressor(**BOOSTING_OPTIONS),
        HistGradientBoostingClassifier(**BOOSTING_OPTIONS),
    ),
}


def simulate_data(n):
    rng = np.random.default_rng(n)
    x, u = rng.normal(size=(n, len(COVARIATES))), rng.random(n)
    z = (rng.random(n) < expit(0.5 * x[:, 0])).astype(int)
    w = (u < 0.15 + 0.6 * z).astype(int)
    y = 2 * w + x[:, 0] + x[:, 1] ** 2 + u + rng.normal(size=n)
    return pd.DataFrame(x, columns=COVARIATES).assign(y=y, w=w, z=z, one=1.0, g=np.arange(n) // 4)


def fit_pstrat(estimator, data, **options):
    result = estimator(data, **options, std_errors="classical")  # As the peers compute them.
    return result.estimate, result.std_error


def fit_linearmodels(data, covariates, **options):
    model = IV2SLS(data["y"], data[["one", *covariates]], data["w"], data["z"])
    result = model.fit(**options)
    return result.params["w"], result.std_errors["w"]


def fit_doubleml(data, regressor, classifier, folds, instrument):
    if instrument:
        doubleml_data = doubleml.DoubleMLData(data, "y", "w", COVARIATES, "z")
        create_model = partial(
            doubleml.DoubleMLIIVM, doubleml_data, regressor, classifier, classifier
        )
    else:
        doubleml_data = doubleml.DoubleMLData(data, "y", "z", COVARIATES)
        create_model = partial(doubleml.DoubleMLIRM, doubleml_data, regressor, classifier)
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(5)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Propensity predictions")
        model = create_model(draw_sample_splitting=False).set_sample_splitting(splits).fit()
    return model.coef[0], model.se[0]


def generate_cases(data):
    """Yield each case's label, the pstrat call, and the reference library's call or None."""
    adjusted_roles = ROLES | {"covariates": COVARIATES}
    reference_call = partial(fit_linearmodels, data)
    yield (
        "wald / linearmodels",
        partial(fit_pstrat, ps.wald, data, **ROLES),
        partial(reference_call, []),
    )
    yield (
        "tsls / linearmodels",
        partial(fit_pstrat, ps.tsls, data, **adjusted_roles),
        partial(reference_call, COVARIATES),
    )
    yield (
        "tsls, clustered / linearmodels",
        partial(fit_pstrat, ps.tsls, data, **adjusted_roles, cluster="g"),
        partial(reference_call, COVARIATES, cov_type="clustered", clusters=data["g"]),
    )
    folds = np.arange(len(data)) % 5
    for name, (regressor, classifier) in LEARNERS.items():
        learner_options = {
            "outcome_learner": regressor,
            "propensity_learner": classifier,
            "folds": folds,
        }
        reference_call = partial(fit_doubleml, data, regressor, classifier, folds)
        yield (
            f"aipw, {name} / DoubleML",
            partial(
                fit_pstrat,
                ps.aipw,
                data,
                outcome="y",
                treatment="z",
                covariates=COVARIATES,
                **learner_options,
            ),
            partial(reference_call, instrument=False),
        )
        yield (
            f"dml, {name} / DoubleML",
            partial(
                fit_pstrat,
                ps.dml,
                data,
                **adjusted_roles,
                **learner_options,
                treatment_learner=classifier,
            ),
            partial(reference_call, instrument=True),
        )
    yield "kappa", partial(fit_pstrat, ps.kappa, data, **adjusted_roles), None
    yield "dml, default", partial(fit_pstrat, ps.dml, data, **adjusted_roles), None


def time_calls(calls, repeats):
    """Return each call's result and minimum time. Interleaving equalises background load."""
    results, seconds = [None] * len(calls), np.empty((repeats, len(calls)))
    for repeat, k in np.ndindex(seconds.shape):
        start_time = time.perf_counter()
        results[k] = calls[k]()
        seconds[repeat, k] = time.perf_counter() - start_time
    return results, seconds.min(axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[400, 23_000, 200_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    fit_pstrat(ps.tsls, simulate_data(100), **ROLES)
    print("| Rows | Call / reference | pstrat, s | Reference, s | Speed-up | Relative difference |")
    print("|---|---|---|---|---|---|")
    for n in arguments.rows:
        for label, pstrat_call, reference_call in generate_cases(simulate_data(n)):
            results, seconds = time_calls(
                [pstrat_call, reference_call] if reference_call else [pstrat_call],
                arguments.repeats,
            )
            comparison_cells = "| |"
            if reference_call:
                difference = np.abs(np.divide(*results) - 1).max()
                comparison_cells = (
                    f"{seconds[1]:.3g} | {seconds[1] / seconds[0]:.2f} | {difference:.0e}"
                )
            print(f"| {n:,} | {label} | {seconds[0]:.3g} | {comparison_cells} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
