"""Depthwise layers and their gradients on a CPU, with vectors across the channels.

An output has so few terms that finding its inputs would cost more than adding them. So the channels are the innermost
loop, around which all addresses are fixed. Every strip is whole, since the last of a row steps back over the one
before, and so only the inputs at a strip's two ends can be padding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_, int64
from ruda.core.metadata import dense
from ruda.dnn.convolution._direct.layout import filter_order, fits_strip, strip_of
from ruda.dnn.convolution._direct.sums import MOST_SITES
from ruda.dnn.convolution._direct.walk import Axis, Strip, Uses, reach_of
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
    maximum,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import fixed, pointer, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, cpu_lanes, cpu_share, lane_numbers, round_up
from ruda.kernels.skeletons.streams import LINE_BYTES

LEAST_TASK_PRODUCTS = 2**16
# One running sum takes all the rows of taps.
_MOST_HEIGHT = 64
# A chunk of a weight gradient clears its partial sums and has them added up, which takes this many strips to repay.
_LEAST_CHUNK_STRIPS = 32
# In images that fit the last cache, the hardware follows long pixels well enough, and prefetches only crowd the first.
_LONG_PIXEL_BYTES, _CACHED_BYTES = 768, 3 * 2**22


class Rows(NamedTuple):
    """The `height` rows of inputs that a row of outputs reads: the first, its row of taps, and the steps of both."""

    first: Value
    tap: Value
    height: Value
    step: int
    tap_step: Index


@dataclass(frozen=True)
class Depthwise:
    """Of a strip's inputs, only the first and the last `margin` may lie outside the image.

    A strip starts at a multiple of `period`, which is the stride if the layer is `transposed`.
    """

    source: Image
    down: Axis
    across: Axis
    strip: Strip
    margin: int
    transposed: bool
    period: int
    height: Value
    channels: Value
    prefetches: Value
    dtype: DType
    lanes: int
    reach: Value

    @staticmethod
    def of(runtime: Runtime, problem: Correlation, dtype: DType) -> Depthwise:
        source, (_, channels, height, width) = problem.source, problem.out.shape
        (strip, start), (vertical, slide) = strip_of(runtime, problem, 1), problem.slides
        period = slide.stride if problem.transposed else 1
        last = round_up(width - strip.length, period) * strip.advance // strip.length
        overhangs = start - strip.reads[0][0], last - start + strip.reads[-1][0] + 1 - source.shape[3]
        down, across = map(Axis.of, (vertical, slide._replace(before=start)), source.shape[2:], (height, width))
        itemsize = source.dtype.itemsize
        is_cached = (source.size + problem.out.size) * itemsize <= _CACHED_BYTES
        return Depthwise(
            source=Image.of(source, CHANNELS),
            down=down,
            across=across,
            strip=strip,
            margin=max(*overhangs, strip.kernel // 2),
            transposed=problem.transposed,
            period=period,
            height=size(problem.kernel[0]),
            channels=size(channels),
            prefetches=fixed(channels * itemsize < _LONG_PIXEL_BYTES or not is_cached, bool_),
            dtype=dtype,
            lanes=cpu_lanes(runtime, dtype),
            reach=reach_of(problem),
        )

    def rows(self, y: Index) -> Rows:
        down, stride = self.down, self.down.stride
        if not self.transposed:
            top = y * stride.size - down.before
            low = maximum(-top, 0)
            return Rows(top + low, low, minimum(self.height, down.inputs - top) - low, 1, 1)
        bottom, tap = stride.divmod(y + down.before)
        low, taps = maximum(bottom + 1 - down.inputs, 0), stride.divmod(self.height + stride.size - 1 - tap)[0]
        return Rows(bottom - low, tap + low * stride.size, minimum(taps, bottom + 1) - low, -1, stride.size)

    def _first_column(self, x: Index) -> Value:
        """That of the input from which the reads of the strip at `x` are counted."""
        return x // self.period * (self.strip.advance * self.period // self.strip.length) - self.across.before

    def corner(self, sample: Index, rows: Rows, x: Index) -> Pointer:
        """That input, in the first row and the first channel."""
        return self.source.data + self.source.at([sample, 0, rows.first, self._first_column(x)])

    @device
    def each_strip(self, work: Callable[[Value], None]) -> None:
        """Call `work` with the first column of each strip of a row. The last may overhang by less than a period."""
        width, length = self.across.outputs, self.strip.length
        for x in range(0, width, length):
            work(minimum(x, (width - length + self.period - 1) // self.period * self.period))

    @device
    def each_strip_once(self, work: Callable[[Index, Index], None]) -> None:
        """The same for a weight gradient. `work` is also told how many of the strip's outputs are done already."""
        width, length = self.across.outputs, self.strip.length
        for x in range(0, width - length + 1, length):
            work(x, 0)
        if width % length:
            work(width - length, length - width % length)

    @device
    def _read(self, inputs: Pointer, x: Index, use: Callable[[Value, Uses], None]) -> None:
        """Hand each of a row's inputs for the strip at `x` to `use`."""
        reads, first = self.strip.reads, self._first_column(x)
        for distance, uses in reads:
            is_inner = reads[0][0] + self.margin <= distance <= reads[-1][0] - self.margin
            if is_inner or is_within(first + distance, self.across.inputs):
                use(inputs.load(distance * as_value(self.source.strides[-1]).astype(int64), self.lanes), uses)

    @device
    def correlate(self, inputs: Pointer, rows: Rows, x: Index, filters: Image, channel: Index) -> RegisterTile:
        """The sums of the strip at `x`, whose `inputs` start at its corner."""
        sums = RegisterTile(self.strip.length, 1, self.dtype, self.lanes)
        weights = filters.data + filters.at([channel, 0, 0, rows.tap, 0])
        for _ in range(rows.height):
            taps = [weights.load(k * filters.strides[-1], self.lanes) for k in unrolled(self.strip.kernel)]

            def use(value: Value, uses: Uses, taps: list[Value] = taps) -> None:
                for output, tap in uses:
                    sums[output, 0] += value * taps[tap]

            self._read(inputs, x, use)
            inputs += rows.step * self.source.strides[-2]
            weights += rows.tap_step * filters.strides[-2]
        return sums

    @device
    def add_products(
        self,
        inputs: Pointer,
        rows: Rows,
        x: Index,
        grads: list[Value],
        done: Index,
        add: Callable[[Index, int, Value], None],
    ) -> None:
        """Hand the strip's part of each tap's gradient to `add`, with the tap's row and column."""
        for row in range(rows.height):
            # Two sums for each tap, so that a few taps need not wait for their own results.
            sums = RegisterTile(self.strip.kernel, 2, self.dtype, self.lanes)

            def use(value: Value, uses: Uses, sums: RegisterTile = sums) -> None:
                for output, tap in uses:
                    # A gradient of zero could not stand for one that is done, since the input may not be finite.
                    before = sums[tap, output % 2]
                    sums[tap, output % 2] = where(output >= done, before + value * grads[output], before)

            self._read(inputs, x, use)
            for tap in unrolled(self.strip.kernel):
                add(rows.tap + row, tap, sums[tap, 0] + sums[tap, 1])
            inputs += self.source.strides[-2]


