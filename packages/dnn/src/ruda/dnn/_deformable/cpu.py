"""The CPU schedule. Samples are located with positions across the lanes, and moved with channels across them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.dnn._carries import Carries, chosen
from ruda.dnn._deformable.samples import Array, Interpolation, Sampler, blend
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
from ruda.kernels.dsl.arguments import on_host, pointer, ref_of, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, ceil_div, cpu_lanes, cpu_share, lane_numbers

_LEAST_ELEMENTS = 2**14
_ALL_CORNERS, _BOTH_CORNERS = 0b1111, 0b11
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


class _Vectors(NamedTuple):
    """`width` samples are located at once, and the channels of each are moved `lanes` at a time.

    A run of one vector needs no loop, which would cost more than its body. If a run `is_ragged`, its last vector
    steps back over the one before.
    """

    width: int
    lanes: int
    is_single: bool
    is_ragged: bool

    @staticmethod
    def of(runtime: Runtime, sampler: Sampler, columns: Metadata) -> _Vectors:
        width, run = cpu_lanes(runtime, columns.dtype), on_host(sampler.run)
        lanes = min(width, axes.power_of_two_below(run))
        return _Vectors(width, lanes, run < 2 * lanes, run % lanes != 0)

    @device
    def fold(self, step: Callable[[Any, Index, Value | bool], Any], state: Any, run: Value) -> Any:
        """`state = step(state, channel, is_new)` for each vector, where `is_new` marks the lanes not seen before."""
        if self.is_single:
            state = step(state, 0, True)
        else:
            for at in range(0, run - run % self.lanes, self.lanes):
                state = step(state, at, True)
        if self.is_ragged:
            state = step(state, run - self.lanes, lane_numbers(self.lanes) >= self.lanes - run % self.lanes)
        return state


def _move_run(
    work: Interpolation,
    corners: list[Pointer],
    inside: Value | None,
    weights: list[Value],
    column: Pointer,
    run: Value,
    vectors: _Vectors,
) -> list[Value]:
    """Do one sample's channels, and give each corner's dot product with the gradient, spread over the lanes."""

    def step(dots: list[Value], at: Index, is_new: Value | bool) -> list[Value]:
        values = [corner.load(at, vectors.lanes) for corner in corners]
        if inside is not None:
            # A weight of zero would not do: the pixel that stands in for a corner may be infinite.
            values = [where(inside & (1 << bit) != 0, value, 0) for bit, value in enumerate(values)]
        if work.differentiates:
            grad = column.load(at, vectors.lanes)
            dots = [where(is_new, dot + grad * value, dot) for dot, value in zip(dots, values, strict=True)]
        if work.fills:
            column.store(at, blend(weights, values))
        return dots

    return list(vectors.fold(step, [constant(0, column.dtype, vectors.lanes)] * 4, run))


def _totals(vectors: list[Value]) -> Value:
    """The sums of the lanes of four vectors, in a third of the steps that four reductions take."""

    def pairs(a: Value, b: Value) -> Value:
        evens = [quad + at for quad in range(0, a.lanes, 4) for at in (0, 2, a.lanes, a.lanes + 2)]
        return shuffle(a, b, evens) + shuffle(a, b, [lane + 1 for lane in evens])

    if vectors[0].lanes < 4:
        return vector([reduce_lanes(each, operator.add) for each in vectors])
    total = pairs(pairs(*vectors[:2]), pairs(*vectors[2:]))
    while (half := total.lanes // 2) >= 4:
        total = shuffle(total, total, range(half)) + shuffle(total, total, range(half, 2 * half))
    return total


@kernel(distinct_buffers=True)
def deform_interpolate_cpu(sampler: Sampler, work: Interpolation, share: Value, vectors: _Vectors) -> None:
    width = vectors.width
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
                *offsets, flags = _spill([*pixels, _bits(sample.inside(), pixels[0])])
                shares = _spill(sample.weights())
                image = work.image.data + group * sampler.run
                for lane in range(count):
                    corners, weights = [image + offset[lane] for offset in offsets], [each[lane] for each in shares]
                    column = work.columns + sampler.column(first + lane, tap, group)
                    if flags[lane] == _ALL_CORNERS:
                        sums = _move_run(work, corners, None, weights, column, sampler.run, vectors)
                    else:
                        sums = _move_run(work, corners, flags[lane], weights, column, sampler.run, vectors)
                    if work.differentiates:
                        dots.store(4 * lane, _totals(sums))
                if work.differentiates:
                    for lane in range(count, width):
                        dots.store(4 * lane, dots.load(4 * (count - 1), 4))
                    by_corner = [vector([dots[4 * at + corner] for at in unrolled(width)]) for corner in unrolled(4)]
                    work.write_gradients(position, group * sampler.taps + tap, sample.gradients(by_corner))


def _add_run(pixels: list[Pointer], weights: list[Value], column: Pointer, run: Value, vectors: _Vectors) -> None:
    def step(_: None, at: Index, is_new: Value | bool) -> None:
        grad = column.load(at, vectors.lanes)
        for pixel, weight in zip(pixels, weights, strict=True):
            before = pixel.load(at, vectors.lanes)
            pixel.store(at, where(is_new, before + weight * grad, before))

    vectors.fold(step, None, run)


def _row(corners: list[Value], side: Value) -> list[Value]:
    """The top two of four corners where `side` is 0, else the bottom two."""
    return [where(side == 0, top, bottom) for top, bottom in zip(corners[:2], corners[2:], strict=True)]


@kernel(distinct_buffers=True)
def deform_scatter_cpu(
    sampler: Sampler,
    sums: Array,
    columns: Pointer,
    carries: Carries,
    per_image: Value,
    owners: Value,
    vectors: _Vectors,
) -> None:
    """A work-group owns every `owners`-th row of one image, which shares out the work wherever the samples fall."""
    number, owner = divmod(group_id(), owners)
    last, width = (number + 1) * per_image, vectors.width
    carried = carries.cleared(group_id())
    for first in range(number * per_image, last, width):
        position = sampler.positions.coordinates(minimum(first + lane_numbers(width), last - 1))
        for tap in range(sampler.taps):
            for group in range(sampler.groups):
                sample = sampler.sample(position, tap, group)
                image = sums.data + group * sampler.run
                # Only a sole owner has both rows of a sample.
                for turn in range(0, 2, owners):
                    side = ((owner - sample.y.low) & (owners - 1)) + turn
                    inside = where(side < 2, (_bits(sample.inside(), side) >> (2 * (side & 1))) & _BOTH_CORNERS, 0)
                    *offsets, flags = _spill([*_row(sample.pixels(sums, number), side), inside])
                    shares = _spill(_row(sample.weights(), side))
                    for lane in range(minimum(last - first, width)):
                        pixels, weights = [image + offset[lane] for offset in offsets], [each[lane] for each in shares]
                        column = columns + sampler.column(first + lane, tap, group)
                        if flags[lane] == _BOTH_CORNERS:
                            _add_run(pixels, weights, column, sampler.run, vectors)
                        elif flags[lane] != 0:
                            is_left = flags[lane] == 1
                            pixel, weight = where(is_left, pixels[0], pixels[1]), where(is_left, weights[0], weights[1])
                            _add_run([pixel], [weight], column, sampler.run, vectors)
                    due = chosen(((first - number * per_image) // width * sampler.taps + tap) * sampler.groups + group)
                    if due < minimum(last - first, width) and flags[due] != 0:
                        for offset in offsets:
                            carried.carry(sums.data, offset[due] + group * sampler.run, 1, sampler.run)
    carried.finish(sums.data, 1, sampler.run)


def emit_interpolate(plan: Builder, sampler: Sampler, work: Interpolation) -> None:
    """Do `work` for each sample of a block."""
    count, columns = on_host(sampler.count), ref_of(work.columns)
    vectors = _Vectors.of(plan.runtime, sampler, columns)
    share = axes.round_up(cpu_share(plan.runtime, count, _LEAST_ELEMENTS * count // columns.size), vectors.width)
    plan.launch(
        deform_interpolate_cpu,
        ceil_div(count, share),
        1,
        30.0 * columns.size,
        sampler=sampler,
        work=work,
        share=size(share),
        vectors=vectors,
    )


def emit_scatter(plan: Builder, sampler: Sampler, sums: Ref, columns: Ref) -> None:
    """Add the gradient of the columns to `sums`, an image whose channels are adjacent."""
    images, cores, owners = sums.shape[0], plan.runtime.limits.compute_units, 1
    while owners < _MOST_ROW_OWNERS and images * owners % cores and images * owners < 4 * cores:
        owners *= 2
    per_image, vectors = on_host(sampler.count) // images, _Vectors.of(plan.runtime, sampler, columns)
    samples = axes.round_up(per_image, vectors.width) * on_host(sampler.taps) * on_host(sampler.groups)
    carries = Carries.of(plan, images * owners, samples, 4, on_host(sampler.run), sums.dtype)
    plan.launch(
        deform_scatter_cpu,
        images * owners,
        1,
        30.0 * columns.size,
        sampler=sampler,
        sums=Array.of(sums),
        columns=pointer(columns),
        carries=carries,
        per_image=size(per_image),
        owners=size(owners),
        vectors=vectors,
    )
