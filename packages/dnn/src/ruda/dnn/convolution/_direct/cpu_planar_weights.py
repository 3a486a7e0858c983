"""Weight gradients of planar images with few output channels in a group, on a CPU.

A work-group takes one patch of many planes.
"""

import math
import operator
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_
from ruda.core.metadata import dense
from ruda.dnn.convolution._direct.cpu_planes import Patch, PatchSize, Planes, in_vectors, is_planar
from ruda.dnn.convolution._images import WIDTH, Image
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    isnan,
    kernel,
    local_array,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, cpu_lanes, cpu_share, lane_numbers
from ruda.kernels.skeletons.streams import LINE_BYTES

_LEAST_TASK_PRODUCTS = 2**17
# One running sum of more blocks than this would lose accuracy.
_MOST_BLOCKS = 2**9
# Vectors of gradients that are in registers at once.
_VECTORS = 8
_MOST_ELEMENTS, _MOST_OUTPUTS = 2**14, 2**11


def _flat(planes: Planes) -> Value:
    """The outputs of a patch and those between its rows, in whole blocks."""
    return (planes.rows * planes.pitch + _VECTORS * planes.lanes - 1) & -(_VECTORS * planes.lanes)


@device
def _prefetch(planes: Planes, source: Pointer, other: Pointer, block: Index) -> None:
    """A block's share of the next inputs and gradients, if the rows of each follow one another.

    Copying and arithmetic take turns, so memory would otherwise be idle during the arithmetic.
    """
    length, phases = _VECTORS * planes.lanes, planes.axes[-2].stride.size * planes.axes[-1].stride.size
    for at in range(block * phases, (block + length) * phases, length):
        for ahead in unrolled(0, length, LINE_BYTES // source.dtype.itemsize):
            (source + at).prefetch(ahead)
    for ahead in unrolled(0, length, LINE_BYTES // other.dtype.itemsize):
        (other + block).prefetch(ahead)


@device
def _add_products(
    planes: Planes, copy: Pointer, offsets: Pointer, grads: Pointer, sums: Pointer, ahead: tuple[Pointer, Pointer]
) -> None:
    """`sums` has a vector for each tap."""
    lanes = planes.lanes
    for block in range(0, _flat(planes), _VECTORS * lanes):
        _prefetch(planes, *ahead, block)
        values = [(grads + block).load(v * lanes, lanes) for v in unrolled(_VECTORS)]
        for tap in range(planes.taps):
            inputs, totals = (
                copy + (block + offsets[tap]),
                [sums.load(tap * lanes, lanes), constant(0, planes.dtype, lanes)],
            )
            for v, value in enumerate(values):
                totals = [totals[1], totals[0] + value * inputs.load(v * lanes, lanes)]
            sums.store(tap * lanes, totals[0] + totals[1])


@device
def _add_real_products(
    planes: Planes, patch: Patch, copy: Pointer, offsets: Pointer, grads: Pointer, sums: Pointer
) -> None:
    """As `_add_products`, but slowly, and without the products of the zeros between and after the rows of `grads`."""
    lanes = planes.lanes
    for row in range(patch.rows):
        for column in range(0, patch.columns, lanes):
            at, exists = row * planes.pitch + column, column + lane_numbers(lanes) < patch.columns
            for tap in range(planes.taps):
                products = grads.load(at, lanes) * copy.load(at + offsets[tap], lanes)
                sums.store(tap * lanes, sums.load(tap * lanes, lanes) + where(exists, products, 0))


def _fetch_row(planes: Planes, grad: Image, patch: Patch, start: list[Index], target: Pointer) -> None:
    origin = grad.at([*start, patch.left])

    def fetch(at: Index, lanes: int) -> None:
        target.store(at, grad.load(origin + at * grad.step, lanes))

    in_vectors(patch.columns, planes.row_lanes, fetch)


class _Split(NamedTuple):
    """`totals` count the sheets and the groups, and `shares` those of a work-group. `grid` ends with the `patches`."""

    grid: Shape
    totals: tuple[Value, Value]
    shares: tuple[Value, Value]
    patches: Value


@kernel(distinct_buffers=True)
def planar_weights_cpu(
    planes: Planes, grad: Image, partials: Image, split: _Split, weights: Shape, capacity: int
) -> None:
    """The partial sums of a weight gradient, for one patch of some sheets.

    Between the rows of `grads` there are zeros, which turn an input that is not finite into NaN in taps that never read
    it. So a group with a NaN among its sums is done again, without them.
    """
    grid, totals, shares, patches = split
    *blocks, number = grid.coordinates(group_id())
    sheets, groups = [(at * n, minimum((at + 1) * n, all)) for at, n, all in zip(blocks, shares, totals, strict=True)]
    copy, grads, sums = (local_array(planes.dtype, capacity + planes.lanes) for _ in unrolled(3))
    patch, offsets = planes.patch(number), local_array(planes.pitch.dtype, capacity // 8)
    planes.clear(copy, planes.size + _VECTORS * planes.lanes)
    for tap in range(planes.taps):
        offsets[tap] = planes.offset(
            *(at * axis.dilation for at, axis in zip(planes.kernel_width.divmod(tap), planes.axes[-2:], strict=True))
        )
    planes.clear(grads, planes.outputs * _flat(planes))
    count = planes.inputs * planes.layer_count * planes.taps

    def add_up(group: Index, is_again: Value) -> None:
        planes.clear(sums, planes.outputs * count * planes.lanes)
        for flat_sheet in range(*sheets):
            sheet = planes.sheets.coordinates(flat_sheet)
            for output in range(planes.outputs):
                for row in range(patch.rows):
                    start = [sheet[0], group * planes.outputs + output, *sheet[1:], patch.top + row]
                    _fetch_row(planes, grad, patch, start, grads + (output * _flat(planes) + row * planes.pitch))
            for channel in range(planes.inputs):
                for layer in range(planes.layer_count):
                    plane, exists = planes.plane(sheet, group * planes.inputs + channel, layer)
                    if exists:
                        planes.fetch(patch, plane, copy)
                        for output in range(planes.outputs):
                            first = output * count + (channel * planes.layer_count + layer) * planes.taps
                            later = grad.at([sheet[0] + 1, group * planes.outputs + output, *sheet[1:], *patch[:2]])
                            ahead = planes.first_input(patch, plane + planes.source.strides[0]), grad.data + later
                            of_output, of_taps = grads + output * _flat(planes), sums + first * planes.lanes
                            if is_again:
                                _add_real_products(planes, patch, copy, offsets, of_output, of_taps)
                            else:
                                _add_products(planes, copy, offsets, of_output, of_taps, ahead)

    for group in range(*groups):
        for attempt in range(2):
            add_up(group, as_value(attempt) > 0)
            has_nan = constant(False, bool_)
            for at in range(planes.outputs * count):
                total = reduce_lanes(sums.load(at * planes.lanes, planes.lanes), operator.add)
                partials.data[partials.at([blocks[0] * patches + number, group, *weights.coordinates(at)])] = total
                has_nan |= isnan(total)
            if not has_nan:
                break


def _capacity(runtime: Runtime, dtype: DType) -> int:
    """The elements of each local array."""
    return min(runtime.limits.local_bytes // dtype.itemsize // 5, _MOST_ELEMENTS)


def _patch(runtime: Runtime, forward: Correlation, dtype: DType) -> PatchSize | None:
    room, lanes = _capacity(runtime, dtype), cpu_lanes(runtime, dtype)
    block = _VECTORS * lanes
    flat = min(room // forward.filters.shape[1] // block * block, _MOST_OUTPUTS)
    return PatchSize.largest(forward.with_height(), room - block - 2 * lanes, flat)


def takes(runtime: Runtime, problem: WeightGradient) -> bool:
    if not is_planar(runtime, problem.forward()):
        return False
    sums, room = math.prod(problem.out.shape[1:]) * cpu_lanes(runtime, problem.dtype), _capacity(runtime, problem.dtype)
    fits = sums <= room and math.prod(problem.out.shape[3:]) <= room // 8
    return fits and _patch(runtime, problem.forward(), problem.dtype) is not None


def emit_partial_sums(plan: Builder, forward: Correlation, dtype: DType) -> Ref:
    """The gradient for `forward.filters` over each patch of each block of sheets, as `[part, G, O, C, *kernel]`."""
    patch = _patch(plan.runtime, forward, dtype)
    assert patch is not None
    planes, (samples, _, *leading, _, _) = Planes.of(plan.runtime, forward, dtype, patch), forward.out.shape
    sheets, groups, patches = samples * math.prod(leading), forward.filters.shape[0], patch.count_in(forward)
    items = sheets * groups * patches
    share = cpu_share(plan.runtime, items, _LEAST_TASK_PRODUCTS * items // forward.products)
    sheet_share = min(share, sheets, _MOST_BLOCKS // ceil_div(patch.rows * patch.pitch, _VECTORS * planes.lanes))
    grid = ceil_div(sheets, sheet_share), ceil_div(groups, share // sheet_share), patches
    partials = plan.empty(dense((grid[0] * patches, *forward.filters.shape), dtype))
    shares = size(sheet_share), size(share // sheet_share)
    plan.launch(
        planar_weights_cpu,
        math.prod(grid),
        1,
        4.0 * forward.products,
        planes=planes,
        grad=Image.of(forward.out, WIDTH),
        partials=Image.of(partials, WIDTH),
        split=_Split(Shape.of(grid), (size(sheets), size(groups)), shares, size(patches)),
        weights=Shape.of(forward.filters.shape[1:]),
        capacity=_capacity(plan.runtime, dtype),
    )
    return partials
