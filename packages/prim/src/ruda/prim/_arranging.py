"""Joining, flipping and padding tensors."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError, result_type
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import SCALARS
from ruda.core.metadata import dense, memory_order, subscript, with_axis
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels._tensor import copying
from ruda.prim._plans import PLANS, hashable

_MODES = ("constant", "reflect", "edge", "wrap")


def _part(layout: Metadata, axis: int, start: int, stop: int | None, step: int = 1) -> Metadata:
    return subscript(layout, (*[slice(None)] * axis, slice(start, stop, step)))


def _sequence(name: str, arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, Sequence | Tensor | np.ndarray) or isinstance(arrays, str):
        raise DTypeError(f"{name}: arrays must be a list or a tuple of tensors, got {type(arrays).__name__}")
    if not len(arrays):
        raise ShapeError(f"{name}: arrays is empty; give at least one tensor")
    return tensors(name, **{f"arrays[{place}]": each for place, each in enumerate(arrays)})


@functools.lru_cache(maxsize=PLANS)
def _plan_join(
    runtime: Runtime, name: str, layouts: tuple[Metadata, ...], axis: int
) -> tuple[Metadata, list[Metadata]]:
    """The result, and each operand's place in it."""
    first, stacks = layouts[0], name == "stack"
    if not (first.ndim or stacks):
        raise ShapeError("concatenate: arrays[0] has no axis to join along; use stack")
    along = as_axis(axis, first.ndim + stacks, name)
    for place, each in enumerate(layouts):
        differs = [a for a, (n, m) in enumerate(zip(each.shape, first.shape, strict=False)) if n != m]
        if each.ndim != first.ndim or differs not in ([], [] if stacks else [along]):
            rule = "they must be equal" if stacks else f"they may differ only along axis {along}"
            raise ShapeError(f"{name}: arrays[{place}] has shape {each.shape} and arrays[0] {first.shape}, but {rule}")
    try:
        dtype = result_type(*(each.dtype for each in layouts))
    except DTypeError as error:
        raise DTypeError(f"{name}: {error}") from None
    lengths = [1 if stacks else each.shape[along] for each in layouts]
    shape = (*first.shape[:along], sum(lengths), *first.shape[along + (not stacks) :])
    # An axis of one element has no say in the order, and another operand may have it longer.
    voters = [with_axis(each, along) if stacks else each for each in layouts if each.size]
    votes = [Metadata(shape, tuple(s * (n > 1) for n, s in zip(x.shape, x.strides, strict=True))) for x in voters]
    out = dense(shape, dtype, memory_order(*votes) if votes else None)
    runtime._check_size(name, out)
    if stacks:
        return out, [subscript(out, (*[slice(None)] * along, place)) for place in range(len(layouts))]
    ends = np.cumsum(lengths).tolist()
    return out, [_part(out, along, end - length, end) for end, length in zip(ends, lengths, strict=True)]


def _join(name: str, arrays: list[Tensor], axis: int) -> Tensor:
    runtime = arrays[0]._runtime
    layout, places = _plan_join(runtime, name, tuple(each._layout for each in arrays), hashable(axis))
    out = Tensor._empty(runtime, layout)
    for place, each in zip(places, arrays, strict=True):
        if each.size:
            copying.write(out._view(place), each)
    return out


