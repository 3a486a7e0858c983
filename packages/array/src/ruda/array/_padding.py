"""`pad`. The modes that `ruda.prim` lacks join borders to one axis after another."""

import functools
from collections.abc import Callable
from operator import index
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, taken, wrapped
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import SCALARS
from ruda.kernels import Tensor

_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
# Each mode's option, and its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "linear_ramp": {"end_values": 0},
    **{mode: {} for mode in ("edge", "wrap", "empty")},
    **{mode: {"reflect_type": "even"} for mode in ("reflect", "symmetric")},
    **{mode: {"stat_length": None} for mode in _STATISTICS},
}

# Of an array whose axis 0 runs inwards from an edge, a width and that side's option: the border, running outwards.
Border = Callable[[Array, int, Any], Array]


def _pairs(given: Any, rank: int, name: str) -> list[tuple[Any, ...]]:
    """A value for before and for after each axis. Those on the device stay there."""
    if given is None or isinstance(given, (str, *SCALARS)):
        return [(given, given)] * rank

    def nested(part: Any) -> Any:
        """The same nest, with each value's place in `values` for the value."""
        if isinstance(part, list | tuple) or getattr(part, "shape", ()) != ():
            return [nested(entry) for entry in part]
        values.append(part)
        return len(values) - 1

    values: list[Any] = []
    try:
        return [(values[before], values[after]) for before, after in np.broadcast_to(nested(given), (rank, 2))]
    except ValueError:
        raise OptionError(f"pad: {name} must be one value, a (before, after) pair, or {rank} such pairs") from None


def _widths(pad_width: Any, rank: int) -> Any:
    if isinstance(pad_width, dict):
        named = {as_axis(axis, rank, "pad"): _pairs(width, 1, "pad_width")[0] for axis, width in pad_width.items()}
        pad_width = [named.get(axis, (0, 0)) for axis in range(rank)]
    try:
        widths = tuple((index(before), index(after)) for before, after in _pairs(pad_width, rank, "pad_width"))
    except TypeError:
        raise DTypeError(f"pad: pad_width must be integers, got {pad_width!r}") from None
    if any(min(pair) < 0 for pair in widths):
        raise OptionError(f"pad: pad_width must not be negative, got {pad_width!r}")
    return widths


def _constant(x: Array, width: int, value: Any) -> Array:
    return xp.broadcast_to(taken(value, x.dtype, x.runtime), (width, *x.shape[1:]))


def _ramp(x: Array, width: int, end: Any) -> Array:
    return xp.flipud(xp.linspace(end, x[0], width, endpoint=False, dtype=x.dtype))


def _statistic(function: str, x: Array, width: int, length: Any) -> Array:
    value = getattr(xp, function)(x if length is None else x[: round(length)], 0)
    return _constant(x, width, xp.rint(value) if x.dtype.kind in "iu" and value.dtype.kind == "f" else value)


def _odd_reflection(skipped: int, x: Array, width: int, _: Any) -> Array:
    """Each stretch is the one before it, turned about the last point."""
    if len(x) == 1:
        return _constant(x, width, x[0])
    line, period = xp.flipud(x), len(x) - skipped
    while len(line) < len(x) + width:
        turned = 2 * line[-1] - line[::-1][skipped : skipped + period]
        line = xp.concatenate([line, turned], dtype=x.dtype, casting="unsafe")
    return wrapped(line[len(x) : len(x) + width])


def _with_borders(x: Array, widths: Any, options: list[tuple[Any, ...]], border: Border) -> Array:
    for axis, (pair, own) in enumerate(zip(widths, options, strict=True)):
        if any(pair):
            lines = xp.moveaxis(x, axis, 0)
            before = [xp.flipud(border(lines, pair[0], own[0]))] if pair[0] else []
            after = [border(xp.flipud(lines), pair[1], own[1])] if pair[1] else []
            x = xp.concatenate([xp.moveaxis(part, 0, axis) for part in (*before, lines, *after)], axis)
    return x


def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    """`array` extended at both ends of each axis. It has all of NumPy's modes and their options, but takes no function.

    `pad_width` is a number, a `(before, after)` pair, a pair for each axis, or a dict of those by axis.
    """
    x = taken(array)
    if not isinstance(mode, str) or mode not in _OPTIONS:
        raise OptionError(f"pad: mode must be one of {', '.join(map(repr, _OPTIONS))}, got {mode!r}")
    if unknown := kwargs.keys() - _OPTIONS[mode].keys():
        raise OptionError(f"pad: mode {mode!r} does not take {', '.join(sorted(unknown))}")
    widths = _widths(pad_width, x.ndim)
    name, option = next(iter({**_OPTIONS[mode], **kwargs}.items()), ("", None))
    if name == "reflect_type" and option not in ("even", "odd"):
        raise OptionError(f'pad: reflect_type must be "even" or "odd", got {option!r}')
    if mode == "empty" or not any(map(any, widths)):
        return wrapped(prim.pad(x, widths)) if x.ndim else wrapped(x.copy())
    options = _pairs(option, x.ndim, name)
    if mode == "constant":
        if any(isinstance(value, Tensor) for pair in options for value in pair):
            return _with_borders(x, widths, options, _constant)
        return wrapped(prim.pad(x, widths, constant_values=option if np.isscalar(option) else options))
    if any(any(pair) and not n for n, pair in zip(x.shape, widths, strict=True)):
        raise ShapeError(f'pad: only mode="constant" can extend an empty axis, as of shape {x.shape}')
    if mode in _STATISTICS:
        return _with_borders(x, widths, options, functools.partial(_statistic, _STATISTICS[mode]))
    if mode == "linear_ramp":
        return _with_borders(x, widths, options, _ramp)
    if option == "odd":
        return _with_borders(x, widths, options, functools.partial(_odd_reflection, int(mode == "reflect")))
    return wrapped(prim.pad(x, widths, mode))
