"""`TileOps` for the forward pass of a few queries on a GPU. Every thread has all the rows of a tile, and one key."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ruda.core.dtypes import DType
from ruda.dnn._attention.gpu import BLOCK_K, PITCH, QUAD, TEAM, Rows, StagingTileOps
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column, Tiling, column_of, is_masked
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
    where,
)
from ruda.kernels.skeletons.axes import Index, ceil_div, round_up


def local_elements(tiling: Tiling, head_dim: int) -> int:
    """The size of the local memory that a work-group needs."""
    return tiling.block_n * (PITCH + 1) + tiling.block_m * (tiling.block_n + round_up(head_dim, BLOCK_K))


class GpuDecodingOps(StagingTileOps):
    """Teams read whole rows of K and V. K is transposed through local memory, and V stays in the registers it came to.

    A score is summed in the order that `GpuTileOps` has, so the backward pass finds the same bits.
    """

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        assert self.block_n == tiling.threads
        assert self.block_m <= min(TEAM, self._teams)
        self.rows = [start_m + m for m in range(self.block_m)]
        self._staged = local_array(dtype, self.block_n * PITCH)
        self._tile = local_array(dtype, self.block_m * self.block_n)
        self._partials = local_array(dtype, self.block_n)

    @device
    def load(self, matrix: Matrix, batch: Index) -> Pointer:
        """They are `[element / QUAD][row][QUAD]` in local memory, with zeros past the width."""
        count = self.block_m * round_up(matrix.width, BLOCK_K)
        resident = local_array(self.dtype, count)
        for slot in range(local_id(), count, self.block_n):
            d, m = slot // (self.block_m * QUAD) * QUAD + slot % QUAD, slot // QUAD % self.block_m
            element = matrix.row(batch, self.clamp(self.start_m + m))[minimum(d, matrix.width - 1) * matrix.stride]
            resident[slot] = where(d < matrix.width, element, 0)
        return resident

    def zeros(self) -> RegisterTile:
        return self.per_row(0)

    @device
    def dot(self, resident: Pointer, streamed: Rows, block: Block) -> RegisterTile:
        tile, quads, width = self.zeros(), self._fetch(streamed, 0), streamed.matrix.width
        for start_k in range(0, width, BLOCK_K):
            barrier()
            self._stage(quads, self._staged)
            if start_k + BLOCK_K < width:
                quads = self._fetch(streamed, start_k + BLOCK_K)
            barrier()
            for k in range(0, BLOCK_K, QUAD):
                b = self._staged.load(local_id() * PITCH + k, QUAD, aligned=True)
                for m in unrolled(self.block_m):
                    a = resident.load((start_k + k) * self.block_m + m * QUAD, QUAD, aligned=True)
                    tile[m, 0] = tile[m, 0] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]
        return tile

    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: RegisterTile) -> None:
        columns = visit(block.start + local_id(), *map(column_of, tiles))
        for tile, column in zip(tiles, columns or (), strict=False):
            for m, value in enumerate(column):
                tile[m, 0] = value

    def _share(self, column: Column) -> None:
        """Put each thread's column in local memory."""
        barrier()
        for m, value in enumerate(column):
            self._tile[m * self.block_n + local_id()] = value
        barrier()

    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        """A team combines a row to eight values, which every thread then reads."""

        def combined(memory: Pointer, offsets: range) -> Value:
            total, *others = (memory.load(offset, QUAD, aligned=True) for offset in offsets)
            for other in others:
                total = op(total, other)
            return reduce_lanes(total, op)

        self._share(column)
        own = self._tile + (self._team % self.block_m * self.block_n + self._member * QUAD)
        self._partials[local_id()] = combined(own, range(0, self.block_n, BLOCK_K))
        barrier()
        return [combined(self._partials, range(m * TEAM, (m + 1) * TEAM, QUAD)) for m in range(self.block_m)]

    def is_leader(self) -> Value:
        return local_id() == 0

    def accumulator(self, head_dim: int) -> RegisterTile:
        """Each team sums its own keys."""
        return RegisterTile(self.block_m, ceil_div(head_dim, BLOCK_K), self.dtype, QUAD)

    def accumulate(
        self, acc: RegisterTile, tile: RegisterTile, streamed: Rows, block: Block, alpha: Column | None = None
    ) -> None:
        self._share(column_of(tile))
        cells = [(m, part) for m in range(self.block_m) for part in range(acc.vectors)]
        for m, part in cells:
            acc[m, part] *= 1 if alpha is None else alpha[m]
        for i, start in enumerate(streamed.starts):
            quads = [self._fetch(streamed._replace(starts=[start]), part * BLOCK_K)[0] for part in range(acc.vectors)]
            weights = [self._tile[m * self.block_n + self._team + i * self._teams] for m in range(self.block_m)]
            for m, part in cells:
                acc[m, part] = where(is_masked(weights[m]), acc[m, part], acc[m, part] + weights[m] * quads[part])

    @device
    def store(self, acc: RegisterTile, factors: Column, target: Matrix, batch: Index) -> None:
        for part in unrolled(acc.vectors):
            barrier()
            for m, factor in enumerate(factors):
                self._staged.store((m * self.block_n + local_id()) * QUAD, acc[m, part] * factor, aligned=True)
            barrier()
            for slot in range(local_id(), self.block_m * BLOCK_K, self.block_n):
                row, k = divmod(slot, BLOCK_K)
                total = constant(0, self.dtype)
                for team in range(self._teams):
                    total += self._staged[row * self.block_n * QUAD + team * BLOCK_K + k]
                if (self.start_m + row < self.end_m) & (part * BLOCK_K + k < target.width):
                    target.row(batch, self.start_m + row)[part * BLOCK_K + k] = total
