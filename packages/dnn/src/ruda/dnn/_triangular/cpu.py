"""Forward substitution on a CPU: a panel of columns stays in local memory, and a tile of its rows in registers."""

from dataclasses import dataclass

from ruda.core.dtypes import DType, compute_type
from ruda.dnn._triangular.block import Block, Matrices
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, RegisterTile, Value, device, group_id, kernel, local_array, minimum, unrolled
from ruda.kernels.skeletons.axes import Index, cpu_lanes

_MOST_ROWS, _TILE_ROWS = 64, 4


@dataclass(frozen=True)
class Tiling:
    """A block has at most `rows` rows, and a panel is `vectors` vectors wide."""

    rows: int
    vectors: int
    lanes: int
    group = 1

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def tiling(runtime: Runtime, dtype: DType, n: int, k: int) -> Tiling:
    lanes = cpu_lanes(runtime, dtype)
    return Tiling(_MOST_ROWS, 2 if k > lanes else 1, lanes)


@device
def _load_panel(panel: Pointer, b: Matrices, source: Pointer, n: Value, columns: Value, tiling: Tiling) -> None:
    """The columns beyond the last are zeros, and so are the rows that fill the last tile."""
    if b.column_stride == 1 and columns == tiling.columns:
        for i in range(n):
            for at in unrolled(0, tiling.columns, tiling.lanes):
                panel.store(i * tiling.columns + at, source.load(i * b.row_stride + at, tiling.lanes))
    else:
        for at in range(n * tiling.columns):
            panel[at] = 0
        for j in range(columns):
            for i in range(n):
                panel[i * tiling.columns + j] = source[i * b.row_stride + j * b.column_stride]
    for at in range(n * tiling.columns, (n + -n % _TILE_ROWS) * tiling.columns):
        panel[at] = 0


@device
def _store_panel(panel: Pointer, x: Matrices, target: Pointer, n: Value, columns: Value, tiling: Tiling) -> None:
    if x.column_stride == 1 and columns == tiling.columns:
        for i in range(n):
            for at in unrolled(0, tiling.columns, tiling.lanes):
                target.store(i * x.row_stride + at, panel.load(i * tiling.columns + at, tiling.lanes))
    else:
        for j in range(columns):
            for i in range(n):
                target[i * x.row_stride + j * x.column_stride] = panel[i * tiling.columns + j]


@device
def _solve_tile(panel: Pointer, block: Block, a: Pointer, first: Index, tiling: Tiling) -> None:
    """The rows from `first` on, given those before. Rows beyond the last repeat its coefficients, and are not used."""
    lanes, vectors, last, step = tiling.lanes, tiling.vectors, block.n - 1, block.a.column_stride
    rows = [a + minimum(first + r, last) * block.a.row_stride for r in range(_TILE_ROWS)]
    acc = RegisterTile(_TILE_ROWS, vectors, panel.dtype, lanes)
    for j in range(first):
        known = [panel.load(j * tiling.columns + v * lanes, lanes) for v in range(vectors)]
        for r in unrolled(_TILE_ROWS):
            coefficient = rows[r][j * step]
            for v in unrolled(vectors):
                acc[r, v] += coefficient * known[v]
    for r in unrolled(_TILE_ROWS):
        row, column = panel + (first + r) * tiling.columns, minimum(first + r, last) * step
        for v in unrolled(vectors):
            x = row.load(v * lanes, lanes) - acc[r, v]
            if not block.unitriangular:
                x /= rows[r][column]
            row.store(v * lanes, x)
            for below in unrolled(r + 1, _TILE_ROWS):
                acc[below, v] += rows[below][column] * x


@kernel
def substitute(block: Block, tiling: Tiling) -> None:
    matrix, number = block.panels.divmod(group_id())
    start = number * tiling.columns
    columns = minimum(block.k - start, tiling.columns)
    panel = local_array(compute_type(block.a.data.dtype), tiling.rows * tiling.columns)
    _load_panel(panel, block.b, block.b.at(matrix, 0, start), block.n, columns, tiling)
    a = block.a.at(matrix)
    for first in range(0, block.n, _TILE_ROWS):
        _solve_tile(panel, block, a, first, tiling)
    _store_panel(panel, block.x, block.x.at(matrix, 0, start), block.n, columns, tiling)
