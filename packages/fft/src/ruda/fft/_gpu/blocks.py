"""Shapes the work-group of a GPU's transform: its lines, its stages, its threads and its shared memory."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ruda.core.dtypes import DType
from ruda.fft._lengths import radices
from ruda.kernels import Runtime
from ruda.kernels.dsl.intrinsics import WARP
from ruda.kernels.skeletons.axes import ceil_div, gpu_group, gpu_local_bytes, power_of_two_below

LARGEST_RADIX = 13
_MOST_THREADS = 512
# These are bytes of complex points: in a thread's registers, in a group that is large enough to keep a
# multiprocessor busy, in the largest group, in a row of the banks, and in a sector of global memory.
_THREAD_BYTES, _GROUP_BYTES, _MOST_BYTES, _BANKS_BYTES, _SECTOR_BYTES = 128, 2**14, 2**16, 128, 32


@dataclass(frozen=True)
class Stage:
    """Stockham's step from transforms of `done` points to ones `radix` times as long. Radix 1 only moves points.

    Neighbouring threads take neighbouring lines if it is `columnar`, and else neighbouring butterflies. The last
    stage of a convolution's first transform `convolves`: it is also the first stage of the second.
    """

    radix: int
    done: int
    columnar: bool
    convolves: bool = False

    def destination(self, butterfly: Any) -> tuple[Any, int]:
        """Where a butterfly's first result goes, and how far apart the others follow."""
        done = 1 if self.convolves else self.done
        return butterfly // done * (done * self.radix) + butterfly % done, done


@dataclass(frozen=True)
class Block:
    """In shared memory, lines are `pitch` points apart, and have a gap after each `period` points."""

    length: int
    lines: int
    threads: int
    stages: tuple[Stage, ...]
    period: int = 0
    pitch: int = 0

    def assign(self, number: Any, per_line: int, columnar: bool) -> tuple[Any, Any]:
        """The line of a piece of work, and its index in that line."""
        if columnar or self.lines == 1:
            return number % self.lines, number // self.lines
        return number // per_line, number % per_line

    def slot(self, line: Any, point: Any, further: int = 0) -> Any:
        # Whole periods further on are a constant offset.
        periods, rest = divmod(further, self.period)
        return line * self.pitch + (point + rest) + (point + rest) // self.period + periods * (self.period + 1)


def capacity(runtime: Runtime, dtype: DType) -> int:
    """The points of the largest group. Its gaps take up to a quarter of the shared memory."""
    most = min(_MOST_BYTES, runtime.limits.local_bytes * 3 // 4, gpu_group(runtime, _MOST_THREADS) * _THREAD_BYTES)
    return power_of_two_below(most) // (2 * dtype.itemsize)


def least_columns(dtype: DType) -> int:
    return _SECTOR_BYTES // (2 * dtype.itemsize)


def _conflicts(block: Block, banks: int) -> int:
    """The cycles that the first threads spend on the first points of each exchange."""
    numbers, cycles = np.arange(8 * banks), 0
    for at, stage in enumerate(block.stages):
        per_line = block.length // stage.radix
        line, butterfly = block.assign(numbers, per_line, stage.columnar)
        accesses = [(butterfly, per_line)] * (at > 0) + [stage.destination(butterfly)] * (at + 1 < len(block.stages))
        for first, apart in accesses:
            slots = np.array([block.slot(line, first, q * apart) for q in (0, stage.radix - 1)])
            cycles += (slots.reshape(-1, banks, 1) % banks == np.arange(banks)).sum(1).max(1).sum()
    return cycles


def _with_gaps(block: Block, banks: int, most: int) -> Block:
    """The gaps with which the fewest accesses meet in a bank."""
    candidates = [
        replace(block, period=period, pitch=pitch)
        for period in dict.fromkeys((block.length, banks, *(s.radix for s in block.stages if s.radix >= 6)))
        for least in [block.length + (block.length - 1) // period]
        for pitch in range(least, least + (banks if block.lines > 1 else 1))
        if pitch * block.lines <= most
    ]
    return min(candidates, key=lambda candidate: _conflicts(candidate, banks))


def _stages(factors: tuple[int, ...], convolves: bool) -> list[Stage]:
    stages = [Stage(radix, math.prod(factors[:at]), False) for at, radix in enumerate(factors)]
    if convolves:
        stages[-1:] = [replace(stages[-1], convolves=True), *_stages(factors[::-1], False)[1:]]
    return stages


@functools.lru_cache(maxsize=1024)
def shape_block(
    runtime: Runtime, dtype: DType, length: int, convolves: bool, folds: bool, columnar: tuple[bool, bool]
) -> Block:
    """`columnar` is for the source and the target. A block that `folds` stores its result from shared memory."""
    point = 2 * dtype.itemsize
    held, most = _THREAD_BYTES // point, capacity(runtime, dtype)
    stages = _stages(radices(length, tuple(range(2, held + 1))) or (1,), convolves)
    # Where a thread's butterfly would leave its neighbours' points in other sectors, points move in their own order.
    scattered = [length // stage.radix < min(least_columns(dtype), length) for stage in (stages[0], stages[-1])]
    if scattered[0] and not columnar[0]:
        stages.insert(0, Stage(1, 1, False))
    if not folds and ((scattered[1] and not columnar[1]) or (len(stages) == 1 and columnar[0] != columnar[1])):
        stages.append(Stage(1, 1, False))
    stages = [replace(stage, columnar=any(columnar)) for stage in stages]
    stages[-1] = replace(stages[-1], columnar=columnar[1])
    stages[0] = replace(stages[0], columnar=columnar[0])

    wanted = max(min(_GROUP_BYTES // point, most // 2) // length, 1)
    if any(columnar):
        wanted = max(wanted, (4 if length * 8 * least_columns(dtype) <= most else 2) * least_columns(dtype))
    lines = power_of_two_below(min(wanted, most // length))
    needed = max(ceil_div(lines * length // stage.radix, max(held // stage.radix, 1)) for stage in stages)
    threads = min(ceil_div(needed, WARP) * WARP, gpu_group(runtime, _MOST_THREADS))
    block = Block(length, lines, threads, tuple(stages))
    return _with_gaps(block, _BANKS_BYTES // point, gpu_local_bytes(runtime) // point)
