"""Checks a convolution's shapes and options, and works out its result's shape."""

from typing import Any

from ruda.core import ConvOptions, ConvSetupError, Metadata, OptionError, ShapeError, conv_output_size
from ruda.core._sizes import same_padding
from ruda.dnn._operands import check_image

_STRATEGIES = (None, "implicit_gemm")
_OTHER_STRATEGIES = ("autotune", "direct", "winograd", "col2im")


def check_strategy(operator: str, strategy: object) -> None:
    if strategy in _OTHER_STRATEGIES:
        raise ConvSetupError(f'{operator}: there is no {strategy!r} kernel for this pass; use "implicit_gemm" or None')
    if strategy not in _STRATEGIES:
        raise OptionError(f'{operator}: strategy must be "implicit_gemm" or None, got {strategy!r}')


def resolve_options(
    operator: str, rank: int, weight: Metadata, bias: Metadata | None, stride: Any, padding: Any, dilation: Any,
    groups: Any,
) -> ConvOptions:  # fmt: skip
    """Check what does not depend on the input, and give the options with an entry for each axis."""
    if weight.ndim != rank + 2 or rank < 1:
        raise ShapeError(
            f"{operator}: weight must have {max(rank, 1) + 2} axes, [out_channels, in_channels / groups, *kernel], "
            f"but its shape is {weight.shape}"
        )
    if 0 in weight.shape[2:]:
        raise ShapeError(f"{operator}: weight has shape {weight.shape}, and its kernel sizes must be at least 1")
    named = isinstance(padding, str)
    if named and padding not in ("same", "valid"):
        raise OptionError(f'{operator}: padding must be "same", "valid" or integers, got {padding!r}')
    options = ConvOptions._checked(rank, operator, stride, 0 if named else padding, dilation, groups)
    if padding == "same":
        if max(options.stride) > 1:
            raise OptionError(
                f'{operator}: padding="same" needs a stride of 1, got {stride}; give the padding in numbers'
            )
        pairs = tuple(map(same_padding, weight.shape[2:], options.dilation))
        options = ConvOptions(options.stride, pairs, options.dilation, options.groups)
    if weight.shape[0] % options.groups:
        raise ShapeError(
            f"{operator}: groups={options.groups} must divide the {weight.shape[0]} output channels "
            f"of weight (shape {weight.shape})"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(f"{operator}: bias must have shape {weight.shape[:1]} to match weight, got {bias.shape}")
    return options


def output_shape(operator: str, x: Metadata, weight: tuple[int, ...], options: ConvOptions) -> tuple[int, ...]:
    check_image(operator, x, len(weight) - 2)
    if x.shape[1] != weight[1] * options.groups:
        raise ShapeError(
            f"{operator}: weight expects {weight[1] * options.groups} input channels "
            f"(shape {weight}, groups={options.groups}) but x has {x.shape[1]}"
        )
    sizes = tuple(map(conv_output_size, weight[2:], options.stride, options.padding, options.dilation, x.shape[2:]))
    if 0 in sizes:
        raise ShapeError(
            f"{operator}: the kernel {weight[2:]} with dilation {options.dilation} is larger than x, "
            f"{x.shape[2:]} with padding {options.padding}; pad more or use a smaller kernel"
        )
    return (x.shape[0], weight[0], *sizes)
