"""Deformable convolution, which is not an ATen operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules.utils import _pair

from ruda import dnn
from ruda.kernels import Tensor
from ruda.torch._autocast import is_eligible
from ruda.torch._dispatch import define, native
from ruda.torch._layouts import contiguous, image
from ruda.torch._tensors import DEVICE
from ruda.torch._tracing import laid_out

_OPERANDS = "Tensor input, Tensor offset, Tensor weight, Tensor? mask, Tensor? bias"
_WINDOW = "int[] stride, int[] padding, int[] dilation"
_GRADIENTS = image(0), image(0), image(2), image(0), contiguous


def _fake_result(x: torch.Tensor, offset: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    return laid_out([image(0)], x.new_empty((x.shape[0], weight.shape[0], *offset.shape[2:])), x)


def _fake_gradients(*arguments: Any) -> Any:
    needed = tuple(x if need else None for x, need in zip(arguments, arguments[-1], strict=False))
    return laid_out(_GRADIENTS, needed, *arguments)


FORWARD = define(f"deform_conv2d({_OPERANDS}, {_WINDOW}) -> Tensor", _fake_result)
BACKWARD = define(
    f"deform_conv2d_backward({_OPERANDS}, Tensor grad, {_WINDOW}, bool[5] needs) -> ({', '.join(['Tensor'] * 5)})",
    _fake_gradients,
)


def _window(*lists: list[int]) -> dict[str, Any]:
    return dict(zip(("stride", "padding", "dilation"), lists, strict=True))


@native("ruda::deform_conv2d", image(0))
def _forward(*arguments: Any) -> Tensor:
    return dnn.deform_conv2d(*arguments[:5], **_window(*arguments[5:]))


@native("ruda::deform_conv2d_backward", _GRADIENTS)
def _backward(*arguments: Any) -> Any:
    return dnn.deform_conv2d_backward(*arguments[:6], **_window(*arguments[6:9]), needs=arguments[9])


class _DeformConv2d(torch.autograd.Function):
    """Unlike the function that `register_autograd` makes, this one is fit for `torch.func`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Any, offset: Any, weight: Any, mask: Any, bias: Any, stride: Any, padding: Any, dilation: Any
    ) -> Any:
        return FORWARD(x, offset, weight, mask, bias, stride, padding, dilation)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.window = inputs[5:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *BACKWARD(*ctx.saved_tensors, grad, *ctx.window, ctx.needs_input_grad[:5]), None, None, None


def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torchvision.ops.deform_conv2d` on the ruda device. The shapes are those of `ruda.dnn.deform_conv2d`.

    Under autocast it runs in float32, and the result has the type of `input`.
    """
    named = {"input": input, "offset": offset, "weight": weight, "mask": mask, "bias": bias}
    for name, x in named.items():
        if x is not None and x.device != DEVICE:
            raise RuntimeError(f'deform_conv2d: {name} is on {x.device}; move it with .to("ruda")')
    widens = torch.is_autocast_enabled(DEVICE.type)
    operands = [x.float() if x is not None and widens and is_eligible(x) else x for x in named.values()]
    result: torch.Tensor = _DeformConv2d.apply(*operands, _pair(stride), _pair(padding), _pair(dilation))
    return result.to(input.dtype)
