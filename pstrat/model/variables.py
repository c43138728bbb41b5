"""A model's parameters, with the names, dimensions and units that PyMC and ArviZ show."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pstrat.designs.moments import OUTCOME
from pstrat.model.arithmetic import LOG_ROOT_TWO_PI
from pstrat.model.layout import ParameterLayout
from pstrat.model.priors import Prior
from pstrat.model.terms import Term, get_shape_submodel


@dataclass(frozen=True, eq=False)
class Variable:
    """A named array of parameters.

    In the data's units it is `shift + unit * value`, or `unit * exp(value)` if `is_log_scale`.

    Attributes
    ----------
    source : {"coefficients", "log_sds", "effects"}
        The array of draws that stores it.
    indices : ndarray
        Each entry's index in that array, with the variable's shape.
    coords : dict of str to list of str
        Each dimension's labels.
    priors : tuple of Prior
        Each entry's prior, flattened. Empty for level effects, which are conditionally normal.
    sd_name : str or None
        For level effects, the name of the variable that is their standard deviation.
    is_identified : bool
        False if a forest can offset a change in it, so that its own value means nothing.
    """

    name: str
    source: str
    indices: np.ndarray
    coords: dict[str, list[str]]
    unit: np.ndarray
    shift: np.ndarray | float = 0.0
    is_log_scale: bool = False
    priors: tuple[Prior, ...] = ()
    sd_name: str | None = None
    is_identified: bool = True

    def unstandardise_values(self, values: Any, xp: Any = np) -> Any:
        return self.shift + self.unit * (xp.exp(values) if self.is_log_scale else values)

    def standardise_values(self, values: Any, xp: Any = np) -> Any:
        values = (values - self.shift) / self.unit
        return xp.log(values) if self.is_log_scale else values

    def transform_from_raw(self, raw: Any, xp: Any = np) -> Any:
        """Return the standardised values that correspond to standard normal `raw` values."""
        return self._map_priors(lambda prior: prior.transform_from_raw(raw, xp), xp)

    def transform_to_raw(self, standardised: Any, xp: Any = np) -> Any:
        return self._map_priors(lambda prior: prior.transform_to_raw(standardised, xp)[0], xp)

    def _map_priors(self, function: Callable[[Prior], Any], xp: Any) -> Any:
        """Return an array in which each entry comes from `function` of that entry's prior."""
        unique_priors = list(dict.fromkeys(self.priors))
        prior_indices = np.reshape(
            [unique_priors.index(prior) for prior in self.priors], self.indices.shape
        )
        values = function(unique_priors[0])
        for k, prior in enumerate(unique_priors[1:], start=1):
            values = xp.where(prior_indices == k, function(prior), values)
        return values

    def compute_log_density(self, values: Any, sd: Any, xp: Any) -> Any:
        """Return the log prior density in the data's units. Level effects need their `sd`."""
        if self.sd_name is not None:
            return -((values / sd[..., None]) ** 2) / 2 - xp.log(sd[..., None]) - LOG_ROOT_TWO_PI
        standardised = self.standardise_values(values, xp)
        log_jacobian = xp.log(values) if self.is_log_scale else np.log(self.unit)
        return (
            self._map_priors(lambda prior: prior.compute_log_density(standardised, xp), xp)
            - log_jacobian
        )


