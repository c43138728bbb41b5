"""Edits that reach the model only through `late_mixed`, and so amount to a prior on the effect."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import ancestors, graph_replace

_EFFECT = "late_mixed"


def depends_only_on_effect(model: pm.Model, names: list[str]) -> bool:
    """Return whether the added variables `names` read no built-in parameter but through it."""
    if _EFFECT not in model.named_vars:
        return False
    blockers = [model[_EFFECT], *(v for v in model.observed_RVs if v.name not in names)]
    inputs = set(ancestors([model[name] for name in names], blockers))
    return all(variable.name in names for variable in model.free_RVs if variable in inputs)


def has_added_parameters(model: pm.Model, names: list[str]) -> bool:
    return any(variable.name in names for variable in model.free_RVs)


def evaluate_added_logp(model: pm.Model, names: list[str], effects: np.ndarray) -> np.ndarray:
    """Return the log density of the potentials and observed variables `names`, at each effect."""
    effect, logps = pt.dscalar(), []
    for name in names:
        variable = model[name]
        observed = {v: model.rvs_to_values[v] for v in model.observed_RVs if v is not variable}
        replaced = graph_replace(variable, observed | {model[_EFFECT]: effect}, strict=False)
        is_observed = variable in model.observed_RVs
        logps.append(pm.logp(replaced, model.rvs_to_values[variable]) if is_observed else replaced)
    function = pm.pytensorf.compile(
        [effect], pt.add(0.0, *(logp.sum() for logp in logps)), on_unused_input="ignore"
    )
    return np.array([function(value) for value in effects])
