"""The gradients of the 1-D, 2-D and 3-D convolutions. `grad` has the shape of the convolution's result."""

from typing import Any

from ruda.core.arguments import Padding, PerAxis
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn.convolution._backward import weight_backward, x_backward
from ruda.kernels import Tensor, TensorLike


def conv1d_x_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding | str = 0,
    dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None, precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv1d` for `x` `[N, C, L]`, which gives only its shape, type and format."""
    geometry = stride, padding, dilation, groups
    return x_backward("conv1d_x_backward", 1, x, weight, grad, geometry, strategy, precision)


def conv2d_x_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding | str = 0,
    dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None, precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv2d` for `x` `[N, C, H, W]`, which gives only its shape, type and format."""
    geometry = stride, padding, dilation, groups
    return x_backward("conv2d_x_backward", 2, x, weight, grad, geometry, strategy, precision)


def conv3d_x_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding | str = 0,
    dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None, precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv3d` for `x` `[N, C, D, H, W]`, which gives only its shape, type and format."""
    geometry = stride, padding, dilation, groups
    return x_backward("conv3d_x_backward", 3, x, weight, grad, geometry, strategy, precision)


def conv1d_weight_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding | str = 0,
    dilation: PerAxis = 1, groups: int = 1, out_dtype: Any = None, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv1d` for `weight`, which gives only its shape, type and format."""
    geometry = stride, padding, dilation, groups
    return weight_backward("conv1d_weight_backward", 1, x, weight, grad, geometry, out_dtype, strategy, precision)


def conv2d_weight_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding | str = 0,
    dilation: PerAxis = 1, groups: int = 1, out_dtype: Any = None, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv2d` for `weight`, which gives only its shape, type and format."""
    geometry = stride, padding, dilation, groups
    return weight_backward("conv2d_weight_backward", 2, x, weight, grad, geometry, out_dtype, strategy, precision)


def conv3d_weight_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding | str = 0,
    dilation: PerAxis = 1, groups: int = 1, out_dtype: Any = None, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv3d` for `weight`, which gives only its shape, type and format."""
    geometry = stride, padding, dilation, groups
    return weight_backward("conv3d_weight_backward", 3, x, weight, grad, geometry, out_dtype, strategy, precision)
