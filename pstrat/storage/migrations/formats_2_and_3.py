"""Migration of formats 2 and 3, whose JSON used the class and field names of pstrat 0.3."""

from dataclasses import replace

from pstrat.storage.migrations import legacy
from pstrat.storage.migrations.legacy import MigratedPriors, remove_tags
from pstrat.storage.schema import JsonObject, StoredFit

_FAMILY_NAMES = {
    "Bernoulli": "bernoulli",
    "Mean": "mean",
    "Gaussian": "gaussian",
    "LogNormal": "lognormal",
    "Gamma": "gamma",
    "InverseGaussian": "inverse_gaussian",
    "Poisson": "poisson",
    "NegativeBinomial": "negative_binomial",
    "Weibull": "weibull",
}


def migrate_format_2_or_3(stored: StoredFit) -> StoredFit:
    """Format 2 differs only in that it lacks the fields "centred", "tie" and "ramps"."""
    old = {name: remove_tags(value) for name, value in stored.metadata.items()}
    priors = MigratedPriors(stored.arrays["quantiles"])
    arguments = legacy.migrate_arguments(old["arguments"], priors)
    design = _migrate_design(old["stratification"])
    layout = _migrate_layout(old["layout"], priors)
    study, arrays = legacy.migrate_study(stored.table, arguments, has_dose=design["kind"] == "dose")
    metadata = {
        "arguments": arguments,
        "notes": old["notes"],
        "study": study,
        "design": design,
        "layout": layout,
        "features": legacy.migrate_features(old["features"]),
        "propensity_feature_count": old["n_scores"],
        "propensity_models": [
            {"features": legacy.migrate_features(features), "family": _migrate_family(family)}
            for features, family in old["propensity"]
        ],
        "draws": {"tabulated_term_indices": old["tabulated"]},
        "sampling": {
            "chain_count": stored.idata["posterior"].sizes["chain"],
            "seed": old["seed"],
            "model_edited": old["edited"],
        },
        "prior_labels": priors.labels,
    }
    arrays |= {
        "prior_quantiles": priors.quantiles,
        "coefficients": stored.arrays["coefficients"],
        "random_effect_log_sds": stored.arrays["log_sds"],
        "random_effects": stored.arrays["effects"],
        "forest_scales": stored.arrays["scales"],
        "acceptance_probabilities": stored.arrays["acceptance"],
        **legacy.migrate_forest_arrays(stored.arrays, "forests", "forest"),
    }
    for index in range(len(old["propensity"])):
        prefix = f"propensity_{index}"
        arrays |= legacy.migrate_forest_arrays(stored.arrays, prefix, prefix)
    for index in old["tabulated"]:
        arrays[f"tabulated_forest_{index}"] = stored.arrays[f"tabulated_{index}"]
    return replace(stored, metadata=metadata, arrays=arrays)


def _migrate_design(design: JsonObject) -> JsonObject:
    strata = design["strata"]
    return {
        "kind": design["kind"],
        "strata": [
            {"name": name, "uptake": uptake, "mean_labels": mean_labels}
            for name, uptake, mean_labels in zip(
                strata["names"], strata["uptake"], strata["mean"], strict=True
            )
        ],
        "contrasts": [
            {
                "name": contrast["name"],
                "comparisons": [
                    {"stratum_index": stratum, "treated_arm": treated, "control_arm": control}
                    for stratum, treated, control in contrast["comparisons"]
                ],
                "arm_pair_count": contrast["repeats"],
            }
            for contrast in design["effects"]
        ],
        "identified_by_design": design["assumed"],
    }


def _migrate_layout(layout: JsonObject, priors: MigratedPriors) -> JsonObject:
    return {
        "responses": [
            {"submodel": submodel, "family": _migrate_family(family)}
            for submodel, family in layout["responses"].items()
        ],
        "terms": [_migrate_term(term, priors) for term in layout["terms"]],
        "dose_centered": layout.get("centred", False),
    }


def _migrate_family(family: JsonObject) -> JsonObject:
    return {
        "name": _FAMILY_NAMES[family["class"]],
        "link": family["link"],
        "offset": family["origin"],
        "scale": family["unit"],
        "baseline_predictor": family["location"],
        "baseline_shape": family["typical_shape"],
        "horizon": family["horizon"],
        "noise_floor": family["floor"] if family["class"] == "Mean" else None,
    }


def _migrate_term(term: JsonObject, priors: MigratedPriors) -> JsonObject:
    return {
        "name": term["name"],
        "submodel": term["side"],
        "component": term["component"],
        "predictors": term["predictors"],
        "coefficients": [
            {
                "label": coefficient["label"],
                "prior_index": priors.add_prior(coefficient["prior"]),
                "feature_index": coefficient["column"],
                "scale": coefficient["unit"],
                "offset": coefficient["shift"],
            }
            for coefficient in term["coefficients"]
        ],
        "random_effects": [
            {
                "name": effects["name"],
                "grouping_index": effects["grouping"],
                "level_count": effects["n_levels"],
                "log_sd_prior_index": priors.add_prior(effects["sd"]),
                "feature_index": effects["column"],
                "scale": effects["unit"],
            }
            for effects in term["levels"]
        ],
        "forest": None if term["forest"] is None else _migrate_forest(term["forest"], priors),
    }


def _migrate_forest(forest: JsonObject, priors: MigratedPriors) -> JsonObject:
    scale_prior = forest["scale_prior"]
    return {
        "engine": forest["engine"],
        "tree_count": forest["n_trees"],
        "feature_indices": forest["columns"],
        "alpha": forest["alpha"],
        "beta": forest["beta"],
        "split_concentration": forest["concentration"],
        "scale": forest["scale"],
        "log_scale_prior_index": None if scale_prior is None else priors.add_prior(scale_prior),
        "slope_scale": forest["slope_width"],
        "slope_exclusion_odds": forest["slope_odds"],
        "slope_scale_ratio": forest.get("tie", 0.0),
        "basis_function_count": forest["n_bends"],
        "sigmoid_probability": forest.get("ramps", 0.0),
        "delayed_warmup": forest["minor"],
    }
