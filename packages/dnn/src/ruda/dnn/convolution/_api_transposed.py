"""The transposed convolution and its gradients."""

from typing import Any

from ruda.core import ConvTransposeOptions
from ruda.core.arguments import Padding, PerAxis
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn.convolution._operators import convolve, weight_backward, x_backward
from ruda.kernels import Tensor, TensorLike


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
    return convolve.named("conv_transpose_forward")(
        x, weight, bias, (None, options, strategy, precision), transposed=True
    )


def conv_transpose1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`conv_transpose2d` for `x` `[N, C, L]` and `weight` `[C, O / groups, K]`."""
    given = 1, stride, padding, output_padding, dilation, groups, strategy, precision
    return convolve.named("conv_transpose1d")(x, weight, bias, given, transposed=True)


def conv_transpose2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """Each input, times the kernel, is added to the result at `stride` times its position.

    `x` is `[N, C, H, W]`, `weight` is `[C, O / groups, KH, KW]` and `bias` is `[O]`. `padding` crops the result, and
    may be `((top, bottom), (left, right))`. `output_padding` lengthens it at the end of each axis, and
    must be below the stride or the dilation.

    >>> conv_transpose2d([[[[1.0, 2.0]]]], [[[[1.0, 10.0]]]], stride=2).numpy().ravel()
    array([ 1., 10.,  2., 20.], dtype=float32)
    """
    given = 2, stride, padding, output_padding, dilation, groups, strategy, precision
    return convolve.named("conv_transpose2d")(x, weight, bias, given, transposed=True)


def conv_transpose3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`conv_transpose2d` for `x` `[N, C, D, H, W]` and `weight` `[C, O / groups, KD, KH, KW]`."""
    given = 3, stride, padding, output_padding, dilation, groups, strategy, precision
    return convolve.named("conv_transpose3d")(x, weight, bias, given, transposed=True)


def conv_transpose1d_x_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_transpose1d` for `x` `[N, C, L]`, which gives only its shape, type and format."""
    given = 1, stride, padding, output_padding, dilation, groups, strategy, precision
    return x_backward.named("conv_transpose1d_x_backward")(x, weight, grad, given, transposed=True)


def conv_transpose2d_x_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_transpose2d` for `x` `[N, C, H, W]`, which gives only its shape, type and format."""
    given = 2, stride, padding, output_padding, dilation, groups, strategy, precision
    return x_backward.named("conv_transpose2d_x_backward")(x, weight, grad, given, transposed=True)


def conv_transpose3d_x_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_transpose3d` for `x` `[N, C, D, H, W]`, which gives only its shape, type and format."""
    given = 3, stride, padding, output_padding, dilation, groups, strategy, precision
    return x_backward.named("conv_transpose3d_x_backward")(x, weight, grad, given, transposed=True)


def conv_transpose1d_weight_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_transpose1d` for `weight`, which gives only its shape, type and format."""
    given = 1, stride, padding, output_padding, dilation, groups, strategy, precision
    return weight_backward.named("conv_transpose1d_weight_backward")(x, weight, grad, out_dtype, given, transposed=True)


def conv_transpose2d_weight_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_transpose2d` for `weight`, which gives only its shape, type and format."""
    given = 2, stride, padding, output_padding, dilation, groups, strategy, precision
    return weight_backward.named("conv_transpose2d_weight_backward")(x, weight, grad, out_dtype, given, transposed=True)


def conv_transpose3d_weight_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """The gradient of `conv_transpose3d` for `weight`, which gives only its shape, type and format."""
    given = 3, stride, padding, output_padding, dilation, groups, strategy, precision
    return weight_backward.named("conv_transpose3d_weight_backward")(x, weight, grad, out_dtype, given, transposed=True)
