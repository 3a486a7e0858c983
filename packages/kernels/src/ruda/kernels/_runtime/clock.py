"""Reads a queue's timestamps, for as long as they agree with the wall clock.

Apple's driver gives zeros, or ticks of about 42 ns in place of nanoseconds. Intel's may stamp a marker out of order.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ruda.kernels._log import log

if TYPE_CHECKING:
    from ruda.kernels._runtime.queue import Queue

_PAUSE_SECONDS = 5e-3
# Two clocks may differ by this factor, and by so many seconds.
_DRIFT, _RESOLUTION = 1.25, 1e-4
# The wall clock also counts the waits before the first event and after the last, which are seldom longer than this.
_LATENCY = 2e-3


class Clock:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    @functools.cached_property
    def is_trusted(self) -> bool:
        """At first, whether a pause between two events is stamped as long as it was."""
        queue, now = self._queue, time.perf_counter
        first = now()
        queue._await(start := queue._event())
        second = now()
        time.sleep(_PAUSE_SECONDS)
        third = now()
        queue._await(end := queue._event())
        least, most, seconds = third - second, now() - first, queue._seconds_between(start, end)
        return seconds is not None and (least / _DRIFT <= seconds <= most * _DRIFT or self._distrust(seconds, most))

    def _distrust(self, seconds: float, wall: float) -> bool:
        name = self._queue.device.name
        log.debug("%s stamped %.3g s as %.3g s, so the wall clock times it from now on", name, wall, seconds)
        return False

    def spans(self, events: Sequence[Any], wall: float) -> list[float] | None:
        """The seconds from each finished event to the next, all within `wall`, or None if they are not known."""
        if not self.is_trusted:
            return None
        spans = [self._queue._seconds_between(*pair) or 0.0 for pair in itertools.pairwise(events)]
        if min(spans) < 0 or sum(spans) > wall * _DRIFT + _RESOLUTION:
            self.is_trusted = self._distrust(min(spans) if min(spans) < 0 else sum(spans), wall)
            return None
        return spans

    def seconds(self, start: Any, end: Any, wall: float) -> float:
        """The time between two events, which the host queued and waited for in `wall` seconds."""
        (seconds,) = self.spans((start, end), wall) or (0.0,)
        # The host may have been held up, so this is no reason for lasting distrust.
        return seconds if seconds > max(wall / 2 - _LATENCY, 0) else wall
