"""Depthwise layers on planar images, by the strips of `cpu_depthwise`.

An *item* is a band of rows in one vector of channels. It is transposed into local memory, and its sums are transposed
back. So the vectors are full however short the rows are, and each input is loaded once for a row of taps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ruda.core.dtypes import DType
from ruda.dnn.convolution._direct.cpu_depthwise import LEAST_TASK_PRODUCTS, Depthwise, Rows, empty_partials, has_strips
from ruda.dnn.convolution._direct.cpu_planes import in_vectors
from ruda.dnn.convolution._direct.sums import MOST_SITES
from ruda.dnn.convolution._images import WIDTH, Image, Result, as_one_row
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, device, group_id, kernel, local_array, maximum, minimum, unrolled
from ruda.kernels.dsl.arguments import on_host, pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, cpu_lanes, cpu_share, round_up, transpose
from ruda.kernels.skeletons.gemm.cpu_blocking import even_blocks
from ruda.kernels.skeletons.streams import LINE_BYTES

_MOST_ELEMENTS = 2**16
# A band has about this many pixels, but at least so many rows for each that it shares with the next.
_PIXELS, _ROWS_PER_SHARED = 256, 4
# The share of the lanes that must hold channels of their own.
_LEAST_USE = 0.6


class _Item(NamedTuple):
    """Its outputs are in the rows from `top` to `bottom`. The lanes before `stale` repeat the item before."""

    sample: Index
    channel: Value
    stale: Value
    top: Value
    bottom: Value


@dataclass(frozen=True)
class _Bands:
    """The planes of `source` are single rows. `items` are vectors of channels, samples, and bands of `rows`."""

    layer: Depthwise
    source: Image
    items: Shape
    rows: Value
    capacity: int

    def item(self, number: Index) -> _Item:
        (vector, sample, band), lanes = self.items.coordinates(number), self.layer.lanes
        channel, top = minimum(vector * lanes, self.layer.channels - lanes), band * self.rows
        return _Item(sample, channel, vector * lanes - channel, top, minimum(top + self.rows, self.layer.down.outputs))

    def new_array(self) -> Pointer:
        """For the pixels of a band, with room for a square at either end."""
        square = self.layer.lanes**2
        return local_array(self.layer.dtype, self.capacity + 2 * square) + square

    def _inputs(self, item: _Item) -> tuple[Value, Value]:
        """The first pixel that an item reads, and one past the last."""
        layer, down = self.layer, self.layer.down
        if layer.transposed:
            first = down.stride.divmod(maximum(item.top + down.before - layer.height + 1, 0))[0]
            last = down.stride.divmod(item.bottom - 1 + down.before)[0] + 1
        else:
            first = maximum(item.top * down.stride.size - down.before, 0)
            last = (item.bottom - 1) * down.stride.size - down.before + layer.height
        return first * layer.across.inputs, minimum(last, down.inputs) * layer.across.inputs

    @device
    def stage(self, image: Image, item: _Item, pixels: tuple[Value, Value], length: Value, target: Pointer) -> None:
        """Transpose these pixels of an item's planes, which have `length` in all."""
        lanes, (first, last) = self.layer.lanes, pixels
        planes = image.data + image.at([item.sample, item.channel, 0])
        for start in range(first, last, lanes):
            at = minimum(start, length - lanes)
            square = transpose([(planes + at).load(c * image.strides[1], lanes) for c in unrolled(lanes)])
            for i in unrolled(lanes):
                (target + (at - first) * lanes).store(i * lanes, square[i])

    @device
    def staged(self, item: _Item, target: Pointer) -> Depthwise:
        """The layer on a copy of an item's inputs."""
        layer, pixels, lanes = self.layer, self._inputs(item), self.layer.lanes
        self.stage(self.source, item, pixels, layer.down.inputs * layer.across.inputs, target)
        strides = 0, 1, layer.across.inputs * lanes, lanes
        return replace(layer, source=Image(target + -pixels[0] * lanes, strides, 1, False))

    def ahead(self, item: _Item, image: Image, outputs_of: _Item) -> _Ahead:
        """Prefetches the inputs of `item`, and the pixels of an `image` of outputs."""
        first, last = self._inputs(item)
        inputs = self.source.data + self.source.at([item.sample, item.channel, first])
        outputs = image.data + image.at([*outputs_of[:2], outputs_of.top * self.layer.across.outputs])
        length = (outputs_of.bottom - outputs_of.top) * self.layer.across.outputs
        pace = (maximum(last - first, 0) << 8) // length + 1
        return _Ahead(inputs, self.source.strides[1], pace, outputs, image.strides[1], self.layer.lanes)


