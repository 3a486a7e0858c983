"""The CPU schedule: a register tile, a packed block of the right operand in L2, and the left one in L1."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruda.core.dtypes import compute_type, float32, uint32
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    maximum,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.intrinsics import as_value, recast, spill_registers, unrolled_if_known
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, lane_numbers
from ruda.kernels.skeletons.gemm.cpu_packing import KBlock, Packer
from ruda.kernels.skeletons.gemm.cpu_transposing import TransposingPacker
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.views import Transposed
from ruda.kernels.skeletons.pairs import SINGLE, Steps, paired
from ruda.kernels.skeletons.streams import LINE_BYTES

_MOST_LANES = 16


class Tile(NamedTuple):
    """The sums that stay in registers: `rows` by `vectors` vectors of `lanes`. They take K in `steps`."""

    rows: int
    vectors: int
    lanes: int
    steps: Steps = SINGLE

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def staged_rows(self) -> int:
        """A left operand is packed this many rows at a time: whole tiles, and whole vectors."""
        return math.lcm(self.rows, self.lanes)

    @property
    def table_lanes(self) -> int:
        return 1 << (self.rows - 1).bit_length()


class Scratch(NamedTuple):
    """The most that a work-group keeps in local memory, in factors, steps and taps."""

    panels: int
    sums: int
    block_k: int
    taps: int


@dataclass(frozen=True)
class Ahead:
    """What the inner loop prefetches, where the hardware's prefetcher falls behind.

    With `weights`, that is the next block of a right operand that is packed already. Otherwise it is the
    next tile's rows, which start `distance` after this one's and are covered at `pace` elements a step.
    """

    weights: Value | bool
    distance: Value
    pace: Value


@dataclass(frozen=True)
class Blocks:
    """A work-group owns `rows` by `columns` sums, and takes K `taps` by `run` at a time.

    Either is a Python int if it is the whole; `run` is then short enough to unroll. An operand with no packer is
    read where it is. With a `part`, a work-group takes that much of the run, and each part of each batch is a batch
    of the output. The `grid` has the blocks of columns outermost, unless it goes `by_rows`. Without `ahead`, the inner
    loop prefetches so many `fetched` operands, the left one first, whose lines must be adjacent.
    """

    grid: Shape
    rows: Value
    columns: Value
    taps: Index
    run: Index
    left: Packer | TransposingPacker | None
    right: Packer | TransposingPacker | None
    ahead: Ahead | None
    part: Value | None
    by_rows: Value
    fetched: int


class _Rows(NamedTuple):
    """Where a register tile's rows are: at offsets that a table lists for each tap, or side by side.

    Only the first `remaining` are within the product. The factors of a row lie `step` apart.
    """

    remaining: Value
    data: Pointer
    step: Index
    table: Pointer | None = None
    zeros: Pointer | None = None

    def runs(self, tile: Tile, tap: Index, steps: Index) -> list[Pointer]:
        if self.table is None:
            start = self.data + tap * steps * self.step
            return [start + row for row in range(tile.rows)]
        offsets = [self.table[tap * tile.table_lanes + row] for row in range(tile.rows)]
        if self.zeros is None:
            return [self.data + offset for offset in offsets]
        return [where(offset == _outside(offset), self.zeros, self.data + offset) for offset in offsets]


def _outside(offset: Value) -> int:
    """The table's entry for a run of padding."""
    return int(np.iinfo(offset.dtype).min)


@device
def _list_runs(product: Product, tile: Tile, batch: Index, row: Index, k_block: KBlock, table: Pointer) -> None:
    view = product.left
    assert not isinstance(view, Transposed)
    located = view.locate(batch, minimum(row + lane_numbers(tile.table_lanes), product.rows - 1))
    for tap in unrolled_if_known(k_block.taps):
        offsets, inside = view.run(located, k_block.first_tap + tap)
        table.store(tap * tile.table_lanes, where(inside, offsets + k_block.first * view.step, _outside(offsets)))


