"""Adaptive pooling: the size of the result is given, and the windows follow from it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import DType, as_dtype, int64
from ruda.dnn._operands import PLANS, Plan, check_image, check_image_grad, hashable, resized_like
from ruda.dnn._pooling import maxima, means
from ruda.dnn._pooling.geometry import adaptive_layout
from ruda.dnn._pooling.maxima import IndexedPlan, Maxima
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.skeletons.window.spans import Adaptive

OutputSize: TypeAlias = int | Sequence[int | None]


def adaptive_avg_pool1d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `[N, C, L]`."""
    return _pool("adaptive_avg_pool1d", 1, x, output_size, _plan_means)


def adaptive_avg_pool2d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """Average `[N, C, H, W]` down, or up, to `output_size`, in which None keeps a size.

    Output `i` of `n` covers the inputs from `floor(i * H / n)` up to `ceil((i + 1) * H / n)`.

    >>> adaptive_avg_pool2d([[[[1.0, 2.0], [3.0, 6.0]]]], 1).item()
    3.0
    """
    return _pool("adaptive_avg_pool2d", 2, x, output_size, _plan_means)


def adaptive_avg_pool3d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `[N, C, D, H, W]`."""
    return _pool("adaptive_avg_pool3d", 3, x, output_size, _plan_means)


def adaptive_avg_pool1d_backward(x: TensorLike, grad: TensorLike) -> Tensor:
    """`adaptive_avg_pool2d_backward` for `[N, C, L]`."""
    return _means_backward(1, x, grad)


def adaptive_avg_pool2d_backward(x: TensorLike, grad: TensorLike) -> Tensor:
    """The gradient of `x`, `[N, C, H, W]`, from that of the result. `x` gives only its shape, type and format."""
    return _means_backward(2, x, grad)


def adaptive_avg_pool3d_backward(x: TensorLike, grad: TensorLike) -> Tensor:
    """`adaptive_avg_pool2d_backward` for `[N, C, D, H, W]`."""
    return _means_backward(3, x, grad)


def adaptive_max_pool1d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_max_pool2d` for `[N, C, L]`."""
    return _pool("adaptive_max_pool1d", 1, x, output_size, _plan_maxima)


def adaptive_max_pool2d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """The largest element of `[N, C, H, W]` in each window of `adaptive_avg_pool2d`, or NaN if it holds one."""
    return _pool("adaptive_max_pool2d", 2, x, output_size, _plan_maxima)


def adaptive_max_pool3d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_max_pool2d` for `[N, C, D, H, W]`."""
    return _pool("adaptive_max_pool3d", 3, x, output_size, _plan_maxima)


def adaptive_max_pool1d_with_indices(x: TensorLike, output_size: OutputSize, *, index_dtype: Any = int64) -> Maxima:
    """`adaptive_max_pool2d_with_indices` for `[N, C, L]`."""
    return _maxima_with_indices(1, x, output_size, index_dtype)


def adaptive_max_pool2d_with_indices(x: TensorLike, output_size: OutputSize, *, index_dtype: Any = int64) -> Maxima:
    """`adaptive_max_pool2d` of `[N, C, H, W]`, and indices as `max_pool2d_with_indices` gives them."""
    return _maxima_with_indices(2, x, output_size, index_dtype)


def adaptive_max_pool3d_with_indices(x: TensorLike, output_size: OutputSize, *, index_dtype: Any = int64) -> Maxima:
    """`adaptive_max_pool2d_with_indices` for `[N, C, D, H, W]`."""
    return _maxima_with_indices(3, x, output_size, index_dtype)


def adaptive_max_pool1d_with_indices_backward(x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    """`adaptive_max_pool2d_with_indices_backward` for `[N, C, L]`."""
    return _maxima_backward(1, x, grad, indices)


def adaptive_max_pool2d_with_indices_backward(x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    """The gradient of `x`, `[N, C, H, W]`, from that of the result and the `indices` that came with it."""
    return _maxima_backward(2, x, grad, indices)


def adaptive_max_pool3d_with_indices_backward(x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    """`adaptive_max_pool2d_with_indices_backward` for `[N, C, D, H, W]`."""
    return _maxima_backward(3, x, grad, indices)


def _pool(operator: str, rank: int, x: TensorLike, output_size: OutputSize, planner: Callable[..., Plan]) -> Tensor:
    (x,) = tensors(operator, x=x)
    return planner(x._runtime, operator, rank, x._layout, hashable(output_size))(x)


def _means_backward(rank: int, x: TensorLike, grad: TensorLike) -> Tensor:
    operator = f"adaptive_avg_pool{rank}d_backward"
    x, grad = tensors(operator, x=x, grad=grad)
    return _plan_backward(x._runtime, operator, rank, x._layout, grad._layout, None)(grad)


def _maxima_with_indices(rank: int, x: TensorLike, output_size: OutputSize, dtype: Any) -> Maxima:
    operator = f"adaptive_max_pool{rank}d_with_indices"
    (x,), dtype = tensors(operator, x=x), as_dtype(dtype, operator)
    return _plan_indices(x._runtime, operator, rank, x._layout, hashable(output_size), dtype)(x)


def _maxima_backward(rank: int, x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    operator = f"adaptive_max_pool{rank}d_with_indices_backward"
    x, grad, indices = tensors(operator, x=x, grad=grad, indices=indices)
    return _plan_backward(x._runtime, operator, rank, x._layout, grad._layout, indices._layout)(grad, indices)


@functools.lru_cache(maxsize=PLANS)
def _plan_means(runtime: Runtime, operator: str, rank: int, x: Metadata, output_size: Any) -> Plan:
    out = adaptive_layout(runtime, operator, rank, x, output_size)
    return Plan(runtime, out, means.plan_adaptive(runtime, x, out))


@functools.lru_cache(maxsize=PLANS)
def _plan_maxima(runtime: Runtime, operator: str, rank: int, x: Metadata, output_size: Any) -> Plan:
    out = adaptive_layout(runtime, operator, rank, x, output_size)
    return maxima.plan_values(runtime, x, out, means.adaptive_axes(x, out, is_mean=False))


@functools.lru_cache(maxsize=PLANS)
def _plan_indices(
    runtime: Runtime, operator: str, rank: int, x: Metadata, output_size: Any, dtype: DType
) -> IndexedPlan:
    out = adaptive_layout(runtime, operator, rank, x, output_size)
    return maxima.plan_indices(runtime, operator, x, out, list(map(Adaptive.axis, x.shape[2:], out.shape[2:])), dtype)


@functools.lru_cache(maxsize=PLANS)
def _plan_backward(
    runtime: Runtime, operator: str, rank: int, x: Metadata, grad: Metadata, indices: Metadata | None
) -> Plan:
    check_image(operator, x, rank)
    check_image_grad(operator, x, grad)
    if indices is not None:
        axes = list(map(Adaptive.axis, grad.shape[2:], x.shape[2:]))
        return maxima.plan_gradient(runtime, operator, x, grad, indices, axes)
    out = resized_like(runtime, operator, x, x.shape[2:])
    return Plan(runtime, out, means.plan_adaptive_gradient(runtime, grad, out))
