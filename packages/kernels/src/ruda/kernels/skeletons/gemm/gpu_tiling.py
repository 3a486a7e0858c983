"""Chooses the tile, the loaders and the split of K for the GPU schedule."""

from __future__ import annotations

import math

from ruda.core.dtypes import DType
from ruda.kernels._log import log
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import on_host
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import GPU_ACCESS_BYTES, Divisor, Shape, ceil_div, gpu_group, round_up
from ruda.kernels.skeletons.gemm.gpu import QUAD, Access, Tile, gemm_gpu
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import Split, emit_merge, fits, parts_for_accuracy
from ruda.kernels.skeletons.gemm.views import Transposed, View

# Each with an estimate of its share of the best tile's speed, from its FMAs per shared-memory load.
TILES = {
    Tile(128, 128, 8, 8, 8): 1.0,
    Tile(128, 64, 8, 8, 8): 0.92,
    Tile(64, 128, 8, 8, 8): 0.92,
    Tile(64, 64, 16, 8, 4): 0.75,
    Tile(128, 32, 16, 8, 4): 0.65,
    Tile(16, 128, 16, 4, 4): 0.4,
    Tile(32, 32, 16, 4, 4): 0.4,
    Tile(16, 32, 8, 4, 4): 0.2,
}
# A multiprocessor needs about this many threads of this kernel to hide its latencies.
_THREADS_PER_UNIT = 256
_LEAST_SPLIT_K = 256
# One float32 running sum stays within the accuracy that we promise up to about this many terms.
_MOST_SPLIT_K = 2**16
# If the terms have one sign it needs fewer, which the small result of a long sum can afford.
_SHORT_SUM, _MEDIUM_SUM, _LONG_SUM = 2**9, 2**12, 2**15


def panel_width(columns: int) -> int:
    return min(round_up(max(columns, 1), 8), 64)


def _access(view: View | Transposed, count: int, run: int) -> Access:
    step, neighbour = abs(on_host(view.step)), abs(view.line_stride())
    along_lines = count > 1 and (neighbour < step or (neighbour == 1 and run == 1))
    whole = (view.panel or count) if along_lines else run
    for lanes in (GPU_ACCESS_BYTES // view.data.dtype.itemsize, QUAD):
        if whole % lanes == 0 and view.is_aligned(lanes, along_lines):
            return Access(along_lines, lanes)
    return Access(along_lines, 1)


def tilings(runtime: Runtime, dtype: DType) -> dict[str, Tile]:
    """The tiles that this device has room for."""
    fitting = [
        tile
        for tile in TILES
        if tile.threads <= gpu_group(runtime)
        and tile.shared_elements * dtype.itemsize + 256 <= runtime.limits.local_bytes
        and tile.thread_rows * tile.thread_columns * dtype.itemsize <= 256
    ] or [min(TILES, key=lambda tile: tile.threads)]
    return {f"{tile.rows}x{tile.columns}": tile for tile in fitting}


def _choose(runtime: Runtime, product: Product, tiling: str | None) -> tuple[Tile, int]:
    """The tile, and the number of parts of K, that should finish first."""
    batches, rows, columns, k = product.sizes()
    units = runtime.limits.compute_units

    def seconds(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        groups = parts * batches * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        on_busiest = max(ceil_div(groups, units), _THREADS_PER_UNIT / tile.threads)
        # Starting and finishing a tile costs about as much as 32 steps, and a merge is a launch of its own.
        steps = round_up(ceil_div(k, parts), tile.block_k) + 32
        merge = 0 if parts == 1 else 2**19 + 64 * parts * batches * rows * columns / units
        return on_busiest * tile.rows * tile.columns * steps / TILES[tile] + merge

    fitting = [tile for name, tile in tilings(runtime, product.dtype).items() if tiling in (None, name)]
    accurate = parts_for_accuracy(product, _SHORT_SUM if k > _LONG_SUM else _MEDIUM_SUM)
    fewest = max(ceil_div(k, _MOST_SPLIT_K), accurate)
    more = [fewest << n for n in range(1, 10) if k >> n >= fewest * _LEAST_SPLIT_K]
    splits = [fewest, *(parts for parts in more if fits(product, parts))]
    return min(((tile, parts) for tile in fitting for parts in splits), key=seconds)


def emit(plan: Builder, product: Product, tiling: str | None) -> None:
    batches, rows, columns, _ = product.sizes()
    run = on_host(product.run)
    tile, parts = _choose(plan.runtime, product, tiling)
    accesses = _access(product.left, rows, run), _access(product.right, columns, run)
    log.debug("gemm %s: %s in %d parts, %s", product.sizes(), tile, parts, accesses)

    split = Split.of(plan, product, parts, tile.block_k) if parts > 1 else None
    grid = parts, batches, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    plan.launch(
        gemm_gpu,
        math.prod(grid),
        tile.threads,
        product.work(),
        product=product,
        tile=tile,
        grid=Shape.of(grid),
        runs=Divisor.of(run),
        accesses=accesses,
        aligned=columns % QUAD == 0 and product.epilogue.is_aligned(QUAD),
        split=split,
    )
    if split is not None:
        emit_merge(plan, product, split)
