"""The kernels of embedding bags, which combine rows of a table as they gather them.

They skip an entry whose row is out of range, and cut bags to the entries that exist. Callers report such faults.
"""

import functools
import operator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import DType, compute_type, int64
from ruda.core.metadata import dense
from ruda.dnn._operands import PLANS, Plan, allocated, layout_of
from ruda.kernels import Runtime, Tensor
from ruda.kernels.dsl import Pointer, Value, constant, device, global_id, kernel, maximum, minimum, reduce_lanes, where
from ruda.kernels.dsl.arguments import array, fixed, index, size
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index, ceil_div
from ruda.kernels.skeletons.steps import Step, in_order
from ruda.kernels.skeletons.summation import compensated_add

Mode: TypeAlias = Literal["sum", "mean", "max"]

# This many terms are added plainly. The sums of such chains are added with compensation, so a long sum does not stall.
_CHAIN = 64


@dataclass(frozen=True)
class Bags:
    """Bag `b` of `count` has the entries from `starts[b]` up to the next start, or to the end.

    Entry `e` is the row `rows[e]` times `weights[e]`, unless that row is `padding`. With an `order`, it is entry
    `order[e]` instead.
    """

    count: int
    starts: Tensor
    rows: Tensor
    weights: Tensor | None = None
    order: Tensor | None = None
    padding: int = -1


@dataclass(frozen=True)
class _Table:
    data: Pointer
    height: Value
    row_stride: Value
    column_stride: Index

    @staticmethod
    def of(place: int, layout: Metadata) -> "_Table":
        rows, columns = layout.strides
        return _Table(array(place, layout), size(layout.shape[0]), index(rows), axes.stride_of(columns))

    def has(self, row: Value) -> Value:
        return (row >= 0) & (row < self.height)

    def load(self, row: Value, column: Index, lanes: int) -> Value:
        offset = row.astype(self.height.dtype) * self.row_stride + column * self.column_stride
        return axes.load_lanes(self.data, offset, self.column_stride, lanes)


@dataclass(frozen=True)
class _Entries:
    start_count: Value
    count: Value
    padding: Value
    starts: Pointer
    rows: Pointer
    weights: Pointer | None
    order: Pointer | None

    def start(self, bag: Value) -> Value:
        given = where(bag < self.start_count, self.starts[minimum(bag, self.start_count - 1)], self.count)
        return minimum(maximum(given, 0), self.count).astype(self.count.dtype)


@dataclass(frozen=True)
class _Results:
    count: Value
    width: Value
    out: Pointer
    sizes: Pointer
    winners: Pointer | None


@device
def _sum(table: _Table, entries: _Entries, bag: Value, column: Index, lanes: int) -> tuple[Value, Value]:
    """Some columns of a bag's sum, and its size."""
    zero, end = constant(0, compute_type(table.data.dtype), lanes), entries.start(bag + 1)
    total, error, count = zero, zero, constant(0, end.dtype)
    for first in range(entries.start(bag), end, _CHAIN):
        chain = zero
        for position in range(first, minimum(first + _CHAIN, end)):
            entry = position if entries.order is None else entries.order[position]
            row = entries.rows[entry]
            if table.has(row) & (row != entries.padding):
                chain += table.load(row, column, lanes) * (1 if entries.weights is None else entries.weights[entry])
                count += 1
        total, error = compensated_add(total, error, chain)
    return total, count


@device
def _max(table: _Table, entries: _Entries, bag: Value, column: Index, lanes: int) -> tuple[Value, Value, Value]:
    """Some columns of a bag's maximum, its size, and the first row that has each maximum."""
    best, winner = constant(0, compute_type(table.data.dtype), lanes), constant(0, entries.rows.dtype, lanes)
    count = constant(0, entries.count.dtype)
    for entry in range(entries.start(bag), entries.start(bag + 1)):
        row = entries.rows[entry]
        if table.has(row) & (row != entries.padding):
            value = table.load(row, column, lanes)
            wins = (value > best) | (count == 0)
            best, winner = where(wins, value, best), where(wins, row, winner)
            count += 1
    return best, count, winner


@kernel(distinct_buffers=True)
def reduce_bags(table: _Table, entries: _Entries, results: _Results, team: Divisor, mode: Mode, lanes: int) -> None:
    """A team of items shares the columns of a bag."""
    bag, member = team.divmod(global_id())
    if bag >= results.count:
        return
    for start in range(member * lanes, results.width, team.size * lanes):
        # The last vector steps back, and computes some columns a second time.
        column = minimum(start, results.width - lanes)
        if results.winners is not None:
            value, count, winner = _max(table, entries, bag, column, lanes)
            results.winners.store(bag * results.width + column, winner.astype(int64))
        else:
            value, count = _sum(table, entries, bag, column, lanes)
        results.out.store(bag * results.width + column, value / maximum(count, 1) if mode == "mean" else value)
        if start == 0:
            results.sizes[bag] = count


