"""The backward passes. Each works the weights out again, and each gradient has one owner, so results repeat."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ruda.dnn._attention.engine import HIDDEN, Block, Column, Engine, Shape
from ruda.dnn._attention.forward import Grid, column_of
from ruda.dnn._attention.problem import Matrix, Problem, Row
from ruda.dnn._floats import LOG2_E
from ruda.kernels.dsl import (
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
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index, load_lanes, round_up

# A row's terms are one aligned vector: its maximum, its log-sum to base 2, its sum of `grad * output`, and the rounding
# error that this sum may have. The last is negated unless one key has all of the row's weight.
TERMS = 4


@kernel(distinct_buffers=True)
def attention_row_terms(
    grad: Matrix, output: Matrix, stats: Matrix, terms: Matrix, rows: axes.Shape, count: Value, share: Value, team: int,
    lanes: int, aligned: bool, precision: Value,
) -> None:  # fmt: skip
    """A `team` of items takes `share` rows, `lanes` elements at a time. A sum has the relative `precision`."""
    teams, member, dtype = group_size() // team, local_id() % team, terms.data.dtype
    partials = local_array(dtype, 2 * group_size())
    for step in range(share):
        flat = (group_id() * share + step) * teams + local_id() // team
        batch, row = rows.coordinates(minimum(flat, count - 1))
        products = sizes = constant(0, dtype, lanes)
        for at in range(member * lanes, grad.width, team * lanes):
            a, b = [
                load_lanes(x.data, x.at.start(batch, row) + at * x.step, x.step, lanes, aligned) for x in (grad, output)
            ]
            products, sizes = products + a * b, sizes + abs(a * b) * precision
        partials.store(2 * local_id(), vector([reduce_lanes(x, operator.add) for x in (products, sizes)]), aligned=True)
        barrier()
        if (member == 0) & (flat < count):
            own, *others = [partials.load(2 * (local_id() + other), 2, aligned=True) for other in unrolled(team)]
            sums = sum(others, own)
            peak, log_sum = [stats.line(batch, row)[at * stats.step] for at in unrolled(2)]
            rounding = where(log_sum == 0, sums[1], -sums[1])
            found = vector([where(peak == -math.inf, 0, peak), log_sum * LOG2_E, sums[0], rounding])
            terms.line(batch, row).store(0, found, aligned=True)
        barrier()


class _Query(NamedTuple):
    row: Row
    terms: list[Value]


def _query(problem: Problem, terms: Matrix, batch: Index, row: Value) -> _Query:
    start = terms.at.start(batch, row)
    if row.lanes > 1:
        return _Query(problem.row(batch, row), [terms.gather(start, at) for at in range(TERMS)])
    found = terms.data.load(start, TERMS, aligned=True)
    return _Query(problem.row(batch, row), [found[at] for at in range(TERMS)])


Pairs = Callable[[Value], list[tuple[_Query, Value, Value]]]


@device
def _differentiate(
    problem: Problem,
    engine: Engine,
    block: Block,
    tiles: list[Any],
    pairs: Pairs,
    is_edge: Value,
    through_cap: bool = True,
) -> None:
    """Turn query·key into the weights after dropout and, if it is there, grad·value into the scores' gradients.

    `pairs` gives the query and the key of each element of a column, and whether the query sees the key.
    """

    def visit(other: Value, products: Column, *flows: Column) -> list[Column]:
        found = [
            _one(problem, engine, query, key, products[r], [flow[r] for flow in flows], through_cap)
            for r, (query, key, _) in enumerate(pairs(other))
        ]
        return [list(column) for column in zip(*found, strict=True)]

    def hide(other: Value, *columns: Column) -> list[Column]:
        seen = [sees for _, _, sees in pairs(other)]
        return [[where(sees, x, HIDDEN) for sees, x in zip(seen, column, strict=True)] for column in columns]

    engine.each(visit, block, *tiles)
    if is_edge:
        engine.each(hide, block, *tiles)


def _one(
    problem: Problem, engine: Engine, query: _Query, key: Value, product: Value, flows: list[Value], through_cap: bool
) -> list[Value]:
    row, (peak, log_sum, total, rounding) = query
    given = zip((problem.mask, problem.bias), row.starts, strict=True)
    score, slope = problem.score(product, *(None if each is None else each.gather(start, key) for each, start in given))
    weight = engine.exp2((problem.scaled(score) - peak) * LOG2_E - log_sum, rounding)
    found = [problem.dropped(weight, row, key)]
    for flow in flows:
        excess = (flow if problem.dropout is None else problem.dropped(flow * problem.boost, row, key)) - total
        # For a key that has all the weight, the two are one sum in different orders. Huge scores come of huge queries
        # and keys, which would magnify what rounding leaves of their difference.
        change = weight * where(abs(excess) < rounding, 0, excess)
        found.append(change * slope if slope is not None and through_cap else change)
    return [where(score == -math.inf, HIDDEN, x) for x in found] if problem.has_masks else found


@kernel(distinct_buffers=True)
def attention_query_gradient(
    problem: Problem, shape: Shape, grid: Grid, grad: Matrix, terms: Matrix, target: Matrix
) -> None:
    batch, _, number = grid.shape.coordinates(group_id())
    first = (grid.blocks - 1 - number) * shape.owned
    engine = shape.start(problem.dtype, first, problem.rows)
    own = [_query(problem, terms, batch, engine.existing(line)) for line in engine.lines]
    begin, end = 0 * first, problem.last_key(engine.existing(first + shape.owned - 1)) + 1

    def pairs(key: Value) -> list[tuple[_Query, Value, Value]]:
        return [(query, minimum(key, end - 1), key <= query.row.last_key) for query in own]

    held, sums = [engine.hold(each, batch) for each in (problem.query, grad)], engine.sums(target.width)
    take = engine.stream([problem.key, problem.value], batch, begin, end)
    for start in range(begin, end, shape.block):
        is_edge = start + shape.block - 1 > problem.last_key(first)
        block = Block(start, end, problem.has_masks or is_edge)
        taken = take(block)
        tiles = [engine.products(*factors, block) for factors in zip(held, taken, strict=True)]
        _differentiate(problem, engine, block, tiles, pairs, is_edge)
        engine.accumulate(sums, tiles[1], taken[0], block)
    engine.settle()
    engine.write(sums, [problem.scale] * len(own), target, batch)


@device
def _sweep_rows(
    problem: Problem, engine: Engine, batch: Index, begin: Index, end: Value, grad: Matrix, terms: Matrix,
    use: Callable[[Block, list[Any], list[Any]], None], with_flows: bool = True, through_cap: bool = True,
) -> None:  # fmt: skip
    """For an engine that owns keys: `use(block, tiles, [queries, grads])` for each block of rows."""
    keys = [engine.existing(line) for line in engine.lines]

    def pairs(row: Value) -> list[tuple[_Query, Value, Value]]:
        query = _query(problem, terms, batch, minimum(row, end - 1))
        return [(query, key, (key <= query.row.last_key) & (row < end)) for key in keys]

    held = [engine.hold(each, batch) for each in (problem.key, problem.value)[: 1 + with_flows]]
    take, last = (
        engine.stream([problem.query, grad], batch, as_value(begin), end),
        engine.existing(engine.first + engine.shape.owned - 1),
    )
    for start in range(begin, end, engine.shape.block):
        is_edge = (last > problem.last_key(start)) | (start + engine.shape.block > end)
        block = Block(start, end, problem.has_masks or is_edge)
        taken = take(block)
        tiles = [engine.products(*factors, block) for factors in zip(held, taken, strict=False)]
        _differentiate(problem, engine, block, tiles, pairs, is_edge, through_cap)
        use(block, tiles, taken)
    engine.settle()


@device
def _key_block(
    problem: Problem, engine: Any, batch: Index, grad: Matrix, terms: Matrix, key_grad: Matrix | None,
    value_grad: Matrix | None, query_sums: Any = None, members: Index = 1,
) -> None:  # fmt: skip
    """Each `members` batches share their keys or values, whose gradient is their sum."""
    key_sums, value_sums = [target and engine.sums(target.width) for target in (key_grad, value_grad)]
    keys = None if query_sums is None else engine.hold_by_lines(problem.key, batch)

    def use(block: Block, tiles: list[Any], taken: list[Any]) -> None:
        if value_grad is not None:
            engine.accumulate(value_sums, tiles[0], taken[1], block)
        if key_grad is not None:
            engine.accumulate(key_sums, tiles[1], taken[0], block)
        if query_sums is not None:
            engine.spread(tiles[1], keys, block, query_sums, problem.scale)

    begin, with_flows = maximum(problem.first_row(engine.first), 0), key_grad is not None or query_sums is not None
    for member in unrolled_if_known(members):
        _sweep_rows(problem, engine, batch * members + member, begin, problem.rows, grad, terms, use, with_flows)
    for target, sums, factor in ((key_grad, key_sums, problem.scale), (value_grad, value_sums, problem.boost)):
        if target is not None:
            engine.write(sums, [factor] * len(engine.lines), target, batch)


@kernel(distinct_buffers=True)
def attention_key_gradients(
    problem: Problem, shape: Shape, grid: Grid, grad: Matrix, terms: Matrix, key_grad: Matrix | None,
    value_grad: Matrix | None, members: Index,
) -> None:  # fmt: skip
    batch, _, number = grid.shape.coordinates(group_id())
    engine = shape.start(problem.dtype, number * shape.owned, problem.keys)
    _key_block(problem, engine, batch, grad, terms, key_grad, value_grad, members=members)


@kernel(distinct_buffers=True)
def attention_all_gradients(
    problem: Problem, shape: Shape, grid: Grid, grad: Matrix, terms: Matrix, key_grad: Matrix | None,
    value_grad: Matrix | None, query_parts: Matrix,
) -> None:  # fmt: skip
    """On a CPU a work-group takes many blocks of keys, and so can own a part of the queries' gradient as well."""
    batch, part, _ = grid.shape.coordinates(group_id())
    query_sums = query_parts.line(batch * grid.parts + part, 0)
    for at in range(0, problem.rows * round_up(problem.query.width, shape.detail), shape.detail):
        query_sums.store(at, constant(0, problem.dtype, shape.detail))
    for first in range(part * shape.owned, problem.keys, grid.parts * shape.owned):
        engine = shape.start(problem.dtype, first, problem.keys)
        _key_block(problem, engine, batch, grad, terms, key_grad, value_grad, query_sums)


