"""The reduce skeleton: a short program that folds each row of an array, and may then rewrite the row.

A program sees its row through `Row`, and so runs unchanged whether the lanes or work-items lie along a
row, or each has a row of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import compute_type
from ruda.core._metadata import memory_order, merge_axes, select_axes
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels._skeletons.map import unchanged
from ruda.kernels.dsl import (
    Pointer,
    Value,
    constant,
    device,
    global_id,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_id,
    minimum,
    reduce_lanes,
    unrolled,
)
from ruda.kernels.dsl._arguments import array, index, size
from ruda.kernels.dsl._kernel import Launch

Combine = Callable[[Value, Value], Value]
Term = Callable[[Value], Value]

# Terms are summed in blocks of this many, and then the blocks, so that rounding errors grow slowly.
_BLOCK = 512
_CPU_LEAST_ELEMENTS = 2**12
_CPU_CHAINS = 4


class _Spread(NamedTuple):
    """How a row is shared: `lanes` lie across rows or, if `along`, within one, as do the group's items."""

    along: bool
    lanes: int
    aligned: bool = False
    chains: int = 1


@dataclass(frozen=True)
class _Array:
    data: Pointer
    outer: tuple[Index, ...]
    inner: tuple[Index, ...]


@dataclass(frozen=True)
class _Problem:
    """Rows are flattened `outer` axes, and a row's `length` elements are flattened `inner` axes."""

    program: Callable[[Row], None]
    x: _Array
    out: _Array
    outer: Shape
    inner: Shape
    length: Value


@dataclass(frozen=True)
class Row:
    """One row of the input, and its place in the output."""

    _problem: _Problem
    _spread: _Spread
    _x_start: Index
    _out_start: Index
    length: Value

    def _place(self, of: _Array, start: Index, i: Index) -> tuple[Index, Index]:
        """The offset of element `i`, and the stride between lanes."""
        strides = of.inner if self._spread.along else of.outer
        return start + dot(self._problem.inner.coordinates(i), of.inner), strides[-1]

    def _load(self, i: Index, lanes: int) -> Value:
        x = self._problem.x
        value = axes.load_lanes(x.data, *self._place(x, self._x_start, i), lanes, self._spread.aligned)
        return constant(value, value.dtype, lanes)

    def _walk(self) -> tuple[Index, int, Value]:
        """This item's first element, the distance to its next, and where whole vectors end."""
        along, lanes = self._spread[:2]
        if not along:
            return 0, 1, self.length
        return local_id() * lanes, group_size() * lanes, self.length - self.length % lanes

    @device
    def reduce(self, op: Combine, identity: float, term: Term = unchanged) -> Value:
        """Combine `term(element)` over the row with an associative and commutative `op`."""
        along, lanes, _, chains = self._spread
        first, step, whole = self._walk()
        nothing = constant(identity, compute_type(self._problem.x.data.dtype), lanes)
        total = nothing
        for block in range(first, whole, _BLOCK * step):
            stop = minimum(block + _BLOCK * step, whole)
            rest: Index = block
            partial = nothing
            if chains > 1:
                # One chain of dependent operations would leave the CPU waiting on their latency.
                partials = [nothing] * chains
                rest = stop - (stop - block) % (chains * step)
                for i in range(block, rest, chains * step):
                    partials = [op(p, term(self._load(i + c * step, lanes))) for c, p in enumerate(partials)]
                for chain in unrolled(chains):
                    partial = op(partial, partials[chain])
            for i in range(rest, stop, step):
                partial = op(partial, term(self._load(i, lanes)))
            total = op(total, partial)
        if not along:
            return total
        result = reduce_lanes(total, op)
        if lanes > 1:
            for i in range(whole + local_id(), self.length, group_size()):
                result = op(result, term(self._load(i, 1)))
        return group_reduce(result, op)

    @device
    def rewrite(self, formula: Term) -> None:
        """Write `formula(element)` for each element, to an output of the input's shape."""
        (along, lanes, aligned, _), out = self._spread, self._problem.out
        first, step, whole = self._walk()
        for i in range(first, whole, step):
            place = self._place(out, self._out_start, i)
            axes.store_lanes(out.data, *place, formula(self._load(i, lanes)), lanes, aligned)
        if along and lanes > 1:
            for i in range(whole + local_id(), self.length, group_size()):
                out.data[self._place(out, self._out_start, i)[0]] = formula(self._load(i, 1))

    @device
    def write(self, value: Value) -> None:
        """Write the row's one result, to an output whose reduced axes have size 1."""
        out, spread = self._problem.out, self._spread
        if not spread.along:
            axes.store_lanes(out.data, self._out_start, out.outer[-1], value, spread.lanes, spread.aligned)
        elif local_id() == 0:
            out.data[self._out_start] = value


