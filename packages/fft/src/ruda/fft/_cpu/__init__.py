"""The CPU schedule: a tile of as many lines as a vector has lanes, transformed in the core's own caches.

The length, the direction and the layouts are all arguments, so there is one kernel for each precision.
"""

from ruda.core.dtypes import DType, bool_
from ruda.fft._cpu import moves, program
from ruda.fft._cpu.moves import Port
from ruda.fft._cpu.program import LARGEST_RADIX, Program, Recipe
from ruda.fft._cpu.stages import Ahead, Stages, Tile
from ruda.fft._jobs import Job, Pass
from ruda.fft._tables import Tables, shared
from ruda.fft._tiles import Tiling, Turns
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, group_id, kernel, local_array, minimum
from ruda.kernels.dsl.arguments import fixed, size
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_lanes, cpu_share
from ruda.kernels.skeletons.streams import LINE_BYTES

_TILE_BYTES = 2**20
_LEAST_POINTS = 2**14
# Up to this length, a second pass costs more than the lanes that a small batch leaves empty.
_WORTH_SPLITTING = 4096


@kernel
def fft_tiles(
    source: Port, target: Port, stages: Stages, turns: Turns, turned: Value, shape: Shape, lines: Value,
    share: Value, filled: Value, paces: tuple[Value, Value], scale: Value, streaming: Value, lanes: int, floats: int,
) -> None:  # fmt: skip
    tile = Tile(local_array(scale.dtype, floats), lanes)
    *outer, part = shape.coordinates(group_id())
    for first in range(part * share, minimum((part + 1) * share, lines), lanes):
        count = minimum(lines - first, lanes)
        reader, writer = source.open([*outer, first], count, tile), target.open([*outer, first], count, tile)
        reader.load(filled)
        stages.run(tile, (Ahead(reader.real + lanes * source.side.strides[-1], paces[0]), Ahead(writer.real, paces[1])))
        of_tile = turns.of_tile([*outer, first // lanes])
        for k in range(turned):
            tile[target.slots[2 * k]] *= turns.at(of_tile, k, 0, lanes)
        writer.store(scale, streaming)


def _capacity(runtime: Runtime, dtype: DType) -> int:
    """The points of a tile."""
    return min(runtime.limits.local_bytes, _TILE_BYTES) // (2 * cpu_lanes(runtime, dtype) * dtype.itemsize)


def longest_factor(runtime: Runtime, dtype: DType) -> int:
    """The length that the passes of a long transform should not exceed."""
    return _capacity(runtime, dtype) // 2


def fits(runtime: Runtime, job: Job) -> bool:
    length, capacity = job.length_on_chip(LARGEST_RADIX), _capacity(runtime, job.dtype)
    return length <= capacity and program.points_needed(length) <= capacity


def prefers_passes(runtime: Runtime, job: Job) -> bool:
    return job.n > _WORTH_SPLITTING and 2 * job.lines <= cpu_lanes(runtime, job.dtype)


def _kind(tiling: Tiling, side: int) -> int:
    lines = tiling.lines(side)
    if tiling.across.strides[side] == lines.unit and tiling.across.size > 1 and lines.step != lines.unit:
        return moves.PAIRED_COLUMNS if lines.is_interleaved else moves.COLUMNS
    return moves.ROWS if lines.step == lines.unit else moves.SCATTERED


def _port(tiling: Tiling, side: int, slots: Pointer) -> Port:
    job, lines = tiling.job, tiling.lines(side)
    parts = 1 if lines.gap is None else 2
    numbers = job.writes if side else job.reads, parts, _kind(tiling, side), parts // lines.unit, lines.unit
    return Port(tiling.side(side), slots, *map(size, numbers))


def _pace(tiling: Tiling, side: int, lanes: int, visits: int) -> int:
    """Rows that follow one another in memory are fetched while the butterflies run."""
    job, lines, stride = tiling.job, tiling.lines(side), tiling.across.strides[side]
    is_dense = lines.step == lines.unit and 0 < stride <= 2 * lines.step * (job.writes if side else job.reads)
    return ceil_div(lanes * stride, visits) if is_dense and visits else 0


def plan(runtime: Runtime, job: Job) -> Pass:
    tiling, lanes, tables = Tiling(job), cpu_lanes(runtime, job.dtype), Tables(runtime, job.dtype)
    length = job.length_on_chip(LARGEST_RADIX)
    recipe = Recipe(job.n, length, job.reads, job.writes, job.inverse, job.real, job.paired, lanes, job.dtype)
    written = shared(Program, runtime, recipe)
    runs, places, factors, source_slots, target_slots = map(tables.hold, written.tables)
    # An edge adds its two vectors: one and the same for an odd length, and half of a fold's forward.
    edge = job.edge * (0.5 if not job.paired else 1 if job.inverse else 2)
    tiles = ceil_div(tiling.across.size, lanes)
    share = min(cpu_share(runtime, tiles * tiling.slabs, _LEAST_POINTS // (lanes * length)), tiles)
    starts = job.target.offset, max(tiling.across.strides[1], job.target.step)
    streaming = job.streamed and all(floats * job.dtype.itemsize % LINE_BYTES == 0 for floats in starts)
    paces = _pace(tiling, 0, lanes, written.visits), 0 if streaming else _pace(tiling, 1, lanes, written.visits)
    launch = fft_tiles._bind(
        runtime, tiling.slabs * ceil_div(tiles, share), 1, job.work,
        source=_port(tiling, 0, source_slots), target=_port(tiling, 1, target_slots),
        stages=Stages(runs, places, factors, size(written.runs), fixed(edge, job.dtype)),
        turns=tiling.turns(tables, lanes), turned=size(job.n if job.whole else 0),
        shape=tiling.shape(ceil_div(tiles, share)), lines=size(tiling.across.size), share=size(share * lanes),
        filled=size(written.loaded), paces=tuple(map(size, paces)), scale=fixed(job.scale, job.dtype),
        streaming=fixed(streaming, bool_), lanes=lanes, floats=2 * lanes * _capacity(runtime, job.dtype),
    )  # fmt: skip
    return Pass.of(launch, tables.arrays, written)
