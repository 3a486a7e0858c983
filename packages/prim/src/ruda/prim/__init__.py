"""Parallel primitives. Where the docs are silent, they behave like NumPy's."""

import lazy_loader as _lazy_loader

from ruda.core.pickling import forward_modules as _forward_modules

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_forward_modules(__name__, {"_prelu": "_elementwise.prelu"})
