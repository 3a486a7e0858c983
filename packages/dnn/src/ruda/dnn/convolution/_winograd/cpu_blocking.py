"""Chooses the register tile and the blocks for Winograd on a CPU."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ruda.core.metadata import dense
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution._problems import Correlation
from ruda.dnn.convolution._winograd import bounds
from ruda.dnn.convolution._winograd.cpu import winograd_cpu
from ruda.dnn.convolution._winograd.cpu_prepared import (
    SHORT,
    TALL,
    FilterSpectra,
    Tasks,
    winograd_filters_cpu,
    winograd_prepared_cpu,
)
from ruda.dnn.convolution._winograd.cpu_spectra import SKEW, Room, Spectra, winograd_source_cpu
from ruda.dnn.convolution._winograd.tiles import Sizes, Tiles
from ruda.kernels import Runtime
from ruda.kernels.dsl import Kernel
from ruda.kernels.dsl.arguments import on_host, pointer, ref_of, scalar, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Divisor, Shape, ceil_div, cpu_lanes, cpu_share, round_up
from ruda.kernels.skeletons.gemm.cpu import Tile
from ruda.kernels.skeletons.gemm.cpu_blocking import choose_tile, even_blocks
from ruda.kernels.skeletons.gemm.cpu_packing import Packer
from ruda.kernels.skeletons.streams import LINE_BYTES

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
_SOURCE_COST, _FILTER_COST, _PACK_COST, _RESULT_COST, _LAUNCH_COST, _TRIP_COST = 32, 4, 3, 10, 2**16, 6
# What either transform of an image costs more if the channels are not adjacent.
_STRIDED_COST = 24
# And of bringing a vector of spectra from the last cache, or from memory. Multiply-adds hide most of the latter.
_CACHE_COST, _MEMORY_COST, _EXPOSED_MEMORY_COST = 1.5, 16, 4


class _Blocks(NamedTuple):
    tile: Tile
    room: Room
    channels: int
    tiles: int
    # How many panels of prepared spectra a work-group takes. With 0, it transforms the filters of one.
    panels: int = 0

    def steps(self, sizes: Sizes) -> int:
        return sizes.layers * ceil_div(sizes.inputs, self.channels)

    def trips(self, sizes: Sizes) -> int:
        """The cost of one sum, with that of entering the inner loop at each step."""
        return sizes.layers * sizes.inputs + self.steps(sizes) * _TRIP_COST


def _is_in_panels(runtime: Runtime, problem: Correlation) -> bool:
    return problem.panels is not None and problem.panels.shape[-1] % cpu_lanes(runtime, problem.dtype) == 0


def _room(runtime: Runtime, problem: Correlation, sizes: Sizes, tile: Tile) -> Room | None:
    """The blocks take 15/16 of the local memory. The rest holds the list of doubtful outputs, and the floors' taps."""
    budget, itemsize = min(runtime.limits.local_bytes, _MOST_LOCAL_BYTES), problem.dtype.itemsize
    lines = (budget // itemsize * 15 // 16 - sizes.points * 2 * SKEW) // tile.width
    channels = max(min(lines // 2 // sizes.points, _MOST_CHANNELS) // tile.lanes, 1) * tile.lanes
    packed = max(channels * sizes.taps, 2 * sizes.points + sizes.quads)
    fitting = (lines - channels * sizes.points - packed) // sizes.points
    tiles = min(fitting, budget // 64 // _LIST_BYTES, 256) // tile.rows * tile.rows
    floors = min(budget * 3 // 64 // itemsize // tile.width - 3, _MOST_FLOOR_CHANNELS)
    return Room(channels, tiles, floors) if min(tiles, floors) > 0 else None


def _cuts(problem: Correlation, sizes: Sizes, tile: Tile, room: Room, multiple: int) -> Iterator[_Blocks]:
    """Ways to cut the tiles into units of a `multiple` of them."""
    channels = round_up(even_blocks(sizes.inputs, room.channels, tile.lanes), tile.lanes)
    each = 2 * (sizes.points + sizes.quads) * sizes.layers * (sizes.inputs + channels) * problem.dtype.itemsize
    if most := min(room.tiles, _MOST_BYTES // each) // multiple * multiple:
        fewest = ceil_div(sizes.tiles, most)
        for count in (*range(fewest, fewest + 4), *(fewest << n for n in range(2, 8))):
            yield _Blocks(tile, room, channels, round_up(ceil_div(sizes.tiles, count), multiple))


def _transforming(runtime: Runtime, problem: Correlation, sizes: Sizes) -> Iterator[tuple[float, _Blocks]]:
    """Blocks for `winograd_cpu`, each with the cost of one point of one vector of filters."""
    k, filter_cost = sizes.layers * sizes.inputs, _FILTER_COST + _PACK_COST * (not _is_in_panels(runtime, problem))
    for rows, vectors, speed in _TILES[runtime.limits.vector_registers]:
        tile = Tile(rows, vectors, cpu_lanes(runtime, problem.dtype))
        if (room := _room(runtime, problem, sizes, tile)) is not None:
            for blocks in _cuts(problem, sizes, tile, room, rows):
                products = round_up(sizes.tiles, rows) * blocks.trips(sizes) / speed
                yield products + ceil_div(sizes.tiles, blocks.tiles) * k * filter_cost, blocks


def _prepared(runtime: Runtime, problem: Correlation, sizes: Sizes) -> Iterator[tuple[float, _Blocks]]:
    """The same for `winograd_prepared_cpu`. The width of its panels depends on the filters alone."""
    lanes, k = cpu_lanes(runtime, problem.dtype), sizes.layers * sizes.inputs
    tile = choose_tile(runtime, problem.dtype, sizes.outputs)._replace(rows=TALL)
    if runtime.limits.vector_registers <= 16:
        tile = tile._replace(vectors=2)
    elements = min(runtime.limits.local_bytes, _MOST_LOCAL_BYTES) // problem.dtype.itemsize
    # The sums leave room in the cache for what streams through it.
    pairs = (elements * 5 // 8 // sizes.points - SKEW) // tile.width
    room = Room(min(elements // 2 // sizes.points // lanes * lanes, _MOST_CHANNELS), min(pairs, 256), 0)
    for cut in _cuts(problem, sizes, tile, room, 2) if room.channels else ():
        blocks = cut._replace(tiles=max(cut.tiles, SHORT))
        units, rest = divmod(sizes.tiles, blocks.tiles)
        products = (units * blocks.tiles + (rest and max(round_up(rest, 2), SHORT))) * blocks.trips(sizes)
        filters = k * (_EXPOSED_MEMORY_COST + (units - (not rest)) * _CACHE_COST)
        most = (room.tiles * tile.width + SKEW) // (blocks.tiles * tile.width + SKEW)
        for panels in range(1, min(most, ceil_div(sizes.outputs, tile.width)) + 1):
            source = sizes.tiles * k * _CACHE_COST / (panels * tile.width)
            yield max(products + source, k * _MEMORY_COST) + filters, blocks._replace(panels=panels)


def _cost(runtime: Runtime, problem: Correlation, sizes: Sizes, products: float, blocks: _Blocks) -> float:
    source_cost, result_cost = (
        cost + _STRIDED_COST * (image.strides[1] != 1)
        for cost, image in ((_SOURCE_COST, problem.source), (_RESULT_COST, problem.out))
    )
    tile, cores, each = blocks.tile, runtime.limits.compute_units, max(blocks.panels, 1)
    parts = ceil_div(sizes.outputs, tile.width * each)
    tasks = sizes.groups * ceil_div(sizes.tiles, blocks.tiles) * parts
    main = parts * each * tile.vectors * (products + sizes.tiles * result_cost)
    main *= (ceil_div(tasks, cores) + 0.2) * cores / tasks
    loads = ceil_div(sizes.inputs, tile.lanes) if sizes.inputs >= tile.lanes else sizes.inputs
    source = sizes.tiles * sizes.layers * loads * source_cost
    return sizes.groups * sizes.points * (main + source) + _LAUNCH_COST * cores


def _best(plan: Builder, problem: Correlation, sizes: Sizes) -> tuple[float, _Blocks] | None:
    """The cheapest blocks, and their cost. Steady filters are prepared, unless there is too little local memory."""
    runtime = plan.runtime
    found = list(_prepared(runtime, problem, sizes)) if problem.has_steady_filters(plan) else []
    costs = (
        (_cost(runtime, problem, sizes, *each), each[1]) for each in found or _transforming(runtime, problem, sizes)
    )
    return min(costs, key=lambda pair: pair[0], default=None)


def refusal(plan: Builder, problem: Correlation, tile: int) -> str | None:
    if _best(plan, problem, Sizes.of(problem, tile)) is None:
        return "the spectra of a few tiles do not fit this device's local memory and the workspace"
    return None


def relative_cost(plan: Builder, problem: Correlation, tile: int) -> float:
    sizes = Sizes.of(problem, tile)
    best = _best(plan, problem, sizes)
    assert best is not None
    direct = choose_tile(plan.runtime, problem.dtype, sizes.outputs)
    vectors = ceil_div(sizes.outputs, direct.width) * direct.vectors
    return best[0] / (problem.products / sizes.outputs * vectors)


# The kernel that multiplies spectra, its work-groups for each unit, and its arguments but for those of the source.
_Multiplier = tuple[Kernel, int, dict[str, Any]]


def _transforming_multiplier(plan: Builder, problem: Correlation, sizes: Sizes, blocks: _Blocks) -> _Multiplier:
    filters, is_packed = matrices.filters(problem), _is_in_panels(plan.runtime, problem)
    packer = None if is_packed else Packer.of(filters, sizes.layers * sizes.taps, sizes.inputs)
    arguments = {"filters": (filters, packer), "tile": blocks.tile, "room": blocks.room}
    return winograd_cpu, ceil_div(sizes.outputs, blocks.tile.width), arguments


def _emit_prepared_multiplier(
    plan: Builder, problem: Correlation, tiles: Tiles, sizes: Sizes, blocks: _Blocks
) -> _Multiplier:
    tile, k = blocks.tile, sizes.layers * sizes.inputs
    panels = ceil_div(sizes.outputs, tile.width)
    if not _is_in_panels(plan.runtime, problem):
        packed = matrices.emit_filter_panels(
            plan, matrices.filters(problem), problem.filters.shape, tile.width, problem.dtype
        )
        problem = problem._replace(panels=packed)
    lines = on_host(FilterSpectra.lines(sizes.points, k))
    data = plan.empty(dense((sizes.groups * panels * lines * tile.width,), problem.dtype))
    filters = FilterSpectra(
        data=pointer(data),
        taps=matrices.filters(problem),
        transforms=(tiles.down, tiles.across),
        tile=tile,
        panels=Divisor.of(panels),
        inputs=size(sizes.inputs),
        outputs=size(sizes.outputs),
        k=size(k),
    )
    plan.launch(
        winograd_filters_cpu, sizes.groups * panels, 1, 20.0 * data.size, filters=filters, layers=size(sizes.layers)
    )
    plan.prepare(data)
    plan.prepare(ref_of(filters.taps.data))
    rows, line = ceil_div(blocks.tiles, TALL), LINE_BYTES // problem.dtype.itemsize
    pace, ahead = ceil_div(tile.width, rows), ceil_div(blocks.tiles * blocks.channels, rows * blocks.panels)
    tasks = Tasks(size(blocks.panels), blocks.room.tiles, size(min(pace, line)), size(round_up(ahead, line)))
    return winograd_prepared_cpu, ceil_div(panels, blocks.panels), {"filters": filters, "tasks": tasks}


def emit(plan: Builder, problem: Correlation, tile: int) -> None:
    runtime = plan.runtime
    sizes, dtype, cores = Sizes.of(problem, tile), problem.dtype, runtime.limits.compute_units
    best, tiles = _best(plan, problem, sizes), Tiles.of(problem, tile)
    assert best is not None
    if (chosen := best[1]).panels:
        multiply, parts, arguments = _emit_prepared_multiplier(plan, problem, tiles, sizes, chosen)
    else:
        multiply, parts, arguments = _transforming_multiplier(plan, problem, sizes, chosen)
    blocks, per_layer = ceil_div(sizes.tiles, chosen.tiles), ceil_div(sizes.inputs, chosen.channels)
    units, steps = sizes.groups * blocks, chosen.steps(sizes)
    pitch = round_up(chosen.tiles * chosen.channels, 2 * SKEW) + SKEW
    unit_bytes = steps * (sizes.points + sizes.quads) * pitch * dtype.itemsize
    wanted = max(_LAUNCH_BYTES * ceil_div(cores, 2) // unit_bytes, ceil_div(4 * cores, parts))
    per_launch = even_blocks(units, max(min(wanted, _MOST_BYTES // unit_bytes), 1), ceil_div(cores, parts))
    workspace = plan.empty(dense((per_launch * steps * (sizes.points + sizes.quads) * pitch,), dtype))
    peaks = plan.empty(dense((per_launch, chosen.tiles), dtype))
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
            tile_rows=size(2 if chosen.panels else chosen.tile.rows),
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
            tiles=tiles.without_epilogue(),
            spectra=spectra,
            room=chosen.room._replace(tiles=0, floors=0),
            lanes=chosen.tile.lanes,
            share=size(share),
            shares=Divisor.of(shares),
        )
        plan.launch(
            multiply,
            per_launch * parts,
            1,
            problem.products / launches / 2,
            tiles=tiles,
            spectra=spectra,
            grid=Shape.of((per_launch, parts)),
            share=bounds.spectrum_share(chosen.channels + steps, dtype),
            **arguments,
        )
