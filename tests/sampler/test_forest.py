"""Components of the forest sampler whose results are known exactly."""

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import special

import pstrat as ps
from pstrat.kernels import row_loops, vectors
from pstrat.kernels.records import RIDGE_BASIS
from pstrat.kernels.row_loops import LoopArray, vectorize_rows
from pstrat.model.arithmetic import NUMPY, compute_log_gamma_remainder, compute_normal_log_survival
from pstrat.model.features import FeatureMatrix
from pstrat.sampling.chain import Chain
from pstrat.sampling.draws import Draws


@vectorize_rows
def compute_exp_and_log(x: LoopArray, exponentials: LoopArray, logarithms: LoopArray) -> None:
    exponentials[:] = vectors.exp(x[:])
    logarithms[:] = vectors.log(x[:] * x[:])


@numba.njit
def apply_exp_and_log(x, out):
    compute_exp_and_log(0, len(x), x, out[0], out[1])


@numba.njit
def sum_products(left, right):
    return row_loops.sum_products(0, len(left), left, right)


def test_elementary_functions_are_accurate_to_single_precision():
    x = np.linspace(-30, 30, 20_000, dtype=np.float32)
    out, exact = np.empty((2, len(x)), np.float32), x.astype(float)
    apply_exp_and_log(x, out)
    np.testing.assert_allclose(out[0], np.exp(exact), rtol=5e-7)
    np.testing.assert_allclose(out[1], np.log(x * x, dtype=float), rtol=5e-7, atol=1e-7)
    tail = compute_normal_log_survival(exact, NUMPY)
    np.testing.assert_allclose(tail, special.log_ndtr(-exact), rtol=1e-6, atol=1e-6)
    a = np.exp(exact / 4)
    excess = special.gammaln(a) - a * np.log(a) + a
    np.testing.assert_allclose(compute_log_gamma_remainder(a, NUMPY), excess, atol=1e-6)


def test_sum_over_millions_of_rows_is_accurate():
    values = np.random.default_rng(0).random(4_000_000, np.float32)
    expected = np.sum(values.astype(float) ** 2)
    assert sum_products(values, values) == pytest.approx(expected, rel=1e-7)


def create_chain(design, n_rows):
    sample = ps.simulation.simulate(design, n_rows, random_seed=1)
    return Chain(
        ps.Model(sample.data, **sample.roles).prepared_model.pack_model(),
        40,
        np.random.default_rng(1),
    )


@pytest.mark.parametrize("design", ["reminder", "savings"])
def test_stored_forests_reproduce_sampler_fit(design):
    chain = create_chain(design, 2500)
    chain.warm_up(40)
    arrays = chain.packed.arrays
    predicted = chain.draw_samples(3, 2).forests.evaluate_forests(FeatureMatrix(*arrays[:4]))[2]
    for term in arrays.terms[arrays.terms["forest_index"] >= 0]:
        rows = term["forest_index"], slice(term["start"], term["stop"])
        assert chain.forests.fit[rows].std() > 0
        np.testing.assert_allclose(predicted[rows], chain.forests.fit[rows], atol=1e-4)


def test_sigmoid_basis_fits_large_step_and_is_stored():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 1500))
    data = pd.DataFrame({"x": x, "z": np.arange(1500) % 2})
    data = data.assign(w=data.z * (rng.random(1500) < 0.8))
    data["y"] = 3 * np.tanh(4 * x) * data.w + noise
    model = ps.Model(data, outcome="y", treatment="w", instrument="z", covariates=["x"])
    fit = model.fit(200, chains=2, random_seed=0, progressbar=False)
    records = fit.posterior.draws.forests.records
    assert np.any((records["node"] == RIDGE_BASIS) & (records["cut"] > 0))
    grid = np.array([-1.5, -0.25, 0.25, 1.5])
    effect = fit.predict(pd.DataFrame({"x": grid})).effect.mean(["chain", "draw"])
    np.testing.assert_allclose(effect, 3 * np.tanh(4 * grid), atol=0.6)


def test_rejected_surrogate_sweep_restores_leaf_indices():
    chain = create_chain("reminder", 600)
    chain.warm_up(40)
    # An inaccurate expansion point that no longer adapts causes rejections.
    chain.forests.expansion_points[:] *= -1
    chain.forests.settings["n_sweeps"] = 10**6 + 1
    arrays, forests = chain.packed.arrays, chain.forests
    for _ in range(20):
        forests.settings["surrogate_rejection_rate"] = 0
        predicted = chain.draw_samples(1, 1).forests.evaluate_forests(FeatureMatrix(*arrays[:4]))[0]
        for term in arrays.terms[arrays.terms["forest_index"] >= 0]:
            rows = term["forest_index"], slice(term["start"], term["stop"])
            np.testing.assert_allclose(predicted[rows], forests.fit[rows], atol=1e-4)
    assert forests.settings["surrogate_rejection_rate"].any()


def test_draws_do_not_depend_on_batch_sizes():
    single_call, multiple_calls = create_chain("savings", 300), create_chain("savings", 300)
    single_call.warm_up(40)
    for n_sweeps in (1, 17, 22):
        multiple_calls.warm_up(n_sweeps)
    concatenated = Draws.concatenate_draws(
        [multiple_calls.draw_samples(1, 2), multiple_calls.draw_samples(4, 2)]
    )
    np.testing.assert_array_equal(
        single_call.draw_samples(5, 2).coefficients, concatenated.coefficients
    )


def test_duplicate_rows_are_merged():
    roles = dict(outcome="survived", treatment="received", instrument="assigned")
    weights = ps.Model(ps.datasets.vitamin_a(), **roles).prepared_model.pack_model().data[0]
    assert (np.count_nonzero(weights), weights.sum()) == (6, 23_682)
