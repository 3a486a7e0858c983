"""Runs a plan. All that does not depend on a call's data is worked out once.

The warm path has loops in place of comprehensions, each of which is a call in Python 3.11.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata, OptionError
from ruda.kernels._runtime.faults import Record, joined
from ruda.kernels._runtime.interface import Program
from ruda.kernels._runtime.pool import NO_FAULTS, Storage, next_version
from ruda.kernels.plan._data import Array, Call, Check, Plan, Ref, Scalar
from ruda.kernels.plan._recording import Recording, recordings
from ruda.kernels.plan._splitting import held_work, split

_STRUCT_CODES = {"b1": "?", "f4": "f", "f8": "d"} | {
    f"{kind}{size}": code
    for kind, codes in (("i", "bhiq"), ("u", "BHIQ"))
    for size, code in zip((1, 2, 4, 8), codes, strict=True)
}


class Located(NamedTuple):
    """A view by the slot of its array. That array's start counts elements of `unit` bytes."""

    slot: int
    unit: int
    view: Metadata

    def offset(self, starts: Sequence[int]) -> int:
        return starts[self.slot] * self.unit // self.view.dtype.itemsize + self.view.offset


class Launch:
    """`fresh` is the memory to allocate before it, and `dead` the slots of what is free after it.

    `spoils` pairs each slot that it is the first to use with the slots of the records that spoil that.
    """

    def __init__(
        self, call: Call, program: Program, locate: Callable[[Ref], Located], numbers: dict[Scalar, int]
    ) -> None:
        self.program, self.grid, self.work = program, program.grid(call.grid), call.work
        self.held_work = held_work(call)
        pointers = [locate(ref) for ref in call.refs]
        self._pointers = [(field, at.slot, at.unit, at.view.dtype.itemsize) for field, at in enumerate(pointers)]
        self.slots = [pointer.slot for pointer in pointers]
        self.written = [self.slots[position] for position in call.kernel.written]
        self.fresh: list[tuple[int, int]] = []
        self.dead: list[int] = []
        self.spoils: list[tuple[int, int]] = []
        self._maps: list[tuple[Callable[[Any, int], bytes], Located]] = []
        self._fields = [at.view.offset for at in pointers] + [scalar.value for scalar in call.scalars]
        each = enumerate(call.scalars, len(call.refs))
        self._given = [(field, numbers[scalar]) for field, scalar in each if scalar.source is not None]
        codes = "".join(_STRUCT_CODES[parameter.type.dtype.str[1:]] for parameter in call.kernel.scalars)
        # The struct starts with an int64 even if there is no pointer, which also fixes its padding.
        self._pack = struct.Struct(f"@{len(call.refs) * 'q' or '8x'}{codes}0q").pack
        self.usual = None if self._given or call.tensor_maps else self._pack(*self._fields)

    def packed(self, storages: list[Any], starts: Sequence[int] | None, numbers: Sequence[Any]) -> bytes:
        """The kernel's arguments, where they are not the `usual` ones."""
        fields = self._fields.copy()
        if starts:
            for field, slot, unit, itemsize in self._pointers:
                fields[field] += starts[slot] * unit // itemsize
        for field, position in self._given:
            fields[field] = numbers[position]
        packed = self._pack(*fields)
        for encode, at in self._maps:
            packed += encode(storages[at.slot].buffer, at.offset(starts) if starts else at.view.offset)
        return packed


def _nbytes(array: Array) -> int:
    return array.layout.size * array.layout.dtype.itemsize


