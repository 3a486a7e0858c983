"""The CPU schedule for thin products. Memory sets their pace, and is fastest when a core reads a few long streams."""

from __future__ import annotations

import operator
from typing import NamedTuple

from ruda.core.dtypes import float32, int64
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    minimum,
    reduce_lanes,
    unrolled,
)
from ruda.kernels.dsl.arguments import index, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, cpu_lanes, is_unit, round_up
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.thin import ThinProduct, left_row, line_of
from ruda.kernels.skeletons.pairs import SINGLE, Steps
from ruda.kernels.skeletons.streams import LINE_BYTES

# What is used again at every step should stay in L1: a block of the left operand, or the sums.
_RESIDENT_BYTES = 24 * 2**10
# A task reads at least this much, so that its streams are long, and there are at most so many for each core.
_LEAST_TASK_BYTES, _TASKS_PER_CORE = 2**20, 8
# Sums are taken in blocks of this many steps, and then over the blocks, so that rounding errors grow slowly.
_BLOCK = 256
# The streams of a matrix that is contiguous along K, and of one that is contiguous along N.
_K_STREAMS, _N_STREAMS = 4, 8
# One row prefetches this many elements ahead. Several take K in shorter blocks, and prefetch the next column's.
_AHEAD = 384


class _Tile(NamedTuple):
    """A work-group reads `streams` places of the matrix side by side, and keeps `capacity` values for each row."""

    rows: int
    streams: int
    lanes: int
    capacity: int
    steps: Steps

    @property
    def pitch(self) -> int:
        """The padding keeps the rows out of each other's sets of L1, and takes what the last stream overruns."""
        return self.capacity + 16


@device
def _finish(product: Product, tile: _Tile, batch: Value, first: Value, width: Value, totals: Pointer) -> None:
    """Put `width` columns from `first` on through the epilogue."""
    epilogue, lanes = product.epilogue, tile.lanes
    for r in range(product.rows):
        row = totals + r * tile.pitch
        for start in range(0, width, lanes):
            if (start + lanes <= width) & epilogue.is_regular(first + start, lanes):
                epilogue.finish(batch, r, first + start, row.load(start, lanes))
            else:
                for c in range(start, minimum(start + lanes, width)):
                    epilogue.finish(batch, r, first + c, row[c])


@device
def _clear(tile: _Tile, sums: Pointer, width: Value) -> None:
    for r in range(tile.rows):
        for c in range(0, width, tile.lanes):
            sums.store(r * tile.pitch + c, constant(0, sums.dtype, tile.lanes))


@device
def _stage(product: Product, tile: _Tile, batch: Value, first: Index, length: Value, staged: Pointer) -> None:
    """Copy a K block of the left operand, which makes it contiguous and widens or pairs its halves."""
    step, steps = product.left.step, tile.steps
    whole = steps.within(length) & -tile.lanes if is_unit(step) else 0
    for r in range(tile.rows):
        row, copy = left_row(product, batch, r) + first * step, staged + r * tile.pitch

        def element(k: Index, row: Pointer = row) -> Value:
            return row[k * step]

        for i in range(0, whole, tile.lanes):
            copy.store(i, steps.load(row, i * steps.k, tile.lanes))
        for i in range(whole, steps.covering(length)):
            copy[i] = steps.factor(element, i, length)


