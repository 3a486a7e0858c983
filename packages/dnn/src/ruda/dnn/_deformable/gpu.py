"""The GPU schedule of sampling: a team of neighbouring threads moves the channels of one sample."""

from __future__ import annotations

from ruda.core import Metadata
from ruda.dnn._deformable.geometry import Geometry
from ruda.dnn._deformable.samples import Interpolation, Sampler, blend
from ruda.kernels import Runtime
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
from ruda.kernels.dsl._kernel import Launch
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.skeletons.axes import GPU_ACCESS_BYTES, Shape, ceil_div, gpu_group, is_aligned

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


def channel_lanes(image: Metadata, columns: Metadata, run: int) -> int:
    """How many channels make one aligned access, both in the image and in the columns."""
    lanes = GPU_ACCESS_BYTES // columns.dtype.itemsize
    return lanes if run % lanes == 0 and is_aligned(image, 1, lanes) else 1


def plan_interpolate(
    runtime: Runtime, offset: Metadata, mask: Metadata | None, image: Metadata, columns: Metadata,
    offset_grad: Metadata | None, mask_grad: Metadata | None, *, geometry: Geometry, fills: bool,
) -> Launch:  # fmt: skip
    """See `Interpolation`."""
    sampler, threads = Sampler.of(geometry, offset, mask, image), gpu_group(runtime)
    run = on_host(sampler.run)
    lanes = channel_lanes(image, columns, run)
    team_bits = (min(run // lanes, _TEAM_BYTES // (lanes * columns.dtype.itemsize), threads) - 1).bit_length()
    grid = ceil_div(on_host(sampler.count) << team_bits, threads), geometry.taps, geometry.offset_groups
    return deform_interpolate_gpu._bind(
        runtime, grid[0] * grid[1] * grid[2], threads, 30.0 * columns.size,
        sampler=sampler, work=Interpolation.of(image, columns, offset_grad, mask_grad, fills), grid=Shape.of(grid),
        team_bits=size(team_bits), lanes=lanes,
    )  # fmt: skip
