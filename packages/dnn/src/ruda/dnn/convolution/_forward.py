"""The forward convolution, for any rank."""

import functools
from typing import Any

from ruda.core import ConvOptions, Metadata
from ruda.core.metadata import image_like
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, fused
from ruda.dnn._gemm.method import Method, StrategyOption, method_of
from ruda.dnn._operands import PLANS, Plan, check_image, float_type, hashable, layout_of
from ruda.dnn.convolution._geometry import check_result_shape, geometry_of, output_shape, resolve_options
from ruda.dnn.convolution._problems import Correlation, grouped, slides_of
from ruda.dnn.convolution._strategies import plan_correlation
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.tune._plans import cleared_by_tuning


def conv_forward(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    options: ConvOptions,
    *,
    activation: Activation = None,
    residual: TensorLike | None = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`activation(conv(x, weight) + bias + residual)` over as many spatial axes as `weight` has.

    `x` is `[N, C, *size]`, `weight` is `[O, C / groups, *kernel]` and `bias` is `[O]`.
    """
    geometry = geometry_of("conv_forward", options)
    return convolve("conv_forward", None, x, weight, bias, geometry, activation, residual, strategy, precision)


def convolve(
    operator: str, rank: int | None, x: TensorLike, weight: TensorLike, bias: TensorLike | None,
    geometry: tuple[Any, ...], activation: Activation, residual: TensorLike | None, strategy: StrategyOption,
    precision: str,
) -> Tensor:  # fmt: skip
    """`geometry` is the stride, padding, dilation and groups, as the caller wrote them."""
    method = method_of(operator, strategy, precision)
    x, weight, bias, residual = tensors(operator, x=x, weight=weight, bias=bias, residual=residual)
    plan = _plan(
        x._runtime, operator, rank, x._layout, weight._layout, layout_of(bias), layout_of(residual),
        hashable(geometry), fused(operator, activation, x.dtype), method,
    )  # fmt: skip
    return plan(x, weight, bias, residual)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, rank: int | None, x: Metadata, weight: Metadata, bias: Metadata | None,
    residual: Metadata | None, geometry: tuple[Any, ...], formula: AddThenActivate, method: Method,
) -> Plan:  # fmt: skip
    float_type(operator, x=x, weight=weight, bias=bias, residual=residual)
    if rank is not None:
        check_image(operator, x, rank)
    options = resolve_options(operator, weight.ndim - 2 if rank is None else rank, weight, bias, *geometry)
    return plan_correlation(runtime, operator, forward(operator, x, weight, bias, residual, options, formula), method)


def forward(
    operator: str, x: Metadata, weight: Metadata, bias: Metadata | None, residual: Metadata | None,
    options: ConvOptions, formula: AddThenActivate,
) -> Correlation:  # fmt: skip
    out = image_like(x, output_shape(operator, x, weight.shape, options))
    check_result_shape(operator, "residual", residual, out.shape)
    return Correlation(x, grouped(weight, options.groups), bias, residual, out, slides_of(options), formula)
