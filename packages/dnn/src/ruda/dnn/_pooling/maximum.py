"""Max pooling."""

import functools
from typing import Any

from ruda.core import Metadata
from ruda.core.arguments import PerAxis
from ruda.core.dtypes import DType, as_dtype, int64
from ruda.dnn._operands import PLANS, Plan, as_flag, check_image_grad, hashable, resized_like
from ruda.dnn._pooling import maxima
from ruda.dnn._pooling.geometry import Slide, slides
from ruda.dnn._pooling.maxima import IndexedPlan, Maxima
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.window.spans import UNCHANGED, Axis, Covering, Sliding


def max_pool1d(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """`max_pool2d` for `[N, C, L]`."""
    return _pool(1, x, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool2d(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """The largest element of each window of `[N, C, H, W]`, or NaN if it holds one.

    `stride` defaults to `kernel_size`. `ceil_mode` keeps a partial last window, unless it starts in the padding.

    >>> max_pool2d([[[[1.0, 2.0], [4.0, 3.0]]]], 2).item()
    4.0
    """
    return _pool(2, x, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool3d(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """`max_pool2d` for `[N, C, D, H, W]`."""
    return _pool(3, x, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool1d_with_indices(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False, index_dtype: Any = int64,
) -> Maxima:  # fmt: skip
    """`max_pool2d_with_indices` for `[N, C, L]`."""
    return _pool_with_indices(1, x, (kernel_size, stride, padding, dilation), ceil_mode, index_dtype)


def max_pool2d_with_indices(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False, index_dtype: Any = int64,
) -> Maxima:  # fmt: skip
    """`max_pool2d`, and where in its plane of `[N, C, H, W]` each result lies, as `row * W + column`.

    That is the first of equal elements, or the last NaN. A dilated window that holds only padding has the index -1.
    `index_dtype` is int64 or int32.

    >>> max_pool2d_with_indices([[[[1.0, 2.0], [4.0, 3.0]]]], 2).indices.item()
    2
    """
    return _pool_with_indices(2, x, (kernel_size, stride, padding, dilation), ceil_mode, index_dtype)


def max_pool3d_with_indices(
    x: TensorLike, kernel_size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1,
    ceil_mode: bool = False, index_dtype: Any = int64,
) -> Maxima:  # fmt: skip
    """`max_pool2d_with_indices` for `[N, C, D, H, W]`."""
    return _pool_with_indices(3, x, (kernel_size, stride, padding, dilation), ceil_mode, index_dtype)


def max_pool1d_with_indices_backward(
    x: TensorLike, grad: TensorLike, indices: TensorLike, *, kernel_size: PerAxis, stride: PerAxis | None = None,
    padding: PerAxis = 0, dilation: PerAxis = 1, ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """`max_pool2d_with_indices_backward` for `[N, C, L]`."""
    return _backward(1, x, grad, indices, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool2d_with_indices_backward(
    x: TensorLike, grad: TensorLike, indices: TensorLike, *, kernel_size: PerAxis, stride: PerAxis | None = None,
    padding: PerAxis = 0, dilation: PerAxis = 1, ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """The gradient of `x`, `[N, C, H, W]`, from that of the result and the `indices` that came with it.

    `x` gives only its shape, type and memory format.
    """
    return _backward(2, x, grad, indices, (kernel_size, stride, padding, dilation), ceil_mode)


def max_pool3d_with_indices_backward(
    x: TensorLike, grad: TensorLike, indices: TensorLike, *, kernel_size: PerAxis, stride: PerAxis | None = None,
    padding: PerAxis = 0, dilation: PerAxis = 1, ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    """`max_pool2d_with_indices_backward` for `[N, C, D, H, W]`."""
    return _backward(3, x, grad, indices, (kernel_size, stride, padding, dilation), ceil_mode)


def _pool(rank: int, x: TensorLike, geometry: tuple[Any, ...], ceil_mode: bool) -> Tensor:
    operator = f"max_pool{rank}d"
    (x,) = tensors(operator, x=x)
    return _plan(x._runtime, operator, rank, x._layout, as_flag(operator, "ceil_mode", ceil_mode), hashable(geometry))(
        x
    )


def _pool_with_indices(rank: int, x: TensorLike, geometry: tuple[Any, ...], ceil_mode: bool, dtype: Any) -> Maxima:
    operator = f"max_pool{rank}d_with_indices"
    (x,), dtype = tensors(operator, x=x), as_dtype(dtype, operator)
    return _plan_with_indices(
        x._runtime, operator, rank, x._layout, as_flag(operator, "ceil_mode", ceil_mode), hashable(geometry), dtype
    )(x)


def _backward(
    rank: int, x: TensorLike, grad: TensorLike, indices: TensorLike, geometry: tuple[Any, ...], ceil_mode: bool
) -> Tensor:
    operator = f"max_pool{rank}d_with_indices_backward"
    x, grad, indices = tensors(operator, x=x, grad=grad, indices=indices)
    layouts = x._layout, grad._layout, indices._layout
    return _plan_backward(
        x._runtime, operator, rank, *layouts, as_flag(operator, "ceil_mode", ceil_mode), hashable(geometry)
    )(grad, indices)


def _axis(slide: Slide) -> Axis:
    return UNCHANGED if slide.is_identity else Sliding.axis(*slide)


@functools.lru_cache(maxsize=PLANS)
def _plan(runtime: Runtime, operator: str, rank: int, x: Metadata, ceil_mode: bool, geometry: tuple[Any, ...]) -> Plan:
    along = slides(operator, rank, x, ceil_mode, *geometry)
    out = resized_like(runtime, operator, x, [slide.windows for slide in along])
    return maxima.plan_values(runtime, x, out, list(map(_axis, along)))


@functools.lru_cache(maxsize=PLANS)
def _plan_with_indices(
    runtime: Runtime, operator: str, rank: int, x: Metadata, ceil_mode: bool, geometry: tuple[Any, ...], dtype: DType
) -> IndexedPlan:
    along = slides(operator, rank, x, ceil_mode, *geometry)
    out = resized_like(runtime, operator, x, [slide.windows for slide in along])
    return maxima.plan_indices(runtime, operator, x, out, list(map(_axis, along)), dtype)


@functools.lru_cache(maxsize=PLANS)
def _plan_backward(
    runtime: Runtime, operator: str, rank: int, x: Metadata, grad: Metadata, indices: Metadata, ceil_mode: bool,
    geometry: tuple[Any, ...],
) -> Plan:  # fmt: skip
    along = slides(operator, rank, x, ceil_mode, *geometry)
    check_image_grad(operator, x, grad, tuple(slide.windows for slide in along))
    axes = [Covering.axis(slide.windows, slide.extent, slide.stride, slide.padding) for slide in along]
    return maxima.plan_gradient(runtime, operator, x, grad, indices, axes)
