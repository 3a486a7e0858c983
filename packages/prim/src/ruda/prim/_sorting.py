"""Stable sorts, and the largest or smallest few elements."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, DType, int64
from ruda.core.metadata import dense, is_dense, memory_order, reshape, select_axes, subscript
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.slicing import scratch_allowance
from ruda.kernels.skeletons.sort import plan_sort, scratch_per_element
from ruda.kernels.skeletons.steps import Step, in_order, shifted, through_scratch
from ruda.kernels.skeletons.streams import as_bits
from ruda.prim._arranging import concatenate
from ruda.prim._gathering import take, take_along_axis
from ruda.prim._plans import PLANS, allocated, hashable
from ruda.prim._ranking import LONGEST_SORTED, first_indices

# Keeping more than a few of a longer line takes scratch memory beyond the line's size, unless it is done in parts.
_FEW, _PARTS = 2**8, 16
# The allowance holds back half of the spare memory. A sort of one line has no other use for most of that.
_UNUSED_SPARE_BYTES = 3 * 2**23
_COMPLEX_BATCH = 2**20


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


class _Lines(NamedTuple):
    """An operand, its sorted values and their indices. The skeleton sorts rows, so others are transposed on the way."""

    x: Metadata
    results: Sequence[Metadata | None]
    along: int

    @property
    def _order(self) -> tuple[int, ...]:
        return *(other for other in memory_order(self.x) if other != self.along), self.along

    @property
    def _kept(self) -> int:
        return next(filter(None, self.results)).shape[self.along]

    def _as_matrix(self) -> Metadata | None:
        length = self.x.shape[self.along]
        matrix = reshape(select_axes(self.x, self._order), (self.x.size // length, length))
        return matrix if matrix is not None and (matrix.strides[1] == 1 or length == 1) else None

    def _scratch_bytes(self, runtime: Runtime) -> int:
        x = self.x
        moved = [each for each in self.results if each is not None and not is_dense(each, self._order)]
        moved += [x] * (self._as_matrix() is None)
        own = scratch_per_element(runtime, x.dtype, x.shape[self.along], self._kept, self.results[1] is not None)
        return int(own * x.size) + sum(each.size * each.dtype.itemsize for each in moved)

    def plan(self, runtime: Runtime, descending: bool, allowed: int) -> Step:
        """Some lines at a time, if all would take more than the `allowed` bytes."""
        axis, needed = next((a for a in self._order if self.x.shape[a] > 1), self.along), self._scratch_bytes(runtime)
        if needed <= allowed or axis == self.along:
            return self._plan_whole(runtime, descending)
        count, wholes, steps = max(self.x.shape[axis] * allowed // needed, 1), (self.x, *self.results), []
        for start in range(0, self.x.shape[axis], count):
            key = (*[slice(None)] * axis, slice(start, start + count))
            part = _Lines(subscript(self.x, key), [each and subscript(each, key) for each in self.results], self.along)
            shifts = {place: start * each.strides[axis] for place, each in enumerate(wholes) if each is not None}
            steps.append(shifted(part.plan(runtime, descending, allowed), shifts))
        return in_order(*steps)

    def _plan_whole(self, runtime: Runtime, descending: bool) -> Step:
        x, order, matrix = self.x, self._order, self._as_matrix()
        rows = x.size // x.shape[self.along]
        matrices = [each and dense((rows, self._kept), each.dtype) for each in self.results]
        for place, result in enumerate(self.results):
            if result is not None and is_dense(result, order):
                matrices[place] = dense((rows, self._kept), result.dtype)._replace(offset=result.offset)
        step = plan_sort(
            runtime, matrix or dense((rows, x.shape[self.along]), x.dtype), *matrices, descending=descending
        )
        if matrix is None:
            packed = dense(x.shape, x.dtype, order)
            step = through_scratch(runtime, step, 0, packed, before=_copy(runtime, packed, x))
        for place, result in enumerate(self.results, 1):
            if result is not None and not is_dense(result, order):
                packed = dense(result.shape, result.dtype, order)
                step = through_scratch(runtime, step, place, packed, after=_copy(runtime, result, packed))
        return step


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
    step = _Lines(x, results, along).plan(runtime, descending, scratch_allowance(x, *results))
    return _Plan([result and dense((), result.dtype) for result in results] if is_scalar else results, step)


def _complex_order(name: str, x: Tensor, axis: int, descending: bool) -> Tensor:
    """NumPy's: by real part and then imaginary part, with those that have a NaN last."""
    along = as_axis(axis, max(x.ndim, 1), name)
    other = next((each for each, length in enumerate(x.shape) if each != along and length > 1), None)
    if x.size > _COMPLEX_BATCH and other is not None:
        # The orders on the way take several times the memory of the lines.
        count = max(_COMPLEX_BATCH * x.shape[other] // x.size, 1)
        order = Tensor._empty(x._runtime, dense(x.shape, int64, memory_order(x._layout)))
        for start in range(0, x.shape[other], count):
            part = (*[slice(None)] * other, slice(start, start + count))
            order[part] = _complex_order(name, x[part], axis, descending)
        return order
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


def _topk_by_parts(x: Tensor, k: int, axis: int, largest: bool) -> TopK:
    """The best of each part's best. The parts stay in order, so ties still resolve."""
    length = max(x.shape[axis] // _PARTS, 4 * k)
    starts = range(0, x.shape[axis], length)
    parts = (x[(*[slice(None)] * axis, slice(start, start + length))] for start in starts)
    found = [topk(part, min(k, part.shape[axis]), axis, largest=largest) for part in parts]
    values, chosen = topk(concatenate([each.values for each in found], axis), k, axis, largest=largest)
    places = concatenate([each.indices + start for each, start in zip(found, starts, strict=True)], axis)
    return TopK(values, take_along_axis(places, chosen, axis))


def _has_room_to_sort(x: Tensor, k: int, axis: int) -> bool:
    """Whether one whole line can be sorted within the scratch memory that `topk` may take. That is the faster way."""
    length, itemsize = x.shape[axis], x.dtype.itemsize
    needed = length * scratch_per_element(x._runtime, x.dtype, length, k, has_indices=True)
    if x._layout.strides[axis] != 1:
        needed += length * itemsize + k * (itemsize + 8)
    return needed <= scratch_allowance(x._layout) + x.size // length * k * (itemsize + 8) + _UNUSED_SPARE_BYTES


def _topk_by_selection(x: Tensor, k: int, axis: int, largest: bool) -> TopK:
    """Line by line, only the best `k` are sorted."""
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    results = TopK(*allocated(x._runtime, [dense(shape, dtype, memory_order(x._layout)) for dtype in (x.dtype, int64)]))
    for others in np.ndindex(*x.shape[:axis], *x.shape[axis + 1 :]):
        key = (*others[:axis], slice(None), *others[axis:])
        chosen = first_indices(x[key], k, largest)
        results.values[key] = take(x[key], chosen)
        results.indices[key] = take(chosen, argsort(results.values[key], descending=largest))
        results.values[key] = take(x[key], results.indices[key])
    return results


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
    if x.size > LONGEST_SORTED and type(k) is int:
        along = as_axis(axis, x.ndim, "topk")
        if x.shape[along] > LONGEST_SORTED and _FEW < k <= x.shape[along] // _PARTS:
            return _topk_by_parts(x, k, along, largest)
        if _FEW < k < x.shape[along] and not _has_room_to_sort(x, k, along):
            return _topk_by_selection(x, k, along, largest)
    return TopK(*_plan(x._runtime, "topk", x._layout, hashable(axis), bool(largest), hashable(k))(x))
