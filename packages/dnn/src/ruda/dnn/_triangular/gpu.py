"""Forward substitution on a GPU: the triangle is in shared memory, and each item keeps a tile of one column.

At each step the items of one tile finish it and publish it, and those below subtract its share. So there is one barrier
for each tile, and the items of a warp read the same coefficients, 16 bytes at a time.
"""

from dataclasses import dataclass

from ruda.core.dtypes import DType, compute_type
from ruda.dnn._triangular.block import Block
from ruda.kernels import Runtime
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    barrier,
    device,
    group_id,
    kernel,
    local_array,
    local_id,
    unrolled,
    where,
)
from ruda.kernels.skeletons.axes import GPU_ACCESS_BYTES, gpu_group, gpu_local_bytes

# It keeps the rows aligned, and spreads a column over the banks.
_PADDING = 4


@dataclass(frozen=True)
class Tiling:
    """A work-group solves `columns` columns of at most `rows` rows, and each of its items `tile_rows` of one column."""

    rows: int
    columns: int
    tile_rows: int

    @property
    def group(self) -> int:
        return self.rows // self.tile_rows * self.columns

    @property
    def pitch(self) -> int:
        return self.rows + _PADDING


def tiling(runtime: Runtime, dtype: DType, n: int, k: int) -> Tiling:
    """The largest that the device has room for, unless the systems are small or have few columns."""
    columns, tile_rows = (32, 8) if k > 8 else (4, 4)
    for rows in (64, 32, 16) if n > 16 else (16,):
        found = Tiling(rows, max(min(columns, gpu_group(runtime) * tile_rows // rows), 1), tile_rows)
        if rows * (found.pitch + found.columns) * compute_type(dtype).itemsize <= gpu_local_bytes(runtime):
            break
    return found


@device
def _load_triangle(triangle: Pointer, block: Block, a: Pointer, tiling: Tiling) -> None:
    """What is not read is the identity's. Neighbouring items read along the axis whose stride is less."""
    is_by_rows = abs(block.a.column_stride) <= abs(block.a.row_stride)
    for at in range(local_id(), tiling.rows * tiling.rows, tiling.group):
        slow, fast = divmod(at, tiling.rows)
        i, j = where(is_by_rows, slow, fast), where(is_by_rows, fast, slow)
        coefficient = (i == j).astype(triangle.dtype)
        if i < block.n and (j < i or (j == i and not block.unitriangular)):
            coefficient = a[i * block.a.row_stride + j * block.a.column_stride]
        triangle[i * tiling.pitch + j] = coefficient


def _coefficients(row: Pointer, count: int) -> list[Value]:
    lanes = GPU_ACCESS_BYTES // row.dtype.itemsize
    vectors = [row.load(at, lanes, aligned=True) for at in range(0, count, lanes)]
    return [each[lane] for each in vectors for lane in range(lanes)]


@kernel
def substitute(block: Block, tiling: Tiling) -> None:
    dtype, height = compute_type(block.a.data.dtype), tiling.tile_rows
    triangle = local_array(dtype, tiling.rows * tiling.pitch)
    solved = local_array(dtype, tiling.rows * tiling.columns)
    matrix, panel = block.panels.divmod(group_id())
    tile, slot = divmod(local_id(), tiling.columns)
    first, column = tile * height, panel * tiling.columns + slot

    x, b = RegisterTile(height, 1, dtype), block.b.at(matrix, first, column)
    for r in unrolled(height):
        if first + r < block.n and column < block.k:
            x[r, 0] = b[r * block.b.row_stride]
    _load_triangle(triangle, block, block.a.at(matrix), tiling)
    barrier()

    for step in range(0, block.n, height):
        own, published = triangle + first * tiling.pitch + step, solved + step * tiling.columns + slot
        if first == step:
            for r in unrolled(height):
                row = _coefficients(own + r * tiling.pitch, r + 1)
                for j in unrolled(r):
                    x[r, 0] -= row[j] * x[j, 0]
                if not block.unitriangular:
                    x[r, 0] /= row[r]
                published[r * tiling.columns] = x[r, 0]
        barrier()
        if first > step:
            known = [published[j * tiling.columns] for j in range(height)]
            for r in unrolled(height):
                row = _coefficients(own + r * tiling.pitch, height)
                for j in unrolled(height):
                    x[r, 0] -= row[j] * known[j]

    out = block.x.at(matrix, first, column)
    for r in unrolled(height):
        if first + r < block.n and column < block.k:
            out[r * block.x.row_stride] = x[r, 0]
