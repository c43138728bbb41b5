"""Bounds on the effect in a stratum of an intermediate event, such as the always-survivors.

In each arm the stratum is a known share of one cell, but its rows are unknown. Its total outcome is
at most that of the highest such share, which for any threshold q(x) is at most

    E[q(X) P(stratum | X)] + E[1{in the cell} max(Y - q(X), 0)]

with equality when q is the right quantile. A constant q gives Lee's bounds, or Zhang and Rubin's.
A q that varies with the covariates tightens them, and a poor one costs width but not validity.

If the direction of monotonicity varies with the covariates, the total is a sum over the two
directions, each of which trims a different arm (Semenova's generalised Lee bounds).

With an instrument, the compliers in a cell take the cell's place (Chen and Flores 2015).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption
from pstrat.designs.moments import (
    OUTCOME,
    Moment,
    OutcomeFunction,
    WeightFunction,
)
from pstrat.estimands.trimming_thresholds import find_upper_thresholds
from pstrat.inference.estimates import MomentEstimates
from pstrat.inference.event_group import EventGroup, list_event_groups, predict_event_strata_share
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WeightedSample
from pstrat.results.bounds import Bounds, Limit

#: A linear combination of moments, as (coefficient, moment) pairs.
type LinearForm = list[tuple[float, Moment]]

#: A direction with a lower probability than this in every row is omitted.
_MIN_DIRECTION_PROBABILITY = 1e-6
#: Rows are split between the directions by their z-scores times this. A row on the wrong side
#: narrows the bounds, so the split is sharper than its probability, but still continuous.
_DIRECTION_SHARPNESS = 2.0
#: The standard error passes from the plain bound's to the tightened one's as their difference
#: crosses zero, over about this fraction of a standard error.
_BLENDING_SCALE = 0.5


class MeanBound(NamedTuple):
    """A bound on one arm's standardised mean outcome."""

    numerator: LinearForm
    denominator: LinearForm


class EffectBound(NamedTuple):
    """A bound on the effect: `treated` less `control`."""

    treated: MeanBound
    control: MeanBound


class _Membership(NamedTuple):
    """The part of the stratum that has one direction of monotonicity.

    Attributes
    ----------
    row_weights : ndarray of shape (n_rows,)
        Each row's weight in that direction.
    probability : ndarray of shape (n_rows,)
        The stratum's probability at each row's covariates, given that direction.
    form : LinearForm
        The same as moments. It holds where `support` is 1, and is 0 elsewhere.
    untrimmed_arm : int or None
        An arm in which the stratum is the whole cell.
    """

    row_weights: np.ndarray
    probability: np.ndarray
    form: LinearForm
    support: np.ndarray | float = 1.0
    untrimmed_arm: int | None = None

    def build_total(self, values: np.ndarray | float = 1.0) -> LinearForm:
        """Build the mean of a function of the covariates, times the part's probability."""
        return _weight_form(self.form, self.row_weights * self.support * values)


def _weight_form(form: LinearForm, weights: np.ndarray) -> LinearForm:
    if not np.ptp(weights):
        return [(coefficient * weights[0], moment) for coefficient, moment in form]
    function = WeightFunction(weights)
    return [(coefficient, moment.with_weight_function(function)) for coefficient, moment in form]


