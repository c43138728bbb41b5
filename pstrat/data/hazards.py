"""Hazard regression on adaptively selected splines (Kooperberg, Stone and Truong 1995).

A row's hazard is its cell's nonparametric hazard times a factor for each time interval. The log of
that factor is a sum of products of basis functions of the covariates, the cell and the time, which
score tests select. Each grouping adds a gamma frailty. With no evidence of dependence, the factor
is exactly 1. The fit uses no random numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from pstrat.data.linear import Array, standardize_columns

#: The periods, each with a third of the events, in which a term may apply. The first is all three.
_PERIOD_MASKS = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 1], [1, 1, 0], [0, 1, 1]], np.float64)
#: Terms are selected on at most this many rows, and this many values of basis functions.
_MAX_TRAINING_ROWS, _MAX_BASIS_VALUES = 20_000, 2e7
_MAX_SELECTED_TERMS, _MAX_PRODUCT_DEGREE = 24, 3
#: The strongest covariates, whose products are candidates even without a selected main effect.
_MAX_LINEAR_PARENTS = 12
#: The main effects, and the products, that get an exact score test in each step.
_SHORTLIST_SIZE = 10
#: The prior precision of a selected term. It keeps the hazard positive where there is no event.
_TERM_PRECISION = 0.2
_MAX_NEWTON_STEPS, _FRAILTY_ITERATIONS = 12, 4


@dataclass(frozen=True, eq=False)
class HazardData:
    """One kind of exit from follow-up, by row and time interval.

    Attributes
    ----------
    counts, exposures : ndarray of shape (n_rows, n_intervals)
        The weighted exits, and their expectations under the cell's own hazard.
    cell_codes : ndarray of shape (n_rows,)
    """

    counts: Array
    exposures: Array
    cell_codes: np.ndarray

    @cached_property
    def cell_rows(self) -> list[np.ndarray]:
        return [
            np.flatnonzero(self.cell_codes == code) for code in range(self.cell_codes.max() + 1)
        ]

    @cached_property
    def _cell_counts(self) -> list[Array]:
        return [self.counts[rows].sum(axis=0) for rows in self.cell_rows]

    def normalize_factors(self, factors: Array) -> Array:
        """Rescale `factors`, so that each cell expects its observed exits in each interval."""
        expected = self.exposures * factors
        scales = [
            (counts + 1e-12) / (expected[rows].sum(axis=0) + 1e-12)
            for rows, counts in zip(self.cell_rows, self._cell_counts, strict=True)
        ]
        return factors * np.array(scales)[self.cell_codes]


class HazardBasis:
    """The basis functions of the covariates, which every hazard of a study shares.

    Parameters
    ----------
    covariates : ndarray of shape (n_rows, n_covariates)
    cell_indicators : list of ndarray of shape (n_rows,)
        The arms and cells, within which a covariate may have an effect of its own.
    row_order : ndarray of shape (n_rows,)
        An order that the rows' values determine, from which the training rows are thinned.
    """

    def __init__(
        self, covariates: Array, cell_indicators: list[np.ndarray], row_order: np.ndarray
    ) -> None:
        columns = [column for column in covariates.T if np.ptp(column) > 0]
        self._functions = [_bind_column(standardize_columns(c).clip(-4, 4)) for c in columns]
        self.linear_count = len(columns)
        for column in columns:
            self._functions += _build_nonlinear_functions(column)
        self.main_count = len(self._functions)
        self._functions += [_bind_column(1.0 * indicator) for indicator in cell_indicators]
        row_limit = min(_MAX_TRAINING_ROWS, _MAX_BASIS_VALUES / max(len(self._functions), 1))
        self.training_rows = row_order[:: int(np.ceil(len(row_order) / row_limit))]

    @cached_property
    def training_values(self) -> Array:
        """Shape (n_functions, n_training_rows)."""
        return np.array([function(self.training_rows) for function in self._functions])

    def evaluate_product(self, function_indices: Sequence[int]) -> Array:
        """Return the product of some basis functions, at every row."""
        return np.prod([self._functions[index](slice(None)) for index in function_indices], axis=0)


type _BasisFunction = Callable[[np.ndarray | slice], Array]


def _bind_column(column: Array, transform: Callable[[Array], Array] = np.asarray) -> _BasisFunction:
    return lambda rows: transform(column[rows])


def _build_nonlinear_functions(column: Array) -> list[_BasisFunction]:
    """Return steps and hinges of the column's normal scores, or a binary column's indicators."""
    _, value_index, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(counts) == 2:
        return [_bind_column(1.0 * (value_index == index)) for index in (0, 1)]
    scores = special.ndtri((np.cumsum(counts) - counts / 2) / len(column)).clip(-3, 3)[value_index]
    transforms: list[Callable[..., Array]] = [np.abs]
    for knot in np.unique(np.quantile(scores, np.arange(1, 8) / 8, method="lower")):
        transforms.append(lambda values, knot=knot: 1.0 * (values > knot))
    for knot in (-0.67, 0.0, 0.67):
        for sign in (-1, 1):
            transforms.append(lambda values, knot=knot, sign=sign: (sign * (values - knot)).clip(0))
    return [_bind_column(scores, transform) for transform in transforms]


class _HazardTerm(NamedTuple):
    """A product of basis functions, within the periods of one row of `_PERIOD_MASKS`."""

    function_indices: tuple[int, ...]
    mask_index: int = 0
    precision: float = _TERM_PRECISION


class _HazardRegression:
    """A penalised Poisson regression, with an intercept for each cell and interval profiled out."""

    def __init__(self, data: HazardData, basis: HazardBasis) -> None:
        rows = basis.training_rows
        self._data = HazardData(data.counts[rows], data.exposures[rows], data.cell_codes[rows])
        self._basis, self._values = basis, basis.training_values
        self._squared_values = self._values**2
        totals = data.counts.sum(axis=0)
        periods = (3 * (np.cumsum(totals) - totals / 2) / totals.sum()).astype(int).clip(0, 2)
        self._interval_masks, self._period_matrix = _PERIOD_MASKS[:, periods], np.eye(3)[periods]
        self._terms: list[_HazardTerm] = []
        self._coefficients = np.zeros(0)
        self._expected = self._data.exposures * self._data.normalize_factors(
            np.ones(self._data.counts.shape)
        )

    def fit_log_factors(self) -> Array | float:
        """Select the terms, and return their sum at every row: (n_rows, n_intervals), or 0."""
        parents = self._add_linear_terms()
        for _ in range(_MAX_SELECTED_TERMS):
            if (term := self._select_term(parents)) is None:
                break
            self._add_terms([term])
            if len(term.function_indices) < _MAX_PRODUCT_DEGREE and term not in parents:
                parents.append(term)
        return sum(
            np.outer(
                coefficient * self._basis.evaluate_product(term.function_indices),
                self._interval_masks[term.mask_index],
            )
            for term, coefficient in zip(self._terms, self._coefficients, strict=True)
        )

    def _add_linear_terms(self) -> list[_HazardTerm]:
        """Add every covariate, under an empirical Bayes ridge penalty, if they matter jointly.

        Selection alone would miss many weak effects. Returns the parents of the first products.
        """
        terms = [_HazardTerm((index,)) for index in range(self._basis.linear_count)]
        scores, information = self._compute_derivatives(terms, self._evaluate_terms(terms))
        variances = np.diag(information) + 1e-9
        statistics = scores**2 / variances
        if (excess := statistics.sum() - len(terms)) > 2 * np.sqrt(2 * len(terms)):
            precision = max(variances.sum() / excess, 1.0)
            self._add_terms([term._replace(precision=precision) for term in terms])
        return [
            *(_HazardTerm((), mask_index) for mask_index in range(len(_PERIOD_MASKS))),
            *(_HazardTerm((index,)) for index in range(self._basis.main_count, len(self._values))),
            *(terms[index] for index in np.argsort(-statistics)[:_MAX_LINEAR_PARENTS]),
        ]

    def _select_term(self, parents: list[_HazardTerm]) -> _HazardTerm | None:
        """Return the candidate that most exceeds its threshold, twice the log of their number."""
        statistics = self._screen_products(parents)
        main_effects, products = (
            np.argsort(-part.ravel())[:_SHORTLIST_SIZE] for part in (statistics[0], statistics[1:])
        )
        function_count = len(self._values)
        shortlist = [
            _HazardTerm((*parents[parent].function_indices, index), parents[parent].mask_index)
            for parent, index in zip(
                *np.divmod([*main_effects, *(products + function_count)], function_count),
                strict=True,
            )
        ]
        family_sizes = [function_count] * len(main_effects) + [statistics.size] * len(products)
        terms, size = [*self._terms, *shortlist], len(self._terms)
        scores, information = self._compute_derivatives(terms, self._evaluate_terms(terms))
        information += np.diag([term.precision for term in terms])
        cross = information[:size, size:]
        explained = np.sum(cross * np.linalg.solve(information[:size, :size], cross), axis=0)
        margins = scores[size:] ** 2 / (np.diag(information)[size:] - explained)
        margins -= 2 * np.log(family_sizes)
        return shortlist[margins.argmax()] if margins.max() > 0 else None

    def _screen_products(self, parents: list[_HazardTerm]) -> Array:
        """Return score statistics (n_parents, n_functions) that ignore the selected terms."""
        columns = self._evaluate_terms(parents)
        masks = self._interval_masks[[parent.mask_index for parent in parents]]
        residuals = columns * (masks @ (self._data.counts - self._expected).T)
        weights = columns**2 * (masks @ self._expected.T)
        totals = weights.sum(axis=1, keepdims=True) + 1e-12
        means = weights @ self._values.T / totals
        scores = residuals @ self._values.T - means * residuals.sum(axis=1, keepdims=True)
        return scores**2 / (weights @ self._squared_values.T - totals * means**2 + _TERM_PRECISION)

    def _evaluate_terms(self, terms: list[_HazardTerm]) -> Array:
        return np.array([self._values[list(term.function_indices)].prod(axis=0) for term in terms])

    def _compute_derivatives(self, terms: list[_HazardTerm], columns: Array) -> tuple[Array, Array]:
        """Return the unpenalised score and information of `terms`, whose values are `columns`."""
        mask_indices, expected = [term.mask_index for term in terms], self._expected
        masks = self._interval_masks[mask_indices]
        scores = np.sum(masks * (columns @ (self._data.counts - expected)), axis=1)
        information = np.zeros((len(terms), len(terms)))
        for period, weights in enumerate((expected @ self._period_matrix).T):
            is_active = _PERIOD_MASKS[mask_indices, period]
            information += np.outer(is_active, is_active) * ((columns * weights) @ columns.T)
        for rows in self._data.cell_rows:
            sums = masks * (columns[:, rows] @ expected[rows])
            information -= sums / (expected[rows].sum(axis=0) + 1e-12) @ sums.T
        return scores, information

    def _add_terms(self, terms: list[_HazardTerm]) -> None:
        """Add `terms`, and refit every coefficient by Newton's method."""
        self._terms += terms
        self._coefficients = np.append(self._coefficients, np.zeros(len(terms)))
        columns = self._evaluate_terms(self._terms)
        masks = self._interval_masks[[term.mask_index for term in self._terms]]
        precisions = np.array([term.precision for term in self._terms])
        for _ in range(_MAX_NEWTON_STEPS):
            scores, information = self._compute_derivatives(self._terms, columns)
            scores -= precisions * self._coefficients
            step = np.linalg.solve(information + np.diag(precisions), scores)
            self._coefficients += step / max(1, np.abs(step).max())
            factors = _compute_factors((columns.T * self._coefficients) @ masks)
            self._expected = self._data.exposures * self._data.normalize_factors(factors)
            if step @ scores < 0.01:
                break


