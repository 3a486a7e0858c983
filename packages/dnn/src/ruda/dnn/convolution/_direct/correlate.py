"""A direct correlation, transposed or not: an item's sums stay in registers while the taps go by."""

import math

from ruda.core import Metadata
from ruda.core.metadata import dense, is_dense
from ruda.dnn.convolution._direct import layout
from ruda.dnn.convolution._direct.walk import Item, Lanes, Tasks, Uses, Walk
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image, Result
from ruda.dnn.convolution._phases import plan_by_phase
from ruda.dnn.convolution._problems import FILTERS, Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import RegisterTile, Value, device, kernel, minimum, unrolled
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.dsl.intrinsics import unrolled_if_known
from ruda.kernels.skeletons.axes import Index, Shape, ceil_div, gpu_group
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.steps import Step, through_scratch

# Half filters with no more elements than this are widened as they are packed.
_MOST_WIDENED = 2**20
# One running sum of more terms than this would lose accuracy.
_MOST_TERMS = 2**10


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
                places = [
                    filters.at([item.group, item.output, channel, *walk.tap(outer, k)]) for k in unrolled(strip.kernel)
                ]
                weights = [filters.load(place, lanes.size) for place in places]

                def use(value: Value, uses: Uses, weights: list[Value] = weights) -> None:
                    for output, tap in uses:
                        sums[output, 0] += value * weights[tap]

                walk.read(line, channel, use)
    return sums


@device
def _correlate(walk: Walk, filters: Image, result: Result, block: Value | None, item: Item) -> None:
    """With a `block`, the outer taps are summed so many at a time."""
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


@kernel(distinct_buffers=True)
def direct_cpu(walk: Walk, filters: Image, result: Result, block: Value | None, tasks: Tasks) -> None:
    walk.visit_task(tasks, lambda item: _correlate(walk, filters, result, block, item))


@kernel(distinct_buffers=True)
def direct_gpu(walk: Walk, filters: Image, result: Result, block: Value | None, items: Shape) -> None:
    site, unit = walk.thread(items)
    if (site < walk.sites) & (unit < walk.units):
        walk.visit(site, unit, lambda item: _correlate(walk, filters, result, block, item))


def filter_order(axes: int, across_groups: bool) -> tuple[int, ...]:
    """The order in memory that puts the output channels of `[G, O, C, *kernel]` side by side."""
    return (*range(3, axes), 2, 0, 1) if across_groups else (0, *range(3, axes), 2, 1)


def _launch(runtime: Runtime, problem: Correlation, lanes: Lanes) -> Step:
    problem = layout.with_strip_axis(problem, lanes)
    walk = layout.walk_of(runtime, problem, lanes, problem.dtype)
    aligned = runtime.schedule == "gpu" and lanes.size > 1
    terms = math.prod(problem.filters.shape[2:])
    arguments = {
        "walk": walk,
        "filters": Image.of(FILTERS, problem.filters, 0 if lanes.per_group == 1 else 1, aligned),
        "result": Result.of(problem, WIDTH if lanes.along_width else CHANNELS, aligned),
        "block": size(max(on_host(walk.outer_taps) * _MOST_TERMS // terms, 1)) if terms > _MOST_TERMS else None,
    }
    if runtime.schedule == "cpu":
        tasks, rows, columns = layout.cpu_tasks(runtime, walk, problem.products)
        return direct_cpu._bind(runtime, rows * columns, 1, 4.0 * problem.products, tasks=tasks, **arguments)
    items, group = (on_host(walk.sites), on_host(walk.units)), gpu_group(runtime, 128)
    shape = Shape.of(items[::-1] if lanes.along_width else items)
    return direct_gpu._bind(
        runtime, ceil_div(math.prod(items), group), group, 4.0 * problem.products, items=shape, **arguments
    )


def _is_packed(filters: Metadata, lanes: Lanes) -> bool:
    is_ordered = is_dense(filters, filter_order(filters.ndim, lanes.per_group > 0)) and filters.offset % lanes.size == 0
    return is_ordered or lanes.size == 1


def plan(runtime: Runtime, problem: Correlation) -> Step:
    lanes, filters = layout.choose_lanes(runtime, problem, problem.dtype), problem.filters
    if not _is_packed(filters, lanes):
        dtype = problem.dtype if filters.size <= _MOST_WIDENED else filters.dtype
        packed = dense(filters.shape, dtype, filter_order(filters.ndim, lanes.per_group > 0))
        step = plan(runtime, problem._replace(filters=packed))
        return through_scratch(runtime, step, FILTERS, packed, before=plan_map(runtime, unchanged, packed, [filters]))
    if all(slide.stride == 1 for slide in problem.slides):
        return plan_by_phase(runtime, problem, lambda flipped: _launch(runtime, flipped, lanes))
    return _launch(runtime, problem, lanes)
