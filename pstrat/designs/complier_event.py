"""A binary instrument, a binary treatment, and a binary event after the treatment.

The effect is among the compliers who would have the event under either treatment (Chen and Flores
2015). Exclusion identifies the compliers' events and outcomes under each treatment, as differences
between two cells. Among compliers, the design is then that of `IntermediateDesign`.
"""

from dataclasses import dataclass, replace

from pstrat.data.roles import has_full_compliance
from pstrat.data.study import Study
from pstrat.designs.base import format_restriction
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.designs.intermediate import (
    AFFECTED_STRATA,
    EVENT_CONDITIONS,
    IntermediateDesign,
    build_event_contrasts,
    describe_monotonicity,
    get_monotonicity,
    resolve_monotonicity,
)
from pstrat.designs.listed_strata import find_observed_cells
from pstrat.designs.strata import COMPLIER_EVENTS, NONCOMPLIER_EVENTS, Cell, Strata, Stratum


@dataclass(frozen=True)
class ComplierEventDesign(IntermediateDesign):
    """Compliers by their event under each treatment, and the others by their one event."""

    schema_name = "complier_event"
    ignorability_note = (
        "The point estimate assumes principal ignorability among compliers: given the covariates, "
        "the treatment and the event, their outcome does not depend on what the event would have "
        "been under the other treatment. Randomisation does not ensure it."
    )

    @property
    def capabilities(self) -> frozenset[Capability]:
        return super().capabilities | {Capability.INSTRUMENT}

    def require_capability(self, capability: Capability, analysis_name: str) -> None:
        if capability is Capability.BINARY_COMPLIANCE:
            raise UnsupportedEstimandError(
                f"{analysis_name} is not available with both instrument= and intermediate=. It "
                "needs a binary instrument alone, and an outcome in every row, such as the event."
            )
        super().require_capability(capability, analysis_name)

    @property
    def assumptions(self) -> frozenset[Assumption]:
        return frozenset(Assumption)

    def select_two_arms(self, study: Study, contrast: Contrast) -> Study:
        return remove_intermediate(study)

    def get_member_label(self, contrast: Contrast) -> str:
        if _is_among_compliers(self.strata, contrast):
            return f"compliers in {contrast.name!r}"
        return super().get_member_label(contrast)

    def is_treatment_effect(self, contrast: Contrast) -> bool:
        return _is_among_compliers(self.strata, contrast)

    def format_title(self, study: Study, horizon: float | None) -> str:
        restriction = format_restriction(study, horizon)
        return (
            f"Effect of {study.roles['treatment']!r} on {study.roles['outcome']!r}{restriction} "
            f"among {self.get_member_label(self.primary_contrast)}"
        )

    def describe_estimand(self, study: Study) -> str:
        roles = study.roles
        return (
            f"{roles['treatment']!r} on {roles['outcome']!r}, among the compliers with "
            f"{roles['instrument']!r} who would have {roles['intermediate']!r} = 1 "
            f"{EVENT_CONDITIONS[self.primary_contrast.name]}."
        )

    def describe_assumptions(self, study: Study) -> list[str]:
        return [
            describe_instrument(study),
            describe_monotonicity(study, str(get_monotonicity(self.strata))),
            f"{self.ignorability_note} The bounds do without it.",
        ]


def remove_intermediate(study: Study) -> Study:
    """Return the study whose uptake is the treatment alone."""
    return replace(study, intermediate=None, roles=study.roles | {"intermediate": None})


def _is_among_compliers(strata: Strata, contrast: Contrast) -> bool:
    return all(strata.names[c.stratum] in COMPLIER_EVENTS for c in contrast.comparisons)


def describe_instrument(study: Study) -> str:
    instrument, treatment, event, outcome = (
        repr(study.roles[role]) for role in ("instrument", "treatment", "intermediate", "outcome")
    )
    return (
        f"Exclusion is assumed, and no defiers: {instrument} changes {event} and {outcome} only "
        f"through {treatment}, which it lowers for nobody."
    )


