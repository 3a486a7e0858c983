"""Finding elements: those that are set, how often each occurs, and where one belongs in a sorted sequence."""

import contextlib
import functools
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import (
    COMPLEX_PART,
    FLOATS,
    INTEGERS,
    SCALARS,
    UNSIGNED,
    DType,
    bool_,
    category,
    compute_type,
    float64,
    int64,
    promote,
    scalar_type,
)
from ruda.core.metadata import dense
from ruda.kernels import Runtime, Tensor, TensorLike, tensors, zeros
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import upload
from ruda.kernels.skeletons.indexing.compaction import plan_compaction
from ruda.kernels.skeletons.indexing.search import plan_search
from ruda.prim import _reductions, _selections
from ruda.prim._gathering import gather
from ruda.prim._plans import PLANS, Plan, hashable
from ruda.prim._scattering import index_add

_compaction = functools.lru_cache(maxsize=PLANS)(plan_compaction)


class _NegativeError(OptionError, IndexError):
    """NumPy's `bincount` raises a ValueError where other operators raise an IndexError."""


def coordinates(x: Tensor) -> Tensor:
    """The indices of the elements that are not zero, with a row for each axis."""
    if not x.size:
        return Tensor._empty(x._runtime, dense((x.ndim, 0), int64))
    x = x != 0 if x.dtype in COMPLEX_PART else x
    mask = x.contiguous() if x.dtype == bool_ else copying.copy(x, bool_, range(x.ndim))
    plan = _compaction(mask._runtime, mask._layout)
    ends = Tensor._empty(mask._runtime, plan.ends)
    plan.counting((mask, ends))
    out = Tensor._empty(mask._runtime, dense((mask.ndim, ends[-1].item()), int64))
    if out.size:
        plan.listing((mask, ends, out))
    return out


def nonzero(x: TensorLike) -> tuple[Tensor, ...]:
    """For each axis, the int64 indices of the elements that are not zero, in row-major order.

    It waits for their number.

    >>> [indices.numpy().tolist() for indices in nonzero([[0, 5], [7, 0]])]
    [[0, 1], [1, 0]]
    """
    (x,) = tensors("nonzero", x=x)
    if not x.ndim:
        raise ShapeError("nonzero: x has no axes to give indices along; reshape(1) it first")
    return tuple(coordinates(x))


