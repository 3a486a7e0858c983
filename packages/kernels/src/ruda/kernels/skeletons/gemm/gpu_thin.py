"""The GPU schedule for thin products. One launch reads the matrix in coalesced vectors, several in flight a thread."""

from __future__ import annotations

import operator
from typing import NamedTuple

from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    barrier,
    constant,
    device,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import WARP, as_value
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import (
    GPU_ACCESS_BYTES,
    Divisor,
    Index,
    ceil_div,
    gpu_group,
    gpu_local_bytes,
    load_lanes,
    power_of_two_below,
)
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.thin import ThinProduct, left_row, line_of

_QUAD = 4
# Neighbouring threads read at least a whole sector of memory, and if they can a whole cache line.
_SECTOR_BYTES, _LEAST_TEAM = 32, 8
# With this many threads, each with its loads in flight, a multiprocessor draws its share of the bandwidth.
_THREADS_PER_UNIT = 512
# A thread takes at most so many steps along K, which bounds its rounding error. A grid that leaves multiprocessors
# idle takes far fewer, or else it is better to split K among work-groups and pay for a second launch.
_MOST_STEPS, _MOST_STEPS_IF_IDLE = 2**10, 2**5


class _Tile(NamedTuple):
    """A thread has sums for `rows` by `columns`, and issues the loads of `unroll` steps, `lanes` wide, at once."""

    rows: int
    columns: int
    lanes: int
    unroll: int


@device
def _sum(partials: Pointer, count: Value, stride: Index, lanes: int = 1) -> Value:
    """The sum of `count` vectors in local memory."""
    total = constant(0, partials.dtype, lanes)
    for i in range(count):
        total += partials.load(i * stride, lanes, aligned=lanes > 1)
    return reduce_lanes(total, operator.add)


