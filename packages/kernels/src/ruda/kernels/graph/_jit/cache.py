"""A jitted function's recordings: which one fits a call, and whether another is worth making."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

from ruda.kernels.graph._jit.arguments import Arguments
from ruda.kernels.graph._jit.attempt import UNFIT, Attempt, Recorded

MOST_RECORDINGS = 128
# For their copies of the host's data.
MOST_BYTES = 2**28
# After so many calls in a row that nothing fitted, recording costs more than it saves, and is tried ever more seldom.
_PATIENCE = 8

_clock = itertools.count(1).__next__


class _Entry:
    """`held` has the recording, and with it the memory that it captures, until a guarded tensor is dropped."""

    __slots__ = ("_callbacks", "changed", "fixed", "held", "integers", "is_proven", "nbytes", "used")

    def __init__(self, attempt: Attempt, recorded: Recorded) -> None:
        call, guard = attempt.call, attempt.captures.guard
        self.changed, self.integers, self.held = attempt.changed, call.integers, {0: recorded}
        self.nbytes = guard.array_bytes + attempt.trace.uploaded_bytes
        self.fixed = [(at, x) for at, x in enumerate(call.integers) if at not in recorded.varying]
        self.used, self.is_proven = _clock(), False
        # A callback that is written in Python would swallow Ctrl-C.
        release = functools.partial(self.held.pop, 0)
        self._callbacks = [weakref.ref(x, release) for reference in guard.tensors if (x := reference()) is not None]


class RecordingCache:
    """The least recently used goes first. Any thread may use it: a key's entries are replaced, never changed."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[_Entry, ...]] = {}
        self._misses: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def replay(self, call: Arguments) -> Any:
        """What the function would return, or UNFIT."""
        integers = call.integers
        for entry in self._entries.get(call.key, ()):
            for at, value in entry.fixed:
                if integers[at] != value:
                    break
            else:
                if entry.changed(call.objects) is None and (recorded := entry.held.get(0)) is not None:
                    results, numbers = recorded.launch(call)
                    if results is not None:
                        entry.used = _clock()
                        if not entry.is_proven:
                            entry.is_proven = True
                            self.forgive(call)
                        return recorded.finish(call, results, numbers)
        return UNFIT

    def varying(self, call: Arguments) -> set[int]:
        """The positions of the integers that have had another value in a call like this one."""
        earlier = (entry.integers for entry in self._entries.get(call.key, ()))
        return {at for integers in earlier for at, x in enumerate(integers) if x != call.integers[at]}

    def add(self, attempt: Attempt, recorded: Recorded) -> None:
        with self._lock:
            live = [(key, x) for key, entries in self._entries.items() for x in entries if x.held]
            live.sort(key=lambda pair: -pair[1].used)
            newest = _Entry(attempt, recorded)
            kept: dict[Hashable, tuple[_Entry, ...]] = {attempt.call.key: (newest,)}
            room = MOST_BYTES - newest.nbytes
            for key, entry in live[: MOST_RECORDINGS - 1]:
                if entry.nbytes <= max(room, 0):
                    kept[key], room = (*kept.get(key, ()), entry), room - entry.nbytes
            self._entries = kept

    def missed(self, call: Arguments, count: int = 1) -> int:
        """How many calls like this one have found nothing, or 0 if this one had better not be recorded."""
        with self._lock:
            key = _situation(call)
            misses = self._misses[key] = self._misses.pop(key, 0) + count
            if len(self._misses) > MOST_RECORDINGS:
                del self._misses[next(iter(self._misses))]
        return misses if misses <= _PATIENCE or misses.bit_count() == 1 else 0

    def refuse(self, call: Arguments) -> None:
        """The call could not be kept. A second failure uses up the patience."""
        self.missed(call, _PATIENCE // 2 - 1)

    def forgive(self, call: Arguments) -> None:
        with self._lock:
            self._misses.pop(_situation(call), None)


def _situation(call: Arguments) -> Hashable:
    """The layers of a model are told apart, though they share a method and a key."""
    return call.key, *map(id, call.objects)
