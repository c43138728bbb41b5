"""Migration from format 4 to format 5, which adds arguments of `ps.Model`."""

from dataclasses import replace

from pstrat.storage.schema import JsonObject, StoredFit

#: The value of each added argument that describes what pstrat 0.4 did.
_ADDED_ARGUMENTS: JsonObject = {"cause": None, "auxiliary": []}


def migrate_format_4(stored: StoredFit) -> StoredFit:
    arguments = stored.metadata["arguments"] | _ADDED_ARGUMENTS
    design = stored.metadata["design"] | {"has_varying_direction": False}
    arguments["monotonicity"] = _infer_monotonicity(arguments, design)
    return replace(stored, metadata=stored.metadata | {"arguments": arguments, "design": design})


def _infer_monotonicity(arguments: JsonObject, design: JsonObject) -> str:
    """Return the one direction that pstrat 0.4 took from the data, so that a refit keeps it."""
    if arguments["intermediate"] is None or arguments["strata"] is not None:
        return "conditional"
    names = [stratum["name"] for stratum in design["strata"]]
    return "decreasing" if "if_control" in names else "increasing"
