"""`deform_conv2d` and its gradients."""

from collections.abc import Sequence
from typing import Any

from ruda.core import ShapeError
from ruda.core.arguments import Padding, PerAxis, checked_needs
from ruda.core.metadata import dense, image_like
from ruda.dnn._deformable.backward import DeformConvGradients, Gradients, emit_backward
from ruda.dnn._deformable.geometry import resolve
from ruda.dnn._deformable.plan import POSITIONS, DeformProblem, emit_forward
from ruda.dnn._gemm.method import check_precision
from ruda.dnn._operands import float_type, result_type
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_copy, emit_fill, emit_sum


def deform_conv2d(
    x: TensorLike,
    offset: TensorLike,
    weight: TensorLike,
    mask: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    precision: str = "strict",
) -> Tensor:
    """A convolution whose taps sample `x` bilinearly at `offset` from their positions, scaled by `mask`.

    `x` is `[N, C, H, W]`, `weight` is `[O, C / groups, kh, kw]` and `bias` is `[O]`. For a result of
    `[N, O, h, w]`, `offset` is `[N, offset_groups * kh * kw * 2, h, w]`, in `(dy, dx)` pairs, and `mask` is
    `[N, offset_groups * kh * kw, h, w]`. Outside its edges `x` is zero.

    Layouts and edges are torchvision's, but `mask` comes before `bias`. Both counts of groups follow from the shapes,
    and each must divide `C`. An infinite or huge offset samples zero, and a NaN one gives NaN at its output position.
    The result is channels-last if `x` is, which is faster. `precision` is accepted, but the tensor cores are not used.

    >>> half_a_pixel_right = [[[[0.0, 0.0]], [[0.5, 0.5]]]]
    >>> deform_conv2d([[[[2.0, 4.0]]]], half_a_pixel_right, [[[[1.0]]]]).numpy().tolist()
    [[[[3.0, 2.0]]]]
    """
    return _deform_conv2d(x, offset, weight, mask, bias, (stride, padding, dilation, precision))


@operator
def _deform_conv2d(
    plan: Builder, x: Ref, offset: Ref, weight: Ref, mask: Ref | None, bias: Ref | None, options: tuple[Any, ...]
) -> Ref:
    *window, precision = options
    check_precision(plan.name, precision)
    geometry = resolve(plan.name, x, offset, weight, mask, bias, window)
    out = plan.empty(image_like(x, geometry.out_shape))
    addend = bias and bias._replace(shape=out.shape, strides=(0, *bias.strides, 0, 0))
    if x.size and out.size:
        emit_forward(plan, DeformProblem.of(geometry, x, offset, weight, mask, out), addend)
    elif addend:
        emit_copy(plan, out, addend)
    else:
        emit_fill(plan, out, 0)
    return out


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

    For a sample exactly on a row or a column, the offset's gradient is the slope towards the next one. An infinite
    offset has zero gradients, and a NaN one adds nothing to that of `x`. A GPU is slow if most samples fall on a few
    pixels.

    >>> half_a_pixel_right = [[[[0.0, 0.0]], [[0.5, 0.5]]]]
    >>> grads = deform_conv2d_backward([[[[2.0, 4.0]]]], half_a_pixel_right, [[[[1.0]]]], None, None, [[[[1.0, 1.0]]]])
    >>> grads.x.numpy().tolist(), grads.weight.item(), grads.mask
    ([[[[0.5, 1.0]]]], 5.0, None)
    """
    options = stride, padding, dilation, precision, needs, out_dtype
    return DeformConvGradients(*_deform_conv2d_backward(x, offset, weight, mask, bias, grad, options))


@operator
def _deform_conv2d_backward(
    plan: Builder,
    x: Ref,
    offset: Ref,
    weight: Ref,
    mask: Ref | None,
    bias: Ref | None,
    grad: Ref,
    options: tuple[Any, ...],
) -> list[Ref | None]:
    *window, precision, needs, out_dtype = options
    check_precision(plan.name, precision)
    needs = checked_needs(plan.name, needs, DeformConvGradients._fields)
    geometry = resolve(plan.name, x, offset, weight, mask, bias, window)
    float_type(plan.name, x=x, grad=grad)
    if grad.shape != geometry.out_shape:
        raise ShapeError(f"{plan.name}: grad must have the result's shape {geometry.out_shape}, got {grad.shape}")
    of_weight = image_like(weight, weight.shape)._replace(dtype=result_type(plan.name, out_dtype, x.dtype))
    of_mask, of_bias = mask and image_like(x, mask.shape), bias and dense(bias.shape, bias.dtype)
    layouts = image_like(x, x.shape), image_like(x, offset.shape), of_weight, of_mask, of_bias
    # This takes no memory. It refuses a broadcast gradient that no result could match, whose plan would be endless.
    plan.empty_like(grad)
    results = [plan.empty(each) if each and need else None for each, need in zip(layouts, needs, strict=True)]
    *gradients, bias_grad = results
    if bias_grad and grad.size:
        emit_sum(plan, grad, bias_grad, POSITIONS)
    elif bias_grad:
        emit_fill(plan, bias_grad, 0)
    if x.size and grad.size:
        emit_backward(plan, DeformProblem.of(geometry, x, offset, weight, mask, grad), Gradients(*gradients))
    else:
        for gradient in filter(None, gradients):
            emit_fill(plan, gradient, 0)
    return results
