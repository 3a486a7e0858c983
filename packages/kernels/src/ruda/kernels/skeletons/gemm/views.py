"""The operands of a product, as maps from coordinates to memory.

Both operands have *lines* (the left one's rows, the right one's columns) that run along K, the axis of the sum.
K is cut into *taps*, and each tap of a line is one *run* of elements `step` apart. A matrix has one
tap; a convolution has one for each filter position, and its runs are the channels. So an inner loop
needs no division and no bounds test.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ruda.core.dtypes import UNSIGNED, bool_
from ruda.kernels.dsl import Pointer, Value, bitcast, constant
from ruda.kernels.dsl.arguments import index, on_host, pointer, reach, ref_of, size
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Axes, Divisor, Index, Shape, dot, stride_of


class View(Protocol):
    @property
    def data(self) -> Pointer: ...

    @property
    def step(self) -> Index: ...

    @property
    def padded(self) -> bool:
        """Whether some runs are zeros that are not in memory."""

    @property
    def panel(self) -> int:
        """If not 0, the lines are stored in panels this wide, `[panel][tap][run][line]`, and padded to fill them."""

    def locate(self, batch: Index, line: Value) -> Any:
        """Whatever `run` needs to know about a line, or about a vector of lines."""

    def run(self, located: Any, tap: Index) -> tuple[Value, Value]:
        """The offset of a run's first element, and whether the run is in memory."""

    def line_stride(self) -> int:
        """On the host: the usual distance between neighbouring lines."""

    def is_aligned(self, lanes: int, along_lines: bool) -> bool:
        """On the host: whether aligned vectors can be loaded across the lines, or else along the runs."""


@dataclass(frozen=True)
class Strided:
    """Elements at a sum of strides: a batch of matrices, or a convolution's weights."""

    data: Pointer
    batch: Axes
    lines: Axes
    step: Index
    taps: Axes = Axes.of((), ())  # noqa: RUF009 (frozen)
    panel: int = 0
    padded = False

    def locate(self, batch: Index, line: Value) -> Value:
        return constant(self.batch.offset(batch) + self.lines.offset(line), line.dtype, line.lanes)

    def run(self, located: Value, tap: Index) -> tuple[Value, Value]:
        return located + self.taps.offset(tap), constant(True, bool_)

    def line_stride(self) -> int:
        return on_host(self.lines.strides[-1]) if self.lines.strides else 0

    def is_aligned(self, lanes: int, along_lines: bool) -> bool:
        starts = self.batch.multiples_of(lanes) and self.taps.multiples_of(lanes)
        if not starts or ref_of(self.data).offset % lanes:
            return False
        if along_lines:
            return self.lines.runs_of(lanes) and on_host(self.step) % lanes == 0
        return on_host(self.step) == 1 and self.lines.multiples_of(lanes)


class Slide(NamedTuple):
    """On the host: along one axis, tap `k` of output `p` reads input `p * stride - before + k * dilation`."""

    stride: int
    before: int
    dilation: int

    def reach(self, outputs: int, kernel: int) -> tuple[int, int]:
        """The first input that is read, and one past the last. Either may lie in the padding."""
        return -self.before, (outputs - 1) * self.stride - self.before + (kernel - 1) * self.dilation + 1


@dataclass(frozen=True)
class _SlidingAxis:
    length: Value
    memory_stride: Value
    stride: Value
    before: Value
    dilation: Value


