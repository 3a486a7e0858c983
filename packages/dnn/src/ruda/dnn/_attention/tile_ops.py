"""The operations on tiles that the passes are written in. Each kind of device has its own.

A *tile* is `block_m` by `block_n` of the scores S, the weights P, or their gradients. A work-group keeps `block_m`
rows of its *resident* operands, and loops over blocks of `block_n` rows of its *streamed* ones, which give the tile's
columns. In the passes for O and dQ, Q is resident and K and V are streamed. In those for dK, dV and the bias it is the
other way round, so their tiles are transposed: `m` counts keys, and `n` queries.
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
from ruda.kernels.skeletons.pairs import SINGLE, Steps

# A thread's part of a column of a tile: a value for each of its rows.
Column: TypeAlias = list[Value]
# What P holds for a query and a key that do not see each other. Unlike 0, it cancels even a NaN or an infinity.
MASKED = -0.0


def is_masked(p: Value) -> Value:
    bits = 8 * p.dtype.itemsize
    return as_value(bitcast(p, int32 if bits == 32 else int64) == -(2 ** (bits - 1)))


def masked_product(p: Value, element: Value) -> Value:
    """`p * element`, or zero if `p` is `MASKED`."""
    return p * where(is_masked(p), 0, element)


def column_of(state: RegisterTile) -> Column:
    """The present values of what `TileOps.per_row` made."""
    return [state[r, 0] for r in range(state.rows)]


class Tiling(NamedTuple):
    """A work-group of `threads` computes tiles of `block_m` by `block_n` with `ops`.

    The rest concern one kind of `ops` each: the `lanes` of a CPU's vector, the `steps` of its products, and how many
    `columns` of those it keeps in registers; whether a GPU can load each four adjacent elements as one `aligned`
    vector; how many of its threads lie `across` a row; whether it has the registers to `unroll` its inner loops; and
    the `half` type that tensor cores multiply.
    """

    ops: type[TileOps]
    threads: int
    block_m: int
    block_n: int
    lanes: int = 1
    aligned: bool = False
    across: int = 8
    unroll: bool = False
    half: DType | None = None
    steps: Steps = SINGLE
    columns: int = 0

    def start(self, dtype: DType, start_m: Index, end_m: Value, descending: bool = False) -> TileOps:
        """The operations of the work-group whose rows begin at `start_m`, in matrices of `end_m` rows.

        If the blocks of rows are taken in `descending` order, the next is the one above.
        """
        ops = self.ops(self, dtype, as_value(start_m), end_m)
        ops.to_next_rows = -self.block_m if descending else self.block_m
        return ops


class Block(NamedTuple):
    """The streamed rows from `start` on. Those from `end` on do not exist, and repeat the last that does.

    Unless it `may_be_masked`, its tiles hold nothing that is `MASKED`.
    """

    start: Index
    end: Value
    may_be_masked: Value | bool = True


class TileOps(ABC):
    """`rows` has the indices of this thread's rows of a tile, each a scalar or a vector of `lanes`.

    Rows from `end_m` on do not exist, and repeat the last that does. Operations that are `pipelined` load a block
    ahead, so a loop can leave out only the blocks at its ends. The resident rows that are likely to be wanted next lie
    `to_next_rows` further on.
    """

    rows: Column
    to_next_rows: int
    pipelined = False

    def __init__(self, tiling: Tiling, dtype: DType, start_m: Value, end_m: Value) -> None:
        self.block_m, self.block_n, self.lanes = tiling.block_m, tiling.block_n, tiling.lanes
        self.dtype, self.start_m, self.end_m = dtype, start_m, end_m

    def clamp(self, m: Index) -> Value:
        """Row `m` if it exists, and else the last."""
        return minimum(m, self.end_m - 1)

    def last_column(self, start: Index, end: Value) -> Index:
        """The last column that a tile has for the block from `start` on. It may be one that does not exist."""
        return start + self.block_n - 1

    def per_row(self, fill: float) -> RegisterTile:
        """A variable for each of `rows`."""
        return RegisterTile(len(self.rows), 1, self.dtype, self.lanes, fill)

    def exp2(self, x: Value, rounding: Value | None = None) -> Value:
        """`2 ** x`, for `x` up to about 0. It may be 0 where it, or its product with a gradient, would near underflow.

        The size of the gradients is told by the `rounding` error of their dot products.
        """
        return call("exp2", x)

    def maximum(self, a: Value, b: Value) -> Value:
        """If one is NaN, either may be the result."""
        return where(a > b, a, b)

    def compute_now(self, sums: Column) -> None:  # noqa: B027
        """Hint that these `sums`, which are not negative, are not to wait until they are used."""

    def column_reader(self, matrix: Matrix, starts: Column, block: Block) -> Callable[[Index], Column]:
        """A function that reads column `n` of a mask or a bias, in which `rows` begin at the offsets `starts`."""
        return lambda n: [matrix.gather(start, minimum(n, block.end - 1)) for start in starts]

    def is_all_true(self, mask: Matrix, starts: Column, block: Block) -> Value | bool:
        """Whether a mask, in which `rows` begin at `starts`, hides nothing of a block. It may be False if unsure."""
        return False

    @abstractmethod
    def load(self, matrix: Matrix, batch: Index) -> Any:
        """The resident rows of `matrix`. They are ready for `dot` once a streamed block has been loaded."""

    @abstractmethod
    def stream(
        self, matrices: Sequence[Matrix], batch: Index, begin: Value, end: Value
    ) -> Callable[[Block], list[Any]]:
        """A function that loads a block of each matrix. Call it for the blocks from `begin` to `end`, in order."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the loads in flight. Call it after a loop over blocks, even one of no trips."""

    @abstractmethod
    def zeros(self) -> Any:
        """A tile of zeros."""

    @abstractmethod
    def dot(self, resident: Any, streamed: Any, block: Block) -> Any:
        """The tile `resident @ streamed.T`, such as Q @ K.T."""

    @abstractmethod
    def map_columns(self, visit: Callable[..., Sequence[Column] | None], block: Block, *tiles: Any) -> None:
        """Call `visit(n, *columns)` on each of this thread's columns. What it returns replaces the first tiles'."""

    @abstractmethod
    def all_reduce(self, op: Callable[[Value, Value], Value], column: Column) -> Column:
        """Combine the values of the threads that share each row, and give all of them the result."""

    @abstractmethod
    def is_leader(self) -> Value | bool:
        """Whether this is the first of the threads that share its rows."""

    @abstractmethod
    def accumulator(self, head_dim: int) -> Any:
        """`block_m` by `head_dim` zeros."""

    @abstractmethod
    def accumulate(self, acc: Any, tile: Any, streamed: Any, block: Block, alpha: Column | None = None) -> None:
        """`acc = acc * alpha + tile @ streamed`, such as P @ V. Columns that do not exist must be `MASKED`."""

    @abstractmethod
    def store(self, acc: Any, factors: Column, target: Matrix, batch: Index) -> None:
        """Write `acc * factors` to the work-group's rows of `target`, which are contiguous and lie whole rows apart."""
