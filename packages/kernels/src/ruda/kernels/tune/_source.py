"""Hashes of the code that a winner was measured with. They are the same in every process."""

import contextlib
import enum
import functools
import hashlib
import inspect
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ruda.kernels._runtime import cache
from ruda.kernels.dsl._kernel import Kernel
from ruda.kernels.dsl._structs import _global_names, members
from ruda.kernels.tune._tunables import Tunable, TunableSet

_CONSTANTS = (int, float, complex, str, bytes, range, type(None), np.generic, np.dtype)


@functools.cache
def library_hash() -> str:
    """Of the source of every installed part of ruda, imported or not."""
    parts: dict[str, Path] = {}
    for root in sys.modules["ruda"].__path__:
        for marker in Path(root).glob("*/__init__.py"):
            parts.setdefault(marker.parent.name, marker.parent)
    digest = hashlib.sha256()
    for _, part in sorted(parts.items()):
        for path in sorted(part.rglob("*.py")):
            with contextlib.suppress(OSError):
                digest.update(os.fsencode(path.relative_to(part.parent)) + path.read_bytes())
    return digest.hexdigest()


def code_hash(tunables: TunableSet) -> str:
    """Of a user's candidates and what they refer to. `library_hash` covers ruda's own sets."""
    if _package(_innermost(tunables.inputs)) == "ruda":
        return ""
    walk = _Walk()
    walk.adopt(tunables.candidates)
    return cache.key(tunables.tolerance, *walk.describe(tunables.candidates))


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def _instructions(constant: Any) -> object:
    """A code object without its file and lines, so that moving a function or commenting it changes nothing."""
    if isinstance(constant, types.CodeType):
        return constant.co_code, constant.co_names, constant.co_varnames, [*map(_instructions, constant.co_consts)]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


class _Walk:
    """Follows references through the user's code, and stops at libraries that define no candidate or kernel."""

    def __init__(self) -> None:
        self._adopted: set[str] = set()
        # The values keep their ids from being used again.
        self._seen: dict[tuple[object, ...], object] = {}

    def adopt(self, function: Any) -> None:
        """Count the package that defines `function` as the user's, even if it is installed."""
        self._adopted.add(_package(_innermost(function)))

    def _is_users(self, thing: Any) -> bool:
        package = _package(thing)
        if package == "ruda":
            return False
        if package in self._adopted:
            return True
        file = str(getattr(sys.modules.get(package), "__file__", ""))
        return package not in sys.stdlib_module_names and "site-packages" not in file and "dist-packages" not in file

    def describe(self, thing: Any, names: tuple[str, ...] = (), constants: bool = True) -> Iterator[object]:
        """`names` are those that the referring code uses, which may be attributes of a module.

        Inside what is mutable only code counts, not `constants`: the rest may be a log or a counter.
        """
        if isinstance(thing, (enum.Enum, *_CONSTANTS)):
            if constants:
                yield repr(thing)
            return
        visit = id(thing), constants, names if isinstance(thing, types.ModuleType) else ()
        if visit in self._seen:
            return
        self._seen[visit] = thing
        if isinstance(thing, types.FunctionType):
            yield from self._function(thing)
            return
        parts, is_fixed = self._parts(thing, names)
        constants = constants or isinstance(thing, Tunable)
        for part in parts:
            yield from self.describe(part, names, constants and is_fixed)

    def _function(self, function: types.FunctionType) -> Iterator[object]:
        names = tuple(_global_names(function.__code__))
        referred = [getattr(function, "__wrapped__", None) or getattr(function, "_formula", None)]
        # A wrapper borrows the module of what it wraps, so ask its globals where it was written.
        home = sys.modules.get(function.__globals__.get("__name__", ""), function)
        if _package(home) == "ruda" and referred[0] is not None:
            self.adopt(referred[0])  # A device function, or a fused formula.
        if self._is_users(home):
            yield _instructions(function.__code__)
            referred += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
            referred += [function.__globals__[name] for name in names if name in function.__globals__]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):
                    referred.append(cell.cell_contents)
        else:
            yield function.__module__, function.__qualname__
        for thing in referred:
            yield from self.describe(thing, names)

    def _parts(self, thing: Any, names: tuple[str, ...]) -> tuple[list[Any], bool]:
        """What `thing` refers to, and whether that stays the same while a program runs."""
        if isinstance(thing, Tunable):
            self.adopt(thing.run)
            return [thing.name, thing.run, thing.accepts], True
        if isinstance(thing, Kernel):
            self.adopt(thing._function)
            return [thing._function, thing._flags], True
        if isinstance(thing, functools.partial):
            return [thing.func, *thing.args, *thing.keywords, *thing.keywords.values()], True
        if isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__], True
        if isinstance(thing, staticmethod | classmethod):
            return [thing.__func__], True
        if isinstance(thing, property):
            return [thing.fget], True
        if isinstance(thing, types.ModuleType):
            used = [vars(thing)[name] for name in names if name in vars(thing)]
            return (used if self._is_users(thing) else [part for part in used if isinstance(part, Kernel)]), True
        if isinstance(thing, type):
            if not self._is_users(thing):
                return [thing.__qualname__], True
            own = [part for name, part in vars(thing).items() if callable(part) or not name.startswith("__")]
            return [*thing.__bases__, *own], True
        if isinstance(thing, list | dict):
            return list(thing.values() if isinstance(thing, dict) else thing), False
        if (fields := members(thing)) is not None:
            return [type(thing), *fields.values()], True
        if self._is_users(type(thing)):
            return [type(thing), *getattr(thing, "__dict__", {}).values()], False
        return [inspect.getattr_static(thing, "__wrapped__", None)], True
