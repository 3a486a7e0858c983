"""The GPU schedule: K tiles of both operands in double-buffered shared memory, and a register tile per thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core.dtypes import int32
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    local_id,
    minimum,
    shuffle,
    unrolled,
    where,
)
from ruda.kernels.dsl.intrinsics import Raw, compiler_unrolled, leave_room_for, local_barrier
from ruda.kernels.skeletons.axes import Divisor, Index, Shape
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import Split
from ruda.kernels.skeletons.gemm.views import Transposed, View

# Threads read shared memory, and write the output, this many neighbouring lines at a time.
QUAD = 4
# A warp that reads along the runs covers this much of K, and as many lines as it can. With K tile rows
# that are QUAD longer than a multiple of 32, its transposing stores then fall in 32 different banks.
_K_PER_WARP = 8


class Tile(NamedTuple):
    """A work-group owns `rows` by `columns` sums, and each thread `thread_rows` by `thread_columns`."""

    rows: int
    columns: int
    block_k: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * self.columns // self.thread_columns

    @property
    def shared_elements(self) -> int:
        return 2 * self.block_k * (self.rows + self.columns + 2 * QUAD)


class Access(NamedTuple):
    """How an operand is read: neighbouring threads and `lanes` go across its lines, or along its runs.

    If it is `branchless`, a thread reads the operand's first element in place of a zero, and replaces it later.
    """

    along_lines: bool
    lanes: int
    branchless: bool


class _Fetched(NamedTuple):
    raw: Value
    wanted: Value | bool


class Runs(NamedTuple):
    """The `length` of a product's runs. If they are `whole_tiles` of K, a tile has one tap, which is found once."""

    length: Divisor
    whole_tiles: bool