def concatenate(arrays: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    """The tensors one after another along `axis`, or flattened and joined if that is None.

    Their types are promoted, and the result keeps the order of their axes in memory.

    >>> concatenate([[[1, 2]], [[3, 4], [5, 6]]]).numpy().tolist()
    [[1, 2], [3, 4], [5, 6]]
    """
    found = _sequence("concatenate", arrays)
    if axis is None:
        found, axis = [each.reshape(-1) for each in found], 0
    return _join("concatenate", found, axis)


def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new `axis`.

    >>> stack([[1, 2], [3, 4]], axis=1).numpy().tolist()
    [[1, 3], [2, 4]]
    """
    return _join("stack", _sequence("stack", arrays), axis)


def flip(x: TensorLike, axis: int | Sequence[int] | None = None) -> Tensor:
    """A copy of `x`, reversed along some axes or all of them. `x[::-1]` gives a view instead."""
    (x,) = tensors("flip", x=x)
    chosen = range(x.ndim) if axis is None else [as_axis(a, x.ndim, "flip") for a in as_integers(axis, "flip", "axis")]
    if len(set(chosen)) < len(chosen):
        raise OptionError(f"flip: axis {axis} names an axis twice")
    flipped: Tensor = x[tuple(slice(None, None, -1 if a in chosen else 1) for a in range(x.ndim))]
    return flipped.copy()


def _pairs(given: Any, rank: int, what: str, kind: str) -> list[list[Any]]:
    try:
        pairs: list[list[Any]] = np.broadcast_to(np.array(given, object), (rank, 2)).tolist()
    except ValueError:
        pairs = [[None]]
    if not all(isinstance(number, SCALARS) for pair in pairs for number in pair):
        raise OptionError(
            f"pad: {what} must be {kind}, a (before, after) pair, or {rank} such pairs, got {given!r:.80}"
        )
    return pairs


class _Border(NamedTuple):
    """A part of the result, and what fills it: another part, or the constant for an axis and a side."""

    target: Metadata
    source: Metadata | tuple[int, int]


def _borders(region: Metadata, axis: int, start: int, stop: int, mode: str) -> Iterator[_Border]:
    """Extend the elements from `start` to `stop` to the end of the axis. What is filled is a source in turn."""
    length, end = stop - start, region.shape[axis]
    if mode == "edge" or length == 1:
        yield _Border(_part(region, axis, stop, end), _part(region, axis, stop - 1, stop))
        return
    while stop < end:
        period = length - (mode == "reflect")
        count = min((stop - start - (mode == "reflect")) // period * period, end - stop)
        if mode == "reflect":
            source = _part(_part(region, axis, stop - 1 - count, stop - 1), axis, count - 1, None, -1)
        else:
            source = _part(region, axis, start, start + count)
        yield _Border(_part(region, axis, stop, stop + count), source)
        stop += count


@functools.lru_cache(maxsize=PLANS)
def _plan_pad(runtime: Runtime, x: Metadata, pad_width: Any, mode: str) -> tuple[Metadata, Metadata, list[_Border]]:
    """The result, the place of `x` in it, and the borders in the order in which to fill them."""
    if mode not in _MODES:
        raise OptionError(f"pad: mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}")
    widths = _pairs(pad_width, x.ndim, "pad_width", "an integer")
    if not all(type(n) is int and n >= 0 for pair in widths for n in pair):
        raise OptionError(f"pad: pad_width must be integers of 0 or more, got {pad_width!r}")
    out = dense([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], x.dtype, memory_order(x))
    runtime._check_size("pad", out)
    inner = [slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
    borders: list[_Border] = []
    for axis, (length, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if mode != "constant" and not length and before + after:
            raise ShapeError(f'pad: axis {axis} of x is empty, so only mode="constant" can extend it, not "{mode}"')
        region = subscript(out, (*[slice(None)] * (axis + 1), *inner[axis + 1 :]))
        for side, (other, width) in enumerate(((after, before), (before, after))):
            # The side before is the side after of the reversed axis.
            facing = region if side else _part(region, axis, -1, None, -1)
            if width and mode == "constant":
                borders.append(_Border(_part(facing, axis, other + length, None), (axis, side)))
            elif width:
                borders += _borders(facing, axis, other, other + length, mode)
    return out, subscript(out, tuple(inner)), [_forwards(border) for border in borders if border.target.size]


def _forwards(border: _Border) -> _Border:
    """The same border, written in the direction of memory."""
    key = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in border.target.strides)
    source = subscript(border.source, key) if isinstance(border.source, Metadata) else border.source
    return _Border(subscript(border.target, key), source)


def pad(x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` extended at both ends of each axis, as by `numpy.pad`.

    `pad_width` and `constant_values` are each a number, a `(before, after)` pair, or a pair for each axis.
    `mode` is "constant", "reflect" (about the last element), "edge" or "wrap".

    >>> pad([1, 2, 3], (2, 1), "reflect").numpy().tolist()
    [3, 2, 1, 2, 3, 2]
    """
    (x,) = tensors("pad", x=x)
    layout, inner, borders = _plan_pad(x._runtime, x._layout, hashable(pad_width), hashable(mode))
    is_scalar = isinstance(constant_values, SCALARS)
    if mode != "constant" and not (is_scalar and constant_values == 0):
        raise OptionError(f'pad: constant_values goes with mode="constant", not "{mode}"')
    constants = (
        [[constant_values] * 2] * x.ndim
        if is_scalar
        else _pairs(constant_values, x.ndim, "constant_values", "a number")
    )
    out = Tensor._empty(x._runtime, layout)
    try:
        for target, source in borders:
            if not isinstance(source, Metadata):
                copying.fill(out._view(target), constants[source[0]][source[1]])
    except DTypeError:
        raise DTypeError(f"pad: constant_values {constant_values!r} do not fit {x.dtype}") from None
    copying.write(out._view(inner), x)
    for target, source in borders:
        if isinstance(source, Metadata):
            copying.write(out._view(target), out._view(source))
    return out
