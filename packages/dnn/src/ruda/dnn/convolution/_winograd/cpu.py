"""Winograd on a CPU, in two kernels: one transforms the source, and this one does all the rest in its cache.

The filters' spectra are up to four times their size, so they are never written to memory. A work-group makes them
for one panel of output channels as it goes, uses them on a block of tiles, and transforms its sums back.
"""

from __future__ import annotations

from typing import NamedTuple

from ruda.core.dtypes import int32, uint16
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.cpu_doubts import Doubts, Halfway
from ruda.dnn.convolution._winograd.cpu_spectra import SKEW, Panel, Room, Spectra, Taps, vectors_then_rest
from ruda.dnn.convolution._winograd.tiles import Tiles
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
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.skeletons.axes import Index, Shape
from ruda.kernels.skeletons.gemm import Strided
from ruda.kernels.skeletons.gemm.cpu import Tile, accumulate
from ruda.kernels.skeletons.gemm.cpu_packing import Packer
from ruda.kernels.skeletons.streams import LINE_BYTES


@device
def _transform_filters(doubts: Doubts, taps: Taps, before: Value, count: Value, spectra: Pointer, pitch: int) -> None:
    """Write the spectra of a panel's filters for `count` channels, which `before` others precede."""
    tiles, tile = doubts.tiles, doubts.panel.tile
    down, across = tiles.down, tiles.across
    for channel in range(count):
        # Channels past those of the floors all go to one spare line.
        smallest = doubts.smallest + minimum(before + channel, doubts.floors) * tile.width
        for column in range(0, tile.width, tile.lanes):
            target = spectra + (channel * tile.width + column)
            values = [taps(channel, column, tap) for tap in unrolled(tiles.taps)]
            sizes = [abs(value) for value in values]
            most = bounds.largest(sizes)
            doubts.largest.store(column, bounds.largest([most, doubts.largest.load(column, tile.lanes)]))
            smallest.store(column, bounds.floor_factor(sizes, most))
            halfway = [down.of_filter(values[j :: across.taps]) for j in unrolled(across.taps)]
            for i in unrolled(down.points):
                for j, value in enumerate(across.of_filter([each[i] for each in halfway])):
                    target.store((i * across.points + j) * pitch, value)


class _Rows(NamedTuple):
    """One point of the spectra of some tiles, whose runs of channels are `pitch` apart."""

    data: Pointer
    pitch: Value
    tiles: Value


@device
def _multiply(tile: Tile, rows: _Rows, panel: Pointer, count: Value, sums: Pointer, is_first: Value | bool) -> None:
    """Add `count` channels of `rows`, times a panel, to `sums`."""
    cells = [(r, v, r * tile.width + v * tile.lanes) for r in unrolled(tile.rows) for v in unrolled(tile.vectors)]
    for row in range(0, rows.tiles, tile.rows):
        runs, slot = [rows.data + (row + r) * rows.pitch for r in unrolled(tile.rows)], sums + row * tile.width
        totals, upcoming = RegisterTile(tile.rows, tile.vectors, sums.dtype, tile.lanes), runs[-1] + rows.pitch
        for at in unrolled(0, tile.rows * tile.width, LINE_BYTES // sums.dtype.itemsize):
            slot.prefetch(at)
        accumulate(totals, tile, runs, 1, panel, count, upcoming, tile.rows)
        if not is_first:
            for r, v, at in cells:
                totals[r, v] += slot.load(at, tile.lanes)
        for r, v, at in cells:
            slot.store(at, totals[r, v])


@device
def _transform_back(doubts: Doubts, number: Index, sums: Pointer, pitch: int) -> None:
    """Finish the unit's tile at `number`, and list its doubtful outputs."""
    tiles, panel, tile, out = doubts.tiles, doubts.panel, doubts.panel.tile, doubts.tiles.result.out
    down, across, corner = tiles.down, tiles.across, tiles.corner(doubts.unit.first + number)
    channel, halfway = doubts.unit.group * tiles.outputs + panel.first, Halfway(panel.packed, across.points, tile.width)
    for row in range(down.outputs):
        for next_tile in unrolled(across.outputs, 2 * across.outputs):
            for c in unrolled(0, tile.width, LINE_BYTES // out.data.dtype.itemsize):
                out.data.prefetch(out.at(tiles.output(corner, channel + c, row, next_tile)[0]))
    for column in range(across.points):
        for c in unrolled(0, tile.width, tile.lanes):
            values = [sums.load((i * across.points + column) * pitch + c, tile.lanes) for i in unrolled(down.points)]
            for i, value in enumerate([*down.to_outputs(values), *down.to_bounds([abs(each) for each in values])]):
                halfway.data.store((i * across.points + column) * tile.width + c, value)
    for row in range(down.outputs):
        for low, high, at_once in vectors_then_rest(panel.count, tile.lanes):
            for c in range(low, high, at_once):
                for j, value in enumerate(across.to_outputs(halfway.row(row, c, at_once))):
                    coordinates, exists = tiles.output(corner, channel + c, row, j)
                    if exists:
                        tiles.result.finish(coordinates, value)
    doubts.check(number, corner, halfway)


@kernel(distinct_buffers=True)
def winograd_cpu(
    tiles: Tiles,
    spectra: Spectra,
    filters: tuple[Strided, Packer | None],
    tile: Tile,
    room: Room,
    grid: Shape,
    share: Value,
) -> None:
    """One panel of output channels for one unit of tiles. `filters` have no packer if they are in panels already."""
    dtype = spectra.data.dtype
    weight_pitch, sum_pitch = room.channels * tile.width + SKEW, room.tiles * tile.width + SKEW
    weights, sums = local_array(dtype, tiles.points * weight_pitch), local_array(dtype, tiles.points * sum_pitch)
    packed = local_array(dtype, max(tiles.taps * room.channels, 2 * tiles.points) * tile.width)

    slot, panel_number = grid.coordinates(group_id())
    unit, column = spectra.unit(tiles, slot), as_value(panel_number * tile.width)
    panel = Panel(*filters, packed, tile, column, minimum(tile.width, tiles.outputs - column))
    doubts = Doubts(
        tiles,
        spectra,
        unit,
        panel,
        largest=local_array(dtype, tile.width),
        smallest=local_array(dtype, (room.floors + 1) * tile.width),
        floors=room.floors,
        share=share,
        outputs=local_array(uint16, room.tiles * tiles.area),
        count=RegisterTile(1, 1, int32),
    )
    for first in unrolled(0, tile.width, tile.lanes):
        doubts.largest.store(first, constant(0, dtype, tile.lanes))
    for step in range(where(unit.count > 0, spectra.steps, 0)):
        block = spectra.step(tiles, unit, step)
        taps = panel.fetch(tiles, unit.group, block)
        _transform_filters(doubts, taps, step * spectra.channels, block.count, weights, weight_pitch)
        for point in range(tiles.points):
            rows = _Rows(block.spectra + point * spectra.point_pitch, spectra.channels, unit.count)
            _multiply(tile, rows, weights + point * weight_pitch, block.count, sums + point * sum_pitch, step == 0)
    for number in range(unit.count):
        _transform_back(doubts, number, sums + number * tile.width, sum_pitch)
    doubts.compute_directly(sums)
