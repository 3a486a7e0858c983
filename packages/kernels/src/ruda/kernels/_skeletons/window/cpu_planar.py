"""Windows over contiguous planes on a CPU.

A box of several planes is transposed into local memory, so that there too the planes lie across the lanes and any
geometry is one loop. The results are transposed back.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core._dtypes import DType, bool_, compute_type
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Index, ceil_div, dot
from ruda.kernels._skeletons.steps import Step
from ruda.kernels._skeletons.streams import LINE_BYTES, is_worth_streaming
from ruda.kernels._skeletons.window.problem import Bundle, Image, Problem, Task, narrowed
from ruda.kernels._skeletons.window.spans import Span
from ruda.kernels._skeletons.window.tiles import Box, Tiles, walk
from ruda.kernels.dsl import Pointer, Value, device, kernel, local_array, maximum, minimum, unrolled, where
from ruda.kernels.dsl._arguments import fixed, reach, size
from ruda.kernels.dsl._values import as_value

_VECTORS = int(os.environ.get("V", 2))
_MOST_PIXELS = 4096
# What a box should take of the second-level cache, and the pixels that starting a run costs as much as.
_WANTED_BYTES = int(os.environ.get("B", 256)) * 1024
_RUN_PIXELS = 32
_AHEAD = int(os.environ.get("A", 128))
_LEAST_PIXELS = 256


@dataclass(frozen=True)
class _Planes:
    """The planes of a work-group, from `first` on. Those after `last` repeat it. Each has the shape `lengths`."""

    first: Value
    last: Value
    lengths: tuple[Value, ...]
    lanes: int
    vectors: int

    def held(self, data: Pointer, box: Box) -> Bundle:
        """A box in local memory, indexed by the coordinates that it has in its plane."""
        strides: list[Index] = [self.lanes * self.vectors]
        for start, stop in box[:0:-1]:
            strides.insert(0, strides[0] * (stop - start))
        origin = -dot([start for start, _ in box], strides)
        return Bundle(Image(data, 0, 1, tuple(strides)), tuple(origin + v * self.lanes for v in range(self.vectors)))

    @device
    def each_run(self, box: Box, visit: Callable[[Sequence[Value], Value, Value], None]) -> None:
        """Call `visit(offsets, place, length)` for each unbroken part of the box, in each vector of planes."""
        sides, strides = [stop - start for start, stop in box], [as_value(1)]
        run, is_whole = sides[-1], sides[-1] == self.lengths[-1]
        for axis in unrolled(len(box) - 1, 0, -1):
            strides = [strides[0] * self.lengths[axis], *strides]
            run = where(is_whole, run * sides[axis - 1], run)
            is_whole &= sides[axis - 1] == self.lengths[axis - 1]
        for v in range(self.vectors):
            planes = [minimum(self.first + v * self.lanes + lane, self.last) for lane in unrolled(self.lanes)]
            for done in range(0, math.prod(sides), maximum(run, 1)):
                rest, offset = done, dot([start for start, _ in box], strides)
                for side, stride in zip(sides[::-1], strides[::-1], strict=True):
                    rest, offset = rest // side, offset + rest % side * stride
                offsets = [plane * strides[0] * self.lengths[0] + offset for plane in planes]
                visit(offsets, (done * self.vectors + v) * self.lanes, run)

    @device
    def fetch(self, data: Pointer, box: Box, held: Pointer) -> None:
        lanes, pitch = self.lanes, self.lanes * self.vectors

        def copy(offsets: Sequence[Value], place: Value, run: Value) -> None:
            if run >= lanes:
                for column in range(0, run, lanes):
                    at = minimum(column, run - lanes)
                    if _AHEAD:
                        for offset in offsets:
                            data.prefetch(offset + at + _AHEAD)
                    square = axes.transpose([narrowed(data.load(o + at, lanes), run.dtype) for o in offsets])
                    for i in unrolled(lanes):
                        held.store(place + (at + i) * pitch, square[i])
            else:
                for at in range(run):
                    for lane in unrolled(lanes):
                        held[place + at * pitch + lane] = narrowed(data[offsets[lane] + at], run.dtype)

        self.each_run(box, copy)

    @device
    def deliver(self, data: Pointer, box: Box, held: Pointer, streaming: Value) -> None:
        lanes, pitch = self.lanes, self.lanes * self.vectors

        def copy(offsets: Sequence[Value], place: Value, run: Value) -> None:
            if run >= lanes:
                for column in range(0, run, lanes):
                    at = minimum(column, run - lanes)
                    square = axes.transpose([held.load(place + (at + i) * pitch, lanes) for i in unrolled(lanes)])
                    for lane in unrolled(lanes):
                        data._stream(offsets[lane] + at, square[lane], streaming)
            else:
                for at in range(run):
                    for lane in unrolled(lanes):
                        data[offsets[lane] + at] = held[place + at * pitch + lane]

        self.each_run(box, copy)


@kernel(distinct_buffers=True, flush_denormals=True)
def window_planar_cpu(
    problem: Problem, tiles: Tiles, lengths: tuple[Value, ...], planes: Value, streaming: Value, widest: Value,
    vectors: int, pixels: int,
) -> None:  # fmt: skip
    (_, number, box), lanes = tiles.own(), problem.lanes
    before = _Planes(number * (lanes * vectors), planes - 1, lengths, lanes, vectors)
    after = _Planes(before.first, before.last, tiles.lengths, lanes, vectors)
    needed = [
        (w.span(start).start, w.span(stop - 1).stop) for w, (start, stop) in zip(problem.windows, box, strict=True)
    ]

    def room(image: Image) -> Pointer:
        dtype = planes.dtype if image.data.dtype.kind == "i" else compute_type(image.data.dtype)
        return local_array(dtype, pixels * lanes * vectors)

    sources = [before.held(room(x), needed) for x in problem.inputs]
    targets = [after.held(room(out), box) for out in problem.outputs]

    def visit(target: Sequence[Value], spans: Sequence[Span]) -> None:
        results = problem.results(sources, target, spans)
        for place, (image, starts) in enumerate(targets):
            for start, result in zip(starts, results, strict=True):
                image.data.store(start + dot(target, image.spatial), result[place])

    for x, source in zip(problem.inputs, sources, strict=True):
        before.fetch(x.data, needed, source.image.data)
    walk(problem.windows, box, visit)
    for out, held in zip(problem.outputs, targets, strict=True):
        after.deliver(out.data, box, held.image.data, streaming)


def vectors(runtime: Runtime, out: Metadata) -> tuple[int, int]:
    """The lanes of a vector, and how many vectors of planes a work-group takes."""
    lanes = axes.cpu_lanes(runtime, out.dtype)
    return lanes, _VECTORS if out.shape[0] * out.shape[1] > lanes * max(_VECTORS, runtime.limits.compute_units) else 1


def _pixel_bytes(runtime: Runtime, out: Metadata, dtype: DType) -> int:
    return math.prod(vectors(runtime, out)) * compute_type(dtype).itemsize


def _capacity(runtime: Runtime, task: Task) -> int:
    """The pixels that local memory holds of each image. Positions are counted at their widest."""
    images = (*task.inputs, *task.outputs)
    each = sum(max(compute_type(x.dtype).itemsize, 8 * (x.dtype.kind == "i")) for x in images)
    room = runtime.limits.local_bytes * 7 // 8 // (each * math.prod(vectors(runtime, task.outputs[0])))
    return min(room, _MOST_PIXELS)


def fits(runtime: Runtime, task: Task) -> bool:
    return math.prod(axis.reach(1) for axis in task.axes) <= _capacity(runtime, task)


def _sides(runtime: Runtime, task: Task, sets: int) -> list[int]:
    """Shrink the box along whichever axis adds the least traffic, until it suits the caches and the cores."""
    out, capacity = task.outputs[0], _capacity(runtime, task)
    lengths, wanted = out.shape[2:], _WANTED_BYTES // _pixel_bytes(runtime, out, out.dtype)

    def needed(sides: Sequence[int]) -> list[int]:
        return [axis.reach(side) for axis, side in zip(task.axes, sides, strict=True)]

    def traffic(sides: Sequence[int]) -> float:
        total = 0
        for box, whole in ((needed(sides), task.inputs[0].shape[2:]), (sides, lengths)):
            broken = max((axis for axis in range(len(box)) if box[axis] < whole[axis]), default=0)
            total += math.prod(box) + _RUN_PIXELS * math.prod(box[:broken])
        return total * math.prod(map(ceil_div, lengths, sides))

    sides = list(lengths)
    while max(sides) > 1:
        read, written = math.prod(needed(sides)), math.prod(sides)
        pixels = read * len(task.inputs) + written * len(task.outputs)
        options = [[*sides[:a], ceil_div(side, 2), *sides[a + 1 :]] for a, side in enumerate(sides) if side > 1]
        smaller = min(options, key=traffic)
        is_few = sets * math.prod(map(ceil_div, lengths, sides)) < 4 * runtime.limits.compute_units
        is_large = pixels > (_LEAST_PIXELS if is_few else wanted)
        if max(read, written) <= capacity and not (is_large and traffic(smaller) < 1.3 * traffic(lengths)):
            break
        sides = smaller
    return sides


def plan(runtime: Runtime, task: Task) -> Step:
    """All the images are contiguous."""
    x, out = task.inputs[0], task.outputs[0]
    planes, (lanes, count), lengths = out.shape[0] * out.shape[1], vectors(runtime, out), out.shape[2:]
    sets = ceil_div(planes, lanes * count)
    sides = _sides(runtime, task, sets)
    tiles, groups = Tiles.of(1, sets, sides, lengths)
    in_lines = lanes * out.dtype.itemsize == LINE_BYTES and lengths[-1] % lanes == 0 == sides[-1] % lanes
    return window_planar_cpu._bind(
        runtime, groups, 1, task.work,
        problem=task.problem(lanes), tiles=tiles, lengths=tuple(map(size, x.shape[2:])), planes=size(planes),
        streaming=fixed(in_lines and is_worth_streaming((*task.inputs, *task.outputs)), bool_),
        widest=reach(max(x.size, out.size) // planes * lanes * count), vectors=count, pixels=_capacity(runtime, task),
    )  # fmt: skip
