"""Microseconds per tree update in a regression with 50 trees and 10 covariates, on one core.

Each sampler is timed at two run lengths, and the difference is divided by the additional updates.
This excludes compilation and setup time for every sampler.
"""

import os
import time

import numpy as np
import pandas as pd

from pstrat.designs.moments import OUTCOME
from pstrat.designs.strata import Strata
from pstrat.model.families import LOG_ODDS, Mean
from pstrat.model.features import apply_features, fit_feature
from pstrat.model.layout import ParameterLayout
from pstrat.model.likelihood import RowData
from pstrat.model.priors import build_normal_prior
from pstrat.model.terms import Coefficient, ForestPrior, Term
from pstrat.sampling.chain import Chain
from pstrat.sampling.packing import TrainingData, pack_model

N_TREES, N_COLUMNS, BASELINE_SWEEPS = 50, 10, 50


def simulate_regression(n_rows):
    rng = np.random.default_rng(n_rows)
    x = rng.random((n_rows, N_COLUMNS))
    return x, np.sin(6 * x[:, 0]) + 2 * x[:, 1] * x[:, 2] + x[:, 3] - 1 + rng.normal(size=n_rows)


def run_pstrat(x, y, n_sweeps, family=Mean("identity")):  # noqa: B008 (frozen)
    """Run sweeps of a forest with no slopes or ridge functions, including its cut point updates."""
    n_rows, columns = len(y), tuple(range(1, N_COLUMNS + 1))
    forest = ForestPrior(
        N_TREES, columns, alpha=0.95, beta=2.0, concentration=1e9, scale=np.ptp(y) / 4
    )
    term = Term(
        "mean",
        OUTCOME,
        ("mean",),
        (Coefficient("Intercept", build_normal_prior(0, 1)),),
        (),
        forest,
    )
    layout = ParameterLayout(Strata.from_single_stratum("mean"), {OUTCOME: family}, (term,))
    features = tuple(fit_feature(x.T, j, np.ones(n_rows), for_trees=True) for j in range(N_COLUMNS))
    data = TrainingData(RowData(0, 0, y), np.zeros(n_rows, int), np.arange(n_rows), np.ones(n_rows))
    packed = pack_model(layout, apply_features(features, x.T, np.empty((0, n_rows))), data)
    chain = Chain(packed, 0, np.random.default_rng(0))
    chain.step_size = 0.0
    chain.draw_samples(1, n_sweeps)


def run_pstrat_binary(x, y, n_sweeps):
    run_pstrat(x, 1.0 * (y > 0), n_sweeps, LOG_ODDS)


def run_bartz(x, y, n_sweeps):
    from bartz.BART import gbart

    options = dict(ntree=N_TREES, ndpost=1, nskip=n_sweeps, printevery=None, sigest=1.0)
    np.asarray(gbart(x.astype(np.float32), y.astype(np.float32), **options).sigma)


def run_stochtree(x, y, n_sweeps):
    from stochtree import BARTModel

    options = dict(mean_forest_params={"num_trees": N_TREES}, general_params={"num_threads": 1})
    BARTModel().sample(x, y, num_gfr=0, num_burnin=n_sweeps, num_mcmc=1, **options)


SAMPLERS = {
    "pstrat": run_pstrat,
    "pstrat_binary": run_pstrat_binary,
    "bartz": run_bartz,
    "stochtree": run_stochtree,
}


def measure_update_microseconds(sampler, n_rows):
    x, y = simulate_regression(n_rows)
    extra_sweeps = int(np.clip((1e6 if sampler is run_stochtree else 1e7) / n_rows, 25, 4000))

    def measure_seconds(n_sweeps):
        start_time = time.perf_counter()
        sampler(x, y, n_sweeps)
        return time.perf_counter() - start_time

    # Take the minimum of three runs, because the first run of each length may compile.
    short_seconds, long_seconds = (
        min(measure_seconds(n_sweeps) for _ in range(3))
        for n_sweeps in (BASELINE_SWEEPS, BASELINE_SWEEPS + extra_sweeps)
    )
    return 1e6 * (long_seconds - short_seconds) / extra_sweeps / N_TREES


if __name__ == "__main__":
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    timings = {
        n_rows: {
            name: measure_update_microseconds(sampler, n_rows) for name, sampler in SAMPLERS.items()
        }
        for n_rows in (400, 10_000, 100_000)
    }
    os.sched_setaffinity(0, cores)
    print(pd.DataFrame(timings).round(2).to_string())
