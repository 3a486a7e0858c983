"""The gradients of a convolution, for any rank."""

import functools
from collections.abc import Sequence
from typing import Any

from ruda.core import ConvOptions, Metadata, ShapeError
from ruda.core.arguments import as_shape
from ruda.core.dtypes import DType
from ruda.core.metadata import dense, image_like
from ruda.dnn._gemm.method import Method, StrategyOption, method_of
from ruda.dnn._operands import PLANS, Plan, check_image, float_type, hashable, optional_dtype, result_type
from ruda.dnn.convolution._geometry import check_result_shape, geometry_of, output_shape, resolve_options
from ruda.dnn.convolution._problems import Correlation, WeightGradient, grouped, slides_of
from ruda.dnn.convolution._strategies import plan_correlation, plan_weight_gradient
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.sum import plan_sum
from ruda.kernels.tune._plans import cleared_by_tuning


def _in_format_of(image: Metadata, shape: tuple[int, ...], dtype: DType) -> Metadata:
    is_image = image.ndim > 2 and len(shape) > 2
    return image_like(image, shape)._replace(dtype=dtype) if is_image else dense(shape, dtype)


def conv_data_backward(
    grad: TensorLike,
    weight: TensorLike,
    x_shape: Sequence[int],
    options: ConvOptions,
    *,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_forward` for an `x` of shape `x_shape`. It has the memory format of `grad`."""
    operator = "conv_data_backward"
    method = method_of(operator, strategy, precision)
    geometry, (grad, weight) = geometry_of(operator, options), tensors(operator, grad=grad, weight=weight)
    x = _in_format_of(grad._layout, as_shape(x_shape, operator), grad.dtype)
    plan = _plan_data(grad._runtime, operator, None, x, weight._layout, grad._layout, geometry, method)
    return plan(grad, weight, None, None)


def x_backward(
    operator: str, rank: int, x: TensorLike, weight: TensorLike, grad: TensorLike, geometry: tuple[Any, ...],
    strategy: StrategyOption, precision: str,
) -> Tensor:  # fmt: skip
    method = method_of(operator, strategy, precision)
    x, weight, grad = tensors(operator, x=x, weight=weight, grad=grad)
    layouts = x._layout, weight._layout, grad._layout
    return _plan_data(x._runtime, operator, rank, *layouts, hashable(geometry), method)(grad, weight, None, None)


def _checked(
    operator: str, rank: int | None, x: Metadata, weight: Metadata, grad: Metadata, geometry: tuple[Any, ...]
) -> ConvOptions:  # fmt: skip
    if rank is not None:
        check_image(operator, x, rank)
    options = resolve_options(operator, weight.ndim - 2 if rank is None else rank, weight, None, *geometry)
    check_result_shape(operator, "grad", grad, output_shape(operator, x, weight.shape, options))
    return options


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_data(
    runtime: Runtime, operator: str, rank: int | None, x: Metadata, weight: Metadata, grad: Metadata,
    geometry: tuple[Any, ...], method: Method,
) -> Plan:  # fmt: skip
    """It is the transposed convolution of `grad`, into the size of `x`."""
    float_type(operator, grad=grad, weight=weight, x=x)
    options = _checked(operator, rank, x, weight, grad, geometry)
    filters, out = grouped(weight, options.groups, swapped=True), image_like(x, x.shape)
    problem = Correlation(grad, filters, None, None, out, slides_of(options), transposed=True)
    return plan_correlation(runtime, operator, problem, method)


def conv_weight_backward(
    x: TensorLike,
    grad: TensorLike,
    weight_shape: Sequence[int],
    options: ConvOptions,
    *,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_forward` for a `weight` of shape `weight_shape`.

    `x` and `grad` may differ in type. The result has the type of `grad` and the memory format of `x`.
    """
    operator = "conv_weight_backward"
    method = method_of(operator, strategy, precision)
    geometry, (x, grad) = geometry_of(operator, options), tensors(operator, x=x, grad=grad)
    weight = _in_format_of(x._layout, as_shape(weight_shape, operator), grad.dtype)
    rest = geometry, optional_dtype(operator, out_dtype), method
    return _plan_weight(x._runtime, operator, None, x._layout, weight, grad._layout, *rest)(x, grad)


def weight_backward(
    operator: str, rank: int, x: TensorLike, weight: TensorLike, grad: TensorLike, geometry: tuple[Any, ...],
    out_dtype: Any, strategy: StrategyOption, precision: str,
) -> Tensor:  # fmt: skip
    method = method_of(operator, strategy, precision)
    x, weight, grad = tensors(operator, x=x, weight=weight, grad=grad)
    rest = hashable(geometry), optional_dtype(operator, out_dtype), method
    return _plan_weight(x._runtime, operator, rank, x._layout, weight._layout, grad._layout, *rest)(x, grad)


def weight_gradient_layout(
    runtime: Runtime, operator: str, x: Metadata, weight: Metadata, grad: Metadata, out_dtype: DType | None
) -> Metadata:
    """Each operand may have a float type of its own."""
    for name, operand in (("x", x), ("grad", grad), ("weight", weight)):
        float_type(operator, **{name: operand})
    return _in_format_of(weight, weight.shape, result_type(runtime, operator, out_dtype, weight.dtype))


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_weight(
    runtime: Runtime, operator: str, rank: int | None, x: Metadata, weight: Metadata, grad: Metadata,
    geometry: tuple[Any, ...], out_dtype: DType | None, method: Method,
) -> Plan:  # fmt: skip
    out = weight_gradient_layout(runtime, operator, x, weight, grad, out_dtype)
    options = _checked(operator, rank, x, weight, grad, geometry)
    problem = WeightGradient(x, grad, grouped(out, options.groups), slides_of(options))
    return plan_weight_gradient(runtime, operator, problem, method)._replace(layout=out)


def conv_bias_backward(grad: TensorLike, *, out_dtype: Any = None) -> Tensor:
    """The sum of `grad`, `[N, C, ...]`, over every axis but the channels. It serves transposed convolutions too.

    >>> conv_bias_backward([[[1.0, 2.0], [3.0, 4.0]]]).numpy()
    array([3., 7.], dtype=float32)
    """
    (grad,) = tensors("conv_bias_backward", grad=grad)
    return _plan_bias(grad._runtime, grad._layout, optional_dtype("conv_bias_backward", out_dtype))(grad)


@functools.lru_cache(maxsize=PLANS)
def _plan_bias(runtime: Runtime, grad: Metadata, out_dtype: DType | None) -> Plan:
    operator = "conv_bias_backward"
    dtype = result_type(runtime, operator, out_dtype, float_type(operator, grad=grad))
    if grad.ndim < 2:
        raise ShapeError(f"{operator}: grad must have at least 2 axes, [N, C, ...], but its shape is {grad.shape}")
    out = dense(grad.shape[1:2], dtype)
    return Plan(runtime, out, plan_sum(runtime, grad, out, (0, *range(2, grad.ndim))))
