"""`TileOps` for a CPU. A tile's rows lie across the lanes, so a softmax needs no step across a vector."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import DType, bool_, float32, int32
from ruda.dnn._attention.cpu_sums import Add, add_masked, add_outer, clear, column_runs
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import Block, Column, TileOps, Tiling
from ruda.dnn._floats import LEAST_EXPONENT, flushed_exp2
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    bitcast,
    constant,
    device,
    local_array,
    maximum,
    minimum,
    reduce_lanes,
    unrolled,
)
from ruda.kernels.dsl.complex import is_finite
from ruda.kernels.dsl.intrinsics import spill_registers
from ruda.kernels.skeletons.axes import Index, is_unit, lane_numbers, power_of_two_below, round_up, transpose
from ruda.kernels.skeletons.streams import LINE_BYTES

# Beside small gradients a weight is flushed sooner, but never above this power of two.
_LEAST_EXPONENT_CAP = -70
# With two vectors each, these fill 12 registers.
_TRANSPOSED_ROWS = 6
_UNROLL = 4
_MASK_LANES = 16
# The hardware's prefetcher does not follow rows that lie pages apart, as those of one head of a projection do.
_ROWS_AHEAD = 8


class Streamed(NamedTuple):
    """`row(n)` is row `n` of the block. `prefetch` has matrices to ask for, from an offset on."""

    matrix: Matrix
    row: Callable[[Index], Pointer]
    prefetch: Sequence[tuple[Matrix, Value]] = ()
    is_in_place: bool = False


class Panel(NamedTuple):
    """`block_m` rows of `width` elements or pairs in local memory, with their axes in the order of a tile's."""

    data: Pointer
    width: int


