"""Which inputs each output reads along one axis. No window starts or stops before the one before it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ruda.core.dtypes import int64
from ruda.kernels.dsl import Value, maximum, minimum, where
from ruda.kernels.dsl.arguments import index, size
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div

# The loop over a window of up to this many taps is unrolled, at the price of a kernel for each number.
_MOST_UNROLLED = 3


class Span(NamedTuple):
    """One window: the coordinates from `start + skipped` up to `stop`, all inside the image.

    `taps` lists them instead, where their number is compiled in. It may repeat one, and a sum takes only those that
    are `present`. `weight` takes a tap's number and its coordinate. `share` is what an average divides by.
    """

    start: Value
    stop: Value
    step: Index = 1
    skipped: Index = 0
    taps: tuple[Value, ...] | None = None
    present: tuple[Value, ...] | None = None
    weight: Callable[[Index, Value], Value] | None = None
    share: Value | None = None


class Window(Protocol):
    def span(self, position: Value) -> Span: ...


class Axis(NamedTuple):
    """A window, and what a planner needs to know of it.

    `taps` is how many inputs a typical output reads, and `reach(n)` bounds the run of inputs that `n` outputs need.
    `is_unrolled` promises that its spans list their taps, and that all of those are present.
    """

    window: Window
    taps: float
    reach: Callable[[int], int]
    is_unrolled: bool = False


def clamped_taps(origin: Value, count: int, length: Value) -> tuple[Value, ...]:
    return tuple(minimum(maximum(origin + tap, 0), length - 1) for tap in range(count))


@dataclass(frozen=True)
class Unchanged:
    def span(self, position: Value) -> Span:
        return Span(position, position + 1, taps=(position,))


UNCHANGED = Axis(Unchanged(), 1, lambda count: count, is_unrolled=True)


class Slide(NamedTuple):
    """So many `windows` at a regular stride, along an axis of `length` with `padding` before it."""

    length: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    windows: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_identity(self) -> bool:
        return self.kernel == self.stride == 1


class Counted(NamedTuple):
    """An average divides by how much of its window lies between `low` and `high`, or by `instead` if that is not 0."""

    low: Index
    high: Index
    instead: Index = 0


@dataclass(frozen=True)
class Sliding:
    """Windows of one size at a regular stride, less their padding. Those of an average are `counted`."""

    length: Value
    stride: Value
    before: Value
    extent: Value
    dilation: Divisor | None
    taps: int | None
    counted: Counted | None
    is_masked: bool

    @staticmethod
    def axis(slide: Slide, counted: Counted | None = None) -> Axis:
        (length, kernel, stride, before, dilation, count), extent = slide, slide.extent
        taps = kernel if kernel <= _MOST_UNROLLED and dilation == 1 else None
        window = Sliding(
            length=size(length),
            stride=size(stride),
            before=size(before),
            extent=size(extent),
            dilation=None if dilation == 1 else Divisor.of(dilation),
            taps=taps,
            counted=counted and Counted(*(index(int(n)) for n in counted)),
            is_masked=bool(taps and counted and (before or (count - 1) * stride + extent > length)),
        )
        is_unrolled = bool(taps) and not window.is_masked
        return Axis(window, min(kernel, length), lambda n: min((n - 1) * stride + extent, length), is_unrolled)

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
        if self.taps is None:
            return span
        taps = clamped_taps(origin, self.taps, self.length)
        present = tuple(at == origin + tap for tap, at in enumerate(taps)) if self.is_masked else None
        return span._replace(taps=taps, present=present)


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
    taps: int | None

    @staticmethod
    def axis(count: int, extent: int, stride: int, before: int, share: int | None = None) -> Axis:
        taps = ceil_div(extent, stride)
        divisor, unrolled = None if share is None else index(share), taps if taps <= _MOST_UNROLLED else None
        window = Covering(size(count), Divisor.of(stride), size(before), size(extent), divisor, unrolled)
        return Axis(window, min(taps, count), lambda some: min(ceil_div(some - 1, stride) + taps, count))

    def span(self, position: Value) -> Span:
        last, within = self.stride.divmod(position + self.before)
        if self.taps is None:
            start, _ = self.stride.divmod(maximum(position + self.before + self.stride.size - self.extent, 0))
            return Span(minimum(start, self.count), minimum(last + 1, self.count), share=self.share)
        taps = clamped_taps(last - (self.taps - 1), self.taps, self.count)
        backs = zip(range(self.taps - 1, -1, -1), taps, strict=True)
        present = tuple((at == last - back) & (within + back * self.stride.size < self.extent) for back, at in backs)
        return Span(taps[0], taps[-1] + 1, taps=taps, present=present, share=self.share)