@dataclass(frozen=True)
class _Loader:
    """One thread's share in moving K tiles of an operand, `[k][line]`, from global to shared memory."""

    view: View | Transposed
    access: Access
    pitch: int
    lines: list[tuple[Value, Any]]
    ks: list[Value]
    active: Value | bool

    @staticmethod
    def of(
        view: View | Transposed, access: Access, tile: Tile, batch: Index, first: Index, count: Value, width: int
    ) -> _Loader:
        thread, lanes = local_id(), access.lanes
        line_lanes, k_lanes = (lanes, 1) if access.along_lines else (1, lanes)
        nearest = 1 if access.along_lines else max(_K_PER_WARP // lanes, 1)
        across = min(width // line_lanes, tile.threads // nearest)
        deep = min(tile.block_k // k_lanes, tile.threads // across)
        line = thread // nearest % across * line_lanes
        first_k = (thread // (nearest * across) * nearest + thread % nearest) * k_lanes
        # Lines past the end repeat the last one. Their sums are never stored.
        last = (count - 1) & -line_lanes
        lines = [line + step for step in range(0, width, across * line_lanes)]
        return _Loader(
            view,
            access,
            width + QUAD,
            lines=[(at, view.locate(batch, minimum(first + at, last))) for at in lines],
            ks=[first_k + step for step in range(0, tile.block_k, deep * k_lanes)],
            active=True if across * deep == tile.threads else thread < across * deep,
        )

    @property
    def _raw(self) -> Raw:
        return Raw(self.view.data.dtype, self.access.lanes)

    @device
    def _read(self, offsets: list[Value], wanted: Value) -> list[_Fetched]:
        if self.access.branchless:
            safe = [offset * wanted.astype(offset.dtype) for offset in offsets]
            return [_Fetched(self._raw.load(self.view.data, offset), wanted) for offset in safe]
        values = RegisterTile(len(offsets), 1, self._raw.zeros().dtype, self._raw.zeros().lanes)
        if wanted & self.active:
            for i, offset in enumerate(offsets):
                values[i, 0] = self._raw.load(self.view.data, offset)
        return [_Fetched(values[i, 0], True) for i in unrolled(len(offsets))]

    def _fetch_line(self, product: Product, runs: Runs, located: Any, first: Index, end: Value) -> list[_Fetched]:
        view = self.view
        if runs.whole_tiles and not isinstance(view, Transposed):
            tap, start = runs.length.divmod(first)
            offset, inside = view.run(located, tap)
            return self._read([offset + (start + k) * view.step for k in self.ks], inside & (first < end))
        return [self._fetch_one(product, runs, located, first + k, end) for k in self.ks]

    def _fetch_one(self, product: Product, runs: Runs, located: Any, k: Value, end: Value) -> _Fetched:
        view = self.view
        if isinstance(view, Transposed):
            offset, inside = view.element(located, k)
        else:
            tap, within = (0, k) if product.taps == 1 else runs.length.divmod(k)
            offset, inside = view.run(located, tap)
            offset += within * view.step
        return self._read([offset], inside & (k < end))[0]

    def fetch(self, product: Product, runs: Runs, first: Index, end: Value) -> list[_Fetched]:
        """This thread's part of the K tile at K = `first`, raw, with zeros for padding and from `end` on."""
        return [value for _, located in self.lines for value in self._fetch_line(product, runs, located, first, end)]

    @device
    def deposit(self, fetched: list[_Fetched], k_tile: Pointer) -> None:
        slots = [k * self.pitch + line for line, _ in self.lines for k in self.ks]
        if self.active:
            for slot, (raw, wanted) in zip(slots, fetched, strict=True):
                value = self._raw.converted(where(wanted, raw, 0) if self.access.branchless else raw)
                if not self.access.along_lines:
                    for lane in unrolled(value.lanes):
                        k_tile[slot + lane * self.pitch] = value[lane]
                elif value.lanes <= QUAD:
                    k_tile.store(slot, value, aligned=value.lanes > 1)
                else:
                    for lane in unrolled(0, value.lanes, QUAD):
                        k_tile.store(slot + lane, shuffle(value, value, range(lane, lane + QUAD)), aligned=True)


def _thread_origin(tile: Tile) -> tuple[Value, Value]:
    """A warp is 4 threads high and 8 wide, so that each of its reads of a K tile is one transaction."""
    warp, lane = divmod(local_id(), 32)
    down, across = divmod(warp, tile.columns // tile.thread_columns // 8)
    return (down * 4 + lane // 8) * QUAD, (across * 8 + lane % 8) * QUAD


def _quads(size: int, per_thread: int) -> range:
    """A thread's quads are spread evenly over the tile, so that its neighbours' lie beside each."""
    return range(0, size, size * QUAD // per_thread)


@device
def _accumulate(sums: RegisterTile, tile: Tile, lefts: Pointer, rights: Pointer) -> None:
    for k in compiler_unrolled(tile.block_k):
        rows = [lefts.load(k * (tile.rows + QUAD) + q, QUAD, aligned=True) for q in _quads(tile.rows, tile.thread_rows)]
        columns = [
            rights.load(k * (tile.columns + QUAD) + q, QUAD, aligned=True)
            for q in _quads(tile.columns, tile.thread_columns)
        ]
        for r in unrolled(tile.thread_rows):
            for v, column in enumerate(columns):
                sums[r, v] += rows[r // QUAD][r % QUAD] * column


@kernel(distinct_buffers=True)
def gemm_gpu(
    product: Product,
    tile: Tile,
    grid: Shape,
    runs: Runs,
    accesses: tuple[Access, Access],
    aligned: bool,
    split: Split | None,
) -> None:
    if tile.threads == 256 and product.dtype.itemsize == 4 and aligned and min(each.lanes for each in accesses) >= QUAD:
        # Each then has 128 registers, which is enough unless it gathers. One computes while the other is at a barrier.
        leave_room_for(2)
    part, batch, row_block, column_block = grid.coordinates(group_id())
    first_row, first_column = row_block * tile.rows, column_block * tile.columns
    begin, end = constant(0, int32), product.run * product.taps
    if split is not None:
        begin, end = part * split.k_per_part, minimum((part + 1) * split.k_per_part, end)

    left = _Loader.of(product.left, accesses[0], tile, batch, first_row, product.rows, tile.rows)
    right = _Loader.of(product.right, accesses[1], tile, batch, first_column, product.columns, tile.columns)
    left_size, right_size = tile.block_k * left.pitch, tile.block_k * right.pitch
    lefts, rights = local_array(product.dtype, 2 * left_size), local_array(product.dtype, 2 * right_size)
    next_left, next_right = [loader.fetch(product, runs, begin, end) for loader in (left, right)]

    row, column = _thread_origin(tile)
    sums = RegisterTile(tile.thread_rows, tile.thread_columns // QUAD, product.dtype, QUAD)
    stage, first = 0, begin
    # If this loop could be skipped, Intel's compiler would convert all the sums to halves at once, and spill them.
    while True:
        # Slower threads may still be reading the other buffers.
        left.deposit(next_left, lefts + stage * left_size)
        right.deposit(next_right, rights + stage * right_size)
        first += tile.block_k
        # The next K tiles travel to registers during the arithmetic. A compiler would move their loads to after it,
        # but for a branch or a barrier between the two.
        if not accesses[0].branchless:
            local_barrier()
        next_left, next_right = [loader.fetch(product, runs, first, end) for loader in (left, right)]
        if accesses[0].branchless:
            local_barrier()
        # This comes last. LLVM would move it past a later branch, and so keep a whole K tile in registers.
        _accumulate(sums, tile, lefts + (stage * left_size + row), rights + (stage * right_size + column))
        stage ^= 1
        if first >= end:
            break

    # Rows rotate through the top of the tile, which costs nothing once the loop is unrolled.
    for r in compiler_unrolled(tile.thread_rows):
        at_row = first_row + row + r // QUAD * _quads(tile.rows, tile.thread_rows).step + r % QUAD
        for v, quad in enumerate(_quads(tile.columns, tile.thread_columns)):
            at_column = first_column + column + quad
            if (at_row < product.rows) & (at_column < product.columns):
                if split is not None:
                    slot = split.at(product, part, batch, at_row, at_column)
                    split.partials.data.store(slot, sums[0, v], aligned=True)
                elif aligned:
                    product.epilogue.finish(batch, at_row, at_column, sums[0, v], aligned=True)
                else:
                    _finish_lanes(product, batch, at_row, at_column, sums[0, v])
            for below in unrolled(1, tile.thread_rows):
                sums[below - 1, v] = sums[below, v]


@device
def _finish_lanes(product: Product, batch: Index, row: Value, column: Value, totals: Value) -> None:
    for lane in compiler_unrolled(QUAD):
        if column + lane < product.columns:
            product.epilogue.finish(batch, row, column + lane, totals[0])
        totals = shuffle(totals, totals, (1, 2, 3, 0))
