"""The CPU schedule. Samples are located with positions across the lanes, and moved with channels across them."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.dnn._deformable.geometry import Geometry
from ruda.dnn._deformable.samples import COLUMNS, IMAGE, Array, Interpolation, Sampler, blend
from ruda.kernels import Runtime
from ruda.kernels._skeletons.axes import (
    Index,
    ceil_div,
    cpu_lanes,
    cpu_share,
    lane_numbers,
    power_of_two_below,
    round_up,
)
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
    unrolled,
    where,
)
from ruda.kernels.dsl._arguments import array, on_host, size
from ruda.kernels.dsl._kernel import Launch

_LEAST_ELEMENTS = 2**14
_ALL_CORNERS = 0b1111
# Every owner of rows looks at every sample, so more of them than this gain little.
_MOST_ROW_OWNERS = 16


def _spill(vectors: Sequence[Value]) -> list[Pointer]:
    """Vectors in memory, where a run-time loop can pick their lanes."""
    width = vectors[0].lanes
    table = local_array(vectors[0].dtype, len(vectors) * width)
    for row, values in enumerate(vectors):
        table.store(row * width, values)
    return [table + row * width for row in range(len(vectors))]


def _bits(flags: Sequence[Value], like: Value) -> Value:
    bits = constant(0, like.dtype, like.lanes)
    for bit, flag in enumerate(flags):
        bits |= where(flag, constant(1 << bit, like.dtype), 0)
    return bits


def _is_new(run: Value, lanes: int) -> Value:
    """The last vector of a run steps back over the one before. These are the lanes that it alone has."""
    return lane_numbers(lanes) >= lanes - run % lanes


@device
def _move_run(
    work: Interpolation, corners: list[Pointer], inside: Value | None, weights: list[Value], column: Pointer,
    run: Value, lanes: int,
) -> list[Value]:  # fmt: skip
    """Do one sample's channels, and give each corner's dot product with the gradient, spread over the lanes."""

    def step(dots: list[Value], at: Index, counted: Value | bool) -> list[Value]:
        values = [corner.load(at, lanes) for corner in corners]
        if inside is not None:
            # A weight of zero would not do: the pixel that stands in for a corner may be infinite.
            values = [where(inside & (1 << bit) != 0, value, 0) for bit, value in enumerate(values)]
        if work.differentiates:
            grad = column.load(at, lanes)
            dots = [where(counted, dot + grad * value, dot) for dot, value in zip(dots, values, strict=True)]
        if work.fills:
            column.store(at, blend(weights, values))
        return dots

    dots = [constant(0, column.dtype, lanes)] * 4
    for at in range(0, run - run % lanes, lanes):
        dots = step(dots, at, True)
    if lanes > 1 and run % lanes != 0:
        dots = step(dots, run - lanes, _is_new(run, lanes))
    return dots


@kernel(distinct_buffers=True, flush_denormals=True)
def deform_interpolate_cpu(sampler: Sampler, work: Interpolation, share: Value, width: int, lanes: int) -> None:
    dots = local_array(work.columns.dtype, 4 * width)
    last = minimum((group_id() + 1) * share, sampler.count)
    for first in range(group_id() * share, last, width):
        # Lanes past the end repeat the last position, and so write the same gradients again.
        position = sampler.positions.coordinates(minimum(first + lane_numbers(width), last - 1))
        count = minimum(last - first, width)
        for tap in range(sampler.taps):
            for group in range(sampler.groups):
                sample = sampler.sample(position, tap, group)
                pixels = sample.pixels(work.image, position[0])
                *places, flags = _spill([*pixels, _bits(sample.inside(), pixels[0])])
                shares = _spill(sample.weights())
                image = work.image.data + group * sampler.run
                for lane in range(count):
                    corners, weights = [image + place[lane] for place in places], [each[lane] for each in shares]
                    column = work.columns + sampler.column(first + lane, tap, group)
                    if flags[lane] == _ALL_CORNERS:
                        sums = _move_run(work, corners, None, weights, column, sampler.run, lanes)
                    else:
                        sums = _move_run(work, corners, flags[lane], weights, column, sampler.run, lanes)
                    if work.differentiates:
                        for corner in unrolled(4):
                            dots[corner * width + lane] = reduce_lanes(sums[corner], operator.add)
                if work.differentiates:
                    for lane in range(count, width):
                        for corner in unrolled(4):
                            dots[corner * width + lane] = dots[corner * width + count - 1]
                    gradients = sample.gradients([dots.load(corner * width, width) for corner in unrolled(4)])
                    work.write_gradients(position, group * sampler.taps + tap, gradients)


@device
def _add_run(pixel: Pointer, weight: Value, column: Pointer, run: Value, lanes: int) -> None:
    for at in range(0, run - run % lanes, lanes):
        pixel.store(at, pixel.load(at, lanes) + weight * column.load(at, lanes))
    if lanes > 1 and run % lanes != 0:
        before = pixel.load(run - lanes, lanes)
        pixel.store(run - lanes, where(_is_new(run, lanes), before + weight * column.load(run - lanes, lanes), before))


@kernel(distinct_buffers=True, flush_denormals=True)
def deform_scatter_cpu(
    sampler: Sampler, sums: Array, columns: Pointer, per_image: Value, owners: Value, width: int, lanes: int
) -> None:
    """A work-group owns every `owners`-th row of one image, which shares out the work wherever the samples fall."""
    number, owner = divmod(group_id(), owners)
    last = (number + 1) * per_image
    for first in range(number * per_image, last, width):
        position = sampler.positions.coordinates(minimum(first + lane_numbers(width), last - 1))
        for tap in range(sampler.taps):
            for group in range(sampler.groups):
                sample = sampler.sample(position, tap, group)
                own_side = (owner - sample.y.low) & (owners - 1)
                places, shares = _spill(sample.pixels(sums, number))[0], _spill(sample.weights())[0]
                flags, sides = _spill([_bits(sample.inside(), own_side), own_side])
                image = sums.data + group * sampler.run
                for lane in range(minimum(last - first, width)):
                    column = columns + sampler.column(first + lane, tap, group)
                    for left in range(2 * sides[lane], 4, 2 * owners):
                        for corner in (left, left + 1):
                            if (flags[lane] >> corner) & 1 != 0:
                                at = corner * width + lane
                                _add_run(image + places[at], shares[at], column, sampler.run, lanes)


def _vectors(runtime: Runtime, sampler: Sampler, columns: Metadata) -> dict[str, int]:
    width = cpu_lanes(runtime, columns.dtype)
    return {"width": width, "lanes": min(width, power_of_two_below(on_host(sampler.run)))}


def plan_interpolate(
    runtime: Runtime, offset: Metadata, mask: Metadata | None, image: Metadata, columns: Metadata,
    offset_grad: Metadata | None, mask_grad: Metadata | None, *, geometry: Geometry, fills: bool,
) -> Launch:  # fmt: skip
    """See `Interpolation`."""
    sampler = Sampler.of(geometry, offset, mask, image)
    count, vectors = on_host(sampler.count), _vectors(runtime, sampler, columns)
    share = round_up(cpu_share(runtime, count, _LEAST_ELEMENTS * count // columns.size), vectors["width"])
    return deform_interpolate_cpu._bind(
        runtime, ceil_div(count, share), 1, 30.0 * columns.size,
        sampler=sampler, work=Interpolation.of(image, columns, offset_grad, mask_grad, fills), share=size(share),
        **vectors,
    )  # fmt: skip


def plan_scatter(
    runtime: Runtime, offset: Metadata, mask: Metadata | None, sums: Metadata, columns: Metadata, *, geometry: Geometry
) -> Launch:
    """Add the gradient of the columns to `sums`, an image whose channels are adjacent."""
    sampler, images, cores = Sampler.of(geometry, offset, mask, sums), sums.shape[0], runtime.limits.compute_units
    owners = 1
    while owners < _MOST_ROW_OWNERS and images * owners % cores and images * owners < 4 * cores:
        owners *= 2
    return deform_scatter_cpu._bind(
        runtime, images * owners, 1, 30.0 * columns.size,
        sampler=sampler, sums=Array.of(IMAGE, sums), columns=array(COLUMNS, columns),
        per_image=size(on_host(sampler.count) // images), owners=size(owners), **_vectors(runtime, sampler, columns),
    )  # fmt: skip
