"""A work-item's index in the grid, and what the items of a work-group do together."""

import math
from collections.abc import Callable

from ruda.core import KernelError
from ruda.core.dtypes import int32
from ruda.kernels._ir import Block, Type
from ruda.kernels.dsl._functions import reduce_lanes
from ruda.kernels.dsl._memory import local_array
from ruda.kernels.dsl._rewrite import device
from ruda.kernels.dsl._trace import current, here
from ruda.kernels.dsl._values import Value, literal

WARP = 32

Combine = Callable[[Value, Value], Value]


def group_size(axis: int = 0) -> int:
    """The number of items in a work-group along `axis`, known at compile time."""
    if not isinstance(axis, int) or not 0 <= axis < 3:
        raise KernelError(f"a grid axis is 0, 1 or 2, not {axis!r}")
    return current().group[axis]


def _id(kind: str, axis: int) -> Value:
    trace = current()
    if group_size(axis) == 1 and kind == "local_id":
        return literal(0, int32)
    dtype = int32 if kind == "local_id" else trace.index_type
    return Value(trace.emit("id", Type(dtype), attr=(kind, axis), nonnegative=True))


def local_id(axis: int = 0) -> Value:
    """This item's index in its work-group."""
    return _id("local_id", axis)


def group_id(axis: int = 0) -> Value:
    """This work-group's index in the grid."""
    return _id("group_id", axis)


def group_count(axis: int = 0) -> Value:
    """The number of work-groups along `axis`."""
    return _id("group_count", axis)


def global_id(axis: int = 0) -> Value:
    """This item's index among all items."""
    return group_id(axis) * group_size(axis) + local_id(axis)


def barrier() -> None:
    """Wait for the whole work-group, and see what it wrote. Every item must get here."""
    current().effect("barrier", attr=here())


def shuffle_xor(value: Value, mask: int) -> Value:
    """The scalar `value` of the thread whose lane in the warp is this one's `^ mask`: CUDA's `__shfl_xor_sync`.

    Only for kernels that run through CUDA. Every thread of the warp must get here.
    """
    return Value(current().emit("warp_xor", value._node.type, value._node, attr=mask))


def group_reduce(value: Value, op: Combine) -> Value:
    """Combine `value` over its lanes and over the work-group, and give every item the result.

    `op` must be associative and commutative. The order is fixed, so results repeat. Every item must
    get here.
    """
    trace = current()
    value, items = reduce_lanes(value, op), math.prod(trace.group)
    if items == 1:
        return value
    item = (local_id(2) * group_size(1) + local_id(1)) * group_size(0) + local_id(0)
    if items % WARP:
        return _through_local_memory(value, op, item, items)
    result = trace.emit("variable", value._node.type)
    blocks = Block(), Block()
    for block, method in zip(blocks, (_through_shuffles, _through_local_memory), strict=True):
        with trace.inside(block):
            trace.effect("assign", result, method(value, op, item, items).astype(value.dtype)._node)
    trace.effect("portable", blocks=blocks)
    return Value(trace.emit("read", result.type, result))


@device
def _through_local_memory(value: Value, op: Combine, item: Value, items: int) -> Value:
    partials = local_array(value.dtype, items)
    partials[item] = value
    barrier()
    for level in reversed(range((items - 1).bit_length())):
        half = 1 << level
        if item < min(half, items - half):
            partials[item] = op(partials[item], partials[item + half])
        barrier()
    total = partials[0]
    # In a loop, the next reduction reuses this memory.
    barrier()
    return total


@device
def _through_shuffles(value: Value, op: Combine, item: Value, items: int) -> Value:
    for mask in (16, 8, 4, 2, 1):
        value = op(value, shuffle_xor(value, mask))
    partials = local_array(value.dtype, items // WARP)
    if item % WARP == 0:
        partials[item // WARP] = value
    barrier()
    total = partials[0]
    for warp in tuple(range(1, items // WARP)):
        total = op(total, partials[warp])
    barrier()
    return total
