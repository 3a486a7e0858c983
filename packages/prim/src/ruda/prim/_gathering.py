"""Reading elements by index."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import complex128
from ruda.core.metadata import dense
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.indexing.gather import plan_gather
from ruda.kernels.skeletons.indexing.selection import Selection
from ruda.prim import _selections
from ruda.prim._plans import PLANS, Plan, hashable

Select = Callable[[str, Metadata, Any, Metadata], Selection]


def plan_reading(runtime: Runtime, name: str, selection: Selection) -> Plan:
    """The plan takes the array, then its indices."""
    out = dense(selection.shape, selection.array.dtype)
    runtime._check_size(name, out)
    is_split = out.dtype == complex128
    step = plan_gather(runtime, selection.in_parts() if is_split else selection)

    def run(arrays: Sequence[Any]) -> None:
        x, *indices, result = arrays
        step((x.real, result.real, *indices) if is_split else (x, result, *indices))

    return Plan(runtime, out, run)


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, name: str, select: Select, x: Metadata, axis: int | None, indices: Metadata) -> Plan:
    return plan_reading(runtime, name, select(name, x, axis, indices))


def gather(name: str, select: Select, x: TensorLike, indices: TensorLike, axis: int | None) -> Tensor:
    x, indices = tensors(name, x=x, indices=_selections.as_indices(indices))
    if axis is None and x.ndim != 1:
        x = x.reshape(-1)
    return _plan(x._runtime, name, select, x._layout, hashable(axis), indices._layout)(x, indices)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or the elements of the flattened `x`.

    The result has the shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`. Negative indices count from the
    end. One out of range raises IndexError at the next read or `synchronize`.

    >>> take([[1, 2], [3, 4], [5, 6]], [2, 0, -1], axis=0).numpy().tolist()
    [[5, 6], [1, 2], [5, 6]]
    """
    return gather("take", _selections.of_slices, x, indices, axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Each line of `x` along `axis`, read at the matching line of `indices`. The other axes broadcast.

    >>> take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).numpy().tolist()
    [[2], [3]]
    """
    return gather("take_along_axis", _selections.along_axis, x, indices, axis)
