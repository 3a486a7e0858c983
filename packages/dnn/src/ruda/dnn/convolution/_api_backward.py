"""The gradients of a convolution. `grad` has the shape of the convolution's result."""

from collections.abc import Sequence
from typing import Any

from ruda.core import ConvOptions, ShapeError
from ruda.core.arguments import Padding, PerAxis, as_shape
from ruda.core.metadata import dense
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn._operands import float_type, result_type
from ruda.dnn.convolution._geometry import Given
from ruda.dnn.convolution._operators import in_format_of, weight_backward, x_backward
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_sum
from ruda.kernels.skeletons.map import FusedMap


@operator
def _conv_data_backward(
    plan: Builder, grad: Ref, weight: Ref, x_shape: Sequence[int], given: Given, epilogue: FusedMap | None = None
) -> Ref:
    x = Ref.new(in_format_of(grad, as_shape(x_shape, plan.name), grad.dtype))
    out: Ref = x_backward.emit(plan, x, weight, grad, given, epilogue=epilogue)
    return out


@operator
def _conv_weight_backward(plan: Builder, x: Ref, grad: Ref, shape: Sequence[int], out_dtype: Any, given: Given) -> Ref:
    weight = Ref.new(in_format_of(x, as_shape(shape, plan.name), grad.dtype))
    out: Ref = weight_backward.emit(plan, x, weight, grad, out_dtype, given)
    return out


@operator
def _conv_bias_backward(plan: Builder, grad: Ref, out_dtype: Any) -> Ref:
    dtype = result_type(plan.name, out_dtype, float_type(plan.name, grad=grad))
    if grad.ndim < 2:
        raise ShapeError(f"{plan.name}: grad must have at least 2 axes, [N, C, ...], but its shape is {grad.shape}")
    out = plan.empty(dense(grad.shape[1:2], dtype))
    emit_sum(plan, grad, out, (0, *range(2, grad.ndim)))
    return out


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
    return _conv_data_backward(grad, weight, x_shape, (None, options, strategy, precision))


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
    return _conv_weight_backward(x, grad, weight_shape, out_dtype, (None, options, strategy, precision))


def conv_bias_backward(grad: TensorLike, *, out_dtype: Any = None) -> Tensor:
    """The sum of `grad`, `[N, C, ...]`, over every axis but the channels. It serves transposed convolutions too.

    It cannot tell that the batch axis was left out, so pass `grad[None]` then.

    >>> conv_bias_backward([[[1.0, 2.0], [3.0, 4.0]]]).numpy()
    array([3., 7.], dtype=float32)
    """
    return _conv_bias_backward(grad, out_dtype)


def conv1d_x_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv1d` for `x` `[N, C, L]`, which gives only its shape, type and format."""
    given = 1, stride, padding, dilation, groups, strategy, precision
    return x_backward.named("conv1d_x_backward")(x, weight, grad, given)


def conv2d_x_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv2d` for `x` `[N, C, H, W]`, which gives only its shape, type and format."""
    given = 2, stride, padding, dilation, groups, strategy, precision
    return x_backward.named("conv2d_x_backward")(x, weight, grad, given)


def conv3d_x_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv3d` for `x` `[N, C, D, H, W]`, which gives only its shape, type and format."""
    given = 3, stride, padding, dilation, groups, strategy, precision
    return x_backward.named("conv3d_x_backward")(x, weight, grad, given)


def conv1d_weight_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv1d` for `weight`, which gives only its shape, type and format."""
    given = 1, stride, padding, dilation, groups, strategy, precision
    return weight_backward.named("conv1d_weight_backward")(x, weight, grad, out_dtype, given)


def conv2d_weight_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv2d` for `weight`, which gives only its shape, type and format.

    `grad` is that of the result before any activation. Each operand may have its own float type. The sums are in
    float32, or in float64 if `x` or `grad` is, and `out_dtype` is the type that they are stored in.
    """
    given = 2, stride, padding, dilation, groups, strategy, precision
    return weight_backward.named("conv2d_weight_backward")(x, weight, grad, out_dtype, given)


def conv3d_weight_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv3d` for `weight`, which gives only its shape, type and format."""
    given = 3, stride, padding, dilation, groups, strategy, precision
    return weight_backward.named("conv3d_weight_backward")(x, weight, grad, out_dtype, given)
