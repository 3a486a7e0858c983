"""Average pooling."""

from typing import Any

from ruda.core import OptionError
from ruda.core.arguments import PerAxis
from ruda.dnn._operands import as_flag, check_image_grad, resized_like
from ruda.dnn._pooling.api.checks import WindowOptions, slides
from ruda.dnn._pooling.folds import Sum
from ruda.dnn._pooling.plan import emit_adaptive_mean, mean_axes
from ruda.dnn._unbatched import batch_optional
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.window import Slide, emit_separable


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
    return _pool.named("avg_pool1d")(x, 1, window, count_include_pad, divisor_override)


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
    return _pool.named("avg_pool2d")(x, 2, window, count_include_pad, divisor_override)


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
    return _pool.named("avg_pool3d")(x, 3, window, count_include_pad, divisor_override)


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
    return _backward.named("avg_pool1d_backward")(x, grad, 1, window, count_include_pad, divisor_override)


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
    return _backward.named("avg_pool2d_backward")(x, grad, 2, window, count_include_pad, divisor_override)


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
    return _backward.named("avg_pool3d_backward")(x, grad, 3, window, count_include_pad, divisor_override)


def _checked(name: str, rank: int, x: Ref, window: WindowOptions, padded: bool, divisor: Any) -> list[Slide]:
    as_flag(name, "count_include_pad", padded)
    along = slides(name, rank, x, window)
    if divisor is not None and not (type(divisor) is int and 0 < abs(divisor) <= 2**48):
        raise OptionError(f"{name}: divisor_override must be an integer other than 0, or None; got {divisor!r}")
    return along


@operator
@batch_optional()
def _pool(plan: Builder, x: Ref, rank: int, window: WindowOptions, padded: bool, divisor: Any) -> Ref:
    along = _checked(plan.name, rank, x, window, padded, divisor)
    out = resized_like(plan, x, [slide.windows for slide in along])
    if divisor is None and all(slide.kernel == slide.length and not slide.padding for slide in along):
        emit_adaptive_mean(plan, x, out)
    else:
        emit_separable(plan, Sum(), x, out, mean_axes(along, padded, divisor, None))
    return out


@operator
@batch_optional()
def _backward(plan: Builder, x: Ref, grad: Ref, rank: int, window: WindowOptions, padded: bool, divisor: Any) -> Ref:
    along = _checked(plan.name, rank, x, window, padded, divisor)
    check_image_grad(plan.name, x, grad, tuple(slide.windows for slide in along))
    out = resized_like(plan, x, x.shape[2:])
    emit_separable(plan, Sum(), grad, out, mean_axes(along, padded, divisor, grad))
    return out
