"""Winograd on a GPU: a thread transforms one tile of one channel, and the GEMM skeleton takes each point as a batch.

The floors of `bounds` are more such batches, and so is the peak, as a sum over the channels. The tiles go in chunks
that are small enough for their spectra to stay in a large card's L2 cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core.dtypes import compute_type, int32
from ruda.core.metadata import dense, is_channels_last
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._images import Image
from ruda.dnn.convolution._problems import Correlation
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.tiles import Sizes, Tiles
from ruda.kernels.dsl import Kernel, Value, constant, device, global_id, kernel, unrolled
from ruda.kernels.dsl.arguments import on_host, pointer, scalar, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, Index, Shape, ceil_div, gpu_group, round_up, stride_of
from ruda.kernels.skeletons.gemm import Epilogue, Placement, Product, Strided, emit_gemm

_CHUNK_BYTES, _SPARE_FILTER_BYTES = 20 * 2**20, 8 * 2**20
# In multiply-adds: moving one element to or from memory, and a launch on one multiprocessor.
_TRAFFIC_COST, _LAUNCH_COST = 30, 2**19

Along = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class _Spectra:
    """`[group, point, line, layer, channel]`, with a thread for each spectrum. A line is a tile or a filter."""

    image: Image
    threads: Shape
    count: Value
    lines_are_adjacent: bool

    @staticmethod
    def of(x: Ref) -> _Spectra:
        groups, _, *rest = x.shape
        adjacent = x.strides[2] < x.strides[4]
        shape = (groups, *rest[1:], rest[0]) if adjacent else (groups, *rest)
        return _Spectra(Image.of(x, 2 if adjacent else 4), Shape.of(shape), size(math.prod(shape)), adjacent)

    def thread(self) -> list[Index]:
        """The group, line, layer and channel."""
        group, *rest = self.threads.coordinates(global_id())
        return [group, rest[-1], *rest[:-1]] if self.lines_are_adjacent else [group, *rest]

    def offsets(self, points: int) -> list[Index]:
        group, *rest = self.thread()
        return [self.image.at([group, point, *rest]) for point in range(points)]

    def store(self, spectrum: list[Value]) -> None:
        for offset, value in zip(self.offsets(len(spectrum)), spectrum, strict=True):
            self.image.data[offset] = value


def _both_ways(values: list[Value], width: int, down: Along, across: Along) -> list[Value]:
    """Transform a row-major square along its columns, and then along its rows."""
    columns = [down(values[column::width]) for column in range(width)]
    return [value for row in zip(*columns, strict=True) for value in across(row)]


@kernel(distinct_buffers=True)
def winograd_filters_gpu(filters: Strided, transforms: tuple[Any, Any], spectra: _Spectra) -> None:
    (down, across), (group, line, layer, channel) = transforms, spectra.thread()
    if global_id() < spectra.count:
        located, taps = filters.locate(group, as_value(line)), down.taps * across.taps
        values = [
            filters.data[filters.run(located, layer * taps + t)[0] + channel * filters.step] for t in unrolled(taps)
        ]
        spectrum, sizes = _both_ways(values, across.taps, down.of_filter, across.of_filter), list(map(abs, values))
        most, quads = bounds.largest(sizes), down.pairs * across.pairs
        spectra.store([*spectrum, bounds.peak_factor(most), *[bounds.floor_factor(sizes, most)] * quads])


@device
def _read(tiles: Tiles, at: tuple[Index, Value], channel: Index) -> Value:
    """One channel of the input that `Tiles.input` has found, or 0 in the padding."""
    offset, inside = at
    value = constant(0, compute_type(tiles.source.data.dtype))
    if inside:
        value = tiles.source.data[offset + channel * tiles.source.step]
    return value


@kernel(distinct_buffers=True)
def winograd_source_gpu(tiles: Tiles, spectra: _Spectra, chunk: Value, chunk_tiles: Value) -> None:
    down, across, (group, line, layer, channel) = tiles.down, tiles.across, spectra.thread()
    if (global_id() < spectra.count) & (chunk * chunk_tiles + line < tiles.count):
        corner = tiles.corner(chunk * chunk_tiles + line)
        inputs = [tiles.input(corner, group, layer, *divmod(point, across.points)) for point in unrolled(tiles.points)]
        values = [_read(tiles, at, channel) for at in inputs]
        spectrum, sizes = _both_ways(values, across.points, down.of_inputs, across.of_inputs), list(map(abs, values))
        shared = _both_ways(sizes, across.points, down.shared, across.shared)
        spectra.store([*spectrum, bounds.peak_factor(bounds.largest(sizes)), *shared])


@device
def _direct_sum(tiles: Tiles, filters: Strided, corner: list[Index], group: Index, channel: Index, at: Index) -> Value:
    """The output at `at` of a tile, from its own window."""
    row, column = divmod(at, tiles.across.outputs)
    total, located = constant(0, compute_type(tiles.source.data.dtype)), filters.locate(group, as_value(channel))
    for number in range(tiles.layer_count * tiles.taps):
        layer, tap = divmod(number, tiles.taps)
        found = tiles.input(corner, group, layer, row + tap // tiles.across.taps, column + tap % tiles.across.taps)
        weights, of_tap = filters.data + filters.run(located, number)[0], constant(0, total.dtype)
        for c in range(tiles.inputs):
            of_tap += _read(tiles, found, c) * weights[c * filters.step]
        total += of_tap
    return total


@kernel(distinct_buffers=True)
def winograd_result_gpu(
    tiles: Tiles, spectra: _Spectra, filters: Strided, share: Value, chunk: Value, chunk_tiles: Value
) -> None:
    down, across, (group, line, _, channel) = tiles.down, tiles.across, spectra.thread()
    if (global_id() < spectra.count) & (chunk * chunk_tiles + line < tiles.count):
        corner, out_channel = tiles.corner(chunk * chunk_tiles + line), group * tiles.outputs + channel
        sums = [spectra.image.data[offset] for offset in spectra.offsets(tiles.points + 1 + tiles.quads)]
        spectrum, (peak, *floors) = sums[: tiles.points], sums[tiles.points :]
        sizes = _both_ways(list(map(abs, spectrum)), across.points, down.to_bounds, across.to_bounds)
        limits, doubtful = [bounds.limit(each, peak, share) for each in sizes], constant(0, int32)
        for at, value in enumerate(_both_ways(spectrum, across.points, down.to_outputs, across.to_outputs)):
            row, column = divmod(at, across.outputs)
            coordinates, exists = tiles.output(corner, out_channel, row, column)
            if exists:
                quad = tiles.quad(row, column)
                if bounds.reaches(bounds.largest([floors[quad], bounds.own_floor(value)]), limits[quad]):
                    tiles.result.finish(coordinates, value)
                else:
                    doubtful |= 1 << at
        # Each thread goes to its own next output, so that those of a warp sum side by side.
        while doubtful != 0:
            first = constant(0, int32)
            while doubtful >> first & 1 == 0:
                first += 1
            doubtful &= doubtful - 1
            total = _direct_sum(tiles, filters, corner, group, channel, first)
            tiles.result.finish(tiles.output(corner, out_channel, *divmod(first, across.outputs))[0], total)


def _chunk_tiles(problem: Correlation, sizes: Sizes) -> int:
    """A multiple of 4, for the product to read in vectors. It is 0 if so few do not fit."""
    each = sizes.groups * sizes.factors * (sizes.layers * sizes.inputs + sizes.outputs) * problem.dtype.itemsize
    most = _CHUNK_BYTES // each // 4 * 4
    return most and round_up(ceil_div(sizes.tiles, ceil_div(sizes.tiles, most)), 4)


def refusal(plan: Builder, problem: Correlation, tile: int) -> str | None:
    sizes = Sizes.of(problem, tile)
    needed = problem.filters.size // sizes.taps * sizes.factors * problem.dtype.itemsize
    operands = sum(x.size * x.dtype.itemsize for x in (problem.source, problem.filters))
    if needed > operands + _SPARE_FILTER_BYTES or not _chunk_tiles(problem, sizes):
        return "its spectra would take more memory than the operands and the workspace together"
    return None


def relative_cost(plan: Builder, problem: Correlation, tile: int) -> float:
    sizes = Sizes.of(problem, tile)
    chunk, k = _chunk_tiles(problem, sizes), sizes.layers * sizes.inputs
    chunks, launch = ceil_div(sizes.tiles, chunk), _LAUNCH_COST * plan.runtime.limits.compute_units
    products = chunks * round_up(chunk, 32) * round_up(sizes.outputs, 32) * (k + 32)
    transforms = int(not problem.has_steady_filters(plan))
    traffic = 2 * sizes.tiles * (k + sizes.outputs) + (transforms + chunks) * k * sizes.outputs
    cost = sizes.groups * sizes.factors * (products + _TRAFFIC_COST * traffic) + (transforms + 3 * chunks) * launch
    return cost / (problem.products * round_up(sizes.outputs, 32) / sizes.outputs + launch)


def _operand(spectra: Ref) -> Strided:
    _, point, line, _, channel = spectra.strides
    return Strided(pointer(spectra), Axes.coarse((2,), (point,)), Axes.of((2,), (line,)), stride_of(channel))


def emit(plan: Builder, problem: Correlation, tile: int) -> None:
    sizes, tiles, view = Sizes.of(problem, tile), Tiles.of(problem, tile), matrices.filters(problem)
    chunk, group = _chunk_tiles(problem, sizes), gpu_group(plan.runtime, 128)

    def empty(lines: int, layers: int, channels: int, channels_are_adjacent: bool) -> Ref:
        order = None if channels_are_adjacent else (0, 1, 3, 4, 2)
        return plan.empty(dense((sizes.groups, sizes.factors, lines, layers, channels), problem.dtype, order))

    def launch(transform: Kernel, target: Ref, **arguments: Any) -> None:
        spectra = _Spectra.of(target)
        plan.launch(
            transform, ceil_div(on_host(spectra.count), group), group, target.size, spectra=spectra, **arguments
        )

    filters = empty(sizes.outputs, sizes.layers, sizes.inputs, abs(on_host(view.step)) <= abs(view.line_stride()))
    source = empty(chunk, sizes.layers, sizes.inputs, is_channels_last(problem.source))
    sums = empty(chunk, 1, sizes.outputs, is_channels_last(problem.out))
    target, share = _operand(sums), bounds.spectrum_share(sizes.layers * sizes.inputs, problem.dtype)
    placement = Placement(target.data, target.batch, target.lines, matrices.axes_of(sums, (4,)))
    shape = sizes.groups * sizes.factors, chunk, sizes.outputs, sizes.layers * sizes.inputs
    product = Product.of(_operand(source), _operand(filters), Epilogue(placement), shape)
    launch(winograd_filters_gpu, filters, filters=view, transforms=(tiles.down, tiles.across))
    plan.prepare(filters)
    for _, number in plan.slices(ceil_div(sizes.tiles, chunk)):
        of_chunk = {"chunk": scalar(number), "chunk_tiles": size(chunk)}
        launch(winograd_source_gpu, source, tiles=tiles.without_epilogue(), **of_chunk)
        emit_gemm(plan, product)
        launch(winograd_result_gpu, sums, tiles=tiles, filters=view, share=share, **of_chunk)
