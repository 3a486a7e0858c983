"""Bad values that only a kernel can see, such as an index out of range.

Each call that may meet one gets a `Fault`, with a record that its kernel writes and the host reads when it next waits.
A launch passes the faults of the memory that it is given on to the memory that it writes. So one that has happened is
raised twice over: once in the thread that queued it, and by every read of what it has spoiled.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from ruda.core import RudaError
from ruda.core.dtypes import int64
from ruda.core.metadata import dense
from ruda.kernels._runtime.pool import Storage

if TYPE_CHECKING:
    from ruda.kernels._runtime.interface import Runtime

# Whether the fault happened, a value that caused it, the bound that the value broke, and which message applies.
RECORD = dense((4,), int64)
# Records lie a whole number of alignment classes apart. When all are in use, the host waits and reads them.
_SLOTS = 64
_TABLE = dense((_SLOTS, 16), int64)


class DeferredError(RudaError):
    """A kernel has met a value that its operator cannot take."""


class BadIndexError(DeferredError, IndexError):
    pass


class BadValueError(DeferredError, RuntimeError, ValueError):
    """PyTorch raises a RuntimeError for such a value, and NumPy a ValueError."""


class Fault:
    """`message` may have the fields `{value}` and `{bound}`. They are filled in if the fault happens.

    Until then it may be a tuple of messages, of which the kernel picks one.
    """

    __slots__ = ("__weakref__", "happened", "is_open", "kind", "message", "number", "operator", "slot", "thread")
    count = 0

    def __init__(self, message: str | tuple[str, ...], kind: type[DeferredError], slot: int) -> None:
        Fault.count = self.number = Fault.count + 1
        self.message, self.kind, self.slot, self.thread = message, kind, slot, threading.current_thread()
        self.is_open, self.happened, self.operator = True, False, ""

    def __str__(self) -> str:
        message = str(self.message)
        return re.sub(r"^([\w. ]+: )?", f"{self.operator}: ", message) if self.operator else message


class Record:
    """A fault's record, which a launch takes as an array of the layout `RECORD`."""

    __slots__ = ("__weakref__", "_offset", "_storage", "fault")

    def __init__(self, fault: Fault, table: Storage) -> None:
        self.fault, self._offset = fault, fault.slot % _SLOTS * _TABLE.strides[0]
        self._storage = Storage(table.buffer, table.nbytes)
        self._storage.faults = frozenset((fault,))


def joined(faults: frozenset[Fault], storage: Storage) -> frozenset[Fault]:
    """`faults` with those of `storage`. Both forget the ones that have turned out not to happen."""
    if storage.faults <= faults:
        return faults
    live = frozenset([fault for fault in faults | storage.faults if fault.is_open or fault.happened])
    storage.faults &= live
    return live


class Faults:
    """The faults of one runtime that are yet to be read from the device, or to be raised in their threads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._table_lock, self._slot_lock = runtime, threading.RLock(), threading.RLock()
        self._tables: list[Storage] = []
        self._free: list[int] = []
        # Weak, so that a call that Ctrl-C cuts short gives its slot back.
        self._unqueued: dict[int, weakref.ref[Record]] = {}
        self._queued: list[Fault] = []
        self._unraised: list[Fault] = []
        self._happened: list[weakref.ref[Fault]] = []

    def open(self, message: str | tuple[str, ...], kind: type[DeferredError]) -> Record:
        """A record for one call. Hand it to `queued` once the kernels that may write it have been launched."""
        with self._slot_lock:
            while not self._free:
                self._settle()
                busy = {slot for slot, record in list(self._unqueued.items()) if record()}
                busy.update([fault.slot for fault in list(self._queued)])
                self._free = [slot for slot in range(len(self._tables) * _SLOTS) if slot not in busy]
                if not self._free:  # The calls that are under way hold every record, so waiting would free none.
                    table = self._runtime._new_zeros(_TABLE.size * int64.itemsize)
                    self._runtime._fault_tables.add(id(table.buffer))
                    self._tables.append(table)
            slot = self._free.pop()
            record = Record(Fault(message, kind, slot), self._tables[slot // _SLOTS])
            self._unqueued[slot] = weakref.ref(record)
        return record

    def queued(self, record: Record) -> None:
        self._queued.append(record.fault)
        self._unqueued.pop(record.fault.slot, None)

    def blame(self, operator: str, since: int) -> None:
        """Name `operator` in this thread's faults from after `Fault.count` was `since`, in place of its parts."""
        thread = threading.current_thread()
        for fault in (*self._queued, *self._unraised):
            if fault.number > since and fault.thread is thread:
                fault.operator = operator

    def _settle(self) -> None:
        with self._table_lock:
            if not (faults := list(self._queued)):
                return
            self._runtime._send_backlog()
            records = np.empty((len(self._tables), *_TABLE.shape), int64)
            for table, data in zip(self._tables, records, strict=False):
                self._runtime._read_in_turn(table.buffer, 0, data.reshape(-1).view(np.uint8))
            words = records[..., : RECORD.size].reshape(-1, RECORD.size).tolist()
            for fault in faults:
                happened, value, bound, which = words[fault.slot]
                if happened and not fault.happened:
                    message = fault.message if isinstance(fault.message, str) else fault.message[which]
                    fault.message, fault.happened = message.format(value=value, bound=bound), True
                    self._unraised.append(fault)
                    self._happened = [each for each in self._happened if each()] + [weakref.ref(fault)]
                if happened:
                    blank = np.zeros(records.strides[1], np.uint8)
                    self._runtime._upload(self._tables[fault.slot // _SLOTS], fault.slot % _SLOTS * blank.size, blank)
                fault.is_open = False
                self._queued.remove(fault)

    def check(self, spoiling: Collection[Fault] = ()) -> None:
        """Raise those of `spoiling` that have happened, and those of this thread that it has not been told of."""
        if not (spoiling or self._queued or self._unraised):
            return
        thread = threading.current_thread()
        if any(fault.thread is thread or fault in spoiling for fault in list(self._queued)):
            self._settle()
        found = {fault for fault in spoiling if fault.happened}
        for fault in list(self._unraised):
            if fault.thread is thread:
                self._unraised.remove(fault)
                found.add(fault)
        if found:
            in_order = sorted(found, key=lambda fault: fault.number)
            raise in_order[0].kind("; ".join(list(dict.fromkeys(map(str, in_order)))[:3]))

    def clear(self) -> None:
        """Let all that has been spoiled so far be read."""
        with self._table_lock:
            self._settle()
            for each in self._happened:
                if fault := each():
                    fault.happened = False
            self._happened, self._unraised = [], []

    def unraised(self) -> list[str]:
        """At exit: what no thread has been told of."""
        # The other threads have been stopped, perhaps with the lock.
        self._table_lock = threading.RLock()
        self._settle()
        return list(map(str, self._unraised))
