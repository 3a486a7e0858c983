"""The three operators behind every convolution and its gradients.

A transposed convolution is the data gradient of a convolution with the same weights. So its own gradients are that
convolution, and that convolution's weight gradient with `x` and `grad` exchanged.
"""

from collections.abc import Mapping
from typing import Any

from ruda.core import Metadata
from ruda.core.dtypes import DType
from ruda.core.metadata import channels_last_order, dense, image_like
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, followed_by, fused
from ruda.dnn._operands import float_type, result_type
from ruda.dnn._unbatched import batch_optional
from ruda.dnn.convolution import _traits
from ruda.dnn.convolution._geometry import Convolution, Given, check_result_shape
from ruda.dnn.convolution._plan import emit_correlation, emit_weight_gradient
from ruda.dnn.convolution._problems import Correlation, WeightGradient, grouped
from ruda.kernels import operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import FusedMap


def in_format_of(image: Metadata, shape: tuple[int, ...], dtype: DType) -> Metadata:
    """A layout that is channels-last if `image` is. Neither has been checked to have spatial axes."""
    is_image = image.ndim > 2 and len(shape) > 2
    return image_like(image, shape)._replace(dtype=dtype) if is_image else dense(shape, dtype)


def with_epilogue(
    problem: Correlation, bias: Ref | None, residual: Ref | None, first: AddThenActivate, epilogue: FusedMap | None
) -> Correlation:
    """`problem`, with `epilogue(first(sum, bias, residual))` as its result."""
    shape = problem.out.shape
    spread = bias and bias._replace(shape=shape, strides=(0, *bias.strides, *[0] * len(problem.slides)))
    operands = *(x for x in (spread, residual) if x is not None), *(epilogue.operands if epilogue else ())
    return problem._replace(operands=operands, formula=followed_by(first, epilogue))


def empty_result(
    plan: Builder, like: Metadata, shape: tuple[int, ...], epilogue: FusedMap | None, channels_last: bool
) -> Ref:
    """An image in the type and the format of `like`, unless a graph asks for others."""
    layout = dense(shape, like.dtype, channels_last_order(len(shape))) if channels_last else image_like(like, shape)
    return plan.empty(layout._replace(dtype=epilogue.dtype) if epilogue else layout)


def _rank(arguments: Mapping[str, Any]) -> int:
    return int(arguments["given"][0] or arguments["weight"].ndim - 2)


@operator(traits=_traits.FORWARD)
@batch_optional(_rank)
def convolve(
    plan: Builder,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    given: Given,
    residual: Ref | None = None,
    activation: Activation = None,
    transposed: bool = False,
    epilogue: FusedMap | None = None,
    channels_last: bool = False,
) -> Ref:
    dtype = float_type(plan.name, x=x, weight=weight, bias=bias, residual=residual)
    groups, slides, shape, method = Convolution.of(plan.name, given, x, weight, bias, transposed)
    check_result_shape(plan.name, "residual", residual, shape)
    filters, formula = grouped(weight, groups, swapped=transposed), fused(plan.name, activation, dtype)
    problem = Correlation(
        x, filters, empty_result(plan, x, shape, epilogue, channels_last), slides, transposed=transposed
    )
    emit_correlation(plan, with_epilogue(problem, bias, residual, formula, epilogue), method)
    return problem.out


@operator(traits=_traits.X_BACKWARD)
@batch_optional(_rank)
def x_backward(
    plan: Builder,
    x: Ref,
    weight: Ref,
    grad: Ref,
    given: Given,
    transposed: bool = False,
    epilogue: FusedMap | None = None,
    channels_last: bool = False,
) -> Ref:
    """`x` is not read."""
    float_type(plan.name, grad=grad, weight=weight, x=x)
    groups, slides, shape, method = Convolution.of(plan.name, given, x, weight, None, transposed)
    check_result_shape(plan.name, "grad", grad, shape)
    filters, out = (
        grouped(weight, groups, swapped=not transposed),
        empty_result(plan, x, x.shape, epilogue, channels_last),
    )
    problem = Correlation(grad, filters, out, slides, transposed=not transposed)
    emit_correlation(plan, with_epilogue(problem, None, None, AddThenActivate(), epilogue), method)
    return out


@operator(traits=_traits.WEIGHT_BACKWARD)
@batch_optional(_rank, gives_images=False)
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
