"""Serialization of the study.

The responses, weights and clusters are stored as the arrays that the model was fitted to. Loading
never calls `prepare`, so stricter validation or another coding rule cannot affect a saved fit.
"""

from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.encoder import DesignMatrixEncoder
from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study, build_grouping
from pstrat.data.terms import normalize_covariates, parse_terms
from pstrat.model.components import Component
from pstrat.model.inputs import list_extra_covariates
from pstrat.storage.migrations import EncodedCovariates
from pstrat.storage.schema import Arrays, JsonObject, StoredFit


def serialize_study(study: Study) -> tuple[JsonObject, Arrays]:
    arrays = {
        "study_outcome": study.outcome,
        "study_treatment": study.treatment,
        "study_instrument": study.instrument,
        "study_intermediate": study.intermediate,
        "study_event": study.event,
        "study_weights": study.weights,
        "study_cluster": study.cluster,
        "study_assignment_probability": study.assignment_probability,
    }
    metadata = {"binary_outcome": study.binary_outcome, "notes": list(study.notes)}
    return metadata, {name: values for name, values in arrays.items() if values is not None}


def deserialize_study(
    stored: StoredFit, roles: dict[str, Any], components: tuple[Component, ...]
) -> Study:
    table, arrays = stored.table, stored.arrays
    for name, values in arrays.items():
        if name.startswith("study_") and values.shape != (len(table),):
            raise ValueError(
                f"{name} has shape {values.shape}, but its table has {len(table)} rows"
            )
    columns = _extract_columns(table, roles["levels"])
    encoder = DesignMatrixEncoder(parse_terms(roles["covariates"]), columns)
    groupings = encoder.build_groupings(columns)
    if block_columns := get_role_columns(roles, "blocks"):
        blocks = build_grouping(table, block_columns)
        groupings = (*(other for other in groupings if other.name != blocks.name), blocks)
    extra = [
        normalize_covariates(covariates, list(table))
        for covariates in list_extra_covariates(components)
    ]
    return Study(
        outcome=arrays["study_outcome"],
        binary_outcome=stored.metadata["study"]["binary_outcome"],
        treatment=arrays["study_treatment"],
        instrument=arrays.get("study_instrument"),
        intermediate=arrays.get("study_intermediate"),
        event=arrays.get("study_event"),
        covariates=encoder.encode(columns, len(table)),
        groupings=groupings,
        encoder=encoder,
        weights=arrays["study_weights"],
        cluster=arrays.get("study_cluster"),
        assignment_probability=arrays.get("study_assignment_probability"),
        table=table,
        index=stored.index,
        roles=roles | {"extra": extra},
        notes=tuple(stored.metadata["study"]["notes"]),
    )


def encode_indicator_columns(
    table: pd.DataFrame, levels: dict[str, list[str]], covariates: list[str] | str
) -> EncodedCovariates:
    """Encode `covariates` with an indicator for every level of a category, as format 1 did."""
    columns = _extract_columns(table, levels)
    encoder = DesignMatrixEncoder(
        parse_terms(normalize_covariates(covariates, list(table))), columns, wide=False
    )
    return EncodedCovariates(
        names=encoder.names, sources=encoder.term_names, values=encoder.encode(columns, len(table))
    )


def _extract_columns(table: pd.DataFrame, levels: dict[str, list[str]]) -> dict[str, Any]:
    """Return each column as an array, or as a Categorical if `levels` lists its levels."""
    return {
        name: pd.Categorical(table[name], levels[name], ordered=False)
        if name in levels
        else np.asarray(table[name])
        for name in table
    }
