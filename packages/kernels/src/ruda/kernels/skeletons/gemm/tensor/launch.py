"""From a product and a recipe to launches, or to the reason why they do not go together."""

from __future__ import annotations

import math
from dataclasses import replace

from ruda.kernels._log import log
from ruda.kernels.dsl.arguments import on_host, ref_of, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Axes, Divisor, Shape, ceil_div, is_unit
from ruda.kernels.skeletons.gemm.gpu import QUAD
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import Split, emit_merge
from ruda.kernels.skeletons.gemm.tensor.boxes import Mapped, describe
from ruda.kernels.skeletons.gemm.tensor.choice import choose_parts, padded_run
from ruda.kernels.skeletons.gemm.tensor.copies import KAxis
from ruda.kernels.skeletons.gemm.tensor.k_tile import CHUNK_BYTES, KTile
from ruda.kernels.skeletons.gemm.tensor.kernel import Grid, Operand, gemm_tensor
from ruda.kernels.skeletons.gemm.tensor.recipe import Recipe
from ruda.kernels.skeletons.gemm.views import Strided

_BAND_ROWS = 2048


def _prepared(product: Product) -> Product:
    """A lone line may as well be said to have neighbours, so that chunks can lie across it."""
    left, right = (
        replace(view, lines=Axes.of((2,), (1,)))
        if isinstance(view, Strided) and not view.lines.strides and not is_unit(view.step)
        else view
        for view in (product.left, product.right)
    )
    return replace(product, left=left, right=right).by_rows()


def _k_tiles(product: Product, recipe: Recipe) -> tuple[KTile, KTile] | None:
    itemsize, along_lines = product.left.data.dtype.itemsize, []
    for view in (product.left, product.right):
        along_lines += [along for along in (False, True) if view.is_aligned(CHUNK_BYTES // itemsize, along)][:1]
    return recipe.k_tiles(itemsize, (along_lines[0], along_lines[1])) if len(along_lines) == 2 else None


def _maps(product: Product, k_tiles: tuple[KTile, KTile]) -> list[Mapped | str]:
    batches, *counts, _ = product.sizes()
    each = zip((product.left, product.right), k_tiles, counts, strict=True)
    return [describe(view, k_tile, batches, count, on_host(product.run), product.taps) for view, k_tile, count in each]


def refusal(product: Product, recipe: Recipe) -> str | None:
    """Why the loader cannot read these views."""
    product = _prepared(product)
    k_tiles = _k_tiles(product, recipe)
    if k_tiles is None:
        return f"an operand is not made of runs that are aligned to {CHUNK_BYTES} bytes"
    reasons = [found for found in _maps(product, k_tiles) if isinstance(found, str)] if recipe.strategy.is_tma else []
    return next(iter(reasons), None)


def emit(plan: Builder, product: Product, recipe: Recipe) -> None:
    """`refusal` has found nothing."""
    product = _prepared(product)
    k_tiles, run = _k_tiles(product, recipe), on_host(product.run)
    assert k_tiles is not None
    maps = [found for found in _maps(product, k_tiles) if isinstance(found, Mapped)] if recipe.strategy.is_tma else []
    padded = padded_run(recipe, run, k_tiles[0].itemsize)
    batches, rows, columns, _ = product.sizes()
    parts = choose_parts(plan.runtime, recipe, (batches, rows, columns, padded * product.taps), k_tiles[0].itemsize)
    split = Split.of(plan, replace(product, run=size(padded)), parts, k_tiles[0].width) if parts > 1 else None
    log.debug("gemm %s: %s in %d parts", product.sizes(), recipe, parts)

    row_blocks = ceil_div(rows, recipe.rows)
    bands = ceil_div(row_blocks, _BAND_ROWS // recipe.rows)
    grid = parts, batches, bands, ceil_div(columns, recipe.columns), ceil_div(row_blocks, bands)
    operands = tuple(
        Operand(k_tile, not maps and k_tile.along_lines and count % k_tile.chunk > 0, maps[side].folded if maps else ())
        for side, (k_tile, count) in enumerate(zip(k_tiles, (rows, columns), strict=True))
    )
    plan.launch(
        gemm_tensor,
        math.prod(grid),
        recipe.threads,
        product.work() / 16,
        product=product,
        recipe=recipe,
        operands=operands,
        grid=Grid(Shape.of(grid), size(grid[-1])),
        k_axis=KAxis(size(run), Divisor.of(padded), product.taps, not maps and padded > run),
        lanes=QUAD if split or (columns % QUAD == 0 and product.epilogue.is_aligned(QUAD)) else 1,
        split=split,
    )
    if maps:
        sides = zip(maps, (product.left, product.right), strict=True)
        plan.map_tensors(*((each.map, ref_of(view.data).shifted(each.shift)) for each, view in sides))
    if split is not None:
        emit_merge(plan, product, split)