@kernel(distinct_buffers=True)
def gemm_dots_gpu(product: Product, tile: _Tile, team: Divisor, blocks: Divisor, is_left_aligned: bool) -> None:
    """The matrix is contiguous along K. A `team` of neighbouring threads shares the dot products of its columns."""
    (batch, block), (own, member) = blocks.divmod(group_id()), team.divmod(local_id())
    lanes, step, width = tile.lanes, product.left.step, team.divmod(group_size())[0] * tile.columns
    lefts = [left_row(product, batch, r) for r in unrolled(tile.rows)]
    columns = [block * width + own * tile.columns + c for c in unrolled(tile.columns)]
    rights = [line_of(product.right, batch, minimum(column, product.columns - 1)) for column in columns]
    sums = RegisterTile(tile.rows, tile.columns, product.dtype)
    for first in range(member * lanes, product.run, team.size * lanes * tile.unroll):
        ks = [first + i * team.size * lanes for i in unrolled(tile.unroll)]
        clamped = [minimum(k, product.run - lanes) for k in ks]
        loaded = [[right.load(at, lanes, aligned=lanes > 1) for right in rights] for at in clamped]
        for k, at, values in zip(ks, clamped, loaded, strict=True):
            for r, left in enumerate(lefts):
                scales = constant(load_lanes(left, at * step, step, lanes, is_left_aligned), product.dtype, lanes)
                for c, value in enumerate(values):
                    total = sum([scales[lane] * value[lane] for lane in unrolled(lanes)], sums[r, c])
                    sums[r, c] = where(k < product.run, total, sums[r, c])

    # The padding spreads the threads that add up the teams' sums over the banks.
    pitch = group_size() + _QUAD
    partials = local_array(product.dtype, tile.rows * tile.columns * pitch)
    for r in unrolled(tile.rows):
        for c in unrolled(tile.columns):
            partials[(r * tile.columns + c) * pitch + local_id()] = sums[r, c]
    barrier()
    for output in range(local_id(), product.rows * width, group_size()):
        row, within = divmod(as_value(output), width)
        owner, part = divmod(within, tile.columns)
        if block * width + within < product.columns:
            start = partials + ((row * tile.columns + part) * pitch + owner * team.size)
            product.epilogue.finish(batch, row, block * width + within, _sum(start, team.size // _QUAD, _QUAD, _QUAD))


@kernel(distinct_buffers=True)
def gemm_rows_gpu(product: Product, tile: _Tile, across: Divisor, blocks: Divisor, deep: Value) -> None:
    """The matrix is contiguous along N. The threads of a work-group lie `across` its columns, and `deep` along K."""
    (batch, block), (first_k, slot) = blocks.divmod(group_id()), across.divmod(local_id())
    lanes, width, threads = tile.lanes, across.size * tile.lanes, group_size()
    lefts = [left_row(product, batch, r) for r in unrolled(tile.rows)]
    right = line_of(product.right, batch, minimum(block * width + slot * lanes, product.columns - lanes))
    sums = RegisterTile(tile.rows, 1, product.dtype, lanes)
    for first in range(first_k, product.run, deep * tile.unroll):
        ks = [first + i * deep for i in unrolled(tile.unroll)]
        clamped = [minimum(k, product.run - 1) for k in ks]
        loaded = [right.load(at * product.right.step, lanes, aligned=lanes > 1) for at in clamped]
        for k, at, value in zip(ks, clamped, loaded, strict=True):
            for r, left in enumerate(lefts):
                scale = left[at * product.left.step].astype(product.dtype)
                sums[r, 0] = where(k < product.run, sums[r, 0] + scale * value, sums[r, 0])

    # `width` divides the work-group, so elements that lie a work-group apart belong to one column.
    vectors, partials = local_array(product.dtype, threads * lanes), local_array(product.dtype, tile.rows * threads)
    for r in unrolled(tile.rows):
        vectors.store(local_id() * lanes, sums[r, 0], aligned=lanes > 1)
        barrier()
        own, *others = [vectors[i * threads + local_id()] for i in unrolled(lanes)]
        partials[r * threads + local_id()] = sum(others, own)
        barrier()
    for output in range(local_id(), product.rows * width, threads):
        row, within = divmod(as_value(output), width)
        if block * width + within < product.columns:
            total = _sum(partials + (row * threads + within), deep // lanes, width)
            product.epilogue.finish(batch, row, block * width + within, total)


def emit(plan: Builder, thin: ThinProduct) -> bool:
    """False if the general kernel would be faster."""
    runtime, (product, rows, is_k_major) = plan.runtime, thin
    (batches, _, columns, k), units = product.sizes(), runtime.limits.compute_units
    itemsize, threads = product.right.data.dtype.itemsize, gpu_group(runtime, 128 if is_k_major else 256)
    lanes = GPU_ACCESS_BYTES // itemsize
    if (k if is_k_major else columns) % lanes or not product.right.is_aligned(lanes, not is_k_major):
        lanes = 1
    if threads < WARP or (2 * rows + lanes) * (threads + _QUAD) * product.dtype.itemsize > gpu_local_bytes(runtime):
        return False

    if is_k_major:
        # Each row of the left operand comes from the cache once for each thread's columns, so several rows take two.
        tile = _Tile(rows, 1, lanes, unroll=4) if rows == 1 else _Tile(rows, 2, lanes, unroll=2)
        filling = units * _THREADS_PER_UNIT * tile.columns // max(batches * columns, 1)
        useful = 2 * ceil_div(k, lanes * tile.unroll) - 1
        team = power_of_two_below(max(min(max(filling, WARP), useful, threads), _LEAST_TEAM))
        chosen, steps, blocks = gemm_dots_gpu, k // (team * lanes), ceil_div(columns, threads // team * tile.columns)
        options = {"team": Divisor.of(team), "is_left_aligned": lanes > 1 and product.left.is_aligned(lanes, False)}
    else:
        tile, vectors = _Tile(rows, lanes, lanes, unroll=8 if rows == 1 else 4), columns // lanes
        filling = max(min(batches * vectors // units, 2 * vectors - 1), _SECTOR_BYTES // (lanes * itemsize))
        across = power_of_two_below(min(filling, WARP, threads // lanes))
        chosen, steps, blocks = gemm_rows_gpu, k * across // threads, ceil_div(vectors, across)
        options = {"across": Divisor.of(across), "deep": size(threads // across)}
    if steps > (_MOST_STEPS_IF_IDLE if 2 * batches * blocks <= units else _MOST_STEPS):
        return False
    plan.launch(
        chosen,
        batches * blocks,
        threads,
        product.work(),
        product=product,
        tile=tile,
        blocks=Divisor.of(blocks),
        **options,
    )
    return True
