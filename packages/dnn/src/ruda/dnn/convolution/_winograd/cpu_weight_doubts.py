"""On a CPU: keeps the weight gradients that reach their limits (see `bounds`), and computes the others directly.

Here a floor is the sum of |x·grad| over some of a tap's positions. Runs of them are added until it suffices.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from ruda.core.dtypes import bool_
from ruda.dnn.convolution._images import is_within
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.tiles import Tiles
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    maximum,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import size
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.map import unchanged
from ruda.kernels.skeletons.summation import compensated_add

_LONGEST_RUN = 32
_GOLDEN_SECTION = 0.382


@dataclass(frozen=True)
class Runs:
    """The gradient's rows, cut into `count` runs of up to `length`. Steps of `stride` visit all, far apart at first."""

    grid: Shape
    count: Value
    length: Value
    stride: Value
    # The most that a floor may take and still count in full.
    in_floor: Value

    @staticmethod
    def of(samples: int, height: int, width: int) -> Runs:
        grid = samples, height, ceil_div(width, _LONGEST_RUN)
        count = math.prod(grid)
        stride = next(n for n in range(int(count * _GOLDEN_SECTION), count + 1) if math.gcd(n, count) == 1)
        return Runs(
            Shape.of(grid), size(count), size(ceil_div(width, grid[-1])), size(stride), size(bounds.floor_terms(count))
        )


@dataclass(frozen=True)
class Windows:
    """Those of one register tile of filters, from the channel `output` of the gradient and `input` of the source."""

    tiles: Tiles
    runs: Runs
    tile: Tile
    output: Index
    input: Index

    def _cells(self) -> list[tuple[int, int, int]]:
        tile = self.tile
        return [(r, v, r * tile.width + v * tile.lanes) for r in range(tile.rows) for v in range(tile.vectors)]

    @device
    def _add_run(self, sums: RegisterTile, run: Index, tap: Index, factor: Callable[[Value], Value]) -> None:
        """Add the products of `factor(x)` and `factor(grad)`. Those with the padding are left out."""
        tile, dtype = self.tile, sums[0, 0].dtype
        source, grad, (down, across) = self.tiles.source, self.tiles.result.out, self.tiles.axes
        (sample, y, part), (i, j) = self.runs.grid.coordinates(run), divmod(tap, across.transform.taps)
        row, shift = y + i * down.dilation.size - down.before, j * across.dilation.size - across.before
        last = minimum(minimum((part + 1) * self.runs.length, across.outputs), across.inputs - shift)
        for x in range(maximum(part * self.runs.length, -shift), where(is_within(row, down.inputs), last, 0)):
            pixel = source.data + source.at([sample, self.input, row, x + shift])
            inputs = [factor(pixel.load(v * tile.lanes, tile.lanes).astype(dtype)) for v in unrolled(tile.vectors)]
            grads = grad.data + grad.at([sample, self.output, y, x])
            for r in unrolled(tile.rows):
                scale = factor(constant(grads[r].astype(dtype), dtype, tile.lanes))
                for v, value in enumerate(inputs):
                    sums[r, v] += scale * value

    @device
    def _reach(self, tap: Index, values: Pointer, limits: Pointer) -> Value:
        """Whether each of a tap's windows is known to reach its limit."""
        tile, runs = self.tile, self.runs
        # Each is a lower bound less its limit.
        margins = RegisterTile(tile.rows, tile.vectors, values.dtype, tile.lanes)
        for r, v, at in self._cells():
            limit = limits.load(at, tile.lanes)
            margins[r, v] = where(bounds.reaches(bounds.own_floor(values.load(at, tile.lanes)), limit), 0, -limit)
        is_met, taken, run = constant(False, bool_), constant(0, runs.count.dtype), runs.count // 2
        while ~is_met & (taken < runs.count):
            if taken == runs.in_floor:
                for r, v, at in self._cells():
                    limit = limits.load(at, tile.lanes)
                    margins[r, v] += where(margins[r, v] >= 0, 0, limit - bounds.tight_limit(limit))
            self._add_run(margins, run, tap, abs)
            are_met = functools.reduce(operator.and_, [margins[r, v] >= 0 for r, v, _ in self._cells()])
            is_met, taken, run = reduce_lanes(are_met, operator.and_), taken + 1, run + runs.stride
            run = where(run < runs.count, run, run - runs.count)
        return is_met

    @device
    def _compute_directly(self, tap: Index, values: Pointer) -> None:
        tile = self.tile
        totals, lost = (RegisterTile(tile.rows, tile.vectors, values.dtype, tile.lanes) for _ in unrolled(2))
        for run in range(self.runs.count):
            sums = RegisterTile(tile.rows, tile.vectors, values.dtype, tile.lanes)
            self._add_run(sums, run, tap, unchanged)
            for r, v, _ in self._cells():
                totals[r, v], lost[r, v] = compensated_add(totals[r, v], lost[r, v], sums[r, v])
        for r, v, at in self._cells():
            values.store(at, totals[r, v])

    @device
    def mend(self, taps: Pointer) -> None:
        """`taps` is `[tap][filter][channel]`, with the limits after the last tap."""
        cells = self.tile.rows * self.tile.width
        for tap in range(self.tiles.taps):
            if not self._reach(tap, taps + tap * cells, taps + self.tiles.taps * cells):
                self._compute_directly(tap, taps + tap * cells)
