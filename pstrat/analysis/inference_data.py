"""Draws as the labelled tree that ArviZ reads."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pstrat import __version__
from pstrat.analysis.memory import require_bytes
from pstrat.designs.base import StudyDesign
from pstrat.designs.contrasts import Contrast
from pstrat.designs.summary_moments import build_mean_contrasts
from pstrat.diagnostics.replicates import Replicator
from pstrat.estimands.corrected_prediction import predict_conditional_draws
from pstrat.estimands.summary import SummaryVariables
from pstrat.inference.context import InferenceContext
from pstrat.model.terms import FORESTS
from pstrat.sampling.posterior import SAMPLE_DIMS, Posterior

#: The suffix of a variable that holds the model's own draws, at the sample's covariates.
_MODEL_SUFFIX = "_mixed"
#: The group of the PyMC model's free variables, if `posterior` omits some of them.
SAMPLER_STATE = "sampler_state"
#: ArviZ draws a panel for each entry of `posterior`, and by default refuses more than 40. A GLM
#: with 3 covariates has 50 entries. This limit allows about 25 covariates.
_MAX_SUBPLOTS = 200


def _get_summary_coords(design: StudyDesign) -> dict[str, dict[str, list[str]]]:
    """Return the dimension and labels of each summary variable that is not a scalar."""
    effect_names = [contrast.name for contrast in design.contrasts]
    return {
        "stratum_share": {"stratum": list(design.strata.names)},
        "stratum_effect": {"effect_stratum": effect_names},
        "effect_share": {"effect_stratum": effect_names},
        "outcome_mean": {"outcome_predictor": list(design.strata.labels)},
    }


def build_posterior_dataset(
    posterior: Posterior, reported: SummaryVariables, model: SummaryVariables
) -> xr.Dataset:
    """Label copies of the summary's draws, and the parameters in the data's units."""
    specification, coords = posterior.specification, posterior.coords
    variables: dict[str, Any] = {}

    def add_variable(name: str, values: np.ndarray, labels: Mapping[str, Any]) -> None:
        variables[name] = (*SAMPLE_DIMS, *labels), posterior.reshape_by_chain(values)
        coords.update(labels)

    summary_coords = _get_summary_coords(specification.design)
    for suffix, summary_variables in (("", reported), (_MODEL_SUFFIX, model)):
        for name, values in summary_variables.items():
            add_variable(name + suffix, values.copy(), summary_coords.get(name, {}))
    for variable in specification.variables:
        values = getattr(posterior.draws, variable.source)[:, variable.indices]
        add_variable(variable.name, variable.unstandardise_values(values), variable.coords)
    for term_index, values in posterior.draws.tabulated.items():
        name = specification.layout.terms[term_index].forest_name
        add_variable(name, values, {"profile": range(values.shape[1])})
    if specification.layout.nonparametric_term_indices:
        labels = {"forests_all": ["all"], "forests_key": ["key"]}
        add_variable(FORESTS, posterior.draw_keys[:, None, None], labels)
    attrs = {"inference_library": "pstrat", "inference_library_version": __version__}
    if specification.effect_prior is not None:
        attrs["effect_prior"] = specification.effect_prior.label
        attrs["note"] = f"effect_prior is not used by parameters or the {_MODEL_SUFFIX} variables."
    return xr.Dataset(variables, coords, attrs)


def select_identified_draws(context: InferenceContext, draws: xr.Dataset) -> xr.Dataset:
    """Return the group `posterior`: `draws`, less forests and all that only a prior determines."""
    design, layout = context.design, context.posterior.layout
    omitted_names = [FORESTS, *(layout.terms[t].forest_name for t in layout.pymc_bart_term_indices)]
    omitted_names += [
        variable.name
        for variable in context.specification.variables
        if design.unidentified_shares or not variable.is_identified
    ]
    if design.strata.has_varying_direction:  # See `diagnose_convergence`.
        omitted_names.append(f"stratum_share{_MODEL_SUFFIX}")
    draws = draws.drop_vars(omitted_names, errors="ignore")
    if design.unidentified_shares:
        identified_means = [
            contrast.name
            for contrast in build_mean_contrasts(design)
            if all(map(context.is_identified, design.build_contrast_moments(contrast)))
        ]
        draws = draws.drop_sel(stratum=design.unidentified_shares)
        draws = draws.sel(outcome_predictor=identified_means)
    draws = draws.drop_vars([name for name, values in draws.items() if not values.size])
    return _drop_unused_dimensions(draws)


def _drop_unused_dimensions(draws: xr.Dataset) -> xr.Dataset:
    return draws[list(draws.data_vars)]


def build_draw_groups(
    context: InferenceContext, draws: xr.Dataset, summary_names: Iterable[str]
) -> dict[str, xr.Dataset]:
    """Return the group `posterior` and, if that omits anything, the group `SAMPLER_STATE`."""
    identified = select_identified_draws(context, draws)
    is_complete = {
        name: name in identified and identified[name].shape == values.shape
        for name, values in draws.items()
    }
    if all(is_complete.values()):
        return {"posterior": identified}
    names = (name + suffix for name in summary_names for suffix in ("", _MODEL_SUFFIX))
    state = draws.drop_vars([name for name in names if is_complete[name]])
    return {"posterior": identified, SAMPLER_STATE: _drop_unused_dimensions(state)}


def raise_subplot_limit(idata: xr.DataTree) -> None:
    """Raise ArviZ's `plot.max_subplots` from its default, if plots of `idata` would exceed it."""
    from arviz_base.rcparams import defaultParams, rcParams

    key = "plot.max_subplots"
    entry_count = sum(values[0, 0].size for values in idata["posterior"].data_vars.values())
    if rcParams[key] == defaultParams[key][0] < entry_count:
        rcParams[key] = _MAX_SUBPLOTS


