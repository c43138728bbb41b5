"""The design and the terms of pstrat 0.1, which format 1 implied and did not store."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pstrat.storage.migrations import format_1_priors as defaults
from pstrat.storage.migrations.legacy import MigratedPriors
from pstrat.storage.schema import JsonObject

_UPTAKE = {"never_taker": [0, 0], "complier": [0, 1], "always_taker": [1, 1], "defier": [1, 0]}
#: By the role of a BART term: the prior scales of its trees and of its slopes, in log odds.
_FOREST_SCALES = {
    "strata": (1.0, 0.5),
    "baseline": (1.0, 0.5),
    "effect": (0.5, 0.3),
    "deviation": (0.3, 0.3),
}
_INTERCEPT_SD = 2.0
_LOGIT_SCALE = 1.7
#: The cells of the "mean" family's sigmas, in the order of the parameter vector.
CELL_LABELS = ("z1_w0", "z0_w0", "z1_w1", "z0_w1")


class FeatureColumn(NamedTuple):
    """A feature that a component reads. `source` is its table column or formula term."""

    feature_index: int
    name: str
    source: str
    scale: float


@dataclass(frozen=True)
class ComponentInputs:
    """A component's untagged arguments, and the features and sites that it reads.

    Attributes
    ----------
    has_propensity : bool
        Whether the last of `columns` is the log odds of the instrument.
    sites : tuple of int, or None
        The grouping index and the level count of the random intercepts.
    """

    arguments: JsonObject
    columns: list[FeatureColumn]
    has_propensity: bool
    sites: tuple[int, int] | None


def build_design(listed_strata: list[JsonObject]) -> JsonObject:
    exclusion = {stratum["name"]: stratum["exclusion"] for stratum in listed_strata}
    strata: list[JsonObject] = []
    contrasts: list[JsonObject] = []
    for index, name in enumerate(name for name in _UPTAKE if name in exclusion):
        uptake = _UPTAKE[name]
        if uptake[0] != uptake[1]:
            labels = [f"{name}_{'treated' if treated else 'control'}" for treated in uptake]
        else:
            labels = [name if exclusion[name] else f"{name}_z{arm}" for arm in (0, 1)]
        strata.append({"name": name, "uptake": uptake, "mean_labels": labels})
        if labels[0] != labels[1]:
            arm = int(name != "defier")
            comparison = {"stratum_index": index, "treated_arm": arm, "control_arm": 1 - arm}
            contrasts.append({"name": name, "comparisons": [comparison], "arm_pair_count": 1})
    return {
        "kind": "compliance",
        "strata": strata,
        "contrasts": sorted(contrasts, key=lambda contrast: contrast["name"] != "complier"),
        "identified_by_design": all(exclusion.values()) and "defier" not in exclusion,
    }


def build_layout(
    strata: list[JsonObject],
    families: dict[str, JsonObject],
    strata_inputs: ComponentInputs,
    outcome_inputs: ComponentInputs,
    priors: MigratedPriors,
) -> JsonObject:
    """List the terms in the order of the parameter vector. `families` is by submodel."""
    terms = _build_terms("strata", defaults.LOG_ODDS_FAMILY, strata, strata_inputs, priors)
    for submodel, family in families.items():
        terms += _build_terms(submodel, family, strata, outcome_inputs, priors)
    terms += _build_shape_terms(families["outcome"], strata, outcome_inputs.arguments, priors)
    return {
        "responses": [{"submodel": name, "family": family} for name, family in families.items()],
        "terms": terms,
        "dose_centered": False,
    }


def _list_mean_labels(strata: list[JsonObject], *, treated_only: bool = False) -> list[str]:
    labels = (
        label
        for stratum in strata
        for label, treated in zip(stratum["mean_labels"], stratum["uptake"], strict=True)
        if treated or not treated_only
    )
    return list(dict.fromkeys(labels))


def _build_terms(
    submodel: str,
    family: JsonObject,
    strata: list[JsonObject],
    inputs: ComponentInputs,
    priors: MigratedPriors,
) -> list[JsonObject]:
    is_strata = submodel == "strata"
    names = [stratum["name"] for stratum in strata[1:]] if is_strata else _list_mean_labels(strata)
    if inputs.arguments["class"] == "GLM":
        return [_build_glm_term(submodel, name, family, inputs, priors) for name in names]
    parts = [(name, "strata" if is_strata else "baseline", [name]) for name in names]
    if inputs.arguments["shared"] and not is_strata:
        parts = _list_shared_parts(strata)
    return [
        _build_term(name, submodel, predictors) | _build_bart_fields(role, family, inputs, priors)
        for name, role, predictors in parts
    ]


def _list_shared_parts(strata: list[JsonObject]) -> list[tuple[str, str, list[str]]]:
    """List each term's name, role and predictors, for means that share a baseline and an effect."""
    parts = [
        ("baseline", "baseline", _list_mean_labels(strata)),
        ("effect", "effect", _list_mean_labels(strata, treated_only=True)),
    ]
    for stratum in strata:
        name, labels = stratum["name"], stratum["mean_labels"]
        labels = list(dict.fromkeys(labels if name == "defier" else labels[::-1]))
        if name != "complier":
            parts.append((f"{name}_deviation", "deviation", labels))
            if len(labels) == 2:
                parts.append((f"{name}_effect", "effect", labels[:1]))
    return parts


