"""NumPy on the device: `import ruda.array as xp`. It is a namespace of the Python Array API standard.

Each function has the signature and the behaviour of NumPy 2's of the same name, and gives `Array`s.
"""

import lazy_loader as _lazy_loader

from ruda.array import _missing
from ruda.core import __version__ as __version__

__array_api_version__ = "2025.12"

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
_load, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _missing.explaining(__name__, _load)
