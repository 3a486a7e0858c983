"""Cuts a batch into tiles of neighbouring lines, and addresses those lines on the device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.metadata import memory_order, merge_axes
from ruda.fft._problem import FftProblem, Lines
from ruda.fft._tables import on_device, twiddles
from ruda.kernels.dsl import Pointer, Value, constant, device, shuffle, vector
from ruda.kernels.dsl.arguments import index, pointer, size
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, dot

# Fewer outer axes are padded to this many, so that ranks share a kernel.
_OUTER_RANK = 2
_TYPICAL_WIDTH = 16


class Axis(NamedTuple):
    """An axis of the batch. `strides` and `index_strides` are the source's, then the target's."""

    size: int = 1
    strides: tuple[int, int] = (0, 0)
    index_strides: tuple[int, int] = (0, 0)
    is_twiddled: bool = False


class Tiling:
    """The batch's axes, merged: the one that runs `across` the lines of a tile, and the `outer` ones."""

    def __init__(self, problem: FftProblem) -> None:
        self.problem, source, target = problem, problem.source, problem.target
        twiddled = [int(problem.whole > 0 and axis == len(problem.batch) - 1) for axis in range(len(problem.batch))]
        order = memory_order(*(Metadata(problem.batch, lines.strides) for lines in (target, source)))
        columns = (source.strides, target.strides, source.index_strides, target.index_strides, twiddled)
        sizes, merged = merge_axes(
            [problem.batch[a] for a in order], ([column[a] for a in order] for column in columns)
        )
        axes = [Axis(n, (a, b), (c, d), bool(e)) for n, a, b, c, d, e in zip(sizes, *merged, strict=True)] or [Axis()]
        self.across = axes.pop(min(reversed(range(len(axes))), key=lambda at: self._cost(axes[at])))
        self.outer = [Axis()] * (_OUTER_RANK - len(axes)) + axes
        self.outer_size = math.prod(axis.size for axis in self.outer)

    def _cost(self, axis: Axis) -> float:
        """Lines or tiles that are contiguous move quickly, and a short axis leaves tiles part empty."""
        cost = 3 * ceil_div(axis.size, _TYPICAL_WIDTH) * _TYPICAL_WIDTH / axis.size
        for lines, stride in zip((self.problem.source, self.problem.target), axis.strides, strict=True):
            cost += 1 if stride == lines.unit else 1.5 if lines.step == lines.unit else 4 + (abs(stride) > 8)
        return cost

    def lines(self, side: int) -> Lines:
        return self.problem.target if side else self.problem.source

    def is_columnar(self, side: int) -> bool:
        """Whether neighbouring lines are nearer in memory than the points of one line."""
        return self.across.size > 1 and 0 < abs(self.across.strides[side]) < abs(self.lines(side).step)

    def shape(self, *inner: int) -> Shape:
        """Splits a number into its outer coordinates, and those of `inner`."""
        return Shape.of([*(axis.size for axis in self.outer), *inner])

    def side(self, side: int, specialised: bool = False, overshoots: bool = True) -> Side:
        """The source, 0, or the target, 1. A `specialised` one compiles its kind of memory into the kernel.

        Unless the kernel `overshoots` the problem's points, they are tested only if some do not exist.
        """
        problem, lines, axes = self.problem, self.lines(side), (*self.outer, self.across)
        strides, points = [axis.strides[side] for axis in axes], problem.writes if side else problem.reads
        shape = (*(axis.size for axis in axes), points + 1)
        real, imag = (
            pointer(x._replace(shape=shape, strides=(*strides, lines.step))) for x in (lines.real, lines.imag)
        )
        is_even = all(n % 2 == 0 for n in (*strides, lines.step, lines.real.offset, lines.limit))
        whole_pairs = specialised and lines.is_interleaved and is_even
        last = sum((axis.size - 1) * axis.index_strides[side] for axis in axes) + (points - 1) * lines.spread
        return Side(
            real=real,
            imag=None if whole_pairs or (specialised and lines.gap is None) else imag,
            gap=index(lines.gap or 0),
            step=2 if whole_pairs and lines.step == 2 else index(lines.step),
            strides=tuple(map(index, strides)),
            index_strides=tuple(size(axis.index_strides[side]) for axis in axes),
            spread=size(lines.spread),
            limit=size(lines.limit),
            whole_pairs=whole_pairs,
            bounded=overshoots or lines.limit < 2 * (last + 1),
        )

    def pass_twiddles(self, plan: Builder, width: int) -> PassTwiddles:
        """For tiles of `width` lines. Without `problem.whole`, the tables are a stand-in that must not be read."""
        problem, apart = self.problem, width if self.across.is_twiddled else 1
        n, whole = (problem.n, problem.whole) if problem.whole else (1, 1)
        coarse = on_device(plan, problem.dtype, twiddles, ceil_div(whole // n, apart), n, whole, problem.inverse, apart)
        fine = on_device(plan, problem.dtype, twiddles, n, width, whole, problem.inverse, int(self.across.is_twiddled))
        return PassTwiddles(
            coarse, fine, tuple(size(n * axis.is_twiddled) for axis in (*self.outer, self.across)), width
        )


def entry(table: Pointer, at: Index, lanes: int = 1) -> Complex:
    """One complex number of a table, or several across the lanes of a CPU's vector."""
    if lanes == 1:
        pair = table.load(2 * at, 2, aligned=True)
        return Complex(pair[0], pair[1])
    return deinterleaved(table + 2 * at, lanes)


def deinterleaved(data: Pointer, lanes: int) -> Complex:
    low, high = data.load(0, lanes), data.load(lanes, lanes)
    return Complex(*(shuffle(low, high, range(part, 2 * lanes, 2)) for part in (0, 1)))


def backwards(z: Complex) -> Complex:
    return Complex(*(shuffle(part, part, range(z.lanes)[::-1]) for part in (z.real, z.imag)))


def interleaved(z: Complex) -> list[Value]:
    order = [lane + part for lane in range(z.lanes) for part in (0, z.lanes)]
    return [shuffle(z.real, z.imag, half) for half in (order[: z.lanes], order[z.lanes :])]


@dataclass(frozen=True)
class PassTwiddles:
    """The twiddles between two passes, as the product of one for each tile and one for each line in a tile."""

    coarse: Pointer
    fine: Pointer
    strides: tuple[Value, ...]
    width: int

    def of_tile(self, coordinates: list[Index]) -> Pointer:
        return self.coarse + 2 * dot(coordinates, self.strides)

    def at(self, of_tile: Pointer, k: Index, line: Index = 0, lanes: int = 1) -> Complex:
        return entry(self.fine, k * self.width + line, lanes) * entry(of_tile, k)


@dataclass(frozen=True)
class Side:
    """`Lines` on the device. The last of `strides` and `index_strides` is across a tile.

    With `whole_pairs`, a point is one aligned access to `real`.
    """

    real: Pointer
    imag: Pointer | None
    gap: Value
    step: Index
    strides: tuple[Value, ...]
    index_strides: tuple[Value, ...]
    spread: Value
    limit: Value
    whole_pairs: bool
    bounded: bool

    def line(self, coordinates: list[Index]) -> Line:
        return Line(self, dot(coordinates, self.strides), self.limit - 2 * dot(coordinates, self.index_strides))


@dataclass(frozen=True)
class Line:
    """One line, a point at a time. `room` is what is left of the limit at its first point."""

    side: Side
    start: Index
    room: Value

    def _locate(self, point: Index, further: int) -> tuple[Index, Index]:
        # Kept apart, the two terms let the points of one butterfly share most of this arithmetic.
        side = self.side
        at = self.start + point * side.step + further * side.step
        return at, self.room - 2 * point * side.spread - 2 * further * side.spread if side.bounded else 2

    @device
    def load(self, point: Index, further: int = 0) -> Complex:
        side, (at, room) = self.side, self._locate(point, further)
        real = imag = constant(0, side.real.dtype)
        if room > 0:
            if side.whole_pairs:
                pair = side.real.load(at, 2, aligned=True)
                real, imag = pair[0], pair[1]
            else:
                real = side.real[at]
        if side.imag is not None and room > 1:
            imag = side.imag[at + side.gap]
        return Complex(real, imag)

    @device
    def store(self, z: Complex, point: Index, further: int = 0) -> None:
        side, (at, room) = self.side, self._locate(point, further)
        if room > 0:
            if side.whole_pairs:
                side.real.store(at, vector([z.real, z.imag]), aligned=True)
            else:
                side.real[at] = z.real
            if side.imag is not None:
                side.imag[at + side.gap] = z.imag
