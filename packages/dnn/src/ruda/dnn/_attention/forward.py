"""The forward pass: a work-group keeps a block of Q, and streams K and V through an online softmax."""

from __future__ import annotations

import math
import operator
from typing import Any

from ruda.core.dtypes import int32
from ruda.dnn._attention.problem import AttentionProblem, ForwardResult, Grid, Matrix, QueryRow
from ruda.dnn._attention.tile_ops import MASKED, Block, Column, TileOps, Tiling, column_of
from ruda.dnn._floats import LOG2_E, rounded_product
from ruda.kernels.dsl import (
    Value,
    constant,
    device,
    exp,
    global_id,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_id,
    log,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.skeletons.axes import Index, Shape

# A smaller scale would not keep the order of the scores, or would turn a masked score into NaN.
_LEAST_DEFERRED_SCALE = 1e-30


class _OnlineSoftmax:
    """The running `row_max` and `row_sum` of a thread's `queries`.

    Without a soft cap or a bias, a positive scale is deferred until the exponent, which saves a pass over the tile.
    The tile and `row_max` then hold scores that are yet to be `scaled`.
    """

    def __init__(self, problem: AttentionProblem, ops: TileOps, queries: list[QueryRow]) -> None:
        self._problem, self._ops, self._queries = problem, ops, queries
        self._may_defer = problem.softcap is None and problem.bias is None
        self._deferred_scale = where(problem.scale < _LEAST_DEFERRED_SCALE, 1, problem.scale)
        self.row_max, self.row_sum = ops.per_row(-math.inf), ops.per_row(0)

    def scaled(self, score: Value) -> Value:
        return rounded_product(score, self._deferred_scale) if self._may_defer else score

    @device
    def to_scores(self, tile: Any, block: Block) -> None:
        """Turn Q @ K.T into scores: apply the scale unless it is deferred, the soft cap, the bias and the mask."""
        mask = self._problem.mask
        if not self._may_defer:
            self._adjust(tile, block)
            return
        self._scale_unless_deferred(tile, block)
        if mask is not None and not self._ops.is_all_true(mask, [query.starts[0] for query in self._queries], block):
            self._adjust(tile, block)

    def _adjust(self, tile: Any, block: Block) -> None:
        problem, ops, queries = self._problem, self._ops, self._queries
        readers = [
            matrix and ops.column_reader(matrix, [query.starts[i] for query in queries], block)
            for i, matrix in enumerate((problem.mask, problem.bias))
        ]

        def to_score(key: Value, qk: Column) -> list[Column]:
            columns = [read(key) if read else [None] * len(queries) for read in readers]
            elements = zip(qk, *columns, strict=True)
            return [[problem.score(x, mask, bias, not self._may_defer)[0] for x, mask, bias in elements]]

        ops.map_columns(to_score, block, tile)

    @device
    def _scale_unless_deferred(self, tile: Any, block: Block) -> None:
        """The test is made at run time, so that no value of the scale needs a kernel of its own."""
        scale = self._problem.scale
        if scale < _LEAST_DEFERRED_SCALE:
            self._ops.map_columns(lambda _, qk: [[rounded_product(x, scale) for x in qk]], block, tile)

    @device
    def mask_causally(self, tile: Any, block: Block, is_edge: Value, fill: float) -> None:
        """Put `fill` for the keys past each query's last. Only a block that `is_edge` has any."""

        def mask(key: Value, column: Column) -> list[Column]:
            return [[where(key <= query.last_key, x, fill) for x, query in zip(column, self._queries, strict=True)]]

        if is_edge:
            self._ops.map_columns(mask, block, tile)

    def step(self, tile: Any, block: Block) -> Column:
        """Update the row maxima and sums, and turn the scores into P. Give `alpha`, which rescales the accumulator."""
        problem, ops, row_max, row_sum = self._problem, self._ops, self.row_max, self.row_sum
        old_max, block_sum = column_of(row_max), ops.per_row(0)
        # A finite bias times `LOG2_E` may overflow to the `-inf` that marks a hidden key, so that factor then waits.
        early, late = (LOG2_E, 1.0) if problem.bias is None else (1.0, LOG2_E)

        def update_max(_: Value, scores: Column) -> None:
            for r, score in enumerate(scores):
                row_max[r, 0] = ops.maximum(row_max[r, 0], score)

        def shifted(scores: Column) -> Column:
            return [(self.scaled(score) - shift) * early for score, shift in zip(scores, shifts, strict=True)]

        def exponentiate(key: Value, exponents: Column) -> list[Column]:
            weights = [ops.exp2(x * late) for x in exponents]
            for r, p in enumerate(weights):
                block_sum[r, 0] += p
            kept = [problem.dropped(p, query, key) for p, query in zip(weights, self._queries, strict=True)]
            if problem.has_masks:
                kept = [where(x == -math.inf, MASKED, p) for x, p in zip(exponents, kept, strict=True)]
            return [kept]

        ops.map_columns(update_max, block, tile)
        new_max = ops.all_reduce(ops.maximum, column_of(row_max))
        # A row that has seen nothing yet must not subtract one infinity from another.
        shifts = [where(largest == -math.inf, 0, self.scaled(largest)) for largest in new_max]
        # In one loop, the shifts and the constants of `exp2` would not fit a CPU's registers.
        ops.map_columns(lambda _, scores: [shifted(scores)], block, tile)
        ops.map_columns(exponentiate, block, tile)
        alpha = [ops.exp2(x * late) for x in shifted(old_max)]
        for r, largest in enumerate(new_max):
            row_max[r, 0], row_sum[r, 0] = largest, row_sum[r, 0] * alpha[r] + block_sum[r, 0]
        ops.compute_now(column_of(row_sum))
        return alpha


@device
def _store_stats(ops: TileOps, stats: Matrix, batch: Index, columns: list[Column]) -> None:
    for r, rows in enumerate(ops.rows):
        for lane in unrolled(ops.lanes):
            if (rows[lane] < ops.end_m) & ops.is_leader():
                for element, column in enumerate(columns):
                    stats.row(batch, rows[lane])[element] = column[r][lane]


@device
def _is_hidden(problem: AttentionProblem, ops: TileOps, batch: Index, start_n: Index, end: Value) -> Value:
    """Whether the mask and the bias keep all of the work-group's rows from a block of keys."""
    seen, previous = constant(0, int32), problem.query_row(batch, ops.start_m)
    for m in range(ops.start_m, minimum(ops.start_m + ops.block_m, ops.end_m)):
        query = problem.query_row(batch, ops.clamp(m))
        if (m == ops.start_m) | query.has_other_masks(previous):
            for key in range(start_n + local_id(), minimum(start_n + ops.block_n, end), group_size()):
                if problem.lets_see(query, key):
                    seen = constant(1, int32)
                    break
        if seen != 0:
            break
        previous = query
    return group_reduce(seen, operator.or_) == 0


@device
def _trimmed(problem: AttentionProblem, ops: TileOps, batch: Index, begin: Value, end: Value) -> tuple[Value, Value]:
    """The range of keys without the hidden blocks at either end."""
    while begin < end and _is_hidden(problem, ops, batch, begin, end):
        begin += ops.block_n
    last = begin + (end - begin - 1) // ops.block_n * ops.block_n
    while begin < last and _is_hidden(problem, ops, batch, last, end):
        end, last = last, last - ops.block_n
    return begin, end


@kernel(distinct_buffers=True)
def attention_forward(
    problem: AttentionProblem, tiling: Tiling, grid: Grid, result: ForwardResult, skips: bool
) -> None:
    """With several splits of the keys, as in Flash-Decoding, `result` has a batch for each, for `attention_combine`.

    If it `skips`, it does not read the blocks of K and V that a mask hides, such as the unused part of a cache.
    """
    batch, split, m_block = grid.shape.coordinates(group_id())
    # Under a causal mask the last rows have the most work, so they start first.
    start_m = (grid.m_blocks - 1 - m_block) * tiling.block_m
    ops = tiling.start(problem.dtype, start_m, problem.rows, descending=True)
    queries = [problem.query_row(batch, ops.clamp(m)) for m in ops.rows]
    begin = split * grid.split_size
    end = minimum(begin + grid.split_size, problem.last_key(ops.clamp(start_m + tiling.block_m - 1)) + 1)
    if skips and ops.pipelined:
        begin, end = _trimmed(problem, ops, batch, begin, end)

    q, load_block = ops.load(problem.query, batch), ops.stream([problem.key, problem.value], batch, begin, end)
    acc, softmax = ops.accumulator(problem.value.width), _OnlineSoftmax(problem, ops, queries)
    for start_n in range(begin, end, tiling.block_n):
        if skips and not ops.pipelined and _is_hidden(problem, ops, batch, start_n, end):
            continue
        is_edge = ops.last_column(start_n, end) > problem.last_key(start_m)
        block = Block(start_n, end, problem.has_masks or is_edge)
        k, v = load_block(block)
        tile = ops.dot(q, k, block)
        softmax.to_scores(tile, block)
        softmax.mask_causally(tile, block, is_edge, -math.inf)
        alpha = softmax.step(tile, block)
        if not problem.has_masks:
            softmax.mask_causally(tile, block, is_edge, MASKED)
        ops.accumulate(acc, tile, v, block, alpha)
    ops.finish()

    row_sum, slot = ops.all_reduce(operator.add, column_of(softmax.row_sum)), batch * grid.splits + split
    ops.store(acc, [where(total == 0, 0, problem.dropout_scale / total) for total in row_sum], result.output, slot)
    log_sum = [where(total == 0, 0, log(total)) for total in row_sum]
    _store_stats(ops, result.stats, slot, [list(map(softmax.scaled, column_of(softmax.row_max))), log_sum])


@kernel(distinct_buffers=True)
def attention_combine(
    partial: ForwardResult, result: ForwardResult, splits: Value, items: Shape, count: Value, run: int, lanes: int
) -> None:
    """Join the results of the splits of the keys. Each of `count` threads takes `run` elements of a row."""
    batch, row, piece = items.coordinates(global_id())
    if global_id() < count:
        row_max = row_sum = constant(-math.inf, partial.stats.data.dtype)
        for slot in range(batch * splits, (batch + 1) * splits):
            split_max = partial.stats.row(slot, row)[0]
            row_max = where(split_max > row_max, split_max, row_max)
        for element in range(piece * run, piece * run + run, lanes):
            row_sum, acc = constant(0, row_max.dtype), constant(0, row_max.dtype, lanes)
            for slot in range(batch * splits, (batch + 1) * splits):
                split_stats = partial.stats.row(slot, row)
                weight = exp(split_stats[0] - where(row_max == -math.inf, 0, row_max) + split_stats[1])
                row_sum, acc = row_sum + weight, acc + weight * partial.output.row(slot, row).load(element, lanes)
            result.output.row(batch, row).store(element, where(row_sum == 0, 0, acc / row_sum))
        if piece == 0:
            stats = result.stats.row(batch, row)
            stats[0], stats[1] = row_max, where(row_sum == 0, 0, log(row_sum))
