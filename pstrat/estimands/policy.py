"""Rules for whom to make an offer to, and their value against offering to nobody."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from pstrat.data.arguments import require_count
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.moments import Moment, MomentTerm, WeightFunction
from pstrat.estimands.offer import OfferEffect
from pstrat.estimands.policy_tree import MAX_DEPTH, search_policy_tree
from pstrat.estimands.prediction import evaluate_contrast_draws
from pstrat.estimands.tree_rules import LeafRule, find_leaf_indices
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.cross_fitting import CrossFit
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.estimates import MomentEstimates
from pstrat.model.inputs import EncodedRows, ModelInputs
from pstrat.sampling.draws import PaddedRows
from pstrat.sampling.posterior import PredictorDraws


@dataclass(frozen=True)
class PolicyOptions:
    """The arguments of `Fit.learn_policy`. The costs are in the outcome's units."""

    cost: float = 0.0
    uptake_cost: float = 0.0
    budget: float | None = None
    depth: int | None = None
    minimize: bool = False

    def __post_init__(self) -> None:
        for name, value in (("cost", self.cost), ("uptake_cost", self.uptake_cost)):
            if not isinstance(value, Real) or not np.isfinite(float(value)):
                raise ValueError(
                    f"{name} must be a finite number, in the outcome's units; got {value!r}."
                )
        if self.budget is not None and not (isinstance(self.budget, Real) and 0 < self.budget <= 1):
            raise ValueError(
                "budget must be the largest share of people to make an offer to, above 0 and at "
                f"most 1; got {self.budget!r}. Divide a number of offers by the number of people."
            )
        if not isinstance(self.minimize, bool | np.bool_):
            raise ValueError(f"minimize must be True or False; got {self.minimize!r}.")
        if self.depth is not None:
            require_count("depth", self.depth, 1)
            if self.depth > MAX_DEPTH:
                raise ValueError(
                    f"depth must be at most {MAX_DEPTH}; got {self.depth}. Leave it out for a "
                    "rule of any complexity."
                )


@dataclass(frozen=True, eq=False)
class OfferGain:
    """The net gain of an offer: its benefit, less its cost and that of the uptake that it adds."""

    effect: OfferEffect
    options: PolicyOptions

    def __post_init__(self) -> None:
        design = self.effect.context.design
        uptake_kinds = {Capability.BINARY_COMPLIANCE, Capability.DOSE, Capability.FULL_COMPLIANCE}
        if self.options.uptake_cost and not uptake_kinds & design.capabilities:
            raise UnsupportedEstimandError(
                f"uptake_cost={self.options.uptake_cost!r} needs an instrument with a binary "
                "treatment or a dose, and no intermediate=. Pass a cost for each offer as cost=."
            )

    @property
    def benefit_unit(self) -> float:
        """The benefit of one standardised unit of the outcome."""
        return (-1 if self.options.minimize else 1) * self.effect.context.family.mean_units[1]

    @cached_property
    def uptake_moment(self) -> Moment:
        """The offer's effect on the mean uptake."""
        design = self.effect.context.design
        if design.supports(Capability.DOSE):
            return design.build_contrast_moments(design.primary_contrast).denominator
        changes = (uptake[1] - uptake[0] for uptake in design.strata.uptake)
        terms = (MomentTerm(stratum, 0, change) for stratum, change in enumerate(changes))
        return Moment.from_terms(design.strata, terms)

    def predict_gains(self, context: InferenceContext, rows: PaddedRows) -> np.ndarray:
        """Return the posterior mean gain at `rows`, under the posterior of `context`."""

        def evaluate_draws(predictors: PredictorDraws) -> np.ndarray:
            values = evaluate_contrast_draws(context, self.effect.contrast, predictors)
            gains = self.benefit_unit * values.prod(axis=1, dtype=np.float64)
            if not self.options.uptake_cost:
                return gains
            uptake: Any = values[:, 0]
            if self.uptake_moment.response is None:
                shares = predictors.stratum_probabilities
                uptake = sum(t.coefficient * shares[t.stratum] for t in self.uptake_moment.terms)
            return gains - self.options.uptake_cost * uptake

        posterior = context.thin_posterior(CONFIG.mean_budget)
        return posterior.compute_mean(evaluate_draws, rows) - self.options.cost


@dataclass(frozen=True, eq=False)
class PolicyValue:
    """The quantity "value": E[offers(X) gain(X)], per person of the whole population."""

    gain: OfferGain
    offers: WeightFunction
    name: str = "a policy's value"
    required_assumptions: frozenset[Assumption] = frozenset()

    @cached_property
    def _coefficients(self) -> list[tuple[Moment, float]]:
        gain, options = self.gain, self.gain.options
        population, treated, control = gain.effect.contrast_moments
        terms = [
            (treated, gain.benefit_unit),
            (control, -gain.benefit_unit),
            (population, -options.cost),
        ]
        if options.uptake_cost:
            unit = gain.effect.context.get_response_unit(gain.uptake_moment.response)
            terms.append((gain.uptake_moment, -options.uptake_cost * unit))
        return [(moment.with_weight_function(self.offers), factor) for moment, factor in terms]

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [moment for moment, _ in self._coefficients]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        terms = [factor * estimates[moment].draws for moment, factor in self._coefficients]
        return {"value": np.sum(terms, axis=0)}


