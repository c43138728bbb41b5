"""A binary instrument and a binary treatment."""

from dataclasses import dataclass

from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign, get_quoted_columns
from pstrat.designs.capabilities import Capability
from pstrat.designs.contrasts import build_stratum_contrasts
from pstrat.designs.listed_strata import find_observed_cells, sort_listed_strata
from pstrat.designs.strata import UPTAKE, Cell, Strata, Stratum


@dataclass(frozen=True)
class ComplianceDesign(StudyDesign):
    """Never-takers, compliers, always-takers and, if listed, defiers."""

    schema_name = "compliance"

    @property
    def capabilities(self) -> frozenset[Capability]:
        return frozenset(
            {Capability.INSTRUMENT, Capability.BINARY_COMPLIANCE, Capability.DISCRETE_STRATA}
        )

    def describe_estimand(self, study: Study) -> str:
        instrument, treatment, outcome = get_quoted_columns(study)
        return (
            f"{treatment} on {outcome} among the population's compliers, who take the treatment "
            f"when {instrument} is 1 and not when it is 0."
        )


def build_compliance_design(
    study: Study, listed_strata: list[Stratum] | None, is_ignorable: bool
) -> tuple[ComplianceDesign, list[str]]:
    """Build the design, and notes on the default strata that the data rule out."""
    notes = []
    if listed_strata is None:
        listed_strata, observed_cells = [Stratum("complier")], find_observed_cells(study)
        for name, cell in (("never_taker", Cell(1, 0)), ("always_taker", Cell(0, 1))):
            if cell in observed_cells:
                listed_strata.append(Stratum(name))
            else:
                notes.append(
                    f"No row has instrument {cell.arm} and treatment {cell.uptake}: {name} is "
                    "left out."
                )
    listed_strata = sort_listed_strata(listed_strata, UPTAKE, "complier")

    def get_mean_label(stratum: Stratum, arm: int) -> str:
        uptake = UPTAKE[stratum.name]
        if is_ignorable:
            return Cell(arm, uptake[arm]).label
        if len(set(uptake)) == 2:
            return f"{stratum.name}_{'treated' if uptake[arm] else 'control'}"
        return stratum.name if stratum.exclusion else f"{stratum.name}_z{arm}"

    names = tuple(stratum.name for stratum in listed_strata)
    strata = Strata(
        names,
        tuple(UPTAKE[name] for name in names),
        tuple((get_mean_label(s, 0), get_mean_label(s, 1)) for s in listed_strata),
    )
    restricts_outcomes = is_ignorable or all(stratum.exclusion for stratum in listed_strata)
    contrasts = build_stratum_contrasts(strata, "complier", by_uptake=True)
    return ComplianceDesign(strata, contrasts, restricts_outcomes and "defier" not in names), notes
