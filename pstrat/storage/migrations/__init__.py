"""Conversion of each earlier format to the current schema.

A migration maps data to data. It imports nothing from the rest of pstrat, and its constants and
rules are those of the version that wrote the file: they do not follow later changes to the model.
"""

from dataclasses import replace

import numpy as np
import xarray as xr

from pstrat.storage.migrations.format_1 import CovariateEncoder, EncodedCovariates, migrate_format_1
from pstrat.storage.migrations.format_4 import migrate_format_4
from pstrat.storage.migrations.format_5 import migrate_format_5
from pstrat.storage.migrations.formats_2_and_3 import migrate_format_2_or_3
from pstrat.storage.schema import FORMAT_VERSION, VERSION_ATTRIBUTE, StoredFit, parse_datatree

__all__ = ["EncodedCovariates", "migrate_datatree"]

_SUMMARY_VARIABLES = (
    *("late", "itt", "first_stage", "stratum_effect", "effect_share", "stratum_share"),
    *("treated_mean", "control_mean", "outcome_mean"),
)


def migrate_datatree(tree: xr.DataTree, encode_covariates: CovariateEncoder) -> StoredFit:
    """Return the content of a file of any format version in the current schema.

    Only format 1 calls `encode_covariates`: it did not store the names of its encoded columns.
    """
    version = tree.attrs.get(VERSION_ATTRIBUTE)
    if version is None:
        raise ValueError("Fit.save did not write it")
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer pstrat")
    if version == 1:
        stored = _add_summary(migrate_format_1(parse_datatree(tree, "about"), encode_covariates))
    elif version in (2, 3):
        stored = _add_summary(migrate_format_2_or_3(parse_datatree(tree, "about")))
    else:
        stored = parse_datatree(tree)
    if version <= 4:
        stored = migrate_format_4(stored)
    return migrate_format_5(stored) if version <= 5 else stored


def _add_summary(stored: StoredFit) -> StoredFit:
    """Copy the summary's draws, which formats 1 to 3 kept only in the ArviZ group `posterior`."""
    posterior, arrays = stored.idata["posterior"].to_dataset(), {}
    names = [name for name in _SUMMARY_VARIABLES if name in posterior]
    for name in names:
        model_name = f"{name}_mixed" if f"{name}_mixed" in posterior else name
        for prefix, values in (
            ("reported", posterior[name].values),
            ("model", posterior[model_name].values),
        ):
            arrays[f"{prefix}_{name}"] = values.reshape(-1, *values.shape[2:])
    statistics = stored.idata["sample_stats"].to_dataset()
    failures = {
        "unconverged_variables": [],
        "divergence_count": int(np.sum(statistics.get("diverging", 0))),
        "max_depth_count": int(np.sum(statistics.get("reached_max_treedepth", 0))),
        "low_bfmi_chain_count": 0,
        "stopping_reason": "unknown",
    }
    summary = {"variables": names, "interrupted": bool(posterior.attrs["interrupted"])}
    if failures["divergence_count"] or failures["max_depth_count"]:
        summary["failures"] = failures
    return replace(
        stored, metadata=stored.metadata | {"summary": summary}, arrays=stored.arrays | arrays
    )
