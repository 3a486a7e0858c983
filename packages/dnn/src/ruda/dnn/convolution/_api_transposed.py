"""The transposed convolution and its gradients.

It is the data gradient of a convolution with the same weights, so its own gradients are that convolution, and that
convolution's weight gradient with `x` and `grad` exchanged.
"""

from typing import Any

from ruda.core import ConvTransposeOptions
from ruda.core.arguments import Padding, PerAxis
from ruda.core.metadata import image_like
from ruda.dnn._gemm.method import StrategyOption
from ruda.dnn._operands import float_type
from ruda.dnn.convolution._api_backward import weight_gradient_layout
from ruda.dnn.convolution._geometry import Given, Request, check_result_shape
from ruda.dnn.convolution._plan import emit_correlation, emit_weight_gradient
from ruda.dnn.convolution._problems import Correlation, WeightGradient, grouped, slides_of
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref


@operator
def _convolve(plan: Builder, x: Ref, weight: Ref, bias: Ref | None, given: Given) -> Ref:
    request = Request.of(plan.name, given, ConvTransposeOptions)
    float_type(plan.name, x=x, weight=weight, bias=bias)
    options, shape = request.resolve_transposed(x, weight, bias)
    filters, out = grouped(weight, options.groups, swapped=True), plan.empty(image_like(x, shape))
    problem = Correlation(x, filters, bias, None, out, slides_of(options), transposed=True)
    emit_correlation(plan, problem, request.method)
    return out


@operator
def _x_backward(plan: Builder, x: Ref, weight: Ref, grad: Ref, given: Given) -> Ref:
    request = Request.of(plan.name, given, ConvTransposeOptions)
    float_type(plan.name, grad=grad, weight=weight, x=x)
    options, shape = request.resolve_transposed(x, weight, None)
    check_result_shape(plan.name, "grad", grad, shape)
    filters, out = grouped(weight, options.groups), plan.empty(image_like(x, x.shape))
    emit_correlation(plan, Correlation(grad, filters, None, None, out, slides_of(options)), request.method)
    return out


@operator
def _weight_backward(plan: Builder, x: Ref, weight: Ref, grad: Ref, out_dtype: Any, given: Given) -> Ref:
    request = Request.of(plan.name, given, ConvTransposeOptions)
    layout = weight_gradient_layout(plan.name, x, weight, grad, out_dtype)
    options, shape = request.resolve_transposed(x, weight, None)
    check_result_shape(plan.name, "grad", grad, shape)
    out = plan.empty(layout)
    problem = WeightGradient(grad, x, grouped(out, options.groups), slides_of(options))
    emit_weight_gradient(plan, problem, request.method)
    return out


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
    return _convolve.named("conv_transpose_forward")(x, weight, bias, (None, options, strategy, precision))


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
    return _convolve.named("conv_transpose1d")(x, weight, bias, given)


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
    may be `((top, bottom), (left, right))`. `output_padding` lengthens it at the end of each axis.

    >>> conv_transpose2d([[[[1.0, 2.0]]]], [[[[1.0, 10.0]]]], stride=2).numpy().ravel()
    array([ 1., 10.,  2., 20.], dtype=float32)
    """
    given = 2, stride, padding, output_padding, dilation, groups, strategy, precision
    return _convolve.named("conv_transpose2d")(x, weight, bias, given)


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
    return _convolve.named("conv_transpose3d")(x, weight, bias, given)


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
    return _x_backward.named("conv_transpose1d_x_backward")(x, weight, grad, given)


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
    return _x_backward.named("conv_transpose2d_x_backward")(x, weight, grad, given)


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
    return _x_backward.named("conv_transpose3d_x_backward")(x, weight, grad, given)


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
    return _weight_backward.named("conv_transpose1d_weight_backward")(x, weight, grad, out_dtype, given)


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
    return _weight_backward.named("conv_transpose2d_weight_backward")(x, weight, grad, out_dtype, given)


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
    return _weight_backward.named("conv_transpose3d_weight_backward")(x, weight, grad, out_dtype, given)
