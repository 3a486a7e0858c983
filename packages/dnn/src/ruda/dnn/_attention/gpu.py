"""`TileOps` for any GPU. A team of eight threads shares some rows of a tile, which it keeps in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import DType
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column, TileOps, Tiling, masked_product
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    barrier,
    constant,
    device,
    local_array,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.complex import is_finite
from ruda.kernels.dsl.intrinsics import by_shuffles
from ruda.kernels.dsl.teams import shuffled_total
from ruda.kernels.skeletons.axes import Index, ceil_div, is_unit

TEAM, QUAD = 8, 4
# Operands pass through local memory this much of `head_dim` at a time. Rows are padded, so that eight share no bank.
BLOCK_K = TEAM * QUAD
PITCH = BLOCK_K + QUAD


def local_elements(tiling: Tiling) -> int:
    """The size of the local memory that a work-group needs."""
    return tiling.block_m * (max(tiling.block_n, BLOCK_K) + QUAD) + tiling.block_n * PITCH


class Rows(NamedTuple):
    """`starts` has the offsets of the rows that this thread copies to local memory."""

    matrix: Matrix
    starts: list[Value]


class StagingTileOps(TileOps):
    """Teams of threads read operands in any layout, `BLOCK_K` elements of a row at a time."""

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        self._aligned, self._teams = tiling.aligned, tiling.threads // TEAM
        self._team, self._member = divmod(local_id(), TEAM)

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        def load_block(block: Block) -> list[Rows]:
            rows = [minimum(block.start + self._team + n, end - 1) for n in range(0, self.block_n, self._teams)]
            return [Rows(matrix, [matrix.offsets.start(batch, row) for row in rows]) for matrix in matrices]

        return load_block

    def _fetch(self, rows: Rows, start_k: Index) -> list[Value]:
        """This thread's four of the `BLOCK_K` elements from `start_k` on, in each row, with zeros past the width."""
        (matrix, starts), k = rows, start_k + self._member * QUAD
        lanes = QUAD if self._aligned and is_unit(matrix.stride) else 1

        def read(start: Value, element: Value) -> Value:
            if matrix.width % BLOCK_K == 0:
                return matrix.data.load(start + element * matrix.stride, lanes, aligned=lanes > 1)
            offset = start + minimum(element, matrix.width - lanes) * matrix.stride
            value = matrix.data.load(offset, lanes, aligned=lanes > 1)
            return where(element < matrix.width, value, 0)

        return [read(start, k) if lanes > 1 else vector([read(start, k + i) for i in range(QUAD)]) for start in starts]

    def _stage(self, quads: list[Value], target: Pointer) -> None:
        """Put what `_fetch` gave in local memory."""
        for i, quad in enumerate(quads):
            target.store((self._team + i * self._teams) * PITCH + self._member * QUAD, quad, aligned=True)


