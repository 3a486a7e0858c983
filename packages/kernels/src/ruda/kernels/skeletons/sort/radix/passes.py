"""What the kernels of both schedules know about one pass."""

from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import int32
from ruda.kernels.dsl import Pointer, Value, group_id, minimum
from ruda.kernels.skeletons.axes import Divisor
from ruda.kernels.skeletons.sort.order import Order


class Tiling(NamedTuple):
    """What a schedule decides. `constants` are the compile-time arguments of its kernels."""

    digit_bits: int
    chunk: int
    group: int
    constants: dict[str, int]


class Chunk(NamedTuple):
    """Where a chunk's elements and its first count lie, where its row goes, and its start and length there."""

    x: Pointer
    counts: Pointer
    row: Value
    first: Value
    length: Value


@dataclass(frozen=True)
class Pass:
    """On a CPU, `counts` has the shape `[rows, digits, chunks]`. An element that is wider than a key ends with one."""

    order: Order
    x: Pointer
    counts: Pointer
    stride: Value
    length: Value
    chunk: Value
    chunks: Divisor
    shift: Value
    digits: int

    def digit(self, bits: Value) -> Value:
        return (self.order.key(bits) >> self.shift).astype(int32) & (self.digits - 1)

    def locate(self) -> Chunk:
        row, number = self.chunks.divmod(group_id())
        first, counts = number * self.chunk, self.counts + (row * self.digits * self.chunks.size + number)
        length = minimum(self.chunk, self.length - first).astype(int32)
        return Chunk(self.x + (row * self.stride + first), counts, row * self.length, first, length)


@dataclass(frozen=True)
class Positions:
    """Where each element first stood. The first pass reads none, and the last writes `indices` instead of `moved`."""

    held: Pointer
    moved: Pointer
    indices: Pointer
    is_first: Value
    is_last: Value
    moves_values: Value
