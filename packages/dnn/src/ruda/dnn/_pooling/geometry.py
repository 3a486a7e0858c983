"""The options of pooling, checked, and the shapes that follow from them."""

from typing import Any, NamedTuple

from ruda.core import Metadata, OptionError, ShapeError, pool_output_size
from ruda.core.arguments import as_count, per_axis, spread
from ruda.dnn._operands import check_image, float_type, resized_like
from ruda.kernels import Runtime


class Slide(NamedTuple):
    """The windows along one axis."""

    length: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    windows: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def is_identity(self) -> bool:
        return self.kernel == self.stride == 1


def slides(
    operator: str, rank: int, x: Metadata, ceil_mode: bool, kernel_size: Any, stride: Any, padding: Any,
    dilation: Any = 1,
) -> list[Slide]:  # fmt: skip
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


def adaptive_layout(runtime: Runtime, operator: str, rank: int, x: Metadata, output_size: Any) -> Metadata:
    float_type(operator, x=x)
    check_image(operator, x, rank)
    sizes = tuple(
        old if new is None else as_count(new, 0, operator, "output_size")
        for old, new in zip(x.shape[2:], spread(output_size, rank, operator, "output_size"), strict=True)
    )
    return resized_like(runtime, operator, x, sizes)
