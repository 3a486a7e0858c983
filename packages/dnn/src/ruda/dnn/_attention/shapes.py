"""Chooses the engine of a pass, and the shape of its work-groups."""

from __future__ import annotations

from typing import NamedTuple

from ruda.core.dtypes import HALVES
from ruda.dnn._attention import threads, warps
from ruda.dnn._attention.engine import Shape
from ruda.dnn._attention.geometry import Geometry
from ruda.dnn._attention.vectors import Vectors
from ruda.kernels import Runtime
from ruda.kernels.skeletons.axes import ceil_div, cpu_lanes, gpu_group, round_up

_MOST_TENSOR_WIDTH = 256
# The floats that a thread may keep in sums and tiles, leaving room for fragments and addresses.
_WARP_REGISTERS, _THREAD_REGISTERS = 160, 128
# The shared memory of the warps' `group_reduce`s.
_REDUCTION_BYTES = 256


class Load(NamedTuple):
    """What a pass keeps for each of `lines` owned lines: the widths of `held` operands and of `sums`, and `tiles`."""

    lines: int
    held: tuple[int, ...]
    sums: tuple[int, ...]
    tiles: int


def has_tensor_cores(runtime: Runtime, geometry: Geometry) -> bool:
    is_able = runtime.schedule == "gpu" and runtime.limits.capability >= 80
    return is_able and geometry.dtype in HALVES and max(geometry.width, geometry.value_width) <= _MOST_TENSOR_WIDTH


def for_vectors(runtime: Runtime, geometry: Geometry, load: Load) -> Shape | None:
    """Three vectors by four lines fill 16 registers. A few lines take one vector, by eight."""
    lanes, block = cpu_lanes(runtime, geometry.dtype), 64
    floats = sum(round_up(width, lanes) for width in (*load.held, *load.sums)) + load.tiles * block + 1
    widened = block * (geometry.width + geometry.value_width) * (geometry.dtype in HALVES)
    for vectors in (3 if runtime.limits.vector_registers < 32 else 4, 1)[load.lines <= lanes :]:
        if (vectors * lanes * floats + widened) * geometry.sums.itemsize + 2048 <= runtime.limits.local_bytes:
            return Shape(Vectors, 1, vectors * lanes, block, lanes)
    return None


def for_threads(runtime: Runtime, geometry: Geometry, load: Load, aligned: bool) -> Shape:
    items = gpu_group(runtime, 128)
    for lines, block in ((4, 64), (2, 64), (2, 32), (1, 32), (1, 16)):
        shape = Shape(threads.Threads, items, lines * items // threads.TEAM, block, aligned)
        words = lines * (sum(load.sums) + load.tiles * block) // threads.TEAM * geometry.sums.itemsize // 4
        fits = threads.local_elements(shape) * geometry.sums.itemsize + 256 <= runtime.limits.local_bytes
        if fits and words <= _THREAD_REGISTERS and (lines <= 2 or load.lines > shape.owned // 2):
            break
    return shape


def for_warps(runtime: Runtime, geometry: Geometry, load: Load) -> Shape | None:
    """Two blocks of lines for each warp halve the reads of shared memory, if there is work enough to share out."""
    is_large = geometry.batches * ceil_div(load.lines, 128) >= runtime.limits.compute_units and load.lines > 64
    streamed = geometry.width, geometry.value_width
    shapes = [(128, 64), (128, 32), (64, 64), (64, 32), (64, 16)][0 if is_large else 2 :]
    for room in (runtime.limits.local_bytes // 2, runtime.limits.local_bytes):
        for owned, block in shapes:
            words = owned // 64 * (sum(round_up(width, 16) for width in load.sums) + load.tiles * block) // 2
            needed = sum(warps.shared_bytes(owned, width) for width in load.held)
            needed += sum(2 * warps.shared_bytes(block, width) for width in streamed)
            if words <= _WARP_REGISTERS and needed + _REDUCTION_BYTES <= room:
                return Shape(warps.Warps, 128, owned, block, geometry.dtype)
    return None
