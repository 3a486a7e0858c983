"""Winograd on a GPU: a thread transforms one tile of one channel, and the GEMM skeleton takes each point as a batch.

The floors of `bounds` are more such batches, and so is the peak, as a sum over the channels. The tiles go in chunks,
whose spectra stay in the cache if that repays the launches, and otherwise fill the workspace. One launch transforms a
chunk's sums and the next chunk's inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core.dtypes import compute_type, int32
from ruda.core.metadata import dense, is_channels_last
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._images import Image
from ruda.dnn.convolution._problems import Correlation
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.tiles import Sizes, Tiles
from ruda.kernels.dsl import Kernel, Value, constant, device, global_id, kernel, unrolled
from ruda.kernels.dsl.arguments import on_host, pointer, scalar, size
from ruda.kernels.dsl.intrinsics import as_value, assume_nonnegative
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, Index, Shape, ceil_div, gpu_group, round_up, stride_of
from ruda.kernels.skeletons.gemm import Epilogue, Placement, Product, Strided, emit_gemm

_MOST_CHUNK_BYTES = 256 * 2**20
# What the filters' spectra may take beyond the operands, and a chunk's beyond the result.
_SPARE_FILTER_BYTES, _SPARE_CHUNK_BYTES = 8 * 2**20, 32 * 2**20
# The rest of the cache is for the operands and the result.
_CACHE_SHARE = 0.75
# In multiply-adds: moving one element to or from the cache, or memory; and a launch on one multiprocessor.
_CACHE_COST, _MEMORY_COST, _LAUNCH_COST = 30, 45, 2**19

Along = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class _Spectra:
    """`[group, point, line, layer, channel]`, with a thread for each spectrum. A line is a tile or a filter."""

    image: Image
    threads: Shape
    count: Value
    lines_are_adjacent: bool
    first_thread: Index

    @staticmethod
    def of(x: Ref, first_thread: Index = 0) -> _Spectra:
        groups, _, *rest = x.shape
        adjacent = x.strides[2] < x.strides[4]
        shape = (groups, *rest[1:], rest[0]) if adjacent else (groups, *rest)
        image = Image.of(x, 2 if adjacent else 4)
        return _Spectra(image, Shape.of(shape), size(math.prod(shape)), adjacent, first_thread)

    def has_thread(self) -> Value:
        return (global_id() >= self.first_thread) & (global_id() - self.first_thread < self.count)

    def thread(self) -> list[Index]:
        """The group, line, layer and channel."""
        group, *rest = self.threads.coordinates(assume_nonnegative(global_id() - self.first_thread))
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
    if spectra.has_thread():
        (down, across), (group, line, layer, channel) = transforms, spectra.thread()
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


@device
def _transform_source(tiles: Tiles, spectra: _Spectra, chunk: Value, chunk_tiles: Value) -> None:
    down, across, (group, line, layer, channel) = tiles.down, tiles.across, spectra.thread()
    if chunk * chunk_tiles + line < tiles.count:
        corner = tiles.corner(chunk * chunk_tiles + line)
        inputs = [tiles.input(corner, group, layer, *divmod(point, across.points)) for point in unrolled(tiles.points)]
        values = [_read(tiles, at, channel) for at in inputs]
        spectrum, sizes = _both_ways(values, across.points, down.of_inputs, across.of_inputs), list(map(abs, values))
        shared = _both_ways(sizes, across.points, down.shared, across.shared)
        spectra.store([*spectrum, bounds.peak_factor(bounds.largest(sizes)), *shared])


@kernel(distinct_buffers=True)
def winograd_source_gpu(tiles: Tiles, spectra: _Spectra, chunk_tiles: Value) -> None:
    """For the first chunk."""
    if spectra.has_thread():
        _transform_source(tiles, spectra, constant(0, int32), chunk_tiles)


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


@device
def _transform_sums(
    tiles: Tiles, spectra: _Spectra, filters: Strided, share: Value, chunk: Value, chunk_tiles: Value
) -> None:
    down, across, (group, line, _, channel) = tiles.down, tiles.across, spectra.thread()
    if chunk * chunk_tiles + line < tiles.count:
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


@kernel(distinct_buffers=True)
def winograd_result_gpu(
    tiles: Tiles, sums: _Spectra, source: _Spectra | None, filters: Strided, share: Value, chunk: Value, length: Value
) -> None:
    """The work-groups after those of the `sums` make the next chunk's `source`. A chunk is `length` tiles."""
    if sums.has_thread():
        _transform_sums(tiles, sums, filters, share, chunk, length)
    elif source is not None and source.has_thread():
        _transform_source(tiles, source, chunk + 1, length)


class _Chunking(NamedTuple):
    """The `tiles` of a chunk are a multiple of 4, for the product to read in vectors. `cost` is in multiply-adds."""

    cost: float
    tiles: int


