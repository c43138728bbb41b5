"""The quantities that every fit reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from pstrat.designs.base import StudyDesign, quote_stratum_name
from pstrat.designs.capabilities import Assumption, Capability
from pstrat.designs.contrasts import Contrast
from pstrat.designs.moments import Moment
from pstrat.designs.summary_moments import build_assignment_contrast, build_mean_contrasts
from pstrat.estimands.effects import MeanEffect
from pstrat.inference.context import EffectPrior, InferenceContext
from pstrat.inference.direction_bias import allow_for_direction_bias
from pstrat.inference.engine import EstimandResult, Mode, compute_estimand
from pstrat.inference.estimates import Estimator, MomentEstimates
from pstrat.model.priors import Prior
from pstrat.sampling.convergence import ConvergenceDiagnostics
from pstrat.sampling.posterior import Posterior

#: Draws by the name that ArviZ shows, each with a leading axis of all the chains' draws.
type SummaryVariables = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class SamplerFailures:
    """The failed checks of a fit's ArviZ groups, as they were when it was fitted.

    Attributes
    ----------
    unconverged_variables : dict of str to ConvergenceDiagnostics
        By name in the group `posterior`.
    divergence_count, max_depth_count : int
        The NUTS transitions that diverged, and that reached the maximum tree depth.
    low_bfmi_chain_count : int
        The NUTS chains with a low Bayesian fraction of missing information.
    stopping_reason : {"converged", "draws", "interrupted", "single_round", "limit", "unknown"}
        "draws" if the user fixed their number, "single_round" if the sampler cannot resume, and
        "unknown" for a file that does not record it.
    """

    unconverged_variables: Mapping[str, ConvergenceDiagnostics] = field(default_factory=dict)
    divergence_count: int = 0
    max_depth_count: int = 0
    low_bfmi_chain_count: int = 0
    stopping_reason: str = "unknown"


class Provenance(NamedTuple):
    """What reproduces a fit. `random_seed` is None if `Model.fit` got a generator."""

    version: str
    random_seed: int | None


@dataclass(frozen=True, eq=False)
class FitSummary:
    """The draws of a fit's summary, as they were when it was fitted. They are read-only.

    Attributes
    ----------
    reported : SummaryVariables
    model : SummaryVariables
        The model's own draws, at the sample's covariates.
    is_interrupted : bool
        Whether the user stopped the sampling early.
    failures : SamplerFailures
    provenance : Provenance or None
        None for a file that does not record it.
    """

    reported: SummaryVariables
    model: SummaryVariables
    is_interrupted: bool = False
    failures: SamplerFailures = field(default_factory=SamplerFailures)
    provenance: Provenance | None = None

    def __post_init__(self) -> None:
        for draws in (*self.reported.values(), *self.model.values()):
            draws.flags.writeable = False

    def get_effect_draws(self, design: StudyDesign, contrast: Contrast) -> dict[str, np.ndarray]:
        """Return those of `MeanEffect`'s quantities that the summary holds for the contrast."""
        if contrast == design.primary_contrast:
            names = {
                "effect": "late",
                "treated_mean": "treated_mean",
                "control_mean": "control_mean",
            }
            return {k: self.reported[v][:, None] for k, v in names.items() if v in self.reported}
        if contrast in design.contrasts:
            return {
                "effect": self.reported["stratum_effect"][:, [design.contrasts.index(contrast)]]
            }
        return {}


@dataclass(frozen=True)
class StratumShare:
    """The quantity "share": one stratum's probability.

    Where the direction of monotonicity varies, the share can be exactly 0, and `allow_for_bias`
    adjusts its one-step draws.
    """

    moment: Moment
    allow_for_bias: Callable[[np.ndarray], np.ndarray] | None = None
    name: str = "a stratum's share"
    required_assumptions: frozenset[Assumption] = frozenset()

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [self.moment]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        draws = estimates[self.moment].draws
        if self.allow_for_bias is None:
            return {"share": estimates.restrict_draws(draws, 0, 1)}
        if estimates.estimator is Estimator.ONE_STEP:
            draws = self.allow_for_bias(draws)
        # The model gives an empty stratum 1e-7 or less.
        return {"share": np.where(draws < 1e-6, 0.0, draws.clip(max=1))}


def _build_share_estimand(context: InferenceContext, stratum: int) -> StratumShare:
    moment, strata = context.design.build_share_moment(stratum), context.design.strata
    if not strata.has_varying_direction:
        return StratumShare(moment)
    return StratumShare(moment, partial(allow_for_direction_bias, context, strata.names[stratum]))


