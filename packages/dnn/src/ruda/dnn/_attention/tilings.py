"""The tilings that fit a device, for each kind of `TileOps`."""

from __future__ import annotations

from typing import NamedTuple

from ruda.core.dtypes import HALVES
from ruda.dnn._attention import gpu_decoding
from ruda.dnn._attention.cpu import CpuTileOps
from ruda.dnn._attention.cpu_decoding import CpuDecodingOps
from ruda.dnn._attention.cpu_pairs import CpuPairOps
from ruda.dnn._attention.geometry import Geometry
from ruda.dnn._attention.gpu import BLOCK_K, QUAD, TEAM, GpuTileOps, local_elements
from ruda.dnn._attention.gpu_decoding import GpuDecodingOps
from ruda.dnn._attention.tensor_cores import MmaTileOps, shared_bytes
from ruda.dnn._attention.tile_ops import Tiling
from ruda.kernels import Runtime
from ruda.kernels.dsl.intrinsics import WARP
from ruda.kernels.skeletons.axes import ceil_div, cpu_lanes, gpu_group, power_of_two_below, round_up
from ruda.kernels.skeletons.pairs import Steps

_MOST_MMA_HEAD_DIM = 256
# The time for each row of a CPU's tile of two vectors, beside one of four.
_NARROW_COST = 1.1
# The floats that a thread may keep in accumulators and tiles, leaving room for fragments and addresses.
_MMA_REGISTERS, _GPU_REGISTERS = 160, 128
# What a thread of `GpuTileOps` needs besides, for each row and once. They are from AMD's and Intel's compilers.
_ROW_REGISTERS, _THREAD_REGISTERS = 8, 16
# The shared memory of the warps' `group_reduce`s.
_REDUCTION_BYTES = 256
# Each of these numbers of rows has a decoding kernel of its own, which serves fewer rows too.
_DECODING_ROWS = 1, 4, 8
_DECODING_REGISTERS = 64
# A thread's rows, the threads across, `block_n` and the threads. Those lead that do most for each load of local memory.
_GPU_SHAPES = [
    (4, 8, 64, 128),
    (4, 16, 64, 256),
    (4, 8, 32, 128),
    (2, 8, 64, 128),
    (2, 16, 64, 256),
    (2, 8, 32, 128),
    (1, 8, 32, 128),
    (1, 8, 16, 128),
]


class Footprint(NamedTuple):
    """What a pass keeps for each of its `m` rows: the widths of `resident` operands and `accumulators`, and `tiles`.

    A thread also has `row_values` registers for each row, for such things as where its mask begins.
    """

    m: int
    resident: tuple[int, ...]
    accumulators: tuple[int, ...]
    tiles: int
    is_forward: bool = False
    row_values: int = 0


def has_tensor_cores(runtime: Runtime, geometry: Geometry) -> bool:
    is_able = runtime.schedule == "gpu" and runtime.limits.capability >= 80
    return is_able and geometry.dtype in HALVES and max(geometry.head_dims) <= _MOST_MMA_HEAD_DIM


def fitting(runtime: Runtime, geometry: Geometry, footprint: Footprint, tensor_cores: bool) -> list[Tiling]:
    """The tilings of a kernel, with the heuristic's choice first. If no others fit, those of `GpuTileOps` serve."""
    special = _for_tensor_cores if tensor_cores else _for_cpu if runtime.schedule == "cpu" else _for_gpu
    general = special(runtime, geometry, footprint) or _for_gpu(runtime, geometry, footprint)
    return [*_for_decoding(runtime, geometry), *general] if footprint.is_forward and not tensor_cores else general


