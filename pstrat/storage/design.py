"""Serialization of the study design: its kind, its strata and its contrasts."""

from pstrat.designs.base import StudyDesign
from pstrat.designs.contrasts import Comparison, Contrast
from pstrat.designs.selection import DESIGN_CLASSES
from pstrat.designs.strata import Strata
from pstrat.storage.schema import JsonObject


def serialize_design(design: StudyDesign) -> JsonObject:
    strata = design.strata
    return {
        "kind": design.schema_name,
        "strata": [
            {"name": name, "uptake": list(uptake), "mean_labels": list(mean_labels)}
            for name, uptake, mean_labels in zip(
                strata.names, strata.uptake, strata.mean_labels, strict=True
            )
        ],
        "contrasts": [
            {
                "name": contrast.name,
                "comparisons": [
                    {
                        "stratum_index": comparison.stratum,
                        "treated_arm": comparison.treated_arm,
                        "control_arm": comparison.control_arm,
                    }
                    for comparison in contrast.comparisons
                ],
                "arm_pair_count": contrast.arm_pair_count,
            }
            for contrast in design.contrasts
        ],
        "has_varying_direction": strata.has_varying_direction,
        "identified_by_design": design.has_default_assumptions,
    }


def deserialize_design(design: JsonObject) -> StudyDesign:
    strata = Strata(
        names=tuple(stratum["name"] for stratum in design["strata"]),
        uptake=tuple(tuple(stratum["uptake"]) for stratum in design["strata"]),
        mean_labels=tuple(tuple(stratum["mean_labels"]) for stratum in design["strata"]),
        has_varying_direction=design["has_varying_direction"],
    )
    contrasts = tuple(
        Contrast(
            name=contrast["name"],
            comparisons=tuple(
                Comparison(
                    stratum=comparison["stratum_index"],
                    treated_arm=comparison["treated_arm"],
                    control_arm=comparison["control_arm"],
                )
                for comparison in contrast["comparisons"]
            ),
            arm_pair_count=contrast["arm_pair_count"],
        )
        for contrast in design["contrasts"]
    )
    return DESIGN_CLASSES[design["kind"]](
        strata=strata,
        contrasts=contrasts,
        has_default_assumptions=design["identified_by_design"],
    )
