"""The assemble skeleton: an array made of boxes, each a copy of another array or a constant, in one launch."""

import itertools
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.dtypes import int32
from ruda.core.metadata import memory_order, narrow, split_axis, with_axis
from ruda.kernels.dsl import Value, where
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.assemble import cpu, gpu
from ruda.kernels.skeletons.assemble.problem import Assembly, Box
from ruda.kernels.skeletons.map import Position, as_element, emit_copy, emit_map
from ruda.kernels.skeletons.streams import as_bits

__all__ = ["emit_concatenate", "emit_pad", "emit_roll"]

_MOST_OPERANDS = 8
# From this size on, transposing an operand in tiles saves more than a launch of its own costs.
_LEAST_TRANSPOSED = 2**15
_LEAST_HALF, _LONGEST_HALF = 8, 512


def _emit(plan: Builder, out: Ref, boxes: Sequence[Box]) -> None:
    """The boxes cover `out` and do not overlap. A constant is given by its bits."""
    if len(boxes) == 1 and isinstance(boxes[0].source, Ref):
        emit_copy(plan, out, boxes[0].source)
        return
    if all(box.source.dtype == out.dtype for box in boxes if isinstance(box.source, Ref)):
        out, boxes = as_bits(out), [Box(spans, as_bits(x) if isinstance(x, Ref) else x) for spans, x in boxes]
    (cpu if plan.runtime.schedule == "cpu" else gpu).emit(plan, Assembly(out, boxes))


def _needs_tiles(x: Metadata, out: Metadata) -> bool:
    if x.size < _LEAST_TRANSPOSED:
        return False
    *others, inner = (x.strides[axis] for axis in memory_order(out) if x.shape[axis] > 1)
    return abs(inner) > 1 and 1 in others


def _either(half: Value, first: Value, second: Value) -> Value:
    return where(half == 0, first, second)


def _are_halves_of_rows(out: Ref, parts: Sequence[Ref], axis: int) -> bool:
    is_short = out.strides[axis] == 1 and _LEAST_HALF <= parts[0].shape[axis] <= _LONGEST_HALF
    return is_short and len(parts) == 2 and all((x.shape, x.dtype) == (parts[0].shape, out.dtype) for x in parts)


def emit_concatenate(plan: Builder, out: Ref, parts: Sequence[Ref], axis: int) -> None:
    """Cast `parts` into `out`, which has no gaps, one after another along `axis`.

    It takes a launch for each eight of them, and one for each that is large and has another innermost axis.
    """
    if plan.is_dry and _are_halves_of_rows(out, parts, axis):
        # As a map a graph can fuse it. That reads both halves for each, but from the same few cache lines.
        half = Position(tuple(int(each == axis) for each in range(out.ndim + 1)), int32)
        halves = split_axis(out, axis, 2, parts[0].shape[axis])
        emit_map(plan, _either, halves, [half, *(with_axis(x, axis) for x in parts)])
        return
    batches: list[list[Ref]] = []
    room = 0
    for x in (x for x in parts if x.size):
        is_alone = _needs_tiles(x, out)
        if is_alone or not room:
            batches.append([])
            room = 1 if is_alone else _MOST_OPERANDS
        batches[-1].append(x)
        room -= 1
    start = 0
    for batch in batches:
        boxes, length = [], 0
        for x in batch:
            spans = [range(n) for n in x.shape]
            spans[axis] = range(length, length := length + x.shape[axis])
            boxes.append(Box(spans, x))
        _emit(plan, narrow(out, [axis], [range(start, start + length)]), boxes)
        start += length


def emit_pad(plan: Builder, out: Ref, x: Ref, before: Sequence[int], values: Sequence[Scalar]) -> None:
    """`out`, which has no gaps, gets `x` after `before` elements along each axis, and constants around it.

    `values` has one for all sides, or one for each side of each axis in turn. In a corner, the later axis decides.
    """
    inner = [range(start, start + n) for start, n in zip(before, x.shape, strict=True)]
    boxes, elements = [Box(inner, x)], {value: as_element(plan, value, out.dtype) for value in values}
    for axis, span in enumerate(inner):
        for side, border in enumerate((range(span.start), range(span.stop, out.shape[axis]))):
            value = values[(2 * axis + side) % len(values)]
            boxes.append(Box([*map(range, out.shape[:axis]), border, *inner[axis + 1 :]], elements[value]))
    if out.size:
        _emit(plan, out, [box for box in boxes if all(box.spans)])


def emit_roll(plan: Builder, out: Ref, x: Ref, shifts: Sequence[int]) -> None:
    """`out` gets `x`, moved on by `shifts` along each axis and wrapped around."""
    halves, every = [], range(x.ndim)
    for n, shift in zip(x.shape, shifts, strict=True):
        cut = shift % max(n, 1)
        halves.append([(range(cut, n), range(n - cut)), (range(cut), range(n - cut, n))][: 1 + (cut > 0)])
    for box in itertools.product(*halves):
        emit_copy(plan, narrow(out, every, [to for to, _ in box]), narrow(x, every, [start for _, start in box]))
