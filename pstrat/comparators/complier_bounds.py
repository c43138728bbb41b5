"""Bounds on the effect among compliers in a stratum of an intermediate event, without a `Fit`.

The compliers' probabilities are differences between the arms, which separate forests would often
make negative. So the nuisance functions come from one short chain of `ps.Model`'s joint model. The
one-step estimator needs only their posterior mean, and corrects its error.
"""

from dataclasses import replace

from pstrat.comparators.event_direction import sample_event_model
from pstrat.comparators.guards import require_two_arms
from pstrat.comparators.late import WEAK_INSTRUMENT_F
from pstrat.comparators.linear import estimate_linear_first_stage
from pstrat.data.plausibility import check_instrument_direction
from pstrat.data.study import Study
from pstrat.designs.complier_event import (
    build_complier_event_design,
    describe_instrument,
    remove_intermediate,
)
from pstrat.estimands.fit_bounds import estimate_fit_bounds
from pstrat.inference.context import InferenceContext
from pstrat.model.components import BART
from pstrat.results.bounds import Bounds


def estimate_complier_bounds(
    study: Study,
    stratum: str,
    monotonicity: str | bool,
    dominance: bool,
    horizon: float | None,
    seed: int,
) -> Bounds:
    """Estimate what `Fit.bounds` does for a study with an instrument and an intermediate event."""
    assumption = monotonicity if isinstance(monotonicity, str) else "conditional"
    design, _ = build_complier_event_design(study, None, True, assumption)
    design.get_contrast(stratum).require_no_union("ps.bounds")
    require_two_arms(study, "ps.bounds")
    check_instrument_direction(study)
    context = InferenceContext(sample_event_model(study, design, BART(), horizon, seed))
    bounds = estimate_fit_bounds(context, stratum, bool(monotonicity), dominance)
    notes = [*_describe_weak_instrument(study), describe_instrument(study), *bounds.notes]
    return replace(bounds, draws=None, notes=(*notes, *study.notes))


def _describe_weak_instrument(study: Study) -> list[str]:
    f_statistic = estimate_linear_first_stage(remove_intermediate(study)).f_statistic
    if f_statistic >= WEAK_INSTRUMENT_F:
        return []
    return [
        f"The instrument is weak (first-stage F = {f_statistic:.3g}, below {WEAK_INSTRUMENT_F}), "
        "so the data say little about compliers, and the interval may be too narrow."
    ]
