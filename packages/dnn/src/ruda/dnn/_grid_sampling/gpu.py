"""The GPU schedule of sampling and of the grid's gradient: a team of threads shares the channels of each point."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ruda.core import Metadata
from ruda.core.dtypes import compute_type
from ruda.core.metadata import is_channels_last
from ruda.dnn._grid_sampling.points import Channels, Options, Sampler, Tap, blend, corners, is_inside
from ruda.kernels import Runtime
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
from ruda.kernels.dsl.arguments import array, size
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div, dot
from ruda.kernels.skeletons.steps import Step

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
        """The thread's point, and its place in the team."""
        return global_id() >> self.bits, global_id() & ((1 << self.bits) - 1)

    def locate(self, point: Value) -> tuple[Pointer, Pointer, list[list[Tap]]]:
        """The first channel of the point's image and of its sample, and its taps."""
        (image, place), samples = self.count.divmod(point), self.samples
        sample = samples.data + (image * samples.batch + place * samples.spatial[0])
        return self.x.data + image * self.x.batch, sample, self.sampler.around(self.grid, point)

    def read(self, image: Pointer, channel: Index, around: Sequence[Sequence[Tap]]) -> list[Value]:
        plane, lanes = image + channel * self.x.channel, self.lanes
        places = [(dot([tap.pixel for tap in taps], self.x.spatial), is_inside(taps)) for taps in corners(around)]
        return [where(inside, plane.load(at, lanes, aligned=lanes > 1), 0) for at, inside in places]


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


def vector_lanes(*layouts: Metadata) -> int:
    """How many channels of each array one aligned access can take."""
    lanes = functools.reduce(min, (axes.GPU_ACCESS_BYTES // x.dtype.itemsize for x in layouts))
    in_vectors = all(x.strides[1] == 1 and axes.is_aligned(x, 1, lanes) for x in layouts)
    return lanes if in_vectors and layouts[0].shape[1] % lanes == 0 else 1


def plan_reading(
    runtime: Runtime, x: Metadata, grid: Metadata, samples: Metadata, grid_grad: Metadata | None, options: Options
) -> Step:
    """As in the CPU schedule."""
    (images, channels, count), lanes, group = samples.shape, vector_lanes(x, samples), axes.gpu_group(runtime)
    team = min(axes.power_of_two_below(channels // (2 * lanes)), _LARGEST_TEAM, group) if is_channels_last(x) else 1
    teams = _Teams(
        Sampler.of(x, options), array(1, grid), Channels.of(0, x, lanes), Channels.of(2, samples, lanes),
        size(images * count), Divisor.of(count), size(channels), size(team.bit_length() - 1), lanes,
    )  # fmt: skip
    launch = runtime, ceil_div(images * count * team, group), group, 400.0 * (samples.size + grid.size)
    if grid_grad is None:
        return grid_sample_gpu._bind(*launch, teams=teams)
    return grid_gradient_gpu._bind(*launch, teams=teams, out=array(3, grid_grad))
