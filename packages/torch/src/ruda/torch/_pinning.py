"""Pinned memory. The device's copies gain nothing from it, so it is ordinary memory that says that it is pinned."""

from typing import Any

import torch

from ruda.torch._dispatch import register
from ruda.torch._native import is_allocated_by, supply_pinned_allocator

_ALLOCATOR = supply_pinned_allocator()
_IS_PINNED, _LAZY_CLONE = torch.ops.aten.is_pinned.default, torch.ops.aten._lazy_clone.default
_USUAL = torch._C.DispatchKey.CompositeExplicitAutograd


def _is_pinned(self: torch.Tensor, device: Any = None) -> bool:
    if torch.cuda.is_initialized():  # PyTorch's factories prefer CUDA's allocator, though its query prefers ours.
        return bool(_IS_PINNED._op_dk(_USUAL, self, torch.device("cuda")))
    return is_allocated_by(self.untyped_storage(), _ALLOCATOR)


def _pinned(self: torch.Tensor, device: Any = None) -> torch.Tensor:
    if _ALLOCATOR is None:
        return self.clone()
    # An expanded tensor's strides cannot be kept.
    return torch.empty_like(self, pin_memory=True).copy_(self)


def _lazy_clone(self: torch.Tensor) -> Any:
    """PyTorch's copy-on-write aborts the process when it takes back memory of that allocator."""
    return self.clone() if is_allocated_by(self.untyped_storage(), _ALLOCATOR) else _LAZY_CLONE._op_dk(_USUAL, self)


register(_LAZY_CLONE, _lazy_clone, "CPU")
register(_IS_PINNED, _is_pinned, "CPU")
register(torch.ops.aten._pin_memory.default, _pinned, "CPU")
