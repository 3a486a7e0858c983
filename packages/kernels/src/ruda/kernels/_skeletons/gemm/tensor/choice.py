"""Which strategies a device has, the shapes of each, and a model of their speed."""

from __future__ import annotations

from ruda.core._dtypes import HALVES, DType, float16, float32
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.axes import ceil_div, round_up
from ruda.kernels._skeletons.gemm.product import Product
from ruda.kernels._skeletons.gemm.split import MOST_BYTES
from ruda.kernels._skeletons.gemm.tensor.recipe import ConvAlgorithm, Recipe, Strategy, TileKind
from ruda.kernels._skeletons.gemm.tensor.slab import CHUNK_BYTES, ROW_BYTES
from ruda.kernels.dsl._arguments import on_host

# The batches, rows, columns and depth of a product.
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
    (128, 256, 8, 1, 4), (256, 128, 8, 1, 4), (128, 128, 8, 1, 3), (128, 128, 8, 1, 2), (128, 128, 8, 1, 5), (256, 64, 8, 1, 2),
    (128, 64, 4, 1, 4), (128, 64, 4, 1, 3), (128, 64, 4, 1, 2), (64, 128, 4, 1, 4), (64, 128, 4, 1, 3), (64, 128, 4, 1, 2), (64, 256, 4, 1, 2), (64, 64, 4, 1, 4), (64, 64, 4, 1, 2),
]  # fmt: skip
_WARP_SHAPES = [(128, 128, 2, 2, 3), (128, 64, 2, 2, 3), (64, 128, 2, 2, 3), (64, 64, 2, 2, 4)]
# A slab on its way through registers leaves room for half as many sums.
_SYNC_SHAPES = [(128, 128, 2, 4, 2), (64, 64, 2, 2, 2)]
# One float32 running sum stays within the accuracy that we promise up to about this many terms.
_MOST_SPLIT_DEPTH, _LEAST_SPLIT_SLABS = 2**14, 4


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
    least = 90 if strategy._is_tma else 70 if strategy._is_sync and kind is TileKind.CMMA and dtype == float16 else 80
    if have < least or (kind is TileKind.WGMMA and have != 90):
        wanted = "9.0" if kind is TileKind.WGMMA else f"{least / 10} or later"
        return f"for {dtype} it needs compute capability {wanted}, and {runtime.device.name} has {have / 10}"
    return None


def strategies(runtime: Runtime, dtype: DType, precision: str) -> list[Strategy]:
    """Those that may be chosen unasked, the most promising first.

    A fault in a TMA kernel can hang where another would fail its check, so they are chosen only on the
    architecture that they have run on.
    """
    every = (Strategy(algorithm, kind) for kind, algorithms in _PAIRS.items() for algorithm in algorithms)
    usable = (each for each in every if device_refusal(runtime, each, dtype, precision) is None)
    return [each for each in usable if not each._is_tma or runtime.limits.capability == 90]


def _shared_bytes(recipe: Recipe, itemsize: int) -> int:
    return recipe.shared_bytes(recipe.slabs(itemsize, (True, True)))


def recipes(runtime: Runtime, strategy: Strategy, dtype: DType) -> list[Recipe]:
    """The shapes that this device has room for, with fewer stages where that makes room."""
    is_warpgroups = strategy.tile_kind is TileKind.WGMMA
    found = []
    for *shape, most in _WARPGROUP_SHAPES if is_warpgroups else _SYNC_SHAPES if strategy._is_sync else _WARP_SHAPES:
        each = (Recipe(strategy, *shape, stages) for stages in range(most, 1, -1))
        found += [recipe for recipe in each if _shared_bytes(recipe, dtype.itemsize) < runtime.limits.local_bytes][:1]
    return list(dict.fromkeys(found))


def _seconds(runtime: Runtime, recipe: Recipe, sizes: Sizes, itemsize: int, parts: int) -> float:
    batches, rows, columns, depth = sizes
    units, width = runtime.limits.compute_units, ROW_BYTES // itemsize
    resident = max(runtime.limits.local_bytes // _shared_bytes(recipe, itemsize), 1)
    groups = parts * batches * ceil_div(rows, recipe.rows) * ceil_div(columns, recipe.columns)
    slabs, on_busiest = ceil_div(ceil_div(depth, width), parts), ceil_div(groups, units)
    area = recipe.rows * recipe.columns
    kind = recipe.strategy.tile_kind
    slab = (
        (1 if recipe.strategy._is_tma else 1.5 if recipe.strategy._is_sync else 1.1)
        * {TileKind.WGMMA: 1, TileKind.MMA: 1.7, TileKind.CMMA: 2}[kind]
        * max(area / 32, (recipe.rows + recipe.columns) * 3)
    )
    busy, alone = slabs * slab + area / 8, slabs * max(slab, 1200 / (recipe.stages - 1)) + area / 8 + 3000
    cycles = max(on_busiest * busy, ceil_div(on_busiest, resident) * alone)
    merge = 0 if parts == 1 else 5000 + parts * batches * rows * columns * 4 / 16 / units
    return (cycles + merge) / 1.7e9


def choose_parts(runtime: Runtime, recipe: Recipe, sizes: Sizes, itemsize: int) -> int:
    """Into how many parts to split the depth. None of them is empty."""
    batches, rows, columns, depth = sizes
    slabs, units = ceil_div(depth, ROW_BYTES // itemsize), runtime.limits.compute_units
    tiles = batches * ceil_div(rows, recipe.rows) * ceil_div(columns, recipe.columns)
    room = max(MOST_BYTES // (4 * batches * rows * (columns + 3)), 1)
    fewest = min(ceil_div(depth, _MOST_SPLIT_DEPTH), room)
    filling = {waves * units // tiles for waves in (1, 2, 3, 4, 6)} | {2, 3, 4}
    choices = [
        fewest,
        *(parts for parts in sorted(filling) if fewest < parts <= min(room, slabs // _LEAST_SPLIT_SLABS)),
    ]
    best = min(choices, key=lambda parts: _seconds(runtime, recipe, sizes, itemsize, parts))
    return ceil_div(slabs, ceil_div(slabs, best))


def padded_run(recipe: Recipe, run: int, itemsize: int) -> int:
    """Threads read whole chunks of a run, and TMA whole slabs."""
    return round_up(run, (ROW_BYTES if recipe.strategy._is_tma else CHUNK_BYTES) // itemsize)


def expected_seconds(runtime: Runtime, recipe: Recipe, product: Product, itemsize: int) -> float:
    batches, rows, columns, _ = product.by_rows().sizes()
    sizes = batches, rows, columns, product.taps * padded_run(recipe, on_host(product.run), itemsize)
    return _seconds(runtime, recipe, sizes, itemsize, choose_parts(runtime, recipe, sizes, itemsize))