@device
def _prefetch(start: Pointer, channel: Index, pixels: int, lanes: int) -> None:
    """A vector of channels asks for its share of some pixels, in the order of memory."""
    for ahead in unrolled(0, pixels * lanes, LINE_BYTES // start.dtype.itemsize):
        (start + channel * pixels).prefetch(ahead)


@device
def _each_vector(
    layer: Depthwise, corner: Pointer, rows: Rows, outputs: Pointer, work: Callable[[Value, Value], None]
) -> None:
    """Call `work` with the first channel of each vector of a strip, and how many lanes repeat the vector before.

    Meanwhile it prefetches the next strip's inputs, and its `outputs`.
    """
    source, strip, lanes = layer.source, layer.strip, layer.lanes
    upcoming = corner + source.at([0, 0, 0 if layer.transposed else rows.height - 1, strip.reads[-1][0] + 1])
    for first in range(0, layer.channels.astype(int64), lanes):
        channel = minimum(first, layer.channels - lanes)
        if layer.prefetches:
            _prefetch(outputs, channel, strip.length, lanes)
            for back in range(1 if layer.transposed else layer.down.stride.size):
                _prefetch(upcoming + -back * source.strides[-2], channel, strip.advance, lanes)
        work(channel, first - channel)


@device
def _correlate_row(layer: Depthwise, filters: Image, result: Result, sample: Index, y: Index) -> None:
    rows, length, out = layer.rows(y), layer.strip.length, result.out

    def of_strip(x: Value) -> None:
        corner = layer.corner(sample, rows, x)

        def of_vector(channel: Value, _: Value) -> None:
            sums = layer.correlate(corner + channel, rows, x, filters, channel)
            for output in unrolled(length):
                if output <= length - layer.period or x + output < layer.across.outputs:
                    result.finish([sample, channel, y, x + output], sums[output, 0])

        _each_vector(layer, corner, rows, out.data + out.at([sample, 0, y, x + length]), of_vector)

    layer.each_strip(of_strip)


@kernel(distinct_buffers=True)
def depthwise_cpu(
    layer: Depthwise, filters: Image, result: Result, height: Divisor, count: Value, share: Value
) -> None:
    for row in range(group_id() * share, minimum((group_id() + 1) * share, count)):
        _correlate_row(layer, filters, result, *height.divmod(row))


@device
def _add_row(layer: Depthwise, grad: Image, totals: Pointer, sample: Index, y: Index) -> None:
    """Add a row's products to `totals`, which are `[*kernel, channel]`."""
    rows, strip, lanes = layer.rows(y), layer.strip, layer.lanes

    def of_strip(x: Index, done: Index) -> None:
        corner = layer.corner(sample, rows, x)

        def of_vector(channel: Value, stale: Value) -> None:
            def add(row: Index, column: int, sums: Value) -> None:
                total = totals + ((row * strip.kernel + column) * layer.channels + channel)
                total.store(0, total.load(0, lanes) + where(lane_numbers(lanes) >= stale, sums, 0))

            grads = [grad.load(grad.at([sample, channel, y, x + output]), lanes) for output in unrolled(strip.length)]
            layer.add_products(corner + channel, rows, x, grads, done, add)

        _each_vector(layer, corner, rows, grad.data + grad.at([sample, 0, y, x + strip.length]), of_vector)

    layer.each_strip_once(of_strip)


@kernel(distinct_buffers=True)
def depthwise_weights_cpu(
    layer: Depthwise, grad: Image, partials: Pointer, height: Divisor, count: Value, share: Value
) -> None:
    elements, lanes = layer.channels * layer.height * layer.strip.kernel, layer.lanes
    totals = partials + group_id() * elements
    for at in range(0, elements, lanes):
        totals.store(minimum(at, elements - lanes), constant(0, layer.dtype, lanes))
    for row in range(group_id() * share, minimum((group_id() + 1) * share, count)):
        _add_row(layer, grad, totals, *height.divmod(row))


def has_strips(runtime: Runtime, problem: Correlation, dtype: DType) -> bool:
    """Whether it is a depthwise layer in two dimensions, with a whole vector and a whole strip."""
    groups, *channels = problem.filters.shape[:3]
    if runtime.schedule != "cpu" or problem.out.ndim != 4 or channels != [1, 1] or not fits_strip(problem, 1):
        return False
    strip = strip_of(runtime, problem, 1)[0]
    # A row of taps must fit the registers beside the sums.
    is_small = problem.kernel[0] <= _MOST_HEIGHT and strip.kernel + strip.length < runtime.limits.vector_registers
    is_whole = groups >= cpu_lanes(runtime, dtype) and problem.out.shape[3] >= strip.length > 1
    return is_small and is_whole and problem.slides[0].dilation == 1


def takes(runtime: Runtime, problem: Correlation, dtype: DType) -> bool:
    """Whether it `has_strips`, channels-last images and a row for each core."""
    source, out = problem.source, problem.out
    has_rows = out.shape[0] * out.shape[2] >= runtime.limits.compute_units
    return source.strides[1] == out.strides[1] == 1 and has_rows and has_strips(runtime, problem, dtype)


def empty_partials(plan: Builder, forward: Correlation, dtype: DType, chunks: int) -> Ref:
    """`[chunk, G, 1, 1, *kernel]`, with the groups side by side."""
    order = [1 + axis for axis in filter_order(forward.filters.ndim, across_groups=True)]
    return plan.empty(dense((chunks, *forward.filters.shape), dtype, (0, *order)))


def emit(plan: Builder, problem: Correlation) -> None:
    """The filters have their groups side by side."""
    samples, _, height, _ = problem.out.shape
    rows = samples * height
    share = cpu_share(plan.runtime, rows, LEAST_TASK_PRODUCTS * rows // problem.products)
    plan.launch(
        depthwise_cpu,
        ceil_div(rows, share),
        1,
        4.0 * problem.products,
        layer=Depthwise.of(plan.runtime, problem, problem.dtype),
        filters=Image.of(problem.filters, 0),
        result=Result.of(problem, CHANNELS),
        height=Divisor.of(height),
        count=size(rows),
        share=size(share),
    )


def emit_partial_sums(plan: Builder, forward: Correlation, dtype: DType, most_chunks: int) -> Ref:
    """The gradient for `forward.filters` over each chunk of the rows."""
    runtime, (samples, _, height, width) = plan.runtime, forward.out.shape
    layer, rows = Depthwise.of(runtime, forward, dtype), samples * height
    strips = ceil_div(width, layer.strip.length)
    least = max(LEAST_TASK_PRODUCTS * rows // forward.products, _LEAST_CHUNK_STRIPS // strips)
    share = min(cpu_share(runtime, rows, least), MOST_SITES // strips, ceil_div(rows, runtime.limits.compute_units))
    share = max(share, ceil_div(rows, most_chunks))
    partials = empty_partials(plan, forward, dtype, ceil_div(rows, share))
    plan.launch(
        depthwise_weights_cpu,
        partials.shape[0],
        1,
        4.0 * forward.products,
        layer=layer,
        grad=Image.of(forward.out, CHANNELS),
        partials=pointer(partials),
        height=Divisor.of(height),
        count=size(rows),
        share=size(share),
    )
    return partials
