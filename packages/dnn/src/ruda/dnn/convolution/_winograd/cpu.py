"""Winograd on a CPU, in two kernels: one transforms the source, and the other does all the rest in its cache.

The filters' spectra are up to four times their size, so they are never written to memory. A work-group makes them
for one panel of output channels as it goes, uses them on a block of tiles, and transforms its sums back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.kernels._skeletons.axes import Divisor, Index, Shape
from ruda.kernels._skeletons.gemm import Strided
from ruda.kernels._skeletons.gemm.cpu import Tile, accumulate
from ruda.kernels._skeletons.gemm.cpu_packing import Depth, Packer
from ruda.kernels._skeletons.streams import LINE_BYTES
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
from ruda.kernels.dsl._values import as_value

# Between the points of a spectrum, so that they do not all fall in one set of the cache.
SKEW = 16


class Room(NamedTuple):
    """The most channels and tiles in a block."""

    channels: int
    tiles: int


@dataclass(frozen=True)
class Spectra:
    """The source's, as `[unit][step][point][tile][channel]`.

    A *unit* is a block of `tiles` in one group. A *step* is a block of `channels` in one layer. Each launch does
    `per_launch` units.
    """

    data: Pointer
    blocks: Divisor
    units: Value
    per_launch: Value
    tiles: Value
    steps: Value
    per_layer: Divisor
    channels: Value
    point_pitch: Value

    def unit(self, tiles: Tiles, launch: Value, slot: Index) -> tuple[Value, Value, Value]:
        """The group, the first tile, and the number of tiles, which is 0 past the end."""
        number = launch * self.per_launch + slot
        group, block = self.blocks.divmod(number)
        first = block * self.tiles
        return group, first, where(number < self.units, minimum(self.tiles, tiles.count - first), 0)

    def step(self, tiles: Tiles, slot: Index, step: Index) -> tuple[Pointer, Value, Value, Value]:
        """Its spectra, its layer, its first channel, and the number of its channels."""
        layer, block = self.per_layer.divmod(step)
        first = block * self.channels
        start = self.data + (slot * self.steps + step) * tiles.points * self.point_pitch
        return start, layer, first, minimum(self.channels, tiles.inputs - first)


def _vectors_then_rest(count: Value, lanes: int) -> list[tuple[Index, Index, int]]:
    whole = count - count % lanes
    return [(0, whole, lanes), (whole, count, 1)]


@kernel(distinct_buffers=True, flush_denormals=True)
def winograd_source_cpu(
    tiles: Tiles, spectra: Spectra, room: Room, lanes: int, launch: Value, share: Value, shares: Divisor
) -> None:
    down, across, source = tiles.down, tiles.across, tiles.source
    halfway = local_array(spectra.data.dtype, tiles.points * room.channels)
    to_next_tile = across.outputs * source.strides[-1]
    slot, part = shares.divmod(group_id())
    group, first_tile, tile_count = spectra.unit(tiles, launch, slot)
    for tile in range(part * share, minimum((part + 1) * share, tile_count)):
        corner = tiles.corner(first_tile + tile)
        for step in range(spectra.steps):
            start, layer, first, count = spectra.step(tiles, slot, step)
            for column in range(across.points):
                places = [tiles.input(corner, group, layer, row, column) for row in unrolled(down.points)]
                runs = [(where(inside, offset, 0) + first * source.step, inside) for offset, inside in places]
                for c in range(0, count, LINE_BYTES // source.data.dtype.itemsize):
                    for run, _ in runs:
                        source.data.prefetch(run + to_next_tile + c * source.step)
                for low, high, at_once in _vectors_then_rest(count, lanes):
                    for c in range(low, high, at_once):
                        values = [where(inside, source.load(run + c * source.step, at_once), 0) for run, inside in runs]
                        for i, value in enumerate(down.of_inputs(values)):
                            halfway.store((i * across.points + column) * room.channels + c, value)
            for row in range(down.points):
                line = halfway + row * across.points * room.channels
                target = start + (row * across.points * spectra.point_pitch + tile * spectra.channels)
                for c in range(0, count, lanes):
                    values = [line.load(j * room.channels + c, lanes) for j in unrolled(across.points)]
                    for j, value in enumerate(across.of_inputs(values)):
                        target.store(j * spectra.point_pitch + c, value)


@device
def _transform_filters(
    tiles: Tiles, tile: Tile, first_tap: Callable[[Index, Index], Pointer], tap_pitch: Index, count: Value,
    spectra: Pointer, pitch: int,
) -> None:  # fmt: skip
    """`first_tap` finds a vector of filters from its channel and its first column."""
    down, across = tiles.down, tiles.across
    for channel in range(count):
        for column in range(0, tile.width, tile.lanes):
            source, target = first_tap(channel, column), spectra + (channel * tile.width + column)
            taps = [source.load(tap * tap_pitch, tile.lanes) for tap in unrolled(down.taps * across.taps)]
            halfway = [down.of_filter(taps[j :: across.taps]) for j in unrolled(across.taps)]
            for i in unrolled(down.points):
                for j, value in enumerate(across.of_filter([each[i] for each in halfway])):
                    target.store((i * across.points + j) * pitch, value)


@device
def _multiply(
    tile: Tile,
    left: Pointer,
    pitch: Value,
    rows: Value,
    panel: Pointer,
    count: Value,
    sums: Pointer,
    is_first: Value | bool,
) -> None:
    """One point: add `rows` tiles by `count` channels, times a panel, to `sums`."""
    cells = [(r, v, r * tile.width + v * tile.lanes) for r in unrolled(tile.rows) for v in unrolled(tile.vectors)]
    for row in range(0, rows, tile.rows):
        runs, slot = [left + (row + r) * pitch for r in unrolled(tile.rows)], sums + row * tile.width
        totals, upcoming = RegisterTile(tile.rows, tile.vectors, sums.dtype, tile.lanes), runs[-1] + pitch
        for at in unrolled(0, tile.rows * tile.width, LINE_BYTES // sums.dtype.itemsize):
            slot.prefetch(at)
        accumulate(totals, tile, runs, 1, panel, count, upcoming, tile.rows)
        if not is_first:
            for r, v, at in cells:
                totals[r, v] += slot.load(at, tile.lanes)
        for r, v, at in cells:
            slot.store(at, totals[r, v])


@device
def _transform_back(
    tiles: Tiles, tile: Tile, number: Value, channel: Value, count: Value, sums: Pointer, pitch: int, halfway: Pointer
) -> None:
    down, across, corner = tiles.down, tiles.across, tiles.corner(number)
    out = tiles.result.out
    for row in range(down.outputs):
        for next_tile in unrolled(across.outputs, 2 * across.outputs):
            for c in unrolled(0, tile.width, LINE_BYTES // out.data.dtype.itemsize):
                out.data.prefetch(out.at(tiles.output(corner, channel + c, row, next_tile)[0]))
    for column in range(across.points):
        for c in unrolled(0, tile.width, tile.lanes):
            values = [sums.load((i * across.points + column) * pitch + c, tile.lanes) for i in unrolled(down.points)]
            for i, value in enumerate(down.to_outputs(values)):
                halfway.store((i * across.points + column) * tile.width + c, value)
    for row in range(down.outputs):
        line = halfway + row * across.points * tile.width
        for low, high, at_once in _vectors_then_rest(count, tile.lanes):
            for c in range(low, high, at_once):
                values = [line.load(j * tile.width + c, at_once) for j in unrolled(across.points)]
                for j, value in enumerate(across.to_outputs(values)):
                    coordinates, exists = tiles.output(corner, channel + c, row, j)
                    if exists:
                        tiles.result.finish(coordinates, value)


@kernel(distinct_buffers=True, flush_denormals=True)
def winograd_cpu(
    tiles: Tiles, spectra: Spectra, filters: Strided, packer: Packer | None, tile: Tile, room: Room, launch: Value,
    grid: Shape,
) -> None:  # fmt: skip
    """Filters with no `packer` are in panels of whole vectors already."""
    dtype, taps = spectra.data.dtype, tiles.down.taps * tiles.across.taps
    weight_pitch, sum_pitch = room.channels * tile.width + SKEW, room.tiles * tile.width + SKEW
    weights, sums = local_array(dtype, tiles.points * weight_pitch), local_array(dtype, tiles.points * sum_pitch)
    packed = local_array(dtype, max(taps * room.channels, tiles.points) * tile.width)

    slot, panel_number = grid.coordinates(group_id())
    group, first_tile, tile_count = spectra.unit(tiles, launch, slot)
    column = as_value(panel_number * tile.width)
    columns = minimum(tile.width, tiles.outputs - column)
    for step in range(where(tile_count > 0, spectra.steps, 0)):
        start, layer, first, count = spectra.step(tiles, slot, step)
        if packer is None:
            origin = filters.data + (layer * taps * tiles.inputs + first) * filters.panel
            tap_pitch = tiles.inputs * filters.panel
        else:
            depth = Depth(layer * taps, taps, first, count)
            packer.pack(filters, group, (column, column + columns), depth, packed, tile.width, tile.lanes)
            origin, tap_pitch = packed, count * tile.width

        def first_tap(channel: Index, within: Index, origin: Pointer = origin) -> Pointer:
            if packer is not None:
                return origin + (channel * tile.width + within)
            line = column + minimum(within, (columns - 1) & -tile.lanes)
            return origin + (filters.locate(group, line) + channel * filters.panel)

        _transform_filters(tiles, tile, first_tap, tap_pitch, count, weights, weight_pitch)
        for point in range(tiles.points):
            left, right = start + point * spectra.point_pitch, weights + point * weight_pitch
            _multiply(tile, left, spectra.channels, tile_count, right, count, sums + point * sum_pitch, step == 0)
    for number in range(tile_count):
        channel = group * tiles.outputs + column
        _transform_back(
            tiles, tile, first_tile + number, channel, columns, sums + number * tile.width, sum_pitch, packed
        )
