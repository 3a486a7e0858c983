"""Hugging Face's `kernels` refuses a device that it does not know. Let in, ours keeps each layer's PyTorch code."""

from typing import Any

from ruda.torch._libraries.patching import Args, Kwargs, wrap
from ruda.torch._tensors import DEVICE


@wrap("_validate_device_type", "kernels._internals.layer.kernelize")
def _admit(validate: Any, _: None, args: Args, kwargs: Kwargs) -> None:
    if args != (DEVICE.type,):
        validate(*args, **kwargs)
