"""Decides when a replay takes memory from the pool and gives it back, which it can do only between command lists."""

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ruda.kernels.plan import _arena
from ruda.kernels.plan._arena import Lifetime

# A stage costs a call about as much as a pass over so many bytes, so more stages must save that many.
_MOST_STAGES, _LEAST_SAVING = 8, 2**18


class Stage(NamedTuple):
    """The launches in `span`, which are queued together. `fresh` is allocated before them, and `dead` is free after.

    `places` has a buffer's slot and an offset for each array that lives only here. All in all the stage holds `nbytes`,
    of which `scratch_bytes` are neither results nor inputs.
    """

    span: range
    places: dict[int, tuple[int, int]]
    fresh: list[tuple[int, int]]
    dead: list[int]
    nbytes: int
    scratch_bytes: int


class _Planner:
    def __init__(self, arrays: Mapping[int, Lifetime], count: int, first_slot: int, most: int) -> None:
        self._arrays, self._count, self._first_slot, self._most = arrays, count, first_slot, most
        changes: Counter[int] = Counter()
        for nbytes, first, last in arrays.values():
            changes[first] += nbytes
            changes[last + 1] -= nbytes
        # What is held at most if each array is allocated and freed by itself.
        self.least_bytes = max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)

    def stage(self, span: range) -> Stage:
        """An array that is allocated before its first launch, or freed after its last, holds scratch meanwhile."""
        live = {slot: x for slot, x in self._arrays.items() if x.first < span.stop and x.last >= span.start}
        local = {slot: x for slot, x in live.items() if x.first in span and x.last in span}
        held = {slot: x for slot, x in live.items() if slot not in local}
        fresh = {slot: x for slot, x in held.items() if x.first in span}
        dead = {slot: x for slot, x in held.items() if x.last in span}
        idle = {slot: Lifetime(x.nbytes, span.start, x.first - 1) for slot, x in fresh.items()}
        idle |= {slot: Lifetime(x.nbytes, x.last + 1, span.stop) for slot, x in dead.items() if x.first >= 0}
        held_bytes = sum(x.nbytes for x in held.values())
        budget = self.least_bytes - held_bytes
        places, sizes = _arena.assign(local, idle, first_slot=self._first_slot, budget=budget, most=self._most)
        arenas = dict(enumerate(sizes, self._first_slot))
        return Stage(
            span,
            places,
            fresh=[*arenas.items(), *((slot, x.nbytes) for slot, x in fresh.items())],
            dead=[*dead, *arenas],
            nbytes=held_bytes + sum(sizes),
            scratch_bytes=sum(sizes) + sum(x.nbytes for x in held.values() if x.first >= 0 and x.last < self._count),
        )

    def halves(self, span: range) -> list[Stage]:
        """Two stages, cut at the median of the bytes that one would allocate early or free late, if those are many."""
        turnover: Counter[int] = Counter()
        for nbytes, first, last in self._arrays.values():
            if (first in span) != (last in span):
                turnover[first if first in span else last + 1] += nbytes
        totals = list(itertools.accumulate(turnover[time] for time in span[1:]))
        if not totals or totals[-1] < _LEAST_SAVING:
            return []
        middle = 1 + bisect.bisect_left(totals, totals[-1] / 2)
        return [self.stage(span[:middle]), self.stage(span[middle:])]


def _peak(stages: list[Stage]) -> int:
    return max(stage.nbytes for stage in stages)


def divide(arrays: Mapping[int, Lifetime], count: int, *, first_slot: int, most: int) -> list[Stage]:
    """`count` launches in one stage, unless it saves memory to allocate results later and free inputs sooner.

    A donated input lives from launch -1, and a result until launch `count`. The rest is as for `_arena.assign`.
    """
    planner = _Planner(arrays, count, first_slot, most)
    best = stages = [planner.stage(range(count))]
    while len(stages) < _MOST_STAGES and _peak(stages) >= planner.least_bytes + _LEAST_SAVING:
        at = [stage.nbytes for stage in stages].index(_peak(stages))
        if not (halves := planner.halves(stages[at].span)):
            break
        stages = [*stages[:at], *halves, *stages[at + 1 :]]
        if _peak(stages) <= _peak(best) - _LEAST_SAVING:
            best = stages
    return best
