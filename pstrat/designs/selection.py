"""Choosing the design that a study's roles and listed strata describe."""

from pstrat.data.roles import has_full_compliance
from pstrat.data.study import Study
from pstrat.designs import multi_arm_strata
from pstrat.designs.base import StudyDesign
from pstrat.designs.compliance import ComplianceDesign, build_compliance_design
from pstrat.designs.complier_event import ComplierEventDesign, build_complier_event_design
from pstrat.designs.dose import DoseDesign, build_dose_design
from pstrat.designs.full_compliance import FullComplianceDesign, build_full_compliance_design
from pstrat.designs.intermediate import IntermediateDesign, build_intermediate_design
from pstrat.designs.listed_strata import check_cells_are_possible
from pstrat.designs.multi_arm import MultiArmDesign
from pstrat.designs.strata import EVENTS, Stratum

#: Every design, by its name in a saved fit.
DESIGN_CLASSES: dict[str, type[StudyDesign]] = {
    design_class.schema_name: design_class
    for design_class in (
        ComplianceDesign,
        IntermediateDesign,
        ComplierEventDesign,
        DoseDesign,
        MultiArmDesign,
        FullComplianceDesign,
    )
}


def select_design(
    study: Study,
    listed_strata: list[Stratum] | None,
    is_ignorable: bool,
    monotonicity: str = "conditional",
) -> tuple[StudyDesign, list[str]]:
    """Build the design, and notes on what was inferred from the data."""
    if study.has_joint_uptake:
        return build_complier_event_design(study, listed_strata, is_ignorable, monotonicity)
    if has_full_compliance(study.roles):
        return build_full_compliance_design(study, listed_strata, is_ignorable)
    has_custom_uptake = any(stratum.uptake for stratum in listed_strata or ())
    is_binary = study.n_arms == 2 and not study.has_dose and study.uptake.max() == 1
    design: StudyDesign
    if study.intermediate is not None:
        if not is_binary or has_custom_uptake:
            raise ValueError(
                f"With intermediate=, the treatment {study.roles['treatment']!r} must be binary, "
                f"and the strata among {list(EVENTS)}. Compare two arms at a time."
            )
        design, notes = build_intermediate_design(study, listed_strata, is_ignorable, monotonicity)
    elif is_binary and not has_custom_uptake:
        design, notes = build_compliance_design(study, listed_strata, is_ignorable)
    elif is_ignorable or (listed_strata is not None and not has_custom_uptake):
        raise ValueError(
            "Named strata and principal ignorability need a binary instrument and treatment. "
            "Leave them out, or give each stratum's uptake with ps.Stratum(name, uptake={...})."
        )
    elif study.has_dose:
        return build_dose_design(study), []
    else:
        strata, contrasts, notes = multi_arm_strata.build_multi_arm_strata(study, listed_strata)
        has_exclusion = all(stratum.exclusion for stratum in listed_strata or ())
        design = MultiArmDesign(strata, contrasts, has_exclusion)
    check_cells_are_possible(study, design.strata)
    return design, notes
