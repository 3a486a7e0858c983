"""Moves lines between memory and a tile. How they lie is an argument, so that one kernel serves every layout."""

from __future__ import annotations

from dataclasses import dataclass

from ruda.fft._cpu.stages import Tile
from ruda.fft._tiles import Side, deinterleaved, interleaved
from ruda.kernels.dsl import Pointer, Value, device, maximum, minimum, unrolled, where
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.dsl.intrinsics import assume_nonnegative
from ruda.kernels.skeletons.axes import Index, dot, transpose

# What is contiguous: each line; or a point of every line, as pairs or as separate parts; or nothing.
ROWS, PAIRED_COLUMNS, COLUMNS, SCATTERED = range(4)
_POINTS_AHEAD = 16


def _move(data: Pointer, slot: Pointer, lanes: int, scale: Value | None) -> None:
    """Stores to `data` if there is a `scale`, and else loads from it."""
    if scale is None:
        slot.store(0, data.load(0, lanes))
    else:
        data.store(0, slot.load(0, lanes) * scale)


@dataclass(frozen=True)
class Port:
    """`slots` has the offset in a tile of each float of a line. A line has `parts` floats to a point.

    As `ROWS` it is `runs` stretches of memory, each with `density` floats to a point.
    """

    side: Side
    slots: Pointer
    points: Value
    parts: Value
    kind: Value
    runs: Value
    density: Value

    def _reach(self, floats: Value) -> Value:
        """How many points of a line lie within so many floats of the longer line that it is a piece of."""
        within = assume_nonnegative(maximum(floats >> 1, 0) + self.side.spread - 1) // self.side.spread
        return minimum(within, self.points)

    def open(self, coordinates: list[Index], lines: Value, tile: Tile) -> Mover:
        side, room = self.side, self.side.limit - 2 * dot(coordinates, self.side.index_strides)
        assert side.imag is not None
        start, whole = dot(coordinates, side.strides), self._reach(room - 2 * (lines - 1) * side.index_strides[-1])
        fits = where(self.kind == ROWS, whole * self.density >= tile.lanes, lines == tile.lanes)
        kind = where(fits, self.kind, SCATTERED)
        whole = where(fits | (4 * lines > tile.lanes), whole, 0)
        real, imag = side.real + start, side.imag + (start + side.gap)
        return Mover(self, tile, real, imag, lines, room=room, kind=kind, whole=whole, some=self._reach(room + 1))


@dataclass(frozen=True)
class Mover:
    """The `lines` of one tile. Its first `whole` points move in all lanes at once, and the rest up to `some` singly."""

    port: Port
    tile: Tile
    real: Pointer
    imag: Pointer
    lines: Value
    room: Value
    kind: Value
    whole: Value
    some: Value

    def _part(self, part: Index) -> Pointer:
        return where(part == 0, self.real, self.imag)

    def _rows(self) -> list[Value]:
        """Lanes past the last line repeat it."""
        return [minimum(lane, self.lines - 1) * self.port.side.strides[-1] for lane in range(self.tile.lanes)]

    def _block(self, run: Index, start: Index) -> tuple[Pointer, list[Value]]:
        """A vector of each row, and its floats' slots. The last block overlaps the one before."""
        port, lanes = self.port, self.tile.lanes
        start, apart = minimum(start, self.whole * port.density - lanes), 3 - port.density
        slots = port.slots + (start * apart + run)
        return self._part(run) + start, [slots[lane * apart] for lane in range(lanes)]

    def _floats(self, point: Index, part: Index) -> tuple[Pointer, Pointer]:
        """One part of a point of the first line, in memory and in the tile."""
        return self._part(part) + point * self.port.side.step, self.tile.data + self.port.slots[2 * point + part]

    @device
    def _by_part(self, rows: list[Value], scale: Value | None) -> None:
        for point in range(self.whole):
            for part in range(self.port.parts):
                data, slot = self._floats(point, part)
                data.prefetch(_POINTS_AHEAD * self.port.side.step)
                if self.kind == COLUMNS:
                    _move(data, slot, self.tile.lanes, scale)
                else:
                    for lane in reversed(unrolled(self.tile.lanes)):
                        _move(data + rows[lane], slot + lane, 1, scale)

    @device
    def _scalars(self, scale: Value | None) -> None:
        side = self.port.side
        for point in range(self.whole, self.some):
            for part in range(self.port.parts):
                (data, slot), room = self._floats(point, part), self.room - 2 * point * side.spread - part
                for lane in range(self.lines):
                    if 2 * lane * side.index_strides[-1] < room:
                        _move(data + lane * side.strides[-1], slot + lane, 1, scale)

    @device
    def load(self, filled: Value) -> None:
        """The first `filled` points of the tile are zero where the lines have nothing for them."""
        port, tile, step, rows = self.port, self.tile, self.port.side.step, self._rows()
        for point in range(where(port.parts == 2, self.whole, 0), filled):
            tile[port.slots[2 * point]] = Complex(tile.zeros(), tile.zeros())
        if self.kind == ROWS:
            for run in range(port.runs):
                for start in range(0, self.whole * port.density, tile.lanes):
                    data, slots = self._block(run, start)
                    columns = transpose([data.load(row, tile.lanes) for row in rows])
                    for lane in unrolled(tile.lanes):
                        tile.data.store(slots[lane], columns[lane])
        elif self.kind == PAIRED_COLUMNS:
            for point in range(self.whole):
                data = self.real + point * step
                for further in (0, tile.lanes, 2 * tile.lanes - 1):
                    data.prefetch(_POINTS_AHEAD * step + further)
                tile[port.slots[2 * point]] = deinterleaved(data, tile.lanes)
        else:
            self._by_part(rows, None)
        self._scalars(None)

    @device
    def store(self, scale: Value, streaming: Value) -> None:
        """Lanes are stored backwards, so that the last line overwrites those past it."""
        port, tile, step, rows = self.port, self.tile, self.port.side.step, self._rows()
        if self.kind == ROWS:
            for run in range(port.runs):
                for start in range(0, self.whole * port.density, tile.lanes):
                    data, slots = self._block(run, start)
                    vectors = transpose([tile.vector(slot) * scale for slot in slots])
                    for lane in reversed(unrolled(tile.lanes)):
                        data.stream(rows[lane], vectors[lane], streaming)
        elif self.kind == PAIRED_COLUMNS:
            for point in range(self.whole):
                data = self.real + point * step
                if not streaming:
                    for further in (0, tile.lanes, 2 * tile.lanes - 1):
                        data.prefetch(_POINTS_AHEAD * step + further)
                for half, floats in enumerate(interleaved(tile[port.slots[2 * point]] * scale)):
                    data.stream(half * tile.lanes, floats, streaming)
        else:
            self._by_part(rows, scale)
        self._scalars(scale)
