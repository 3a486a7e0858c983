"""Average pooling."""

import functools
from typing import Any

from ruda.core import Metadata, OptionError
from ruda.core.arguments import PerAxis
from ruda.dnn._operands import PLANS, Plan, as_flag, check_image_grad, hashable, resized_like
from ruda.dnn._pooling.folds import Sum
from ruda.dnn._pooling.geometry import Slide, slides
from ruda.dnn._pooling.means import plan_adaptive, shared
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.window import plan_separable
from ruda.kernels.skeletons.window.spans import UNCHANGED, Axis, Counted, Covering, Sliding


def avg_pool1d(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """`avg_pool2d` for `[N, C, L]`."""
    return _pool(1, x, (kernel_size, stride, padding, divisor_override), ceil_mode, count_include_pad)


def avg_pool2d(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """The mean of each window of `[N, C, H, W]`, in which padding is zero.

    Without `count_include_pad`, a mean is of the elements of `x` alone. What a window hangs over the padding in
    `ceil_mode` never counts. `divisor_override` divides each sum instead.

    >>> avg_pool2d([[[[1.0, 2.0], [6.0, 3.0]]]], 2).item()
    3.0
    """
    return _pool(2, x, (kernel_size, stride, padding, divisor_override), ceil_mode, count_include_pad)


def avg_pool3d(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """`avg_pool2d` for `[N, C, D, H, W]`."""
    return _pool(3, x, (kernel_size, stride, padding, divisor_override), ceil_mode, count_include_pad)


def avg_pool1d_backward(
    x: TensorLike, grad: TensorLike, *, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """`avg_pool2d_backward` for `[N, C, L]`."""
    return _backward(1, x, grad, (kernel_size, stride, padding, divisor_override), ceil_mode, count_include_pad)


def avg_pool2d_backward(
    x: TensorLike, grad: TensorLike, *, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """The gradient of `x`, `[N, C, H, W]`, from that of the result. `x` gives only its shape, type and format."""
    return _backward(2, x, grad, (kernel_size, stride, padding, divisor_override), ceil_mode, count_include_pad)


def avg_pool3d_backward(
    x: TensorLike, grad: TensorLike, *, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """`avg_pool2d_backward` for `[N, C, D, H, W]`."""
    return _backward(3, x, grad, (kernel_size, stride, padding, divisor_override), ceil_mode, count_include_pad)


def _pool(rank: int, x: TensorLike, options: tuple[Any, ...], ceil_mode: bool, with_padding: bool) -> Tensor:
    operator = f"avg_pool{rank}d"
    (x,) = tensors(operator, x=x)
    return _plan(
        x._runtime,
        operator,
        rank,
        x._layout,
        None,
        hashable(options),
        as_flag(operator, "ceil_mode", ceil_mode),
        as_flag(operator, "count_include_pad", with_padding),
    )(x)


def _backward(
    rank: int, x: TensorLike, grad: TensorLike, options: tuple[Any, ...], ceil_mode: bool, with_padding: bool
) -> Tensor:
    operator = f"avg_pool{rank}d_backward"
    x, grad = tensors(operator, x=x, grad=grad)
    flags = as_flag(operator, "ceil_mode", ceil_mode), as_flag(operator, "count_include_pad", with_padding)
    return _plan(x._runtime, operator, rank, x._layout, grad._layout, hashable(options), *flags)(grad)


def _axis(slide: Slide, with_padding: bool, divisor: int | None, grad: Metadata | None) -> Axis:
    """The windows along one axis or, given `grad`, their adjoint."""
    if slide.is_identity and divisor in (None, 1):
        return UNCHANGED
    length, kernel, stride, padding, _, windows = slide
    margin, end = padding * with_padding, (windows - 1) * stride - padding + kernel
    forward = Sliding.axis(*slide, Counted(-margin, length + margin, divisor or 0))
    if grad is None:
        return forward
    if divisor or (margin == padding and end <= length + margin):
        return Covering.axis(windows, kernel, stride, padding, divisor or kernel)
    return shared(Covering.axis(windows, kernel, stride, padding), forward, grad.dtype)


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, rank: int, x: Metadata, grad: Metadata | None, options: tuple[Any, ...],
    ceil_mode: bool, with_padding: bool,
) -> Plan:  # fmt: skip
    *geometry, divisor = options
    along = slides(operator, rank, x, ceil_mode, *geometry)
    if divisor is not None and not (type(divisor) is int and 0 < abs(divisor) <= 2**48):
        raise OptionError(f"{operator}: divisor_override must be an integer other than 0, or None; got {divisor!r}")
    sizes = tuple(slide.windows for slide in along)
    divisors = [divisor and 1] * (rank - 1) + [divisor]
    axes = [_axis(slide, with_padding, each, grad) for slide, each in zip(along, divisors, strict=True)]
    if grad is not None:
        check_image_grad(operator, x, grad, sizes)
        out = resized_like(runtime, operator, x, x.shape[2:])
        return Plan(runtime, out, plan_separable(runtime, Sum(), grad, out, axes))
    out = resized_like(runtime, operator, x, sizes)
    if divisor is None and all(slide.kernel == slide.length and not slide.padding for slide in along):
        return Plan(runtime, out, plan_adaptive(runtime, x, out))
    return Plan(runtime, out, plan_separable(runtime, Sum(), x, out, axes))
