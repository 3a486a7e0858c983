"""Runs a program on a tile in local memory. Each lane is a line, so every operation is vertical."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, int32
from ruda.fft._butterflies import conjugate_pair, dft, folded
from ruda.fft._cpu.program import EDGE, FOLD, RADICES, RUN_FIELDS, Recipe, program_for, program_table
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, device, unrolled
from ruda.kernels.dsl.arguments import fixed, pointer, size
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Index, cpu_lanes
from ruda.kernels.skeletons.streams import LINE_BYTES

_TILE_BYTES = 2**20
_FRACTION_BITS = 15


@dataclass(frozen=True)
class Tile:
    """A point is a vector of real parts and then one of imaginary parts. Positions count floats."""

    data: Pointer
    lanes: int

    def vector(self, at: Index) -> Value:
        return self.data.load(at, self.lanes)

    def zeros(self) -> Value:
        return constant(0, self.data.dtype, self.lanes)

    def __getitem__(self, at: Index) -> Complex:
        point = self.data + at
        return Complex(point.load(0, self.lanes), point.load(self.lanes, self.lanes))

    def __setitem__(self, at: Index, z: Complex) -> None:
        point = self.data + at
        point.store(0, z.real)
        point.store(self.lanes, z.imag)


class Ahead(NamedTuple):
    """Memory that will be needed next: two cache lines for each point of the tile, every `step` floats from `data`."""

    data: Pointer
    step: Index

    def fetch(self, point: Value) -> None:
        data = self.data + point * self.step
        data.prefetch(0)
        data.prefetch(LINE_BYTES // data.dtype.itemsize)


def capacity(runtime: Runtime, dtype: DType) -> int:
    """The points of a tile."""
    return min(runtime.limits.local_bytes, _TILE_BYTES) // (2 * cpu_lanes(runtime, dtype) * dtype.itemsize)


def _factor(factors: Pointer, at: Index) -> Complex:
    return Complex(factors[2 * at], factors[2 * at + 1])


@dataclass(frozen=True)
class _Run:
    tile: Tile
    count: Value
    stride: Value
    offsets: Pointer
    factors: Pointer
    has_factors: Value

    @device
    def butterflies(self, radix: int, aheads: Sequence[Ahead], turn: Value, pace: Value) -> Value:
        """Each pair of points asks for the memory of point `turn`, a fixed-point number that goes up by `pace`."""
        for step in range(self.count):
            tile = Tile(self.tile.data + self.offsets[step], self.tile.lanes)
            bins = dft([tile[j * self.stride] for j in unrolled(radix)])
            if self.has_factors:
                factors = self.factors + 2 * radix * step
                bins = [bins[k] * _factor(factors, k) for k in unrolled(radix)]
            for k in unrolled(radix):
                tile[k * self.stride] = bins[k]
            for _ in unrolled(radix // 2):
                for ahead in aheads:
                    ahead.fetch(turn >> _FRACTION_BITS)
                turn += pace
        return turn

    @device
    def _finish(self, z: Complex, step: Index, radix: Value, k: Index) -> None:
        if self.has_factors:
            z = z * _factor(self.factors, step * radix + k)
        self.tile[self.offsets[step] + k * self.stride] = z

    @device
    def looped_butterflies(self, radix: Value, roots: Pointer) -> None:
        """For any odd radix. The sums and differences of opposite points wait at the start of the tile."""
        tile, half, point = self.tile, radix >> 1, 2 * self.tile.lanes
        for step in range(self.count):
            start = self.offsets[step]
            first = total = tile[start]
            for j in range(half):
                a, b = tile[start + (j + 1) * self.stride], tile[start + (radix - 1 - j) * self.stride]
                tile[2 * j * point], tile[(2 * j + 1) * point] = a + b, a - b
                total += a + b
            self._finish(total, step, radix, 0)
            for k in range(half):
                even, odd = first, Complex(tile.zeros(), tile.zeros())
                for j in range(half):
                    root = _factor(roots, k * half + j)
                    even += tile[2 * j * point] * root.real
                    odd -= tile[(2 * j + 1) * point] * root.imag
                low, high = conjugate_pair(even, odd)
                self._finish(low, step, radix, k + 1)
                self._finish(high, step, radix, radix - 1 - k)

    @device
    def fold(self) -> None:
        tile = self.tile
        for step in range(self.count):
            low, high = self.offsets[2 * step], self.offsets[2 * step + 1]
            tile[low], tile[high] = folded(tile[low], tile[high], _factor(self.factors, step))

    def edge(self, weight: Value) -> None:
        tile = self.tile
        a, b = (tile.vector(self.offsets[at]) * weight for at in (0, 1))
        for at, value in enumerate((a + b, a - b, tile.zeros(), tile.zeros()), 2):
            tile.data.store(self.offsets[at], value)


@dataclass(frozen=True)
class Stages:
    """A `Program` on the device."""

    runs: Pointer
    offsets: Pointer
    factors: Pointer
    count: Value
    edge: Value
    pace: Value

    @staticmethod
    def of(plan: Builder, recipe: Recipe, edge: float) -> Stages:
        written = program_for(recipe)
        runs, offsets, factors = (_table(plan, recipe, name) for name in ("runs", "offsets", "factors"))
        pace = (recipe.n << _FRACTION_BITS) // max(written.visits, recipe.n)
        return Stages(runs, offsets, factors, size(written.runs), fixed(edge, recipe.dtype), fixed(pace, int32))

    @device
    def run(self, tile: Tile, aheads: Sequence[Ahead]) -> None:
        turn = constant(0, int32)
        for number in range(self.count):
            kind, count, stride, offsets, factors, roots = (
                self.runs[RUN_FIELDS * number + field] for field in unrolled(RUN_FIELDS)
            )
            run = _Run(tile, count, stride, self.offsets + offsets, self.factors + factors, factors > 0)
            for radix in (*RADICES, 1):
                if kind == radix:
                    turn = run.butterflies(radix, aheads, turn, self.pace)
            if roots > 0:
                run.looped_butterflies(kind, self.factors + roots)
            elif kind == FOLD:
                run.fold()
            elif kind == EDGE:
                run.edge(self.edge)


def _table(plan: Builder, recipe: Recipe, name: str) -> Pointer:
    return pointer(plan.constant(program_table, recipe, name))


def slots_of(plan: Builder, recipe: Recipe) -> tuple[Pointer, Pointer]:
    """Where each float of a line goes in a tile, and where each is found afterwards."""
    return _table(plan, recipe, "source"), _table(plan, recipe, "target")
