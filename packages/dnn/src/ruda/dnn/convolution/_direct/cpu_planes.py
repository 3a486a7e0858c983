"""Planar images on a CPU: a *patch* of one plane at a time is copied to local memory, inside its padding.

The copy has a part for each phase of the strides, and all its rows have one pitch. So a tap is just an offset, and
the outputs are one flat run, with no edges to test. The few that fall between rows are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_
from ruda.dnn.convolution._direct.walk import Axis, reach_of
from ruda.dnn.convolution._images import WIDTH, Image, is_within
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, device, maximum, minimum, shuffle
from ruda.kernels.dsl.arguments import index, size
from ruda.kernels.skeletons.axes import (
    Divisor,
    Index,
    Shape,
    ceil_div,
    cpu_lanes,
    load_lanes,
    power_of_two_below,
    round_up,
)
from ruda.kernels.skeletons.gemm.cpu_blocking import even_blocks

_MOST_COLUMNS = 2**10


def is_planar(runtime: Runtime, problem: Correlation) -> bool:
    return runtime.schedule == "cpu" and problem.source.strides[-1] == 1 and problem.source.shape[-1] > 1


def _halo(problem: Correlation) -> list[int]:
    """How far the taps reach below and beside an output, within a phase."""
    return [(k - 1) * d // s for k, (s, _, d) in zip(problem.kernel[-2:], problem.slides[-2:], strict=True)]


def read_phases(problem: Correlation) -> list[int]:
    """How many phases of the rows, and of the columns, the taps reach."""
    return [min(s, (k - 1) * d + 1) for k, (s, _, d) in zip(problem.kernel[-2:], problem.slides[-2:], strict=True)]


def _shared_pitch(problem: Correlation) -> int:
    """For whole rows: the least with which the zeros before each row also serve as those after the one before."""
    (stride, before, dilation), inputs, outputs = problem.slides[-1], problem.source.shape[-1], problem.out.shape[-1]
    pitch, farthest = outputs, (problem.kernel[-1] - 1) * dilation
    for phase in range(read_phases(problem)[1]):
        read = outputs + (farthest - phase) // stride
        first, last = (ceil_div(max(end + before - phase, 0), stride) for end in (0, inputs))
        pitch = max(pitch, min(last, read), read - first)
    return pitch


class PatchSize(NamedTuple):
    """On the host: a patch's outputs, the pitch of its rows, and how far the taps reach below and beside them."""

    rows: int
    columns: int
    pitch: int
    below: int
    beside: int

    @staticmethod
    def largest(problem: Correlation, room: int, flat: int) -> PatchSize | None:
        """One whose copy fits `room`, and whose rows of outputs fit `flat`. None if not even a small one does."""
        (height, width), (below, beside) = problem.out.shape[-2:], _halo(problem)
        part = room // math.prod(read_phases(problem)) - beside
        columns = min(width, _MOST_COLUMNS, flat - beside, part // (1 + below) - beside)
        if columns < min(width, max(8, beside // 2)):
            return None
        columns = even_blocks(width, columns)
        pitch = _shared_pitch(problem) if columns == width else columns + beside
        return PatchSize(even_blocks(height, min(flat // pitch, part // pitch - below)), columns, pitch, below, beside)

    @property
    def part(self) -> int:
        return (self.rows + self.below) * self.pitch + self.beside

    def size(self, problem: Correlation, lanes: int) -> int:
        """That of a plane's copy. It is an odd number of vectors, so that planes spread over the sets of the cache."""
        return round_up(self.part * math.prod(read_phases(problem)), lanes) | lanes

    def count_in(self, problem: Correlation) -> int:
        return ceil_div(problem.out.shape[-2], self.rows) * ceil_div(problem.out.shape[-1], self.columns)

    def row_lanes(self, problem: Correlation, lanes: int) -> int:
        return min(lanes, power_of_two_below(min(self.columns, problem.source.shape[-1] // problem.slides[-1].stride)))


class Patch(NamedTuple):
    """The first output, and how many there are."""

    top: Value
    left: Value
    rows: Value
    columns: Value


@device
def in_vectors(count: Value, lanes: int, move: Callable[[Index, int], None]) -> None:
    """The last vector overlaps the one before, so `move` must bear being repeated."""
    if count >= lanes:
        for at in range(0, count, lanes):
            move(minimum(at, count - lanes), lanes)
    elif lanes > 1:
        for at in range(count):
            move(at, 1)


@dataclass(frozen=True)
class Planes:
    """A *sheet* is a sample and an output position along the leading axes. A *layer* is a tap along those.

    Rows are copied `row_lanes` at a time, from inputs `stride` apart. A part has `lines` rows, and a plane's copy
    has `size` elements.
    """

    source: Image
    axes: tuple[Axis, ...]
    dtype: DType
    lanes: int
    row_lanes: int
    stride: Index
    phases: tuple[Value, ...]
    inputs: Value
    outputs: Value
    sheets: Shape
    layers: Shape
    layer_count: Value
    taps: Value
    kernel_width: Divisor
    patches: Divisor
    rows: Value
    columns: Value
    pitch: Value
    lines: Value
    part: Value
    size: Value
    reach: Value

    @staticmethod
    def of(runtime: Runtime, problem: Correlation, dtype: DType, patch: PatchSize) -> Planes:
        (_, outputs, inputs, *kernel), source, out = problem.filters.shape, problem.source, problem.out
        lanes, stride = cpu_lanes(runtime, dtype), problem.slides[-1].stride
        return Planes(
            source=Image.of(source, WIDTH),
            axes=tuple(map(Axis.of, problem.slides, source.shape[2:], out.shape[2:])),
            dtype=dtype,
            lanes=lanes,
            row_lanes=patch.row_lanes(problem, lanes),
            stride=stride if stride <= 2 else index(stride),
            phases=tuple(map(size, read_phases(problem))),
            inputs=size(inputs),
            outputs=size(outputs),
            sheets=Shape.of((out.shape[0], *out.shape[2:-2])),
            layers=Shape.of(kernel[:-2]),
            layer_count=size(math.prod(kernel[:-2])),
            taps=size(math.prod(kernel[-2:])),
            kernel_width=Divisor.of(kernel[-1]),
            patches=Divisor.of(ceil_div(out.shape[-1], patch.columns)),
            rows=size(patch.rows),
            columns=size(patch.columns),
            pitch=size(patch.pitch),
            lines=size(patch.rows + patch.below),
            part=size(patch.part),
            size=size(patch.size(problem, lanes)),
            reach=reach_of(problem),
        )

    def patch(self, number: Index) -> Patch:
        row, column = self.patches.divmod(number)
        top, left, (down, across) = row * self.rows, column * self.columns, self.axes[-2:]
        return Patch(top, left, minimum(self.rows, down.outputs - top), minimum(self.columns, across.outputs - left))

    @device
    def clear(self, array: Pointer, count: Value) -> None:
        for at in range(0, count, self.lanes):
            array.store(at, constant(0, self.dtype, self.lanes))

    def offset(self, y: Index, x: Index) -> Value:
        """In the copy, that of the input which lies so far below and beside an output's first."""
        down, across = self.axes[-2:]
        (row, row_phase), (column, column_phase) = down.stride.divmod(y), across.stride.divmod(x)
        return (row_phase * self.phases[1] + column_phase) * self.part + row * self.pitch + column

    def plane(self, sheet: list[Index], channel: Index, layer: Index) -> tuple[Index, Value]:
        """The offset of a plane of the source, and whether there is one."""
        inside, leading = constant(True, bool_), []
        for axis, output, tap in zip(self.axes[:-2], sheet[1:], self.layers.coordinates(layer), strict=True):
            leading.append(output * axis.stride.size - axis.before + tap * axis.dilation)
            inside &= is_within(leading[-1], axis.inputs)
        return self.source.at([sheet[0], channel, *leading, 0, 0]), inside

    def first_input(self, patch: Patch, plane: Index) -> Pointer:
        down, across = self.axes[-2:]
        return self.source.data + (
            plane + patch.top * down.stride.size * self.source.strides[-2] + patch.left * across.stride.size
        )

    def _load(self, row: Pointer, at: Index, lanes: int) -> Value:
        if isinstance(self.stride, int) and self.stride == 2 and lanes > 1:
            # The second vector starts one early, so that it ends at the last input that is wanted.
            picked = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
            return shuffle(row.load(2 * at, lanes), row.load(2 * at + lanes - 1, lanes), picked)
        return load_lanes(row, at * self.stride, self.stride, lanes)

    @device
    def fetch(self, patch: Patch, plane: Index, copy: Pointer, count: Index = 1) -> None:
        """Copy `count` planes. Every plane has its padding at the same offsets, so that is never written."""
        (down, across), strides = self.axes[-2:], self.source.strides
        for row_phase in range(self.phases[0]):
            first_row, y, rows = _present(down, patch.top, row_phase, self.lines)
            for column_phase in range(self.phases[1]):
                first_column, x, columns = _present(across, patch.left, column_phase, self.pitch)
                phase = row_phase * self.phases[1] + column_phase
                for channel in range(count):
                    origin = self.source.data + (plane + channel * strides[1] + y * strides[-2] + x)
                    target = copy + (channel * self.size + phase * self.part + first_row * self.pitch + first_column)
                    for _ in range(rows):
                        self._copy_row(origin, target, columns)
                        origin += down.stride.size * strides[-2]
                        target += self.pitch

    def _copy_row(self, origin: Pointer, target: Pointer, count: Value) -> None:
        def move(at: Index, lanes: int) -> None:
            # A patch is too short a stream for the hardware to notice.
            (origin + 2 * self.source.strides[1]).prefetch(at * self.stride)
            target.store(at, self._load(origin, at, lanes))

        in_vectors(count, self.row_lanes, move)


def _steps(stride: Divisor, distance: Value) -> Value:
    """The fewest strides that cover a distance."""
    return stride.divmod(maximum(distance, 0) + stride.size - 1)[0]


def _present(axis: Axis, output: Value, phase: Index, length: Value) -> tuple[Value, Value, Value]:
    """Of `length` inputs a stride apart: the first that is in the image, its coordinate, and how many are."""
    stride = axis.stride
    start = output * stride.size - axis.before + phase
    first, last = _steps(stride, -start), _steps(stride, axis.inputs - start)
    return first, start + first * stride.size, minimum(last, length) - first
