"""Serialization of the parameter layout: families, terms and the features that they read."""

import math
from dataclasses import replace

from pstrat.designs.strata import Strata
from pstrat.model.families import FAMILIES, Family, Mean
from pstrat.model.features import Feature
from pstrat.model.layout import ParameterLayout
from pstrat.model.priors import Prior
from pstrat.model.terms import Coefficient, ForestPrior, LevelEffects, Term
from pstrat.storage.schema import JsonObject


class PriorIndices(dict[Prior, int]):
    """Each distinct prior's row in `prior_quantiles`. Looking up a new prior appends it."""

    def __missing__(self, prior: Prior) -> int:
        self[prior] = len(self)
        return self[prior]


def serialize_layout(layout: ParameterLayout, prior_indices: PriorIndices) -> JsonObject:
    return {
        "responses": [
            {"submodel": submodel, "family": serialize_family(family)}
            for submodel, family in layout.responses.items()
        ],
        "terms": [_serialize_term(term, prior_indices) for term in layout.terms],
        "dose_centered": layout.is_dose_centred,
    }


def deserialize_layout(layout: JsonObject, strata: Strata, priors: list[Prior]) -> ParameterLayout:
    return ParameterLayout(
        strata=strata,
        responses={
            response["submodel"]: deserialize_family(response["family"])
            for response in layout["responses"]
        },
        terms=tuple(_deserialize_term(term, priors) for term in layout["terms"]),
        is_dose_centred=layout["dose_centered"],
    )


def serialize_family(family: Family) -> JsonObject:
    return {
        "name": family.name,
        "link": family.link,
        "offset": family.origin,
        "scale": family.unit,
        "baseline_predictor": family.location,
        "baseline_shape": family.typical_shape,
        "horizon": family.horizon,
        "noise_floor": family.noise_floor if isinstance(family, Mean) else None,
    }


def deserialize_family(family: JsonObject) -> Family:
    restored = FAMILIES[family["name"]](
        link=family["link"],
        origin=family["offset"],
        unit=family["scale"],
        location=family["baseline_predictor"],
        typical_shape=family["baseline_shape"],
        horizon=family["horizon"],
    )
    if isinstance(restored, Mean):
        return replace(restored, noise_floor=family["noise_floor"])
    return restored


def serialize_features(features: tuple[Feature, ...]) -> list[JsonObject]:
    return [
        {
            "column_index": feature.source_index,
            "center": feature.centre,
            "scale": feature.unit,
            # JSON has no infinity.
            "lower_limit": None if math.isinf(feature.lower_limit) else feature.lower_limit,
            "upper_limit": None if math.isinf(feature.upper_limit) else feature.upper_limit,
            "cut_points": list(feature.cuts),
        }
        for feature in features
    ]


def deserialize_features(features: list[JsonObject]) -> tuple[Feature, ...]:
    return tuple(
        Feature(
            source_index=feature["column_index"],
            centre=feature["center"],
            unit=feature["scale"],
            lower_limit=-math.inf if feature["lower_limit"] is None else feature["lower_limit"],
            upper_limit=math.inf if feature["upper_limit"] is None else feature["upper_limit"],
            cuts=tuple(feature["cut_points"]),
        )
        for feature in features
    )


def _serialize_term(term: Term, prior_indices: PriorIndices) -> JsonObject:
    return {
        "name": term.name,
        "submodel": term.submodel,
        "component": term.component,
        "predictors": list(term.predictors),
        "coefficients": [
            {
                "label": coefficient.label,
                "prior_index": prior_indices[coefficient.prior],
                "feature_index": coefficient.feature_index,
                "scale": coefficient.unit,
                "offset": coefficient.shift,
            }
            for coefficient in term.coefficients
        ],
        "random_effects": [
            {
                "name": effects.name,
                "grouping_index": effects.factor_index,
                "level_count": effects.n_levels,
                "log_sd_prior_index": prior_indices[effects.sd_prior],
                "feature_index": effects.feature_index,
                "scale": effects.unit,
            }
            for effects in term.level_effects
        ],
        "forest": None if term.forest is None else _serialize_forest(term.forest, prior_indices),
    }


def _deserialize_term(term: JsonObject, priors: list[Prior]) -> Term:
    return Term(
        name=term["name"],
        submodel=term["submodel"],
        component=term["component"],
        predictors=tuple(term["predictors"]),
        coefficients=tuple(
            Coefficient(
                label=coefficient["label"],
                prior=priors[coefficient["prior_index"]],
                feature_index=coefficient["feature_index"],
                unit=coefficient["scale"],
                shift=coefficient["offset"],
            )
            for coefficient in term["coefficients"]
        ),
        level_effects=tuple(
            LevelEffects(
                name=effects["name"],
                factor_index=effects["grouping_index"],
                n_levels=effects["level_count"],
                sd_prior=priors[effects["log_sd_prior_index"]],
                feature_index=effects["feature_index"],
                unit=effects["scale"],
            )
            for effects in term["random_effects"]
        ),
        forest=None if term["forest"] is None else _deserialize_forest(term["forest"], priors),
    )


def _serialize_forest(forest: ForestPrior, prior_indices: PriorIndices) -> JsonObject:
    scale_prior = forest.scale_prior
    return {
        "engine": forest.engine,
        "tree_count": forest.n_trees,
        "feature_indices": list(forest.feature_indices),
        "alpha": forest.alpha,
        "beta": forest.beta,
        "split_concentration": forest.concentration,
        "scale": forest.scale,
        "log_scale_prior_index": None if scale_prior is None else prior_indices[scale_prior],
        "slope_scale": forest.slope_scale,
        "slope_exclusion_odds": forest.slope_sparsity,
        "slope_scale_ratio": forest.slope_scale_ratio,
        "basis_function_count": forest.n_ridges,
        "sigmoid_probability": forest.sigmoid_probability,
        "leaf_degrees_of_freedom": forest.leaf_df,
        "delayed_warmup": forest.has_delayed_warmup,
    }


def _deserialize_forest(forest: JsonObject, priors: list[Prior]) -> ForestPrior:
    prior_index = forest["log_scale_prior_index"]
    return ForestPrior(
        engine=forest["engine"],
        n_trees=forest["tree_count"],
        feature_indices=tuple(forest["feature_indices"]),
        alpha=forest["alpha"],
        beta=forest["beta"],
        concentration=forest["split_concentration"],
        scale=forest["scale"],
        scale_prior=None if prior_index is None else priors[prior_index],
        slope_scale=forest["slope_scale"],
        slope_sparsity=forest["slope_exclusion_odds"],
        slope_scale_ratio=forest["slope_scale_ratio"],
        n_ridges=forest["basis_function_count"],
        sigmoid_probability=forest["sigmoid_probability"],
        leaf_df=forest["leaf_degrees_of_freedom"],
        has_delayed_warmup=forest["delayed_warmup"],
    )
