"""Reading the elements of a selection, or finding where they lie. Every index is checked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import UNSIGNED, bool_, int64, uint64
from ruda.core._metadata import dense, extent, merge_axes
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes, faults
from ruda.kernels._skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels._skeletons.indexing.selection import Selection
from ruda.kernels._skeletons.steps import Step, in_order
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
    unrolled,
    where,
)
from ruda.kernels.dsl._arguments import array, index, reach, size

FLAG = dense((1,), bool_)

_CPU_LEAST_ELEMENTS = 2**12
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

    def indices(self, row: _Row, column: Index) -> list[Value]:
        return [each.data[at + column * each.inner] for each, at in zip(self.selectors, row.indices, strict=True)]

    @device
    def resolve(self, row: _Row, indices: list[Value], reports: Value | bool = True) -> tuple[Index, Value]:
        """Where the row would start with these indices, and whether they are all in range."""
        start, is_valid = row.start, constant(True, bool_)
        for each, given in zip(self.selectors, indices, strict=True):
            place = given.astype(int64)
            if given.dtype.kind == "i":
                place += where(given < 0, each.size, 0)
            fits = place.astype(uint64) < each.size.astype(uint64)
            if ~fits & reports:
                faults.report(each.record, given, each.size)
                if self.spoiled is not None:
                    self.spoiled[0] = True
            start, is_valid = start + where(fits, place.astype(each.size.dtype), 0) * each.stride, is_valid & fits
        return start, is_valid

    @device
    def fetch(self, start: Index, column: Index, is_valid: Value, lanes: int, aligned: bool = False) -> Value:
        at = start + column * self.inner
        if self.x is None:
            return constant(at, self.out.dtype)
        found = constant(0, self.x.dtype, lanes)
        if is_valid:
            found = constant(axes.load_lanes(self.x, at, self.inner, lanes, aligned), self.x.dtype, lanes)
        return found


@kernel(distinct_buffers=True)
def gather_cpu(problem: _Problem, task_rows: Value, task_columns: Value, row_blocks: Divisor, lanes: int) -> None:
    column_block, row_block = row_blocks.divmod(group_id())
    first = column_block * task_columns
    last = minimum(first + task_columns, problem.columns)
    for number in range(row_block * task_rows, minimum((row_block + 1) * task_rows, problem.rows)):
        row, out = problem.row(number), problem.out + number * problem.columns
        if problem.is_uniform:
            start, is_valid = problem.resolve(row, problem.indices(row, 0))
            whole = last - (last - first) % lanes
            for column in range(first, whole, lanes):
                out.store(column, problem.fetch(start, column, is_valid, lanes))
            for column in range(whole, last):
                out[column] = problem.fetch(start, column, is_valid, 1)
        else:
            for column in range(first, last):
                start, is_valid = problem.resolve(row, problem.indices(row, column))
                out[column] = problem.fetch(start, column, is_valid, 1)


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
    if not out.size:
        return in_order()
    chosen, (low, high) = selection.selectors, extent(selection.array)
    shape, strides = merge_axes(selection.shape, [selection.strides, *(each.indices.strides for each in chosen)])
    *outer, columns = (1,) * (2 - len(shape)) + shape
    own, *theirs = ((0,) * (2 - len(shape)) + steps for steps in strides)
    rows, is_uniform = math.prod(outer), x is not None and columns > 1 and not any(steps[-1] for steps in theirs)
    selectors = tuple(
        _Indices(
            array(2 + n, each.indices), tuple(map(index, steps[:-1])), 0 if is_uniform else index(steps[-1]),
            size(each.size), index(each.stride), faults.record(2 + len(chosen) + n),
        )
        for n, (each, steps) in enumerate(zip(chosen, theirs, strict=True))
    )  # fmt: skip
    problem = _Problem(
        None if x is None else array(0, x), array(1, out), array(0, FLAG) if x is None else None, selectors,
        Shape.of(outer), index(origin), tuple(map(index, own[:-1])),
        1 if is_uniform and own[-1] == 1 else index(own[-1]), size(rows), size(columns), is_uniform,
        reach(high - low),
    )  # fmt: skip
    work, has_runs = 200.0 * out.size, is_uniform and own[-1] == 1

    if runtime.schedule == "cpu":
        elements = axes.cpu_share(runtime, out.size, _CPU_LEAST_ELEMENTS)
        task_rows, task_columns = max(elements // columns, 1), axes.round_up(elements, 64)
        row_blocks = ceil_div(rows, task_rows)
        launch = gather_cpu._bind(
            runtime, row_blocks * ceil_div(columns, task_columns), 1, work,
            problem=problem, task_rows=size(task_rows), task_columns=size(task_columns),
            row_blocks=Divisor.of(row_blocks), lanes=axes.cpu_lanes(runtime, out.dtype) if has_runs else 1,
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
    bits = UNSIGNED[selection.array.dtype.itemsize]
    return _plan(runtime, selection, selection.array._replace(dtype=bits), dense(selection.shape, bits))


def plan_offsets(runtime: Runtime, selection: Selection, out: Metadata, origin: int) -> Step:
    """`out` gets `origin` plus the offset of each element. The step takes `[flag, out, *indices]`.

    An index out of range sets the flag.
    """
    return _plan(runtime, selection, None, out, origin)
