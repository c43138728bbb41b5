"""Effective draws per CPU second: `python benchmarks/ess_rate.py OUTPUT.csv`.

It uses only the public API, so that PYTHONPATH can select another release for comparison. Each fit
has 4 chains of 1,000 draws on one core, and is timed from the DataFrame.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from real_tables import iterate_trials

import pstrat as ps


def measure_fit(data: pd.DataFrame, roles: dict, seed: int) -> dict:
    start_time = time.process_time()
    fit = ps.Model(data, **roles).fit(1000, cores=1, random_seed=seed, progressbar=False)
    cpu_seconds, ess = time.process_time() - start_time, fit.summary()["ess"]
    return {"cpu_seconds": cpu_seconds, "late_ess": ess["LATE"], "min_ess": ess.min()}


def run_benchmark(output_path: Path, table_count: int) -> None:
    samples = [ps.simulation.simulate("C", 400, random_seed=seed) for seed in range(1, 31)]
    studies = [("design C", sample.data, sample.roles) for sample in samples]
    trials = [trial for trial in iterate_trials() if trial.table_set == "reporting"]
    studies += [("real tables", trial.data, trial.roles) for trial in trials[:table_count]]
    for _, data, roles in (studies[0], studies[len(samples)]):  # Imports and compiles.
        ps.Model(data, **roles).fit(10, tune=10, progressbar=False)
    rows = []
    for seed, (group, data, roles) in enumerate(studies):
        rows.append({"group": group} | measure_fit(data, roles, seed))
        pd.DataFrame(rows).to_csv(output_path, index=False)
    results = pd.DataFrame(rows).set_index("group")
    rates = results[["late_ess", "min_ess"]].div(results["cpu_seconds"], axis=0)
    print(np.exp(np.log(rates).groupby("group").mean()).round().to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--table-count", type=int, default=20)
    warnings.simplefilter("ignore", UserWarning)  # A fit of this length may not converge.
    run_benchmark(**vars(parser.parse_args()))
