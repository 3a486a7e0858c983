"""Which device a library takes when the program names none."""

from typing import Any

import torch

from ruda.torch._device import is_available
from ruda.torch._tensors import DEVICE


def builtin_accelerator() -> str | None:
    """The usable accelerator of PyTorch's own, which `torch.accelerator` stops reporting once ours is registered."""
    return next((name for name in ("cuda", "xpu", "mps") if getattr(torch, name).is_available()), None)


def is_default() -> bool:
    """Our device takes the CPU's place as the default, and no other's."""
    return builtin_accelerator() is None and is_available()


def is_ours(device: Any) -> bool:
    """For a `torch.device` or an entry of a device map, such as "ruda:0" or "disk". To PyTorch, a number is ours."""
    return isinstance(device, int) or str(device).partition(":")[0] == DEVICE.type
