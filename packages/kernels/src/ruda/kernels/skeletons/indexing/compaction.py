"""Listing where the set flags of a mask are. The host needs their number first, to allocate the list."""

import math
from typing import Any

from ruda.core.dtypes import int32, int64, uint16
from ruda.core.metadata import dense
from ruda.kernels.dsl import (
    Kernel,
    Pointer,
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
)
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.dsl.teams import group_prefix_sum
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Shape, ceil_div
from ruda.kernels.skeletons.scan import addition, emit_scan

_CPU_TILE = 2**12
_GPU_EACH = 16
_LANES = 16


@device
def _count(mask: Pointer, length: Value, each: int) -> tuple[Value, Value, Value]:
    """How many of this item's flags are set, and where in the group's tile they start and stop."""
    start = local_id() * each
    stop = minimum(start + each, length - group_id() * (each * group_size())).astype(int32)
    whole, counts = stop - (stop - start) % _LANES, constant(0, uint16, _LANES)
    for i in range(start, whole, _LANES):
        counts += mask.load(i, _LANES).astype(uint16)
    count = reduce_lanes(counts, lambda a, b: a + b).astype(int32)
    if stop > start:
        for i in range(whole, stop):
            count += mask[i].astype(int32)
    return count, start, stop


@kernel(distinct_buffers=True)
def count_flags(mask: Pointer, counts: Pointer, length: Value, each: int) -> None:
    _, total = group_prefix_sum(_count(mask + group_id() * (each * group_size()), length, each)[0])
    if local_id() == 0:
        counts[group_id()] = total


@kernel(distinct_buffers=True)
def list_flags(mask: Pointer, ends: Pointer, out: Pointer, shape: Shape, length: Value, each: int) -> None:
    """`out` has a row for each axis of `shape`."""
    tile = each * group_size()
    first, found = group_id() * tile, local_array(uint16, tile)
    count, start, stop = _count(mask + first, length, each)
    slot, total = group_prefix_sum(count)
    if count > 0:
        for i in range(start, stop):
            is_set = mask[first + i]
            # Alone in its group, an item can write every time and so spare a branch that is hard to predict.
            if group_size() == 1 or is_set:
                found[slot] = i
            slot += is_set.astype(int32)
    barrier()
    listed, row = out + (ends[group_id()] - total), ends[(length - 1) // tile]
    for j in range(local_id(), total, group_size()):
        for axis, coordinate in enumerate(shape.coordinates(first + found[j].astype(int32))):
            listed[axis * row + j] = coordinate


def _emit_tiles(plan: Builder, kernel: Kernel, mask: Ref, **arguments: Any) -> None:
    group, each = _tile(plan)
    grid = ceil_div(mask.size, each * group), group, 100.0 * mask.size
    plan.launch(kernel, *grid, mask=pointer(mask), length=size(mask.size), each=each, **arguments)


def _tile(plan: Builder) -> tuple[int, int]:
    """The items of a work-group, and the flags of each."""
    return (1, _CPU_TILE) if plan.runtime.schedule == "cpu" else (axes.gpu_group(plan.runtime), _GPU_EACH)


def emit_counts(plan: Builder, mask: Ref) -> Ref:
    """The running count of set flags, tile by tile, so that the last is their number.

    `mask` is contiguous, and has at least one axis and one element.
    """
    counts, ends = (plan.empty(dense((ceil_div(mask.size, math.prod(_tile(plan))),), int64)) for _ in range(2))
    _emit_tiles(plan, count_flags, mask, counts=pointer(counts))
    emit_scan(plan, addition(int64), counts, ends, 0)
    return ends


def emit_listing(plan: Builder, mask: Ref, ends: Ref, out: Ref) -> None:
    """Write a contiguous matrix from the start of `out` on, with the coordinates of each set flag in a column.

    `ends` come from `emit_counts`, and tell the kernel the matrix's width. So `out` may be just the first element of
    memory that no operand shares: every offset from it is computed from `ends`, in 64 bits.
    """
    _emit_tiles(plan, list_flags, mask, ends=pointer(ends), out=pointer(out), shape=Shape.of(mask.shape))
