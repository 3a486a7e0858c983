"""Streams and events. The device has one queue, which runs in order, so every stream is that one and none need wait."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import torch

from ruda.core import RudaError
from ruda.kernels.storage import Mark
from ruda.torch._errors import translated
from ruda.torch._stand_ins import stand_in
from ruda.torch._tensors import DEVICE, check_device, is_initialized, runtime
from ruda.torch._tracing import hide_from_dynamo, hide_methods


@hide_from_dynamo
def check(device: Any) -> None:
    """`device` is what `torch.cuda`'s functions take: None or -1 for the current one, an index, a name or a device."""
    if device is not None and device != -1:
        check_device(torch.device(DEVICE.type, device) if isinstance(device, int) else torch.device(device))


@contextlib.contextmanager
def _waiting() -> Iterator[None]:
    try:
        yield
    except RudaError as error:
        raise translated("synchronize", error) from error


@hide_from_dynamo
def synchronize(device: Any = None) -> None:
    if is_initialized():
        with _waiting():
            runtime().synchronize()


@hide_methods
class Event(torch._C.Event):
    """A point in the device's queue.

    It times by the device's clock. Where a driver's is wrong, recording a timed event waits and reads the host's.
    """

    def __new__(cls, device: Any = None, **options: bool) -> Self:
        return super().__new__(cls, DEVICE, **options)

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **options: bool) -> None:
        check(device)
        self._is_timed = enable_timing
        self._mark: Mark | None = None

    def record(self, stream: Any = None) -> None:
        # A program that stays on the CPU records events too, as in a distributed checkpoint.
        if self._is_timed or is_initialized():
            self._mark = Mark(runtime(), is_timed=self._is_timed)

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return self._mark is None or self._mark.is_passed()

    def synchronize(self) -> None:
        if self._mark is not None:
            with _waiting():
                self._mark.wait()

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds. It waits for both events."""
        if not (self._is_timed and isinstance(end_event, Event) and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._mark is None or end_event._mark is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        with _waiting():
            return 1e3 * self._mark.seconds_until(end_event._mark)


@hide_methods
class CudaStyleEvent(Event):
    """`torch.ruda.Event`, which takes its arguments as `torch.cuda.Event` does."""

    def __new__(cls, enable_timing: bool = False, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, enable_timing=enable_timing)

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> None:
        super().__init__(enable_timing=enable_timing)


@hide_methods
class Stream(torch._C.Stream):
    def __new__(cls, device: Any = None, priority: int = 0) -> Self:
        check(device)
        return super().__new__(cls, DEVICE)

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.priority = priority

    def query(self) -> bool:
        return not is_initialized() or Mark(runtime()).is_passed(patience=1e-3)

    def synchronize(self) -> None:
        synchronize()

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


@hide_from_dynamo
def current_stream(device: Any = None) -> Stream:
    return Stream(device)


def set_stream(stream: Any) -> None:
    pass


def stream(stream: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


stand_in(Event)
stand_in(Stream)
# Dynamo makes those of a compiled function by these names.
torch._C.Event, torch._C.Stream = torch.Event, torch.Stream  # type: ignore[misc]
