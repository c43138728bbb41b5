"""The conditional LATE, compared with grf and EconML: `python benchmarks/conditional.py`.

Each design has 2,000 rows and ten covariates, and is evaluated at 1,000 test rows. grf runs if
`Rscript` is on the path or RSCRIPT names it, and ForestDRIV if EconML is installed. Each method
uses one core and its default settings, and returns (estimate, lower, upper, CPU seconds) by label.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import pstrat as ps

TRAINING_ROW_COUNT, TEST_ROW_COUNT, REPETITIONS, SEED = 2000, 1000, 10, 2027


def positive_part(u):
    return np.maximum(u, 0)


# Each design maps x of shape (10, n) to the conditional effect and the baseline outcome.
# The first two follow Athey, Tibshirani and Wager (2019).
TUNING = {
    "hinges": lambda x: (positive_part(x[:2]).sum(0), 3 * positive_part(x[4:6]).sum(0)),
    "ridge": lambda x: (positive_part(x[:4].sum(0)), 3 * positive_part(x[4:6].sum(0))),
    "smooth": lambda x: (1 + np.sin(1.5 * x[0]) + 0.5 * x[1], x[2] ** 2 + x[0]),
    "stepped": lambda x: (2.0 * (x[0] > 0.3) * (x[1] > -0.5), x[2] + 2 * (x[3] > 0)),
    "constant": lambda x: (1 + 0 * x[0], 2 * np.tanh(x[0]) + x[1] * x[2]),
    "product": lambda x: (1 + 0.8 * x[0] * x[1], x[0] + np.abs(x[2])),
    "bump": lambda x: (2.5 * np.exp(-(x[0] ** 2 + x[1] ** 2) / 2), np.cos(x[2]) + 0.5 * x[3]),
    "staircase": lambda x: (0.8 * np.floor(x[0]).clip(-1, 1) + (x[1] > 1), 2 * np.abs(x[0] - x[2])),
    "none": lambda x: (0 * x[0], np.exp(0.5 * x[0]) + x[1:4].sum(0)),
    "two-sided sigmoid": lambda x: (3 * expit(2 * x[0] - x[1]) - 1, positive_part(x[2]) * 2 + x[0]),
    "two-sided line": lambda x: (0.5 * x[0] - 0.4 * x[1] + 0.3 * x[2], np.sin(2 * x[3]) + x[0]),
    "valley": lambda x: (np.hypot(x[0], x[1]) - 0.5, np.sin(x[2] + x[3]) + x[0]),
    "ripple": lambda x: (x[0] + 0.5 * np.sin(3 * x[1]), 0.5 * x[2] * x[3] + x[1]),
    "window": lambda x: (0.5 + 1.5 * (np.abs(x[0] - 0.3) < 0.7), positive_part(x[1] + x[2]) + x[3]),
    "faint": lambda x: (0.5 + 0.15 * x[:5].sum(0), x[5] + 0.5 * x[6] ** 2),
    "switch": lambda x: (np.where(x[0] > 0, x[1], 0.5), np.tanh(x[2]) + (x[0] > 0)),
    "two-sided plateau": lambda x: (np.minimum(np.exp(0.7 * x[0]), 2), x[0] + np.abs(x[2])),
    "two-sided corner": lambda x: (1.2 * (x[1] > 0.5) - 0.8 * (x[2] < -0.3), x[0] * x[3]),
    "quadrant": lambda x: (1.8 * (x[2] < 0.2) * (x[4] > -0.3), x[0] + np.cos(x[1])),
    "terraces": lambda x: (0.7 * np.round(x[1]).clip(-2, 1), np.abs(x[1]) + 0.5 * x[2] * x[3]),
    "saddle": lambda x: (0.5 * (x[0] ** 2 - x[1] ** 2).clip(-3, 3), x[2] + np.tanh(x[0])),
    "two-sided tails": lambda x: (1.3 * (np.abs(x[3]) > 1) + 0.3 * x[0], x[1] + (x[3] > 0)),
}
HELD_OUT = {
    "gate": lambda x: (0.3 + 1.6 * (x[1] < 0.4) * (x[5] > 0), x[0] + 0.5 * x[2] ** 2),
    "either": lambda x: (1.5 * ((x[0] > 0.8) | (x[3] < -0.6)), np.abs(x[1]) + 0.7 * x[3]),
    "dome": lambda x: (2 - 0.4 * (x[2] ** 2 + x[3] ** 2).clip(0, 6), np.tanh(x[0] + x[2])),
    "slope and step": lambda x: (0.6 * x[4] + 1.2 * (x[6] > -0.4), x[0] * (x[1] > 0) + x[4]),
    "two-sided wave": lambda x: (np.sin(x[0] + x[2]) + 0.5, positive_part(x[1]) + 0.5 * x[0]),
    "two-sided wedge": lambda x: (1.4 * (x[1] > x[4]), np.cos(x[3]) + x[0]),
}
DESIGNS = TUNING | HELD_OUT
COVARIATES = [f"x{j}" for j in range(10)]

GRF_SCRIPT = """
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[1]); test_data <- read.csv(arguments[2])
start_time <- proc.time()
forest <- grf::instrumental_forest(data[names(test_data)], data$y, data$w, data$z, num.threads = 1)
predictions <- predict(forest, test_data, estimate.variance = TRUE, num.threads = 1)
write.csv(cbind(predictions, seconds = sum((proc.time() - start_time)[1:2])), arguments[3])
"""


def simulate_data(name, n, rng):
    """Return the data and each row's effect. Two-sided designs have a confounded instrument."""
    x, confounder = rng.standard_normal((10, n)), rng.standard_normal(n)
    effect, baseline = DESIGNS[name](x)
    if name.startswith("two-sided"):
        z = rng.random(n) < expit(0.6 * x[0])
        w = confounder + 0.3 * x[1] + rng.logistic(size=n) / 2 + 2.2 * z > 1.2
    else:
        z = rng.random(n) < 1 / 3
        w = z & (rng.random(n) < expit(confounder))
    data = pd.DataFrame(x.T, columns=COVARIATES)
    return data.assign(y=baseline + (w - 0.5) * effect + confounder, w=1 * w, z=1 * z), effect


