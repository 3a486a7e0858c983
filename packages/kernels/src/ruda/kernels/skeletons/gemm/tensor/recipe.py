"""What picks out one tensor-core kernel: a strategy and a shape."""

from typing import NamedTuple

from ruda.kernels.dsl.intrinsics import WARP
from ruda.kernels.skeletons.gemm.strategy import Strategy, TileKind
from ruda.kernels.skeletons.gemm.tensor.slab import Slab

# The sums pass through shared memory in rows this much longer than the tile's, so that four rows share no bank.
_SUMS_PADDING = 8
BARRIER_BYTES = 8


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
