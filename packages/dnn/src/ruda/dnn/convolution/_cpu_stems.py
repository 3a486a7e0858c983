"""Layers with few input channels on a CPU, from a planar or a channels-last image to a channels-last one.

The rows that a *stretch* of outputs reads are copied to local memory, inside their padding and in the image's own
order. There each term of a sum lies at a fixed offset from its output's first, so one table serves every register
tile, and the inner loop is a matrix product's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ruda.core.dtypes import compute_type, int32, int64
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._direct.cpu_planes import in_vectors
from ruda.dnn.convolution._direct.walk import Axis, reach_of
from ruda.dnn.convolution._images import CHANNELS, Image, Result, is_within
from ruda.dnn.convolution._problems import Correlation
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
    maximum,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.dsl.intrinsics import spill_registers
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, cpu_lanes, cpu_share, round_up
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.gemm.cpu_blocking import choose_tile, even_blocks
from ruda.kernels.skeletons.streams import LINE_BYTES

_MOST_CHANNELS, _MOST_TERMS, _MOST_ELEMENTS = 8, 512, 2**13
# Every stretch reads all the filters, so they should stay in the second cache.
_MOST_WEIGHTS = 2**15
# In shorter stretches, too much of the last register tile would be idle.
_LEAST_STRETCH = 24
_LEAST_TASK_PRODUCTS = 2**17
# Numbers of filters such as 24 and 40 are stored in halves of the widest vectors.
_LEAST_LANES = 8


@dataclass(frozen=True)
class _Stem:
    """The copy is `[row of taps][plane][column][channel]`, in lines of `pitch`. A column has `pixel` channels.

    `terms` are `[row of taps][column of taps][channel]`, as the `panels` are, and are added `at_once`. A stretch has
    up to `stretch` outputs, whose first terms are `step` apart. The filters are a multiple of `lanes`.
    """

    source: Image
    panels: Pointer
    result: Result
    down: Axis
    across: Axis
    tile: Tile
    terms: Shape
    count: Value
    at_once: int
    height: Value
    planes: Value
    pixel: int
    step: int
    pitch: Value
    stretch: Value
    filters: Value
    lanes: int
    reach: Value

    @device
    def list_terms(self, offsets: Pointer) -> None:
        for term in range(self.count):
            row, column, channel = self.terms.coordinates(term)
            within = column * self.across.dilation * self.pixel + channel * (self.pitch if self.pixel == 1 else 1)
            offsets[term] = row * self.planes * self.pitch + within

    @device
    def _fetch_line(self, origin: Pointer, target: Pointer, begin: Value, end: Value) -> None:
        """Copy the elements from `begin` to `end`, and clear the rest of the line."""
        lanes = self.tile.lanes
        for at in range(0, begin, lanes):
            target.store(at, constant(0, target.dtype, lanes))
        for at in range(end, self.pitch, lanes):
            target.store(at, constant(0, target.dtype, lanes))
        in_vectors(end - begin, lanes, lambda at, n: (target + begin).store(at, (origin + begin).load(at, n)))
        for at in range(begin, end, LINE_BYTES // origin.dtype.itemsize):
            (origin + self.down.stride.size * self.source.strides[-2]).prefetch(at)

    @device
    def fetch(self, sample: Index, y: Index, x: Index, copy: Pointer) -> None:
        """Copy what the stretch from `x` reads."""
        down, left = self.down, x * self.across.stride.size - self.across.before
        begin = minimum(maximum(-left * self.pixel, 0), self.pitch)
        end = maximum(minimum((self.across.inputs - left) * self.pixel, self.pitch), begin)
        for tap in range(self.height):
            row = y * down.stride.size - down.before + tap * down.dilation
            for plane in range(self.planes):
                origin = self.source.data + self.source.at([sample, plane, row, left])
                target = copy + (tap * self.planes + plane) * self.pitch
                self._fetch_line(origin, target, begin, where(is_within(row, down.inputs), end, begin))

    @device
    def multiply(self, inputs: Pointer, offsets: Pointer, panel: Pointer, sums: Pointer) -> None:
        """Write the sums of one register tile."""
        tile = self.tile
        spill_registers()
        totals = RegisterTile(tile.rows, tile.vectors, sums.dtype, tile.lanes)
        for first in range(0, self.count.astype(int64), self.at_once):
            for i in unrolled(self.at_once):
                run, weights = inputs + offsets[first + i], panel + (first + i) * tile.width
                columns = [weights.load(v * tile.lanes, tile.lanes) for v in unrolled(tile.vectors)]
                for r in unrolled(tile.rows):
                    for v, column in enumerate(columns):
                        totals[r, v] += run[r * self.step] * column
        for r in unrolled(tile.rows):
            for v in unrolled(tile.vectors):
                sums.store(r * tile.width + v * tile.lanes, totals[r, v])


@kernel(distinct_buffers=True)
def stem_cpu(stem: _Stem, items: Shape, count: Value, share: Value, capacity: int) -> None:
    tile, dtype, out = stem.tile, compute_type(stem.panels.dtype), stem.result.out
    copy, sums = local_array(dtype, capacity + tile.lanes), local_array(dtype, tile.rows * tile.width)
    offsets = local_array(int32, _MOST_TERMS)
    stem.list_terms(offsets)
    for item in range(group_id() * share, minimum((group_id() + 1) * share, count)):
        sample, y, number = items.coordinates(item)
        first = number * stem.stretch
        stem.fetch(sample, y, first, copy)
        for x in range(first, minimum(first + stem.stretch, stem.across.outputs), tile.rows):
            rows = minimum(tile.rows, stem.across.outputs - x)
            for channel in range(0, stem.filters, tile.width):
                upcoming = out.data + (out.at([sample, 0, y, x + tile.rows]) + channel * tile.rows)
                for at in unrolled(0, tile.rows * tile.width, LINE_BYTES // upcoming.dtype.itemsize):
                    upcoming.prefetch(at)
                stem.multiply(copy + (x - first) * stem.step, offsets, stem.panels + channel * stem.count, sums)
                for v in range(0, minimum(tile.width, stem.filters - channel), stem.lanes):
                    for r in range(rows):
                        stem.result.finish([sample, channel + v, y, x + r], sums.load(r * tile.width + v, stem.lanes))


def _capacity(runtime: Runtime, problem: Correlation) -> int:
    return min(runtime.limits.local_bytes // 2 // problem.dtype.itemsize, _MOST_ELEMENTS)


def _tile(runtime: Runtime, problem: Correlation) -> Tile:
    width = problem.panels.shape[-1] if problem.panels else 0
    return choose_tile(runtime, problem.dtype, problem.filters.shape[1], width=width)


def _longest_stretch(runtime: Runtime, problem: Correlation) -> int:
    (stride, _, dilation), (inputs, *height, width) = problem.slides[-1], problem.filters.shape[2:]
    columns = _capacity(runtime, problem) // (inputs * math.prod(height))
    rows = _tile(runtime, problem).rows
    return ((columns - (width - 1) * dilation - 1) // stride + 1) // rows * rows


def takes(runtime: Runtime, problem: Correlation) -> bool:
    """Whether it is such a layer in one or two dimensions, with whole vectors of filters and rows long enough."""
    (groups, outputs, inputs, *taps), source, out = problem.filters.shape, problem.source, problem.out
    if runtime.schedule != "cpu" or problem.transposed or groups > 1 or inputs > _MOST_CHANNELS or len(taps) > 2:
        return False
    has_lines = source.strides[-1] == 1 or (source.strides[1], source.strides[-1]) == (1, inputs)
    has_vectors = out.strides[1] == 1 and outputs % min(cpu_lanes(runtime, problem.dtype), _LEAST_LANES) == 0
    is_small = inputs * math.prod(taps) <= _MOST_TERMS and problem.filters.size <= _MOST_WEIGHTS
    is_long = min(out.shape[-1], _longest_stretch(runtime, problem)) >= _LEAST_STRETCH
    return has_lines and has_vectors and is_small and is_long and taps[-1] > 1


def emit(plan: Builder, problem: Correlation) -> None:
    runtime, tile = plan.runtime, _tile(plan.runtime, problem)
    panels = problem.panels
    if panels is None:
        panels = matrices.emit_filter_panels(
            plan, matrices.filters(problem), problem.filters.shape, tile.width, problem.dtype
        )
        plan.prepare(panels)
    problem = problem.with_height()
    (_, outputs, inputs, *taps), source, (samples, _, *sizes) = problem.filters.shape, problem.source, problem.out.shape
    stretch = round_up(even_blocks(sizes[1], _longest_stretch(runtime, problem), tile.rows), tile.rows)
    (stride, _, dilation), pixel, terms = problem.slides[1], source.strides[-1], inputs * math.prod(taps)
    down, across = map(Axis.of, problem.slides, source.shape[2:], sizes)
    stem = _Stem(
        source=Image.of(source, None),
        panels=pointer(panels),
        result=Result.of(problem, CHANNELS),
        down=down,
        across=across,
        tile=tile,
        terms=Shape.of((*taps, inputs)),
        count=size(terms),
        at_once=next(n for n in (3, 4, 2, 1) if terms % n == 0),
        height=size(taps[0]),
        planes=size(inputs // pixel),
        pixel=pixel,
        step=stride * pixel,
        pitch=size(((stretch - 1) * stride + (taps[1] - 1) * dilation + 1) * pixel),
        stretch=size(stretch),
        filters=size(outputs),
        lanes=math.gcd(outputs, tile.lanes),
        reach=reach_of(problem),
    )
    items = samples, sizes[0], ceil_div(sizes[1], stretch)
    count = math.prod(items)
    share = cpu_share(runtime, count, _LEAST_TASK_PRODUCTS * count // problem.products)
    plan.launch(
        stem_cpu,
        ceil_div(count, share),
        1,
        2.0 * problem.products,
        stem=stem,
        items=Shape.of(items),
        count=size(count),
        share=size(share),
        capacity=_capacity(runtime, problem),
    )
