"""Detection of a user's edits to the PyMC model that pstrat built."""

from typing import NamedTuple

import numpy as np
import pymc as pm

from pstrat.backend.observed import get_observed_data
from pstrat.backend.parameters import StandardNormalTransform
from pstrat.model.terms import FORESTS
from pstrat.sampling.posterior import PreparedModel

_BUILT_IN_DETERMINISTICS = ("late_mixed", "stratum_share")


class ModelEdits(NamedTuple):
    """The names of the edited variables.

    Attributes
    ----------
    density : list of str
        Variables that were added, removed or replaced, and so change the posterior.
    added : list of str
        The subset of `density` that is new: potentials, observed variables and free variables.
    data : list of str
        The subset of `density` that no longer observes the study's data.
    derived : list of str
        Added deterministics, which do not change the posterior.
    """

    density: list[str]
    added: list[str]
    data: list[str]
    derived: list[str]


def find_model_edits(model: pm.Model, prepared_model: PreparedModel) -> ModelEdits:
    """Compare `model` by variable name, so that copies from `pm.observe` and `pm.do` work."""
    specification, layout = prepared_model.specification, prepared_model.specification.layout
    data = get_observed_data(specification)
    parameter_names = [variable.name for variable in specification.variables]
    forest_names = ([FORESTS] if layout.nonparametric_term_indices else []) + [
        layout.terms[term_index].forest_name for term_index in layout.pymc_bart_term_indices
    ]
    potential_names = [
        f"{name}_weights" for name in data if np.ptp(prepared_model.likelihood_weights)
    ]

    changed = [
        name
        for expected, actual in (
            (parameter_names + forest_names, model.free_RVs),
            (data, model.observed_RVs),
            (potential_names, model.potentials),
        )
        for name in sorted(set(expected) ^ {variable.name for variable in actual})
    ]
    changed += [
        variable.name
        for variable in model.free_RVs
        if variable.name in parameter_names
        and not isinstance(model.rvs_to_transforms[variable], StandardNormalTransform)
    ]
    observed = {variable.name: model.rvs_to_values[variable] for variable in model.observed_RVs}
    changed_data = [name for name in data if not _evaluates_to(observed.get(name), data[name])]
    derived = [
        variable.name
        for variable in model.deterministics
        if variable.name not in (*_BUILT_IN_DETERMINISTICS, *changed)
    ]
    density = list(dict.fromkeys(changed + changed_data))
    built_in_names = {*parameter_names, *forest_names, *data, *potential_names}
    added = [name for name in density if name not in built_in_names]
    return ModelEdits(density, added, changed_data, derived)


def _evaluates_to(variable: object, data: np.ndarray) -> bool:
    return hasattr(variable, "eval") and np.array_equal(variable.eval(mode="FAST_COMPILE"), data)


def reject_unsupported_edits(edits: ModelEdits, prepared_model: PreparedModel) -> None:
    """Raise for an edit that the forest sampler would ignore. It honours only additions."""
    if replaced := [name for name in edits.density if name not in edits.added]:
        raise ValueError(
            f"The PyMC model was edited at {replaced}. With forests, pstrat's own variables cannot "
            "be replaced or removed, because the sampler has their density built in. Add a "
            "pm.Potential, an observed variable or a parameter instead, or use "
            "strata_model=ps.GLM() and outcome_model=ps.GLM(), which accept any edit."
        )
    if edits.added and prepared_model.specification.layout.pymc_bart_term_indices:
        raise ValueError(
            f"The PyMC model was edited at {edits.added}, which engine='pymc-bart' cannot honour. "
            "Use engine='numba', the default."
        )
