"""Lets `GradScaler` work on a device without float64.

It inverts its scale in float64 on every device but Apple's MPS, which it knows by name. So it is patched.
"""

import functools
from typing import Any

import torch

from ruda.torch._tensors import DEVICE, runtime

_unscale = torch.amp.GradScaler.unscale_


@functools.wraps(_unscale)
def _unscale_in_float32(self: Any, optimizer: torch.optim.Optimizer) -> None:
    scale = getattr(self, "_scale", None)
    if scale is None or scale.device != DEVICE or runtime().limits.float64:
        return _unscale(self, optimizer)
    try:
        vars(scale)["double"] = scale.float
        return _unscale(self, optimizer)
    finally:
        vars(scale).pop("double", None)


torch.amp.GradScaler.unscale_ = _unscale_in_float32  # type: ignore[method-assign]