class GpuTileOps(StagingTileOps):
    """Both factors of each product pass through local memory."""

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        self._tile_rows = [self._team + m for m in range(0, self.block_m, self._teams)]
        self.rows = [start_m + m for m in self._tile_rows]
        # The left factor of a product is a resident operand or a tile, and the right one is streamed.
        self._left = local_array(dtype, local_elements(tiling) - self.block_n * PITCH)
        self._right = local_array(dtype, self.block_n * PITCH)

    def load(self, matrix: Matrix, batch: Index) -> Rows:
        return Rows(matrix, [matrix.offsets.start(batch, self.clamp(m)) for m in self.rows])

    def zeros(self) -> RegisterTile:
        return RegisterTile(len(self.rows), self.block_n // TEAM, self.dtype)

    @device
    def dot(self, resident: Rows, streamed: Rows, block: Block) -> RegisterTile:
        tile = self.zeros()
        for start_k in range(0, resident.matrix.width, BLOCK_K):
            left, right = self._fetch(resident, start_k), self._fetch(streamed, start_k)
            barrier()
            self._stage(left, self._left)
            self._stage(right, self._right)
            barrier()
            for quad in range(TEAM):
                rows = [self._left.load(m * PITCH + quad * QUAD, QUAD, aligned=True) for m in self._tile_rows]
                for c in unrolled(tile.vectors):
                    b = self._right.load((c * TEAM + self._member) * PITCH + quad * QUAD, QUAD, aligned=True)
                    for r, a in enumerate(rows):
                        tile[r, c] = tile[r, c] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]
        return tile

    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: RegisterTile) -> None:
        rows = range(len(self.rows))
        for c in range(tiles[0].vectors):
            columns = visit(block.start + c * TEAM + self._member, *([tile[r, c] for r in rows] for tile in tiles))
            for tile, column in zip(tiles, columns or (), strict=False):
                for r, value in enumerate(column):
                    tile[r, c] = value

    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        def shuffled(width: int) -> Column:
            return [shuffled_total(value, op, width) for value in column]

        return by_shuffles(TEAM, column, shuffled, lambda: self._all_reduce_in_memory(op, column))

    def _all_reduce_in_memory(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        barrier()
        for m, value in zip(self._tile_rows, column, strict=True):
            self._left[m * TEAM + self._member] = value
        barrier()
        halves = [[self._left.load(m * TEAM + i, QUAD, aligned=True) for i in (0, QUAD)] for m in self._tile_rows]
        return [op(op(quad[0], quad[1]), op(quad[2], quad[3])) for quad in (op(*pair) for pair in halves)]

    def is_leader(self) -> Value:
        return self._member == 0

    def accumulator(self, head_dim: int) -> RegisterTile:
        return RegisterTile(len(self.rows), ceil_div(head_dim, BLOCK_K), self.dtype, QUAD)

    @device
    def accumulate(
        self, acc: RegisterTile, tile: RegisterTile, streamed: Rows, block: Block, alpha: Column | None = None
    ) -> None:
        pitch = self.block_n + QUAD
        for part in unrolled(acc.vectors):
            quads = self._fetch(streamed, part * BLOCK_K)
            barrier()
            for r, m in enumerate(self._tile_rows if part == 0 else ()):
                for c in unrolled(tile.vectors):
                    self._left[m * pitch + c * TEAM + self._member] = tile[r, c]
            self._stage(quads, self._right)
            barrier()
            product = RegisterTile(acc.rows, 1, self.dtype, QUAD)
            for n in range(0, self.block_n, QUAD):
                weights = [self._left.load(m * pitch + n, QUAD, aligned=True) for m in self._tile_rows]
                for i in unrolled(QUAD):
                    row = self._right.load((n + i) * PITCH + self._member * QUAD, QUAD, aligned=True)
                    for r, p in enumerate(weights):
                        product[r, 0] += p[i] * row
            # A NaN or an infinity among the elements has reached every row, the masked ones too.
            if not is_finite(reduce_lanes(product[0, 0], operator.add)):
                for r in unrolled(acc.rows):
                    product[r, 0] = 0
                for n in range(self.block_n):
                    row = self._right.load(n * PITCH + self._member * QUAD, QUAD, aligned=True)
                    for r, m in enumerate(self._tile_rows):
                        product[r, 0] += masked_product(self._left[m * pitch + n], row)
            for r in unrolled(acc.rows):
                acc[r, part] = acc[r, part] * (constant(1, self.dtype) if alpha is None else alpha[r]) + product[r, 0]

    @device
    def store(self, acc: RegisterTile, factors: Column, target: Matrix, batch: Index) -> None:
        for r, m in enumerate(self.rows):
            row = target.row(batch, self.clamp(m))
            for part in unrolled(acc.vectors):
                d, quad = part * BLOCK_K + self._member * QUAD, acc[r, part] * factors[r]
                for lane in unrolled(1 if target.width % QUAD == 0 else QUAD):
                    if (m < self.end_m) & (d + lane < target.width):
                        row.store(d + lane, quad[lane] if target.width % QUAD else quad, aligned=True)