def compress(condition: TensorLike, x: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of `x` along `axis`, or the elements of the flattened `x`, where the 1-D `condition` holds.

    It waits for their number. A `condition` that is shorter than the axis leaves the rest out.

    >>> compress([True, False, True], [[1, 2], [3, 4], [5, 6]], axis=0).numpy().tolist()
    [[1, 2], [5, 6]]
    """
    condition, x = tensors("compress", condition=condition, x=x)
    if condition.ndim != 1:
        raise ShapeError(f"compress: condition must have one axis, but its shape is {condition.shape}")
    if axis is not None:
        as_axis(axis, x.ndim, "compress")
    return gather("compress", _selections.of_slices, x, coordinates(condition)[0], axis)


def bincount(x: TensorLike, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 to the largest occurs in the 1-D `x`, as int64, or the sum of its `weights`.

    It waits for that largest value. Sums have the type of the weights, or float64 if those are integers;
    on a device without float64, int64.

    >>> bincount([1, 3, 1], minlength=5).numpy().tolist()
    [0, 2, 0, 1, 0]
    """
    x, *rest = tensors("bincount", x=_selections.as_indices(x), **({} if weights is None else {"weights": weights}))
    if x.ndim != 1:
        raise ShapeError(f"bincount: x must have one axis, but its shape is {x.shape}")
    if x.dtype not in (*INTEGERS, bool_):
        raise DTypeError(f"bincount: x must be integers, got {x.dtype}")
    if rest and rest[0].shape != x.shape:
        raise ShapeError(f"bincount: weights have shape {rest[0].shape}, but must have that of x, {x.shape}")
    length = hashable(minlength)
    if type(length) is not int or length < 0:
        raise OptionError(f"bincount: minlength must be an integer of 0 or more, got {minlength!r}")
    dtype = rest[0].dtype if rest else int64
    if rest and category(dtype) < 2:
        dtype = float64 if x._runtime.limits.float64 else int64
    x._runtime._check_size("bincount", dense((length,), dtype))
    x = x.astype(np.uint8) if x.dtype == bool_ else x
    if x.size:
        # Read as unsigned, a negative number is larger than any other, so one maximum finds both.
        largest = _reductions.max(x._view(x._meta._replace(dtype=UNSIGNED[x.dtype.itemsize]))).item()
        if largest > np.iinfo(x.dtype).max:
            raise _NegativeError(f"bincount: x must not be negative, but holds {largest - 256**x.dtype.itemsize}")
        length = max(length, largest + 1)
        x._runtime._check_size("bincount", dense((length,), dtype))
    bins = zeros(length, dtype, runtime=x._runtime)
    return index_add(bins, x, rest[0] if rest else 1, 0, out=bins)


def _outdoes_float32(dtype: DType) -> bool:
    return dtype == float64 or (dtype in INTEGERS and dtype.itemsize >= 4)


def _sought(a: Tensor, v: Any) -> Tensor:
    """Python's numbers, in a type that loses nothing beside `a`. A single one is rounded as a float `a` was."""
    if isinstance(v, SCALARS) and category(scalar_type(v)) < 3 and a.dtype in FLOATS:
        with np.errstate(over="ignore"):
            v = np.asarray(v, float64).astype(a.dtype)
    elif a.dtype == np.uint64 and type(v) is int and v >= 0:
        return upload(v, a.dtype, a._runtime, "searchsorted", "v")
    elif _outdoes_float32(a.dtype) and a._runtime.limits.float64:
        with contextlib.suppress(ValueError):  # The upload explains what is wrong with a ragged list.
            v = np.asarray(v) if np.asarray(v).dtype == float64 else v
    return upload(v, None, a._runtime, "searchsorted", "v")


@functools.lru_cache(maxsize=PLANS)
def _plan_search(runtime: Runtime, sequence: Metadata, values: Metadata, side: str) -> Plan:
    if side not in ("left", "right"):
        raise OptionError(f'searchsorted: side must be "left" or "right", got {side!r}')
    if sequence.ndim != 1:
        raise ShapeError(f"searchsorted: the sorted sequence must have one axis, but its shape is {sequence.shape}")
    try:
        dtype = promote(sequence.dtype, values.dtype)
    except DTypeError as error:
        raise DTypeError(f"searchsorted: {error}") from None
    if dtype in COMPLEX_PART:
        raise DTypeError(f"searchsorted: needs real operands, got {sequence.dtype} and {values.dtype}")
    if dtype in FLOATS and runtime.limits.float64 and any(map(_outdoes_float32, (sequence.dtype, values.dtype))):
        dtype = float64
    out = dense(values.shape, int64)
    runtime._check_size("searchsorted", out)
    return Plan(runtime, out, plan_search(runtime, sequence, values, compute_type(dtype), side == "right"))


def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """The int64 index at which each element of `v` belongs in the sorted 1-D `a`: before its equals, or after them.

    `sorter` gives the indices that sort `a`, if it is not sorted itself. NaN is larger than everything.

    >>> searchsorted([1, 3, 3, 5], [3, 4], side="right").numpy().tolist()
    [3, 3]
    """
    is_numbers = isinstance(v, (*SCALARS, list, tuple))
    operands = {"a": a} | ({} if is_numbers else {"v": v}) | ({} if sorter is None else {"sorter": sorter})
    found = dict(zip(operands, tensors("searchsorted", **operands), strict=True))
    a = found["a"]
    v = _sought(a, v) if is_numbers else found["v"]
    if sorter is not None:
        if found["sorter"].shape != a.shape or a.ndim != 1:
            raise ShapeError(
                f"searchsorted: a and sorter must be 1-D and alike, got {a.shape} and {found['sorter'].shape}"
            )
        a = gather("searchsorted", _selections.of_slices, a, found["sorter"], 0)
    return _plan_search(a._runtime, a._layout, v._layout, hashable(side))(a, v)
