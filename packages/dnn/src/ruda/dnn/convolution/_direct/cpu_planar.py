"""Correlations of planar images on a CPU, with vectors along the flat run of `cpu_planes`.

A register tile has some output channels, whose weights are read in place, and some vectors of the run. Tables give
each term's offset in the copy and in the filter. A transposed problem has its sums in *phases*, one for each remainder
of an output's position by the strides. Each is a plain correlation with some of the taps, over the same copy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_, int64
from ruda.core.metadata import narrow, with_axis
from ruda.dnn.convolution._direct.cpu_planes import Patch, PatchSize, Planes, in_vectors, is_planar, read_phases
from ruda.dnn.convolution._direct.cpu_tiles import choose_tile, in_tiles, step_cost
from ruda.dnn.convolution._images import WIDTH, Image, Result, as_one_row
from ruda.dnn.convolution._problems import STILL, Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    minimum,
    shuffle,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, index, size
from ruda.kernels.dsl.intrinsics import spill_registers
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, cpu_lanes, cpu_share, round_up
from ruda.kernels.skeletons.gemm import Slide
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.gemm.cpu_blocking import even_blocks
from ruda.kernels.skeletons.map import copied
from ruda.kernels.skeletons.streams import LINE_BYTES

_LEAST_TASK_PRODUCTS = 2**17
_MOST_ELEMENTS, _MOST_OUTPUTS, _MOST_PHASES = 2**16, 2**11, 16
# LLVM starts all the loads of a term first, and with taller tiles runs out of registers.
_MOST_ROWS = 6
# A step has about this many terms, and its copy about this many elements.
_TERMS, _COPY = 256, 2**15
# One running sum of more taps, or more steps, would lose accuracy.
_MOST_TERMS = 2**11
# In vector multiply-adds: a vector that is copied or stored, the start of a row of them, and a trip of the inner
# loop for each of its sums; and a line of weights that comes from the last cache.
_MOVE_COST, _ROW_COST, _TRIP_COST, _LINE_COST = 5, 6, 4, 6


@dataclass(frozen=True)
class _Taps:
    """Along one axis, the tap `k` lies `start + k * step` from an output's first input, in units of `1 / spread`.

    The remainder tells the phase. There are `outputs` in all phases together.
    """

    start: Value
    step: Value
    spread: Divisor
    outputs: Value

    @staticmethod
    def of(problem: Correlation, plain: Correlation, axis: int) -> _Taps:
        (stride, before, dilation), outputs = problem.slides[axis], size(problem.out.shape[axis])
        if not problem.transposed:
            return _Taps(index(0), index(dilation), Divisor.of(1), outputs)
        start = (plain.slides[axis].before + 1) * stride - 1 + before
        return _Taps(index(start), index(-dilation), Divisor.of(stride), outputs)

    def at(self, tap: Index) -> tuple[Value, Value]:
        """A tap's distance and its phase."""
        distance, rest = self.spread.divmod(self.start + tap * self.step)
        return distance, self.spread.size - 1 - rest


@dataclass(frozen=True)
class _Layer:
    """An item is a sheet, a group and up to `outputs` of its output channels. A step has up to `channels` of a layer.

    The sums are `[output][phase][flat]`. `spread` is that along the width, or 0 if it is more than 2.
    With `has_no_gaps`, the rows follow one another both there and in the result.
    """

    planes: Planes
    filters: Image
    result: Result
    down: _Taps
    across: _Taps
    spread: int
    kernel_width: Divisor
    taps: Value
    items: Shape
    outputs: Value
    channels: Value
    blocks: Divisor
    flat: Value
    has_no_gaps: Value
    tile: Tile

    @property
    def phases(self) -> Value:
        return self.down.spread.size * self.across.spread.size


class _Terms(NamedTuple):
    """Pairs of offsets, in the copy and in a filter, as `[phase][channel][tap]`; and the taps before each phase."""

    offsets: Pointer
    starts: Pointer


@device
def _list_terms(layer: _Layer, terms: _Terms) -> None:
    planes, filters, (offsets, starts) = layer.planes, layer.filters, terms
    count = constant(0, starts.dtype)
    for phase in range(layer.phases):
        starts[phase] = before = count
        listed = offsets + 2 * before * layer.channels
        for tap in range(layer.taps):
            row, column = layer.kernel_width.divmod(tap)
            (y, row_phase), (x, column_phase) = layer.down.at(row), layer.across.at(column)
            if row_phase * layer.across.spread.size + column_phase == phase:
                listed[2 * (count - before)] = planes.offset(y, x)
                listed[2 * (count - before) + 1] = row * filters.strides[-2] + column * filters.strides[-1]
                count += 1
        for term in range(count - before, (count - before) * layer.channels):
            earlier = listed + 2 * (term - count + before)
            listed[2 * term], listed[2 * term + 1] = earlier[0] + planes.size, earlier[1] + filters.strides[2]
    starts[layer.phases] = count