def build_complier_event_design(
    study: Study, listed_strata: list[Stratum] | None, is_ignorable: bool, monotonicity: str
) -> tuple[ComplierEventDesign, list[str]]:
    """Build the design, and notes on its strata and assumptions."""
    _validate_arguments(study, listed_strata, is_ignorable)
    observed_cells = find_observed_cells(study)
    for arm, uptake in enumerate(COMPLIER_EVENTS["always"]):
        if Cell(arm, uptake) not in observed_cells:
            roles = study.roles
            raise ValueError(
                f"No row has {roles['instrument']!r} = {arm}, {roles['treatment']!r} = {arm} and "
                f"{roles['intermediate']!r} = 1, so no complier has the event under both "
                "treatments and there is no effect to estimate."
            )
    resolved = resolve_monotonicity(study, monotonicity)
    names = [
        "always",
        *(AFFECTED_STRATA[k] for k in AFFECTED_STRATA if resolved in (k, "conditional")),
    ]
    # The arm with more events has no other compliers without the event.
    high_rate_arm = int(resolved == "increasing")
    never_cell = Cell(high_rate_arm, COMPLIER_EVENTS["never"][high_rate_arm])
    names += ["never"] * (resolved == "conditional" or never_cell in observed_cells)
    # A noncomplier is alone in the arm whose offer they do not follow.
    names += [
        name
        for name, (uptake, _) in NONCOMPLIER_EVENTS.items()
        if Cell(1 - uptake // 2, uptake) in observed_cells
    ]
    strata = _build_strata(names, study.truncated, resolved == "conditional")
    notes = [
        f"The strata {', '.join(repr(name) for name in names if name in COMPLIER_EVENTS)} are "
        f"compliers, named by when they would have {study.roles['intermediate']!r} = 1.",
        describe_instrument(study),
        describe_monotonicity(study, resolved, is_inferred=resolved != monotonicity),
    ]
    return ComplierEventDesign(strata, build_event_contrasts(study, strata, "always")), notes


def _validate_arguments(
    study: Study, listed_strata: list[Stratum] | None, is_ignorable: bool
) -> None:
    roles, prefix = study.roles, "With both instrument= and intermediate=,"
    if has_full_compliance(roles):
        raise ValueError(
            f"{prefix} the treatment must differ from the instrument; got {roles['treatment']!r} "
            "for both. For a randomised treatment, leave out instrument=."
        )
    for role in ("instrument", "treatment"):
        codes = getattr(study, role)
        if codes.dtype.kind == "f" or codes.max() > 1:
            raise ValueError(
                f"{prefix} the {role} {roles[role]!r} must be binary. Compare two values at a "
                "time, or pass the assignment as treatment= and leave out instrument=."
            )
    if listed_strata is not None:
        raise ValueError(
            f"{prefix} strata= is not supported; got {[s.name for s in listed_strata]}. Leave it "
            "out, and use monotonicity= for the direction of the effect on the event."
        )
    if not is_ignorable:
        raise ValueError(
            f"{prefix} principal_ignorability=False is not supported: only the outcome's shape "
            "would identify the estimate. Use ps.bounds, or Fit.sensitivity with outcome_gap."
        )


def _build_strata(names: list[str], is_truncated: bool, has_varying_direction: bool) -> Strata:
    """Tabulate the strata. Compliers with the same treatment and event share their mean."""
    uptake = COMPLIER_EVENTS | NONCOMPLIER_EVENTS

    def get_mean_label(name: str, arm: int) -> str | None:
        has_event = uptake[name][arm] % 2
        if is_truncated and not has_event:
            return None
        if name in NONCOMPLIER_EVENTS:
            return name
        return f"complier_{('control', 'treated')[arm]}_{'with' if has_event else 'without'}_event"

    return Strata(
        tuple(names),
        tuple(uptake[name] for name in names),
        tuple((get_mean_label(name, 0), get_mean_label(name, 1)) for name in names),
        has_varying_direction,
    )
