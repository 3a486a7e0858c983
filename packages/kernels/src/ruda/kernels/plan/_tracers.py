"""How the layers below `ruda.kernels.graph` learn that a thread's operators are to be listed, and not run."""

import contextlib
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from ruda.core import RudaError

# The `Trace` of each thread that has one. A warm call tests only whether this is empty.
tracers: dict[int, Any] = {}


class TraceError(RudaError):
    """A function that is being traced does what no replay could repeat."""


def current_tracer() -> Any:
    return tracers.get(get_ident())


def traced_draw(function: Callable[[], int]) -> int:
    """The number that `function` gives. If this thread is being traced, each replay calls it again."""
    return function() if (trace := current_tracer()) is None else trace.draw(function)


def is_tracing() -> bool:
    """Whether this thread's operators are being listed, as under `jit`, so that no value can be read."""
    return current_tracer() is not None


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Operators run at once in here, even under `jit`: to make a table, to tune, or to make state that is kept."""
    trace = tracers.pop(get_ident(), None)
    try:
        yield
    finally:
        if trace is not None:
            tracers[get_ident()] = trace


def refuse_if_traced(action: str) -> None:
    """Raise, if `jit` is recording this thread, that a jitted function cannot do `action`."""
    if tracers and (trace := current_tracer()) is not None:
        trace.refusal = TraceError(
            f"a jitted function cannot {action}, since it is recorded once and then replayed on other values. "
            "Return the tensor and do that outside, or choose on the device with prim.where"
        )
        raise trace.refusal
