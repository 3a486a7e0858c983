"""The GPU schedule: a team of threads moves the channels of one sample. The image's gradient is a sorted scatter."""

from __future__ import annotations

from dataclasses import dataclass

from ruda.core.metadata import select_axes, split_axis
from ruda.dnn import _gpu_scatter
from ruda.dnn._deformable.samples import Interpolation, Sampler, blend
from ruda.kernels.dsl import (
    Value,
    barrier,
    constant,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.arguments import on_host, ref_of, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import GPU_ACCESS_BYTES, Shape, ceil_div, gpu_group, is_aligned
from ruda.kernels.skeletons.window import dense_view

# A team moves one cache line at a time. A larger one would only locate its sample more often.
_TEAM_BYTES = 128


@kernel(distinct_buffers=True)
def deform_interpolate_gpu(sampler: Sampler, work: Interpolation, grid: Shape, team_bits: Value, lanes: int) -> None:
    """A work-group takes one tap at neighbouring positions, whose offsets and pixels lie close together."""
    block, tap, group = grid.coordinates(group_id())
    team, dtype = 1 << team_bits, work.columns.dtype
    member = local_id() & (team - 1)
    flat = (block * group_size() + local_id()) >> team_bits
    position = sampler.positions.coordinates(minimum(flat, sampler.count - 1))
    sample = sampler.sample(position, tap, group)
    dots = [constant(0, dtype)] * 4
    if flat < sampler.count:
        corners = [work.image.data + (at + group * sampler.run) for at in sample.pixels(work.image, position[0])]
        column = work.columns + sampler.column(flat, tap, group)
        inside, weights = sample.inside(), sample.weights()
        for at in range(member * lanes, sampler.run, team * lanes):
            loaded = [corner.load(at, lanes, aligned=lanes > 1) for corner in corners]
            values = [where(counts, value, 0) for counts, value in zip(inside, loaded, strict=True)]
            if work.differentiates:
                grad = column.load(at, lanes, aligned=lanes > 1)
                for lane in unrolled(lanes):
                    dots = [dot + grad[lane] * value[lane] for dot, value in zip(dots, values, strict=True)]
            if work.fills:
                column.store(at, blend(weights, values), aligned=lanes > 1)

    if work.differentiates:
        partials = local_array(dtype, 3 * group_size())
        gradients = sample.gradients(dots)
        for which in unrolled(3):
            partials[which * group_size() + local_id()] = gradients[which]
        barrier()
        if (member == 0) & (flat < sampler.count):
            for other in range(local_id() + 1, local_id() + team):
                gradients = [total + partials[which * group_size() + other] for which, total in enumerate(gradients)]
            work.write_gradients(position, group * sampler.taps + tap, gradients)


def emit_interpolate(plan: Builder, sampler: Sampler, work: Interpolation) -> None:
    """Do `work` for each sample of a block."""
    threads, run, columns = gpu_group(plan.runtime), on_host(sampler.run), ref_of(work.columns)
    lanes = GPU_ACCESS_BYTES // columns.dtype.itemsize
    if run % lanes or not is_aligned(ref_of(work.image.data), 1, lanes):
        lanes = 1
    team_bits = (min(run // lanes, _TEAM_BYTES // (lanes * columns.dtype.itemsize), threads) - 1).bit_length()
    grid = ceil_div(on_host(sampler.count) << team_bits, threads), on_host(sampler.taps), on_host(sampler.groups)
    plan.launch(
        deform_interpolate_gpu,
        grid[0] * grid[1] * grid[2],
        threads,
        30.0 * columns.size,
        sampler=sampler,
        work=work,
        grid=Shape.of(grid),
        team_bits=size(team_bits),
        lanes=lanes,
    )


@dataclass(frozen=True)
class _Samples(_gpu_scatter.Points):
    """There is a list for each offset group of each image. `numbers` has the axes image, group, position and tap."""

    sampler: Sampler
    numbers: Shape
    per_image: Value

    def footprint(self, point: Value) -> _gpu_scatter.Footprint:
        image, group, flat, tap = self.numbers.coordinates(point)
        y, x, mask = self.sampler.sample(self.sampler.positions.coordinates(image * self.per_image + flat), tap, group)
        touches = (y.low >= -1) & (y.low < y.length) & (x.low >= -1) & (x.low < x.length)
        return _gpu_scatter.Footprint((y.low, x.low), ([mask * share for share in y.shares()], x.shares()), touches)


def emit_scatter(plan: Builder, sampler: Sampler, sums: Ref, columns: Ref) -> None:
    """Add the gradient of the columns to `sums`, an image whose channels are adjacent."""
    count, taps, groups, run = map(on_host, (sampler.count, sampler.taps, sampler.groups, sampler.run))
    images, per_image = sums.shape[0], count // sums.shape[0]
    numbers = Shape.of((images, groups, per_image, taps))
    samples = _Samples(taps=2, are_clamped=False, sampler=sampler, numbers=numbers, per_image=size(per_image))
    grad = select_axes(dense_view(columns, (images, per_image * taps, groups, run)), (0, 2, 3, 1))
    _gpu_scatter.emit_scatter(plan, samples, grad, split_axis(sums, 1, groups, run), adds=True)
