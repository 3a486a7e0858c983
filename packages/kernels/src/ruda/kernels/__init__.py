"""Devices, runtimes and tensors. The kernel language is `ruda.kernels.dsl`."""

from ruda.kernels._log import configure_logging as _configure_logging
from ruda.kernels._runtime.device import Device, Limits
from ruda.kernels._runtime.interface import Runtime, Stats
from ruda.kernels._runtime.interop import runtime_for
from ruda.kernels._runtime.selection import devices, get_runtime, synchronize, use
from ruda.kernels._tensor.creation import (
    arange,
    asarray,
    empty,
    empty_like,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from ruda.kernels._tensor.tensor import Tensor

__all__ = [
    "Device", "Limits", "Runtime", "Stats", "Tensor", "arange", "asarray", "devices", "empty", "empty_like", "full",
    "full_like", "get_runtime", "ones", "ones_like", "runtime_for", "synchronize", "use", "zeros", "zeros_like",
]  # fmt: skip

_configure_logging()
