"""Migration of format 1, which stored a model's arguments and not its layout.

It had an indicator feature for every level of a category or site, and one vector of parameters.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pstrat.storage.migrations import legacy
from pstrat.storage.migrations.format_1_layout import (
    CELL_LABELS,
    ComponentInputs,
    FeatureColumn,
    build_design,
    build_layout,
)
from pstrat.storage.migrations.format_1_priors import LOG_ODDS_FAMILY, build_family
from pstrat.storage.schema import Arrays, JsonObject, StoredFit

_NOTE = (
    "This fit was saved by pstrat 0.1, and its summary is as it was then. Fit it again to have "
    "the summary corrected as its other tables are."
)
_PROPENSITY_NAME = "instrument propensity"


class EncodedCovariates(NamedTuple):
    """A covariate matrix of shape (row_count, column_count), with each column's name and source."""

    names: tuple[str, ...]
    sources: tuple[str, ...]
    values: np.ndarray


#: Takes the table, the levels of its categories, and a list of columns or a formula.
type CovariateEncoder = Callable[
    [pd.DataFrame, dict[str, list[str]], list[str] | str], EncodedCovariates
]


def migrate_format_1(stored: StoredFit, encode_covariates: CovariateEncoder) -> StoredFit:
    old, priors = stored.metadata, legacy.MigratedPriors()
    old_arguments = legacy.remove_tags(old["arguments"])
    arguments = legacy.migrate_arguments(old_arguments, priors)
    table = _restore_level_order(stored.table, arguments["levels"])
    study, arrays = legacy.migrate_study(table, arguments, has_dose=False)
    components = [old_arguments["strata_model"], old_arguments["outcome_model"]]

    # The encoded columns are each component's own covariates, then the model's, without repeats.
    encodings = {
        repr(covariates): encode_covariates(
            table,
            arguments["levels"],
            arguments["covariates"] if covariates is None else covariates,
        )
        for covariates in [*(component["covariates"] for component in components), None]
    }
    site_names = (component.get("random_intercepts") for component in components)
    site_codes = {name: _factorize_sites(table[name]) for name in site_names if name is not None}
    probability = arrays.get("study_assignment_probability")
    features, feature_indices, inputs = _migrate_features(
        legacy.migrate_features(old["features"]), components, encodings, site_codes, probability
    )

    design, outcome = build_design(arguments["strata"]), arrays["study_outcome"]
    families = {"outcome": build_family(arguments["family"], outcome, arguments["horizon"])}
    if arguments["missingness"] == "latent_ignorable" and np.isnan(outcome).any():
        families = {"recorded": LOG_ODDS_FAMILY} | families
    layout = build_layout(design["strata"], families, inputs[0], inputs[1], priors)

    arrays |= _split_parameters(stored, layout["terms"], families["outcome"]["name"])
    arrays |= legacy.migrate_forest_arrays(stored.arrays, "forests", "forest")
    if (arrays["forest_feature_index"] < 0).any():
        raise ValueError("its forest arrays are inconsistent")
    arrays["forest_feature_index"] = feature_indices[arrays["forest_feature_index"]]
    arrays["prior_quantiles"] = priors.quantiles
    forest_terms = [index for index, term in enumerate(layout["terms"]) if term["forest"]]
    for forest_index in old["tabulated"]:
        patterns = _map_covariate_patterns(encodings, site_codes, probability)
        values = stored.arrays[f"tabulated_{forest_index}"][:, patterns]
        arrays[f"tabulated_forest_{forest_terms[forest_index]}"] = values
    propensity_models = []
    if len(stored.arrays["propensity_column"]):
        propensity_features = legacy.migrate_features(old["propensity_features"])
        propensity_models.append({"features": propensity_features, "family": LOG_ODDS_FAMILY})
        arrays |= legacy.migrate_forest_arrays(stored.arrays, "propensity", "propensity_0")

    metadata = {
        "arguments": arguments,
        "notes": [*old["notes"], _NOTE],
        "study": study,
        "design": design,
        "layout": layout,
        "features": features,
        # Each component has its own propensity feature, so these do not follow the others.
        "propensity_feature_count": 0,
        "propensity_models": propensity_models,
        "draws": {"tabulated_term_indices": [forest_terms[index] for index in old["tabulated"]]},
        "sampling": {
            "chain_count": len(stored.arrays["values"]),
            "seed": old["seed"],
            "model_edited": False,
        },
        "prior_labels": priors.labels,
    }
    idata = _add_summary_variables(stored.idata, design)
    return replace(stored, metadata=metadata, arrays=arrays, table=table, idata=idata)


def _restore_level_order(table: pd.DataFrame, levels: dict[str, list[str]]) -> pd.DataFrame:
    """Convert a text column to an ordered Categorical if its levels are not in sorted order."""
    return table.astype(
        {
            name: pd.CategoricalDtype(labels, ordered=True)
            for name, labels in levels.items()
            if labels != sorted(labels)
        }
    )


def _factorize_sites(column: pd.Series) -> np.ndarray:
    """Number the sites in numeric order if all labels are numbers, and otherwise in text order."""
    try:
        values = column.astype(np.float64)
    except ValueError, TypeError:
        values = column.astype(str)
    return pd.factorize(values, sort=True)[0]


def _count_indicators(level_count: int) -> int:
    return level_count if level_count > 2 else level_count - 1


def _is_varying(probability: np.ndarray | None) -> bool:
    return probability is not None and bool(np.ptp(probability) > 0)


