"""`TileOps` for the forward pass of a few queries on a GPU. Every thread has all the rows of a tile, and one key."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import chain

from ruda.core.dtypes import DType
from ruda.dnn._attention.gpu import BLOCK_K, PITCH, QUAD, TEAM, Rows, StagingTileOps
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column, Tiling, column_of, masked_product
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    local_array,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.complex import is_finite
from ruda.kernels.dsl.intrinsics import leave_room_for, local_barrier, rolled
from ruda.kernels.skeletons.axes import Index, ceil_div, power_of_two_below, round_up

# A thread has this much of V in flight.
_BYTES_AT_ONCE = 64


def local_elements(tiling: Tiling, head_dim: int) -> int:
    """The size of the local memory that a work-group needs."""
    return tiling.block_n * PITCH + tiling.block_m * round_up(head_dim, BLOCK_K)


class GpuDecodingOps(StagingTileOps):
    """K is transposed through local memory. The threads `across` read a row of V, which stays in their registers.

    A score is summed in the order that `GpuTileOps` has, so the backward pass finds the same bits.
    """

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        assert self.block_n == tiling.threads
        assert self.block_m <= min(TEAM, self._teams)
        self.rows = [start_m + m for m in range(self.block_m)]
        self._deep = tiling.threads // tiling.across
        # Once K has been used, the tile and the partial results of `all_reduce` take its place.
        self._staged = self._tile = local_array(dtype, self.block_n * PITCH)
        self._partials = self._tile + self.block_m * self.block_n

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
        tile, width = self.zeros(), streamed.matrix.width
        for start_k in rolled(0, width, BLOCK_K):
            quads = self._fetch(streamed, start_k)
            local_barrier()
            self._stage(streamed.matrix, quads, self._staged)
            local_barrier()
            for k in rolled(0, BLOCK_K, QUAD, strictly=not self._unroll):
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
        local_barrier()
        for m, value in enumerate(column):
            self._tile[m * self.block_n + local_id()] = value
        local_barrier()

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
        local_barrier()
        return [combined(self._partials, range(m * TEAM, (m + 1) * TEAM, QUAD)) for m in range(self.block_m)]

    def is_leader(self) -> Value:
        return local_id() == 0

    def accumulator(self, head_dim: int) -> RegisterTile:
        """Each line of threads across sums its own keys."""
        parts = ceil_div(head_dim, self._across * QUAD)
        if self.block_n == 256 and self.block_m * parts * self.dtype.itemsize <= 16:
            # Each then has 128 registers. One loads while the other computes.
            leave_room_for(2)
        return RegisterTile(self.block_m, parts, self.dtype, QUAD)

    @device
    def accumulate(
        self, acc: RegisterTile, tile: RegisterTile, streamed: Rows, block: Block, alpha: Column | None = None
    ) -> None:
        self._share(column_of(tile))
        cells = [(m, part) for m in unrolled(self.block_m) for part in unrolled(acc.vectors)]
        for m, part in cells:
            acc[m, part] *= 1 if alpha is None else alpha[m]
        matrix = streamed.matrix
        ds = [(part * self._across + self._column) * QUAD for part in unrolled(acc.vectors)]
        is_inside = matrix.width % (self._across * QUAD) == 0
        # Many rows leave no registers for more than four vectors, once those are converted.
        itemsize = (matrix.data.dtype if self.block_m < TEAM else self.dtype).itemsize
        keys = power_of_two_below(_BYTES_AT_ONCE // (acc.vectors * QUAD * itemsize))
        for first in rolled(self._first_row * keys, self.block_n, self._deep * keys):
            rows = [minimum(block.start + first + i, block.end - 1) for i in unrolled(keys)]
            starts = [matrix.offsets.start(streamed.batch, row) for row in rows]
            fetched = [[self._read(matrix, start, d, is_inside) for d in ds] for start in starts]
            quads = [[self._converted(matrix, quad) for quad in row] for row in fetched]
            # A NaN or an infinity must not reach the rows that it is hidden from.
            if self.block_m > 1 and is_finite(
                reduce_lanes(functools.reduce(operator.add, chain(*quads)), operator.add)
            ):
                self._add_products(acc, first, quads, operator.mul)
            else:
                self._add_products(acc, first, quads, masked_product)

    def _add_products(
        self, acc: RegisterTile, first: Value, quads: list[list[Value]], multiply: Callable[[Value, Value], Value]
    ) -> None:
        """Add the terms of the keys from `first` on, whose parts of V are `quads`."""
        for m in range(self.block_m):
            weights = self._tile.load(m * self.block_n + first, len(quads), aligned=len(quads) > 1)
            for i, row in enumerate(quads):
                for part, quad in enumerate(row):
                    acc[m, part] += multiply(weights[i], quad)

    @device
    def store(self, acc: RegisterTile, factors: Column, target: Matrix, batch: Index) -> None:
        width = self._across * QUAD
        for part in unrolled(acc.vectors):
            local_barrier()
            for m, factor in enumerate(factors):
                self._staged.store((m * self.block_n + local_id()) * QUAD, acc[m, part] * factor, aligned=True)
            local_barrier()
            for slot in rolled(local_id(), self.block_m * width, self.block_n):
                row, d = divmod(slot, width)
                total = constant(0, self.dtype)
                for line in range(self._deep):
                    total += self._staged[row * self.block_n * QUAD + line * width + d]
                if (self.start_m + row < self.end_m) & (part * width + d < target.width):
                    target.row(batch, self.start_m + row)[part * width + d] = total
