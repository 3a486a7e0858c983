"""Joining, flipping, rolling and padding tensors."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError, result_type
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import SCALARS
from ruda.core.metadata import dense, memory_order, narrow, subscript, with_axis
from ruda.kernels import Padded, Tensor, TensorLike, Traits, operator, tensors
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.assemble import emit_concatenate, emit_pad, emit_roll
from ruda.kernels.skeletons.map import copied, emit_copy, reshaped

_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


def _part(x: Ref, axis: int, start: int, stop: int | None, step: int = 1) -> Ref:
    return subscript(x, (*[slice(None)] * axis, slice(start, stop, step)))


def _listed(name: str, arrays: Any) -> Sequence[Any]:
    if type(arrays) in (list, tuple):
        return arrays  # type: ignore[no-any-return]
    if not isinstance(arrays, Sequence | Tensor | np.ndarray) or isinstance(arrays, str):
        raise DTypeError(f"{name}: arrays must be a list or a tuple of tensors, got {type(arrays).__name__}")
    return list(arrays)


@operator(name="concatenate")
def _join(plan: Builder, arrays: Sequence[Ref], axis: Any, stacks: bool) -> Ref:
    name = plan.name
    if not arrays:
        raise ShapeError(f"{name}: arrays is empty; give at least one tensor")
    if axis is None and not stacks:
        arrays, axis = [reshaped(plan, x, (x.size,)) for x in arrays], 0
    first = arrays[0]
    if not (first.ndim or stacks):
        raise ShapeError(f"{name}: arrays[0] has no axis to join along; use stack")
    along = as_axis(axis, first.ndim + stacks, name)
    for number, x in enumerate(arrays):
        differs = [a for a, (n, m) in enumerate(zip(x.shape, first.shape, strict=False)) if n != m]
        if x.ndim != first.ndim or differs not in ([], [] if stacks else [along]):
            rule = "they must be equal" if stacks else f"they may differ only along axis {along}"
            raise ShapeError(f"{name}: arrays[{number}] has shape {x.shape} and arrays[0] {first.shape}, but {rule}")
    try:
        dtype = result_type(*(x.dtype for x in arrays))
    except DTypeError as error:
        raise DTypeError(f"{name}: {error}") from None
    parts = [with_axis(x, along) if stacks else x for x in arrays]
    shape = (*first.shape[:along], sum(x.shape[along] for x in parts), *parts[0].shape[along + 1 :])
    # An axis of one element has no say in the order, and another operand may have it longer.
    voters = [zip(x.shape, x.strides, strict=True) for x in parts if x.size]
    votes = [Metadata(shape, tuple(stride * (n > 1) for n, stride in axes)) for axes in voters]
    out = plan.empty(dense(shape, dtype, memory_order(*votes) if votes else None))
    emit_concatenate(plan, out, parts, along)
    return out


def concatenate(arrays: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    """The tensors one after another along `axis`, or flattened and joined if that is None.

    Their types are promoted, and the result keeps the order of their axes in memory.

    >>> concatenate([[[1, 2]], [[3, 4], [5, 6]]]).numpy().tolist()
    [[1, 2], [3, 4], [5, 6]]
    """
    return _join(_listed("concatenate", arrays), axis, False)


def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new `axis`.

    >>> stack([[1, 2], [3, 4]], axis=1).numpy().tolist()
    [[1, 3], [2, 4]]
    """
    return _join.named("stack")(_listed("stack", arrays), axis, True)


@operator
def _flip(plan: Builder, x: Ref, axis: Any) -> Ref:
    chosen = range(x.ndim) if axis is None else [as_axis(a, x.ndim, "flip") for a in as_integers(axis, "flip", "axis")]
    if len(set(chosen)) < len(chosen):
        raise OptionError(f"flip: axis {axis} names an axis twice")
    return copied(plan, subscript(x, tuple(slice(None, None, -1 if a in chosen else 1) for a in range(x.ndim))))


def flip(x: TensorLike, axis: int | Sequence[int] | None = None) -> Tensor:
    """A copy of `x`, reversed along some axes or all of them. `x[::-1]` gives a view instead."""
    return _flip(x, axis)


@operator
def _roll(plan: Builder, x: Ref, shift: Any, axis: Any) -> Ref:
    shifts, axes = as_integers(shift, "roll", "shift"), as_integers(0 if axis is None else axis, "roll", "axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: shift {shift} and axis {axis} must have one length, or one of them a single number")
    source = reshaped(plan, x, (x.size,)) if axis is None else x
    totals = [0] * source.ndim
    for by, along in zip(shifts * len(axes) if len(shifts) == 1 else shifts, itertools.cycle(axes)):
        totals[as_axis(along, source.ndim, "roll")] += by
    out = plan.empty_like(source)
    emit_roll(plan, out, source, totals)
    return out.view(dense(x.shape, x.dtype)) if axis is None else out