class _Ahead(NamedTuple):
    """Transposing and arithmetic take turns, so memory would otherwise be idle during the arithmetic.

    There are `pace` inputs for every 256 outputs.
    """

    inputs: Pointer
    input_stride: Index
    pace: Value
    outputs: Pointer
    output_stride: Index
    lanes: int

    @device
    def fetch(self, first: Index, count: int) -> None:
        """The share of these pixels among the outputs."""
        for start, stride, pace in (self[:3], (self.outputs, self.output_stride, 256)):
            line = LINE_BYTES // start.dtype.itemsize
            for at in range(((first * pace >> 8) + line - 1) & -line, (first + count) * pace >> 8, line):
                plane = start + at
                for _ in range(0, self.lanes, 2):
                    plane.prefetch(0)
                    plane.prefetch(stride)
                    plane += 2 * stride


@device
def _correlate_band(layer: Depthwise, filters: Image, item: _Item, ahead: _Ahead, sums: Pointer) -> None:
    length, lanes = layer.strip.length, layer.lanes
    for y in range(item.top, item.bottom):
        rows, start = layer.rows(y), (y - item.top) * layer.across.outputs

        def of_strip(x: Value, rows: Rows = rows, start: Value = start) -> None:
            ahead.fetch(start + x, length)
            # What overhangs the row is overwritten by the next.
            totals = layer.correlate(layer.corner(0, rows, x), rows, x, filters, item.channel)
            for output in unrolled(length):
                (sums + (start + x) * lanes).store(output * lanes, totals[output, 0])

        layer.each_strip(of_strip)


@device
def _finish_band(layer: Depthwise, result: Result, item: _Item, sums: Pointer) -> None:
    first = item.top * layer.across.outputs

    def finish(at: Index, pixels: int) -> None:
        start = sums + at * layer.lanes
        if pixels == 1:
            for c in range(item.stale, layer.lanes):
                result.finish([item.sample, item.channel + c, first + at], start[c])
        else:
            for c, total in enumerate(transpose([start.load(i * pixels, pixels) for i in unrolled(pixels)])):
                if c >= item.stale:
                    result.finish([item.sample, item.channel + c, first + at], total)

    in_vectors(item.bottom * layer.across.outputs - first, layer.lanes, finish)


@kernel(distinct_buffers=True)
def depthwise_planar_cpu(bands: _Bands, filters: Image, result: Result, count: Value, share: Value) -> None:
    inputs, sums = bands.new_array(), bands.new_array()
    for number in range(group_id() * share, minimum((group_id() + 1) * share, count)):
        item = bands.item(number)
        ahead = bands.ahead(bands.item(number + 1), result.out, item)
        _correlate_band(bands.staged(item, inputs), filters, item, ahead, sums)
        _finish_band(bands.layer, result, item, sums)


@device
def _add_band(layer: Depthwise, item: _Item, grads: Pointer, ahead: _Ahead, totals: Pointer) -> None:
    strip, lanes = layer.strip, layer.lanes

    def add(row: Index, column: int, sums: Value) -> None:
        total = totals + (row * strip.kernel + column) * lanes
        total.store(0, total.load(0, lanes) + sums)

    for y in range(item.top, item.bottom):
        rows, start = layer.rows(y), (y - item.top) * layer.across.outputs

        def of_strip(x: Index, done: Index, rows: Rows = rows, start: Value = start) -> None:
            ahead.fetch(start + x, strip.length)
            values = [(grads + (start + x) * lanes).load(output * lanes, lanes) for output in unrolled(strip.length)]
            layer.add_products(layer.corner(0, rows, x), rows, x, values, done, add)

        layer.each_strip_once(of_strip)


@kernel(distinct_buffers=True)
def depthwise_planar_weights_cpu(
    bands: _Bands, grad: Image, partials: Pointer, chunks: Divisor, count: Value, share: Value
) -> None:
    """A work-group takes `share` of the `count` items of one vector of channels."""
    layer, lanes, (vector, chunk) = bands.layer, bands.layer.lanes, chunks.divmod(group_id())
    inputs, grads, totals = bands.new_array(), bands.new_array(), bands.new_array()
    taps, width = layer.height * layer.strip.kernel, layer.across.outputs
    for tap in range(taps):
        totals.store(tap * lanes, constant(0, layer.dtype, lanes))
    for number in range(vector * count + chunk * share, vector * count + minimum((chunk + 1) * share, count)):
        item, following = bands.item(number), bands.item(number + 1)
        bands.stage(grad, item, (item.top * width, item.bottom * width), layer.down.outputs * width, grads)
        _add_band(bands.staged(item, inputs), item, grads, bands.ahead(following, grad, following), totals)
    item = bands.item(vector * count)
    for tap in range(taps):
        target = partials + ((chunk * taps + tap) * layer.channels + item.channel)
        if item.stale == 0:
            target.store(0, totals.load(tap * lanes, lanes))
        else:
            for c in range(item.stale, lanes):
                target[c] = totals[tap * lanes + c]


