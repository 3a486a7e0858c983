"""The three matrix products of a block, each with a batch for every weight group.

Columns are `[N, H, W, taps, groups, inputs]`, weights `[groups, outputs, inputs, *kernel]`, and the result and
its gradient `[N, groups, outputs, H, W]`. Each step takes its arrays in the order of its planner's arguments.
"""

import math
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.metadata import merge_axes, select_axes
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn.convolution._matrices import axes_of
from ruda.kernels import Runtime
from ruda.kernels.dsl.arguments import array, size
from ruda.kernels.skeletons.axes import Axes, stride_of
from ruda.kernels.skeletons.gemm import Epilogue, Placement, Product, Strided, plan_gemm
from ruda.kernels.skeletons.steps import Step

# For each kind of array: the axis of its groups, and those of the two sides of its matrices.
_Sides = tuple[int, Sequence[int], Sequence[int]]
_POSITIONS_BY_SAMPLES: _Sides = 4, (0, 1, 2), (3, 5)
_OUTPUTS_BY_SAMPLES: _Sides = 0, (1,), (3, 4, 2)
_POSITIONS_BY_OUTPUTS: _Sides = 1, (0, 3, 4), (2,)


def _flipped(sides: _Sides) -> _Sides:
    return sides[0], sides[2], sides[1]


def _groups(layout: Metadata, axis: int) -> Axes:
    return Axes.coarse(layout.shape[axis : axis + 1], layout.strides[axis : axis + 1])


def _is_one_run(layout: Metadata, sides: _Sides) -> bool:
    depth = select_axes(layout, sides[2])
    return len(merge_axes(depth.shape, [depth.strides])[0]) <= 1


def _operand(place: int, layout: Metadata, sides: _Sides, has_taps: bool) -> Strided:
    groups, lines, depth = sides
    taps, run = (depth[:-1], depth[-1:]) if has_taps else ((), depth)
    step = next((layout.strides[axis] for axis in reversed(run) if layout.shape[axis] > 1), 1)
    return Strided(
        array(place, layout), _groups(layout, groups), axes_of(layout, lines), stride_of(step), axes_of(layout, taps)
    )


def _plan(
    runtime: Runtime, left: tuple[Metadata, _Sides], right: tuple[Metadata, _Sides], out: tuple[Metadata, _Sides],
    addend: Metadata | None = None,
) -> Step:  # fmt: skip
    """`out = left @ right.T + addend`."""
    has_taps = not (_is_one_run(*left) and _is_one_run(*right))
    depth = select_axes(left[0], left[1][2]).shape
    taps = math.prod(depth[:-1]) if has_taps else 1
    result, (groups, rows, columns) = out

    def placement(place: int, layout: Metadata) -> Placement:
        return Placement(array(place, layout), _groups(layout, groups), axes_of(layout, rows), axes_of(layout, columns))

    product = Product(
        left=_operand(0, *left, has_taps),
        right=_operand(1, *right, has_taps),
        epilogue=Epilogue(placement(2, result), () if addend is None else (placement(3, addend),), AddThenActivate()),
        batches=size(result.shape[groups]),
        rows=size(select_axes(result, rows).size),
        columns=size(select_axes(result, columns).size),
        run=size(math.prod(depth) // taps),
        taps=taps,
    )
    return plan_gemm(runtime, product)


def plan_output(runtime: Runtime, columns: Metadata, weight: Metadata, out: Metadata, bias: Metadata | None) -> Step:
    """`bias` is broadcast to the shape of `out`."""
    operands = (columns, _POSITIONS_BY_SAMPLES), (weight, _OUTPUTS_BY_SAMPLES)
    return _plan(runtime, *operands, (out, _POSITIONS_BY_OUTPUTS), bias)


def plan_columns_gradient(runtime: Runtime, grad: Metadata, weight: Metadata, columns: Metadata) -> Step:
    operands = (grad, _POSITIONS_BY_OUTPUTS), (weight, _flipped(_OUTPUTS_BY_SAMPLES))
    return _plan(runtime, *operands, (columns, _POSITIONS_BY_SAMPLES))


def plan_weight_gradient(runtime: Runtime, grad: Metadata, columns: Metadata, out: Metadata, before: Metadata) -> Step:
    """`before` is the sum over the earlier blocks. The positions of `grad` must be evenly spaced."""
    operands = (grad, _flipped(_POSITIONS_BY_OUTPUTS)), (columns, _flipped(_POSITIONS_BY_SAMPLES))
    return _plan(runtime, *operands, (out, _OUTPUTS_BY_SAMPLES), before)
