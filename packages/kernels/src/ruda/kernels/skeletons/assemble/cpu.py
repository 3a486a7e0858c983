"""Assembling on a CPU: the results are cut into blocks that stay in the cache, and each box writes its part of one."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.kernels.dsl import Value, device, group_id, kernel, maximum, minimum, unrolled, where
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.complex import Number
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.assemble.problem import Assembly, AssemblyProblem, Output, Piece, Placed
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div
from ruda.kernels.skeletons.streams import LEAST_STREAMED_BYTES, LINE_BYTES, is_worth_streaming

_BLOCK_ELEMENTS = 2**14
# Boxes that are only a few columns wide each touch every cache line of a block, which must then fit the first cache.
_NARROW_BLOCK_BYTES = 2**12
_BATCH = 8
_AHEAD_BYTES = 2**11


@dataclass(frozen=True)
class _Blocks:
    """`count` blocks, with these `sides` along the last three axes. A work-group takes a `share` of them.

    Runs of at least `least_streamed` elements are written past the caches. The first result starts `skew` elements
    after an aligned one. If a result is updated `in_place`, no element may be computed twice.
    """

    shape: Shape
    count: Value
    share: Value
    sides: tuple[Value, ...]
    least_streamed: Value
    skew: Value
    in_place: bool


@dataclass(frozen=True)
class _Part:
    """What a box has of a block: `depth` planes of `height` rows of `width` elements, from these offsets on."""

    outputs: tuple[Output, ...]
    piece: Piece
    box: Placed
    sources: Sequence[Index]
    targets: Sequence[Index]
    depth: Value
    height: Value
    width: Value

    def moved(self, axis: int, by: Index) -> _Part:
        operands = zip(self.piece.operands, self.sources, strict=True)
        sources = [offset + by * self.box.strides[x.walk][axis] for x, offset in operands]
        targets = [offset + by * x.stride(axis) for x, offset in zip(self.outputs, self.targets, strict=True)]
        return dataclasses.replace(self, sources=sources, targets=targets)

    def target(self, row: Index, column: Index = 0, output: int = 0) -> Index:
        return self.targets[output] + row * self.outputs[output].strides[-1] + column

    def compute(self, row: Index, column: Index, lanes: int, in_runs: bool) -> Sequence[Any]:
        def read(slot: int) -> Number:
            x = self.piece.operands[slot]
            *_, pitch, stride = self.box.strides[x.walk]
            step = x.step if in_runs else stride
            start = self.sources[slot] + row * pitch
            if x.stream.data is None or self.piece.is_move:
                return x.stream.load(start + column * step, step, lanes)
            # From pointers to their rows, the many operands of a formula share one index.
            return x.stream.shifted(start).load(column * step, step, lanes)

        return self.piece.formula(read, lanes)

    def store(self, row: Index, column: Index, values: Sequence[Any], lanes: int, streaming: Any = None) -> None:
        for number, (out, value) in enumerate(zip(self.outputs, values, strict=True)):
            out.stream.store(self.target(row, column, number), value, 1, lanes, streaming=streaming)

    def prefetch(self, row: Index, column: Index) -> None:
        for number, out in enumerate(self.outputs if self.piece.operands else ()):
            out.stream.prefetch(self.target(row, column, number) + _AHEAD_BYTES // out.stream.dtype.itemsize)


@device
def _down_column(part: _Part) -> None:
    """A batch loads first and stores last, so that its loads need not wait for stores."""
    whole = part.height - (part.height & (_BATCH - 1))
    for start, stop, batch in ((0, whole, _BATCH), (whole, part.height, 1)):
        for row in range(start, stop, batch):
            elements = [part.compute(row + e, 0, 1, False) for e in unrolled(batch)]
            if batch > 1:
                part.prefetch(row, 0)
            for e, values in enumerate(elements):
                part.store(row + e, 0, values, 1)


@device
def _in_vectors(part: _Part, skew: Value, lanes: int, in_runs: bool) -> None:
    """The last vector of a row steps back over the one before. A formula is too long to compile once more for it."""
    last = part.width - lanes

    def write(row: Index, column: Index) -> None:
        part.prefetch(row, column)
        part.store(row, column, part.compute(row, column, lanes, in_runs), lanes)

    for row in range(part.height):
        if part.piece.is_move:
            for column in range(0, last, lanes):
                write(row, column)
            write(row, last)
        else:
            # Those between the first and the last are aligned, and so are most of a stencil's loads then.
            for column in range(-((skew + part.target(row)) & (lanes - 1)), part.width, lanes):
                write(row, minimum(maximum(column, 0), last))


@device
def _with_edges(part: _Part, blocks: _Blocks, has_vectors: Value, line: int, lanes: int) -> None:
    """Each element once: in vectors where that can be, and singly at a row's ends."""
    streaming = part.width >= blocks.least_streamed
    for row in range(part.height):
        # A line that takes both kinds of store is written several times over.
        head = where(has_vectors, where(streaming, -(blocks.skew + part.target(row)) & (line - 1), 0), part.width)
        tail = (part.width - head) & (where(streaming, line, lanes) - 1)
        for column in range(head, part.width - tail, lanes):
            part.store(row, column, part.compute(row, column, lanes, True), lanes, streaming)
        for edge in range(head + tail):
            at = where(edge < head, edge, part.width - tail - head + edge)
            part.store(row, at, part.compute(row, at, 1, False), 1)


