"""Reading the elements of a selection, or finding where they lie. Every index is checked."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core.dtypes import UNSIGNED, bool_, int32, int64, uint64
from ruda.core.metadata import dense, extent, merge_axes
from ruda.kernels._runtime.interface import Runtime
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
from ruda.kernels.dsl.arguments import array, fixed, index, reach, size
from ruda.kernels.skeletons import axes, faults
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels.skeletons.indexing.selection import Selection
from ruda.kernels.skeletons.steps import Step, in_order, picking, with_scratch
from ruda.kernels.skeletons.streams import LINE_BYTES, is_worth_streaming

FLAG = dense((1,), bool_)

_CPU_LEAST_ELEMENTS = 2**12
_CPU_PICKS = 8
_GPU_PACKS = 4


@dataclass(frozen=True)
class _Indices:
    data: Pointer
    outer: tuple[Value, ...]
    inner: Index
    size: Value
    stride: Value
    record: Pointer


class _Row(NamedTuple):
    start: Index
    indices: list[Index]


@dataclass(frozen=True)
class _Problem:
    """Every axis but the last is flattened into rows. Without `x`, the result is the offset of each element.

    If `is_uniform`, the indices do not change along a row.
    """

    x: Pointer | None
    out: Pointer
    spoiled: Pointer | None
    selectors: tuple[_Indices, ...]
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
        start, fits = row.start, []
        for each, given in zip(self.selectors, indices, strict=True):
            place = given.astype(int64)
            if given.dtype.kind == "i":
                place += where(given < 0, each.size, 0)
            fits.append(place.astype(uint64) < each.size.astype(uint64))
            start += where(fits[-1], place.astype(each.size.dtype), 0) * each.stride
        return start, fits

    @device
    def resolve(self, row: _Row, indices: list[Value], reports: Value | bool = True) -> tuple[Index, Value]:
        """As `locate`, with a report of any index that is out of range."""
        start, fits = self.locate(row, indices)
        for each, given, is_valid in zip(self.selectors, indices, fits, strict=True):
            if ~is_valid & reports:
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
def _copy_run(problem: _Problem, number: Index, first: Value, last: Value, caching: _Caching, lanes: int) -> None:
    row, out = problem.row(number), problem.out + number * problem.columns
    start, is_valid = problem.resolve(row, problem.indices(row, 0))
    following = problem.row(minimum(number + 2, problem.rows - 1))
    next_start, whole = problem.locate(following, problem.indices(following, 0))[0], last - (last - first) % lanes
    assert problem.x is not None
    for column in range(first, whole, lanes):
        problem.x.prefetch(next_start + column * problem.inner)
        out._stream(column, problem.fetch(start, column, is_valid, lanes), caching.streaming)
    for column in range(whole, last):
        out[column] = problem.fetch(start, column, is_valid, 1)


@device
def _pick_each(problem: _Problem, number: Index, first: Value, last: Value, caching: _Caching, lanes: int) -> None:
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
        out._stream(first, found, caching.streaming)
        first += lanes
    for column in range(first, last):
        start, is_valid = problem.resolve(row, problem.indices(row, column))
        out[column] = problem.fetch(start, column, is_valid, 1)


@kernel(distinct_buffers=True)
def gather_cpu(
    problem: _Problem, task_rows: Value, task_columns: Value, row_blocks: Divisor, caching: _Caching, lanes: int
) -> None:
    column_block, row_block = row_blocks.divmod(group_id())
    first = column_block * task_columns
    last = minimum(first + task_columns, problem.columns)
    for number in range(row_block * task_rows, minimum((row_block + 1) * task_rows, problem.rows)):
        (_copy_run if problem.is_uniform else _pick_each)(problem, number, first, last, caching, lanes)


@kernel(distinct_buffers=True)
def gather_gpu(problem: _Problem, packs: Divisor, count: Value, lanes: int) -> None:
    """Each stage is done for all of an item's packs before the next, so that their loads are in flight together."""
    own = [(group_id() * _GPU_PACKS + e) * group_size() + local_id() for e in unrolled(_GPU_PACKS)]
    places = [packs.divmod(minimum(pack, count - 1)) for pack in own]
    rows, columns = [problem.row(number) for number, _ in places], [pack * lanes for _, pack in places]
    indices = [problem.indices(row, column) for row, column in zip(rows, columns, strict=True)]
    resolved = [
        problem.resolve(rows[e], indices[e], (own[e] < count) & ((columns[e] == 0) | (not problem.is_uniform)))
        for e in unrolled(_GPU_PACKS)
    ]
    found = [problem.fetch(resolved[e][0], columns[e], resolved[e][1], lanes, True) for e in unrolled(_GPU_PACKS)]
    for pack, value in zip(own, found, strict=True):
        if pack < count:
            problem.out.store(pack * lanes, value, aligned=lanes > 1)