def get_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) if os.name == "posix" else time.time()


def predict_with_pstrat(data, test_data):
    """Return the default predictions, and those of the same fit without the correction."""
    start_time, results = get_cpu_seconds(), {}
    model = ps.Model(data, outcome="y", treatment="w", instrument="z", covariates=COVARIATES)
    fit = model.fit(cores=1, random_seed=0, progressbar=False)
    fit_seconds = get_cpu_seconds() - start_time
    for label, is_corrected in (("pstrat", True), ("uncorrected", False)):
        start_time = get_cpu_seconds()
        draws = fit.predict(test_data, corrected=is_corrected)["effect"].values
        draws = draws.reshape(-1, len(test_data))
        seconds = fit_seconds + get_cpu_seconds() - start_time
        results[label] = draws.mean(0), *np.quantile(draws, [0.025, 0.975], axis=0), seconds
    return results


def find_rscript():
    return os.environ.get("RSCRIPT") or shutil.which("Rscript")


def predict_with_grf(data, test_data):
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            Path(directory) / name for name in ("grf.R", "data.csv", "test.csv", "predictions.csv")
        ]
        paths[0].write_text(GRF_SCRIPT)
        data.to_csv(paths[1], index=False)
        test_data.to_csv(paths[2], index=False)
        subprocess.run([find_rscript(), *paths], check=True)
        predictions = pd.read_csv(paths[3])
    estimate, margin = predictions["predictions"], 1.96 * np.sqrt(predictions["variance.estimates"])
    return {"grf": (estimate, estimate - margin, estimate + margin, predictions["seconds"][0])}


def predict_with_forest_driv(data, test_data):
    from econml.iv.dr import ForestDRIV

    start_time = get_cpu_seconds()
    model = ForestDRIV(discrete_treatment=True, discrete_instrument=True, n_jobs=1, random_state=0)
    model.fit(data["y"], data["w"], Z=data["z"], X=data[COVARIATES])
    estimate, interval = model.effect(test_data), model.effect_interval(test_data)
    return {"forest_driv": (estimate, *interval, get_cpu_seconds() - start_time)}


METHODS = {
    "pstrat": predict_with_pstrat,
    "grf": predict_with_grf,
    "forest_driv": predict_with_forest_driv,
}


def compute_metrics(method, name, seed, repetitions):
    rows = []
    for repetition in range(repetitions):
        rng = np.random.default_rng([seed, list(DESIGNS).index(name), repetition])
        data = simulate_data(name, TRAINING_ROW_COUNT, rng)[0]
        test_data, true_effect = simulate_data(name, TEST_ROW_COUNT, rng)
        for label, (estimate, lower, upper, seconds) in method(data, test_data[COVARIATES]).items():
            coverage = np.mean((lower <= true_effect) & (true_effect <= upper))
            rows.append((label, name, np.mean((estimate - true_effect) ** 2), coverage, seconds))
    return pd.DataFrame(rows, columns=["method", "design", "mse", "coverage", "seconds"])


def main():
    is_available = {"pstrat": True, "grf": find_rscript(), "forest_driv": find_spec("econml")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument(
        "--methods", nargs="*", default=[name for name in METHODS if is_available[name]]
    )
    parser.add_argument("--repetitions", type=int, default=REPETITIONS)
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    metrics = pd.concat(
        compute_metrics(METHODS[method], name, arguments.seed, arguments.repetitions)
        for name in arguments.designs
        for method in arguments.methods
    )
    table = metrics.groupby(["method", "design"]).mean().unstack(0).loc[arguments.designs]
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