@dataclass(frozen=True)
class Patches:
    """The im2col matrix of an image: a line for each output position, and a batch for each group."""

    data: Pointer
    step: Index
    group_stride: Value
    sample_stride: Value
    positions: Shape
    filter: Shape
    axes: tuple[_SlidingAxis, ...]
    padded: bool
    # How far padding can take an offset from the image.
    reach: Value
    panel = 0

    @staticmethod
    def of(x: Ref, kernel: Sequence[int], outputs: Sequence[int], slides: Sequence[Slide], groups: int) -> Patches:
        sample, channel, *strides = (0 if n == 1 else stride for n, stride in zip(x.shape, x.strides, strict=True))
        each = list(zip(x.shape[2:], strides, slides, map(Slide.reach, slides, outputs, kernel), strict=True))
        return Patches(
            data=pointer(x),
            step=stride_of(channel or int(x.shape[1] == 1)),
            group_stride=index(channel * (x.shape[1] // groups) * (groups > 1)),
            sample_stride=index(sample),
            positions=Shape.of((x.shape[0], *outputs)),
            filter=Shape.of(kernel, compiled_in=True),
            axes=tuple(_SlidingAxis(size(n), index(m), size(s), index(b), size(d)) for n, m, (s, b, d), _ in each),
            padded=any(low < 0 or high > n for n, _, _, (low, high) in each),
            reach=reach(sum((max(n, high) - min(low, 0)) * max(abs(m), 1) for n, m, _, (low, high) in each)),
        )

    def locate(self, batch: Index, line: Value) -> tuple[Index, list[Value]]:
        sample, *position = self.positions.coordinates(line)
        corner = [at * axis.stride - axis.before for at, axis in zip(position, self.axes, strict=True)]
        within = dot(corner, [axis.memory_stride for axis in self.axes])
        return batch * self.group_stride + sample * self.sample_stride + within, corner

    def run(self, located: tuple[Value, list[Value]], tap: Index) -> tuple[Value, Value]:
        origin, corner = located
        shift = [at * axis.dilation for at, axis in zip(self.filter.coordinates(tap), self.axes, strict=True)]
        inside = constant(True, bool_)
        for start, by, axis in zip(corner, shift, self.axes if self.padded else (), strict=False):
            # As an unsigned number, a negative coordinate is too large.
            unsigned = UNSIGNED[start.dtype.itemsize]
            inside &= bitcast(start + by, unsigned) < axis.length.astype(unsigned)
        return origin + dot(shift, [axis.memory_stride for axis in self.axes]), inside

    def line_stride(self) -> int:
        return on_host(self.axes[-1].memory_stride) * on_host(self.axes[-1].stride)

    def is_aligned(self, lanes: int, along_lines: bool) -> bool:
        strides = (self.group_stride, self.sample_stride, *(axis.memory_stride for axis in self.axes))
        starts = (ref_of(self.data).offset, *map(on_host, strides))
        return not along_lines and on_host(self.step) == 1 and all(start % lanes == 0 for start in starts)


@dataclass(frozen=True)
class Transposed:
    """Another view with its lines as K, and a line for each element of each of its taps.

    The weight gradient sums over positions this way. Such an operand has no runs, so a product of it has
    one tap, and a schedule finds its elements through the view that it is made `of`.
    """

    of: View
    run: Divisor
    has_taps: bool
    panel = 0

    @property
    def data(self) -> Pointer:
        return self.of.data

    @property
    def step(self) -> int:
        """On the host: the usual distance between neighbours along K."""
        return self.of.line_stride()

    def tap_of(self, line: Index) -> tuple[Index, Index]:
        """The tap that a line belongs to, and its index in that tap's run."""
        return self.run.divmod(line) if self.has_taps else (0, line)

    def locate(self, batch: Index, line: Value) -> tuple[Index, Index, Index]:
        return batch, *self.tap_of(line)

    def element(self, located: tuple[Index, Index, Index], k: Value) -> tuple[Value, Value]:
        """The offset of a line's element `k`, and whether it is in memory."""
        batch, tap, within = located
        offset, inside = self.of.run(self.of.locate(batch, k), tap)
        return offset + within * self.of.step, inside

    def line_stride(self) -> int:
        return on_host(self.of.step)

    def is_aligned(self, lanes: int, along_lines: bool) -> bool:
        whole_runs = not along_lines or on_host(self.run.size) % lanes == 0
        return whole_runs and self.of.is_aligned(lanes, not along_lines)
