"""Max pooling."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ruda.core.arguments import PerAxis
from ruda.core.dtypes import int64
from ruda.dnn._operands import check_image_grad, resized_like
from ruda.dnn._pooling.api.checks import WindowOptions, slides
from ruda.dnn._pooling.folds import Maximum
from ruda.dnn._pooling.plan import emit_argmax, emit_argmax_backward, max_axes
from ruda.dnn._unbatched import batch_optional
from ruda.kernels import Tensor, TensorLike, Traits, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.window import Covering, emit_separable


class Maxima(NamedTuple):
    """`indices` has each maximum's position in its own plane of `x`, counted in row-major order."""

    output: Tensor
    indices: Tensor


def max_pool1d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for `[N, C, L]`."""
    return _pool.named("max_pool1d")(x, 1, (kernel_size, stride, padding, dilation, ceil_mode))


def max_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window of `[N, C, H, W]`, or NaN if it holds one.

    `stride` defaults to `kernel_size`. `ceil_mode` keeps a partial last window, unless it starts in the padding.

    `padding` is at most half of `kernel_size`. A dilated window that holds only padding gives `-inf`.

    >>> max_pool2d([[[[1.0, 2.0], [4.0, 3.0]]]], 2).item()
    4.0
    """
    return _pool.named("max_pool2d")(x, 2, (kernel_size, stride, padding, dilation, ceil_mode))


def max_pool3d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for `[N, C, D, H, W]`."""
    return _pool.named("max_pool3d")(x, 3, (kernel_size, stride, padding, dilation, ceil_mode))


def max_pool1d_with_indices(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    index_dtype: Any = int64,
) -> Maxima:
    """`max_pool2d_with_indices` for `[N, C, L]`."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    return Maxima(*_with_indices.named("max_pool1d_with_indices")(x, 1, window, index_dtype))


def max_pool2d_with_indices(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    index_dtype: Any = int64,
) -> Maxima:
    """`max_pool2d`, and where in its plane of `[N, C, H, W]` each result lies, as `row * W + column`.

    That is the first of equal elements, or the last NaN. A dilated window that holds only padding has the index -1.
    `index_dtype` is int64 or int32.

    >>> max_pool2d_with_indices([[[[1.0, 2.0], [4.0, 3.0]]]], 2).indices.item()
    2
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return Maxima(*_with_indices.named("max_pool2d_with_indices")(x, 2, window, index_dtype))


def max_pool3d_with_indices(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    index_dtype: Any = int64,
) -> Maxima:
    """`max_pool2d_with_indices` for `[N, C, D, H, W]`."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    return Maxima(*_with_indices.named("max_pool3d_with_indices")(x, 3, window, index_dtype))


def max_pool1d_with_indices_backward(
    x: TensorLike,
    grad: TensorLike,
    indices: TensorLike,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d_with_indices_backward` for `[N, C, L]`."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _backward.named("max_pool1d_with_indices_backward")(x, grad, indices, 1, window)


def max_pool2d_with_indices_backward(
    x: TensorLike,
    grad: TensorLike,
    indices: TensorLike,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The gradient of `x`, `[N, C, H, W]`, from that of the result and the `indices` that came with it.

    `x` gives only its shape, type and memory format.

    An index outside the plane raises IndexError at the next read. The gradient for one that is in the plane but outside
    its window is undefined.
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _backward.named("max_pool2d_with_indices_backward")(x, grad, indices, 2, window)


def max_pool3d_with_indices_backward(
    x: TensorLike,
    grad: TensorLike,
    indices: TensorLike,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d_with_indices_backward` for `[N, C, D, H, W]`."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _backward.named("max_pool3d_with_indices_backward")(x, grad, indices, 3, window)


@operator
@batch_optional()
def _pool(plan: Builder, x: Ref, rank: int, window: WindowOptions) -> Ref:
    along = slides(plan.name, rank, x, window)
    out = resized_like(plan, x, [slide.windows for slide in along])
    emit_separable(plan, Maximum(), x, out, max_axes(along))
    return out


def _without_indices(arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    kept = {name: arguments[name] for name in ("x", "rank", "window")}
    return _pool.named(f"max_pool{arguments['rank']}d"), kept


@operator(traits=Traits(first_alone=_without_indices))
@batch_optional()
def _with_indices(plan: Builder, x: Ref, rank: int, window: WindowOptions, index_dtype: Any) -> list[Ref]:
    along = slides(plan.name, rank, x, window)
    return emit_argmax(plan, x, [slide.windows for slide in along], max_axes(along), index_dtype)


@operator
@batch_optional()
def _backward(plan: Builder, x: Ref, grad: Ref, indices: Ref, rank: int, window: WindowOptions) -> Ref:
    along = slides(plan.name, rank, x, window)
    check_image_grad(plan.name, x, grad, tuple(slide.windows for slide in along))
    holding = [Covering.axis(slide.windows, slide.extent, slide.stride, slide.padding) for slide in along]
    return emit_argmax_backward(plan, x, grad, indices, holding)
