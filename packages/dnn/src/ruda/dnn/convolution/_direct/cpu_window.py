"""A *window* on a CPU: the inputs of a patch of outputs, in some channels, copied to local memory inside their padding.

The copy is `[row][column][channel]` with no gaps, whatever the image's format. So the taps of a row and the channels
are one run, and every term lies at a fixed offset from its output's first.
"""

from __future__ import annotations

from dataclasses import dataclass

from ruda.core.dtypes import DType, int64
from ruda.core.metadata import extent
from ruda.dnn.convolution._direct.walk import Axis, reach_of
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image, is_within
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, device, maximum, minimum, unrolled, where
from ruda.kernels.dsl.arguments import index, size
from ruda.kernels.skeletons.axes import Index, cpu_lanes, transpose
from ruda.kernels.skeletons.streams import LINE_BYTES


def can_copy(problem: Correlation) -> bool:
    """Whether the source has adjacent channels or adjacent columns, and its windows leave no gaps."""
    source = problem.source
    has_no_gaps = all(s.stride <= k for s, k in zip(problem.slides[-2:], problem.kernel[-2:], strict=True))
    return has_no_gaps and 1 in (source.strides[1], source.strides[-1]) and min(source.strides) >= 0


def span(problem: Correlation, axis: int, outputs: int) -> int:
    """How many inputs so many neighbouring outputs read along an axis."""
    low, high = problem.slides[axis].reach(outputs, problem.kernel[axis])
    return high - low


@dataclass(frozen=True)
class Window:
    """A row of the copy has `columns` of `channels`, and so a `pitch`. Offsets below `high` are safe to read."""

    source: Image
    is_planar: bool
    down: Axis
    across: Axis
    channels: Value
    columns: Value
    pitch: Value
    high: Value
    dtype: DType
    lanes: int
    reach: Value

    @staticmethod
    def of(runtime: Runtime, problem: Correlation, dtype: DType, channels: int, outputs: int) -> Window:
        """For patches that are up to so many `outputs` wide."""
        source, columns = problem.source, span(problem, -1, outputs)
        down, across = map(Axis.of, problem.slides[-2:], source.shape[-2:], problem.out.shape[-2:])
        is_planar = source.strides[1] != 1
        return Window(
            source=Image.of(source, WIDTH if is_planar else CHANNELS),
            is_planar=is_planar,
            down=down,
            across=across,
            channels=size(channels),
            columns=size(columns),
            pitch=size(columns * channels),
            high=index(extent(source._replace(offset=0))[1]),
            dtype=dtype,
            lanes=cpu_lanes(runtime, dtype),
            reach=reach_of(problem),
        )

    @device
    def _clear(self, line: Pointer, begin: Index, end: Value) -> None:
        for at in range(begin * self.channels, end * self.channels, self.lanes):
            line.store(at, constant(0, self.dtype, self.lanes))

    @device
    def _copy_pixels(self, origin: Pointer, count: Value, target: Pointer, ahead: Index) -> None:
        """A vector that is longer than its pixel spills into the next, which is written later."""
        lanes, step, channels = self.lanes, self.source.strides[-1].astype(int64), self.channels.astype(int64)  # type: ignore[union-attr]
        # Whole pixels are one run.
        pixels, length = where(step == channels, 1, count), where(step == channels, count * channels, channels)
        for x in range(pixels.astype(int64)):
            for at in range(0, length, lanes):
                (origin + ahead).prefetch(x * step + at)
                target.store(x * channels + at, origin.load(x * step + at, lanes))

    @device
    def _transpose_pixels(self, origin: Pointer, count: Value, target: Pointer, ahead: Index) -> None:
        """As `_copy_pixels`, from planes. The last vector of several steps back."""
        lanes, channels, stride = self.lanes, self.channels, self.source.strides[1]
        for first in range(0, channels, lanes):
            c = maximum(minimum(first, channels - lanes), 0)
            planes = [origin + minimum(c + i, channels - 1) * stride for i in unrolled(lanes)]
            for x in range(0, count, lanes):
                for plane in planes:
                    plane.prefetch(x + ahead)
                square = transpose([plane.load(x, lanes) for plane in planes])
                for i in unrolled(lanes):
                    if x + i < count:
                        target.store((x + i) * channels + c, square[i])

    @device
    def fetch(self, start: Index, top: Value, left: Value, rows: Value, copy: Pointer) -> None:
        """Copy `rows` for the patch whose first output is at `top` and `left`, and spoil a vector after them.

        `start` is the offset of the first channel's plane.
        """
        source, down, across = self.source, self.down, self.across
        y, x = top * down.stride.size - down.before, left * across.stride.size - across.before
        begin = minimum(maximum(-x, 0), self.columns)
        end = maximum(minimum(across.inputs - x, self.columns), begin)
        extent = (self.channels - 1) * source.strides[1] + (end - begin - 1) * source.strides[-1] + self.lanes
        ahead = maximum(2 * source.strides[-2], 2 * LINE_BYTES // source.data.dtype.itemsize)
        for row in range(rows):
            line, count = copy + row * self.pitch, where(is_within(y + row, down.inputs), end - begin, 0)
            offset = start + (y + row) * source.strides[-2] + (x + begin) * source.strides[-1]
            origin, target = source.data + offset, line + begin * self.channels
            self._clear(line, 0, begin)
            if (count > 0) & (offset + extent <= self.high):
                (self._transpose_pixels if self.is_planar else self._copy_pixels)(origin, count, target, ahead)
            else:
                for column in range(count):
                    for c in range(self.channels):
                        target[column * self.channels + c] = origin[column * source.strides[-1] + c * source.strides[1]]
            self._clear(line, begin + count, self.columns)
