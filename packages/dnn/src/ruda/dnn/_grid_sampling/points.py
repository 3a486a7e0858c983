"""Where a point of the grid falls, and what the pixels around it weigh. This works on scalars and on vectors."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import bool_
from ruda.dnn._interpolation.filters import cubic_far, cubic_near
from ruda.kernels.dsl import Pointer, Value, constant, floor, isnan, maximum, minimum, where
from ruda.kernels.dsl.arguments import fixed, index, pointer, size
from ruda.kernels.dsl.intrinsics import call
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Index

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
PADDING_MODES = ("zeros", "border", "reflection")
_A = -0.75
# Farther than this, a coordinate is several pixels outside any image.
_FAR = 16.0


class Options(NamedTuple):
    mode: str
    padding_mode: str
    align_corners: bool


class Sampling(NamedTuple):
    """A contiguous `grid`, and its `samples` or their gradient, `[N, C, points]`.

    A CPU takes `lanes` channels at a time. Above 1, every array's channels must be adjacent.
    """

    grid: Ref
    samples: Ref
    options: Options
    lanes: int


class Tap(NamedTuple):
    """A pixel along one axis. It is safe to read even if the tap is not `inside`, and so stands for a zero.

    `slope` is the derivative of `weight` by the grid's coordinate.
    """

    pixel: Value
    inside: Value
    weight: Value
    slope: Value


def _weights(fraction: Value, taps: int) -> list[tuple[Value, Value]]:
    """Each tap's weight and its derivative, for a point that is `fraction` past a pixel."""
    one = constant(1, fraction.dtype, fraction.lanes)
    if taps < 4:
        return [(1 - fraction, -one), (fraction, one)] if taps == 2 else [(one, 0 * one)]

    def near(distance: Value, sign: int) -> tuple[Value, Value]:
        return cubic_near(distance, _A), (sign * 3 * (_A + 2) * distance - sign * 2 * (_A + 3)) * distance

    def far(distance: Value, sign: int) -> tuple[Value, Value]:
        return cubic_far(distance, _A), sign * _A * (distance - 2) * (3 * distance - 4)

    return [far(1 + fraction, 1), near(fraction, 1), near(1 - fraction, -1), far(2 - fraction, -1)]


@dataclass(frozen=True)
class Sampler:
    """Only the number of taps is compiled in. Axes are in the image's order, which is the reverse of the grid's."""

    taps: int
    lengths: tuple[Value, ...]
    pads_with_zeros: Value
    reflects: Value
    aligns_corners: Value

    @staticmethod
    def of(x: Metadata, options: Options) -> Sampler:
        flags = options.padding_mode == "zeros", options.padding_mode == "reflection", options.align_corners
        return Sampler(TAPS[options.mode], tuple(map(size, x.shape[2:])), *(fixed(flag, bool_) for flag in flags))

    def _folded(self, coordinate: Value) -> tuple[Value, Value]:
        """A finite coordinate that samples the same, and its derivative. Reflecting about -1 and 1 is exact."""
        coordinate = where(isnan(coordinate), where(self.pads_with_zeros, -_FAR, -1.0), coordinate)
        turned = where(abs(coordinate) < math.inf, coordinate - 4 * call("rint", 0.25 * coordinate), 0)
        coordinate = where(self.reflects, turned, coordinate)
        flips = self.reflects & (abs(coordinate) > 1)
        coordinate = where(flips, where(coordinate > 0, 2, -2) - coordinate, coordinate)
        coordinate = where(coordinate > _FAR, _FAR, where(coordinate < -_FAR, -_FAR, coordinate))
        return coordinate, where(flips, -1, constant(1, coordinate.dtype))

    def along(self, axis: int, given: Value) -> list[Tap]:
        length, dtype, (coordinate, sign) = self.lengths[axis], given.dtype, self._folded(given)
        last, spill = (length - 1).astype(dtype), where(self.aligns_corners, 0, 1)
        half, centre = 0.5 * (length - 1 + spill).astype(dtype), 0.5 * last
        # The whole pixels are taken off before rounding, so a fraction is as exact far from the origin as near it.
        low = floor(call("fma", coordinate, half, centre))
        low = where(call("fma", coordinate, half, centre - low) < 0, low - 1, low)
        fraction, slope = call("fma", coordinate, half, centre - low), sign * half
        low = where(low < -4, -4, where(low > last + 4, last + 4, low))
        if self.taps < 4:
            is_before = (low < 0) | ((low == 0) & (fraction == 0))
            is_clipped = ~self.pads_with_zeros & (is_before | (low >= last))
            low = where(is_clipped, where(is_before, 0, last), low)
            fraction, slope = where(is_clipped, 0, fraction), where(is_clipped, 0, slope)
        first = low.astype(length.dtype) - (self.taps == 4)
        if self.taps == 1:
            first += ((fraction > 0.5) | ((fraction == 0.5) & (first & 1 == 1))).astype(first.dtype)
        taps = []
        for tap, (weight, derivative) in enumerate(_weights(fraction, self.taps)):
            pixel = first + tap
            inside = (pixel >= 0) & (pixel < length)
            if self.taps == 4:
                mirrored = where(pixel < 0, -spill - pixel, 2 * length - 2 + spill - pixel)
                pixel, inside = where(self.reflects & ~inside, mirrored, pixel), inside | ~self.pads_with_zeros
            taps.append(Tap(minimum(maximum(pixel, 0), length - 1), inside, weight, derivative * slope))
        return taps

    def around(self, grid: Pointer, point: Index) -> list[list[Tap]]:
        """The taps along each axis, for one point of a contiguous grid."""
        rank = len(self.lengths)
        return [self.along(axis, grid[point * rank + (rank - 1 - axis)]) for axis in range(rank)]


@dataclass(frozen=True)
class Channels:
    """An array `[N, C, ...]`. In that of the points, the spatial axes are one."""

    data: Pointer
    batch: Value
    channel: Index
    spatial: tuple[Value, ...]

    @staticmethod
    def of(x: Ref, lanes: int) -> Channels:
        """With more than one lane, the channels are adjacent."""
        batch, channel, *spatial = x.strides
        return Channels(pointer(x), index(batch), 1 if lanes > 1 else index(channel), (*map(index, spatial),))


def corners(around: Sequence[Sequence[Tap]]) -> list[tuple[Tap, ...]]:
    """A tap of each axis, in row-major order."""
    return list(itertools.product(*around))


def is_inside(taps: Sequence[Tap]) -> Value:
    return functools.reduce(operator.and_, (tap.inside for tap in taps))


def blend(values: Sequence[Value], around: Sequence[Sequence[Tap]], by: int | None = None) -> Value:
    """The sample, from the value at each corner; or its derivative `by` the coordinate of an axis."""
    for axis, taps in reversed(list(enumerate(around))):
        factors, count = [tap.slope if axis == by else tap.weight for tap in taps], len(taps)
        lines = (values[first : first + count] for first in range(0, len(values), count))
        if count > 1:
            values = [functools.reduce(operator.add, map(operator.mul, line, factors)) for line in lines]
    return values[0]
