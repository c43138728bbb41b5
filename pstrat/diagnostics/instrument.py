"""What the data show of an instrument: its strength and its inequalities."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd

from pstrat.comparators.late import FirstStage, RatioEstimate
from pstrat.comparators.linear import estimate_linear_first_stage
from pstrat.designs.capabilities import Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import Contrast
from pstrat.designs.moments import Moment
from pstrat.diagnostics.comparison import estimate_primary_dml
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.inequalities import InstrumentInequalities
from pstrat.estimands.summary import StratumShare
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.results.draws import describe_draws


def estimate_first_stage(context: InferenceContext, contrast: Contrast) -> FirstStage:
    try:
        return estimate_linear_first_stage(context.design.select_two_arms(context.study, contrast))
    except ValueError as error:
        raise UnsupportedEstimandError(str(error)) from error


class InstrumentStrength(NamedTuple):
    """The first stage by two methods, and an estimate that is robust to a weak instrument.

    Attributes
    ----------
    linear_stages : dict of FirstStage
        By the name of the effect, which is empty if there is only one.
    dml : RatioEstimate or str
        DML's estimate, or the reason why it has none.
    """

    posterior_draws: np.ndarray
    linear_stages: dict[str, FirstStage]
    dml: RatioEstimate | str


def estimate_instrument_strength(context: InferenceContext) -> InstrumentStrength:
    design = context.design
    design.require_capability(Capability.INSTRUMENT, "Fit.instrument_strength")
    draws = compute_estimand(MeanEffect(context, design.primary_contrast), context)["first_stage"]
    if design.strata.has_joint_uptake:  # The primary effect is among only some of the compliers.
        complier_share = StratumShare(Moment.from_event_strata(design.strata))
        draws = compute_estimand(complier_share, context)["share"]
    stages = {
        name: estimate_first_stage(context, c) for name, c in design.first_stage_contrasts.items()
    }
    return InstrumentStrength(draws, stages, context.get_cached(estimate_primary_dml))


def evaluate_inequalities(
    context: InferenceContext, bin_count: int, ci_prob: float
) -> pd.DataFrame:
    """Estimate each implied share, with a verdict from Bonferroni-corrected one-sided tests."""
    context.design.require_capability(Capability.INSTRUMENT, "Fit.inequalities")
    estimand = InstrumentInequalities(context, context.design.primary_contrast, bin_count)
    draws = compute_estimand(estimand, context, mode=Mode.DESIGN_BASED)["share"]
    frame = describe_draws(draws, estimand.index, ci_prob)
    critical_value = NormalDist().inv_cdf((1 - ci_prob) / len(frame))
    is_negative = frame["estimate"] < -1e-12
    is_violated = is_negative & (frame["estimate"] < critical_value * frame["std_error"])
    return frame.assign(
        verdict=np.select([is_violated, is_negative], ["violated", "strained"], "holds")
    )
