"""Parsing of a covariate list or formula into terms, which are products of factors."""

import ast
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from pstrat.data import expressions


@dataclass(frozen=True)
class Factor:
    """A column, or an expression in the columns `sources`."""

    name: str
    sources: tuple[str, ...]
    expression: ast.expr | None = field(default=None, compare=False)


type FormulaTerm = tuple[Factor, ...]


def normalize_names(argument: str, names: Any) -> list[str]:
    """Convert one column name, or an iterable of them, to a list of strings."""
    if names is None:
        return []
    if isinstance(names, str | int):
        return [str(names)]
    if (
        not isinstance(names, Iterable)
        or isinstance(names, Mapping)
        or getattr(names, "ndim", 1) > 1
    ):
        raise TypeError(f"{argument} must be a list of column names, not {type(names).__name__}.")
    normalized = [normalize_name(argument, name) for name in names]
    if len(set(normalized)) < len(normalized):
        duplicate = next(name for name in normalized if normalized.count(name) > 1)
        raise ValueError(f"Column {duplicate!r} is listed twice in {argument}. List it once.")
    return sorted(normalized) if isinstance(names, Set) else normalized


def normalize_name(argument: str, name: Any) -> str:
    """Convert a column name to a string; raise TypeError if it is a column's values."""
    if name is None or (isinstance(name, Iterable) and not isinstance(name, str | tuple)):
        raise TypeError(
            f"{argument} takes the name of a column, not {type(name).__name__}. "
            "Put the values in the DataFrame and pass their name."
        )
    return str(name)


def normalize_covariates(covariates: Any, columns: list[str]) -> list[str] | str:
    """Return a list of names, or a formula: a string that names no column."""
    if isinstance(covariates, str) and covariates.strip() and covariates not in columns:
        return covariates
    is_blank = isinstance(covariates, str) and covariates not in columns
    return normalize_names("covariates", None if is_blank else covariates)


def add_covariates(covariates: Any, names: list[str], columns: list[str]) -> list[str] | str:
    """Extend a covariate list or formula with those of `names` that it does not use."""
    normalized = normalize_covariates(covariates, columns)
    new_names = [name for name in names if name not in get_source_columns(parse_terms(normalized))]
    if isinstance(normalized, list):
        return normalized + new_names
    return " + ".join([normalized, *(f"Q({name!r})" for name in new_names)])


def parse_terms(covariates: list[str] | str) -> tuple[FormulaTerm, ...]:
    """Convert a covariate list or formula to its terms."""
    if isinstance(covariates, str):
        return _parse_formula(covariates)
    return tuple((Factor(name, (name,)),) for name in covariates)


def get_source_columns(terms: Iterable[FormulaTerm]) -> tuple[str, ...]:
    """Return the distinct columns that `terms` read, in order of first use."""
    return tuple(
        dict.fromkeys(name for term in terms for factor in term for name in factor.sources)
    )


def _parse_formula(formula: str) -> tuple[FormulaTerm, ...]:
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        parsed = Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"covariates={formula!r} is neither a column nor a valid formula "
            f"({str(error).splitlines()[0]}). Pass a list of column names, or a formula such as "
            "'age + log(income) + `home town`'."
        ) from error
    if not isinstance(parsed, SimpleFormula):
        raise ValueError(
            f"The formula {formula!r} has several parts. Give only the covariates, with no "
            "outcome before a '~' and no '|', as in 'age + site'."
        )
    _check_self_interactions(formula)
    terms = (
        tuple(
            _parse_factor(factor.expr, factor.eval_method.value)
            for factor in term.factors
            if factor.eval_method.value != "literal"
        )
        for term in parsed
    )
    return tuple(filter(None, terms))


def _check_self_interactions(formula: str) -> None:
    """Raise ValueError for age**2 or age:age, which formula syntax reduces to age."""
    from formulaic.parser.algos.tokenize import tokenize

    tokens = ["", "", "", *(token.token for token in tokenize(formula)), ""]
    for index, token in enumerate(tokens[3:-1], start=3):
        base = (
            tokens[index - 2]
            if (tokens[index - 3], tokens[index - 1]) == ("(", ")")
            else tokens[index - 1]
        )
        is_self_interaction = token in (":", "*") and base == tokens[index + 1]
        if is_self_interaction or (token in ("**", "^") and base != ")"):
            raise ValueError(
                f"In the formula {formula!r}, {base}{token}{tokens[index + 1]} crosses {base} with "
                f"itself, which adds nothing. For a power, write I({base}**"
                f"{2 if is_self_interaction else tokens[index + 1]})."
            )


def _parse_factor(code: str, method: str) -> Factor:
    if method == "lookup":
        return Factor(code, (code,))
    expression = expressions.parse_expression(code)
    sources = tuple(dict.fromkeys(expressions.validate_expression(expression)))
    if not sources:
        raise ValueError(f"The formula term {code!r} uses no column. Remove it.")
    if expressions.get_column_name(expression) is not None:
        return Factor(sources[0], sources)
    return Factor(code, sources, expression)
