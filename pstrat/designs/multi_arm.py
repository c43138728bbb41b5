"""Several arms, several treatments, or strata that the user lists by their uptake."""

from dataclasses import dataclass, replace

import numpy as np

from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign, get_quoted_columns
from pstrat.designs.capabilities import Capability
from pstrat.designs.contrasts import Contrast
from pstrat.designs.identification import is_moment_identified
from pstrat.designs.moments import Moment


@dataclass(frozen=True)
class MultiArmDesign(StudyDesign):
    """Any table of uptake by stratum and arm."""

    schema_name = "arms"

    @property
    def capabilities(self) -> frozenset[Capability]:
        capabilities = {Capability.INSTRUMENT, Capability.DISCRETE_STRATA}
        if len(self.strata.arms) == 2 and max(map(max, self.strata.uptake)) == 1:
            capabilities.add(Capability.BINARY_COMPLIANCE)
        return frozenset(capabilities)

    @property
    def unidentified_shares(self) -> list[str]:
        if not self.has_default_assumptions:
            return []
        return [
            name
            for stratum, name in enumerate(self.strata.names)
            if not is_moment_identified(self.strata, self.build_share_moment(stratum))
        ]

    @property
    def first_stage_contrasts(self) -> dict[str, Contrast]:
        identified = {c.name: c for c in self.contrasts if self.is_identified(c)}
        return identified or super().first_stage_contrasts

    def list_subpopulations(self) -> dict[str, Moment]:
        """Where some strata's shares are unidentified, add the compliers of each effect."""
        denominators = {
            contrast.name: self.build_contrast_moments(contrast).denominator
            for contrast in (self.contrasts if self.unidentified_shares else ())
        }
        return super().list_subpopulations() | {
            name: moment
            for name, moment in denominators.items()
            if is_moment_identified(self.strata, moment)
        }

    def select_two_arms(self, study: Study, contrast: Contrast) -> Study:
        treated_arms = list({comparison.treated_arm for comparison in contrast.comparisons})
        control_arms = list({comparison.control_arm for comparison in contrast.comparisons})
        treatments = [self.strata.uptake[c.stratum][c.treated_arm] for c in contrast.comparisons]
        study = study.select_rows(np.isin(study.arm, treated_arms + control_arms))
        weights = study.weights
        if len(treated_arms) > 1:  # Each of the averaged arms counts equally.
            weights = weights / np.bincount(study.arm, weights)[study.arm]
        instrument = np.isin(study.arm, treated_arms).astype(np.intp)
        instrument_name = " and ".join(get_role_columns(study.roles, "instrument"))
        return replace(
            study,
            instrument=instrument,
            table=study.table.assign(**{instrument_name: instrument}),  # 2SLS reads the column.
            treatment=np.isin(study.uptake, treatments).astype(np.intp),
            weights=weights / weights.mean(),
            roles=study.roles | {"treatment": contrast.name, "instrument": instrument_name},
        )

    def get_effect_label(self, contrast: Contrast) -> str:
        if contrast.name == "complier" or contrast.name in self.strata.names:
            return super().get_effect_label(contrast)
        return f"effect of {contrast.name}"

    def format_title(self, study: Study, horizon: float | None) -> str:
        if self.primary_contrast.name == "complier":
            return super().format_title(study, horizon)
        return f"Effects of {study.roles['treatment']!r} on {study.roles['outcome']!r}"

    def describe_estimand(self, study: Study) -> str:
        instrument, treatment, outcome = get_quoted_columns(study)
        return (
            f"{treatment} on {outcome}, among those whose {treatment} is changed by {instrument}."
        )

    def _describe_monotonicity(self, study: Study) -> list[str]:
        return [f"Strata: everyone is one of {'; '.join(self.strata.names)}."]
