"""A binary treatment and a binary event after it, such as survival."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pstrat.data.arguments import require_choice
from pstrat.data.regressor import Regressor
from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign, format_restriction, get_quoted_columns
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast, build_stratum_contrasts
from pstrat.designs.listed_strata import find_observed_cells, sort_listed_strata
from pstrat.designs.strata import EVENTS, Cell, Strata, Stratum

MONOTONICITY_CHOICES = ("conditional", "increasing", "decreasing")
#: By direction, the stratum whose event the treatment changes.
AFFECTED_STRATA = {"increasing": "if_treated", "decreasing": "if_control"}
#: A direction that opposes the overall one counts as present if some row has this probability.
_MIN_REVERSAL_PROBABILITY = 0.95

EVENT_CONDITIONS = {
    "always": "whether or not they were treated",
    "never": "in neither arm",
    "if_treated": "only if treated",
    "if_control": "only if not treated",
}


@dataclass(frozen=True)
class IntermediateDesign(StudyDesign):
    """Strata by whether the event would occur in each arm."""

    schema_name = "intermediate"
    contrasts_by_uptake = False
    first_stage_column = "stratum_probability"
    profile_heading = "Who is in each stratum"

    @property
    def capabilities(self) -> frozenset[Capability]:
        return frozenset({Capability.INTERMEDIATE_EVENT, Capability.DISCRETE_STRATA})

    @property
    def assumptions(self) -> frozenset[Assumption]:
        if self.strata.has_varying_direction:
            return super().assumptions | {Assumption.MONOTONICITY}
        return super().assumptions

    def is_treatment_effect(self, contrast: Contrast) -> bool:
        return True

    def format_title(self, study: Study, horizon: float | None) -> str:
        treatment, _, outcome = get_quoted_columns(study)
        restriction = format_restriction(study, horizon)
        members = self.get_member_label(self.primary_contrast)
        return f"Effect of {treatment} on {outcome}{restriction} in the {members}"

    def describe_estimand(self, study: Study) -> str:
        treatment, event, outcome = get_quoted_columns(study)
        condition = EVENT_CONDITIONS[self.primary_contrast.name]
        return f"{treatment} on {outcome}, among those who would have {event} = 1 {condition}."

    def _describe_monotonicity(self, study: Study) -> list[str]:
        if self.strata.has_varying_direction:
            return [describe_monotonicity(study, "conditional")]
        return super()._describe_monotonicity(study)

    def list_relaxed_assumptions(self) -> list[str]:
        defaults = Assumption.PRINCIPAL_IGNORABILITY, Assumption.MONOTONICITY
        return [f"no {assumption}" for assumption in defaults if assumption not in self.assumptions]


def validate_monotonicity(monotonicity: Any, intermediate: str | None) -> None:
    require_choice("monotonicity", monotonicity, MONOTONICITY_CHOICES)
    if monotonicity != "conditional" and intermediate is None:
        raise ValueError(
            f"monotonicity={monotonicity!r} is the direction of the treatment's effect on an "
            "event, and needs intermediate=. To allow defiers of an instrument, use strata=."
        )


def resolve_monotonicity(study: Study, monotonicity: str) -> str:
    """Replace "conditional" by the data's one direction, if the direction cannot vary.

    It cannot without covariates, nor if the event is constant in an arm.
    """
    has_covariates = study.covariates.shape[1] or study.groupings or study.roles.get("extra")
    if monotonicity != "conditional" or (has_covariates and len(_find_event_cells(study)) == 4):
        return monotonicity
    return _infer_overall_direction(study)


def get_monotonicity(strata: Strata) -> str | None:
    """Return the one of `MONOTONICITY_CHOICES` that two-arm strata assume, or None."""
    if strata.has_varying_direction:
        return "conditional"
    if (1, 0) not in strata.events:
        return "increasing"
    return None if (0, 1) in strata.events else "decreasing"


def build_intermediate_design(
    study: Study,
    listed_strata: list[Stratum] | None,
    is_ignorable: bool,
    monotonicity: str = "conditional",
) -> tuple[IntermediateDesign, list[str]]:
    """Build the design, and a note on monotonicity unless `listed_strata` states it."""
    notes, has_varying_direction = [], False
    if listed_strata is None:
        resolved = resolve_monotonicity(study, monotonicity)
        has_varying_direction = resolved == "conditional"
        listed_strata = [Stratum(name) for name in _list_possible_strata(study, resolved)]
        notes = [describe_monotonicity(study, resolved, is_inferred=resolved != monotonicity)]
    has_always = study.truncated or Stratum("always") in listed_strata
    primary_name = "always" if has_always else listed_strata[0].name
    names = [stratum.name for stratum in sort_listed_strata(listed_strata, EVENTS, primary_name)]
    for name in names:
        require_possible_stratum(study, name, monotonicity)
    strata = build_event_strata(names, study.truncated, is_ignorable, has_varying_direction)
    contrasts = build_event_contrasts(study, strata, primary_name)
    is_monotone = get_monotonicity(strata) is not None
    return IntermediateDesign(strata, contrasts, is_ignorable and is_monotone), notes


def build_event_contrasts(study: Study, strata: Strata, primary_name: str) -> tuple[Contrast, ...]:
    """Build the effects that the summary reports, the primary one first."""
    contrasts = build_stratum_contrasts(strata, primary_name, by_uptake=False)
    if strata.has_varying_direction:
        # The stratum that opposes the overall direction is often empty, so the summary omits its
        # effect. `stratum=` still selects it.
        overall = _infer_overall_direction(study)
        contrasts = tuple(c for c in contrasts if _is_stratum_possible(c.name, overall))
    return contrasts


def _list_possible_strata(study: Study, monotonicity: str) -> list[str]:
    """List the strata that `monotonicity` allows, less any that an empty cell rules out."""
    if monotonicity == "conditional":
        return list(EVENTS)
    observed_cells = find_observed_cells(study)
    if study.truncated and not {Cell(0, 1), Cell(1, 1)} <= observed_cells:
        raise ValueError(
            f"In one arm no row has {study.roles['intermediate']!r} = 1, so nobody has an "
            "outcome in both arms and there is no effect to estimate."
        )
    high_rate_arm = int(monotonicity == "increasing")
    names = [AFFECTED_STRATA[monotonicity]]
    if Cell(high_rate_arm, 0) in observed_cells:
        names.append("never")
    if Cell(1 - high_rate_arm, 1) in observed_cells:
        names.append("always")
    return names


def _is_stratum_possible(name: str, monotonicity: str | None) -> bool:
    if monotonicity not in AFFECTED_STRATA or name not in AFFECTED_STRATA.values():
        return True
    return name == AFFECTED_STRATA[monotonicity]


def require_possible_stratum(study: Study, name: str, monotonicity: str | None) -> None:
    if monotonicity is not None and not _is_stratum_possible(name, monotonicity):
        raise ValueError(
            f"{describe_monotonicity(study, monotonicity)} So with monotonicity={monotonicity!r} "
            f"nobody is in {name!r}."
        )


def find_empty_stratum(study: Study, increasing_probabilities: np.ndarray | float) -> str | None:
    """Return the stratum that opposes the overall direction, unless some row clearly has it."""
    if _infer_overall_direction(study) == "increasing":
        name, probability = "if_control", 1 - np.min(increasing_probabilities)
    else:
        name, probability = "if_treated", np.max(increasing_probabilities)
    return name if probability < _MIN_REVERSAL_PROBABILITY else None


def require_nonempty_stratum(
    study: Study, name: str, increasing_probabilities: np.ndarray | float
) -> None:
    if name in AFFECTED_STRATA.values() and name == find_empty_stratum(
        study, increasing_probabilities
    ):
        raise UnsupportedEstimandError(
            f"The data show nobody in stratum={name!r}, so it has no effect to estimate: at no "
            f"covariate values does {study.roles['treatment']!r} clearly "
            f"{'raise' if name == 'if_treated' else 'lower'} {study.roles['intermediate']!r}."
        )


def build_event_strata(
    names: list[str], is_truncated: bool, is_ignorable: bool, has_varying_direction: bool = False
) -> Strata:
    """Tabulate the named strata. With `is_truncated`, the outcome exists only with the event."""

    def get_mean_label(name: str, arm: int) -> str | None:
        has_event, arm_name = EVENTS[name][arm], ("control", "treated")[arm]
        if is_truncated and not has_event:
            return None
        if is_ignorable:
            return f"{arm_name}_{'with' if has_event else 'without'}_event"
        return f"{name}_{arm_name}"

    mean_labels = tuple((get_mean_label(name, 0), get_mean_label(name, 1)) for name in names)
    return Strata(
        tuple(names), tuple(EVENTS[name] for name in names), mean_labels, has_varying_direction
    )


def is_event_rate_increasing(study: Study) -> bool:
    """Return whether the treatment raises the event's rate, given the covariates."""
    events = study.uptake % 2
    try:
        return Regressor.from_column(study.arm, study.projection).estimate_slope(events).value >= 0
    except ValueError:
        event_counts = np.bincount(study.arm, study.weights * events)
        return bool(np.diff(event_counts / np.bincount(study.arm, study.weights))[0] >= 0)


