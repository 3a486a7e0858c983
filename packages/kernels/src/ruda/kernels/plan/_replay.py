"""Runs a long plan again and again: its scratch is assigned once, and its launches are queued as one command list."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ruda.core.metadata import extent
from ruda.kernels._runtime.commands import Chain, Command, changed
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import NO_FAULTS, Storage
from ruda.kernels.plan._arena import Lifetime
from ruda.kernels.plan._data import Plan, Ref
from ruda.kernels.plan._executor import Executor, Launch, Located
from ruda.kernels.plan._stages import divide


def _submissions(launches: Sequence[Launch], most_work: float) -> Iterator[slice]:
    """A driver may run a whole command list without a pause, so that has no more work than a launch may."""
    first, work = 0, 0.0
    for position, launch in enumerate(launches):
        if work and work + launch.held_work > most_work:
            yield slice(first, position)
            first, work = position, 0.0
        work += launch.held_work
    yield slice(first, None)


class _Bound:
    """The launches of a stage as a command list, which takes the buffers of `slots`."""

    def __init__(self, runtime: Runtime, launches: Sequence[Launch], movable: Collection[int]) -> None:
        """Only the slots in `movable` have starts that differ from call to call."""
        self._launches = launches
        users = defaultdict(list)
        for position, launch in enumerate(launches):
            for slot in launch.slots:
                users[slot].append(position)
        self.slots = list(users)
        index = {slot: position for position, slot in enumerate(self.slots)}
        commands = [Command(x.program, x.grid, [index[slot] for slot in x.slots], x.work) for x in launches]
        lists = [runtime._command_list(commands[span]) for span in _submissions(launches, runtime.limits.launch_work)]
        self.commands = lists[0] if len(lists) == 1 else Chain(runtime, lists)
        self._movable = [slot for slot in users if slot in movable]
        self._users = [users[slot] for slot in self._movable]
        self._varying = [position for position, launch in enumerate(launches) if launch.usual is None]
        self._latest: tuple[list[int], list[bytes]] | None = None

    def arguments(self, storages: list[Any], starts: list[int], numbers: Sequence[Any]) -> list[bytes]:
        """The packed arguments of each launch. Those that cannot have changed are the last call's."""
        own_starts = [starts[slot] for slot in self._movable]
        if (latest := self._latest) is None:
            arguments = [launch.packed(storages, starts, numbers) for launch in self._launches]
        else:
            arguments, stale = latest[1].copy(), set(self._varying)
            for position in () if own_starts == latest[0] else changed(latest[0], own_starts):
                stale.update(self._users[position])
            for position in stale:
                arguments[position] = self._launches[position].packed(storages, starts, numbers)
        self._latest = own_starts, arguments
        return arguments


