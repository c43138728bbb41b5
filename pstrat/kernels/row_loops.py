"""SIMD loops over rows, which the kernels are composed of.

A kernel calls each loop with `start` and `stop` before the declared arguments. In a loop's body,
`array[:]` is a vector of rows, `array[k]` is one element, and the return value is summed over the
rows. A tree has few leaves, so masked sums over all rows are faster than lists of row indices.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pstrat.kernels.vectors import (
    BYTE,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    PADDING,
    VECTOR_WIDTH,
    LoopBuilder,
    Vector,
    emit_row_loop,
    sqrt,
    where,
)

#: The bit of a region code that marks a row to the right of a proposed cut.
RIGHT_FLAG = 64
#: The hinge basis is sqrt(u^2 + HINGE_SMOOTHING), a smooth approximation of |u|.
HINGE_SMOOTHING = 0.1
_BYTE_VECTOR_WIDTH = 64


class _OperandReader:
    """Converts numba values to loop operands. Integers are int32 beside floats, and else int8."""

    def __init__(self, context: Any, loop: LoopBuilder, has_floats: bool) -> None:
        self.context, self.loop, self.has_floats = context, loop, has_floats

    def read_scalar(self, value: Any, numba_type: Any) -> Vector:
        integer_type = types.int32 if self.has_floats else types.int8
        lane_type = types.float32 if isinstance(numba_type, types.Float) else integer_type
        with self.loop.enter_preheader():
            scalar = self.context.cast(self.loop.builder, value, numba_type, lane_type)
            return self.loop.broadcast_scalar(scalar)

    def read_operand(self, value: Any, numba_type: Any) -> Any:
        if not isinstance(numba_type, types.Array):
            return self.read_scalar(value, numba_type)
        with self.loop.enter_preheader():
            data = self.context.data_model_manager[numba_type].get(self.loop.builder, value, "data")
        return LoopArray(self, data, numba_type.dtype)


class LoopArray:
    """A contiguous one-dimensional array, as the body of a row loop accesses it."""

    def __init__(self, reader: _OperandReader, data: Any, dtype: Any) -> None:
        self._reader, self._loop, self._data, self._dtype = reader, reader.loop, data, dtype

    def _get_address(self, index: int) -> Any:
        with self._loop.enter_preheader():
            return self._loop.builder.gep(self._data, [LONG(index)])

    def __getitem__(self, index: int | slice) -> Vector:
        if isinstance(index, int):
            address = self._get_address(index)
            with self._loop.enter_preheader():
                value = self._loop.builder.load(address)
            return self._reader.read_scalar(value, self._dtype)
        if self._dtype == types.float32:
            return self._loop.load_rows(self._data, FLOAT)
        codes = self._loop.load_rows(self._data, BYTE)
        return codes.cast_lanes("sext", INT) if self._reader.has_floats else codes

    def __setitem__(self, index: slice, values: Vector) -> None:
        self._loop.store_rows(self._data, values)

    def accumulate_sum(self, index: int, values: Vector) -> None:
        """Add the sum of `values` over all rows to element `index`."""
        self._loop.accumulate_sum(self._get_address(index), values)


def vectorize_rows(body: Callable[..., Any], width: int = PADDING) -> Any:
    """Make `body` a loop that kernels can call. It returns one sum per vector that `body` returns.

    `width` is the rows per iteration. More than one register holds unrolls the loop.
    """
    n_sums = str(body.__annotations__["return"]).count("Vector")
    return_type = [types.void, types.float64, types.UniTuple(types.float64, 2)][n_sums]

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = cgutils.unpack_tuple(builder, arguments[0])
        numba_types = signature.args[0].types
        start, stop = (
            context.cast(builder, values[k], numba_types[k], types.int64) for k in (0, 1)
        )
        has_floats = any(getattr(each, "dtype", None) == types.float32 for each in numba_types)
        accumulators = [cgutils.alloca_once_value(builder, DOUBLE(0)) for _ in range(n_sums)]
        # A loop over bytes is wider than the padding, so it needs a remainder loop.
        for n_lanes in [width] if has_floats else [_BYTE_VECTOR_WIDTH, PADDING]:
            end = builder.add(start, builder.and_(builder.sub(stop, start), LONG(-n_lanes)))
            with emit_row_loop(builder, start, end, n_lanes) as loop:
                reader = _OperandReader(context, loop, has_floats)
                result = body(*map(reader.read_operand, values[2:], numba_types[2:], strict=True))
                summands = result if n_sums > 1 else [result]
                for accumulator, summand in zip(accumulators, summands, strict=False):
                    loop.accumulate_sum(accumulator, summand)
            start = end
        sums = [builder.load(accumulator) for accumulator in accumulators]
        if n_sums > 1:
            return context.make_tuple(builder, return_type, sums)
        return sums[0] if sums else context.get_dummy_value()

    def declare_loop(context: Any, *arguments: Any) -> Any:
        return return_type(types.StarArgTuple.from_types(arguments)), generate_code

    return intrinsic(declare_loop)


@vectorize_rows
def fill_rows(value: Vector, out: LoopArray) -> None:
    out[:] = value


@vectorize_rows
def copy_rows(values: LoopArray, out: LoopArray) -> None:
    out[:] = values[:]


@vectorize_rows
def scale_rows(multiplier: Vector, values: LoopArray, out: LoopArray) -> None:
    out[:] = multiplier * values[:]


@vectorize_rows
def add_scalar(values: LoopArray, scalar: Vector, out: LoopArray) -> None:
    out[:] = values[:] + scalar


@vectorize_rows
def add_scaled(base: LoopArray, multiplier: Vector, values: LoopArray, out: LoopArray) -> None:
    out[:] = base[:] + multiplier * values[:]


@vectorize_rows
def update_running_mean(weight: Vector, values: LoopArray, out: LoopArray) -> None:
    out[:] = out[:] + weight * (values[:] - out[:])


@vectorize_rows
def sum_products(left: LoopArray, right: LoopArray) -> Vector:
    return left[:] * right[:]


@vectorize_rows
def sum_derivatives(gradient: LoopArray, curvature: LoopArray) -> tuple[Vector, Vector]:
    return gradient[:], curvature[:]


@vectorize_rows
def project_derivatives(
    basis: LoopArray, gradient: LoopArray, curvature: LoopArray
) -> tuple[Vector, Vector]:
    """Return the log-likelihood's gradient and curvature in the coefficient of `basis`."""
    values = basis[:]
    return values * gradient[:], values * values * curvature[:]


