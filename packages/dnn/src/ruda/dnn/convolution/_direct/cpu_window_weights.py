"""Weight gradients on a CPU, from the windows of `cpu_window`. No patch is copied for each of its taps.

A register tile has some output channels, whose gradients are read in place, and some vectors of the window's runs.
It sums over a *band* of positions: a patch of one sheet, or all of a few small ones. A *sheet* is a sample and an
output position along the leading axes, and a *layer* is a tap along those.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_, int64
from ruda.core.metadata import dense, memory_order, select_axes, with_axis
from ruda.dnn.convolution._direct.cpu_planes import in_vectors
from ruda.dnn.convolution._direct.cpu_tiles import choose_tile, in_tiles, step_cost
from ruda.dnn.convolution._direct.cpu_window import Window, can_copy, span
from ruda.dnn.convolution._direct.walk import Axis
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image, is_within
from ruda.dnn.convolution._problems import STILL, Correlation, WeightGradient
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
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value, spill_registers
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import emit_sum
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, cpu_lanes, is_unit, round_up
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.gemm.cpu_blocking import even_blocks
from ruda.kernels.skeletons.streams import LINE_BYTES

_MOST_ELEMENTS, _MOST_PARTIAL_BYTES = 2**16, 2**24
# The positions of a band, and the bands of a chunk. Longer running sums would lose accuracy.
_POSITIONS, _MOST_BANDS = 512, 2**9
_MOST_CHANNELS = 256
# In vector multiply-adds: a vector of a window, from each format; a trip of the inner loop, for each of its sums;
# a line of gradients from the last cache; a sum that is stored singly; and a second launch.
_COPY_COST, _TRANSPOSE_COST, _TRIP_COST, _LINE_COST, _STORE_COST, _LAUNCH_COST = 6, 12, 4, 4, 2, 2**15


@dataclass(frozen=True)
class _Blocks:
    """A work-group has a chunk of `share` bands, a group, a layer, a window's channels, and up to `outputs`.

    A band has up to `sheets`, `rows` and `columns`, and its window `lines` for each sheet. The sums of an output are
    `vectors`, of which each run has `per_run`. The taps of a row are `per_row` runs.
    """

    grid: Shape
    bands: Shape
    band_count: Value
    share: Value
    sheets: Value
    rows: Value
    columns: Value
    lines: Value
    outputs: Value
    vectors: Value
    per_run: Divisor
    per_row: Divisor


@dataclass(frozen=True)
class _Layer:
    """`inputs` and `outputs` count the channels of a group."""

    window: Window
    grad: Image
    leading: tuple[Axis, ...]
    sheets: Shape
    sheet_count: Value
    layers: Shape
    kernel: tuple[Value, Value]
    inputs: Value
    outputs: Value
    tile: Tile


def _positions(capacity: int) -> int:
    return min(_POSITIONS, capacity // 4)


class _Band(NamedTuple):
    """Its positions are `lines` of `columns`. A `table` has the window's and the gradient's offsets."""

    copy: Pointer
    table: Pointer
    lines: Value
    columns: Value


@device
def _fetch(
    layer: _Layer, blocks: _Blocks, number: Index, channel: Index, taps: list[Index], copy: Pointer, table: Pointer
) -> _Band:
    window, (block, row, column) = layer.window, blocks.bands.coordinates(number)
    top, left, count = row * blocks.rows, column * blocks.columns, constant(0, blocks.rows.dtype)
    rows, first = minimum(blocks.rows, window.down.outputs - top), block * blocks.sheets
    for within in range(minimum(blocks.sheets, layer.sheet_count - first)):
        sample, *sheet = layer.sheets.coordinates(first + within)
        exists = constant(True, bool_)
        position: list[Index] = []
        for axis, output, tap in list(zip(layer.leading, sheet, taps, strict=True)):
            position = [*position, output * axis.stride.size - axis.before + tap * axis.dilation]
            exists &= is_within(position[-1], axis.inputs)
        if exists:
            start, lines = (
                within * blocks.lines * window.pitch,
                blocks.lines - (blocks.rows - rows) * window.down.stride.size,
            )
            window.fetch(window.source.at([sample, channel, *position, 0, 0]), top, left, lines, copy + start)
            for y in range(rows):
                table[2 * (count + y)] = start + y * window.down.stride.size * window.pitch
                table[2 * (count + y) + 1] = layer.grad.at([sample, 0, *sheet, top + y, left])
            count += rows
    return _Band(copy, table, count, minimum(blocks.columns, window.across.outputs - left))


@device
def _add_tile(
    layer: _Layer, band: _Band, grads: Pointer, runs: Pointer, sums: Pointer, pitch: Value, first: Index, vectors: int
) -> None:
    """Add a band's products for these vectors, whose offsets `runs` lists. The outputs' `sums` are `pitch` apart."""
    tile, grad, window = layer.tile, layer.grad, layer.window
    step, grad_step = (
        (window.across.stride.size * window.channels).astype(int64),
        as_value(grad.strides[-1]).astype(int64),
    )
    starts = [band.copy + runs[first + v] for v in unrolled(vectors)]
    outputs = [grads + r * grad.strides[1] for r in unrolled(tile.rows)]
    spill_registers()
    totals = RegisterTile(tile.rows, vectors, window.dtype, tile.lanes)
    for line in range(band.lines):
        at, position = band.table[2 * line].astype(int64), band.table[2 * line + 1].astype(int64)
        for _ in range(band.columns):
            if is_unit(grad.strides[1]):
                grads.prefetch(position + LINE_BYTES // grads.dtype.itemsize + tile.rows)
            values = [start.load(at, tile.lanes) for start in starts]
            for r, output in enumerate(outputs):
                scale = output[position]
                for v, value in enumerate(values):
                    totals[r, v] += scale * value
            at, position = at + step, position + grad_step
    for r in unrolled(tile.rows):
        slot = sums + (r * pitch + first * tile.lanes)
        for v in unrolled(vectors):
            slot.store(v * tile.lanes, slot.load(v * tile.lanes, tile.lanes) + totals[r, v])


@device
def _store_filter(layer: _Layer, blocks: _Blocks, sums: Pointer, out: Image, start: list[Index], stale: Value) -> None:
    """Store the sums of one output, but for the first `stale` channels. `start` leads up to the last two axes."""
    channels, lanes, (height, width) = layer.window.channels, layer.tile.lanes, layer.kernel
    run = blocks.per_run.size * lanes
    step = where(blocks.per_row.size > 1, run, channels)
    for y in range(height):
        for x in range(width):
            taps = sums + (y * blocks.per_row.size * run + x * step + stale)
            target = out.at([*start, y, x]) + stale * out.step

            def store(at: Index, lanes: int, taps: Pointer = taps, target: Index = target) -> None:
                out.store(target + at * out.step, taps.load(at, lanes), lanes)

            if is_unit(out.step):
                in_vectors(channels - stale, lanes, store)
            else:
                for at in range(channels - stale):
                    store(at, 1)


@kernel(distinct_buffers=True)
def window_weights_cpu(layer: _Layer, blocks: _Blocks, out: Image, capacity: int) -> None:
    """`out` is `[chunk, G, O, C, *kernel]`. The last block of channels, and the last tile of outputs, step back."""
    window, tile, lanes = layer.window, layer.tile, layer.tile.lanes
    copy, sums = local_array(window.dtype, capacity + 2 * lanes), local_array(window.dtype, capacity)
    runs, table = (
        local_array(window.pitch.dtype, capacity // 16),
        local_array(window.pitch.dtype, 2 * _positions(capacity)),
    )
    chunk, group, flat_layer, block, part = blocks.grid.coordinates(group_id())
    taps, pitch = layer.layers.coordinates(flat_layer), blocks.vectors * lanes
    channel = minimum(block * window.channels, layer.inputs - window.channels)
    first, last = part * blocks.outputs, minimum((part + 1) * blocks.outputs, layer.outputs)
    for vector in range(blocks.vectors):
        run, within = blocks.per_run.divmod(vector)
        y, x = blocks.per_row.divmod(run)
        runs[vector] = (
            y * window.down.dilation * window.pitch + x * window.across.dilation * window.channels + within * lanes
        )
    for at in range(0, blocks.outputs * pitch, lanes):
        sums.store(at, constant(0, window.dtype, lanes))
    for number in range(chunk * blocks.share, minimum((chunk + 1) * blocks.share, blocks.band_count)):
        band = _fetch(layer, blocks, number, group * layer.inputs + channel, taps, copy, table)
        for row in range(first, last, tile.rows):
            grads = layer.grad.data + (group * layer.outputs + minimum(row, last - tile.rows)) * layer.grad.strides[1]
            add = functools.partial(_add_tile, layer, band, grads, runs, sums + (row - first) * pitch, pitch)
            in_tiles(tile, blocks.vectors, add)
    for row in range(first, last, tile.rows):
        back = row - minimum(row, last - tile.rows)
        for r in range(back, tile.rows):
            start = [chunk, group, row - back + r, channel, *taps]
            _store_filter(
                layer, blocks, sums + (row - first + r) * pitch, out, start, block * window.channels - channel
            )


class _Cut(NamedTuple):
    """On the host: the sizes of a band, a work-group's channels of each kind, and the chunks."""

    sheets: int
    rows: int
    columns: int
    channels: int
    outputs: int
    chunks: int


