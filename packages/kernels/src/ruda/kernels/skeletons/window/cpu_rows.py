"""A separable fold over contiguous planes on a CPU, with a row's positions across the lanes.

The other axes are folded first, into lines in local memory. Along a line, each tap of a vector of windows is then one
permutation of a few vectors, which a table lists. A fold may have a second output, which is the position of its first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import bool_, compute_type, float32, int32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    bitcast,
    constant,
    device,
    kernel,
    local_array,
    maximum,
    minimum,
    shuffle,
    unrolled,
    where,
)
from ruda.kernels.dsl._functions import permute
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.dsl.intrinsics import unrolled_if_known
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, ceil_div
from ruda.kernels.skeletons.window.layouts import dense_view
from ruda.kernels.skeletons.window.problem import Bundle, State, Stencil, WindowProblem
from ruda.kernels.skeletons.window.spans import Span
from ruda.kernels.skeletons.window.tiles import Tiles, box_sides, walk

_PLANES = 4
_MOST_SOURCES = 4
# The room in local memory: elements of lines, lines, and entries of a table.
_LINES, _ROWS, _ENTRIES = 6144, 128, 4096
_LOCAL_BYTES = 2**17
_LEAST_ELEMENTS = 2**15
_AHEAD = 256
_SMALL_PLANE = 4096


class Cut(NamedTuple):
    """The windows of one store lie within `sources` vectors of a line. `planes` are done at a time."""

    width: int
    sources: int
    planes: int


class _Rows(NamedTuple):
    """A row has `length` inputs and `columns` outputs, in strips of `strip`. Its lines are `pitch` apart.

    A store fills `written` lanes, a power of two. A row that `is_paired` is one vector, whose next `written` lanes hold
    the end of the row.
    """

    length: Value
    columns: Value
    strip: Value
    pitch: Value
    written: Value
    is_paired: Value

    def column(self, lane: Index) -> Value:
        """That of a lane, from the vector's first. Spare lanes repeat the last, as stray denormals would be slow."""
        paired = minimum(lane + self.columns - 2 * self.written, self.columns - 1)
        return where(self.written > lane, lane, where(self.is_paired, paired, self.written - 1))

    @device
    def store(self, targets: Sequence[Pointer], values: Sequence[Value], lanes: int) -> None:
        if lanes == 2 or self.written == lanes:
            for target, value in zip(targets, values, strict=True):
                target.store(0, shuffle(value, value, range(lanes)))
                if lanes < value.lanes and self.is_paired:
                    target.store(self.columns - lanes, shuffle(value, value, range(lanes, 2 * lanes)))
        else:
            self.store(targets, values, lanes // 2)


@dataclass(frozen=True)
class _Table:
    """For each vector of a strip's columns: where its sources start in a line, its shares, and each tap's lanes."""

    stencil: Stencil
    cut: Cut
    sizes: _Rows
    taps: Value
    bases: Pointer
    shares: Pointer
    lanes: Pointer
    weights: Pointer

    def _shape(self) -> tuple[Span, Index]:
        """A span that shows which parts the window has, and the number of its taps."""
        span = self.stencil.windows[-1].span(constant(0, self.taps.dtype))
        return span, self.taps if span.taps is None else len(span.taps)

    @device
    def fill(self, block: Index, column: Value, origin: Value) -> None:
        window, width, (_, count) = self.stencil.windows[-1], self.cut.width, self._shape()
        base = window.span(column).start
        self.bases[block] = base - origin
        for lane in range(width):
            span = window.span(column + self.sizes.column(lane))
            if span.share is not None:
                self.shares[block * width + lane] = span.share
            for tap in unrolled_if_known(count):
                entry = (block * count + tap) * width + lane
                if span.taps is None:
                    coordinate = span.start + span.skipped + tap * span.step
                    is_present: Value | bool = coordinate < span.stop
                else:
                    coordinate, is_present = span.taps[tap], True if span.present is None else span.present[tap]
                self.lanes[entry] = where(is_present, coordinate - base, -1)
                if span.weight is not None:
                    self.weights[entry] = span.weight(tap, coordinate) if is_present else 0.0

    @device
    def fold(self, block: Index, lines: Sequence[Sequence[Pointer]], share: Value | None) -> Sequence[State]:
        """The results of each plane's lines, whose own windows had this `share`."""
        (span, count), width, fold = self._shape(), self.cut.width, self.stencil.fold
        starts = [self.bases[block] + source * width for source in unrolled(self.cut.sources)]
        sources = [[[line.load(start, width) for start in starts] for line in parts] for parts in lines]

        def terms(tap: Index) -> list[State]:
            entry = (block * count + tap) * width
            lanes = self.lanes.load(entry, width)
            states = [_from_line([_picked(vectors, lanes) for vectors in parts]) for parts in sources]
            if span.taps is None or span.present is not None:
                states = [(where(lanes >= 0, value, fold.identity([span])[0]),) for (value,) in states]
            if span.weight is not None:
                states = [(value * self.weights.load(entry, width),) for (value,) in states]
            return states

        totals = terms(0)
        for tap in unrolled_if_known(count - 1):
            totals = list(map(fold.merge_interleaved, totals, terms(tap + 1)))
        shares = [share, None if span.share is None else self.shares.load(block * width, width)]
        return fold.finish(totals, [span._replace(share=each) for each in shares])


def _to_line(state: State) -> State:
    """A position is that of the vector's first column. Each lane gets its own, in the bits of a float."""
    value, *positions = state
    return value, *(bitcast(each.astype(int32) + axes.lane_numbers(value.lanes), float32) for each in positions)


def _from_line(parts: Sequence[Value]) -> State:
    return parts[0], *(bitcast(each, int32) for each in parts[1:])


def _picked(vectors: Sequence[Value], lanes: Value) -> Value:
    near = permute(vectors[0], vectors[:2][-1], lanes)
    return where(lanes < 2 * lanes.lanes, near, permute(vectors[2], vectors[-1], lanes)) if len(vectors) > 2 else near


@kernel(distinct_buffers=True)
def window_rows_cpu(
    stencil: Stencil, tiles: Tiles, planes: Value, sizes: _Rows, taps: Value, cut: Cut, ahead: Value
) -> None:
    """The tiles' images are strips of the rows, and their channels are planes."""
    (x,), outputs, (*outer, window) = stencil.inputs, stencil.outputs, stencil.windows
    length, columns, strip, pitch, written, is_paired = sizes
    x, width = replace(x, channel=1, spatial=(*x.spatial[:-1], 1)), cut.width
    rooms = ((int32, _ENTRIES // width), (float32, _ENTRIES), (int32, _ENTRIES), (float32, _ENTRIES))
    table = _Table(stencil, cut, sizes, taps, *[local_array(*room) for room in rooms])
    lines = [local_array(float32, _LINES + _MOST_SOURCES * width) for _ in outputs]
    row_shares, row_offsets = local_array(float32, _ROWS), local_array(planes.dtype, _ROWS)
    has_share = any(each.span(constant(0, planes.dtype)).share is not None for each in outer)
    tabled, rows = constant(-1, planes.dtype), RegisterTile(1, 1, planes.dtype)
    for tile in range(*tiles.own()):
        number, group, box = tiles.locate(tile)
        own = [minimum(group * cut.planes + plane, planes - 1) for plane in unrolled(cut.planes)]
        # Vectors at the end of a row step back over those before, and the last strip takes what is left.
        left, right = number * strip, where((number + 1) * strip + written > columns, columns, (number + 1) * strip)
        blocks = where(is_paired, 1, (right - left + written - 1) // written)
        low, high = maximum(minimum(window.span(left).start, length - width), 0), window.span(right - 1).stop
        if number != tabled:
            tabled = number
            for block in range(blocks):
                table.fill(block, minimum(left + block * written, right - written), low)

        def fold_across(target: Sequence[Value], spans: Sequence[Span]) -> None:
            first, source = rows[0, 0] * (cut.planes * pitch), Bundle(x, 0, tuple(plane * x.batch for plane in own))

            def fold_columns(lanes: int) -> None:
                for column in range(low, high, lanes):
                    at = minimum(column, maximum(length - lanes, 0))
                    whole = [*(span._replace(share=None) for span in spans), Span(at, at + 1, taps=(at,))]
                    for plane, state in enumerate(replace(stencil, lanes=lanes).results([source], target, whole)):
                        for line, part in zip(lines, _to_line(state), strict=True):
                            (line + (first + plane * pitch)).store(at - low, part)

            # A row that is shorter than a vector is read with the start of the next, which no window then picks.
            last_row = source.starts[-1] + axes.dot([span.stop - 1 for span in spans], x.spatial[:-1])
            if length >= width or last_row + width <= planes * x.batch:
                fold_columns(width)
            else:
                fold_columns(1)
            if has_share:
                row_shares[rows[0, 0]] = math.prod([s.share.astype(float32) for s in spans if s.share is not None])
            row_offsets[rows[0, 0]] = axes.dot(target, outputs[0].spatial[:-1])
            rows[0, 0] += 1

        rows[0, 0] = 0
        walk(outer, box, fold_across)
        for row in range(rows[0, 0]):
            held = [[line + (row * cut.planes + plane) * pitch for line in lines] for plane in unrolled(cut.planes)]
            offsets = [plane * outputs[0].batch + row_offsets[row] for plane in own]
            for block in range(blocks):
                at = minimum(left + block * written, right - written)
                results = table.fold(block, held, row_shares[row] if has_share else None)
                for slot, out in enumerate(outputs):
                    for offset in offsets:
                        (out.data + offset).prefetch(at + ahead)
                    sizes.store([out.data + offset + at for offset in offsets], [each[slot] for each in results], width)


def lanes_written(problem: WindowProblem, width: int) -> tuple[int, bool]:
    """Those of one store, and whether a row is one vector that takes two."""
    columns, reach = problem.outputs[0].shape[-1], problem.axes[-1].reach
    written = min(width, axes.power_of_two_below(columns))
    while written > 1 and reach(written) > _MOST_SOURCES * width:
        written //= 2
    return written, written < columns < min(2 * written, width) and reach(columns) <= _MOST_SOURCES * width


def cut_of(runtime: Runtime, problem: WindowProblem) -> Cut | None:
    """None if this kernel cannot do the problem, or the device has no quick permutation."""
    (x, *more), (out, *positions), width = problem.inputs, problem.outputs, axes.cpu_lanes(runtime, float32)
    if more or compute_type(x.dtype) != float32 or width < 8 or runtime.limits.local_bytes < _LOCAL_BYTES:
        return None
    is_plain = all(axis.is_unrolled for axis in problem.axes) and math.prod(x.shape[2:]) < 2**30
    if positions and not (is_plain and [each.dtype.kind for each in positions] == ["i"]):
        return None
    written, is_paired = lanes_written(problem, width)
    if written == 1 or not x.size:
        return None
    # Long planes of one row follow each other in memory, and are faster as one stream.
    is_stream = x.ndim == 3 and min(x.shape[-1], out.shape[-1]) >= _AHEAD
    abreast = 1 if is_stream or out.shape[0] * out.shape[1] <= _PLANES // 2 else _PLANES
    sources = ceil_div(problem.axes[-1].reach(out.shape[-1] if is_paired else written), width)
    return Cut(width, sources if sources <= 2 else _MOST_SOURCES, abreast)


def _ahead(image: Metadata, cut: Cut) -> int:
    """How far on to prefetch. The hardware does not follow several short runs at once."""
    plane = math.prod(image.shape[2:])
    return _AHEAD if plane > _SMALL_PLANE else axes.round_up(cut.planes * _AHEAD, cut.planes * plane)


def emit(plan: Builder, problem: WindowProblem) -> None:
    """The images are contiguous."""
    (x,), out, cut, reach = problem.inputs, problem.outputs[0], cut_of(plan.runtime, problem), problem.axes[-1].reach
    assert cut is not None
    written, is_paired = lanes_written(problem, cut.width)
    planes, (*lengths, columns), taps = out.shape[0] * out.shape[1], out.shape[2:], max(reach(1), 4)
    blocks = min(_ENTRIES // (taps * cut.width), _LINES // (cut.planes * cut.sources * cut.width) - 2) - 1
    strips = ceil_div(columns // written, blocks)
    strip = ceil_div(columns // written, strips) * written
    strips = (columns - written) // strip + 1
    pitch = axes.round_up(min(reach(min(strip + written, columns)) + cut.width, x.shape[-1]), cut.width)
    sides = box_sides(lengths, min(_LINES // (cut.planes * pitch), _ROWS))
    read = pitch * math.prod(axis.taps for axis in problem.axes[:-1])
    least = int(_LEAST_ELEMENTS / (cut.planes * math.prod(sides) * max(read, strip, 1)))
    tiles, groups = Tiles.of(plan.runtime, strips, ceil_div(planes, cut.planes), sides, lengths, least)
    source, *targets = (dense_view(each, (planes, 1, *each.shape[2:])) for each in (x, *problem.outputs))
    plan.launch(
        window_rows_cpu,
        groups,
        1,
        problem.work,
        stencil=problem._replace(inputs=[source], outputs=targets).stencil(cut.width, ahead=_ahead(x, cut)),
        tiles=tiles,
        planes=size(planes),
        sizes=_Rows._make([*map(size, (x.shape[-1], columns, strip, pitch, written)), fixed(is_paired, bool_)]),
        taps=size(reach(1)),
        cut=cut,
        ahead=size(_ahead(out, cut)),
    )
