"""Importing this registers the PyTorch device "ruda", on the runtime that `RUDA_RUNTIME` selects."""

from ruda.torch import _requirement  # noqa: F401

# isort: split
from ruda.torch import (  # noqa: F401
    _accelerator,
    _aten,
    _autocast,
    _autograd,
    _compile,
    _distributed,
    _fallback,
    _patches,
)
from ruda.torch._deformable import deform_conv2d

__all__ = ["deform_conv2d"]
