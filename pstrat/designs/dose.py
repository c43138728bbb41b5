"""A binary instrument and a treatment that is an amount."""

from dataclasses import dataclass

from pstrat.data.study import Study
from pstrat.designs.base import (
    ConditionalContrast,
    ConditionalModel,
    StudyDesign,
    get_quoted_columns,
)
from pstrat.designs.capabilities import Capability
from pstrat.designs.contrasts import Comparison, Contrast
from pstrat.designs.moments import DOSE, OUTCOME, ContrastMoments, Moment, MomentTerm
from pstrat.designs.strata import Strata


@dataclass(frozen=True)
class DoseDesign(StudyDesign):
    """One stratum with two responses. The effect is the ratio of their differences by arm."""

    schema_name = "dose"
    responses = (DOSE, OUTCOME)
    first_stage_label = "effect on the dose"
    first_stage_column = "first_stage"
    profile_notes = ("Compliers count by how far the instrument moves their dose.",)

    @property
    def capabilities(self) -> frozenset[Capability]:
        return frozenset({Capability.INSTRUMENT, Capability.DOSE})

    @property
    def strata_without_exclusion(self) -> list[str]:
        return []

    def build_contrast_moments(self, contrast: Contrast) -> ContrastMoments:
        _, treated, control = super().build_contrast_moments(contrast)
        dose_terms = MomentTerm(0, 1), MomentTerm(0, 0, -1.0)
        return ContrastMoments(Moment.from_terms(self.strata, dose_terms, DOSE), treated, control)

    def list_subpopulations(self) -> dict[str, Moment]:
        return {"complier": self.build_contrast_moments(self.primary_contrast).denominator}

    def evaluate_contrast(self, model: ConditionalModel, contrast: Contrast) -> ConditionalContrast:
        control_dose, treated_dose = (model.compute_response_mean(DOSE, 0, arm) for arm in (0, 1))
        unit = model.get_response_unit(DOSE)
        effect = model.dose_effect / unit
        return ConditionalContrast((treated_dose - control_dose) * unit, effect, 0 * effect)

    def is_treatment_effect(self, contrast: Contrast) -> bool:
        return True

    def get_effect_label(self, contrast: Contrast) -> str:
        return "average causal response"

    def get_cause_label(self, contrast: Contrast) -> str:
        return "one unit of the dose"

    def describe_estimand(self, study: Study) -> str:
        instrument, dose, outcome = get_quoted_columns(study)
        return (
            f"one more unit of {dose} on {outcome}, over the units that {instrument} induces "
            "people to take."
        )


def build_dose_design(study: Study) -> DoseDesign:
    if study.n_arms > 2:
        raise ValueError(
            f"The dose {study.roles['treatment']!r} needs a binary instrument, but "
            f"{study.roles['instrument']!r} has {study.n_arms:,} values. Compare two at a time, or "
            "use ps.tsls. If its values are different treatments and not amounts, make it text."
        )
    return DoseDesign(
        Strata.from_single_stratum("z0", "z1"), (Contrast("complier", (Comparison(0, 1, 0),)),)
    )
