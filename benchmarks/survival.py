"""The figures of docs/survival.md: `python benchmarks/survival.py PART`.

published   Estimates against R's on the colon, ACTG 175 and HIP trials, from `--data`.
coverage    The coverage of 95% intervals on ten designs, with short chains.
efficiency  The restricted mean's error against Kaplan-Meier's and, with `--rscript`, grf's.
speed       A default fit with two causes, and the growth of time and memory with the rows.
"""

import argparse
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import survival_designs as designs

import pstrat as ps
from pstrat.data.censoring import CensoringModel
from pstrat.data.follow_up import find_follow_up_limit

SHORT_CHAINS = {"draws": 400, "tune": 100, "chains": 1, "progressbar": False}
GRF_PROGRAM = """
library(grf); data <- read.csv(commandArgs(TRUE)[1]); start <- proc.time()
forest <- causal_survival_forest(data[grep("^x", names(data))], data$time, data$z, data$status,
  W.hat = 0.5, target = "RMST", horizon = 6, num.threads = 1, seed = 1)
cat(average_treatment_effect(forest)[1], sum((proc.time() - start)[1:2]))
"""


def list_trial_figures(data, roles, time_point, survival_pair, mean_effect):
    """Yield (figure, published value, comparator's, posterior's, its standard error)."""
    fit = ps.Model(data, **roles, horizon=time_point).fit(random_seed=1, progressbar=False)
    wald = ps.wald(data, **roles, horizon=time_point, std_errors="classical")
    yield "restricted mean", mean_effect[0], wald.estimate, fit.late.estimate, fit.late.std_error
    if mean_effect[1]:
        yield "its standard error", mean_effect[1], wald.std_error, fit.late.std_error, np.nan
    yield from read_arms("survival", survival_pair, fit.survival(time_point).iloc[0])
    if roles["event"] == "died":
        result, medians = fit.estimate_hazard_ratio(), fit.quantiles(0.5).iloc[0]
        yield "hazard ratio", 0.68880, np.nan, result.estimate, result.std_error
        yield from read_arms("median", (np.nan, 2083), medians)
        for arm, expected in (("treated", 1450.514), ("control", 1339.075)):
            row = fit.summary().loc[f"mean, {arm}"]
            yield f"restricted mean, {arm}", expected, np.nan, row["estimate"], row["std_error"]


def read_arms(label, expected_pair, row):
    for arm, expected in zip(("treated", "control"), expected_pair, strict=True):
        std_error = (row[f"{arm}_upper"] - row[f"{arm}_lower"]) / 3.92
        yield f"{label}, {arm}", expected, np.nan, row[arm], std_error


def list_incidence_figures(colon):
    roles = {"outcome": "days", "treatment": "z", "instrument": "z", "event": "first_event"}
    fit = ps.Model(colon, **roles, cause=1).fit(random_seed=1, progressbar=False)
    for cause, expected in ((1, (0.378626, 0.543895)), (2, (0.029712, 0.031930))):
        row = fit.estimate_cumulative_incidence(1826, cause).iloc[0]
        yield from read_arms(f"incidence of cause {cause}", expected, row)


def list_screening_figures(hip):
    roles = {"outcome": "bc_death", "treatment": "screened", "instrument": "invited", "counts": "n"}
    fit = ps.Model(hip, **roles).fit(random_seed=1, progressbar=False)
    yield "LATE", -24 / 20200, ps.wald(hip, **roles).estimate, fit.late.estimate, fit.late.std_error
    yield (
        "risk ratio",
        23 / 47,
        np.nan,
        *fit.effect(scale="ratio").iloc[0][["estimate", "std_error"]],
    )


def compare_published_figures(arguments):
    colon = pd.read_csv(arguments.data / "colon.csv").query("rx != 'Lev'").eval("z = rx != 'Obs'")
    actg = pd.read_csv(arguments.data / "actg175.csv").query("arms < 2")
    actg = actg.eval("adhered = arms * (1 - offtrt)")
    colon_roles = {"outcome": "death_days", "treatment": "z", "instrument": "z", "event": "died"}
    actg_roles = {"outcome": "days", "instrument": "arms", "event": "cens"}
    studies = {
        "colon": list_trial_figures(
            colon, colon_roles, 1826, (0.634015, 0.525669), (111.44, 47.015)
        ),
        "colon, first event": list_incidence_figures(colon),
        "ACTG 175": list_trial_figures(
            actg, actg_roles | {"treatment": "arms"}, 1000, (0.792247, 0.629585), (93.0715, 14.728)
        ),
        "ACTG 175, compliers": list_trial_figures(
            actg,
            actg_roles | {"treatment": "adhered"},
            1000,
            (0.833148, 0.597139),
            (136.8488, None),
        ),
        "HIP": list_screening_figures(pd.read_csv(arguments.data / "hip_counts.csv")),
    }
    table = pd.DataFrame(
        [(name, *row) for name, rows in studies.items() for row in rows],
        columns=["study", "figure", "published", "comparator", "posterior", "std_error"],
    )
    table["z"] = (table["posterior"] - table["published"]) / table["std_error"]
    print(table.to_string(index=False, float_format="{:.6f}".format))


