"""Max pooling."""

import functools
import math
from typing import Any

from ruda.core import Metadata, OptionError, ShapeError, pool_output_size
from ruda.core._metadata import image_like
from ruda.core._options import PerAxis, per_axis
from ruda.dnn._operands import PLANS, Plan, check_image, float_type, hashable
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.window import Fold, Sliding, plan_window
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.dsl import maximum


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
    return _max_pool(1, x, (kernel_size, stride, padding, dilation), ceil_mode)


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

    >>> max_pool2d([[[[1.0, 2.0], [4.0, 3.0]]]], 2).item()
    4.0
    """
    return _max_pool(2, x, (kernel_size, stride, padding, dilation), ceil_mode)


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
    return _max_pool(3, x, (kernel_size, stride, padding, dilation), ceil_mode)


def _max_pool(rank: int, x: TensorLike, geometry: tuple[Any, ...], ceil_mode: bool) -> Tensor:
    operator = f"max_pool{rank}d"
    (x,) = tensors(operator, x=x)
    return _plan(x._runtime, operator, rank, x._layout, bool(ceil_mode), *hashable(geometry))(x)


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, operator: str, rank: int, x: Metadata, ceil_mode: bool, kernel_size: Any, stride: Any,
    padding: Any, dilation: Any,
) -> Plan:  # fmt: skip
    float_type(operator, x=x)
    check_image(operator, x, rank)
    kernel = per_axis(kernel_size, rank, 1, operator, "kernel_size")
    strides = kernel if stride in (None, ()) else per_axis(stride, rank, 1, operator, "stride")
    pads = per_axis(padding, rank, 0, operator, "padding")
    dilations = per_axis(dilation, rank, 1, operator, "dilation")
    if any(pad > size // 2 for pad, size in zip(pads, kernel, strict=True)):
        raise OptionError(f"{operator}: padding {pads} must be at most half of kernel_size {kernel}")
    sizes = tuple(map(pool_output_size, kernel, strides, pads, dilations, x.shape[2:], [ceil_mode] * rank))
    if 0 in sizes:
        raise ShapeError(
            f"{operator}: kernel_size {kernel} with dilation {dilations} is larger than x, {x.shape[2:]} "
            f"with padding {pads}; pad more or use a smaller window"
        )
    out = image_like(x, x.shape[:2] + sizes)
    windows = list(map(Sliding.of, x.shape[2:], kernel, strides, pads, dilations))
    return Plan(runtime, out, plan_window(runtime, Fold(maximum, -math.inf), x, out, windows))
