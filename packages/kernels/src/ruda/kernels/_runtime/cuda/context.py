"""CUDA contexts, and the objects in them, made safe to use and to drop on any thread.

PyCUDA aborts the process if a thread ends with a context pushed, and leaks what is dropped on a thread
where its context is not current. So a context is pushed around each call, and around each release.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections import deque
from typing import Any

from ruda.kernels._runtime.cuda.devices import driver

_lock = threading.Lock()
_primaries: dict[int, Context] = {}


class Context:
    """`with context:` makes it current on this thread."""

    def __init__(self, handle: Any, index: int, is_primary: bool = False) -> None:
        self.handle, self.index, self.is_primary = handle, index, is_primary
        self.events: dict[weakref.ref[Event], Any] = {}
        self.idle_events: deque[weakref.ref[Event]] = deque()
        # What each graph owns, with the function that destroys it. That is done when the next graph is made.
        self.graphs: dict[weakref.ref[Any], list[tuple[str, Any]]] = {}
        self.dropped_graphs: deque[weakref.ref[Any]] = deque()
        self._pop, self._pid = driver().Context.pop, os.getpid()
        # `release` may run at exit, after this module's names are gone.
        self._error, self._getpid, self._suppress = driver().Error, os.getpid, contextlib.suppress

    def __enter__(self) -> None:
        self.handle.push()

    def __exit__(self, *_: object) -> None:
        self._pop()

    def release(self, objects: Any) -> None:
        """Empty a container of PyCUDA objects. A forked child, or a dead context, has nothing to free."""
        if self._getpid() == self._pid:
            with self._suppress(self._error), self:
                objects.clear()


def primary(index: int) -> Context:
    """The context that PyTorch, CuPy and CUDA's runtime also use. It is kept for the life of the process."""
    with _lock:
        if index not in _primaries:
            _primaries[index] = Context(driver().Device(index).retain_primary_context(), index, is_primary=True)
            atexit.register(_unwind, _primaries[index], os.getpid())
        return _primaries[index]


def _unwind(context: Context, owner: int) -> None:
    """Ctrl-C can strike between a push and its pop."""
    contexts = driver().Context
    while os.getpid() == owner and hash(contexts.get_current()) == hash(context.handle):
        contexts.pop()


class Buffer:
    """Device memory. `owned` holds PyCUDA's allocation, unless the memory is another library's."""

    __slots__ = ("_context", "_owned", "address")

    def __init__(self, context: Context, address: int, owned: list[Any]) -> None:
        self._context, self.address, self._owned = context, address, owned

    def __del__(self) -> None:
        if self._owned:
            self._context.release(self._owned)


class Event:
    """An event that is recycled, never destroyed. The context must be current to make one."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, context: Context) -> None:
        # A finaliser written in Python would swallow Ctrl-C, so a weak reference reports that the event is idle.
        try:
            self.handle = context.events.pop(context.idle_events.pop())
        except (IndexError, KeyError):
            self.handle = driver().Event()
        context.events[weakref.ref(self, context.idle_events.append)] = self.handle