def _capacity(runtime: Runtime, dtype: DType) -> int:
    return min(runtime.limits.local_bytes // dtype.itemsize // 4, _MOST_ELEMENTS) - 2 * cpu_lanes(runtime, dtype) ** 2


def _band_rows(runtime: Runtime, problem: Correlation, dtype: DType) -> int:
    """Less than 1 if not even one row fits."""
    (height, width), taps, stride = problem.out.shape[2:], problem.kernel[0], problem.slides[0].stride
    pixels = _capacity(runtime, dtype) // cpu_lanes(runtime, dtype)
    spare = pixels // problem.source.shape[3] - taps
    most = min((spare - 1) * stride if problem.transposed else spare // stride + 1, pixels // width)
    wanted = max(_PIXELS // width, _ROWS_PER_SHARED * (taps - 1) // (1 if problem.transposed else stride), 1)
    return even_blocks(height, min(most, wanted)) if most > 0 and math.prod(problem.kernel) <= pixels else 0


def takes(runtime: Runtime, problem: Correlation, dtype: DType) -> bool:
    """Whether it `has_strips`, and dense planes of which a band fits local memory."""
    if not has_strips(runtime, problem, dtype):
        return False
    source, out, *operands = map(as_one_row, (problem.source, problem.out, *problem.operands))
    channels, lanes = problem.out.shape[1], cpu_lanes(runtime, dtype)
    has_planes = all(x is not None and x.strides[2] == 1 and x.shape[2] >= lanes for x in (source, out))
    is_used = channels >= _LEAST_USE * round_up(channels, lanes)
    return has_planes and is_used and None not in operands and _band_rows(runtime, problem, dtype) > 0


def _flat(image: Ref) -> Ref:
    flat = as_one_row(image)
    assert flat is not None
    return flat


def _bands(runtime: Runtime, problem: Correlation, dtype: DType) -> tuple[_Bands, int, int, int]:
    """With the vectors of channels, the items of each, and how many items a work-group takes."""
    (samples, channels, height, _), rows = problem.out.shape, _band_rows(runtime, problem, dtype)
    layer = Depthwise.of(runtime, problem, dtype)
    items = ceil_div(channels, layer.lanes), samples, ceil_div(height, rows)
    source, count = Image.of(_flat(problem.source), WIDTH), math.prod(items)
    bands = _Bands(layer, source, Shape.of(items), size(rows), _capacity(runtime, dtype))
    share = cpu_share(runtime, count, LEAST_TASK_PRODUCTS * count // problem.products)
    return bands, items[0], count // items[0], share


def emit(plan: Builder, problem: Correlation) -> None:
    """The filters have their groups side by side."""
    bands, vectors, count, share = _bands(plan.runtime, problem, problem.dtype)
    plan.launch(
        depthwise_planar_cpu,
        ceil_div(vectors * count, share),
        1,
        4.0 * problem.products,
        bands=bands,
        filters=Image.of(problem.filters, 0),
        result=Result.of(problem.with_outputs(_flat), WIDTH),
        count=size(vectors * count),
        share=size(share),
    )


def emit_partial_sums(plan: Builder, forward: Correlation, dtype: DType, most_chunks: int) -> Ref:
    """The gradient for `forward.filters` over each chunk of the bands."""
    bands, vectors, count, share = _bands(plan.runtime, forward, dtype)
    strips = on_host(bands.rows) * ceil_div(forward.out.shape[3], bands.layer.strip.length)
    share = even_blocks(count, max(min(share, MOST_SITES // strips), ceil_div(count, most_chunks)))
    partials = empty_partials(plan, forward, dtype, ceil_div(count, share))
    plan.launch(
        depthwise_planar_weights_cpu,
        vectors * partials.shape[0],
        1,
        4.0 * forward.products,
        bands=bands,
        grad=Image.of(_flat(forward.out), WIDTH),
        partials=pointer(partials),
        chunks=Divisor.of(partials.shape[0]),
        count=size(count),
        share=size(share),
    )
    return partials
