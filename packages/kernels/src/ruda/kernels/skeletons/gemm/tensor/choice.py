"""Which strategies a device has, the shapes of each, and a model of their speed."""

from __future__ import annotations

import os

from ruda.core import OptionError
from ruda.core.dtypes import HALVES, DType, float16, float32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import on_host
from ruda.kernels.skeletons.axes import ceil_div, round_up
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import MOST_BYTES
from ruda.kernels.skeletons.gemm.strategy import ConvAlgorithm, Strategy, TileKind
from ruda.kernels.skeletons.gemm.tensor.k_tile import CHUNK_BYTES, ROW_BYTES
from ruda.kernels.skeletons.gemm.tensor.recipe import Recipe

# The batches, rows, columns and K of a product.
Sizes = tuple[int, int, int, int]

_CYCLIC, _STRIDED = (ConvAlgorithm.SIMPLE_ASYNC_CYCLIC, ConvAlgorithm.SIMPLE_ASYNC_STRIDED)
_TMA = ConvAlgorithm.SIMPLE_ASYNC_TMA
# The loaders of each kind of tile. Both go from the fastest to the slowest.
_PAIRS = {
    TileKind.WGMMA: (_TMA, _STRIDED),
    TileKind.MMA: (_TMA, _STRIDED, ConvAlgorithm.SIMPLE_SYNC_STRIDED),
    TileKind.CMMA: (_TMA, _CYCLIC, ConvAlgorithm.SIMPLE_SYNC_CYCLIC),
}
# Rows, columns, warps down and across, and stages.
_WARPGROUP_SHAPES = [
    (128, 256, 8, 1, 4),
    (256, 128, 8, 1, 4),
    (128, 128, 8, 1, 3),
    (128, 64, 4, 1, 3),
    (64, 128, 4, 1, 3),
    (64, 64, 4, 1, 4),
]
_WARP_SHAPES = [(128, 128, 2, 2, 3), (128, 64, 2, 2, 3), (64, 128, 2, 2, 3), (64, 64, 2, 2, 4)]
# A K tile on its way through registers leaves room for half as many sums.
_SYNC_SHAPES = [(128, 128, 2, 4, 2), (64, 64, 2, 2, 2)]
_AMPLE_SHARED_BYTES = 2**17
# Tensor cores may truncate as they add, so their running sums are kept shorter than the plain kernel's.
_MOST_SPLIT_K, _LEAST_SPLIT_K_TILES = 2**14, 4
# A fault in a TMA kernel can hang where another would fail its check. So those are chosen unasked only on the compute
# capabilities that they have run on.
_TMA_HAS_RUN_ON: tuple[int, ...] = ()

# The model is of an H100's multiprocessor, from its data sheet. It gives the sums that a cycle adds a K tile to, the
# bytes that it gets in a cycle, and the cycles that a load and a launch take.
_SUMS_PER_CYCLE = {TileKind.WGMMA: 32, TileKind.MMA: 19, TileKind.CMMA: 16}
_L2_BYTES, _MEMORY_BYTES, _LATENCY, _LAUNCH, _HERTZ = 42, 14, 1300, 5000, 1.7e9


def device_refusal(runtime: Runtime, strategy: Strategy, dtype: DType, precision: str) -> str | None:
    """Why this strategy cannot multiply this type on this device, whatever the shapes."""
    kind, have = strategy.tile_kind, runtime.limits.capability
    if strategy.algorithm not in _PAIRS[kind]:
        return f"{kind.name} tiles go with {', '.join(algorithm.name for algorithm in _PAIRS[kind])}"
    if not have or runtime.schedule != "gpu":
        return (
            f"tensor cores need an NVIDIA GPU through CUDA, and this is {runtime.device.spec} ({runtime.device.name})"
        )
    if dtype == float32 and precision != "tf32":
        return 'tensor cores would narrow float32, which only precision="tf32" allows'
    if dtype not in (*HALVES, float32) or (dtype == float32 and kind is TileKind.WGMMA):
        return f"{kind.name} tiles do not take {dtype}"
    least = 90 if strategy.is_tma else 70 if strategy.is_sync and kind is TileKind.CMMA and dtype == float16 else 80
    if have < least or (kind is TileKind.WGMMA and have != 90):
        wanted = "9.0" if kind is TileKind.WGMMA else f"{least / 10} or later"
        return f"for {dtype} it needs compute capability {wanted}, and {runtime.device.name} has {have / 10}"
    return None


def is_offered(strategy: Strategy, capability: int) -> bool:
    """Whether a device that has this strategy may take it without being forced to."""
    setting = os.environ.get("RUDA_WGMMA", "").strip()
    if setting not in ("", "0", "1"):
        raise OptionError(f"RUDA_WGMMA must be 0, 1 or unset, got {setting!r}")
    is_withheld = setting == "0" and strategy.tile_kind is TileKind.WGMMA
    return not is_withheld and (not strategy.is_tma or capability in _TMA_HAS_RUN_ON)


