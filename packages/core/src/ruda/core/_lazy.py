"""Loads a package's exports as they are first used, so that a program pays only for the operators that it calls."""

import ast
import importlib
import inspect
import sys
from typing import Any


def export_lazily(package: str) -> None:
    """The exports are what the package's `if TYPE_CHECKING:` block imports, so type checkers read the same list."""
    namespace = vars(sys.modules[package])
    block = next(node for node in ast.parse(inspect.getsource(sys.modules[package])).body if isinstance(node, ast.If))
    homes = {
        alias.asname or alias.name: (str(node.module), alias.name)
        for node in block.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, own_name = homes[name]
        if module == package:
            return importlib.import_module(f"{package}.{own_name}")
        return namespace.setdefault(name, getattr(importlib.import_module(module), own_name))

    namespace.update(__getattr__=find, __dir__=lambda: sorted({*namespace, *homes}))