class _Products(NamedTuple):
    """The `terms` of one tile of outputs in one phase, whose sums lie `pitch` apart. `upcoming` is prefetched."""

    copy: Pointer
    weights: Pointer
    offsets: Pointer
    terms: Value
    sums: Pointer
    pitch: Value
    is_first: Value
    upcoming: Pointer
    upcoming_pitch: Index


@device
def _add_tile(layer: _Layer, products: _Products, first: Index, vectors: int) -> None:
    tile, lanes = layer.tile, layer.tile.lanes
    inputs, sums = products.copy + first * lanes, products.sums + first * lanes
    filters = [products.weights + r * layer.filters.strides[1] for r in unrolled(tile.rows)]
    for r in range(tile.rows):
        for at in unrolled(0, vectors * lanes, LINE_BYTES // products.upcoming.dtype.itemsize):
            (products.upcoming + (r * products.upcoming_pitch + first * lanes)).prefetch(at)
    spill_registers()
    totals = RegisterTile(tile.rows, vectors, sums.dtype, lanes)
    for term in range(0, 2 * products.terms.astype(int64), 2):
        run, tap = inputs + products.offsets[term], products.offsets[term + 1]
        values = [run.load(v * lanes, lanes) for v in unrolled(vectors)]
        for r, weights in enumerate(filters):
            scale = weights[tap]
            for v, value in enumerate(values):
                totals[r, v] += scale * value
    for r in unrolled(tile.rows):
        slot = sums + r * products.pitch
        for v in unrolled(vectors):
            slot.store(v * lanes, totals[r, v] + where(products.is_first, 0, slot.load(v * lanes, lanes)))


@device
def _finish_plane(layer: _Layer, patch: Patch, start: list[Index], sums: Pointer) -> None:
    """Store one output channel of a patch, with its phases interleaved."""
    down, across, planes = layer.down.spread, layer.across.spread, layer.planes
    top, left = patch.top * down.size, patch.left * across.size
    columns = minimum(patch.columns * across.size, layer.across.outputs - left)
    rows = minimum(patch.rows * down.size, layer.down.outputs - top)
    if layer.has_no_gaps:
        rows, columns = constant(1, rows.dtype), rows * columns
    for y in range(rows):
        row, phase = down.divmod(y)
        line = sums + (phase * across.size * layer.flat + row * planes.pitch)

        def finish(at: Index, lanes: int, y: Index = y, line: Pointer = line) -> None:
            if layer.spread == 1:
                total = line.load(at, lanes)
            elif lanes == 1:
                column, column_phase = across.divmod(at)
                total = line[column_phase * layer.flat + column]
            else:
                even, odd = (line.load((x & 1) * layer.flat + (x >> 1), lanes) for x in (at, at + 1))
                total = shuffle(even, odd, [lane // 2 + lane % 2 * lanes for lane in range(lanes)])
            layer.result.finish([*start, top + y, left + at], total)

        in_vectors(columns, max(min(planes.row_lanes * layer.spread, planes.lanes), 1), finish)


@kernel(distinct_buffers=True)
def planar_cpu(layer: _Layer, count: Value, share: Value, patches: Divisor, capacity: int) -> None:
    """A work-group takes one patch of `share` items. The last tile of outputs steps back."""
    planes, filters, tile, out = layer.planes, layer.filters, layer.tile, layer.result.out
    (task, number), lanes = patches.divmod(group_id()), tile.lanes
    copy, sums = local_array(planes.dtype, capacity + lanes), local_array(planes.dtype, capacity + lanes)
    terms = _Terms(local_array(count.dtype, capacity // 4), local_array(count.dtype, _MOST_PHASES + 1))
    patch, pitch, steps = planes.patch(number), layer.phases * layer.flat, planes.layer_count * layer.blocks.size
    vectors = ((patch.rows - 1) * planes.pitch + patch.columns + lanes - 1) // lanes
    planes.clear(copy, layer.channels * planes.size + lanes)
    _list_terms(layer, terms)
    for item in range(task * share, minimum((task + 1) * share, count)):
        flat_sheet, group, part = layer.items.coordinates(item)
        sample, *sheet = planes.sheets.coordinates(flat_sheet)
        first, last = part * layer.outputs, minimum((part + 1) * layer.outputs, planes.outputs)
        for step in range(steps):
            flat_layer, block = layer.blocks.divmod(step)
            channel = block * layer.channels
            plane, exists = planes.plane([sample, *sheet], group * planes.inputs + channel, flat_layer)
            channels = minimum(layer.channels, planes.inputs - channel)
            if exists:
                planes.fetch(patch, plane, copy, channels)
            else:
                # Mending counts on every weight to meet every output of its phase.
                planes.clear(copy, channels * planes.size)
            for row in range(first, last, tile.rows):
                output, slot = minimum(row, last - tile.rows), sums + where(steps > 1, (row - first) * pitch, 0)
                weights = filters.data + filters.at(
                    [group, output, channel, *planes.layers.coordinates(flat_layer), 0, 0]
                )
                corner = patch.top * layer.down.spread.size, patch.left * layer.across.spread.size
                target = out.data + out.at([sample, group * planes.outputs + output, *sheet, *corner])
                for phase in range(layer.phases):
                    before, after = terms.starts[phase], terms.starts[phase + 1]
                    products = _Products(
                        copy=copy,
                        weights=weights,
                        offsets=terms.offsets + 2 * before * layer.channels,
                        terms=(after - before) * channels,
                        sums=slot + phase * layer.flat,
                        pitch=pitch,
                        is_first=step == 0,
                        upcoming=target + phase * vectors * lanes,
                        upcoming_pitch=where(step == steps - 1, out.strides[1], 0),
                    )
                    in_tiles(tile, vectors, functools.partial(_add_tile, layer, products))
                for r in range(where(step == steps - 1, row - output, tile.rows), tile.rows):
                    _finish_plane(layer, patch, [sample, group * planes.outputs + output + r, *sheet], slot + r * pitch)


def _in_two_axes(problem: Correlation) -> Correlation:
    """With at least two spatial axes. The planes of a pointwise layer are single rows, which leave no gaps."""
    problem = problem.with_height()
    images = problem.source, problem.out, *problem.operands
    is_pointwise = problem.kernel[-2:] == (1, 1) and problem.slides[-2:] == (STILL, STILL)
    rows = [as_one_row(image) for image in images]
    if not is_pointwise or problem.source.shape[-2:] != problem.out.shape[-2:] or None in rows:
        return problem
    source, out, *operands = (with_axis(row, row.ndim - 1) for row in rows if row is not None)
    return problem._replace(source=source, out=out, operands=tuple(operands))


def _plain(problem: Correlation) -> Correlation:
    """What the copy is made for. Of a transposed problem, that has the outputs of one phase and the reach of all."""
    if not problem.transposed:
        return problem
    slides: list[Slide] = []
    reaches = []
    for k, (stride, before, dilation) in zip(problem.kernel, problem.slides, strict=True):
        nearest, farthest = -before // stride, ((k - 1) * dilation - before) // stride
        slides.append(Slide(1, farthest, dilation if len(slides) < len(problem.slides) - 2 else 1))
        reaches.append(farthest - nearest + 1)
    sizes = [ceil_div(n, slide.stride) for n, slide in zip(problem.out.shape[2:], problem.slides, strict=True)]
    return problem._replace(
        filters=problem.filters._replace(shape=(*problem.filters.shape[:-2], *reaches[-2:])),
        out=problem.out._replace(shape=(*problem.out.shape[:2], *sizes)),
        slides=tuple(slides),
        transposed=False,
    )


def _phases(problem: Correlation) -> int:
    return math.prod(slide.stride for slide in problem.slides[-2:]) if problem.transposed else 1


class _Cut(NamedTuple):
    """On the host: a patch, the input channels of a step, and the output channels of an item."""

    patch: PatchSize
    channels: int
    outputs: int


def _capacity(runtime: Runtime, dtype: DType) -> int:
    return min(runtime.limits.local_bytes // dtype.itemsize * 2 // 7, _MOST_ELEMENTS)


def _flat(patch: PatchSize, lanes: int) -> int:
    return round_up((patch.rows - 1) * patch.pitch + patch.columns, lanes)


def _cuts(runtime: Runtime, problem: Correlation) -> Iterator[tuple[float, _Cut]]:
    """Ways to share out the work, each with the time of a core in vector multiply-adds."""
    (groups, outputs, inputs, *kernel), plain, phases = problem.filters.shape, _plain(problem), _phases(problem)
    tile, capacity = choose_tile(runtime, problem.dtype, outputs, _MOST_ROWS), _capacity(runtime, problem.dtype)
    lanes, taps, layers, cores = (
        tile.lanes,
        math.prod(kernel[-2:]),
        math.prod(kernel[:-2]),
        runtime.limits.compute_units,
    )
    most_flat = min(capacity // (phases * tile.rows) // lanes * lanes, _MOST_OUTPUTS)
    flats = {most_flat, *range(tile.width, most_flat, tile.width)}
    patches = (
        {PatchSize.largest(plain, capacity - 3 * lanes, flat) for flat in flats}
        if taps <= min(capacity // 8, _MOST_TERMS)
        else ()
    )
    sheets, parts_of_copy = plain.out.shape[0] * math.prod(plain.out.shape[2:-2]), math.prod(read_phases(plain))
    for patch in filter(None, patches):
        flat, plane, count = _flat(patch, lanes), patch.size(plain, lanes), patch.count_in(plain)
        most = min(_TERMS * phases // taps, min(capacity, _COPY) // plane, capacity // 8 // taps)
        channels = even_blocks(inputs, max(most, 1))
        steps = layers * ceil_div(inputs, channels)
        if steps > _MOST_TERMS:
            continue
        row = _ROW_COST + ceil_div(patch.columns, patch.row_lanes(plain, lanes)) * _MOVE_COST
        fetch = layers * inputs * parts_of_copy * (patch.rows + patch.below) * row
        per_tile = layers * inputs * taps * (step_cost(tile, flat // lanes) + tile.rows / lanes * _LINE_COST)
        per_tile += phases * tile.rows * (steps * flat // lanes * _TRIP_COST + patch.rows * row)
        fewest = ceil_div(outputs, capacity // (phases * flat) // tile.rows * tile.rows) if steps > 1 else 1
        for parts in (fewest, fewest + 1, *(fewest << n for n in range(1, 6))):
            tiles = ceil_div(ceil_div(outputs, parts), tile.rows)
            items = sheets * groups * count * ceil_div(outputs, tiles * tile.rows)
            # A core that starts late or is slowed holds up the others by a part of one task.
            yield (ceil_div(items, cores) + 0.2) * (fetch + tiles * per_tile), _Cut(patch, channels, tiles * tile.rows)


def relative_cost(runtime: Runtime, problem: Correlation) -> float:
    """An estimate of the time, as a multiple of that of the multiply-adds alone. Infinite if it cannot take it."""
    if not is_planar(runtime, problem):
        return math.inf
    problem = _in_two_axes(problem)
    if problem.transposed and (_phases(problem) > _MOST_PHASES or any(s.stride > 1 for s in problem.slides[:-2])):
        return math.inf
    least = problem.products / cpu_lanes(runtime, problem.dtype) / runtime.limits.compute_units
    return min((cost for cost, _ in _cuts(runtime, problem)), default=math.inf) / least


def takes(runtime: Runtime, problem: Correlation) -> bool:
    return relative_cost(runtime, problem) < math.inf


def _emit_filters(plan: Builder, problem: Correlation) -> Ref:
    """In the type of the sums, and in the order of the layers."""
    filters = problem.filters
    if filters.dtype != problem.dtype:
        filters = copied(plan, filters, problem.dtype)
        plan.prepare(filters)
    leading = problem.kernel[:-2] if problem.transposed else ()
    return narrow(filters, range(3, 3 + len(leading)), [range(k)[::-1] for k in leading])


def emit(plan: Builder, problem: Correlation) -> None:
    runtime, problem = plan.runtime, _in_two_axes(problem)
    (groups, outputs, inputs, *kernel), plain = problem.filters.shape, _plain(problem)
    (_, cut), tile = min(_cuts(runtime, problem)), choose_tile(runtime, problem.dtype, outputs, _MOST_ROWS)
    items = plain.out.shape[0] * math.prod(plain.out.shape[2:-2]), groups, ceil_div(outputs, cut.outputs)
    spread = problem.slides[-1].stride if problem.transposed else 1
    is_dense = all(x.strides[-2] == x.shape[-1] * x.strides[-1] for x in (problem.out, *problem.operands))
    layer = _Layer(
        planes=Planes.of(runtime, plain, problem.dtype, cut.patch),
        filters=Image.of(_emit_filters(plan, problem), None),
        result=Result.of(problem, WIDTH),
        down=_Taps.of(problem, plain, -2),
        across=_Taps.of(problem, plain, -1),
        spread=spread if spread <= 2 else 0,
        kernel_width=Divisor.of(kernel[-1]),
        taps=size(kernel[-2] * kernel[-1]),
        items=Shape.of(items),
        outputs=size(cut.outputs),
        channels=size(cut.channels),
        blocks=Divisor.of(ceil_div(inputs, cut.channels)),
        flat=size(_flat(cut.patch, tile.lanes)),
        has_no_gaps=fixed(
            is_dense and _phases(problem) == 1 and cut.patch.pitch == cut.patch.columns == problem.out.shape[-1], bool_
        ),
        tile=tile,
    )
    count, patches = math.prod(items), cut.patch.count_in(plain)
    share = even_blocks(
        count, cpu_share(runtime, count * patches, _LEAST_TASK_PRODUCTS * count * patches // problem.products)
    )
    plan.launch(
        planar_cpu,
        ceil_div(count, share) * patches,
        1,
        2.0 * problem.products,
        layer=layer,
        count=size(count),
        share=size(share),
        patches=Divisor.of(patches),
        capacity=_capacity(runtime, problem.dtype),
    )
