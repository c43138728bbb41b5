"""Compilation of symbolic expressions to machine code with LLVM, which is far faster than numba.

A routine loops over the rows from `start` to `stop`, with a separate loop body for each cell. It
stores some expressions in columns, and returns the sum of one more expression over the rows.
"""

from collections.abc import Sequence
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

from pstrat.kernels import vectors
from pstrat.kernels.expressions import Expression, iterate_subexpressions
from pstrat.kernels.vectors import DOUBLE, FLOAT, LONG, LoopBuilder, Vector, emit_row_loop

#: A routine's array arguments, which are fields of `ConditionalLikelihood`. The first three have
#: several columns, `stride` elements apart. The others are one column each.
ARRAY_NAMES = ("data", "term_values", "cache", "fit", "gradient", "curvature", "log_likelihood")
#: double routine(cell_bounds, *arrays, stride, start, stop)
_SIGNATURE = ir.FunctionType(
    DOUBLE, [LONG.as_pointer(), *[FLOAT.as_pointer()] * len(ARRAY_NAMES), LONG, LONG, LONG]
)
_OPERATIONS: dict[str, Any] = {
    "add": Vector.__add__,
    "subtract": Vector.__sub__,
    "multiply": Vector.__mul__,
    "invert": lambda x: 1 / x,
    "greater": Vector.__gt__,
    **{
        name: getattr(vectors, name)
        for name in ("exp", "log", "sqrt", "maximum", "minimum", "where")
    },
}
_LOCK = Lock()


class LoopBody(NamedTuple):
    """What a routine computes for the rows of one cell.

    Attributes
    ----------
    stores : tuple of (symbol, expression)
        Each expression is written to the column that its symbol names.
    summand : Expression or float
        The expression that is summed over the rows.
    loads : tuple of (expression, symbol)
        Each expression is read from the column that its symbol names, instead of being computed.
    """

    stores: tuple[tuple[Expression, Any], ...] = ()
    summand: Any = 0.0
    loads: tuple[tuple[Expression, Expression], ...] = ()


type Routine = tuple[LoopBody, ...]


def compile_routines(routines: Sequence[Routine]) -> list[int]:
    """Return each routine's function address, which is valid until the process exits."""
    with _LOCK:
        return [_build_engine(routine).get_function_address("routine") for routine in routines]


@cache
def _build_engine(routine: Routine) -> Any:
    module = ir.Module()
    function = ir.Function(module, _SIGNATURE, "routine")
    builder = ir.IRBuilder(function.append_basic_block())
    cell_bounds, *pointers, stride, start, stop = function.args
    arrays = dict(zip(ARRAY_NAMES, pointers, strict=True))
    accumulator = builder.alloca(DOUBLE)
    builder.store(DOUBLE(0), accumulator)
    for cell, body in enumerate(routine):
        if body != LoopBody():
            first, last = (builder.load(builder.gep(cell_bounds, [LONG(cell + k)])) for k in (0, 1))
            first = builder.select(builder.icmp_signed(">", first, start), first, start)
            last = builder.select(builder.icmp_signed("<", last, stop), last, stop)
            with emit_row_loop(builder, first, last, vectors.PADDING) as loop:
                _emit_body(loop, body, arrays, stride, accumulator)
    builder.ret(builder.load(accumulator))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        vectors.CPU_NAME, vectors.CPU_FEATURES, opt=1, codemodel="jitdefault", jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine


def _emit_body(
    loop: LoopBuilder, body: LoopBody, arrays: dict[str, Any], stride: Any, accumulator: Any
) -> None:
    cached, emitted = dict(body.loads), dict[Expression, Vector]()

    def get_column_address(symbol: Expression) -> Any:
        array_name, column_index = symbol.operands
        with loop.enter_preheader():
            offset = loop.builder.mul(stride, LONG(column_index))
            return loop.builder.gep(arrays[array_name], [offset])

    def get_vector(value: Any) -> Vector:
        return emitted[value] if isinstance(value, Expression) else loop.make_constant(float(value))

    roots = [*(expression for _, expression in body.stores), body.summand]
    for node in iterate_subexpressions(roots, should_descend=lambda node: node not in cached):
        if node in cached or node.operation == "input":
            emitted[node] = loop.load_rows(get_column_address(cached.get(node, node)))
        else:
            emitted[node] = _OPERATIONS[node.operation](*map(get_vector, node.operands))
    for symbol, expression in body.stores:
        loop.store_rows(get_column_address(symbol), get_vector(expression))
    if isinstance(body.summand, Expression):
        loop.accumulate_sum(accumulator, get_vector(body.summand))


def _declare_call(context: Any, *arguments: Any) -> Any:
    """In a kernel, `call_routine(address, cell_bounds, *arrays, start, stop)` runs a routine."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, *arrays, start, stop = unpack_tuple(builder, values[0])
        array_types = signature.args[0].types[1:-2]
        arrays = [
            context.make_array(array_type)(context, builder, array)
            for array_type, array in zip(array_types, arrays, strict=True)
        ]
        stride = builder.extract_value(arrays[1].shape, 1)
        function = builder.inttoptr(address, _SIGNATURE.as_pointer())
        return builder.call(function, [*(array.data for array in arrays), stride, start, stop])

    return types.float64(types.StarArgTuple.from_types(arguments)), generate_code


call_routine: Any = intrinsic(_declare_call)
