"""Encoding of covariates as a design matrix, identically for fitted rows and new rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.data import expressions
from pstrat.data.categories import check_not_identifier, match_fitted_levels
from pstrat.data.columns import (
    Column,
    build_categorical,
    convert_to_floats,
    convert_to_labels,
    get_column_kind,
    get_labels,
    is_missing,
    read_column,
    require_finite,
    sort_labels,
)
from pstrat.data.frames import convert_to_frame, select_columns
from pstrat.data.groupings import GroupingFactor, is_high_cardinality
from pstrat.data.nonresponse import check_new_row_codes
from pstrat.data.terms import Factor, FormulaTerm, get_source_columns

_MAX_CELLS = 10**9


@dataclass(frozen=True, eq=False)
class _FactorCoding:
    """The coding of one factor: indicators of its levels, or numbers with imputed values."""

    names: list[str]
    levels: list[str] | None
    fill: NDArray[np.float64] | None
    has_missing: bool

    @classmethod
    def from_values(cls, name: str, values: Column) -> _FactorCoding:
        is_absent = is_missing(values)
        indicator_names = [f"{name} is missing"] if is_absent.any() else []
        if isinstance(values, pd.Categorical):
            check_not_identifier(name, values)
            levels = sort_labels(get_labels(values))
            return cls(
                [f"{name}[{level}]" for level in levels] + indicator_names,
                levels,
                None,
                bool(indicator_names),
            )
        width = values.shape[1]
        names = [name] if width == 1 else [f"{name}[{j + 1}]" for j in range(width)]
        fill = (
            np.nanmedian(values, axis=0)
            if indicator_names and not is_absent.all()
            else np.zeros(width)
        )
        return cls(names + indicator_names, None, fill, bool(indicator_names))

    def find_missing_rows(self, name: str, values: Column) -> NDArray[np.bool_]:
        is_absent = is_missing(values) if values.ndim == 1 else np.isnan(values[:, 0])
        if not self.has_missing and is_absent.any():
            raise ValueError(
                f"{name!r} is missing in {is_absent.sum():,} row(s), and was never missing in the "
                "fitted data. Fill or drop those rows."
            )
        return is_absent

    def build_grouping(self, name: str, values: Column) -> GroupingFactor:
        """Return the levels as integer codes. Missing values form one more level."""
        assert self.levels is not None
        is_absent = self.find_missing_rows(name, values)
        codes = match_fitted_levels(name, values, self.levels).codes
        labels = (*self.levels, *(["missing"] if self.has_missing else []))
        return GroupingFactor(
            name, labels, np.where(is_absent, len(self.levels), codes.astype(np.intp))
        )

    def build_columns(self, name: str, values: Column) -> list[NDArray[Any]]:
        is_absent = self.find_missing_rows(name, values)
        if self.levels is not None:
            codes = match_fitted_levels(name, values, self.levels).codes
            block = [codes == code for code in range(len(self.levels))]
        else:
            assert self.fill is not None
            block = list(
                (np.where(is_absent[:, None], self.fill, values) if self.has_missing else values).T
            )
        return [*block, is_absent] if self.has_missing else block


class DesignMatrixEncoder:
    """Encodes columns as a float64 design matrix, in their own units and without an intercept.

    A high-cardinality category is not in the matrix: `build_groupings` returns its codes.

    Parameters
    ----------
    terms : tuple of Term
    columns : mapping of str to Column
        The fitted rows, from which levels, knots and imputed values are learned.
    wide : bool, optional
        Treat every category (True) or none (False) as high-cardinality.

    Attributes
    ----------
    sources : tuple of str
        The input columns.
    names : tuple of str
        The matrix's columns, without those that are constant in the fitted rows.
    formula_sources : tuple of str
        The input columns that are transformed or enter an interaction.
    term_names : tuple of str
        For each of `names`, the column or formula term that generates it.
    """

    def __init__(
        self,
        terms: tuple[FormulaTerm, ...],
        columns: Mapping[str, Column],
        wide: bool | None = None,
    ) -> None:
        self.sources = get_source_columns(terms)
        self._kinds = {name: get_column_kind(columns[name]) for name in self.sources}
        self._levels = {
            name: get_labels(columns[name]) for name, kind in self._kinds.items() if kind == "text"
        }
        self._binary_sources = {name for name in self.sources if _is_binary(columns[name])}
        self._transform_states: dict[str, Any] = {}
        self._codings: dict[Factor, _FactorCoding] = {}
        self._grouping_factors: list[Factor] = []
        self.formula_sources = get_source_columns(
            term for term in terms if len(term) > 1 or term[0].expression is not None
        )
        blocks = {}
        interacted_factors = {factor for term in terms if len(term) > 1 for factor in term}
        for factor in dict.fromkeys(factor for term in terms for factor in term):
            values = self._evaluate_factor(factor, columns)
            coding = self._codings[factor] = _FactorCoding.from_values(factor.name, values)
            is_grouping = (
                is_high_cardinality(len(coding.names), len(values)) if wide is None else wide
            )
            if is_grouping and coding.levels is not None and factor not in interacted_factors:
                self._grouping_factors.append(factor)
            else:
                _check_matrix_size(factor.name, len(values), len(coding.names))
                blocks[factor] = coding.build_columns(factor.name, values)
        categorical_sources = self.categorical_sources
        self._numeric_columns = {
            name: columns[name]
            for name, kind in self._kinds.items()
            if kind == "numbers" and name not in categorical_sources
            if not is_missing(columns[name]).all()
        }
        # Each column of the matrix is a product of (factor, column of that factor) pairs.
        self._products = [
            parts
            for term in terms
            if term[0] not in self._grouping_factors
            for parts in self._expand_term(term, terms, len(blocks[term[0]][0]))
            if (column := _multiply_columns(parts, blocks)).min() != column.max()
        ]
        self.names = tuple(
            ":".join(self._codings[factor].names[index] for factor, index in parts)
            for parts in self._products
        )
        self.term_names = tuple(
            ":".join(factor.name for factor, _ in parts) for parts in self._products
        )

    @property
    def grouping_sources(self) -> dict[str, tuple[str, ...]]:
        """The input columns of each high-cardinality category, by its name."""
        return {factor.name: factor.sources for factor in self._grouping_factors}

    @property
    def categorical_sources(self) -> set[str]:
        """The input columns of the factors that are coded by level."""
        coded = (factor for factor, coding in self._codings.items() if coding.levels is not None)
        return {name for factor in coded for name in factor.sources}

    def transform(self, frame: Any) -> NDArray[np.float64]:
        """Validate and encode new rows: shape (n_rows, len(names))."""
        frame = convert_to_frame(frame)
        return self.encode(self.read_columns(frame), len(frame))

    def read_columns(self, frame: pd.DataFrame) -> dict[str, Column]:
        """Read the input columns of new rows, and validate them against the fitted data."""
        columns = {}
        for name, series in select_columns(frame, self.sources).items():
            column = read_column(name, series)
            if name in self._levels:
                column = match_fitted_levels(
                    name, convert_to_labels(name, series), self._levels[name]
                )
            elif is_missing(column).all():
                column = np.full(len(frame), np.nan)
            elif get_column_kind(column) != self._kinds[name]:
                raise ValueError(
                    f"Column {name!r} holds {get_column_kind(column)}, but held "
                    f"{self._kinds[name]} in the fitted data. Convert it to {self._kinds[name]}."
                )
            require_finite(name, column)
            if (
                name in self._binary_sources
                and (invalid_values := column[(column < 0) | (column > 1)]).size
            ):
                raise ValueError(
                    f"Column {name!r} holds {invalid_values[0]:g}, but held only 0 and 1, or "
                    "booleans, in the fitted data. Code it the same way."
                )
            if name in self._numeric_columns:
                check_new_row_codes(name, column, self._numeric_columns[name])
            columns[name] = column
        return columns

    def build_groupings(self, columns: Mapping[str, Column]) -> tuple[GroupingFactor, ...]:
        """Return the high-cardinality categories of validated columns."""
        return tuple(
            self._codings[factor].build_grouping(
                factor.name, self._evaluate_factor(factor, columns)
            )
            for factor in self._grouping_factors
        )

    def encode(self, columns: Mapping[str, Column], n_rows: int) -> NDArray[np.float64]:
        """Encode validated columns: shape (n_rows, len(names))."""
        matrix = np.empty((n_rows, len(self.names)))
        if n_rows == 0:
            return matrix
        blocks = {
            factor: coding.build_columns(factor.name, self._evaluate_factor(factor, columns))
            for factor, coding in self._codings.items()
            if factor not in self._grouping_factors
        }
        # Filling a few thousand rows at a time keeps the strided writes in the cache.
        for start in range(0, n_rows, 8192):
            rows = slice(start, start + 8192)
            for index, parts in enumerate(self._products):
                matrix[rows, index] = _multiply_columns(parts, blocks, rows)
        return matrix

    def _expand_term(
        self, term: FormulaTerm, terms: tuple[FormulaTerm, ...], n_rows: int
    ) -> Iterator[tuple[tuple[Factor, int], ...]]:
        """Yield the (factor, column index) pairs whose product is each of the term's columns."""
        choices = []
        for factor in term:
            coding = self._codings[factor]
            # The first of two levels is implied, if the term also occurs without this factor.
            other_factors = set(term) - {factor}
            has_two_levels = coding.levels is not None and len(coding.names) == 2
            is_implied = has_two_levels and (not other_factors or other_factors in map(set, terms))
            choices.append([(factor, index) for index in range(int(is_implied), len(coding.names))])
        _check_matrix_size(":".join(f.name for f in term), n_rows, prod(map(len, choices)))
        return product(*choices)

    def _evaluate_factor(self, factor: Factor, columns: Mapping[str, Column]) -> Column:
        """Return labels, or numbers of shape (n_rows, width); missing wherever a source is."""
        if factor.expression is None:
            column = columns[factor.name]
            return (
                column if isinstance(column, pd.Categorical) else convert_to_floats(column)[:, None]
            )
        is_observed = ~np.any([is_missing(columns[name]) for name in factor.sources], axis=0)
        if not is_observed.any() and (coding := self._codings.get(factor)):
            if coding.fill is None:
                return build_categorical(np.full(len(is_observed), -1), [], [])
            return np.full((len(is_observed), len(coding.fill)), np.nan)
        observed_columns = {name: columns[name][is_observed] for name in factor.sources}
        try:
            with np.errstate(all="ignore"):
                result = expressions.evaluate_expression(
                    factor.expression, observed_columns, self._transform_states
                )
            if isinstance(result, pd.Categorical):
                is_finite = ~result.isna()
            else:
                result = np.asarray(result, dtype=np.float64).reshape(is_observed.sum(), -1)
                is_finite = np.isfinite(result).all(axis=1)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"The formula term {factor.name!r} cannot be computed: {error}. "
                "Correct it, or compute the column first."
            ) from error
        if not is_finite.all():
            raise ValueError(
                f"The formula term {factor.name!r} is not finite in {(~is_finite).sum():,} row(s). "
                "Choose a transformation that suits every value, such as log1p for zeros."
            )
        if isinstance(result, pd.Categorical):
            return result.take(
                np.where(is_observed, np.cumsum(is_observed) - 1, -1), allow_fill=True
            )
        values = np.full((len(is_observed), result.shape[1]), np.nan)
        values[is_observed] = result
        return values


def _is_binary(column: Column) -> bool:
    if get_column_kind(column) != "numbers":
        return False
    return bool(((column == 0) | (column == 1) | is_missing(column)).all())


def _multiply_columns(
    parts: tuple[tuple[Factor, int], ...],
    blocks: Mapping[Factor, list[NDArray[Any]]],
    rows: slice = slice(None),
) -> NDArray[Any]:
    return reduce(np.multiply, (blocks[factor][index][rows] for factor, index in parts))


def _check_matrix_size(name: str, n_rows: int, column_count: int) -> None:
    if n_rows * column_count > _MAX_CELLS:
        raise ValueError(
            f"{name!r} would take {column_count:,} columns of {n_rows:,} rows, which is "
            f"{8e-9 * n_rows * column_count:,.0f} GB; the limit is {8e-9 * _MAX_CELLS:,.0f} GB. "
            "Merge its rare levels, or leave it out."
        )
