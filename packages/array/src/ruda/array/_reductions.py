"""Sums, moments, extremes and truth over any set of axes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, chosen_type, common_type, stored, taken, wrapped
from ruda.array._views import distinct_axes
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import COMPLEX_PART, DType, bool_, category, compute_type, float64, int64, uint64
from ruda.kernels import Tensor, full

Axes: TypeAlias = int | Sequence[int] | None


def reduced_axes(name: str, a: Tensor, axis: Axes) -> tuple[int, ...]:
    return tuple(range(a.ndim) if axis is None else distinct_axes(axis, a.ndim, name))


def reduced_shape(a: Tensor, axes: Sequence[int], keepdims: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(a.shape) if keepdims or axis not in axes]


def sum_type(name: str, a: Tensor, dtype: Any, out: Any = None) -> DType:
    """That of NumPy's sums and products."""
    if dtype is not None:
        return chosen_type(dtype, a.runtime, name)
    own = a.dtype if category(a.dtype) >= 2 else uint64 if a.dtype.kind == "u" else int64
    return common_type(a, out) if isinstance(out, Tensor) and category(out.dtype) >= 2 else own


def mean_type(name: str, a: Tensor, dtype: Any = None) -> DType:
    return chosen_type(dtype, a.runtime, name, a.dtype if category(a.dtype) >= 2 else float64)


def mask_of(name: str, a: Tensor, where: ArrayLike) -> Tensor:
    """`where`, broadcast to `a`."""
    mask = taken(where, None, a.runtime)
    if mask.dtype != bool_:
        raise DTypeError(f"{name}: where must be bool, got {mask.dtype}")
    if broadcast_shapes([a.shape, mask.shape], name) != a.shape:
        raise ShapeError(f"{name}: where has shape {mask.shape}, which does not broadcast to {a.shape}")
    return mask.expand(a.shape)


def _of_type(number: Any, dtype: DType) -> Any:
    """A scalar that leaves an operand of `dtype` with that type."""
    if isinstance(number, Tensor):
        return taken(number, dtype)
    return number if category(dtype) >= 2 else dtype.type(number).item()


def _masked(name: str, a: Tensor, where: ArrayLike, otherwise: Any) -> Tensor:
    return a if where is True else prim.where(mask_of(name, a, where), a, _of_type(otherwise, a.dtype))


def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """The sum over `axis`. Bools and signed integers give int64, and unsigned ones uint64."""
    a = taken(a)
    dtype = sum_type("sum", a, dtype, out)
    total = prim.sum(_masked("sum", a, where, 0), axis, dtype=dtype, keepdims=keepdims)
    return stored("sum", total if initial is None else prim.add(total, _of_type(initial, dtype)), out)


def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """The product over `axis`, with the types of `sum`."""
    a = taken(a)
    dtype = sum_type("prod", a, dtype, out)
    total = prim.prod(_masked("prod", a, where, 1), axis, dtype=dtype, keepdims=keepdims)
    return stored("prod", total if initial is None else prim.multiply(total, _of_type(initial, dtype)), out)


def _masked_mean(name: str, a: Tensor, axis: Axes, dtype: DType, keepdims: bool, where: ArrayLike) -> Tensor:
    """In the type that `dtype` is computed in."""
    total = prim.sum(_masked(name, a, where, 0), axis, dtype=compute_type(dtype), keepdims=keepdims)
    count = prim.sum(mask_of(name, a, where), axis, keepdims=keepdims)
    return prim.divide(total, count) if category(dtype) >= 2 else xp.divide(total, count)


def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: Array | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """The mean over `axis`, or NaN of no elements. Bools and integers give float64."""
    a = taken(a)
    dtype = mean_type("mean", a, dtype)
    if where is True and category(dtype) >= 2:
        return stored("mean", prim.mean(a, axis, dtype=dtype, keepdims=keepdims), out)
    return stored("mean", taken(_masked_mean("mean", a, axis, dtype, keepdims, where), dtype), out)


@prim.elementwise
def _squared_distance(x: Any, centre: Any, counts: Any) -> Any:
    distance = x - centre
    is_complex = distance.dtype in COMPLEX_PART
    return prim.where(counts, distance.real**2 + distance.imag**2 if is_complex else distance * distance, 0)


def degrees_of_freedom(name: str, ddof: float, correction: float | None) -> float:
    if correction is not None and ddof != 0:
        raise OptionError(f"{name}: give ddof or correction, not both")
    return ddof if correction is None else correction


def squared_deviations(
    name: str, a: Tensor, axis: Axes, dtype: DType, keepdims: bool, where: ArrayLike, centre: ArrayLike
) -> tuple[Tensor, Tensor]:
    """Their sum and their number. Without a `centre` they are from the mean."""
    wide = compute_type(dtype if a.dtype not in COMPLEX_PART else np.result_type(compute_type(dtype), np.complex64))
    mask = mask_of(name, a, where)
    centre = _masked_mean(name, a, axis, wide, True, mask) if centre is None else centre
    squares = _squared_distance(taken(a, wide), taken(centre, wide, a.runtime), mask)
    return prim.sum(squares, axis, keepdims=keepdims), prim.sum(mask, axis, keepdims=keepdims)


