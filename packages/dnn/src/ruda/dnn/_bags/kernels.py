"""The kernels of embedding bags, which combine rows of a table as they gather them.

They skip an entry whose row is out of range, and cut bags to the entries that exist. `check_bags` reports those.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ruda.core.dtypes import compute_type, int64
from ruda.kernels.dsl import Pointer, Value, constant, device, global_id, kernel, maximum, minimum, reduce_lanes, where
from ruda.kernels.dsl.arguments import index, pointer, size
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import axes, report
from ruda.kernels.skeletons.axes import Divisor, Index
from ruda.kernels.skeletons.summation import compensated_add

Mode: TypeAlias = Literal["sum", "mean", "max"]

# This many terms are added plainly. The sums of such chains are added with compensation, so a long sum does not stall.
_CHAIN = 64


@dataclass(frozen=True)
class Table:
    """A matrix of `height` rows."""

    data: Pointer
    height: Value
    row_stride: Value
    column_stride: Index

    @staticmethod
    def of(x: Ref) -> Table:
        rows, columns = x.strides
        return Table(pointer(x), size(x.shape[0]), index(rows), axes.stride_of(columns))

    def has(self, row: Value) -> Value:
        return (row >= 0) & (row < self.height)

    def load(self, row: Value, column: Index, lanes: int) -> Value:
        offset = row.astype(self.height.dtype) * self.row_stride + column * self.column_stride
        return axes.load_lanes(self.data, offset, self.column_stride, lanes)


@dataclass(frozen=True)
class Entries:
    """`count` entries, of which bag `b` has those from `starts[b]` up to the next start, or to the end.

    Entry `e` is the row `r = rows[e]` times `weights[e]` or `row_weights[r]`, unless `r` is `padding`. With an `order`,
    it is entry `order[e]` instead.
    """

    start_count: Value
    count: Value
    padding: Value
    starts: Pointer
    rows: Pointer
    weights: Pointer | None = None
    row_weights: Pointer | None = None
    order: Pointer | None = None

    def start(self, bag: Value) -> Value:
        given = where(bag < self.start_count, self.starts[minimum(bag, self.start_count - 1)], self.count)
        return minimum(maximum(given, 0), self.count).astype(self.count.dtype)

    def weight(self, entry: Value, row: Value) -> Value | int:
        if self.row_weights is not None:
            return self.row_weights[row]
        return 1 if self.weights is None else self.weights[entry]


@dataclass(frozen=True)
class Results:
    """For each of `count` bags: a row of `out`, its size and, for a maximum, a row of `argmax`."""

    count: Value
    width: Value
    out: Pointer
    sizes: Pointer
    argmax: Pointer | None


@device
def _sum(table: Table, entries: Entries, bag: Value, column: Index, lanes: int) -> tuple[Value, Value]:
    """Some columns of a bag's sum, and its size."""
    zero, end = constant(0, compute_type(table.data.dtype), lanes), entries.start(bag + 1)
    total, error, count = zero, zero, constant(0, end.dtype)
    for first in range(entries.start(bag), end, _CHAIN):
        chain = zero
        for position in range(first, minimum(first + _CHAIN, end)):
            entry = position if entries.order is None else entries.order[position]
            row = entries.rows[entry]
            if table.has(row) & (row != entries.padding):
                chain += table.load(row, column, lanes) * entries.weight(entry, row)
                count += 1
        total, error = compensated_add(total, error, chain)
    return total, count


@device
def _max(table: Table, entries: Entries, bag: Value, column: Index, lanes: int) -> tuple[Value, Value, Value]:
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
def reduce_bags(table: Table, entries: Entries, results: Results, team: Divisor, mode: Mode, lanes: int) -> None:
    """A team of items shares the columns of a bag."""
    bag, member = team.divmod(global_id())
    if bag >= results.count:
        return
    for start in range(member * lanes, results.width, team.size * lanes):
        # The last vector steps back, and computes some columns a second time.
        column = minimum(start, results.width - lanes)
        if results.argmax is not None:
            value, count, winner = _max(table, entries, bag, column, lanes)
            results.argmax.store(bag * results.width + column, winner.astype(int64))
        else:
            value, count = _sum(table, entries, bag, column, lanes)
        results.out.store(bag * results.width + column, value / maximum(count, 1) if mode == "mean" else value)
        if start == 0:
            results.sizes[bag] = count


@kernel(distinct_buffers=True)
def check_bags(entries: Entries, height: Value, bad_row: Pointer, bad_start: Pointer, share: int) -> None:
    """Report rows that the table lacks, and starts that do not rise from 0. An item takes `share` of each."""
    first = global_id() * share
    for entry in range(first, minimum(first + share, entries.count)):
        row = entries.rows[entry]
        if row < 0 or row >= height:
            report(bad_row, row, height)
    for bag in range(first, minimum(first + share, entries.start_count)):
        start, before = entries.starts[bag], entries.starts[maximum(bag - 1, 0)]
        if start < before or start > where(bag == 0, 0, entries.count) or start < 0:
            report(bad_start, start, entries.count)


@kernel(distinct_buffers=True)
def dot_rows(
    tables: tuple[Table, Table], rows: tuple[Pointer, Pointer], out: Pointer, count: Value, width: Value, lanes: int
) -> None:
    """An item takes the dot product of a row of each table."""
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
