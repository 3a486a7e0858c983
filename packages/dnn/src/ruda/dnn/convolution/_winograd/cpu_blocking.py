"""Chooses the register tile and the blocks for Winograd on a CPU."""

from typing import NamedTuple

from ruda.core.metadata import dense
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._problems import Correlation
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.cpu import winograd_cpu
from ruda.dnn.convolution._winograd.cpu_spectra import SKEW, Room, Spectra, winograd_source_cpu
from ruda.dnn.convolution._winograd.tiles import Sizes, Tiles
from ruda.kernels import Runtime
from ruda.kernels.dsl.arguments import pointer, scalar, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Divisor, Shape, ceil_div, cpu_lanes, cpu_share, round_up
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.gemm.cpu_blocking import choose_tile, even_blocks
from ruda.kernels.skeletons.gemm.cpu_packing import Packer

_MOST_LOCAL_BYTES, _MOST_CHANNELS, _MOST_FLOOR_CHANNELS = 2**20, 128, 512
# What a tile can add to the list of doubtful outputs.
_LIST_BYTES = 32
# The spectra of one launch should stay in the last level of the cache, and those of one unit must fit the workspace.
_LAUNCH_BYTES, _MOST_BYTES = 2**22, 2**25
# For each size of register file: rows, vectors, and speed.
_TILES = {
    32: ((6, 4, 1.0), (4, 4, 0.92), (8, 2, 0.9), (8, 1, 0.6), (4, 1, 0.35)),
    16: ((6, 2, 1.0), (4, 2, 0.98), (4, 3, 0.98), (8, 1, 0.6), (4, 1, 0.35)),
}

# In vector multiply-adds: one vector of each transform, for each point; a launch; and a trip of the inner loop.
_SOURCE_COST, _FILTER_COST, _PACK_COST, _RESULT_COST, _LAUNCH_COST, _TRIP_COST = 12, 4, 3, 10, 2**16, 6
_STRIDED_COST = 3


class _Blocks(NamedTuple):
    tile: Tile
    room: Room
    channels: int
    tiles: int
    cost: float


def _is_in_panels(runtime: Runtime, problem: Correlation) -> bool:
    return problem.panels is not None and problem.panels.shape[-1] % cpu_lanes(runtime, problem.dtype) == 0


