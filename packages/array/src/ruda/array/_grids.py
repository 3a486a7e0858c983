"""Coordinates of grids, and arrays that are written as subscripts."""

from typing import Any

import numpy as np

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, common_type, runtime_of, taken
from ruda.array._taking import as_indices
from ruda.array._views import broadcast_arrays, reshape, row_major_copy
from ruda.core import OptionError, ShapeError
from ruda.core.dtypes import SCALARS
from ruda.kernels import Runtime


def _on_axis(x: Array, axis: int, rank: int) -> Array:
    return reshape(x, [x.size if n == axis else 1 for n in range(rank)])


def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    """For each vector, its value at every point of their grid. With "xy", the first runs along axis 1."""
    if indexing not in ("xy", "ij"):
        raise OptionError(f'meshgrid: indexing must be "xy" or "ij", got {indexing!r}')
    rank = len(xi)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    lines = tuple(_on_axis(x, axis, rank) for x, axis in zip(arrays(*xi), axes, strict=True))
    grids = lines if sparse else broadcast_arrays(*lines)
    return tuple(map(row_major_copy, grids)) if copy else grids


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Vectors of indices or masks, shaped so that as a subscript they pick every combination."""
    lines = arrays(*args)
    if any(x.ndim != 1 for x in lines):
        raise ShapeError(f"ix_: needs vectors, but the shapes are {[x.shape for x in lines]}")
    picked = [xp.flatnonzero(x) if x.dtype.kind == "b" else x if x.size else as_indices([], x) for x in lines]
    return tuple(_on_axis(x, axis, len(picked)) for axis, x in enumerate(picked))


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """A row for each element of the vector `x`, with its first `N` powers: the highest first, or the lowest."""
    base = taken(x)
    if base.ndim != 1:
        raise ShapeError(f"vander: x must have one axis, but its shape is {base.shape}")
    count = len(base) if N is None else N
    factors = xp.broadcast_to(taken(base, common_type(base, np.int64))[:, None], (len(base), count))
    powers = xp.pad(xp.cumprod(factors[:, 1:], 1), ((0, 0), (min(count, 1), 0)), constant_values=1)
    return powers if increasing else xp.fliplr(powers)


class _Joiner:
    """Joins the arrays, numbers and ranges of a subscript: `r_` along the first axis, and `c_` as columns.

    A range with an imaginary step, as `0:1:5j`, has that many points and includes its end. A first string such as
    `"0,2,0"` gives the axis, the least number of axes, and where an entry's own axes start among those.
    """

    def __init__(self, *settings: int) -> None:
        self._settings = settings

    def __getitem__(self, key: Any) -> Array:
        items, given = list(key) if isinstance(key, tuple) else [key], []
        if items and isinstance(items[0], str):
            try:
                given = [int(number) for number in items.pop(0).split(",")]
            except ValueError:
                raise OptionError(f"r_: a string must be up to three integers, such as '0,2', got {key!r}") from None
        axis, rank, start = (*given, *self._settings[len(given) :])[:3]
        runtime = runtime_of(*items)
        parts = [x if isinstance(x, SCALARS) else taken(_listed(x, runtime), None, runtime) for x in items]
        dtype = common_type(*parts)
        return xp.concatenate([_with_rank(taken(x, dtype, runtime), rank, start) for x in parts], axis)


def _listed(item: Any, runtime: Runtime) -> Any:
    if not isinstance(item, slice):
        return item
    first = 0 if item.start is None else item.start
    if np.iscomplexobj(item.step):
        return xp.linspace(first, item.stop, int(abs(item.step)), device=runtime)
    return xp.arange(first, item.stop, 1 if item.step is None else item.step, device=runtime)


def _with_rank(x: Array, rank: int, start: int) -> Array:
    new = max(rank - x.ndim, 0)
    before = min(start, new) if start >= 0 else max(new + 1 + start, 0)
    return reshape(x, (1,) * before + x.shape + (1,) * (new - before))


r_ = _Joiner(0, 1, -1)
c_ = _Joiner(-1, 2, 0)
