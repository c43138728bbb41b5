"""Seconds for every public call, on small and large studies: `python benchmarks/calls.py`.

The calls share one fit of 4 chains of 1,000 draws. So `report`, which runs first, includes the DML
that `compare` reuses, and `test_heterogeneity` includes the refits of the later calls. Calls that a
release lacks are skipped, so that PYTHONPATH can select another release for comparison.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np
import pandas as pd

import pstrat as ps

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 500, 20_000
FIT_OPTIONS = dict(draws=1000, random_seed=1, progressbar=False)
COMMON_METHODS = """summary compare effect effect_tree importance profile membership
    check_fit balance
    posterior_predictive overlap sensitivity quantiles distribution test_heterogeneity
    estimate_qini_curve compute_log_likelihood compute_log_prior
    compute_posterior_predictive"""
METHODS = {
    "instrument": f"""{COMMON_METHODS} instrument_strength inequalities compare_strata
        extrapolate_effect learn_policy""",
    "deaths": f"{COMMON_METHODS} bounds",
    "censored": "summary survival estimate_cumulative_incidence estimate_hazard_ratio quantiles",
}
COMPARATORS = {
    "instrument": "wald itt tsls estimate_iv kappa dml balance",
    "deaths": "bounds principal_score",
    "censored": "",
}


def simulate_study(kind, row_count):
    sample = ps.simulation.simulate(
        "sepsis" if kind == "deaths" else "credit", row_count, random_seed=28
    )
    if kind != "censored":
        return sample.data, sample.roles
    rng, outcome = np.random.default_rng(28), sample.roles["outcome"]
    times = rng.exponential(np.exp(sample.data[outcome].rank(pct=True)))
    censoring_times = rng.exponential(5, row_count).clip(max=4)
    columns = {outcome: np.minimum(times, censoring_times), "event": times <= censoring_times}
    return sample.data.assign(**columns), sample.roles | dict(event="event", horizon=3)


def list_fit_calls(kind, data, roles, directory):
    """Return, by label, the method's name and a function of a fit."""
    covariate = roles["covariates"][0]
    calls = {name: (name, methodcaller(name)) for name in METHODS[kind].split()}
    arguments = {
        "effect(by=)": ("effect", covariate),
        "predict, 1,000 rows": ("predict", data.sample(1000, replace=True, random_state=0)),
        "transport": ("transport", data),
        "compare_subgroups": ("compare_subgroups", roles["covariates"][:3]),
        "project_effect": ("project_effect", roles["covariates"][:3]),
        "report": ("report", directory / "report.html"),
    }
    if kind == "instrument":
        arguments["evaluate_policy"] = "evaluate_policy", data[covariate].rank(pct=True) > 0.5
    if kind == "censored":
        arguments["restricted_mean"] = "restricted_mean", 2
    return calls | {label: (call[0], methodcaller(*call)) for label, call in arguments.items()}


def time_call(function, *arguments):
    start_time = time.perf_counter()
    return function(*arguments), time.perf_counter() - start_time


def time_study(kind, row_count, directory):
    (data, roles), path, seconds = simulate_study(kind, row_count), directory / "fit.nc", {}
    model, seconds["Model"] = time_call(partial(ps.Model, data, **roles))
    fit, seconds["fit"] = time_call(partial(model.fit, **FIT_OPTIONS))
    seconds["prior_predictive"] = time_call(model.prior_predictive)[1]
    seconds["save"] = time_call(fit.save, path)[1]
    seconds["load"] = time_call(ps.load, path)[1]
    calls = list_fit_calls(kind, data, roles, directory)
    for label, (name, call) in ({"report": calls.pop("report")} | calls).items():
        if hasattr(fit, name):
            seconds[label] = time_call(call, fit)[1]
    for name in COMPARATORS[kind].split():
        if function := getattr(ps, name, None):
            options = roles | ({"covariates": []} if name == "wald" else {})
            seconds[f"ps.{name}"] = time_call(partial(function, data, **options))[1]
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=list(METHODS), help="by default, all")
    parser.add_argument("--rows", type=int, nargs="+", default=[SMALL_ROW_COUNT, LARGE_ROW_COUNT])
    parser.add_argument("--output", type=Path, help="a CSV file for the table")
    arguments, columns = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as directory:
        for kind in arguments.kinds or METHODS:
            time_study(kind, SMALL_ROW_COUNT, Path(directory))  # Imports and compiles.
            for row_count in arguments.rows:
                columns[f"{kind} {row_count}"] = time_study(kind, row_count, Path(directory))
    table = pd.DataFrame(columns)
    print(table.round(2).to_string(na_rep=""))
    if arguments.output:
        table.to_csv(arguments.output)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main()
