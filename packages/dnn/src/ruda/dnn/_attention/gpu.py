"""`TileOps` for any GPU. Eight or sixteen threads share some rows of a tile, which they keep in registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import DType, int32
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column, TileOps, Tiling, masked_product
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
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
from ruda.kernels.dsl.intrinsics import Raw, assume_nonnegative, by_shuffles, local_barrier, rolled
from ruda.kernels.dsl.teams import shuffled_total
from ruda.kernels.skeletons.axes import Index, ceil_div, fresh_local_id, is_unit

TEAM, QUAD = 8, 4
# Operands pass through local memory this much of `head_dim` at a time. Rows are padded, so that eight share no bank.
BLOCK_K = TEAM * QUAD
PITCH = BLOCK_K + QUAD


def local_elements(tiling: Tiling) -> int:
    """The size of the local memory that a work-group needs."""
    return tiling.block_m * (max(tiling.block_n, BLOCK_K) + QUAD) + tiling.block_n * PITCH


class Rows(NamedTuple):
    """`starts` has the offsets of the rows that this thread copies to local memory, from a `batch` of a `matrix`."""

    matrix: Matrix
    batch: Index
    starts: list[Value]


class StagingTileOps(TileOps):
    """Teams of threads read operands in any layout, `BLOCK_K` elements of a row at a time."""

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        self._aligned, self._unroll, self._teams = tiling.aligned, tiling.unroll, tiling.threads // TEAM
        self._across = tiling.across
        self._id = RegisterTile(1, 1, int32, fill=local_id())

    @property
    def _thread(self) -> Value:
        return local_id() if self._unroll else assume_nonnegative(self._id[0, 0])

    @property
    def _team(self) -> Value:
        return self._thread // TEAM

    @property
    def _member(self) -> Value:
        return self._thread % TEAM

    @property
    def _first_row(self) -> Value:
        return self._thread // self._across

    @property
    def _column(self) -> Value:
        return self._thread % self._across

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        def load_block(block: Block) -> list[Rows]:
            self._id[0, 0] = fresh_local_id(block.start, self.end_m)
            return [self._rows_from(matrix, batch, block.start, self.block_n, end) for matrix in matrices]

        return load_block

    def finish(self) -> None:
        self._id[0, 0] = local_id()

    def _rows_from(self, matrix: Matrix, batch: Index, first: Index, count: int, end: Value) -> Rows:
        rows = [minimum(first + self._team + n, end - 1) for n in range(0, count, self._teams)]
        return Rows(matrix, batch, [matrix.offsets.start(batch, row) for row in rows])

    def _is_raw(self, matrix: Matrix) -> bool:
        return self._aligned and is_unit(matrix.stride)

    def _read(self, matrix: Matrix, start: Value, k: Value, is_inside: bool) -> Value:
        """Four elements of a row from `k` on, for `_converted`. Unless it `is_inside`, those past the width are 0."""

        def read(element: Value, lanes: int) -> Value:
            offset = start + (element if is_inside else minimum(element, matrix.width - lanes)) * matrix.stride
            value = Raw(matrix.data.dtype, QUAD).load(matrix.data, offset) if lanes > 1 else matrix.data[offset]
            return value if is_inside else where(element < matrix.width, value, 0)

        return read(k, QUAD) if self._is_raw(matrix) else vector([read(k + i, 1) for i in range(QUAD)])

    def _converted(self, matrix: Matrix, quad: Value) -> Value:
        return Raw(matrix.data.dtype, QUAD).converted(quad) if self._is_raw(matrix) else quad

    def _fetch(self, rows: Rows, start_k: Index) -> list[Value]:
        """This thread's four of the `BLOCK_K` elements from `start_k` on, in each row, with zeros past the width."""
        k, is_inside = start_k + self._member * QUAD, rows.matrix.width % BLOCK_K == 0
        return [self._read(rows.matrix, start, k, is_inside) for start in rows.starts]

    def _stage(self, matrix: Matrix, quads: list[Value], target: Pointer) -> None:
        """Put what `_fetch` gave in local memory."""
        own = target + (self._team * PITCH + self._member * QUAD)
        for i, quad in enumerate(quads):
            own.store(i * self._teams * PITCH, self._converted(matrix, quad), aligned=True)

    def _inner_range(self, *bounds: int) -> Iterable[Value]:
        return rolled(*bounds, strictly=not self._unroll)


