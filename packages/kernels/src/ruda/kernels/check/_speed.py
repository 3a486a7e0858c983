"""A device's measured limits, its rate of fused multiply-adds and its copy bandwidth, and operators beside them."""

import functools
import math
import operator
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ruda.core.dtypes import DType, float32
from ruda.kernels import Runtime, Tensor, asarray, empty, get_runtime, zeros
from ruda.kernels.dsl import Pointer, RegisterTile, Value, global_id, kernel, reduce_lanes, unrolled

_CHAINS, _MOST_STEPS, _TINY_COPY = 12, 2**15, 2**20
# Work is doubled until it takes this long, which dwarfs a launch and is far from a display's watchdog.
_LONG_ENOUGH_SECONDS = 0.02
_MOST_COPIED_BYTES, _MOST_OPERAND_BYTES = 2**28, 2**27
_MOST_RUNS, _TIMING_SECONDS = 100, 0.3


class Roofline(NamedTuple):
    """Operations in float32, and bytes read or written, in a second."""

    flops: float
    bandwidth: float


class Timing(NamedTuple):
    """An operator to time. `shapes` and `flops` are functions of a scale, a power of two that suits the device."""

    operator: str
    run: Callable[..., Tensor]
    shapes: Callable[[int], Sequence[tuple[int, ...]]]
    flops: Callable[[int], float] = lambda scale: 0
    dtype: DType = float32


class Speed(NamedTuple):
    """One call. `nbytes` counts its operands and its result."""

    shapes: Sequence[Sequence[int]]
    seconds: float
    flops: float
    nbytes: int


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


def _room(runtime: Runtime, most: int) -> int:
    return min(most, runtime.limits.allocation_bytes, runtime.limits.memory_bytes // 8)


def _best_seconds(runtime: Runtime, calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The least time of each, in rounds that fill so many `seconds`."""
    rounds, deadline = [[runtime.time(call) for call in calls]], time.perf_counter() + seconds
    while len(rounds) < 2 or (len(rounds) < _MOST_RUNS and time.perf_counter() < deadline):
        rounds.append([runtime.time(call) for call in calls])
    return [max(min(times), 1e-9) for times in zip(*rounds, strict=True)]


def _is_long_enough(runtime: Runtime, call: Callable[[], object]) -> bool:
    return all(runtime.time(call) >= _LONG_ENOUGH_SECONDS for _ in range(3))


def measure_roofline(seconds: float = 1.0) -> Roofline:
    """Of the default runtime. A shared machine can be slow for a while, so the runs are spread over `seconds`."""
    runtime = get_runtime()
    on_cpu, units = runtime.schedule == "cpu", runtime.limits.compute_units
    lanes, group = (runtime.limits.vector_bytes // 4, 1) if on_cpu else (1, min(256, runtime.limits.group_items))
    grid = 16 * units
    out = zeros(16 + grid * group)

    def compute(steps: int) -> Callable[[], None]:
        return lambda: multiply_add.launch(out, np.float32(0.5), steps, lanes, grid=grid, group=group)

    def copy(count: int) -> Callable[[], None]:
        return functools.partial(empty(count).__setitem__, ..., zeros(count))

    steps = 1
    while steps < _MOST_STEPS and not _is_long_enough(runtime, compute(steps)):
        steps *= 2
    # Only a copy that outgrows the caches shows the memory's speed. A simulator would take minutes over it.
    count = _TINY_COPY if _is_long_enough(runtime, copy(_TINY_COPY)) else _room(runtime, _MOST_COPIED_BYTES) // 4
    compute_seconds, copy_seconds = _best_seconds(runtime, [compute(steps), copy(count)], seconds)
    return Roofline(2 * 8 * _CHAINS * lanes * steps * grid * group / compute_seconds, 8 * count / copy_seconds)


def time_operator(timing: Timing, roofline: Roofline) -> Speed:
    runtime, scale = get_runtime(), 1

    def fits(scale: int) -> bool:
        nbytes = sum(map(math.prod, timing.shapes(scale))) * timing.dtype.itemsize
        ideal = max(timing.flops(scale) / roofline.flops, nbytes / roofline.bandwidth)
        return nbytes <= _room(runtime, _MOST_OPERAND_BYTES) and ideal <= _LONG_ENOUGH_SECONDS

    while fits(2 * scale):
        scale *= 2
    values = np.random.default_rng(0).standard_normal(100_003).astype(timing.dtype)
    operands = [asarray(np.resize(values, shape)) for shape in timing.shapes(scale)]
    nbytes = sum(x.size * x.dtype.itemsize for x in (*operands, timing.run(*operands)))
    (seconds,) = _best_seconds(runtime, [lambda: timing.run(*operands)], _TIMING_SECONDS)
    return Speed(timing.shapes(scale), seconds, timing.flops(scale), nbytes)
