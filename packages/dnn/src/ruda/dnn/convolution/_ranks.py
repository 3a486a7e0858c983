"""The 1-D, 2-D and 3-D convolutions."""

from ruda.core.arguments import Padding, PerAxis
from ruda.dnn._gemm.fusion import Activation
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn.convolution._forward import convolve
from ruda.kernels import Tensor, TensorLike


def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: Activation = None,
    residual: TensorLike | None = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`conv2d` for `x` `[N, C, L]` and `weight` `[O, C / groups, K]`."""
    geometry = stride, padding, dilation, groups
    return convolve("conv1d", 1, x, weight, bias, geometry, activation, residual, strategy, precision)


def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: Activation = None,
    residual: TensorLike | None = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`activation(conv(x, weight) + bias + residual)`, with the last three fused.

    `x` is `[N, C, H, W]`, `weight` is `[O, C / groups, KH, KW]`, `bias` is `[O]`, and `residual` has the
    result's shape. `padding` may also be "same", "valid" or `((top, bottom), (left, right))`. The result is
    channels-last if `x` is.

    >>> conv2d([[[[1.0, 2.0], [3.0, 4.0]]]], [[[[1.0, -1.0]]]], activation=lambda v: v * v).numpy().ravel()
    array([1., 1.], dtype=float32)
    """
    geometry = stride, padding, dilation, groups
    return convolve("conv2d", 2, x, weight, bias, geometry, activation, residual, strategy, precision)


def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: Activation = None,
    residual: TensorLike | None = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`conv2d` for `x` `[N, C, D, H, W]` and `weight` `[O, C / groups, KD, KH, KW]`."""
    geometry = stride, padding, dilation, groups
    return convolve("conv3d", 3, x, weight, bias, geometry, activation, residual, strategy, precision)
