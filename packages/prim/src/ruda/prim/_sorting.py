"""Stable sorts, and the largest or smallest few elements."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import DTypeError, Metadata, OptionError
from ruda.core._dtypes import COMPLEX_PART, DType, int64
from ruda.core._metadata import dense, is_dense, memory_order, reshape, select_axes
from ruda.core._shapes import as_axis
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.map import plan_map, unchanged
from ruda.kernels._skeletons.sort import plan_sort
from ruda.kernels._skeletons.steps import Step, in_order, through_scratch
from ruda.kernels._skeletons.streams import as_bits
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.prim._gathering import take_along_axis
from ruda.prim._plans import PLANS, allocated, hashable


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


class _Plan(NamedTuple):
    layouts: Sequence[Metadata | None]
    step: Step

    def __call__(self, x: Tensor) -> list[Any]:
        results = allocated(x._runtime, self.layouts)
        self.step((x, *results))
        return results


def _copy(runtime: Runtime, target: Metadata, source: Metadata) -> Step:
    return plan_map(runtime, unchanged, as_bits(target), [as_bits(source)])


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, name: str, x: Metadata, axis: int, descending: bool, k: int | None) -> _Plan:
    along = as_axis(axis, max(x.ndim, 1), name)
    length = x.shape[along] if x.ndim else 1
    if name == "topk" and not (type(k) is int and 0 <= k <= length):
        raise OptionError(f"topk: k must be an integer from 0 to {length}, the size of axis {axis}, got {k!r}")
    kept = length if k is None else k
    is_scalar, x = not x.ndim, x if x.ndim else x._replace(shape=(1,), strides=(1,))
    shape = (*x.shape[:along], kept, *x.shape[along + 1 :])
    types: list[DType | None] = [None if name == "argsort" else x.dtype, None if name == "sort" else int64]
    results = [None if dtype is None else dense(shape, dtype, memory_order(x)) for dtype in types]
    for layout in filter(None, results):
        runtime._check_size(name, layout)
    if not x.size or not kept:
        return _Plan(results, in_order())

    # The skeleton sorts rows. Along another axis, the operand and the results are transposed on the way.
    order, rows = (*(other for other in memory_order(x) if other != along), along), x.size // length
    matrix = reshape(select_axes(x, order), (rows, length))
    is_direct = matrix is not None and (matrix.strides[1] == 1 or length == 1)
    matrices = (None if dtype is None else dense((rows, kept), dtype) for dtype in types)
    source = matrix if matrix is not None and is_direct else dense((rows, length), x.dtype)
    step = plan_sort(runtime, source, *matrices, descending=descending)
    if not is_direct:
        packed = dense(x.shape, x.dtype, order)
        step = through_scratch(runtime, step, 0, packed, before=_copy(runtime, packed, x))
    for place, result in enumerate(results, 1):
        if result is not None and not is_dense(result, order):
            packed = dense(shape, result.dtype, order)
            step = through_scratch(runtime, step, place, packed, after=_copy(runtime, result, packed))
    return _Plan([result and dense((), result.dtype) for result in results] if is_scalar else results, step)


def _complex_order(name: str, x: Tensor, axis: int, descending: bool) -> Tensor:
    """NumPy's: by real part and then imaginary part, with those that have a NaN last."""
    as_axis(axis, max(x.ndim, 1), name)
    order = argsort(x.imag, axis, descending=descending)
    for key in (x.real, (x.real != x.real) | (x.imag != x.imag)) if x.ndim else ():
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis, descending=descending), axis)
    return order


def _sorted(name: str, x: TensorLike, axis: int | None, descending: bool) -> Tensor:
    (x,) = tensors(name, x=x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    if x._layout.dtype not in COMPLEX_PART:
        result: Tensor = _plan(x._runtime, name, x._layout, hashable(axis), bool(descending), None)(x)[
            name == "argsort"
        ]
        return result
    order = _complex_order(name, x, axis, descending)
    return order if name == "argsort" else take_along_axis(x, order, axis) if x.ndim else x.copy()


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """`x` sorted along `axis`, or flattened and sorted if that is None.

    Equal elements keep their order in both directions. NaN is larger than everything, and −0 equals 0.

    >>> sort([[3, 1, 2], [9, 8, 7]]).numpy().tolist()
    [[1, 2, 3], [7, 8, 9]]
    """
    return _sorted("sort", x, axis, descending)


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The int64 indices that put `x` in the order of `sort`.

    >>> argsort([2, 7, 2, 5], descending=True).numpy().tolist()
    [1, 3, 0, 2]
    """
    return _sorted("argsort", x, axis, descending)


def topk(x: TensorLike, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The first `k` results of `sort` and `argsort` along `axis`, descending if `largest`.

    >>> [part.numpy().tolist() for part in topk([2, 7, 2, 5], 3)]
    [[7, 5, 2], [1, 3, 0]]
    """
    (x,) = tensors("topk", x=x)
    if x._layout.dtype in COMPLEX_PART:
        raise DTypeError(f"topk: x is {x.dtype}, and complex numbers have no size order; pass its abs or its real part")
    if not x.ndim and k != 1:
        x = x.reshape(1)
    return TopK(*_plan(x._runtime, "topk", x._layout, hashable(axis), bool(largest), hashable(k))(x))
