"""The direct kernels on a GPU. Neighbouring threads take items that are neighbours in memory."""

import math

from ruda.core.metadata import dense
from ruda.dnn.convolution._direct.layout import filter_order
from ruda.dnn.convolution._direct.sums import (
    MOST_SITES,
    correlate,
    correlation_arguments,
    partial_offsets,
    with_gradients,
)
from ruda.dnn.convolution._direct.walk import Item, Walk
from ruda.dnn.convolution._images import CHANNELS, WIDTH, Image, Result
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl import RegisterTile, Value, kernel
from ruda.kernels.dsl.arguments import on_host, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Shape, ceil_div, gpu_group

_LEAST_SITES, _THREADS_PER_UNIT = 8, 2**12


@kernel(distinct_buffers=True)
def direct_gpu(walk: Walk, filters: Image, result: Result, block: Value | None, items: Shape) -> None:
    site, unit = walk.thread(items)
    if (site < walk.sites) & (unit < walk.units):
        walk.visit(site, unit, lambda item: correlate(walk, filters, result, block, item))


@kernel(distinct_buffers=True)
def direct_weights_gpu(walk: Walk, grad: Image, partials: Image, items: Shape, chunks: Value) -> None:
    """A thread keeps the sums of one line of taps in registers, and takes every `chunks`-th site."""
    chunk, unit, outer, channel = walk.thread(items)
    channel_in_group = 0 if isinstance(walk.inputs, int) else channel
    sums = RegisterTile(walk.strip.kernel, 1, walk.dtype, walk.lanes.size)

    def add(item: Item) -> None:
        line = walk.line(item, outer)
        if line.inside:
            with_gradients(walk, grad, item, lambda add_line: add_line(line, channel_in_group, sums))

    def store(item: Item) -> None:
        for tap, offset in enumerate(partial_offsets(walk, partials, chunk, item, channel, outer)):
            partials.data.store(offset, sums[tap, 0], aligned=walk.lanes.size > 1)

    if outer < walk.outer_taps:
        for site in range(chunk, walk.sites, chunks):
            walk.visit(site, unit, add)
        walk.visit(0, unit, store)


def emit(plan: Builder, problem: Correlation, walk: Walk) -> None:
    items, group = (on_host(walk.sites), on_host(walk.units)), gpu_group(plan.runtime, 128)
    grid, shape = ceil_div(math.prod(items), group), Shape.of(items[::-1] if walk.lanes.along_width else items)
    arguments = correlation_arguments(problem, walk, aligned=walk.lanes.size > 1)
    plan.launch(direct_gpu, grid, group, 4.0 * problem.products, items=shape, **arguments)


def emit_partial_sums(plan: Builder, forward: Correlation, walk: Walk, most_chunks: int) -> Ref:
    """The gradient for `forward.filters` over each chunk of the sites, as `[chunk, G, O, C, *kernel]`."""
    sites, units, along_width = on_host(walk.sites), on_host(walk.units), walk.lanes.along_width
    lines = on_host(walk.outer_taps), forward.filters.shape[2]
    wanted = ceil_div(_THREADS_PER_UNIT * plan.runtime.limits.compute_units, units * math.prod(lines))
    chunks = min(max(min(wanted, sites // _LEAST_SITES), ceil_div(sites, MOST_SITES)), most_chunks)
    order = [1 + axis for axis in filter_order(forward.filters.ndim, across_groups=True)]
    layout = dense((chunks, *forward.filters.shape), walk.dtype, (*order, 0) if along_width else (0, *order))
    partials, group = plan.empty(layout), gpu_group(plan.runtime, 128)
    items = (*lines, *((units, chunks) if along_width else (chunks, units)))
    plan.launch(
        direct_weights_gpu,
        ceil_div(math.prod(items), group),
        group,
        4.0 * forward.products,
        walk=walk,
        grad=Image.of(forward.out, WIDTH if along_width else CHANNELS, walk.lanes.size > 1),
        partials=Image.of(partials, 0 if along_width else 2),
        items=Shape.of(items),
        chunks=size(chunks),
    )
    return partials
