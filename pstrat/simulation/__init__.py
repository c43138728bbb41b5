"""Simulation studies: designs with a known LATE, estimators, and a runner that compares them."""

from importlib import import_module
from typing import Any

_EXPORT_MODULES = {
    "DESIGNS": "designs",
    "DEATHS": "designs",
    "HELD_OUT": "designs",
    "TUNING": "designs",
    "simulate": "designs",
    "Sample": "sample",
    "ESTIMATORS": "estimators",
    "run": "runner",
    "Results": "results",
}

__all__ = [*_EXPORT_MODULES, "theory"]


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module(f"{__name__}.{name}")
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(
        f"{__name__} has no attribute {name!r}. Expected one of: {', '.join(__all__)}."
    )


def __dir__() -> list[str]:
    return __all__
