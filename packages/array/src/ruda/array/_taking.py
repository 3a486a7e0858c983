"""Reading and writing elements by their indices."""

from typing import Any

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._joining import stored
from ruda.array._operands import ArrayLike, arrays, runtime_of, taken, wrapped
from ruda.core import IndexingError, OptionError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import bool_, int64


def as_indices(given: ArrayLike, x: Array) -> Array:
    """Indices beside `x`. Bools count as 0 and 1, and an empty list as integers."""
    indices = taken(given, None, x.runtime)
    is_untyped = not indices.size and isinstance(given, list | tuple | range)
    return taken(indices, int64) if is_untyped or indices.dtype == bool_ else indices


def bounded(function: str, indices: Array, size: int, mode: str) -> Any:
    """The indices, brought into an axis of `size` if `mode` says how."""
    if mode not in ("raise", "wrap", "clip"):
        raise OptionError(f'{function}: mode must be "raise", "wrap" or "clip", got {mode!r}')
    if mode == "raise" or not indices.size or indices.dtype.kind not in "iu":
        return indices
    if not size:
        raise IndexingError(f"{function}: an empty axis has nothing to index")
    wide = taken(indices, int64)
    return wide % size if mode == "wrap" else prim.clip(wide, 0, size - 1)


def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: Array | None = None, mode: str = "raise"
) -> Array:
    """The slices at `indices` along `axis`, or the elements of the flattened `a`.

    An index out of range raises IndexError at the next read, unless `mode` is "wrap" or "clip".
    """
    x = xp.atleast_1d(taken(a, None, runtime_of(a, indices)))
    size = x.size if axis is None else x.shape[as_axis(axis, x.ndim, "take")]
    return stored("take", prim.take(x, bounded("take", as_indices(indices, x), size, mode), axis), out)


def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Array:
    """Each line of `arr` along `axis`, read at the matching line of `indices`. The other axes broadcast."""
    return wrapped(prim.take_along_axis(*arrays(arr, indices), axis))
