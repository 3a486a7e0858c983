"""The 1-D, 2-D and 3-D transposed convolutions, and their gradients."""

from typing import Any

from ruda.core.arguments import Padding, PerAxis
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn.convolution._transposed import convolve, weight_backward, x_backward
from ruda.kernels import Tensor, TensorLike


def conv_transpose1d(
    x: TensorLike, weight: TensorLike, bias: TensorLike | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """`conv_transpose2d` for `x` `[N, C, L]` and `weight` `[C, O / groups, K]`."""
    geometry = stride, padding, output_padding, dilation, groups
    return convolve("conv_transpose1d", 1, x, weight, bias, geometry, strategy, precision)


def conv_transpose2d(
    x: TensorLike, weight: TensorLike, bias: TensorLike | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """Each input, times the kernel, is added to the result at `stride` times its position.

    `x` is `[N, C, H, W]`, `weight` is `[C, O / groups, KH, KW]` and `bias` is `[O]`. `padding` crops the result, and
    may be `((top, bottom), (left, right))`. `output_padding` lengthens it at the end of each axis.

    >>> conv_transpose2d([[[[1.0, 2.0]]]], [[[[1.0, 10.0]]]], stride=2).numpy().ravel()
    array([ 1., 10.,  2., 20.], dtype=float32)
    """
    geometry = stride, padding, output_padding, dilation, groups
    return convolve("conv_transpose2d", 2, x, weight, bias, geometry, strategy, precision)


def conv_transpose3d(
    x: TensorLike, weight: TensorLike, bias: TensorLike | None = None, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """`conv_transpose2d` for `x` `[N, C, D, H, W]` and `weight` `[C, O / groups, KD, KH, KW]`."""
    geometry = stride, padding, output_padding, dilation, groups
    return convolve("conv_transpose3d", 3, x, weight, bias, geometry, strategy, precision)


def conv_transpose1d_x_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv_transpose1d` for `x` `[N, C, L]`, which gives only its shape, type and format."""
    geometry = stride, padding, output_padding, dilation, groups
    return x_backward("conv_transpose1d_x_backward", 1, x, weight, grad, geometry, strategy, precision)


def conv_transpose2d_x_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv_transpose2d` for `x` `[N, C, H, W]`, which gives only its shape, type and format."""
    geometry = stride, padding, output_padding, dilation, groups
    return x_backward("conv_transpose2d_x_backward", 2, x, weight, grad, geometry, strategy, precision)


def conv_transpose3d_x_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv_transpose3d` for `x` `[N, C, D, H, W]`, which gives only its shape, type and format."""
    geometry = stride, padding, output_padding, dilation, groups
    return x_backward("conv_transpose3d_x_backward", 3, x, weight, grad, geometry, strategy, precision)


def conv_transpose1d_weight_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, out_dtype: Any = None,
    strategy: StrategyOption = None, precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv_transpose1d` for `weight`, which gives only its shape, type and format."""
    geometry = stride, padding, output_padding, dilation, groups
    return weight_backward(
        "conv_transpose1d_weight_backward", 1, x, weight, grad, geometry, out_dtype, strategy, precision
    )


def conv_transpose2d_weight_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, out_dtype: Any = None,
    strategy: StrategyOption = None, precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv_transpose2d` for `weight`, which gives only its shape, type and format."""
    geometry = stride, padding, output_padding, dilation, groups
    return weight_backward(
        "conv_transpose2d_weight_backward", 2, x, weight, grad, geometry, out_dtype, strategy, precision
    )


def conv_transpose3d_weight_backward(
    x: TensorLike, weight: TensorLike, grad: TensorLike, *, stride: PerAxis = 1, padding: Padding = 0,
    output_padding: PerAxis = 0, dilation: PerAxis = 1, groups: int = 1, out_dtype: Any = None,
    strategy: StrategyOption = None, precision: str = "strict",
) -> Tensor:  # fmt: skip
    """The gradient of `conv_transpose3d` for `weight`, which gives only its shape, type and format."""
    geometry = stride, padding, output_padding, dilation, groups
    return weight_backward(
        "conv_transpose3d_weight_backward", 3, x, weight, grad, geometry, out_dtype, strategy, precision
    )
