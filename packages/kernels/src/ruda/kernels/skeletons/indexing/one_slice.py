"""Assigning to the one slice that single indices choose, as a decoding step does to its caches, in one launch.

No two elements collide, and every item can see a bad index for itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ruda.core.dtypes import bool_, complex128
from ruda.core.metadata import extent, merge_axes
from ruda.kernels.dsl import Pointer, Value, constant, global_id, kernel, minimum
from ruda.kernels.dsl.arguments import index, pointer, reach, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes, faults
from ruda.kernels.skeletons.axes import Divisor, Index, Shape, ceil_div, dot
from ruda.kernels.skeletons.indexing.gather import Indices, position_of
from ruda.kernels.skeletons.indexing.selection import Selection

_CPU_RUN, _CPU_LEAST_ELEMENTS = 2**10, 2**14


@dataclass(frozen=True)
class _Rows:
    data: Pointer
    outer: tuple[Value, ...]
    inner: Index

    @staticmethod
    def of(x: Ref, strides: tuple[int, ...]) -> _Rows:
        return _Rows(pointer(x), tuple(map(index, strides[:-1])), axes.stride_of(strides[-1]))


@dataclass(frozen=True)
class _Runs:
    """A row has `per_row` runs of `length` elements, and an item copies `share` of all `count`."""

    per_row: Divisor
    length: Index
    share: Index
    count: Value
    columns: Value
    reach: Value


@kernel
def put_slice(target: _Rows, source: _Rows, selectors: tuple[Indices, ...], shape: Shape, runs: _Runs) -> None:
    start, is_valid = constant(0, runs.count.dtype), constant(True, bool_)
    for each in selectors:
        offset, fits = position_of(each, each.data[0])
        start, is_valid = start + offset, is_valid & fits
        assert each.record is not None
        if ~fits & (global_id() == 0):
            faults.report(each.record, each.data[0], each.size)
    if is_valid:
        for run in range(global_id() * runs.share, minimum((global_id() + 1) * runs.share, runs.count)):
            row, within = runs.per_row.divmod(run)
            at = shape.coordinates(row)
            into, origin = target.data + (start + dot(at, target.outer)), source.data + dot(at, source.outer)
            for column in range(within * runs.length, minimum((within + 1) * runs.length, runs.columns)):
                into[column * target.inner] = origin[column * source.inner]


def takes(selection: Selection) -> bool:
    long = [axis for axis, n in enumerate(selection.shape) if n > 1]
    is_single = not any(each.indices.strides[axis] for each in selection.selectors for axis in long)
    return is_single and all(selection.strides[axis] for axis in long) and selection.array.dtype != complex128


def emit(plan: Builder, selection: Selection, source: Ref) -> None:
    """`selection` is `checked`, and has the type of `source`."""
    runtime, (low, high) = plan.runtime, extent(selection.array)
    merged, strides = merge_axes(selection.shape, [selection.strides, source.strides])
    *outer, columns = (1,) * (2 - len(merged)) + merged
    own, theirs = ((0,) * (2 - len(merged)) + steps for steps in strides)
    is_cpu = runtime.schedule == "cpu"
    per_row = ceil_div(columns, _CPU_RUN if is_cpu else 1)
    count = math.prod(outer) * per_row
    share = axes.cpu_share(runtime, count, _CPU_LEAST_ELEMENTS // min(columns, _CPU_RUN)) if is_cpu else 1
    group = 1 if is_cpu else axes.gpu_group(runtime, 128)
    length = _CPU_RUN if is_cpu else 1
    plan.launch(
        put_slice,
        ceil_div(count, share * group),
        group,
        100.0 * source.size,
        target=_Rows.of(selection.array, own),
        source=_Rows.of(source, theirs),
        selectors=tuple(Indices.of(each, (0,)) for each in selection.selectors),
        shape=Shape.of(outer),
        runs=_Runs(
            Divisor.of(per_row), length, size(share) if is_cpu else 1, size(count), size(columns), reach(high - low)
        ),
    )
