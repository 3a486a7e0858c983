"""Devices, runtimes and tensors. The kernel language is `ruda.kernels.dsl`."""

from ruda.core import __version__ as __version__
from ruda.core.pickling import forward_modules as _forward_modules
from ruda.kernels._log import configure_logging as _configure_logging
from ruda.kernels._runtime.device import Device, Limits
from ruda.kernels._runtime.interface import Runtime, Stats
from ruda.kernels._runtime.interop import runtime_for
from ruda.kernels._runtime.selection import devices, get_runtime, synchronize, use
from ruda.kernels._tensor.checks import require
from ruda.kernels._tensor.creation import (
    TensorLike,
    arange,
    asarray,
    empty,
    empty_like,
    full,
    full_like,
    ones,
    ones_like,
    tensors,
    zeros,
    zeros_like,
)
from ruda.kernels._tensor.exchange import from_dlpack
from ruda.kernels._tensor.operator import Operator, operator
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels._tensor.traits import Padded, Traits
from ruda.kernels.graph._jit.jitted import jit

__all__ = [
    "Device",
    "Limits",
    "Operator",
    "Padded",
    "Runtime",
    "Stats",
    "Tensor",
    "TensorLike",
    "Traits",
    "arange",
    "asarray",
    "devices",
    "empty",
    "empty_like",
    "from_dlpack",
    "full",
    "full_like",
    "get_runtime",
    "jit",
    "ones",
    "ones_like",
    "operator",
    "require",
    "runtime_for",
    "synchronize",
    "tensors",
    "use",
    "zeros",
    "zeros_like",
]

_configure_logging()
_forward_modules(
    __name__,
    {f"_skeletons{rest}": "skeletons.gemm.strategy" for rest in ("", ".gemm", ".gemm.tensor", ".gemm.tensor.recipe")},
)
