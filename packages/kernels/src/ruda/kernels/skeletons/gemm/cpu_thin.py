"""The CPU schedule for a few rows times a large matrix, which is read once, in order, and never packed."""

from __future__ import annotations

import operator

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
from ruda.kernels.dsl.arguments import size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, cpu_lanes, cpu_share, is_unit, load_lanes, round_up
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.views import Strided, Transposed, View

_MOST_ROWS = 4
_LEAST_ELEMENTS = 2**14
# Sums are taken in blocks of this many steps, and then over the blocks, so that rounding errors grow slowly.
_BLOCK = 256
_SUM_BYTES = 2**14
_ROWS_AT_ONCE = 8


def _line(view: View | Transposed, batch: Value, line: Value | int) -> Pointer:
    assert isinstance(view, Strided)
    return view.data + view.run(view.locate(batch, constant(line, batch.dtype)), 0)[0]


def _left_rows(product: Product, batch: Value, rows: int) -> list[Pointer]:
    """Rows past the end repeat the last one. Their sums are never stored."""
    return [_line(product.left, batch, minimum(r, product.rows - 1)) for r in range(rows)]


@kernel(distinct_buffers=True)
def gemm_dots_cpu(product: Product, rows: int, together: int, lanes: int, share: Value, blocks: Divisor) -> None:
    """The right operand's columns are contiguous: each sum is a dot product, with the lanes along it."""
    left, right, k_size = product.left, product.right, product.run
    batch, block = blocks.divmod(group_id())
    last = minimum((block + 1) * share, product.columns)
    lefts = _left_rows(product, batch, rows)
    cells = [(r, c) for r in unrolled(rows) for c in unrolled(together)]
    whole = k_size - k_size % lanes
    for column in range(block * share, last, together):
        rights = [_line(right, batch, minimum(column + c, last - 1)) for c in unrolled(together)]
        totals = RegisterTile(rows, together, product.dtype)
        for first in range(0, whole, _BLOCK * lanes):
            sums = RegisterTile(rows, together, product.dtype, lanes)
            for k in range(first, minimum(first + _BLOCK * lanes, whole), lanes):
                scales = [load_lanes(line, k * left.step, left.step, lanes) for line in lefts]
                values = [line.load(k, lanes) for line in rights]
                for r, c in cells:
                    sums[r, c] += scales[r] * values[c]
            for r, c in cells:
                totals[r, c] += reduce_lanes(sums[r, c], operator.add)
        for k in range(whole, k_size):
            for r, c in cells:
                totals[r, c] += lefts[r][k * left.step] * rights[c][k]
        for r, c in cells:
            if (r < product.rows) & (column + c < last):
                product.epilogue.finish(batch, r, column + c, totals[r, c])


@device
def _add_rows(
    product: Product,
    lefts: list[Pointer],
    first: Pointer,
    k: Index,
    count: int,
    width: Value,
    sums: Pointer,
    lanes: int,
) -> None:
    """Add rows `k` to `k + count` of the right operand, scaled, to each row of `sums`."""
    scales = [[line[(k + i) * product.left.step] for i in unrolled(count)] for line in lefts]
    sources = [first + (k + i) * product.right.step for i in unrolled(count)]
    whole = width - width % lanes
    for start, stop, at_once in ((0, whole, lanes), (whole, width, 1)):
        for c in range(start, stop, at_once):
            values = [source.load(c, at_once) for source in sources]
            for r in unrolled(len(lefts)):
                total = scales[r][0] * values[0]
                for i in unrolled(1, count):
                    total += scales[r][i] * values[i]
                sums.store(r * width + c, sums.load(r * width + c, at_once) + total)


@kernel(distinct_buffers=True)
def gemm_rows_cpu(product: Product, rows: int, capacity: int, lanes: int, share: Value, blocks: Divisor) -> None:
    """The right operand's rows are contiguous: they are scaled and added up, with the lanes along them."""
    batch, block = blocks.divmod(group_id())
    column, k_size = block * share, product.run
    width = minimum(share, product.columns - column)
    lefts = _left_rows(product, batch, rows)
    first = _line(product.right, batch, column)
    sums, totals = local_array(product.dtype, capacity), local_array(product.dtype, capacity)
    for i in range(rows * width):
        sums[i] = totals[i] = 0
    for start in range(0, k_size, _BLOCK * _ROWS_AT_ONCE):
        stop = minimum(start + _BLOCK * _ROWS_AT_ONCE, k_size)
        whole = stop - stop % _ROWS_AT_ONCE
        for k in range(start, whole, _ROWS_AT_ONCE):
            _add_rows(product, lefts, first, k, _ROWS_AT_ONCE, width, sums, lanes)
        for k in range(whole, stop):
            _add_rows(product, lefts, first, k, 1, width, sums, lanes)
        for i in range(rows * width):
            totals[i] += sums[i]
            sums[i] = 0
    for r in range(product.rows):
        for c in range(width):
            product.epilogue.finish(batch, r, column + c, totals[r * width + c])


def emit(plan: Builder, product: Product) -> bool:
    """False if the product is not of this kind."""
    runtime, (_, rows, columns, k) = plan.runtime, product.sizes()
    if columns < rows:
        product = product.transposed()
    batches, rows, columns, _ = product.sizes()
    right, lanes = product.right, cpu_lanes(runtime, product.dtype)
    plain = product.taps == 1 and isinstance(product.left, Strided) and isinstance(right, Strided)
    if not (plain and 0 < rows <= _MOST_ROWS and not right.panel):
        return False
    assert isinstance(right, Strided)
    rows = 1 if rows == 1 else _MOST_ROWS
    per_batch = ceil_div(runtime.limits.compute_units, max(batches, 1))

    if is_unit(right.step) and k >= 2 * lanes:
        together = 4 if 4 * rows <= runtime.limits.vector_registers // 2 else 2
        share = round_up(cpu_share(runtime, batches * columns, _LEAST_ELEMENTS // k), together)
        chosen, options = gemm_dots_cpu, {"together": together}
    elif right.lines.stride is not None and is_unit(right.lines.stride) and columns >= lanes and k >= 16:
        capacity = min(_SUM_BYTES, runtime.limits.local_bytes // 4) // product.dtype.itemsize
        most = capacity // rows // lanes * lanes
        share = round_up(ceil_div(columns, round_up(ceil_div(columns, most), per_batch)), lanes)
        chosen, options = gemm_rows_cpu, {"capacity": capacity}
    else:
        return False
    blocks = ceil_div(columns, share)
    plan.launch(
        chosen,
        batches * blocks,
        1,
        product.work(),
        product=product,
        rows=rows,
        lanes=lanes,
        share=size(share),
        blocks=Divisor.of(blocks),
        **options,
    )
    return True
