"""The boxes of an array, simplified on the host and addressed on the device."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import extent, memory_order, select_axes, with_axis
from ruda.kernels.dsl import Pointer, Value
from ruda.kernels.dsl.arguments import index, pointer, reach
from ruda.kernels.dsl.complex import Number
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Index, dot
from ruda.kernels.skeletons.streams import Stream

# Fewer axes are made up to this number, so that they share a kernel.
_LEAST_RANK = 3

Read: TypeAlias = Callable[[int], Number]


class Box(NamedTuple):
    """A span along each axis of the results, and the formula's inputs there, which have the box's shape.

    An input that is only a layout gives its own offsets. One that the formula does not read in this box is None.
    """

    spans: Sequence[range]
    inputs: Sequence[Metadata | None]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.spans))


class Case(NamedTuple):
    """Boxes that share a formula, in each of which an input is a view of the same array. They may be empty.

    `formula(read, lanes)` gives a value for each result, and `read(n)` that of input n. A case that `is_move` only
    copies or fills, and so is worth compiling in more variants.
    """

    formula: Callable[[Read, int], Sequence[Any]]
    boxes: Sequence[Box]
    is_move: bool = False


@dataclass(frozen=True)
class Operand:
    """`walk` numbers its strides among those of its case. `step`, 0 or 1, is the innermost in a box that is in runs."""

    stream: Stream
    walk: int
    step: int


class Placed(NamedTuple):
    """A box on the device. It has an offset for each operand, and strides for each walk."""

    starts: Sequence[Value]
    stops: Sequence[Value]
    in_runs: Value
    offsets: Sequence[Value]
    strides: Sequence[Sequence[Value]]

    def holds(self, first: Sequence[Index], last: Sequence[Index]) -> Value:
        """Whether the box has all from `first` to `last`, which are coordinates along the first few axes."""
        ends = zip(first, last, self.starts, self.stops, strict=False)
        return functools.reduce(operator.and_, ((start <= i) & (stop > j) for i, j, start, stop in ends))

    def sources(self, piece: Piece, at: Sequence[Index]) -> list[Index]:
        """Each operand's offset at these coordinates of the results."""
        within = [i - start for i, start in zip(at, self.starts, strict=True)]
        distances = [dot(within, strides) for strides in self.strides]
        return [offset + distances[x.walk] for x, offset in zip(piece.operands, self.offsets, strict=True)]


@dataclass(frozen=True)
class Piece:
    """A case on the device, with `count` boxes. Those of their `numbers` that are None differ from box to box.

    The table has a row of them for each box, from `first` on. With no `first` there is one box, and no row.
    """

    formula: Callable[[Read, int], Sequence[Any]]
    operands: tuple[Operand, ...]
    numbers: tuple[Value | None, ...]
    count: Index
    first: Value | None
    is_move: bool


@dataclass(frozen=True)
class Output:
    """Its elements are consecutive along the last axis. `strides` are those of the others."""

    stream: Stream
    strides: tuple[Value, ...]

    def stride(self, axis: int) -> Index:
        """`axis` counts from the end."""
        return 1 if axis == -1 else self.strides[axis + 1]

    def offset(self, at: Sequence[Index]) -> Index:
        return dot(at, (*self.strides, 1))


@dataclass(frozen=True)
class AssemblyProblem:
    outputs: tuple[Output, ...]
    pieces: tuple[Piece, ...]
    table: Pointer | None
    reach: Value

    def box(self, piece: Piece, number: Index) -> Placed:
        numbers: list[Any] = list(piece.numbers)
        listed, rank = [at for at, x in enumerate(numbers) if x is None], len(self.outputs[0].strides) + 1
        for column, at in enumerate(listed):
            assert self.table is not None
            assert piece.first is not None
            numbers[at] = self.table[piece.first + number * len(listed) + column].astype(self.reach.dtype)
        in_runs, *rest = numbers
        offsets, rest = rest[: len(piece.operands)], rest[len(piece.operands) :]
        starts, stops, *strides = (rest[at : at + rank] for at in range(0, len(rest), rank))
        return Placed(starts, stops, in_runs != 0, offsets, strides)


def _table(entries: tuple[int, ...]) -> NDArray[Any]:
    return np.array(entries or (0,), np.int32 if max(map(abs, entries), default=0) < 2**31 else np.int64)


def _hull(views: Sequence[Metadata]) -> Metadata:
    """One run of elements that has all of these views of an array."""
    lows, highs = zip(*map(extent, views), strict=True)
    return views[0]._replace(shape=(max(highs) - min(lows),), strides=(1,), offset=min(lows))


def _merges(box: Box, outer: int, inner: int, length: int) -> bool:
    """Whether one axis can walk two of a box. The `inner` has this `length` in the results."""
    views = [x for x in box.inputs if x is not None] if len(box.spans[outer]) > 1 else []
    return len(box.spans[inner]) == length and all(x.strides[outer] == length * x.strides[inner] for x in views)