def _accumulate(
    sums: RegisterTile, tile: Tile, runs: list[Pointer], at: Index, panel: Pointer, is_half: bool = False
) -> None:
    """Add one step of K to a register tile. If it `is_half`, the runs end in the middle of a pair."""
    # Loaded once and used by every row: this reuse is what keeps the FMA units busy.
    columns = [panel.load(v * tile.lanes, tile.lanes) for v in range(tile.vectors)]
    for row, run in enumerate(runs):
        scale = paired(run[at], constant(0, float32)) if is_half else tile.steps.load(run, at)
        for v, column in enumerate(columns):
            sums[row, v] = tile.steps.add(sums[row, v], scale, column)


@device
def accumulate(
    sums: RegisterTile,
    tile: Tile,
    runs: list[Pointer],
    step: Index,
    panel: Pointer,
    length: Value,
    upcoming: Pointer | None,
    pace: Index,
    is_strided: bool = False,
) -> None:
    """Add `length` steps, and prefetch from `upcoming` at `pace` elements a step, as far as that keeps up.

    The prefetches cover a stretch of memory or, if it `is_strided`, one cache line for each element of K.
    It is unrolled because a core that is shared with another thread runs short of decoding before it does of FMAs.
    """
    length, at_once = length.astype(np.int64), 4 if tile.rows * tile.vectors <= 16 else 2
    whole, line = length & -at_once, LINE_BYTES // panel.dtype.itemsize
    # A narrow tile has few FMAs to hide a prefetch behind, and little to fetch.
    steps_per_line = 2 if tile.width <= line else 1
    for k in range(0, whole, at_once):
        here, columns = [run + k * step for run in runs], panel + k * tile.width
        for i in unrolled(at_once):
            if upcoming is not None and is_strided:
                for within in unrolled(tile.steps.k):
                    upcoming.prefetch(((k + i) * tile.steps.k + within) * pace)
            elif upcoming is not None and i % steps_per_line == 0:
                (upcoming + k * pace).prefetch(i // steps_per_line * line)
            _accumulate(sums, tile, here, i * step, columns + i * tile.width)
    for k in range(whole, length):
        _accumulate(sums, tile, runs, k * step, panel + k * tile.width)


@device
def _multiply(
    tile: Tile,
    rows: _Rows,
    panel: Pointer,
    tap_pitch: Index,
    k_block: KBlock,
    ahead: Ahead | None,
    to_next_block: Index,
    strip: tuple[Pointer, Index] | None,
) -> RegisterTile:
    spill_registers()
    dtype, is_in_place = float32 if tile.steps.are_pairs else compute_type(panel.dtype), rows.table is not None
    sums = RegisterTile(tile.rows, tile.vectors, dtype, tile.lanes)
    length = (tile.steps.within if is_in_place else tile.steps.covering)(k_block.length)
    for tap in range(k_block.taps):
        runs = rows.runs(tile, tap, length)
        weights = panel + tap * tap_pitch
        if isinstance(length, int):
            for k in unrolled(length):
                _accumulate(sums, tile, runs, k * rows.step, weights + k * tile.width)
        elif ahead is None:
            start, step = strip or (None, 0)
            accumulate(sums, tile, runs, rows.step, weights, length, start, step, is_strided=True)
        else:
            next_rows = runs[0] + ahead.distance
            next_rows = recast(next_rows, uint32) if tile.steps.are_pairs else next_rows
            if isinstance(ahead.weights, bool):
                upcoming = weights + to_next_block if ahead.weights else next_rows
            else:
                upcoming = where(ahead.weights, weights + to_next_block, next_rows)
            # Beside prepared weights the rows are often few, and a last tile that is half empty then counts.
            if ahead.weights is not False and rows.remaining <= tile.rows // 2:
                accumulate(sums, tile, runs[: tile.rows // 2], rows.step, weights, length, upcoming, ahead.pace)
            else:
                accumulate(sums, tile, runs, rows.step, weights, length, upcoming, ahead.pace)
        if tile.steps.are_pairs and is_in_place and k_block.length % 2 == 1:
            _accumulate(sums, tile, runs, length * rows.step, weights + length * tile.width, is_half=True)
    return sums


@device
def _finish(product: Product, tile: Tile, batch: Index, row: Index, column: Index, sums: Pointer) -> None:
    """Put a tile that is in memory through the epilogue."""
    rows, epilogue = minimum(product.rows - row, tile.rows), product.epilogue
    if (column + tile.width <= product.columns) & epilogue.is_regular(column, tile.width):
        # Two vectors at a time overlap the latencies of a long formula.
        lanes = tile.lanes if tile.vectors % 2 else min(2 * tile.lanes, _MOST_LANES)
        for r in range(rows):
            for first in unrolled(0, tile.width, lanes):
                epilogue.finish(batch, row + r, column + first, sums.load(r * tile.width + first, lanes))
        return
    for start in range(0, minimum(product.columns - column, tile.width), tile.lanes):
        # The last vector steps back over the one before, if there is one.
        first = maximum(minimum(start, product.columns - column - tile.lanes), 0)
        count = product.columns - column - first
        if (count >= tile.lanes) & epilogue.is_regular(column + first, tile.lanes):
            for r in range(rows):
                epilogue.finish(batch, row + r, column + first, sums.load(r * tile.width + first, tile.lanes))
        else:
            for r in range(rows):
                for c in range(first, first + minimum(count, tile.lanes)):
                    epilogue.finish(batch, row + r, column + c, sums[r * tile.width + c])


@device
def _retire(
    product: Product,
    tile: Tile,
    batch: Index,
    row: Index,
    column: Index,
    sums: RegisterTile,
    slot: Pointer,
    is_first: Value | bool,
    is_last: Value | bool,
) -> None:
    """Add the earlier blocks' sums from `slot`, and keep the result there or, after the last block, store it."""
    cells = [(r, v, r * tile.width + v * tile.lanes) for r in unrolled(tile.rows) for v in unrolled(tile.vectors)]
    if not is_first:
        for r, v, at in cells:
            sums[r, v] += slot.load(at, tile.lanes)
    is_whole = (row + tile.rows <= product.rows) & (column + tile.width <= product.columns)
    if product.epilogue.is_short() and is_last & is_whole & product.epilogue.is_regular(column, tile.width):
        for r, v, _ in cells:
            product.epilogue.finish(batch, row + r, column + v * tile.lanes, sums[r, v])
    else:
        for r, v, at in cells:
            slot.store(at, sums[r, v])
        if is_last:
            _finish(product, tile, batch, row, column, slot)


def _next_strip(
    product: Product,
    tile: Tile,
    blocks: Blocks,
    batch: Index,
    corner: tuple[Index, Index],
    tile_at: tuple[Index, Index],
    k_block: KBlock,
) -> tuple[Pointer, Index]:
    """Where the strip starts that a tile prefetches, one cache line wide and a block of K long, and its step.

    The first tiles of a stage of rows take the left operand's next stage. The others take the right one's next block.
    """
    left: Any = product.left
    right: Any = product.right
    (first_row, first_column), (row, column), height = corner, tile_at, tile.staged_rows
    line, next_k = LINE_BYTES // left.data.dtype.itemsize, k_block.first + k_block.length
    stage, within = divmod(as_value(row - first_row), height)
    across, left_strips = blocks.columns // tile.width, ceil_div(height, line)
    number = within // tile.rows * across + (column - first_column) // tile.width
    following = first_row + (stage + 1) * height
    is_last = following >= minimum(first_row + blocks.rows, product.rows)
    first = left.locate(batch, where(is_last, first_row, following)) + where(is_last, next_k, k_block.first) * left.step
    start, step = left.data + (first + number * line), where(number < left_strips, left.step, 0)
    if blocks.fetched == 1:
        return start, step
    spare = (stage * (height // tile.rows * across - left_strips) + number - left_strips) * line
    takes_right = (number >= left_strips) & (spare < blocks.columns)
    right_start = right.data + (right.locate(batch, as_value(first_column)) + spare + next_k * right.step)
    return where(takes_right, right_start, start), where(takes_right, right.step, step)


@kernel(distinct_buffers=True)
def gemm_cpu(product: Product, tile: Tile, blocks: Blocks, scratch: Scratch, zeros: Pointer | None) -> None:
    left: Any = product.left
    right: Any = product.right
    dtype, steps = product.dtype, tile.steps
    plane, outer, inner = blocks.grid.coordinates(group_id())
    row_block, column_block = where(blocks.by_rows, outer, inner), where(blocks.by_rows, inner, outer)
    batch: Index = plane
    begin: Index = 0
    end = product.run
    if blocks.part is not None:
        part, batch = divmod(as_value(plane), product.batches)
        begin, end = part * blocks.part, minimum((part + 1) * blocks.part, end)
    first_row, first_column = row_block * blocks.rows, column_block * blocks.columns
    last_row = minimum(first_row + blocks.rows, product.rows)
    last_column = minimum(first_column + blocks.columns, product.columns)

    packed = local_array(steps.dtype(dtype), scratch.panels)
    staged = local_array(packed.dtype, scratch.block_k * tile.staged_rows)
    partials = local_array(dtype, scratch.sums)
    table = local_array(product.rows.dtype, scratch.taps * tile.table_lanes)
    tap_blocks = (product.taps + blocks.taps - 1) // blocks.taps
    has_all_taps = isinstance(blocks.taps, int)
    # With an empty K there is still one block, of zeros, to put through the epilogue.
    run_blocks = maximum((end - begin + blocks.run - 1) // blocks.run, 1)

    tap_pitch: Index
    panel_pitch: Index
    for block in range(tap_blocks * run_blocks):
        first_tap, first = block % tap_blocks * blocks.taps, begin + block // tap_blocks * blocks.run
        k_block = KBlock(
            0 if has_all_taps else first_tap,
            product.taps if has_all_taps else minimum(blocks.taps, product.taps - first_tap),
            first,
            blocks.run if isinstance(blocks.run, int) else minimum(blocks.run, end - first),
        )
        is_last, height = block == tap_blocks * run_blocks - 1, steps.covering(k_block.length)
        if blocks.right is None:
            start, _ = right.run(right.locate(batch, as_value(first_column)), k_block.first_tap)
            panels, tap_pitch = right.data + (start + first * tile.width), steps.covering(product.run) * tile.width
            panels = recast(panels, uint32) if steps.are_pairs else panels
            panel_pitch = tap_pitch * product.taps
        else:
            blocks.right.pack(right, batch, (first_column, last_column), k_block, packed, tile.width, tile.lanes)
            panels, tap_pitch = packed, height * tile.width
            panel_pitch = tap_pitch * k_block.taps

        to_next_panels = blocks.columns * product.taps * steps.covering(product.run) - steps.within(first) * tile.width
        to_next_block = where(is_last, to_next_panels, steps.covering(blocks.run) * tile.width)
        slot = partials
        for row in range(first_row, last_row, tile.rows):
            if blocks.left is None:
                _list_runs(product, tile, batch, row, k_block, table)
                rows = _Rows(last_row - row, left.data, left.step * steps.k, table, zeros)
            else:
                within = (row - first_row) % tile.staged_rows
                if within == 0:
                    lines = row, minimum(row + tile.staged_rows, last_row)
                    blocks.left.pack(left, batch, lines, k_block, staged, tile.staged_rows, tile.lanes)
                rows = _Rows(last_row - row, staged + within, tile.staged_rows)

            # Each row of tiles fetches its share of the next block, so that memory is busy all the time.
            share = (row - first_row) // tile.rows * height * (blocks.ahead.pace if blocks.ahead else 0)
            panel = panels
            for column in range(first_column, last_column, tile.width):
                if is_last:
                    for r in unrolled(tile.rows):
                        for c in unrolled(0, tile.width, LINE_BYTES // dtype.itemsize):
                            product.epilogue.prefetch(plane, row + r, column + c)
                corner, tile_at = (first_row, first_column), (row, column)
                strip = _next_strip(product, tile, blocks, batch, corner, tile_at, k_block) if blocks.fetched else None
                sums = _multiply(tile, rows, panel, tap_pitch, k_block, blocks.ahead, to_next_block + share, strip)
                _retire(product, tile, plane, row, column, sums, slot, block == 0, is_last)
                panel += panel_pitch
                slot += where(tap_blocks * run_blocks > 1, tile.rows * tile.width, 0)
