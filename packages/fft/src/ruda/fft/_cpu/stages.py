"""Runs a program on a tile in local memory. Each lane is a line, so every operation is vertical."""

from __future__ import annotations

from dataclasses import dataclass

from ruda.fft._butterflies import conjugate_pair, dft, folded
from ruda.fft._cpu.program import EDGE, FOLD, RADICES, RUN_FIELDS
from ruda.kernels.dsl import Pointer, Value, constant, device, unrolled
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.skeletons.axes import Index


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


@dataclass(frozen=True)
class Ahead:
    """Memory that will be needed next, of which `pace` floats are asked for at each point of a butterfly."""

    data: Pointer
    pace: Value

    def fetch(self, points: int) -> Ahead:
        data = self.data
        for _ in range(points):
            data.prefetch(0)
            data += self.pace
        return Ahead(data, self.pace)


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
    def butterflies(self, radix: int, aheads: tuple[Ahead, ...]) -> tuple[Ahead, ...]:
        for step in range(self.count):
            tile = Tile(self.tile.data + self.offsets[step], self.tile.lanes)
            bins = dft([tile[j * self.stride] for j in unrolled(radix)])
            if self.has_factors:
                factors = self.factors + 2 * radix * step
                bins = [bins[k] * _factor(factors, k) for k in unrolled(radix)]
            for k in unrolled(radix):
                tile[k * self.stride] = bins[k]
            if radix > 1:
                aheads = tuple(ahead.fetch(radix) for ahead in aheads)
        return aheads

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

    @device
    def run(self, tile: Tile, aheads: tuple[Ahead, ...]) -> None:
        for number in range(self.count):
            kind, count, stride, offsets, factors, roots = (
                self.runs[RUN_FIELDS * number + field] for field in unrolled(RUN_FIELDS)
            )
            run = _Run(tile, count, stride, self.offsets + offsets, self.factors + factors, factors > 0)
            for radix in (*RADICES, 1):
                if kind == radix:
                    aheads = run.butterflies(radix, aheads)
            if roots > 0:
                run.looped_butterflies(kind, self.factors + roots)
            elif kind == FOLD:
                run.fold()
            elif kind == EDGE:
                run.edge(self.edge)
