"""Follows a view of one array to the same elements of another, which is what lets passes see through views."""

from __future__ import annotations

from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.metadata import M, extent, is_dense, memory_order, merge_axes, select_axes
from ruda.kernels.plan import Ref


def nbytes(x: Metadata) -> int:
    return x.size * x.dtype.itemsize


def covers(x: Ref) -> bool:
    """Whether a view has each element of its array once."""
    return not x.offset and nbytes(x) == nbytes(x.array.layout) and is_dense(x, memory_order(x))


def same_steps(a: Metadata, b: Metadata) -> bool:
    """Whether two layouts of one shape have the same strides, on the axes where a stride matters."""
    return all(n == 1 or first == second for n, first, second in zip(a.shape, a.strides, b.strides, strict=True))


def canonical(x: Ref) -> Ref:
    """With a stride of 0 on each axis of length 1, so that views of the same elements are equal."""
    if 1 not in x.shape:
        return x
    return x._replace(strides=tuple(0 if n == 1 else stride for n, stride in zip(x.shape, x.strides, strict=True)))


def is_apart(a: Ref, b: Ref) -> bool:
    """Whether two views surely share no memory."""
    if a.array is not b.array:
        return True
    (low, high), (other_low, other_high) = ([end * x.dtype.itemsize for end in extent(x)] for x in (a, b))
    return high <= other_low or other_high <= low


def is_one_to_one(view: Metadata, base: Metadata) -> bool:
    """Whether a view that lies within `base` has each of its elements once."""
    reach = 0
    for stride, n in sorted((abs(stride), n) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1):
        if stride <= reach:
            return False
        reach += stride * (n - 1)
    return view.size == base.size


def _coordinates(distance: int, strides: Sequence[int]) -> list[int] | None:
    found = []
    for stride in strides:
        count, distance = divmod(distance, stride)
        found.append(count)
    return None if distance else found


def through(view: Metadata, base: Metadata, target: M) -> M | None:
    """The view of `target` that picks the positions which `view` picks of `base`, or None if there is none.

    `view` and `base` lie in one array, and `target` has the shape of `base`. There is none if `view` leaves `base`, or
    if one of its axes runs over several of `base` that are not evenly spaced in `target`.
    """
    if view.dtype != base.dtype:
        return None
    if view[:3] == base[:3]:
        return target
    if not (view.size and base.size):
        return None
    order = memory_order(base)
    ordered = select_axes(Metadata(*base), order)
    sizes, (strides, steps) = merge_axes(ordered.shape, [ordered.strides, [target.strides[axis] for axis in order]])
    if min(strides, default=1) < 1 or (start := _coordinates(view.offset - base.offset, strides)) is None:
        return None
    lowest, highest, found = start.copy(), start.copy(), []
    for n, stride in zip(view.shape, view.strides, strict=True):
        if (moves := _coordinates(abs(stride) if n > 1 else 0, strides)) is None:
            return None
        sign, ends = (1, highest) if stride >= 0 else (-1, lowest)
        for axis, move in enumerate(moves):
            ends[axis] += sign * move * (n - 1)
        found.append(sign * _dot(moves, steps))
    if min(lowest, default=0) < 0 or any(end >= size for end, size in zip(highest, sizes, strict=True)):
        return None
    return target._replace(shape=view.shape, strides=tuple(found), offset=target.offset + _dot(start, steps))


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def finer_shape(view: Metadata, base: Metadata) -> tuple[int, ...]:
    """The shape of `view`, with each axis split where it runs from one axis of `base` into the next."""
    boundaries = sorted((stride for n, stride in zip(base.shape, base.strides, strict=True) if n > 1), reverse=True)
    shape = []
    for n, stride in zip(view.shape, view.strides, strict=True):
        left = n
        for boundary in boundaries if stride else ():
            inner, rest = divmod(boundary, abs(stride))
            if not rest and 1 < inner < left and left % inner == 0:
                shape.append(left // inner)
                left = inner
        shape.append(left)
    return tuple(shape)
