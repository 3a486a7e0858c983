"""Repeating and rolling elements."""

import math
from collections.abc import Sequence

import numpy as np

from ruda import kernels, prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.array._views import Axes, along, broadcast_shapes, ravel, reshape
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis, as_integers, as_shape
from ruda.core.dtypes import int64
from ruda.kernels import Tensor


def _spread(x: Array, kept: Sequence[int], spread: Sequence[int], shape: Sequence[int]) -> Array:
    """A copy of `x`, seen with the sizes `kept`, broadcast to `spread`, and seen with the sizes `shape`."""
    return reshape(reshape(x, kept).expand(spread), shape, copy=True)


def tile(A: ArrayLike, reps: Axes) -> Array:
    """The whole array repeated `reps[i]` times along each axis. The shorter of the two gains leading ones."""
    x, counts = taken(A), as_shape(reps, "tile")
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    kept = [size for _, n in pairs for size in (1, n)]
    return _spread(x, kept, [size for pair in pairs for size in pair], [count * n for count, n in pairs])


def _owners(counts: Tensor) -> Tensor:
    """For each element of a repetition, the index of its original."""
    ends = prim.cumsum(taken(counts, int64))
    least, total = prim.stack([taken(prim.min(counts), ends.dtype), ends[-1]]).numpy().tolist()
    if least < 0:
        raise OptionError(f"repeat: repeats must not be negative, got {least}")
    return prim.searchsorted(ends, kernels.arange(total, runtime=counts.runtime), "right")


def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Each slice along `axis`, or each element, repeated. If `repeats` is on the device, it waits for their sum."""
    x = taken(a)
    if axis is None or not x.ndim:
        x, axis = reshape(x, x.size), axis or 0
    axis = as_axis(axis, x.ndim, "repeat")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    counts = repeats if isinstance(repeats, Tensor | np.ndarray) else np.asarray(repeats, int64)
    if counts.dtype.kind not in "biu":
        raise DTypeError(f"repeat: repeats must be integers, got {counts.dtype}")
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(f"repeat: repeats has shape {counts.shape}, but must have 1 or {length} elements")
    if isinstance(counts, Tensor):
        if counts.size > 1:
            return wrapped(prim.take(x, _owners(counts), axis))
        counts = counts.numpy()
    if counts.min(initial=0) < 0:
        raise OptionError(f"repeat: repeats must not be negative, got {counts.min()}")
    if counts.size != 1:
        return wrapped(prim.take(x, np.arange(length).repeat(counts.astype(int64)), axis))
    n = int(counts.item())
    return _spread(x, (*before, length, 1, *after), (*before, length, n, *after), (*before, length * n, *after))


def resize(a: ArrayLike, new_shape: Axes) -> Array:
    """The flattened `a`, repeated or cut short to fill `new_shape`. An empty one gives zeros."""
    x, shape = ravel(a), as_shape(new_shape, "resize")
    if not x.size:
        return wrapped(kernels.zeros(shape, x.dtype, runtime=x.runtime))
    size = math.prod(shape)
    return reshape(along(tile(along(x, 0, slice(size)), -(-size // x.size)), 0, slice(size)), shape)


def roll(a: ArrayLike, shift: Axes, axis: Axes | None = None) -> Array:
    """The elements moved `shift` places along each `axis`, or in the flattened array, wrapping round at the end."""
    x = taken(a)
    shifts = shift if isinstance(shift, list | tuple) else [shift]
    if not any(isinstance(n, Tensor) for n in shifts):
        return wrapped(prim.roll(x, shift, axis))
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    # A shift that is on the device stays there.
    steps, axes = ravel(taken(shift, int64, x.runtime)), as_integers(axis, "roll", "axis")
    for n in range(broadcast_shapes(steps.shape, len(axes))[0]):
        own = as_axis(axes[n % len(axes)], x.ndim, "roll")
        positions = wrapped(kernels.arange(x.shape[own], runtime=x.runtime))
        x = wrapped(prim.take(x, (positions - steps[n % len(steps) :][:1]) % len(positions), own))
    return x