def _spread(
    name: str, a: Tensor, axis: Axes, dtype: DType, *, ddof: float, keepdims: bool, where: ArrayLike, centre: ArrayLike
) -> Tensor:
    if where is True and centre is None:
        return (prim.std if name == "std" else prim.var)(a, axis, dtype=dtype, ddof=ddof, keepdims=keepdims)
    total, count = squared_deviations(name, a, axis, dtype, keepdims, where, centre)
    variance = prim.divide(total, prim.maximum(prim.subtract(taken(count, total.dtype), ddof), 0))
    return taken(prim.sqrt(variance) if name == "std" else variance, COMPLEX_PART.get(dtype, dtype))


def var(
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
    """The squared distances from the mean over `axis`, divided by their number less `ddof`, or less `correction`."""
    a, ddof = taken(a), degrees_of_freedom("var", ddof, correction)
    found = _spread("var", a, axis, mean_type("var", a, dtype), ddof=ddof, keepdims=keepdims, where=where, centre=mean)
    return stored("var", found, out)


def std(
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
    """The square root of `var`."""
    a, ddof = taken(a), degrees_of_freedom("std", ddof, correction)
    found = _spread("std", a, axis, mean_type("std", a, dtype), ddof=ddof, keepdims=keepdims, where=where, centre=mean)
    return stored("std", found, out)


def _complex_extreme(a: Tensor, axis: Axes, largest: bool) -> Tensor:
    """By the real part and then the imaginary one. It keeps the reduced axes."""
    extreme = prim.max if largest else prim.min
    real = extreme(prim.where(prim.isnan(a), math.nan, a.real), axis, keepdims=True)
    ties = prim.where(prim.equal(a.real, real), a.imag, -math.inf if largest else math.inf)
    return prim.complex(real, extreme(ties, axis, keepdims=True))


def _extreme(name: str, a: Tensor, axis: Axes, keepdims: bool, initial: Any, where: ArrayLike) -> Tensor:
    largest = name == "max"
    if initial is None and where is not True:
        raise OptionError(f"{name}: where needs initial, which stands for the elements that it leaves out")
    if initial is not None and not a.size:
        found = full(reduced_shape(a, reduced_axes(name, a, axis), keepdims), 0, a.dtype, runtime=a.runtime)
        return prim.add(found, _of_type(initial, a.dtype))
    a = _masked(name, a, where, initial)
    if a.dtype in COMPLEX_PART:
        found = _complex_extreme(a, axis, largest).reshape(reduced_shape(a, reduced_axes(name, a, axis), keepdims))
    else:
        found = (prim.max if largest else prim.min)(a, axis, keepdims=keepdims)
    better = xp.maximum if largest else xp.minimum
    return found if initial is None else taken(better(found, _of_type(initial, a.dtype)), a.dtype)


def min(
    a: ArrayLike,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """The smallest element over `axis`, or NaN if there is one."""
    return stored("min", _extreme("min", taken(a), axis, keepdims, initial, where), out)


def max(
    a: ArrayLike,
    axis: Axes = None,
    out: Array | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Array:
    """The largest element over `axis`, or NaN if there is one."""
    return stored("max", _extreme("max", taken(a), axis, keepdims, initial, where), out)


amin, amax = min, max


def ptp(a: ArrayLike, axis: Axes = None, out: Array | None = None, keepdims: bool = False) -> Array:
    """The largest element over `axis` less the smallest."""
    a = taken(a)
    return stored("ptp", xp.subtract(max(a, axis, keepdims=keepdims), min(a, axis, keepdims=keepdims)), out)


def _position(a: Tensor, axis: int | None, keepdims: bool, largest: bool) -> Tensor:
    if a.dtype in COMPLEX_PART:
        is_best = prim.logical_or(prim.equal(a, _complex_extreme(a, axis, largest)), prim.isnan(a))
        return prim.argmax(is_best, axis, keepdims=keepdims)
    return (prim.argmax if largest else prim.argmin)(a, axis, keepdims=keepdims)


def argmin(a: ArrayLike, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first NaN, else of the first smallest element, along `axis` or in the flattened array."""
    return stored("argmin", _position(taken(a), axis, keepdims, False), out)


def argmax(a: ArrayLike, axis: int | None = None, out: Array | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first NaN, else of the first largest element, along `axis` or in the flattened array."""
    return stored("argmax", _position(taken(a), axis, keepdims, True), out)


def any(
    a: ArrayLike, axis: Axes = None, out: Array | None = None, keepdims: bool = False, *, where: ArrayLike = True
) -> Array:
    """Whether some element over `axis` is not 0."""
    return stored("any", prim.any(_masked("any", taken(a), where, 0), axis, keepdims=keepdims), out)


def all(
    a: ArrayLike, axis: Axes = None, out: Array | None = None, keepdims: bool = False, *, where: ArrayLike = True
) -> Array:
    """Whether no element over `axis` is 0."""
    return stored("all", prim.all(_masked("all", taken(a), where, 1), axis, keepdims=keepdims), out)


def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements over `axis` are not 0."""
    a = taken(a)
    return wrapped(prim.sum(a if a.dtype == bool_ else prim.not_equal(a, 0), axis, keepdims=keepdims))
