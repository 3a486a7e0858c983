"""Chooses the register tile and the cache blocks of the CPU schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ruda.core.dtypes import DType, bool_
from ruda.kernels._log import log
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl.arguments import fixed, index, on_host, pointer, ref_of, size
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Shape, ceil_div, cpu_lanes, is_unit, round_up
from ruda.kernels.skeletons.gemm.cpu import Ahead, Blocks, Scratch, Tile, gemm_cpu
from ruda.kernels.skeletons.gemm.cpu_packing import Packer
from ruda.kernels.skeletons.gemm.cpu_transposing import TransposingPacker
from ruda.kernels.skeletons.gemm.epilogue import Epilogue
from ruda.kernels.skeletons.gemm.panels import with_prepared_panels
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.split import Split, emit_merge, fits, parts_for_accuracy
from ruda.kernels.skeletons.gemm.views import Strided, Transposed, View
from ruda.kernels.skeletons.pairs import Steps
from ruda.kernels.skeletons.streams import LINE_BYTES

# For each size of register file: rows, vectors, and the share of the best tile's speed.
_TILES = {32: ((6, 4, 1.0), (8, 3, 0.96), (8, 2, 0.9), (8, 1, 0.6)), 16: ((6, 2, 1.0), (4, 3, 0.99), (8, 1, 0.6))}
# PoCL's local memory is one core's L2. Using more than this gains nothing.
_MOST_SCRATCH = 2**20
_MOST_TAPS = 64
# How many blocks of K one running sum takes.
_MOST_BLOCKS = 256
# A left operand that is packed is staged several tiles at a time, and those should stay in L1.
_MOST_K, _MOST_PACKED_K = 1024, 256
_SHORT_RUN, _LONG_RUN = 4, 256
# With no more rows than this, waiting for the weights to come from memory is a large part of the time.
_FEW_ROWS = 200
_LONGEST_DIRECT_STEP = 32
# The most elements of a right operand that every core reads, and the cost of a block of rows that two cores share.
_MOST_SHARED, _UNEVEN = 2**18, 1.1
# Panels of so many elements are kept, however small the weights are.
_SMALL_PANELS = 2**16

# The cost of bringing one vector to the tile, in vector FMAs.
_PACK_COST, _GATHER_COST, _STREAM_COST = 32, 48, 4
# The cost of storing one sum by itself, in scalar FMAs.
_SCATTER_COST = 64
# The costs of a second launch, and of merging one partial sum, in scalar FMAs.
_LAUNCH_COST, _MERGE_COST = 2**20, 32


def choose_tile(runtime: Runtime, dtype: DType, columns: int, width: int = 0) -> Tile:
    """The tile that wastes least at the right edge, of a given `width` if the panels exist already.

    The rows do not count, so that they change neither the kernel nor the panels.
    """
    lanes = cpu_lanes(runtime, dtype)

    def cost(entry: tuple[int, int, float]) -> tuple[bool, float]:
        _, vectors, speed = entry
        return vectors * lanes != width, round_up(columns, vectors * lanes) / speed

    height, vectors, _ = min(_TILES[runtime.limits.vector_registers], key=cost)
    return Tile(height, vectors, lanes)


def tilings(runtime: Runtime, dtype: DType) -> dict[str, tuple[Tile, int]]:
    """Register tiles, and lengths of a block of K, that are worth timing."""
    best, *others = (Tile(*entry[:2], cpu_lanes(runtime, dtype)) for entry in _TILES[runtime.limits.vector_registers])
    choices = [(best, k) for k in (128, 256, _MOST_K)] + [(tile, 512) for tile in others]
    return {f"{tile.rows}x{tile.width}, {k} deep": (tile, k) for tile, k in choices}


def _scratch(runtime: Runtime, tile: Tile, dtype: DType) -> Scratch:
    budget = min(runtime.limits.local_bytes, _MOST_SCRATCH)
    elements = budget // dtype.itemsize
    k = min(elements // 8 // tile.staged_rows, elements // 2 // tile.width, _MOST_K)
    return Scratch(elements // 2, elements // 4, k, min(_MOST_TAPS, k, budget // 16 // (8 * tile.table_lanes)))


def even_blocks(total: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `total` into the fewest, nearly equal blocks of at most `most`."""
    multiple = multiple if most >= multiple and total > most else 1
    blocks = ceil_div(total, most // multiple * multiple)
    return round_up(ceil_div(total, blocks), multiple)


def _k_block(product: Product, scratch: Scratch, most: int, tile: Tile) -> tuple[int, int]:
    """Contiguous runs are long, since short ones a power of two apart share sets of L1. Else taps share lines."""
    most, run, lanes = min(most, scratch.block_k), max(on_host(product.run), 1), tile.lanes
    run, whole = tile.steps.covering(run), run
    least_run = min(run, _LONG_RUN if is_unit(product.left.step) else 4 * lanes)
    tap_block = even_blocks(product.taps, min(scratch.taps, max(most // least_run, 1)))
    return tap_block, min(even_blocks(run, most // tap_block, lanes) * tile.steps.k, whole)


def _fetch_cost(view: View | Transposed, is_packed: bool) -> int:
    if not is_packed:
        return _STREAM_COST
    return _PACK_COST if 1 in (on_host(view.step), view.line_stride()) else _GATHER_COST


def _ahead(product: Product, tile: Tile, run_block: int, task_rows: int, reads: tuple[bool, bool]) -> Ahead | None:
    """`reads` says whether the left operand is read in place, and whether the right one is."""
    (reads_left, reads_right), itemsize = reads, product.right.data.dtype.itemsize * tile.steps.k
    # The rows decide at run time, so that they cause no compile. That takes two pointers of one type.
    has_choice = reads_left and reads_right and itemsize == product.dtype.itemsize
    if reads_right and (on_host(product.rows) <= _FEW_ROWS or not has_choice):
        pace = min(ceil_div(tile.width, task_rows // tile.rows), LINE_BYTES // itemsize)
        return Ahead(fixed(True, bool_) if has_choice else True, index(0), index(pace))
    if not reads_left:
        return None
    # Rows are one stream only if a block takes the whole of each. Longer ones are the hardware's job.
    run = max(on_host(product.run), 1)
    distance = tile.rows * product.left.line_stride() * (run_block >= run)
    pace = min(ceil_div(distance, run), LINE_BYTES // product.dtype.itemsize)
    return Ahead(fixed(False, bool_) if has_choice else False, index(distance), index(pace))


def _fetched(product: Product) -> int:
    """How many operands are prefetched in strips. Those are stored with K outermost, as a weight gradient's are."""
    left, right = (
        isinstance(x, Strided) and x.line_stride() == 1 < on_host(x.step) for x in (product.left, product.right)
    )
    if not left or product.taps > 1:
        return 0
    return 2 if right and product.left.data.dtype == product.right.data.dtype else 1


class _Task(NamedTuple):
    """A work-group's rows and columns, and into how many parts K is split."""

    rows: int
    columns: int
    parts: int = 1


def _tasks(
    rows: int, columns: int, row_unit: int, width: int, most_columns: int, most_sums: int | None
) -> Iterator[_Task]:
    for panels in range(1, min(ceil_div(columns, width), most_columns // width) + 1):
        tallest = rows if most_sums is None else most_sums // (panels * width) // row_unit * row_unit
        if tallest:
            fewest = ceil_div(rows, tallest)
            for count in sorted({*range(fewest, fewest + 8), *(fewest << n for n in range(12))}):
                yield _Task(round_up(ceil_div(rows, count), row_unit), panels * width)


def _packer(view: View | Transposed, product: Product, tile: Tile) -> Packer | TransposingPacker:
    if isinstance(view, Transposed):
        return TransposingPacker.of(view, tile.lanes, tile.steps)
    return Packer.of(view, product.taps, on_host(product.run), tile.steps)


def _is_readable(view: View | Transposed, product: Product, steps: Steps) -> bool:
    """Whether a tile can read this view in place, as its left operand."""
    if isinstance(view, Transposed):
        return False
    if steps.are_pairs:
        return is_unit(view.step)
    is_close = on_host(view.step) == 1 or (not view.padded and abs(on_host(view.step)) <= _LONGEST_DIRECT_STEP)
    return view.data.dtype == product.dtype and is_close


def _is_better_transposed(runtime: Runtime, product: Product, steps: Steps) -> bool:
    """Whether to read a layer's weights in place and pack its few rows, though the sums are then stored singly."""
    left, right, (_, rows, columns, k) = product.left, product.right, product.sizes()
    if not (isinstance(left, Strided) and isinstance(right, Strided) and rows and columns and k):
        return False
    if right.panel or not (is_unit(left.step) and is_unit(right.step) and _is_readable(right, product, steps)):
        return False
    tile, turned = (choose_tile(runtime, product.dtype, n) for n in (columns, rows))
    speed = next(speed for *shape, speed in _TILES[runtime.limits.vector_registers] if tuple(shape) == turned[:2])
    # Both are for each element of the weights.
    usual = round_up(rows, tile.rows) + _PACK_COST
    return (
        round_up(rows, turned.width) / speed + rows * (_PACK_COST / columns + _SCATTER_COST * steps.k / k)
        < 0.75 * usual
    )


def _is_worth_preparing(plan: Builder, product: Product, steps: Steps) -> bool:
    """Whether the right operand is steady, and neither broadcasting nor padding makes its panels far larger."""
    right, (batches, rows, columns, k) = product.right, product.sizes()
    if not (isinstance(right, Strided) and (steps.are_pairs or not right.panel) and batches * rows * columns * k):
        return False
    array = ref_of(right.data).array.layout
    copies = batches if any(map(on_host, right.batch.strides)) else 1
    room = 2 * array.size * array.dtype.itemsize // right.data.dtype.itemsize + _SMALL_PANELS
    packed = copies * round_up(columns, choose_tile(plan.runtime, product.dtype, columns).width) * k
    return plan.is_steady(ref_of(right.data)) and packed <= room


def emit(plan: Builder, product: Product, tiling: str | None) -> None:
    runtime, steps = plan.runtime, Steps.of(plan.runtime, product.left.data.dtype, product.right.data.dtype)
    if is_prepared := _is_worth_preparing(plan, product, steps):
        usual = choose_tile(runtime, product.dtype, on_host(product.columns))
        tile = usual if tiling is None else tilings(runtime, product.dtype)[tiling][0]
        product = with_prepared_panels(plan, product, tile.width, steps)
    elif tiling is None and _is_better_transposed(runtime, product, steps):
        product = product.transposed()
    left, right, dtype, cores = product.left, product.right, product.dtype, runtime.limits.compute_units
    batches, rows, columns, k = product.sizes()
    run = on_host(product.run)
    tile, most_k = choose_tile(runtime, dtype, columns, right.panel), _MOST_K
    if tiling is not None:
        tile, most_k = tilings(runtime, dtype)[tiling]
    tile, scratch = tile._replace(steps=steps), _scratch(runtime, tile, dtype)

    padded = not isinstance(left, Transposed) and left.padded
    reads_left = _is_readable(left, product, steps)
    if tiling is None and not reads_left:
        most_k = _MOST_PACKED_K
    taps, run_block = _k_block(product, scratch, most_k, tile)
    # Only the panels that are prepared here hold pairs.
    reads_right = right.panel == tile.width and (is_prepared or not steps.are_pairs)
    left_cost = _fetch_cost(left, not reads_left) / (product.taps if reads_left else 1)
    right_cost = _fetch_cost(right, not reads_right)

    def seconds(task: _Task) -> float:
        count = task.parts * batches * ceil_div(rows, task.rows) * ceil_div(columns, task.columns)
        each = (task.rows * task.columns + left_cost * task.rows + right_cost * task.columns) / task.parts
        merge = 0 if task.parts == 1 else _LAUNCH_COST + _MERGE_COST * task.parts * batches * rows * columns / cores
        # A core that starts late or is slowed holds up the others by a part of one task.
        return (ceil_div(count, cores) + 0.2) * each + merge / max(steps.covering(k), 1)

    most_sums = None if taps == product.taps and run_block >= run else scratch.sums
    most_columns = min(scratch.panels // (taps * steps.covering(run_block)), 16 * tile.width)
    tasks = list(_tasks(max(rows, 1), max(columns, 1), tile.rows, tile.width, most_columns, most_sums))
    if product.taps == 1 and not padded:
        fewest = parts_for_accuracy(product, _MOST_BLOCKS * run_block)
        # Tasks on panels cost little however narrow they are, so only a lack of tiles calls for more parts.
        has_enough = reads_right and batches * ceil_div(rows, tile.rows) * ceil_div(columns, tile.width) >= 4 * cores
        more = [] if has_enough else [cores * ceil_div(fewest, cores) << n for n in range(4)]
        splits = [fewest, *(parts for parts in more if 2 * run_block * parts <= run and fits(product, parts))]
        tasks = [task._replace(parts=parts) for task in tasks for parts in splits]
    # Where the rows outweigh a small right operand, each core keeps to its own, which the last layer left in its cache.
    by_rows = reads_right and columns * k <= min(rows * (columns + run), _MOST_SHARED * steps.k)
    task = min(
        tasks, key=lambda task: seconds(task) * (_UNEVEN if by_rows and ceil_div(rows, task.rows) % cores else 1)
    )
    log.debug("gemm %s: %s, %s, blocks of K %d x %d", product.sizes(), tile, task, taps, run_block)

    whole, split, parts = product, None, 1
    if task.parts > 1:
        part = round_up(ceil_div(run, task.parts), tile.lanes)
        parts, run_block = ceil_div(run, part), round_up(even_blocks(part, run_block, tile.lanes), steps.k)
        split = Split.of(plan, product, parts, part)
        product = replace(product, epilogue=Epilogue(split.partials))
    counts = ceil_div(rows, task.rows), ceil_div(columns, task.columns)
    grid = parts * batches, *(counts if by_rows else counts[::-1])
    is_short = product.taps > 1 and 0 < run == run_block <= _SHORT_RUN
    fetched = 0 if reads_right else _fetched(product)
    blocks = Blocks(
        Shape.of(grid),
        size(task.rows),
        size(task.columns),
        taps if taps == product.taps else size(taps),
        run if is_short else size(run_block),
        left=None if reads_left else _packer(left, product, tile),
        right=None if reads_right else _packer(right, product, tile),
        ahead=None if fetched else _ahead(product, tile, run_block, task.rows, (reads_left, reads_right)),
        by_rows=fixed(by_rows, bool_),
        fetched=fetched,
        part=None if split is None else split.k_per_part,
    )
    zeros = pointer(plan.zeros(left.data.dtype)) if reads_left and padded else None
    plan.launch(
        gemm_cpu,
        math.prod(grid),
        1,
        product.work(),
        product=product,
        tile=tile,
        blocks=blocks,
        scratch=scratch,
        zeros=zeros,
    )
    if split is not None:
        emit_merge(plan, whole, split)
