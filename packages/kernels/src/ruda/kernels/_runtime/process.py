"""The two times when a driver must be left alone: in a forked child, and while the interpreter shuts down."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from ruda.core import DeviceError

# Longer than any sleep of a thread that is waiting for a device.
_GLANCE_SECONDS = 0.03
_PATIENCE_SECONDS = 5


class State:
    """Code that is about to use a driver calls `leave` if `is_over`."""

    is_over = used_a_driver = is_forked = False


def claim_driver() -> None:
    """Call before first touching a driver."""
    if State.is_over:
        leave()
    State.used_a_driver = True


def leave() -> None:
    """Raise in a forked child. At exit, stop a daemon thread for good, so never call it with a launch lock."""
    if State.is_forked:
        raise DeviceError(
            "this process was forked after its parent used a device, and drivers hang in such a child; "
            'start workers with multiprocessing.get_context("spawn")'
        )
    if threading.current_thread() is not threading.main_thread():
        threading.Event().wait()


def is_ending_on_ctrl_c() -> bool:
    """Whether a KeyboardInterrupt has reached the top of a program that has no prompt to go back to."""
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not is_interactive


def has_address_limit() -> bool:
    """Whether `ulimit -v` is set."""
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def child_environment() -> dict[str, str]:
    """For a Python that imports what this one does, even from folders that were added while it ran."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUDA_LOG": ""}


def _after_fork() -> None:
    State.is_over = State.is_forked = State.used_a_driver
    _last_calls.clear()


def at_exit(call: Callable[[], object]) -> None:
    """As `atexit.register`, but after all of its functions, which may still use a device. A forked child skips it."""
    _last_calls.append(call)


def stop_other_threads() -> None:
    """Wait for the threads that are inside ruda to reach `leave`, or to block elsewhere.

    Python ends a daemon thread that wakes during its shutdown by unwinding its stack. That aborts the process if the
    stack has C++ frames, such as PyOpenCL's or PyTorch's.
    """
    before, deadline = None, time.monotonic() + _PATIENCE_SECONDS
    while len(sys._current_frames()) > 1 and time.monotonic() < deadline:
        time.sleep(_GLANCE_SECONDS)
        now = [
            (frame, frame.f_lasti)
            for thread, frame in sys._current_frames().items()
            if thread != threading.get_ident()
            and any(outer.f_globals.get("__name__", "").startswith("ruda.") for outer, _ in traceback.walk_stack(frame))
        ]
        if now in ([], before):
            return
        before = now


class _AfterAtexit:
    """`atexit` drops its functions' arguments once it has called them all, while other threads still run."""

    def __del__(self) -> None:
        State.is_over = True
        while _last_calls:
            _last_calls.pop()()


_last_calls: list[Callable[[], object]] = []
atexit.register(id, _AfterAtexit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
