"""Assembling on a CPU: the result is cut into blocks that stay in the cache, and each box writes its part of one."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.kernels.dsl import Value, device, group_id, kernel, maximum, minimum, unrolled, where
from ruda.kernels.dsl.arguments import size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.assemble.problem import Assembly, AssemblyProblem, Piece
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div
from ruda.kernels.skeletons.streams import LEAST_STREAMED_BYTES, LINE_BYTES, Stream, is_worth_streaming

_BLOCK_ELEMENTS = 2**14
# Boxes that are only a few columns wide each touch every cache line of a block, which must then fit the first cache.
_NARROW_BLOCK_BYTES = 2**12
_BATCH = 8
_AHEAD_BYTES = 2**11


@dataclass(frozen=True)
class _Blocks:
    """`count` blocks of `rows` by `columns`, of which a work-group takes a `share`.

    Runs of at least `least_streamed` elements are written past the caches. The result starts `skew` elements after an
    aligned one.
    """

    shape: Shape
    count: Value
    share: Value
    rows: Value
    columns: Value
    least_streamed: Value
    skew: Value


def _prefetch(out: Stream, offset: Index) -> None:
    out.prefetch(offset + _AHEAD_BYTES // out.dtype.itemsize)


@device
def _write(problem: AssemblyProblem, piece: Piece, blocks: _Blocks, corner: Sequence[Index], lanes: int) -> None:
    """Write what the box has of the block that starts at `corner`."""
    top, left = maximum(corner[-2], piece.starts[-2]), maximum(corner[-1], piece.starts[-1])
    height = minimum(corner[-2] + blocks.rows, piece.stops[-2]) - top
    width = minimum(corner[-1] + blocks.columns, piece.stops[-1]) - left
    if piece.holds(corner[:-2]) & (height > 0) & (width > 0):
        source, target = piece.offset([*corner[:-2], top, left]), problem.offset([*corner[:-2], top, left])
        (pitch, step), out_pitch = piece.strides[-2:] or (0, 1), problem.strides[-1]
        few, line = max(lanes // 4, 1), max(lanes, LINE_BYTES // problem.out.dtype.itemsize)

        def move(row: Index, column: Index, lanes: int, streaming: Value | None = None, step: Index = 1) -> None:
            value = piece.load(source + row * pitch + column * step, lanes, step)
            if piece.strides and streaming is None and lanes > 1:
                _prefetch(problem.out, target + row * out_pitch + column)
            problem.out.store(target + row * out_pitch + column, value, 1, lanes, streaming=streaming)

        if width < few:
            for column in range(width):
                _down_column(problem, piece, source + column * step, target + column, height)
        elif piece.strides and step != 1:
            _in_vectors(functools.partial(move, step=step), height, width, few)
        elif width < lanes:
            _in_vectors(move, height, width, few)
        elif piece.strides and width >= blocks.least_streamed:
            for row in range(height):
                # A line that takes both kinds of store is written several times over.
                head = -(blocks.skew + target + row * out_pitch) & (line - 1)
                tail = (width - head) & (line - 1)
                for column in range(head, width - tail, lanes):
                    move(row, column, lanes, width >= blocks.least_streamed)
                for edge in range(head + tail):
                    move(row, where(edge < head, edge, width - tail - head + edge), 1)
        else:
            _in_vectors(move, height, width, lanes)


@device
def _down_column(problem: AssemblyProblem, piece: Piece, source: Index, target: Index, height: Value) -> None:
    """A batch loads first and stores last, so that its loads need not wait for stores."""
    pitch, out_pitch = piece.strides[-2] if piece.strides else 0, problem.strides[-1]
    whole = height - (height & (_BATCH - 1))
    for start, stop, batch in ((0, whole, _BATCH), (whole, height, 1)):
        for row in range(start, stop, batch):
            elements = [piece.load(source + (row + e) * pitch, 1) for e in unrolled(batch)]
            if piece.strides and batch > 1:
                _prefetch(problem.out, target + row * out_pitch)
            for e, element in enumerate(elements):
                problem.out.store(target + (row + e) * out_pitch, element)


@device
def _in_vectors(move: Callable[[Index, Index, int], None], height: Value, width: Value, lanes: int) -> None:
    """The last vector of a row steps back over the one before."""
    for row in range(height):
        for column in range(0, width - lanes, lanes):
            move(row, column, lanes)
        move(row, width - lanes, lanes)


@kernel(distinct_buffers=True)
def assemble_cpu(problem: AssemblyProblem, blocks: _Blocks, lanes: int) -> None:
    for block in range(group_id() * blocks.share, minimum((group_id() + 1) * blocks.share, blocks.count)):
        at = blocks.shape.coordinates(block)
        corner = [*at[:-2], at[-2] * blocks.rows, at[-1] * blocks.columns]
        for piece in problem.copies + problem.fills:
            _write(problem, piece, blocks, corner, lanes)


def emit(plan: Builder, assembly: Assembly) -> None:
    *planes, rows, columns = assembly.shape
    itemsize = assembly.out.dtype.itemsize
    elements = _NARROW_BLOCK_BYTES // itemsize if columns * itemsize < 2 * LINE_BYTES else _BLOCK_ELEMENTS
    width = min(columns, elements)
    height = ceil_div(rows, ceil_div(rows, elements // width))
    shape = *planes, ceil_div(rows, height), ceil_div(columns, width)
    count = math.prod(shape)
    share = axes.cpu_share(plan.runtime, count, _BLOCK_ELEMENTS // (height * width))
    least_streamed = columns + 1
    if is_worth_streaming(assembly.arrays):
        in_lines = assembly.rows_are_multiples_of(LINE_BYTES // itemsize)
        least_streamed = (LINE_BYTES if in_lines else LEAST_STREAMED_BYTES) // itemsize
    blocks = _Blocks(
        Shape.of(shape), *map(size, (count, share, height, width, least_streamed, axes.alignment(assembly.out)))
    )
    lanes = min(LINE_BYTES // assembly.computed_bytes, 16)
    plan.launch(
        assemble_cpu, ceil_div(count, share), 1, assembly.work, problem=assembly.problem(), blocks=blocks, lanes=lanes
    )
