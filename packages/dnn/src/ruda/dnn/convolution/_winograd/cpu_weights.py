"""A weight gradient by Winograd on a CPU: the transpose of the forward pass, whose products are summed over the tiles.

For each slice of the tiles, one kernel transforms both images. A second multiplies their spectra and transforms the
sums back to taps, which it adds to those of the slices before.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import bool_
from ruda.core.metadata import channels_last_order, dense
from ruda.dnn.convolution._images import Image
from ruda.dnn.convolution._problems import WeightGradient
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.cpu_spectra import SKEW
from ruda.dnn.convolution._winograd.cpu_weight_doubts import Runs, Windows
from ruda.dnn.convolution._winograd.cpu_weight_spectra import PANELS_AT_ONCE, Panels, Slice, winograd_weight_spectra_cpu
from ruda.dnn.convolution._winograd.tiles import Sizes, Tiles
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
from ruda.kernels.dsl.arguments import fixed, pointer, size
from ruda.kernels.dsl.intrinsics import spill_registers
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, cpu_lanes, cpu_share, round_up, transpose
from ruda.kernels.skeletons.gemm.cpu import Tile, accumulate
from ruda.kernels.skeletons.gemm.cpu_blocking import even_blocks
from ruda.kernels.skeletons.map import copied

_TILE = 4
# A work-group's channels, of each image.
_BLOCK_CHANNELS = 32
# A slice's spectra should stay in the last level of the cache, but each slice also walks all the totals.
_SLICE_BYTES, _FEWEST_TILES, _MOST_TILES = 2**22, 64, 128
_MOST_BYTES, _MOST_SLICES = 2**25, 2**10
# In vector multiply-adds: a vector of either image's spectra; all that follows a vector of sums; and a launch.
_SPECTRUM_COST, _SUM_COST, _LAUNCH_COST = 20, 20, 2**16


@dataclass(frozen=True)
class _Filters:
    """The result, and the `totals` of the slices so far. `are_runs` says that each filter's taps are adjacent."""

    out: Image
    are_runs: bool
    totals: Pointer
    is_last: Value


@device
def _multiply(source: Pointer, grad: Pointer, pitch: Value, count: Value, sums: Pointer, step: int, tile: Tile) -> None:
    """For one point of two panels. The sums of each filter lie `step` after those of the one before."""
    for row in range(0, tile.width, tile.rows):
        spill_registers()
        totals = RegisterTile(tile.rows, tile.vectors, sums.dtype, tile.lanes)
        runs, upcoming = [grad + (row + r) for r in unrolled(tile.rows)], where(row == 0, grad, source) + pitch
        accumulate(totals, tile, runs, tile.width, source, count, upcoming, tile.width)
        for r in unrolled(tile.rows):
            for v in unrolled(tile.vectors):
                sums.store((row + r) * step + v * tile.lanes, totals[r, v])


@device
def _find_peaks(magnitudes: Pointer, count: Value, peaks: Pointer, tile: Tile) -> None:
    for c in unrolled(0, tile.width, tile.lanes):
        most = constant(0, peaks.dtype, tile.lanes)
        for slot in range(count):
            most = bounds.largest([magnitudes.load(slot * tile.width + c, tile.lanes), most])
        peaks.store(c, bounds.peak_factor(most))


