"""How far default fits of one table differ by seed: `python benchmarks/monte_carlo_error.py`.

Each study is a random one of benchmarks/oracle.py, with BART components.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import pstrat as ps

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from oracle.study import Study

FIT_COUNT = 3


def measure_study(seed: int) -> pd.DataFrame:
    """Return each row's variance between seeds, in its squared standard errors."""
    study = Study.from_seed(seed)
    study = replace(study, axes=study.axes._replace(components="bart"))
    model, tables = ps.Model(study.data, **study.model_arguments), []
    for fit_seed in range(FIT_COUNT):
        fit = model.fit(random_seed=fit_seed, cores=1, progressbar=False)
        outputs = {
            "summary": fit.summary(),
            "subgroups": fit.effect(study.builder.columns["group"]),
        }
        tables.append(pd.concat({name: pd.DataFrame(table) for name, table in outputs.items()}))
    rows = pd.concat(tables).groupby(level=[0, 1])
    variances = rows[["estimate", "lower", "upper"]].var()
    return variances.div(rows["std_error"].mean() ** 2, axis=0).droplevel(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20, help="the number of studies")
    arguments = parser.parse_args()
    seeds = range(arguments.start, arguments.start + arguments.count)
    by_study = pd.concat({seed: measure_study(seed) for seed in seeds}).groupby(level=[0, 1]).mean()
    errors = np.sqrt(by_study.groupby(level=1).agg(["mean", "max"]))
    print("Monte Carlo error in standard errors: over all studies, and in the worst")
    print(errors.round(3).to_string())