def roll(x: TensorLike, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """A copy of `x` with its elements moved `shift` places on along `axis`; those that leave come in at the start.

    Several shifts go with as many axes. With no `axis` the elements move in row-major order.

    >>> roll([1, 2, 3, 4], 1).numpy().tolist()
    [4, 1, 2, 3]
    """
    return _roll(x, shift, axis)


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


def _borders(region: Ref, axis: int, start: int, stop: int, mode: str) -> Iterator[tuple[Ref, Ref]]:
    """The targets and sources of copies that extend the elements from `start` to `stop` to the end of the axis."""
    length, end = stop - start, region.shape[axis]
    if mode == "edge" or length == 1:
        yield _part(region, axis, stop, end), _part(region, axis, stop - 1, stop)
        return
    while stop < end:
        period = length - (mode == "reflect")
        count = min((stop - start - (mode == "reflect")) // period * period, end - stop)
        if mode != "wrap":
            mirror = stop - (mode == "reflect")
            source = _part(_part(region, axis, mirror - count, mirror), axis, count - 1, None, -1)
        else:
            source = _part(region, axis, start, start + count)
        yield _part(region, axis, stop, stop + count), source
        stop += count


def _emit_extension(plan: Builder, out: Ref, x: Ref, widths: Sequence[Sequence[int]], mode: str) -> None:
    """Copy `x` into `out`, and then extend one axis after another from what is there."""
    inner = [range(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
    emit_copy(plan, narrow(out, range(x.ndim), inner), x)
    for axis, (length, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if not length and before + after:
            raise ShapeError(f'pad: axis {axis} of x is empty, so only mode="constant" can extend it, not "{mode}"')
        region = narrow(out, range(axis + 1, x.ndim), inner[axis + 1 :])
        # The side before is the side after of the reversed axis.
        for facing, start, width in ((_part(region, axis, -1, None, -1), after, before), (region, before, after)):
            for target, source in _borders(facing, axis, start, start + length, mode) if width else ():
                forwards = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in target.strides)
                emit_copy(plan, subscript(target, forwards), subscript(source, forwards))


def _as_padded(arguments: Mapping[str, Any]) -> Padded | None:
    x = arguments["x"]
    widths = [(before, after) for before, after in _pairs(arguments["pad_width"], x.ndim, "pad_width", "an integer")]
    return Padded(x, widths, arguments["constants"]) if arguments["mode"] == "constant" else None


@operator(traits=Traits(padded=_as_padded))
def _pad(plan: Builder, x: Ref, pad_width: Any, mode: Any, constants: Sequence[Scalar]) -> Ref:
    """There is one of the `constants` for all sides, or one for each; or none, for the other modes."""
    if mode not in _MODES:
        raise OptionError(f"pad: mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}")
    widths = _pairs(pad_width, x.ndim, "pad_width", "an integer")
    if not all(isinstance(n, int) and not isinstance(n, bool) and n >= 0 for pair in widths for n in pair):
        raise OptionError(f"pad: pad_width must be integers of 0 or more, got {pad_width!r}")
    if constants and mode != "constant":
        raise OptionError(f'pad: constant_values goes with mode="constant", not "{mode}"')
    out = plan.empty(dense([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], x.dtype, memory_order(x)))
    if mode == "constant":
        emit_pad(plan, out, x, [before for before, _ in widths], constants)
    else:
        _emit_extension(plan, out, x, widths, mode)
    return out


def pad(x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` extended at both ends of each axis, as by `numpy.pad`.

    `pad_width` and `constant_values` are each a number, a `(before, after)` pair, or a pair for each axis.
    `mode` is "constant", "reflect" (about the last element), "symmetric" (which repeats it), "edge" or "wrap".

    >>> pad([1, 2, 3], (2, 1), "reflect").numpy().tolist()
    [3, 2, 1, 2, 3, 2]
    """
    (x,) = tensors("pad", x=x)
    if not isinstance(constant_values, SCALARS):
        constants = [n for pair in _pairs(constant_values, x.ndim, "constant_values", "a number") for n in pair]
    else:
        constants = [constant_values] * bool(mode == "constant" or constant_values != 0)
    try:
        return _pad(x, pad_width, mode, constants)
    except DTypeError:
        raise DTypeError(f"pad: constant_values {constant_values!r} do not fit {x.dtype}") from None
