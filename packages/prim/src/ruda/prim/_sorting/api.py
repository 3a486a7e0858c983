"""Stable sorts, the largest or smallest few elements, and the element of one rank."""

from typing import Any, NamedTuple

from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, int64
from ruda.core.metadata import dense, memory_order, select_axes, with_axis
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.elementwise import ORDERED, check_category
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.map import emit_fill, reshaped
from ruda.prim._sorting.plan import Lines, emit_complex_order, emit_index_of_rank, emit_sorted, emit_take, emit_topk


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


@operator
def _sort(plan: Builder, x: Ref, axis: Any, descending: bool, gives_indices: bool) -> Ref:
    if axis is None:
        x, axis = reshaped(plan, x, (x.size,)), 0
    along, lines = as_axis(axis, max(x.ndim, 1), plan.name), x if x.ndim else with_axis(x, 0)
    out = plan.empty_like(lines, int64 if gives_indices else None)
    if x.dtype in COMPLEX_PART and x.size:
        order = out if gives_indices else plan.empty_like(lines, int64)
        emit_complex_order(plan, lines, order, along, bool(descending))
        if not gives_indices:
            emit_take(plan, out, lines, order, along)
    elif x.size:
        values, indices = (None, out) if gives_indices else (out, None)
        emit_sorted(plan, Lines(lines, values, indices, along, bool(descending)))
    return out if x.ndim else select_axes(out, ())


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """`x` sorted along `axis`, or flattened and sorted if that is None.

    Equal elements keep their order in both directions. NaN is larger than everything, and −0 equals 0.

    Values keep their exact bits. Complex numbers sort as in NumPy, but `topk` and `argkth` refuse them. Rows of more
    than 4096 elements may take a copy of `x` as scratch; with indices, two copies and 4 bytes for each element.

    >>> sort([[3, 1, 2], [9, 8, 7]]).numpy().tolist()
    [[1, 2, 3], [7, 8, 9]]
    """
    return _sort(x, axis, descending, False)


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The int64 indices that put `x` in the order of `sort`.

    >>> argsort([2, 7, 2, 5], descending=True).numpy().tolist()
    [1, 3, 0, 2]
    """
    return _sort.named("argsort")(x, axis, descending, True)


@operator
def _topk(plan: Builder, x: Ref, k: Any, axis: Any, largest: bool) -> list[Ref]:
    if x.dtype in COMPLEX_PART:
        raise DTypeError(f"topk: x is {x.dtype}, and complex numbers have no size order; pass its abs or its real part")
    along, lines = as_axis(axis, max(x.ndim, 1), plan.name), x if x.ndim else with_axis(x, 0)
    length = lines.shape[along]
    if isinstance(k, bool) or not (isinstance(k, int) and 0 <= k <= length):
        raise OptionError(f"topk: k must be an integer from 0 to {length}, the size of axis {axis}, got {k!r}")
    shape = (*lines.shape[:along], int(k), *lines.shape[along + 1 :])
    values, indices = (plan.empty(dense(shape, dtype, memory_order(lines))) for dtype in (x.dtype, int64))
    if values.size:
        emit_topk(plan, Lines(lines, values, indices, along, bool(largest)))
    return [result if x.ndim or not k else select_axes(result, ()) for result in (values, indices)]


def topk(x: TensorLike, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The first `k` results of `sort` and `argsort` along `axis`, descending if `largest`.

    Up to a `k` of 1024 it is cheaper than a sort. With the whole length as `k`, one sort gives both values and indices.

    >>> [part.numpy().tolist() for part in topk([2, 7, 2, 5], 3)]
    [[7, 5, 2], [1, 3, 0]]
    """
    return TopK(*_topk(x, k, axis, largest))


@operator
def _argkth(plan: Builder, x: Ref, k: Ref | Scalar) -> Ref:
    check_category(plan.name, x.dtype, ORDERED)
    if isinstance(k, Scalar):
        number, k = k, plan.empty(dense((), k.dtype))
        emit_fill(plan, k, number)
    if k.size != 1:
        raise ShapeError(f"{plan.name}: k must have one element, but its shape is {k.shape}")
    return emit_index_of_rank(plan, reshaped(plan, x, (x.size,)), k)


def argkth(x: TensorLike, k: TensorLike) -> Tensor:
    """`take(argsort(x, None), k)` for one integer `k`, which may be on the device. A long `x` is not sorted.

    >>> argkth([2, 7, 2, 5], 2).item()
    3
    """
    return _argkth(x, k)
