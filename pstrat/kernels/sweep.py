"""The Gibbs sweep: HMC on all coefficients, then each term's forest and random effects."""

import math
from typing import NamedTuple

import numpy as np

from pstrat.kernels.conditional_likelihood import select_term
from pstrat.kernels.forests import update_forest
from pstrat.kernels.hamiltonian import (
    HMCState,
    compute_log_posterior,
    compute_term_value,
    run_hmc_transition,
)
from pstrat.kernels.jit import compile_entry_point
from pstrat.kernels.random_effects import update_random_effects
from pstrat.kernels.records import write_forest
from pstrat.kernels.state import (
    NONE,
    ConditionalLikelihood,
    ForestState,
    LinearState,
    ModelArrays,
    Workspace,
)

_MAX_STEP_SIZE = 1.2


class SamplerConfig(NamedTuple):
    """Settings of one call of `run_sweeps`.

    Attributes
    ----------
    thin : int
        Sweeps per stored draw.
    step_size : float
        The leapfrog step size, or 0 if another sampler updates the coefficients.
    adaptation_rate : float
        The Robbins-Monro learning rate of the log step size.
    target_accept : float
        The HMC acceptance probability that adaptation targets.
    """

    thin: int
    step_size: float
    adaptation_rate: float
    target_accept: float


class DrawBuffers(NamedTuple):
    """Output arrays of `run_sweeps`, with the shapes of the fields of `Draws`.

    The records of forest k in draw d start at `record_offsets[d * n_forests + k]`.
    """

    coefficients: np.ndarray
    log_sds: np.ndarray
    effects: np.ndarray
    scales: np.ndarray
    acceptance: np.ndarray
    records: np.ndarray
    record_offsets: np.ndarray


@compile_entry_point
def run_sweeps(
    model: ModelArrays,
    linear: LinearState,
    forests: ForestState,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    hmc: HMCState,
    config: SamplerConfig,
    rng: np.random.Generator,
    out: DrawBuffers,
) -> tuple[float, float]:
    """Fill `out` with draws, and return `(adapted step size, 0.0)`.

    If `out` has length 0, run no sweep and return `(step size, log posterior)`.
    """
    if not len(out.coefficients):
        return config.step_size, compute_log_posterior(model, linear, forests.fit, likelihood, hmc)
    step_size, n_forests = config.step_size, len(forests.settings)
    for draw in range(len(out.coefficients)):
        out.acceptance[draw] = 0.0
        for _ in range(config.thin):
            acceptance = run_hmc_transition(model, linear, forests, likelihood, hmc, step_size, rng)
            log_step_change = config.adaptation_rate * (acceptance - config.target_accept)
            step_size = min(step_size * math.exp(log_step_change), _MAX_STEP_SIZE)
            out.acceptance[draw] += acceptance / config.thin

            for term_index in range(len(model.terms)):
                term = model.terms[term_index]
                if term.evaluate_address == NONE:
                    continue
                select_term(likelihood, term, term_index)
                if term.forest_index != NONE and forests.settings[term.forest_index].is_sampled:
                    update_forest(model, forests, term_index, likelihood, workspace, rng)
                for set_index in range(term.first_set, term.last_set):
                    update_random_effects(model, linear, set_index, likelihood, workspace, rng)
                term_value = likelihood.term_values[term_index]
                compute_term_value(
                    model, linear, forests.fit, term, term.start, term.stop, term_value
                )

        for k in range(len(linear.raw)):
            out.coefficients[draw, k] = linear.coefficients[k]
        for k in range(len(linear.sets)):
            out.log_sds[draw, k] = linear.sets[k].log_sd
        for k in range(len(linear.effects)):
            out.effects[draw, k] = linear.effects[k]
        for k in range(n_forests):
            flat_index = draw * n_forests + k
            out.scales[draw, k] = forests.settings[k].scale
            out.record_offsets[flat_index + 1] = write_forest(
                forests, k, model.forest_columns[k], out.records, out.record_offsets[flat_index]
            )
    return step_size, 0.0
