"""Reading the elements of a selection, or finding where they lie. Every index is checked."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import bool_, complex128, int32, int64, uint64
from ruda.core.metadata import dense, extent, merge_axes
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    group_id,
    group_size,
    kernel,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import fixed, index, pointer, reach, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes, faults
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels.skeletons.indexing.selection import Selection, Selector
from ruda.kernels.skeletons.streams import LINE_BYTES, as_bits, as_parts, is_worth_streaming

_CPU_LEAST_ELEMENTS = 2**12
# Short rows have one more kernel to compile, which a small gather is not worth.
_CPU_LEAST_NARROWED = 2**16
_CPU_PICKS = 8
_GPU_PACKS = 4


@dataclass(frozen=True)
class Indices:
    data: Pointer
    outer: tuple[Value, ...]
    inner: Index
    size: Value
    stride: Value
    record: Pointer | None

    @staticmethod
    def of(selector: Selector, strides: tuple[int, ...]) -> Indices:
        outer, inner = tuple(map(index, strides[:-1])), axes.stride_of(strides[-1])
        record = None if selector.record is None else pointer(selector.record)
        return Indices(pointer(selector.indices), outer, inner, size(selector.size), index(selector.stride), record)


def position_of(axis: Indices, given: Value) -> tuple[Value, Value]:
    """The offset that an index stands for, or 0, and whether it is in range."""
    position = given.astype(int64)
    if given.dtype.kind == "i":
        position += where(given < 0, axis.size, 0)
    fits = position.astype(uint64) < axis.size.astype(uint64)
    return where(fits, position.astype(axis.size.dtype), 0) * axis.stride, fits


class _Row(NamedTuple):
    start: Index
    indices: list[Index]


@dataclass(frozen=True)
class _GatherProblem:
    """Every axis but the last is flattened into rows. Without `x`, the result is the offset of each element.

    If `is_uniform`, the indices do not change along a row.
    """

    x: Pointer | None
    out: Pointer
    spoiled: Pointer | None
    selectors: tuple[Indices, ...]
    shape: Shape
    origin: Value
    outer: tuple[Value, ...]
    inner: Index
    rows: Value
    columns: Value
    is_uniform: bool
    reach: Value

    def row(self, number: Index) -> _Row:
        at = self.shape.coordinates(number)
        return _Row(self.origin + dot(at, self.outer), [dot(at, each.outer) for each in self.selectors])

    def indices(self, row: _Row, column: Index, lanes: int = 1) -> list[Value]:
        pairs = zip(self.selectors, row.indices, strict=True)
        return [axes.load_lanes(each.data, at + column * each.inner, each.inner, lanes) for each, at in pairs]

    def locate(self, row: _Row, indices: list[Value]) -> tuple[Index, list[Value]]:
        """Where the row would start with these indices, and whether each is in range."""
        found = list(map(position_of, self.selectors, indices))
        return sum((offset for offset, _ in found), row.start), [fits for _, fits in found]

    @device
    def resolve(self, row: _Row, indices: list[Value], reports: Value | bool = True) -> tuple[Index, Value]:
        """As `locate`, with a report of any index that is out of range."""
        start, fits = self.locate(row, indices)
        for each, given, is_valid in zip(self.selectors, indices, fits, strict=True):
            if each.record is not None and ~is_valid & reports:
                faults.report(each.record, given, each.size)
                if self.spoiled is not None:
                    self.spoiled[0] = True
        return start, functools.reduce(operator.and_, fits, constant(True, bool_))

    @device
    def fetch(self, start: Index, column: Index, is_valid: Value, lanes: int, aligned: bool = False) -> Value:
        at = start + column * self.inner
        if self.x is None:
            return constant(at, self.out.dtype)
        found = constant(0, self.x.dtype, lanes)
        if is_valid:
            found = constant(axes.load_lanes(self.x, at, self.inner, lanes, aligned), self.x.dtype, lanes)
        return found


@dataclass(frozen=True)
class _Caching:
    """Whether a CPU writes past its caches, and which element of `x` it asks for early at each column of a row."""

    streaming: Value
    ahead: Value
    ahead_step: Value


@device
def _copy_run(problem: _GatherProblem, number: Index, first: Value, last: Value, caching: _Caching, lanes: int) -> None:
    row, out = problem.row(number), problem.out + number * problem.columns
    start, is_valid = problem.resolve(row, problem.indices(row, 0))
    following = problem.row(minimum(number + 2, problem.rows - 1))
    next_start = problem.locate(following, problem.indices(following, 0))[0]
    assert problem.x is not None
    if last - first < lanes:
        for single in range(first, last):
            out[single] = problem.fetch(start, single, is_valid, 1)
        return
    for wanted in range(first, last, lanes):
        # The last vector steps back.
        column = minimum(wanted, last - lanes)
        problem.x.prefetch(next_start + column * problem.inner)
        out.stream(column, problem.fetch(start, column, is_valid, lanes), caching.streaming)


def _copy_short_row(problem: _GatherProblem, number: Index, lanes: int) -> None:
    """As two vectors, which may overlap."""
    row = problem.row(number)
    start, is_valid = problem.resolve(row, problem.indices(row, 0))
    for column in (0, problem.columns - lanes):
        problem.out.store(number * problem.columns + column, problem.fetch(start, column, is_valid, lanes))


@device
def _pick_each(
    problem: _GatherProblem, number: Index, first: Value, last: Value, caching: _Caching, lanes: int
) -> None:
    """Whole vectors, as far as their indices are in range, and then one element at a time."""
    row, out, x = problem.row(number), problem.out + number * problem.columns, problem.x
    while first + lanes <= last:
        for each, at in zip(problem.selectors, row.indices, strict=True):
            axes.read_ahead(each.data, at + first * each.inner, each.inner, lanes)
        start, fits = problem.locate(row, problem.indices(row, first, lanes))
        if not reduce_lanes(functools.reduce(operator.and_, fits, constant(True, bool_)), operator.and_):
            break
        offsets = start + (first + axes.lane_numbers(lanes)) * problem.inner
        if x is not None:
            x.prefetch(row.start + caching.ahead + first * caching.ahead_step)
        found = offsets if x is None else vector([x[offsets[lane]] for lane in unrolled(lanes)])
        out.stream(first, found, caching.streaming)
        first += lanes
    for column in range(first, last):
        start, is_valid = problem.resolve(row, problem.indices(row, column))
        out[column] = problem.fetch(start, column, is_valid, 1)


@dataclass(frozen=True)
class _Tasks:
    """A CPU's work-group takes a block of so many rows and columns."""

    rows: Value
    columns: Value
    row_blocks: Divisor


