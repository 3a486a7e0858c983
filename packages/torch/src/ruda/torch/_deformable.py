"""Deformable convolution, which is not an ATen operator, as an autograd function."""

from collections.abc import Sequence
from typing import Any

import torch

from ruda import dnn
from ruda.core import RudaError
from ruda.torch._autocast import is_eligible
from ruda.torch._errors import translated
from ruda.torch._tensors import DEVICE, to_ruda, to_torch
from ruda.torch._tracing import hide_from_dynamo


def _ours(operands: Sequence[torch.Tensor | None]) -> list[Any]:
    return [None if x is None else to_ruda(x) for x in operands]


class _DeformConv2d(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, options: dict[str, Any], *operands: torch.Tensor | None) -> torch.Tensor:
        context.options = options
        context.save_for_backward(*operands)
        return to_torch(dnn.deform_conv2d(*_ours(operands), **options))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        operands, needs = _ours((*context.saved_tensors, grad)), context.needs_input_grad[1:]
        gradients = dnn.deform_conv2d_backward(*operands, **context.options, needs=needs)
        return None, *(None if each is None else to_torch(each) for each in gradients)


@hide_from_dynamo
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
    try:
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        result: torch.Tensor = _DeformConv2d.apply(options, *operands)
    except RudaError as error:
        raise translated("deform_conv2d", error) from error
    return result.to(input.dtype)