class Executor:
    """A plan with its kernels compiled. Each array has a *slot*, in the order of `Plan.arrays`.

    `run` takes the inputs whose slots are `donated` out of the list that it is given, and lets go of each after its
    last launch. If nothing else refers to them, their memory is free for the rest of the call.
    """

    def __init__(self, plan: Plan, donated: Collection[int] = ()) -> None:
        self.plan, self.runtime = plan, plan.runtime
        arrays = plan.arrays()
        slots = self._slots = {array: slot for slot, array in enumerate(arrays)}
        scalars = (*(x for call in plan.calls for x in call.scalars), *plan.unused)
        given = dict.fromkeys(x for x in scalars if x.source is not None)
        self._given = {scalar: position for position, scalar in enumerate(given)}
        self._conversions = [(x.convert, x.source) for x in given if x.source is not None]
        self.results = [self._locate(ref) for ref in plan.results]
        self._launches = self._bound_launches(self._locate)

        self._written = sorted({slot for each in self._launches for slot in each.written if slot < len(plan.inputs)})
        others = arrays[len(plan.inputs) :]
        self._others = [None if array.data is None else array.data._storage for array in others]
        self._other_starts = [0 if x.data is None else x.data._offset - x.layout.offset for x in others]
        new = {slots[array]: _nbytes(array) for array in others if array.data is None and not array.check}
        lasting = {at.slot for at in self.results}
        first = {slot: launch for launch in reversed(self._launches) for slot in launch.slots}
        last = {slot: launch for launch in self._launches for slot in launch.slots}
        self._early = [(slot, nbytes) for slot, nbytes in new.items() if slot not in first]
        for slot in sorted(new.keys() & first.keys()):
            first[slot].fresh.append((slot, new[slot]))
            if slot not in lasting:
                last[slot].dead.append(slot)
        self._donated = sorted((last.keys() & donated) - lasting - set(self._written))
        for slot in self._donated:
            last[slot].dead.append(slot)

        # For each record: its slot, its check, and the slots that it spoils though no launch uses them.
        self._checks: list[tuple[int, Check, list[int]]] = []
        for array in others:
            if array.check:
                spoiled = [slots[each] for each in array.check.spoils]
                self._checks.append((slots[array], array.check, [slot for slot in spoiled if slot not in first]))
                for slot in first.keys() & spoiled:
                    first[slot].spoils.append((slot, slots[array]))
        self._is_plain = not (self._checks or self._donated or any(self._other_starts))

    def _locate(self, ref: Ref) -> Located:
        return Located(self._slots[ref.array], ref.array.layout.dtype.itemsize, Metadata(*ref))

    def _bound_launches(self, locate: Callable[[Ref], Located]) -> list[Launch]:
        """The plan's calls, with their views where `locate` puts them."""
        calls = [part for call in self.plan.calls for part in split(call, self.runtime.limits)]
        programs = self.runtime._load_all([call.kernel for call in calls])
        launches = [Launch(*pair, locate, self._given) for pair in zip(calls, programs, strict=True)]
        for call, launch in zip(calls, launches, strict=True):
            launch._maps = [(self.runtime._map_encoder(each), locate(ref)) for each, ref in call.tensor_maps]
        return launches

    def convert(self, numbers: Sequence[Any]) -> list[Any]:
        """A call's numbers as `run` takes them. It raises if one does not fit its type."""
        converted = []
        for convert, source in self._conversions:
            converted.append(convert(numbers[source]))
        converted.append(numbers)  # For a recording.
        return converted

    def run(self, inputs: list[Storage], starts: list[int] | None, numbers: Sequence[Any]) -> list[Storage]:
        """Queue the launches, and give the storage of each slot that `results` names.

        `starts` has what to add to the offset of each input's layout, or is None if that is 0 for all.
        """
        storages: list[Any] = inputs + self._others
        runtime = self.runtime
        for slot, nbytes in self._early:
            storages[slot] = runtime._new_storage(nbytes)
        # Once before the launches, which Ctrl-C may cut short, and once after, for another thread that reads meanwhile.
        for slot in self._written:
            storages[slot].version = next_version()
        is_plain = self._is_plain
        for storage in inputs:
            if storage.faults or storage.loan is not None:
                is_plain = False
        if is_plain:
            every = starts and starts + self._other_starts
            for each in self._launches:
                for slot, nbytes in each.fresh:
                    storages[slot] = runtime._new_storage(nbytes)
                packed = each.packed(storages, every, numbers) if every or each.usual is None else each.usual
                buffers = []
                for slot in each.slots:
                    buffers.append(storages[slot].buffer)
                runtime._launch(each.program, each.grid, buffers, packed, each.work, False)
                for slot in each.dead:
                    storages[slot] = None
        else:
            for slot in self._donated:
                inputs[slot] = None  # type: ignore[call-overload]
            self._run_with_care(storages, (starts or [0] * len(inputs)) + self._other_starts, numbers)
        for slot in self._written:
            storages[slot].version = next_version()
        if recordings and (recording := Recording.current()):
            recording._ran(self.plan, storages, starts, numbers[-1] if numbers else ())
        return storages

    def _run_with_care(self, storages: list[Any], starts: list[int], numbers: Sequence[Any]) -> None:
        """For a call that may meet a bad value, that has spoiled operands, or that uses another library's memory."""
        records: list[Record] = []
        try:
            for slot, check, spoils in self._checks:
                records.append(self.runtime._faults.open(check.message, check.kind))
                records[-1].fault.operator = check.caller
                storages[slot], starts[slot] = records[-1]._storage, records[-1]._offset
                for each in spoils:
                    storages[each].faults = joined(storages[slot].faults, storages[each])
            self._launch_all(storages, starts, numbers)
        finally:
            for record in records:
                self.runtime._faults.queued(record)

    def _launch_all(self, storages: list[Any], starts: list[int], numbers: Sequence[Any]) -> None:
        for launch in self._launches:
            self._launch_with_care(launch, storages, starts, numbers)

    def _launch_with_care(self, each: Launch, storages: list[Any], starts: list[int], numbers: Sequence[Any]) -> None:
        for slot, nbytes in each.fresh:
            storages[slot] = self.runtime._new_storage(nbytes)
        for slot, record in each.spoils:
            storages[slot].faults = joined(storages[record].faults, storages[slot])
        buffers, loans, faults = [], [], NO_FAULTS
        for slot in each.slots:
            storage = storages[slot]
            buffers.append(storage.buffer)
            if storage.faults and storage.faults is not faults:
                faults = joined(faults, storage) if faults else storage.faults
            if storage.loan is not None:
                loans.append(storage.loan)
        for slot in each.written if loans else ():
            if (lent := storages[slot].loan) is not None and lent.read_only:
                raise OptionError(f"{each.program.function.name}: it writes memory that is read-only; pass a copy()")
        for slot in each.written if faults else ():
            storages[slot].faults = faults
        for loan in loans:
            loan.before()
        packed = each.packed(storages, starts, numbers) if each.usual is None or any(starts) else each.usual
        self.runtime._launch(each.program, each.grid, buffers, packed, each.work, bool(loans))
        for loan in loans:
            loan.after()
        for slot in each.dead:
            storages[slot] = None