def _compute_primary_effect(context: InferenceContext, estimates: MomentEstimates) -> np.ndarray:
    estimand = MeanEffect(context, context.design.primary_contrast)
    return estimand.combine_moments(estimates)["effect"][:, 0]


def replace_effect_prior(context: InferenceContext, prior: Prior | None) -> InferenceContext:
    """Return a context whose reported estimates have `prior` on the primary effect."""
    if prior is None:
        return context.flat_context
    return context.with_effect_prior(EffectPrior(prior, _compute_primary_effect))


def build_context(posterior: Posterior, moment_draws: np.ndarray | None = None) -> InferenceContext:
    """Build the context of a fit, with its model's `effect_prior`."""
    context = InferenceContext(posterior, moment_draws)
    return replace_effect_prior(
        context, posterior.specification.effect_prior or posterior.edit_prior
    )


def compute_summary(context: InferenceContext, mode: Mode) -> dict[str, np.ndarray]:
    design = context.design

    def compute_effect(contrast: Contrast) -> EstimandResult:
        return compute_estimand(MeanEffect(context, contrast), context, mode=mode)

    effects = [compute_effect(contrast) for contrast in design.contrasts]
    variables = {"late": effects[0]["effect"][:, 0]}
    if (assignment_contrast := build_assignment_contrast(design)) is not None:
        variables["itt"] = compute_effect(assignment_contrast)["itt"][:, 0]
    if not design.supports(Capability.DISCRETE_STRATA):
        return variables | {"first_stage": effects[0]["first_stage"][:, 0]}
    if len(effects) > 1:
        variables["stratum_effect"] = np.hstack([effect["effect"] for effect in effects])
    share_estimands = [_build_share_estimand(context, k) for k in range(len(design.strata))]
    shares = np.hstack([compute_estimand(e, context, mode=mode)["share"] for e in share_estimands])
    if design.unidentified_shares:
        variables["effect_share"] = np.hstack([effect["first_stage"] for effect in effects])
    elif not design.strata.has_varying_direction:  # There it would bias the other shares.
        # Truncating a small share at 0 takes the sum away from 1.
        shares /= shares.sum(axis=1, keepdims=True)
    means = [compute_effect(contrast)["treated_mean"] for contrast in build_mean_contrasts(design)]
    return variables | {
        "stratum_share": shares,
        "treated_mean": effects[0]["treated_mean"][:, 0],
        "control_mean": effects[0]["control_mean"][:, 0],
        "outcome_mean": np.hstack(means),
    }


class SummaryRows(NamedTuple):
    """The three sections of the summary table. Each maps a row's label to its draws."""

    effects: dict[str, np.ndarray]
    shares: dict[str, np.ndarray]
    means: dict[str, np.ndarray]


def label_summary_rows(design: StudyDesign, variables: SummaryVariables) -> SummaryRows:
    primary, *others = design.contrasts
    effects = {design.get_effect_label(primary): variables["late"]}
    has_full_compliance = design.supports(Capability.FULL_COMPLIANCE)
    if "itt" in variables and not has_full_compliance:
        effects["intention to treat"] = variables["itt"]
    for index, contrast in enumerate(others, start=1):
        effects[design.get_effect_label(contrast)] = variables["stratum_effect"][:, index]
    if "first_stage" in variables:
        return SummaryRows(effects, {}, {design.first_stage_label: variables["first_stage"]})

    shares, subpopulations = {}, design.list_subpopulations()
    for index, contrast in enumerate(design.contrasts if design.unidentified_shares else ()):
        if contrast.name in subpopulations:
            label = f"share of {design.get_member_label(contrast)}"
            shares[label] = variables["effect_share"][:, index]
    for index, name in enumerate(design.strata.names):
        if name not in design.unidentified_shares and not has_full_compliance:
            shares[f"share of {quote_stratum_name(name)}"] = variables["stratum_share"][:, index]

    if has_full_compliance:
        mean_label = f"mean for {primary.name!r}" if others else "mean"
    elif primary.name == "complier":
        mean_label = "compliers' mean"
    elif primary.name in design.strata.names:
        mean_label = f"mean in {quote_stratum_name(primary.name)}"
    else:
        mean_label = f"compliers' mean for {primary.name!r}"
    means = {f"{mean_label}, {arm}": variables[f"{arm}_mean"] for arm in ("treated", "control")}
    return SummaryRows(effects, shares, means)
