"""What PyTorch asks of its current accelerator, which our device becomes even in a program that never uses it."""

from typing import Any

import torch

from ruda.torch import _device
from ruda.torch._dispatch import register
from ruda.torch._tensors import runtime


def _memory_stats(index: int) -> dict[str, Any]:
    allocated = {"current": _device.memory_allocated(), "peak": _device.max_memory_allocated()}
    return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": {"current": _device.memory_reserved()}}}


def _memory_info(index: int) -> tuple[int, int]:
    total = runtime().limits.memory_bytes
    return total - _device.memory_reserved(), total


for _name, _function in {
    "isAllocatorInitialized": _device.is_initialized,
    "emptyCache": _device.empty_cache,
    "getDeviceStats": _memory_stats,
    "getMemoryInfo": _memory_info,
    "resetPeakStats": _device.reset_peak_memory_stats,
    "resetAccumulatedStats": lambda index: None,
    "synchronizeDevice": _device.synchronize,
}.items():
    setattr(torch._C, f"_accelerator_{_name}", _function)

# The device's copies need no pinning.
register(torch.ops.aten._pin_memory.default, lambda self, device=None: self.clone(), "CPU")