def _build_term(name: str, submodel: str, predictors: list[str]) -> JsonObject:
    return {
        "name": name,
        "submodel": submodel,
        "component": "GLM",
        "predictors": predictors,
        "coefficients": [],
        "random_effects": [],
        "forest": None,
    }


def _build_coefficient(
    label: str, prior_index: int, feature_index: int, scale: float, offset: float = 0.0
) -> JsonObject:
    return {
        "label": label,
        "prior_index": prior_index,
        "feature_index": feature_index,
        "scale": scale,
        "offset": offset,
    }


def _get_intercept_offset(family: JsonObject) -> float:
    return 0.0 if family["name"] == "weibull" else family["offset"]


def _build_bart_fields(
    role: str, family: JsonObject, inputs: ComponentInputs, priors: MigratedPriors
) -> JsonObject:
    bart, columns, scale = inputs.arguments, inputs.columns, family["scale"]
    is_logit, is_baseline = family["link"] == "logit", role == "baseline"
    prior_scale = bart["prior_scale"] / (1 if is_logit else _LOGIT_SCALE)
    mean = family["baseline_predictor"] if is_baseline else 0.0
    offset = _get_intercept_offset(family) if is_baseline else 0.0
    prior = defaults.build_normal_prior(mean, bart["prior_scale"] * _INTERCEPT_SD)
    coefficients = [_build_coefficient("Intercept", priors.add_prior(prior), 0, scale, offset)]
    if bart["shared"] and is_baseline and inputs.has_propensity and len(columns) > 2:
        prior_index = priors.add_prior(defaults.build_normal_prior(0, prior_scale))
        coefficients.append(
            _build_coefficient(columns[-1].name, prior_index, columns[-1].feature_index, scale)
        )
    if not columns:
        return {"component": "BART", "coefficients": coefficients}

    tree_scale, slope_scale = (prior_scale * factor for factor in _FOREST_SCALES[role])
    forest = {
        "engine": bart["engine"],
        "tree_count": bart["n_trees"],
        "feature_indices": [column.feature_index for column in columns],
        "alpha": bart["alpha"],
        "beta": bart["beta"],
        "split_concentration": 1e9,
        "scale": tree_scale if bart["shared"] else prior_scale * 1.5 * _LOGIT_SCALE,
        "log_scale_prior_index": None,
        "slope_scale": 0.0,
        "slope_exclusion_odds": 1.0,
        "slope_scale_ratio": 0.0,
        "basis_function_count": 0,
        "sigmoid_probability": 0.0,
        "delayed_warmup": False,
    }
    if bart["shared"] and bart["engine"] == "numba":
        upper_bound = bart["prior_scale"] * (10.0 if is_logit else 1.0)
        scale_prior = defaults.build_log_half_t_prior(tree_scale, upper_bound)
        forest |= {
            "split_concentration": float(4 * np.sqrt(len(columns))),
            "log_scale_prior_index": priors.add_prior(scale_prior),
            "slope_scale": slope_scale,
            "slope_exclusion_odds": max(1.0, 0.15 * len(columns)),
            "delayed_warmup": role == "deviation",
        }
    return {"component": "BART", "coefficients": coefficients, "forest": forest}


