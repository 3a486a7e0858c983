"""How the layers below `ruda.kernels.graph` learn that a thread's operators are to be listed, and not run."""

from threading import get_ident
from typing import Any

from ruda.core import RudaError

# The `Trace` of each thread that has one. A warm call tests only whether this is empty.
tracers: dict[int, Any] = {}


class TraceError(RudaError):
    """A function that is being traced does what no replay could repeat."""


def current_tracer() -> Any:
    return tracers.get(get_ident())


def refuse_if_traced(action: str) -> None:
    """Raise, if `jit` is recording this thread, that a jitted function cannot do `action`."""
    if tracers and (trace := current_tracer()) is not None:
        trace.refusal = TraceError(
            f"a jitted function cannot {action}, since it is recorded once and then replayed on other values. "
            "Return the tensor and do that outside, or choose on the device with prim.where"
        )
        raise trace.refusal