def list_intervals(design, rng):
    """Yield (output, lower, upper, truth) for one simulated trial."""
    trial, truth = design(rng), designs.get_truth(design)
    try:
        model = ps.Model(trial.build_data(), **trial.roles)
    except ValueError as error:
        print(f"{design.__name__} is refused: {error}")
        return
    fit, horizon = (
        model.fit(**SHORT_CHAINS, random_seed=rng),
        model.specification.layout.family.horizon,
    )
    yield "restricted mean", *fit.late.interval(), truth.compute_mean_effect(horizon)
    row = fit.restricted_mean(0.6 * horizon).iloc[0]
    yield "restricted mean", row["lower"], row["upper"], truth.compute_mean_effect(0.6 * horizon)

    times = horizon * np.array([0.25, 0.6, 1])
    curves = [("survival", fit.survival(times), 1 - truth.compute_risks(times))]
    for cause in (1, 2) if "cause" in trial.roles else ():
        table = fit.estimate_cumulative_incidence(times, cause)
        curves.append(("incidence", table, truth.compute_risks(times, cause)))
    for output, table, (control, treated) in curves:
        for prefix, values in (
            ("", treated - control),
            ("treated_", treated),
            ("control_", control),
        ):
            for limits in zip(
                table[f"{prefix}lower"], table[f"{prefix}upper"], values, strict=True
            ):
                yield output, *limits
    control, treated = truth.compute_risks(horizon)
    row = fit.survival(horizon, scale="ratio").iloc[0]
    yield "risk ratio", row["lower"], row["upper"], treated / control
    end = find_follow_up_limit(model.specification.study).time
    for argument, expected in (
        (None, truth.compute_hazard_ratio(end, is_censored=True)),
        (horizon, truth.compute_hazard_ratio(horizon, is_censored=False)),
    ):
        yield "hazard ratio", *fit.estimate_hazard_ratio(argument).interval(), expected


def measure_coverage(arguments):
    for index, design in enumerate(designs.DEVELOPMENT_DESIGNS + designs.HELD_OUT_DESIGNS):
        if not any(name in design.__name__ for name in arguments.designs):
            continue
        start = time.process_time()
        records = pd.DataFrame(
            [
                (output, lower <= truth <= upper)
                for repetition in range(arguments.repetitions)
                for output, lower, upper, truth in list_intervals(
                    design, np.random.default_rng([arguments.seed, index, repetition])
                )
            ]
        )
        coverage = records.groupby(0, sort=False)[1].mean().round(3).to_dict()
        print(design.__name__, coverage, f"{time.process_time() - start:.0f} s", flush=True)


def estimate_by_grf(data, rscript):
    """Return the estimate of grf's causal survival forest, and its CPU seconds."""
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(path := Path(directory, "trial.csv"), index=False)
        Path(directory, "forest.R").write_text(GRF_PROGRAM)
        output = subprocess.check_output([rscript, Path(directory, "forest.R"), path], text=True)
    return tuple(map(float, output.split()))


def measure_efficiency(arguments):
    design, rows = designs.simulate_prognostic_covariates, []
    for repetition in range(arguments.repetitions):
        trial = design(np.random.default_rng([arguments.seed, 100, repetition]))
        data, roles = trial.build_data(), trial.roles | {"treatment": "z"}
        row = {"Kaplan-Meier": ps.itt(data, **roles | {"covariates": ()}).estimate}
        options, start = (
            {"progressbar": False} if arguments.rscript else SHORT_CHAINS,
            time.process_time(),
        )
        row["pstrat"] = ps.Model(data, **roles).fit(**options, random_seed=repetition).late.estimate
        row["pstrat seconds"] = time.process_time() - start
        if arguments.rscript:
            row["grf"], row["grf seconds"] = estimate_by_grf(data, arguments.rscript)
        rows.append(row)
    table = pd.DataFrame(rows)
    print(table.filter(like="seconds").median().round(2).to_string())
    errors = (
        table.filter(regex="^(?!.*seconds)") - designs.get_truth(design).compute_mean_effect(6)
    ) ** 2
    for name in errors.columns.drop("pstrat"):
        ratio = errors["pstrat"].mean() / errors[name].mean()
        std_error = (errors["pstrat"] - ratio * errors[name]).sem() / errors[name].mean()
        print(f"MSE relative to {name}: {ratio:.2f} (standard error {std_error:.2f})")


def measure_speed(arguments):
    def build_model(row_count):
        trial = designs.simulate_competing_risks(
            np.random.default_rng(arguments.seed), row_count, 15
        )
        return ps.Model(trial.build_data(), **trial.roles)

    build_model(300).fit(**SHORT_CHAINS)  # Loads the compiled sampler.
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    fit = build_model(5000).fit(cores=2, random_seed=1, progressbar=False)
    print(
        f"5,000 rows: {time.process_time() - cpu_start:.1f} CPU seconds, "
        f"{time.perf_counter() - wall_start:.1f} elapsed; alerts: {fit.alerts}"
    )
    for row_count in (5000, 20_000, 80_000, 320_000):
        study = build_model(row_count).specification.study
        tracemalloc.start()
        start = time.process_time()
        CensoringModel(study).compute_restricted_outcomes(6)
        seconds, megabytes = time.process_time() - start, tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"pseudo-values of {row_count:,} rows: {seconds:.1f} CPU seconds, {megabytes:.0f} MB")


PARTS = {
    "published": compare_published_figures,
    "coverage": measure_coverage,
    "efficiency": measure_efficiency,
    "speed": measure_speed,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, help="the directory of the trials' CSV files")
    parser.add_argument("--rscript", help="an Rscript executable that has the package grf")
    parser.add_argument("--designs", nargs="+", default=[""], help="parts of the designs' names")
    parser.add_argument("--repetitions", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parsed = parser.parse_args()
    if parsed.part == "published" and parsed.data is None:
        parser.error("published needs --data")
    PARTS[parsed.part](parsed)