def _room(runtime: Runtime, problem: Correlation, sizes: Sizes, tile: Tile) -> Room | None:
    """The blocks take 15/16 of the local memory. The rest holds the list of doubtful outputs, and the floors' taps."""
    budget, itemsize = min(runtime.limits.local_bytes, _MOST_LOCAL_BYTES), problem.dtype.itemsize
    lines = (budget // itemsize * 15 // 16 - sizes.points * 2 * SKEW) // tile.width
    channels = max(min(lines // 2 // sizes.points, _MOST_CHANNELS) // tile.lanes, 1) * tile.lanes
    fitting = (lines - channels * sizes.points - max(channels * sizes.taps, 2 * sizes.points)) // sizes.points
    tiles = min(fitting, budget // 64 // _LIST_BYTES, 256) // tile.rows * tile.rows
    floors = min(budget * 3 // 64 // itemsize // tile.width - 3, _MOST_FLOOR_CHANNELS)
    return Room(channels, tiles, floors) if min(tiles, floors) > 0 else None


def _blocks(runtime: Runtime, problem: Correlation, sizes: Sizes) -> _Blocks | None:
    cores, k = runtime.limits.compute_units, sizes.layers * sizes.inputs
    filter_cost = _FILTER_COST + _PACK_COST * (not _is_in_panels(runtime, problem))
    lanes = cpu_lanes(runtime, problem.dtype)
    source_cost, result_cost = (
        cost * (1 if image.strides[1] == 1 else _STRIDED_COST)
        for cost, image in ((_SOURCE_COST, problem.source), (_RESULT_COST, problem.out))
    )
    found = []
    for rows, vectors, speed in _TILES[runtime.limits.vector_registers]:
        tile = Tile(rows, vectors, lanes)
        if (room := _room(runtime, problem, sizes, tile)) is None:
            continue
        channels = round_up(even_blocks(sizes.inputs, room.channels, tile.lanes), tile.lanes)
        fitting = _MOST_BYTES // (
            2 * (sizes.points + sizes.quads) * (k + sizes.layers * channels) * problem.dtype.itemsize
        )
        if (most := min(room.tiles, fitting // tile.rows * tile.rows)) == 0:
            continue
        fewest = ceil_div(sizes.tiles, most)
        for count in (*range(fewest, fewest + 4), *(fewest << n for n in range(2, 8))):
            tiles = round_up(ceil_div(sizes.tiles, count), tile.rows)
            blocks, panels = ceil_div(sizes.tiles, tiles), ceil_div(sizes.outputs, tile.width)
            steps = sizes.layers * ceil_div(sizes.inputs, channels)
            products = round_up(sizes.tiles, tile.rows) * (k + steps * _TRIP_COST) / speed
            filters = blocks * k * filter_cost
            main = panels * tile.vectors * (products + filters + sizes.tiles * result_cost)
            tasks = sizes.groups * blocks * panels
            main *= (ceil_div(tasks, cores) + 0.2) * cores / tasks
            source = sizes.tiles * sizes.layers * sum(divmod(sizes.inputs, tile.lanes)) * source_cost
            cost = sizes.groups * sizes.points * (main + source) + _LAUNCH_COST * cores
            found.append(_Blocks(tile, room, channels, tiles, cost))
    return min(found, key=lambda blocks: blocks.cost, default=None)


def refusal(runtime: Runtime, problem: Correlation, tile: int) -> str | None:
    if _blocks(runtime, problem, Sizes.of(problem, tile)) is None:
        return "the spectra of a few tiles do not fit this device's local memory and the workspace"
    return None


def relative_cost(runtime: Runtime, problem: Correlation, tile: int) -> float:
    sizes = Sizes.of(problem, tile)
    blocks = _blocks(runtime, problem, sizes)
    assert blocks is not None
    direct = choose_tile(runtime, problem.dtype, sizes.outputs)
    vectors = ceil_div(sizes.outputs, direct.width) * direct.vectors
    return blocks.cost / (problem.products / sizes.outputs * vectors)


def emit(plan: Builder, problem: Correlation, tile: int) -> None:
    runtime = plan.runtime
    sizes, dtype, cores = Sizes.of(problem, tile), problem.dtype, runtime.limits.compute_units
    chosen = _blocks(runtime, problem, sizes)
    assert chosen is not None
    blocks, per_layer = ceil_div(sizes.tiles, chosen.tiles), ceil_div(sizes.inputs, chosen.channels)
    units, steps, panels = sizes.groups * blocks, sizes.layers * per_layer, ceil_div(sizes.outputs, chosen.tile.width)
    pitch = round_up(chosen.tiles * chosen.channels, 2 * SKEW) + SKEW
    unit_bytes = steps * (sizes.points + sizes.quads) * pitch * dtype.itemsize
    wanted = max(_LAUNCH_BYTES * ceil_div(cores, 2) // unit_bytes, ceil_div(4 * cores, panels))
    per_launch = even_blocks(units, max(min(wanted, _MOST_BYTES // unit_bytes), 1), ceil_div(cores, panels))
    workspace = plan.empty(dense((per_launch * steps * (sizes.points + sizes.quads) * pitch,), dtype))
    peaks = plan.empty(dense((per_launch, chosen.tiles), dtype))
    tiles, filters = Tiles.of(problem, tile), matrices.filters(problem)
    packer = None if _is_in_panels(runtime, problem) else Packer.of(filters, sizes.layers * sizes.taps, sizes.inputs)
    share = cpu_share(runtime, per_launch * chosen.tiles, 1)
    shares, launches = ceil_div(chosen.tiles, share), ceil_div(units, per_launch)
    for _, launch in plan.slices(launches):
        spectra = Spectra(
            data=pointer(workspace),
            peaks=pointer(peaks),
            blocks=Divisor.of(blocks),
            units=size(units),
            launch=scalar(launch),
            per_launch=size(per_launch),
            tiles=size(chosen.tiles),
            tile_rows=size(chosen.tile.rows),
            steps=size(steps),
            per_layer=Divisor.of(per_layer),
            channels=size(chosen.channels),
            point_pitch=size(pitch),
        )
        plan.launch(
            winograd_source_cpu,
            per_launch * shares,
            1,
            20.0 * workspace.size,
            tiles=tiles,
            spectra=spectra,
            room=chosen.room._replace(tiles=0, floors=0),
            lanes=chosen.tile.lanes,
            share=size(share),
            shares=Divisor.of(shares),
        )
        plan.launch(
            winograd_cpu,
            per_launch * panels,
            1,
            problem.products / launches / 2,
            tiles=tiles,
            spectra=spectra,
            filters=(filters, packer),
            tile=chosen.tile,
            room=chosen.room,
            grid=Shape.of((per_launch, panels)),
            share=bounds.spectrum_share(chosen.channels + steps, dtype),
        )
