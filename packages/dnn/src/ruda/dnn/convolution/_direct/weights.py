"""A direct weight gradient: each chunk of the sites gives partial sums, which are then added in order."""

import functools
import math
from collections.abc import Callable

from ruda.core.metadata import dense
from ruda.dnn.convolution._direct import layout
from ruda.dnn.convolution._direct.correlate import filter_order
from ruda.dnn.convolution._direct.walk import Item, Line, Tasks, Uses, Walk
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image
from ruda.dnn.convolution._problems import GRAD, WEIGHT_GRAD, WeightGradient
from ruda.kernels import Runtime
from ruda.kernels.dsl import RegisterTile, Value, constant, device, group_id, kernel, unrolled, where
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.dsl.intrinsics import unrolled_if_known
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, gpu_group, lane_numbers
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels.skeletons.sum import plan_sum

_PARTIALS = WEIGHT_GRAD + 1
_MOST_BYTES = 2**24
# One running sum of more strips than this would lose accuracy.
_MOST_SITES = 2**9
_LEAST_GPU_SITES, _GPU_THREADS_PER_UNIT = 8, 2**12


# Adds the products of a line of inputs, in one channel, to a sum for each tap along it.
_AddLine = Callable[[Line, Index, RegisterTile], None]


@device
def _with_gradients(walk: Walk, grad: Image, item: Item, work: Callable[[_AddLine], None]) -> None:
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


def _places(walk: Walk, partials: Image, chunk: Index, item: Item, channel: Index, outer: Index) -> list[Index]:
    start = [chunk, item.group, item.output, channel]
    return [partials.at([*start, *walk.tap(outer, tap)]) for tap in range(walk.strip.kernel)]


@kernel(distinct_buffers=True)
def direct_weights_cpu(walk: Walk, grad: Image, partials: Image, tasks: Tasks) -> None:
    """An item's gradients stay in registers while the taps go by, and the partial sums stay in the cache."""
    chunk, lanes = tasks.grid.coordinates(group_id())[0], walk.lanes.size

    def clear(item: Item) -> None:
        for outer in range(walk.outer_taps):
            for channel in range(walk.inputs):
                for place in _places(walk, partials, chunk, item, channel, outer):
                    partials.data.store(place, constant(0, walk.dtype, lanes))

    def add_lines(item: Item, add_line: _AddLine) -> None:
        for outer in range(walk.outer_taps):
            line = walk.line(item, outer)
            if line.inside:
                walk.prefetch_inputs(line, item)
                for channel in unrolled_if_known(walk.inputs):
                    sums = RegisterTile(walk.strip.kernel, 1, walk.dtype, lanes)
                    add_line(line, channel, sums)
                    if walk.may_be_ragged and item.stale > 0:
                        for tap in unrolled(walk.strip.kernel):
                            sums[tap, 0] = where(lane_numbers(lanes) >= item.stale, sums[tap, 0], 0)
                    for tap, place in enumerate(_places(walk, partials, chunk, item, channel, outer)):
                        partials.data.store(place, partials.data.load(place, lanes) + sums[tap, 0])

    def add(item: Item) -> None:
        walk.prefetch_outputs(grad, item)
        _with_gradients(walk, grad, item, functools.partial(add_lines, item))

    for unit in range(*walk.task(tasks)[1]):
        walk.visit(0, unit, clear)
    walk.visit_task(tasks, add)


@kernel(distinct_buffers=True)
def direct_weights_gpu(walk: Walk, grad: Image, partials: Image, items: Shape, chunks: Value) -> None:
    """A thread keeps the sums of one line of taps in registers, and takes every `chunks`-th site."""
    chunk, unit, outer, channel = walk.thread(items)
    channel_in_group = 0 if isinstance(walk.inputs, int) else channel
    sums = RegisterTile(walk.strip.kernel, 1, walk.dtype, walk.lanes.size)

    def add(item: Item) -> None:
        line = walk.line(item, outer)
        if line.inside:
            _with_gradients(walk, grad, item, lambda add_line: add_line(line, channel_in_group, sums))

    def store(item: Item) -> None:
        for tap, place in enumerate(_places(walk, partials, chunk, item, channel, outer)):
            partials.data.store(place, sums[tap, 0], aligned=walk.lanes.size > 1)

    if outer < walk.outer_taps:
        for site in range(chunk, walk.sites, chunks):
            walk.visit(site, unit, add)
        walk.visit(0, unit, store)


def plan_weight_gradient(runtime: Runtime, problem: WeightGradient) -> Step:
    dtype, on_cpu = problem.dtype, runtime.schedule == "cpu"
    lanes = layout.choose_lanes(runtime, problem.forward(), dtype)
    forward = layout.with_strip_axis(problem.forward(), lanes)
    walk, out = layout.walk_of(runtime, forward, lanes, dtype), forward.filters
    grad = Image.of(GRAD, forward.out, WIDTH if lanes.along_width else CHANNELS, not on_cpu and lanes.size > 1)
    sites, units = on_host(walk.sites), on_host(walk.units)
    most_chunks = max(_MOST_BYTES // (out.size * dtype.itemsize), 1)
    lines = on_host(walk.outer_taps), out.shape[2]

    if on_cpu:
        tasks, chunks, columns = layout.cpu_tasks(
            runtime, walk, forward.products, range(ceil_div(sites, most_chunks), _MOST_SITES)
        )
    else:
        wanted = ceil_div(_GPU_THREADS_PER_UNIT * runtime.limits.compute_units, units * math.prod(lines))
        chunks = min(max(min(wanted, sites // _LEAST_GPU_SITES), ceil_div(sites, _MOST_SITES)), most_chunks)

    own = [1 + axis for axis in filter_order(out.ndim, lanes.per_group > 0 or not on_cpu)]
    partials = dense((chunks, *out.shape), dtype, (*own, 0) if lanes.along_width else (0, *own))
    arguments = {"walk": walk, "grad": grad, "partials": Image.of(_PARTIALS, partials, 0 if lanes.along_width else 2)}
    if on_cpu:
        launch = direct_weights_cpu._bind(
            runtime, chunks * columns, 1, 4.0 * forward.products, tasks=tasks, **arguments
        )
    else:
        items, group = (*lines, *((units, chunks) if lanes.along_width else (chunks, units))), gpu_group(runtime, 128)
        launch = direct_weights_gpu._bind(
            runtime, ceil_div(math.prod(items), group), group, 4.0 * forward.products,
            items=Shape.of(items), chunks=size(chunks), **arguments,
        )  # fmt: skip
    merge = plan_sum(runtime, partials, out, [0])
    return with_scratch(runtime, in_order(launch, picking(merge, _PARTIALS, WEIGHT_GRAD)), partials)
