"""The backward passes. Each computes P again from the saved statistics, and then

    dV = P.T @ dO    dP = dO @ V.T    dS = P * (dP - delta)    dQ = dS @ K    dK = dS.T @ Q

where `delta` is each row's sum of `dO * O`. One work-group writes each element, with no atomics, so results repeat.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.dnn._attention.problem import BackwardProblem, ForwardResult, Grid, Matrix, QueryRow
from ruda.dnn._attention.tile_ops import MASKED, Block, Column, TileOps, Tiling, column_of
from ruda.dnn._floats import LOG2_E
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    group_id,
    group_size,
    kernel,
    local_array,
    local_id,
    maximum,
    minimum,
    reduce_lanes,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.intrinsics import as_value, unrolled_if_known
from ruda.kernels.skeletons.axes import Index, Shape, load_lanes

# A row's terms are one aligned vector: `row_max`, the logarithm of `row_sum` to base 2, `delta`, and the rounding error
# that `delta` may have. The last is negated unless one key has all of the row's weight.
ROW_TERMS = 4


@dataclass(frozen=True)
class RowTeams:
    """Shares out `count` rows, `[batch, row]`. A team of `size` threads takes `rows_each`, `lanes` elements at once."""

    shape: Shape
    count: Value
    rows_each: Value
    size: int
    lanes: int
    aligned: bool


@kernel(distinct_buffers=True)
def attention_preprocess(
    grad: Matrix, saved: ForwardResult, row_terms: Matrix, teams: RowTeams, precision: Value
) -> None:
    """Write each row's `ROW_TERMS`. `precision` is the relative error of a sum such as `delta`."""
    team_count, member, dtype = group_size() // teams.size, local_id() % teams.size, row_terms.data.dtype
    partials = local_array(dtype, 2 * group_size())
    for step in range(teams.rows_each):
        flat = (group_id() * teams.rows_each + step) * team_count + local_id() // teams.size
        batch, row = teams.shape.coordinates(minimum(flat, teams.count - 1))
        delta = error = constant(0, dtype, teams.lanes)
        for d in range(member * teams.lanes, grad.width, teams.size * teams.lanes):
            do, o = [
                load_lanes(x.data, x.offsets.start(batch, row) + d * x.stride, x.stride, teams.lanes, teams.aligned)
                for x in (grad, saved.output)
            ]
            delta, error = delta + do * o, error + abs(do * o) * precision
        partials.store(2 * local_id(), vector([reduce_lanes(x, operator.add) for x in (delta, error)]), aligned=True)
        barrier()
        if (member == 0) & (flat < teams.count):
            own, *others = [partials.load(2 * (local_id() + i), 2, aligned=True) for i in unrolled(teams.size)]
            sums = sum(others, own)
            row_max, log_sum = [saved.stats.row(batch, row)[i * saved.stats.stride] for i in unrolled(2)]
            rounding = where(log_sum == 0, sums[1], -sums[1])
            terms = vector([where(row_max == -math.inf, 0, row_max), log_sum * LOG2_E, sums[0], rounding])
            row_terms.row(batch, row).store(0, terms, aligned=True)
        barrier()


class _Query(NamedTuple):
    row: QueryRow
    terms: list[Value]


def _load_query(problem: BackwardProblem, batch: Index, row: Value) -> _Query:
    start = problem.row_terms.offsets.start(batch, row)
    if row.lanes > 1:
        return _Query(problem.query_row(batch, row), [problem.row_terms.gather(start, i) for i in range(ROW_TERMS)])
    terms = problem.row_terms.data.load(start, ROW_TERMS, aligned=True)
    return _Query(problem.query_row(batch, row), [terms[i] for i in range(ROW_TERMS)])