def _find_event_cells(study: Study) -> set[Cell]:
    """Return the observed pairs of an arm and an event, whatever treatment was taken."""
    return {Cell(arm, uptake % 2) for arm, uptake in find_observed_cells(study)}


def _infer_overall_direction(study: Study) -> str:
    observed_cells = _find_event_cells(study)
    if len(observed_cells) < 4:
        is_increasing = not {Cell(0, 1), Cell(1, 0)} <= observed_cells
    else:
        is_increasing = is_event_rate_increasing(study)
    return "increasing" if is_increasing else "decreasing"


def describe_monotonicity(study: Study, monotonicity: str, is_inferred: bool = False) -> str:
    """State one of `MONOTONICITY_CHOICES`. `is_inferred` is true if the data chose it."""
    event, treatment = study.roles["intermediate"], study.roles["treatment"]
    people, whoever = ("people", "whoever")
    if study.instrument is not None:
        people, whoever = ("compliers", "a complier who")
    if monotonicity == "conditional":
        return (
            f"Monotonicity is assumed given the covariates: among {people} with the same "
            f"covariates, {treatment!r} moves {event!r} in one direction only."
        )
    low_rate_arm, high_rate_arm = (0, 1) if monotonicity == "increasing" else (1, 0)
    source = ", in the direction that the data show" if is_inferred else ""
    return (
        f"Monotonicity is assumed{source}: {whoever} has {event!r} = 1 with {treatment!r} = "
        f"{low_rate_arm} would also have it with {treatment!r} = {high_rate_arm}."
    )


def describe_direction_shares(study: Study, increasing_share: float) -> str:
    percentage = round(100 * increasing_share)
    return (
        f"By the posterior probability of each row's direction, {study.roles['treatment']!r} "
        f"raises {study.roles['intermediate']!r} in {percentage}% of rows and lowers it in "
        f"{100 - percentage}%."
    )


def convert_uptake_to_event(study: Study) -> Study:
    """Read an instrument as the treatment, and its uptake as the intermediate event."""
    if study.instrument is None:
        return study
    roles = {"treatment": study.roles["instrument"], "intermediate": study.roles["treatment"]}
    return replace(
        study,
        treatment=study.instrument,
        instrument=None,
        intermediate=study.treatment,
        roles=study.roles | roles | {"instrument": None},
    )
