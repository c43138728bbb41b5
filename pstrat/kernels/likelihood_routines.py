"""Symbolic routines for one model: its joint gradient, and each term's conditional likelihood."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

from pstrat.designs.moments import OUTCOME
from pstrat.designs.strata import Cell
from pstrat.kernels import expressions
from pstrat.kernels.codegen import LoopBody, Routine
from pstrat.kernels.expressions import (
    Expression,
    compute_derivative,
    depends_on,
    drop_constant_terms,
    iterate_subexpressions,
    make_symbol,
)
from pstrat.model.families import Mean
from pstrat.model.layout import ParameterLayout
from pstrat.model.likelihood import Likelihood, Predictors, RowData

#: The columns of `ConditionalLikelihood.data`: the weight, fields of `RowData`, and the outcome's
#: noise floor. As a constant, each value of the floor would need its own compilation.
DATA_COLUMNS = (
    "weight",
    "outcome",
    "is_observed",
    "is_uncensored",
    "dose",
    "outcome_variance",
    "noise_floor",
)
_WEIGHT, _OUTCOME, _OBSERVED, _EVENT, _DOSE, _VARIANCE, _NOISE_FLOOR = (
    make_symbol("data", k) for k in range(len(DATA_COLUMNS))
)
_FIT = make_symbol("fit")


class DataFlags(NamedTuple):
    """Whether any outcome is missing or censored. If not, the routines omit that branch."""

    has_missing: bool
    has_censoring: bool


class TermRoutines(NamedTuple):
    """The log-likelihood as a function of one term's value, `fit`, given all other terms.

    Attributes
    ----------
    prepare : Routine
        Stores the subexpressions that do not depend on `fit` in the cache.
    evaluate : Routine
        Returns the log-likelihood, and stores each row's gradient and curvature.
    n_cache_columns : int
        The number of cache columns that `prepare` writes.
    is_quadratic : bool
        Whether the curvature is independent of `fit`.
    """

    prepare: Routine
    evaluate: Routine
    n_cache_columns: int
    is_quadratic: bool


class SymbolicLikelihood:
    """The log-likelihood of a row in each cell, as an expression in the terms' values."""

    def __init__(self, layout: ParameterLayout, cells: list[Cell], flags: DataFlags) -> None:
        if isinstance(layout.family, Mean):
            family = replace(layout.family, noise_floor=cast(float, _NOISE_FLOOR))
            layout = replace(layout, responses=layout.responses | {OUTCOME: family})
        self.layout, self.cells, self.flags = layout, cells, flags
        self.term_values = [make_symbol("term_values", t) for t in range(len(layout.terms))]
        self.log_likelihoods = [
            self._build_log_likelihood(cell, self.term_values) for cell in cells
        ]

    def _build_log_likelihood(self, cell: Cell, term_values: list[Any]) -> Any:
        is_observed: Any = _OBSERVED > 0.5 if self.flags.has_missing else True
        row = RowData(
            arm=cell.arm,
            uptake=cell.uptake,
            outcome=_OUTCOME,
            is_observed=is_observed if self.layout.strata.get_cell_labels(cell) else False,
            is_uncensored=_EVENT > 0.5 if self.flags.has_censoring else True,
            dose=_DOSE,
            outcome_variance=_VARIANCE,
        )
        return Likelihood(
            Predictors(self.layout, term_values, expressions), row
        ).joint_log_likelihood

    def find_cell_range(self, term_index: int) -> range:
        """Return the smallest range that includes every cell whose likelihood uses the term."""
        symbol = self.term_values[term_index]
        cells = [k for k, each in enumerate(self.log_likelihoods) if depends_on(each, symbol)]
        return range(cells[0], cells[-1] + 1) if cells else range(0)

    def build_gradient_routine(self) -> Routine:
        """Build the routine for the joint log-likelihood.

        It stores each row's gradient in the value of term t in column t of the cache.
        """
        bodies = []
        for cell_index, log_likelihood in enumerate(self.log_likelihoods):
            stores = tuple(
                (make_symbol("cache", t), _WEIGHT * compute_derivative(log_likelihood, symbol))
                for t, symbol in enumerate(self.term_values)
                if cell_index in self.find_cell_range(t)
            )
            bodies.append(LoopBody(stores, _WEIGHT * log_likelihood))
        return tuple(bodies)

    def build_term_routines(self, term_index: int) -> TermRoutines:
        values = [_FIT if t == term_index else symbol for t, symbol in enumerate(self.term_values)]
        prepare, evaluate, is_quadratic = [], [], True
        for cell_index, cell in enumerate(self.cells):
            if cell_index not in self.find_cell_range(term_index):
                prepare.append(LoopBody())
                evaluate.append(LoopBody())
                continue
            log_likelihood = drop_constant_terms(self._build_log_likelihood(cell, values), _FIT)
            gradient = compute_derivative(log_likelihood, _FIT)
            curvature = -compute_derivative(gradient, _FIT)
            is_quadratic &= not depends_on(curvature, _FIT)
            outputs = {"gradient": gradient, "curvature": curvature}
            if self.layout.terms[term_index].level_effects:
                outputs["log_likelihood"] = log_likelihood
            stores = tuple((make_symbol(name), _WEIGHT * value) for name, value in outputs.items())
            summand = _WEIGHT * log_likelihood
            invariants = _find_invariants([*(value for _, value in stores), summand])
            prepare.append(LoopBody(tuple((symbol, value) for value, symbol in invariants)))
            evaluate.append(LoopBody(stores, summand, invariants))
        n_cache_columns = max(len(body.stores) for body in prepare)
        if is_quadratic:  # It is evaluated once per sweep, so caching saves nothing.
            prepare, n_cache_columns = [LoopBody()] * len(prepare), 0
            evaluate = [body._replace(loads=()) for body in evaluate]
        return TermRoutines(tuple(prepare), tuple(evaluate), n_cache_columns, is_quadratic)


def _find_invariants(roots: list[Any]) -> tuple[tuple[Expression, Expression], ...]:
    """Return the maximal subexpressions that are independent of `fit`, each with a cache column."""
    nodes = iterate_subexpressions(roots, should_descend=lambda node: depends_on(node, _FIT))
    # The cache cannot hold booleans, and a function of the data alone is cheaper to recompute.
    invariants = [
        node
        for node in nodes
        if not depends_on(node, _FIT)
        and node.operation not in ("input", "greater")
        and any(symbol.operands[0] == "term_values" for symbol in node.inputs)
    ]
    return tuple((node, make_symbol("cache", k)) for k, node in enumerate(invariants))