def build_variables(layout: ParameterLayout, level_labels: list[tuple[str, ...]]) -> list[Variable]:
    """Build the variables of all coefficients and shapes, and of a GLM's level effects."""
    model_variables = []
    for submodel in dict.fromkeys(term.submodel for term in layout.terms):
        term_indices = [
            t for t in layout.get_term_indices(submodel) if layout.terms[t].coefficients
        ]
        if not term_indices:
            continue
        terms = [layout.terms[t] for t in term_indices]
        coefficient_indices = [
            np.arange(len(layout.coefficients))[layout.coefficient_slices[t]] for t in term_indices
        ]
        names = [term.name for term in terms]
        response = next((r for r in layout.responses if get_shape_submodel(r) == submodel), None)
        if response is not None:
            model_variables.append(
                _build_shape_variable(layout, response, np.concatenate(coefficient_indices), names)
            )
        elif terms[0].component == "GLM":
            coords = {
                f"{submodel}_predictor": names,
                f"{submodel}_term": _list_coefficient_labels(terms[0]),
            }
            model_variables.append(
                _build_coefficient_variable(
                    layout, f"{submodel}_coefficient", np.array(coefficient_indices), coords
                )
            )
            model_variables += _build_level_variables(layout, submodel, level_labels)
        else:
            intercept_indices = np.array([indices[0] for indices in coefficient_indices])
            bart_variables = [
                _build_coefficient_variable(
                    layout, f"{submodel}_intercept", intercept_indices, {f"{submodel}_part": names}
                )
            ]
            if len(coefficient_indices[0]) > 1:
                coords = {f"{submodel}_confounder": _list_coefficient_labels(terms[0])[1:]}
                bart_variables.append(
                    _build_coefficient_variable(
                        layout, f"{submodel}_slope", coefficient_indices[0][1:], coords
                    )
                )
            model_variables += [replace(v, is_identified=False) for v in bart_variables]
    return model_variables


def _list_coefficient_labels(term: Term) -> list[str]:
    return [coefficient.label for coefficient in term.coefficients]


def _build_coefficient_variable(
    layout: ParameterLayout,
    name: str,
    indices: np.ndarray,
    coords: dict[str, list[str]],
    is_log_scale: bool = False,
) -> Variable:
    coefficients = [layout.coefficients[k] for k in indices.ravel()]
    unit, shift = (
        np.reshape([getattr(c, a) for c in coefficients], indices.shape) for a in ("unit", "shift")
    )
    priors = tuple(c.prior for c in coefficients)
    return Variable(name, "coefficients", indices, coords, unit, shift, is_log_scale, priors)


def _build_shape_variable(
    layout: ParameterLayout, response: str, indices: np.ndarray, labels: list[str]
) -> Variable:
    family = layout.responses[response]
    name = str(family.shape) if response == OUTCOME else f"{response}_{family.shape}"
    dimension = "outcome_predictor" if family.is_mixture else "cell"
    variable = _build_coefficient_variable(
        layout, name, indices, {dimension: labels}, is_log_scale=True
    )
    # Beside forests, the "mean" family's sigma is one part of the noise, with a variance forest
    # and a noise floor.
    has_forests = any(layout.terms[t].forest for t in layout.get_term_indices(response))
    return replace(variable, is_identified=family.is_mixture or not has_forests)


def _build_level_variables(
    layout: ParameterLayout, submodel: str, level_labels: list[tuple[str, ...]]
) -> list[Variable]:
    set_indices_by_name: dict[str, list[int]] = {}
    for k, (t, effects) in enumerate(layout.level_effects):
        if layout.terms[t].submodel == submodel:
            set_indices_by_name.setdefault(effects.name, []).append(k)
    model_variables = []
    for name, set_indices in set_indices_by_name.items():
        terms = [layout.terms[layout.level_effects[k][0]] for k in set_indices]
        dimension = f"{submodel}_predictor" if terms[0].coefficients else f"{submodel}_part"
        predictors = {dimension: [term.name for term in terms]}
        effect_sets = [layout.level_effects[k][1] for k in set_indices]
        unit = np.array([effects.unit for effects in effect_sets])
        priors = tuple(effects.sd_prior for effects in effect_sets)
        sd = Variable(
            f"{submodel}_{name}_sd",
            "log_sds",
            np.array(set_indices),
            predictors,
            unit,
            0.0,
            True,
            priors,
        )
        effect_indices = np.array(
            [
                np.arange(layout.level_slices[k].start, layout.level_slices[k].stop)
                for k in set_indices
            ]
        )
        coords = predictors | {
            f"{submodel}_{name.split('_')[0]}": list(level_labels[effect_sets[0].factor_index])
        }
        model_variables += [
            sd,
            Variable(
                f"{submodel}_{name}_effect",
                "effects",
                effect_indices,
                coords,
                unit[:, None],
                sd_name=sd.name,
            ),
        ]
    return model_variables
