"""The window skeleton: each output of an image combines a box of inputs from its own channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ruda.core import Metadata
from ruda.core._dtypes import compute_type, int64
from ruda.core._metadata import is_channels_last
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels.dsl import Pointer, Value, constant, device, global_id, group_id, kernel, maximum, minimum
from ruda.kernels.dsl._arguments import array, index, size
from ruda.kernels.dsl._kernel import Launch
from ruda.kernels.dsl._values import assume_nonnegative

_CPU_LEAST_READS = 2**14
_CPU_VECTORS = 4
_CPU_BLOCK = 64


class Span(NamedTuple):
    """The input coordinates of one window along one axis, as a range that lies inside the image."""

    start: Value
    stop: Value
    step: Index


class Window(Protocol):
    def span(self, position: Value) -> Span: ...


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at a regular stride. Padding is left out, not filled."""

    length: Value
    stride: Value
    before: Value
    reach: Value
    dilation: Divisor | None

    @staticmethod
    def of(length: int, kernel: int, stride: int, before: int, dilation: int) -> Sliding:
        step = None if dilation == 1 else Divisor.of(dilation)
        return Sliding(size(length), size(stride), size(before), size(dilation * (kernel - 1) + 1), step)

    def span(self, position: Value) -> Span:
        origin = position * self.stride - self.before
        stop = minimum(origin + self.reach, self.length)
        if self.dilation is None:
            return Span(maximum(origin, 0), stop, 1)
        skipped, _ = self.dilation.divmod(maximum(-origin, 0) + self.dilation.size - 1)
        return Span(origin + skipped * self.dilation.size, stop, self.dilation.size)


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that cover the axis, and overlap where it does not divide evenly."""

    length: Value
    count: Divisor
    wide: bool

    @staticmethod
    def of(length: int, count: int) -> Adaptive:
        return Adaptive(size(length), Divisor.of(count), (length + 1) * count >= 2**31)

    def span(self, position: Value) -> Span:
        scaled = position.astype(int64 if self.wide else position.dtype) * self.length
        start, stop = (self.count.divmod(n)[0] for n in (scaled, scaled + self.length + self.count.size - 1))
        return Span(start.astype(position.dtype), stop.astype(position.dtype), 1)


@dataclass(frozen=True)
class Fold:
    """Combine a window with `op`; `finish` then gets the result and the window's spans."""

    op: Callable[[Value, Value], Value]
    identity: float
    finish: Callable[[Value, Sequence[Span]], Value] | None = None


@dataclass(frozen=True)
class _Image:
    data: Pointer
    batch: Value
    channel: Index
    spatial: tuple[Value, ...]

    @staticmethod
    def of(place: int, layout: Metadata) -> _Image:
        batch, channel, *spatial = layout.strides
        return _Image(array(place, layout), index(batch), axes.stride_of(channel), tuple(map(index, spatial)))


@dataclass(frozen=True)
class _Problem:
    fold: Fold
    x: _Image
    out: _Image
    windows: tuple[Window, ...]
    lanes: int
    vectors: int
    aligned: bool

    @device
    def _combine(self, offset: Index, spans: Sequence[Span]) -> list[Value]:
        """Each axis has its own partial result, which keeps a sum over a large window accurate."""
        x, lanes = self.x, self.lanes
        if not spans:
            starts = [offset + v * lanes * x.channel for v in range(self.vectors)]
            return [axes.load_lanes(x.data, start, x.channel, lanes, self.aligned) for start in starts]
        totals = [constant(self.fold.identity, compute_type(x.data.dtype), lanes)] * self.vectors
        for coordinate in range(*spans[0]):
            inner = self._combine(offset + coordinate * x.spatial[-len(spans)], spans[1:])
            totals = list(map(self.fold.op, totals, inner))
        return totals

    def apply(self, batch: Index, channel: Index, position: Sequence[Index]) -> None:
        x, out = self.x, self.out
        places = (assume_nonnegative(constant(at, x.batch.dtype)) for at in position)
        spans = [window.span(at) for window, at in zip(self.windows, places, strict=True)]
        start = batch * out.batch + channel * out.channel + dot(position, out.spatial)
        for v, total in enumerate(self._combine(batch * x.batch + channel * x.channel, spans)):
            value = self.fold.finish(total, spans) if self.fold.finish else total
            axes.store_lanes(
                out.data, start + v * self.lanes * out.channel, out.channel, value, self.lanes, self.aligned
            )


@kernel(distinct_buffers=True, flush_denormals=True)
def window_cpu(problem: _Problem, lines: Shape, count: Value, share: Value, width: Value, channels: Value) -> None:
    """A line is up to `_CPU_BLOCK` outputs along the last axis, in every channel."""
    step = problem.lanes * problem.vectors
    for line in range(group_id() * share, minimum((group_id() + 1) * share, count)):
        batch, *position, block = lines.coordinates(line)
        for first in range(0, channels, step):
            # The last channels step back over those before, and write the same values again.
            channel = minimum(first, channels - step)
            for column in range(block * _CPU_BLOCK, minimum((block + 1) * _CPU_BLOCK, width)):
                problem.apply(batch, channel, [*position, column])


@kernel(distinct_buffers=True, flush_denormals=True)
def window_gpu(problem: _Problem, outputs: Shape, count: Value, channels_last: bool) -> None:
    if global_id() < count:
        batch, *rest = outputs.coordinates(global_id())
        pack = rest.pop() if channels_last else rest.pop(0)
        problem.apply(batch, pack * problem.lanes, rest)


def plan_window(runtime: Runtime, fold: Fold, x: Metadata, out: Metadata, windows: Sequence[Window]) -> Launch:
    """Images are `[N, C, ...]`, with a window for each spatial axis. The launch takes `[x, out]`."""
    batch, channels, *spatial = out.shape
    images = _Image.of(0, x), _Image.of(1, out)
    work = 100.0 * (x.size + out.size)

    if runtime.schedule == "cpu":
        lanes = min(axes.cpu_lanes(runtime, x.dtype), axes.power_of_two_below(channels))
        vectors = _CPU_VECTORS if x.strides[1] == 1 and channels >= _CPU_VECTORS * lanes else 1
        lines = (batch, *spatial[:-1], ceil_div(spatial[-1], _CPU_BLOCK))
        count = math.prod(lines) if channels else 0
        share = axes.cpu_share(runtime, count, _CPU_LEAST_READS * count // max(x.size, out.size, 1))
        return window_cpu._bind(
            runtime, ceil_div(count, share), 1, work,
            problem=_Problem(fold, *images, tuple(windows), lanes, vectors, False), lines=Shape.of(lines),
            count=size(count), share=size(share), width=size(spatial[-1]), channels=size(channels),
        )  # fmt: skip

    lanes, channels_last = axes.GPU_ACCESS_BYTES // x.dtype.itemsize, is_channels_last(out)
    if not (channels_last and channels % lanes == 0 and all(axes.is_aligned(a, 1, lanes) for a in (x, out))):
        lanes = 1
    outputs = (batch, *spatial, channels // lanes) if channels_last else out.shape
    count, group = math.prod(outputs), axes.gpu_group(runtime)
    return window_gpu._bind(
        runtime, ceil_div(count, group), group, work,
        problem=_Problem(fold, *images, tuple(windows), lanes, 1, lanes > 1), outputs=Shape.of(outputs),
        count=size(count), channels_last=channels_last,
    )  # fmt: skip
