"""Listing where the set flags of a mask are. The host needs their number first, to allocate the list."""

from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import int32, int64, uint16
from ruda.core.metadata import dense
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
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
from ruda.kernels.dsl.arguments import array, size
from ruda.kernels.dsl.teams import group_prefix_sum
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Shape, ceil_div
from ruda.kernels.skeletons.scan import addition, plan_scan
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch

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
    place, total = group_prefix_sum(count)
    if count > 0:
        for i in range(start, stop):
            is_set = mask[first + i]
            # Alone in its group, an item can write every time and so spare a branch that is hard to predict.
            if group_size() == 1 or is_set:
                found[place] = i
            place += is_set.astype(int32)
    barrier()
    listed, row = out + (ends[group_id()] - total), ends[(length - 1) // tile]
    for j in range(local_id(), total, group_size()):
        for axis, coordinate in enumerate(shape.coordinates(first + found[j].astype(int32))):
            listed[axis * row + j] = coordinate


class Compaction(NamedTuple):
    """`counting` takes `[mask, ends]`, and leaves the number of set flags in the last element of `ends`.

    `listing` takes `[mask, ends, out]`. `out` is a contiguous int64 matrix with the coordinates of each in a column.
    """

    ends: Metadata
    counting: Step
    listing: Step


def plan_compaction(runtime: Runtime, mask: Metadata) -> Compaction:
    """`mask` is contiguous, and has at least one axis and one element."""
    group = 1 if runtime.schedule == "cpu" else axes.gpu_group(runtime)
    each = _CPU_TILE if runtime.schedule == "cpu" else _GPU_EACH
    ends = dense((ceil_div(mask.size, each * group),), int64)
    grid, flags = (runtime, ends.size, group, 100.0 * mask.size), array(0, mask)
    count = count_flags._bind(*grid, mask=flags, counts=array(2, ends), length=size(mask.size), each=each)
    add_up = picking(plan_scan(runtime, addition(int64), ends, ends, 0), 2, 1)
    listing = list_flags._bind(
        *grid, mask=flags, ends=array(1, ends), out=array(2, dense((1,), int64)), shape=Shape.of(mask.shape),
        length=size(mask.size), each=each,
    )  # fmt: skip
    return Compaction(ends, with_scratch(runtime, in_order(count, add_up), ends), listing)
