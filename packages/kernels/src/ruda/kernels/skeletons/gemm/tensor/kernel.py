"""The kernel: a pipeline of K tiles through shared memory, and then the sums through the same memory to the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ruda.core.dtypes import bool_, float32, int32, uint8, uint64
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    group_id,
    kernel,
    local_array,
    local_id,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.dsl.intrinsics import recast
from ruda.kernels.dsl.ptx import Address, Register, instruction, shared_address
from ruda.kernels.skeletons.axes import Index, Shape
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import Split
from ruda.kernels.skeletons.gemm.tensor.boxes import Boxes, Folded
from ruda.kernels.skeletons.gemm.tensor.copies import KAxis, Share
from ruda.kernels.skeletons.gemm.tensor.k_tile import KTile
from ruda.kernels.skeletons.gemm.tensor.recipe import BARRIER_BYTES, Recipe
from ruda.kernels.skeletons.gemm.tensor.tiles import TILES, Tile

# The epilogue's operands are read this many rows ahead.
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Operand:
    """How a view is read. `ragged` is for the threads' loaders, and `folded` for TMA."""

    k_tile: KTile
    ragged: bool
    folded: tuple[Folded, ...]


@dataclass(frozen=True)
class Grid:
    """Work-groups go down a `band` of tiles before they go across, so that those which run together share lines."""

    shape: Shape
    band: Value


@dataclass(frozen=True)
class _Pipeline:
    """A work-group's part of K, and the memory that it passes through."""

    recipe: Recipe
    k_tiles: tuple[KTile, KTile]
    memory: Pointer
    begin: Value
    end: Value

    def stage(self, number: Index) -> tuple[Pointer, Pointer]:
        lefts = self.memory + number * (self.k_tiles[0].bytes + self.k_tiles[1].bytes)
        return lefts, lefts + self.k_tiles[0].bytes


@device
def _through_registers(pipeline: _Pipeline, tile: Tile, shares: list[Share]) -> None:
    width, stage = pipeline.k_tiles[0].width, 0
    for share, target in zip(shares, pipeline.stage(0), strict=True):
        share.deposit(share.fetch(pipeline.begin), target)
    barrier()
    for first in range(pipeline.begin, pipeline.end, width):
        fetched = [share.fetch(first + width) for share in shares]
        tile.add(*pipeline.stage(stage))
        stage ^= 1
        for side in unrolled(2):
            shares[side].deposit(fetched[side], pipeline.stage(stage)[side])
        barrier()


@device
def _overlapped(
    pipeline: _Pipeline, tile: Tile, start: Callable[[Value, Index], None], wait: Callable[[Value, Value], None]
) -> None:
    """While one stage is multiplied, the others are being filled."""
    stages, width = pipeline.recipe.stages, pipeline.k_tiles[0].width
    for ahead in unrolled(stages - 1):
        start(pipeline.begin + ahead * width, ahead)
    stage, free, phase = constant(0, int32), constant(stages - 1, int32), constant(0, int32)
    # If the loop might make no trip, ptxas would wait for each wgmma as soon as it is issued.
    first = pipeline.begin.astype(pipeline.end.dtype)
    while True:
        wait(stage, phase)
        if tile.is_async:
            if not pipeline.recipe.strategy.is_tma:
                instruction("fence.proxy.async.shared::cta")
                barrier()
            tile.add(*pipeline.stage(stage))
        # After this, no warp reads the stage before.
        barrier()
        start(first + (stages - 1) * width, free)
        if not tile.is_async:
            tile.add(*pipeline.stage(stage))
        free = stage
        phase ^= (stage == stages - 1).astype(int32)
        stage = where(stage == stages - 1, 0, stage + 1)
        first += width
        if first >= pipeline.end:
            break
    tile.settle()
    barrier()


@device
def _by_threads(pipeline: _Pipeline, tile: Tile, shares: list[Share]) -> None:
    def start(first: Value, stage: Index) -> None:
        if first < pipeline.end:
            for share, target in zip(shares, pipeline.stage(stage), strict=True):
                share.start(first, target)
        # Empty groups keep the count that the wait relies on.
        instruction("cp.async.commit_group")

    _overlapped(pipeline, tile, start, lambda *_: instruction("cp.async.wait_group", pipeline.recipe.stages - 2))


