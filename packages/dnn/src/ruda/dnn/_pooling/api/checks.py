"""The options of pooling, checked, and the shapes that follow from them."""

from typing import Any, TypeAlias

from ruda.core import Metadata, OptionError, ShapeError, pool_output_size
from ruda.core.arguments import as_count, per_axis, spread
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
