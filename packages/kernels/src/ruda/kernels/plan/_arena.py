"""Assigns scratch to offsets in a few buffers, so that arrays whose lifetimes do not meet share memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

# That of a CUDA allocation, and of 16 of the widest elements.
_ALIGNMENT = 256
# Arrays are listed by the periods of so many launches in which they live, so a long plan takes linear time.
_PERIOD = 32


class Lifetime(NamedTuple):
    """So many bytes, from one launch to another inclusive."""

    nbytes: int
    first: int
    last: int

    def periods(self) -> range:
        return range(self.first // _PERIOD, self.last // _PERIOD + 1)


class _Buffer:
    """`size` is the end of the last of its arrays."""

    def __init__(self, slot: int) -> None:
        self.slot, self.size = slot, 0
        self._arrays: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)

    def lowest_gap(self, array: Lifetime) -> int:
        """The least offset at which `array` meets no other."""
        offset, (nbytes, its_first, its_last) = 0, array
        for begin, end, first, last in sorted({x for period in array.periods() for x in self._arrays[period]}):
            if begin >= offset + nbytes:
                break
            if end > offset and first <= its_last and its_first <= last:
                offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        return offset

    def take(self, array: Lifetime, room: int) -> tuple[int, int] | None:
        """This buffer's slot and the offset of `array`, if that fits in the first `room` bytes."""
        if (end := (offset := self.lowest_gap(array)) + array.nbytes) > room:
            return None
        for period in array.periods():
            self._arrays[period].append((offset, end, array.first, array.last))
        self.size = max(self.size, end)
        return self.slot, offset


def assign(
    scratch: Mapping[int, Lifetime], idle: Mapping[int, Lifetime], *, first_slot: int, budget: int, most: int
) -> tuple[dict[int, tuple[int, int]], list[int]]:
    """The slot of a buffer and an offset for each array of `scratch`, and the sizes of the new buffers, or *arenas*.

    Those have slots from `first_slot` on, and at most `most` bytes each. Before the first grows beyond `budget`, arrays
    go to the `idle` buffers, which exist anyway and are free for a time.

    The largest array is placed first, which leaves few gaps. Each gets the lowest offset that is free, so that a run of
    small arrays keeps reusing the same few bytes, which are in the cache. Of equal ones the latest goes first,
    since it has the fewest idle buffers to choose from.
    """
    arenas: list[_Buffer] = []
    # The one that is free longest comes first, so that it is the one that is reused.
    hosts = [(free, _Buffer(slot)) for slot, free in sorted(idle.items(), key=lambda item: -item[1].last)]

    def place(array: Lifetime) -> tuple[int, int]:
        if arenas and (found := arenas[0].take(array, min(max(budget, arenas[0].size), most))):
            return found
        for free, host in hosts if arenas or array.nbytes > budget else ():
            is_free = free.first <= array.first and array.last <= free.last
            if is_free and array.nbytes <= free.nbytes and (found := host.take(array, free.nbytes)):
                return found
        for arena in arenas:
            if found := arena.take(array, most):
                return found
        arenas.append(_Buffer(first_slot + len(arenas)))
        arenas[-1].take(array, array.nbytes)
        return arenas[-1].slot, 0

    order = sorted(scratch, key=lambda slot: (scratch[slot].nbytes, scratch[slot].last), reverse=True)
    places = {slot: place(scratch[slot]) for slot in order}
    return places, [arena.size for arena in arenas]
