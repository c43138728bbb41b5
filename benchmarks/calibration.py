"""Simulation-based calibration of the default families: `python benchmarks/calibration.py`.

Parameters are drawn from the prior, and data with all three strata from the likelihood. If the
sampler is correct, the rank of the true value among the uncorrected posterior draws is uniform.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats

import pstrat as ps
from pstrat.estimands.row_posterior import ObservedRows
from pstrat.estimands.summary import compute_summary
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode
from pstrat.model.simulate import draw_outcome, draw_uptake
from pstrat.sampling.posterior import Posterior

N_RANKS, N_BINS = 40, 8


def compute_test_quantities(prepared_model, draws):
    """Return the LATE and the first covariate pattern's complier and always-taker probabilities."""
    posterior = Posterior(prepared_model, draws, 1, 0, 1)
    shares = posterior.map_chunks(
        lambda predictors: {k: predictors.stratum_probabilities[k][:, 0] for k in (1, 2)}
    )
    late = compute_summary(InferenceContext(posterior), Mode.MODEL)["late"]
    return np.column_stack([late, *shares.values()])


def replace_data(prepared_model, **columns):
    """Return the same model and priors, with the study's `columns` replaced."""
    study = replace(prepared_model.specification.study, **columns)
    return replace(prepared_model, specification=replace(prepared_model.specification, study=study))


def simulate_ranks(component, family, n_rows, seed):
    rng = np.random.default_rng(seed)
    x, z, w = rng.normal(size=(n_rows, 2)), np.arange(n_rows) % 2, np.arange(n_rows) // 2 % 2
    # A placeholder outcome fixes the prior, which would otherwise be centred on the data.
    data = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "z": z, "w": w, "y": z})
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=["a", "b"], family=family)
    options = dict(strata_model=component, outcome_model=component, assignment_probability=0.5)
    prepared_model = ps.Model(data, **roles, **options).prepared_model

    prior_draw = prepared_model.draw_prior(1, rng)
    [predictors] = Posterior(prepared_model, prior_draw, 1, 0, 1).iterate_chunks(
        lambda chunk: chunk
    )
    for column, draw_column, dtype in (
        ("treatment", draw_uptake, int),
        ("outcome", draw_outcome, float),
    ):
        likelihood = ObservedRows(prepared_model.specification, np.arange(n_rows)).build_likelihood(
            predictors
        )
        values = draw_column(likelihood, (1, n_rows), rng)[0]
        prepared_model = replace_data(prepared_model, **{column: values.astype(dtype)})

    chain = prepared_model.initialize_chain(prepared_model.pack_model(), 300, rng)
    chain.warm_up(300)
    draws = compute_test_quantities(prepared_model, chain.draw_samples(N_RANKS - 1, 30))
    return (draws < compute_test_quantities(prepared_model, prior_draw)).sum(axis=0)


def compute_p_values(component, family, n_rows, repetitions, workers):
    """Return the p-value of a chi-squared test of uniform ranks, for each test quantity."""
    jobs = (delayed(simulate_ranks)(component, family, n_rows, seed) for seed in range(repetitions))
    bins = np.array(Parallel(workers)(jobs)) * N_BINS // N_RANKS
    return [stats.chisquare(np.bincount(column, minlength=N_BINS)).pvalue for column in bins.T]


if __name__ == "__main__":
    for family in ("bernoulli", "mean"):
        for component in (ps.GLM(), ps.BART()):
            p_values = np.round(compute_p_values(component, family, 200, 1000, -1), 3)
            print(
                family, type(component).__name__, "p-values for the LATE and two shares:", *p_values
            )
