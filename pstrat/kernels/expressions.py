"""Symbolic expressions: what the likelihood returns when its inputs are symbols.

Equal expressions are the same object (hash consing), constants are folded, and expressions can be
differentiated. One definition of the likelihood thus yields a specialised loop for each cell, with
its derivatives. This module is an `xp` namespace, as `pstrat.model.arithmetic` describes.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

_CONSTANT_OPERATIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "invert": lambda x: 1 / x,
    "exp": lambda x: math.exp(min(x, 40)),
    "log": math.log,
    "sqrt": math.sqrt,
    "maximum": max,
    "minimum": min,
    "greater": operator.gt,
}


class Expression:
    """A node of an expression graph. Create it with `_make_node`, which deduplicates nodes.

    Attributes
    ----------
    operation : str
        A key of `_CONSTANT_OPERATIONS`, "where", or "input" for a symbol.
    operands : tuple
        Expressions and constants. For a symbol, the array's name and a column index.
    inputs : frozenset of Expression
        The symbols that it depends on.
    """

    __array_ufunc__ = None

    def __init__(self, operation: str, operands: tuple[Any, ...]) -> None:
        self.operation, self.operands = operation, operands
        operand_inputs = (each.inputs for each in operands if isinstance(each, Expression))
        self.inputs: frozenset[Expression] = frozenset(
            [self] if operation == "input" else []
        ).union(*operand_inputs)

    def __add__(self, other: Any) -> Any:
        return self if is_constant(other, 0) else _make_node("add", self, other)

    def __sub__(self, other: Any) -> Any:
        if other is self:
            return 0.0
        return self if is_constant(other, 0) else _make_node("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _make_node("subtract", other, self)

    def __neg__(self) -> Any:
        return 0.0 - self

    def __mul__(self, other: Any) -> Any:
        if is_constant(other, 0):
            return 0.0
        if other is _make_node("invert", self) or self is _make_node("invert", other or 1.0):
            return 1.0
        return self if is_constant(other, 1) else _make_node("multiply", self, other)

    def __truediv__(self, other: Any) -> Any:
        return self * _make_node("invert", other)

    def __rtruediv__(self, other: Any) -> Any:
        return _make_node("invert", self) * other

    def __gt__(self, other: Any) -> Any:
        return _make_node("greater", self, other)

    __radd__, __rmul__ = __add__, __mul__


def is_constant(value: Any, number: float) -> bool:
    return not isinstance(value, Expression) and value == number


@cache
def _make_node(operation: str, *operands: Any) -> Any:
    if operation != "input" and not any(isinstance(each, Expression) for each in operands):
        return _CONSTANT_OPERATIONS[operation](*operands)
    return Expression(operation, operands)


def make_symbol(array_name: str, column_index: int = 0) -> Expression:
    """Return the symbol for one column of one of `codegen.ARRAY_NAMES`."""
    return _make_node("input", array_name, column_index)


def _has_operation(value: Any, operation: str) -> bool:
    return isinstance(value, Expression) and value.operation == operation


def exp(x: Any) -> Any:
    return x.operands[0] if _has_operation(x, "log") else _make_node("exp", x)


def log(x: Any) -> Any:
    return _make_node("log", x)


def sqrt(x: Any) -> Any:
    return _make_node("sqrt", x)


def maximum(left: Any, right: Any) -> Any:
    return left if left is right else _make_node("maximum", left, right)


def minimum(left: Any, right: Any) -> Any:
    return _make_node("minimum", left, right)


def abs(x: Any) -> Any:
    return maximum(x, -x)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    branches_equal = if_true is if_false or (
        not isinstance(if_false, Expression) and is_constant(if_true, if_false)
    )
    return if_true if branches_equal else _make_node("where", condition, if_true, if_false)


def depends_on(value: Any, symbol: Expression) -> bool:
    return isinstance(value, Expression) and symbol in value.inputs


@cache
def compute_derivative(value: Any, symbol: Expression) -> Any:
    """Return the derivative of `value` with respect to `symbol`."""
    if not depends_on(value, symbol):
        return 0.0
    if value is symbol:
        return 1.0
    if value.operation == "where":
        condition, if_true, if_false = value.operands
        return where(
            condition, compute_derivative(if_true, symbol), compute_derivative(if_false, symbol)
        )
    first, *others = value.operands
    d_first = compute_derivative(first, symbol)
    match value.operation, others:
        case "add", [second]:
            return d_first + compute_derivative(second, symbol)
        case "subtract", [second]:
            return d_first - compute_derivative(second, symbol)
        case "multiply", [second]:
            return d_first * second + first * compute_derivative(second, symbol)
        case "maximum", [second]:
            return where(
                _make_node("greater", first, second), d_first, compute_derivative(second, symbol)
            )
        case "minimum", [second]:
            return where(
                _make_node("greater", first, second), compute_derivative(second, symbol), d_first
            )
        case "invert", []:
            return -(d_first * value) * value
        case "exp", []:
            return d_first * value
        case "log", []:
            return d_first / first
    assert value.operation == "sqrt"
    return d_first / value / 2


def drop_constant_terms(value: Any, symbol: Expression) -> Any:
    """Remove the summands, and the factors inside logarithms, that do not depend on `symbol`."""
    if not depends_on(value, symbol):
        return 0.0
    if value.operation in ("add", "subtract"):
        left, right = (drop_constant_terms(operand, symbol) for operand in value.operands)
        return left + right if value.operation == "add" else left - right
    if value.operation == "log" and _has_operation(product := value.operands[0], "multiply"):
        factors = [operand for operand in product.operands if depends_on(operand, symbol)]
        return drop_constant_terms(log(factors[0]), symbol) if len(factors) == 1 else value
    return value


def iterate_subexpressions(
    roots: list[Any], should_descend: Callable[[Expression], bool]
) -> Iterator[Expression]:
    """Yield each node once, in post-order. A node's operands are visited if `should_descend`."""
    visited: set[Expression] = set()

    def visit_node(node: Any) -> Iterator[Expression]:
        if isinstance(node, Expression) and node not in visited:
            visited.add(node)
            if node.operation != "input" and should_descend(node):
                for operand in node.operands:
                    yield from visit_node(operand)
            yield node

    for root in roots:
        yield from visit_node(root)
