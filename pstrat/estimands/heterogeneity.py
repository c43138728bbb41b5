"""How an effect varies with its own held-out prediction: a test, and the Qini curve.

Both are covariances of the conditional effect with a function of the covariates that a refit to
the other folds supplies. They are zero if the effect is constant, whatever that function is.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption
from pstrat.designs.moments import ContrastMoments, Moment, WeightFunction
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.offer import ConditionalEffects, predict_row_effects
from pstrat.inference.cross_fitting import CrossFit
from pstrat.inference.engine import EstimandResult, Mode, compute_estimand
from pstrat.inference.estimates import MomentEstimates
from pstrat.inference.ratios import MomentDraws

QINI_SHARES = np.arange(11) / 10
#: The number of groups, by predicted effect, that the test's result tabulates.
GROUP_COUNT = 4


@dataclass(frozen=True, eq=False)
class WeightedEffects:
    """An effect's relation to each of several functions w of the covariates.

    Over the effect's own population, "covariance" is Cov(w, effect) and "weighted_effect" is
    E[w effect] / E[w]. "effect" is the average effect.
    """

    effect: MeanEffect
    functions: tuple[WeightFunction, ...]
    required_assumptions: frozenset[Assumption] = frozenset()

    @property
    def name(self) -> str:
        return self.effect.name

    @cached_property
    def _weighted_moments(self) -> list[ContrastMoments]:
        moments = self.effect.contrast_moments
        return [
            ContrastMoments(*(moment.with_weight_function(function) for moment in moments))
            for function in (None, *self.functions)
        ]

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [moment for moments in self._weighted_moments for moment in moments]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        numerator, denominator = stack_effect_moments(
            self.effect, estimates, self._weighted_moments[:1]
        )
        numerators, denominators = stack_effect_moments(
            self.effect, estimates, self._weighted_moments[1:]
        )
        effect = estimates.compute_ratio(numerator, denominator)
        # Subtracting the average first keeps its size out of the ratios' second-order terms.
        centred = estimates.compute_ratio(numerators - denominators * effect.mean(), denominator)
        mean_weights = denominators.draws.mean(axis=0) / max(denominator.draws.mean(), 1e-300)
        return {
            "effect": effect,
            "covariance": centred - mean_weights.clip(-1, 1) * (effect - effect.mean()),
            "weighted_effect": estimates.compute_ratio(numerators, denominators),
        }


def stack_effect_moments(
    effect: MeanEffect, estimates: MomentEstimates, moments: list[ContrastMoments]
) -> tuple[MomentDraws, MomentDraws]:
    """Return the numerators and denominators of `moments`, in the user's units."""
    denominators, treated, control = map(estimates.stack_moments, zip(*moments, strict=True))
    context = effect.context
    return (
        (treated - control) * context.family.mean_units[1],
        denominators * context.get_response_unit(moments[0].denominator.response),
    )


class _EffectRanking:
    """One refit's ranking of the rows, from the largest predicted effect. Ties share their ranks.

    Each method returns a value for each row, whose mean over the effect's population is known.
    """

    def __init__(self, predictions: ConditionalEffects, sampling_weights: np.ndarray) -> None:
        self._predictions = predictions
        self.weights = sampling_weights * predictions.denominators
        self.weights /= self.weights.sum()
        tie_codes = np.unique(-predictions.effects, return_inverse=True)[1]
        tie_shares = np.bincount(tie_codes, self.weights)
        self._tie_shares = tie_shares[tie_codes].clip(1e-300)
        self._shares_above = (np.cumsum(tie_shares) - tie_shares)[tie_codes]

    def select_top_share(self, share: float) -> np.ndarray:
        """Return the probability of being among the top `share`, which is also its mean."""
        return (share - self._shares_above).clip(0, self._tie_shares) / self._tie_shares

    def compute_area_weights(self) -> np.ndarray:
        """Return the integral of `select_top_share(q) - q` over q, whose mean is 0."""
        return 0.5 - self._shares_above - self._tie_shares / 2

    def compute_test_scores(self) -> np.ndarray:
        """Return the centred deviations of the effect, scaled by how well each row measures it."""
        denominators, effects = self._predictions
        scores = denominators * (effects - effects @ self.weights) * (np.ptp(effects) > 0)
        return scores - scores @ self.weights