def _plan(runtime: Runtime, selection: Selection, x: Metadata | None, out: Metadata, origin: int = 0) -> Step:
    """The step takes `[x or the flag, out, *indices]`."""
    chosen, (low, high) = selection.selectors, extent(selection.array)
    shape, strides = merge_axes(selection.shape, [selection.strides, *(each.indices.strides for each in chosen)])
    *outer, columns = (1,) * (2 - len(shape)) + shape
    own, *theirs = ((0,) * (2 - len(shape)) + steps for steps in strides)
    rows, is_uniform = math.prod(outer), x is not None and columns > 1 and not any(steps[-1] for steps in theirs)
    selectors = tuple(
        _Indices(
            array(2 + n, each.indices), tuple(map(index, steps[:-1])), axes.stride_of(steps[-1]),
            size(each.size), index(each.stride), faults.record(2 + len(chosen) + n),
        )
        for n, (each, steps) in enumerate(zip(chosen, theirs, strict=True))
    )  # fmt: skip
    problem = _Problem(
        None if x is None else array(0, x), array(1, out), array(0, FLAG) if x is None else None, selectors,
        Shape.of(outer), index(origin), tuple(map(index, own[:-1])),
        axes.stride_of(own[-1]), size(rows), size(columns), is_uniform,
        reach(high - low),
    )  # fmt: skip
    work, has_runs = 200.0 * out.size, is_uniform and own[-1] == 1

    if runtime.schedule == "cpu":
        elements = axes.cpu_share(runtime, out.size, _CPU_LEAST_ELEMENTS)
        task_rows, task_columns = max(elements // columns, 1), axes.round_up(elements, 64)
        row_blocks = ceil_div(rows, task_rows)
        streams = (rows == 1 or columns * out.dtype.itemsize % LINE_BYTES == 0) and is_worth_streaming((out, out))
        # When each row is picked from a line of its own, most of which it reads, the next line is worth loading.
        line = chosen[0] if len(chosen) == 1 and chosen[0].size <= columns else None
        caching = _Caching(fixed(streams, bool_), index(own[-2] if line else 0), index(line.stride if line else 0))
        launch = gather_cpu._bind(
            runtime, row_blocks * ceil_div(columns, task_columns), 1, work,
            problem=problem, task_rows=size(task_rows), task_columns=size(task_columns),
            row_blocks=Divisor.of(row_blocks), caching=caching,
            lanes=axes.cpu_lanes(runtime, out.dtype) if is_uniform else _CPU_PICKS,
        )  # fmt: skip
    else:
        lanes, group = 1, axes.gpu_group(runtime, 128)
        if x is not None and has_runs:
            steps = x.offset, columns, *own[:-1], *(each.stride for each in chosen)
            lanes = math.gcd(axes.GPU_ACCESS_BYTES // x.dtype.itemsize, *steps)
        count = out.size // lanes
        launch = gather_gpu._bind(
            runtime, ceil_div(count, _GPU_PACKS * group), group, work,
            problem=problem, packs=Divisor.of(columns // lanes), count=size(count), lanes=lanes,
        )  # fmt: skip
    return faults.reporting(runtime, launch, *(each.complaint for each in chosen))


def plan_gather(runtime: Runtime, selection: Selection) -> Step:
    """The step takes `[array, out, *indices]`. `out` is contiguous, and gets zero for an index out of range."""
    if 0 in selection.shape:
        return plan_check(runtime, selection, result=1)
    bits = UNSIGNED[selection.array.dtype.itemsize]
    return _plan(runtime, selection, selection.array._replace(dtype=bits), dense(selection.shape, bits))


def plan_offsets(runtime: Runtime, selection: Selection, out: Metadata, origin: int) -> Step:
    """`out` gets `origin` plus the offset of each element. The step takes `[flag, out, *indices]`.

    An index out of range sets the flag.
    """
    return _plan(runtime, selection, None, out, origin)


def plan_check(runtime: Runtime, selection: Selection, result: int) -> Step:
    """Only checks the indices, for a selection without elements. The step takes `[any, any, *indices]`.

    A bad one spoils the array at `result`.
    """
    steps = []
    for place, each in enumerate(selection.selectors, 2):
        if each.given.size:
            offsets = dense(each.given.shape, int32)
            alone = each._replace(indices=each.given, stride=0)
            check = plan_offsets(runtime, Selection(FLAG, offsets.shape, (0,) * offsets.ndim, (alone,)), offsets, 0)
            step = in_order(picking(check, -2, -1, place), picking(faults.pass_on, -1, result))
            steps.append(with_scratch(runtime, step, FLAG, offsets))
    return in_order(*steps)
