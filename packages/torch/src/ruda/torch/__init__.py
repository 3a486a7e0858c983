"""Importing this registers the PyTorch device "ruda", on the runtime that `RUDA_RUNTIME` selects.

It wraps `UntypedStorage`, tensor printing, the start of a backward pass, the choice of `torch.compile`'s back end,
`torch.accelerator`, the profiler, Adam's step, the futures of collectives and the pickling of generators. Programs on
the CPU run as before.
"""

from ruda.core import __version__ as __version__
from ruda.torch import _requirement  # noqa: F401

# isort: split
from ruda.torch import _accelerator, _aten, _autocast, _autograd, _distributed, _fallback, _patches  # noqa: F401

# isort: split
from ruda.torch import _adam, _compile, _libraries, _pinning, _profiler, _scaler, _self_check  # noqa: F401
from ruda.torch._deformable import deform_conv2d

__all__ = ["deform_conv2d"]
