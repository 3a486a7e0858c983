"""Points in a runtime's queue, for a library whose users wait for them and time them."""

import math
import time

from ruda.kernels._runtime.interface import Runtime


class Mark:
    """The point after all the work queued so far. Making one waits for the kernels that are still compiling.

    If it `is_timed` and the queue's timestamps are of no use, it also waits for that work, and reads the wall clock.
    """

    def __init__(self, runtime: Runtime, *, is_timed: bool = False) -> None:
        runtime._send_backlog()
        waits = is_timed and not runtime._clock.is_trusted
        # The wall clock's times between which the device passes it.
        self._earliest, self._latest = time.perf_counter(), math.inf
        self._runtime, self._work, self._event = runtime, runtime._queued_work, runtime._event()
        if waits:
            self.wait()
            self._earliest = self._latest

    def is_passed(self, patience: float = 0) -> bool:
        """Even an idle device takes a moment to reach a new mark, for which this may wait `patience` seconds."""
        deadline = time.perf_counter() + patience
        while not (is_done := self._runtime._is_done(self._event)) and time.perf_counter() < deadline:
            time.sleep(patience / 20)
        return is_done

    def wait(self) -> None:
        self._runtime._wait_behind(self._event, self._work)
        self._latest = min(self._latest, time.perf_counter())

    def seconds_until(self, later: "Mark") -> float:
        """By the device's clock, unless the wall clock belies it. It waits for both."""
        if later._earliest < self._earliest:
            return -later.seconds_until(self)
        self.wait()
        later.wait()
        wall = later._latest - self._earliest
        (seconds,) = self._runtime._clock.spans((self._event, later._event), wall) or (wall,)
        return seconds
