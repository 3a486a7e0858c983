"""The forward convolution, for 1, 2, 3 or any number of spatial axes."""

from ruda.core import ConvOptions
from ruda.core.arguments import Padding, PerAxis
from ruda.core.metadata import image_like
from ruda.dnn._gemm.fusion import Activation, fused
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn._operands import float_type
from ruda.dnn.convolution._geometry import Given, Request, check_result_shape
from ruda.dnn.convolution._plan import emit_correlation
from ruda.dnn.convolution._problems import Correlation, grouped, slides_of
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref


@operator
def _convolve(
    plan: Builder, x: Ref, weight: Ref, bias: Ref | None, residual: Ref | None, activation: Activation, given: Given
) -> Ref:
    request, formula = Request.of(plan.name, given), fused(plan.name, activation, x.dtype)
    float_type(plan.name, x=x, weight=weight, bias=bias, residual=residual)
    options, shape = request.resolve(x, weight, bias)
    check_result_shape(plan.name, "residual", residual, shape)
    filters, out = grouped(weight, options.groups), plan.empty(image_like(x, shape))
    emit_correlation(plan, Correlation(x, filters, bias, residual, out, slides_of(options), formula), request.method)
    return out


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
    given = None, options, strategy, precision
    return _convolve.named("conv_forward")(x, weight, bias, residual, activation, given)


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
    return _convolve.named("conv1d")(x, weight, bias, residual, activation, given)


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
    given = 2, stride, padding, dilation, groups, strategy, precision
    return _convolve.named("conv2d")(x, weight, bias, residual, activation, given)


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
    return _convolve.named("conv3d")(x, weight, bias, residual, activation, given)
