"""Times each launch that a thread makes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from ruda.kernels._ir import Triple
from ruda.kernels._runtime.commands import Command, CommandList
from ruda.kernels._runtime.compiler import Program
from ruda.kernels._runtime.queue import Queue

# Gives the name and the seconds of each of some launches, once they are done.
Timings: TypeAlias = Callable[[], list[tuple[str, float]]]

_lock = threading.RLock()


class _Timed(CommandList):
    """Another list, which is sent once, and timed."""

    def __init__(self, other: CommandList) -> None:
        super().__init__(other._queue, other.commands)
        self._other = other
        self.seconds: Callable[[], list[float]] = list

    def send(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        self.seconds = self._other.send_timed(buffers, arguments)

    def timings(self) -> list[tuple[str, float]]:
        pairs = zip(self.commands, self.seconds(), strict=False)
        return [(command.program.function.name, seconds) for command, seconds in pairs]


@contextlib.contextmanager
def timed_launches(queue: Queue, listen: Callable[[Timings], object]) -> Iterator[None]:
    """In here, `listen` hears of this thread's launches as they are queued. Leaving waits for them."""
    thread = threading.get_ident()

    def timed_list(commands: CommandList, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        if threading.get_ident() == thread:
            commands = _Timed(commands)
            listen(commands.timings)
        launch_list(commands, buffers, arguments)

    def timed_launch(
        program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes, work: float, shared: bool = True
    ) -> None:
        # The usual path raises the error of a compile that has failed.
        if threading.get_ident() != thread or queue._finish(program) or queue._last_writers(buffers):
            launch(program, grid, buffers, scalars, work, shared)
        else:
            timed_list(CommandList(queue, [Command(program, grid, range(len(buffers)), work)]), buffers, [scalars])

    # Shadowing the methods for a while leaves every other call without a test to pay for.
    shadows = {"_launch": timed_launch, "_launch_list": timed_list}
    with _lock:
        launch, launch_list = queue._launch, queue._launch_list
        outer = {name: vars(queue)[name] for name in shadows if name in vars(queue)}
        try:
            vars(queue).update(shadows)
            yield
        finally:
            for name in shadows:
                vars(queue).pop(name, None)
            vars(queue).update(outer)
    queue._drain()


def timings(queue: Queue, call: Callable[[], object]) -> list[tuple[str, float]]:
    """Run `call` and wait for its launches: the name and the seconds of each."""
    sent: list[Timings] = []
    with timed_launches(queue, sent.append):
        call()
    return [pair for each in sent for pair in each()]
