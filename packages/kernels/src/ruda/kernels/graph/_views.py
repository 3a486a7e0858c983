"""What passes ask about views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.metadata import extent, is_dense, memory_order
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
    if high <= other_low or other_high <= low:
        return True
    is_alike = (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)
    return is_alike and _is_nested(Metadata((2, *a.shape), (b.offset - a.offset, *a.strides)))


def has_shifts(views: Sequence[Ref]) -> bool:
    """Whether two of these views of one shape are the same elements, but for a shift, as a stencil's are."""
    return any(a.strides == b.strides and not is_apart(a, b) for a, b in itertools.combinations(views, 2))


def _is_nested(x: Metadata) -> bool:
    """Whether each stride reaches past all the smaller ones, so that no element comes twice."""
    reach = 0
    for stride, n in sorted((abs(stride), n) for n, stride in zip(x.shape, x.strides, strict=True) if n > 1):
        if stride <= reach:
            return False
        reach += stride * (n - 1)
    return True


def is_one_to_one(view: Metadata, base: Metadata) -> bool:
    """Whether a view that lies within `base` has each of its elements once."""
    return _is_nested(view) and view.size == base.size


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
