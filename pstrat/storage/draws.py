"""Serialization of the posterior draws and of the fitted propensity models."""

import numpy as np

from pstrat.kernels.records import RECORD
from pstrat.sampling.draws import Draws, ForestDraws
from pstrat.sampling.propensity import PropensityModel
from pstrat.sampling.regression import BARTRegression
from pstrat.storage.layout import (
    deserialize_family,
    deserialize_features,
    serialize_family,
    serialize_features,
)
from pstrat.storage.schema import Arrays, JsonObject

#: The field of a forest record for each stored array. Fields are matched by order, not by name.
_RECORD_FIELDS = dict(
    zip(("feature_index", "value", "node_index", "cut_index"), RECORD.names or (), strict=True)
)


def serialize_draws(draws: Draws) -> tuple[JsonObject, Arrays]:
    arrays = {
        "coefficients": draws.coefficients,
        "random_effect_log_sds": draws.log_sds,
        "random_effects": draws.effects,
        "forest_scales": draws.scales,
        "acceptance_probabilities": draws.acceptance,
        **_serialize_forests("forest", draws.forests),
        **{f"tabulated_forest_{index}": values for index, values in draws.tabulated.items()},
    }
    return {"tabulated_term_indices": list(draws.tabulated)}, arrays


def deserialize_draws(metadata: JsonObject, arrays: Arrays, feature_count: int) -> Draws:
    return Draws(
        coefficients=arrays["coefficients"],
        log_sds=arrays["random_effect_log_sds"],
        effects=arrays["random_effects"],
        scales=arrays["forest_scales"],
        acceptance=arrays["acceptance_probabilities"],
        forests=_deserialize_forests("forest", arrays, feature_count),
        tabulated={
            index: arrays[f"tabulated_forest_{index}"]
            for index in metadata["tabulated_term_indices"]
        },
    )


def serialize_propensity(propensity: PropensityModel) -> tuple[list[JsonObject], Arrays]:
    models: list[JsonObject] = []
    arrays: Arrays = {}
    for index, regression in enumerate(propensity.regressions):
        models.append(
            {
                "features": serialize_features(regression.features),
                "family": serialize_family(regression.family),
            }
        )
        arrays |= _serialize_forests(f"propensity_{index}", regression.forest)
    return models, arrays


def deserialize_propensity(models: list[JsonObject], arrays: Arrays) -> PropensityModel:
    return PropensityModel(
        regressions=tuple(
            BARTRegression(
                features=deserialize_features(model["features"]),
                forest=_deserialize_forests(f"propensity_{index}", arrays, len(model["features"])),
                family=deserialize_family(model["family"]),
            )
            for index, model in enumerate(models)
        )
    )


def _serialize_forests(prefix: str, forests: ForestDraws) -> Arrays:
    arrays = {f"{prefix}_{name}": forests.records[field] for name, field in _RECORD_FIELDS.items()}
    return arrays | {f"{prefix}_record_counts": forests.counts}


def _deserialize_forests(prefix: str, arrays: Arrays, feature_count: int) -> ForestDraws:
    counts = np.ascontiguousarray(arrays[f"{prefix}_record_counts"], np.int64)
    feature_indices = arrays[f"{prefix}_feature_index"]
    # The compiled kernels do not check their indices. Python integers cannot overflow in the sum.
    in_range = ((feature_indices >= 0) & (feature_indices <= feature_count)).all()
    if not in_range or (counts < 0).any() or sum(counts.ravel().tolist()) != len(feature_indices):
        raise ValueError(f"its {prefix} arrays are inconsistent")
    records = np.empty(len(feature_indices), RECORD)
    for name, field in _RECORD_FIELDS.items():
        records[field] = arrays[f"{prefix}_{name}"]
    return ForestDraws(records=records, counts=counts)
