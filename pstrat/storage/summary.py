"""Serialization of the summary's draws."""

import numpy as np

from pstrat.estimands.summary import FitSummary, Provenance, SamplerFailures
from pstrat.sampling.convergence import ConvergenceDiagnostics
from pstrat.storage.schema import Arrays, JsonObject


def serialize_summary(summary: FitSummary) -> tuple[JsonObject, Arrays]:
    metadata: JsonObject = {
        "variables": list(summary.reported),
        "interrupted": summary.is_interrupted,
    }
    if summary.failures != SamplerFailures():
        metadata["failures"] = _serialize_failures(summary.failures)
    if summary.provenance is not None:
        metadata["provenance"] = summary.provenance._asdict()
    arrays = {f"reported_{name}": draws for name, draws in summary.reported.items()}
    return metadata, arrays | {f"model_{name}": draws for name, draws in summary.model.items()}


def deserialize_summary(metadata: JsonObject, arrays: Arrays) -> FitSummary:
    names = metadata["variables"]
    return FitSummary(
        reported={name: np.array(arrays[f"reported_{name}"]) for name in names},
        model={name: np.array(arrays[f"model_{name}"]) for name in names},
        is_interrupted=metadata["interrupted"],
        failures=_deserialize_failures(metadata.get("failures")),
        provenance=Provenance(**metadata["provenance"]) if "provenance" in metadata else None,
    )


def _serialize_failures(failures: SamplerFailures) -> JsonObject:
    def serialize_number(value: float) -> float | None:
        return value if np.isfinite(value) else None

    return {
        "unconverged_variables": [
            {"name": name, "ess": serialize_number(d.ess), "r_hat": serialize_number(d.r_hat)}
            for name, d in failures.unconverged_variables.items()
        ],
        "divergence_count": failures.divergence_count,
        "max_depth_count": failures.max_depth_count,
        "low_bfmi_chain_count": failures.low_bfmi_chain_count,
        "stopping_reason": failures.stopping_reason,
    }


def _deserialize_failures(failures: JsonObject | None) -> SamplerFailures:
    if failures is None:
        return SamplerFailures()
    return SamplerFailures(
        unconverged_variables={
            entry["name"]: ConvergenceDiagnostics(
                ess=entry["ess"] or np.nan, r_hat=entry["r_hat"] or np.nan
            )
            for entry in failures["unconverged_variables"]
        },
        divergence_count=failures["divergence_count"],
        max_depth_count=failures["max_depth_count"],
        low_bfmi_chain_count=failures["low_bfmi_chain_count"],
        stopping_reason=failures["stopping_reason"],
    )
