"""Lets the many like checks of a large graph, such as those of each layer's cache, report to one record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ruda.kernels.plan import Array, Call, Ref
from ruda.kernels.plan._data import Check

# Each record costs a call's host about as much as ten launches of a replay do.
_MOST_APART = 8


def sharing_records(calls: Sequence[Call]) -> tuple[Call, ...]:
    """The same launches, with one record for each large set of checks that raise the same error.

    A bad value then spoils all that the set's kernels write, which is more than it must but never less.
    """
    alike: defaultdict[Check, dict[Array, None]] = defaultdict(dict)
    for array in (x.array for call in calls for x in call.refs):
        if array.check and not array.check.spoils:
            alike[array.check][array] = None
    shared = {array: next(iter(each)) for each in alike.values() if len(each) > _MOST_APART for array in each}

    def rebound(call: Call) -> Call:
        return call._rebound(lambda x: Ref.of(shared.get(x.array, x.array), x), lambda x: x)

    return tuple(rebound(call) if any(x.array in shared for x in call.refs) else call for call in calls)
