"""The direct kernels for planar images on a CPU. A work-group takes one patch of many planes."""

import math
import operator
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_
from ruda.core.metadata import dense, narrow
from ruda.dnn.convolution._direct.cpu_planes import VECTORS, Patch, PatchSize, Planes, capacity, in_vectors
from ruda.dnn.convolution._images import WIDTH, Image, Result
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    group_id,
    isnan,
    kernel,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, cpu_lanes, cpu_share, lane_numbers
from ruda.kernels.skeletons.gemm import Slide

_LEAST_TASK_PRODUCTS = 2**17
# One running sum of more blocks than this would lose accuracy.
_MOST_BLOCKS = 2**9
# A spread source multiplies the work by this much, on zeros.
_MOST_SPREAD = 4


@device
def _add_plane(
    planes: Planes, copy: Pointer, offsets: Pointer, weights: Pointer, sums: Pointer, ahead: tuple[Pointer, Pointer]
) -> None:
    lanes = planes.lanes
    for block in range(0, planes.flat, VECTORS * lanes):
        planes.prefetch(*ahead, block)
        totals = RegisterTile(VECTORS, 1, planes.dtype, lanes)
        for tap in range(planes.taps):
            inputs, weight = copy + (block + offsets[tap]), weights[tap]
            for v in unrolled(VECTORS):
                totals[v, 0] += weight * inputs.load(v * lanes, lanes)
        for v in unrolled(VECTORS):
            (sums + block).store(v * lanes, (sums + block).load(v * lanes, lanes) + totals[v, 0])


def _finish_row(planes: Planes, result: Result, patch: Patch, start: list[Index], sums: Pointer) -> None:
    def finish(at: Index, lanes: int) -> None:
        result.finish([*start, patch.left + at], sums.load(at, lanes))

    in_vectors(patch.columns, planes.row_lanes, finish)


@kernel(distinct_buffers=True)
def planar_cpu(
    planes: Planes, filters: Image, result: Result, groups: Divisor, count: Value, share: Value, patches: Divisor
) -> None:
    task, number = patches.divmod(group_id())
    patch, (copy, offsets) = planes.patch(number), planes.prepare()
    sums, weights = planes.new_array(), planes.new_array()
    for item in range(task * share, minimum((task + 1) * share, count)):
        flat_sheet, group = groups.divmod(item)
        sheet = planes.sheets.coordinates(flat_sheet)
        planes.clear(sums, planes.outputs * planes.flat)
        for channel in range(planes.inputs):
            for layer in range(planes.layer_count):
                plane, exists = planes.plane(sheet, group * planes.inputs + channel, layer)
                if exists:
                    planes.fetch(patch, plane, copy)
                    for output in range(planes.outputs):
                        start = [group, output, channel, *planes.layers.coordinates(layer)]
                        for tap in range(planes.taps):
                            weights[tap] = filters.data[filters.at([*start, *planes.kernel_width.divmod(tap)])]
                        target = result.out.at([sheet[0], group * planes.outputs + output, *sheet[1:], *patch[:2]])
                        ahead = planes.first_input(patch, plane + planes.source.strides[1]), result.out.data + target
                        _add_plane(planes, copy, offsets, weights, sums + output * planes.flat, ahead)
        for output in range(planes.outputs):
            for row in range(patch.rows):
                start = [sheet[0], group * planes.outputs + output, *sheet[1:], patch.top + row]
                _finish_row(planes, result, patch, start, sums + (output * planes.flat + row * planes.pitch))


@device
def _add_products(
    planes: Planes, copy: Pointer, offsets: Pointer, grads: Pointer, sums: Pointer, ahead: tuple[Pointer, Pointer]
) -> None:
    """`sums` has a vector for each tap."""
    lanes = planes.lanes
    for block in range(0, planes.flat, VECTORS * lanes):
        planes.prefetch(*ahead, block)
        values = [(grads + block).load(v * lanes, lanes) for v in unrolled(VECTORS)]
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
def planar_weights_cpu(planes: Planes, grad: Image, partials: Image, split: _Split, weights: Shape) -> None:
    """The partial sums of a weight gradient, for one patch of some sheets.

    Between the rows of `grads` there are zeros, which turn an input that is not finite into NaN in taps that never read
    it. So a group with a NaN among its sums is done again, without them.
    """
    grid, totals, shares, patches = split
    *blocks, number = grid.coordinates(group_id())
    sheets, groups = [(at * n, minimum((at + 1) * n, all)) for at, n, all in zip(blocks, shares, totals, strict=True)]
    patch, (copy, offsets) = planes.patch(number), planes.prepare()
    grads, sums = planes.new_array(), planes.new_array()
    planes.clear(grads, planes.outputs * planes.flat)
    count = planes.inputs * planes.layer_count * planes.taps

    def add_up(group: Index, is_again: Value) -> None:
        planes.clear(sums, planes.outputs * count * planes.lanes)
        for flat_sheet in range(*sheets):
            sheet = planes.sheets.coordinates(flat_sheet)
            for output in range(planes.outputs):
                for row in range(patch.rows):
                    start = [sheet[0], group * planes.outputs + output, *sheet[1:], patch.top + row]
                    _fetch_row(planes, grad, patch, start, grads + (output * planes.flat + row * planes.pitch))
            for channel in range(planes.inputs):
                for layer in range(planes.layer_count):
                    plane, exists = planes.plane(sheet, group * planes.inputs + channel, layer)
                    if exists:
                        planes.fetch(patch, plane, copy)
                        for output in range(planes.outputs):
                            first = output * count + (channel * planes.layer_count + layer) * planes.taps
                            later = grad.at([sheet[0] + 1, group * planes.outputs + output, *sheet[1:], *patch[:2]])
                            ahead = planes.first_input(patch, plane + planes.source.strides[0]), grad.data + later
                            of_output, of_taps = grads + output * planes.flat, sums + first * planes.lanes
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


