"""The threads on which kernels compile side by side, and the line of progress that a long wait for them shows."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ruda.core import DeviceError, OptionError, RudaError
from ruda.kernels._runtime import process

_MOST_JOBS = 8
# A compiler takes up to a quarter of this.
_CAP_BYTES_PER_JOB = 2**30
_MEMORY_CAPS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
# Python runs no further ahead than this many compiles for each thread, since an exit waits for them.
_AHEAD_PER_JOB = 8
_QUIET_SECONDS, _PAUSE_SECONDS, _REDRAW_SECONDS = 1.5, 1.0, 0.1


def jobs() -> int:
    """How many kernels may compile at once. With 0, each compiles in the call that needs it."""
    if setting := os.environ.get("RUDA_COMPILE_JOBS", "").strip():
        if not setting.isdecimal():
            raise OptionError(f"RUDA_COMPILE_JOBS must be a whole number, got {setting!r}")
        return int(setting)
    # A thread reserves about 70 MiB of address space.
    if process.has_address_limit():
        return 0
    most = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_JOBS)
    for cap in _MEMORY_CAPS:
        with contextlib.suppress(OSError, ValueError):
            most = min(most, int(Path(cap).read_text()) // _CAP_BYTES_PER_JOB)
    return max(most, 1)


class Failure(NamedTuple):
    """An error that may be raised many times. The exception itself would keep its callers' tensors alive."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: BaseException, name: str) -> Failure:
        if isinstance(error, RudaError):
            return cls(type(error), str(error))
        return cls(DeviceError, f"{name} did not run, because of {error!r}")

    def error(self) -> Exception:
        return self.kind(self.message)


class _Spell:
    """A run of compiles with no long pause between them, which the progress line counts."""

    began = ended = -_PAUSE_SECONDS
    started = 0


class Compile:
    """A job for one of the threads. It is no `Future`, whose lock Ctrl-C can leave held, so that it never finishes."""

    def __init__(self, name: str, job: Callable[[], Any]) -> None:
        self.name, self.is_done, self._job = name, False, job
        self._result: Any = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            if not process.is_ending_on_ctrl_c():
                self._result = self._job()
        except Exception as error:
            self._result = Failure.of(error, self.name)
        finally:
            self.is_done, _Spell.ended = True, time.monotonic()
            self._running.release()

    def wait(self) -> None:
        """Ctrl-C ends the wait, and the compile goes on."""
        with contextlib.ExitStack() as stack:
            show = None
            while not self.is_done:
                if show is None and time.monotonic() > _Spell.began + _QUIET_SECONDS:
                    show = stack.enter_context(_progress_line())
                if show is not None:
                    show(self.name)
                if self._running.acquire(timeout=_REDRAW_SECONDS):
                    self._running.release()

    def result(self) -> Any:
        """What the finished job gave. One that was skipped runs now: an `atexit` function may be saving results."""
        if isinstance(self._result, Failure):
            raise self._result.error()
        return self._job() if self._result is None else self._result


_begun: list[Compile] = []
_line_lock = threading.Lock()


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="ruda-compile")


def _unfinished() -> list[Compile]:
    return [each for each in _begun if not each.is_done]


def start(name: str, job: Callable[[], Any]) -> Compile | None:
    """Begin to compile the kernel `name` on another thread. None means that the caller must run `job` itself."""
    if not (count := jobs()):
        return None
    _begun[:] = ahead = _unfinished()
    if len(ahead) >= count * _AHEAD_PER_JOB:
        ahead[0].wait()
    if not ahead and (now := time.monotonic()) > _Spell.ended + _PAUSE_SECONDS:
        _Spell.began, _Spell.started = now, 0
    compiling = Compile(name, job)
    try:
        _threads(count).submit(compiling.run)
    except RuntimeError:  # The interpreter is shutting down, or may start no more threads.
        return None
    _Spell.started += 1
    _begun.append(compiling)
    return compiling


@contextlib.contextmanager
def _progress_line() -> Iterator[Callable[[str], None]]:
    """Gives what draws the line for a kernel's name. It is erased at the end, before the program prints again."""
    # A program that has replaced the stream may be drawing progress of its own there.
    stream = sys.__stderr__
    is_ours = stream is sys.stderr and stream is not None and not stream.closed and stream.isatty()
    if not (is_ours and _line_lock.acquire(blocking=False)):
        yield lambda _: None
        return
    try:
        # These are slow to import.
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        def show(name: str) -> None:
            done, seconds = _Spell.started - len(_unfinished()), time.monotonic() - _Spell.began
            text = f"ruda: compiling kernels for the cache, {done} of {_Spell.started} in {seconds:.0f} s: {name}"
            line.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

        console = Console(file=stream)
        with Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        ) as line:
            yield show
    finally:
        _line_lock.release()