@dataclass(frozen=True)
class _SoftmaxBackward:
    """`pairs(n)` gives, for each element of column `n`, its query, its key, and whether the causal mask lets it be.

    Unless it goes `through_softcap`, dS is the gradient of the capped score, and so of the bias.
    """

    problem: BackwardProblem
    ops: TileOps
    pairs: Callable[[Value], list[tuple[_Query, Value, Value]]]
    through_softcap: bool = True

    @device
    def step(self, tiles: list[Any], block: Block, is_edge: Value) -> None:
        """Turn the tile of Q @ K.T into P after dropout and, if there is a second tile, that one from dP into dS."""

        def differentiate(n: Value, qk: Column, *dp: Column) -> list[Column]:
            pairs = enumerate(self.pairs(n))
            elements = [self._element(query, key, qk[r], [column[r] for column in dp]) for r, (query, key, _) in pairs]
            return [list(column) for column in zip(*elements, strict=True)]

        def mask(n: Value, *columns: Column) -> list[Column]:
            seen = [sees for _, _, sees in self.pairs(n)]
            return [[where(sees, x, MASKED) for sees, x in zip(seen, column, strict=True)] for column in columns]

        self.ops.map_columns(differentiate, block, *tiles)
        if is_edge:
            self.ops.map_columns(mask, block, *tiles)

    def _element(self, query: _Query, key: Value, qk: Value, dp_if_any: list[Value]) -> list[Value]:
        problem, (row, (row_max, log_sum, delta, rounding)) = self.problem, query
        matrices = zip((problem.mask, problem.bias), row.starts, strict=True)
        mask, bias = (None if x is None else x.neighbours(start, key, self.ops.block_n) for x, start in matrices)
        score, slope = problem.score(qk, mask, bias)
        p = self.ops.exp2((score - row_max) * LOG2_E - log_sum, rounding)
        found = [problem.dropped(p, row, key)]
        for dp in dp_if_any:
            excess = (dp if problem.dropout is None else problem.dropped(dp * problem.dropout_scale, row, key)) - delta
            # For a key that has all the weight, dP and delta are one sum in different orders. Huge scores come of huge
            # queries and keys, which would magnify what rounding leaves of their difference.
            ds = p * where(abs(excess) < rounding, 0, excess)
            found.append(ds * slope if slope is not None and self.through_softcap else ds)
        return [where(score == -math.inf, MASKED, x) for x in found] if problem.has_masks else found


@kernel(distinct_buffers=True)
def attention_dq(problem: BackwardProblem, tiling: Tiling, grid: Grid, dq: Matrix) -> None:
    """A work-group keeps a block of Q and dO, and streams K and V."""
    batch, _, m_block = grid.shape.coordinates(group_id())
    start_m = (grid.m_blocks - 1 - m_block) * tiling.block_m
    ops = tiling.start(problem.dtype, start_m, problem.rows, descending=True)
    queries = [_load_query(problem, batch, ops.clamp(m)) for m in ops.rows]
    begin, end = 0 * start_m, problem.last_key(ops.clamp(start_m + tiling.block_m - 1)) + 1

    def pairs(key: Value) -> list[tuple[_Query, Value, Value]]:
        return [(query, minimum(key, end - 1), key <= query.row.last_key) for query in queries]

    q, do, acc = ops.load(problem.query, batch), ops.load(problem.grad, batch), ops.accumulator(dq.width)
    load_block = ops.stream([problem.key, problem.value], batch, begin, end)
    for start_n in range(begin, end, tiling.block_n):
        is_edge = ops.last_column(start_n, end) > problem.last_key(start_m)
        block = Block(start_n, end, problem.has_masks or is_edge)
        k, v = load_block(block)
        p, ds = ops.dot(q, k, block), ops.dot(do, v, block)
        _SoftmaxBackward(problem, ops, pairs).step([p, ds], block, is_edge)
        ops.accumulate(acc, ds, k, block)
    ops.finish()
    ops.store(acc, [problem.scale] * len(queries), dq, batch)


@device
def _stream_queries(
    problem: BackwardProblem,
    ops: TileOps,
    batch: Index,
    rows: Block,
    use: Callable[[Block, list[Any], list[Any]], None],
    with_ds: bool = True,
    through_softcap: bool = True,
) -> None:
    """With K and V resident, call `use(block, [P.T, dS.T], [Q, dO])` for each block of these query `rows`."""
    keys, begin, end = [ops.clamp(m) for m in ops.rows], rows.start, rows.end

    def pairs(row: Value) -> list[tuple[_Query, Value, Value]]:
        query = _load_query(problem, batch, minimum(row, end - 1))
        return [(query, key, (key <= query.row.last_key) & (row < end)) for key in keys]

    resident = [ops.load(matrix, batch) for matrix in (problem.key, problem.value)[: 1 + with_ds]]
    load_block = ops.stream([problem.query, problem.grad], batch, as_value(begin), end)
    last_key = ops.clamp(ops.start_m + ops.block_m - 1)
    for start_n in range(begin, end, ops.block_n):
        is_edge = (last_key > problem.last_key(start_n)) | (ops.last_column(start_n, end) >= end)
        block = Block(start_n, end, problem.has_masks or is_edge)
        streamed = load_block(block)
        tiles = [ops.dot(*factors, block) for factors in zip(resident, streamed, strict=False)]
        _SoftmaxBackward(problem, ops, pairs, through_softcap).step(tiles, block, is_edge)
        use(block, tiles, streamed)
    ops.finish()


@dataclass(frozen=True)
class KeyGradients:
    """dK and dV, where wanted. Each batch of them is the sum over `sharers` batches of the problem."""

    dk: Matrix | None
    dv: Matrix | None
    sharers: Index = 1