def _patch(runtime: Runtime, problem: Correlation, dtype: DType) -> PatchSize | None:
    is_planar = runtime.schedule == "cpu" and problem.source.strides[-1] == 1 and problem.source.shape[-1] > 1
    return PatchSize.of(runtime, problem.with_height(), dtype) if is_planar else None


def _flipped(problem: Correlation) -> Correlation:
    """A transposed problem as the plain one that it is, once its source is spread out by the strides."""
    if not problem.transposed:
        return problem
    filters = narrow(problem.filters, range(3, problem.filters.ndim), [range(k)[::-1] for k in problem.kernel])
    slides = tuple(Slide(1, (k - 1) * d - b, d) for k, (_, b, d) in zip(problem.kernel, problem.slides, strict=True))
    return problem._replace(filters=filters, slides=slides, transposed=False)


def takes(runtime: Runtime, problem: Correlation) -> bool:
    if problem.transposed:
        strides = [slide.stride for slide in problem.slides]
        if max(strides[:-2], default=1) > 1 or math.prod(strides) > _MOST_SPREAD:
            return False
    return _patch(runtime, _flipped(problem), problem.dtype) is not None


def takes_weight_gradient(runtime: Runtime, problem: WeightGradient) -> bool:
    sums = math.prod(problem.out.shape[1:]) * cpu_lanes(runtime, problem.dtype)
    return sums <= capacity(runtime, problem.dtype) and _patch(runtime, problem.forward(), problem.dtype) is not None


def _counts(problem: Correlation, patch: PatchSize) -> tuple[int, int, int]:
    """The sheets, the groups and the patches."""
    samples, _, *leading, height, width = problem.out.shape
    patches = ceil_div(height, patch.rows) * ceil_div(width, patch.columns)
    return samples * math.prod(leading), problem.filters.shape[0], patches


def _share(runtime: Runtime, problem: Correlation, items: int) -> int:
    return cpu_share(runtime, items, _LEAST_TASK_PRODUCTS * items // problem.products)


def emit(plan: Builder, problem: Correlation) -> None:
    spread = tuple(slide.stride for slide in problem.with_height().slides[-2:]) if problem.transposed else ()
    problem = _flipped(problem).with_height()
    patch = _patch(plan.runtime, problem, problem.dtype)
    assert patch is not None
    sheets, groups, patches = _counts(problem, patch)
    share = _share(plan.runtime, problem, sheets * groups * patches)
    plan.launch(
        planar_cpu,
        ceil_div(sheets * groups, share) * patches,
        1,
        4.0 * problem.products,
        planes=Planes.of(plan.runtime, problem, problem.dtype, patch, spread),
        filters=Image.of(problem.filters, WIDTH),
        result=Result.of(problem, WIDTH),
        groups=Divisor.of(groups),
        count=size(sheets * groups),
        share=size(share),
        patches=Divisor.of(patches),
    )


def emit_partial_sums(plan: Builder, forward: Correlation, dtype: DType) -> Ref:
    """The gradient for `forward.filters` over each patch of each block of sheets, as `[part, G, O, C, *kernel]`."""
    patch = _patch(plan.runtime, forward, dtype)
    assert patch is not None
    (sheets, groups, patches), planes = _counts(forward, patch), Planes.of(plan.runtime, forward, dtype, patch)
    share = _share(plan.runtime, forward, sheets * groups * patches)
    sheet_share = min(share, sheets, _MOST_BLOCKS // ceil_div(patch.rows * patch.pitch, VECTORS * planes.lanes))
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
    )
    return partials
