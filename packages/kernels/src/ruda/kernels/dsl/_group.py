"""A work-item's index in the grid, and what the items of a work-group do together."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ruda.core import KernelError
from ruda.core.dtypes import bool_, int32
from ruda.kernels._ir import Need, Type
from ruda.kernels.dsl._functions import reduce_lanes
from ruda.kernels.dsl._memory import local_array
from ruda.kernels.dsl._portable import portable
from ruda.kernels.dsl._rewrite import device
from ruda.kernels.dsl._trace import current, here
from ruda.kernels.dsl._values import Value, literal

WARP = 32
# Shuffles are traced for a warp, which AMD's waves hold too, and for the narrowest sub-groups of Intel's GPUs.
_WIDTHS = (WARP, 8)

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


def local_barrier() -> None:
    """As `barrier`, but for local memory alone. So it need not wait for loads from global memory."""
    current().effect("barrier", literal(True, bool_)._node, attr=here())


def leave_room_for(groups: int) -> None:
    """Have CUDA's compiler take so few registers that a multiprocessor holds this many work-groups."""
    current().effect("residents", attr=groups)


def shuffle_xor(value: Value, mask: int) -> Value:
    """The scalar `value` of the item whose index in the group is this one's `^ mask`.

    On OpenCL it must be inside `by_shuffles`, with a `mask` below the width. Every item of the warp must get here.
    """
    return Value(current().emit("warp_xor", value._node.type, value._node, attr=mask))


def by_shuffles(
    team: int,
    like: Sequence[Value],
    shuffled: Callable[[int], Sequence[Value]],
    plain: Callable[[], Sequence[Value]],
    *,
    narrowest: int = 2,
) -> list[Value]:
    """What `shuffled(width)` gives on a device that can shuffle among `width` items, and otherwise `plain()`.

    `width` is a power of two from `narrowest` to `team`, and the results have the types of `like`. Every item of the
    group must get here.
    """
    if min(team, WARP) < max(narrowest, 2) or math.prod(current().group) % WARP:
        return list(plain())
    widths = (min(width, 1 << (team.bit_length() - 1)) for width in _WIDTHS)
    methods: dict[Need, Callable[[], Sequence[Value]]] = {
        width: partial(shuffled, width) for width in widths if width >= narrowest
    }
    return portable([value._node.type for value in like], {**methods, 0: plain})


def group_reduce(value: Value, op: Combine) -> Value:
    """Combine `value` over its lanes and over the work-group, and give every item the result.

    `op` must be associative and commutative. The order is fixed, so results repeat. Every item must
    get here.
    """
    value, items = reduce_lanes(value, op), math.prod(current().group)
    if items == 1:
        return value
    item = (local_id(2) * group_size(1) + local_id(1)) * group_size(0) + local_id(0)
    return by_shuffles(
        items,
        [value],
        lambda width: [_through_shuffles(value, op, item, items, width)],
        lambda: [_through_local_memory(value, op, item, items)],
    )[0]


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


def _butterfly(value: Value, op: Combine, width: int) -> Value:
    for level in reversed(range(width.bit_length() - 1)):
        value = op(value, shuffle_xor(value, 1 << level))
    return value


@device
def _through_shuffles(value: Value, op: Combine, item: Value, items: int, width: int) -> Value:
    count, value = items // width, _butterfly(value, op, width)
    partials = local_array(value.dtype, count + 1)
    if item % width == 0:
        partials[item // width] = value
    barrier()
    # Many partial results are shared among the lanes, and few are read by each.
    lanes = width if count > width and count % width == 0 else 1
    own = partials + item % lanes if lanes > 1 else partials
    total = own[0]
    for i in tuple(range(lanes, count, lanes)):
        total = op(total, own[i])
    if lanes > 1:
        total = _butterfly(total, op, lanes)
        if item == 0:
            partials[count] = total
    barrier()
    return partials[count] if lanes > 1 else total