def _run(problem: _Problem, row: Index, spread: _Spread) -> None:
    at = problem.outer.coordinates(row)
    problem.program(Row(problem, spread, dot(at, problem.x.outer), dot(at, problem.out.outer), problem.length))


@kernel(distinct_buffers=True, flush_denormals=True)
def reduce_cpu(problem: _Problem, units: Value, share: Value, packs: Divisor, width: Value, spread: _Spread) -> None:
    for unit in range(group_id() * share, minimum((group_id() + 1) * share, units)):
        if spread.along:
            _run(problem, unit, spread)
        else:
            # The last vector of rows steps back over the one before, and writes the same values again.
            line, pack = packs.divmod(unit)
            _run(problem, line * width + minimum(pack * spread.lanes, width - spread.lanes), spread)


@kernel(distinct_buffers=True, flush_denormals=True)
def reduce_gpu(problem: _Problem, rows: Value, spread: _Spread) -> None:
    if spread.along:
        _run(problem, group_id(), spread)
    elif global_id() * spread.lanes < rows:
        _run(problem, global_id() * spread.lanes, spread)


def _merged(layouts: Sequence[Metadata], chosen: Sequence[int]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    parts = [select_axes(layout, chosen) for layout in layouts]
    shape, strides = merge_axes(parts[0].shape, (part.strides for part in parts))
    return (shape, strides) if shape else ((1,), [(1,)] * len(parts))


def plan_reduce(
    runtime: Runtime, program: Callable[[Row], None], x: Metadata, out: Metadata, reduced: Sequence[int],
) -> Launch:  # fmt: skip
    """Run `program` on each row, which spans the `reduced` axes. The launch takes `[x, out]`."""
    keeps_shape = out.shape == x.shape
    out = out._replace(strides=tuple(0 if n == 1 else s for n, s in zip(out.shape, out.strides, strict=True)))
    order = memory_order(x)
    outer, outer_strides = _merged((x, out), [axis for axis in order if axis not in reduced])
    inner, inner_strides = _merged((x, out), [axis for axis in order if axis in reduced])
    rows, length, width = math.prod(outer), math.prod(inner), outer[-1]
    x_at, out_at = (
        _Array(array(place, layout), _strides(outer_strides[place]), _strides(inner_strides[place]))
        for place, layout in enumerate((x, out))
    )
    problem = _Problem(program, x_at, out_at, Shape.of(outer), Shape.of(inner), size(length))
    rows_are_nearer = width > 1 and abs(outer_strides[0][-1]) < abs(inner_strides[0][-1])
    work = 100.0 * x.size

    if runtime.schedule == "cpu":
        lanes = axes.cpu_lanes(runtime, x.dtype)
        along = len(inner) == 1 and length >= lanes and not (rows_are_nearer and width >= lanes // 2)
        lanes = lanes if along else min(lanes, axes.power_of_two_below(width))
        packs = ceil_div(width, lanes)
        units = rows if along else rows // max(width, 1) * packs
        share = axes.cpu_share(runtime, units, _CPU_LEAST_ELEMENTS // max(length * (1 if along else lanes), 1))
        if not along and width % lanes:
            share = axes.round_up(share, packs)  # Overlapping vectors must belong to one work-group.
        return reduce_cpu._bind(
            runtime, ceil_div(units, share), 1, work,
            problem=problem, units=size(units), share=size(share), packs=Divisor.of(packs), width=size(width),
            spread=_Spread(along, lanes, chains=_CPU_CHAINS),
        )  # fmt: skip

    fills_device = rows >= 256 * runtime.limits.compute_units
    along = length > 16 and not (rows_are_nearer and (fills_device or length <= 256))
    lanes = axes.GPU_ACCESS_BYTES // x.dtype.itemsize
    shape, axis = (*outer, *inner), len(outer) + len(inner) - 1 if along else len(outer) - 1
    accessed = [
        layout._replace(shape=shape, strides=outer_strides[place] + inner_strides[place])
        for place, layout in enumerate((x, out)[: 1 + (keeps_shape or not along)])
    ]
    regular = len(inner) == 1 and length >= 32 * lanes if along else width % lanes == 0 and fills_device
    if not (regular and all(axes.is_aligned(layout, axis, lanes) for layout in accessed)):
        lanes = 1
    per_item = length // lanes
    group = axes.gpu_group(runtime, 128 if not along else 32 if per_item <= 256 else 256)
    return reduce_gpu._bind(
        runtime, rows if along else ceil_div(rows, group * lanes), group, work,
        problem=problem, rows=size(rows), spread=_Spread(along, lanes, aligned=lanes > 1),
    )  # fmt: skip


def _strides(strides: tuple[int, ...]) -> tuple[Index, ...]:
    return (*map(index, strides[:-1]), axes.stride_of(strides[-1]))
