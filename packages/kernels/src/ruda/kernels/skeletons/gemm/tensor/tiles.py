"""The three kinds of tile. Each keeps a thread's sums, adds a pair of K tiles to them, and at last hands them over."""

from __future__ import annotations

from collections.abc import Callable

from ruda.core.dtypes import DType, float16, float32, uint32, uint64
from ruda.kernels.dsl import Pointer, Value, local_id, vector
from ruda.kernels.dsl.intrinsics import WARP, recast
from ruda.kernels.dsl.ptx import Address, Register, instruction, shared_address
from ruda.kernels.skeletons.axes import Index
from ruda.kernels.skeletons.gemm.strategy import TileKind
from ruda.kernels.skeletons.gemm.tensor import fragments
from ruda.kernels.skeletons.gemm.tensor.fragments import LINES, TYPE_NAMES
from ruda.kernels.skeletons.gemm.tensor.k_tile import ROW_BYTES, KTile
from ruda.kernels.skeletons.gemm.tensor.recipe import Recipe

_WARPGROUP_ROWS = 64


def _registers(count: int) -> list[Register]:
    return [Register() for _ in range(count)]


def _rounded(values: list[Value], recipe: Recipe) -> list[Value]:
    """Left alone, the tensor cores would truncate singles."""
    results = _registers(len(values))
    for result, value in zip(results, values, strict=True):
        instruction(f"cvt.{recipe.rounding}.tf32.f32", result, value)
    return [result.value for result in results]


