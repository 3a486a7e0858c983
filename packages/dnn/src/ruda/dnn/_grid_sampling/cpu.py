"""The CPU schedule: the taps of a block of points are found in vectors, and then each point visits its channels.

The image's gradient is added up in the order of the points, by one work-group for each image and range of channels.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import compute_type, int32
from ruda.dnn._carries import Carries, chosen
from ruda.dnn._grid_sampling.points import TAPS, Channels, Sampler, Sampling, Tap, blend, corners, is_inside
from ruda.kernels import Runtime
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    minimum,
    reduce_lanes,
    shuffle,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, channel_parts
from ruda.kernels.skeletons.streams import LINE_BYTES

_BLOCK = 64
_LEAST_READS = 2**13

Around = Sequence[Sequence[Tap]]


@dataclass(frozen=True)
class _Points:
    """Each image has `count` of them. `width` are located at a time, and a vector has `lanes` channels."""

    sampler: Sampler
    grid: Pointer
    count: Value
    channels: Value
    width: int
    lanes: int

    @device
    def _coordinates(self, first: Value, left: Value) -> list[Value]:
        """Those of each axis, for a vector of points of which only `left` may exist."""
        rank, width, at = len(self.sampler.lengths), self.width, self.grid + first * len(self.sampler.lengths)
        if rank == 2 and left >= width:
            return [shuffle(at.load(0, width), at.load(width, width), range(k, 2 * width, 2)) for k in (1, 0)]
        points = [minimum(lane, left - 1) * rank for lane in unrolled(width)]
        return [vector([at[point + k] for point in points]) for k in unrolled(rank - 1, -1, -1)]

    @device
    def each(
        self,
        x: Channels,
        image: Value,
        start: Value,
        stop: Value,
        visit: Callable[[Index, Around, bool], None],
        carry: Callable[[Around], None] | None = None,
    ) -> None:
        """Call `visit(point, taps, are_all_inside)`, and `carry(taps)` now and then. A pixel is an offset in `x`."""
        rank, count, dtype = len(self.sampler.lengths), self.sampler.taps, compute_type(self.grid.dtype)
        types = self.count.dtype, int32, dtype, dtype
        held, whole = [local_array(each, rank * count * _BLOCK) for each in types], local_array(int32, _BLOCK)

        def held_taps(i: Index) -> Around:
            taps = [Tap(*[table[row * _BLOCK + i] for table in held]) for row in unrolled(rank * count)]
            return [taps[axis * count : (axis + 1) * count] for axis in unrolled(rank)]

        for block in range(start, stop, _BLOCK):
            length = minimum(stop - block, _BLOCK)
            for i in range(0, length, self.width):
                coordinates = self._coordinates(image * self.count + block + i, length - i)
                found = [self.sampler.along(axis, coordinates[axis]) for axis in unrolled(rank)]
                taps = [tap._replace(pixel=tap.pixel * x.spatial[a]) for a in unrolled(rank) for tap in found[a]]
                whole.store(i, is_inside(taps).astype(int32))
                for row, tap in enumerate(taps):
                    for table, part in zip(held, tap, strict=True):
                        table.store(row * _BLOCK + i, part.astype(table.dtype))
            for i in range(length):
                around = held_taps(i)
                if whole[i] != 0:
                    visit(block + i, around, True)
                else:
                    visit(block + i, around, False)
            if carry is not None and chosen(block // _BLOCK) < length:
                carry(held_taps(chosen(block // _BLOCK)))

    def read(self, plane: Pointer, around: Around, are_inside: bool) -> list[Value]:
        loaded = [(plane.load(sum(tap.pixel for tap in taps), self.lanes), taps) for taps in corners(around)]
        return [value if are_inside else where(is_inside(taps) != 0, value, 0) for value, taps in loaded]

    def own(self, shares: Divisor, share: Value) -> tuple[Value, Value, Value]:
        """The work-group's image, and where its share of the points starts and stops."""
        image, number = shares.divmod(group_id())
        return image, number * share, minimum((number + 1) * share, self.count)

    def fresh(self, new: Value, old: Value | int, first: Index, channel: Index) -> Value:
        """`old` in the lanes before `first`, which a vector that stepped back to `channel` shares with another."""
        if self.lanes == 1:
            return new
        return where(axes.lane_numbers(self.lanes) >= as_value(first - channel).astype(int32), new, old)


@kernel(distinct_buffers=True)
def grid_sample_cpu(points: _Points, x: Channels, out: Channels, shares: Divisor, share: Value) -> None:
    (image, start, stop), lanes = points.own(shares, share), points.lanes

    def visit(point: Index, around: Around, are_inside: bool) -> None:
        target = out.data + (image * out.batch + point * out.spatial[0])
        for first in range(0, points.channels, lanes):
            channel = minimum(first, points.channels - lanes) if lanes > 1 else first
            values = points.read(x.data + (image * x.batch + channel * x.channel), around, are_inside)
            target.store(channel * out.channel, blend(values, around))

    points.each(x, image, start, stop, visit)


