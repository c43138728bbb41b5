"""The contrasts and moments behind a fit's summary."""

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.designs.contrasts import Comparison, Contrast
from pstrat.designs.moments import Moment


def build_assignment_contrast(design: StudyDesign) -> Contrast | None:
    """Build the contrast whose numerator is the intention-to-treat effect, if there is one."""
    strata = design.strata
    if len(strata.arms) > 2 or any(None in labels for labels in strata.mean_labels):
        return None
    affected_strata = (
        s for s, (control, treated) in enumerate(strata.mean_labels) if control != treated
    )
    return Contrast("intention to treat", tuple(Comparison(s, 1, 0) for s in affected_strata))


def build_mean_contrasts(design: StudyDesign) -> list[Contrast]:
    """Build, for each mean outcome of the model, a contrast that has it on both sides."""
    strata = design.strata
    labels = strata.labels if design.supports(Capability.DISCRETE_STRATA) else ()
    return [
        Contrast(
            label, tuple(Comparison(s, arm, arm) for s, arm in strata.find_label_holders(label))
        )
        for label in labels
    ]


def list_summary_moments(design: StudyDesign) -> list[Moment]:
    """Return each moment that the summary needs, once."""
    contrasts = [
        *design.contrasts,
        *filter(None, [build_assignment_contrast(design)]),
        *build_mean_contrasts(design),
    ]
    moments = [
        moment for contrast in contrasts for moment in design.build_contrast_moments(contrast)
    ]
    shares = [design.build_share_moment(stratum) for stratum in range(len(design.strata))]
    return list(dict.fromkeys([*moments, *shares]))
