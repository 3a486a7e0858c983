"""Sorts, which are all stable."""

from typing import Any

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, default, downloaded, taken, wrapped
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import COMPLEX_PART, complex64, complex128
from ruda.kernels import Tensor

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def _check_options(name: str, kind: Any, order: Any, kinds: tuple[str | None, ...] = _KINDS) -> None:
    if kind not in kinds:
        raise OptionError(f"{name}: kind must be one of {', '.join(map(repr, kinds))}, got {kind!r}")
    if order is not None:
        raise OptionError(f"{name}: order is not supported, as arrays have no fields")


def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool | None = False,
) -> Array:
    """A copy sorted along `axis`, or flattened and sorted. NaN is the largest. Every `kind` is stable."""
    _check_options("sort", kind, order)
    a = taken(a)
    return wrapped(prim.sort(a, None if axis is None else as_axis(axis, a.ndim, "sort"), descending=bool(descending)))


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool | None = False,
) -> Array:
    """The indices that put `a` in the order of `sort`. Equal elements keep their order, in both directions."""
    _check_options("argsort", kind, order)
    a = taken(a)
    return wrapped(prim.argsort(a if a.ndim else a[None], axis, descending=bool(descending)))


def sort_complex(a: ArrayLike) -> Array:
    """`sort(a)` as complex numbers."""
    a = taken(a)
    is_small = a.dtype.kind in "iu" and a.dtype.itemsize <= 2
    dtype = a.dtype if a.dtype in COMPLEX_PART else complex64 if is_small else default(complex128, a.runtime)
    return taken(sort(a), dtype)


def _check_ranks(name: str, a: Tensor, kth: Any, axis: int | None) -> None:
    length = a.size if axis is None else a.shape[as_axis(axis, a.ndim, name)]
    for rank in as_integers(downloaded(kth), name, "kth"):
        if a.size and not -length <= rank < length:
            raise OptionError(f"{name}: kth {rank} is out of range for {length} elements")


def partition(a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None) -> Array:
    """A copy with the elements of the ranks `kth` in their sorted places. It is sorted whole, which NumPy's is not."""
    _check_options("partition", kind, order, ("introselect",))
    _check_ranks("partition", a := taken(a), kth, axis)
    return sort(a, axis)


def argpartition(a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None) -> Array:
    """The indices that put `a` in the order of `partition`."""
    _check_options("argpartition", kind, order, ("introselect",))
    _check_ranks("argpartition", a := taken(a), kth, axis)
    return argsort(a, axis)


def lexsort(keys: Any, axis: int = -1) -> Array:
    """The indices that sort along `axis` by the last of `keys`, then by the one before it, and so on."""
    keys = arrays(*keys)
    if not keys:
        raise DTypeError("lexsort: needs at least one key")
    if len({key.shape for key in keys}) > 1:
        raise ShapeError(f"lexsort: the keys must have one shape, got {' and '.join(str(key.shape) for key in keys)}")
    order = prim.argsort(keys[0], axis)
    for key in keys[1:] if order.ndim else ():
        order = prim.take_along_axis(order, prim.argsort(prim.take_along_axis(key, order, axis), axis), axis)
    return wrapped(order)
