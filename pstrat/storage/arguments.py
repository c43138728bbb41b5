"""Serialization of the arguments of `Model`, under their public names."""

from collections.abc import Mapping
from typing import Any

from pstrat.data.terms import normalize_names
from pstrat.designs.strata import Stratum
from pstrat.model.components import BART, GLM, Component
from pstrat.model.priors import Prior
from pstrat.storage.layout import PriorIndices
from pstrat.storage.schema import JsonObject

#: The arguments that describe the data. Their values are JSON types already.
_ROLE_NAMES = (
    "outcome",
    "treatment",
    "instrument",
    "intermediate",
    "covariates",
    "weights",
    "cluster",
    "blocks",
    "assignment_probability",
    "event",
    "cause",
    "levels",
    "missing",
    "auxiliary",
)
#: The scalar arguments that describe the model.
_OPTION_NAMES = (
    "family",
    "link",
    "principal_ignorability",
    "monotonicity",
    "horizon",
    "missingness",
)


def serialize_arguments(arguments: dict[str, Any], prior_indices: PriorIndices) -> JsonObject:
    strata = arguments["strata"]
    document = {name: arguments[name] for name in (*_ROLE_NAMES, *_OPTION_NAMES)}
    if arguments["effect_prior"] is not None:
        document["effect_prior"] = prior_indices[arguments["effect_prior"]]
    return document | {
        "strata": None if strata is None else [_serialize_stratum(stratum) for stratum in strata],
        "strata_model": _serialize_component(arguments["strata_model"], prior_indices),
        "outcome_model": _serialize_component(arguments["outcome_model"], prior_indices),
        "categories_as_groupings": arguments["wide"],
    }


def deserialize_arguments(arguments: JsonObject, priors: list[Prior]) -> dict[str, Any]:
    strata = arguments["strata"]
    return {name: arguments[name] for name in (*_ROLE_NAMES, *_OPTION_NAMES)} | {
        "strata": None if strata is None else [_deserialize_stratum(stratum) for stratum in strata],
        "strata_model": _deserialize_component(arguments["strata_model"], priors),
        "outcome_model": _deserialize_component(arguments["outcome_model"], priors),
        "effect_prior": _deserialize_prior_argument(arguments.get("effect_prior"), priors),
        "wide": arguments["categories_as_groupings"],
    }


def deserialize_roles(arguments: JsonObject) -> dict[str, Any]:
    return {name: arguments[name] for name in _ROLE_NAMES}


def _serialize_stratum(stratum: Stratum) -> JsonObject:
    uptake = None
    if stratum.uptake is not None:
        uptake = [{"arm": arm, "treatment": value} for arm, value in stratum.uptake.items()]
    return {"name": stratum.name, "exclusion": stratum.exclusion, "uptake": uptake}


def _deserialize_stratum(stratum: JsonObject) -> Stratum:
    uptake = None
    if stratum["uptake"] is not None:
        uptake = {
            _to_hashable(entry["arm"]): _to_hashable(entry["treatment"])
            for entry in stratum["uptake"]
        }
    return Stratum(name=stratum["name"], exclusion=stratum["exclusion"], uptake=uptake)


def _serialize_component(component: Component, prior_indices: PriorIndices) -> JsonObject:
    if isinstance(component, BART):
        return {
            "type": "BART",
            "covariates": _serialize_column_names(component.covariates),
            "prior_scale": component.prior_scale,
            "n_trees": component.n_trees,
            "alpha": component.alpha,
            "beta": component.beta,
            "shared": component.shared,
            "engine": component.engine,
        }
    random_slopes = None
    if component.random_slopes is not None:
        random_slopes = {
            str(site): _serialize_column_names(covariates)
            for site, covariates in component.random_slopes.items()
        }
    return {
        "type": "GLM",
        "covariates": _serialize_column_names(component.covariates),
        "prior_scale": component.prior_scale,
        "random_intercepts": _serialize_column_names(component.random_intercepts),
        "random_slopes": random_slopes,
        "intercept": _serialize_prior_argument(component.intercept, prior_indices),
        "probability": _serialize_prior_argument(component.probability, prior_indices),
        "coefficients": _serialize_prior_argument(component.coefficients, prior_indices),
        "dispersion": _serialize_prior_argument(component.dispersion, prior_indices),
        "site_sd": _serialize_prior_argument(component.site_sd, prior_indices),
    }


def _deserialize_component(component: JsonObject, priors: list[Prior]) -> Component:
    if component["type"] == "BART":
        return BART(
            covariates=component["covariates"],
            prior_scale=component["prior_scale"],
            n_trees=component["n_trees"],
            alpha=component["alpha"],
            beta=component["beta"],
            shared=component["shared"],
            engine=component["engine"],
        )
    return GLM(
        covariates=component["covariates"],
        prior_scale=component["prior_scale"],
        random_intercepts=component["random_intercepts"],
        random_slopes=component["random_slopes"],
        intercept=_deserialize_prior_argument(component["intercept"], priors),
        probability=_deserialize_prior_argument(component["probability"], priors),
        coefficients=_deserialize_prior_argument(component["coefficients"], priors),
        dispersion=_deserialize_prior_argument(component["dispersion"], priors),
        site_sd=_deserialize_prior_argument(component["site_sd"], priors),
    )


def _serialize_column_names(names: Any) -> list[str] | str | None:
    """Convert any collection to a list in the order that the model used: a set is sorted."""
    return names if isinstance(names, str | None) else normalize_names("covariates", names)


def _serialize_prior_argument(
    argument: Mapping[Any, Prior] | Prior | None, prior_indices: PriorIndices
) -> list[JsonObject] | int | None:
    if isinstance(argument, Mapping):
        return [
            {"key": key, "prior_index": prior_indices[prior]} for key, prior in argument.items()
        ]
    return None if argument is None else prior_indices[argument]


def _deserialize_prior_argument(
    argument: list[JsonObject] | int | None, priors: list[Prior]
) -> dict[Any, Prior] | Prior | None:
    if isinstance(argument, list):
        return {_to_hashable(entry["key"]): priors[entry["prior_index"]] for entry in argument}
    return None if argument is None else priors[argument]


def _to_hashable(value: Any) -> Any:
    """Restore a tuple, which JSON stores as a list."""
    return tuple(value) if isinstance(value, list) else value
