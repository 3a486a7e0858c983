"""The engine for a CPU. Owned lines lie across the lanes, so a softmax needs no step across a vector."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ruda.core.dtypes import DType, float32, int32
from ruda.dnn._attention.engine import Block, Column, Engine, Shape, visible_product
from ruda.dnn._attention.problem import Matrix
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
from ruda.kernels.skeletons.axes import Index, is_unit, lane_numbers, power_of_two_below, round_up, transpose
from ruda.kernels.skeletons.streams import LINE_BYTES

# Beside small gradients a weight is flushed sooner, but never above this power of two.
_LEAST_EXPONENT_CAP = -70
_SUMS_IN_REGISTERS = 12
_UNROLL = 4

_Product = Callable[[Value, Value], Value]


class _Taken(NamedTuple):
    """`starts` holds the offset of each line of the block. `coming` are matrices to prefetch, from an offset on."""

    matrix: Matrix
    starts: Pointer
    coming: list[tuple[Matrix, Value]]


class _Panel(NamedTuple):
    """`[width][owned line]`."""

    data: Pointer
    width: int


class Vectors(Engine):
    """It reads only lines whose elements are adjacent. Its detail is the lanes."""

    def __init__(self, shape: Shape, dtype: DType, first: Value, count: Value) -> None:
        super().__init__(shape, dtype, first, count)
        self.lanes = lanes = shape.detail
        self._vectors = shape.owned // lanes
        self._step = 4 if self._vectors > 1 else 8
        self.lines = [first + v * lanes + lane_numbers(lanes) for v in range(self._vectors)]

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        return flushed_exp2(x) if rounding is None or x.dtype != float32 else flushed_exp2(x, _least_exponent(rounding))

    def _column(self, memory: Pointer, at: Index) -> Column:
        return [
            memory.load(at * self.shape.owned + v * self.lanes, self.lanes, aligned=True) for v in range(self._vectors)
        ]

    def _store(self, memory: Pointer, at: Index, column: Sequence[Value]) -> None:
        for v, value in enumerate(column):
            memory.store(at * self.shape.owned + v * self.lanes, constant(value, self.dtype, self.lanes), aligned=True)

    def _size(self, block: Block) -> Value:
        return minimum(block.end - block.first, self.shape.block)

    @device
    def reader(self, matrix: Matrix, starts: Column, block: Block) -> Callable[[Index], Column]:
        """Long lines fall in one set of the cache, so they are read a vector at a time, and transposed."""
        gather, lanes = Engine.reader(self, matrix, starts, block), self.lanes
        tile, size = local_array(self.dtype, self.shape.block * self.shape.owned), self._size(block)
        whole = size // lanes * lanes * int(is_unit(matrix.step))
        for v, start in enumerate(starts):
            lines = [matrix.data + (start[lane] + block.first) for lane in unrolled(lanes)]
            for first in range(0, whole, lanes):
                for at, value in enumerate(transpose([line.load(first, lanes).astype(self.dtype) for line in lines])):
                    tile.store((first + at) * self.shape.owned + v * lanes, value, aligned=True)
                for line in lines:
                    line.prefetch(first + self.shape.block)
        for at in range(whole, size):
            self._store(tile, at, gather(block.first + at))
        return lambda other: self._column(tile, other - block.first)

    @device
    def hold(self, matrix: Matrix, batch: Index) -> _Panel:
        owned, lanes, whole = self.shape.owned, self.lanes, matrix.width // self.lanes * self.lanes
        panel = local_array(self.dtype, matrix.width * owned)
        for first in range(0, owned, lanes):
            lines = [matrix.line(batch, self.existing(self.first + first + lane)) for lane in unrolled(lanes)]
            for start in range(0, whole, lanes):
                for at, value in enumerate(transpose([line.load(start, lanes) for line in lines])):
                    panel.store((start + at) * owned + first, value, aligned=True)
            for at in range(whole, matrix.width):
                for lane, line in enumerate(lines):
                    panel[at * owned + first + lane] = line[at]
        return _Panel(panel, matrix.width)

    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        taken = [_Taken(matrix, local_array(self.count.dtype, self.shape.block), []) for matrix in matrices]
        take = self._locate if matrices[0].data.dtype == self.dtype else self._widen
        return lambda block: take(taken, batch, block)

    @device
    def _widen(self, taken: list[_Taken], batch: Index, block: Block) -> list[_Taken]:
        """The block's halves, as floats in local memory."""
        size = self._size(block)
        copies = [local_array(self.dtype, self.shape.block * each.matrix.width) for each in taken]
        for (matrix, starts, _), copy in zip(taken, copies, strict=True):
            lanes = min(self.lanes, power_of_two_below(matrix.width))
            for at in range(self.shape.block):
                starts[at] = minimum(at, size - 1) * matrix.width
            for at in range(size):
                line = matrix.line(batch, block.first + at)
                for start in unrolled(0, matrix.width, lanes):
                    element = min(start, matrix.width - lanes)
                    copy.store(at * matrix.width + element, line.load(element, lanes))
                    line.prefetch(element + self.shape.block * matrix.at.lines.strides[0])
        return [each._replace(matrix=replace(each.matrix, data=copy)) for each, copy in zip(taken, copies, strict=True)]

    @device
    def _locate(self, taken: list[_Taken], batch: Index, block: Block) -> list[_Taken]:
        for at in range(self.shape.block):
            for matrix, starts, _ in taken:
                starts[at] = matrix.at.start(batch, minimum(block.first + at, block.end - 1))
        if self._vectors > 1:
            return taken
        # With so few owned lines, memory sets the pace. Each product asks for what the next one reads.
        (first, second), later = taken, block.first + self.shape.block
        return [
            first._replace(coming=[(second.matrix, second.matrix.at.start(batch, block.first))]),
            second._replace(coming=[(first.matrix, first.matrix.at.start(batch, later))]),
        ]

    def _prefetch(self, coming: list[tuple[Matrix, Value]], line: Index, element: Index) -> None:
        """As many elements as one trip of the product's loop reads, in the order of memory."""
        for matrix, start in coming:
            for at in range(0, self._step * _UNROLL, LINE_BYTES // self.dtype.itemsize):
                matrix.data.prefetch(start + line * matrix.at.lines.strides[0] + element + at)

    @device
    def _zeros(self, length: int) -> Pointer:
        memory = local_array(self.dtype, length * self.shape.owned)
        for at in range(0, length * self.shape.owned, self.lanes):
            memory.store(at, constant(0, self.dtype, self.lanes), aligned=True)
        return memory

    def tile(self) -> Pointer:
        return self._zeros(self.shape.block)

    @device
    def products(self, held: _Panel, taken: _Taken, block: Block) -> Pointer:
        tile, step = local_array(self.dtype, self.shape.block * self.shape.owned), self._step
        for first in range(0, self._size(block), step):
            lines = [taken.matrix.data + taken.starts[first + at] for at in unrolled(step)]
            sums = RegisterTile(step, self._vectors, self.dtype, self.lanes)
            for element in range(0, held.width - _UNROLL + 1, _UNROLL):
                self._prefetch(taken.coming, first + element * step // held.width, element * step % held.width)
                for at in unrolled(_UNROLL):
                    _add_outer(sums, [line[element + at] for line in lines], self._column(held.data, element + at))
            for element in unrolled(held.width // _UNROLL * _UNROLL, held.width):
                _add_outer(sums, [line[element] for line in lines], self._column(held.data, element))
            for at in unrolled(step):
                self._store(tile, first + at, [sums[at, v] for v in unrolled(self._vectors)])
        return tile

    @device
    def each(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Pointer) -> None:
        for at in range(self._size(block)):
            columns = visit(block.first + at, *[self._column(tile, at) for tile in tiles])
            for tile, column in zip(tiles, columns or (), strict=False):
                self._store(tile, at, column)

    def agree(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        return column

    def is_leader(self) -> bool:
        return True

    def sums(self, width: int) -> _Panel:
        return _Panel(self._zeros(round_up(width, self.lanes)), width)

    @device
    def accumulate(self, sums: _Panel, tile: Pointer, taken: _Taken, block: Block, decay: Column | None = None) -> None:
        def add(first: Index, count: int) -> None:
            found, source = RegisterTile(count, self._vectors, self.dtype, self.lanes), taken.matrix.data + first
            size = self._size(block)

            def add_line(other: Index, times: _Product = operator.mul) -> None:
                line = source + taken.starts[other]
                _add_outer(found, [line[at] for at in unrolled(count)], self._column(tile, other), times)

            for other in range(0, size - _UNROLL + 1, _UNROLL):
                read = first * self.shape.block + other * self._step
                self._prefetch(taken.coming, read // sums.width, read % sums.width)
                for ahead in unrolled(_UNROLL):
                    add_line(other + ahead)
            for other in range(size // _UNROLL * _UNROLL, size):
                add_line(other)
            # A NaN or an infinity among the elements has reached every lane, the hidden ones too.
            if block.may_hide and not is_finite(sum([found[at, 0] for at in unrolled(1, count)], found[0, 0])[0]):
                _clear(found)
                for other in range(size):
                    add_line(other, lambda element, weights: visible_product(weights, element))
            for at in unrolled(count):
                before = self._column(sums.data, first + at)
                after = [(old if decay is None else old * decay[v]) + found[at, v] for v, old in enumerate(before)]
                self._store(sums.data, first + at, after)

        whole = sums.width // self._step * self._step
        for first in range(0, whole, self._step):
            add(first, self._step)
        if whole < sums.width:
            add(whole, sums.width - whole)

    @device
    def write(self, sums: _Panel, factors: Column, target: Matrix, batch: Index) -> None:
        owned, lanes = self.shape.owned, self.lanes
        scales = local_array(self.dtype, owned)
        self._store(scales, 0, factors)
        for first in range(0, minimum(self.count - self.first, owned), lanes):
            # Lines that are not there hold what the last one does.
            lines = [target.line(batch, self.existing(self.first + first + lane)) for lane in unrolled(lanes)]
            whole, scale = sums.width // lanes * lanes, scales.load(first, lanes, aligned=True)
            for start in range(0, whole, lanes):
                block = [
                    sums.data.load((start + at) * owned + first, lanes, aligned=True) * scale for at in unrolled(lanes)
                ]
                for line, value in zip(lines, transpose(block), strict=True):
                    line.store(start, value)
            for at in range(whole, sums.width):
                for lane, line in enumerate(lines):
                    line[at] = sums.data[at * owned + first + lane] * scale[lane]

    @device
    def hold_by_lines(self, matrix: Matrix, batch: Index) -> _Panel:
        """`[owned line][width]` for `spread`, in whole vectors. What is not there is zero."""
        width = round_up(matrix.width, self.lanes)
        lines = self._zeros(width)
        for at in range(minimum(self.count - self.first, self.shape.owned)):
            line = matrix.line(batch, self.first + at)
            for start in range(0, matrix.width - self.lanes + 1, self.lanes):
                lines.store(at * width + start, line.load(start, self.lanes), aligned=True)
            for element in range(matrix.width // self.lanes * self.lanes, matrix.width):
                lines[at * width + element] = line[element]
        return _Panel(lines, width)

    @device
    def spread(self, tile: Pointer, held: _Panel, block: Block, target: Pointer, factor: Value) -> None:
        """Add `factor * tile.T @ held` to the block's lines of `target`, which are as wide as `held`'s."""
        owned, lanes, size = self.shape.owned, self.lanes, self._size(block)

        def add(first: Index, start: Index, vectors: int) -> None:
            step = _SUMS_IN_REGISTERS // 2
            others = [minimum(first + at, size - 1) for at in unrolled(step)]
            found = RegisterTile(step, vectors, self.dtype, lanes)

            def add_lines(count: Index, times: _Product) -> None:
                for line in range(count):
                    source = held.data + (line * held.width + start)
                    row = [source.load(v * lanes, lanes, aligned=True) for v in unrolled(vectors)]
                    _add_outer(found, [tile[other * owned + line] for other in others], row, times)

            add_lines(owned, operator.mul)
            if block.may_hide and not is_finite(reduce_lanes(found[0, 0] + found[0, vectors - 1], operator.add)):
                _clear(found)
                add_lines(minimum(self.count - self.first, owned), visible_product)
            for at, other in enumerate(others):
                if first + at < size:
                    for v in unrolled(vectors):
                        place = (block.first + other) * held.width + start + v * lanes
                        target.store(place, target.load(place, lanes) + found[at, v] * factor)

        for first in range(0, size, _SUMS_IN_REGISTERS // 2):
            for start in range(0, held.width - lanes, 2 * lanes):
                add(first, start, 2)
            if held.width // lanes % 2:
                add(first, held.width - lanes, 1)


def _least_exponent(rounding: Value) -> Value:
    """Gradients that are as large as the data, about 1, have a `rounding` error near 2^-18."""
    exponent = (bitcast(rounding, int32) >> 23 & 0xFF) - 127
    return minimum(maximum(LEAST_EXPONENT - 18 - exponent, LEAST_EXPONENT), _LEAST_EXPONENT_CAP).astype(float32)


def _clear(sums: RegisterTile) -> None:
    for row in range(sums.rows):
        for v in range(sums.vectors):
            sums[row, v] = 0


def _add_outer(
    sums: RegisterTile, scalars: Sequence[Value], vectors: Sequence[Value], times: _Product = operator.mul
) -> None:
    for row, scalar in enumerate(scalars):
        for v, value in enumerate(vectors):
            sums[row, v] += times(scalar, value)
