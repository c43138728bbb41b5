"""Construction of the `pm.Model`, for any strata, family and components."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pstrat.backend.forests import add_forests, add_pymc_bart_forest
from pstrat.backend.observed import add_observed
from pstrat.backend.parameters import add_parameter
from pstrat.backend.step import ForestModel, assign_to_sweep_step
from pstrat.designs.capabilities import Capability
from pstrat.estimands.late import late_draws
from pstrat.model.likelihood import Predictors
from pstrat.model.terms import FORESTS
from pstrat.sampling.posterior import PreparedModel


def build_pymc_model(prepared_model: PreparedModel) -> pm.Model:
    """Build a model with the density of pstrat's sampler, excluding the forests' prior."""
    specification, pattern_index = (
        prepared_model.specification,
        prepared_model.specification.inputs.pattern_indices,
    )
    layout = specification.layout
    has_forests = bool(layout.forest_term_indices or layout.nonparametric_term_indices)
    model_class = ForestModel if has_forests else pm.Model
    with model_class(coords={"profile": range(prepared_model.fitted_rows.n_rows)}) as model:
        for variable in specification.variables:
            add_parameter(variable)
        terms = _build_terms(prepared_model, model)
        row_terms = [value[pattern_index] if value.ndim else value for value in terms]
        add_observed(prepared_model.likelihood_weights, specification, row_terms)
        _add_averages(prepared_model, Predictors(specification.layout, terms, pt), model)
    # Without forests, PyMC's default step methods are valid.
    if has_forests:
        for name in [*(variable.name for variable in specification.variables), FORESTS]:
            if name in model.named_vars:
                assign_to_sweep_step(model[name], prepared_model)
    return model


def _assemble_parameter_vector(
    prepared_model: PreparedModel, model: pm.Model, source: str, size: int
) -> Any:
    """Concatenate the standardised PyMC variables into the sampler's vector named `source`."""
    vector = pt.zeros(size)
    for variable in prepared_model.specification.variables:
        if variable.source == source:
            values = variable.standardise_values(model[variable.name], pt)
            vector = vector[variable.indices.ravel()].set(values.ravel())
    return vector


def _build_terms(prepared_model: PreparedModel, model: pm.Model) -> list[Any]:
    """Return each term's tensor, of shape (n_patterns,), or () if it has only an intercept."""
    layout, unpadded = prepared_model.specification.layout, slice(prepared_model.fitted_rows.n_rows)
    features, codes = (
        prepared_model.fitted_rows.padded.values[:, unpadded],
        prepared_model.fitted_rows.padded.codes[:, unpadded],
    )
    coefficients = _assemble_parameter_vector(
        prepared_model, model, "coefficients", len(layout.coefficients)
    )
    terms = []
    for term, parameter_slice in zip(layout.terms, layout.coefficient_slices, strict=True):
        columns = [coefficient.feature_index for coefficient in term.coefficients]
        if columns in ([], [0]):
            terms.append(coefficients[parameter_slice].sum())
        else:
            terms.append(coefficients[parameter_slice] @ features[columns].astype(float))
    effects = _assemble_parameter_vector(
        prepared_model,
        model,
        "effects",
        sum(grouping.n_levels for _, grouping in layout.level_effects),
    )
    for (term_index, levels), parameter_slice in zip(
        layout.level_effects, layout.level_slices, strict=True
    ):
        if term_index not in layout.nonparametric_term_indices:
            terms[term_index] += (
                effects[parameter_slice][codes[levels.factor_index]]
                * features[levels.feature_index]
            )
    for term_index, values in add_forests(prepared_model).items():
        terms[term_index] += values
    for term_index in layout.pymc_bart_term_indices:
        terms[term_index] += add_pymc_bart_forest(prepared_model, layout.terms[term_index])
    return terms


def _add_averages(prepared_model: PreparedModel, predictors: Predictors, model: pm.Model) -> None:
    """Add the primary contrast, the stratum shares, and the contrast's untraced row values."""
    specification = prepared_model.specification
    pattern_index, (offset, scale) = (
        specification.inputs.pattern_indices,
        specification.layout.family.mean_units,
    )
    weights = np.bincount(pattern_index, specification.study.weights)
    zeros = pt.zeros(len(weights))

    design = specification.design
    share, treated_mean, control_mean = design.evaluate_contrast(
        predictors, design.primary_contrast
    )
    contrast_components = {
        "p_complier": zeros + share,
        "mean_treated": zeros + offset + scale * treated_mean,
        "mean_control": zeros + offset + scale * control_mean,
    }
    pm.Deterministic("late_mixed", late_draws(**contrast_components, weights=weights))
    for name, values in contrast_components.items():
        model.add_named_variable(values[pattern_index].copy(name=name), dims="row")
    if design.supports(Capability.DISCRETE_STRATA):
        model.add_coord("stratum", specification.layout.strata.names)
        shares = pt.stack([zeros + share for share in predictors.stratum_probabilities])
        pm.Deterministic("stratum_share", shares @ weights / weights.sum(), dims="stratum")
