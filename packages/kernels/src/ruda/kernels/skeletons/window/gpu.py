"""Windows on a GPU: a thread for each position of a few channels, with neighbouring threads on neighbouring results."""

from __future__ import annotations

import math

from ruda.core.metadata import is_channels_last
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Value, global_id, kernel, minimum, unrolled
from ruda.kernels.dsl.arguments import size
from ruda.kernels.dsl.intrinsics import as_value, assume_nonnegative
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Shape, ceil_div, dot
from ruda.kernels.skeletons.steps import Step
from ruda.kernels.skeletons.window.problem import Problem, Task

# Channels that cannot be read as a vector still share the work of finding their window.
_SCALARS = 4
_THREADS_PER_UNIT = 2048
# In the units of `cost`, which are accesses that hit the cache.
LAUNCH_COST = 1e7
_MEMORY_COST = 4


@kernel(distinct_buffers=True)
def window_gpu(
    problem: Problem, threads: Shape, count: Value, packs: Value, channels: Value, vectors: int, channels_last: bool
) -> None:
    if global_id() >= count:
        return
    batch, *rest = map(as_value, threads.coordinates(global_id()))
    pack, lanes = rest.pop() if channels_last else rest.pop(0), problem.lanes
    target = list(map(assume_nonnegative, rest))
    own = [(pack + v * packs) * lanes for v in unrolled(vectors)]
    sources = [x.bundle(batch, [own[0], *(minimum(c, channels - lanes) for c in own[1:])]) for x in problem.inputs]
    results = problem.results(sources, target, [w.span(at) for w, at in zip(problem.windows, target, strict=True)])
    for v in unrolled(vectors):
        if v == 0 or own[v] < channels:
            for out, value in zip(problem.outputs, results[v], strict=True):
                at = batch * out.batch + own[v] * out.channel + dot(target, out.spatial)
                axes.store_lanes(out.data, at, out.channel, value, lanes, problem.aligned)


def cost(runtime: Runtime, task: Task) -> float:
    x, out = task.inputs[0], task.outputs[0]
    threads = max(out.size, _THREADS_PER_UNIT * runtime.limits.compute_units)
    return threads * task.taps + _MEMORY_COST * (x.size + out.size)


def plan(runtime: Runtime, task: Task) -> Step:
    out = task.outputs[0]
    (batch, channels, *spatial), channels_last = out.shape, is_channels_last(out)
    lanes, vectors = axes.GPU_ACCESS_BYTES // out.dtype.itemsize, 1
    in_vectors = all(x.strides[1] == 1 and axes.is_aligned(x, 1, lanes) for x in (*task.inputs, *task.outputs))
    if not (channels_last and channels % lanes == 0 and in_vectors):
        lanes, vectors = 1, _SCALARS
    packs = ceil_div(channels, lanes * vectors)
    threads = (batch, *spatial, packs) if channels_last else (batch, packs, *spatial)
    count, group = math.prod(threads), axes.gpu_group(runtime)
    return window_gpu._bind(
        runtime, ceil_div(count, group), group, task.work,
        problem=task.problem(lanes, lanes > 1), threads=Shape.of(threads), count=size(count), packs=size(packs),
        channels=size(channels), vectors=vectors, channels_last=channels_last,
    )  # fmt: skip
