"""`TileOps` for a CPU that multiplies bfloat16s in pairs. As on tensor cores, P and dS are rounded to that type."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import uint32
from ruda.dnn._attention.cpu import CpuTileOps, Panel, Streamed
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column
from ruda.kernels.dsl import Pointer, Value, device, local_array, minimum, unrolled, where
from ruda.kernels.skeletons.axes import Index, lane_numbers
from ruda.kernels.skeletons.pairs import PAIRS, paired, rounded_pair


class _Source(NamedTuple):
    """A batch of a matrix. Each product stages a block of it, with the pairs along the axis that it sums over."""

    matrix: Matrix
    batch: Index


class CpuPairOps(CpuTileOps):
    """Each product puts its factors in pairs, and leaves the rest to that of `CpuTileOps`."""

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        return lambda _: [_Source(matrix, batch) for matrix in matrices]

    def dot(self, resident: Panel, streamed: Any, block: Block) -> Pointer:
        return super().dot(resident, self._stage(streamed.matrix, streamed.batch, block), block)

    def accumulate(self, acc: Panel, tile: Pointer, streamed: Any, block: Block, alpha: Column | None = None) -> None:
        super().accumulate(acc, self._paired_columns(tile, block), self._interleave(streamed, block), block, alpha)

    @device
    def _interleave(self, source: _Source, block: Block) -> Streamed:
        """A row of pairs for each two rows of the block."""
        (matrix, batch), size = source, self._size(block)
        copy = local_array(uint32, self.block_n // 2 * matrix.width)
        for i in range(PAIRS.covering(size)):
            first, second = [matrix.row(batch, block.start + n) for n in (2 * i, minimum(2 * i + 1, size - 1))]
            for d, lanes in self._pieces(matrix.width):
                pairs = paired(first.load(d, lanes), where(2 * i + 1 < size, second.load(d, lanes), 0))
                copy.store(i * matrix.width + d, pairs)
            for row in (first, second):
                self._prefetch_row(matrix, row, self.block_n)
        return Streamed(matrix, lambda n: copy + n * matrix.width)

    @device
    def _paired_columns(self, tile: Pointer, block: Block) -> Pointer:
        pairs, size = local_array(uint32, self.block_n // 2 * self.block_m), self._size(block)
        for i in range(PAIRS.within(size)):
            self._set_column(
                pairs, i, list(map(rounded_pair, self._column(tile, 2 * i), self._column(tile, 2 * i + 1)))
            )
        if size % 2 == 1:
            self._set_column(pairs, size // 2, [rounded_pair(x, x) & 0xFFFF for x in self._column(tile, size - 1)])
        return pairs

    @device
    def load_row_major(self, matrix: Matrix, batch: Index) -> Panel:
        """Each row of the first half is paired with its like in the second, which keeps a tile's in their lanes."""
        rows, width = CpuTileOps.load_row_major(self, matrix, batch)
        count = self.block_m // 2 * width
        pairs = local_array(uint32, count)
        for at in range(0, count, self.lanes):
            pairs.store(at, paired(rows.load(at, self.lanes), rows.load(count + at, self.lanes)))
        return Panel(pairs, width)

    @device
    def accumulate_transposed(
        self, acc: Callable[[Index], Pointer], tile: Pointer, resident: Panel, block: Block, scale: Value
    ) -> None:
        half = self.block_m // 2
        pairs, lanes = local_array(uint32, self.block_n * half), math.gcd(half, self.lanes)
        for n in range(self._size(block)):
            for m in unrolled(0, half, lanes):
                first, second = [tile.load(n * self.block_m + at, lanes) for at in (m, half + m)]
                exists = self.start_m + (half + m) + lane_numbers(lanes) < self.end_m
                pairs.store(n * half + m, rounded_pair(first, where(exists, second, 0)))
        CpuTileOps.accumulate_transposed(self, acc, pairs, resident, block, scale)
