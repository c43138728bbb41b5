"""The effect of an offer: of assignment to arm 1, on everyone, whatever their uptake."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pstrat.data.arguments import require_choice
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.contrasts import Comparison, Contrast, StratumNames
from pstrat.designs.moments import ContrastMoments, build_population_moment
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.prediction import evaluate_contrast_draws
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.population import WHOLE_STUDY
from pstrat.sampling.posterior import PredictorDraws


@dataclass(frozen=True, eq=False)
class OfferEffect(MeanEffect):
    """The intention-to-treat effect, as a contrast of every stratum with a denominator of 1."""

    @property
    def name(self) -> str:
        return "the effect of an offer"

    @property
    def cause_label(self) -> str:
        return "an offer"

    @property
    def member_label(self) -> str:
        return "members"

    @property
    def population_label(self) -> str:
        return "everyone"

    @property
    def contrast_moments(self) -> ContrastMoments:
        population_moment = build_population_moment(self.context.design.strata)
        return super().contrast_moments._replace(denominator=population_moment)


def build_offer_effect(context: InferenceContext, analysis_name: str) -> OfferEffect:
    strata = context.design.strata
    if len(strata.arms) > 2:
        raise UnsupportedEstimandError(
            f"{analysis_name} needs two arms, an offer and a control; this model has "
            f"{len(strata.arms)}. Fit two arms at a time."
        )
    contrast = Contrast("offer", tuple(Comparison(s, 1, 0) for s in range(len(strata))))
    if not contrast.has_outcomes(strata):
        raise UnsupportedEstimandError(
            f"{analysis_name} needs an outcome that exists for everyone in both arms, and this "
            "one is truncated by intermediate=. Fit a composite outcome, defined in every row."
        )
    return OfferEffect(context, contrast)


def select_mean_effect(
    context: InferenceContext, of: str, stratum: StratumNames = None, estimand: str = "population"
) -> MeanEffect:
    """Return the estimand that the arguments of a `Fit` method select."""
    require_choice("of", of, ("treatment", "offer"))
    if of == "treatment":
        return MeanEffect(context, context.design.get_contrast(stratum))
    if stratum is not None or estimand in ("sample", "treated"):
        argument = f"estimand={estimand!r}" if stratum is None else f"stratum={stratum!r}"
        raise ValueError(
            f"of='offer' is an effect on everyone, so {argument} cannot apply. Pass one of the two."
        )
    return build_offer_effect(context, "of='offer'")


class ConditionalEffects(NamedTuple):
    """Posterior means at each fitted row, of shape (n_rows,).

    Attributes
    ----------
    denominators : ndarray
        The integrand of the effect's denominator, such as P(complier | x). It is not negative.
    effects : ndarray
        In the outcome's units.
    """

    denominators: np.ndarray
    effects: np.ndarray


def predict_row_effects(estimand: MeanEffect, context: InferenceContext) -> ConditionalEffects:
    """Evaluate `estimand` given the covariates, under the posterior of `context`."""

    def evaluate_draws(predictors: PredictorDraws) -> np.ndarray:
        values = evaluate_contrast_draws(context, estimand.contrast, predictors)
        if isinstance(estimand, OfferEffect):
            values[:, 1], values[:, 0] = values.prod(axis=1), 1
        return values

    means = context.thin_posterior(CONFIG.mean_budget).compute_mean(
        evaluate_draws, context.marginal_rows
    )
    denominators, effects = means[:, context.inputs.pattern_indices]
    return ConditionalEffects(denominators.clip(1e-9), context.family.mean_units[1] * effects)


def compute_row_contributions(effect: MeanEffect) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's summand of the one-step numerator and denominator, in the user's units."""
    context, moments = effect.context.flat_context, effect.contrast_moments
    sample = context.weight_population(WHOLE_STUDY, CONFIG.unmodelled_taper_factor)
    denominator, treated, control = (
        sample.population_weights * plug_in[0] + sample.arm_weights * residuals[0]
        for plug_in, residuals in context.mean_estimator.iterate_scores(moments)
    )
    return (
        context.family.mean_units[1] * (treated - control),
        context.get_response_unit(moments.denominator.response) * denominator,
    )
