"""Expressing a moment in terms of the cells, which are all that the data show.

A cell shows the sum of its strata's probabilities, and the sum of those times their means.
"""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from pstrat.designs.moments import Moment, MomentTerm
from pstrat.designs.strata import Strata


class Strategy(Enum):
    """How one part of a moment follows from the cells."""

    #: It is a linear combination of the cells' sums.
    CELL_SUMS = auto()
    #: It is a probability of some strata, times the mean that they share with others in their cell.
    SHARED_MEAN = auto()
    #: It is one stratum's probability, times the mean of its members who have an outcome.
    RESPONDENT_MEAN = auto()


class MomentPart(NamedTuple):
    """One summand of a moment.

    Attributes
    ----------
    cell_coefficients : ndarray of shape (n_cells,)
        The linear combination of cells, or the least-squares one if `is_exact` is false.
    mean_coefficients : ndarray of shape (n_cells,) or None
        For `Strategy.SHARED_MEAN`, the combination that gives all the strata with that mean.
    decreasing_coefficients : ndarray of shape (n_cells,) or None
        The combination where the treatment lowers the event, if the direction varies and changes
        it. `cell_coefficients` then holds where the treatment raises the event.
    """

    strategy: Strategy
    cell_coefficients: np.ndarray
    is_exact: bool
    mean_coefficients: np.ndarray | None = None
    decreasing_coefficients: np.ndarray | None = None


def decompose_moment(
    strata: Strata, moment: Moment, is_missing_by_stratum: bool = False
) -> tuple[MomentPart, ...]:
    """Split a moment into parts that each follow from the cells by one strategy."""
    return _decompose_terms(strata, moment.terms, moment.response is None, is_missing_by_stratum)


def is_moment_identified(
    strata: Strata, moment: Moment, is_missing_by_stratum: bool = False
) -> bool:
    return all(part.is_exact for part in decompose_moment(strata, moment, is_missing_by_stratum))


@cache
def _decompose_terms(
    strata: Strata, terms: tuple[MomentTerm, ...], is_probability: bool, is_missing_by_stratum: bool
) -> tuple[MomentPart, ...]:
    if is_probability:
        return (_build_part(Strategy.CELL_SUMS, strata, terms, False),)
    if strata.is_ignorable:
        terms_by_holders: dict[tuple[MomentTerm, ...], list[MomentTerm]] = {}
        for term in terms:
            holders = (MomentTerm(s, term.arm) for s in strata.get_mean_holders(*term[:2]))
            terms_by_holders.setdefault(tuple(holders), []).append(term)
        return tuple(
            _build_part(Strategy.SHARED_MEAN, strata, shared_terms, False)._replace(
                mean_coefficients=solve_total_coefficients(strata, holders)
            )
            for holders, shared_terms in terms_by_holders.items()
        )
    if is_missing_by_stratum:
        return tuple(_build_part(Strategy.RESPONDENT_MEAN, strata, [term], True) for term in terms)
    return (_build_part(Strategy.CELL_SUMS, strata, terms, True),)


def solve_total_coefficients(strata: Strata, terms: Sequence[MomentTerm]) -> np.ndarray:
    """Return the combination of cells whose distribution of the outcome is that of `terms`."""
    return _solve_for_cells(strata, terms, has_response=True)[0]


def _build_part(
    strategy: Strategy, strata: Strata, terms: Sequence[MomentTerm], has_response: bool
) -> MomentPart:
    if not strata.has_varying_direction:
        return MomentPart(strategy, *_solve_for_cells(strata, terms, has_response))
    (increasing, is_exact), (decreasing, is_also_exact) = (
        _solve_for_cells(strata, terms, has_response, strata.get_index(name))
        for name in ("if_control", "if_treated")
    )
    if np.allclose(increasing, decreasing):
        return MomentPart(strategy, increasing, is_exact and is_also_exact)
    # Only the score of a probability mixes the two directions.
    is_exact = is_exact and is_also_exact and not has_response
    return MomentPart(strategy, increasing, is_exact, decreasing_coefficients=decreasing)


def _solve_for_cells(
    strata: Strata,
    terms: Sequence[MomentTerm],
    has_response: bool,
    empty_stratum: int | None = None,
) -> tuple[np.ndarray, bool]:
    """Return the cells' coefficients that reproduce `terms`, and whether they do so exactly."""

    def get_unknown(stratum: int, arm: int) -> tuple[int, str | None]:
        return stratum, strata.mean_labels[stratum][arm] if has_response else None

    cell_unknowns = [
        [
            get_unknown(stratum, cell.arm)
            for stratum in strata.get_cell_members(cell)
            if stratum != empty_stratum
        ]
        for cell in strata.cells
    ]
    unknowns = list(dict.fromkeys(unknown for row in cell_unknowns for unknown in row))
    incidence = np.array([[unknown in row for row in cell_unknowns] for unknown in unknowns], float)
    requested = np.zeros(len(unknowns))
    for term in terms:
        if term.stratum != empty_stratum:
            requested[unknowns.index(get_unknown(term.stratum, term.arm))] += term.coefficient
    coefficients = np.linalg.lstsq(incidence, requested, rcond=None)[0]
    return coefficients.round(12), bool(np.allclose(incidence @ coefficients, requested))
