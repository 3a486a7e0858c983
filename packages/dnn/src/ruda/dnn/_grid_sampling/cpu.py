"""The CPU schedule: the taps of a block of points are found in vectors, and then each point visits its channels.

The image's gradient is added up in the order of the points, by one work-group for each image and range of channels.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import compute_type, int32
from ruda.core.metadata import channels_last_order, is_dense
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
_COLOURS = 3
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
    def coordinates(self, first: Value, left: Value) -> list[Value]:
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
                coordinates = self.coordinates(image * self.count + block + i, length - i)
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
            channel = minimum(first, points.channels - lanes)
            values = points.read(x.data + (image * x.batch + channel), around, are_inside)
            target.store(channel, blend(values, around))

    points.each(x, image, start, stop, visit)


def _blend_inside(values: Sequence[Value], around: Around) -> Value:
    return blend([where(is_inside(taps), x, 0) for x, taps in zip(values, corners(around), strict=True)], around)


def _gathered(plane: Pointer, offsets: Pointer, width: int, run: int) -> list[Value]:
    """For each of `run` neighbouring elements, a vector with a lane for each of the `offsets`."""
    pieces = [plane.load(offsets[lane], run) for lane in range(width)]
    if run == 1:
        return [vector(pieces)]
    while len(pieces) > run:
        pieces = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    for _ in range(run.bit_length() - 1):
        pairs = list(zip(pieces[::2], pieces[1::2], strict=True))
        pieces = [shuffle(a, b, range(odd, 2 * width, 2)) for odd in (0, 1) for a, b in pairs]
    return pieces


@kernel(distinct_buffers=True)
def grid_gather_cpu(points: _Points, x: Channels, out: Channels, shares: Divisor, share: Value, run: int) -> None:
    """For channels that make no vector. The points stay across the lanes, and gather a `run` of pixels at a time."""
    (image, start, stop), width, rank = points.own(shares, share), points.width, len(x.spatial)
    count, dtype = points.sampler.taps**rank * width, compute_type(x.data.dtype)
    offsets, values = local_array(points.count.dtype, count), local_array(dtype, count)
    for first in range(start, stop, width):
        coordinates = points.coordinates(image * points.count + first, stop - first)
        around = [points.sampler.along(axis, coordinates[axis]) for axis in unrolled(rank)]
        left = minimum(around[-1][0].pixel, points.sampler.lengths[-1] - run)
        for corner, taps in enumerate(corners(around)[::run]):
            pixels = [*(tap.pixel for tap in taps[:-1]), taps[-1].pixel if run == 1 else left]
            offsets.store(corner * run * width, axes.dot(pixels, x.spatial))
        for channel in range(points.channels):
            plane = x.data + (image * x.batch + channel * x.channel)
            for at in range(0, count, run * width):
                for pixel, gathered in enumerate(_gathered(plane, offsets + at, width, run)):
                    values.store(at + pixel * width, gathered)
            found = [values.load(at, width) for at in unrolled(0, count, width)]
            if run > 1:
                # At an edge both taps are one pixel of the pair.
                pairs = zip(found[::2], found[1::2], strict=True)
                found = [where(tap.pixel > left, high, low) for low, high in pairs for tap in around[-1]]
            samples = _blend_inside(found, around)
            target = out.data + (image * out.batch + channel * out.channel + first * out.spatial[0])
            if first + width <= stop and out.spatial[0] == 1:
                target.store(0, samples)
            else:
                values.store(0, samples)
                for lane in range(minimum(stop - first, width)):
                    target[lane * out.spatial[0]] = values[lane]


@kernel(distinct_buffers=True)
def grid_colours_cpu(points: _Points, x: Channels, out: Channels, shares: Divisor, share: Value) -> None:
    """`grid_gather_cpu` for dense pixels of three channels. One load of four takes a pixel; the last one steps back."""
    (image, start, stop), width, rank = points.own(shares, share), points.width, len(x.spatial)
    count, dtype = points.sampler.taps**rank * width, compute_type(x.data.dtype)
    offsets, values = local_array(points.count.dtype, count), local_array(dtype, _COLOURS * count)
    last = math.prod(points.sampler.lengths) * _COLOURS - 4
    for first in range(start, stop, width):
        coordinates = points.coordinates(image * points.count + first, stop - first)
        around = [points.sampler.along(axis, coordinates[axis]) for axis in unrolled(rank)]
        pixels = [axes.dot([tap.pixel for tap in taps], x.spatial) for taps in corners(around)]
        for corner, pixel in enumerate(pixels):
            offsets.store(corner * width, pixel)
        for at in range(0, count, width):
            is_last = offsets.load(at, width) > last
            offsets.store(at, minimum(offsets.load(at, width), last))
            four = _gathered(x.data + image * x.batch, offsets + at, width, 4)
            for channel in unrolled(_COLOURS):
                values.store(channel * count + at, where(is_last, four[channel + 1], four[channel]))
        for channel in unrolled(_COLOURS):
            found = [values.load(channel * count + corner * width, width) for corner in unrolled(len(pixels))]
            values.store(channel * count, _blend_inside(found, around))
        for lane in range(minimum(stop - first, width)):
            target = out.data + (image * out.batch + (first + lane) * out.spatial[0])
            for channel in unrolled(_COLOURS):
                target[channel * out.channel] = values[channel * count + lane]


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
    is_photo = channels == _COLOURS and math.prod(x.shape[2:]) > 1 and is_dense(x, channels_last_order(x.ndim))
    results: dict[str, Any] = {"out": at_points}
    if grid_grad is not None:
        chosen_kernel, results = grid_gradient_cpu, {"grad": at_points, "out": pointer(grid_grad)}
    elif lanes > 1:
        chosen_kernel = grid_sample_cpu
    elif is_photo and points.width >= 4:
        chosen_kernel = grid_colours_cpu
    else:
        in_pairs = points.sampler.taps == 2 and x.strides[-1] == 1 and x.shape[-1] > 1
        chosen_kernel, results["run"] = grid_gather_cpu, 2 if in_pairs else 1
    plan.launch(
        chosen_kernel,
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