@vectorize_rows
def sum_cross_curvature(left: LoopArray, right: LoopArray, curvature: LoopArray) -> Vector:
    """Return the negative mixed second derivative in the coefficients of two basis functions."""
    return left[:] * right[:] * curvature[:]


@vectorize_rows
def shift_gradient(
    gradient: LoopArray, curvature: LoopArray, multiplier: Vector, basis: LoopArray, out: LoopArray
) -> Vector:
    """Store a quadratic log-likelihood's gradient after adding `multiplier * basis` to the fit.

    Returns the change in the log-likelihood.
    """
    step = multiplier * basis[:]
    initial, decrease = gradient[:], curvature[:] * step
    out[:] = initial - decrease
    return step * (initial - decrease * 0.5)


@vectorize_rows
def apply_hinge_basis(
    projection: LoopArray, amplitude: Vector, slope: Vector, intercept: Vector, out: LoopArray
) -> None:
    u = projection[:]
    out[:] = amplitude * sqrt(u * u + HINGE_SMOOTHING) + slope * u + intercept


@vectorize_rows
def apply_sigmoid_basis(
    projection: LoopArray, amplitude: Vector, smoothing: Vector, intercept: Vector, out: LoopArray
) -> None:
    u = projection[:]
    out[:] = amplitude * u / sqrt(u * u + smoothing) + intercept


