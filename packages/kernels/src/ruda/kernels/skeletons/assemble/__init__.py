"""The assemble skeleton: arrays made of boxes, each a copy, a constant or a formula of other arrays, in one launch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import int32
from ruda.core.metadata import memory_order, narrow, split_axis, with_axis
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.complex import Number
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.assemble import cpu, gpu
from ruda.kernels.skeletons.assemble.problem import Assembly, Box, Case, Read
from ruda.kernels.skeletons.map import Position, as_element, as_input, emit_copy, emit_map
from ruda.kernels.skeletons.streams import as_bits, scalar_input

__all__ = ["Box", "Case", "Read", "emit_cases", "emit_concatenate", "emit_pad", "emit_roll"]

_MOST_OPERANDS = 8
# A pad's borders and a roll's boxes are made up to a multiple of this, so that other counts share the kernel.
_FEW_BOXES = 4
# From this size on, transposing an operand in tiles saves more than a launch of its own costs.
_LEAST_TRANSPOSED = 2**15
_LEAST_HALF, _LONGEST_HALF = 8, 512


def emit_cases(plan: Builder, outputs: Sequence[Ref], cases: Sequence[Case]) -> None:
    """Write boxes of `outputs`, which have one shape, and consecutive elements along the same axis.

    The boxes do not overlap, and need not cover the outputs. An input may be the very box of an output that it is
    read for, and otherwise shares no memory with any.
    """
    (cpu if plan.runtime.schedule == "cpu" else gpu).emit(plan, Assembly(outputs, cases))


def _copy(read: Read, lanes: int) -> list[Number]:
    return [read(0)]


@dataclass(frozen=True)
class _Fill:
    value: Number

    def __call__(self, read: Read, lanes: int) -> list[Number]:
        return [self.value]


def _nowhere(box: Box) -> Box:
    return box._replace(spans=[range(0)] * len(box.spans))


def _emit(plan: Builder, out: Ref, copies: Sequence[Sequence[Box]], fills: Sequence[tuple[Scalar, Box]]) -> None:
    """The boxes cover `out`. Each group of `copies` reads one array, and each of `fills` holds a number.

    A group of several boxes needs a table, whose upload waits for the queue at each new size.
    """
    if not out.size:
        return
    if plan.is_dry:
        parts: list[tuple[Box, object]] = [(box, box.inputs[0]) for boxes in copies for box in boxes]
        parts += [(box, as_input(plan, value, out.dtype)) for value, box in fills]
        plan.note_boxes(out, [(box.spans, source) for box, source in parts if box.size])
        return
    cases = [Case(_Fill(scalar_input(as_element(plan, value, out.dtype))), [box], True) for value, box in fills]
    if all(x and x.dtype == out.dtype for boxes in copies for x in boxes[0].inputs):
        out = as_bits(out)
        copies = [[Box(spans, [x and as_bits(x)]) for spans, (x,) in boxes] for boxes in copies]
    emit_cases(plan, [out], [*(Case(_copy, boxes, True) for boxes in copies), *cases])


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
            boxes.append(Box(spans, [x]))
        # Empty ones make up a power of two, so that other counts share the kernel.
        boxes += [_nowhere(boxes[-1])] * ((1 << (len(boxes) - 1).bit_length()) - len(boxes))
        target = narrow(out, [axis], [range(start, start + length)])
        if len(batch) == 1:
            emit_copy(plan, target, batch[0])
        else:
            _emit(plan, target, [[box] for box in boxes], ())
        start += length


def emit_pad(plan: Builder, out: Ref, x: Ref, before: Sequence[int], values: Sequence[Scalar]) -> None:
    """`out`, which has no gaps, gets `x` after `before` elements along each axis, and constants around it.

    `values` has one for all sides, or one for each side of each axis in turn. In a corner, the later axis decides.
    """
    if x.shape == out.shape:
        emit_copy(plan, out, x)
        return
    inner = [range(start, start + n) for start, n in zip(before, x.shape, strict=True)]
    fills: list[tuple[Scalar, Box]] = []
    for axis, span in enumerate(inner):
        for side, border in enumerate((range(span.start), range(span.stop, out.shape[axis]))):
            box = Box([*map(range, out.shape[:axis]), border, *inner[axis + 1 :]], ())
            # A number is checked even if it has no border.
            if box.size or len(values) > 1:
                fills.append((values[(2 * axis + side) % len(values)], box))
    fills += [(values[0], _nowhere(box))] * (-len(fills) % _FEW_BOXES)
    _emit(plan, out, [[Box(inner, [x])]] if x.size else [], fills)


def emit_roll(plan: Builder, out: Ref, x: Ref, shifts: Sequence[int]) -> None:
    """`out`, which has no gaps, gets `x`, moved on by `shifts` along each axis and wrapped around."""
    halves = []
    for n, shift in zip(x.shape, shifts, strict=True):
        cut = shift % max(n, 1)
        halves.append([(range(cut, n), range(n - cut)), (range(cut), range(n - cut, n))][: 1 + (cut > 0)])
    boxes = [
        Box([to for to, _ in ends], [narrow(x, range(x.ndim), [origin for _, origin in ends])])
        for ends in itertools.product(*halves)
    ]
    if len(boxes) == 1 and (plan.is_dry or x.size <= 1):
        emit_copy(plan, out, x)
    elif len(boxes) <= _FEW_BOXES:
        _emit(plan, out, [[box] for box in boxes + [_nowhere(boxes[0])] * (-len(boxes) % _FEW_BOXES)], ())
    else:
        _emit(plan, out, [boxes], ())
