"""The GPU schedule: a team of threads shares the channels of each point. The image's gradient is a sorted scatter."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core.dtypes import compute_type
from ruda.core.metadata import dense, is_channels_last, memory_order, narrow
from ruda.dnn import _gpu_scatter
from ruda.dnn._grid_sampling.points import Channels, Sampler, Sampling, Tap, blend, corners, is_inside
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    global_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes, boxes, emit_copy
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, dot
from ruda.kernels.skeletons.slicing import SPARE_BYTES
from ruda.kernels.skeletons.window import dense_view

# Eight threads of 16 bytes read a whole cache line. More would only find the same taps more often.
_LARGEST_TEAM = 8


@dataclass(frozen=True)
class _Teams:
    """There are `total` points, and `count` in each image. A team has `1 << bits` threads."""

    sampler: Sampler
    grid: Pointer
    x: Channels
    samples: Channels
    total: Value
    count: Divisor
    channels: Value
    bits: Value
    lanes: int

    def own(self) -> tuple[Value, Value]:
        """The thread's point, and its rank in the team."""
        return global_id() >> self.bits, global_id() & ((1 << self.bits) - 1)

    def locate(self, point: Value) -> tuple[Pointer, Pointer, list[list[Tap]]]:
        """The first channel of the point's image and of its sample, and its taps."""
        (image, number), samples = self.count.divmod(point), self.samples
        sample = samples.data + (image * samples.batch + number * samples.spatial[0])
        return self.x.data + image * self.x.batch, sample, self.sampler.around(self.grid, point)

    def read(self, image: Pointer, channel: Index, around: Sequence[Sequence[Tap]]) -> list[Value]:
        plane, lanes = image + channel * self.x.channel, self.lanes
        offsets = [(dot([tap.pixel for tap in taps], self.x.spatial), is_inside(taps)) for taps in corners(around)]
        return [where(inside, plane.load(at, lanes, aligned=lanes > 1), 0) for at, inside in offsets]


@kernel(distinct_buffers=True)
def grid_sample_gpu(teams: _Teams) -> None:
    (point, member), lanes = teams.own(), teams.lanes
    if point < teams.total:
        image, sample, around = teams.locate(point)
        for channel in range(member * lanes, teams.channels, lanes << teams.bits):
            value = blend(teams.read(image, channel, around), around)
            sample.store(channel * teams.samples.channel, value, aligned=lanes > 1)


@kernel(distinct_buffers=True)
def grid_gradient_gpu(teams: _Teams, out: Pointer) -> None:
    (point, member), lanes, rank = teams.own(), teams.lanes, len(teams.x.spatial)
    image, sample, around = teams.locate(minimum(point, teams.total - 1))
    dots = [constant(0, compute_type(out.dtype))] * len(corners(around))
    for channel in range(member * lanes, teams.channels, lanes << teams.bits):
        factor = sample.load(channel * teams.samples.channel, lanes, aligned=lanes > 1)
        products = [reduce_lanes(factor * value, operator.add) for value in teams.read(image, channel, around)]
        dots = list(map(operator.add, dots, products))
    parts = local_array(dots[0].dtype, rank * group_size())
    for axis in unrolled(rank):
        parts[axis * group_size() + local_id()] = blend(dots, around, axis)
    barrier()
    if member == 0 and point < teams.total:
        for axis in unrolled(rank):
            slope = constant(0, parts.dtype)
            for other in range(1 << teams.bits):
                slope += parts[axis * group_size() + local_id() + other]
            out[point * rank + (rank - 1 - axis)] = slope


def emit_reading(plan: Builder, sampling: Sampling, x: Ref, grid_grad: Ref | None) -> None:
    """Write the samples of `x`; or, with `grid_grad`, read their gradient and write the grid's."""
    (grid, samples, options, _), group = sampling, axes.gpu_group(plan.runtime)
    (images, channels, count), lanes = samples.shape, _gpu_scatter.vector_lanes(x, samples)
    team = min(axes.power_of_two_below(channels // (2 * lanes)), _LARGEST_TEAM, group) if is_channels_last(x) else 1
    teams = _Teams(
        sampler=Sampler.of(x, options),
        grid=pointer(grid),
        x=Channels.of(x, lanes),
        samples=Channels.of(samples, lanes),
        total=size(images * count),
        count=Divisor.of(count),
        channels=size(channels),
        bits=size(team.bit_length() - 1),
        lanes=lanes,
    )
    launch = ceil_div(images * count * team, group), group, 400.0 * (samples.size + grid.size)
    if grid_grad is None:
        plan.launch(grid_sample_gpu, *launch, teams=teams)
    else:
        plan.launch(grid_gradient_gpu, *launch, teams=teams, out=pointer(grid_grad))


@dataclass(frozen=True)
class _GridPoints(_gpu_scatter.Points):
    """Even where the padding folds a point's taps, they lie within as many pixels of the first as there are taps."""

    sampler: Sampler
    grid: Pointer

    def footprint(self, point: Value) -> _gpu_scatter.Footprint:
        def weight(taps: Sequence[Tap], pixel: Value) -> Value:
            reads = [tap.inside & (tap.pixel == pixel) for tap in taps]
            total = sum(where(is_read, tap.weight, 0) for is_read, tap in zip(reads, taps, strict=True))
            return where(functools.reduce(operator.or_, reads), total, math.nan)

        around = self.sampler.around(self.grid, point)
        anchor = [functools.reduce(minimum, (tap.pixel for tap in taps)) for taps in around]
        weights = [
            [weight(taps, first + step) for step in range(self.taps)]
            for taps, first in zip(around, anchor, strict=True)
        ]
        touches = (functools.reduce(operator.or_, (tap.inside for tap in taps)) for taps in around)
        return _gpu_scatter.Footprint(anchor, weights, functools.reduce(operator.and_, touches))


def emit_scatter(plan: Builder, sampling: Sampling, out: Ref, spare_bytes: int) -> None:
    """Write the image's gradient to `out`. It sorts a block of points at a time, to keep within `spare_bytes`.

    A block is some whole images, or a part of one.
    """
    (grid, grad, options, _), rank, dtype = sampling, out.ndim - 2, compute_type(out.dtype)
    (images, channels, count), sampler = grad.shape, Sampler.of(out, options)
    point_bytes, room = _gpu_scatter.point_bytes(rank, sampler.taps, dtype), SPARE_BYTES + spare_bytes
    # An image that comes in parts needs wide sums.
    sums_bytes = channels * dtype.itemsize * (dtype != out.dtype)
    image_bytes = math.prod(out.shape[2:]) * (_gpu_scatter.PIXEL_BYTES + sums_bytes)
    most = room // (image_bytes + count * point_bytes) * count or max(room - image_bytes, SPARE_BYTES) // point_bytes
    wide = None
    if most < count and dtype != out.dtype:
        wide = plan.empty(dense((1, *out.shape[1:]), dtype, memory_order(out)))
    for block in boxes((images, count), most):
        target = narrow(out, [0], block[:1])
        coordinates = narrow(dense_view(grid, (images, count, rank)), (0, 1), block)
        points = _GridPoints(taps=sampler.taps, are_clamped=True, sampler=sampler, grid=pointer(coordinates))
        _gpu_scatter.emit_scatter(plan, points, narrow(grad, (0, 2), block), wide or target, adds=block[1].start > 0)
        if wide and block[1].stop == count:
            emit_copy(plan, target, wide)