@vectorize_rows
def mark_right_rows(
    leaf_index: LoopArray,
    bins: LoopArray,
    cut: Vector,
    first_leaf: Vector,
    second_leaf: Vector,
    out: LoopArray,
) -> None:
    """Copy `leaf_index`, and set RIGHT_FLAG on the rows of the two leaves with `bins > cut`."""
    leaf = leaf_index[:]
    goes_right = (leaf.is_equal(first_leaf) | leaf.is_equal(second_leaf)) & (bins[:] > cut)
    out[:] = where(goes_right, leaf | RIGHT_FLAG, leaf)


@vectorize_rows
def relabel_region(
    region_codes: LoopArray, code: Vector, node: Vector, leaf_index: LoopArray
) -> None:
    """Assign the rows of region `code` to leaf `node`."""
    leaf_index[:] = where(region_codes[:].is_equal(code), node, leaf_index[:])


@vectorize_rows
def route_rows(
    bins: LoopArray, cut: Vector, node: Vector, node_index: LoopArray, right_mask: LoopArray
) -> None:
    """Move the rows at `node` to its children. `right_mask` is -1 for rows sent right, else 0.

    If `node` is the root, all rows are routed, whatever `node_index` holds.
    """
    row_node = where(node.is_equal(1), node, node_index[:])
    is_at_node = row_node.is_equal(node)
    right_mask[:] = mask = (is_at_node & (bins[:] > cut)).cast_lanes("sext", BYTE)
    node_index[:] = where(is_at_node, node + node - mask, row_node)


@vectorize_rows
def add_split_steps(
    mask_0: LoopArray,
    mask_1: LoopArray,
    mask_2: LoopArray,
    mask_3: LoopArray,
    steps: LoopArray,
    out: LoopArray,
) -> None:
    """Add `steps[k]` to the rows that `route_rows` marked in mask k, for four splits."""
    increments = [
        (mask[:] & steps[k].cast_lanes("bitcast", INT)).cast_lanes("bitcast", FLOAT)
        for k, mask in enumerate((mask_0, mask_1, mask_2, mask_3))
    ]
    out[:] = out[:] + ((increments[0] + increments[1]) + (increments[2] + increments[3]))


def _compute_region_masks(
    region_codes: LoopArray, codes: LoopArray, n_regions: int
) -> list[Vector]:
    row_code = region_codes[:]
    return [row_code.is_equal(codes[k]) for k in range(n_regions)]


def _make_sum_loop(n_regions: int) -> Any:
    def sum_by_region(
        region_codes: LoopArray,
        gradient: LoopArray,
        curvature: LoopArray,
        offset: LoopArray,
        codes: LoopArray,
        gradient_sums: LoopArray,
        curvature_sums: LoopArray,
    ) -> None:
        """Accumulate each region's derivatives, with the gradient taken at the fit + `offset`."""
        row_curvature = curvature[:]
        row_gradient = gradient[:] - row_curvature * offset[:]
        for k, mask in enumerate(_compute_region_masks(region_codes, codes, n_regions)):
            gradient_sums.accumulate_sum(k, where(mask, row_gradient, 0))
            curvature_sums.accumulate_sum(k, where(mask, row_curvature, 0))

    # The accumulators of several regions occupy all registers, so those loops are not unrolled.
    return vectorize_rows(sum_by_region, VECTOR_WIDTH if n_regions > 1 else PADDING)


def _make_add_loop(n_regions: int) -> Any:
    @vectorize_rows
    def add_by_region(
        base: LoopArray,
        region_codes: LoopArray,
        codes: LoopArray,
        steps: LoopArray,
        default_step: Vector,
        out: LoopArray,
    ) -> None:
        """Add `steps[k]` to the rows of region `codes[k]`, and `default_step` to all others."""
        step = default_step
        for k, mask in enumerate(_compute_region_masks(region_codes, codes, n_regions)):
            step = where(mask, steps[k], step)
        out[:] = base[:] + step

    return add_by_region


# Most trees have few regions, so each count up to four has a specialised loop.
sum_1_region, sum_2_regions, sum_3_regions, sum_4_regions = map(_make_sum_loop, (1, 2, 3, 4))
add_1_step, add_2_steps, add_3_steps, add_4_steps = map(_make_add_loop, (1, 2, 3, 4))