def _transform_back(tiles: Tiles, sums: Pointer, tile: Tile) -> tuple[list[Value], Value]:
    """From one vector of `[point][channel]`: the taps, and a bound on what the transform could make of the sums."""
    transform, points = tiles.down, tiles.down.points
    rows, sizes = [], []
    for i in range(points):
        values = [sums.load((i * points + j) * tile.width, tile.lanes) for j in range(points)]
        rows.append(transform.to_taps(values))
        sizes.append(transform.to_tap_bound([abs(value) for value in values]))
    columns = [transform.to_taps(column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row], transform.to_tap_bound(sizes)


@device
def _find_taps(
    tiles: Tiles, sums: Pointer, peaks: tuple[Pointer, Pointer], share: Value, taps: Pointer, tile: Tile
) -> None:
    """Write one register tile's taps and limits, as `Windows.mend` takes them. `peaks` are of filters and channels."""
    for r in range(tile.rows):
        for c in range(0, tile.width, tile.lanes):
            values, spectrum = _transform_back(tiles, sums + (r * (tiles.points + 1) * tile.width + c), tile)
            limit = bounds.limit(spectrum, peaks[0][r] * peaks[1].load(c, tile.lanes), share)
            for tap, value in enumerate([*values, limit]):
                taps.store((tap * tile.rows + r) * tile.width + c, value)


@device
def _store(filters: _Filters, taps: Pointer, pitch: int, corner: list[Index], stale: Value, tile: Tile) -> None:
    """Store a panel's channels of one filter, but for the first `stale`. `taps` are `pitch` apart."""
    out, side = filters.out, min(tile.lanes, 8)
    start, offsets = out.at([*corner, 0, 0]), [out.at([0, 0, 0, *divmod(tap, 3)]) for tap in unrolled(9)]
    if stale > 0:
        for c in range(stale, tile.width):
            for tap, offset in enumerate(offsets):
                out.data[start + offset + c * out.step] = taps[tap * pitch + c]
    elif filters.are_runs:
        for c in range(0, tile.width, side):
            target = out.data + (start + c * 9)
            for first in unrolled(0, 8, side):
                for i, run in enumerate(transpose([taps.load((first + t) * pitch + c, side) for t in unrolled(side)])):
                    target.store(i * 9 + first, run)
            for i in unrolled(side):
                target[i * 9 + 8] = taps[8 * pitch + c + i]
    else:
        for c in range(0, tile.width, tile.lanes):
            for tap, offset in enumerate(offsets):
                out.store(start + offset + c * out.step, taps.load(tap * pitch + c, tile.lanes), tile.lanes)


@kernel(distinct_buffers=True)
def winograd_weights_cpu(
    tiles: Tiles,
    of_source: Panels,
    of_grad: Panels,
    part: Slice,
    filters: _Filters,
    runs: Runs,
    grid: Shape,
    share: Value,
    tile: Tile,
    block: int,
) -> None:
    """A work-group takes `block` panels of each image. Its sums are `[panel][panel][filter][point][channel]`."""
    dtype, step, cells = of_source.data.dtype, (tiles.points + 1) * tile.width, tile.rows * tile.width
    sums = local_array(dtype, block * block * tile.width * step)
    taps, peaks = local_array(dtype, (tiles.taps + 1) * cells), local_array(dtype, 2 * tile.width)
    group, down, across = grid.coordinates(group_id())
    top, left = down * block, across * block
    bottom, right = minimum(top + block, of_grad.count), minimum(left + block, of_source.count)

    def sums_of(i: Index, j: Index) -> Pointer:
        return sums + ((i - top) * block + j - left) * (tile.width * step)

    for point in range(tiles.points):
        for i in range(top, bottom):
            for j in range(left, right):
                source, grad = of_source.line(group, j, point), of_grad.line(group, i, point)
                _multiply(source, grad, of_source.pitch, part.count, sums_of(i, j) + point * tile.width, step, tile)

    for i in range(top, bottom):
        _find_peaks(of_grad.line(group, i, tiles.points), part.count, peaks + tile.width, tile)
        for j in range(left, right):
            _find_peaks(of_source.line(group, j, tiles.points), part.count, peaks, tile)
            output, channel = of_grad.first_channel(i), of_source.first_channel(j)
            pair = (group * of_grad.count + i) * of_source.count + j
            for row in range(0, tile.width, tile.rows):
                _find_taps(tiles, sums_of(i, j) + row * step, (peaks + tile.width + row, peaks), share, taps, tile)
                start = (pair * tile.width + row) * (tiles.taps + 1) * tile.width
                if part.number > 0:
                    for at in range(0, (tiles.taps + 1) * cells, tile.lanes):
                        taps.store(at, taps.load(at, tile.lanes) + filters.totals.load(start + at, tile.lanes))
                if filters.is_last:
                    first_output, first_input = group * tiles.outputs + output + row, group * tiles.inputs + channel
                    Windows(tiles, runs, tile, first_output, first_input).mend(taps)
                    for r in range(maximum(i * tile.width - output - row, 0), tile.rows):
                        corner = [group, output + row + r, channel]
                        _store(filters, taps + r * tile.width, cells, corner, j * tile.width - channel, tile)
                else:
                    for at in range(0, (tiles.taps + 1) * cells, tile.lanes):
                        filters.totals.store(start + at, taps.load(at, tile.lanes))


class _Blocks(NamedTuple):
    """On the host. A group has so many `panels` of filters and of channels, and a slice up to so many `tiles`."""

    sizes: Sizes
    tile: Tile
    block: int
    panels: tuple[int, int]
    tiles: int

    @staticmethod
    def of(runtime: Runtime, problem: WeightGradient) -> _Blocks:
        sizes, itemsize = Sizes.of(problem.forward(), _TILE), problem.dtype.itemsize
        tile = Tile(8 if runtime.limits.vector_registers > 16 else 4, 2, cpu_lanes(runtime, problem.dtype))
        tile = tile._replace(rows=min(tile.rows, tile.width))
        fitting = math.isqrt(runtime.limits.local_bytes * 3 // 4 // itemsize // (sizes.points + 1))
        panels = ceil_div(sizes.outputs, tile.width), ceil_div(sizes.inputs, tile.width)
        each = max(sizes.groups * sum(panels), 1) * tile.width * (sizes.points + 1) * itemsize
        most = min(max(_SLICE_BYTES // each, _FEWEST_TILES), _MOST_TILES, _MOST_BYTES // each - 2)
        tiles = even_blocks(sizes.tiles, most) if min(most, sizes.tiles) > 0 else 0
        return _Blocks(sizes, tile, min(fitting, _BLOCK_CHANNELS) // tile.width, panels, tiles)

    @property
    def slices(self) -> int:
        return ceil_div(self.sizes.tiles, self.tiles)

    @property
    def filters(self) -> int:
        """The pairs of an output and an input channel, with those that panels repeat."""
        return self.sizes.groups * math.prod(self.panels) * self.tile.width**2

    @property
    def totals(self) -> int:
        return self.filters * (self.sizes.taps + 1) if self.slices > 1 else 1


def refusal(runtime: Runtime, problem: WeightGradient) -> str | None:
    if runtime.schedule != "cpu" or problem.out.shape[3:] != (3, 3) or any(x.stride > 1 for x in problem.slides):
        return "for a weight gradient it needs a CPU, a 3×3 kernel in 2-D and a stride of 1"
    blocks = _Blocks.of(runtime, problem)
    if min(problem.out.shape[1:3]) < blocks.tile.width:
        return f"for a weight gradient it needs groups of at least {blocks.tile.width} input and output channels"
    room = _MOST_BYTES + problem.out.size * problem.out.dtype.itemsize
    if not (blocks.block and blocks.tiles) or blocks.totals * problem.dtype.itemsize > room:
        return "the spectra of a few tiles do not fit this device's local memory and the workspace"
    return "the images have too many tiles to sum accurately" if blocks.slices > _MOST_SLICES else None


def relative_cost(runtime: Runtime, problem: WeightGradient) -> float:
    """An estimate of the time, as a share of the implicit GEMM's."""
    blocks = _Blocks.of(runtime, problem)
    sizes, tile = blocks.sizes, blocks.tile
    products = blocks.filters * (sizes.tiles + blocks.slices * _SUM_COST)
    spectra = sizes.groups * sum(blocks.panels) * tile.width * sizes.tiles * _SPECTRUM_COST
    launches = blocks.slices * _LAUNCH_COST * runtime.limits.compute_units * tile.lanes
    return (sizes.points * (products + spectra) + launches) / problem.forward().products


def _with_adjacent_channels(plan: Builder, image: Ref) -> Ref:
    return image if image.strides[1] == 1 else copied(plan, image, order=channels_last_order(image.ndim))


def emit(plan: Builder, problem: WeightGradient) -> None:
    runtime, dtype, out = plan.runtime, problem.dtype, problem.out
    source, grad = (_with_adjacent_channels(plan, image) for image in problem.inputs)
    blocks, tiles = _Blocks.of(runtime, problem), Tiles.of(problem._replace(source=source, grad=grad).forward(), _TILE)
    sizes, tile = blocks.sizes, blocks.tile
    pitch = round_up(blocks.tiles * tile.width, 2 * SKEW) + SKEW

    def spectra(channels: int, panels: int) -> Panels:
        data = plan.empty(dense((sizes.groups * panels * (sizes.points + 1) * pitch,), dtype))
        return Panels(pointer(data), size(channels), size(panels), size(pitch), sizes.points, tile.width)

    of_grad, of_source = map(spectra, (sizes.outputs, sizes.inputs), blocks.panels)
    totals, chunks = pointer(plan.empty(dense((blocks.totals,), dtype))), ceil_div(max(blocks.panels), PANELS_AT_ONCE)
    share = min(cpu_share(runtime, blocks.tiles * sizes.groups * chunks, 4), blocks.tiles)
    grid = sizes.groups, *(ceil_div(panels, blocks.block) for panels in blocks.panels)
    for number in range(blocks.slices):
        count = min(blocks.tiles, sizes.tiles - number * blocks.tiles)
        part, parts = (
            Slice(size(number), size(blocks.tiles), size(count)),
            (ceil_div(count, share), sizes.groups, chunks),
        )
        shared = {"tiles": tiles, "of_source": of_source, "of_grad": of_grad, "part": part, "tile": tile}
        work = 20.0 * sizes.points * count * sizes.groups * (sizes.inputs + sizes.outputs)
        plan.launch(
            winograd_weight_spectra_cpu, math.prod(parts), 1, work, grid=Shape.of(parts), share=size(share), **shared
        )
        is_last = number == blocks.slices - 1
        plan.launch(
            winograd_weights_cpu,
            math.prod(grid),
            1,
            2.0 * sizes.points * count * blocks.filters,
            filters=_Filters(Image.of(out, 2), out.strides[2:] == (9, 3, 1), totals, fixed(is_last, bool_)),
            runs=Runs.of(grad.shape[0], *grad.shape[2:]),
            grid=Shape.of(grid),
            share=bounds.spectrum_share(blocks.tiles + blocks.slices, dtype),
            block=blocks.block,
            **shared,
        )