def _chunkings(plan: Builder, problem: Correlation, sizes: Sizes) -> Iterator[_Chunking]:
    """That for the cache and that for the workspace, if four tiles fit."""
    limits, k, itemsize = plan.runtime.limits, sizes.layers * sizes.inputs, problem.dtype.itemsize
    planes, transforms = sizes.groups * sizes.factors, int(not problem.has_steady_filters(plan))
    filter_bytes = planes * k * sizes.outputs * itemsize
    operands, result = (
        sum(x.size * x.dtype.itemsize for x in xs) for xs in [(problem.source, problem.filters), [problem.out]]
    )
    if filter_bytes > operands + _SPARE_FILTER_BYTES:
        return
    workspace = min(operands + result + _SPARE_CHUNK_BYTES - filter_bytes, _MOST_CHUNK_BYTES, limits.allocation_bytes)
    cached = min(int(_CACHE_SHARE * limits.cache_bytes) - filter_bytes, workspace)
    for room, traffic_cost in (cached, _CACHE_COST), (workspace, _MEMORY_COST):
        if (most := room // (planes * (k + sizes.outputs) * itemsize) // 4 * 4) > 0:
            chunks = ceil_div(sizes.tiles, most)
            tiles = round_up(ceil_div(sizes.tiles, chunks), 4)
            products = chunks * round_up(tiles, 32) * round_up(sizes.outputs, 32) * (k + 32)
            traffic = 2 * sizes.tiles * (k + sizes.outputs) + (transforms + chunks) * k * sizes.outputs
            launches = (transforms + 1 + 2 * chunks) * _LAUNCH_COST * limits.compute_units
            yield _Chunking(planes * (products + traffic_cost * traffic) + launches, tiles)


def refusal(plan: Builder, problem: Correlation, tile: int) -> str | None:
    if not any(_chunkings(plan, problem, Sizes.of(problem, tile))):
        return "its spectra would take more memory than the operands and the workspace together"
    return None


def relative_cost(plan: Builder, problem: Correlation, tile: int) -> float:
    sizes, launch = Sizes.of(problem, tile), _LAUNCH_COST * plan.runtime.limits.compute_units
    direct = problem.products * round_up(sizes.outputs, 32) / sizes.outputs + launch
    return min(_chunkings(plan, problem, sizes)).cost / direct


def _operand(spectra: Ref) -> Strided:
    _, point, line, _, channel = spectra.strides
    return Strided(pointer(spectra), Axes.coarse((2,), (point,)), Axes.of((2,), (line,)), stride_of(channel))


def emit(plan: Builder, problem: Correlation, tile: int) -> None:
    sizes, tiles, view = Sizes.of(problem, tile), Tiles.of(problem, tile), matrices.filters(problem)
    chunk, group = min(_chunkings(plan, problem, sizes)).tiles, gpu_group(plan.runtime, 128)

    def empty(lines: int, layers: int, channels: int, channels_are_adjacent: bool) -> Ref:
        order = None if channels_are_adjacent else (0, 1, 3, 4, 2)
        return plan.empty(dense((sizes.groups, sizes.factors, lines, layers, channels), problem.dtype, order))

    def groups_for(spectra: Ref) -> int:
        return ceil_div(spectra.size // sizes.factors, group)

    def launch(transform: Kernel, targets: Sequence[Ref], **arguments: Any) -> None:
        plan.launch(transform, sum(map(groups_for, targets)), group, sum(x.size for x in targets), **arguments)

    filters = empty(sizes.outputs, sizes.layers, sizes.inputs, abs(on_host(view.step)) <= abs(view.line_stride()))
    source = empty(chunk, sizes.layers, sizes.inputs, is_channels_last(problem.source))
    sums = empty(chunk, 1, sizes.outputs, is_channels_last(problem.out))
    target, share = _operand(sums), bounds.spectrum_share(sizes.layers * sizes.inputs, problem.dtype)
    placement = Placement(target.data, target.batch, target.lines, matrices.axes_of(sums, (4,)))
    shape = sizes.groups * sizes.factors, chunk, sizes.outputs, sizes.layers * sizes.inputs
    product = Product.of(_operand(source), _operand(filters), Epilogue(placement), shape)
    launch(
        winograd_filters_gpu,
        [filters],
        filters=view,
        transforms=(tiles.down, tiles.across),
        spectra=_Spectra.of(filters),
    )
    plan.prepare(filters)
    launch(
        winograd_source_gpu,
        [source],
        tiles=tiles.without_epilogue(),
        spectra=_Spectra.of(source),
        chunk_tiles=size(chunk),
    )
    chunks = ceil_div(sizes.tiles, chunk)
    following = _Spectra.of(source, size(groups_for(sums) * group)) if chunks > 1 else None
    for _, number in plan.slices(chunks):
        emit_gemm(plan, product)
        launch(
            winograd_result_gpu,
            [sums] if following is None else [sums, source],
            tiles=tiles,
            sums=_Spectra.of(sums),
            source=following,
            filters=view,
            share=share,
            chunk=scalar(number),
            length=size(chunk),
        )
