"""Finding elements: those that are set, and where one belongs in a sorted sequence."""

from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, common_type, default, taken, wrapped
from ruda.array._taking import in_range
from ruda.array._views import reshape
from ruda.core import OptionError, ShapeError
from ruda.core.dtypes import complex128, float64
from ruda.kernels import Tensor


def nonzero(a: ArrayLike) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero. It waits for their number."""
    return tuple(map(wrapped, prim.nonzero(taken(a))))


def flatnonzero(a: ArrayLike) -> Array:
    """The indices in the flattened `a` of the elements that are not zero. It waits for their number."""
    x = taken(a)
    return nonzero(reshape(x, x.size))[0]


def argwhere(a: ArrayLike) -> Array:
    """A row of indices for each element that is not zero. It waits for their number."""
    x = taken(a)
    return wrapped(prim.stack(nonzero(x), 1) if x.ndim else flatnonzero(x)[:, None][:, :0])


def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> Array:
    """The index at which each of `v` belongs in the sorted vector `a`: before its equals, or after them.

    `sorter` has the indices that sort `a`, if it is not sorted itself. Complex numbers are not supported.
    """
    sequence, sought = arrays(a, v)
    dtype = common_type(sequence, sought)
    # `prim` compares floats, and integers of one kind, in a type that holds both.
    if sequence.dtype.kind != sought.dtype.kind:
        sequence, sought = taken(sequence, dtype), taken(sought, dtype)
    return wrapped(prim.searchsorted(sequence, sought, side, sorter))


def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    """The bin of each element. The edges `bins` rise or fall, and `right` says which one a bin includes."""
    values, edges = arrays(x, bins)
    side, complaint = "left" if right else "right", "bins must rise or fall all the way"
    if edges.ndim != 1:
        raise ShapeError(f"digitize: bins must have one axis, but the shape is {edges.shape}")
    known: Any = edges if isinstance(bins, Tensor) else np.asarray(bins)
    rises, falls = (known[1:] > known[:-1]).any(), (known[1:] < known[:-1]).any()
    if isinstance(bins, Tensor):
        found = searchsorted(xp.where(falls, edges[::-1], edges), values, side)
        return wrapped(xp.where(falls, len(edges) - found, found) + in_range("digitize", rises & falls, 1, complaint))
    if rises and falls:
        raise OptionError(f"digitize: {complaint}")
    return wrapped(len(edges) - searchsorted(edges[::-1], values, side)) if falls else searchsorted(edges, values, side)


@prim.elementwise
def _on_segment(x: Any, x0: Any, x1: Any, y0: Any, y1: Any) -> Any:
    """The line through two points, and beyond them their own values. From an infinite point it takes the other."""
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    y = prim.where(prim.isnan(y), slope * (x - x1) + y1, y)
    y = prim.where(prim.isnan(y) & (y0 == y1) & ~prim.isnan(x), y0, y)
    return prim.where(x <= x0, y0, prim.where(x > x1, y1, y))


def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None, period: float | None = None
) -> Array:
    """The line through the points `(xp, fp)`, at `x`. `xp` must rise, unless there is a `period`."""
    at, knots, values = arrays(x, xp, fp)
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(f"interp: xp and fp must be vectors of one length above 0, got {knots.shape}, {values.shape}")
    if period == 0:
        raise OptionError("interp: period must not be 0")
    real, runtime = default(float64, at.runtime), at.runtime
    dtype = default(complex128, runtime) if values.dtype.kind == "c" else real
    at, knots, values = taken(at, real), taken(knots, real), taken(values, dtype)
    if period is None:
        ends = [values[n:][:1] if end is None else taken(end, dtype, runtime) for n, end in ((0, left), (-1, right))]
        return _interpolated(at, knots, prim.concatenate([ends[0], values, ends[1]], None))
    period = abs(period)
    order = prim.argsort(knots := wrapped(knots % period))
    knots = wrapped(prim.take(knots, order))
    around = prim.concatenate([knots[-1:] - period, knots, knots[:1] + period])
    return _interpolated(at % period, around, prim.pad(prim.take(values, order), 2, "wrap"))


def _interpolated(at: Tensor, knots: Tensor, values: Tensor) -> Array:
    """`values` has one for each knot, and one for beyond each end."""
    segments, padded = prim.searchsorted(knots, at, "right"), prim.pad(knots, 1, "edge")
    x0, x1, y0, y1 = (prim.take(table, segments) for table in (padded[:-1], padded[1:], values[:-1], values[1:]))
    if values.dtype.kind != "c":
        return wrapped(_on_segment(at, x0, x1, y0, y1))
    return wrapped(prim.complex(_on_segment(at, x0, x1, y0.real, y1.real), _on_segment(at, x0, x1, y0.imag, y1.imag)))
