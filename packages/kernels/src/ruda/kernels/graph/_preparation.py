"""Takes the launches that depend only on steady inputs out of a plan, and runs them again when one is written."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from ruda.kernels._runtime.pool import Storage
from ruda.kernels.graph._views import nbytes
from ruda.kernels.plan import Array, Call, Executor, Plan, Ref

# What no operator has asked to prepare is kept only if it is no larger than this, and no more work.
SMALL_BYTES, _SMALL_WORK = 2**18, 1e7


def _is_scratch(array: Array, plan_inputs: Collection[Array]) -> bool:
    return array.data is None and array not in plan_inputs


def _invariant(plan: Plan, steady: Collection[Array]) -> list[int]:
    """The positions of the calls that give the same at each run, and whose results never change afterwards."""
    varying = {*(x for x in plan.inputs if x not in steady), *(x.array for x in plan.results)}
    inputs, read = set(plan.inputs), set()
    users: defaultdict[Array, list[int]] = defaultdict(list)
    pending = []
    for at, call in enumerate(plan.calls):
        written = {x.array for x in call.writes}
        varying |= {array for array in written if array in read or array in inputs}
        read |= {x.array for x in call.refs} - written
        for x in call.refs:
            users[x.array].append(at)
            if x.array.check:
                varying |= {x.array, *x.array.check.spoils}
        if any(x.source is not None for x in call.scalars):
            pending.append(at)
    pending += [at for array in varying for at in users[array]]
    found = set(range(len(plan.calls)))
    while pending:
        if (at := pending.pop()) in found:
            found.remove(at)
            pending += [each for x in plan.calls[at].writes for each in users.pop(x.array, ())]
    return sorted(found)


def hoistable(plan: Plan, steady: Collection[Array]) -> list[list[int]]:
    """The positions of the calls to take out of `plan`, in groups that share no scratch."""
    inputs = set(plan.inputs)
    writers: defaultdict[Array, list[int]] = defaultdict(list)
    large: set[Array] = set()
    for at in _invariant(plan, steady):
        call = plan.calls[at]
        is_large = call.work > _SMALL_WORK or any(x.array in large for x in call.refs)
        for x in call.writes:
            writers[x.array].append(at)
            large.update([x.array] if is_large or nbytes(x.array.layout) > SMALL_BYTES else [])
    groups: dict[Array, set[int]] = {}
    pending = [array for array in writers if array not in large or array in plan.prepared]
    while pending:
        if (array := pending.pop()) not in groups:
            groups[array] = set(writers[array])
            pending += [x.array for at in writers[array] for x in plan.calls[at].refs if _is_scratch(x.array, inputs)]
    hoisted = sorted({at for group in groups.values() for at in group})
    leader = {at: at for at in hoisted}

    def find(at: int) -> int:
        while leader[at] != at:
            at = leader[at]
        return at

    first: dict[Array, int] = {}
    for at in hoisted:
        for x in plan.calls[at].refs:
            if _is_scratch(x.array, inputs):
                low, high = sorted((find(at), find(first.setdefault(x.array, at))))
                leader[high] = low
    members: defaultdict[int, list[int]] = defaultdict(list)
    for at in hoisted:
        members[find(at)].append(at)
    return list(members.values())


class Prepared:
    """What some launches made of some storages, when those had these `versions`."""

    __slots__ = ("__weakref__", "storages", "versions")

    def __init__(self) -> None:
        self.versions: list[int] | None = None
        self.storages: list[Storage] = []


# Graphs that prepare the same from the same memory share it, as those of one model for several shapes do.
_shared: weakref.WeakValueDictionary[Hashable, Prepared] = weakref.WeakValueDictionary()


def _form(call: Call, names: Mapping[Array, Hashable]) -> Hashable:
    """What two launches that compute the same have in common. 0.0 and -0.0 are equal, but their texts are not."""
    views = ((names[x.array], x[:]) for x in call.refs)
    return call.kernel, call.grid, *views, *(repr(x.value) for x in call.scalars)


class Preparation:
    """A plan of its own for `calls`, from the graph's inputs that they read to the arrays that are `needed`."""

    def __init__(self, whole: Plan, calls: Sequence[Call], slots: dict[Array, int], needed: Collection[Array]) -> None:
        arrays = list(dict.fromkeys(x.array for call in calls for x in call.refs))
        sources = tuple(x for x in arrays if x in slots)
        self.slots = [slots[x] for x in sources]
        self.kept = [x for x in arrays if _is_scratch(x, slots) and x in needed]
        self._executor = Executor(Plan(whole.runtime, sources, tuple(map(Ref.of, self.kept)), tuple(calls)))
        names = {
            x: x if x.data is not None else (at, x in slots or x.layout, x in needed) for at, x in enumerate(arrays)
        }
        self._key = whole.runtime, *(_form(call, names) for call in calls)
        # Each is held for as long as both this graph and its first source live.
        self._held: weakref.WeakKeyDictionary[Any, Prepared] = weakref.WeakKeyDictionary()

    def refreshed(self, inputs: Sequence[Storage], starts: Sequence[int]) -> Prepared:
        """What is prepared from the present values of the graph's inputs."""
        sources, offsets = [inputs[slot] for slot in self.slots], [starts[slot] for slot in self.slots]
        prepared = _shared.setdefault((self._key, *map(weakref.ref, sources), *offsets), Prepared())
        self._held[sources[0] if sources else self] = prepared
        versions = [x.version for x in sources]
        # Another library's writes are not counted.
        is_stale = versions != prepared.versions or any(x.loan is not None for x in sources)
        if is_stale or self._executor.runtime._has_lost(prepared.storages):
            storages = self._executor.run(sources, offsets, ())
            prepared.storages, prepared.versions = [storages[at.slot] for at in self._executor.results], versions
        return prepared
