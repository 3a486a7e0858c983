"""Windows on a CPU, with channels across the lanes. Images whose channels are planes go to `cpu_planar`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.dtypes import bool_
from ruda.core.metadata import is_channels_last
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Value, kernel, minimum, unrolled, where
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import ceil_div
from ruda.kernels.skeletons.streams import LINE_BYTES, is_worth_streaming
from ruda.kernels.skeletons.window import cpu_planar, cpu_rows
from ruda.kernels.skeletons.window.layouts import as_dense, with_adjacent_channels
from ruda.kernels.skeletons.window.problem import Stencil, WindowProblem
from ruda.kernels.skeletons.window.spans import Span
from ruda.kernels.skeletons.window.tiles import Tiles, box_sides, walk

_VECTORS = 4
_MOST_CHANNELS = 2048
_LEAST_READS = 2**14
# In the units of `cost`, which are about a cycle.
LAUNCH_COST = 2e4
_MEMORY_COST, _POSITION_COST, _TRANSPOSING_COST, _ROW_COST = 4, 3, 10, 32


@kernel(distinct_buffers=True)
def window_cpu(stencil: Stencil, tiles: Tiles, share: Value, channels: Value, streaming: Value, vectors: int) -> None:
    lanes = stencil.lanes
    for tile in range(*tiles.own()):
        batch, number, box = tiles.locate(tile)
        # The last set takes the channels that are left over.
        stop = where((number + 2) * share > channels, channels, (number + 1) * share)

        def visit(target: Sequence[Value], spans: Sequence[Span]) -> None:
            for first in range(number * share, stop, lanes * vectors):
                # The last vectors step back over those before, and write the same values again.
                own = [minimum(first + v * lanes, stop - lanes) for v in unrolled(vectors)]
                results = stencil.results([x.bundle(batch, own) for x in stencil.inputs], target, spans)
                for slot, out in enumerate([out.bundle(batch, own) for out in stencil.outputs]):
                    for start, result in zip(out.starts, results, strict=True):
                        out.pixel(target).stream(start, result[slot], streaming)

        walk(stencil.windows, box, visit)


def _vectors(runtime: Runtime, out: Metadata) -> tuple[int, int]:
    """The lanes of a vector, and how many vectors a position takes at a time."""
    lanes = min(axes.cpu_lanes(runtime, out.dtype), axes.power_of_two_below(out.shape[1]))
    if not is_channels_last(out):
        return 1, min(axes.power_of_two_below(out.shape[1]), _VECTORS)
    needed = ceil_div(out.shape[1], lanes)
    return lanes, ceil_div(needed, ceil_div(needed, _VECTORS))


def _direct_cost(runtime: Runtime, problem: WindowProblem) -> float:
    x, out = problem.inputs[0], problem.outputs[0]
    lanes, vectors = _vectors(runtime, out)
    computed = out.size // out.shape[1] * ceil_div(out.shape[1], lanes * vectors)
    moved = (min(x.size, 4 * problem.taps * out.size) + out.size) / axes.cpu_lanes(runtime, out.dtype)
    return computed * (problem.taps + _POSITION_COST) * (vectors + 2) * 0.7 + _MEMORY_COST * moved


def _planar_cost(runtime: Runtime, problem: WindowProblem) -> float:
    x, out = problem.inputs[0], problem.outputs[0]
    if is_channels_last(out) or not cpu_planar.fits(runtime, problem):
        return math.inf
    planes, (lanes, vectors) = out.shape[0] * out.shape[1], cpu_planar.vectors(runtime, out)
    sets = ceil_div(planes, lanes * vectors) / planes
    computing = sets * out.size * (problem.taps + _POSITION_COST) * (vectors + 2) * 0.7
    return computing + (x.size + out.size) * (sets * vectors * _TRANSPOSING_COST + _MEMORY_COST / lanes)


def _rows_cost(runtime: Runtime, problem: WindowProblem) -> float:
    x, out, cut = problem.inputs[0], problem.outputs[0], cpu_rows.cut_of(runtime, problem)
    if is_channels_last(out) or cut is None:
        return math.inf
    (*outer, last), rows = problem.axes, out.size // out.shape[-1]
    written, is_paired = cpu_rows.lanes_written(problem, cut.width)
    blocks = 1 if is_paired else ceil_div(out.shape[-1], written)
    across = ceil_div(x.shape[-1], cut.width) * 3 * math.prod(axis.taps for axis in outer)
    along = blocks * (last.taps * ceil_div(cut.sources, 2) + cut.sources + 2)
    tables = out.shape[-1] * (10 + 5 * last.taps)
    return rows * (across + along + _ROW_COST / cut.planes) + tables + _MEMORY_COST * (x.size + out.size) / cut.width


def cost(runtime: Runtime, problem: WindowProblem) -> float:
    return min(_direct_cost(runtime, problem), _planar_cost(runtime, problem), _rows_cost(runtime, problem))


def _emit_direct(plan: Builder, problem: WindowProblem) -> None:
    runtime, out = plan.runtime, problem.outputs[0]
    (batch, channels, *lengths), (lanes, vectors) = out.shape, _vectors(runtime, out)
    share = min(_MOST_CHANNELS, channels) if lanes > 1 else vectors
    sets = channels // share
    least = int(_LEAST_READS / (share * max(problem.taps, 1)))
    sides = box_sides(lengths, axes.cpu_share(runtime, batch * sets * math.prod(lengths), least))
    tiles, count = Tiles.of(runtime, batch, sets, sides, lengths, least // math.prod(sides))
    in_lines = lanes > 1 and channels % (lanes * vectors) == 0 == channels * out.dtype.itemsize % LINE_BYTES
    plan.launch(
        window_cpu,
        count,
        1,
        problem.work,
        stencil=problem.stencil(lanes),
        tiles=tiles,
        share=size(share),
        channels=size(channels),
        streaming=fixed(in_lines and is_worth_streaming((*problem.inputs, *problem.outputs)), bool_),
        vectors=vectors,
    )


def emit(plan: Builder, problem: WindowProblem) -> None:
    """Launch the cheapest of the three kernels. An input whose layout does not suit it is copied first."""
    kernels = {_emit_direct: _direct_cost, cpu_planar.emit: _planar_cost, cpu_rows.emit: _rows_cost}
    cheapest = min(kernels, key=lambda each: kernels[each](plan.runtime, problem))
    out = problem.outputs[0]
    if cheapest is not _emit_direct:
        problem = problem._replace(inputs=[as_dense(plan, x) for x in problem.inputs])
    elif is_channels_last(out):
        problem = problem._replace(inputs=[with_adjacent_channels(plan, x) for x in problem.inputs])
    cheapest(plan, problem)