@kernel(distinct_buffers=True)
def gather_cpu(problem: _GatherProblem, tasks: _Tasks, caching: _Caching, lanes: int, is_short: bool) -> None:
    column_block, row_block = tasks.row_blocks.divmod(group_id())
    first = column_block * tasks.columns
    last = minimum(first + tasks.columns, problem.columns)
    for number in range(row_block * tasks.rows, minimum((row_block + 1) * tasks.rows, problem.rows)):
        if is_short:
            _copy_short_row(problem, number, lanes)
        else:
            (_copy_run if problem.is_uniform else _pick_each)(problem, number, first, last, caching, lanes)


@kernel(distinct_buffers=True)
def gather_gpu(problem: _GatherProblem, packs: Divisor, count: Value, lanes: int) -> None:
    """Each stage is done for all of an item's packs before the next, so that their loads are in flight together."""
    own = [(group_id() * _GPU_PACKS + e) * group_size() + local_id() for e in unrolled(_GPU_PACKS)]
    positions = [packs.divmod(minimum(pack, count - 1)) for pack in own]
    rows, columns = [problem.row(number) for number, _ in positions], [pack * lanes for _, pack in positions]
    indices = [problem.indices(row, column) for row, column in zip(rows, columns, strict=True)]
    resolved = [
        problem.resolve(rows[e], indices[e], (own[e] < count) & ((columns[e] == 0) | (not problem.is_uniform)))
        for e in unrolled(_GPU_PACKS)
    ]
    found = [problem.fetch(resolved[e][0], columns[e], resolved[e][1], lanes, True) for e in unrolled(_GPU_PACKS)]
    for pack, value in zip(own, found, strict=True):
        if pack < count:
            problem.out.store(pack * lanes, value, aligned=lanes > 1)


