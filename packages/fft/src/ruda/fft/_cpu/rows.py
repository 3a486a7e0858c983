"""Contiguous lines, one at a time, so that each stays in the first cache and memory is read and written in order.

A line of `lanes * m` points first takes butterflies of radix `lanes` between points that are `m` apart. Transposed,
their results are a tile of `m` points, whose transform has `lanes` consecutive bins in each point.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ruda.core.dtypes import bool_
from ruda.fft import _tables
from ruda.fft._butterflies import dft, folded
from ruda.fft._cpu.program import LARGEST_RADIX, Recipe, points_needed
from ruda.fft._cpu.stages import Ahead, Stages, Tile, capacity, slots_of
from ruda.fft._lengths import largest_prime
from ruda.fft._problem import FftProblem
from ruda.fft._tables import Table, on_device
from ruda.fft._tiles import Tiling, backwards, deinterleaved, interleaved
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, device, group_id, kernel, local_array, minimum, shuffle, unrolled, where
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, cpu_lanes, cpu_share, dot, lane_numbers, transpose

# Tiles of so many points take less time than a launch, so they are not worth another compile.
_LEAST_POINTS = 2**13
# A longer line and its twiddles would not stay in the second cache.
_LONGEST_BYTES = 2**19


def _in_planes(table: Table) -> Table:
    """The real parts of each row and then its imaginary parts, in the guise of complex numbers."""
    planes: Table = np.stack([table.real, table.imag], -2).ravel().view(np.complex128)
    return planes


def _block_twiddles(n: int, lanes: int, inverse: bool) -> Table:
    """For each block of `lanes` butterflies, a vector for each of their results. The last block steps back."""
    starts = np.minimum(np.arange(0, n // lanes, lanes), n // lanes - lanes)
    butterflies = np.add.outer(starts, np.arange(lanes))
    return _in_planes(_tables.roots(butterflies[:, None] * np.arange(lanes)[:, None], n, inverse))


def _fold_twiddles(n: int, inverse: bool) -> Table:
    return _in_planes(_tables.fold_twiddles(n, inverse)[:n])


@dataclass(frozen=True)
class _Rows:
    """Lines of complex points, or with `is_half` of the bins of a real transform. `slots` is as for a `Port`."""

    data: Pointer
    strides: tuple[Value, ...]
    slots: Pointer
    is_half: Value


@dataclass(frozen=True)
class _Split:
    """A line of `lanes * m` complex points. `edge` multiplies the first and the last bin of half a spectrum."""

    m: Value
    is_inverse: Value
    twiddles: Pointer
    folds: Pointer
    edge: Value
    lanes: int

    def _folded(self, z: Complex, mirror: Complex, first: Index) -> tuple[Complex, Complex]:
        twiddle = Complex(*(self.folds.load(first + part * self.lanes * self.m, self.lanes) for part in (0, 1)))
        return folded(z, mirror, twiddle)

    def _mirror(self, bins: Pointer, first: Index) -> Pointer:
        """The vector of bins that ends with the mirror image of bin `first`."""
        return bins + 2 * (self.lanes * (self.m - 1) + 1 - first)

    def _unfolded(self, bins: Pointer, first: Value, has_edge: bool) -> Complex:
        """Points of the spectrum of a real line's pairs, from the bins of its own."""
        z, mirror = (deinterleaved(each, self.lanes) for each in (bins + 2 * first, self._mirror(bins, first)))
        pair = [z, backwards(mirror)]
        if has_edge:
            pair = [where(lane_numbers(self.lanes) + first == 0, each.real * self.edge, each) for each in pair]
        return self._folded(pair[0], pair[1], first)[0]

    @device
    def load(self, line: Pointer, rows: _Rows, tile: Tile, ahead: tuple[Pointer, Pointer]) -> None:
        """It asks for the first half of each of the lines `ahead`."""
        lanes, m = self.lanes, self.m
        # An inverse transform is a forward one of the points in the opposite order.
        origin, step = where(self.is_inverse, lanes * m, 0), where(self.is_inverse, -m, m)
        for block in range(0, m, lanes):
            first = minimum(block, m - lanes)
            starts = [first, *(first + origin + j * step for j in unrolled(1, lanes))]
            if rows.is_half:
                points = [self._unfolded(line, start, j == 0) for j, start in enumerate(starts)]
            else:
                points = [deinterleaved(line + 2 * start, lanes) for start in starts]
            twiddles, bins = Tile(self.twiddles + 2 * lanes * block, lanes), dft(points)
            bins = [bins[0], *(bins[q] * twiddles[2 * lanes * q] for q in unrolled(1, lanes))]
            slots = rows.slots + 2 * first
            for part, vectors in enumerate(([z.real for z in bins], [z.imag for z in bins])):
                for i, column in enumerate(transpose(vectors)):
                    (tile.data + slots[2 * i]).store(part * lanes, column)
                    (ahead[part] + block * lanes).prefetch(i * lanes)

    @device
    def store(self, line: Pointer, rows: _Rows, tile: Tile, scale: Value, streaming: Value) -> None:
        lanes, m = self.lanes, self.m
        if not rows.is_half:
            for k in range(m):
                for half, floats in enumerate(interleaved(tile[rows.slots[2 * k]] * scale)):
                    line.stream((2 * k + half) * lanes, floats, streaming)
            return
        first = later = tile[rows.slots[0]]
        order = [0, *reversed(unrolled(lanes + 1, 2 * lanes))]
        for k in range(m // 2 + 1):
            earlier = tile[rows.slots[2 * (m - 1 - k)]]
            mirror = Complex(shuffle(later.real, earlier.real, order), shuffle(later.imag, earlier.imag, order))
            low, high = self._folded(tile[rows.slots[2 * k]], mirror, k * lanes)
            for data, z in (
                (line + 2 * k * lanes, low * scale),
                (self._mirror(line, k * lanes), backwards(high * scale)),
            ):
                for half, floats in enumerate(interleaved(z)):
                    data.store(half * lanes, floats)
            later = earlier
        even, odd = (part[0] * self.edge for part in (first.real, first.imag))
        for at, value in ((0, even + odd), (2 * lanes * m, even - odd)):
            line[at], line[at + 1] = value * scale, 0


@kernel
def fft_rows(
    source: _Rows,
    target: _Rows,
    split: _Split,
    stages: Stages,
    shape: Shape,
    lines: Value,
    share: Value,
    scale: Value,
    streaming: Value,
    floats: int,
) -> None:
    tile = Tile(local_array(scale.dtype, floats), split.lanes)
    for number in range(group_id() * share, minimum((group_id() + 1) * share, lines)):
        at = shape.coordinates(number)
        given, results = (rows.data + dot(at, rows.strides) for rows in (source, target))
        # Requests for memory are spread over both phases, since a burst of them would stall the core.
        following = given + source.strides[-1]
        ahead = following, where(streaming, following, results)
        split.load(given, source, tile, ahead)
        stages.run(tile, [Ahead(line + split.m * split.lanes, split.lanes) for line in ahead])
        split.store(results, target, tile, scale, streaming)


def lanes_for(runtime: Runtime, problem: FftProblem) -> int | None:
    """The lanes with which this kernel takes the problem, if it does."""
    n, native = problem.n, cpu_lanes(runtime, problem.dtype)
    lanes = native // 2 if native == 16 and n < native**2 else native
    sides = (problem.source, problem.reads), (problem.target, problem.writes)
    if not all(x.is_interleaved and x.step == 2 and x.spread == 1 and x.limit >= 2 * points for x, points in sides):
        return None
    if problem.whole or problem.real != problem.paired or max(problem.lines, native) * n <= _LEAST_POINTS:
        return None
    if lanes < 4 or n % lanes or not lanes**2 <= n <= _LONGEST_BYTES // (2 * problem.dtype.itemsize):
        return None
    fits = largest_prime(n) <= LARGEST_RADIX and points_needed(n // lanes) <= capacity(runtime, problem.dtype)
    return lanes if fits else None


def emit(plan: Builder, problem: FftProblem, lanes: int) -> None:
    runtime, tiling, (dtype, n, inverse) = plan.runtime, Tiling(problem), (problem.dtype, problem.n, problem.inverse)
    m = n // lanes
    recipe = Recipe(
        n=m, length=m, reads=m, writes=m, inverse=inverse, real=False, paired=False, lanes=lanes, dtype=dtype
    )
    source, target = (
        _Rows(side.real, side.strides, slots, fixed(problem.real and is_half, bool_))
        for side, slots, is_half in zip(
            map(tiling.side, (0, 1)), slots_of(plan, recipe), (inverse, not inverse), strict=True
        )
    )
    split = _Split(
        m=size(m),
        is_inverse=fixed(inverse, bool_),
        twiddles=on_device(plan, dtype, _block_twiddles, n, lanes, inverse),
        folds=on_device(plan, dtype, _fold_twiddles, n if problem.real else 1, inverse),
        edge=fixed(problem.edge * (1 if inverse else 2), dtype),
        lanes=lanes,
    )
    share = cpu_share(runtime, problem.lines, 2 * _LEAST_POINTS // n)
    plan.launch(
        fft_rows,
        ceil_div(problem.lines, share),
        1,
        problem.work,
        source=source,
        target=target,
        split=split,
        stages=Stages.of(plan, recipe, edge=1),
        shape=tiling.shape(tiling.across.size),
        lines=size(problem.lines),
        share=size(share),
        scale=fixed(problem.scale, dtype),
        streaming=fixed(problem.streams_from(*problem.target.strides), bool_),
        floats=2 * lanes * capacity(runtime, dtype),
    )
