"""Windows over contiguous planes on a CPU.

A box of several planes is transposed into local memory, so that there too the planes lie across the lanes and any
geometry is one loop. The results are transposed back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import bool_, compute_type
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import (
    Pointer,
    RegisterTile,
    Value,
    device,
    kernel,
    local_array,
    maximum,
    minimum,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import fixed, reach, size
from ruda.kernels.dsl.intrinsics import as_value, assume_nonnegative
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, ceil_div, dot
from ruda.kernels.skeletons.streams import LINE_BYTES, is_worth_streaming
from ruda.kernels.skeletons.window.problem import Bundle, Image, Stencil, WindowProblem
from ruda.kernels.skeletons.window.spans import Span
from ruda.kernels.skeletons.window.tiles import Box, Tiles, walk

_VECTORS = 2
_MOST_PIXELS = 4096
# What a box should take of the second-level cache, and the pixels that starting a run costs as much as.
_WANTED_BYTES = 256 * 1024
_RUN_PIXELS = 32
_LEAST_PIXELS = 256
# Images of this size for each core are in its cache already.
_CACHED_BYTES = 2**20


@dataclass(frozen=True)
class _Planes:
    """A box in each of some planes, from `first` on. Those after `last` repeat it. Each has the shape `lengths`."""

    first: Value
    last: Value
    lengths: tuple[Value, ...]
    box: Box
    lanes: int
    vectors: int

    def _strides(self) -> list[Index]:
        return [math.prod(self.lengths[axis + 1 :]) for axis in range(len(self.lengths))]

    def _runs(self) -> tuple[list[Value], Value]:
        """The box's sides, and the length of each of its unbroken parts."""
        sides = [stop - start for start, stop in self.box]
        run, is_whole = sides[-1], sides[-1] == self.lengths[-1]
        for side, length in zip(sides[-2::-1], self.lengths[-2::-1], strict=True):
            run, is_whole = where(is_whole, run * side, run), is_whole & (side == length)
        return sides, run

    def held(self, data: Pointer) -> Bundle:
        """The box in local memory, indexed by the coordinates that it has in its plane."""
        strides: list[Index] = [self.lanes * self.vectors]
        for start, stop in self.box[:0:-1]:
            strides.insert(0, strides[0] * (stop - start))
        origin = -dot([start for start, _ in self.box], strides)
        return Bundle(Image(data, 0, 1, tuple(strides)), origin, tuple(v * self.lanes for v in range(self.vectors)))

    @device
    def _each_run(self, data: Pointer, visit: Callable[[Sequence[Pointer], Index, Value], None]) -> None:
        """Call `visit(rows, start, length)` for each unbroken part of the box, in each vector of planes."""
        (sides, run), strides = self._runs(), self._strides()
        for v in range(self.vectors):
            planes = [minimum(self.first + v * self.lanes + lane, self.last) for lane in unrolled(self.lanes)]
            for done in range(0, math.prod(sides), maximum(run, 1)):
                rest, offset = as_value(done), dot([start for start, _ in self.box], strides)
                for side, stride in zip(sides[::-1], strides[::-1], strict=True):
                    rest, offset = rest // assume_nonnegative(side), offset + rest % side * stride
                rows = [data + (plane * math.prod(self.lengths) + offset) for plane in planes]
                visit(rows, (done * self.vectors + v) * self.lanes, run)

    @device
    def fetch(self, data: Pointer, held: Pointer) -> None:
        lanes, pitch = self.lanes, self.lanes * self.vectors

        def copy(rows: Sequence[Pointer], start: Index, run: Value) -> None:
            if run >= lanes:
                for column in range(0, run, lanes):
                    at = minimum(column, run - lanes)
                    square, pixel = axes.transpose([row.load(at, lanes) for row in rows]), held + (start + at * pitch)
                    for i in unrolled(lanes):
                        pixel.store(i * pitch, square[i])
            else:
                for column in range(run):
                    held.store(start + column * pitch, vector([row[column] for row in rows]))

        self._each_run(data, copy)

    @device
    def deliver(self, data: Pointer, held: Pointer, streaming: Value) -> None:
        lanes, pitch = self.lanes, self.lanes * self.vectors

        def copy(rows: Sequence[Pointer], start: Index, run: Value) -> None:
            if run >= lanes:
                for column in range(0, run, lanes):
                    at = minimum(column, run - lanes)
                    pixel = held + (start + at * pitch)
                    square = axes.transpose([pixel.load(i * pitch, lanes) for i in unrolled(lanes)])
                    for row, values in zip(rows, square, strict=True):
                        row.stream(at, values, streaming)
            else:
                for column in range(run):
                    for lane, row in enumerate(rows):
                        row[column] = (held + (start + column * pitch))[lane]

        self._each_run(data, copy)

    def prefetcher(self, data: Pointer, calls: Index, wanted: Value) -> Callable[[], None]:
        """What brings the box into the cache, a little at each of so many calls. It gives up on a broken box."""
        (sides, run), line = self._runs(), LINE_BYTES // data.dtype.itemsize
        plane, count = math.prod(self.lengths), self.lanes * self.vectors
        lines = (run + 2 * line - 2) // line
        rate = where(wanted & (run == math.prod(sides)), (lines * count + calls - 1) // calls, 0)
        first = self.first * plane + dot([start for start, _ in self.box], self._strides())
        # The next line, and how many are left of its plane's.
        cursor = RegisterTile(1, 2, first.dtype)
        cursor[0, 0], cursor[0, 1] = first, lines

        @device
        def advance() -> None:
            for _ in range(rate):
                data.prefetch(cursor[0, 0])
                cursor[0, 0] += line
                cursor[0, 1] -= 1
                if cursor[0, 1] == 0:
                    cursor[0, 0], cursor[0, 1] = cursor[0, 0] + plane - lines * line, lines

        return advance


@dataclass(frozen=True)
class _Traffic:
    """Whether results are written past the caches, and whether boxes are prefetched."""

    streams: Value
    prefetches: Value


@dataclass(frozen=True)
class _Staging:
    """Local memory holds so many `pixels` of each image, with `vectors` of planes in each.

    `widest` is never read: it only makes the indices wide enough.
    """

    vectors: int
    pixels: int
    widest: Value


@kernel(distinct_buffers=True)
def window_planar_cpu(
    stencil: Stencil, tiles: Tiles, lengths: tuple[Value, ...], planes: Value, traffic: _Traffic, staging: _Staging
) -> None:
    (x,), lanes, vectors = stencil.inputs, stencil.lanes, staging.vectors
    types = [
        planes.dtype if each.data.dtype.kind == "i" else compute_type(x.data.dtype) for each in (x, *stencil.outputs)
    ]
    source, *targets = [local_array(dtype, staging.pixels * lanes * vectors) for dtype in types]

    def boxes(tile: Index) -> tuple[_Planes, _Planes]:
        _, number, box = tiles.locate(tile)
        needed = [(w.span(a).start, w.span(b - 1).stop) for w, (a, b) in zip(stencil.windows, box, strict=True)]
        own = number * (lanes * vectors), planes - 1
        return _Planes(*own, lengths, needed, lanes, vectors), _Planes(*own, tiles.lengths, box, lanes, vectors)

    first, last = tiles.own()
    for tile in range(first, last):
        (before, after), (following, _) = boxes(tile), boxes(minimum(tile + 1, last - 1))
        calls = math.prod([stop - start for start, stop in after.box])
        # Memory would otherwise be idle while the results are computed.
        hints = [following.prefetcher(x.data, calls, traffic.prefetches & (tile + 1 < last))]
        hints += [after.prefetcher(out.data, calls, traffic.prefetches & ~traffic.streams) for out in stencil.outputs]

        def visit(target: Sequence[Value], spans: Sequence[Span]) -> None:
            for hint in hints:
                hint()
            results = stencil.results([before.held(source)], target, spans)
            for slot, out in enumerate(map(after.held, targets)):
                for start, result in zip(out.starts, results, strict=True):
                    out.pixel(target).store(start, result[slot])

        before.fetch(x.data, source)
        walk(stencil.windows, after.box, visit)
        for out, held in zip(stencil.outputs, targets, strict=True):
            after.deliver(out.data, held, traffic.streams)


def vectors(runtime: Runtime, out: Metadata) -> tuple[int, int]:
    """The lanes of a vector, and how many vectors of planes a work-group takes."""
    lanes, planes = axes.cpu_lanes(runtime, out.dtype), out.shape[0] * out.shape[1]
    # More vectors share the cost of finding a window, but a large plane would then leave the cache.
    if out.size <= planes * _LEAST_PIXELS and planes >= lanes * 8 * _VECTORS * runtime.limits.compute_units:
        return lanes, 2 * _VECTORS
    return lanes, _VECTORS if planes > lanes * max(_VECTORS, runtime.limits.compute_units) else 1


def _capacity(runtime: Runtime, problem: WindowProblem) -> int:
    """The pixels that local memory holds of each image. Positions are counted at their widest."""
    images = (*problem.inputs, *problem.outputs)
    each = sum(max(compute_type(x.dtype).itemsize, 8 * (x.dtype.kind == "i")) for x in images)
    room = runtime.limits.local_bytes * 7 // 8 // (each * math.prod(vectors(runtime, problem.outputs[0])))
    return min(room, _MOST_PIXELS)


def fits(runtime: Runtime, problem: WindowProblem) -> bool:
    return len(problem.inputs) == 1 and math.prod(axis.reach(1) for axis in problem.axes) <= _capacity(runtime, problem)


def _sides(runtime: Runtime, problem: WindowProblem, sets: int) -> list[int]:
    """Shrink the box along whichever axis adds the least traffic, until it suits the caches and the cores."""
    out, capacity = problem.outputs[0], _capacity(runtime, problem)
    pixel_bytes = math.prod(vectors(runtime, out)) * compute_type(out.dtype).itemsize
    lengths, wanted = out.shape[2:], _WANTED_BYTES // pixel_bytes

    def needed(sides: Sequence[int]) -> list[int]:
        return [axis.reach(side) for axis, side in zip(problem.axes, sides, strict=True)]

    def traffic(sides: Sequence[int]) -> float:
        total = 0
        for box, whole in ((needed(sides), problem.inputs[0].shape[2:]), (sides, lengths)):
            broken = max((axis for axis in range(len(box)) if box[axis] < whole[axis]), default=0)
            total += math.prod(box) + _RUN_PIXELS * math.prod(box[:broken])
        return total * math.prod(map(ceil_div, lengths, sides))

    sides = list(lengths)
    while max(sides) > 1:
        read, written = math.prod(needed(sides)), math.prod(sides)
        pixels = read * len(problem.inputs) + written * len(problem.outputs)
        options = [[*sides[:a], ceil_div(side, 2), *sides[a + 1 :]] for a, side in enumerate(sides) if side > 1]
        smaller = min(options, key=traffic)
        is_few = sets * math.prod(map(ceil_div, lengths, sides)) < 4 * runtime.limits.compute_units
        is_large = pixels > (_LEAST_PIXELS if is_few else wanted)
        if max(read, written) <= capacity and not (is_large and traffic(smaller) < 1.3 * traffic(lengths)):
            break
        sides = smaller
    return sides


def emit(plan: Builder, problem: WindowProblem) -> None:
    """All the images are contiguous."""
    runtime, x, out = plan.runtime, problem.inputs[0], problem.outputs[0]
    planes, (lanes, count), lengths = out.shape[0] * out.shape[1], vectors(runtime, out), out.shape[2:]
    sets = ceil_div(planes, lanes * count)
    sides = _sides(runtime, problem, sets)
    tiles, groups = Tiles.of(runtime, 1, sets, sides, lengths, 1)
    in_lines = lanes * out.dtype.itemsize == LINE_BYTES and lengths[-1] % lanes == 0 == sides[-1] % lanes
    streams = in_lines and is_worth_streaming((*problem.inputs, *problem.outputs))
    prefetches = (x.size + out.size) * x.dtype.itemsize > _CACHED_BYTES * runtime.limits.compute_units
    plan.launch(
        window_planar_cpu,
        groups,
        1,
        problem.work,
        stencil=problem.stencil(lanes),
        tiles=tiles,
        lengths=tuple(map(size, x.shape[2:])),
        planes=size(planes),
        traffic=_Traffic(fixed(streams, bool_), fixed(prefetches, bool_)),
        staging=_Staging(count, _capacity(runtime, problem), reach(max(x.size, out.size) // planes * lanes * count)),
    )