@dataclass(frozen=True)
class OfferRule:
    """Offer where the gain exceeds `threshold`; or, if there are `leaves`, by `leaf_offers`."""

    threshold: float = 0.0
    leaves: tuple[LeafRule, ...] = ()
    leaf_offers: tuple[bool, ...] = ()

    def select_rows(self, raw: np.ndarray, gains: np.ndarray | None) -> np.ndarray:
        """Return whether each row gets an offer. A tree needs only `raw`, the encoded columns."""
        if self.leaves:
            return np.array(self.leaf_offers)[find_leaf_indices(self.leaves, raw)]
        assert gains is not None
        return gains > self.threshold


def predict_offers(gain: OfferGain, rule: OfferRule, rows: EncodedRows) -> np.ndarray:
    """Apply `rule` to new rows. As in training, it ignores the effects of sampling units."""
    context, gains = gain.effect.context, None
    if not rule.leaves:
        is_fitted = (context.marginal_rows.padded.codes >= 0).any(axis=1, keepdims=True)
        marginal_rows = EncodedRows(rows.raw, np.where(is_fitted, rows.codes, -1).astype(np.int32))
        gains = gain.predict_gains(context, context.posterior.prepare_rows(marginal_rows))
    return rule.select_rows(rows.raw, gains)


@dataclass(frozen=True, eq=False)
class FittedRule:
    """A rule, with the `gains` that chose it and its `offers`, each of shape (n_rows,)."""

    rule: OfferRule
    gains: np.ndarray
    offers: np.ndarray

    @classmethod
    def from_pattern_gains(cls, rule: OfferRule, inputs: ModelInputs, gains: np.ndarray) -> Self:
        offers = rule.select_rows(inputs.patterns.raw, gains)
        return cls(rule, gains[inputs.pattern_indices], offers[inputs.pattern_indices])


def fit_offer_rule(
    gain: OfferGain, context: InferenceContext, column_indices: list[int]
) -> FittedRule:
    """Maximise the posterior mean gain of `context`, over the covariates of all of its rows."""
    inputs, options = context.inputs, gain.options
    gains = gain.predict_gains(context, context.marginal_rows)
    shares = np.bincount(inputs.pattern_indices, context.study.weights)
    shares /= shares.sum()
    budget = options.budget or 1.0
    if options.depth is None:
        rule = OfferRule(_find_budget_threshold(gains, shares, budget))
    else:
        tree = search_policy_tree(context, column_indices, gains, shares, options.depth, budget)
        rule = OfferRule(0.0, *tree)
    return FittedRule.from_pattern_gains(rule, inputs, gains)


def _find_budget_threshold(gains: np.ndarray, shares: np.ndarray, budget: float) -> float:
    """Return the least threshold, from 0, that at most the share `budget` of the gains exceed."""
    order = np.argsort(-gains)
    affordable_count = np.searchsorted(np.cumsum(shares[order]), budget + 1e-9, side="right")
    if affordable_count == len(gains):
        return 0.0
    # Rows with the first unaffordable gain are all excluded. The threshold lies midway to the next
    # gain, so that rounding in a later prediction cannot change a fitted row's offer.
    excluded_gain = gains[order[affordable_count]]
    if excluded_gain <= 0:
        return 0.0
    next_gain = gains[gains > excluded_gain].min(initial=2 * excluded_gain)
    return float(excluded_gain + next_gain) / 2


@dataclass(frozen=True, eq=False)
class CrossFittedRule:
    """A rule of all rows, and the offers (n_folds, n_rows) of those learned without each fold."""

    fitted: FittedRule
    cross_fit: CrossFit
    fold_offers: np.ndarray

    def estimate_value(self, gain: OfferGain) -> np.ndarray:
        """Return draws of the rule's value. Each row is scored under a rule that did not see it."""
        cross_fit, context = self.cross_fit, gain.effect.context
        offers = cross_fit.select_held_out(self.fold_offers)
        estimand = PolicyValue(gain, WeightFunction(offers))
        draws = compute_estimand(estimand, cross_fit.context, mode=Mode.DESIGN_BASED)["value"][:, 0]
        shares = context.study.weights / context.study.weights.sum()
        draws = cross_fit.inflate_errors(draws, self.fold_offers, shares)
        # The rule of all rows differs from those that were scored. The model's estimate of the
        # difference in value is optimistic, so it counts as error and is not added.
        gains = gain.predict_gains(context, context.marginal_rows)[context.inputs.pattern_indices]
        gap = ((self.fitted.offers - offers) * gains) @ shares
        errors = context.create_generator(stream=12).standard_normal(len(draws))
        return draws + gap * (errors - errors.mean())


def cross_fit_offer_rule(
    gain: OfferGain, cross_fit: CrossFit, column_indices: list[int]
) -> CrossFittedRule:
    fold_offers = [
        fit_offer_rule(gain, context, column_indices).offers for context in cross_fit.fold_contexts
    ]
    fitted = fit_offer_rule(gain, gain.effect.context, column_indices)
    return CrossFittedRule(fitted, cross_fit, np.array(fold_offers, float))
