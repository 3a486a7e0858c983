"""Nested Python data around device values: taking it apart, and putting it together again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any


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