@dataclass(frozen=True, eq=False)
class TrimmingBounds:
    """The quantity "bounds": a plain lower and upper bound, and then a second pair.

    With covariates the second pair is tightened. Without, the first has exact sample quantiles for
    thresholds, and the second has smoothed ones and only informs the standard errors.

    Attributes
    ----------
    estimator : OneStepEstimator
        Its nuisance functions choose the thresholds.
    outcome_scale : tuple of float
        The origin and unit of the scale that `estimator` works on.
    increasing_probability : float, ndarray of shape (n_rows,) or None
        The probability that the treatment raises the event, or None to assume no monotonicity.
    has_dominance : bool
        Whether the stratum's mean is at least that of the rest of its cell, in each arm.
    defier_fraction : float
        The fraction of the smaller cell that would lack the event in the other arm.
    """

    estimator: OneStepEstimator
    sample: WeightedSample
    outcome_scale: tuple[float, float]
    stratum_name: str
    increasing_probability: np.ndarray | float | None
    has_dominance: bool = False
    defier_fraction: float = 0.0
    name: str = "the bounds"
    required_assumptions: frozenset[Assumption] = frozenset()

    def build_moments(self, design: StudyDesign | None = None) -> list[Moment]:
        forms = (form for bound in self._effect_bounds for mean in bound for form in mean)
        return list(dict.fromkeys(moment for form in forms for _, moment in form))

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        return {
            "bounds": np.hstack(
                self.evaluate_bounds(estimates.__getitem__, estimates.compute_ratio)
            )
        }

    def evaluate_bounds(
        self, get_estimate: Callable[[Moment], Any], divide: Callable[[Any, Any], Any]
    ) -> list[Any]:
        """Evaluate each bound on estimates that can be added and scaled."""

        def evaluate_form(form: LinearForm) -> Any:
            first, *others = (get_estimate(moment) * coefficient for coefficient, moment in form)
            return sum(others, first)

        def evaluate_mean(mean: MeanBound) -> Any:
            return divide(evaluate_form(mean.numerator), evaluate_form(mean.denominator))

        return [
            (evaluate_mean(treated) - evaluate_mean(control)) * self.outcome_scale[1]
            for treated, control in self._effect_bounds
        ]

    def build_result(
        self,
        limits: list[Limit],
        draws: np.ndarray | None = None,
        feasible_effect: float | None = None,
    ) -> Bounds:
        """Build the tightest bounds from each one's estimate and, for a fit, `draws`.

        `feasible_effect` is the estimate under principal ignorability. Whether or not that holds,
        its limit lies within the bounds, so only sampling error can exclude it. They are extended
        to it, which also keeps them from crossing.
        """
        values, errors = np.transpose(limits)
        sign = np.array([1, -1])  # Towards the other bound.
        gains = sign * (values[2:] - values[:2])
        if self._has_covariates:
            # A switch between the two standard errors would make the interval jump.
            weights = ndtr(gains / (_BLENDING_SCALE * np.maximum(errors[:2], errors[2:]) + 1e-300))
        else:
            # An exact threshold at the outcome's limit gives a constant, however near it is to
            # leaving that limit.
            gains, weights = 0 * gains, 1.0 * (errors[2:] > errors[:2])
        method = "Zhang and Rubin"
        if self.increasing_probability is not None and not self.has_dominance:
            method = "generalised Lee" if np.ndim(self.increasing_probability) else "Lee"

        estimand = f"Effect in {self.stratum_name}"
        if self.estimator.strata.has_joint_uptake:
            estimand, method = f"{estimand}, among compliers", "Chen and Flores"

        def build_bounds(ends: np.ndarray, second_weights: np.ndarray, suffix: str) -> Bounds:
            ends = ends.clip(-self._outcome_range, self._outcome_range)
            if feasible_effect is not None and not self.has_dominance:
                ends = sign * np.minimum(sign * ends, sign * feasible_effect)
            end_errors = errors[:2] + second_weights * (errors[2:] - errors[:2])
            end_errors = np.maximum(end_errors, self._min_std_error)
            end_draws = None
            if draws is not None:
                end_draws = draws[:, :2] + second_weights * (draws[:, 2:] - draws[:, :2])
                end_draws = ends + end_errors * _standardise_draws(end_draws)
            lower, upper = map(Limit, ends.tolist(), end_errors.tolist(), strict=True)
            return Bounds(
                lower_limits=(lower,),
                upper_limits=(upper,),
                n_obs=self.sample.study.n_obs,
                estimand=estimand,
                method=method + suffix,
                draws=end_draws,
                increasing_share=self._increasing_share,
            )

        if not self._has_covariates:
            return build_bounds(values[:2], weights, "")
        ends = values[:2] + sign * gains.clip(0)
        tightened = build_bounds(ends, weights, ", tightened by covariates")
        return replace(tightened, plain=build_bounds(values[:2], np.zeros(2), ""))

    def estimate_share(self) -> float:
        """Estimate the stratum's share, or without monotonicity its lower bound."""
        parts = self._list_memberships(is_tightened=False)
        return sum(self._estimate_form(part.build_total()) for part in parts)

    @property
    def _has_covariates(self) -> bool:
        return bool(self.sample.study.covariates.shape[1] or self.sample.study.groupings)

    @property
    def _increasing_share(self) -> float | None:
        if self.increasing_probability is None:
            return None
        return float(np.sum(self.sample.population_weights * self.increasing_probability).round(12))

    @cached_property
    def _increasing_weights(self) -> np.ndarray:
        assert self.increasing_probability is not None
        weights = ndtr(_DIRECTION_SHARPNESS * ndtri(self.increasing_probability))
        return np.broadcast_to(weights, self.sample.study.n_obs)

    @cached_property
    def _outcome_range(self) -> float:
        observation = self.estimator.observation
        return float(np.ptp(observation.exact_outcomes[observation.exact_weights > 0]))

    @property
    def _min_std_error(self) -> float:
        """The change that one more row, at the far end of the outcome's range, could make."""
        return self._outcome_range / self.sample.study.n_obs

    @cached_property
    def _effect_bounds(self) -> list[EffectBound]:
        bounds = []
        for is_second in (False, True):
            is_tightened = is_second and self._has_covariates
            is_smoothed = is_second or self._has_covariates
            parts = self._list_memberships(is_tightened)
            (control_min, control_max), (treated_min, treated_max) = (
                self._bound_arm_mean(arm, parts, is_tightened, is_smoothed) for arm in (0, 1)
            )
            if self.has_dominance:
                control_min, treated_min = self._build_cell_mean(0), self._build_cell_mean(1)
            bounds += [EffectBound(treated_min, control_max), EffectBound(treated_max, control_min)]
        return bounds

    @cached_property
    def _groups(self) -> list[EventGroup]:
        """By arm, the stratum's cell; with an instrument, the compliers in it."""
        return list_event_groups(self.estimator, self.stratum_name)

    def _build_cell_moment(self, arm: int, response: str | None = None) -> Moment:
        return self._groups[arm].build_moment(response)

    @cached_property
    def _population_moment(self) -> Moment:
        return Moment.from_event_strata(self.estimator.strata)

    def _estimate_form(self, form: LinearForm) -> float:
        coefficients, moments = zip(*form, strict=True)
        return float(self.estimator.estimate_moments(moments, self.sample).values[0] @ coefficients)

    def _list_memberships(self, is_tightened: bool) -> list[_Membership]:
        ones, name = np.ones(self.sample.study.n_obs), self.stratum_name
        cell_moments = [self._build_cell_moment(arm) for arm in (0, 1)]
        cell_probabilities = [group.probability for group in self._groups]
        if self.increasing_probability is None or name not in ("always", "never"):
            # The Frechet bound. It is the worst case without monotonicity, and with it, the exact
            # share of those whose event the treatment changes.
            form = [*((1.0, moment) for moment in cell_moments), (-1.0, self._population_moment)]
            population_share = predict_event_strata_share(self.estimator)
            probability = np.maximum(sum(cell_probabilities) - population_share, 0)
            if self.increasing_probability is None:
                support = 1.0 * (probability > 0) if is_tightened else 1.0
                return [_Membership(ones, probability, form, support)]
            increasing = self._increasing_weights
            weights = increasing if name == "if_treated" else 1 - increasing
            return [_Membership(weights, probability, form)]
        # In each direction the stratum is all of one arm's cell, but for any defiers.
        increasing, kept = self._increasing_weights, 1 - self.defier_fraction
        arm_weights = (increasing, 1 - increasing)[:: 1 if name == "always" else -1]
        return [
            _Membership(
                weights,
                kept * cell_probabilities[arm],
                [(kept, cell_moments[arm])],
                untrimmed_arm=None if self.defier_fraction else arm,
            )
            for arm, weights in enumerate(arm_weights)
            if weights.max() >= _MIN_DIRECTION_PROBABILITY
        ]

    def _build_cell_mean(self, arm: int) -> MeanBound:
        return MeanBound(
            [(1.0, self._build_cell_moment(arm, OUTCOME))], [(1.0, self._build_cell_moment(arm))]
        )

    def _standardise_outcomes(self, outcomes: np.ndarray) -> np.ndarray:
        origin, unit = self.outcome_scale
        return (outcomes - origin) / unit

    def _get_outcome_weights(self, arm: int) -> np.ndarray:
        """Return each row's weight in the distribution of the outcome in the arm's cell."""
        weights = np.abs(self.sample.arm_weights) * self.estimator.observation.exact_weights
        return weights * self._groups[arm].row_signs

    def _bound_arm_mean(
        self, arm: int, parts: list[_Membership], is_tightened: bool, is_smoothed: bool
    ) -> tuple[MeanBound, MeanBound]:
        """Return the least and the greatest mean outcome that the stratum can have in one arm."""
        share_form = [term for part in parts for term in part.build_total()]
        if self._estimate_form(share_form) <= 0:
            outcomes = self.estimator.observation.exact_outcomes[self._get_outcome_weights(arm) > 0]
            lower, upper = (
                MeanBound([(y, self._population_moment)], [(1.0, self._population_moment)])
                for y in self._standardise_outcomes(np.array([outcomes.min(), outcomes.max()]))
            )
            return lower, upper
        totals = [self._bound_part_total(arm, part, is_tightened, is_smoothed) for part in parts]
        lower, upper = (
            MeanBound([term for total in totals for term in total[end]], share_form)
            for end in (0, 1)
        )
        return lower, upper

    def _bound_part_total(
        self, arm: int, part: _Membership, is_tightened: bool, is_smoothed: bool
    ) -> tuple[LinearForm, LinearForm]:
        """Return the least and the greatest total outcome of one direction's part, in one arm."""
        outcome_moment = self._build_cell_moment(arm, OUTCOME)
        if arm == part.untrimmed_arm:
            total = _weight_form([(1.0, outcome_moment)], part.row_weights)
            return total, total
        outcomes = self._standardise_outcomes(self.estimator.observation.exact_outcomes)
        weights, cell_probabilities = self._get_outcome_weights(arm), self._groups[arm].probability
        fraction_error, fitted_means = None, None
        if is_smoothed:
            # That of a ratio of two arms' event rates, each estimated from this many events.
            effective_count = max(weights.sum() ** 2 / (weights @ weights), 1)
            rate = self.sample.population_weights @ cell_probabilities
            fraction_error = float(np.sqrt(2 * max(1 - rate, 0) / effective_count))
        if is_tightened:
            fractions = part.probability / np.maximum(cell_probabilities, 1e-6)
            fitted_means = self._groups[arm].mean
        else:
            cell_form = _weight_form([(1.0, self._build_cell_moment(arm))], part.row_weights)
            fraction = self._estimate_form(part.build_total()) / self._estimate_form(cell_form)
            fractions = np.full(len(outcomes), fraction)
            weights = weights * np.maximum(part.row_weights, _MIN_DIRECTION_PROBABILITY**2)

        def build_total(sign: int) -> LinearForm:
            signed_means = None if fitted_means is None else sign * fitted_means
            threshold = sign * find_upper_thresholds(
                sign * outcomes, weights, fractions, signed_means, fraction_error
            )
            excess = OutcomeFunction(
                lambda values: np.maximum(
                    sign * (self._standardise_outcomes(values) - threshold), 0
                )
            )
            excess_form: LinearForm = [(sign, outcome_moment.with_outcome_function(excess))]
            return [*part.build_total(threshold), *_weight_form(excess_form, part.row_weights)]

        return build_total(-1), build_total(1)


def _standardise_draws(draws: np.ndarray) -> np.ndarray:
    """Give each column mean 0 and variance 1. A constant column becomes normal quantiles."""
    quantiles = ndtri((np.arange(len(draws)) + 0.5) / len(draws))[:, None]
    draws = np.where(np.ptp(draws, axis=0) > 1e-9 * np.abs(draws).max(), draws, quantiles)
    return (draws - draws.mean(axis=0)) / draws.std(axis=0)
