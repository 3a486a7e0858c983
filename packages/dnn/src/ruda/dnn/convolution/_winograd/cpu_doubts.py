"""On a CPU: finds the outputs of a panel that `bounds` does not vouch for, and computes those directly."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import int32
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.cpu_spectra import Channels, Extremes, Panel, Spectra, Taps, Unit
from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.kernels.dsl import Pointer, RegisterTile, Value, constant, device, minimum, reduce_lanes, unrolled, where
from ruda.kernels.skeletons.axes import Index, lane_numbers
from ruda.kernels.skeletons.gemm.cpu import accumulate

# The floors are compared with their limits after each so many channels. On most data one test suffices.
_CHANNELS_PER_TEST = 32
_OUTPUTS_AT_ONCE = 4


class Halfway(NamedTuple):
    """One tile's sums once their columns are transformed back, as `[row][column][filter]`.

    After the rows of outputs come those of `Transform.to_bounds`, and then a vector of limits for each quad.
    """

    data: Pointer
    columns: int
    width: int

    @staticmethod
    def lines(tiles: Tiles) -> int:
        """It takes this many times a panel's width."""
        return (tiles.down.outputs + tiles.down.pairs) * tiles.across.points + tiles.quads

    def row(self, row: Index, first: Index, lanes: int) -> list[Value]:
        start = self.data + (row * self.columns * self.width + first)
        return [start.load(column * self.width, lanes) for column in range(self.columns)]


