"""Finding elements: those that are set, how often each occurs, and where one belongs in a sorted sequence."""

import contextlib
from typing import Any

import numpy as np

from ruda.core import DTypeError, OptionError, ShapeError, bool_, float64, int64
from ruda.core.arguments import as_axis
from ruda.core.dtypes import COMPLEX_PART, FLOATS, INTEGERS, SCALARS, DType, category, compute_type, promote
from ruda.core.metadata import dense, is_dense
from ruda.kernels import Tensor, TensorLike, asarray, empty, operator, tensors
from ruda.kernels.plan import Builder, InOut, Ref, Scalar, is_tracing
from ruda.kernels.skeletons import emit_counts, emit_fill, emit_listing, emit_search
from ruda.kernels.skeletons.map import copied
from ruda.kernels.skeletons.streams import as_bits
from ruda.prim._errors import blaming
from ruda.prim._indexing.gathering import emit_reading, gather
from ruda.prim._indexing.scattering import Update, emit_writing
from ruda.prim._indexing.selections import as_indices, by_axes, of_slices
from ruda.prim._reductions.plan import extreme


class _NegativeError(OptionError, IndexError):
    """NumPy's `bincount` raises a ValueError where other operators raise an IndexError."""


@operator(name="nonzero")
def _count(plan: Builder, x: Ref) -> tuple[Ref, Ref]:
    """A contiguous mask of the elements that are not zero, and its running counts."""
    mask = x if x.dtype == bool_ and is_dense(x) else copied(plan, x, bool_, range(x.ndim))
    return mask, emit_counts(plan, mask)


@operator(name="nonzero")
def _list(plan: Builder, mask: Ref, ends: Ref, first: InOut) -> None:
    """It takes only the result's `first` element, so that one plan serves every count."""
    emit_listing(plan, mask, ends, first)


def coordinates(x: Tensor) -> Tensor:
    """The indices of the elements that are not zero, with a row for each axis."""
    if not x.size:
        return empty((x.ndim, 0), int64, runtime=x.runtime)
    mask, ends = _count(x)
    out = empty((x.ndim, Tensor.__getitem__(ends, -1).item()), int64, runtime=x.runtime)
    if out.size:
        _list(mask, ends, out[0, 0])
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
    return tuple(coordinates(x).as_subclass(type(x)))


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
    return gather.named("compress")(of_slices, x, coordinates(condition)[0], axis)


def _empty_bins(plan: Builder, weights: Ref | None, length: int) -> Ref:
    dtype = int64 if weights is None else weights.dtype
    if weights is not None and category(dtype) < 2:
        dtype = float64 if plan.runtime.limits.float64 else int64
    return plan.empty(dense((length,), dtype))


@operator(name="bincount")
def _largest_bin(plan: Builder, x: Ref, weights: Ref | None, minlength: Any) -> list[Ref]:
    """Check the operands, and find the largest of `x`, if any, as unsigned, which shows a negative one too."""
    if x.ndim != 1:
        raise ShapeError(f"bincount: x must have one axis, but its shape is {x.shape}")
    if x.dtype not in (*INTEGERS, bool_):
        raise DTypeError(f"bincount: x must be integers, got {x.dtype}")
    if weights is not None and weights.shape != x.shape:
        raise ShapeError(f"bincount: weights have shape {weights.shape}, but must have that of x, {x.shape}")
    if isinstance(minlength, bool) or not isinstance(minlength, int) or minlength < 0:
        raise OptionError(f"bincount: minlength must be an integer of 0 or more, got {minlength!r}")
    _empty_bins(plan, weights, minlength)  # Refuses a `minlength` that no memory could hold.
    return [extreme.emit(plan, as_bits(x), None, False, True)] if x.size else []


@operator
def _bincount(plan: Builder, x: Ref, weights: Ref | None, length: int) -> Ref:
    # As unsigned, a negative index is out of range, and does not count from the end.
    indices = as_bits(copied(plan, x, int64) if x.dtype.kind == "i" and length > np.iinfo(x.dtype).max else x)
    bins, label = _empty_bins(plan, weights, length), "the result that minlength sets under jit"
    emit_fill(plan, bins, 0)
    source = Scalar.of(1, int64) if weights is None else weights
    emit_writing(plan, lambda array: by_axes(plan.name, array, [0], [indices], 0, [label]), bins, source, Update("add"))
    return bins