def _compute_factors(log_factors: Array | float) -> Array:
    return np.exp(np.clip(log_factors, -15, 15))


def _estimate_frailties(data: HazardData, level_codes: np.ndarray) -> tuple[Array, Array]:
    """Return each row's posterior mean gamma frailty, of shape (n_rows, 1), with and without it.

    Leaving a row out keeps a small level from predicting that row's own exit.
    """
    row_counts, frailties = data.counts.sum(axis=1), np.ones((len(level_codes), 1))
    observed, variance = np.bincount(level_codes, row_counts), None
    for _ in range(_FRAILTY_ITERATIONS):
        row_expected = np.sum(data.exposures * data.normalize_factors(frailties), axis=1)
        row_expected /= frailties[:, 0]
        expected = np.bincount(level_codes, row_expected)
        if variance is None:
            # Products of distinct rows' residuals have mean 0 if the levels do not differ.
            squares = np.bincount(level_codes, (row_counts - row_expected) ** 2)
            pair_weight = expected @ expected - row_expected @ row_expected
            excess = np.sum((observed - expected) ** 2 - squares) - np.sqrt(2 * abs(pair_weight))
            variance = max(float(excess), 0.0) / (abs(pair_weight) + 1e-9)
        frailties = ((1 + variance * observed) / (1 + variance * expected))[level_codes, None]
    assert variance is not None
    other_observed, other_expected = observed[level_codes], expected[level_codes]
    held_out = (1 + variance * (other_observed - row_counts).clip(0)) / (
        1 + variance * (other_expected - row_expected).clip(0)
    )
    return frailties, held_out[:, None]


def fit_relative_hazards(
    data: HazardData, basis: HazardBasis, groupings: Sequence[np.ndarray]
) -> Array:
    """Return each row's factor on its cell's hazard, of shape (n_rows, n_intervals).

    `groupings` holds each row's level code, for each factor that gets a frailty.
    """
    factors = np.ones(data.counts.shape)
    if not data.counts.any():
        return factors
    if basis.linear_count:
        factors *= _compute_factors(_HazardRegression(data, basis).fit_log_factors())
    held_out_ratios = np.ones((len(factors), 1))
    for level_codes in groupings:
        exposures = data.exposures * data.normalize_factors(factors)
        frailties, held_out = _estimate_frailties(replace(data, exposures=exposures), level_codes)
        factors *= frailties
        held_out_ratios *= held_out / frailties
    return data.normalize_factors(factors) * held_out_ratios
