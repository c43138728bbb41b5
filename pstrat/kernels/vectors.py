"""Generation of loops over rows as explicit SIMD instructions, with llvmlite.

Auto-vectorisation of these loops is efficient on some processors and not on others. LLVM's vector
types compile consistently for AVX2, AVX-512 and ARM, so each loop is written once, in those types.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir

from pstrat.model.arithmetic import evaluate_polynomial

_config: Any = numba.config
CPU_NAME: str = _config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = (
    llvm.get_host_cpu_features().flatten() if _config.CPU_FEATURES is None else _config.CPU_FEATURES
)
#: Floats per vector. On ARM, a vector occupies two registers of four floats.
VECTOR_WIDTH = 16 if "+avx512f" in CPU_FEATURES else 8
#: Every range of rows starts and stops at a multiple of this, so loops need no scalar remainder.
PADDING = 16
#: Sums use single precision within a block of this many rows, and double precision across blocks.
BLOCK_SIZE = 2048

FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
BYTE, INT, LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_FAST_MATH_FLAGS = ("contract", "nsz")


class Vector:
    """An LLVM vector with one lane per row. Its operators emit instructions."""

    __array_ufunc__ = None

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def coerce_operand(self, other: Any) -> Any:
        """Return the LLVM value of `other`. A number becomes a constant of this vector's type."""
        if isinstance(other, Vector):
            return other.value
        vector_type = self.value.type
        number = float(other) if vector_type.element == FLOAT else int(other)
        return ir.Constant(vector_type, [number] * vector_type.count)

    def _emit_binary(self, float_opcode: str, int_opcode: str, left: Any, right: Any) -> Vector:
        builder, operands = self.builder, (self.coerce_operand(left), self.coerce_operand(right))
        if self.value.type.element == FLOAT:
            return Vector(
                builder, getattr(builder, float_opcode)(*operands, flags=_FAST_MATH_FLAGS)
            )
        return Vector(builder, getattr(builder, int_opcode)(*operands))

    def _emit_comparison(self, relation: str, other: Any) -> Vector:
        is_float = self.value.type.element == FLOAT
        compare = self.builder.fcmp_ordered if is_float else self.builder.icmp_signed
        return Vector(self.builder, compare(relation, self.value, self.coerce_operand(other)))

    def __add__(self, other: Any) -> Vector:
        return self._emit_binary("fadd", "add", self, other)

    def __sub__(self, other: Any) -> Vector:
        return self._emit_binary("fsub", "sub", self, other)

    def __rsub__(self, other: Any) -> Vector:
        return self._emit_binary("fsub", "sub", other, self)

    def __mul__(self, other: Any) -> Vector:
        return self._emit_binary("fmul", "mul", self, other)

    def __truediv__(self, other: Any) -> Vector:
        return self._emit_binary("fdiv", "sdiv", self, other)

    def __rtruediv__(self, other: Any) -> Vector:
        return self._emit_binary("fdiv", "sdiv", other, self)

    def __and__(self, other: Any) -> Vector:
        return self._emit_binary("", "and_", self, other)

    def __or__(self, other: Any) -> Vector:
        return self._emit_binary("", "or_", self, other)

    def __lshift__(self, other: Any) -> Vector:
        return self._emit_binary("", "shl", self, other)

    def __rshift__(self, other: Any) -> Vector:
        return self._emit_binary("", "ashr", self, other)

    def __gt__(self, other: Any) -> Vector:
        return self._emit_comparison(">", other)

    def __lt__(self, other: Any) -> Vector:
        return self._emit_comparison("<", other)

    def is_equal(self, other: Any) -> Vector:
        return self._emit_comparison("==", other)

    __radd__, __rmul__ = __add__, __mul__

    def cast_lanes(self, opcode: str, element_type: Any) -> Vector:
        vector_type = ir.VectorType(element_type, self.value.type.count)
        return Vector(self.builder, getattr(self.builder, opcode)(self.value, vector_type))

    def call_intrinsic(self, name: str, *leading_arguments: Any, return_type: Any = None) -> Any:
        """Call the LLVM intrinsic `name`, with this vector as its last argument."""
        vector_type, module = self.value.type, self.builder.module
        full_name = f"llvm.{name}.v{vector_type.count}f32"
        arguments = [*leading_arguments, self.value]
        signature = ir.FunctionType(return_type or vector_type, [each.type for each in arguments])
        function = module.globals.get(full_name) or ir.Function(module, signature, full_name)
        return self.builder.call(function, arguments, fastmath=("reassoc",))


def where(condition: Vector, if_true: Any, if_false: Any) -> Vector:
    """Select by lane. At least one of `if_true` and `if_false` must be a `Vector`."""
    vector = if_true if isinstance(if_true, Vector) else if_false
    branches = vector.coerce_operand(if_true), vector.coerce_operand(if_false)
    return Vector(condition.builder, condition.builder.select(condition.value, *branches))


def maximum(left: Vector, right: Any) -> Vector:
    return where(left > right, left, right)


def minimum(left: Vector, right: Any) -> Vector:
    return where(left < right, left, right)


def sqrt(x: Vector) -> Vector:
    return Vector(x.builder, x.call_intrinsic("sqrt"))


def _fit_exp_polynomial() -> list[float]:
    """Fit exp on [-log(2) / 2, log(2) / 2] at Chebyshev points, for least relative error."""
    x = math.log(2) / 2 * np.cos(np.linspace(0, np.pi, 101))
    return np.polyfit(x, np.exp(x), 5, w=np.exp(-x)).tolist()


