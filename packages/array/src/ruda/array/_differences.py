"""Differences of neighbours, and the derivatives and integrals that are made of them."""

import math
from operator import index
from typing import Any

import ruda.array as xp
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, common_type, default, runtime_of, taken, wrapped
from ruda.array._views import Axes, along, distinct_axes
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import SCALARS, float64

_LATER, _EARLIER = slice(1, None), slice(None, -1)


def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Array:
    """The `n`th differences along `axis`, after `prepend` and `append` are joined to its ends."""
    if index(n) < 0:
        raise OptionError(f"diff: n must not be negative, got {n}")
    parts = arrays(*(part for part in (prepend, a, append) if part is not None))
    x = parts[prepend is not None]
    if not n:
        return x
    axis = as_axis(axis, x.ndim, "diff")
    if len(parts) > 1:
        end = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = xp.concatenate([part if part.ndim else xp.broadcast_to(part, end) for part in parts], axis)
    difference = xp.not_equal if x.dtype.kind == "b" else xp.subtract
    for _ in range(n):
        x = difference(along(x, axis, _LATER), along(x, axis, _EARLIER))
    return x


def ediff1d(ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None) -> Array:
    """The differences of the flattened array, between `to_begin` and `to_end`."""
    x = xp.ravel(taken(ary, None, runtime_of(ary, to_end, to_begin)))
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return xp.concatenate(parts, None, dtype=x.dtype) if len(parts) > 1 else wrapped(parts[0])


def _inexact(x: Array) -> Array:
    return x if x.dtype.kind in "fc" else taken(x, default(float64, x.runtime))


def _even_slopes(f: Any, h: Any, edge_order: int) -> list[Any]:
    """The derivatives along the last axis at the first point, between, and at the last, for a constant step."""
    inner = (f[..., 2:] - f[..., :-2]) / (2.0 * h)
    if edge_order == 1:
        return [(f[..., 1:2] - f[..., :1]) / h, inner, (f[..., -1:] - f[..., -2:-1]) / h]
    first = (-1.5 * f[..., :1] + 2.0 * f[..., 1:2] - 0.5 * f[..., 2:3]) / h
    return [first, inner, (0.5 * f[..., -3:-2] - 2.0 * f[..., -2:-1] + 1.5 * f[..., -1:]) / h]


def _uneven_slopes(f: Any, h: Any, edge_order: int) -> list[Any]:
    """The same for a vector of steps: those of the parabola through each three points."""
    h0, h1, f0, f1, f2 = h[:-1], h[1:], f[..., :-2], f[..., 1:-1], f[..., 2:]
    # With equal steps a point has no part in its own derivative, even if it is NaN.
    own = xp.where(xp.all(h == h[:1]), 0, (h1 - h0) / (h0 * h1) * f1)
    inner = -h1 / (h0 * (h0 + h1)) * f0 + own + h0 / (h1 * (h0 + h1)) * f2
    first, last = (_at_end(f[..., ::way], way * h[::way], edge_order) for way in (1, -1))
    return [first, inner, last]


def _at_end(f: Any, h: Any, order: int) -> Any:
    h0, h1, f0, f1, f2 = h[:1], h[1:2], f[..., :1], f[..., 1:2], f[..., 2:3]
    if order == 1:
        return (f1 - f0) / h0
    return -(2 * h0 + h1) / (h0 * (h0 + h1)) * f0 + (h0 + h1) / (h0 * h1) * f1 - h0 / (h1 * (h0 + h1)) * f2


def _derivative(f: Array, axis: int, spacing: Any, edge_order: int) -> Array:
    length = f.shape[axis]
    if length <= edge_order:
        raise ShapeError(f"gradient: axis {axis} has {length} points, but needs {edge_order + 1} or more")
    h = spacing if isinstance(spacing, SCALARS) else _inexact(taken(spacing, None, f.runtime))
    if getattr(h, "shape", ()) not in ((), (length,)):
        raise ShapeError(f"gradient: the spacing of axis {axis} must be a number or {length} coordinates")
    lines = xp.moveaxis(f, axis, -1)
    parts = _uneven_slopes(lines, diff(h), edge_order) if xp.ndim(h) else _even_slopes(lines, h, edge_order)
    return xp.concatenate([xp.moveaxis(part, -1, axis) for part in parts], axis, dtype=f.dtype)


def gradient(f: ArrayLike, *varargs: Any, axis: Axes | None = None, edge_order: int = 1) -> Any:
    """The derivative along each axis, by central differences, and one-sided ones at the ends. Several give a tuple.

    `varargs` is one step for all axes, or for each a step or the coordinates.
    """
    x = _inexact(taken(f, None, runtime_of(f, *varargs)))
    axes = range(x.ndim) if axis is None else distinct_axes(axis, x.ndim, "gradient")
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not xp.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise DTypeError(f"gradient: takes one step, or a spacing for each of {len(axes)} axes; got {len(spacings)}")
    if edge_order not in (1, 2):
        raise OptionError(f"gradient: edge_order must be 1 or 2, got {edge_order!r}")
    found = tuple(_derivative(x, n, spacing, edge_order) for n, spacing in zip(axes, spacings, strict=True))
    return found[0] if len(found) == 1 else found


def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: Any = 1.0, axis: int = -1) -> Array:
    """The integral along `axis` by the trapezoidal rule, over the coordinates `x` or with the step `dx`."""
    values, *given = (taken(each, None, runtime_of(y, x, dx)) for each in ([y] if x is None else [y, x]))
    own = as_axis(axis, values.ndim, "trapezoid")
    if given and given[0].ndim == 1:
        dx = xp.reshape(diff(given[0]), (max(len(given[0]) - 1, 0), *[1] * (values.ndim - own - 1)))
    elif given:
        dx = diff(given[0], axis=axis)
    return xp.sum(dx * (along(values, own, _LATER) + along(values, own, _EARLIER)) / 2.0, axis)


def unwrap(p: ArrayLike, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Array:
    """Phases shifted by whole periods, so that no step along `axis` is over `discont` or half a period."""
    x = taken(p)
    x = taken(x, common_type(x, period))
    axis, is_whole = as_axis(axis, x.ndim, "unwrap"), x.dtype.kind in "iu"
    steps, half = diff(x, axis=axis), period // 2 if is_whole else period / 2
    least = (steps + half) % period - half
    if not (is_whole and period % 2):
        least = xp.where((least == -half) & (steps > 0), half, least)
    jumps = xp.where(abs(steps) < (period / 2 if discont is None else discont), 0, least - steps)
    later = along(x, axis, _LATER) + xp.cumsum(jumps, axis)
    return xp.concatenate([along(x, axis, slice(1)), later], axis, dtype=x.dtype)
