"""Launches that are queued together again and again, so that a back end can bind them once."""

from __future__ import annotations

import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ruda.kernels._ir import Triple
from ruda.kernels._runtime.compiler import Program

if TYPE_CHECKING:
    from ruda.kernels._runtime.queue import Queue


class Command(NamedTuple):
    """A launch. `slots` are the positions of its buffers among those that its list is given."""

    program: Program
    grid: Triple
    slots: Sequence[int]
    work: float


def changed(before: Iterable[Any] | None, now: Sequence[Any]) -> Iterator[int]:
    """The positions at which `now` differs from `before`, which are all if that is not known."""
    positions = range(len(now))
    return iter(positions) if before is None else itertools.compress(positions, map(operator.ne, before, now))


class CommandList:
    """Launches in order. This class sends them one by one, and a back end's `_command_list` may give a faster one.

    Each time they are given `buffers`, by slot, and the packed `arguments` of each command, whose length never
    changes. A list keeps no buffer beyond the work that uses it.
    """

    def __init__(self, queue: Queue, commands: Sequence[Command]) -> None:
        self._queue, self.commands = queue, commands
        self.work = sum(command.work for command in commands)
        self._is_ready = False

    def is_ready(self) -> bool:
        """Whether every kernel has been compiled. Nothing may be sent before this has said so."""
        if not self._is_ready and all(command.program.build is None for command in self.commands):
            self._prepare()
            self._is_ready = True
        return self._is_ready

    def _prepare(self) -> None:
        """Called without the launch lock, once the kernels are there. It may wait, and may be called again."""

    def send(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        """Queue every launch. Calls are serialised."""
        for (program, grid, slots, _), packed in zip(self.commands, arguments, strict=True):
            self._queue._enqueue(program, grid, [buffers[slot] for slot in slots], packed)

    def send_timed(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> Callable[[], list[float]]:
        """`send`. Once the queue has finished, the result gives the seconds that each launch took, or NaN."""
        queue, events, times = self._queue, [], []
        has_timestamps, began = queue._clock.is_trusted, time.perf_counter()

        def mark() -> None:
            events.append(queue._event())
            if not has_timestamps:
                queue._wait_behind(events[-1], self.work)
                times.append(time.perf_counter())

        mark()
        for (program, grid, slots, _), packed in zip(self.commands, arguments, strict=True):
            queue._enqueue(program, grid, [buffers[slot] for slot in slots], packed)
            mark()

        def seconds() -> list[float]:
            if not has_timestamps:
                return [end - start for start, end in itertools.pairwise(times)]
            return queue._clock.spans(events, time.perf_counter() - began) or [math.nan] * len(arguments)

        return seconds


class Chain(CommandList):
    """Lists that take the same buffers, and are sent one after another."""

    def __init__(self, queue: Queue, lists: Sequence[CommandList]) -> None:
        super().__init__(queue, [command for each in lists for command in each.commands])
        self._lists = lists

    def is_ready(self) -> bool:
        return all(each.is_ready() for each in self._lists)

    def send(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        remaining = iter(arguments)
        for each in self._lists:
            each.send(buffers, list(itertools.islice(remaining, len(each.commands))))
