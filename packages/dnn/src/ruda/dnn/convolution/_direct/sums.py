"""What the direct kernels of both schedules compute for an item. Its sums stay in registers while the taps go by."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ruda.dnn.convolution._direct.walk import Item, Line, Uses, Walk
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image, Result
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl import RegisterTile, Value, device, minimum, unrolled
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.dsl.intrinsics import unrolled_if_known
from ruda.kernels.skeletons.axes import Index

# One running sum of more terms of a correlation, or more strips of a weight gradient, would lose accuracy.
_MOST_TERMS, MOST_SITES = 2**10, 2**9


@device
def _sum_taps(walk: Walk, filters: Image, item: Item, first: Index, last: Value) -> RegisterTile:
    """The sums over these of the outer taps."""
    strip, lanes = walk.strip, walk.lanes
    sums = RegisterTile(strip.length, 1, walk.dtype, lanes.size)
    for outer in range(first, last):
        line = walk.line(item, outer)
        if line.inside:
            walk.prefetch_inputs(line, item)
            for channel in unrolled_if_known(walk.inputs):
                offsets = [
                    filters.at([item.group, item.output, channel, *walk.tap(outer, k)]) for k in unrolled(strip.kernel)
                ]
                weights = [filters.load(offset, lanes.size) for offset in offsets]

                def use(value: Value, uses: Uses, weights: list[Value] = weights) -> None:
                    for output, tap in uses:
                        sums[output, 0] += value * weights[tap]

                walk.read(line, channel, use)
    return sums


@device
def correlate(walk: Walk, filters: Image, result: Result, block: Value | None, item: Item) -> None:
    """Compute and store an item's outputs. With a `block`, the outer taps are summed so many at a time."""
    walk.prefetch_outputs(result.out, item)
    if block is None:
        sums = _sum_taps(walk, filters, item, 0, walk.outer_taps)
    else:
        sums = RegisterTile(walk.strip.length, 1, walk.dtype, walk.lanes.size)
        for first in range(0, walk.outer_taps, block):
            some = _sum_taps(walk, filters, item, first, minimum(first + block, walk.outer_taps))
            for output in unrolled(walk.strip.length):
                sums[output, 0] += some[output, 0]
    for output in unrolled(walk.strip.length):
        if walk.has_output(item, output):
            result.finish(walk.coordinates(item, output), sums[output, 0])


def correlation_arguments(problem: Correlation, walk: Walk, aligned: bool) -> dict[str, Any]:
    """On the host: the arguments of `correlate`, other than the item."""
    terms = math.prod(problem.filters.shape[2:])
    return {
        "walk": walk,
        "filters": Image.of(problem.filters, 0 if walk.lanes.per_group == 1 else 1, aligned),
        "result": Result.of(problem, WIDTH if walk.lanes.along_width else CHANNELS, aligned),
        "block": size(max(on_host(walk.outer_taps) * _MOST_TERMS // terms, 1)) if terms > _MOST_TERMS else None,
    }


# Adds the products of a line of inputs, in one channel, to a sum for each tap along it.
AddLine = Callable[[Line, Index, RegisterTile], None]


@device
def with_gradients(walk: Walk, grad: Image, item: Item, work: Callable[[AddLine], None]) -> None:
    """Call `work` with what adds a line to an item's sums.

    A strip that overhangs the end goes output by output. Gradients of zero could not stand for those past the end,
    since they would meet inputs that may not be finite.
    """
    strip, axis, lanes = walk.strip, walk.axes[walk.strip.axis], walk.lanes.size

    def load(output: Index) -> Value:
        return grad.load(grad.at(walk.coordinates(item, output)), lanes)

    def add_overhanging(line: Line, channel: Index, sums: RegisterTile) -> None:
        for output in range(axis.outputs - item.position[strip.axis]):
            value = load(output)
            for tap in unrolled(strip.kernel):
                distance = output * axis.stride.size + tap * axis.dilation
                if walk.has_input(line, distance):
                    sums[tap, 0] += walk.input(line, channel, distance) * value

    if walk.has_output(item, strip.length - 1):
        work(functools.partial(_add_strip, walk, [load(output) for output in unrolled(strip.length)]))
    else:
        work(add_overhanging)


def _add_strip(walk: Walk, grads: list[Value], line: Line, channel: Index, sums: RegisterTile) -> None:
    def use(value: Value, uses: Uses) -> None:
        for output, tap in uses:
            sums[tap, 0] += value * grads[output]

    walk.read(line, channel, use)


def partial_offsets(walk: Walk, partials: Image, chunk: Index, item: Item, channel: Index, outer: Index) -> list[Index]:
    """Where a chunk's partial sums for one line of taps lie."""
    start = [chunk, item.group, item.output, channel]
    return [partials.at([*start, *walk.tap(outer, tap)]) for tap in range(walk.strip.kernel)]
