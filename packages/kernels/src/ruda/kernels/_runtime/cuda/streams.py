"""Other libraries' streams, and the order of their work and ours on memory that both use."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ruda.core import DeviceError
from ruda.kernels._runtime.loan import Loan
from ruda.kernels._runtime.tensor_maps import libcuda

if TYPE_CHECKING:
    from ruda.kernels._runtime.cuda.runtime import CudaRuntime

# How the driver, DLPack and the array interface name the default stream, and each thread's own.
DEFAULT_STREAM, PER_THREAD_STREAM = 1, 2
_EVENT_WITHOUT_TIMING = 2
_REMEMBERED_STREAMS = 8

_lock = threading.RLock()


def call(name: str, *args: Any) -> None:
    """The driver functions that PyCUDA does not offer, or not for another library's stream."""
    if status := getattr(libcuda(), name)(*args):
        raise DeviceError(f"{name} failed with CUDA error {status}; is the memory or the stream still alive?")


def order(first: int, then: Iterable[int]) -> None:
    """Make the streams `then` wait for the work that `first` has so far. Their context must be current."""
    # PyCUDA does not show an event's handle. The driver keeps a destroyed event until it has happened.
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), _EVENT_WITHOUT_TIMING)
    try:
        call("cuEventRecord", event, ctypes.c_void_p(first))
        for stream in then:
            call("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
    finally:
        call("cuEventDestroy_v2", event)


def handle_of(stream: Any) -> int | None:
    """The driver's handle of a stream of PyCUDA, PyTorch, CuPy or any library with `__cuda_stream__`."""
    is_pycudas = isinstance(stream, getattr(sys.modules.get("pycuda.driver"), "Stream", ()))
    if is_pycudas:
        handle = stream.handle
    elif hasattr(stream, "__cuda_stream__") and not isinstance(stream, type):
        # In its first draft, the protocol had an attribute.
        protocol = stream.__cuda_stream__
        _, handle = protocol() if callable(protocol) else protocol
    else:
        # Arrays and allocations have a `ptr` too, and CuPy's events can be synchronised.
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None) if hasattr(stream, "wait_event") else None)
    return (handle or DEFAULT_STREAM) if isinstance(handle, int) else None


def _current_streams(index: int) -> dict[int, Any]:
    """The streams that PyTorch and CuPy would now use on a device from this thread, by their handles."""
    found = []
    if (torch := sys.modules.get("torch.cuda")) and torch.is_initialized():
        found.append(torch.current_stream(index))
    if cupy := sys.modules.get("cupy.cuda"):
        found.append(cupy.get_current_stream(index))
    return {handle: stream for stream in found if (handle := handle_of(stream))}


class StreamLoan(Loan):
    """Around each piece of our work on the memory, our stream and the other libraries' wait for each other.

    Theirs are the default stream, one that is `named` for the memory's whole life, and those that were lately current
    when we used it. CuPy destroys a stream that is dropped, so the loan holds those. Any other stream may be gone at
    any time, so while a user of the memory has such a one, the host waits for the whole device instead.
    """

    def __init__(self, owner: object, runtime: CudaRuntime, named: int = DEFAULT_STREAM) -> None:
        super().__init__(owner)
        self._runtime, self._ours = runtime, runtime._stream_number
        self._lasting = {DEFAULT_STREAM, named}
        self._held: dict[int, Any] = {}
        self._strangers: list[weakref.ref[Any]] = []

    def hold(self, streams: dict[int, Any]) -> None:
        """Follow these streams too. Each is by its handle, with an object that keeps it alive."""
        with _lock:
            self._held = {handle: each for handle, each in self._held.items() if handle not in streams} | streams

    def hold_current(self) -> None:
        context = self._runtime.context
        if context.is_primary and (current := _current_streams(context.index)):
            self.hold(current)

    def follows(self, stream: int) -> bool:
        return stream == self._ours or stream in self._lasting or stream in self._held

    def add_stranger(self, user: object) -> None:
        """As long as `user` lives, the memory is used on streams that we cannot hold."""
        with _lock:
            self._strangers.append(weakref.ref(user))

    def _theirs(self, held: dict[int, Any]) -> set[int]:
        return (self._lasting | held.keys()) - {self._ours}

    def before(self) -> None:
        self.hold_current()
        # This keeps the streams alive, whatever another thread does to the loan.
        held = self._held
        if theirs := self._theirs(held):
            with self._runtime._doing("ordering two streams"):
                for stream in theirs:
                    order(stream, [self._ours])
        if len(held) > _REMEMBERED_STREAMS:
            oldest = list(held)[:-_REMEMBERED_STREAMS]
            with _lock:
                self._held = {handle: each for handle, each in self._held.items() if handle not in oldest}
        if self._strangers:
            gone = [user for user in self._strangers if user() is None]
            self._runtime._wait_for_all_streams()
            with _lock:
                self._strangers = [user for user in self._strangers if user not in gone]

    def after(self) -> None:
        held = self._held
        if theirs := self._theirs(held):
            with self._runtime._doing("ordering two streams"):
                order(self._ours, theirs)
        if self._strangers:
            self._runtime._drain()
