"""The error for a name that NumPy may have, and `ruda.array` has not."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def explaining(module: str, load: Callable[[str], Any] | None = None) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which leaves the names that it exports to `load`."""

    def attribute(name: str) -> Any:
        ours = sys.modules[module]
        if load is not None and name in ours.__all__:
            return load(name)
        message, like = f"module {module!r} has no attribute {name!r}", module.replace("ruda.array", "numpy")
        if not name.startswith("_") and name in dir(importlib.import_module(like)):
            message += f"; {like}.{name} works on the host, so import numpy, and give it x.numpy() for an Array x"
        raise AttributeError(message, name=name, obj=ours)

    return attribute
