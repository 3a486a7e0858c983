"""The options of pooling, checked, and the shapes that follow from them."""

import math
from typing import Any, TypeAlias

from ruda.core import DTypeError, Metadata, OptionError, ShapeError, pool_output_size
from ruda.core.arguments import as_count, per_axis, spread
from ruda.core.dtypes import DType, as_dtype, int32, int64
from ruda.dnn._operands import as_flag, check_image, float_type
from ruda.kernels.skeletons.window import Slide

# `kernel_size`, `stride`, `padding`, `dilation` and `ceil_mode`, as the caller wrote them.
WindowOptions: TypeAlias = tuple[Any, Any, Any, Any, Any]


def slides(operator: str, rank: int, x: Metadata, options: WindowOptions) -> list[Slide]:
    """The windows along each spatial axis of `x`."""
    kernel_size, stride, padding, dilation, ceil_mode = options
    ceil_mode = as_flag(operator, "ceil_mode", ceil_mode)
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
        dilated = f" with dilation {dilations}" * (max(dilations) > 1)
        raise ShapeError(
            f"{operator}: kernel_size {kernel}{dilated} is larger than x, {x.shape[2:]} "
            f"with padding {pads}; pad more or use a smaller window"
        )
    return list(map(Slide, x.shape[2:], kernel, strides, pads, dilations, sizes))


def adaptive_sizes(operator: str, rank: int, x: Metadata, output_size: Any) -> list[int]:
    """The result's spatial sizes. None stands for that of `x`."""
    float_type(operator, x=x)
    check_image(operator, x, rank)
    pairs = zip(x.shape[2:], spread(output_size, rank, operator, "output_size"), strict=True)
    return [old if new is None else as_count(new, 0, operator, "output_size") for old, new in pairs]


def index_type(operator: str, x: Metadata, index_dtype: Any) -> DType:
    """`index_dtype`, which must be able to count the positions of a plane of `x`."""
    dtype = as_dtype(index_dtype, operator)
    if dtype not in (int32, int64):
        raise DTypeError(f"{operator}: index_dtype must be int32 or int64, got {dtype}")
    if dtype == int32 and math.prod(x.shape[2:]) > 2**31:
        raise DTypeError(f"{operator}: index_dtype int32 cannot count the positions of {x.shape[2:]}; use int64")
    return dtype


def check_indices(operator: str, grad: Metadata, indices: Metadata) -> None:
    if indices.dtype not in (int32, int64):
        raise DTypeError(f"{operator}: indices must be int32 or int64, got {indices.dtype}")
    if indices.shape != grad.shape:
        raise ShapeError(f"{operator}: indices must have the shape of grad, {grad.shape}, got {indices.shape}")