@device
def _key_block(
    problem: BackwardProblem,
    ops: Any,
    batch: Index,
    targets: KeyGradients,
    dq_acc: Callable[[Index], Pointer] | None = None,
) -> None:
    """Write dK and dV for the resident keys, and add those keys' terms of dQ to the rows `dq_acc(n)`."""
    dk_acc, dv_acc = [target and ops.accumulator(target.width) for target in (targets.dk, targets.dv)]
    k = None if dq_acc is None else ops.load_row_major(problem.key, batch)

    def use(block: Block, tiles: list[Any], streamed: list[Any]) -> None:
        q, do = streamed
        if targets.dv is not None:
            ops.accumulate(dv_acc, tiles[0], do, block)
        if targets.dk is not None:
            ops.accumulate(dk_acc, tiles[1], q, block)
        if dq_acc is not None:
            ops.accumulate_transposed(dq_acc, tiles[1], k, block, problem.scale)

    rows = Block(maximum(problem.first_row(ops.start_m), 0), problem.rows)
    with_ds = targets.dk is not None or dq_acc is not None
    for sharer in unrolled_if_known(targets.sharers):
        _stream_queries(problem, ops, batch * targets.sharers + sharer, rows, use, with_ds)
    for target, acc, factor in ((targets.dk, dk_acc, problem.scale), (targets.dv, dv_acc, problem.dropout_scale)):
        if target is not None:
            ops.store(acc, [factor] * len(ops.rows), target, batch)


@kernel(distinct_buffers=True)
def attention_dk_dv(problem: BackwardProblem, tiling: Tiling, grid: Grid, targets: KeyGradients) -> None:
    """A work-group keeps a block of K and V, and streams Q and dO."""
    batch, _, m_block = grid.shape.coordinates(group_id())
    _key_block(problem, tiling.start(problem.dtype, m_block * tiling.block_m, problem.keys), batch, targets)


@kernel(distinct_buffers=True)
def attention_dq_dk_dv(
    problem: BackwardProblem, tiling: Tiling, grid: Grid, targets: KeyGradients, dq_partials: Matrix
) -> None:
    """For a CPU. A work-group takes all the blocks of keys in its split, and so can own a partial sum of dQ as well."""
    batch, split, _ = grid.shape.coordinates(group_id())
    dq_acc = functools.partial(dq_partials.row, batch * grid.splits + split)
    for row in range(problem.rows):
        for d in range(0, dq_partials.width, tiling.lanes):
            dq_acc(row).store(d, constant(0, problem.dtype, tiling.lanes))
    for start_m in range(split * tiling.block_m, problem.keys, grid.splits * tiling.block_m):
        _key_block(problem, tiling.start(problem.dtype, start_m, problem.keys), batch, targets, dq_acc)


@device
def _store_column(ops: TileOps, target: Matrix, batch: Index, row: Index, column: Column, wanted: Value | bool) -> None:
    """Write a column of a transposed tile to `row` of `target`."""
    for keys, values in zip(ops.rows, column, strict=True):
        for lane in unrolled(ops.lanes):
            if (keys[lane] < ops.end_m) & wanted:
                target.row(batch, row)[keys[lane]] = values[lane]


@kernel(distinct_buffers=True)
def attention_dbias(
    problem: BackwardProblem, tiling: Tiling, grid: Grid, dbias: Matrix, sharers: Value, sums_rows: bool
) -> None:
    """dS, summed over the `sharers` batches that share a bias and, if it `sums_rows`, over the queries.

    A work-group keeps a block of K and V, and takes one block of queries or, to sum them, all.
    """
    bias_batch, split, m_block = grid.shape.coordinates(group_id())
    ops = tiling.start(problem.dtype, m_block * tiling.block_m, problem.keys)
    rows = Block(split * grid.split_size, minimum((split + 1) * grid.split_size, problem.rows))
    acc = ops.per_row(0) if sums_rows else ops.zeros()

    def use(block: Block, tiles: list[Any], _: list[Any]) -> None:
        block_sum = ops.per_row(0)

        def add(_: Value, ds: Column) -> None:
            for r, value in enumerate(ds):
                block_sum[r, 0] += value

        if sums_rows:
            ops.map_columns(add, block, tiles[1])
            for r in unrolled(block_sum.rows):
                acc[r, 0] += block_sum[r, 0]
        else:
            ops.map_columns(lambda _, a, b: [list(map(operator.add, a, b))], block, acc, tiles[1])

    for batch in range(bias_batch * sharers, (bias_batch + 1) * sharers):
        _stream_queries(problem, ops, batch, rows, use, through_softcap=False)
    if sums_rows:
        _store_column(ops, dbias, bias_batch, 0, ops.all_reduce(operator.add, column_of(acc)), ops.is_leader())
    else:
        ops.map_columns(lambda n, column: _store_column(ops, dbias, bias_batch, n, column, n < rows.end), rows, acc)
