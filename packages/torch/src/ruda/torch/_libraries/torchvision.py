"""torchvision's deformable convolution runs our kernels, and its operators get the autocast that they have on CUDA.

The dispatcher keeps a kernel for an operator that is not yet defined, so this needs no hook on the import. The other
operators run on the CPU.
"""

import functools
from typing import Any

import torch

from ruda.torch._autocast import run_in
from ruda.torch._deformable import BACKWARD, FORWARD
from ruda.torch._dispatch import KEY
from ruda.torch._tracing import hide_from_dynamo


def _window(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    """The stride, the padding and the dilation. The numbers of groups, which come next, follow from the shapes."""
    return numbers[:2], numbers[2:4], numbers[4:6]


@hide_from_dynamo
def _deform_conv2d(x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *options: Any) -> Any:
    return FORWARD(x, offset, weight, mask if options[-1] else None, bias, *_window(options)).contiguous()


@hide_from_dynamo
def _deform_conv2d_backward(grad: Any, x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *options: Any) -> Any:
    operands = x, offset, weight, mask if options[-1] else None, bias
    of_x, of_offset, of_weight, of_mask, of_bias = BACKWARD(*operands, grad, *_window(options), [True] * 5)
    of_mask = torch.zeros_like(mask) if of_mask is None else of_mask
    return tuple(each.contiguous() for each in (of_x, of_weight, of_offset, of_mask, of_bias))


@hide_from_dynamo
def _in_float32(name: str, x: torch.Tensor, *rest: Any) -> Any:
    """An image that comes of it has the type of `x`."""
    results = run_in(getattr(torch.ops.torchvision, name), lambda operands: torch.float32, x, *rest)
    if isinstance(results, tuple):
        return results[0].to(x.dtype), *results[1:]
    return results.to(x.dtype) if results.is_floating_point() else results


_LIBRARY = torch.library.Library("torchvision", "IMPL")
_LIBRARY.impl("deform_conv2d", _deform_conv2d, KEY)
_LIBRARY.impl("_deform_conv2d_backward", _deform_conv2d_backward, KEY)
for _name in ("deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"):
    _LIBRARY.impl(_name, functools.partial(_in_float32, _name), f"Autocast{KEY}")