def bincount(x: TensorLike, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 to the largest occurs in the 1-D `x`, as int64, or the sum of its `weights`.

    It waits for that largest value. Under `jit` it gives exactly `minlength` bins, and a value beyond them is an
    IndexError. Sums have the type of the weights, or float64 if those are integers; on a device without float64, int64.

    A negative element is an error that is both a ValueError and an IndexError.

    >>> bincount([1, 3, 1], minlength=5).numpy().tolist()
    [0, 2, 0, 1, 0]
    """
    x, *rest = tensors("bincount", x=as_indices(x), **({} if weights is None else {"weights": weights}))
    weights = rest[0] if rest else None
    found = _largest_bin(x, weights, minlength)
    largest = found[0].item() if found and not (minlength and is_tracing()) else -1
    if x.dtype.kind == "i" and largest > np.iinfo(x.dtype).max:
        raise _NegativeError(f"bincount: x must not be negative, but holds {largest - 256**x.dtype.itemsize}")
    return _bincount(x, weights, max(int(minlength), largest + 1))


def _outdoes_float32(dtype: DType) -> bool:
    return dtype == float64 or (dtype in INTEGERS and dtype.itemsize >= 4)


def _sought(a: Tensor, v: Any) -> Tensor:
    """Python's numbers, in a type that loses nothing beside `a`. A single one is rounded as a float `a` was."""
    dtype = None
    if isinstance(v, SCALARS) and not np.iscomplexobj(v) and a.dtype in FLOATS:
        with np.errstate(over="ignore"):
            v = np.asarray(v, float64).astype(a.dtype)
    elif a.dtype == np.uint64 and v.__class__ is int and v >= 0:
        dtype = a.dtype
    elif _outdoes_float32(a.dtype) and a.runtime.limits.float64:
        with contextlib.suppress(ValueError):  # The upload explains what is wrong with a ragged list.
            v = np.asarray(v) if np.asarray(v).dtype == float64 else v
    with blaming("searchsorted", "v"):
        return asarray(v, dtype, runtime=a.runtime)


@operator
def _searchsorted(plan: Builder, a: Ref, v: Ref, side: Any, sorter: Ref | None) -> Ref:
    if sorter is not None:
        if sorter.shape != a.shape or a.ndim != 1:
            raise ShapeError(f"searchsorted: a and sorter must be 1-D and alike, got {a.shape} and {sorter.shape}")
        a = emit_reading(plan, of_slices(plan.name, a, 0, sorter))
    if side not in ("left", "right"):
        raise OptionError(f'searchsorted: side must be "left" or "right", got {side!r}')
    if a.ndim != 1:
        raise ShapeError(f"searchsorted: the sorted sequence must have one axis, but its shape is {a.shape}")
    try:
        dtype = promote(a.dtype, v.dtype)
    except DTypeError as error:
        raise DTypeError(f"searchsorted: {error}") from None
    if dtype in COMPLEX_PART:
        raise DTypeError(f"searchsorted: needs real operands, got {a.dtype} and {v.dtype}")
    if dtype in FLOATS and plan.runtime.limits.float64 and any(map(_outdoes_float32, (a.dtype, v.dtype))):
        dtype = float64
    out = plan.empty(dense(v.shape, int64))
    emit_search(plan, a, v, out, compute_type(dtype), right=side == "right")
    return out


def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """The int64 index at which each element of `v` belongs in the sorted 1-D `a`: before its equals, or after them.

    `sorter` gives the indices that sort `a`, if it is not sorted itself. NaN is larger than everything.

    >>> searchsorted([1, 3, 3, 5], [3, 4], side="right").numpy().tolist()
    [3, 3]
    """
    if isinstance(v, (*SCALARS, list, tuple)):
        a, *rest = tensors("searchsorted", a=a, **({} if sorter is None else {"sorter": sorter}))
        v, sorter = _sought(a, v), rest[0] if rest else None
    return _searchsorted(a, v, side, sorter)
