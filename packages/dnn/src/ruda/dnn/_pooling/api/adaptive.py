"""Adaptive pooling: the size of the result is given, and the windows follow from it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ruda.core.dtypes import int64
from ruda.dnn._operands import check_image, check_image_grad, resized_like
from ruda.dnn._pooling.api.checks import adaptive_sizes
from ruda.dnn._pooling.api.maximum import Maxima
from ruda.dnn._pooling.folds import Maximum
from ruda.dnn._pooling.plan import (
    adaptive_axes,
    emit_adaptive_mean,
    emit_adaptive_mean_backward,
    emit_argmax,
    emit_argmax_backward,
)
from ruda.dnn._unbatched import batch_optional
from ruda.kernels import Tensor, TensorLike, operator
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.window import Adaptive, emit_separable

OutputSize: TypeAlias = int | Sequence[int | None]


def adaptive_avg_pool1d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `[N, C, L]`."""
    return _means.named("adaptive_avg_pool1d")(x, 1, output_size)


def adaptive_avg_pool2d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """Average `[N, C, H, W]` down, or up, to `output_size`, in which None keeps a size.

    Output `i` of `n` covers the inputs from `floor(i * H / n)` up to `ceil((i + 1) * H / n)`.

    >>> adaptive_avg_pool2d([[[[1.0, 2.0], [3.0, 6.0]]]], 1).item()
    3.0
    """
    return _means.named("adaptive_avg_pool2d")(x, 2, output_size)


def adaptive_avg_pool3d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for `[N, C, D, H, W]`."""
    return _means.named("adaptive_avg_pool3d")(x, 3, output_size)


def adaptive_avg_pool1d_backward(x: TensorLike, grad: TensorLike) -> Tensor:
    """`adaptive_avg_pool2d_backward` for `[N, C, L]`."""
    return _means_backward.named("adaptive_avg_pool1d_backward")(x, grad, 1)


def adaptive_avg_pool2d_backward(x: TensorLike, grad: TensorLike) -> Tensor:
    """The gradient of `x`, `[N, C, H, W]`, from that of the result. `x` gives only its shape, type and format."""
    return _means_backward.named("adaptive_avg_pool2d_backward")(x, grad, 2)


def adaptive_avg_pool3d_backward(x: TensorLike, grad: TensorLike) -> Tensor:
    """`adaptive_avg_pool2d_backward` for `[N, C, D, H, W]`."""
    return _means_backward.named("adaptive_avg_pool3d_backward")(x, grad, 3)


def adaptive_max_pool1d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_max_pool2d` for `[N, C, L]`."""
    return _maxima.named("adaptive_max_pool1d")(x, 1, output_size)


def adaptive_max_pool2d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """The largest element of `[N, C, H, W]` in each window of `adaptive_avg_pool2d`, or NaN if it holds one."""
    return _maxima.named("adaptive_max_pool2d")(x, 2, output_size)


def adaptive_max_pool3d(x: TensorLike, output_size: OutputSize) -> Tensor:
    """`adaptive_max_pool2d` for `[N, C, D, H, W]`."""
    return _maxima.named("adaptive_max_pool3d")(x, 3, output_size)


def adaptive_max_pool1d_with_indices(x: TensorLike, output_size: OutputSize, *, index_dtype: Any = int64) -> Maxima:
    """`adaptive_max_pool2d_with_indices` for `[N, C, L]`."""
    return Maxima(*_with_indices.named("adaptive_max_pool1d_with_indices")(x, 1, output_size, index_dtype))


def adaptive_max_pool2d_with_indices(x: TensorLike, output_size: OutputSize, *, index_dtype: Any = int64) -> Maxima:
    """`adaptive_max_pool2d` of `[N, C, H, W]`, and indices as `max_pool2d_with_indices` gives them."""
    return Maxima(*_with_indices.named("adaptive_max_pool2d_with_indices")(x, 2, output_size, index_dtype))


def adaptive_max_pool3d_with_indices(x: TensorLike, output_size: OutputSize, *, index_dtype: Any = int64) -> Maxima:
    """`adaptive_max_pool2d_with_indices` for `[N, C, D, H, W]`."""
    return Maxima(*_with_indices.named("adaptive_max_pool3d_with_indices")(x, 3, output_size, index_dtype))


def adaptive_max_pool1d_with_indices_backward(x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    """`adaptive_max_pool2d_with_indices_backward` for `[N, C, L]`."""
    return _maxima_backward.named("adaptive_max_pool1d_with_indices_backward")(x, grad, indices, 1)


def adaptive_max_pool2d_with_indices_backward(x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    """The gradient of `x`, `[N, C, H, W]`, from that of the result and the `indices` that came with it."""
    return _maxima_backward.named("adaptive_max_pool2d_with_indices_backward")(x, grad, indices, 2)


def adaptive_max_pool3d_with_indices_backward(x: TensorLike, grad: TensorLike, indices: TensorLike) -> Tensor:
    """`adaptive_max_pool2d_with_indices_backward` for `[N, C, D, H, W]`."""
    return _maxima_backward.named("adaptive_max_pool3d_with_indices_backward")(x, grad, indices, 3)


@operator
@batch_optional()
def _means(plan: Builder, x: Ref, rank: int, output_size: OutputSize) -> Ref:
    out = resized_like(plan, x, adaptive_sizes(plan.name, rank, x, output_size))
    emit_adaptive_mean(plan, x, out)
    return out


@operator
@batch_optional()
def _means_backward(plan: Builder, x: Ref, grad: Ref, rank: int) -> Ref:
    check_image(plan.name, x, rank)
    check_image_grad(plan.name, x, grad)
    out = resized_like(plan, x, x.shape[2:])
    emit_adaptive_mean_backward(plan, grad, out)
    return out


@operator
@batch_optional()
def _maxima(plan: Builder, x: Ref, rank: int, output_size: OutputSize) -> Ref:
    out = resized_like(plan, x, adaptive_sizes(plan.name, rank, x, output_size))
    emit_separable(plan, Maximum(), x, out, adaptive_axes(x, out, is_mean=False))
    return out


@operator
@batch_optional()
def _with_indices(plan: Builder, x: Ref, rank: int, output_size: OutputSize, index_dtype: Any) -> list[Ref]:
    sizes = adaptive_sizes(plan.name, rank, x, output_size)
    return emit_argmax(plan, x, sizes, list(map(Adaptive.axis, x.shape[2:], sizes)), index_dtype)


@operator
@batch_optional()
def _maxima_backward(plan: Builder, x: Ref, grad: Ref, indices: Ref, rank: int) -> Ref:
    check_image(plan.name, x, rank)
    check_image_grad(plan.name, x, grad)
    return emit_argmax_backward(plan, x, grad, indices, list(map(Adaptive.axis, grad.shape[2:], x.shape[2:])))
