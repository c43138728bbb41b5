"""A randomised treatment, declared by passing one column as both `treatment` and `instrument`."""

from dataclasses import dataclass

from pstrat.data.arm_order import check_design_size
from pstrat.data.study import Study
from pstrat.designs.base import format_restriction, get_quoted_columns
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Comparison, Contrast
from pstrat.designs.multi_arm import MultiArmDesign
from pstrat.designs.multi_arm_strata import build_multi_arm_strata
from pstrat.designs.strata import Strata, Stratum

_STRATUM_NAME = "everyone"


@dataclass(frozen=True)
class FullComplianceDesign(MultiArmDesign):
    """One stratum, whose treatment is its arm."""

    schema_name = "full_compliance"

    @property
    def capabilities(self) -> frozenset[Capability]:
        return frozenset({Capability.FULL_COMPLIANCE, Capability.DISCRETE_STRATA})

    def require_capability(self, capability: Capability, analysis_name: str) -> None:
        if capability in (Capability.INSTRUMENT, Capability.BINARY_COMPLIANCE):
            raise UnsupportedEstimandError(
                f"{analysis_name} needs noncompliance, but treatment= and instrument= name the "
                "same column. Pass the treatment that was received as treatment=."
            )
        super().require_capability(capability, analysis_name)

    @property
    def assumptions(self) -> frozenset[Assumption]:
        return frozenset()

    @property
    def first_stage_contrasts(self) -> dict[str, Contrast]:
        return {}

    def select_two_arms(self, study: Study, contrast: Contrast) -> Study:
        return study if study.n_arms == 2 else super().select_two_arms(study, contrast)

    def get_effect_label(self, contrast: Contrast) -> str:
        return (
            "treatment effect" if contrast.name == _STRATUM_NAME else f"effect of {contrast.name}"
        )

    def get_member_label(self, contrast: Contrast) -> str:
        return "participants"

    def get_cause_label(self, contrast: Contrast) -> str:
        return "the treatment" if contrast.name == _STRATUM_NAME else contrast.name

    def format_title(self, study: Study, horizon: float | None) -> str:
        treatment, _, outcome = get_quoted_columns(study)
        restriction = format_restriction(study, horizon)
        noun = "Effect" if len(self.contrasts) == 1 else "Effects"
        return f"{noun} of {treatment} on {outcome}{restriction}"

    def describe_estimand(self, study: Study) -> str:
        treatment, _, outcome = get_quoted_columns(study)
        return f"{treatment} on {outcome} in the whole population."

    def describe_assumptions(self, study: Study) -> list[str]:
        return []


def build_full_compliance_design(
    study: Study, listed_strata: list[Stratum] | None, is_ignorable: bool
) -> tuple[FullComplianceDesign, list[str]]:
    """Build the design: each arm against the first, or the main effects of several columns."""
    name, labels, notes = study.roles["treatment"], study.get_labels("treatment"), []
    if listed_strata is not None or is_ignorable:
        raise ValueError(
            f"With {name!r} as both treatment and instrument there is only one stratum. Leave out "
            "strata= and principal_ignorability=, or pass the treatment received as treatment=."
        )
    check_design_size(study)
    if isinstance(name, list):
        contrasts = build_multi_arm_strata(study, None)[1]
        notes.append(f"The effect of each of {name} is averaged equally over the others' arms.")
    elif study.n_arms == 2:
        contrasts, labels = (
            (Contrast(_STRATUM_NAME, (Comparison(0, 1, 0),)),),
            ("control", "treated"),
        )
    elif getattr(study.table[name].dtype, "ordered", True):
        contrasts = tuple(
            Contrast(f"{label} against {labels[0]}", (Comparison(0, arm, 0),))
            for arm, label in enumerate(labels[1:], start=1)
        )
    else:
        raise ValueError(
            f"The control arm of {name!r} could be any of {list(labels)}. List every arm, with the "
            f"control first: levels={{{name!r}: [control, ...]}}."
        )
    mean_labels = tuple(f"{_STRATUM_NAME}_{label}" for label in labels)
    strata = Strata((_STRATUM_NAME,), (tuple(range(study.n_arms)),), (mean_labels,))
    return FullComplianceDesign(strata, contrasts), notes
