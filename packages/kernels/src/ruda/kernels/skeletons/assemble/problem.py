"""The boxes of an array, simplified on the host and addressed on the device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import compute_type
from ruda.core.metadata import memory_order
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.arguments import index, size
from ruda.kernels.dsl.complex import Number
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons.axes import Index, dot, round_up
from ruda.kernels.skeletons.streams import Stream, scalar_input

# Fewer axes, and fewer constants, are made up to these numbers so that they share a kernel.
_LEAST_RANK, _CONSTANTS = 3, 4


class Box(NamedTuple):
    """A span along each axis of the result, and what fills it: an array of that shape, or a constant."""

    spans: Sequence[range]
    source: Ref | Scalar


@dataclass(frozen=True)
class Piece:
    """A box on the device. A constant has no `strides`."""

    source: Stream | Number
    starts: tuple[Value, ...]
    stops: tuple[Value, ...]
    strides: tuple[Value, ...]

    def holds(self, at: Sequence[Index]) -> Value:
        """Whether the box meets these coordinates of the first few axes."""
        inside = ((start <= i) & (stop > i) for i, start, stop in zip(at, self.starts, self.stops, strict=False))
        return functools.reduce(operator.and_, inside)

    def offset(self, at: Sequence[Index]) -> Index:
        """In the source, of the element at these coordinates of the result."""
        return dot([i - start for i, start in zip(at, self.starts, strict=True)], self.strides) if self.strides else 0

    def load(self, offset: Index, lanes: int, step: Index = 1, aligned: bool = False) -> Number:
        return self.source.load(offset, step, lanes, aligned) if isinstance(self.source, Stream) else self.source


@dataclass(frozen=True)
class AssemblyProblem:
    """The elements of `out` are consecutive along the last axis. `strides` are those of the others."""

    out: Stream
    strides: tuple[Value, ...]
    copies: tuple[Piece, ...]
    fills: tuple[Piece, ...]

    def offset(self, at: Sequence[Index]) -> Index:
        return dot(at, (*self.strides, 1))


class Axis(NamedTuple):
    """Its size and stride in the result, and for each box the span and the source's stride."""

    size: int
    stride: int
    spans: list[range]
    steps: list[int]

    def merged(self, inner: Axis) -> Axis | None:
        """One axis that walks this and the next, if there is one."""
        n, boxes = inner.size, zip(self.spans, self.steps, inner.spans, inner.steps, strict=True)
        is_even = all(len(row) == n and (len(span) == 1 or step == n * within) for span, step, row, within in boxes)
        if not is_even or self.stride != n * inner.stride:
            return None
        return inner._replace(size=self.size * n, spans=[range(span.start * n, span.stop * n) for span in self.spans])


class Assembly:
    """`axes` are those of `out` in the order of memory, merged. The last two make its rows and columns."""

    def __init__(self, out: Ref, boxes: Sequence[Box]) -> None:
        self.out, self.sources, self.work = out, [box.source for box in boxes], 100.0 * out.size
        self.arrays = [out, *(x for x in self.sources if isinstance(x, Ref))]
        self.widest_bytes = max(x.dtype.itemsize for x in self.arrays)
        self.computed_bytes = max(compute_type(x.dtype).itemsize for x in self.arrays)
        self.axes: list[Axis] = []
        for at in (at for at in reversed(memory_order(out)) if out.shape[at] > 1):
            steps = [x.strides[at] if isinstance(x, Ref) else 0 for x in self.sources]
            axis = Axis(out.shape[at], out.strides[at], [box.spans[at] for box in boxes], steps)
            if self.axes and (both := axis.merged(self.axes[0])):
                self.axes[0] = both
            else:
                self.axes.insert(0, axis)
        self.axes[:0] = [Axis(1, 0, [range(1)] * len(boxes), [0] * len(boxes))] * (_LEAST_RANK - len(self.axes))
        self.shape = [axis.size for axis in self.axes]

    def rows_are_multiples_of(self, lanes: int) -> bool:
        """Whether every row of every box starts and ends at a multiple of `lanes` elements in `out`."""
        ends = (end for span in self.axes[-1].spans for end in (span.start, span.stop))
        return all(n % lanes == 0 for n in (self.out.offset, *ends, *(axis.stride for axis in self.axes[:-1])))

    def _piece(self, number: int, is_empty: bool) -> Piece:
        x, spans = self.sources[number], [range(0) if is_empty else axis.spans[number] for axis in self.axes]
        starts, stops = tuple(size(span.start) for span in spans), tuple(size(span.stop) for span in spans)
        if isinstance(x, Scalar):
            return Piece(scalar_input(x), starts, stops, ())
        return Piece(Stream.of(x), starts, stops, tuple(index(axis.steps[number]) for axis in self.axes))

    def problem(self) -> AssemblyProblem:
        def pieces(numbers: list[int], count: int) -> tuple[Piece, ...]:
            padded = numbers + numbers[-1:] * (count - len(numbers))
            return tuple(self._piece(number, is_empty=at >= len(numbers)) for at, number in enumerate(padded))

        copies, fills = ([n for n, x in enumerate(self.sources) if isinstance(x, kind)] for kind in (Ref, Scalar))
        return AssemblyProblem(
            out=Stream.of(self.out),
            strides=tuple(index(axis.stride) for axis in self.axes[:-1]),
            copies=pieces(copies, 1 << (len(copies) - 1).bit_length()),
            fills=pieces(fills, round_up(len(fills), _CONSTANTS)),
        )
