"""What a traced function has done in Python: undoing it, or making the stand-ins that it kept real."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ruda.kernels._runtime.pool import Storage
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl._fingerprint import is_value
from ruda.kernels.graph._jit.guard import MISSING, cell_contents
from ruda.kernels.graph._numbers import Variable, pinned


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def differ(a: Any, b: Any) -> bool:
    """Whether two lists, or two dicts, have other members."""
    return len(a) != len(b) or not all(map(operator.is_, _flat(a), _flat(b)))


def _is_note(entry: Any) -> bool:
    """Whether it holds no tensor, array or other object."""
    return (
        all(map(_is_note, _flat(entry)))
        if isinstance(entry, tuple | list | dict)
        else isinstance(entry, type) or is_value(entry)
    )


def _set(owner: Any, name: str, value: Any) -> None:
    kind: Any = type if isinstance(owner, type) else object
    if value is not MISSING:
        kind.__setattr__(owner, name, value)
    else:
        kind.__delattr__(owner, name)


class Snapshot:
    """The state that a function can reach, as it was before a call."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._logs: dict[int, tuple[list[Any], int]] = {}
        self._memos: list[tuple[Any, int, str]] = []

    def _add(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        old = read()
        self._undo.append(lambda: read() is old or write(old))

    def add_cell(self, cell: Any) -> None:
        self._add(functools.partial(cell_contents, cell), functools.partial(_set, cell, "cell_contents"))

    def add_slot(self, owner: Any, name: str) -> None:
        self._add(lambda: getattr(owner, name, MISSING), functools.partial(_set, owner, name))

    def add_variable(self, scope: dict[str, Any], name: str) -> None:
        self._add(
            lambda: scope.get(name, MISSING), lambda x: scope.pop(name) if x is MISSING else scope.update({name: x})
        )

    def add_attributes(self, owner: Any) -> None:
        old = dict(vars(owner))

        def undo() -> None:
            for name in {*old, *vars(owner)}:
                if vars(owner).get(name, MISSING) is not old.get(name, MISSING):
                    _set(owner, name, old.get(name, MISSING))

        self._undo.append(undo)

    def add_container(self, container: Any, collection: Any) -> None:
        """`collection` is its built-in base class. It raises AttributeError if that is immutable."""
        clear, fill = collection.clear, getattr(collection, "extend", None) or collection.update
        old = dict(container) if isinstance(container, dict) else list(container)
        self._undo.append(lambda: differ(container, old) and (clear(container), fill(container, old)))

    def add_array(self, array: Any, data: bytes) -> None:
        old = np.frombuffer(data, array.dtype).reshape(array.shape)
        self._undo.append(lambda: None if array.tobytes() == data else np.copyto(array, old))

    def add_log(self, log: list[Any]) -> None:
        if id(log) not in self._logs:
            self._logs[id(log)] = log, len(log)
            self.add_container(log, list)

    def add_memo(self, function: Any, label: str) -> None:
        """A function under `functools.lru_cache`. What it remembers cannot be seen, or undone."""
        self._memos.append((function, function.cache_info().misses, label))

    def unguarded_change(self) -> str | None:
        """Where something has been kept that is more than a note of the call."""
        if not all(_is_note(log[length:]) for log, length in self._logs.values()):
            return "a list that it appends to"
        return next(
            (f"the cache of {label}" for f, misses, label in self._memos if f.cache_info().misses > misses), None
        )

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for function, misses, _ in self._memos:
            if function.cache_info().misses > misses:
                function.cache_clear()


def _alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [x for reference in references if (x := reference()) is not None]


def surviving_tensors(placeholders: list[weakref.ref[Storage]]) -> list[Tensor]:
    """The tensors on any of these that something still holds. Only then is the heap searched, which is slow."""
    for generation in (1, 2):
        if _alive(placeholders):
            gc.collect(generation)
    alive = _alive(placeholders)
    return [x for x in gc.get_referrers(*alive) if issubclass(type(x), Tensor)] if alive else []


def become(stand_in: Tensor, real: Tensor) -> None:
    stand_in._storage, stand_in._layout, stand_in._offset = real._storage, real._layout, real._offset


def replace_variables(variables: list[weakref.ref[Variable]]) -> None:
    """Put its number wherever a finished trace's variable has been stored. One in a tuple goes on acting as that."""
    alive = _alive(variables)
    ids = set(map(id, alive))
    for holder in gc.get_referrers(*alive) if alive else ():
        if type(holder) is list:
            for at in [at for at, x in enumerate(holder) if id(x) in ids and holder is not alive]:
                holder[at] = pinned(holder[at])
        elif type(holder) is types.CellType:
            holder.cell_contents = pinned(holder.cell_contents)
        else:
            with contextlib.suppress(TypeError):
                names = holder if isinstance(holder, dict) else vars(holder)
                for name in [name for name, x in names.items() if id(x) in ids]:
                    names[name] = pinned(names[name])