_EXP_COEFFICIENTS = _fit_exp_polynomial()
#: The leading nine bits of log(2), so that its product with an exponent is exact.
_LOG2_HIGH = 355 / 512
#: Adding this rounds a float to an integer, and leaves that integer plus 127 in the low bits.
_ROUNDING_BIAS = 1.5 * 2**23 + 127
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def exp(x: Vector) -> Vector:
    """Return exp(x), with x clipped to [-60, 40] so that a product of two results is finite."""
    x = minimum(maximum(x, -60), 40)
    biased = x * (1 / math.log(2)) + _ROUNDING_BIAS
    exponent = biased - _ROUNDING_BIAS
    remainder = x - exponent * _LOG2_HIGH - exponent * (math.log(2) - _LOG2_HIGH)
    mantissa = evaluate_polynomial(_EXP_COEFFICIENTS, remainder)
    return mantissa * (biased.cast_lanes("bitcast", INT) << 23).cast_lanes("bitcast", FLOAT)


def log(x: Vector) -> Vector:
    """Return log(x) for positive x."""
    bits = x.cast_lanes("bitcast", INT)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).cast_lanes("bitcast", FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = evaluate_polynomial([2 / 7, 2 / 5, 2 / 3, 2], ratio * ratio)
    return exponent.cast_lanes("sitofp", FLOAT) * math.log(2) + ratio * series


class LoopBuilder:
    """Emits the body of a loop that processes `width` rows per iteration.

    A `column` argument is a pointer to the first element of an array.
    """

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width
        self.preheader, self.row_index = builder.block, None
        self.reductions: list[tuple[Any, Vector]] = []

    def _get_address(self, column: Any, element_type: Any) -> Any:
        pointer_type = ir.VectorType(element_type, self.width).as_pointer()
        return self.builder.bitcast(self.builder.gep(column, [self.row_index]), pointer_type)

    def load_rows(self, column: Any, element_type: Any = FLOAT) -> Vector:
        address = self._get_address(column, element_type)
        return Vector(self.builder, self.builder.load(address, align=1))

    def store_rows(self, column: Any, values: Vector) -> None:
        address = self._get_address(column, values.value.type.element)
        self.builder.store(values.value, address, align=1)

    def make_constant(self, value: float) -> Vector:
        vector_type = ir.VectorType(FLOAT, self.width)
        return Vector(self.builder, ir.Constant(vector_type, [value] * self.width))

    def broadcast_scalar(self, scalar: Any) -> Vector:
        builder, vector_type = self.builder, ir.VectorType(scalar.type, self.width)
        first_lane = builder.insert_element(ir.Constant(vector_type, None), scalar, INT(0))
        zero_mask = ir.Constant(ir.VectorType(INT, self.width), None)
        return Vector(builder, builder.shuffle_vector(first_lane, first_lane, zero_mask))

    @contextmanager
    def enter_preheader(self) -> Iterator[None]:
        """Emit instructions that run once, before the loop."""
        with self.builder.goto_block(self.preheader):
            yield

    def accumulate_sum(self, accumulator: Any, values: Vector) -> None:
        """Add the sum of `values` over all rows to the double at the address `accumulator`."""
        self.reductions.append((accumulator, values))


@contextmanager
def emit_row_loop(
    builder: Any, start: Any, stop: Any, width: int = VECTOR_WIDTH
) -> Iterator[LoopBuilder]:
    """Emit a loop over rows `start:stop`, nested in a loop over blocks of BLOCK_SIZE rows."""
    loop = LoopBuilder(builder, width)
    header, block_entry, body, block_exit, loop_exit = (
        builder.append_basic_block() for _ in range(5)
    )
    builder.branch(header)

    builder.position_at_end(header)
    block_start = builder.phi(LONG)
    block_start.add_incoming(start, loop.preheader)
    builder.cbranch(builder.icmp_signed("<", block_start, stop), block_entry, loop_exit)

    builder.position_at_end(block_entry)
    block_limit = builder.add(block_start, LONG(BLOCK_SIZE))
    block_stop = builder.select(builder.icmp_signed("<", block_limit, stop), block_limit, stop)
    builder.branch(body)

    builder.position_at_end(body)
    loop.row_index = row_index = builder.phi(LONG)
    row_index.add_incoming(block_start, block_entry)
    yield loop
    lane_sums = [
        _emit_lane_sum(builder, values, block_entry, body) for _, values in loop.reductions
    ]
    next_row_index = builder.add(row_index, LONG(width))
    row_index.add_incoming(next_row_index, body)
    builder.cbranch(builder.icmp_signed("<", next_row_index, block_stop), body, block_exit)

    builder.position_at_end(block_exit)
    for (accumulator, _), lane_sum in zip(loop.reductions, lane_sums, strict=True):
        block_sum = lane_sum.call_intrinsic("vector.reduce.fadd", FLOAT(-0.0), return_type=FLOAT)
        total = builder.fadd(builder.load(accumulator), builder.fpext(block_sum, DOUBLE))
        builder.store(total, accumulator)
    block_start.add_incoming(block_stop, block_exit)
    builder.branch(header)
    builder.position_at_end(loop_exit)


def _emit_lane_sum(builder: Any, values: Vector, block_entry: Any, body: Any) -> Vector:
    """Emit the running sum of `values` in each lane, which is reset to zero in each block."""
    builder.position_at_start(body)
    previous_sum = builder.phi(values.value.type)
    builder.position_at_end(body)
    lane_sum = Vector(builder, previous_sum) + values
    previous_sum.add_incoming(ir.Constant(values.value.type, None), block_entry)
    previous_sum.add_incoming(lane_sum.value, body)
    return lane_sum
