"""The map skeleton: a formula applied at every position of arrays of one shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import Metadata
from ruda.core._dtypes import DType, bool_, int64
from ruda.core._metadata import memory_order, merge_axes, select_axes, with_axis
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons import axes
from ruda.kernels._skeletons.axes import Divisor, Index, Shape, ceil_div, dot, round_up
from ruda.kernels.dsl import Pointer, Value, global_id, group_id, kernel, minimum
from ruda.kernels.dsl._arguments import array, fixed, index, scalar, size
from ruda.kernels.dsl._kernel import Launch
from ruda.kernels.dsl._values import as_value

_CPU_LEAST_ELEMENTS = 2**14
# A strided operand is read in strips this wide, so that the rest of each cache line serves the next rows.
_CPU_STRIP = 64
_GATHER_RANK = 4


def unchanged(value: Value) -> Value:
    """The formula of a copy."""
    return value


class Scalar(NamedTuple):
    """An input that is one number, given at each launch."""

    dtype: DType


class Position(NamedTuple):
    """An input that is the int64 dot product of each element's coordinates with `strides`."""

    strides: tuple[int, ...]


@dataclass(frozen=True)
class _Stream:
    data: Pointer | None
    outer: tuple[Value, ...]
    inner: Index

    def load(self, start: Index, column: Index, lanes: int, aligned: bool) -> Value:
        if self.data is None:
            return (start + (column + axes.lane_numbers(lanes)) * self.inner).astype(int64)
        return axes.load_lanes(self.data, start + column * self.inner, self.inner, lanes, aligned)


@dataclass(frozen=True)
class _Problem:
    """Every axis but the fastest is flattened into rows."""

    formula: Callable[..., Any]
    output: _Stream
    inputs: tuple[_Stream | Value, ...]
    outer: Shape
    rows: Value
    columns: Value

    def starts(self, row: Index) -> list[Index]:
        coordinates = self.outer.coordinates(row)
        return [dot(coordinates, s.outer) if isinstance(s, _Stream) else 0 for s in (self.output, *self.inputs)]

    def apply(self, starts: list[Index], column: Index, lanes: int, aligned: bool = False) -> None:
        values = [
            source.load(start, column, lanes, aligned) if isinstance(source, _Stream) else source
            for source, start in zip(self.inputs, starts[1:], strict=True)
        ]
        out = self.output
        assert out.data is not None
        result = as_value(self.formula(*values))
        axes.store_lanes(out.data, starts[0] + column * out.inner, out.inner, result, lanes, aligned)


@kernel
def map_cpu(problem: _Problem, task_rows: Value, task_columns: Value, row_blocks: Divisor, lanes: int) -> None:
    column_block, row_block = row_blocks.divmod(group_id())
    first = column_block * task_columns
    last = minimum(first + task_columns, problem.columns)
    whole = last - ((last - first) & (lanes - 1))
    for row in range(row_block * task_rows, minimum((row_block + 1) * task_rows, problem.rows)):
        starts = problem.starts(row)
        for column in range(first, whole, lanes):
            problem.apply(starts, column, lanes)
        for column in range(whole, last):
            problem.apply(starts, column, 1)


@kernel
def map_gpu(problem: _Problem, packs: Divisor, aligned: Value, lanes: int) -> None:
    row, pack = packs.divmod(global_id())
    first = pack * lanes
    if row < problem.rows:
        starts = problem.starts(row)
        if lanes == 1 or (aligned and first + lanes <= problem.columns):
            problem.apply(starts, first, lanes, aligned=True)
        else:
            for column in range(first, minimum(first + lanes, problem.columns)):
                problem.apply(starts, column, 1)


def _simplest(layouts: list[Metadata]) -> list[Metadata]:
    """The layouts with their axes merged, in the output's memory order, and at least one axis."""
    order = memory_order(*layouts)
    layouts = [select_axes(layout, order) for layout in layouts]
    shape, strides = merge_axes(layouts[0].shape, (layout.strides for layout in layouts))
    merged = [
        layout._replace(shape=shape or (1,), strides=steps or (1,))
        for layout, steps in zip(layouts, strides, strict=True)
    ]
    for layout in merged:
        if abs(layout.strides[-1]) > 1 and 1 in layout.strides[:-1]:
            near = layout.strides.index(1)
            *outer, inner = (axis for axis in range(layout.ndim) if axis != near)
            merged = [select_axes(each, (*outer, near, inner)) for each in merged]
            # Beside a gather a few more divisions cost little, and let ranks share a kernel.
            for _ in range(_GATHER_RANK - layout.ndim if layout.ndim > 2 else 0):
                merged = [with_axis(each, 0) for each in merged]
            break
    return merged


def plan_map(
    runtime: Runtime,
    formula: Callable[..., Any],
    output: Metadata,
    inputs: Sequence[Metadata | Scalar | Position],
) -> Launch:
    """`output = formula(*inputs)`. The launch takes `[output, *inputs]` as both its arrays and its scalars."""
    operands = [Metadata(output.shape, x.strides, 0, int64) if isinstance(x, Position) else x for x in inputs]
    strided = {place: x for place, x in enumerate((output, *operands)) if isinstance(x, Metadata)}
    layouts = dict(zip(strided, _simplest(list(strided.values())), strict=True))
    *outer, columns = layouts[0].shape
    rows = math.prod(outer) if columns else 0

    def stream(place: int, operand: object) -> _Stream:
        *steps, inner = layouts[place].strides
        data = None if isinstance(operand, Position) else array(place, layouts[place])
        return _Stream(data, tuple(map(index, steps)), axes.stride_of(inner))

    sources = tuple(
        scalar(place, x.dtype) if isinstance(x, Scalar) else stream(place, x) for place, x in enumerate(inputs, 1)
    )
    problem = _Problem(formula, stream(0, output), sources, Shape.of(outer), size(rows), size(columns))
    dtypes = [layout.dtype for layout in layouts.values()]
    is_dense = all(layout.strides[-1] in (0, 1) for layout in layouts.values())
    work = 100.0 * output.size

    if runtime.schedule == "cpu":
        lanes = axes.cpu_lanes(runtime, *dtypes)
        elements = axes.cpu_share(runtime, output.size, _CPU_LEAST_ELEMENTS)
        task_columns = round_up(elements, 64) if is_dense or not outer else _CPU_STRIP
        task_rows = max(elements // max(min(task_columns, columns), 1), 1)
        row_blocks = ceil_div(rows, task_rows)
        return map_cpu._bind(
            runtime, row_blocks * ceil_div(columns, task_columns), 1, work,
            problem=problem, task_rows=size(task_rows), task_columns=size(task_columns),
            row_blocks=Divisor.of(row_blocks), lanes=lanes,
        )  # fmt: skip

    lanes = axes.GPU_ACCESS_BYTES // max(dtype.itemsize for dtype in dtypes)
    if not all(axes.is_aligned(x._replace(offset=0), x.ndim - 1, lanes) for x in layouts.values()):
        lanes = 1
    aligned = all(x.offset % lanes == 0 or x.strides[-1] == 0 for x in layouts.values())
    packs, group = ceil_div(columns, lanes), axes.gpu_group(runtime)
    return map_gpu._bind(
        runtime, ceil_div(rows * packs, group), group, work,
        problem=problem, packs=Divisor.of(packs), aligned=fixed(aligned, bool_), lanes=lanes,
    )  # fmt: skip
