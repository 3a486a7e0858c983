"""Where a strided array's elements lie, and the views that only change that."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ruda.core._errors import IndexingError, ShapeError
from ruda.core.arguments import as_axis, is_integer
from ruda.core.dtypes import DType, float32


class Metadata(NamedTuple):
    """Element `i` of an array lies at `offset + sum(i * strides)`, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    dtype: DType = float32

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


# A view keeps the class of what it views, so these functions also serve a plan's `Ref`.
M = TypeVar("M", bound=Metadata)


def dense(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> Metadata:
    """A layout without gaps. `order` lists the axes from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Metadata(tuple(shape), tuple(strides), 0, dtype)


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def is_dense(meta: Metadata, order: Sequence[int] | None = None) -> bool:
    wanted = dense(meta.shape, meta.dtype, order).strides
    return meta.size == 0 or all(
        size == 1 or stride == want for size, stride, want in zip(meta.shape, meta.strides, wanted, strict=True)
    )


def is_channels_last(meta: Metadata) -> bool:
    """Whether the channel stride of an image is the smallest, among axes longer than 1."""
    others = [abs(meta.strides[axis]) for axis in range(meta.ndim) if axis != 1 and meta.shape[axis] > 1]
    return meta.shape[1] > 1 and all(abs(meta.strides[1]) < stride for stride in others)


def image_like(x: Metadata, shape: Sequence[int]) -> Metadata:
    """The layout of an image operator's result: channels-last if `x` is, else contiguous."""
    return dense(shape, x.dtype, channels_last_order(len(shape)) if is_channels_last(x) else None)


def memory_order(*metas: Metadata) -> tuple[int, ...]:
    """The axes of arrays of one shape, slowest first. The first array that tells two axes apart decides."""

    def slower(a: int, b: int) -> bool | None:
        for meta in metas:
            first, second = abs(meta.strides[a]), abs(meta.strides[b])
            if first and second and first != second:
                return first > second
        return None

    shape = metas[0].shape
    order: list[int] = []
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        position = len(order)
        for earlier in reversed(range(len(order))):
            verdict = slower(axis, order[earlier])
            if verdict is False:
                break
            if verdict:
                position = earlier
        order.insert(position, axis)
    moved = iter(order)
    return tuple(next(moved) if size > 1 else axis for axis, size in enumerate(shape))


def extent(meta: Metadata) -> tuple[int, int]:
    """The lowest position that the array touches, and one past the highest."""
    if 0 in meta.shape:
        return meta.offset, meta.offset
    reaches = [(size - 1) * stride for size, stride in zip(meta.shape, meta.strides, strict=True)]
    return meta.offset + sum(r for r in reaches if r < 0), meta.offset + sum(r for r in reaches if r > 0) + 1


def overlaps_itself(meta: Metadata) -> bool:
    """Whether two indices reach the same element."""
    axes = sorted((abs(stride), n) for n, stride in zip(meta.shape, meta.strides, strict=True) if n > 1)
    reach, nested = 0, True
    for stride, size in axes:
        nested &= stride > reach
        reach += stride * (size - 1)
    if nested or meta.size == 0:
        return False
    if axes[0][0] == 0 or meta.size > reach + 1:
        return True
    # Interleaved axes, which only as_strided can make: nothing short of listing the positions is exact.
    positions = np.zeros(1, np.int64)
    for stride, size in axes:
        positions = np.add.outer(np.arange(size) * stride, positions).ravel()
    return np.unique(positions).size < meta.size


def merge_axes(shape: Sequence[int], strides: Iterable[Sequence[int]]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The fewest axes that walk several arrays of one shape in the same order as before."""
    arrays = list(strides)
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape):
        step = [array[axis] for array in arrays]
        if sizes and size != 1 and steps[-1] == [stride * size for stride in step]:
            sizes[-1] *= size
            steps[-1] = step
        elif size != 1:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes), [tuple(step[i] for step in steps) for i in range(len(arrays))]


def select_axes(meta: M, axes: Iterable[int]) -> M:
    """Only the given axes, in the given order."""
    axes = tuple(axes)
    shape, strides = tuple(meta.shape[a] for a in axes), tuple(meta.strides[a] for a in axes)
    return meta._replace(shape=shape, strides=strides)


def with_axis(meta: M, at: int) -> M:
    """With a new axis of size 1, which becomes axis `at`."""
    shape, strides = meta.shape, meta.strides
    return meta._replace(shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))


def split_axis(meta: M, axis: int, groups: int, members: int) -> M:
    """With `axis` as two: the groups, and the members of each."""
    shape, strides = list(meta.shape), list(meta.strides)
    shape[axis : axis + 1], strides[axis : axis + 1] = (groups, members), (members * strides[axis], strides[axis])
    return meta._replace(shape=tuple(shape), strides=tuple(strides))


def permute(meta: M, axes: Sequence[int]) -> M:
    order = [as_axis(axis, meta.ndim, "permute") for axis in axes]
    if sorted(order) != list(range(meta.ndim)):
        raise ShapeError(f"permute: axes {tuple(axes)} must name each of the {meta.ndim} axes once")
    return select_axes(meta, order)


def expand(meta: M, shape: Sequence[int], name: str = "expand") -> M:
    """Broadcast to `shape`, in which -1 keeps a size."""
    new = len(shape) - meta.ndim
    sizes = tuple(meta.shape[i - new] if n == -1 and i >= new >= 0 else n for i, n in enumerate(shape))
    kept = list(zip(meta.shape, meta.strides, sizes[new:], strict=False))
    if new < 0 or min(sizes, default=0) < 0 or any(old not in (1, size) for old, _, size in kept):
        raise ShapeError(f"{name}: shape {meta.shape} does not broadcast to {tuple(shape)}")
    strides = (0,) * new + tuple(stride if old == size else 0 for old, stride, size in kept)
    return meta._replace(shape=sizes, strides=strides)


def unbroadcast(meta: M) -> M:
    """With size 1 on the axes along which it only repeats its elements."""
    return meta._replace(
        shape=tuple(n if step else min(n, 1) for n, step in zip(meta.shape, meta.strides, strict=True))
    )


def infer_shape(meta: Metadata, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` with its -1 filled in, checked to hold as many elements as `meta`."""
    known = math.prod(size for size in shape if size != -1)
    sizes = shape
    if shape.count(-1) == 1 and known > 0:
        sizes = tuple(meta.size // known if size == -1 else size for size in shape)
    if min(sizes, default=0) < 0 or math.prod(sizes) != meta.size:
        raise ShapeError(f"reshape: shape {meta.shape} has {meta.size} elements, which do not fill {shape}")
    return sizes


def reshape(meta: M, shape: tuple[int, ...]) -> M | None:
    """A view with the same elements in `shape`, or None if there is none."""
    if meta.size <= 1:
        return meta._replace(shape=shape, strides=dense(shape, meta.dtype).strides)
    sizes, (steps,) = merge_axes(meta.shape, [meta.strides])
    runs = list(zip(sizes, steps, strict=True))
    strides: list[int] = []
    left, step = runs.pop()
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, step = runs.pop()
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return meta._replace(shape=shape, strides=tuple(reversed(strides)))


def subscript(meta: M, key: Any) -> M:
    """NumPy's basic indexing: integers, slices, None and one ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexingError("index: only one ellipsis (...) is allowed")
    if used > meta.ndim:
        raise IndexingError(f"index: {used} indices are too many for shape {meta.shape}")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * (meta.ndim - used)

    shape, strides, offset, axes = [], [], meta.offset, iter(range(meta.ndim))
    for item in items:
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        axis = next(axes)
        size, stride = meta.shape[axis], meta.strides[axis]
        if isinstance(item, slice):
            try:
                picked = range(size)[item]
            except (TypeError, ValueError) as error:
                raise IndexingError(f"index: {item} on axis {axis}: {error}") from None
            shape.append(len(picked))
            strides.append(stride * picked.step if len(picked) > 1 else stride)
            offset += stride * picked.start if picked else 0
        else:
            offset += stride * _position(item, axis, size)
    return meta._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


def narrow(meta: M, axes: Sequence[int], ranges: Sequence[range]) -> M:
    """Only the indices in `ranges` along those `axes`. They are not checked."""
    shape, strides, offset = list(meta.shape), list(meta.strides), meta.offset
    for axis, picked in zip(axes, ranges, strict=True):
        offset += picked.start * strides[axis]
        shape[axis], strides[axis] = len(picked), strides[axis] * picked.step
    return meta._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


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


def _position(item: Any, axis: int, size: int) -> int:
    if not is_integer(item):
        raise IndexingError(f"index: use integers, slices, None and ..., not {type(item).__name__}")
    if not -size <= item < size:
        raise IndexingError(f"index: {item} is out of range for axis {axis}, which has size {size}")
    return operator.index(item) % size
