"""Convolutions and transposed convolutions. PyTorch adds any missing batch axis before it calls these."""

from collections.abc import Sequence
from typing import Any

import torch

from ruda import dnn
from ruda.core import Metadata, ShapeError
from ruda.core.metadata import channels_last_order, is_channels_last
from ruda.kernels import Tensor
from ruda.torch._aten.products import precision
from ruda.torch._dispatch import KERNELS, native, register
from ruda.torch._layouts import Rule, Shape, contiguous, image
from ruda.torch._tensors import as_image, is_torch_channels_last


def _resolve(weight: Tensor, *geometry: Any) -> tuple[str, dict[str, Any]]:
    """The name of ruda's operator, and its options. A list of one serves every axis."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    if not 3 <= weight.ndim <= 5:
        raise ShapeError(f"the weight must have 3 to 5 axes, but its shape is {weight.shape}")
    lists = {"stride": stride, "padding": padding, "dilation": dilation}
    lists |= {"output_padding": output_padding} if transposed else {}
    options = {name: values[0] if len(values) == 1 else tuple(values) for name, values in lists.items()}
    return f"conv{'_transpose' * transposed}{weight.ndim - 2}d", {**options, "groups": groups, "precision": precision()}


def _formatted(x: Tensor, weight: Tensor) -> Tensor:
    """A channels-last weight makes the result channels-last too, as on the CPU."""
    if is_torch_channels_last(weight) and x.ndim == weight.ndim:
        return x.contiguous("channels_last")
    return as_image(x)


def _format_of(position: int) -> Rule:
    """A gradient is channels-last if the operand at `position` is, by ruda's test, which serves every rank."""

    def rule(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
        x = Metadata(shape, arguments[position].strides)
        return channels_last_order(x.ndim) if is_channels_last(x) else range(x.ndim)

    return rule


# For a device that it does not know, the meta kernel makes every result contiguous, which is the slower format.
@native("convolution", image(0, 1), overrules_meta=True)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    name, options = _resolve(weight, *geometry)
    return getattr(dnn, name)(_formatted(x, weight), weight, bias, **options)


@native("convolution_backward", (_format_of(1), _format_of(2), contiguous), overrules_meta=True)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any) -> tuple[Any, ...]:
    *geometry, needs = rest
    name, options = _resolve(weight, *geometry)
    return (
        getattr(dnn, f"{name}_x_backward")(x, weight, grad, **options) if needs[0] else None,
        getattr(dnn, f"{name}_weight_backward")(x, weight, grad, **options) if needs[1] else None,
        dnn.conv_bias_backward(grad) if needs[2] else None,
    )


def _convolution_or_traced(*arguments: Any) -> Any:
    """`torch.jit.trace` does not record `convolution`, but the `_convolution` that PyTorch's own kernel calls."""
    return torch.ops.aten._convolution(*arguments, *[False] * 4) if _is_tracing() else _untraced(*arguments)


_untraced, _is_tracing = KERNELS[torch.ops.aten.convolution.default], torch._C._is_tracing
register(torch.ops.aten.convolution.default, _convolution_or_traced)


@native("convolution_overrideable", image(0, 1))
def convolution_from_composite(*operands: Any) -> Any:
    return convolution(*operands)