def strategies(runtime: Runtime, dtype: DType, precision: str, unasked: bool = True) -> list[Strategy]:
    """Those that the device has, the most promising first. With `unasked`, only those that need not be forced."""
    every = (Strategy(algorithm, kind) for kind, algorithms in _PAIRS.items() for algorithm in algorithms)
    usable = (each for each in every if device_refusal(runtime, each, dtype, precision) is None)
    return [each for each in usable if not unasked or is_offered(each, runtime.limits.capability)]


def _shared_bytes(recipe: Recipe, itemsize: int) -> int:
    return recipe.shared_bytes(recipe.k_tiles(itemsize, (True, True)))


def recipes(runtime: Runtime, strategy: Strategy, dtype: DType) -> list[Recipe]:
    """The shapes that this device has room for, with fewer stages where that makes room."""
    is_warpgroups = strategy.tile_kind is TileKind.WGMMA
    found = []
    shapes = _WARPGROUP_SHAPES if is_warpgroups else _SYNC_SHAPES if strategy.is_sync else _WARP_SHAPES
    # Ties go to even in one instruction, from the cards on that can do it. Away from zero takes them two.
    rounding = "rn" if runtime.limits.capability >= 90 else "rna"
    for rows, columns, down, across, most in shapes:
        if (rows, columns) == (128, 128) and runtime.limits.local_bytes < _AMPLE_SHARED_BYTES:
            # This work-group has a multiprocessor to itself, whose schedulers need two warps each to hide a wait.
            across = 8 // down
        each = (Recipe(strategy, rows, columns, down, across, stages, rounding) for stages in range(most, 1, -1))
        found += [recipe for recipe in each if _shared_bytes(recipe, dtype.itemsize) < runtime.limits.local_bytes][:1]
    return list(dict.fromkeys(found))


def _seconds(runtime: Runtime, recipe: Recipe, sizes: Sizes, itemsize: int, parts: int) -> float:
    """Work-groups that share a multiprocessor take turns at its units, and hide each other's waits."""
    (batches, rows, columns, k), strategy, units = sizes, recipe.strategy, runtime.limits.compute_units
    area, resident = recipe.rows * recipe.columns, max(runtime.limits.local_bytes // _shared_bytes(recipe, itemsize), 1)
    groups = parts * batches * ceil_div(rows, recipe.rows) * ceil_div(columns, recipe.columns)
    k_tiles, on_busiest = ceil_div(ceil_div(k * itemsize, ROW_BYTES), parts), ceil_div(groups, units)
    step = max(area / _SUMS_PER_CYCLE[strategy.tile_kind], (recipe.rows + recipe.columns) * ROW_BYTES / _L2_BYTES)
    step *= 1 if strategy.is_tma else 1.5 if strategy.is_sync else 1.1
    ending = area * itemsize / _MEMORY_BYTES
    alone = k_tiles * max(step, _LATENCY / (recipe.stages - 1)) + ending + 2 * _LATENCY
    cycles = max(on_busiest * (k_tiles * step + ending), ceil_div(on_busiest, resident) * alone)
    merge = 0 if parts == 1 else _LAUNCH + 4 * parts * batches * rows * columns / (_MEMORY_BYTES * units)
    return (cycles + merge) / _HERTZ


def choose_parts(runtime: Runtime, recipe: Recipe, sizes: Sizes, itemsize: int) -> int:
    """Into how many parts to split K. None of them is empty."""
    batches, rows, columns, k = sizes
    k_tiles, units = ceil_div(k, ROW_BYTES // itemsize), runtime.limits.compute_units
    tiles = batches * ceil_div(rows, recipe.rows) * ceil_div(columns, recipe.columns)
    room = max(MOST_BYTES // (4 * batches * rows * (columns + 3)), 1)
    fewest = min(ceil_div(k, _MOST_SPLIT_K), room)
    filling = {waves * units // tiles for waves in (1, 2, 3, 4, 6)} | {2, 3, 4}
    choices = [
        fewest,
        *(parts for parts in sorted(filling) if fewest < parts <= min(room, k_tiles // _LEAST_SPLIT_K_TILES)),
    ]
    best = min(choices, key=lambda parts: _seconds(runtime, recipe, sizes, itemsize, parts))
    return ceil_div(k_tiles, ceil_div(k_tiles, best))


def padded_run(recipe: Recipe, run: int, itemsize: int) -> int:
    """Threads read whole chunks of a run, and TMA whole K tiles."""
    return round_up(run, (ROW_BYTES if recipe.strategy.is_tma else CHUNK_BYTES) // itemsize)


def expected_seconds(runtime: Runtime, recipe: Recipe, product: Product, itemsize: int) -> float:
    batches, rows, columns, _ = product.by_rows().sizes()
    sizes = batches, rows, columns, product.taps * padded_run(recipe, on_host(product.run), itemsize)
    return _seconds(runtime, recipe, sizes, itemsize, choose_parts(runtime, recipe, sizes, itemsize))
