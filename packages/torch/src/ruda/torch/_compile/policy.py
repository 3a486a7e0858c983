"""Which sets of layouts are worth recording. It counts calls, not time, so that each run gives the same results."""

from collections.abc import Hashable

# A recording costs the host as much as some tens of eager calls, which later replays must win back.
_CALLS_PER_RECORDING = 50
_MOST_SAVED_UP = 8
# Layouts that come back within so many calls are those of a loop. Others must first have come so many times.
_SOON, _OFTEN = 8, 20
_MOST_REMEMBERED = 1024


class Policy:
    """A region's first call is recorded. Another is if its layouts keep coming back, as far as a budget allows.

    So a growing cache, whose every shape is new, runs as it would in eager mode. The owner counts the `calls`.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._paid_until = -_MOST_SAVED_UP * _CALLS_PER_RECORDING
        # By the hash of a key: how often it has missed, and at which call it last did.
        self._misses: dict[int, tuple[int, int]] = {}
        self._is_first = True

    def admits(self, key: Hashable) -> bool:
        """Whether to record a call for which there is no recording."""
        name = hash(key)
        count, last = self._misses.pop(name, (0, self.calls))
        is_due = count >= _OFTEN or (count > 0 and self.calls - last <= _SOON)
        paid_until = max(self._paid_until, self.calls - _MOST_SAVED_UP * _CALLS_PER_RECORDING) + _CALLS_PER_RECORDING
        if self._is_first or (is_due and paid_until <= self.calls):
            self._paid_until, self._is_first = paid_until, False
            return True
        self._misses[name] = count + 1, self.calls
        if len(self._misses) > _MOST_REMEMBERED:
            self._misses.pop(next(iter(self._misses)), None)
        return False
