"""`deform_conv2d_backward`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata, ShapeError
from ruda.core.arguments import Padding, PerAxis, checked_needs
from ruda.core.dtypes import DType
from ruda.core.metadata import dense, image_like
from ruda.dnn._deformable.blocks import POSITIONS, Operands
from ruda.dnn._deformable.forward import MASK, OFFSET, RESULT, WEIGHT, X
from ruda.dnn._deformable.geometry import resolve
from ruda.dnn._deformable.sweeps import plan_sweeps
from ruda.dnn._gemm.method import check_precision
from ruda.dnn._operands import PLANS, allocated, float_type, hashable, layout_of, optional_dtype, result_type
from ruda.dnn._script import Part, Script
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.steps import Step, in_order
from ruda.kernels.skeletons.sum import plan_sum

_OPERATOR = "deform_conv2d_backward"
_OPERANDS = RESULT + 1


class DeformConvGradients(NamedTuple):
    """Each is `None` if it was not needed, or its input is absent."""

    x: Tensor | None
    offset: Tensor | None
    weight: Tensor | None
    mask: Tensor | None
    bias: Tensor | None


def deform_conv2d_backward(
    x: TensorLike,
    offset: TensorLike,
    weight: TensorLike,
    mask: TensorLike | None,
    bias: TensorLike | None,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    needs: Sequence[bool] = (True, True, True, True, True),
    out_dtype: Any = None,
    precision: str = "strict",
) -> DeformConvGradients:
    """The gradients of `deform_conv2d` for its five operands, given `grad`, that of its result.

    Each has the shape and the type of its operand; `out_dtype` gives the weight's another type. `needs` says
    which to compute.

    >>> half_a_pixel_right = [[[[0.0, 0.0]], [[0.5, 0.5]]]]
    >>> grads = deform_conv2d_backward([[[[2.0, 4.0]]]], half_a_pixel_right, [[[[1.0]]]], None, None, [[[[1.0, 1.0]]]])
    >>> grads.x.numpy().tolist(), grads.weight.item(), grads.mask
    ([[[[0.5, 1.0]]]], 5.0, None)
    """
    check_precision(_OPERATOR, precision)
    wanted = checked_needs(_OPERATOR, needs, DeformConvGradients._fields)
    operands = tensors(_OPERATOR, x=x, offset=offset, weight=weight, mask=mask, bias=bias, grad=grad)
    runtime, dtype = operands[X]._runtime, optional_dtype(_OPERATOR, out_dtype)
    layouts, step = _plan(runtime, *map(layout_of, operands), hashable((stride, padding, dilation)), wanted, dtype)
    gradients = DeformConvGradients(*allocated(runtime, layouts))
    step((*operands, *gradients))
    return gradients


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, x: Metadata, offset: Metadata, weight: Metadata, mask: Metadata | None, bias: Metadata | None,
    grad: Metadata, options: tuple[Any, ...], needs: tuple[bool, ...], out_dtype: DType | None,
) -> tuple[list[Metadata | None], Step]:  # fmt: skip
    geometry = resolve(_OPERATOR, x, offset, weight, mask, bias, options)
    float_type(_OPERATOR, x=x, grad=grad)
    if grad.shape != geometry.out_shape:
        raise ShapeError(f"{_OPERATOR}: grad must have the result's shape {geometry.out_shape}, got {grad.shape}")
    weight_grad = image_like(weight, weight.shape)._replace(dtype=result_type(runtime, _OPERATOR, out_dtype, x.dtype))
    every = (
        image_like(x, x.shape), image_like(x, offset.shape), weight_grad, mask and image_like(x, mask.shape),
        bias and dense(bias.shape, bias.dtype),
    )  # fmt: skip
    layouts = [layout if need else None for layout, need in zip(every, needs, strict=True)]
    runtime._check_size(_OPERATOR, grad, *layouts)
    *gradients, bias_grad = (layout and Part(_OPERANDS + at, layout) for at, layout in enumerate(layouts))

    arrays, upstream, groups = _OPERANDS + len(layouts), Part(RESULT, grad), geometry.groups
    script, sweeps = Script(runtime, arrays), []
    if bias_grad and grad.size:
        script.add(plan_sum, upstream, bias_grad, reduced=POSITIONS)
    elif bias_grad:
        script.clear(bias_grad)
    if x.size and grad.size:
        operands = Operands(
            geometry, Part(X, x), Part(OFFSET, offset), mask and Part(MASK, mask),
            Part(WEIGHT, weight).grouped(0, groups), upstream.grouped(1, groups),
        )  # fmt: skip
        sweeps = plan_sweeps(runtime, arrays, operands, *gradients)
    else:
        for gradient in filter(None, gradients):
            script.clear(gradient)
    return layouts, in_order(script.step(), *sweeps)
