"""`TileOps` for tensor cores: `mma.sync` on halves, with P kept in registers between the two products."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ruda.core.dtypes import DType, float32, int32, uint8, uint32
from ruda.dnn._attention.problem import Matrix
from ruda.dnn._attention.tile_ops import MASKED, Block, Column, TileOps, Tiling, column_of, masked_product
from ruda.dnn._floats import fraction_bits
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    group_reduce,
    local_array,
    local_id,
    maximum,
    minimum,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.intrinsics import WARP, call, recast, shuffle_xor
from ruda.kernels.dsl.ptx import Address, Register, instruction, shared_address
from ruda.kernels.skeletons.axes import Index, ceil_div
from ruda.kernels.skeletons.gemm.tensor import fragments
from ruda.kernels.skeletons.gemm.tensor.fragments import LINES
from ruda.kernels.skeletons.gemm.tensor.k_tile import CHUNK_BYTES, ROW_BYTES, KTile

# A matrix lies in shared memory as swizzled k-tiles of 64 elements of each row. P @ V reads them transposed.
_K_TILE, _TRANSPOSED = KTile(1, 2, False, True), KTile(1, 2, True, True)
_MMA = LINES

# Accumulator fragments of 16 by 16, `[down][across]`, each of which is 8 registers of a thread.
Fragments: TypeAlias = list[list[list[Register]]]


def shared_bytes(rows: int, head_dim: int) -> int:
    """The shared memory that so many rows of an operand take."""
    return rows * ceil_div(head_dim, _K_TILE.width) * ROW_BYTES


class _Shared(NamedTuple):
    """Rows of an operand in shared memory."""

    memory: Pointer
    rows: int
    width: int

    def k_tile(self, k: int) -> Pointer:
        """The one that holds element `k` of each row."""
        return self.memory + k // _K_TILE.width * self.rows * ROW_BYTES


def _registers(tile: Fragments, n: int, second: int) -> list[Register]:
    """For each of a thread's rows, the first or `second` of its two elements among the 8 columns from `n` on."""
    return [row[n // _MMA][4 * (n // 8 % 2) + 2 * below + second] for row in tile for below in range(2)]


class MmaTileOps(TileOps):
    """A warp has 16 or 32 rows, and four threads share each. It reads only rows made of aligned chunks of 16 bytes."""

    pipelined = True

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        super().__init__(tiling, dtype, start_m, end_m)
        assert tiling.half is not None
        warp, self._lane = divmod(local_id(), WARP)
        self._half, self._threads, self._warp_m = tiling.half, tiling.threads, self.block_m * WARP // tiling.threads
        self._warp_start = warp * self._warp_m
        self.rows = [start_m + self._warp_start + self._lane // 4 + m for m in range(0, self._warp_m, 8)]

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        result = Register(float32)
        instruction("ex2.approx.ftz.f32", result, x)
        return result.value

    def maximum(self, a: Value, b: Value) -> Value:
        return call("fmax", a, b)

    def _start_copy(self, matrix: Matrix, batch: Index, block: Block, target: _Shared) -> None:
        """Begin to copy a block to shared memory, with `cp.async`. Zeros fill the last k-tile of each row."""
        row, k, step = local_id() // 8, local_id() % 8 * _K_TILE.chunk, self._threads // 8
        origin = matrix.offsets.batch.offset(batch) + k
        for below in range(0, target.rows, step):
            clamped = minimum(block.start + row + below, block.end - 1)
            source = matrix.data + (origin + matrix.offsets.rows.offset(clamped))
            for start_k in range(0, matrix.width, _K_TILE.width):
                left, size = matrix.width - start_k, constant(CHUNK_BYTES, int32)
                if left < _K_TILE.width:
                    size = maximum(minimum(left - k, _K_TILE.chunk), 0) * _K_TILE.itemsize
                address = shared_address(target.k_tile(start_k)) + _K_TILE.moved(_K_TILE.at(row, k), below, 0)
                fragments.start_copy(Address(address), source + start_k, size)

    def load(self, matrix: Matrix, batch: Index) -> _Shared:
        resident = _Shared(local_array(uint8, shared_bytes(self.block_m, matrix.width)), self.block_m, matrix.width)
        self._start_copy(matrix, batch, Block(self.start_m, self.end_m), resident)
        return resident

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        """There are two stages: the next block is copied while this one is used."""
        block_n = self.block_n
        sizes = [shared_bytes(block_n, matrix.width) for matrix in matrices]
        memories = [local_array(uint8, 2 * size) for size in sizes]

        def stage(start: Index) -> list[_Shared]:
            turn, each = (start - begin) // block_n % 2, zip(matrices, memories, sizes, strict=True)
            return [_Shared(memory + turn * size, block_n, matrix.width) for matrix, memory, size in each]

        def load_block(block: Block) -> list[_Shared]:
            self.finish()
            self._prefetch(matrices, batch, Block(block.start + block_n, end), stage(block.start + block_n))
            return stage(block.start)

        self._prefetch(matrices, batch, Block(begin, end), stage(begin))
        return load_block

    @device
    def _prefetch(self, matrices: Sequence[Matrix], batch: Index, block: Block, targets: list[_Shared]) -> None:
        if block.start < block.end:
            for matrix, target in zip(matrices, targets, strict=True):
                self._start_copy(matrix, batch, block, target)

    def finish(self) -> None:
        instruction("cp.async.commit_group")
        instruction("cp.async.wait_group", 0)
        barrier()

    def accumulator(self, head_dim: int) -> Fragments:
        return [[fragments.zero_block() for _ in range(0, head_dim, _MMA)] for _ in range(0, self._warp_m, _MMA)]

    def zeros(self) -> Fragments:
        return self.accumulator(self.block_n)

    def dot(self, resident: _Shared, streamed: _Shared, block: Block) -> Fragments:
        tile, lane = self.zeros(), self._lane
        for d in range(0, resident.width, _MMA):
            k = d % _K_TILE.width
            lefts = [
                fragments.load(_K_TILE, resident.k_tile(d), 0, lane, self._warp_start, m, k)
                for m in range(0, self._warp_m, _MMA)
            ]
            for across in range(len(tile[0])):
                right = fragments.load(_K_TILE, streamed.k_tile(d), 1, lane, 0, across * _MMA, k)
                for left, row in zip(lefts, tile, strict=True):
                    fragments.multiply(row[across], left, right, self._half)
        return tile

    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Fragments) -> None:
        for n in range(0, self.block_n, 8):
            for second in range(2):
                registers = [_registers(tile, n, second) for tile in tiles]
                index = block.start + self._lane % 4 * 2 + (n + second)
                columns = visit(index, *([register.value for register in each] for each in registers))
                for each, column in zip(registers, columns or (), strict=False):
                    for register, value in zip(each, column, strict=True):
                        register.assign(value)

    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        for mask in (1, 2):
            column = [op(x, shuffle_xor(x, mask)) for x in column]
        return column

    def is_leader(self) -> Value:
        return self._lane % 4 == 0

    @device
    def accumulate(
        self, acc: Fragments, tile: Fragments, streamed: _Shared, block: Block, alpha: Column | None = None
    ) -> None:
        for down, row in enumerate(acc if alpha else ()):
            for fragment in row:
                for i, register in enumerate(fragment):
                    register.assign(register.value * (alpha or [])[2 * down + i // 2 % 2])
        if block.may_be_masked and self._has_nonfinite(streamed):
            self._multiply_masked(acc, tile, streamed, minimum(block.end - block.start, streamed.rows))
        else:
            self._multiply(acc, tile, streamed)

    @device
    def _has_nonfinite(self, streamed: _Shared) -> Value:
        """Adding 1 to an exponent of all ones carries into the sign. A word holds two halves."""
        one = 0x10001 << fraction_bits(self._half)
        words, carries = recast(streamed.memory, uint32), constant(0, uint32, 2)
        for offset in range(2 * local_id(), shared_bytes(streamed.rows, streamed.width) // 4, 2 * self._threads):
            carries |= (words.load(offset, 2, aligned=True) & 0x7FFF7FFF) + one
        return group_reduce(carries, operator.or_) & 0x80008000 != 0

    @device
    def _multiply_masked(self, acc: Fragments, tile: Fragments, streamed: _Shared, rows: Value) -> None:
        """`_multiply`, a streamed row at a time. `mma` would make NaN of a masked row's NaNs and infinities."""
        for n in range(rows):
            weights = self._column(tile, n)
            for d in unrolled(0, streamed.width, 8):
                offset = _K_TILE.at(n, self._lane % 4 * 2 + d % _K_TILE.width)
                pair = recast(streamed.k_tile(d) + offset, self._half).load(0, 2, aligned=True)
                for second in (0, 1):
                    for register, p in zip(_registers(acc, d, second), weights, strict=True):
                        register.assign(register.value + masked_product(p, pair[second]))

    def _column(self, tile: Fragments, n: Index) -> Column:
        """Column `n`, which one thread of each four holds. The others add -0, which keeps even a zero's sign."""
        found = self.per_row(MASKED)

        def pick(index: Value, column: Column) -> None:
            for r, value in enumerate(column):
                found[r, 0] = where(index == n, value, found[r, 0])

        self.map_columns(pick, Block(0, self.end_m), tile)
        return self.all_reduce(operator.add, column_of(found))

    def _multiply(self, acc: Fragments, tile: Fragments, streamed: _Shared) -> None:
        """`acc += tile @ streamed`, with the tile rounded to halves."""
        for k in range(len(tile[0])):
            lefts = [fragments.as_left(row[k], self._half) for row in tile]
            for across in range(len(acc[0])):
                d = across * _MMA
                right = fragments.load(_TRANSPOSED, streamed.k_tile(d), 1, self._lane, 0, d % _K_TILE.width, k * _MMA)
                for left, row in zip(lefts, acc, strict=True):
                    fragments.multiply(row[across], left, right, self._half)

    @device
    def store(self, acc: Fragments, factors: Column, target: Matrix, batch: Index) -> None:
        for r, m in enumerate(self.rows):
            if m < self.end_m:
                row = target.row(batch, m)
                for d in tuple(range(0, target.width, 8)):
                    element = self._lane % 4 * 2 + d
                    pair = [_registers(acc, d, second)[r].value * factors[r] for second in (0, 1)]
                    for second, value in enumerate(pair if target.width % 2 else [vector(pair)]):
                        if d + 8 <= target.width or element + second < target.width:
                            row.store(element + second, value, aligned=True)
