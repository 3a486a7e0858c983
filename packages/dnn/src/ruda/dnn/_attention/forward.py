"""The forward pass. A work-group owns rows, and keeps a running maximum, total and output for each."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

from ruda.dnn._attention.engine import HIDDEN, Block, Column, Engine, Shape
from ruda.dnn._attention.problem import Matrix, Problem, Row
from ruda.dnn._floats import LOG2_E
from ruda.kernels.dsl import (
    RegisterTile,
    Value,
    constant,
    device,
    exp,
    global_id,
    group_id,
    kernel,
    log,
    minimum,
    unrolled,
    where,
)
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index


@dataclass(frozen=True)
class Grid:
    """A work-group for each batch, each of `parts` and each of `blocks`. A part has `share` of the other lines."""

    shape: axes.Shape
    parts: Value
    share: Value
    blocks: Value


def column_of(state: RegisterTile) -> Column:
    return [state[r, 0] for r in range(state.rows)]


@device
def store_lines(engine: Engine, target: Matrix, batch: Index, columns: list[Column]) -> None:
    """Each column is one element of the owned lines."""
    for r, lines in enumerate(engine.lines):
        for lane in unrolled(engine.lanes):
            if (lines[lane] < engine.count) & engine.is_leader():
                for element, column in enumerate(columns):
                    target.line(batch, lines[lane])[element] = column[r][lane]


def _scores(problem: Problem, engine: Engine, tile: Any, block: Block, rows: list[Row]) -> None:
    given = enumerate((problem.mask, problem.bias))
    readers = [each and engine.reader(each, [row.starts[at] for row in rows], block) for at, each in given]

    def change(key: Value, products: Column) -> list[Column]:
        columns = [read(key) if read else [None] * len(rows) for read in readers]
        return [[problem.score(*each)[0] for each in zip(products, *columns, strict=True)]]

    if problem.changes_scores:
        engine.each(change, block, tile)


@device
def _hide_later_keys(engine: Engine, tile: Any, block: Block, rows: list[Row], is_edge: Value, instead: float) -> None:
    def hide(key: Value, column: Column) -> list[Column]:
        return [[where(key <= row.last_key, value, instead) for value, row in zip(column, rows, strict=True)]]

    if is_edge:
        engine.each(hide, block, tile)


def _weigh(
    problem: Problem,
    engine: Engine,
    tile: Any,
    block: Block,
    rows: list[Row],
    peaks: RegisterTile,
    totals: RegisterTile,
) -> Column:
    """Turn the scores into weights, against the new `peaks`. It gives the factors that bring older sums in line."""
    before, added = column_of(peaks), engine.state(0)

    def weight_of(score: Value, base: Value) -> Value:
        return engine.exp2((problem.scaled(score) - base) * LOG2_E)

    def climb(_: Value, scores: Column) -> None:
        for r, score in enumerate(scores):
            peaks[r, 0] = engine.larger(peaks[r, 0], score)

    def weigh(key: Value, scores: Column) -> list[Column]:
        weights = list(map(weight_of, scores, bases))
        for r, weight in enumerate(weights):
            added[r, 0] += weight
        kept = [problem.dropped(weight, row, key) for weight, row in zip(weights, rows, strict=True)]
        if problem.has_masks:
            kept = [where(score == -math.inf, HIDDEN, weight) for score, weight in zip(scores, kept, strict=True)]
        return [kept]

    engine.each(climb, block, tile)
    agreed = engine.agree(engine.larger, column_of(peaks))
    # A row that has seen nothing yet must not subtract one infinity from another.
    bases = [where(peak == -math.inf, 0, problem.scaled(peak)) for peak in agreed]
    engine.each(weigh, block, tile)
    decay = list(map(weight_of, before, bases))
    for r, peak in enumerate(agreed):
        peaks[r, 0], totals[r, 0] = peak, totals[r, 0] * decay[r] + added[r, 0]
    return decay


@kernel(distinct_buffers=True)
def attention_forward(problem: Problem, shape: Shape, grid: Grid, output: Matrix, stats: Matrix) -> None:
    batch, part, number = grid.shape.coordinates(group_id())
    # Under a causal mask the last rows have the most work, so they start first.
    first = (grid.blocks - 1 - number) * shape.owned
    engine = shape.start(problem.dtype, first, problem.rows)
    rows = [problem.row(batch, engine.existing(line)) for line in engine.lines]
    begin = part * grid.share
    end = minimum(begin + grid.share, problem.last_key(engine.existing(first + shape.owned - 1)) + 1)

    queries, take = engine.hold(problem.query, batch), engine.stream([problem.key, problem.value], batch, begin, end)
    sums, peaks, totals = engine.sums(problem.value.width), engine.state(-math.inf), engine.state(0)
    for start in range(begin, end, shape.block):
        is_edge = start + shape.block - 1 > problem.last_key(first)
        block = Block(start, end, problem.has_masks or is_edge)
        keys, values = take(block)
        tile = engine.products(queries, keys, block)
        _scores(problem, engine, tile, block, rows)
        _hide_later_keys(engine, tile, block, rows, is_edge, -math.inf)
        decay = _weigh(problem, engine, tile, block, rows, peaks, totals)
        if not problem.has_masks:
            _hide_later_keys(engine, tile, block, rows, is_edge, HIDDEN)
        engine.accumulate(sums, tile, values, block, decay)
    engine.settle()

    whole, place = engine.agree(operator.add, column_of(totals)), batch * grid.parts + part
    engine.write(sums, [where(total == 0, 0, problem.boost / total) for total in whole], output, place)
    logs = [where(total == 0, 0, log(total)) for total in whole]
    store_lines(engine, stats, place, [list(map(problem.scaled, column_of(peaks))), logs])


@kernel(distinct_buffers=True)
def attention_merge(
    outputs: Matrix,
    each: Matrix,
    parts: Value,
    items: axes.Shape,
    count: Value,
    run: int,
    output: Matrix,
    stats: Matrix,
) -> None:
    """Join the results of the parts of the keys. An item takes `run` elements of a row."""
    batch, row, piece = items.coordinates(global_id())
    if global_id() < count:
        peak = total = constant(-math.inf, each.data.dtype)
        for part in range(batch * parts, (batch + 1) * parts):
            peak = where(each.line(part, row)[0] > peak, each.line(part, row)[0], peak)
        for element in range(piece * run, piece * run + run):
            total = value = constant(0, each.data.dtype)
            for part in range(batch * parts, (batch + 1) * parts):
                own = each.line(part, row)
                weight = exp(own[0] - where(peak == -math.inf, 0, peak) + own[1])
                total, value = total + weight, value + weight * outputs.line(part, row)[element]
            output.line(batch, row)[element] = where(total == 0, 0, value / total)
        if piece == 0:
            stats.line(batch, row)[0], stats.line(batch, row)[1] = peak, where(total == 0, 0, log(total))