class GpuTileOps(StagingTileOps):
    """Both factors of each product pass through local memory. The threads `across` a tile share its rows."""

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        # Addresses are one that is this thread's own plus constants, or compilers would keep each in a register.
        self._row_steps = range(0, self.block_m, tiling.threads // self._across)
        self.rows = [start_m + self._first_row + m for m in self._row_steps]
        # The left factor of a product is a resident operand or a tile, and the right one is streamed.
        self._left = local_array(dtype, local_elements(tiling) - self.block_n * PITCH)
        self._right = local_array(dtype, self.block_n * PITCH)

    def load(self, matrix: Matrix, batch: Index) -> Rows:
        return self._rows_from(matrix, batch, self.start_m, self.block_m, self.end_m)

    def zeros(self) -> RegisterTile:
        return RegisterTile(len(self.rows), self.block_n // self._across, self.dtype)

    @device
    def dot(self, resident: Rows, streamed: Rows, block: Block) -> RegisterTile:
        tile = self.zeros()
        for start_k in self._inner_range(0, resident.matrix.width, BLOCK_K):
            left, right = self._fetch(resident, start_k), self._fetch(streamed, start_k)
            local_barrier()
            self._stage(resident.matrix, left, self._left)
            self._stage(streamed.matrix, right, self._right)
            local_barrier()
            for k in self._inner_range(0, BLOCK_K, QUAD):
                lefts, rights = self._left + (self._first_row * PITCH + k), self._right + (self._column * PITCH + k)
                rows = [lefts.load(m * PITCH, QUAD, aligned=True) for m in self._row_steps]
                for c in unrolled(tile.vectors):
                    b = rights.load(c * self._across * PITCH, QUAD, aligned=True)
                    for r, a in enumerate(rows):
                        tile[r, c] = tile[r, c] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]
        return tile

    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: RegisterTile) -> None:
        rows = range(len(self.rows))
        for c in range(tiles[0].vectors):
            n = block.start + c * self._across + self._column
            columns = visit(n, *([tile[r, c] for r in rows] for tile in tiles))
            for tile, column in zip(tiles, columns or (), strict=False):
                for r, value in enumerate(column):
                    tile[r, c] = value

    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        def shuffled(width: int) -> Column:
            return [shuffled_total(value, op, width) for value in column]

        return by_shuffles(
            self._across, column, shuffled, lambda: self._all_reduce_in_memory(op, column), narrowest=self._across
        )

    @device
    def _all_reduce_in_memory(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        local_barrier()
        for m, value in zip(self._row_steps, column, strict=True):
            (self._left + self._thread)[m * self._across] = value
        local_barrier()

        def combined(i: Index) -> Column:
            own = self._left + (self._first_row * self._across + i)
            return [reduce_lanes(own.load(m * self._across, QUAD, aligned=True), op) for m in self._row_steps]

        totals = combined(0)
        for i in self._inner_range(QUAD, self._across, QUAD):
            totals = list(map(op, totals, combined(i)))
        return totals

    @device
    def compute_now(self, sums: Column) -> None:
        """LLVM would add them after the next product, and hold their terms until then. A test needs them sooner."""
        if not self._unroll and functools.reduce(operator.add, sums) < 0:
            self._left[self._thread] = 0

    def is_leader(self) -> Value:
        return self._column == 0

    def accumulator(self, head_dim: int) -> RegisterTile:
        return RegisterTile(len(self.rows), ceil_div(head_dim, self._across * QUAD), self.dtype, QUAD)

    @device
    def accumulate(
        self, acc: RegisterTile, tile: RegisterTile, streamed: Rows, block: Block, alpha: Column | None = None
    ) -> None:
        """If several teams lie across, the block is staged in as many steps, each with a piece for every team.

        A thread stores its columns of the tile side by side, as vectors, so the streamed rows are taken in that order.
        """
        pieces, matrix, lanes = self._across // TEAM, streamed.matrix, min(tile.vectors, QUAD)
        count, pitch = self.block_n // pieces, self.block_n + QUAD
        own_rows = self._left + self._first_row * pitch

        def start_of(slot: Value) -> Value:
            group, within = divmod(assume_nonnegative(slot), lanes * self._across)
            n = (group * lanes + within % lanes) * self._across + within // lanes
            return matrix.offsets.start(streamed.batch, minimum(block.start + n, block.end - 1))

        local_barrier()
        for r, m in enumerate(self._row_steps):
            for c in unrolled(0, tile.vectors, lanes):
                columns = vector([tile[r, c + lane] for lane in unrolled(lanes)])
                (own_rows + self._column * lanes).store(m * pitch + c * self._across, columns, aligned=True)
            for part in unrolled(acc.vectors):
                acc[r, part] *= 1 if alpha is None else alpha[r]
        own = self._right + (self._column // TEAM * count * PITCH + self._member * QUAD)
        for part in unrolled(acc.vectors):
            starts_k = [k for k in unrolled(0, matrix.width, BLOCK_K) if k // BLOCK_K // pieces == part]
            for first in rolled(0, self.block_n, count):
                rows = streamed._replace(
                    starts=[start_of(first + self._team + n) for n in unrolled(0, count, self._teams)]
                )
                fetched = [self._fetch(rows, start_k) for start_k in starts_k]
                if part or pieces > 1:
                    local_barrier()
                for piece, quads in enumerate(fetched):
                    self._stage(matrix, quads, self._right + piece * count * PITCH)
                local_barrier()
                product = self._product(own_rows + first, own, count)
                for r in unrolled(acc.rows):
                    acc[r, part] += product[r, 0]

    @device
    def _product(self, tile: Pointer, staged: Pointer, count: int) -> RegisterTile:
        """This thread's rows of `count` columns of a tile, times four elements of each of as many staged rows."""
        product, pitch = RegisterTile(len(self.rows), 1, self.dtype, QUAD), self.block_n + QUAD
        for n in self._inner_range(0, count, QUAD):
            weights = [(tile + n).load(m * pitch, QUAD, aligned=True) for m in self._row_steps]
            for i in unrolled(QUAD):
                row = (staged + n * PITCH).load(i * PITCH, QUAD, aligned=True)
                for r, p in enumerate(weights):
                    product[r, 0] += p[i] * row
        # A NaN or an infinity among the elements has reached every row, the masked ones too.
        if not is_finite(reduce_lanes(product[0, 0], operator.add)):
            for r in unrolled(product.rows):
                product[r, 0] = 0
            for n in rolled(count):
                row = staged.load(n * PITCH, QUAD, aligned=True)
                for r, m in enumerate(self._row_steps):
                    product[r, 0] += masked_product((tile + n)[m * pitch], row)
        return product

    @device
    def store(self, acc: RegisterTile, factors: Column, target: Matrix, batch: Index) -> None:
        for r, m in enumerate(self.rows):
            row = target.row(batch, self.clamp(m))
            for part in unrolled(acc.vectors):
                d, quad = (part * self._across + self._column) * QUAD, acc[r, part] * factors[r]
                for lane in unrolled(1 if target.width % QUAD == 0 else QUAD):
                    if (m < self.end_m) & (d + lane < target.width):
                        row.store(d + lane, quad[lane] if target.width % QUAD else quad, aligned=True)