def build_inference_data(
    posterior: Posterior, groups: Mapping[str, xr.Dataset], statistics: Mapping[str, np.ndarray]
) -> xr.DataTree:
    """Join the groups of draws, the sampler's statistics and the observed data."""
    study, layout = posterior.study, posterior.layout
    statistics = statistics or {
        "sweep_acceptance": posterior.reshape_by_chain(posterior.draws.acceptance)
    }
    sample_stats = xr.Dataset(
        {k: (SAMPLE_DIMS, v) for k, v in statistics.items()}, posterior.coords
    )
    if layout.forest_term_indices:
        sample_stats["forest_scale"] = (
            (*SAMPLE_DIMS, "forest"),
            posterior.reshape_by_chain(posterior.draws.scales),
        )
        sample_stats["forest"] = [
            layout.terms[index].full_name for index in layout.forest_term_indices
        ]
    observed_data = Replicator(posterior.specification).observed_data
    return xr.DataTree.from_dict(
        {
            **groups,
            "sample_stats": sample_stats,
            "observed_data": xr.Dataset({k: ("row", v.copy()) for k, v in observed_data.items()}),
            "constant_data": xr.Dataset({study.arm_role: ("row", study.arm.astype(np.int8))}),
        }
    )


def build_predictions(
    context: InferenceContext, contrast: Contrast, frame: pd.DataFrame, is_corrected: bool
) -> xr.Dataset:
    """Label draws of one effect and of the strata's probabilities, at new rows."""
    posterior, strata = context.posterior, context.design.strata.names
    byte_count = 8 * context.draw_count * len(frame) * (1 + len(strata))
    require_bytes(byte_count, "This prediction", "Predict fewer rows at a time, or use transport.")
    rows = context.inputs.encode_rows(frame)
    draws = predict_conditional_draws(context, contrast, rows, is_corrected)
    coords = posterior.coords | {"row": np.asarray(frame.index.to_flat_index())}
    if "stratum_probability" in draws:
        coords["stratum"] = list(strata)
        draws["stratum_probability"] = draws["stratum_probability"].swapaxes(1, 2)
    variables = {
        name: (
            (*SAMPLE_DIMS, "row", "stratum")[: values.ndim + 1],
            posterior.reshape_by_chain(values),
        )
        for name, values in draws.items()
    }
    return xr.Dataset(variables, coords)


def build_log_prior(posterior: Posterior) -> xr.Dataset:
    """Return each named parameter's log prior, in the data's units. The forests have none here."""
    draws, coords, densities = posterior.draws, posterior.coords, {}
    parameter_values: dict[str | None, np.ndarray] = {}
    for variable in posterior.specification.variables:
        values = variable.unstandardise_values(
            getattr(draws, variable.source)[:, variable.indices].astype(np.float64)
        )
        density = variable.compute_log_density(values, parameter_values.get(variable.sd_name), np)
        parameter_values[variable.name] = values
        densities[variable.name] = (
            (*SAMPLE_DIMS, *variable.coords),
            posterior.reshape_by_chain(density),
        )
        coords |= variable.coords
    return xr.Dataset(densities, coords)
