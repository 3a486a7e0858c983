"""The forward convolution, for 1, 2, 3 or any number of spatial axes."""

from ruda.core import ConvOptions
from ruda.core.arguments import Padding, PerAxis
from ruda.dnn._gemm.fusion import Activation
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn.convolution._operators import convolve
from ruda.kernels import Tensor, TensorLike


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
    return convolve.named("conv_forward")(x, weight, bias, (None, options, strategy, precision), residual, activation)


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
    given = 1, stride, padding, dilation, groups, strategy, precision
    return convolve.named("conv1d")(x, weight, bias, given, residual, activation)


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
    channels-last if `x` is. As in all convolutions and pooling, `N` may be left out of the images.

    "same" needs stride 1. A `strategy` that is named either runs, or raises `ConvSetupError` with the reason:

    - "implicit_gemm" takes everything, and is the usual choice.
    - "direct" takes everything. It is chosen for depthwise layers and small groups, and on a CPU for most NCHW
      layers and weight gradients.
    - "winograd" takes stride 1 and a kernel that ends in 3×3, 1×3 or 3×1, or is 3 in 1-D; weight gradients only on a
      CPU, for 3×3 in 2-D, with groups at least two vectors wide. It is chosen where it should gain 10%. Outputs that it
      cannot vouch for are computed directly, so for pruned filters "implicit_gemm" is faster.
    - "col2im" takes transposed convolutions and data gradients, and is chosen for few output channels.
    - A `Strategy` takes one group, in half precision or TF32, on an NVIDIA GPU.

    The last three refuse a problem whose smallest piece would not fit the bound on scratch memory. In float32 each
    output is within 1e-4 of its own window's `sum(abs(x * weight))`. The usual error is 3e-7 of the result, or 1e-6
    with Winograd, which rounds even small integers. Whether padding times a weight that is not finite counts as NaN
    depends on the strategy.

    >>> conv2d([[[[1.0, 2.0], [3.0, 4.0]]]], [[[[1.0, -1.0]]]], activation=lambda v: v * v).numpy().ravel()
    array([1., 1.], dtype=float32)
    """
    given = 2, stride, padding, dilation, groups, strategy, precision
    return convolve.named("conv2d")(x, weight, bias, given, residual, activation)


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
    given = 3, stride, padding, dilation, groups, strategy, precision
    return convolve.named("conv3d")(x, weight, bias, given, residual, activation)
