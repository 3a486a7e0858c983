"""The transposed convolution and its gradients, for any rank.

It is the data gradient of a convolution with the same weights, so its own gradients are that convolution, and that
convolution's weight gradient with `x` and `grad` exchanged.
"""

import functools
from typing import Any

from ruda.core import ConvTransposeOptions, Metadata, OptionError
from ruda.core.dtypes import DType
from ruda.core.metadata import image_like
from ruda.dnn._gemm.method import Method, StrategyOption, method_of
from ruda.dnn._operands import PLANS, Plan, check_image, float_type, hashable, layout_of, optional_dtype
from ruda.dnn.convolution._backward import weight_gradient_layout
from ruda.dnn.convolution._geometry import check_result_shape, resolve_transposed_options, transposed_output_shape
from ruda.dnn.convolution._problems import Correlation, WeightGradient, grouped, slides_of
from ruda.dnn.convolution._strategies import plan_correlation, plan_weight_gradient
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.tune._plans import cleared_by_tuning


def conv_transpose_forward(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    options: ConvTransposeOptions,
    *,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The transposed convolution over as many spatial axes as `weight` has.

    `x` is `[N, C, *size]`, `weight` is `[C, O / groups, *kernel]` and `bias` is `[O]`.
    """
    operator = "conv_transpose_forward"
    if not isinstance(options, ConvTransposeOptions):
        raise OptionError(f"{operator}: options must be a ruda.core.ConvTransposeOptions, got {options!r}")
    geometry = options.stride, options.padding, options.output_padding, options.dilation, options.groups
    return convolve(operator, None, x, weight, bias, geometry, strategy, precision)


def _checked(
    operator: str, rank: int | None, x: Metadata, weight: Metadata, bias: Metadata | None, grad: Metadata | None,
    geometry: tuple[Any, ...],
) -> tuple[ConvTransposeOptions, tuple[int, ...]]:  # fmt: skip
    """The options, and the shape of the result."""
    if rank is not None:
        check_image(operator, x, rank)
    options = resolve_transposed_options(operator, weight.ndim - 2 if rank is None else rank, weight, bias, geometry)
    shape = transposed_output_shape(operator, x, weight.shape, options)
    check_result_shape(operator, "grad", grad, shape)
    return options, shape


def convolve(
    operator: str, rank: int | None, x: TensorLike, weight: TensorLike, bias: TensorLike | None,
    geometry: tuple[Any, ...], strategy: StrategyOption, precision: str,
) -> Tensor:  # fmt: skip
    """`geometry` is the stride, padding, output padding, dilation and groups, as the caller wrote them."""
    method = method_of(operator, strategy, precision)
    x, weight, bias = tensors(operator, x=x, weight=weight, bias=bias)
    layouts = x._layout, weight._layout, layout_of(bias)
    return _plan(x._runtime, operator, rank, *layouts, hashable(geometry), method)(x, weight, bias, None)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, rank: int | None, x: Metadata, weight: Metadata, bias: Metadata | None,
    geometry: tuple[Any, ...], method: Method,
) -> Plan:  # fmt: skip
    float_type(operator, x=x, weight=weight, bias=bias)
    options, shape = _checked(operator, rank, x, weight, bias, None, geometry)
    filters = grouped(weight, options.groups, swapped=True)
    problem = Correlation(x, filters, bias, None, image_like(x, shape), slides_of(options), transposed=True)
    return plan_correlation(runtime, operator, problem, method)


def x_backward(
    operator: str, rank: int, x: TensorLike, weight: TensorLike, grad: TensorLike, geometry: tuple[Any, ...],
    strategy: StrategyOption, precision: str,
) -> Tensor:  # fmt: skip
    method = method_of(operator, strategy, precision)
    x, weight, grad = tensors(operator, x=x, weight=weight, grad=grad)
    problem = x._layout, weight._layout, grad._layout, hashable(geometry), method
    return _plan_data(x._runtime, operator, rank, *problem)(grad, weight, None, None)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_data(
    runtime: Runtime, operator: str, rank: int, x: Metadata, weight: Metadata, grad: Metadata,
    geometry: tuple[Any, ...], method: Method,
) -> Plan:  # fmt: skip
    float_type(operator, grad=grad, weight=weight, x=x)
    options, _ = _checked(operator, rank, x, weight, None, grad, geometry)
    problem = Correlation(grad, grouped(weight, options.groups), None, None, image_like(x, x.shape), slides_of(options))
    return plan_correlation(runtime, operator, problem, method)


def weight_backward(
    operator: str, rank: int, x: TensorLike, weight: TensorLike, grad: TensorLike, geometry: tuple[Any, ...],
    out_dtype: Any, strategy: StrategyOption, precision: str,
) -> Tensor:  # fmt: skip
    method = method_of(operator, strategy, precision)
    x, weight, grad = tensors(operator, x=x, weight=weight, grad=grad)
    options = hashable(geometry), optional_dtype(operator, out_dtype), method
    return _plan_weight(x._runtime, operator, rank, x._layout, weight._layout, grad._layout, *options)(grad, x)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_weight(
    runtime: Runtime, operator: str, rank: int, x: Metadata, weight: Metadata, grad: Metadata,
    geometry: tuple[Any, ...], out_dtype: DType | None, method: Method,
) -> Plan:  # fmt: skip
    out = weight_gradient_layout(runtime, operator, x, weight, grad, out_dtype)
    options, _ = _checked(operator, rank, x, weight, None, grad, geometry)
    problem = WeightGradient(grad, x, grouped(out, options.groups), slides_of(options))
    return plan_weight_gradient(runtime, operator, problem, method)._replace(layout=out)
