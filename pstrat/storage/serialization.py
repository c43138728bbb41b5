"""Conversion between a fit's live objects and a `StoredFit`."""

from typing import Any

import numpy as np
import xarray as xr

from pstrat.estimands.summary import FitSummary
from pstrat.model.arguments import ModelArguments
from pstrat.model.inputs import ModelInputs
from pstrat.model.priors import GRID, Prior
from pstrat.model.specification import ModelSpecification
from pstrat.sampling.cores import count_available_cores
from pstrat.sampling.posterior import Posterior, PreparedModel
from pstrat.sampling.propensity import FeatureMap
from pstrat.storage.arguments import deserialize_arguments, deserialize_roles, serialize_arguments
from pstrat.storage.consistency import check_consistency
from pstrat.storage.design import deserialize_design, serialize_design
from pstrat.storage.draws import (
    deserialize_draws,
    deserialize_propensity,
    serialize_draws,
    serialize_propensity,
)
from pstrat.storage.layout import (
    PriorIndices,
    deserialize_features,
    deserialize_layout,
    serialize_features,
    serialize_layout,
)
from pstrat.storage.schema import StoredFit
from pstrat.storage.study import deserialize_study, serialize_study
from pstrat.storage.summary import deserialize_summary, serialize_summary


def serialize_fit(
    model_arguments: ModelArguments, posterior: Posterior, summary: FitSummary, idata: xr.DataTree
) -> StoredFit:
    specification, basis = posterior.specification, posterior.prepared_model.feature_map
    prior_indices = PriorIndices()
    study_metadata, study_arrays = serialize_study(specification.study)
    propensity_metadata, propensity_arrays = serialize_propensity(basis.propensity)
    draws_metadata, draws_arrays = serialize_draws(posterior.draws)
    summary_metadata, summary_arrays = serialize_summary(summary)
    metadata: dict[str, Any] = {
        "arguments": serialize_arguments(model_arguments.arguments, prior_indices),
        "notes": list(model_arguments.notes),
        "study": study_metadata,
        "design": serialize_design(specification.design),
        "layout": serialize_layout(specification.layout, prior_indices),
        "features": serialize_features(basis.features),
        "propensity_feature_count": specification.n_propensity_features,
        "propensity_models": propensity_metadata,
        "draws": draws_metadata,
        "summary": summary_metadata,
        "sampling": {
            "chain_count": posterior.n_chains,
            "seed": posterior.seed,
            "model_edited": posterior.is_edited,
        },
    }
    if posterior.edit_prior is not None:
        metadata["sampling"]["edit_prior"] = prior_indices[posterior.edit_prior]
    metadata["prior_labels"] = [prior.label for prior in prior_indices]
    quantiles = np.reshape([prior.quantiles for prior in prior_indices], (-1, len(GRID)))
    return StoredFit(
        metadata=metadata,
        arrays={"prior_quantiles": quantiles}
        | study_arrays
        | propensity_arrays
        | draws_arrays
        | summary_arrays,
        table=specification.study.table,
        index=specification.study.index,
        idata=idata,
    )


def deserialize_fit(stored: StoredFit) -> tuple[ModelArguments, Posterior, FitSummary]:
    """Construct the saved model directly: no input validation, default or inference rule runs."""
    metadata, arrays = stored.metadata, stored.arrays
    priors = _deserialize_priors(metadata["prior_labels"], arrays["prior_quantiles"])
    arguments = deserialize_arguments(metadata["arguments"], priors)
    components = (arguments["strata_model"], arguments["outcome_model"])
    study = deserialize_study(stored, deserialize_roles(metadata["arguments"]), components)
    design = deserialize_design(metadata["design"])
    features = deserialize_features(metadata["features"])
    propensity_feature_count = metadata["propensity_feature_count"]
    specification = ModelSpecification(
        study=study,
        design=design,
        components=components,
        inputs=ModelInputs(study, components, metadata["arguments"]["categories_as_groupings"]),
        features=features[: len(features) - propensity_feature_count],
        n_propensity_features=propensity_feature_count,
        layout=deserialize_layout(metadata["layout"], design.strata, priors),
        effect_prior=arguments["effect_prior"],
    )
    propensity = deserialize_propensity(metadata["propensity_models"], arrays)
    edit_prior_index = metadata["sampling"].get("edit_prior")
    posterior = Posterior(
        prepared_model=PreparedModel(
            specification=specification,
            feature_map=FeatureMap(propensity=propensity, features=features),
        ),
        draws=deserialize_draws(metadata["draws"], arrays, len(features)),
        n_chains=metadata["sampling"]["chain_count"],
        seed=metadata["sampling"]["seed"],
        cores=count_available_cores(),
        is_edited=metadata["sampling"]["model_edited"],
        edit_prior=None if edit_prior_index is None else priors[edit_prior_index],
    )
    check_consistency(posterior)
    model_arguments = ModelArguments(
        specification=specification, arguments=arguments, notes=tuple(metadata["notes"])
    )
    return model_arguments, posterior, deserialize_summary(metadata["summary"], arrays)


def _deserialize_priors(labels: list[str], quantiles: np.ndarray) -> list[Prior]:
    expected_shape = (len(labels), len(GRID))
    if quantiles.shape != expected_shape:
        raise ValueError(f"prior_quantiles has shape {quantiles.shape}, not {expected_shape}")
    return [Prior(label=label, quantiles=row) for label, row in zip(labels, quantiles, strict=True)]
