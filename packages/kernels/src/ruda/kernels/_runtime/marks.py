"""Points in a runtime's queue, for a library whose users wait for them and time them."""

import time

from ruda.core import DeviceError
from ruda.kernels._runtime.interface import Runtime


class Mark:
    """The point after all the work queued so far. Making one waits for the kernels that are still compiling."""

    def __init__(self, runtime: Runtime) -> None:
        runtime._send_backlog()
        self._runtime, self._work, self._event = runtime, runtime._queued_work, runtime._event()

    def is_passed(self, patience: float = 0) -> bool:
        """Even an idle device takes a moment to reach a new mark, for which this may wait `patience` seconds."""
        deadline = time.perf_counter() + patience
        while not (is_done := self._runtime._is_done(self._event)) and time.perf_counter() < deadline:
            time.sleep(patience / 20)
        return is_done

    def wait(self) -> None:
        self._runtime._wait_behind(self._event, self._work)

    def seconds_until(self, later: "Mark") -> float:
        """By the device's clock. It waits for both."""
        self.wait()
        later.wait()
        if (seconds := self._runtime._seconds_between(self._event, later._event)) is None:
            raise DeviceError("this runtime's queue was made without profiling, so it cannot time its work")
        return seconds