def _lanes(runtime: Runtime, dtype: DType, width: int) -> int:
    lanes = axes.cpu_lanes(runtime, dtype)
    return lanes if runtime.schedule == "cpu" and width >= lanes else 1


def _group(runtime: Runtime) -> int:
    return 1 if runtime.schedule == "cpu" else axes.gpu_group(runtime)


@functools.lru_cache(maxsize=PLANS)
def _plan_reduce(
    runtime: Runtime, table: Metadata, vectors: tuple[Metadata | None, ...], count: int, padding: int, mode: Mode
) -> tuple[Step, list[Metadata | None]]:
    shape = count, table.shape[1]
    outs = [dense(shape, table.dtype), dense((count,), int64), dense(shape, int64) if mode == "max" else None]
    if 0 in shape:
        return in_order(), outs
    starts, rows, *_ = vectors
    assert starts is not None
    assert rows is not None
    pointers: list[Any] = [layout and array(place, layout) for place, layout in enumerate((*vectors, *outs), 1)]
    team, group = 1 if runtime.schedule == "cpu" else shape[1], _group(runtime)
    step = reduce_bags._bind(
        runtime,
        ceil_div(count * team, group),
        group,
        100.0 * (rows.size + count) * shape[1],
        table=_Table.of(0, table),
        entries=_Entries(size(starts.size), size(rows.size), fixed(padding, int64), *pointers[:4]),
        results=_Results(size(count), size(shape[1]), *pointers[4:]),
        team=Divisor.of(team),
        mode=mode,
        lanes=_lanes(runtime, table.dtype, shape[1]),
    )
    return step, outs


def reduce(table: Tensor, bags: Bags, mode: Mode) -> list[Any]:
    """Each bag's result, which is 0 for an empty one; its size; and for "max", the row that each element came from."""
    vectors = [x if x is None else x.contiguous() for x in (bags.starts, bags.rows, bags.weights, bags.order)]
    layouts = tuple(map(layout_of, vectors))
    step, outs = _plan_reduce(table.runtime, table._layout, layouts, bags.count, bags.padding, mode)
    results = allocated(table.runtime, outs)
    if not table.shape[1]:
        results[1][...] = 0
    step((table, *vectors, *results))
    return results


@kernel(distinct_buffers=True)
def dot_rows(
    tables: tuple[_Table, _Table], rows: tuple[Pointer, Pointer], out: Pointer, count: Value, width: Value, lanes: int
) -> None:
    entry = global_id()
    if entry >= count:
        return
    (a, b), (i, j) = tables, (rows[0][entry], rows[1][entry])
    dtype, whole = compute_type(out.dtype), width - width % lanes
    total, error, rest = constant(0, dtype, lanes), constant(0, dtype, lanes), constant(0, dtype)
    if a.has(i) & b.has(j):
        for first in range(0, whole, _CHAIN * lanes):
            chain = constant(0, dtype, lanes)
            for column in range(first, minimum(first + _CHAIN * lanes, whole), lanes):
                chain += a.load(i, column, lanes) * b.load(j, column, lanes)
            total, error = compensated_add(total, error, chain)
        for column in range(whole, width):
            rest += a.load(i, column, 1) * b.load(j, column, 1)
    out[entry] = reduce_lanes(total, operator.add) + rest


@functools.lru_cache(maxsize=PLANS)
def _plan_dots(runtime: Runtime, a: Metadata, b: Metadata, i: Metadata, j: Metadata) -> Plan:
    out, group = dense(i.shape, a.dtype), _group(runtime)
    if not out.size:
        return Plan(runtime, out, in_order())
    step = dot_rows._bind(
        runtime,
        ceil_div(out.size, group),
        group,
        100.0 * out.size * (a.shape[1] + 1),
        tables=(_Table.of(0, a), _Table.of(1, b)),
        rows=(array(2, i), array(3, j)),
        out=array(4, out),
        count=size(out.size),
        width=size(a.shape[1]),
        lanes=_lanes(runtime, a.dtype, a.shape[1]),
    )
    return Plan(runtime, out, step)


def dots(a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """The dot product of `a[i[e]]` and `b[j[e]]` for each entry `e`, or 0 if either row is out of range."""
    operands = a, b, i.contiguous(), j.contiguous()
    return _plan_dots(a.runtime, *(x._layout for x in operands))(*operands)