class CpuTileOps(TileOps):
    """One thread has the whole tile, in local memory. It reads only rows whose elements are adjacent."""

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        self._vectors, self._steps = self.block_m // self.lanes, tiling.steps
        self._step = tiling.columns
        self.rows = [start_m + v * self.lanes + lane_numbers(self.lanes) for v in range(self._vectors)]

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        return flushed_exp2(x) if rounding is None or x.dtype != float32 else flushed_exp2(x, _least_exponent(rounding))

    def last_column(self, start: Index, end: Value) -> Index:
        return minimum(start + self.block_n, end) - 1

    def _prefetch_next(self, matrix: Matrix, rows: Sequence[Pointer], d: Index) -> None:
        """Ask for element `d` of the rows that take the place of these in the next block of resident ones."""
        for row in rows:
            row.prefetch(d + self.to_next_rows * matrix.offsets.rows.strides[0])

    def _column(self, memory: Pointer, n: Index) -> Column:
        start = memory + n * self.block_m
        return [start.load(v * self.lanes, self.lanes, aligned=True) for v in range(self._vectors)]

    def _set_column(self, memory: Pointer, n: Index, column: Sequence[Value]) -> None:
        start = memory + n * self.block_m
        for v, value in enumerate(column):
            start.store(v * self.lanes, constant(value, memory.dtype, self.lanes), aligned=True)

    def _size(self, block: Block) -> Value:
        return minimum(block.end - block.start, self.block_n)

    @device
    def column_reader(self, matrix: Matrix, starts: Column, block: Block) -> Callable[[Index], Column]:
        """Long rows fall in one set of the cache, so they are read a vector at a time, and transposed."""
        gather, lanes = TileOps.column_reader(self, matrix, starts, block), self.lanes
        tile, size = local_array(self.dtype, self.block_n * self.block_m), self._size(block)
        whole = size // lanes * lanes * int(is_unit(matrix.stride))
        for v, start in enumerate(starts):
            rows = [matrix.data + (start[lane] + block.start) for lane in unrolled(lanes)]
            for n in range(0, whole, lanes):
                for i, value in enumerate(transpose([row.load(n, lanes).astype(self.dtype) for row in rows])):
                    tile.store((n + i) * self.block_m + v * lanes, value, aligned=True)
                for row in rows:
                    row.prefetch(n + self.block_n)
        for n in range(whole, size):
            self._set_column(tile, n, gather(block.start + n))
        return lambda column: self._column(tile, column - block.start)

    @device
    def is_all_true(self, mask: Matrix, starts: Column, block: Block) -> Value | bool:
        if not is_unit(mask.stride):
            return False
        size, found = self._size(block), constant(False, bool_)
        if size >= _MASK_LANES:
            every = constant(True, bool_, _MASK_LANES)
            for n in range(0, size, _MASK_LANES):
                column = mask.data + (block.start + minimum(n, size - _MASK_LANES))
                for start in starts:
                    for lane in unrolled(self.lanes):
                        every &= column.load(start[lane], _MASK_LANES)
            found = reduce_lanes(every, operator.and_)
        return found

    @device
    def load(self, matrix: Matrix, batch: Index) -> Panel:
        block_m, lanes, steps = self.block_m, self.lanes, self._steps
        width, whole = steps.covering(matrix.width), steps.within(matrix.width) // lanes * lanes
        panel = local_array(steps.dtype(self.dtype), width * block_m)
        for m in range(0, block_m, lanes):
            rows = [matrix.row(batch, self.clamp(self.start_m + m + lane)) for lane in unrolled(lanes)]
            for d in range(0, whole, lanes):
                for i, value in enumerate(transpose([steps.load(row, d * steps.k, lanes) for row in rows])):
                    (panel + (d * block_m + m)).store(i * block_m, value, aligned=True)
                self._prefetch_next(matrix, rows, d * steps.k)
            for d in range(whole, width):
                for lane, row in enumerate(rows):
                    panel[d * block_m + m + lane] = steps.factor(row.load, d, matrix.width)
        return Panel(panel, width)

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        if matrices[0].data.dtype != self.dtype:
            return lambda block: [self._stage(matrix, batch, block) for matrix in matrices]
        return lambda block: self._in_place(matrices, batch, block)

    def _pieces(self, width: int) -> list[tuple[int, int]]:
        """The starts and the lanes of vectors that cover a row. The last may overlap the one before."""
        lanes = min(self.lanes, power_of_two_below(width))
        return [(min(start, width - lanes), lanes) for start in range(0, width, lanes)]

    def _prefetch_row(self, matrix: Matrix, row: Pointer, ahead: int) -> None:
        for line in range(0, matrix.width, LINE_BYTES // row.dtype.itemsize):
            (row + ahead * matrix.offsets.rows.strides[0]).prefetch(line)

    @device
    def _stage(self, matrix: Matrix, batch: Index, block: Block) -> Streamed:
        """The block's halves in local memory, as floats or as pairs."""
        steps, width = self._steps, self._steps.covering(matrix.width)
        copy = local_array(steps.dtype(self.dtype), self.block_n * width)
        for n in range(self._size(block)):
            row = matrix.row(batch, block.start + n)
            for d, lanes in self._pieces(steps.within(matrix.width)):
                copy.store(n * width + d, steps.load(row, d * steps.k, lanes))
            if matrix.width % steps.k:
                copy[n * width + width - 1] = steps.factor(row.load, width - 1, matrix.width)
            self._prefetch_row(matrix, row, self.block_n)
        return Streamed(matrix, lambda n: copy + n * width)

    @device
    def _locate(self, matrix: Matrix, batch: Index, block: Block) -> Callable[[Index], Pointer]:
        """The rows of packed heads are not evenly spaced, so their offsets are found once, and kept in a table."""
        strides = matrix.offsets.rows.strides
        if len(strides) == 1:
            first = matrix.row(batch, block.start)
            return lambda n: first + n * strides[0]
        starts = local_array(self.end_m.dtype, self.block_n)
        for n in range(self._size(block)):
            starts[n] = matrix.offsets.start(batch, block.start + n)
        return lambda n: matrix.data + starts[n]

    def _in_place(self, matrices: Sequence[Matrix], batch: Index, block: Block) -> list[Streamed]:
        """The block, to be read where it lies."""
        streamed = [Streamed(matrix, self._locate(matrix, batch, block), is_in_place=True) for matrix in matrices]
        if self._vectors > 1:
            return streamed
        # With so few rows, memory sets the pace. Each product asks for what the next one reads.
        (first, second), next_start = streamed, block.start + self.block_n
        return [
            first._replace(prefetch=[(second.matrix, second.matrix.offsets.start(batch, block.start))]),
            second._replace(prefetch=[(first.matrix, first.matrix.offsets.start(batch, next_start))]),
        ]

    def _prefetch(self, streamed: Streamed, n: Index, d: Index) -> None:
        """Ask for as many elements as one trip of the product's loop reads, in the order of memory."""
        for matrix, start in streamed.prefetch:
            for ahead in range(0, self._step * _UNROLL, LINE_BYTES // self.dtype.itemsize):
                matrix.data.prefetch(start + n * matrix.offsets.rows.strides[0] + d + ahead)

    @device
    def _zeros(self, columns: int) -> Pointer:
        memory = local_array(self.dtype, columns * self.block_m)
        for offset in range(0, columns * self.block_m, self.lanes):
            memory.store(offset, constant(0, self.dtype, self.lanes), aligned=True)
        return memory

    def zeros(self) -> Pointer:
        return self._zeros(self.block_n)

    @device
    def dot(self, resident: Panel, streamed: Streamed, block: Block) -> Pointer:
        step, head_dim, size = self._step, resident.width, self._size(block)
        tile = local_array(self.dtype, round_up(self.block_n, step) * self.block_m)
        for n in range(0, size, step):
            rows = [streamed.row(minimum(n + i, size - 1)) for i in unrolled(step)]
            acc = RegisterTile(step, self._vectors, self.dtype, self.lanes)
            for row in rows if self._vectors > 1 and streamed.is_in_place else ():
                self._prefetch_row(streamed.matrix, row, _ROWS_AHEAD)
            for d in range(0, head_dim - _UNROLL + 1, _UNROLL):
                self._prefetch(streamed, n + d * step // head_dim, d * step % head_dim)
                here, columns = [row + d for row in rows], resident.data + d * self.block_m
                for i in unrolled(_UNROLL):
                    add_outer(acc, [row[i] for row in here], self._column(columns, i), self._steps.add)
            for d in unrolled(head_dim // _UNROLL * _UNROLL, head_dim):
                add_outer(acc, [row[d] for row in rows], self._column(resident.data, d), self._steps.add)
            for i in unrolled(step):
                self._set_column(tile + n * self.block_m, i, [acc[i, v] for v in unrolled(self._vectors)])
        return tile

    @device
    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Pointer) -> None:
        spill_registers()
        for n in range(self._size(block)):
            columns = visit(block.start + n, *[self._column(tile, n) for tile in tiles])
            for tile, column in zip(tiles, columns or (), strict=False):
                self._set_column(tile, n, column)

    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        return column

    def is_leader(self) -> bool:
        return True

    def accumulator(self, head_dim: int) -> Panel:
        return Panel(self._zeros(round_up(head_dim, self.lanes)), head_dim)

    @device
    def accumulate(
        self, acc: Panel, tile: Pointer, streamed: Streamed, block: Block, alpha: Column | None = None
    ) -> None:
        steps, size = self._steps, self._steps.covering(self._size(block))

        def add_columns(d: Index, count: int) -> None:
            product = RegisterTile(count, self._vectors, self.dtype, self.lanes)

            def add_row(n: Index, ahead: int = 0, add: Add = steps.add) -> None:
                row, weights = streamed.row(n + ahead) + d, self._column(tile + n * self.block_m, ahead)
                add_outer(product, [row[i] for i in unrolled(count)], weights, add)

            for n in range(0, size - _UNROLL + 1, _UNROLL):
                read = d * self.block_n + n * self._step
                self._prefetch(streamed, read // acc.width, read % acc.width)
                for ahead in unrolled(_UNROLL):
                    add_row(n, ahead)
            for n in range(size // _UNROLL * _UNROLL, size):
                add_row(n)
            # A NaN or an infinity among the elements has reached every lane, the masked ones too.
            if block.may_be_masked and not is_finite(
                sum([product[i, 0] for i in unrolled(1, count)], product[0, 0])[0]
            ):
                clear(product)
                for n in range(size):
                    add_row(n, 0, lambda total, element, p: add_masked(steps, total, p, element))
            columns = acc.data + d * self.block_m
            for i in unrolled(count):
                before = self._column(columns, i)
                after = [(old if alpha is None else old * alpha[v]) + product[i, v] for v, old in enumerate(before)]
                self._set_column(columns, i, after)

        for start, stop, columns in column_runs(acc.width, self._step):
            for first in range(start, stop, columns):
                add_columns(first, columns)

    @device
    def store(self, acc: Panel, factors: Column, target: Matrix, batch: Index) -> None:
        block_m, lanes = self.block_m, self.lanes
        scales = local_array(self.dtype, block_m)
        self._set_column(scales, 0, factors)
        for m in range(0, minimum(self.end_m - self.start_m, block_m), lanes):
            # Rows that do not exist hold what the last one does.
            rows = [target.row(batch, self.clamp(self.start_m + m + lane)) for lane in unrolled(lanes)]
            whole, scale = acc.width // lanes * lanes, scales.load(m, lanes, aligned=True)
            for d in range(0, whole, lanes):
                corner = acc.data + (d * block_m + m)
                square = [corner.load(i * block_m, lanes, aligned=True) * scale for i in unrolled(lanes)]
                for row, value in zip(rows, transpose(square), strict=True):
                    row.store(d, value)
                self._prefetch_next(target, rows, d)
            for d in range(whole, acc.width):
                for lane, row in enumerate(rows):
                    row[d] = acc.data[d * block_m + m + lane] * scale[lane]

    @device
    def load_row_major(self, matrix: Matrix, batch: Index) -> Panel:
        """The resident rows for `accumulate_transposed`: one after another, and padded with zeros to whole vectors."""
        width = round_up(matrix.width, self.lanes)
        panel = self._zeros(width)
        for m in range(minimum(self.end_m - self.start_m, self.block_m)):
            row = matrix.row(batch, self.start_m + m)
            for d in range(0, matrix.width - self.lanes + 1, self.lanes):
                panel.store(m * width + d, row.load(d, self.lanes), aligned=True)
            for d in range(matrix.width // self.lanes * self.lanes, matrix.width):
                panel[m * width + d] = row[d]
        return Panel(panel, width)

    @device
    def accumulate_transposed(
        self, acc: Callable[[Index], Pointer], tile: Pointer, resident: Panel, block: Block, scale: Value
    ) -> None:
        """Add `scale * tile.T @ resident` to the block's rows `acc(n)`, which are as wide as those of `resident`."""
        block_m, lanes, size = self._steps.within(self.block_m), self.lanes, self._size(block)

        def add_part(first_n: Index, d: Index, vectors: int) -> None:
            columns = [tile + minimum(first_n + i, size - 1) * block_m for i in unrolled(_TRANSPOSED_ROWS)]
            product = RegisterTile(_TRANSPOSED_ROWS, vectors, self.dtype, lanes)

            def add_rows(add: Add) -> None:
                for m in range(minimum(self.end_m - self.start_m, block_m)):
                    source = resident.data + (m * resident.width + d)
                    row = [source.load(v * lanes, lanes, aligned=True) for v in unrolled(vectors)]
                    add_outer(product, [column[m] for column in columns], row, add)

            add_rows(self._steps.add)
            if block.may_be_masked and not is_finite(
                reduce_lanes(product[0, 0] + product[0, vectors - 1], operator.add)
            ):
                clear(product)
                add_rows(functools.partial(add_masked, self._steps))
            for i in unrolled(_TRANSPOSED_ROWS):
                if first_n + i < size:
                    target = acc(block.start + first_n + i) + d
                    for v in unrolled(vectors):
                        target.store(v * lanes, target.load(v * lanes, lanes) + product[i, v] * scale)

        for first in range(0, size, _TRANSPOSED_ROWS):
            for start in range(0, resident.width - lanes, 2 * lanes):
                add_part(first, start, 2)
            if resident.width // lanes % 2:
                add_part(first, resident.width - lanes, 1)


def _least_exponent(rounding: Value) -> Value:
    """Gradients that are as large as the data, about 1, have a `rounding` error near 2^-18."""
    exponent = (bitcast(rounding, int32) >> 23 & 0xFF) - 127
    return minimum(maximum(LEAST_EXPONENT - 18 - exponent, LEAST_EXPONENT), _LEAST_EXPONENT_CAP).astype(float32)