def _capacity(runtime: Runtime, dtype: DType) -> int:
    return min(runtime.limits.local_bytes // dtype.itemsize // 4, _MOST_ELEMENTS)


def _runs(forward: Correlation, channels: int, lanes: int) -> tuple[int, int, int]:
    """The rows of taps, the runs of each, and the vectors of each run."""
    height, width = forward.kernel[-2:]
    per_row = width if forward.slides[-1].dilation > 1 else 1
    return height, per_row, ceil_div(width // per_row * channels, lanes)


def _sizes(forward: Correlation) -> tuple[int, int, int]:
    """The sheets, and the height and the width of each."""
    samples, _, *leading, height, width = forward.out.shape
    return samples * math.prod(leading), height, width


def _band(forward: Correlation, pixels: int, positions: int) -> tuple[int, int, int] | None:
    """The sheets, the rows and the columns of a band of up to `positions`, whose window has up to `pixels`."""
    (sheets, height, width), (down, across) = _sizes(forward), forward.slides[-2:]
    columns = min((pixels // span(forward, -2, 1) - span(forward, -1, 1)) // across.stride + 1, positions)
    if columns < 1:
        return None
    columns = even_blocks(width, columns)
    lines = pixels // span(forward, -1, columns)
    rows = even_blocks(height, min((lines - span(forward, -2, 1)) // down.stride + 1, positions // columns))
    return even_blocks(sheets, min(lines // span(forward, -2, rows), positions // (rows * columns))), rows, columns


def _cuts(runtime: Runtime, forward: Correlation, dtype: DType) -> Iterator[tuple[float, _Cut]]:
    """Ways to share out the work, each with the time of a core in vector multiply-adds."""
    (groups, outputs, inputs, *taps), source, cores = (
        forward.filters.shape,
        forward.source,
        runtime.limits.compute_units,
    )
    tile, capacity = choose_tile(runtime, dtype, outputs), _capacity(runtime, dtype)
    lanes, most_chunks = tile.lanes, max(_MOST_PARTIAL_BYTES // (forward.filters.size * dtype.itemsize), 1)
    even = {even_blocks(inputs, most) for most in range(lanes // 2, _MOST_CHANNELS + 1, lanes // 2)}
    for channels in sorted(even | {min(round_up(n, lanes), inputs) for n in even}):
        vectors, band = (
            math.prod(_runs(forward, channels, lanes)),
            _band(forward, capacity // channels, _positions(capacity)),
        )
        fitting = capacity // (vectors * lanes) // tile.rows * tile.rows
        if band is None or not fitting or vectors > capacity // 16:
            continue
        bands, (sheets, rows, columns) = math.prod(map(ceil_div, _sizes(forward), band)), band
        positions, across = math.prod(_sizes(forward)) / bands, span(forward, -1, columns)
        line = across * (channels / lanes + (channels != source.strides[-1]) * 0.5) * _COPY_COST
        if source.strides[1] != 1:
            line = ceil_div(channels, lanes) * round_up(across, lanes) * _TRANSPOSE_COST
        fetch = sheets * span(forward, -2, rows) * (line + 4 * _COPY_COST)
        per_tile = positions * (step_cost(tile, vectors) + tile.rows / lanes * _LINE_COST)
        per_tile += vectors * tile.rows * _TRIP_COST
        fewest_parts, fewest = ceil_div(outputs, fitting), min(ceil_div(bands, _MOST_BANDS), most_chunks)
        for parts, wanted in itertools.product(
            (fewest_parts << n for n in range(4)), (1, *(cores << n for n in range(4)))
        ):
            tiles = ceil_div(ceil_div(outputs, parts), tile.rows)
            share = ceil_div(bands, min(max(wanted, fewest), most_chunks))
            chunks, sums = ceil_div(bands, share), tiles * tile.rows * vectors
            count = (
                chunks
                * groups
                * math.prod(taps[:-2])
                * ceil_div(inputs, channels)
                * ceil_div(outputs, tiles * tile.rows)
            )
            store = _LINE_COST if forward.filters.strides[2] == 1 and channels >= lanes else lanes * _STORE_COST
            each = share * (fetch + tiles * per_tile) + sums * (store + 2)
            merge = (chunks > 1) * (_LAUNCH_COST + chunks * forward.filters.size / lanes * _LINE_COST / cores)
            # A core that starts late or is slowed holds up the others by a part of one task.
            yield (ceil_div(count, cores) + 0.2) * each + merge, _Cut(*band, channels, tiles * tile.rows, chunks)


def _ways(problem: WeightGradient) -> Iterator[Correlation]:
    """In a pointwise layer the two images play alike, so either can have the window."""
    source, grad, out, slides = problem
    yield problem.forward().with_height()
    if math.prod(out.shape[3:]) == 1 and set(slides) == {STILL} and source.shape[2:] == grad.shape[2:]:
        yield Correlation(grad, select_axes(out, (0, 2, 1, *range(3, out.ndim))), source, slides).with_height()


def _best(runtime: Runtime, problem: WeightGradient) -> tuple[float, _Cut, Correlation] | None:
    ways = [way for way in _ways(problem) if way.out.dtype == problem.dtype and can_copy(way)]
    found = ((cost, cut, way) for way in ways for cost, cut in _cuts(runtime, way, problem.dtype))
    return min(found, key=lambda each: each[0], default=None)


def relative_cost(runtime: Runtime, problem: WeightGradient) -> float:
    """An estimate of the time, as a multiple of that of the multiply-adds alone. Infinite if it cannot take it."""
    if runtime.schedule != "cpu" or (best := _best(runtime, problem)) is None:
        return math.inf
    return best[0] * cpu_lanes(runtime, problem.dtype) * runtime.limits.compute_units / problem.forward().products


def emit(plan: Builder, problem: WeightGradient) -> None:
    runtime, dtype, best = plan.runtime, problem.dtype, _best(plan.runtime, problem)
    assert best is not None
    _, cut, forward = best
    (groups, outputs, inputs, *taps), source, grad = forward.filters.shape, forward.source, forward.out
    tile, filters = choose_tile(runtime, dtype, outputs), forward.filters
    out = with_axis(filters, 0)
    if cut.chunks > 1:
        out = plan.empty(dense((cut.chunks, *filters.shape), dtype, (0, *(1 + axis for axis in memory_order(filters)))))
    bands, runs = list(map(ceil_div, _sizes(forward), cut[:3])), _runs(forward, cut.channels, tile.lanes)
    grid = cut.chunks, groups, math.prod(taps[:-2]), ceil_div(inputs, cut.channels), ceil_div(outputs, cut.outputs)
    layer = _Layer(
        window=Window.of(runtime, forward, dtype, cut.channels, cut.columns),
        grad=Image.of(grad, CHANNELS if grad.strides[1] == 1 else WIDTH),
        leading=tuple(map(Axis.of, forward.slides[:-2], source.shape[2:], grad.shape[2:])),
        sheets=Shape.of((grad.shape[0], *grad.shape[2:-2])),
        sheet_count=size(_sizes(forward)[0]),
        layers=Shape.of(taps[:-2]),
        kernel=(size(taps[-2]), size(taps[-1])),
        inputs=size(inputs),
        outputs=size(outputs),
        tile=tile,
    )
    blocks = _Blocks(
        grid=Shape.of(grid),
        bands=Shape.of(bands),
        band_count=size(math.prod(bands)),
        share=size(ceil_div(math.prod(bands), cut.chunks)),
        sheets=size(cut.sheets),
        rows=size(cut.rows),
        columns=size(cut.columns),
        lines=size(span(forward, -2, cut.rows)),
        outputs=size(cut.outputs),
        vectors=size(math.prod(runs)),
        per_run=Divisor.of(runs[2]),
        per_row=Divisor.of(runs[1]),
    )
    arguments = {"layer": layer, "blocks": blocks, "out": Image.of(out, 3), "capacity": _capacity(runtime, dtype)}
    plan.launch(window_weights_cpu, math.prod(grid), 1, 2.0 * forward.products, **arguments)
    if cut.chunks > 1:
        emit_sum(plan, out, filters, [0])