class _HeldOutRankings:
    """The ranking of each fold's refit, and estimates that use each row's held-out one."""

    def __init__(self, effect: MeanEffect, cross_fit: CrossFit, sign: int = 1) -> None:
        self._effect, self._cross_fit = effect, cross_fit
        predictions = (predict_row_effects(effect, c) for c in cross_fit.fold_contexts)
        self.rankings = [
            _EffectRanking(p._replace(effects=sign * p.effects), effect.context.study.weights)
            for p in predictions
        ]
        self.weights = np.mean([ranking.weights for ranking in self.rankings], axis=0)

    def estimate_effects(self, fold_values: np.ndarray) -> EstimandResult:
        """Estimate `WeightedEffects` of functions of shape (n_functions, n_folds, n_rows)."""
        cross_fit = self._cross_fit
        functions = tuple(WeightFunction(cross_fit.select_held_out(v)) for v in fold_values)
        estimand = WeightedEffects(self._effect, functions)
        return compute_estimand(estimand, cross_fit.context, mode=Mode.DESIGN_BASED)

    def inflate_errors(self, draws: np.ndarray, fold_values: np.ndarray) -> np.ndarray:
        """Apply `CrossFit.inflate_errors` to each column of `draws`."""
        columns = [
            self._cross_fit.inflate_errors(column, values, self.weights)
            for column, values in zip(draws.T, fold_values, strict=True)
        ]
        return np.column_stack(columns)


class HeterogeneityDraws(NamedTuple):
    """Draws of the test's statistic (n_draws,), and of each group's effect (n_draws, n_groups).

    The statistic is the effect's covariance with a held-out score of variance 1. So it is at most
    the standard deviation of the conditional effects. The groups ascend in predicted effect.
    """

    statistic: np.ndarray
    group_effects: np.ndarray
    warnings: tuple[str, ...]


def estimate_heterogeneity(effect: MeanEffect, cross_fit: CrossFit) -> HeterogeneityDraws:
    held_out = _HeldOutRankings(effect, cross_fit)
    scores = np.array([ranking.compute_test_scores() for ranking in held_out.rankings])
    scores /= np.sqrt(cross_fit.select_held_out(scores) ** 2 @ held_out.weights) or 1
    top_shares = [
        [ranking.select_top_share(share) for ranking in held_out.rankings]
        for share in np.linspace(0, 1, GROUP_COUNT + 1)
    ]
    memberships = np.diff(top_shares, axis=0)[::-1]
    result = held_out.estimate_effects(np.concatenate([scores[None], memberships]))
    statistic = held_out.inflate_errors(result["covariance"][:, :1], scores[None])[:, 0]
    deviations = result["weighted_effect"][:, 1:] - result["effect"]
    deviations = held_out.inflate_errors(deviations, memberships - 1 / GROUP_COUNT)
    return HeterogeneityDraws(statistic, result["effect"] + deviations, result.warnings)


class QiniDraws(NamedTuple):
    """Draws of the gain at each of `QINI_SHARES`, and of the area above the line of no ranking.

    Attributes
    ----------
    gains : ndarray of shape (n_draws, n_shares)
    area : ndarray of shape (n_draws,)
    """

    gains: np.ndarray
    area: np.ndarray
    is_reduction: bool
    warnings: tuple[str, ...]


def estimate_qini_draws(effect: MeanEffect, cross_fit: CrossFit, minimize: bool) -> QiniDraws:
    """Estimate q E[effect] + Cov(1{in the top share q}, effect), and the latter's integral.

    With `minimize`, the effect is negated throughout, so that a gain is a fall in the outcome.
    """
    sign = -1 if minimize else 1
    held_out = _HeldOutRankings(effect, cross_fit, sign)
    rankings, inner_shares = held_out.rankings, QINI_SHARES[1:-1]
    fold_values = np.array(
        [
            *([r.select_top_share(share) - share for r in rankings] for share in inner_shares),
            [ranking.compute_area_weights() for ranking in rankings],
        ]
    )
    result = held_out.estimate_effects(fold_values)
    covariances = held_out.inflate_errors(result["covariance"], fold_values)
    gains = result["effect"] * QINI_SHARES + np.pad(covariances[:, :-1], ((0, 0), (1, 1)))
    return QiniDraws(sign * gains + 0.0, sign * covariances[:, -1], minimize, result.warnings)
