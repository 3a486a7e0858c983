"""What PyTorch asks of its current accelerator, which our device becomes even in a program that never uses it."""

import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ruda.torch import _device
from ruda.torch._tensors import DEVICE, TORCH_DTYPES, runtime
from ruda.torch._tracing import hide_from_dynamo


def _capability(index: int) -> dict[str, Any]:
    lacking = () if runtime().limits.float64 else (torch.float64, torch.complex128)
    return {"supported_dtypes": {dtype for dtype in TORCH_DTYPES.values() if dtype not in lacking}}


_ANSWERS: dict[str, Any] = {
    "isAllocatorInitialized": _device.is_initialized,
    "emptyCache": _device.empty_cache,
    "emptyHostCache": lambda: None,
    "getDefaultGenerator": lambda index: _device.default_generators[0],
    "getDeviceCapability": _capability,
    "getDeviceStats": _device.memory_stats_as_nested_dict,
    "getMemoryInfo": _device.mem_get_info,
    "getStream": _device.current_stream,
    "resetPeakStats": _device.reset_peak_memory_stats,
    "resetAccumulatedStats": _device.reset_accumulated_memory_stats,
    "synchronizeDevice": _device.synchronize,
}
for _name, _function in _ANSWERS.items():
    setattr(torch._C, f"_accelerator_{_name}", hide_from_dynamo(_function))

_data_parallel: Any = sys.modules[torch.nn.DataParallel.__module__]
_available_type, _forward = _data_parallel._get_available_device_type, torch.nn.DataParallel.forward


def _type_to_spread_over() -> str | None:
    """DataParallel would move a model from the CPU to our one device. With none, it leaves the model where it is."""
    return None if (kind := _available_type()) == DEVICE.type else kind


def _forward_on_either(self: Any, *inputs: Any, **kwargs: Any) -> Any:
    """As on one GPU, a model on the device takes its inputs from anywhere."""
    if not self.device_ids and getattr(next(self.module.parameters(), None), "device", None) == DEVICE:
        inputs, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), (inputs, kwargs))
    return _forward(self, *inputs, **kwargs)


_data_parallel._get_available_device_type = _type_to_spread_over
torch.nn.DataParallel.forward = _forward_on_either  # type: ignore[method-assign]
