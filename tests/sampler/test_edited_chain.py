"""A joint-distribution (Geweke) test of the sampler for edited models.

The edit adds a parameter, bias ~ Normal(0, 1), and an observation of bias plus a linear function of
the terms. Simulating all data from the state and then sampling must leave the prior invariant.
"""

import numpy as np
import pytest

import pstrat as ps
from pstrat.kernels.likelihood_routines import DATA_COLUMNS, DataFlags
from pstrat.sampling.chain import Chain
from pstrat.sampling.edited_chain import EditedChain
from pstrat.sampling.tilting import add_tilt_columns

from .test_joint_distribution import (
    MAX_Z_SCORE,
    SITE_GLM,
    MutableDataset,
    build_small_model,
    compute_prior_statistics,
    compute_z_scores,
    randomize_metric,
    simulate_rows,
)

NOISE_SD = 1.0
#: The sizes of deeper trees stay correlated for over 100 sweeps, which batch means would miss.
SHALLOW_BART = ps.BART(n_trees=2, prior_scale=0.6, beta=2.0)


class NoisyProjection:
    """The edit's density, for `observation ~ Normal(loadings @ terms + bias, NOISE_SD)`."""

    def __init__(self, loadings):
        self.loadings, self.observation = loadings, 0.0

    def compute_summary(self, chain):
        return np.vdot(self.loadings, chain.likelihood.term_values)

    def compute_log_density(self, summary, parameters):
        (bias,) = parameters
        return -(bias**2 + ((self.observation - summary - bias) / NOISE_SD) ** 2) / 2


def run_edited_geweke_test(model, round_count, *, is_split=False, simulated_sd=NOISE_SD):
    """Return z-scores of the prior's moments, under an arbitrary tilt and parameter slope."""
    dataset, rng = MutableDataset(model.prepared_model), np.random.default_rng(1)
    packed = add_tilt_columns(dataset.packed, DataFlags(has_missing=False, has_censoring=False))
    dataset.data = dict(zip(DATA_COLUMNS, packed.data, strict=False))
    chain = Chain(packed, 0, rng)
    draw = chain.draw_samples(1, 200)
    randomize_metric(chain, rng)
    term_count = len(packed.arrays.terms)
    row_loadings = (0.5 + packed.arrays.features[1]) / packed.n_rows
    density = NoisyProjection(np.outer(rng.choice([-1, 1], term_count), row_loadings))
    edited_chain = EditedChain(chain, density, np.zeros(1))
    if is_split:
        edited_chain.blocks = np.split(*edited_chain.blocks, len(edited_chain.blocks[0]))

    series = []
    for _ in range(round_count):
        dataset.set_data(*simulate_rows(model.prepared_model, draw, rng), 1.0)
        residual = rng.normal(0, simulated_sd)
        density.observation = edited_chain.summary + edited_chain.parameters[0] + residual
        is_data = dataset.data["weight"] > 0
        edited_chain.set_directions((density.loadings * is_data / is_data.mean()).reshape(1, -1))
        edited_chain.set_tilt(np.array([0.5]))
        edited_chain.parameter_slopes[:] = -0.4
        edited_chain.refresh_state()
        chain.step_size = np.exp(rng.uniform(-3, -1))
        for _ in range(3 if is_split else 8):
            edited_chain.run_sweep()
        draw, (bias,) = chain.draw_samples(1, thin=0), edited_chain.parameters
        residual = (density.observation - edited_chain.summary - bias) / NOISE_SD
        statistics = {"bias": bias, "bias squared": bias**2 - 1}
        statistics |= {"residual": residual, "residual squared": residual**2 - 1}
        series.append(compute_prior_statistics(chain) | statistics)
        # A Gibbs step stands in for NUTS.
        variance = 1 / (1 + NOISE_SD**-2)
        mean = variance * (density.observation - edited_chain.summary) / NOISE_SD**2
        edited_chain.set_parameters(rng.normal(mean, np.sqrt(variance), 1))
    return compute_z_scores(series)


@pytest.mark.parametrize(
    ("options", "is_split"),
    [
        pytest.param({}, False, id="bernoulli forests"),
        pytest.param({"family": "mean", "strata_model": SITE_GLM}, False, id="sites and forests"),
        pytest.param({}, True, id="separate updates"),
    ],
)
def test_edited_sweep_preserves_joint_distribution(options, is_split):
    components = {"strata_model": SHALLOW_BART, "outcome_model": SHALLOW_BART}
    model = build_small_model(**components | options)
    z_scores = run_edited_geweke_test(model, 1000, is_split=is_split)
    assert z_scores.abs().max() < MAX_Z_SCORE, z_scores.abs().nlargest(3)


def test_edited_geweke_test_detects_a_wrong_noise_level():
    z_scores = run_edited_geweke_test(build_small_model(), 300, simulated_sd=1.5 * NOISE_SD)
    assert z_scores.abs().max() > MAX_Z_SCORE
