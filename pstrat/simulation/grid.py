"""Expand the arguments of `run` into named functions and the grid of data sets."""

from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from itertools import product
from numbers import Real
from typing import Any

from pstrat.data.arguments import require_count
from pstrat.simulation.designs import get_default_sample_size, has_overlap_parameter
from pstrat.simulation.repetition import DatasetKey
from pstrat.simulation.sample import SimulationDesign

type FunctionRegistry = Mapping[str, Callable[..., Any]]
type NameOrFunction = str | Callable[..., Any]
type FunctionSelection = NameOrFunction | Iterable[NameOrFunction] | Mapping[str, NameOrFunction]


def resolve_functions(
    kind: str, selection: FunctionSelection, registry: FunctionRegistry
) -> FunctionRegistry:
    """Map unique names to the selected functions. `kind` is "design" or "estimator"."""
    if isinstance(selection, Mapping):
        functions = {
            str(name): _resolve_function(kind, item, registry) for name, item in selection.items()
        }
    else:
        is_single = isinstance(selection, str) or not isinstance(selection, Iterable)
        items: Any = [selection] if is_single else selection
        selected = [_resolve_function(kind, item, registry) for item in items]
        names = [_get_function_name(function, registry) for function in selected]
        # Names seed the data sets and key the checkpoint, so they must identify the functions.
        if len(set(names)) < len(names) or "<lambda>" in names:
            raise ValueError(
                f"{kind}s must have unique names, and no anonymous function; got {names}. "
                "Pass a dict: {'name': function}."
            )
        functions = dict(zip(names, selected, strict=True))
    if not functions:
        raise ValueError(
            f"{kind}s must contain at least one {kind}, such as {next(iter(registry))!r}; "
            f"got {selection!r}."
        )
    return functions


def _resolve_function(kind: str, item: Any, registry: FunctionRegistry) -> Callable[..., Any]:
    if isinstance(item, str):
        if item not in registry:
            raise ValueError(f"There is no {kind} {item!r}. Choose from {', '.join(registry)}.")
        return registry[item]
    if not callable(item):
        raise TypeError(f"{kind}s must contain names or functions; got {type(item).__name__}.")
    return item


def _get_function_name(function: Callable[..., Any], registry: FunctionRegistry) -> str:
    """Return the function's key in `registry`, or else its `__name__`."""
    default_name = getattr(function, "__name__", "<lambda>")
    return next((name for name, entry in registry.items() if entry is function), default_name)


def build_dataset_keys(
    designs: Mapping[str, SimulationDesign], n: Any, overlaps: Any, repetitions: int
) -> list[DatasetKey]:
    """Return the Cartesian product of designs, sample sizes, overlaps and repetitions."""
    require_count("repetitions", repetitions, 1)
    sample_sizes = _parse_numbers("n", n)
    for sample_size in sample_sizes:
        require_count("n", sample_size, 1)
    requested_overlaps = [float(overlap) for overlap in _parse_numbers("overlaps", overlaps)]
    if requested_overlaps and not any(map(has_overlap_parameter, designs.values())):
        raise ValueError(
            f"None of the designs {list(designs)} has an overlap parameter; got "
            f"overlaps={overlaps!r}. Omit overlaps."
        )
    return [
        DatasetKey(name, int(sample_size), overlap, repetition)
        for name, design in designs.items()
        for sample_size, overlap, repetition in product(
            sample_sizes or [get_default_sample_size(design)],
            _select_overlaps(name, design, requested_overlaps),
            range(repetitions),
        )
    ]


def _select_overlaps(
    name: str, design: SimulationDesign, requested_overlaps: list[float]
) -> list[Any]:
    """Return the overlaps at which `design` runs, or [None] if it has no such parameter."""
    if not has_overlap_parameter(design):
        return [None]
    default = signature(design).parameters["overlap"].default
    if not requested_overlaps and not isinstance(default, Real):
        raise ValueError(f"The design {name!r} has no default overlap. Pass overlaps=.")
    return requested_overlaps or [float(default)]


def _parse_numbers(parameter: str, values: Any) -> list[Any]:
    """Convert None, a number or an iterable of numbers to a list without duplicates."""
    if values is None:
        return []
    numbers = list(dict.fromkeys(values)) if isinstance(values, Iterable) else [values]
    if not numbers or not all(isinstance(number, Real) for number in numbers):
        raise TypeError(f"{parameter} must be a number or a list of numbers; got {values!r}.")
    return numbers
