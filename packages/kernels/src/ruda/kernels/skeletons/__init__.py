"""The loops that operators are written on. Each has a CPU and a GPU schedule. See `docs/contributors/architecture.md`.

The entry points are here. Each skeleton's own package has the rest of its parts.
"""

import lazy_loader as _lazy_loader

# The exports are in __init__.pyi. Each is loaded at its first use, so a program pays only for what it calls.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