def _emit(plan: Builder, selection: Selection, x: Ref | None, out: Ref, flag: Ref | None, origin: int) -> None:
    runtime, chosen, (low, high) = plan.runtime, selection.selectors, extent(selection.array)
    shape, strides = merge_axes(selection.shape, [selection.strides, *(each.indices.strides for each in chosen)])
    *outer, columns = (1,) * (2 - len(shape)) + shape
    own, *theirs = ((0,) * (2 - len(shape)) + steps for steps in strides)
    rows, is_uniform = math.prod(outer), x is not None and columns > 1 and not any(steps[-1] for steps in theirs)
    selectors = tuple(Indices.of(each, steps) for each, steps in zip(chosen, theirs, strict=True))
    problem = _GatherProblem(
        x=None if x is None else pointer(x),
        out=pointer(out),
        spoiled=None if flag is None else pointer(flag),
        selectors=selectors,
        shape=Shape.of(outer),
        origin=index(origin),
        outer=tuple(map(index, own[:-1])),
        inner=axes.stride_of(own[-1]),
        rows=size(rows),
        columns=size(columns),
        is_uniform=is_uniform,
        reach=reach(high - low),
    )
    work = 200.0 * out.size

    if runtime.schedule == "cpu":
        elements = axes.cpu_share(runtime, out.size, _CPU_LEAST_ELEMENTS)
        task_rows, task_columns = max(elements // columns, 1), axes.round_up(elements, 64)
        row_blocks = ceil_div(rows, task_rows)
        streams = (rows == 1 or columns * out.dtype.itemsize % LINE_BYTES == 0) and is_worth_streaming((out, out))
        # When each row is picked from a line of its own, most of which it reads, the next line is worth loading.
        line = chosen[0] if len(chosen) == 1 and chosen[0].size <= columns else None
        caching = _Caching(fixed(streams, bool_), index(own[-2] if line else 0), index(line.stride if line else 0))
        tasks = _Tasks(size(task_rows), size(task_columns), Divisor.of(row_blocks))
        groups = row_blocks * ceil_div(columns, task_columns)
        lanes = axes.cpu_lanes(runtime, out.dtype) if is_uniform else _CPU_PICKS
        is_short = is_uniform and columns < 2 * lanes and out.size >= _CPU_LEAST_NARROWED
        vectors = {"lanes": axes.power_of_two_below(columns) if is_short else lanes, "is_short": is_short}
        plan.launch(gather_cpu, groups, 1, work, problem=problem, tasks=tasks, caching=caching, **vectors)
        return
    lanes, group = 1, axes.gpu_group(runtime, 128)
    if x is not None and is_uniform and own[-1] == 1:
        steps = x.offset, out.offset, columns, *own[:-1], *(each.stride for each in chosen)
        lanes = math.gcd(axes.GPU_ACCESS_BYTES // x.dtype.itemsize, *steps)
    count, packs = out.size // lanes, Divisor.of(columns // lanes)
    groups = ceil_div(count, _GPU_PACKS * group)
    plan.launch(gather_gpu, groups, group, work, problem=problem, packs=packs, count=size(count), lanes=lanes)


def emit_gather(plan: Builder, selection: Selection, out: Ref, *, reports: bool = True) -> None:
    """The contiguous `out` gets the selected elements, and zero for an index out of range.

    Indices that the plan has computed itself need no `reports`.
    """
    if not out.size:
        emit_check(plan, selection, out)
        return
    if out.dtype == complex128:
        selection, out = selection.in_parts(), as_parts(out)
    _emit(plan, selection.checked(plan) if reports else selection, as_bits(selection.array), as_bits(out), None, 0)


def emit_offsets(plan: Builder, selection: Selection, out: Ref, *, flag: Ref | None = None, origin: int = 0) -> None:
    """`out` gets `origin` plus the offset of each element of a `checked` selection. A bad index sets the `flag`."""
    _emit(plan, selection, None, out, flag, origin)


def emit_check(plan: Builder, selection: Selection, result: Ref) -> None:
    """Only check the indices, for a selection without elements. A bad one spoils `result`."""
    for each in selection.checked(plan, result).selectors:
        if each.given.size:
            offsets, alone = plan.empty(dense(each.given.shape, int32)), each._replace(indices=each.given, stride=0)
            emit_offsets(plan, Selection(offsets, offsets.shape, (0,) * offsets.ndim, (alone,)), offsets)