@device
def _store_columns(
    engine: Engine, target: Matrix, batch: Index, row: Index, column: Column, wanted: Value | bool
) -> None:
    for lines, values in zip(engine.lines, column, strict=True):
        for lane in unrolled(engine.lanes):
            if (lines[lane] < engine.count) & wanted:
                target.line(batch, row)[lines[lane]] = values[lane]


@kernel(distinct_buffers=True)
def attention_bias_gradient(
    problem: Problem, shape: Shape, grid: Grid, grad: Matrix, terms: Matrix, target: Matrix,
    members: Value, sums_rows: bool,
) -> None:  # fmt: skip
    """Each `members` batches share a bias. A work-group owns keys, and a block of rows or, to sum them, all."""
    kept, part, number = grid.shape.coordinates(group_id())
    engine = shape.start(problem.dtype, number * shape.owned, problem.keys)
    own = Block(part * grid.share, minimum((part + 1) * grid.share, problem.rows))
    totals = engine.state(0) if sums_rows else engine.tile()

    def use(block: Block, tiles: list[Any], _: list[Any]) -> None:
        added = engine.state(0)

        def add(_: Value, column: Column) -> None:
            for r, value in enumerate(column):
                added[r, 0] += value

        if sums_rows:
            engine.each(add, block, tiles[1])
            for r in unrolled(added.rows):
                totals[r, 0] += added[r, 0]
        else:
            engine.each(lambda _, a, b: [list(map(operator.add, a, b))], block, totals, tiles[1])

    for batch in range(kept * members, (kept + 1) * members):
        _sweep_rows(problem, engine, batch, own.first, own.end, grad, terms, use, through_cap=False)
    if sums_rows:
        _store_columns(engine, target, kept, 0, engine.agree(operator.add, column_of(totals)), engine.is_leader())
    else:
        engine.each(lambda row, column: _store_columns(engine, target, kept, row, column, row < own.end), own, totals)