@kernel(distinct_buffers=True)
def grid_gradient_cpu(
    points: _Points, x: Channels, grad: Channels, out: Pointer, shares: Divisor, share: Value
) -> None:
    (image, start, stop), lanes, rank = points.own(shares, share), points.lanes, len(x.spatial)

    def visit(point: Index, around: Around, are_inside: bool) -> None:
        upstream = grad.data + (image * grad.batch + point * grad.spatial[0])
        dots = [constant(0, compute_type(out.dtype), lanes)] * len(corners(around))
        for first in range(0, points.channels, lanes):
            channel = minimum(first, points.channels - lanes) if lanes > 1 else first
            values = points.read(x.data + (image * x.batch + channel * x.channel), around, are_inside)
            factor = upstream.load(channel * grad.channel, lanes)
            sums = [total + factor * value for total, value in zip(dots, values, strict=True)]
            if channel != first:
                sums = [points.fresh(new, old, first, channel) for new, old in zip(sums, dots, strict=True)]
            dots = sums
        for axis in unrolled(rank):
            slope = reduce_lanes(blend(dots, around, axis), operator.add)
            out[(image * points.count + point) * rank + (rank - 1 - axis)] = slope

    points.each(x, image, start, stop, visit)


@kernel(distinct_buffers=True)
def grid_scatter_cpu(
    points: _Points, grad: Channels, sums: Channels, pixels: Value, carries: Carries, shares: Divisor, share: Value
) -> None:
    (image, number), lanes = shares.divmod(group_id()), points.lanes
    start, stop = number * share, where(number == shares.size - 1, points.channels, (number + 1) * share)
    planes, zero = sums.data + image * sums.batch, constant(0, sums.data.dtype, points.width)
    if lanes > 1:
        for pixel in range(pixels):
            for first in range(start, stop, lanes):
                planes.store(pixel * points.channels + minimum(first, stop - lanes), constant(0, zero.dtype, lanes))
    else:
        for plane in range(start, stop):
            for pixel in range(pixels):
                planes[plane * sums.channel + pixel * sums.spatial[-1]] = 0

    def visit(point: Index, around: Around, are_inside: bool) -> None:
        upstream = grad.data + (image * grad.batch + point * grad.spatial[0])
        for first in range(start, stop, lanes):
            channel = minimum(first, stop - lanes) if lanes > 1 else first
            factor = upstream.load(channel * grad.channel, lanes)
            factor = points.fresh(factor, 0, first, channel)
            for taps in corners(around):
                at, term = channel * sums.channel + sum(tap.pixel for tap in taps), math.prod(t.weight for t in taps)
                if are_inside or is_inside(taps) != 0:
                    planes.store(at, planes.load(at, lanes) + term * factor)

    def carry(around: Around) -> None:
        offsets = local_array(pixels.dtype, len(corners(around)))
        for corner, taps in enumerate(corners(around)):
            offsets[corner] = sum(tap.pixel for tap in taps)
        for corner in range(len(corners(around))):
            carried.carry(own, offsets[corner], sums.channel, stop - start)

    carried, own = carries.cleared(group_id()), planes + start * sums.channel
    points.each(sums, image, constant(0, pixels.dtype), points.count, visit, carry)
    carried.finish(own, sums.channel, stop - start)


def _points(runtime: Runtime, sampling: Sampling, x: Metadata) -> _Points:
    grid, samples, options, lanes = sampling
    width = axes.cpu_lanes(runtime, grid.dtype)
    return _Points(Sampler.of(x, options), pointer(grid), size(samples.shape[2]), size(x.shape[1]), width, lanes)


def emit_reading(plan: Builder, sampling: Sampling, x: Ref, grid_grad: Ref | None) -> None:
    """Write the samples of `x`; or, with `grid_grad`, read their gradient and write the grid's."""
    grid, samples, _, lanes = sampling
    points, (images, channels, count) = _points(plan.runtime, sampling, x), samples.shape
    share = axes.round_up(axes.cpu_share(plan.runtime, images * count, _LEAST_READS // max(channels, 1)), _BLOCK)
    shares = ceil_div(count, share)
    share, at_points = axes.round_up(ceil_div(count, shares), points.width), Channels.of(samples, lanes)
    results = {"out": at_points} if grid_grad is None else {"grad": at_points, "out": pointer(grid_grad)}
    plan.launch(
        grid_sample_cpu if grid_grad is None else grid_gradient_cpu,
        images * shares,
        1,
        400.0 * (samples.size + grid.size),
        points=points,
        x=Channels.of(x, lanes),
        shares=Divisor.of(shares),
        share=size(share),
        **results,
    )


def emit_scatter(plan: Builder, sampling: Sampling, sums: Ref) -> None:
    """Write the image's gradient to `sums`, which is dense and of the type that is computed in."""
    (_, grad, options, lanes), (images, channels, *lengths) = sampling, sums.shape
    unit = LINE_BYTES // sums.dtype.itemsize if sums.strides[1] == 1 else 1
    shares, share = channel_parts(plan.runtime, images, channels, unit)
    touched, widest = TAPS[options.mode] ** len(lengths), channels - (shares - 1) * share
    carries = Carries.of(plan, images * shares, axes.round_up(grad.shape[2], _BLOCK), touched, widest, sums.dtype)
    plan.launch(
        grid_scatter_cpu,
        images * shares,
        1,
        400.0 * (grad.size + sums.size),
        points=_points(plan.runtime, sampling, sums),
        grad=Channels.of(grad, lanes),
        sums=Channels.of(sums, lanes),
        pixels=size(math.prod(lengths)),
        carries=carries,
        shares=Divisor.of(shares),
        share=size(share),
    )
