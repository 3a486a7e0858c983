"""The three matrix products of a block, each with a batch for every weight group.

Columns are `[N, H, W, taps, groups, inputs]`, weights `[groups, outputs, inputs, *kernel]`, and the result and
its gradient `[N, groups, outputs, H, W]`.
"""

import math
from collections.abc import Sequence

from ruda.core import Metadata
from ruda.core.metadata import merge_axes, select_axes
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn.convolution._matrices import axes_of
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import Axes, stride_of
from ruda.kernels.skeletons.gemm import Epilogue, Placement, Product, Strided, emit_gemm

# For each kind of array: the axis of its groups, and those of the two sides of its matrices.
_Sides = tuple[int, Sequence[int], Sequence[int]]
_Matrices = tuple[Ref, _Sides]
_POSITIONS_BY_SAMPLES: _Sides = 4, (0, 1, 2), (3, 5)
_OUTPUTS_BY_SAMPLES: _Sides = 0, (1,), (3, 4, 2)
_POSITIONS_BY_OUTPUTS: _Sides = 1, (0, 3, 4), (2,)


def _flipped(sides: _Sides) -> _Sides:
    return sides[0], sides[2], sides[1]


def _groups(x: Metadata, axis: int) -> Axes:
    return Axes.coarse(x.shape[axis : axis + 1], x.strides[axis : axis + 1])


def _is_one_run(x: Metadata, sides: _Sides) -> bool:
    k = select_axes(x, sides[2])
    return len(merge_axes(k.shape, [k.strides])[0]) <= 1


def _operand(x: Ref, sides: _Sides, has_taps: bool) -> Strided:
    groups, lines, k = sides
    taps, run = (k[:-1], k[-1:]) if has_taps else ((), k)
    step = next((x.strides[axis] for axis in reversed(run) if x.shape[axis] > 1), 1)
    return Strided(pointer(x), _groups(x, groups), axes_of(x, lines), stride_of(step), axes_of(x, taps))


def _emit(plan: Builder, left: _Matrices, right: _Matrices, out: _Matrices, addend: Ref | None = None) -> None:
    """`out = left @ right.T + addend`."""
    has_taps = not (_is_one_run(*left) and _is_one_run(*right))
    k = select_axes(left[0], left[1][2]).shape
    taps = math.prod(k[:-1]) if has_taps else 1
    result, (groups, rows, columns) = out

    def placement(x: Ref) -> Placement:
        return Placement(pointer(x), _groups(x, groups), axes_of(x, rows), axes_of(x, columns))

    product = Product(
        left=_operand(*left, has_taps),
        right=_operand(*right, has_taps),
        epilogue=Epilogue(placement(result), () if addend is None else (placement(addend),), AddThenActivate()),
        batches=size(result.shape[groups]),
        rows=size(select_axes(result, rows).size),
        columns=size(select_axes(result, columns).size),
        run=size(math.prod(k) // taps),
        taps=taps,
    )
    emit_gemm(plan, product)


def emit_output(plan: Builder, columns: Ref, weight: Ref, out: Ref, bias: Ref | None) -> None:
    """`bias` is broadcast to the shape of `out`."""
    _emit(plan, (columns, _POSITIONS_BY_SAMPLES), (weight, _OUTPUTS_BY_SAMPLES), (out, _POSITIONS_BY_OUTPUTS), bias)


def emit_columns_gradient(plan: Builder, grad: Ref, weight: Ref, columns: Ref) -> None:
    """Write the gradient of the samples to `columns`."""
    operands = (grad, _POSITIONS_BY_OUTPUTS), (weight, _flipped(_OUTPUTS_BY_SAMPLES))
    _emit(plan, *operands, (columns, _POSITIONS_BY_SAMPLES))


def emit_weight_gradient(plan: Builder, grad: Ref, columns: Ref, out: Ref, before: Ref) -> None:
    """`before` is the sum over the earlier blocks. The positions of `grad` must be evenly spaced."""
    operands = (grad, _flipped(_POSITIONS_BY_OUTPUTS)), (columns, _flipped(_POSITIONS_BY_SAMPLES))
    _emit(plan, *operands, (out, _OUTPUTS_BY_SAMPLES), before)