def _build_glm_term(
    submodel: str, name: str, family: JsonObject, inputs: ComponentInputs, priors: MigratedPriors
) -> JsonObject:
    # The user's priors describe the outcome, not whether it was recorded.
    user_priors = {} if submodel == "recorded" else inputs.arguments
    term, scale = _build_term(name, submodel, [name]), family["scale"]

    def add_coefficient(
        label: str,
        feature_index: int,
        user_prior: JsonObject | None,
        default_prior: JsonObject,
        scale: float,
        offset: float = 0.0,
    ) -> None:
        prior = (
            defaults.standardize_prior(user_prior, scale, offset) if user_prior else default_prior
        )
        prior_index = priors.add_prior(defaults.widen_prior(prior, inputs.arguments["prior_scale"]))
        term["coefficients"].append(
            _build_coefficient(label, prior_index, feature_index, scale, offset)
        )

    user_prior = defaults.select_prior(user_priors.get("intercept"), name)
    if probability := defaults.select_prior(user_priors.get("probability"), name):
        user_prior = defaults.apply_logit(probability)
    default_prior = defaults.build_normal_prior(family["baseline_predictor"], _INTERCEPT_SD)
    add_coefficient("Intercept", 0, user_prior, default_prior, scale, _get_intercept_offset(family))

    predictor_sd = 2.5 if family["link"] in ("logit", "identity") else 1.0
    source_count = max(len({column.source for column in inputs.columns}), 1)
    default_prior = defaults.build_normal_prior(0, predictor_sd / np.sqrt(source_count))
    for feature_index, label, source, feature_scale in inputs.columns:
        keys = (name, label), (name, source), label, source
        user_prior = defaults.select_prior(user_priors.get("coefficients"), *keys)
        add_coefficient(label, feature_index, user_prior, default_prior, scale / feature_scale)

    if inputs.sites is not None:
        sd_prior = defaults.build_half_normal_prior()
        if user_prior := defaults.select_prior(user_priors.get("site_sd"), name):
            sd_prior = defaults.standardize_prior(user_prior, scale)
        term["random_effects"].append(
            {
                "name": "site",
                "grouping_index": inputs.sites[0],
                "level_count": inputs.sites[1],
                "log_sd_prior_index": priors.add_prior(defaults.apply_log(sd_prior)),
                "feature_index": 0,
                "scale": scale,
            }
        )
    return term


def _build_shape_terms(
    family: JsonObject, strata: list[JsonObject], component: JsonObject, priors: MigratedPriors
) -> list[JsonObject]:
    """Build a log shape for each mean or, in the "mean" family, a log sigma for each cell."""
    if family["name"] in ("bernoulli", "poisson"):
        return []
    labels = _list_mean_labels(strata)
    if family["name"] == "mean":
        cells = {f"z{arm}_w{stratum['uptake'][arm]}" for stratum in strata for arm in (0, 1)}
        labels = [label for label in CELL_LABELS if label in cells]
    terms, scale = [], defaults.get_shape_scale(family)
    for label in labels:
        prior = defaults.build_log_shape_prior(family)
        if user_prior := defaults.select_prior(component.get("dispersion"), label):
            prior = defaults.apply_log(defaults.standardize_prior(user_prior, scale))
        coefficients = [_build_coefficient(label, priors.add_prior(prior), 0, scale)]
        terms.append(_build_term(label, "outcome_shape", [label]) | {"coefficients": coefficients})
    return terms