class Replay(Executor):
    """An `Executor` for a long plan that runs often, such as a whole model's. It costs more to make, and less to run.

    A call takes `scratch_bytes` from the pool and gives them back. While kernels are compiling, or if the plan
    has too few launches to gain, it runs as an `Executor` does.
    """

    def __init__(self, plan: Plan, donated: Collection[int] = ()) -> None:
        super().__init__(plan, donated)
        self._slot_count = len(plan.inputs) + len(self._others)
        most = self.runtime.limits.allocation_bytes
        self._stages = divide(self._lifetimes(), len(self._launches), first_slot=self._slot_count, most=most)
        self.scratch_bytes = max(stage.scratch_bytes for stage in self._stages)
        self._bound: list[_Bound] = []
        if len(self._launches) < self.runtime._shortest_list:
            return
        self._is_plain = False  # Every call goes through `_launch_all`.
        places = {slot: place for stage in self._stages for slot, place in stage.places.items()}
        self._arena_count = len({x for stage in self._stages for x in stage.dead if x >= self._slot_count})

        def locate(ref: Ref) -> Located:
            at = self._locate(ref)
            if at.slot not in places:
                return at
            slot, offset = places[at.slot]
            return Located(slot, 1, at.view._replace(offset=ref.offset + offset // ref.dtype.itemsize))

        records = [slot for slot, *_ in self._checks]
        movable = {*range(len(plan.inputs)), *records}
        launches = self._bound_launches(locate)
        self._bound = [_Bound(self.runtime, launches[x.span.start : x.span.stop], movable) for x in self._stages]

        constants = [slot for slot, storage in enumerate(self._others, len(plan.inputs)) if storage is not None]
        self._sources = [*range(len(plan.inputs)), *constants, *records]
        self._dependencies = self._find_dependencies(places)

    def _lifetimes(self) -> dict[int, Lifetime]:
        """Those of the donated inputs and of all that the launches allocate, as `divide` takes them."""
        last = {slot: time for time, launch in enumerate(self._launches) for slot in launch.dead}
        found = {slot: Lifetime(nbytes, -1, last[slot]) for slot, nbytes in self._donated_bytes().items()}
        for time, launch in enumerate(self._launches):
            for slot, nbytes in launch.fresh:
                found[slot] = Lifetime(nbytes, time, last.get(slot, len(self._launches)))
        return found

    def _donated_bytes(self) -> dict[int, int]:
        """Their layouts do not tell, so each counts as large as its widest view."""
        sizes = dict.fromkeys(self._donated, 0)
        for ref in (ref for call in self.plan.calls for ref in call.refs) if sizes else ():
            if (slot := self._slots[ref.array]) in sizes:
                low, high = extent(ref)
                sizes[slot] = max(sizes[slot], (high - low) * ref.dtype.itemsize)
        return sizes

    def _find_dependencies(self, scratch: Collection[int]) -> dict[int, int]:
        """For each array that a call may spoil and that outlasts it, a bit for each slot whose faults reach it."""
        reaching = defaultdict(int, {slot: 1 << slot for slot in self._sources})
        spoiled = set()
        for launch in self._launches:
            for slot, record in launch.spoils:
                reaching[slot] |= 1 << record
                spoiled.add(slot)
            bits = 0
            for slot in launch.slots:
                bits |= reaching[slot]
            reaching.update(dict.fromkeys(launch.written, bits))
            spoiled.update(launch.written)
        spoiled -= {*scratch, *(slot for slot, *_ in self._checks)}
        return {slot: reaching[slot] for slot in spoiled}

    def _faults_by_slot(self, storages: list[Any], carriers: list[int]) -> dict[int, frozenset[Any]]:
        """What will spoil each result and written input, given the slots whose storages have faults."""
        slots_by_faults = defaultdict(list)
        for slot in carriers:
            slots_by_faults[storages[slot].faults].append(slot)
        groups = []
        for faults, slots in slots_by_faults.items():
            live = frozenset([fault for fault in faults if fault.is_open or fault.happened])
            if live:
                groups.append((live, sum([1 << slot for slot in slots])))
            for slot in slots if len(live) < len(faults) else ():
                storages[slot].faults = live
        if not groups:
            return {}
        written = {storages[slot] for slot in self._written}
        if written and sum(map(written.__contains__, storages[: len(self.plan.inputs)])) > len(self._written):
            # What is written through one input is read through another, which the plan does not know.
            return dict.fromkeys(self._dependencies, NO_FAULTS.union(*[faults for faults, _ in groups]))
        spoiling, unions, found = sum([bits for _, bits in groups]), {}, {}
        for slot, dependencies in self._dependencies.items():
            if reaching := dependencies & spoiling:
                if reaching not in unions:
                    unions[reaching] = NO_FAULTS.union(*[faults for faults, bits in groups if bits & reaching])
                found[slot] = unions[reaching]
        return found

    def _can_send_lists(self, storages: list[Any]) -> bool:
        if not self._bound or self.runtime._is_behind(storages):
            return False
        return all(bound.commands.is_ready() for bound in self._bound)

    def _launch_all(self, storages: list[Any], starts: list[int], numbers: Sequence[Any]) -> None:
        runtime = self.runtime
        if not self._can_send_lists(storages):
            super()._launch_all(storages, starts, numbers)
            return
        special = [slot for slot in self._sources if storages[slot].faults or storages[slot].loan is not None]
        loans = [storages[slot].loan for slot in special if storages[slot].loan is not None]
        carriers = [slot for slot in special if storages[slot].faults]
        faults = self._faults_by_slot(storages, carriers) if carriers else {}
        try:
            storages += [None] * self._arena_count
            starts += [0] * self._arena_count
            for stage, bound in zip(self._stages, self._bound, strict=True):
                for slot, nbytes in stage.fresh:
                    storages[slot] = runtime._new_storage(nbytes)
                _spoil(storages, faults)
                arguments = bound.arguments(storages, starts, numbers)
                for loan in loans:
                    loan.before()
                runtime._launch_list(bound.commands, [storages[slot].buffer for slot in bound.slots], arguments)
                for loan in loans:
                    loan.after()
                for slot in stage.dead:
                    storages[slot] = None
        finally:
            del storages[self._slot_count :]


def _spoil(storages: list[Storage | None], faults: dict[int, frozenset[Any]]) -> None:
    for slot, its_faults in faults.items():
        if (storage := storages[slot]) is not None:
            storage.faults = its_faults