class Assembly:
    """The results and the boxes, with their axes in the first result's order in memory, and merged.

    The last two axes make rows and columns. `arrays` has a view of each array that spans all that is used of it.
    """

    def __init__(self, outputs: Sequence[Ref], cases: Sequence[Case]) -> None:
        boxes, shape = [box for case in cases for box in case.boxes if box.size], outputs[0].shape
        self._groups: list[list[int]] = []
        for axis in (axis for axis in memory_order(outputs[0]) if shape[axis] > 1):
            outer = self._groups[-1][-1] if self._groups else None
            if outer is None or not all(
                _merges(box, outer, axis, shape[axis]) for box in (Box([*map(range, shape)], outputs), *boxes)
            ):
                self._groups.append([])
            self._groups[-1].append(axis)
        self.outputs = [self._merged(x) for x in outputs]
        self.shape, self.size, self._given_shape = self.outputs[0].shape, outputs[0].size, shape
        self.cases = [case._replace(boxes=[*map(self._merged_box, case.boxes)]) for case in cases]
        self.boxes = [box for case in self.cases for box in case.boxes if box.size]
        self.work = 100.0 * self.size

        read = [x for case in cases for box in case.boxes for x in box.inputs if x is not None]
        self.in_place = any(isinstance(x, Ref) and x.array is out.array for x in read for out in outputs)
        views: dict[Any, list[Metadata]] = {}
        for x in (*outputs, *read):
            views.setdefault((getattr(x, "array", None), x.dtype), []).append(x)
        self.arrays = list(map(_hull, views.values()))
        self.widest_bytes = max(x.dtype.itemsize for x in self.arrays)
        self.computed_bytes = max(compute_type(x.dtype).itemsize for x in self.arrays)

    def _merged(self, x: Any) -> Any:
        shape = tuple(math.prod(x.shape[axis] for axis in group) for group in self._groups)
        x = select_axes(x, [group[-1] for group in self._groups])._replace(shape=shape)
        for _ in range(_LEAST_RANK - len(shape)):
            x = with_axis(x, 0)
        return x

    def _merged_box(self, box: Box) -> Box:
        spans = [range(min(box.size, 1))] * max(_LEAST_RANK - len(self._groups), 0)
        for outer, *inner in self._groups:
            span, n = box.spans[outer] if box.size else range(0), math.prod(self._given_shape[axis] for axis in inner)
            spans.append(range(span.start * n, span.stop * n))
        return Box(spans, [x and self._merged(x) for x in box.inputs])

    def rows_are_multiples_of(self, lanes: int) -> bool:
        """Whether every row of every box starts and ends at a multiple of `lanes` elements in the results."""
        ends = [end for box in self.boxes for end in (box.spans[-1].start, box.spans[-1].stop)]
        return all(n % lanes == 0 for x in self.outputs for n in (x.offset, *x.strides[:-1], *ends))

    def problem(self, plan: Builder) -> AssemblyProblem:
        entries: list[int] = []
        pieces = tuple(_piece(case, entries) for case in self.cases)
        outputs = tuple(Output(Stream.of(x), tuple(map(index, x.strides[:-1]))) for x in self.outputs)
        is_listed = any(piece.first is not None for piece in pieces)
        table = pointer(plan.constant(_table, tuple(entries))) if is_listed else None
        return AssemblyProblem(outputs, pieces, table, reach(max(map(abs, entries), default=0)))


def _strides(views: Iterable[Metadata | None], axis: int, default: int) -> tuple[int, ...]:
    """An input's stride in each box. Where that does not matter, it is the first that does."""
    found = [x.strides[axis] if x is not None and x.shape[axis] > 1 else None for x in views]
    usual = next((stride for stride in found if stride is not None), default)
    return tuple(usual if stride is None else stride for stride in found)


def _piece(case: Case, entries: list[int]) -> Piece:
    """It adds its rows to the `entries` of the table, the largest box first."""
    boxes, rank = sorted(case.boxes, key=lambda box: -box.size), len(case.boxes[0].spans)
    operands, offsets, in_runs = [], [], [True] * len(boxes)
    walks: dict[tuple[tuple[int, ...], ...], int] = {}
    for views in zip(*(box.inputs for box in boxes), strict=True):
        hull = _hull([x for x in views if x is not None])
        walk = tuple(_strides(views, axis, default=int(axis == rank - 1)) for axis in range(rank))
        step = int(walk[-1][0] != 0)
        operands.append(Operand(Stream.of(hull), walks.setdefault(walk, len(walks)), step))
        origin = hull.offset if isinstance(hull, Ref) else 0
        offsets.append([0 if x is None else x.offset - origin for x in views])
        in_runs = [so_far and stride == step for so_far, stride in zip(in_runs, walk[-1], strict=True)]
    ends = [[getattr(box.spans[axis], end) for box in boxes] for end in ("start", "stop") for axis in range(rank)]
    # Where the boxes lie, and how far their inputs are shifted, is always listed: it must not decide the kernel.
    columns = [(column, len(boxes) > 1) for column in ([*map(int, in_runs)], *offsets, *ends)]
    columns += [(list(column), len(set(column)) > 1) for walk in walks for column in walk]
    numbers = tuple(None if is_listed else index(column[0]) for column, is_listed in columns)
    if len(boxes) == 1:
        return Piece(case.formula, tuple(operands), numbers, 1, None, case.is_move)
    first, count = len(entries), sum(box.size > 0 for box in boxes)
    entries += [column[row] for row in range(count) for column, is_listed in columns if is_listed]
    return Piece(case.formula, tuple(operands), numbers, index(count), index(first), case.is_move)
