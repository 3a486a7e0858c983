"""Where each sample falls and what its four corners weigh: the part of the kernels that both schedules share.

A sample is one tap of one offset group at one output position. *Columns* hold the samples of a block of
positions as `[image, row, column, tap, channel]`. Everything here works on scalars and on vectors of samples.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.dnn._deformable.geometry import Geometry
from ruda.kernels.dsl import Pointer, Value, constant, isnan, maximum, minimum, vector, where
from ruda.kernels.dsl.arguments import index, pointer, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, dot


@dataclass(frozen=True)
class Array:
    """An array of shape `[N, C, H, W]`."""

    data: Pointer
    strides: tuple[Value, ...]

    @staticmethod
    def of(x: Ref) -> Array:
        strides = (stride * (n > 1) for n, stride in zip(x.shape, x.strides, strict=True))
        return Array(pointer(x), tuple(map(index, strides)))

    def at(self, position: Sequence[Index]) -> Value:
        """The offset of the first channel of an image, a row and a column."""
        return as_value(dot(position, self.strides[:1] + self.strides[2:]))

    def read(self, position: Sequence[Index], channel: Index) -> Value:
        plane, at = self.data + channel * self.strides[1], self.at(position)
        return vector([plane[at[lane]] for lane in range(at.lanes)])

    def write(self, position: Sequence[Index], channel: Index, values: Value) -> None:
        plane, at = self.data + channel * self.strides[1], self.at(position)
        for lane in range(at.lanes):
            plane[at[lane]] = values[lane]


class Coordinate(NamedTuple):
    """A sample lies `fraction` of the way from pixel `low` to the next. Far outside, `low` is -2 or `length`."""

    low: Value
    fraction: Value
    length: Value

    def inside(self) -> list[Value]:
        return [(pixel >= 0) & (pixel < self.length) for pixel in (self.low, self.low + 1)]

    def nearest(self) -> list[Value]:
        return [minimum(maximum(pixel, 0), self.length - 1) for pixel in (self.low, self.low + 1)]

    def shares(self) -> list[Value]:
        return [1 - self.fraction, self.fraction]


@dataclass(frozen=True)
class _Axis:
    length: Value
    stride: Value
    dilation: Value
    origin: Value

    def coordinate(self, position: Index, tap: Index, offset: Value) -> Coordinate:
        # Whole pixels are added as integers, so that a fraction is as exact far from the origin as near it.
        dtype = self.length.dtype
        far = 2.0 ** (8 * dtype.itemsize - 2)
        shift = where((offset > -far) & (offset < far), offset, far)
        whole = shift.astype(dtype)
        whole = where(shift < whole.astype(shift.dtype), whole - 1, whole)
        low = self.origin + position * self.stride + tap * self.dilation + whole
        fraction = where(isnan(offset), offset, shift - whole.astype(shift.dtype))
        return Coordinate(minimum(maximum(low, -2), self.length), fraction, self.length)


class Sample(NamedTuple):
    """Corners are listed row by row."""

    y: Coordinate
    x: Coordinate
    mask: Value

    def inside(self) -> list[Value]:
        return [row & column for row in self.y.inside() for column in self.x.inside()]

    def pixels(self, image: Array, number: Index) -> list[Value]:
        """The offset of each corner in `image` or, for one outside it, of some pixel that is safe to read."""
        return [image.at((number, row, column)) for row in self.y.nearest() for column in self.x.nearest()]

    def weights(self) -> list[Value]:
        return [self.mask * row * column for row in self.y.shares() for column in self.x.shares()]

    def gradients(self, dots: Sequence[Value]) -> list[Value]:
        """Those of dy, dx and the mask, from each corner's dot product with the gradient of the sample."""
        (top, bottom), (left, right), (a, b, c, d) = self.y.shares(), self.x.shares(), dots
        return [
            self.mask * (left * (c - a) + right * (d - b)),
            self.mask * (top * (b - a) + bottom * (d - c)),
            top * (left * a + right * b) + bottom * (left * c + right * d),
        ]


@dataclass(frozen=True)
class Sampler:
    """The samples of one block."""

    offset: Array
    mask: Array | None
    axes: tuple[_Axis, _Axis]
    positions: Shape
    count: Value
    filter_width: Divisor
    taps: Value
    groups: Value
    # The channels of one offset group.
    run: Value
    # How far from the image a tap can lie. Being an index, it widens the others if it must.
    reach: Value

    @staticmethod
    def of(geometry: Geometry, offset: Ref, mask: Ref | None, image: Metadata, origin: Sequence[int]) -> Sampler:
        """`origin` is where in `image` the first tap of the block's first position lies."""
        g, positions = geometry, (offset.shape[0], *offset.shape[2:])
        y, x = (
            _Axis(size(image.shape[2 + a]), size(g.stride[a]), size(g.dilation[a]), index(origin[a])) for a in (0, 1)
        )
        spans = ((g.out_shape[2 + a] + 1) * g.stride[a] + g.kernel[a] * g.dilation[a] + g.before[a] for a in (0, 1))
        return Sampler(
            offset=Array.of(offset),
            mask=mask and Array.of(mask),
            axes=(y, x),
            positions=Shape.of(positions),
            count=size(math.prod(positions)),
            filter_width=Divisor.of(g.kernel[1]),
            taps=size(g.taps),
            groups=size(g.offset_groups),
            run=size(image.shape[1] // g.offset_groups),
            reach=size(max(spans) + max(image.shape[2:])),
        )

    def sample(self, position: Sequence[Index], tap: Index, group: Index) -> Sample:
        pair, along = group * self.taps + tap, self.filter_width.divmod(tap)
        y, x = (
            axis.coordinate(position[1 + a], along[a], self.offset.read(position, 2 * pair + a))
            for a, axis in enumerate(self.axes)
        )
        one = constant(1, compute_type(self.offset.data.dtype))
        return Sample(y, x, one if self.mask is None else self.mask.read(position, pair))

    def column(self, flat: Index, tap: Index, group: Index) -> Value:
        """Where the channels of a sample start in the columns."""
        return ((flat * self.taps + tap) * self.groups + group) * self.run


@dataclass(frozen=True)
class Interpolation:
    """One walk over the image, whose channels are adjacent, that serves two ends.

    If there is a gradient to write, it reads the gradient of the columns. If it `fills`, it then leaves the
    samples there instead.
    """

    image: Array
    columns: Pointer
    offset_grad: Array | None
    mask_grad: Array | None
    fills: bool

    @staticmethod
    def of(
        image: Ref, columns: Ref, offset_grad: Ref | None = None, mask_grad: Ref | None = None, *, fills: bool = True
    ) -> Interpolation:
        gradients = offset_grad and Array.of(offset_grad), mask_grad and Array.of(mask_grad)
        return Interpolation(Array.of(image), pointer(columns), *gradients, fills)

    @property
    def differentiates(self) -> bool:
        return self.offset_grad is not None or self.mask_grad is not None

    def write_gradients(self, position: Sequence[Index], pair: Index, gradients: Sequence[Value]) -> None:
        targets = (self.offset_grad, 2 * pair), (self.offset_grad, 2 * pair + 1), (self.mask_grad, pair)
        for (target, channel), values in zip(targets, gradients, strict=True):
            if target is not None:
                target.write(position, channel, values)


def blend(weights: Sequence[Value], corners: Sequence[Value]) -> Value:
    return weights[0] * corners[0] + weights[1] * corners[1] + weights[2] * corners[2] + weights[3] * corners[3]
