"""What picks out one tensor-core kernel: a strategy, which users may name, and a shape."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import OptionError
from ruda.kernels._skeletons.gemm.tensor.slab import Slab
from ruda.kernels.dsl._group import WARP

# The sums pass through shared memory in rows this much longer than the tile's, so that four rows share no bank.
_SUMS_PADDING = 8
BARRIER_BYTES = 8


class ConvAlgorithm(enum.Enum):
    """How operands reach shared memory: through registers, by `cp.async`, or by the copy engine (TMA).

    Cyclic loaders deal rows out to the threads in turn, and pad them. Strided ones give each pair of warps a band
    of rows, and swizzle them.
    """

    SIMPLE_SYNC_CYCLIC = "sync cyclic"
    SIMPLE_SYNC_STRIDED = "sync strided"
    SIMPLE_ASYNC_CYCLIC = "async cyclic"
    SIMPLE_ASYNC_STRIDED = "async strided"
    SIMPLE_ASYNC_TMA = "tma"


class TileKind(enum.Enum):
    """What multiplies: WMMA fragments, `mma.sync` with `ldmatrix`, or Hopper's `wgmma`."""

    CMMA = "cmma"
    MMA = "mma"
    WGMMA = "wgmma"


@dataclass(frozen=True)
class Strategy:
    """A tensor-core kernel, for the `strategy=` of matrix products and convolutions.

    >>> print(Strategy(ConvAlgorithm.SIMPLE_ASYNC_STRIDED, TileKind.MMA))
    mma async strided
    """

    algorithm: ConvAlgorithm
    tile_kind: TileKind

    def __post_init__(self) -> None:
        for name, given, kind in (
            ("algorithm", self.algorithm, ConvAlgorithm),
            ("tile_kind", self.tile_kind, TileKind),
        ):
            if not isinstance(given, kind):
                raise OptionError(f"Strategy: {name} must be a member of {kind.__name__}, got {given!r}")

    def __str__(self) -> str:
        return f"{self.tile_kind.value} {self.algorithm.value}"

    @property
    def _is_sync(self) -> bool:
        return self.algorithm in (ConvAlgorithm.SIMPLE_SYNC_CYCLIC, ConvAlgorithm.SIMPLE_SYNC_STRIDED)

    @property
    def _is_cyclic(self) -> bool:
        return self.algorithm in (ConvAlgorithm.SIMPLE_SYNC_CYCLIC, ConvAlgorithm.SIMPLE_ASYNC_CYCLIC)

    @property
    def _is_tma(self) -> bool:
        return self.algorithm is ConvAlgorithm.SIMPLE_ASYNC_TMA


class Recipe(NamedTuple):
    """A work-group of `down` by `across` warps owns `rows` by `columns` sums, and has room for `stages` slabs."""

    strategy: Strategy
    rows: int
    columns: int
    down: int
    across: int
    stages: int

    def __str__(self) -> str:
        return f"{self.strategy} {self.rows}x{self.columns}x{self.stages}"

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across

    @property
    def sums_pitch(self) -> int:
        return self.columns + _SUMS_PADDING

    def slabs(self, itemsize: int, along_lines: tuple[bool, bool]) -> tuple[Slab, Slab]:
        """WMMA cannot follow a swizzle, and `ldmatrix` cannot transpose singles."""
        left, right = (
            Slab(lines, itemsize, along, self.strategy.tile_kind is not TileKind.CMMA and not (along and itemsize == 4))
            for lines, along in zip((self.rows, self.columns), along_lines, strict=True)
        )
        return left, right

    def barriers_at(self, slabs: tuple[Slab, Slab]) -> int:
        """The sums reuse the slabs' memory, and TMA's barriers come after both."""
        return max(self.stages * (slabs[0].bytes + slabs[1].bytes), 4 * self.rows * self.sums_pitch)

    def shared_bytes(self, slabs: tuple[Slab, Slab]) -> int:
        return self.barriers_at(slabs) + self.stages * BARRIER_BYTES
