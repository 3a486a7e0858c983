"""Which inputs each output reads along one axis. No window starts or stops before the one before it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ruda.core._dtypes import int64
from ruda.kernels._skeletons.axes import Divisor, Index, ceil_div
from ruda.kernels.dsl import Value, maximum, minimum, where
from ruda.kernels.dsl._arguments import index, size


class Span(NamedTuple):
    """One window: the coordinates from `start + skipped` up to `stop`, all inside the image.

    `taps` lists them instead, where their number is compiled in, and may repeat one. `weight` takes a tap's number
    or else a coordinate. `share` is what an average divides by.
    """

    start: Value
    stop: Value
    step: Index = 1
    skipped: Index = 0
    taps: tuple[Value, ...] | None = None
    weight: Callable[[Index], Value] | None = None
    share: Value | None = None


class Window(Protocol):
    def span(self, position: Value) -> Span: ...


class Axis(NamedTuple):
    """A window, and what a planner needs to know of it.

    `taps` is how many inputs a typical output reads, and `reach(n)` bounds the run of inputs that `n` outputs need.
    """

    window: Window
    taps: float
    reach: Callable[[int], int]


def clamped_taps(origin: Value, count: int, length: Value) -> tuple[Value, ...]:
    return tuple(minimum(maximum(origin + tap, 0), length - 1) for tap in range(count))


@dataclass(frozen=True)
class Unchanged:
    def span(self, position: Value) -> Span:
        return Span(position, position + 1, taps=(position,))


UNCHANGED = Axis(Unchanged(), 1, lambda count: count)


class Counted(NamedTuple):
    """An average divides by how much of its window lies between `low` and `high`, or by `instead` if that is not 0."""

    low: Index
    high: Index
    instead: Index = 0


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at a regular stride. Padding is left out, or with `taps` repeats the edge."""

    length: Value
    stride: Value
    before: Value
    extent: Value
    dilation: Divisor | None
    taps: int | None
    counted: Counted | None

    @staticmethod
    def axis(
        length: int, kernel: int, stride: int, before: int, dilation: int = 1, *, unrolled: bool = False,
        counted: Counted | None = None,
    ) -> Axis:  # fmt: skip
        extent = dilation * (kernel - 1) + 1
        window = Sliding(
            size(length), size(stride), size(before), size(extent), None if dilation == 1 else Divisor.of(dilation),
            kernel if unrolled and dilation == 1 else None, counted and Counted(*(index(int(n)) for n in counted)),
        )  # fmt: skip
        return Axis(window, min(kernel, length), lambda count: min((count - 1) * stride + extent, length))

    def span(self, position: Value) -> Span:
        origin = position * self.stride - self.before
        span = Span(maximum(origin, 0), minimum(origin + self.extent, self.length))
        if self.counted is not None:
            low, high, instead = self.counted
            inside = minimum(origin + self.extent, high) - maximum(origin, low)
            span = span._replace(share=where(instead != 0, instead, inside))
        if self.dilation is not None:
            _, late = self.dilation.divmod(span.start - origin + self.dilation.size - 1)
            return span._replace(step=self.dilation.size, skipped=self.dilation.size - 1 - late)
        return span._replace(taps=clamped_taps(origin, self.taps, self.length)) if self.taps else span


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that cover the axis, and overlap where it does not divide evenly.

    With `length` and `count` exchanged, they are the windows that hold each input.
    """

    length: Value
    count: Divisor
    wide: bool

    @staticmethod
    def axis(length: int, count: int) -> Axis:
        window, count = Adaptive(size(length), Divisor.of(count), (length + 1) * (count + 1) >= 2**31), max(count, 1)
        taps = length / count + bool(length % count)
        return Axis(window, taps, lambda some: min(ceil_div(some * length, count) + 1, length))

    def span(self, position: Value) -> Span:
        scaled = position.astype(int64 if self.wide else position.dtype) * self.length
        start, stop = (
            self.count.divmod(n)[0].astype(position.dtype) for n in (scaled, scaled + self.length + self.count.size - 1)
        )
        return Span(start, stop, share=stop - start)


@dataclass(frozen=True)
class Covering:
    """For each input, which of `count` sliding windows reach over it. A dilated one may step over it."""

    count: Value
    stride: Divisor
    before: Value
    extent: Value
    share: Value | None

    @staticmethod
    def axis(count: int, extent: int, stride: int, before: int, share: int | None = None) -> Axis:
        window = Covering(
            size(count), Divisor.of(stride), size(before), size(extent), None if share is None else index(share)
        )
        return Axis(window, min(extent / stride, count), lambda some: min(ceil_div(some + extent - 1, stride), count))

    def span(self, position: Value) -> Span:
        end = position + self.before + self.stride.size
        start, stop = (minimum(self.stride.divmod(n)[0], self.count) for n in (maximum(end - self.extent, 0), end))
        return Span(start, stop, share=self.share)