def _migrate_features(
    old_features: list[JsonObject],
    components: list[JsonObject],
    encodings: dict[str, EncodedCovariates],
    site_codes: dict[str, np.ndarray],
    probability: np.ndarray | None,
) -> tuple[list[JsonObject], np.ndarray, list[ComponentInputs]]:
    """Remove the site indicators from the features.

    Returns the other features, the new index of each old feature, and each component's inputs.
    """
    covariate_count = sum(len(encoding.names) for encoding in encodings.values())
    propensity_column = covariate_count + _is_varying(probability)
    features: list[JsonObject] = []
    feature_indices = [0]
    inputs: list[ComponentInputs] = []
    previous_key = None
    for component in components:
        site, is_bart = component.get("random_intercepts"), component["class"] == "BART"
        key = component["covariates"], site, is_bart
        if key == previous_key:
            inputs.append(replace(inputs[-1], arguments=component))
            continue
        previous_key, encoding = key, encodings[repr(component["covariates"])]
        labels = list(zip(encoding.names, encoding.sources, strict=True))
        has_propensity = _is_varying(probability) or (
            is_bart and bool(labels) and probability is None
        )
        if has_propensity:
            labels.append((_PROPENSITY_NAME, _PROPENSITY_NAME))
        columns = []
        for name, source in labels:
            features.append(old_features[len(feature_indices) - 1])
            feature_indices.append(len(features))
            columns.append(FeatureColumn(len(features), name, source, features[-1]["scale"]))
        if has_propensity:
            features[-1] = features[-1] | {"column_index": propensity_column}
        sites = None
        if site is not None:
            sites = list(site_codes).index(site), int(site_codes[site].max()) + 1
            feature_indices += [0] * _count_indicators(sites[1])
        inputs.append(ComponentInputs(component, columns, has_propensity, sites))
    if len(feature_indices) != len(old_features) + 1:
        raise ValueError("its features do not match its model")
    return features, np.array(feature_indices, np.int32), inputs


def _split_parameters(stored: StoredFit, terms: list[JsonObject], family_name: str) -> Arrays:
    """Split the vector: each term's coefficients, log sd and site effects, and then the shapes."""
    values = stored.arrays["values"].reshape(-1, stored.arrays["values"].shape[-1])
    shape_labels = [term["name"] for term in terms if term["submodel"] == "outcome_shape"]
    coefficient_indices: list[int] = []
    log_sd_indices: list[int] = []
    random_effects, offset = [values[:, :0]], 0
    for term in terms[: len(terms) - len(shape_labels)]:
        coefficient_indices += range(offset, offset + len(term["coefficients"]))
        offset += len(term["coefficients"])
        for effects in term["random_effects"]:
            count = _count_indicators(effects["level_count"])
            log_sd_indices.append(offset)
            # The first of two sites had no indicator, so its effect is zero.
            padding = (0, 0), (effects["level_count"] - count, 0)
            random_effects.append(np.pad(values[:, offset + 1 : offset + 1 + count], padding))
            offset += 1 + count
    stored_shapes = CELL_LABELS if family_name == "mean" else shape_labels
    coefficient_indices += [offset + stored_shapes.index(label) for label in shape_labels]
    if offset + len(stored_shapes) != values.shape[1]:
        raise ValueError("its draws do not match its model")
    statistics = stored.idata["sample_stats"].to_dataset()
    forest_count = sum(term["forest"] is not None for term in terms)
    scales = statistics["forest_scale"].values if forest_count else np.empty(0)
    return {
        "coefficients": values[:, coefficient_indices],
        "random_effect_log_sds": values[:, log_sd_indices],
        "random_effects": np.hstack(random_effects).astype(np.float32),
        "forest_scales": scales.reshape(len(values), forest_count),
        "acceptance_probabilities": np.ones(len(values)),
    }


def _map_covariate_patterns(
    encodings: dict[str, EncodedCovariates],
    site_codes: dict[str, np.ndarray],
    probability: np.ndarray | None,
) -> np.ndarray:
    """Return the format 1 index of each covariate pattern.

    Patterns are in lexicographic order. Format 1 put the sites before the assignment probability,
    and its indicators sort more than two sites in descending order.
    """
    covariates = [column for encoding in encodings.values() for column in encoding.values.T]
    probabilities = [] if probability is None else [probability]
    old_sites = [codes if codes.max() == 1 else -codes for codes in site_codes.values()]
    old_rows = np.column_stack([*covariates, *old_sites, *probabilities])
    rows = np.column_stack([*covariates, *probabilities, *site_codes.values()])
    old_patterns = np.unique(old_rows, axis=0, return_inverse=True)[1]
    return old_patterns[np.unique(rows, axis=0, return_index=True)[1]]


def _add_summary_variables(idata: xr.DataTree, design: JsonObject) -> xr.DataTree:
    """Add the posterior variables that later versions stored, and order the effects as they did."""
    posterior = idata["posterior"].to_dataset()
    for arm in ("treated", "control"):
        means = posterior["outcome_mean"].sel(outcome_predictor=f"complier_{arm}", drop=True)
        posterior[f"{arm}_mean"] = means
    if "stratum_effect" in posterior:
        names = [contrast["name"] for contrast in design["contrasts"]]
        posterior = posterior.sel(effect_stratum=names)
    idata = idata.copy()
    idata["posterior"] = posterior
    return idata
