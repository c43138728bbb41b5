"""Bayesian principal stratification. Names load on first use, so the import is quick."""

from importlib import import_module
from typing import Any

__version__ = "0.6.0"

_MODULE_BY_NAME = {
    "BART": "model.components",
    "GLM": "model.components",
    "Stratum": "designs.strata",
    "Model": "analysis.model",
    "Fit": "analysis.fit",
    "load": "analysis.model",
    "Policy": "analysis.policy",
    "load_policy": "analysis.policy",
    "results_table": "analysis.results_table",
    "tabulate_iv": "analysis.iv_table",
    "Estimate": "results.estimate",
    "Table": "results.table",
    "late_draws": "estimands.late",
    "compare": "report.comparison",
    "wald": "comparators.linear",
    "itt": "comparators.linear",
    "tsls": "comparators.tsls",
    "estimate_iv": "comparators.tsls",
    "kappa": "comparators.kappa",
    "dml": "comparators.doubly_robust",
    "aipw": "comparators.doubly_robust",
    "ipw": "comparators.doubly_robust",
    "outcome_regression": "comparators.doubly_robust",
    "Forest": "comparators.learners",
    "principal_score": "comparators.principal",
    "bounds": "comparators.bounds",
    "Bounds": "results.bounds",
    "balance": "comparators.balance",
    "sample_size": "comparators.power",
    "power": "comparators.power",
    "detectable_effect": "comparators.power",
}
_SUBPACKAGES = ("datasets", "simulation")

__all__ = [*_MODULE_BY_NAME, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"pstrat has no name {name!r}. It has: {', '.join(__all__)}.")


def __dir__() -> list[str]:
    return __all__
