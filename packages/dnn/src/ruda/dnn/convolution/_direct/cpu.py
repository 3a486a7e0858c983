"""The direct kernels on a CPU, with vectors across the channels. A work-group takes a block of items."""

import functools

from ruda.core.metadata import dense
from ruda.dnn.convolution._direct.layout import filter_order
from ruda.dnn.convolution._direct.sums import (
    MOST_SITES,
    AddLine,
    correlate,
    correlation_arguments,
    partial_offsets,
    with_gradients,
)
from ruda.dnn.convolution._direct.walk import Item, Tasks, Walk
from ruda.dnn.convolution._images import CHANNELS, Image, Result
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels import Runtime
from ruda.kernels.dsl import RegisterTile, Value, constant, group_id, kernel, unrolled, where
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.dsl.intrinsics import unrolled_if_known
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_share, lane_numbers

_LEAST_TASK_PRODUCTS = 2**17


@kernel(distinct_buffers=True)
def direct_cpu(walk: Walk, filters: Image, result: Result, block: Value | None, tasks: Tasks) -> None:
    walk.visit_task(tasks, lambda item: correlate(walk, filters, result, block, item))


@kernel(distinct_buffers=True)
def direct_weights_cpu(walk: Walk, grad: Image, partials: Image, tasks: Tasks) -> None:
    """An item's gradients stay in registers while the taps go by, and the partial sums stay in the cache."""
    chunk, lanes = tasks.grid.coordinates(group_id())[0], walk.lanes.size

    def clear(item: Item) -> None:
        for outer in range(walk.outer_taps):
            for channel in range(walk.inputs):
                for offset in partial_offsets(walk, partials, chunk, item, channel, outer):
                    partials.data.store(offset, constant(0, walk.dtype, lanes))

    def add_lines(item: Item, add_line: AddLine) -> None:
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
                    for tap, offset in enumerate(partial_offsets(walk, partials, chunk, item, channel, outer)):
                        partials.data.store(offset, partials.data.load(offset, lanes) + sums[tap, 0])

    def add(item: Item) -> None:
        walk.prefetch_outputs(grad, item)
        with_gradients(walk, grad, item, functools.partial(add_lines, item))

    for unit in range(*walk.task(tasks)[1]):
        walk.visit(0, unit, clear)
    walk.visit_task(tasks, add)


def _tasks(runtime: Runtime, walk: Walk, products: int, sites_range: range | None = None) -> tuple[Tasks, int, int]:
    """The tasks, and their numbers along the sites and the units. `sites_range` bounds the sites of each."""
    sites, units = on_host(walk.sites), on_host(walk.units)
    items = cpu_share(runtime, sites * units, _LEAST_TASK_PRODUCTS * sites * units // products)
    task_sites = max(items // units, 1)
    if sites_range is not None:
        task_sites = max(min(task_sites, sites_range.stop), sites_range.start)
    task_units = min(max(items // task_sites, 1), units)
    rows, columns = ceil_div(sites, task_sites), ceil_div(units, task_units)
    return Tasks(Shape.of((rows, columns)), size(task_sites), size(task_units)), rows, columns


def emit(plan: Builder, problem: Correlation, walk: Walk) -> None:
    tasks, rows, columns = _tasks(plan.runtime, walk, problem.products)
    arguments = correlation_arguments(problem, walk, aligned=False)
    plan.launch(direct_cpu, rows * columns, 1, 4.0 * problem.products, tasks=tasks, **arguments)


def emit_partial_sums(plan: Builder, forward: Correlation, walk: Walk, most_chunks: int) -> Ref:
    """The gradient for `forward.filters` over each chunk of the sites, as `[chunk, G, O, C, *kernel]`."""
    sites = range(ceil_div(on_host(walk.sites), most_chunks), MOST_SITES)
    tasks, chunks, columns = _tasks(plan.runtime, walk, forward.products, sites)
    order = [1 + axis for axis in filter_order(forward.filters.ndim, walk.lanes.per_group > 0)]
    partials = plan.empty(dense((chunks, *forward.filters.shape), walk.dtype, (0, *order)))
    images = {"grad": Image.of(forward.out, CHANNELS), "partials": Image.of(partials, 2)}
    plan.launch(direct_weights_cpu, chunks * columns, 1, 4.0 * forward.products, walk=walk, tasks=tasks, **images)
    return partials