@device
def _each_plane(part: _Part, walk: Callable[..., None], *arguments: Any) -> None:
    for plane in range(part.depth):
        walk(part.moved(-3, plane), *arguments)


@device
def _write(part: _Part, blocks: _Blocks, lanes: int) -> None:
    few, line = max(lanes // 4, 1), max(lanes, LINE_BYTES // part.outputs[0].stream.dtype.itemsize)
    piece, in_runs, width, may_repeat = part.piece, part.box.in_runs, part.width, not blocks.in_place
    if piece.is_move and width < few:
        for column in range(width):
            _each_plane(part.moved(-1, column), _down_column)
    elif may_repeat and piece.is_move and piece.operands and ~in_runs:
        _each_plane(part, _in_vectors, blocks.skew, few, False)
    elif may_repeat and in_runs & (width >= few) & (width < lanes):
        _each_plane(part, _in_vectors, blocks.skew, few, True)
    elif may_repeat and in_runs & (width >= lanes) & (width < blocks.least_streamed):
        _each_plane(part, _in_vectors, blocks.skew, lanes, True)
    else:
        _each_plane(part, _with_edges, blocks, in_runs & (width >= lanes), line, lanes)


def _families(pieces: Sequence[Piece]) -> list[tuple[Piece, ...]]:
    """Moves of one box that differ only in their arguments, as the arrays of a join do, share their loops."""

    def form(piece: Piece) -> Hashable:
        operands = [(x.stream.dtype, x.stream.data is None, x.walk, x.step) for x in piece.operands]
        return tuple(operands) if piece.is_move and piece.first is None else id(piece)

    return [tuple(family) for _, family in itertools.groupby(pieces, form)]


@device
def _member(family: Sequence[Piece], number: Index, first: int = 0) -> Piece:
    if first == len(family) - 1 or number == first:
        return family[first]
    return _member(family, number, first + 1)


def assemble_cpu(problem: AssemblyProblem, blocks: _Blocks, lanes: int) -> None:
    for block in range(group_id() * blocks.share, minimum((group_id() + 1) * blocks.share, blocks.count)):
        at = blocks.shape.coordinates(block)
        corner = [i * n for i, n in zip(at[-3:], blocks.sides, strict=True)]
        for family in _families(problem.pieces):
            for number in range(len(family) if family[0].first is None else family[0].count):
                piece = _member(family, number)
                box = problem.box(piece, number)
                first = [*at[:-3], *map(maximum, corner, box.starts[-3:])]
                stops = map(minimum, map(operator.add, corner, blocks.sides), box.stops[-3:])
                depth, height, width = map(operator.sub, stops, first[-3:])
                if box.holds(first, first) & (depth > 0) & (height > 0) & (width > 0):
                    sources, targets = box.sources(piece, first), [out.offset(first) for out in problem.outputs]
                    _write(_Part(problem.outputs, piece, box, sources, targets, depth, height, width), blocks, lanes)


_KERNELS = {in_place: kernel(distinct_buffers=not in_place)(assemble_cpu) for in_place in (False, True)}


def emit(plan: Builder, assembly: Assembly) -> None:
    *outer, planes, rows, columns = assembly.shape
    out = assembly.outputs[0]
    itemsize = out.dtype.itemsize
    elements = _NARROW_BLOCK_BYTES // itemsize if columns * itemsize < 2 * LINE_BYTES else _BLOCK_ELEMENTS
    width = min(columns, elements)
    height = ceil_div(rows, ceil_div(rows, elements // width))
    depth = ceil_div(planes, ceil_div(planes, elements // (height * width)))
    shape = *outer, ceil_div(planes, depth), ceil_div(rows, height), ceil_div(columns, width)
    count = math.prod(shape)
    share = axes.cpu_share(plan.runtime, count, _BLOCK_ELEMENTS // (depth * height * width))
    least_streamed = columns + 1
    # In place, the lines are in the cache already.
    if is_worth_streaming(x for x in assembly.arrays if isinstance(x, Ref)) and not assembly.in_place:
        in_lines = assembly.rows_are_multiples_of(LINE_BYTES // itemsize)
        least_streamed = (LINE_BYTES if in_lines else LEAST_STREAMED_BYTES) // itemsize
    blocks = _Blocks(
        shape=Shape.of(shape),
        count=size(count),
        share=size(share),
        sides=(size(depth), size(height), size(width)),
        least_streamed=size(least_streamed),
        skew=size(axes.alignment(out)),
        in_place=assembly.in_place,
    )
    problem, lanes = assembly.problem(plan), min(LINE_BYTES // assembly.computed_bytes, 16)
    groups = ceil_div(count, share)
    plan.launch(_KERNELS[assembly.in_place], groups, 1, assembly.work, problem=problem, blocks=blocks, lanes=lanes)
