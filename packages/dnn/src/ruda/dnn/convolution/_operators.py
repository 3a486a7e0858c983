"""The three operators behind every convolution and its gradients.

A transposed convolution is the data gradient of a convolution with the same weights. So its own gradients are that
convolution, and that convolution's weight gradient with `x` and `grad` exchanged.
"""

from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.metadata import dense, image_like
from ruda.dnn._gemm.fusion import Activation, fused
from ruda.dnn._operands import float_type, result_type
from ruda.dnn.convolution._geometry import Convolution, Given, check_result_shape
from ruda.dnn.convolution._plan import emit_correlation, emit_weight_gradient
from ruda.dnn.convolution._problems import Correlation, WeightGradient, grouped
from ruda.kernels import operator
from ruda.kernels.plan import Builder, Ref


def in_format_of(image: Metadata, shape: tuple[int, ...], dtype: DType) -> Metadata:
    """A layout that is channels-last if `image` is. Neither has been checked to have spatial axes."""
    is_image = image.ndim > 2 and len(shape) > 2
    return image_like(image, shape)._replace(dtype=dtype) if is_image else dense(shape, dtype)


@operator
def convolve(
    plan: Builder,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    given: Given,
    residual: Ref | None = None,
    activation: Activation = None,
    transposed: bool = False,
) -> Ref:
    dtype = float_type(plan.name, x=x, weight=weight, bias=bias, residual=residual)
    groups, slides, shape, method = Convolution.of(plan.name, given, x, weight, bias, transposed)
    check_result_shape(plan.name, "residual", residual, shape)
    filters, formula = grouped(weight, groups, swapped=transposed), fused(plan.name, activation, dtype)
    out = plan.empty(image_like(x, shape))
    emit_correlation(plan, Correlation(x, filters, bias, residual, out, slides, formula, transposed), method)
    return out


@operator
def x_backward(plan: Builder, x: Ref, weight: Ref, grad: Ref, given: Given, transposed: bool = False) -> Ref:
    """`x` is not read."""
    float_type(plan.name, grad=grad, weight=weight, x=x)
    groups, slides, shape, method = Convolution.of(plan.name, given, x, weight, None, transposed)
    check_result_shape(plan.name, "grad", grad, shape)
    filters, out = grouped(weight, groups, swapped=not transposed), plan.empty(image_like(x, x.shape))
    emit_correlation(plan, Correlation(grad, filters, None, None, out, slides, transposed=not transposed), method)
    return out


@operator
def weight_backward(
    plan: Builder, x: Ref, weight: Ref, grad: Ref, out_dtype: Any, given: Given, transposed: bool = False
) -> Ref:
    """`weight` is not read. Each operand may have a float type of its own."""
    for name, operand in (("x", x), ("grad", grad), ("weight", weight)):
        float_type(plan.name, **{name: operand})
    dtype = result_type(plan.name, out_dtype, weight.dtype)
    groups, slides, shape, method = Convolution.of(plan.name, given, x, weight, None, transposed)
    check_result_shape(plan.name, "grad", grad, shape)
    out, images = plan.empty(in_format_of(weight, weight.shape, dtype)), (grad, x) if transposed else (x, grad)
    emit_weight_gradient(plan, WeightGradient(*images, grouped(out, groups), slides), method)
    return out
