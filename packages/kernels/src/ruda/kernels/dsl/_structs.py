"""Nested Python data around device values: taking it apart, and telling whether it changed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ruda.kernels.dsl._memory import Pointer, RegisterTile
from ruda.kernels.dsl._values import Value


@functools.cache
def _fields(cls: type) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def members(data: Any) -> dict[Any, Any] | None:
    """The parts of a tuple, a list or a struct, by position or name; None for anything else."""
    if isinstance(data, tuple | list):
        return dict(zip(getattr(data, "_fields", range(len(data))), data, strict=True))
    names = _fields(type(data))  # type: ignore[arg-type]
    return None if names is None else {name: getattr(data, name) for name in names}


def rebuild(data: Any, parts: list[Any]) -> Any:
    """`data` with other parts; `data` itself if none differs."""
    old = members(data) or {}
    if all(a is b for a, b in zip(old.values(), parts, strict=True)):
        return data
    if isinstance(data, tuple | list):
        return getattr(data, "_make", type(data))(parts)
    copy = object.__new__(type(data))
    for name, part in zip(old, parts, strict=True):
        object.__setattr__(copy, name, part)
    return copy


def map_leaves(function: Callable[[Any, str], Any], data: Any, name: str) -> Any:
    """Replace each leaf with `function(leaf, its name)`."""
    parts = members(data)
    if parts is None:
        return function(data, name)
    return rebuild(data, [map_leaves(function, part, f"{name}_{key}") for key, part in parts.items()])


def leaves(data: Any) -> Iterator[Any]:
    parts = members(data)
    if parts is None:
        yield data
    else:
        for part in parts.values():
            yield from leaves(part)


_PLAIN = (int, str, bytes, type(None), np.dtype, enum.Enum, type, types.ModuleType, types.GenericAlias, range)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _captured(function: types.FunctionType) -> list[Any]:
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            found.append(None)
    scope = function.__globals__
    # ruda's own globals are constants, and those of other libraries are none of our business.
    if not scope.get("__name__", "").startswith("ruda.") and "site-packages" not in scope.get("__file__", ""):
        found += [scope[name] for name in _global_names(function.__code__) if name in scope]
    return found


class _Same:
    """Keeps an object alive, and compares it by identity."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.target is self.target


def fingerprint(data: Any, path: tuple[int, ...] = (), *, captures: bool = True) -> object:
    """A hashable snapshot of everything in `data` that could steer a trace. 1, 1.0 and True all differ.

    With `captures`, a function stands for its code and the values it captures.
    """
    if isinstance(data, _PLAIN):
        return type(data), data
    if isinstance(data, Value | Pointer):
        node = data._node
        return (node.type, node.nonnegative) if node.op == "argument" else node
    if isinstance(data, float | complex | np.generic):
        return type(data), repr(data)
    if isinstance(data, np.ndarray):
        return data.dtype, data.shape, data.tobytes()
    if id(data) in path:
        return path.index(id(data))
    parts = members(data)
    inner: Any
    if parts is not None:
        inner = parts.values()
    elif isinstance(data, dict):
        inner = (part for item in data.items() for part in item)
    elif isinstance(data, set | frozenset | bytearray):
        inner = data
    elif hasattr(data, "_fingerprint"):
        return data._fingerprint
    elif isinstance(data, types.FunctionType) and captures:
        inner = (_Same(data.__code__), *_captured(data))
    elif isinstance(data, functools.partial):
        inner = (data.func, data.args, data.keywords)
    elif isinstance(data, types.MethodType):
        inner = (data.__func__, data.__self__)
    elif isinstance(data, _Same):
        return data
    elif isinstance(data, RegisterTile | types.FunctionType) or not hasattr(data, "__dict__"):
        return _Same(data)
    else:
        inner = (vars(data),)
    path = (*path, id(data))
    return type(data), tuple([fingerprint(part, path, captures=captures) for part in inner])
