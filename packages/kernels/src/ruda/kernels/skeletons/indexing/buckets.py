"""On a CPU, rows of updates grouped by their key, so that a row of halves is combined in float32 and rounded once."""

from __future__ import annotations

from ruda.core.dtypes import int32
from ruda.core.metadata import dense
from ruda.kernels.dsl import Pointer, Value, constant, group_id, kernel, local_array, minimum
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, ceil_div
from ruda.kernels.skeletons.indexing.accumulators import along_row
from ruda.kernels.skeletons.indexing.updates import Updates
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO, compensated_add

_COLUMNS = 2**10
_LEAST_ELEMENTS = 2**14
_ROWS_AHEAD = 4


@kernel(distinct_buffers=True)
def bucket_keys_cpu(keys: Pointer, count: Value, ends: Pointer, buckets: Value, order: Pointer) -> None:
    """A counting sort: the updates of a key are listed in `order`, and stop where `ends` says."""
    for key in range(buckets):
        ends[key] = 0
    for i in range(count):
        ends[keys[i]] += 1
    start = constant(0, ends.dtype)
    for key in range(buckets):
        ends[key], start = start, start + ends[key]
    for i in range(count):
        slot = ends[keys[i]]
        order[slot], ends[keys[i]] = i, slot + 1


@kernel(distinct_buffers=True)
def update_buckets_cpu(updates: Updates, order: Pointer, ends: Pointer, share: Value, is_sum: bool, lanes: int) -> None:
    """A group takes the buckets that start in its `share` of the list."""
    if updates.spoiled[0]:
        return
    totals, lost = (local_array(updates.dtype, _COLUMNS) for _ in range(2))
    start, stop = constant(0, ends.dtype), minimum((group_id() + 1) * share, updates.count)
    if group_id() > 0:
        start = ends[updates.keys[order[group_id() * share - 1]]]
    while start < stop:
        key = updates.keys[order[start]]
        end = ends[key]
        for first in range(0, updates.width, _COLUMNS):
            width = minimum(updates.width - first, _COLUMNS)

            def begin(column: Index, lanes: int) -> None:
                totals.store(column, updates.read(key, first + column, lanes))
                if is_sum:
                    lost.store(column, constant(NEUTRAL_ZERO, updates.dtype, lanes))

            along_row(width, lanes, begin)
            for j in range(start, end):
                row, later = (updates.rows.offset(order[minimum(j + n, updates.count - 1)]) for n in (0, _ROWS_AHEAD))

                def combine(column: Index, lanes: int) -> None:
                    assert updates.op is not None
                    updates.source.prefetch(later + (first + column) * updates.source_step)
                    total, term = totals.load(column, lanes), updates.load(row, first + column, lanes)
                    if is_sum:
                        total, dropped = compensated_add(total, lost.load(column, lanes), term)
                        lost.store(column, dropped)
                    totals.store(column, total if is_sum else updates.op(total, term))

                along_row(width, lanes, combine)
            along_row(
                width, lanes, lambda column, lanes: updates.write(key, first + column, totals.load(column, lanes))
            )
        start = end


def emit(plan: Builder, updates: Updates, count: int, width: int, buckets: int, is_sum: bool) -> None:
    """`count` rows of `width`, fewer than 2^31, whose keys are below `buckets`."""
    order, ends = (pointer(plan.empty(dense((length,), int32))) for length in (count, buckets))
    lists = {"order": order, "ends": ends}
    plan.launch(
        bucket_keys_cpu, 1, 1, 200.0 * count, keys=updates.keys, count=updates.count, buckets=size(buckets), **lists
    )
    share, lanes = (
        axes.cpu_share(plan.runtime, count, _LEAST_ELEMENTS // width),
        axes.cpu_lanes(plan.runtime, updates.dtype),
    )
    grid = ceil_div(count, share), 1, 200.0 * count * width
    plan.launch(update_buckets_cpu, *grid, updates=updates, **lists, share=size(share), is_sum=is_sum, lanes=lanes)
