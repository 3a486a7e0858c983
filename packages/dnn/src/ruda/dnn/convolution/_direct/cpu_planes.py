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
from ruda.kernels.dsl import Pointer, Value, constant, device, local_array, maximum, minimum, shuffle, unrolled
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
from ruda.kernels.skeletons.streams import LINE_BYTES

# Vectors of outputs that are in registers at once.
VECTORS = 8
_MOST_ELEMENTS, _MOST_OUTPUTS, _MOST_COLUMNS = 2**14, 2**11, 2**10


def capacity(runtime: Runtime, dtype: DType) -> int:
    """The elements of each local array."""
    return min(runtime.limits.local_bytes // dtype.itemsize // 5, _MOST_ELEMENTS)


class PatchSize(NamedTuple):
    """On the host: a patch's outputs, the pitch of its rows, and the size of each part of its copy."""

    rows: int
    columns: int
    pitch: int
    part: int

    @staticmethod
    def of(runtime: Runtime, problem: Correlation, dtype: DType) -> PatchSize | None:
        """None if not even a small one fits."""
        (height, width), (down, across) = problem.out.shape[-2:], problem.slides[-2:]
        room, block = capacity(runtime, dtype), VECTORS * cpu_lanes(runtime, dtype)
        below, beside = ((k - 1) * d // s for k, (s, _, d) in zip(problem.kernel[-2:], (down, across), strict=True))
        flat = min(room // problem.filters.shape[1] // block * block, _MOST_OUTPUTS)
        part = (room - block - beside) // (down.stride * across.stride)
        columns = min(width, _MOST_COLUMNS, flat - beside, part // (1 + below) - beside)
        if columns < min(width, max(8, beside // 2)) or math.prod(problem.kernel[-2:]) > room // 8:
            return None
        columns = even_blocks(width, columns)
        pitch = columns + beside
        rows = even_blocks(height, min(flat // pitch, part // pitch - below))
        return PatchSize(rows, columns, pitch, (rows + below) * pitch)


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

    Rows are copied `row_lanes` at a time, from inputs `stride` apart. With a `spread`, inputs lie that far apart in
    the copy, with zeros between.
    """

    source: Image
    axes: tuple[Axis, ...]
    dtype: DType
    lanes: int
    row_lanes: int
    stride: Index
    spread: tuple[Divisor, ...] | None
    capacity: int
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
    part: Value
    flat: Value
    reach: Value

    @staticmethod
    def of(
        runtime: Runtime, problem: Correlation, dtype: DType, patch: PatchSize, spread: tuple[int, ...] = ()
    ) -> Planes:
        (_, outputs, inputs, *kernel), source, out = problem.filters.shape, problem.source, problem.out
        lanes, stride = cpu_lanes(runtime, dtype), problem.slides[-1].stride
        row_lanes = min(lanes, power_of_two_below(min(patch.columns, source.shape[-1] // stride)))
        return Planes(
            source=Image.of(source, WIDTH),
            axes=tuple(map(Axis.of, problem.slides, source.shape[2:], out.shape[2:])),
            dtype=dtype,
            lanes=lanes,
            row_lanes=row_lanes,
            stride=stride if stride <= 2 else index(stride),
            spread=tuple(map(Divisor.of, spread)) if math.prod(spread) > 1 else None,
            capacity=capacity(runtime, dtype),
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
            part=size(patch.part),
            flat=size(round_up(patch.rows * patch.pitch, VECTORS * lanes)),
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

    def new_array(self) -> Pointer:
        return local_array(self.dtype, self.capacity + self.lanes)

    @device
    def prepare(self) -> tuple[Pointer, Pointer]:
        """The copy, which is all padding so far, and the offset in it of each tap."""
        (down, across), copy = self.axes[-2:], self.new_array()
        overrun = VECTORS * self.lanes + self.pitch - self.columns
        self.clear(copy, down.stride.size * across.stride.size * self.part + overrun)
        offsets = local_array(self.pitch.dtype, self.capacity // 8)
        for tap in range(self.taps):
            y, x = self.kernel_width.divmod(tap)
            row, row_phase = down.stride.divmod(y * down.dilation)
            column, column_phase = across.stride.divmod(x * across.dilation)
            offsets[tap] = (row_phase * across.stride.size + column_phase) * self.part + row * self.pitch + column
        return copy, offsets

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

    @device
    def prefetch(self, source: Pointer, other: Pointer, block: Index) -> None:
        """A block's share of the next inputs, and of an image of outputs, if the rows of each follow one another.

        Copying and arithmetic take turns, so memory would otherwise be idle during the arithmetic.
        """
        length, phases = VECTORS * self.lanes, self.axes[-2].stride.size * self.axes[-1].stride.size
        for at in range(block * phases, (block + length) * phases, length):
            for ahead in unrolled(0, length, LINE_BYTES // source.dtype.itemsize):
                (source + at).prefetch(ahead)
        for ahead in unrolled(0, length, LINE_BYTES // other.dtype.itemsize):
            (other + block).prefetch(ahead)

    def _load(self, row: Pointer, at: Index, lanes: int) -> Value:
        if isinstance(self.stride, int) and self.stride == 2 and lanes > 1:
            # The second vector starts one early, so that it ends at the last input that is wanted.
            picked = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
            return shuffle(row.load(2 * at, lanes), row.load(2 * at + lanes - 1, lanes), picked)
        return load_lanes(row, at * self.stride, self.stride, lanes)

    def fetch(self, patch: Patch, plane: Index, copy: Pointer) -> None:
        """Every plane has its padding at the same offsets, so that is never written."""
        (self._fetch_phases if self.spread is None else self._fetch_spread)(patch, plane, copy)

    @device
    def _fetch_spread(self, patch: Patch, plane: Index, copy: Pointer) -> None:
        assert self.spread is not None
        (down, across), (height, width) = self.spread, self.axes[-2:]
        top, left = patch.top - height.before, patch.left - width.before
        first, last = _steps(across, left), minimum(_steps(across, left + self.pitch), width.inputs)
        for y in range(_steps(down, top), minimum(_steps(down, top + self.part // self.pitch), height.inputs)):
            origin = self.source.data + (plane + y * self.source.strides[-2])
            target = copy + ((y * down.size - top) * self.pitch - left)
            for x in range(first.astype("int64"), last):
                target[x * across.size] = origin[x]

    @device
    def _fetch_phases(self, patch: Patch, plane: Index, copy: Pointer) -> None:
        down, across = self.axes[-2:]
        for row_phase in range(down.stride.size):
            first_row, y, rows = _present(down, patch.top, row_phase, self.part // self.pitch)
            for column_phase in range(across.stride.size):
                first_column, x, columns = _present(across, patch.left, column_phase, self.pitch)
                origin = self.source.data + (plane + y * self.source.strides[-2] + x)
                phase = row_phase * across.stride.size + column_phase
                target = copy + (phase * self.part + first_row * self.pitch + first_column)
                for _ in range(rows):
                    self._copy_row(origin, target, columns)
                    origin += down.stride.size * self.source.strides[-2]
                    target += self.pitch

    def _copy_row(self, origin: Pointer, target: Pointer, count: Value) -> None:
        in_vectors(count, self.row_lanes, lambda at, lanes: target.store(at, self._load(origin, at, lanes)))


def _steps(stride: Divisor, distance: Value) -> Value:
    """The fewest strides that cover a distance."""
    return stride.divmod(maximum(distance, 0) + stride.size - 1)[0]


def _present(axis: Axis, output: Value, phase: Index, length: Value) -> tuple[Value, Value, Value]:
    """Of `length` inputs a stride apart: the first that is in the image, its coordinate, and how many are."""
    stride = axis.stride
    start = output * stride.size - axis.before + phase
    first, last = _steps(stride, -start), _steps(stride, axis.inputs - start)
    return first, start + first * stride.size, minimum(last, length) - first
