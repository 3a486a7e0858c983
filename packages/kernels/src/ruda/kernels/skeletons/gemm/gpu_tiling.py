"""Chooses the tile, the loaders and the split of K for the GPU schedule."""

from __future__ import annotations

import math

from ruda.core.dtypes import DType
from ruda.kernels._log import log
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import on_host, ref_of
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import GPU_ACCESS_BYTES, Divisor, Shape, ceil_div, gpu_group, round_up
from ruda.kernels.skeletons.gemm.gpu import QUAD, Access, Runs, Tile, gemm_gpu
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import Split, emit_merge, fits, parts_for_accuracy
from ruda.kernels.skeletons.gemm.views import Strided, Transposed, View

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
_LIGHTER_SPEED = 0.85
# A multiprocessor needs about this many threads of this kernel to hide its latencies.
_THREADS_PER_UNIT = 256
_LEAST_SPLIT_K = 256
_FEW_REGISTERS = 112
# One float32 running sum stays within the accuracy that we promise up to about this many terms.
_MOST_SPLIT_K = 2**16
# If the terms have one sign it needs fewer, which the small result of a long sum can afford.
_SHORT_SUM, _MEDIUM_SUM, _LONG_SUM = 2**9, 2**12, 2**15


def panel_width(columns: int) -> int:
    return min(round_up(max(columns, 1), 8), 64)


def _accesses(runtime: Runtime, product: Product, tile: Tile) -> tuple[Access, Access]:
    """Where registers are few, loads take no branch. Intel's compiler would wait for each before the branch ends."""
    (_, rows, columns, k), run = product.sizes(), on_host(product.run)

    def access(view: View | Transposed, count: int, width: int) -> Access:
        step, neighbour = abs(on_host(view.step)), abs(view.line_stride())
        along_lines = count > 1 and (neighbour < step or (neighbour == 1 and run == 1))
        whole = (view.panel or count) if along_lines else run
        branchless = runtime.limits.item_registers <= _FEW_REGISTERS and k > 0 and ref_of(view.data).size > 0
        for lanes in (GPU_ACCESS_BYTES // view.data.dtype.itemsize, QUAD):
            lanes = min(lanes, width * tile.block_k // tile.threads) if branchless else lanes
            if whole % lanes == 0 and view.is_aligned(lanes, along_lines):
                return Access(along_lines, lanes, branchless)
        return Access(along_lines, 1, branchless)

    return access(product.left, rows, tile.rows), access(product.right, columns, tile.columns)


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


def _registers(runtime: Runtime, product: Product, tile: Tile) -> int:
    """A thread has its sums and their factors. For each load it has the elements, and what finds and tests the next.

    The numbers are from AMD's and Intel's compilers.
    """
    values, rest = tile.thread_rows * tile.thread_columns + tile.thread_rows + tile.thread_columns, 6
    views, widths = (product.left, product.right), (tile.rows, tile.columns)
    for view, width, access in zip(views, widths, _accesses(runtime, product, tile), strict=True):
        share = width * tile.block_k // tile.threads
        each = 3 + max(access.lanes, QUAD) if access.branchless and not isinstance(view, Strided) else 4
        values, rest = values + share, rest + each * ceil_div(share, access.lanes)
    # It takes more to find the result if that has several axes for its rows or its columns.
    out = product.epilogue.out
    rest += 9 * (max(out.rows.shape.rank, out.columns.shape.rank) > 1)
    return values * max(product.dtype.itemsize // 4, 1) + rest


def _fitted(runtime: Runtime, product: Product, tiling: str | None) -> dict[Tile, float]:
    """The tiles with their speeds. One that would spill is shared among more threads, or takes less of K at once."""
    named = {tile: TILES[tile] for name, tile in tilings(runtime, product.dtype).items() if tiling in (None, name)}
    found = {}
    for tile, speed in named.items():
        lighter = tile._replace(block_k=8, thread_columns=QUAD)
        for each, share in ((tile, 1), (lighter, _LIGHTER_SPEED)):
            if (
                each.threads <= gpu_group(runtime)
                and _registers(runtime, product, each) <= runtime.limits.item_registers
            ):
                found[each] = speed * share
                break
    return found or named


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
        return on_busiest * tile.rows * tile.columns * steps / fitting[tile] + merge

    fitting = _fitted(runtime, product, tiling)
    accurate = parts_for_accuracy(product, _SHORT_SUM if k > _LONG_SUM else _MEDIUM_SUM)
    fewest = max(ceil_div(k, _MOST_SPLIT_K), accurate)
    more = [fewest << n for n in range(1, 10) if k >> n >= fewest * _LEAST_SPLIT_K]
    splits = [fewest, *(parts for parts in more if fits(product, parts))]
    return min(((tile, parts) for tile in fitting for parts in splits), key=seconds)


def emit(plan: Builder, product: Product, tiling: str | None) -> None:
    batches, rows, columns, _ = product.sizes()
    run = on_host(product.run)
    tile, parts = _choose(plan.runtime, product, tiling)
    accesses = _accesses(plan.runtime, product, tile)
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
        runs=Runs(Divisor.of(run), whole_tiles=product.taps > 1 and run % tile.block_k == 0),
        accesses=accesses,
        aligned=columns % QUAD == 0 and product.epilogue.is_aligned(QUAD),
        split=split,
    )
    if split is not None:
        emit_merge(plan, product, split)
