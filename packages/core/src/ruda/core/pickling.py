"""Keeps pickles loading after a class has moved. They name the module that it had when they were made."""

import functools
import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any


def _class_in(module: str, name: str) -> Any:
    # Tools that search every loaded module ask for the likes of `__file__`, which must import nothing.
    if not name[0].isupper():
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


def forward_modules(package: str, moves: Mapping[str, str]) -> None:
    """Let each old module of `package` give the classes of the new one, which is imported only then.

    `moves` maps old names to new ones, both within `package`. It must also list an old module's parents that are gone.
    """
    for old, new in moves.items():
        module = sys.modules[f"{package}.{old}"] = types.ModuleType(f"{package}.{old}")
        vars(module).update(__path__=[], __getattr__=functools.partial(_class_in, f"{package}.{new}"))
