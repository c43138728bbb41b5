"""Moments: the population averages from which every estimand is computed."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pstrat.designs.strata import EVENTS, Cell, Strata

#: The names of the responses whose means a design can contrast.
OUTCOME, DOSE = "outcome", "dose"
#: The indicator of a missing outcome. It is not modelled, so its moments need an outcome function.
IS_MISSING = "is_missing"


class MomentTerm(NamedTuple):
    """One stratum in one arm, with its coefficient in a moment."""

    stratum: int
    arm: int
    coefficient: float = 1.0


@dataclass(frozen=True, eq=False)
class OutcomeFunction:
    """A function f of a response, such as an indicator of a threshold.

    Attributes
    ----------
    evaluate : callable
        Maps the response of every row, in the user's units, to an array of shape (n_rows,). With
        censored times, the response is the restricted time, or the time lost to the fit's cause.
    compute_model_mean : callable or None
        Maps a family, its predictor and its log shape to the mean of f. It is given only if the
        family determines that mean.
    """

    evaluate: Callable[[np.ndarray], np.ndarray]
    compute_model_mean: Callable[[Any, Any, Any], Any] | None = None


@dataclass(frozen=True, eq=False)
class EventTimeFunction(OutcomeFunction):
    """A function of the unrestricted time of an event, which is infinity if there is none.

    It is the same for every row, so `evaluate` takes an array of any length.

    Attributes
    ----------
    cause : int or None
        The code of the events that count. By default, all do.
    """

    cause: int | None = None


@dataclass(frozen=True, eq=False)
class WeightFunction:
    """A function w of the covariates, given as its `values` of shape (n_rows,)."""

    values: np.ndarray


@dataclass(frozen=True)
class Moment:
    """The sum over `terms` of coefficient * E[w(X) 1{S = stratum} f(Y(arm))].

    Attributes
    ----------
    response : str or None
        The name of Y. With None, f(Y) is 1 and the moment is a probability of the strata.
    outcome_function : OutcomeFunction or None
        By default, the response itself on the model's standardised scale.
    weight_function : WeightFunction or None
        By default, 1.
    """

    terms: tuple[MomentTerm, ...]
    response: str | None = None
    outcome_function: OutcomeFunction | None = None
    weight_function: WeightFunction | None = None

    @classmethod
    def from_terms(
        cls, strata: Strata, terms: Iterable[MomentTerm], response: str | None = None
    ) -> Self:
        """Build the canonical form, in which moments that exclusion equates compare equal."""
        coefficients: Counter[tuple[int, int]] = Counter()
        for stratum, arm, coefficient in terms:
            labels = strata.mean_labels[stratum]
            first_arm = 0 if response is None else labels.index(labels[arm])
            coefficients[stratum, first_arm] += coefficient  # type: ignore[assignment]
        merged = (MomentTerm(*key, value) for key, value in sorted(coefficients.items()) if value)
        return cls(tuple(merged), response)

    @classmethod
    def from_cell(cls, strata: Strata, cell: Cell, response: str | None = None) -> Self:
        """Build the moment of all the strata that have the cell's uptake in the cell's arm."""
        terms = (MomentTerm(stratum, cell.arm) for stratum in strata.get_cell_members(cell))
        return cls.from_terms(strata, terms, response)

    @classmethod
    def from_event_strata(
        cls, strata: Strata, condition: tuple[int, int] | None = None, response: str | None = None
    ) -> Self:
        """Build the moment of the strata of `EVENTS`, or of those with one (arm, event).

        They are everyone or, with an instrument, the compliers.
        """
        arm, event = condition or (0, None)
        terms = (
            MomentTerm(stratum, arm)
            for stratum, name in enumerate(strata.names)
            if name in EVENTS and event in (None, EVENTS[name][arm])
        )
        return cls.from_terms(strata, terms, response)

    def with_outcome_function(self, outcome_function: OutcomeFunction | None) -> Self:
        return replace(self, outcome_function=outcome_function)

    def with_weight_function(self, weight_function: WeightFunction | None) -> Self:
        return replace(self, weight_function=weight_function)

    @property
    def is_modelled(self) -> bool:
        """Whether each posterior draw determines the moment."""
        return self.outcome_function is None or self.outcome_function.compute_model_mean is not None


class ContrastMoments(NamedTuple):
    """The moments of an effect, which equals (treated - control) / denominator."""

    denominator: Moment
    treated: Moment
    control: Moment


def build_population_moment(strata: Strata) -> Moment:
    """Build the sum of every stratum's probability, whose value is 1."""
    return Moment.from_terms(strata, (MomentTerm(index, 0) for index in range(len(strata))))
