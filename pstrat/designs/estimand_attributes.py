"""The five attributes by which ICH E9(R1) defines an estimand, for a design's primary effect."""

from pstrat.data.events import describe_restricted_mean
from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.designs.intermediate import EVENT_CONDITIONS
from pstrat.designs.summary_moments import build_assignment_contrast


def describe_estimand_attributes(
    design: StudyDesign, study: Study, horizon: float | None
) -> dict[str, list[str]]:
    """Return the sentences of each attribute, by its name."""
    return {
        "Population": _describe_population(design, study),
        "Treatment conditions": [_describe_treatments(design, study)],
        "Variable": [_describe_variable(study)],
        "Intercurrent events": _list_intercurrent_events(design, study),
        "Population-level summary": [_describe_summary(design, study, horizon)],
    }


def _describe_population(design: StudyDesign, study: Study) -> list[str]:
    roles, contrast = study.roles, design.primary_contrast
    treatment, instrument, conditions = repr(roles["treatment"]), repr(roles["instrument"]), []
    if design.supports(Capability.DOSE):
        conditions.append(f"whose {treatment} is changed by {instrument}, weighted by that change")
    elif design.supports(Capability.INSTRUMENT):
        arm_labels = study.get_labels("instrument")
        arm_pairs = dict.fromkeys(
            f"{arm_labels[c.treated_arm]!r} and {arm_labels[c.control_arm]!r}"
            for c in contrast.comparisons
        )
        conditions.append(
            f"who comply, in that their {treatment} would differ between the arms "
            f"{', or '.join(arm_pairs)} of {instrument}"
        )
    if design.supports(Capability.INTERMEDIATE_EVENT):
        conditions.append(
            f"who would have {roles['intermediate']!r} = 1 {EVENT_CONDITIONS[contrast.name]}"
        )
    weighting = "" if roles["weights"] is None else f", under the weights {roles['weights']!r}"
    sentences = [f"The people whom the study's rows represent{weighting}."]
    if conditions:
        sentences.append(f"Of them, the principal stratum of those {', and '.join(conditions)}.")
    return sentences


def _describe_treatments(design: StudyDesign, study: Study) -> str:
    name = repr(study.roles["treatment"])
    if design.supports(Capability.DOSE):
        return f"Each value of {name} received, against one unit less."
    pairs = [(c.treated_arm, c.control_arm) for c in design.primary_contrast.comparisons]
    if design.contrasts_by_uptake:
        pairs = [
            (design.strata.uptake[stratum][treated_arm], design.strata.uptake[stratum][control_arm])
            for stratum, treated_arm, control_arm in design.primary_contrast.comparisons
        ]
    labels = study.get_labels("treatment")
    comparisons = dict.fromkeys(f"{labels[a]!r} against {labels[b]!r}" for a, b in pairs)
    manner = "received" if design.supports(Capability.INSTRUMENT) else "assigned"
    return f"{name} as {manner}: {'; '.join(comparisons)}."


def _describe_variable(study: Study) -> str:
    name, roles = repr(study.roles["outcome"]), study.roles
    if study.event is None:
        return f"{name}, which is binary." if study.binary_outcome else f"{name}."
    event = "an event" if roles["cause"] is None else f"an event of cause {roles['cause']}"
    return f"{name}, the time to {event} in {roles['event']!r}."


def _list_intercurrent_events(design: StudyDesign, study: Study) -> list[str]:
    roles, sentences = study.roles, []
    if design.supports(Capability.INSTRUMENT):
        sentences.append(
            f"Departure of {roles['treatment']!r} from the assignment {roles['instrument']!r}: "
            "the principal stratum strategy."
        )
    if design.supports(Capability.INTERMEDIATE_EVENT):
        absence = " The variable does not exist where it is 0." if study.truncated else ""
        sentences.append(f"{roles['intermediate']!r}: the principal stratum strategy.{absence}")
    if sentences and build_assignment_contrast(design) is not None:
        sentences.append("The row 'intention to treat' uses the treatment policy strategy instead.")
    if roles["cause"] is not None:
        sentences.append(
            "An event of a competing cause: the while-alive strategy. It rules out cause "
            f"{roles['cause']}, and is not treated as censoring."
        )
    sentences.append(
        f"{'Any other' if sentences else 'Any'}: the treatment policy strategy, provided that "
        "the variable was recorded regardless of it."
    )
    if study.event is not None or study.missing.any():
        sentences.append(
            "Censored or missing values are treated as missing data. Where an intercurrent event "
            "ended the follow-up, that is the hypothetical strategy."
        )
    return sentences


def _describe_summary(design: StudyDesign, study: Study, horizon: float | None) -> str:
    quantity = "the risk" if study.binary_outcome else "the mean"
    if horizon is not None:
        quantity = describe_restricted_mean(horizon, study.roles["cause"])
    per_unit = ", per unit of the dose" if design.supports(Capability.DOSE) else ""
    return f"The difference in {quantity}{per_unit}."
