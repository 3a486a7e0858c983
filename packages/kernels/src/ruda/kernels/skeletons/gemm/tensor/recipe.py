"""What picks out one tensor-core kernel: a strategy and a shape."""

from typing import NamedTuple

from ruda.kernels.dsl.intrinsics import WARP
from ruda.kernels.skeletons.gemm.strategy import Strategy, TileKind
from ruda.kernels.skeletons.gemm.tensor.k_tile import KTile

# The sums pass through shared memory in rows this much longer than the tile's, so that four rows share no bank.
_SUMS_PADDING = 8
BARRIER_BYTES = 8


class Recipe(NamedTuple):
    """A work-group of `down` by `across` warps owns `rows` by `columns` sums, and has room for `stages` K tiles.

    `rounding` is PTX's mode for narrowing singles to TF32.
    """

    strategy: Strategy
    rows: int
    columns: int
    down: int
    across: int
    stages: int
    rounding: str = "rna"

    def __str__(self) -> str:
        return f"{self.strategy} {self.rows}x{self.columns}x{self.stages}"

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across

    @property
    def sums_pitch(self) -> int:
        return self.columns + _SUMS_PADDING

    def k_tiles(self, itemsize: int, along_lines: tuple[bool, bool]) -> tuple[KTile, KTile]:
        """WMMA cannot follow a swizzle, and `ldmatrix` cannot transpose singles."""
        left, right = (
            KTile(
                lines, itemsize, along, self.strategy.tile_kind is not TileKind.CMMA and not (along and itemsize == 4)
            )
            for lines, along in zip((self.rows, self.columns), along_lines, strict=True)
        )
        return left, right

    def barriers_at(self, k_tiles: tuple[KTile, KTile]) -> int:
        """The sums reuse the K tiles' memory, and TMA's barriers come after both."""
        return max(self.stages * (k_tiles[0].bytes + k_tiles[1].bytes), 4 * self.rows * self.sums_pitch)

    def shared_bytes(self, k_tiles: tuple[KTile, KTile]) -> int:
        return self.barriers_at(k_tiles) + self.stages * BARRIER_BYTES
