"""What the passes ask of a device.

A work-group *owns* a block of lines, which are rows in some passes and keys in others, and sweeps over blocks of the
*other* kind. A *tile* has a number for each owned line and each other line of the current block.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ruda.core.dtypes import DType, int32, int64
from ruda.dnn._attention.problem import Matrix
from ruda.kernels.dsl import RegisterTile, Value, bitcast, minimum, where
from ruda.kernels.dsl.intrinsics import as_value, call
from ruda.kernels.skeletons.axes import Index

# A value for each of an item's owned lines.
Column: TypeAlias = list[Value]
# What a tile holds for a query and a key that do not see each other. Unlike 0, it cancels even a NaN or an infinity.
HIDDEN = -0.0


def visible_product(weight: Value, element: Value) -> Value:
    """`weight * element`, or zero if the weight is `HIDDEN`."""
    bits = 8 * weight.dtype.itemsize
    is_hidden = bitcast(weight, int32 if bits == 32 else int64) == -(2 ** (bits - 1))
    return weight * where(is_hidden, 0, element)


class Shape(NamedTuple):
    """A work-group of `items` owns `owned` lines, and takes `block` others at a time. `detail` is the engine's."""

    engine: type[Engine]
    items: int
    owned: int
    block: int
    detail: Any

    def start(self, dtype: DType, first: Index, count: Value) -> Engine:
        """For the work-group that owns the lines from `first` on, out of `count`."""
        return self.engine(self, dtype, as_value(first), count)


class Block(NamedTuple):
    """The other lines from `first` on. Those from `end` on are not there, and repeat the last that is.

    Unless it `may_hide`, its tiles hold nothing that is `HIDDEN`.
    """

    first: Index
    end: Value
    may_hide: Value | bool = True


class Engine(ABC):
    """`lines` are this item's owned lines, each a scalar or a vector. Those from `count` on repeat the last."""

    lines: Column
    lanes = 1

    def __init__(self, shape: Shape, dtype: DType, first: Value, count: Value) -> None:
        self.shape, self.dtype, self.first, self.count = shape, dtype, first, count

    def existing(self, line: Index) -> Value:
        return minimum(line, self.count - 1)

    def state(self, fill: float) -> RegisterTile:
        """A variable for each of `lines`."""
        return RegisterTile(len(self.lines), 1, self.dtype, self.lanes, fill)

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        """A weight, for `x` up to about 0. It may be 0 where it, or its product with a gradient, would near underflow.

        The size of the gradients is told by the `rounding` error of their dot products.
        """
        return call("exp2", x)

    def larger(self, a: Value, b: Value) -> Value:
        """If one is NaN, either may be the result."""
        return where(a > b, a, b)

    def reader(self, matrix: Matrix, starts: Column, block: Block) -> Callable[[Index], Column]:
        """What reads a column of a mask or a bias, whose owned lines have these `starts`."""
        return lambda other: [matrix.gather(start, minimum(other, block.end - 1)) for start in starts]

    @abstractmethod
    def hold(self, matrix: Matrix, batch: Index) -> Any:
        """The owned lines of `matrix`, ready for `products` once a block has been taken."""

    @abstractmethod
    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        """What takes the blocks of these matrices. It is called for each block from `begin` to `end`, in order."""

    def settle(self) -> None:  # noqa: B027
        """After a sweep, even one of no blocks."""

    @abstractmethod
    def tile(self) -> Any:
        """One of zeros."""

    @abstractmethod
    def products(self, held: Any, taken: Any, block: Block) -> Any:
        """A tile of the dot products of owned lines and other lines."""

    @abstractmethod
    def each(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Any) -> None:
        """Call `visit(other, *columns)` on this item's columns. What it returns replaces the first tiles'."""

    @abstractmethod
    def agree(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        """Combine what the items that share each owned line have for it."""

    @abstractmethod
    def is_leader(self) -> Value | bool:
        """Whether this is the first of the items that share its lines."""

    @abstractmethod
    def sums(self, width: int) -> Any:
        """`width` zeros for each owned line."""

    @abstractmethod
    def accumulate(self, sums: Any, tile: Any, taken: Any, block: Block, decay: Column | None = None) -> None:
        """`sums = sums * decay + tile @ taken`. The tile must be `HIDDEN` for lines that are not there."""

    @abstractmethod
    def write(self, sums: Any, factors: Column, target: Matrix, batch: Index) -> None:
        """Store `sums * factors` as the owned lines of a dense matrix."""
