"""Winograd on a CPU, in two kernels: one transforms the source, and this one does all the rest in its cache.

The filters' spectra are up to four times their size, so they are not written to memory. A work-group makes them
for one panel of output channels as it goes, uses them on a block of tiles, and transforms its sums back.
`cpu_prepared` has the kernels for filters whose spectra are kept.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ruda.core.dtypes import int32, uint16
from ruda.dnn.convolution._winograd.cpu_doubts import Doubts, Halfway
from ruda.dnn.convolution._winograd.cpu_spectra import (
    SKEW,
    Extremes,
    Panel,
    Room,
    Spectra,
    transform_filters,
    vectors_or_scalars,
)
from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    device,
    group_id,
    kernel,
    local_array,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.intrinsics import as_value, spill_registers
from ruda.kernels.skeletons.axes import Index, Shape
from ruda.kernels.skeletons.gemm import Strided
from ruda.kernels.skeletons.gemm.cpu import Tile, accumulate
from ruda.kernels.skeletons.gemm.cpu_packing import Packer
from ruda.kernels.skeletons.streams import LINE_BYTES


class Products(NamedTuple):
    """For one point: `channels` of some tiles' spectra, in runs `pitch` apart, of a panel's, and their sums."""

    runs: Pointer
    pitch: Value
    panel: Pointer
    channels: Value
    sums: Pointer
    is_first: Value | bool

    @device
    def add(self, tile: Tile, row: Index, upcoming: Pointer, pace: Index) -> None:
        """For one register tile, from the tile at `row`. It prefetches as `accumulate` does."""
        cells = [(r, v, r * tile.width + v * tile.lanes) for r in unrolled(tile.rows) for v in unrolled(tile.vectors)]
        runs, slot = [self.runs + (row + r) * self.pitch for r in unrolled(tile.rows)], self.sums + row * tile.width
        for at in unrolled(0, tile.rows * tile.width, LINE_BYTES // slot.dtype.itemsize):
            slot.prefetch(at)
        spill_registers()
        totals = RegisterTile(tile.rows, tile.vectors, slot.dtype, tile.lanes)
        accumulate(totals, tile, runs, 1, self.panel, self.channels, upcoming, pace)
        if not self.is_first:
            for r, v, at in cells:
                totals[r, v] += slot.load(at, tile.lanes)
        for r, v, at in cells:
            slot.store(at, totals[r, v])


@device
def transform_back(doubts: Doubts, number: Index, sums: Pointer, pitch: Index, scratch: Pointer) -> None:
    """Finish the unit's tile at `number`, and list its doubtful outputs."""
    tiles, panel, tile, out = doubts.tiles, doubts.panel, doubts.panel.tile, doubts.tiles.result.out
    down, across, corner = tiles.down, tiles.across, tiles.corner(doubts.unit.first + number)
    channel, halfway = doubts.unit.group * tiles.outputs + panel.first, Halfway(scratch, across.points, tile.width)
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
        for end, at_once in vectors_or_scalars(panel.count, tile.lanes):
            for first in range(0, end, at_once):
                start = minimum(first, end - at_once)
                for j, value in enumerate(across.to_outputs(halfway.row(row, start, at_once))):
                    coordinates, exists = tiles.output(corner, channel + start, row, j)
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
    packed = local_array(dtype, max(tiles.taps * room.channels, Halfway.lines(tiles)) * tile.width)

    slot, panel_number = grid.coordinates(group_id())
    unit, column = spectra.unit(tiles, slot), as_value(panel_number * tile.width)
    panel = Panel(*filters, packed, tile, tiles.taps, tiles.inputs, column, minimum(tile.width, tiles.outputs - column))
    largest, smallest = (local_array(dtype, lines * tile.width) for lines in (1, room.floors + 1))
    extremes, listed = Extremes(largest, smallest, room.floors), local_array(uint16, room.tiles * tiles.area)
    doubts = Doubts(tiles, spectra, unit, panel, extremes, share, listed, RegisterTile(1, 1, int32))
    extremes.clear(tile)
    for step in range(where(unit.count > 0, spectra.steps, 0)):
        block, pitch = spectra.step(tiles, unit, step), spectra.channels
        of_filters = replace(block, spectra=weights)
        transform_filters((tiles.down, tiles.across), panel, unit.group, of_filters, weight_pitch, extremes)
        for point in range(tiles.points):
            runs, of_point = block.spectra + point * spectra.point_pitch, weights + point * weight_pitch
            products = Products(runs, pitch, of_point, block.count, sums + point * sum_pitch, step == 0)
            for row in range(0, unit.count, tile.rows):
                products.add(tile, row, runs + (row + tile.rows) * pitch, tile.rows)
    for number in range(unit.count):
        transform_back(doubts, number, sums + number * tile.width, sum_pitch, packed)
    doubts.compute_directly(sums)
