"""The engine for tensor cores: `mma.sync` on halves, with the weights kept in registers between the two products."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ruda.core.dtypes import DType, float32, int32, uint8, uint32
from ruda.dnn._attention.engine import HIDDEN, Block, Column, Engine, Shape, visible_product
from ruda.dnn._attention.problem import Matrix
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
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl.intrinsics import WARP, call, recast
from ruda.kernels.dsl.ptx import Address, Register, instruction, shared_address
from ruda.kernels.skeletons.axes import Index, ceil_div, round_up
from ruda.kernels.skeletons.gemm.tensor import fragments
from ruda.kernels.skeletons.gemm.tensor.fragments import LINES
from ruda.kernels.skeletons.gemm.tensor.slab import CHUNK_BYTES, ROW_BYTES, Slab

# A matrix lies in shared memory as slabs of 64 elements of each line. The second product reads them transposed.
_SLAB, _TRANSPOSED = Slab(1, 2, False, True), Slab(1, 2, True, True)

# `[down][across]` blocks of 16 by 16, of which a thread has 8 registers.
Blocks: TypeAlias = list[list[list[Register]]]


def shared_bytes(lines: int, width: int) -> int:
    return lines * ceil_div(width, _SLAB.width) * ROW_BYTES


class _Staged(NamedTuple):
    memory: Pointer
    lines: int
    width: int

    def slab(self, element: int) -> Pointer:
        return self.memory + element // _SLAB.width * self.lines * ROW_BYTES


def _cells(blocks: Blocks, across: int, pair: int, second: int) -> list[Register]:
    """One column's register for each of a thread's lines."""
    return [row[across][4 * pair + 2 * below + second] for row in blocks for below in range(2)]


class Warps(Engine):
    """It reads only lines that are made of aligned chunks. Its detail is their type. Four threads share a line."""

    def __init__(self, shape: Shape, dtype: DType, first: Value, count: Value) -> None:
        super().__init__(shape, dtype, first, count)
        warp, self._lane = divmod(local_id(), WARP)
        self._half, self._high = shape.detail, shape.owned * WARP // shape.items // LINES
        self._top = warp * (self._high * LINES)
        self.lines = [first + self._top + self._lane // 4 + at for at in range(0, self._high * LINES, 8)]

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        result = Register(float32)
        instruction("ex2.approx.ftz.f32", result, x)
        return result.value

    def larger(self, a: Value, b: Value) -> Value:
        return call("fmax", a, b)

    def _copy(self, matrix: Matrix, batch: Index, block: Block, target: _Staged) -> None:
        """Zeros fill the last fragment of each line."""
        line, element, step = local_id() // 8, local_id() % 8 * _SLAB.chunk, self.shape.items // 8
        origin = matrix.at.batch.offset(batch) + element
        for below in range(0, target.lines, step):
            source = matrix.data + (origin + matrix.at.lines.offset(minimum(block.first + line + below, block.end - 1)))
            for start in range(0, matrix.width, _SLAB.width):
                left, size = matrix.width - start, constant(CHUNK_BYTES, int32)
                if left < _SLAB.width:
                    size = maximum(minimum(left - element, _SLAB.chunk), 0) * _SLAB.itemsize
                address = shared_address(target.slab(start)) + _SLAB.moved(_SLAB.at(line, element), below, 0)
                fragments.start_copy(Address(address), source + start, size)

    def hold(self, matrix: Matrix, batch: Index) -> _Staged:
        held = _Staged(local_array(uint8, shared_bytes(self.shape.owned, matrix.width)), self.shape.owned, matrix.width)
        self._copy(matrix, batch, Block(self.first, self.count), held)
        return held

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        lines = self.shape.block
        sizes = [shared_bytes(lines, matrix.width) for matrix in matrices]
        memories = [local_array(uint8, 2 * size) for size in sizes]

        def stage(first: Index) -> list[_Staged]:
            turn, each = (first - begin) // lines % 2, zip(matrices, memories, sizes, strict=True)
            return [_Staged(memory + turn * size, lines, matrix.width) for matrix, memory, size in each]

        def take(block: Block) -> list[_Staged]:
            self.settle()
            self._prefetch(matrices, batch, Block(block.first + lines, end), stage(block.first + lines))
            return stage(block.first)

        self._prefetch(matrices, batch, Block(begin, end), stage(begin))
        return take

    @device
    def _prefetch(self, matrices: Sequence[Matrix], batch: Index, block: Block, targets: list[_Staged]) -> None:
        if block.first < block.end:
            for matrix, target in zip(matrices, targets, strict=True):
                self._copy(matrix, batch, block, target)

    def settle(self) -> None:
        instruction("cp.async.commit_group")
        instruction("cp.async.wait_group", 0)
        barrier()

    def _blocks(self, length: int) -> Blocks:
        return [[fragments.zero_block() for _ in range(ceil_div(length, LINES))] for _ in range(self._high)]

    def tile(self) -> Blocks:
        return self._blocks(self.shape.block)

    def products(self, held: _Staged, taken: _Staged, block: Block) -> Blocks:
        tile, lane = self.tile(), self._lane
        for element in range(0, held.width, LINES):
            k = element % _SLAB.width
            rows = [
                fragments.load(_SLAB, held.slab(element), 0, lane, self._top, down * LINES, k)
                for down in range(self._high)
            ]
            for across in range(len(tile[0])):
                column = fragments.load(_SLAB, taken.slab(element), 1, lane, 0, across * LINES, k)
                for row, blocks in zip(rows, tile, strict=True):
                    fragments.multiply(blocks[across], row, column, self._half)
        return tile

    def each(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Blocks) -> None:
        for at in range(0, self.shape.block, 8):
            for second in range(2):
                cells = [_cells(tile, at // LINES, at // 8 % 2, second) for tile in tiles]
                other = block.first + self._lane % 4 * 2 + (at + second)
                columns = visit(other, *([cell.value for cell in each] for each in cells))
                for each, column in zip(cells, columns or (), strict=False):
                    for cell, value in zip(each, column, strict=True):
                        cell.assign(value)

    def agree(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        for mask in (1, 2):
            column = [op(x, Value(current().emit("warp_xor", x._node.type, x._node, attr=mask))) for x in column]
        return column

    def is_leader(self) -> Value:
        return self._lane % 4 == 0

    def sums(self, width: int) -> Blocks:
        return self._blocks(round_up(width, LINES))

    @device
    def accumulate(self, sums: Blocks, tile: Blocks, taken: _Staged, block: Block, decay: Column | None = None) -> None:
        for down, blocks in enumerate(sums if decay else ()):
            for each in blocks:
                for place, cell in enumerate(each):
                    cell.assign(cell.value * (decay or [])[2 * down + place // 2 % 2])
        if block.may_hide and self._has_nonfinite(taken):
            self._add_visible(sums, tile, taken, minimum(block.end - block.first, taken.lines))
        else:
            self._multiply(sums, tile, taken)

    @device
    def _has_nonfinite(self, taken: _Staged) -> Value:
        """Adding 1 to an exponent of all ones carries into the sign. A word holds two halves."""
        one = 0x10001 << fraction_bits(self._half)
        words, carries = recast(taken.memory, uint32), constant(0, uint32, 2)
        for at in range(2 * local_id(), shared_bytes(taken.lines, taken.width) // 4, 2 * self.shape.items):
            carries |= (words.load(at, 2, aligned=True) & 0x7FFF7FFF) + one
        return group_reduce(carries, operator.or_) & 0x80008000 != 0

    @device
    def _add_visible(self, sums: Blocks, tile: Blocks, taken: _Staged, lines: Value) -> None:
        """`_multiply`, a line at a time. `mma` would make NaN of a hidden line's NaNs and infinities."""
        for line in range(lines):
            weights = self._column(tile, line)
            for at in unrolled(0, taken.width, 8):
                place = _SLAB.at(line, self._lane % 4 * 2 + at % _SLAB.width)
                pair = recast(taken.slab(at) + place, self._half).load(0, 2, aligned=True)
                for second in (0, 1):
                    for cell, weight in zip(_cells(sums, at // LINES, at // 8 % 2, second), weights, strict=True):
                        cell.assign(cell.value + visible_product(weight, pair[second]))

    def _column(self, tile: Blocks, line: Index) -> Column:
        """One thread of each four holds it. The others add `HIDDEN`, which changes nothing, not even a zero's sign."""
        found = self.state(HIDDEN)

        def pick(other: Value, column: Column) -> None:
            for r, value in enumerate(column):
                found[r, 0] = where(other == line, value, found[r, 0])

        self.each(pick, Block(0, self.count), tile)
        return self.agree(operator.add, [found[r, 0] for r in range(found.rows)])

    def _multiply(self, sums: Blocks, tile: Blocks, taken: _Staged) -> None:
        for deep in range(len(tile[0])):
            rows = [fragments.as_left(blocks[deep], self._half) for blocks in tile]
            for across in range(len(sums[0])):
                element = across * LINES
                column = fragments.load(
                    _TRANSPOSED, taken.slab(element), 1, self._lane, 0, element % _SLAB.width, deep * LINES
                )
                for row, blocks in zip(rows, sums, strict=True):
                    fragments.multiply(blocks[across], row, column, self._half)

    @device
    def write(self, sums: Blocks, factors: Column, target: Matrix, batch: Index) -> None:
        for r, line in enumerate(self.lines):
            if line < self.count:
                start = target.line(batch, line)
                for at in tuple(range(0, target.width, 8)):
                    element = self._lane % 4 * 2 + at
                    pair = [_cells(sums, at // LINES, at // 8 % 2, second)[r].value * factors[r] for second in (0, 1)]
                    for second, value in enumerate(pair if target.width % 2 else [vector(pair)]):
                        if at + 8 <= target.width or element + second < target.width:
                            start.store(element + second, value, aligned=True)
