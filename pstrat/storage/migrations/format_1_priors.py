"""The families and priors of pstrat 0.1, which format 1 implied and did not store.

A prior is a dict with a "label" and its "quantiles" at `_GRID`.
"""

from typing import Any

import numpy as np
from scipy.special import logit, ndtr, ndtri

from pstrat.storage.migrations.legacy import is_prior
from pstrat.storage.schema import JsonObject

_GRID = np.linspace(-7, 7, 897)
_LINKS = {
    "bernoulli": "logit",
    "mean": "identity",
    "gaussian": "identity",
    "lognormal": "mean of log",
    "gamma": "log",
    "inverse_gaussian": "log",
    "poisson": "log",
    "negative_binomial": "log",
    "weibull": "log hazard",
}
LOG_ODDS_FAMILY: JsonObject = {
    "name": "bernoulli",
    "link": "logit",
    "offset": 0.0,
    "scale": 1.0,
    "baseline_predictor": 0.0,
    "baseline_shape": 1.0,
    "horizon": None,
    "noise_floor": None,
}


def build_family(name: str, outcome: np.ndarray, horizon: float | None) -> JsonObject:
    """Compute the standardization of the family `name` from the observed outcomes."""
    values = np.sort(outcome[~np.isnan(outcome)])
    family = LOG_ODDS_FAMILY | {"name": name, "link": _LINKS[name], "horizon": horizon}
    if name == "bernoulli":
        return family | {"baseline_predictor": float(logit(values.mean()))}
    if name in ("poisson", "negative_binomial"):
        return family | {"baseline_predictor": float(np.log(values.mean())), "baseline_shape": 2.0}
    if name in ("gamma", "inverse_gaussian"):
        shape = _round_shape(1 / np.var(values / values.mean())) + 0.01
        return family | {"offset": float(np.log(values.mean())), "baseline_shape": shape}
    if name in ("lognormal", "weibull"):
        values = np.log(values)
    family["offset"] = float(values.mean())
    if name == "weibull":
        shape = _round_shape(np.pi / np.sqrt(6) / values.std())
        return family | {"baseline_predictor": -0.6, "baseline_shape": shape}
    return family | {
        "scale": float(values.std()),
        "baseline_shape": 0.8,
        "noise_floor": 0.0 if name == "mean" else None,
    }


def _round_shape(shape: float) -> float:
    return float(np.round(shape * 2.0**20) / 2.0**20)


def get_shape_scale(family: JsonObject) -> float:
    """Return the factor that converts the standardized shape to the outcome's units."""
    if family["name"] == "inverse_gaussian":
        return float(np.exp(family["offset"]))
    return family["scale"]


def build_log_shape_prior(family: JsonObject) -> JsonObject:
    shape, sd = family["baseline_shape"], 0.6 if family["name"] == "weibull" else 1.0
    lower_bound = 0.0 if family["name"] == "mean" else 0.005
    return {
        "label": f"LogNormal(log {shape * get_shape_scale(family):.3g}, {sd:g})",
        "quantiles": np.log(shape * (lower_bound + np.exp(sd * _GRID))),
    }


def build_normal_prior(mean: float, sd: float) -> JsonObject:
    return {"label": f"Normal({mean:.3g}, {sd:.3g})", "quantiles": mean + sd * _GRID}


def build_half_normal_prior() -> JsonObject:
    return {"label": "HalfNormal(1)", "quantiles": -ndtri(ndtr(-_GRID) / 2)}


def build_log_half_t_prior(scale: float, upper_bound: float) -> JsonObject:
    """Tabulate log(x), where x is a truncated half-t with 3 degrees of freedom."""
    logs = np.linspace(-32, np.log(upper_bound / scale), 20_001)
    density = np.exp(logs - 2 * np.log1p(np.exp(2 * logs) / 3))
    cumulative = np.cumsum(np.append(0, density[1:] + density[:-1]))
    return {
        "label": f"HalfStudentT(3, {scale:.3g}) up to {upper_bound:.3g}",
        "quantiles": np.log(scale) + np.interp(ndtr(_GRID), cumulative / cumulative[-1], logs),
    }


def select_prior(argument: Any, *keys: Any) -> JsonObject | None:
    """Return `argument` if it is one prior, and otherwise its entry for the first matching key."""
    if argument is None or is_prior(argument):
        return argument
    return next((argument[key] for key in keys if key in argument), None)


def standardize_prior(prior: JsonObject, scale: float, offset: float = 0.0) -> JsonObject:
    return prior | {"quantiles": (np.asarray(prior["quantiles"]) - offset) / scale}


def apply_log(prior: JsonObject) -> JsonObject:
    return prior | {"quantiles": np.log(np.maximum(prior["quantiles"], 1e-12))}


def apply_logit(prior: JsonObject) -> JsonObject:
    quantiles = logit(np.clip(prior["quantiles"], 1e-14, 1 - 1e-14))
    return {"label": f"logit of {prior['label']}", "quantiles": quantiles}


def widen_prior(prior: JsonObject, factor: float) -> JsonObject:
    if factor == 1:
        return prior
    median = prior["quantiles"][len(_GRID) // 2]
    return {
        "label": f"{prior['label']} widened {factor:g} times",
        "quantiles": median + factor * (prior["quantiles"] - median),
    }
