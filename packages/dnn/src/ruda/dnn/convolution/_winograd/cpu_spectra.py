"""The spectra of Winograd on a CPU: the source's, which a kernel writes to memory, and one panel of the filters'."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import int64
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.dnn.convolution._winograd.transforms import Transform
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.skeletons.axes import Divisor, Index, load_lanes
from ruda.kernels.skeletons.gemm import Strided
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.gemm.cpu_packing import KBlock, Packer
from ruda.kernels.skeletons.streams import LINE_BYTES

# Between the points of a spectrum, so that they do not all fall in one set of the cache.
SKEW = 16


class Room(NamedTuple):
    """The most channels and tiles in a block, and the most channels that a floor is summed over."""

    channels: int
    tiles: int
    floors: int


@dataclass(frozen=True)
class Unit:
    """A block of tiles in one group, which is at `slot` among those of its launch. Past the end it has no tiles."""

    slot: Index
    group: Value
    first: Value
    count: Value


@dataclass(frozen=True)
class Channels:
    """A block of channels in one layer, and its spectra."""

    spectra: Pointer
    layer: Index
    first: Index
    count: Value


@dataclass(frozen=True)
class Spectra:
    """The source's, as `[unit][step][point][tile][channel]`. After the points come the floors' sums of inputs.

    A unit has up to `tiles`, which are multiplied `tile_rows` at a time. Each of its `steps` has up to `channels`.
    This `launch`, like each, does `per_launch` units. `peaks` has each tile's factor of the peak, as `[unit][tile]`.
    """

    data: Pointer
    peaks: Pointer
    blocks: Divisor
    units: Value
    launch: Value
    per_launch: Value
    tiles: Value
    tile_rows: Value
    steps: Value
    per_layer: Divisor
    channels: Value
    point_pitch: Value

    def unit(self, tiles: Tiles, slot: Index) -> Unit:
        number = self.launch * self.per_launch + slot
        group, block = self.blocks.divmod(number)
        first = block * self.tiles
        return Unit(slot, group, first, where(number < self.units, minimum(self.tiles, tiles.count - first), 0))

    def step(self, tiles: Tiles, unit: Unit, step: Index) -> Channels:
        layer, block = self.per_layer.divmod(step)
        first = block * self.channels
        start = self.data + (unit.slot * self.steps + step) * (tiles.points + tiles.quads) * self.point_pitch
        return Channels(start, layer, first, minimum(self.channels, tiles.inputs - first))


def vectors_or_scalars(count: Value, lanes: int) -> list[tuple[Value, int]]:
    """The end and the step of two loops, of which one covers `count`. Its last vector must step back."""
    count = count.astype(int64)
    return [(where(count >= lanes, count, 0), lanes), (where(count >= lanes, 0, count), 1)]


class _Halfway(NamedTuple):
    """One tile once its columns are transformed, as `[row][column][channel]`."""

    data: Pointer
    columns: int
    channels: int
    lanes: int

    def row(self, row: Index, channel: Index) -> list[Value]:
        start = self.data + row * self.columns * self.channels + channel
        return [start.load(column * self.channels, self.lanes) for column in range(self.columns)]


@device
def _transform_down(tiles: Tiles, corner: list[Index], group: Value, block: Channels, halfway: _Halfway) -> Value:
    """Transform the columns of one tile into `halfway`, and give the largest magnitude among the inputs."""
    down, across, source = tiles.down, tiles.across, tiles.source
    to_next_tile, most = across.outputs * source.strides[-1], constant(0, halfway.data.dtype, halfway.lanes)
    for column in range(across.points):
        inputs = [tiles.input(corner, group, block.layer, row, column) for row in unrolled(down.points)]
        runs = [source.data + (where(inside, offset, 0) + block.first * source.step) for offset, inside in inputs]
        insides, target = [inside for _, inside in inputs], halfway.data + column * halfway.channels
        for ahead in range(0, block.count.astype(int64), LINE_BYTES // source.data.dtype.itemsize):
            for run in runs:
                (run + to_next_tile).prefetch(ahead * source.step)
        for end, at_once in vectors_or_scalars(block.count, halfway.lanes):
            for first in range(0, end, at_once):
                c = minimum(first, end - at_once)
                loaded = [load_lanes(run, c * source.step, source.step, at_once) for run in runs]
                values = [where(inside, x, 0) for inside, x in zip(insides, loaded, strict=True)]
                sizes = [abs(value) for value in values]
                most = bounds.largest([*sizes, most])
                for i, value in enumerate([*down.of_inputs(values), *down.shared(sizes)]):
                    (target + c).store(i * across.points * halfway.channels, constant(value, value.dtype, at_once))
    return reduce_lanes(most, lambda a, b: bounds.largest([a, b]))


@device
def _transform_across(tiles: Tiles, spectra: Spectra, halfway: _Halfway, count: Value, target: Pointer) -> None:
    down, across, pitch = tiles.down, tiles.across, spectra.point_pitch

    def store(lines: list[Pointer], channel: Index, values: list[Value]) -> None:
        for line, value in zip(lines, values, strict=True):
            line.store(channel, value)
            # There are more streams than the hardware follows.
            line.prefetch(channel + spectra.channels)

    for row in range(down.points):
        lines = [target + (row * across.points + j) * pitch for j in unrolled(across.points)]
        for c in range(0, count.astype(int64), halfway.lanes):
            store(lines, c, across.of_inputs(halfway.row(row, c)))
    for c in range(0, count.astype(int64), halfway.lanes):
        shared = [value for i in unrolled(down.pairs) for value in across.shared(halfway.row(down.points + i, c))]
        store([target + (tiles.points + quad) * pitch for quad in unrolled(tiles.quads)], c, shared)


@device
def _clear_spare_rows(tiles: Tiles, spectra: Spectra, unit: Unit, lanes: int) -> None:
    """The last register tile multiplies these too, and stray denormals would slow it down."""
    first, last = unit.count * spectra.channels, (unit.count + -unit.count % spectra.tile_rows) * spectra.channels
    for step in range(spectra.steps):
        for point in range(tiles.points):
            line = spectra.step(tiles, unit, step).spectra + point * spectra.point_pitch
            for at in range(first, last, lanes):
                line.store(at, constant(0, line.dtype, lanes))


@kernel(distinct_buffers=True)
def winograd_source_cpu(tiles: Tiles, spectra: Spectra, room: Room, lanes: int, share: Value, shares: Divisor) -> None:
    down, across, dtype = tiles.down, tiles.across, spectra.data.dtype
    length = (down.points + down.pairs) * across.points * room.channels
    halfway = _Halfway(local_array(dtype, length), across.points, room.channels, lanes)
    # A ragged last vector takes in what was here before, which could be slow denormals.
    if tiles.inputs % lanes != 0:
        for at in range(0, length, lanes):
            halfway.data.store(at, constant(0, dtype, lanes))
    slot, part = shares.divmod(group_id())
    unit = spectra.unit(tiles, slot)
    if part == 0:
        _clear_spare_rows(tiles, spectra, unit, lanes)
    for tile in range(part * share, minimum((part + 1) * share, unit.count)):
        corner, most = tiles.corner(unit.first + tile), constant(0, dtype)
        for step in range(spectra.steps):
            block = spectra.step(tiles, unit, step)
            most = bounds.largest([most, _transform_down(tiles, corner, unit.group, block, halfway)])
            _transform_across(tiles, spectra, halfway, block.count, block.spectra + tile * spectra.channels)
        spectra.peaks[slot * spectra.tiles + tile] = bounds.peak_factor(most)


# Gives a vector of filters from its channel, its first column in the panel, and its tap.
Taps = Callable[[Index, Index, Index], Value]


@dataclass(frozen=True)
class Panel:
    """`count` filters of `inputs` channels and `taps` in each layer, from the `first` of their group.

    A `packer` copies them to `packed` as they are needed. Without one, they are in panels already.
    """

    filters: Strided
    packer: Packer | None
    packed: Pointer | None
    tile: Tile
    taps: int
    inputs: Value
    first: Value
    count: Value

    def fetch(self, group: Index, block: Channels) -> Taps:
        filters, tile, taps, packed = self.filters, self.tile, self.taps, self.packed
        if self.packer is not None:
            assert packed is not None
            k_block, lines = KBlock(block.layer * taps, taps, block.first, block.count), self.first + self.count
            self.packer.pack(filters, group, (self.first, lines), k_block, packed, tile.width, tile.lanes)

        def load(channel: Index, column: Index, tap: Index) -> Value:
            if self.packer is not None and packed is not None:
                return (packed + (channel * tile.width + column)).load(tap * block.count * tile.width, tile.lanes)
            line = self.first + minimum(column, (self.count - 1) & -tile.lanes)
            k = block.layer * taps * self.inputs + block.first + channel
            start = filters.data + (filters.locate(group, line) + k * filters.panel)
            return start.load(tap * self.inputs * filters.panel, tile.lanes)

        return load


class Extremes(NamedTuple):
    """What `bounds` needs of a panel's taps: each filter's `largest`, and its `smallest` in `floors` channels.

    Those are `[channel][filter]`, with the channels numbered through the layers, and a spare line after them.
    """

    largest: Pointer
    smallest: Pointer
    floors: Index

    def clear(self, tile: Tile) -> None:
        for first in range(0, tile.width, tile.lanes):
            self.largest.store(first, constant(0, self.largest.dtype, tile.lanes))


@device
def transform_filters(
    transforms: tuple[Transform, Transform], panel: Panel, group: Index, block: Channels, pitch: Index, found: Extremes
) -> None:
    """Write the spectra of a panel's filters for one block of channels, as `[point][channel][filter]`."""
    (down, across), tile, taps = transforms, panel.tile, panel.fetch(group, block)
    before = block.layer * panel.inputs + block.first
    for channel in range(block.count):
        smallest = found.smallest + minimum(before + channel, found.floors) * tile.width
        for column in range(0, tile.width, tile.lanes):
            target = block.spectra + (channel * tile.width + column)
            values = [taps(channel, column, tap) for tap in unrolled(panel.taps)]
            sizes = [abs(value) for value in values]
            most = bounds.largest(sizes)
            found.largest.store(column, bounds.largest([most, found.largest.load(column, tile.lanes)]))
            smallest.store(column, bounds.floor_factor(sizes, most))
            halfway = [down.of_filter(values[j :: across.taps]) for j in unrolled(across.taps)]
            for i in unrolled(down.points):
                for j, value in enumerate(across.of_filter([each[i] for each in halfway])):
                    target.store((i * across.points + j) * pitch, value)
