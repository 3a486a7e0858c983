"""Windows on a GPU: a thread for each position of a few channels, with neighbouring threads on neighbouring results."""

from __future__ import annotations

import math

from ruda.core.metadata import is_channels_last
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Value, global_id, kernel, minimum, unrolled
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value, assume_nonnegative
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Shape, ceil_div, dot
from ruda.kernels.skeletons.window.problem import Stencil, WindowProblem

# Channels that cannot be read as a vector still share the work of finding their window.
_SCALARS = 4
_THREADS_PER_UNIT = 2048
# In the units of `cost`, which are accesses that hit the cache.
LAUNCH_COST = 1e7
_MEMORY_COST = 4


@kernel(distinct_buffers=True)
def window_gpu(
    stencil: Stencil, threads: Shape, count: Value, packs: Value, channels: Value, vectors: int, channels_last: bool
) -> None:
    if global_id() >= count:
        return
    batch, *rest = map(as_value, threads.coordinates(global_id()))
    pack, lanes = rest.pop() if channels_last else rest.pop(0), stencil.lanes
    target = list(map(assume_nonnegative, rest))
    own = [(pack + v * packs) * lanes for v in unrolled(vectors)]
    sources = [x.bundle(batch, [own[0], *(minimum(c, channels - lanes) for c in own[1:])]) for x in stencil.inputs]
    results = stencil.results(sources, target, [w.span(at) for w, at in zip(stencil.windows, target, strict=True)])
    for v in unrolled(vectors):
        if v == 0 or own[v] < channels:
            for out, value in zip(stencil.outputs, results[v], strict=True):
                at = batch * out.batch + own[v] * out.channel + dot(target, out.spatial)
                axes.store_lanes(out.data, at, out.channel, value, lanes, stencil.aligned)


def cost(runtime: Runtime, problem: WindowProblem) -> float:
    x, out = problem.inputs[0], problem.outputs[0]
    threads = max(out.size, _THREADS_PER_UNIT * runtime.limits.compute_units)
    return threads * problem.taps + _MEMORY_COST * (x.size + out.size)


def emit(plan: Builder, problem: WindowProblem) -> None:
    out = problem.outputs[0]
    (batch, channels, *spatial), channels_last = out.shape, is_channels_last(out)
    lanes, vectors = axes.GPU_ACCESS_BYTES // out.dtype.itemsize, 1
    in_vectors = all(x.strides[1] == 1 and axes.is_aligned(x, 1, lanes) for x in (*problem.inputs, *problem.outputs))
    if not (channels_last and channels % lanes == 0 and in_vectors):
        lanes, vectors = 1, _SCALARS
    packs = ceil_div(channels, lanes * vectors)
    threads = (batch, *spatial, packs) if channels_last else (batch, packs, *spatial)
    count, group = math.prod(threads), axes.gpu_group(plan.runtime)
    plan.launch(
        window_gpu,
        ceil_div(count, group),
        group,
        problem.work,
        stencil=problem.stencil(lanes, lanes > 1),
        threads=Shape.of(threads),
        count=size(count),
        packs=size(packs),
        channels=size(channels),
        vectors=vectors,
        channels_last=channels_last,
    )
