"""Reductions and scans that pass over NaNs. Unlike NumPy's, they give no warning for a slice with nothing else."""

import math
from typing import Any

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._domains import NOT_ZERO
from ruda.array._operands import ArrayLike, stored, taken
from ruda.array._reductions import Axes, degrees_of_freedom, mask_of, mean_type, squared_deviations
from ruda.core import OptionError
from ruda.core.dtypes import COMPLEX_PART, category
from ruda.kernels import Tensor


@prim.elementwise
def _or_else(x: Any, replacement: Any) -> Any:
    return prim.where(x == x, x, replacement)


def _filled(a: ArrayLike, replacement: float) -> Array:
    a = taken(a)
    return _or_else(a, replacement) if category(a.dtype) >= 2 else a  # type: ignore[no-any-return]


def _is_number(name: str, a: Tensor, where: ArrayLike = True) -> Tensor:
    found: Tensor = prim.equal(a, a)
    return found if where is True else prim.logical_and(found, mask_of(name, a, where))


def nansum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """`sum`, with 0 for each NaN."""
    return xp.sum(_filled(a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """`prod`, with 1 for each NaN."""
    return xp.prod(_filled(a, 1), axis, dtype, out, keepdims, initial, where)


def nancumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """`cumsum`, with 0 for each NaN."""
    return xp.cumsum(_filled(a, 0), axis, dtype, out)


def nancumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    """`cumprod`, with 1 for each NaN."""
    return xp.cumprod(_filled(a, 1), axis, dtype, out)


def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """`mean` of the elements that are not NaN."""
    a = taken(a)
    return xp.mean(a, axis, dtype, out, keepdims, where=_is_number("nanmean", a, where))


@prim.elementwise
def _variance(total: Any, count: Any, ddof: Any) -> Any:
    freedom = count.astype(total.dtype) - ddof
    return prim.where(freedom > 0, total / freedom, math.nan)


def _spread(
    name: str, a: Tensor, axis: Axes, dtype: Any, *, ddof: float, keepdims: bool, where: ArrayLike, centre: ArrayLike
) -> Tensor:
    dtype = mean_type(name, a, dtype)
    total, count = squared_deviations(name, a, axis, dtype, keepdims, _is_number(name, a, where), centre)
    variance = _variance(total, count, 1.0 * ddof)
    return taken(prim.sqrt(variance) if name == "nanstd" else variance, COMPLEX_PART.get(dtype, dtype))


def nanvar(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Array:
    """`var` of the elements that are not NaN."""
    ddof = degrees_of_freedom("nanvar", ddof, correction)
    found = _spread("nanvar", taken(a), axis, dtype, ddof=ddof, keepdims=keepdims, where=where, centre=mean)
    return stored("nanvar", found, out)


def nanstd(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Array:
    """`std` of the elements that are not NaN."""
    ddof = degrees_of_freedom("nanstd", ddof, correction)
    found = _spread("nanstd", taken(a), axis, dtype, ddof=ddof, keepdims=keepdims, where=where, centre=mean)
    return stored("nanstd", found, out)


def _extreme(name: str, a: Tensor, axis: Axes, keepdims: bool, initial: Any, where: ArrayLike) -> Tensor:
    extreme, or_initial, worst = (xp.max, xp.fmax, -math.inf) if name == "nanmax" else (xp.min, xp.fmin, math.inf)
    if category(a.dtype) < 2:
        return extreme(a, axis, None, keepdims, initial, where)
    if initial is None and where is not True:
        raise OptionError(f"{name}: where needs initial, which stands for the elements that it leaves out")
    found: Tensor = extreme(_filled(a, worst), axis, None, keepdims, None if initial is None else worst, where)
    found = prim.where(prim.any(_is_number(name, a, where), axis, keepdims=keepdims), found, math.nan)
    return found if initial is None else taken(or_initial(found, initial), a.dtype)


def nanmin(
    a: ArrayLike,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """`min` of the elements that are not NaN, or NaN if all are."""
    return stored("nanmin", _extreme("nanmin", taken(a), axis, keepdims, initial, where), out)


def nanmax(
    a: ArrayLike,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """`max` of the elements that are not NaN, or NaN if all are."""
    return stored("nanmax", _extreme("nanmax", taken(a), axis, keepdims, initial, where), out)


_SOME_NUMBER = NOT_ZERO._replace(demand="not have a slice that is all NaN")


def nanargmin(a: ArrayLike, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """`argmin`, with infinity for each NaN. A slice that is all NaN is a ValueError at the next read."""
    found = xp.argmin(_filled(a := taken(a), math.inf), axis, out, keepdims=keepdims)
    _SOME_NUMBER.check("nanargmin", "a", prim.any(_is_number("nanargmin", a), axis))
    return found


def nanargmax(a: ArrayLike, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """`argmax`, with minus infinity for each NaN. A slice that is all NaN is a ValueError at the next read."""
    found = xp.argmax(_filled(a := taken(a), -math.inf), axis, out, keepdims=keepdims)
    _SOME_NUMBER.check("nanargmax", "a", prim.any(_is_number("nanargmax", a), axis))
    return found
