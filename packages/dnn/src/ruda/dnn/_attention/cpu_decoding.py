"""`TileOps` for the forward pass of a few queries on a CPU. They would not fill a vector, so the keys lie across it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import DType
from ruda.dnn._attention.cpu import Panel
from ruda.dnn._attention.cpu_sums import Add, add_masked, add_outer, clear
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column, TileOps, Tiling
from ruda.dnn._floats import flushed_exp2
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    local_array,
    minimum,
    reduce_lanes,
    unrolled,
    vector,
)
from ruda.kernels.dsl.complex import is_finite
from ruda.kernels.skeletons.axes import Index, lane_numbers, transpose
from ruda.kernels.skeletons.pairs import SINGLE
from ruda.kernels.skeletons.streams import LINE_BYTES

# The vectors of sums that stay in registers, which is enough to hide the latency of an FMA.
_SUMS = 8


class _Streamed(NamedTuple):
    """A batch of a matrix. While it is read, the rows of `upcoming` that lie `distance` further on are asked for."""

    matrix: Matrix
    batch: Index
    upcoming: Matrix
    distance: int

    def prefetch(self, start: Index, done: Index, count: int) -> None:
        """`count` elements are being read, after `done` from row `start` on. Memory is fastest if asked in order."""
        for ahead in range(0, count, LINE_BYTES // self.matrix.data.dtype.itemsize):
            n, d = divmod(done + ahead, self.matrix.width)
            self.upcoming.row(self.batch, start + n + self.distance).prefetch(d)


class CpuDecodingOps(TileOps):
    """One thread has the whole tile in local memory, row by row. A column is a vector of neighbouring keys.

    A score is summed in the order that `CpuTileOps` has, so the backward pass finds the same bits.
    """

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling._replace(lanes=1), dtype, start_m, end_m)
        self._lanes, self._steps = tiling.lanes, tiling.steps
        self.rows = [start_m + m for m in range(self.block_m)]

    def per_row(self, fill: float) -> RegisterTile:
        return RegisterTile(self.block_m, 1, self.dtype, self._lanes, fill)

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        return flushed_exp2(x)

    def _size(self, block: Block) -> Value:
        return minimum(block.end - block.start, self.block_n)

    def _spans(self, width: int, most: int) -> list[tuple[int, int, int, int]]:
        """Cuts a row into loops, each with a start, a stop, and the vectors and lanes of a trip."""
        step, whole = most * self._lanes, width // self._lanes * self._lanes
        spans = (0, width // step * step, most, self._lanes), (width // step * step, whole, 1, self._lanes)
        return [span for span in (*spans, (whole, width, 1, 1)) if span[0] < span[1]]

    def column_reader(self, matrix: Matrix, starts: Column, block: Block) -> Callable[[Index], Column]:
        return lambda keys: [matrix.neighbours(start, minimum(keys, block.end - 1)) for start in starts]

    @device
    def load(self, matrix: Matrix, batch: Index) -> Panel:
        steps, width = self._steps, self._steps.covering(matrix.width)
        panel = local_array(steps.dtype(self.dtype), self.block_m * width)
        for m in range(self.block_m):
            row = matrix.row(batch, self.clamp(self.start_m + m))
            for start, stop, _, lanes in self._spans(steps.within(matrix.width), 1):
                for d in range(start, stop, lanes):
                    panel.store(m * width + d, steps.load(row, d * steps.k, lanes))
            if matrix.width % steps.k:
                panel[m * width + width - 1] = steps.factor(row.load, width - 1, matrix.width)
        return Panel(panel, width)

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        key, value = matrices
        return lambda _: [_Streamed(key, batch, value, 0), _Streamed(value, batch, key, self.block_n)]

    @device
    def zeros(self, width: int | None = None) -> Pointer:
        count = self.block_m * (width or self.block_n)
        memory = local_array(self.dtype, count + self._lanes)
        for offset in range(0, count, self._lanes):
            memory.store(offset, constant(0, self.dtype, self._lanes))
        return memory

    @device
    def dot(self, resident: Panel, streamed: _Streamed, block: Block) -> Pointer:
        tile, lanes, width = local_array(self.dtype, self.block_m * self.block_n), self._lanes, resident.width
        steps, full = self._steps, self._steps.within(streamed.matrix.width)
        whole = full // lanes * lanes
        for n in range(0, self._size(block), lanes):
            numbers = [minimum(block.start + n + lane, block.end - 1) for lane in unrolled(lanes)]
            keys, acc = [streamed.matrix.row(streamed.batch, number) for number in numbers], self.per_row(0)

            def add(d: Index, elements: Value, acc: RegisterTile = acc) -> None:
                add_outer(acc, [resident.data[m * width + d] for m in unrolled(self.block_m)], [elements], steps.add)

            def add_square(d: Index, first: int = 0, keys: list[Pointer] = keys, n: Index = n) -> None:
                square = transpose([steps.load(key, d * steps.k, lanes) for key in keys])
                for i in unrolled(first, lanes):
                    add(d + i, square[i])
                streamed.prefetch(block.start + n, (d + first) * steps.k * lanes, (lanes - first) * steps.k * lanes)

            def gather(d: Index, keys: list[Pointer] = keys) -> Value:
                return vector([key[d] for key in keys])

            for d in range(0, whole, lanes):
                add_square(d)
            if 0 < whole < full:
                add_square(full - lanes, whole + lanes - full)
            for d in range(full if whole else 0, width):
                add(d, steps.factor(gather, d, streamed.matrix.width))
            for m in unrolled(self.block_m):
                tile.store(m * self.block_n + n, acc[m, 0], aligned=True)
        return tile

    @device
    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Pointer) -> None:
        for n in range(0, self._size(block), self._lanes):
            slots = [m * self.block_n + n for m in unrolled(self.block_m)]
            before = [[tile.load(slot, self._lanes, aligned=True) for slot in slots] for tile in tiles]
            columns = visit(block.start + n + lane_numbers(self._lanes), *before)
            for tile, column in zip(tiles, columns or (), strict=False):
                for slot, value in zip(slots, column, strict=True):
                    tile.store(slot, value, aligned=True)

    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        return [reduce_lanes(value, op) for value in column]

    def is_leader(self) -> bool:
        return True

    def accumulator(self, head_dim: int) -> Panel:
        return Panel(self.zeros(head_dim), head_dim)

    @device
    def accumulate(
        self, acc: Panel, tile: Pointer, streamed: _Streamed, block: Block, alpha: Column | None = None
    ) -> None:
        def add_elements(d: Index, vectors: int, lanes: int) -> None:
            product = RegisterTile(self.block_m, vectors, self.dtype, lanes)

            def add_rows(add: Add) -> None:
                for n in range(self._size(block)):
                    row = streamed.matrix.row(streamed.batch, block.start + n) + d
                    weights = [tile[m * self.block_n + n] for m in unrolled(self.block_m)]
                    add_outer(product, weights, [row.load(v * lanes, lanes) for v in unrolled(vectors)], add)
                    streamed.prefetch(block.start, d * self.block_n + n * vectors * lanes, vectors * lanes)

            add_rows(SINGLE.add)
            # A NaN or an infinity among the elements has reached every row, the masked ones too.
            first_row = sum([product[0, v] for v in unrolled(1, vectors)], product[0, 0])
            if block.may_be_masked and not is_finite(reduce_lanes(first_row, operator.add)):
                clear(product)
                add_rows(functools.partial(add_masked, SINGLE))
            for m in unrolled(self.block_m):
                for v in unrolled(vectors):
                    slot = m * acc.width + d + v * lanes
                    acc.data.store(slot, acc.data.load(slot, lanes) * (alpha[m][0] if alpha else 1) + product[m, v])

        most = max(min(_SUMS // self.block_m, acc.width // self._lanes), 1)
        for start, stop, vectors, lanes in self._spans(acc.width, most):
            for first in range(start, stop, vectors * lanes):
                add_elements(first, vectors, lanes)

    @device
    def store(self, acc: Panel, factors: Column, target: Matrix, batch: Index) -> None:
        for m, factor in enumerate(factors):
            if self.rows[m] < self.end_m:
                row = target.row(batch, self.rows[m])
                for start, stop, _, lanes in self._spans(acc.width, 1):
                    for d in range(start, stop, lanes):
                        row.store(d, acc.data.load(m * acc.width + d, lanes) * factor)
