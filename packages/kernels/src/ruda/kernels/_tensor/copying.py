"""Copies, casts and fills, and the rule that makes overlapping operands safe."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core._dtypes import COMPLEX_PART, UNSIGNED, DType, bool_, category
from ruda.core._metadata import dense, expand, extent, memory_order, overlaps_itself
from ruda.core._numbers import scalar_converter
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import NO_FAULTS
from ruda.kernels._skeletons.map import Scalar, plan_map, unchanged
from ruda.kernels._skeletons.streams import Queue, as_bits
from ruda.kernels._tensor.tensor import Tensor


@functools.lru_cache(maxsize=4096)
def _plan_copy(runtime: Runtime, target: Metadata, source: Metadata) -> Queue:
    if target.dtype == source.dtype:
        target, source = as_bits(target), as_bits(source)
    return plan_map(runtime, unchanged, target, [expand(source, target.shape, "assignment")])


@functools.lru_cache(maxsize=1024)
def _plan_fill(runtime: Runtime, target: Metadata) -> Queue:
    return plan_map(runtime, unchanged, as_bits(target), [Scalar(as_bits(target).dtype)])


_overlaps_itself = functools.lru_cache(maxsize=4096)(overlaps_itself)


def check_writable(target: Tensor, operator: str) -> None:
    if target._storage.loan is not None and target._storage.loan.read_only:
        raise OptionError(f"{operator}: this tensor's memory is read-only; write to a copy()")
    if _overlaps_itself(target._layout):
        raise ShapeError(
            f"{operator}: cannot write to a view that overlaps itself (shape {target.shape}, "
            f"strides {target.strides}); write to a copy()"
        )


def _may_alias(a: Tensor, b: Tensor) -> bool:
    return a._storage is b._storage or a._storage.loan is not None or b._storage.loan is not None


def _span(tensor: Tensor) -> tuple[Hashable, int, int]:
    space, start = tensor._runtime._locate(tensor._storage.buffer)
    low, high = (start + end * tensor.dtype.itemsize for end in extent(tensor._meta))
    return space, low, high


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether the ranges of memory that two tensors span meet."""
    if not (_may_alias(a, b) and a.size and b.size):
        return False
    (space, low, high), (other_space, other_low, other_high) = _span(a), _span(b)
    return space == other_space and low < other_high and other_low < high


def same_elements(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are one view of one array."""
    return a is b or (_may_alias(a, b) and a._layout._replace(offset=0) == b._layout._replace(offset=0)
                      and _span(a) == _span(b))  # fmt: skip


def overlap(target: Tensor, source: Tensor) -> bool:
    """Whether writing `target` element by element could change what is yet to be read from `source`."""
    return target is not source and shares_memory(target, source) and not same_elements(target, source)


def may_collide(a: Tensor, b: Tensor) -> bool:
    """Whether two targets may have an element in common. It is exact for those of one shape, strides and size."""
    if not shares_memory(a, b):
        return False
    distance, part = divmod(_span(b)[1] - _span(a)[1], a.dtype.itemsize)
    if part or (a.shape, a.strides, a.dtype.itemsize) != (b.shape, b.strides, b.dtype.itemsize):
        return True
    return _overlaps_itself(Metadata((2, *a.shape), (distance, *a.strides)))


def apart_from(target: Tensor, source: Tensor) -> Tensor:
    return copy(source) if overlap(target, source) else source


def unspoil(target: Tensor, sources: Iterable[object] = ()) -> None:
    """Call before setting every element of `target`. If that is all of its memory, what was there no longer matters."""
    storage = target._storage
    is_whole = 0 < storage.nbytes == target.size * target.dtype.itemsize
    if is_whole and not any(isinstance(x, Tensor) and x._storage is storage for x in sources):
        storage.faults = NO_FAULTS


def write(target: Tensor, source: Tensor) -> Tensor:
    """Broadcast and cast `source` into `target`, which it must not overlap."""
    if source.dtype in COMPLEX_PART and target.dtype not in COMPLEX_PART and target.dtype != bool_:
        raise DTypeError(f"cast: {source.dtype} to {target.dtype} would lose the imaginary part; take .real first")
    launch = _plan_copy(target._runtime, target._layout, source._layout)
    if target._storage.faults:
        unspoil(target, [source])
    launch((target, source))
    return target


def copy(source: Tensor, dtype: DType | None = None, order: Sequence[int] | None = None) -> Tensor:
    """A dense copy, by default with the axes of `source` in the same order in memory."""
    order = memory_order(source._layout) if order is None else order
    layout = dense(source.shape, source.dtype if dtype is None else dtype, order)
    return write(Tensor._empty(source._runtime, layout), source)


def fill(target: Tensor, number: Any, operator: str = "fill") -> None:
    dtype = target.dtype
    if isinstance(number, complex | np.complexfloating) and category(dtype) in (1, 2):
        raise DTypeError(f"{operator}: {number!r} does not fit {dtype}; take .real first")
    element = np.array(scalar_converter(dtype, operator)(number), dtype)
    launch = _plan_fill(target._runtime, target._layout)
    if target._storage.faults:
        unspoil(target)
    launch((target,), (None, element.view(UNSIGNED.get(dtype.itemsize, dtype)).item()))
