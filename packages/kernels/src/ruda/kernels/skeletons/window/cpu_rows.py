"""A separable fold over contiguous planes on a CPU, with a row's positions across the lanes.

The other axes are folded first, into lines in local memory. Along a line, each tap of a vector of windows is then one
permutation of a few vectors, which a table lists.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import compute_type, float32, int32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    constant,
    device,
    kernel,
    local_array,
    minimum,
    shuffle,
    unrolled,
    where,
)
from ruda.kernels.dsl._functions import permute
from ruda.kernels.dsl.arguments import size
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
    """Of a vector's `width` lanes, a load from a row fills `read` and a store `written`.

    The windows of one store lie within `sources` vectors of a line. `planes` are done at a time.
    """

    width: int
    read: int
    written: int
    sources: int
    planes: int


@dataclass(frozen=True)
class _Table:
    """For each vector of a strip's columns: where its sources start in a line, its shares, and each tap's lanes."""

    stencil: Stencil
    cut: Cut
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
        window, (width, _, written, *_), (_, count) = self.stencil.windows[-1], self.cut, self._shape()
        base = window.span(column).start
        self.bases[block] = base - origin
        # Lanes that are not written repeat the last, as stray denormals in them would be slow.
        for lane in range(width):
            span = window.span(column + minimum(lane, written - 1))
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
    def fold(self, block: Index, lines: Sequence[Pointer], share: Value | None) -> list[Value]:
        """The results of each line, whose own windows had this `share`."""
        (span, count), width, fold = self._shape(), self.cut.width, self.stencil.fold
        sources = [
            [(line + self.bases[block]).load(s * width, width) for s in unrolled(self.cut.sources)] for line in lines
        ]
        (identity,), is_masked = fold.identity([span]), span.taps is None or span.present is not None

        def terms(tap: Index) -> list[State]:
            entry = (block * count + tap) * width
            lanes = self.lanes.load(entry, width)
            values = [_picked(vectors, lanes) for vectors in sources]
            if is_masked:
                values = [where(lanes >= 0, value, identity) for value in values]
            return [(value if span.weight is None else value * self.weights.load(entry, width),) for value in values]

        totals = terms(0)
        for tap in unrolled_if_known(count - 1):
            totals = list(map(fold.merge, totals, terms(tap + 1)))
        shares = [share, None if span.share is None else self.shares.load(block * width, width)]
        return [result for (result,) in fold.finish(totals, [span._replace(share=each) for each in shares])]


def _picked(vectors: Sequence[Value], lanes: Value) -> Value:
    near = permute(vectors[0], vectors[:2][-1], lanes)
    return where(lanes < 2 * lanes.lanes, near, permute(vectors[2], vectors[-1], lanes)) if len(vectors) > 2 else near


class _Rows(NamedTuple):
    """A row has `length` inputs and `columns` outputs, in strips of `strip`. Its lines are `pitch` apart."""

    length: Value
    columns: Value
    strip: Value
    pitch: Value


@kernel(distinct_buffers=True)
def window_rows_cpu(
    stencil: Stencil, tiles: Tiles, planes: Value, sizes: _Rows, taps: Value, cut: Cut, ahead: Value
) -> None:
    """The tiles' images are strips of the rows, and their channels are planes."""
    (x,), (out,), (*outer, window) = stencil.inputs, stencil.outputs, stencil.windows
    length, columns, strip, pitch = sizes
    x = replace(x, channel=1, spatial=x.spatial[:-1])
    across = replace(stencil, windows=tuple(outer))
    rooms = ((int32, _ENTRIES // cut.width), (float32, _ENTRIES), (int32, _ENTRIES), (float32, _ENTRIES))
    table = _Table(stencil, cut, taps, *[local_array(*room) for room in rooms])
    lines, row_shares = local_array(float32, _LINES + _MOST_SOURCES * cut.width), local_array(float32, _ROWS)
    row_offsets, rows = local_array(planes.dtype, _ROWS), RegisterTile(1, 1, planes.dtype)
    has_share = any(each.span(constant(0, planes.dtype)).share is not None for each in outer)
    tabled = constant(-1, planes.dtype)
    for tile in range(*tiles.own()):
        number, group, box = tiles.locate(tile)
        own = [minimum(group * cut.planes + plane, planes - 1) for plane in unrolled(cut.planes)]
        # Vectors at the end of a row step back over those before, and the last strip takes what is left.
        left, right = number * strip, where((number + 1) * strip + cut.written > columns, columns, (number + 1) * strip)
        blocks = (right - left + cut.written - 1) // cut.written
        low, high = minimum(window.span(left).start, length - cut.read), window.span(right - 1).stop
        if number != tabled:
            tabled = number
            for block in range(blocks):
                table.fill(block, minimum(left + block * cut.written, right - cut.written), low)

        def fold_across(target: Sequence[Value], spans: Sequence[Span]) -> None:
            line, starts = lines + rows[0, 0] * (cut.planes * pitch), tuple(plane * x.batch for plane in own)
            for column in range(low, high, cut.read):
                at = minimum(column, length - cut.read)
                results = across.results([Bundle(x, at, starts)], target, [s._replace(share=None) for s in spans])
                for plane, (result,) in enumerate(results):
                    (line + plane * pitch).store(at - low, result)
            if has_share:
                row_shares[rows[0, 0]] = math.prod([s.share.astype(float32) for s in spans if s.share is not None])
            row_offsets[rows[0, 0]] = axes.dot(target, out.spatial[:-1])
            rows[0, 0] += 1

        rows[0, 0] = 0
        walk(outer, box, fold_across)
        for row in range(rows[0, 0]):
            held = [lines + (row * cut.planes + plane) * pitch for plane in unrolled(cut.planes)]
            targets = [out.data + (plane * out.batch + row_offsets[row]) for plane in own]
            for block in range(blocks):
                at = minimum(left + block * cut.written, right - cut.written)
                results = table.fold(block, held, row_shares[row] if has_share else None)
                for target, result in zip(targets, results, strict=True):
                    target.prefetch(at + ahead)
                    target.store(at, shuffle(result, result, range(cut.written)))


def cut_of(runtime: Runtime, problem: WindowProblem) -> Cut | None:
    """None if this kernel cannot do the problem, or the device has no quick permutation."""
    (x, *more), (out, *others), width = problem.inputs, problem.outputs, axes.cpu_lanes(runtime, float32)
    if more or others or compute_type(x.dtype) != float32 or width < 8 or runtime.limits.local_bytes < _LOCAL_BYTES:
        return None
    reach, written = problem.axes[-1].reach, min(width, axes.power_of_two_below(out.shape[-1]))
    while written > 1 and reach(written) > _MOST_SOURCES * width:
        written //= 2
    if written == 1 or not x.size:
        return None
    read, planes = min(width, axes.power_of_two_below(x.shape[-1])), out.shape[0] * out.shape[1]
    # Long planes of one row follow each other in memory, and are faster as one stream.
    abreast = 1 if x.ndim == 3 and min(x.shape[-1], out.shape[-1]) >= _AHEAD else min(planes, _PLANES)
    return Cut(width, read, written, ceil_div(reach(written), width), abreast)


def _ahead(image: Metadata, cut: Cut) -> int:
    """How far on to prefetch. The hardware does not follow several short runs at once."""
    plane = math.prod(image.shape[2:])
    return _AHEAD if plane > _SMALL_PLANE else axes.round_up(cut.planes * _AHEAD, cut.planes * plane)


def emit(plan: Builder, problem: WindowProblem) -> None:
    """The images are contiguous."""
    (x,), (out,), cut, reach = problem.inputs, problem.outputs, cut_of(plan.runtime, problem), problem.axes[-1].reach
    assert cut is not None
    planes, (*lengths, columns), taps = out.shape[0] * out.shape[1], out.shape[2:], max(reach(1), 4)
    blocks = min(_ENTRIES // (taps * cut.width), _LINES // (cut.planes * cut.sources * cut.width) - 2) - 1
    strips = ceil_div(columns // cut.written, blocks)
    strip = ceil_div(columns // cut.written, strips) * cut.written
    strips = (columns - cut.written) // strip + 1
    pitch = axes.round_up(min(reach(min(strip + cut.written, columns)) + cut.read, x.shape[-1]), cut.width)
    sides = box_sides(lengths, min(_LINES // (cut.planes * pitch), _ROWS))
    least = _LEAST_ELEMENTS // (cut.planes * math.prod(sides) * max(pitch, strip))
    tiles, groups = Tiles.of(plan.runtime, strips, ceil_div(planes, cut.planes), sides, lengths, least)
    source, target = (dense_view(each, (planes, 1, *each.shape[2:])) for each in (x, out))
    plan.launch(
        window_rows_cpu,
        groups,
        1,
        problem.work,
        stencil=problem._replace(inputs=[source], outputs=[target]).stencil(cut.read, ahead=_ahead(x, cut)),
        tiles=tiles,
        planes=size(planes),
        sizes=_Rows(*map(size, (x.shape[-1], columns, strip, pitch))),
        taps=size(reach(1)),
        cut=cut,
        ahead=size(_ahead(out, cut)),
    )
