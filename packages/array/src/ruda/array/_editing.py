"""Arrays with some slices added, left out or replaced."""

from collections.abc import Callable, Iterator
from operator import index
from typing import Any

import numpy as np

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, runtime_of, taken
from ruda.array._taking import as_indices, in_range
from ruda.array._views import along, distinct_axes
from ruda.core import IndexingError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import bool_
from ruda.kernels import Tensor


def _lined_up(function: str, x: Array, axis: int | None) -> tuple[Array, int]:
    return (xp.ravel(x), 0) if axis is None else (x, as_axis(axis, x.ndim, function))


def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    """A copy without the slices along `axis`, or the elements, that `obj` picks. One on the device makes it wait."""
    x, axis = _lined_up("delete", taken(arr, None, runtime_of(arr, obj)), axis)
    if not isinstance(obj, Tensor):
        try:
            return xp.take(x, np.delete(np.arange(x.shape[axis]), obj), axis)
        except IndexError as error:
            raise IndexingError(f"delete: {error}") from None
    if obj.dtype == bool_ and obj.shape != (x.shape[axis],):
        raise ShapeError(f"delete: a mask must have shape {(x.shape[axis],)}, got {obj.shape}")
    kept = xp.ones(x.shape[axis], bool_, device=x.runtime)
    kept[obj] = False
    return xp.compress(kept, x, axis)


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """A copy with `values` before the slices along `axis`, or the elements, that `obj` picks."""
    x, axis = _lined_up("insert", taken(arr, None, runtime_of(arr, obj, values)), axis)
    length, new = x.shape[axis], taken(values, x.dtype, x.runtime)
    places: Any = (
        obj if isinstance(obj, Tensor) else np.arange(*obj.indices(length)) if type(obj) is slice else np.array(obj)
    )
    if places.ndim > 1:
        raise ShapeError(f"insert: obj must be a number, a slice or a vector, but its shape is {places.shape}")
    if places.dtype == bool_:
        places = places.nonzero()[0]
    count = places.size
    if count == 1:
        # All the values go to the one place, and a bare number's are laid along the axis.
        new = xp.reshape(new, (1,) * (x.ndim - new.ndim) + new.shape)
        new = new if places.ndim else xp.moveaxis(new, 0, axis)
        count = new.shape[axis]
    both = xp.concatenate([xp.broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :])), x], axis)
    # A stable sort by position puts each new slice before the old one there.
    if isinstance(places, Tensor):
        places = as_indices(places, x)
        places = in_range("insert", xp.where(places < 0, places + length, places), length + 1)
        keys = xp.concatenate([xp.broadcast_to(places, count), xp.arange(length, device=x.runtime)])
        return xp.take(both, xp.argsort(keys, stable=True), axis)
    if places.size and (places.dtype.kind not in "iu" or places.min() < -length or places.max() > length):
        raise IndexingError(f"insert: obj must be integers from {-length} to {length}, got {obj!r}")
    keys = np.r_[np.broadcast_to(np.where(places < 0, places + length, places), count), :length]
    return xp.take(both, np.argsort(keys, kind="stable"), axis)


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Any = None) -> Array:
    """A view without the zeros at the front ("f") and the back ("b") of each axis. It waits for their number."""
    x, sides = taken(filt), trim.lower()
    if sides not in ("f", "b", "fb", "bf"):
        raise OptionError(f'trim_zeros: trim must be "f", "b" or "fb", got {trim!r}')
    found = xp.nonzero(x) if x.ndim else ()
    for n in range(x.ndim) if axis is None else distinct_axes(axis, x.ndim, "trim_zeros"):
        if not found[n].size:
            x = along(x, n, slice(0))
        else:
            first, last = index(xp.min(found[n])), index(xp.max(found[n]))
            x = along(x, n, slice(first if "f" in sides else None, last + 1 if "b" in sides else None))
    return x


def ndenumerate(arr: ArrayLike) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each index with its element, in row-major order."""
    x = taken(arr)
    return ((at, x[at]) for at in np.ndindex(x.shape))


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """`func1d` of each line along `axis`, whose results take that axis's place. It loops in Python, slowly."""
    x = taken(arr)
    axis = as_axis(axis, x.ndim, "apply_along_axis")
    lines = xp.moveaxis(x, axis, -1)
    if 0 in lines.shape[:-1]:
        raise ShapeError(f"apply_along_axis: shape {x.shape} has no lines along axis {axis}")
    found = [taken(func1d(lines[at], *args, **kwargs), None, x.runtime) for at in np.ndindex(lines.shape[:-1])]
    out = xp.reshape(xp.stack(found, dtype=found[0].dtype, casting="unsafe"), lines.shape[:-1] + found[0].shape)
    return xp.moveaxis(out, range(x.ndim - 1, out.ndim), range(axis, axis + found[0].ndim))
