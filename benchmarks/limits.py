"""The machine's measured limits: its rate of fused multiply-adds, and its copy bandwidth."""

import operator

import numpy as np

from benchmarks.method import Limits
from ruda.kernels import empty, get_runtime, zeros
from ruda.kernels.dsl import Pointer, RegisterTile, Value, global_id, kernel, reduce_lanes, unrolled

_CHAINS, _RUNS = 12, 100


@kernel
def multiply_add(out: Pointer, factor: Value, steps: Value, lanes: int) -> None:
    chains = RegisterTile(_CHAINS, 1, lanes=lanes)
    for chain in unrolled(_CHAINS):
        chains[chain, 0] = factor + chain + out.load(0, lanes)
    for _ in range(steps):
        for chain in list(range(_CHAINS)) * 8:
            chains[chain, 0] = chains[chain, 0] * factor + factor
    for chain in unrolled(1, _CHAINS):
        chains[0, 0] += chains[chain, 0]
    out[16 + global_id()] = reduce_lanes(chains[0, 0], operator.add)


def measure_limits() -> Limits:
    runtime = get_runtime()
    on_cpu, units = runtime.schedule == "cpu", runtime.limits.compute_units
    lanes, group = (runtime.limits.vector_bytes // 4, 1) if on_cpu else (1, min(256, runtime.limits.group_items))
    grid, steps = 16 * units, 20_000 if on_cpu else 2_000
    out = zeros(16 + grid * group)
    source = zeros(2**26)
    target = empty(source.shape)

    def compute() -> None:
        multiply_add.launch(out, np.float32(0.5), steps, lanes, grid=grid, group=group)

    def copy() -> None:
        target[...] = source

    # A shared machine can be slow for a second at a time, so the runs are spread over several.
    runs = [(runtime.time(compute), runtime.time(copy)) for _ in range(_RUNS)]
    compute_seconds, copy_seconds = map(min, zip(*runs, strict=True))
    return Limits(2 * 8 * _CHAINS * lanes * steps * grid * group / compute_seconds, 8 * source.size / copy_seconds)
