"""Running sums and products."""

from typing import Any

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, stored, taken
from ruda.array._reductions import sum_type
from ruda.core import OptionError
from ruda.core.arguments import as_axis


def cumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """The running sum along `axis`, or of the flattened array, with the types of `sum`."""
    a = taken(a)
    return stored("cumsum", prim.cumsum(a, axis, dtype=sum_type("cumsum", a, dtype, out)), out)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """The running product along `axis`, or of the flattened array, with the types of `sum`."""
    a = taken(a)
    return stored("cumprod", prim.cumprod(a, axis, dtype=sum_type("cumprod", a, dtype, out)), out)


def _cumulative(name: str, x: Array, axis: int | None, dtype: Any, out: Array | None, include_initial: bool) -> Array:
    if axis is None and x.ndim > 1:
        raise OptionError(f"{name}: x has shape {x.shape}, so axis is needed")
    scan, identity = (prim.cumsum, False) if name == "cumulative_sum" else (prim.cumprod, True)
    along = as_axis(0 if axis is None else axis, max(x.ndim, 1), name)
    found = scan(x, along, dtype=sum_type(name, x, dtype, out))
    if include_initial:
        found = prim.pad(found, [(int(each == along), 0) for each in range(found.ndim)], constant_values=identity)
    return stored(name, found, out)


def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Array | None = None,
    include_initial: bool = False,
) -> Array:
    """The running sum along `axis`, which only a 1-D `x` may leave out. With `include_initial` it starts with 0."""
    return _cumulative("cumulative_sum", taken(x), axis, dtype, out, include_initial)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    out: Array | None = None,
    include_initial: bool = False,
) -> Array:
    """The running product along `axis`, which only a 1-D `x` may leave out. With `include_initial` it starts with 1."""
    return _cumulative("cumulative_prod", taken(x), axis, dtype, out, include_initial)