@device
def _dots(tile: _Tile, staged: Pointer, columns: list[Pointer], length: Value, ahead: Value) -> RegisterTile:
    """The dot product of each staged row with each of `columns`. It may prefetch so far `ahead`."""
    lanes, steps, dtype = tile.lanes, tile.steps, float32 if tile.steps.are_pairs else staged.dtype
    cells = [(r, c) for r in unrolled(tile.rows) for c in unrolled(tile.streams)]
    sums, span = (
        RegisterTile(tile.rows, tile.streams, dtype, lanes),
        max(LINE_BYTES // columns[0].dtype.itemsize // steps.k, lanes),
    )

    def add(k: Index) -> None:
        values = [steps.load(column, k * steps.k, lanes) for column in columns]
        for r, c in cells:
            sums[r, c] = steps.add(sums[r, c], staged.load(r * tile.pitch + k, lanes), values[c])

    length = length.astype(int64)
    lines, whole = steps.within(length) & -span, steps.within(length) & -lanes
    for k in range(0, lines, span):
        # With several rows, or halves to widen, too few loads are in flight for the hardware's prefetcher alone.
        for column in columns if tile.rows > 1 or columns[0].dtype != dtype else ():
            (column + ahead).prefetch(k * steps.k)
        for within in unrolled(0, span, lanes):
            add(k + within)
    for k in range(lines, whole, lanes):
        add(k)
    totals = RegisterTile(tile.rows, tile.streams, dtype)
    for r, c in cells:
        totals[r, c] = reduce_lanes(sums[r, c], operator.add)
    for k in range(whole, steps.covering(length)):
        values = [steps.factor(column.load, k, length) for column in columns]
        for r, c in cells:
            totals[r, c] = steps.add(totals[r, c], staged[r * tile.pitch + k], values[c])
    return totals


@kernel(distinct_buffers=True)
def gemm_dots_cpu(product: Product, tile: _Tile, share: Value, blocks: Divisor, block_k: Value, ahead: Value) -> None:
    """The matrix is contiguous along K, so each sum is a dot product. A stream is a run of neighbouring columns."""
    batch, block = blocks.divmod(group_id())
    first = block * share
    width = minimum(share, product.columns - first)
    per_stream = (width + tile.streams - 1) // tile.streams
    staged, totals = [local_array(x, tile.rows * tile.pitch) for x in (tile.steps.dtype(product.dtype), product.dtype)]
    _clear(tile, totals, per_stream * tile.streams)
    for start in range(0, product.run, block_k):
        length = minimum(block_k, product.run - start)
        _stage(product, tile, batch, start, length, staged)
        for step in range(per_stream):
            slots = [c * per_stream + step for c in unrolled(tile.streams)]
            columns = [line_of(product.right, batch, first + minimum(slot, width - 1)) + start for slot in slots]
            sums = _dots(tile, staged, columns, length, ahead)
            for r in unrolled(tile.rows):
                for c, slot in enumerate(slots):
                    totals[r * tile.pitch + slot] += sums[r, c]
    _finish(product, tile, batch, first, width, totals)


@device
def _add_rows(
    product: Product, tile: _Tile, lefts: list[Pointer], first: Pointer, ks: list[Index], width: Value, sums: Pointer
) -> None:
    """Add the rows `ks` of the matrix, scaled, to each row of `sums`."""
    step = product.right.step
    scales = [[row[k * product.left.step].astype(product.dtype) for k in ks] for row in lefts]
    sources = [first + k * step for k in ks]
    whole = width - width % tile.lanes
    for start, stop, lanes in ((0, whole, tile.lanes), (whole, width, 1)):
        for c in range(start, stop, lanes):
            values = [source.load(c, lanes) for source in sources]
            for source in sources if lanes > 1 else ():
                source.prefetch(c + step)
            for r, factors in enumerate(scales):
                total = sums.load(r * tile.pitch + c, lanes)
                for factor, value in zip(factors, values, strict=True):
                    total += factor * value
                sums.store(r * tile.pitch + c, total)


@kernel(distinct_buffers=True)
def gemm_rows_cpu(product: Product, tile: _Tile, share: Value, blocks: Divisor) -> None:
    """The matrix is contiguous along N, so its rows are scaled and added up. A stream is a run of neighbouring rows."""
    batch, block = blocks.divmod(group_id())
    column = block * share
    width = minimum(share, product.columns - column)
    lefts, first = [left_row(product, batch, r) for r in unrolled(tile.rows)], line_of(product.right, batch, column)
    sums, totals = [local_array(product.dtype, tile.rows * tile.pitch) for _ in unrolled(2)]
    _clear(tile, totals, width)
    for start in range(0, product.run, _BLOCK * tile.streams):
        stop = minimum(start + _BLOCK * tile.streams, product.run)
        per_stream = (stop - start) // tile.streams
        _clear(tile, sums, width)
        for k in range(start, start + per_stream):
            _add_rows(product, tile, lefts, first, [k + i * per_stream for i in unrolled(tile.streams)], width, sums)
        for k in range(start + per_stream * tile.streams, stop):
            _add_rows(product, tile, lefts, first, [k], width, sums)
        for r in range(tile.rows):
            for at in range(r * tile.pitch, r * tile.pitch + width, tile.lanes):
                totals.store(at, totals.load(at, tile.lanes) + sums.load(at, tile.lanes))
    _finish(product, tile, batch, column, width, totals)


def emit(plan: Builder, thin: ThinProduct) -> bool:
    """False if the general kernel would be faster."""
    runtime, (product, rows, is_k_major) = plan.runtime, thin
    (batches, _, columns, k), limits = product.sizes(), runtime.limits
    lanes, cores = cpu_lanes(runtime, product.dtype), limits.compute_units
    if is_k_major and k < 2 * lanes:
        return False
    capacity = min(_RESIDENT_BYTES, limits.local_bytes // 4) // product.dtype.itemsize // rows // lanes * lanes
    # Cutting the columns of a matrix that is contiguous along N cuts every stream into pieces, so it is done least.
    worthwhile = batches * columns * k * product.right.data.dtype.itemsize // _LEAST_TASK_BYTES if is_k_major else 0
    tasks = max(min(worthwhile, _TASKS_PER_CORE * cores), batches * ceil_div(columns, capacity), 1)
    share = round_up(ceil_div(columns, ceil_div(round_up(tasks, cores), max(batches, 1))), lanes)
    blocks = ceil_div(columns, share)
    if is_k_major:
        chosen, streams = gemm_dots_cpu, min((limits.vector_registers - _K_STREAMS) // rows, _K_STREAMS)
        steps = Steps.of(runtime, product.left.data.dtype, product.right.data.dtype)
        block_k = round_up(ceil_div(k, ceil_div(k, capacity * steps.k)), lanes * steps.k)
        ahead = product.right.line_stride() if rows > 1 else _AHEAD
        options = {"block_k": size(block_k), "ahead": index(ahead)}
    else:
        chosen, streams, steps, options = gemm_rows_cpu, _N_STREAMS, SINGLE, {}
    plan.launch(
        chosen,
        batches * blocks,
        1,
        product.work(),
        product=product,
        tile=_Tile(rows, streams, lanes, capacity, steps),
        share=size(share),
        blocks=Divisor.of(blocks),
        **options,
    )
    return True
