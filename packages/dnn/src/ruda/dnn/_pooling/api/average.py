"""Average pooling."""

from typing import Any

from ruda.core import OptionError
from ruda.core.arguments import PerAxis
from ruda.dnn._operands import as_flag, check_image_grad, resized_like
from ruda.dnn._pooling.api.checks import WindowOptions, slides
from ruda.dnn._pooling.folds import Sum
from ruda.dnn._pooling.plan import emit_adaptive_mean, mean_axes
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.window import emit_separable


def avg_pool1d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for `[N, C, L]`."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _pool.named("avg_pool1d")(x, None, 1, window, count_include_pad, divisor_override)


def avg_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `[N, C, H, W]`, in which padding is zero.

    Without `count_include_pad`, a mean is of the elements of `x` alone. What a window hangs over the padding in
    `ceil_mode` never counts. `divisor_override` divides each sum instead.

    >>> avg_pool2d([[[[1.0, 2.0], [6.0, 3.0]]]], 2).item()
    3.0
    """
    window = kernel_size, stride, padding, 1, ceil_mode
    return _pool.named("avg_pool2d")(x, None, 2, window, count_include_pad, divisor_override)


def avg_pool3d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for `[N, C, D, H, W]`."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _pool.named("avg_pool3d")(x, None, 3, window, count_include_pad, divisor_override)


def avg_pool1d_backward(
    x: TensorLike,
    grad: TensorLike,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d_backward` for `[N, C, L]`."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _pool.named("avg_pool1d_backward")(x, grad, 1, window, count_include_pad, divisor_override)


def avg_pool2d_backward(
    x: TensorLike,
    grad: TensorLike,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The gradient of `x`, `[N, C, H, W]`, from that of the result. `x` gives only its shape, type and format."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _pool.named("avg_pool2d_backward")(x, grad, 2, window, count_include_pad, divisor_override)


def avg_pool3d_backward(
    x: TensorLike,
    grad: TensorLike,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d_backward` for `[N, C, D, H, W]`."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _pool.named("avg_pool3d_backward")(x, grad, 3, window, count_include_pad, divisor_override)


@operator
def _pool(
    plan: Builder, x: Ref, grad: Ref | None, rank: int, window: WindowOptions, count_include_pad: bool, divisor: Any
) -> Ref:
    """The means or, given their gradient, that of `x`."""
    with_padding = as_flag(plan.name, "count_include_pad", count_include_pad)
    along = slides(plan.name, rank, x, window)
    if divisor is not None and not (type(divisor) is int and 0 < abs(divisor) <= 2**48):
        raise OptionError(f"{plan.name}: divisor_override must be an integer other than 0, or None; got {divisor!r}")
    sizes = tuple(slide.windows for slide in along)
    if grad is not None:
        check_image_grad(plan.name, x, grad, sizes)
    out = resized_like(plan, x, sizes if grad is None else x.shape[2:])
    if grad is None and divisor is None and all(slide.kernel == slide.length and not slide.padding for slide in along):
        emit_adaptive_mean(plan, x, out)
    else:
        emit_separable(plan, Sum(), grad or x, out, mean_axes(along, with_padding, divisor, grad))
    return out