@device
def _by_engine(pipeline: _Pipeline, tile: Tile, boxes: list[Boxes]) -> None:
    recipe, k_tiles = pipeline.recipe, pipeline.k_tiles
    barriers = shared_address(pipeline.memory) + recipe.barriers_at(k_tiles)
    if local_id() == 0:
        for stage in unrolled(recipe.stages):
            instruction("mbarrier.init.shared::cta.b64", Address(barriers + stage * BARRIER_BYTES), 1)
        instruction("fence.proxy.async.shared::cta")
    barrier()

    def start(first: Value, stage: Index) -> None:
        if (local_id() == 0) & (first < pipeline.end):
            full, expected = barriers + stage * BARRIER_BYTES, k_tiles[0].bytes + k_tiles[1].bytes
            instruction("mbarrier.arrive.expect_tx.shared::cta.b64", Register(uint64), Address(full), expected)
            for each, target in zip(boxes, pipeline.stage(stage), strict=True):
                each.start(first, target, full)

    def wait(stage: Value, phase: Value) -> None:
        while not _has_filled(barriers + stage * BARRIER_BYTES, phase):
            pass

    _overlapped(pipeline, tile, start, wait)


def _has_filled(full: Value, phase: Value) -> Value:
    answer = Register(bool_)
    instruction("mbarrier.try_wait.parity.shared::cta.b64", answer, Address(full), phase)
    return answer.value


@device
def _finish(
    product: Product,
    recipe: Recipe,
    sums: Pointer,
    corner: tuple[Index, Index, Value, Value],
    lanes: int,
    split: Split | None,
) -> None:
    """A thread keeps its columns and goes down the rows, so that a warp writes neighbours in memory."""
    (part, batch, first_row, first_column), epilogue = corner, product.epilogue
    across = min(recipe.columns // lanes, recipe.threads)
    down, rows = recipe.threads // across, minimum(product.rows - first_row, recipe.rows)
    for column in range(
        local_id() % across * lanes, minimum(product.columns - first_column, recipe.columns), across * lanes
    ):
        at = first_column + column
        for top in range(local_id() // across, rows, down * _ROWS_AT_ONCE):
            lines = [minimum(top + step * down, rows - 1) for step in unrolled(_ROWS_AT_ONCE)]
            totals = [sums.load(row * recipe.sums_pitch + column, lanes, aligned=lanes > 1) for row in lines]
            operands = [[] if split else epilogue.fetch(batch, first_row + row, at, lanes, True) for row in lines]
            for step, row in enumerate(lines):
                if top + step * down < rows:
                    if split is None:
                        result = epilogue.formula(totals[step], *operands[step])
                        epilogue.store(batch, first_row + row, at, result, lanes, True)
                    else:
                        offset = split.at(product, part, batch, first_row + row, at)
                        split.partials.data.store(offset, totals[step], aligned=True)


@kernel(distinct_buffers=True)
def gemm_tensor(
    product: Product,
    recipe: Recipe,
    operands: tuple[Operand, Operand],
    grid: Grid,
    k_axis: KAxis,
    lanes: int,
    split: Split | None,
) -> None:
    part, batch, band, column_block, within = grid.shape.coordinates(group_id())
    firsts = (band * grid.band + within) * recipe.rows, constant(column_block, grid.band.dtype) * recipe.columns
    if firsts[0] >= product.rows:
        return
    begin, end = constant(0, int32), k_axis.padded.size * k_axis.taps
    if split is not None:
        begin, end = part * split.k_per_part, minimum((part + 1) * split.k_per_part, end)

    k_tiles = operands[0].k_tile, operands[1].k_tile
    pipeline = _Pipeline(recipe, k_tiles, local_array(uint8, recipe.shared_bytes(k_tiles)), begin, end)
    tile = TILES[recipe.strategy.tile_kind](recipe, k_tiles, product.left.data.dtype)
    sides = list(zip((product.left, product.right), operands, firsts, (product.rows, product.columns), strict=True))
    if recipe.strategy.is_tma:
        boxes = [
            Boxes(side, view, how.folded, how.k_tile, k_axis, batch, first, count)
            for side, (view, how, first, count) in enumerate(sides)
        ]
        _by_engine(pipeline, tile, boxes)
    else:
        shares = [
            Share.of(view, how.k_tile, recipe, k_axis, batch, first, count, how.ragged)
            for view, how, first, count in sides
        ]
        (_through_registers if recipe.strategy.is_sync else _by_threads)(pipeline, tile, shares)

    sums = recast(pipeline.memory, float32)
    tile.deposit(sums)
    barrier()
    _finish(product, recipe, sums, (part, batch, *firsts), lanes, split)
