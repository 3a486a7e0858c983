"""Reading and writing elements by their indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array, as_0d_array
from ruda.array._operands import ArrayLike, arrays, promoted, runtime_of, stored, taken, wrapped
from ruda.core import DTypeError, IndexingError, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_shape, spread
from ruda.core.dtypes import bool_, int64, uint64
from ruda.core.metadata import dense, is_dense
from ruda.kernels import Tensor, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import Selection, Selector, emit_gather


def as_indices(given: ArrayLike, x: Array) -> Array:
    """Indices beside `x`. Bools count as 0 and 1, and an empty list as integers."""
    indices = taken(given, None, x.runtime)
    is_untyped = not indices.size and isinstance(given, list | tuple | range)
    return taken(indices, int64) if is_untyped or indices.dtype == bool_ else indices


@operator
def _zeros_if_below(plan: Builder, numbers: Ref, bound: int, complaint: str) -> Ref:
    """A gather from a single zero, for the sake of its check. As unsigned, a negative number fails that too."""
    unsigned, out = numbers._replace(dtype=uint64), plan.empty(dense(numbers.shape, int64))
    selector = Selector(unsigned, bound, 0, complaint, unsigned)
    emit_gather(plan, Selection(plan.constant(np.zeros, 1, int64), out.shape, (0,) * out.ndim, (selector,)), out)
    return out


def in_range(function: str, numbers: Array, bound: int, complaint: str = "an index is not in range({bound})") -> Any:
    """The integers as int64. If one is not in `range(bound)`, the next read raises an IndexError."""
    if numbers.dtype.kind not in "biu":
        raise DTypeError(f"{function}: indices must be integers, got {numbers.dtype}")
    wide = taken(numbers, int64)
    return wide + _zeros_if_below(wide, bound, f"{function}: {complaint}")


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
    x, lines = arrays(arr, indices)
    return wrapped(prim.take_along_axis(x, lines, axis))


def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None, out: Array | None = None) -> Array:
    """The slices along `axis`, or the elements, where the vector `condition` holds. It waits for their number."""
    mask, x = arrays(condition, a)
    return stored("compress", prim.compress(mask, x, axis), out)


def extract(condition: ArrayLike, arr: ArrayLike) -> Array:
    """The elements where `condition` holds, both being flattened. It waits for their number."""
    mask, x = arrays(condition, arr)
    return compress(xp.ravel(mask), x)


def choose(a: ArrayLike, choices: Sequence[ArrayLike], out: Array | None = None, mode: str = "raise") -> Array:
    """At each position, the element of `choices[a]`. All of them broadcast, and `mode` is as in `take`."""
    if isinstance(choices, Tensor | np.ndarray):
        numbers, table = arrays(a, choices)
    else:
        runtime = runtime_of(a, *choices)
        options = promoted(*(x if np.isscalar(x) else taken(x, None, runtime) for x in choices))
        numbers, table = taken(a, None, runtime), xp.stack(xp.broadcast_arrays(*(x.to(runtime) for x in options)))
    numbers = as_indices(numbers, table)
    count, shape = len(table), xp.broadcast_shapes(numbers.shape, table.shape[1:])
    numbers = in_range("choose", numbers, count) if mode == "raise" else bounded("choose", numbers, count, mode)
    table = xp.expand_dims(table, range(1, 2 + len(shape) - table.ndim))
    return stored("choose", prim.take_along_axis(table, xp.broadcast_to(numbers, (1, *shape)), 0)[0], out)


def target_of(function: str, a: Any) -> Array:
    """An argument that is written to."""
    if not isinstance(a, Tensor):
        raise DTypeError(f"{function}: it writes in place, so it needs an array on the device, not {type(a).__name__}")
    if not wrapped(a).flags.writeable:
        raise OptionError(f"{function}: the array is read-only, as one from broadcast_to is; copy it")
    return as_0d_array(wrapped(a))


def _cycled(values: ArrayLike, x: Array, shape: tuple[int, ...]) -> Array | None:
    """The values in the type of `x`, repeated to fill `shape` or so that they broadcast to it. None if empty."""
    source = taken(values, x.dtype, x.runtime)
    if source.size == math.prod(shape) or source.size == 1:
        return xp.reshape(source, () if source.size == 1 else shape)
    return xp.resize(source, shape) if source.size else None


def put(a: Array, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    """Write `v`, repeated if it is short, at the indices `ind` of the flattened `a`. `mode` is as in `take`."""
    x = target_of("put", a)
    indices = xp.ravel(bounded("put", as_indices(ind, x), x.size, mode))
    if (source := _cycled(v, x, indices.shape)) is not None:
        flat = xp.ravel(x) if is_dense(x.layout) else x
        prim.scatter(flat, indices, source, None, out=flat)


def put_along_axis(arr: Array, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """Write `values` where `take_along_axis` would read. The last of equal indices wins."""
    x = target_of("put_along_axis", arr)
    prim.scatter(x, indices, taken(values, x.dtype, x.runtime), axis, out=x)


def _mask_for(function: str, x: Array, given: ArrayLike) -> Array:
    mask = taken(given, bool_, x.runtime)
    if mask.size != x.size:
        raise ShapeError(f"{function}: the mask has {mask.size} elements, and the array {x.size}")
    return xp.reshape(mask, x.shape)


def putmask(a: Array, /, mask: ArrayLike, values: ArrayLike) -> None:
    """Where `mask` holds, write the element that `values`, repeated to the size of `a`, has there."""
    x = target_of("putmask", a)
    if isinstance(values, Tensor | np.ndarray) and not np.can_cast(values.dtype, x.dtype):
        raise DTypeError(f"putmask: values are {values.dtype}, which {x.dtype} cannot hold")
    chosen = _mask_for("putmask", x, mask)
    if (source := _cycled(values, x, x.shape)) is not None:
        prim.where(chosen, source, x, out=x)


def place(arr: Array, mask: ArrayLike, vals: ArrayLike) -> None:
    """Write `vals` in turn where `mask` holds, repeating them if they are few. It waits for that number."""
    x = target_of("place", arr)
    indices, source = xp.flatnonzero(_mask_for("place", x, mask)), taken(vals, x.dtype, x.runtime)
    if indices.size and not source.size:
        raise ShapeError("place: vals is empty")
    put(x, indices, source)


def _slowest_first(function: str, shape: Any, order: str) -> tuple[tuple[int, ...], slice]:
    if order not in ("C", "F"):
        raise OptionError(f'{function}: order must be "C" or "F", got {order!r}')
    return as_shape(shape, function), slice(None, None, 1 if order == "C" else -1)


def unravel_index(indices: ArrayLike, shape: int | Sequence[int], order: str = "C") -> tuple[Array, ...]:
    """For each axis of `shape`, the coordinates of the flat `indices`. A bad one raises IndexError at the next read."""
    sizes, ordered = _slowest_first("unravel_index", shape, order)
    rest, found = in_range("unravel_index", taken(indices), math.prod(sizes)), []
    for size in sizes[ordered][:0:-1]:
        found.append(rest % size)
        rest = rest // size
    return (rest, *reversed(found))[ordered] if sizes else ()


def ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: Sequence[int], mode: str | Sequence[str] = "raise", order: str = "C"
) -> Array:
    """The flat indices of coordinates in the shape `dims`. `mode` is as in `take`, for all axes or for each."""
    name = "ravel_multi_index"
    sizes, ordered = _slowest_first(name, dims, order)
    if len(multi_index) != len(sizes):
        raise ShapeError(f"{name}: shape {sizes} needs {len(sizes)} coordinates, got {len(multi_index)}")
    flat: Any = 0
    for x, size, how in [*zip(arrays(*multi_index), sizes, spread(mode, len(sizes), name, "mode"), strict=True)][
        ordered
    ]:
        flat = flat * size + in_range(name, bounded(name, x, size, how), size)
    return taken(flat)