def _for_decoding(runtime: Runtime, geometry: Geometry) -> list[Tiling]:
    """For so few rows that the others would compute mostly padding."""
    block_m = next((most for most in _DECODING_ROWS if geometry.rows <= most), None)
    if block_m is None:
        return []
    itemsize, room = geometry.acc_dtype.itemsize, runtime.limits.local_bytes - 2048
    if runtime.schedule == "cpu":
        lanes = cpu_lanes(runtime, geometry.dtype)
        fits = block_m < lanes and block_m * (sum(geometry.head_dims) + 64) * itemsize <= room
        return (
            [Tiling(CpuDecodingOps, 1, block_m, 64, lanes=lanes, steps=Steps.of(runtime, geometry.dtype))]
            if fits
            else []
        )
    across = min(max(power_of_two_below(2 * ceil_div(geometry.head_dim_v, QUAD) - 1), TEAM), WARP)
    if block_m * ceil_div(geometry.head_dim_v, across * QUAD) * itemsize > _DECODING_REGISTERS:
        return []
    sizes = [threads for threads in (256, 128, 64) if threads <= gpu_group(runtime, 1024 // itemsize)]
    found = [Tiling(GpuDecodingOps, n, block_m, n, across=across, unroll=_is_ample(runtime)) for n in sizes]
    return [each for each in found if gpu_decoding.local_elements(each, geometry.head_dim) * itemsize <= room]


def _is_ample(runtime: Runtime) -> bool:
    """Whether registers are so many that a compiler may spend them as it likes."""
    return runtime.limits.item_registers >= 255


def _for_cpu(runtime: Runtime, geometry: Geometry, footprint: Footprint) -> list[Tiling]:
    """Two vectors by six columns fill 16 registers, and pad the rows less than three by four, which do too.

    With 32 registers, four vectors by four columns lead, or two by eight if those pad the rows much less. A few rows
    take one vector, by eight.
    """
    lanes, steps = cpu_lanes(runtime, geometry.dtype), Steps.of(runtime, geometry.dtype)
    kept = sum(round_up(width, lanes) for width in (*footprint.resident, *footprint.accumulators)) + 1
    widened = sum(geometry.head_dims) * (geometry.dtype in HALVES)
    # In pairs, a tile has copies of half its size for up to two products.
    ops, tiles = CpuPairOps if steps.are_pairs else CpuTileOps, footprint.tiles * steps.k
    columns = {1: 8, 2: 6 if runtime.limits.vector_registers < 32 else 8, 3: 4, 4: 4}

    def that_fit(*shapes: tuple[int, int]) -> list[Tiling]:
        room = (runtime.limits.local_bytes - 2048) // geometry.acc_dtype.itemsize
        return [
            Tiling(ops, 1, vectors * lanes, block_n, lanes=lanes, steps=steps, columns=columns[vectors])
            for vectors, block_n in shapes
            if vectors * lanes * (kept + tiles * block_n) + block_n * widened <= room
        ]

    if not that_fit((1, 64)):
        return []
    if footprint.m <= lanes:
        return that_fit((1, 64), (1, 128), (1, 32))
    if runtime.limits.vector_registers < 32:
        return that_fit((2, 96), (3, 64), (1, 64), (2, 192), (2, 48))
    is_ragged = round_up(footprint.m, 2 * lanes) * _NARROW_COST < round_up(footprint.m, 4 * lanes)
    return that_fit(*((2, 128), (4, 64))[:: 1 if is_ragged else -1], (1, 64), (4, 128), (4, 32))


def _for_gpu(runtime: Runtime, geometry: Geometry, footprint: Footprint) -> list[Tiling]:
    """The smallest is taken even if it seems not to fit."""
    found: dict[tuple[int, int], Tiling] = {}
    for rows, across, block_n, wanted in _GPU_SHAPES:
        threads = gpu_group(runtime, wanted)
        block_m = rows * threads // across
        tiling = Tiling(GpuTileOps, threads, block_m, block_n, across=across, unroll=_is_ample(runtime))
        is_wide_enough = across == TEAM or max(geometry.head_dims) > BLOCK_K
        if is_wide_enough and (rows <= 2 or footprint.m > block_m // 2) and _fits(runtime, geometry, footprint, tiling):
            found.setdefault((block_m, block_n), tiling)
    return list(found.values()) or [tiling]


def _fits(runtime: Runtime, geometry: Geometry, footprint: Footprint, tiling: Tiling) -> bool:
    """A compute unit has about a byte of local memory for each register. A thread that took more would idle others."""
    limits, words, across = runtime.limits, geometry.acc_dtype.itemsize // 4, tiling.across
    rows, local_bytes = tiling.block_m * across // tiling.threads, local_elements(tiling) * 4 * words
    widths = [round_up(width, across * QUAD) for width in footprint.accumulators]
    sums = rows * (sum(widths) + footprint.tiles * tiling.block_n) // across * words
    registers = sums + rows * (_ROW_REGISTERS + footprint.row_values) * words + _THREAD_REGISTERS
    room = min(limits.local_bytes - 256, tiling.threads * limits.item_registers * words)
    return local_bytes <= room and sums <= _GPU_REGISTERS and registers <= limits.item_registers


def _for_tensor_cores(runtime: Runtime, geometry: Geometry, footprint: Footprint) -> list[Tiling]:
    """32 rows for each warp halve the reads of shared memory, so they lead if there is work enough to share out.

    Next, those lead that leave room for a second work-group on a multiprocessor.
    """
    is_large = geometry.batches * ceil_div(footprint.m, 128) >= runtime.limits.compute_units and footprint.m > 64
    accumulators, room = sum(round_up(width, 16) for width in footprint.accumulators), runtime.limits.local_bytes
    ranks = {}
    for block_m, block_n in ((128, 64), (128, 32), (64, 64), (64, 32), (64, 16)):
        registers = block_m // 64 * (accumulators + footprint.tiles * block_n) // 2
        needed = sum(shared_bytes(block_m, width) for width in footprint.resident) + _REDUCTION_BYTES
        needed += sum(2 * shared_bytes(block_n, width) for width in geometry.head_dims)
        if registers <= _MMA_REGISTERS and needed <= room:
            tiling = Tiling(MmaTileOps, 128, block_m, block_n, half=geometry.dtype)
            ranks[tiling] = block_m > 64 and not is_large, needed > room // 2
    return sorted(ranks, key=ranks.__getitem__)
