"""The encodings that formats 1 to 3 share.

Their JSON tags each object with a class name: `{"Term": {"dict": [[field, value], ...]}}`.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from pstrat.storage.schema import Arrays, JsonObject

_GLM_PRIOR_NAMES = ("intercept", "probability", "coefficients", "dispersion", "site_sd")


def remove_tags(value: Any) -> Any:
    """Convert tagged JSON to dicts and lists.

    An object becomes a dict of its fields, with its class name under "class". A prior becomes
    `{"class": "Prior", "label": ..., "quantiles": ...}`, where the quantiles are a list in
    format 1 and a row index in later formats.
    """
    if isinstance(value, list):
        return [remove_tags(item) for item in value]
    if not isinstance(value, dict):
        return value
    [(tag, body)] = value.items()
    if tag == "dict":
        return {tuple(key) if isinstance(key, list) else key: remove_tags(v) for key, v in body}
    if tag == "Prior":
        return {"class": tag, "label": body[0], "quantiles": body[1]}
    if tag == "Comparison":
        return body
    return {"class": tag} | remove_tags(body)


def is_prior(value: Any) -> bool:
    # A dict of priors may have the key "class", but its value is then a prior, not a string.
    return isinstance(value, dict) and value.get("class") == "Prior"


class MigratedPriors:
    """The distinct priors of a file, in order of first use.

    Parameters
    ----------
    stored_quantiles : ndarray of shape (prior_count, 897), optional
        The rows that the priors of formats 2 and 3 refer to by index.
    """

    def __init__(self, stored_quantiles: np.ndarray | None = None) -> None:
        self._stored_quantiles = stored_quantiles
        self._indices: dict[tuple[str, bytes], int] = {}

    def add_prior(self, prior: JsonObject) -> int:
        """Return the index of `prior`, and append it if it is new."""
        quantiles = prior["quantiles"]
        if self._stored_quantiles is not None:
            quantiles = self._stored_quantiles[quantiles]
        key = prior["label"], np.asarray(quantiles, np.float64).tobytes()
        return self._indices.setdefault(key, len(self._indices))

    @property
    def labels(self) -> list[str]:
        return [label for label, _ in self._indices]

    @property
    def quantiles(self) -> np.ndarray:
        return np.array([np.frombuffer(quantiles) for _, quantiles in self._indices])


def migrate_arguments(arguments: JsonObject, priors: MigratedPriors) -> JsonObject:
    """Convert untagged arguments. Those that format 1 lacks are null."""
    unchanged_names = (
        *("outcome", "treatment", "instrument", "intermediate", "covariates", "weights"),
        *("cluster", "blocks", "assignment_probability", "event", "levels", "missing"),
        *("family", "link", "principal_ignorability", "horizon", "missingness"),
    )
    strata = arguments["strata"]
    return {name: arguments.get(name) for name in unchanged_names} | {
        "strata": None if strata is None else [_migrate_stratum(stratum) for stratum in strata],
        "strata_model": _migrate_component(arguments["strata_model"], priors),
        "outcome_model": _migrate_component(arguments["outcome_model"], priors),
        "categories_as_groupings": arguments.get("wide", False),
    }


def _migrate_stratum(stratum: JsonObject) -> JsonObject:
    uptake = stratum.get("uptake")
    if uptake is not None:
        uptake = [{"arm": arm, "treatment": treatment} for arm, treatment in uptake.items()]
    return {"name": stratum["name"], "exclusion": stratum["exclusion"], "uptake": uptake}


def _migrate_component(component: JsonObject, priors: MigratedPriors) -> JsonObject:
    migrated = {
        "type": component["class"],
        "covariates": component["covariates"],
        "prior_scale": component["prior_scale"],
    }
    if component["class"] == "BART":
        names = ("n_trees", "alpha", "beta", "shared", "engine")
        return migrated | {name: component[name] for name in names}
    migrated["random_intercepts"] = component["random_intercepts"]
    migrated["random_slopes"] = component.get("random_slopes")
    return migrated | {
        name: _migrate_prior_argument(component[name], priors) for name in _GLM_PRIOR_NAMES
    }


def _migrate_prior_argument(argument: Any, priors: MigratedPriors) -> list[JsonObject] | int | None:
    if argument is None:
        return None
    if is_prior(argument):
        return priors.add_prior(argument)
    return [{"key": key, "prior_index": priors.add_prior(prior)} for key, prior in argument.items()]


def migrate_features(features: list[JsonObject]) -> list[JsonObject]:
    return [
        {
            "column_index": feature["source"],
            "center": feature["centre"],
            "scale": feature["unit"],
            "lower_limit": None if math.isinf(feature["low"]) else feature["low"],
            "upper_limit": None if math.isinf(feature["high"]) else feature["high"],
            "cut_points": feature["cuts"],
        }
        for feature in features
    ]


def migrate_forest_arrays(arrays: Arrays, old_prefix: str, prefix: str) -> Arrays:
    return {
        f"{prefix}_feature_index": arrays[f"{old_prefix}_column"],
        f"{prefix}_value": arrays[f"{old_prefix}_step"],
        f"{prefix}_node_index": arrays[f"{old_prefix}_node"],
        f"{prefix}_cut_index": arrays[f"{old_prefix}_cut"],
        f"{prefix}_record_counts": arrays[f"{old_prefix}_counts"],
    }


def migrate_study(
    table: pd.DataFrame, arguments: JsonObject, *, has_dose: bool
) -> tuple[JsonObject, Arrays]:
    """Compute the study's arrays by the coding rules of formats 1 to 3.

    In `table`, binary columns are already 0 and 1, and a Categorical has the order of its codes.
    """
    outcome = _convert_to_numbers(table[arguments["outcome"]])
    arrays = {"study_outcome": outcome, "study_weights": np.ones(len(table))}
    for role in ("treatment", "instrument", "intermediate", "cluster"):
        if (names := arguments[role]) is not None:
            arrays[f"study_{role}"] = _factorize_rows(table, names)
    if has_dose:
        arrays["study_treatment"] = _convert_to_numbers(table[arguments["treatment"]])
    if arguments["event"] is not None:
        arrays["study_event"] = table[arguments["event"]].fillna(1).to_numpy(np.intp)
    if arguments["weights"] is not None:
        weights = table[arguments["weights"]].to_numpy(np.float64)
        weights = weights / weights.max()
        arrays["study_weights"] = weights / weights.mean()
    if (probability := arguments["assignment_probability"]) is not None:
        values = table[probability] if isinstance(probability, str) else probability
        arrays["study_assignment_probability"] = np.full(len(table), values, np.float64)
    is_binary = arguments["event"] is None and np.isin(outcome[~np.isnan(outcome)], (0, 1)).all()
    return {"binary_outcome": bool(is_binary), "notes": []}, arrays


def _convert_to_numbers(column: pd.Series) -> np.ndarray:
    """Use the values of ordered labels if all are numeric, and otherwise their codes."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column.to_numpy(np.float64, copy=True)
    values = np.asarray(pd.to_numeric(column.cat.categories, errors="coerce"), np.float64)
    if np.isnan(values).any():
        values = np.arange(len(values), dtype=np.float64)
    return np.append(values, np.nan)[column.cat.codes]


def _factorize_rows(table: pd.DataFrame, names: list[str] | str) -> np.ndarray:
    """Number the distinct combinations of the columns `names` in sorted order."""
    codes = np.zeros(len(table), np.intp)
    for name in [names] if isinstance(names, str) else names:
        column_codes, values = pd.factorize(table[name], sort=True)
        codes = pd.factorize(codes * len(values) + column_codes, sort=True)[0]
    return codes