class Tile:
    """A warp has `high` by `wide` blocks of 16 by 16 sums, and each of its threads has 8 of a block."""

    is_async = False

    def __init__(self, recipe: Recipe, k_tiles: tuple[KTile, KTile], dtype: DType) -> None:
        self.recipe, self.k_tiles, self.dtype = recipe, k_tiles, dtype
        self.high, self.wide = recipe.rows // recipe.down // LINES, recipe.columns // recipe.across // LINES
        warp, self.lane = divmod(local_id(), WARP)
        self.corner = warp // recipe.across * (self.high * LINES), warp % recipe.across * (self.wide * LINES)
        self.sums = [[fragments.zero_block() for _ in range(self.wide)] for _ in range(self.high)]

    def add(self, lefts: Pointer, rights: Pointer) -> None:
        """Add the product of two K tiles, given by their first bytes."""
        k_tile = self.k_tiles[0]
        for k in range(0, k_tile.width, 2 * k_tile.chunk):
            rows = [self._load(0, lefts, block * LINES, k) for block in range(self.high)]
            columns = [self._load(1, rights, block * LINES, k) for block in range(self.wide)]
            for row, sums in zip(rows, self.sums, strict=True):
                for column, block in zip(columns, sums, strict=True):
                    self._multiply(block, row, column)

    def _load(self, side: int, k_tile: Pointer, lines: int, k: int) -> list[Value]:
        """The fragment that many lines after the warp's first, in the left operand (0) or the right (1)."""
        raise NotImplementedError

    def _multiply(self, block: list[Register], row: list[Value], column: list[Value]) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Wait until the sums are whole, and this warp reads no K tile any more."""

    def _first_row(self, block: int) -> Index:
        return self.corner[0] + block * LINES

    def deposit(self, target: Pointer) -> None:
        """Write the sums by rows. A thread has pairs of columns, in rows 8 apart and in columns 8 apart."""
        pitch = self.recipe.sums_pitch
        for down, sums in enumerate(self.sums):
            start = target + ((self._first_row(down) + self.lane // 4) * pitch + self.corner[1] + self.lane % 4 * 2)
            for across, block in enumerate(sums):
                for pair in range(4):
                    values = vector([register.value for register in block[2 * pair : 2 * pair + 2]])
                    start.store(pair % 2 * 8 * pitch + across * LINES + pair // 2 * 8, values, aligned=True)


class Fragments(Tile):
    """WMMA, whose fragments are opaque."""

    @property
    def _shape(self) -> str:
        return f"m16n16k{2 * self.k_tiles[0].chunk}"

    def _layout(self, side: int) -> str:
        return ("row", "col")[side ^ self.k_tiles[side].along_lines]

    def _load(self, side: int, k_tile: Pointer, lines: int, k: int) -> list[Value]:
        layout, fragment = self.k_tiles[side], _registers(8 if self.dtype == float16 else 4)
        address = shared_address(k_tile) + layout.moved(layout.at(self.corner[side], 0), lines, k)
        name = f"wmma.load.{'ab'[side]}.sync.aligned.{self._layout(side)}.{self._shape}.shared.{TYPE_NAMES[self.dtype]}"
        instruction(name, fragment, Address(address), layout.pitch // layout.itemsize)
        values = [register.value for register in fragment]
        return _rounded(values, self.recipe) if self.dtype == float32 else values

    def _multiply(self, block: list[Register], row: list[Value], column: list[Value]) -> None:
        operands = "" if self.dtype == float16 else f".{TYPE_NAMES[self.dtype]}" * 2
        name = f"wmma.mma.sync.aligned.{self._layout(0)}.{self._layout(1)}.{self._shape}.f32{operands}.f32"
        instruction(name, block, row, column, block)

    def deposit(self, target: Pointer) -> None:
        pitch, name = self.recipe.sums_pitch, f"wmma.store.d.sync.aligned.row.{self._shape}.shared.f32"
        for down, sums in enumerate(self.sums):
            start = shared_address(target + (self._first_row(down) * pitch + self.corner[1]))
            for across, block in enumerate(sums):
                instruction(name, Address(start + across * LINES * 4), [register.value for register in block], pitch)


class Matrices(Tile):
    """`mma.sync`, on fragments that `ldmatrix` reads."""

    def _load(self, side: int, k_tile: Pointer, lines: int, k: int) -> list[Value]:
        layout, lane, first = self.k_tiles[side], self.lane, self.corner[side]
        if layout.along_lines and self.dtype == float32:
            start = recast(k_tile + layout.at(first + lane // 4, lane % 4), uint32)
            quarters = (fragments.quarter(side, number) for number in range(4))
            return _rounded(
                [start[layout.moved(0, lines + 8 * half, k + 4 * deep) // 4] for half, deep in quarters], self.recipe
            )
        values = fragments.load(layout, k_tile, side, lane, first, lines, k)
        return _rounded(values, self.recipe) if self.dtype == float32 else values

    def _multiply(self, block: list[Register], row: list[Value], column: list[Value]) -> None:
        fragments.multiply(block, row, column, self.dtype)


def _descriptor(layout: KTile, address: Value) -> Value:
    """The address, the distance to the next `width` lines, that to the next 8 rows, and the swizzle."""
    fields = layout.width * ROW_BYTES // 16 << 16 | 8 * ROW_BYTES // 16 << 32 | 1 << 62
    return (address >> 4 & 0x3FFF).astype(uint64) | fields


class Warpgroups(Tile):
    """`wgmma`: four warps multiply 64 rows straight from shared memory, while they go on with other work."""

    is_async = True

    def __init__(self, recipe: Recipe, k_tiles: tuple[KTile, KTile], dtype: DType) -> None:
        super().__init__(recipe, k_tiles, dtype)
        # Through a shuffle the compiler sees that a warp agrees on this, and keeps it in uniform registers.
        warpgroup = Register()
        instruction("shfl.sync.idx.b32", warpgroup, local_id() // (4 * WARP), 0, WARP - 1, 2**WARP - 1)
        self._warpgroup = warpgroup.value

    def _first_row(self, block: int) -> Index:
        warpgroup, warp = divmod(local_id() // WARP, 4)
        return (warpgroup * self.high + block) * _WARPGROUP_ROWS + warp * LINES

    def add(self, lefts: Pointer, rights: Pointer) -> None:
        """On return the K tiles before these are free, and these are still being read."""
        (left, right), type = self.k_tiles, TYPE_NAMES[self.dtype]
        name = f"wgmma.mma_async.sync.aligned.m64n{self.recipe.columns}k16.f32.{type}.{type}"
        rows = _descriptor(left, shared_address(lefts) + self._warpgroup * (self.high * _WARPGROUP_ROWS * ROW_BYTES))
        columns, transposed = (
            _descriptor(right, shared_address(rights)),
            (int(left.along_lines), int(right.along_lines)),
        )
        instruction("wgmma.fence.sync.aligned")
        for k in range(0, left.width, 2 * left.chunk):
            for down, sums in enumerate(self.sums):
                blocks = rows + left.at(down * _WARPGROUP_ROWS, k) // 16, columns + right.at(0, k) // 16
                instruction(name, [register for each in sums for register in each], *blocks, 1, 1, 1, *transposed)
        instruction("wgmma.commit_group.sync.aligned")
        instruction("wgmma.wait_group.sync.aligned", 1)

    def settle(self) -> None:
        every = [register for sums in self.sums for block in sums for register in block]
        instruction("wgmma.wait_group.sync.aligned", 0, holding=every)


TILES: dict[TileKind, Callable[[Recipe, tuple[KTile, KTile], DType], Tile]] = {
    TileKind.CMMA: Fragments,
    TileKind.MMA: Matrices,
    TileKind.WGMMA: Warpgroups,
}