@dataclass(frozen=True)
class Doubts:
    """A list of `count[0, 0]` outputs, numbered through a unit's tiles. Each stands for all of a panel's filters."""

    tiles: Tiles
    spectra: Spectra
    unit: Unit
    panel: Panel
    extremes: Extremes
    share: Value
    outputs: Pointer
    count: RegisterTile

    def _limits(self, corner: list[Index], halfway: Halfway, first: int, most: Value) -> list[Value]:
        """For each quad of one vector of filters. They are 0 for outputs that do not exist."""
        tiles, lanes = self.tiles, self.panel.tile.lanes
        is_filter, limits = first + lane_numbers(lanes) < self.panel.count, []
        peak = most * bounds.peak_factor(self.extremes.largest.load(first, lanes))
        for i in range(tiles.down.pairs):
            for j, size in enumerate(tiles.across.to_bounds(halfway.row(tiles.down.outputs + i, first, lanes))):
                exists = tiles.output(corner, 0, 2 * i, 2 * j)[1]
                limits.append(where(is_filter & exists, bounds.limit(size, peak, self.share), 0))
        return limits

    @device
    def _add_floors(self, number: Index, margins: RegisterTile) -> Value:
        """Add channels until no margin is negative, and say whether that happened."""
        tiles, spectra, tile = self.tiles, self.spectra, self.panel.tile
        cells = [(q, v) for q in unrolled(tiles.quads) for v in unrolled(tile.vectors)]
        step, first, is_met = constant(0, int32), constant(0, int32), constant(False, bool)
        while ~is_met & (step < spectra.steps) & (step * spectra.channels + first < self.extremes.floors):
            block = spectra.step(tiles, self.unit, step)
            before = block.layer * tiles.inputs + block.first
            inputs = block.spectra + (tiles.points * spectra.point_pitch + number * spectra.channels)
            last = minimum(minimum(first + _CHANNELS_PER_TEST, block.count), self.extremes.floors - before)
            runs = [inputs + (q * spectra.point_pitch + first) for q in unrolled(tiles.quads)]
            taps = self.extremes.smallest + (before + first) * tile.width
            accumulate(margins, tile._replace(rows=tiles.quads), runs, 1, taps, last - first, None, 0)
            is_met = reduce_lanes(functools.reduce(operator.and_, [margins[at] >= 0 for at in cells]), operator.and_)
            step, first = where(last == block.count, step + 1, step), where(last == block.count, 0, last)
        return is_met

    @device
    def check(self, number: Index, corner: list[Index], halfway: Halfway) -> None:
        """List the doubtful outputs of the unit's tile at `number`."""
        tiles, tile = self.tiles, self.panel.tile
        limits = halfway.data + (tiles.down.outputs + tiles.down.pairs) * halfway.columns * tile.width
        most = self.spectra.peaks[self.unit.slot * self.spectra.tiles + number]
        # Each is a floor less its limit.
        margins = RegisterTile(tiles.quads, tile.vectors, most.dtype, tile.lanes)
        for v in unrolled(tile.vectors):
            for q, limit in enumerate(self._limits(corner, halfway, v * tile.lanes, most)):
                limits.store(q * tile.width + v * tile.lanes, limit)
                margins[q, v] = -limit
        if not self._add_floors(number, margins):
            for q in unrolled(tiles.quads):
                for v in unrolled(tile.vectors):
                    at = q * tile.width + v * tile.lanes
                    limits.store(at, where(margins[q, v] >= 0, 0, limits.load(at, tile.lanes)))
            self._list_small_outputs(number, corner, halfway, limits)

    @device
    def _list_small_outputs(self, number: Index, corner: list[Index], halfway: Halfway, limits: Pointer) -> None:
        tiles, tile = self.tiles, self.panel.tile
        for row in range(tiles.down.outputs):
            misses = constant(0, int32, tile.lanes)
            for first in range(0, self.panel.count, tile.lanes):
                for column, value in enumerate(tiles.across.to_outputs(halfway.row(row, first, tile.lanes))):
                    limit = limits.load(tiles.quad(row, column) * tile.width + first, tile.lanes)
                    misses |= where((limit == 0) | bounds.reaches(bounds.own_floor(value), limit), 0, 1 << column)
            missed = reduce_lanes(misses, operator.or_)
            for column in range(tiles.across.outputs):
                if (missed >> column & 1 != 0) & tiles.output(corner, 0, row, column)[1]:
                    self.outputs[self.count[0, 0]] = number * tiles.area + row * tiles.across.outputs + column
                    self.count[0, 0] += 1

    def _locate(self, entry: Index) -> tuple[list[Index], Index, Index]:
        """The corner of an output's tile, and its row and column in that."""
        number, within = divmod(self.outputs[entry].astype(int32), self.tiles.area)
        return self.tiles.corner(self.unit.first + number), *divmod(within, self.tiles.across.outputs)

    @device
    def _add_windows(self, entries: list[Value], block: Channels, taps: Taps, totals: RegisterTile) -> None:
        tiles, tile, source = self.tiles, self.panel.tile, self.tiles.source
        outputs = [self._locate(entry) for entry in entries]
        for tap in range(tiles.taps):
            down, across = divmod(tap, tiles.across.taps)
            inputs = [tiles.input(at, self.unit.group, block.layer, y + down, x + across) for at, y, x in outputs]
            runs = [(source.data + where(inside, offset, 0), inside) for offset, inside in inputs]
            for channel in range(block.count):
                weights = [taps(channel, v * tile.lanes, tap) for v in unrolled(tile.vectors)]
                for r, (run, inside) in enumerate(runs):
                    value = where(
                        inside, constant(run[(block.first + channel) * source.step], totals[0, 0].dtype, tile.lanes), 0
                    )
                    for v, weight in enumerate(weights):
                        totals[r, v] += value * weight

    @device
    def compute_directly(self, sums: Pointer) -> None:
        """Write the listed outputs again. `sums` has room for a row of the panel for each output of the unit."""
        tiles, tile, count = self.tiles, self.panel.tile, self.count[0, 0]
        for step in range(where(count > 0, self.spectra.steps, 0)):
            block = self.spectra.step(tiles, self.unit, step)
            taps = self.panel.fetch(self.unit.group, block)
            for first in range(0, count, _OUTPUTS_AT_ONCE):
                totals = RegisterTile(_OUTPUTS_AT_ONCE, tile.vectors, sums.dtype, tile.lanes)
                entries = [minimum(first + r, count - 1) for r in unrolled(_OUTPUTS_AT_ONCE)]
                self._add_windows(entries, block, taps, totals)
                for r in unrolled(_OUTPUTS_AT_ONCE):
                    for v in unrolled(tile.vectors):
                        slot = sums + ((first + r) * tile.width + v * tile.lanes)
                        slot.store(0, totals[r, v] + where(step > 0, slot.load(0, tile.lanes), 0))
        for entry in range(count):
            corner, row, column = self._locate(entry)
            for c in range(self.panel.count):
                coordinates, _ = tiles.output(
                    corner, self.unit.group * tiles.outputs + self.panel.first + c, row, column
                )
                tiles.result.finish(coordinates, sums[entry * tile.width + c])
