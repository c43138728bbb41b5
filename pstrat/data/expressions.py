"""Python expressions inside a formula, such as log(age + 1).

Formulas are stored in saved fits, so they never reach `eval`. `validate_expression` checks the
syntax tree against an allow-list, and `evaluate_expression` interprets it with access only to the
columns and the functions below.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pstrat.data.categories import match_fitted_levels
from pstrat.data.columns import Column, convert_to_floats, convert_to_labels, get_labels

_UNARY_FUNCTIONS = (
    "log",
    "log1p",
    "log2",
    "log10",
    "exp",
    "expm1",
    "sqrt",
    "abs",
    "sin",
    "cos",
    "tanh",
)
_ARITY = dict.fromkeys((*_UNARY_FUNCTIONS, "floor", "ceil"), 1) | {
    "minimum": 2,
    "maximum": 2,
    "clip": 3,
}
# These learn knots or moments from the fitted rows, and reuse them on new rows.
_STATEFUL_TRANSFORMS = ("bs", "cr", "cc", "poly", "center", "scale", "standardize")
_TRANSFORM_OPTIONS = (
    "df",
    "degree",
    "knots",
    "lower_bound",
    "upper_bound",
    "extrapolation",
    "raw",
    "ddof",
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: np.isin,
    ast.NotIn: lambda values, candidates: ~np.isin(values, candidates),
}
_MAX_BASIS_SIZE = 100


def parse_expression(code: str) -> ast.expr:
    """Parse `code` to a syntax tree, with `quoted names` rewritten as Q("quoted names")."""
    return ast.parse(
        re.sub("`([^`]*)`", lambda match: f"Q({match[1]!r})", code).strip(), mode="eval"
    ).body


def get_column_name(node: ast.expr) -> str | None:
    """Return the name of the column that `node` refers to, or None for any other expression."""
    match node:
        case ast.Name(name):
            return name
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
    return None


def _get_function_name(call: ast.Call) -> str:
    match call.func:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("np"), name) if name in _ARITY:
            return name
    return ""


def validate_expression(node: ast.expr) -> list[str]:
    """Return the columns that an expression reads; raise ValueError if it is not allowed."""
    if (name := get_column_name(node)) is not None:
        return [name]
    match node:
        case ast.Constant(int() | float() | str()):
            children = []
        case ast.List(items) | ast.Tuple(items):
            children = items
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            children = [operand]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            children = [left, right]
        case ast.Call(_, args, []) if len(args) == (_ARITY | {"C": 1, "I": 1}).get(
            _get_function_name(node)
        ):
            children = args
        case ast.Call(_, args, keywords) if (
            _get_function_name(node) in _STATEFUL_TRANSFORMS
            and len(args) in (1, 2)
            and all(keyword.arg in _TRANSFORM_OPTIONS for keyword in keywords)
        ):
            children = [*args, *(keyword.value for keyword in keywords)]
        case _:
            raise ValueError(
                f"{ast.unparse(node)!r} is not allowed in a formula. Compute the column first, and "
                "name it among the covariates. A formula may hold columns, numbers, arithmetic, "
                f"comparisons and calls of C, I, {', '.join([*_STATEFUL_TRANSFORMS, *_ARITY])}."
            )
    return [name for child in children for name in validate_expression(child)]


def evaluate_expression(
    node: ast.expr, columns: Mapping[str, Column], transform_states: dict[str, Any]
) -> Any:
    """Evaluate a validated expression. The first call fills `transform_states` for later ones."""

    def evaluate_child(child: ast.expr) -> Any:
        return evaluate_expression(child, columns, transform_states)

    def evaluate_numeric(child: ast.expr) -> Any:
        # Unlike integers and strings, floats neither wrap around nor use unbounded memory.
        if isinstance(result := evaluate_child(child), pd.Categorical | str):
            raise TypeError(f"{ast.unparse(child)} is text, not a number")
        return np.asarray(result, dtype=np.float64)

    if (name := get_column_name(node)) is not None:
        column = columns[name]
        return column if isinstance(column, pd.Categorical) else convert_to_floats(column)
    match node:
        case ast.Constant(constant):
            return constant
        case ast.List(items) | ast.Tuple(items):
            return [evaluate_child(item) for item in items]
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](evaluate_numeric(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](evaluate_numeric(left), evaluate_numeric(right))
        case ast.Compare(left, [comparison], [right]):
            return _evaluate_comparison(
                type(comparison), evaluate_child(left), evaluate_child(right)
            )
    assert isinstance(node, ast.Call)
    function = _get_function_name(node)
    if function == "I":
        return evaluate_child(node.args[0])
    if function == "C":
        return convert_to_labels(ast.unparse(node), evaluate_child(node.args[0]))
    if function in _ARITY:
        return getattr(np, function)(*map(evaluate_numeric, node.args))
    return _apply_transform(
        function,
        evaluate_numeric(node.args[0]),
        [evaluate_child(argument) for argument in node.args[1:]],
        {str(keyword.arg): evaluate_child(keyword.value) for keyword in node.keywords},
        transform_states.setdefault(ast.dump(node), {}),
    )


def _evaluate_comparison(comparison: type, left: Any, right: Any) -> Any:
    operands = [left, right]
    if categoricals := [operand for operand in operands if isinstance(operand, pd.Categorical)]:
        if comparison not in (ast.Eq, ast.NotEq, ast.In, ast.NotIn):
            raise TypeError("labels can be compared only with ==, != and in")
        operands = [
            np.asarray(_convert_to_levels(operand, get_labels(categoricals[0])))
            for operand in operands
        ]
    elif any(np.asarray(operand).dtype.kind == "U" for operand in operands):
        raise TypeError("it compares numbers with text")
    return _OPERATORS[comparison](*operands)


def _convert_to_levels(operand: Any, levels: list[str]) -> pd.Categorical:
    """Match an operand to `levels`. A misspelt label would otherwise give a constant column."""
    if isinstance(operand, pd.Categorical):
        return operand
    return match_fitted_levels("the comparison", convert_to_labels("", np.ravel(operand)), levels)


def _apply_transform(
    function: str, values: Any, args: list[Any], options: dict[str, Any], state: dict[str, Any]
) -> Any:
    from formulaic.transforms import TRANSFORMS

    if any(
        size > _MAX_BASIS_SIZE for size in [*args, options.get("df", 0), options.get("degree", 0)]
    ):
        raise ValueError(f"a basis may have at most {_MAX_BASIS_SIZE} columns")
    result = TRANSFORMS[function](values, *args, **options, _state=state)
    return (
        np.column_stack(list(result.values())) if isinstance(result, dict) else np.asarray(result)
    )
