"""Average effects under a linear marginal treatment effect (Brinch, Mogstad and Wiswall 2017).

A person is treated if their resistance u, uniform on (0, 1), is below P(treated | arm, x). Each
potential outcome's mean is assumed to be m_d(x) + b_d u, for any functions m_d. With the strata's
probabilities a, c and n at x, always-takers' mean resistance is (a + c) / 2 below that of
compliers, and never-takers' is (c + n) / 2 above it. So

    b_1 = E[a c (compliers' - always-takers' treated mean)] / E[a c (a + c) / 2]
    b_0 = E[n c (never-takers' - compliers' untreated mean)] / E[n c (c + n) / 2]

and each stratum's effect at x is the compliers', plus b_1 - b_0 times that distance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from pstrat.designs.base import StudyDesign
from pstrat.designs.moments import Moment, WeightFunction, build_population_moment
from pstrat.estimands.prediction import evaluate_contrast_draws
from pstrat.estimands.strata_means import (
    ALWAYS,
    NEVER,
    TREATED_COMPLIER,
    UNTREATED_COMPLIER,
    ComplianceEstimand,
)
from pstrat.inference.config import CONFIG
from pstrat.inference.estimates import MomentEstimates, repeat_draws
from pstrat.inference.ratios import MomentDraws
from pstrat.inference.summary_estimates import get_outcome_range

#: A row's residual is divided by its probability of complying, floored at this share of the mean.
#: Below it the model supplies the compliers' effect, and its posterior spread is added.
_MIN_RELATIVE_COMPLIANCE = 0.2


class _ConditionalMoments(NamedTuple):
    """The strata's probabilities and outcome totals given x. An absent stratum's are 0."""

    always: np.ndarray
    always_total: np.ndarray
    complier: np.ndarray
    treated_total: np.ndarray
    untreated_total: np.ndarray
    never: np.ndarray
    never_total: np.ndarray


type _Integrand = Callable[[_ConditionalMoments], np.ndarray]


@dataclass(frozen=True, eq=False)
class ExtrapolatedEffects(ComplianceEstimand):
    """The quantities "effects", "lower_bounds" and "upper_bounds", for the ATE, ATT and ATU.

    Also "late", the marginal treatment effect's "slope", and "always_share" and "never_share". An
    effect or the slope is NaN if it needs a stratum that the model lacks.
    """

    @cached_property
    def _base_moments(self) -> list[Moment | None]:
        """The moment of each field of `_ConditionalMoments`."""
        groups, absent = self.groups, (None, None)
        return [
            *groups.get(ALWAYS, absent),
            *groups[TREATED_COMPLIER],
            groups[UNTREATED_COMPLIER].total,
            *groups.get(NEVER, absent),
        ]

    @cached_property
    def _fitted(self) -> _ConditionalMoments:
        context = self.context.flat_context
        scores = context.mean_estimator.iterate_scores(list(filter(None, self._base_moments)))
        zeros = np.zeros(context.study.n_obs)
        return _ConditionalMoments(
            *(next(scores).plug_in[0] if moment else zeros for moment in self._base_moments)
        )

    @cached_property
    def _floored_compliance(self) -> np.ndarray:
        mean = np.average(self._fitted.complier, weights=self.context.study.weights)
        return np.maximum(self._fitted.complier, _MIN_RELATIVE_COMPLIANCE * mean)

    @cached_property
    def _functionals(self) -> dict[str, list[Moment]]:
        """By name, the moments whose sum is the mean of an integrand."""
        fitted, propensity = self._fitted, self.context.propensities[1]
        fitted_effect = (fitted.treated_total - fitted.untreated_total) / (fitted.complier + 1e-30)

        def compute_effect(m: _ConditionalMoments) -> np.ndarray:
            residual = m.treated_total - m.untreated_total - fitted_effect * m.complier
            return fitted_effect + residual / self._floored_compliance

        integrands: dict[str, _Integrand] = {
            "treated_share": lambda m: m.always + propensity * m.complier,
            "treated_complier_gain": lambda m: propensity * (m.treated_total - m.untreated_total),
        }
        if ALWAYS in self.groups:
            integrands |= {
                "always_level": lambda m: m.always * compute_effect(m),
                "always_distance": lambda m: -m.always * (m.always + m.complier) / 2,
                "always_gap": lambda m: m.always * m.treated_total - m.complier * m.always_total,
                "always_spread": lambda m: m.always * m.complier * (m.always + m.complier) / 2,
            }
        if NEVER in self.groups:
            integrands |= {
                "never_level": lambda m: m.never * compute_effect(m),
                "never_distance": lambda m: m.never * (m.complier + m.never) / 2,
                "never_gap": lambda m: m.complier * m.never_total - m.never * m.untreated_total,
                "never_spread": lambda m: m.never * m.complier * (m.complier + m.never) / 2,
            }
        return {
            name: self._linearise_integrand(integrand) for name, integrand in integrands.items()
        }

    def _linearise_integrand(self, integrand: _Integrand) -> list[Moment]:
        """Expand `integrand` to first order about the fitted moments, which keeps it orthogonal.

        The derivatives are complex steps, which are exact to rounding for a polynomial.
        """
        fitted, step, moments = self._fitted, 1e-20, []
        intercept = integrand(fitted)
        for name, values, moment in zip(fitted._fields, fitted, self._base_moments, strict=True):
            derivative = integrand(fitted._replace(**{name: values + 1j * step})).imag / step
            if moment is not None and derivative.any():
                moments.append(moment.with_weight_function(WeightFunction(derivative)))
                intercept = intercept - derivative * values
        population = build_population_moment(self.context.design.strata)
        return [*moments, population.with_weight_function(WeightFunction(intercept))]

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        weighted = (moment for moments in self._functionals.values() for moment in moments)
        return [*super().build_moments(design), *weighted]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        means: dict[str, MomentDraws] = {
            name: reduce(add, (estimates[moment] for moment in moments))
            for name, moments in self._functionals.items()
        }
        complier_share, treated_total = (estimates[m] for m in self.groups[TREATED_COMPLIER])
        complier_gain = treated_total - estimates[self.groups[UNTREATED_COMPLIER].total]
        zeros = 0 * complier_gain.draws
        slope = zeros + np.nan
        if ALWAYS in self.groups and NEVER in self.groups:
            slope = estimates.compute_ratio(means["always_gap"], means["always_spread"])
            slope = slope - estimates.compute_ratio(means["never_gap"], means["never_spread"])

        # Each stratum's share, and its contribution to the ATE: the estimate and the two bounds.
        shares = {"always": zeros, "never": zeros}
        contributions = dict.fromkeys(shares, np.array([zeros] * 3))
        lowest, highest = get_outcome_range(self.context)
        for name, label in (("always", ALWAYS), ("never", NEVER)):
            if label not in self.groups:
                continue
            share, total = (estimates[moment].draws for moment in self.groups[label])
            estimate = means[f"{name}_level"].draws + slope * means[f"{name}_distance"].draws
            estimate += self._draw_model_errors(getattr(self._fitted, name), len(zeros))
            bounds = np.array([total - highest * share, total - lowest * share])
            bounds = bounds if label == ALWAYS else -bounds[::-1]
            shares[name], contributions[name] = share, np.array([estimate, *bounds])

        treated_share = means["treated_share"].draws
        treated_gain = contributions["always"] + means["treated_complier_gain"].draws
        untreated_gain = (
            contributions["never"] + (complier_gain - means["treated_complier_gain"]).draws
        )
        unit = self.context.family.mean_units[1]
        effects, lower_bounds, upper_bounds = unit * np.concatenate(
            [
                treated_gain + untreated_gain,
                treated_gain / treated_share,
                untreated_gain / (1 - treated_share),
            ],
            axis=-1,
        )
        return {
            "effects": effects,
            "lower_bounds": lower_bounds,
            "upper_bounds": upper_bounds,
            "late": unit * estimates.compute_ratio(complier_gain, complier_share),
            "slope": unit * slope,
            "always_share": shares["always"],
            "never_share": shares["never"],
        }

    def _draw_model_errors(self, probabilities: np.ndarray, draw_count: int) -> np.ndarray | float:
        """Return the posterior spread of the part of E[probabilities * effect] left uncorrected."""
        context = self.context
        weights = context.study.weights / context.study.weights.sum() * probabilities
        weights = weights * (1 - self._fitted.complier / self._floored_compliance)
        if not weights.any():
            return 0.0
        pattern_weights = np.bincount(context.inputs.pattern_indices, weights)
        contrast = context.design.primary_contrast
        chunks = context.thin_posterior(CONFIG.correction_budget).iterate_chunks(
            lambda draws: evaluate_contrast_draws(context, contrast, draws)[:, 1] @ pattern_weights,
            context.marginal_rows,
        )
        draws = repeat_draws(np.concatenate(list(chunks)), draw_count)
        return (draws - draws.mean())[:, None]
