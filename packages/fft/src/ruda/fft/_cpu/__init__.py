"""The CPU schedule: a tile of as many lines as a vector has lanes, transformed in the core's own caches.

The length, the direction and the layouts are all arguments, so one kernel for each precision takes any problem.
Another, in `rows`, is faster on contiguous lines of a multiple of the lanes.
"""

from dataclasses import dataclass

from ruda.core.dtypes import DType, bool_
from ruda.fft._cpu import moves, program, rows
from ruda.fft._cpu.moves import Port
from ruda.fft._cpu.program import LARGEST_RADIX, Recipe, program_for
from ruda.fft._cpu.stages import Ahead, Stages, Tile, capacity, slots_of
from ruda.fft._problem import FftProblem
from ruda.fft._tiles import PassTwiddles, Tiling
from ruda.kernels import Runtime
from ruda.kernels.dsl import Pointer, Value, group_id, kernel, local_array, minimum
from ruda.kernels.dsl.arguments import fixed, index, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_lanes, cpu_share
from ruda.kernels.skeletons.streams import LINE_BYTES

_LEAST_POINTS = 2**14
# Up to this length, a second pass costs more than the lanes that a small batch leaves empty.
_WORTH_SPLITTING = 4096


@dataclass(frozen=True)
class _Tiles:
    """A group takes `share` of the `lines` across, a tile of `lanes` at a time, in so many `floats` of local memory."""

    shape: Shape
    lines: Value
    share: Value
    lanes: int
    floats: int


@dataclass(frozen=True)
class _Epilogue:
    """The first `twiddled` bins are multiplied by `twiddles`, and all by `scale`."""

    twiddles: PassTwiddles
    twiddled: Value
    scale: Value
    streaming: Value


@kernel
def fft_tiles(
    source: Port,
    target: Port,
    stages: Stages,
    tiles: _Tiles,
    filled: Value,
    steps_ahead: tuple[Value, Value],
    epilogue: _Epilogue,
) -> None:
    lanes = tiles.lanes
    tile = Tile(local_array(epilogue.scale.dtype, tiles.floats), lanes)
    *outer, part = tiles.shape.coordinates(group_id())
    for first in range(part * tiles.share, minimum((part + 1) * tiles.share, tiles.lines), lanes):
        count = minimum(tiles.lines - first, lanes)
        reader, writer = source.open([*outer, first], count, tile), target.open([*outer, first], count, tile)
        reader.load(filled)
        # A cache line that a tile shares with the one before is there already.
        starts, skew = (
            (reader.real + lanes * source.side.strides[-1], writer.real),
            LINE_BYTES // tile.data.dtype.itemsize - 1,
        )
        stages.run(tile, [Ahead(start + skew, step) for start, step in zip(starts, steps_ahead, strict=True)])
        of_tile = epilogue.twiddles.of_tile([*outer, first // lanes])
        for k in range(epilogue.twiddled):
            tile[target.slots[2 * k]] *= epilogue.twiddles.at(of_tile, k, 0, lanes)
        writer.store(epilogue.scale, epilogue.streaming)


def longest_factor(runtime: Runtime, dtype: DType) -> int:
    """The length that the passes of a long transform should not exceed."""
    return capacity(runtime, dtype) // 2


def fits(runtime: Runtime, problem: FftProblem) -> bool:
    """Whether one launch can transform a line."""
    if rows.lanes_for(runtime, problem):
        return True
    length, most = problem.length_on_chip(LARGEST_RADIX), capacity(runtime, problem.dtype)
    return length <= most and program.points_needed(length) <= most


def prefers_passes(runtime: Runtime, problem: FftProblem) -> bool:
    is_few = 2 * problem.lines <= cpu_lanes(runtime, problem.dtype)
    return problem.n > _WORTH_SPLITTING and is_few and not rows.lanes_for(runtime, problem)


def _kind(tiling: Tiling, side: int) -> int:
    lines = tiling.lines(side)
    if tiling.across.strides[side] == lines.unit and tiling.across.size > 1 and lines.step != lines.unit:
        return moves.PAIRED_COLUMNS if lines.is_interleaved else moves.COLUMNS
    return moves.ROWS if lines.step == lines.unit else moves.SCATTERED


def _port(tiling: Tiling, side: int, slots: Pointer) -> Port:
    problem, lines = tiling.problem, tiling.lines(side)
    parts = 1 if lines.gap is None else 2
    numbers = problem.writes if side else problem.reads, parts, _kind(tiling, side), parts // lines.unit, lines.unit
    return Port(tiling.side(side), slots, *map(size, numbers))


def _step_ahead(tiling: Tiling, side: int, lanes: int) -> int:
    """Columns, and rows that follow one another in memory, are fetched while the butterflies run."""
    problem, lines, stride = tiling.problem, tiling.lines(side), tiling.across.strides[side]
    if _kind(tiling, side) == moves.PAIRED_COLUMNS:
        return lines.step
    is_dense = lines.step == lines.unit and 0 < stride <= 2 * lines.step * (problem.writes if side else problem.reads)
    return ceil_div(lanes * stride, problem.n) if is_dense else 0


def emit(plan: Builder, problem: FftProblem) -> None:
    """Transform lines that `fits` accepts, in one launch."""
    if row_lanes := rows.lanes_for(plan.runtime, problem):
        rows.emit(plan, problem, row_lanes)
        return
    runtime, tiling, lanes = plan.runtime, Tiling(problem), cpu_lanes(plan.runtime, problem.dtype)
    length = problem.length_on_chip(LARGEST_RADIX)
    recipe = Recipe(
        n=problem.n,
        length=length,
        reads=problem.reads,
        writes=problem.writes,
        inverse=problem.inverse,
        real=problem.real,
        paired=problem.paired,
        lanes=lanes,
        dtype=problem.dtype,
    )
    # An edge adds its two vectors: one and the same for an odd length, and half of a fold's forward.
    edge = problem.edge * (0.5 if not problem.paired else 1 if problem.inverse else 2)
    tiles = ceil_div(tiling.across.size, lanes)
    share = min(cpu_share(runtime, tiles * tiling.outer_size, _LEAST_POINTS // (lanes * length)), tiles)
    streaming = problem.streams_from(max(tiling.across.strides[1], problem.target.step))
    fetches_target = not streaming and problem.source.real != problem.target.real
    steps_ahead = _step_ahead(tiling, 0, lanes), _step_ahead(tiling, 1, lanes) * fetches_target
    source, target = (_port(tiling, side, slots) for side, slots in enumerate(slots_of(plan, recipe)))
    groups, floats = ceil_div(tiles, share), 2 * lanes * capacity(runtime, problem.dtype)
    plan.launch(
        fft_tiles,
        tiling.outer_size * groups,
        1,
        problem.work,
        source=source,
        target=target,
        stages=Stages.of(plan, recipe, edge),
        tiles=_Tiles(tiling.shape(groups), size(tiling.across.size), size(share * lanes), lanes, floats),
        filled=size(program_for(recipe).loaded),
        steps_ahead=tuple(map(index, steps_ahead)),
        epilogue=_Epilogue(
            tiling.pass_twiddles(plan, lanes),
            size(problem.n if problem.whole else 0),
            fixed(problem.scale, problem.dtype),
            fixed(streaming, bool_),
        ),
    )
