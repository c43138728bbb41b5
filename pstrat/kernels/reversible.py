"""The sweep as a sequence of updates, each of which satisfies detailed balance.

Running the sequence backwards is therefore its time reversal (adjoint), which makes it usable as a
Metropolis-Hastings proposal. The updates of `sweep` are only invariant, because they compose
smaller ones in a fixed order. The context's `is_reversible` changes that:

- A forest scans its trees, cut points, slopes and ridge functions forwards or backwards with equal
  probability. The slopes' precision is drawn before and after, so the update is a palindrome. An
  inactive ridge function's basis is redrawn before each use, so it is marginalised out.
- The update of a scale is separate, and is centred or non-centred with equal probability.

Only edited PyMC models use this kernel, so other fits never compile it.
"""

import numpy as np

from pstrat.kernels.conditional_likelihood import select_term
from pstrat.kernels.forests import update_forest, update_tree_scale
from pstrat.kernels.hamiltonian import HMCState, compute_term_value, run_hmc_transition
from pstrat.kernels.jit import compile_entry_point
from pstrat.kernels.random_effects import update_effect_sd, update_random_effects
from pstrat.kernels.slopes import draw_slope_precision
from pstrat.kernels.state import (
    NONE,
    ConditionalLikelihood,
    ForestState,
    LinearState,
    ModelArrays,
    Workspace,
)

COEFFICIENTS, FOREST, FOREST_SCALE, EFFECTS, EFFECT_SD = range(5)
UPDATE = np.dtype([("kind", "i8"), ("term_index", "i8"), ("set_index", "i8")])


def list_updates(terms: np.ndarray, forest_settings: np.ndarray) -> np.ndarray:
    """Return the UPDATE array of one forward sweep, given the TERM and FOREST arrays."""
    updates = [(COEFFICIENTS, NONE, NONE)]
    for term_index, term in enumerate(terms):
        if term["forest_index"] != NONE:
            updates.append((FOREST, term_index, NONE))
            if forest_settings[term["forest_index"]]["scale_prior_index"] != NONE:
                updates.append((FOREST_SCALE, term_index, NONE))
        for set_index in range(term["first_set"], term["last_set"]):
            updates += [(EFFECTS, term_index, set_index), (EFFECT_SD, term_index, set_index)]
    return np.array(updates, UPDATE)


@compile_entry_point
def run_updates(
    model: ModelArrays,
    linear: LinearState,
    forests: ForestState,
    likelihood: ConditionalLikelihood,
    workspace: Workspace,
    hmc: HMCState,
    updates: np.ndarray,
    step_size: float,
    rng: np.random.Generator,
) -> float:
    """Run `updates` in order. Return the HMC acceptance probability, or 0 if none is HMC.

    `likelihood.term_values` must be current on entry, and is current on return.
    """
    context, acceptance = likelihood.context[0], 0.0
    context.is_reversible, context.is_greedy = True, False
    for update in updates:
        if update.kind == COEFFICIENTS:
            acceptance = run_hmc_transition(model, linear, forests, likelihood, hmc, step_size, rng)
            continue
        term_index = update.term_index
        term = model.terms[term_index]
        select_term(likelihood, term, term_index)
        if update.kind == FOREST:
            update_forest(model, forests, term_index, likelihood, workspace, rng)
            if forests.settings[term.forest_index].slope_scale:
                draw_slope_precision(forests, term.forest_index, rng)
        elif update.kind == FOREST_SCALE:
            regions = workspace.regions[0]
            update_tree_scale(model, forests, term.forest_index, likelihood, regions, rng)
        elif update.kind == EFFECTS:
            update_random_effects(model, linear, update.set_index, likelihood, workspace, rng)
        else:
            update_effect_sd(model, linear, update.set_index, likelihood, workspace, rng)
        term_value = likelihood.term_values[term_index]
        compute_term_value(model, linear, forests.fit, term, term.start, term.stop, term_value)
    context.is_reversible = False
    return acceptance
