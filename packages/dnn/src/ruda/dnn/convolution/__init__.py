"""Convolution over any number of spatial axes. `ruda.dnn.conv2d` and its kin wrap this layer."""

import lazy_loader as _lazy_loader

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
