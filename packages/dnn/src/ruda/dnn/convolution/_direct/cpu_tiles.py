"""Register tiles whose rows are output channels, each a broadcast number, and whose vectors come from a local copy."""

from collections.abc import Callable

from ruda.core.dtypes import DType
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value, constant, device
from ruda.kernels.skeletons.axes import Index, ceil_div, cpu_lanes
from ruda.kernels.skeletons.gemm.cpu import Tile

# For each size of register file: rows and vectors.
_TILES = {
    32: ((8, 3), (6, 4), (5, 4), (4, 5), (3, 4), (2, 8), (1, 8)),
    16: ((6, 2), (4, 3), (5, 2), (3, 3), (2, 4), (1, 8)),
}
_LONGEST_REST = 4


def _lengths(tile: Tile) -> list[int]:
    return [tile.vectors, *range(min(tile.vectors - 1, _LONGEST_REST), 0, -1)]


@device
def in_tiles(tile: Tile, count: Value, work: Callable[[Index, int], None]) -> None:
    """Cover `count` vectors with whole tiles and then shorter ones. `work` gets the first vector, and how many."""
    first = constant(0, count.dtype)
    for length in _lengths(tile):
        while first + length <= count:
            work(first, length)
            first += length


def step_cost(tile: Tile, count: int) -> float:
    """Of one step of the sums of `count` vectors, in vector multiply-adds. A short tile waits for its loads."""
    total = 0.0
    for length in _lengths(tile):
        whole, count = divmod(count, length)
        total += whole * max(tile.rows * length, 2 * length + 0.75 * tile.rows + 2)
    return total


def choose_tile(runtime: Runtime, dtype: DType, outputs: int, most_rows: int = 8) -> Tile:
    """The one that wastes least, and has no more rows than there are `outputs`."""
    tiles = [Tile(*shape, cpu_lanes(runtime, dtype)) for shape in _TILES[runtime.limits.vector_registers]]

    def cost(tile: Tile) -> float:
        # The constant favours tall tiles, which read their vectors less often.
        return ceil_div(outputs, tile.rows) * (step_cost(tile, tile.vectors) / tile.vectors + 0.7)

    return min((tile for tile in tiles if tile.rows <= min(outputs, most_rows)), key=cost)
