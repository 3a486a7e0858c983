"""The engine for any GPU. Eight threads share some owned lines, and operands pass through local memory in strips."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core.dtypes import DType
from ruda.dnn._attention.engine import Block, Column, Engine, Shape, visible_product
from ruda.dnn._attention.problem import Matrix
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
from ruda.kernels.skeletons.axes import Index, ceil_div, is_unit

TEAM, _QUAD = 8, 4
# A strip is this many elements of each line. Its rows are padded, so that eight lines share no bank.
_STRIP = TEAM * _QUAD
_PITCH = _STRIP + _QUAD


def local_elements(shape: Shape) -> int:
    return shape.owned * (max(shape.block, _STRIP) + _QUAD) + shape.block * _PITCH


class _Lines(NamedTuple):
    """`starts` has the offsets of the lines that this thread moves."""

    matrix: Matrix
    starts: list[Value]


class Threads(Engine):
    """Its detail is whether each four adjacent elements of every operand are one aligned vector."""

    def __init__(self, shape: Shape, dtype: DType, first: Value, count: Value) -> None:
        super().__init__(shape, dtype, first, count)
        self._aligned, self._teams = shape.detail, shape.items // TEAM
        self._team, self._member = divmod(local_id(), TEAM)
        self._places = [self._team + at for at in range(0, shape.owned, self._teams)]
        self.lines = [first + at for at in self._places]
        # Strips of the owned lines, and tiles, are never needed at once.
        self._own = local_array(dtype, local_elements(shape) - shape.block * _PITCH)
        self._other = local_array(dtype, shape.block * _PITCH)

    def hold(self, matrix: Matrix, batch: Index) -> _Lines:
        return _Lines(matrix, [matrix.at.start(batch, self.existing(line)) for line in self.lines])

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        def take(block: Block) -> list[_Lines]:
            lines = [minimum(block.first + self._team + at, end - 1) for at in range(0, self.shape.block, self._teams)]
            return [_Lines(matrix, [matrix.at.start(batch, line) for line in lines]) for matrix in matrices]

        return take

    def _fetch(self, lines: _Lines, strip: Index) -> list[Value]:
        """This thread's quad of a strip of each of its lines, with zeros past the width."""
        (matrix, starts), at = lines, strip + self._member * _QUAD
        lanes = _QUAD if self._aligned and is_unit(matrix.step) else 1

        def read(start: Value, element: Value) -> Value:
            if matrix.width % _STRIP == 0:
                return matrix.data.load(start + element * matrix.step, lanes, aligned=lanes > 1)
            value = matrix.data.load(
                start + minimum(element, matrix.width - lanes) * matrix.step, lanes, aligned=lanes > 1
            )
            return where(element < matrix.width, value, 0)

        return [
            read(start, at) if lanes > 1 else vector([read(start, at + i) for i in range(_QUAD)]) for start in starts
        ]

    def _deposit(self, quads: list[Value], target: Pointer) -> None:
        for number, quad in enumerate(quads):
            target.store((self._team + number * self._teams) * _PITCH + self._member * _QUAD, quad, aligned=True)

    def tile(self) -> RegisterTile:
        return RegisterTile(len(self.lines), self.shape.block // TEAM, self.dtype)

    @device
    def products(self, held: _Lines, taken: _Lines, block: Block) -> RegisterTile:
        tile = self.tile()
        for strip in range(0, held.matrix.width, _STRIP):
            own, other = self._fetch(held, strip), self._fetch(taken, strip)
            barrier()
            self._deposit(own, self._own)
            self._deposit(other, self._other)
            barrier()
            for quad in range(TEAM):
                rows = [self._own.load(at * _PITCH + quad * _QUAD, _QUAD, aligned=True) for at in self._places]
                for column in unrolled(tile.vectors):
                    line = self._other.load((column * TEAM + self._member) * _PITCH + quad * _QUAD, _QUAD, aligned=True)
                    for r, row in enumerate(rows):
                        tile[r, column] = (
                            tile[r, column] + row[0] * line[0] + row[1] * line[1] + row[2] * line[2] + row[3] * line[3]
                        )
        return tile

    def each(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: RegisterTile) -> None:
        rows = range(len(self.lines))
        for at in range(tiles[0].vectors):
            columns = visit(block.first + at * TEAM + self._member, *([tile[r, at] for r in rows] for tile in tiles))
            for tile, column in zip(tiles, columns or (), strict=False):
                for r, value in enumerate(column):
                    tile[r, at] = value

    def agree(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        barrier()
        for at, value in zip(self._places, column, strict=True):
            self._own[at * TEAM + self._member] = value
        barrier()
        halves = [[self._own.load(at * TEAM + half, _QUAD, aligned=True) for half in (0, _QUAD)] for at in self._places]
        return [op(op(quad[0], quad[1]), op(quad[2], quad[3])) for quad in (op(*pair) for pair in halves)]

    def is_leader(self) -> Value:
        return self._member == 0

    def sums(self, width: int) -> RegisterTile:
        return RegisterTile(len(self.lines), ceil_div(width, _STRIP), self.dtype, _QUAD)

    @device
    def accumulate(
        self, sums: RegisterTile, tile: RegisterTile, taken: _Lines, block: Block, decay: Column | None = None
    ) -> None:
        pitch = self.shape.block + _QUAD
        for strip in unrolled(sums.vectors):
            quads = self._fetch(taken, strip * _STRIP)
            barrier()
            for r, at in enumerate(self._places if strip == 0 else ()):
                for column in unrolled(tile.vectors):
                    self._own[at * pitch + column * TEAM + self._member] = tile[r, column]
            self._deposit(quads, self._other)
            barrier()
            found = RegisterTile(sums.rows, 1, self.dtype, _QUAD)
            for first in range(0, self.shape.block, _QUAD):
                weights = [self._own.load(at * pitch + first, _QUAD, aligned=True) for at in self._places]
                for other in unrolled(_QUAD):
                    line = self._other.load((first + other) * _PITCH + self._member * _QUAD, _QUAD, aligned=True)
                    for r, weight in enumerate(weights):
                        found[r, 0] += weight[other] * line
            # A NaN or an infinity among the elements has reached every line, the hidden ones too.
            if not is_finite(reduce_lanes(found[0, 0], operator.add)):
                for r in unrolled(sums.rows):
                    found[r, 0] = 0
                for other in range(self.shape.block):
                    line = self._other.load(other * _PITCH + self._member * _QUAD, _QUAD, aligned=True)
                    for r, at in enumerate(self._places):
                        found[r, 0] += visible_product(self._own[at * pitch + other], line)
            for r in unrolled(sums.rows):
                sums[r, strip] = sums[r, strip] * (constant(1, self.dtype) if decay is None else decay[r]) + found[r, 0]

    @device
    def write(self, sums: RegisterTile, factors: Column, target: Matrix, batch: Index) -> None:
        for r, line in enumerate(self.lines):
            start = target.line(batch, self.existing(line))
            for strip in unrolled(sums.vectors):
                at, quad = strip * _STRIP + self._member * _QUAD, sums[r, strip] * factors[r]
                for lane in unrolled(1 if target.width % _QUAD == 0 else _QUAD):
                    if (line < self.count) & (at + lane < target.width):
                        start.store(at + lane, quad[lane] if target.width % _QUAD else quad, aligned=True)
