"""Reuse of device memory. A runtime's queue is in order, so a freed buffer can be handed out at once."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ruda.core import OutOfMemoryError, RudaError
from ruda.kernels._runtime.device import Limits
from ruda.kernels._runtime.loan import Loan

if TYPE_CHECKING:
    from ruda.kernels._runtime.faults import Fault

NO_FAULTS: frozenset[Fault] = frozenset()
_SMALLEST = 512
_PRECISION_BITS = 5
# So many buffers or bytes that were lent are worth a wait for the whole device.
_MOST_PARKED, _MOST_PARKED_BYTES = 64, 2**26

next_version = itertools.count().__next__


class Storage:
    """A device buffer, which goes back to its pool, if it has one, when the last tensor on it is dropped.

    `faults` are those that may have spoiled its contents. `version` is a number that no other storage has had, and
    changes with each write of ours. So unless there is a `loan`, equal versions mean equal contents.
    """

    __slots__ = ("__weakref__", "_lease", "buffer", "faults", "loan", "nbytes", "version")

    def __init__(self, buffer: Any, nbytes: int):
        self.buffer, self.nbytes, self.faults = buffer, nbytes, NO_FAULTS
        self.version = next_version()
        self.loan: Loan | None = None
        self._lease: _Lease | None = None

    def retire(self) -> None:
        """Never hand this buffer out again. The driver frees it when its last user lets go."""
        if self._lease is not None:
            self._lease.buffer = None


class Placeholder(Storage):
    """Stands for memory while a function is traced. It has no buffer."""

    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        super().__init__(None, nbytes)
        del self.buffer

    def __getattr__(self, name: str) -> Any:
        if name != "buffer":
            raise AttributeError(name)
        raise RudaError("this tensor was made while a jitted function was recorded, and has no values outside it")


class _Lease(weakref.ref[Storage]):
    """What the pool gets back when a storage is dropped. A finaliser written in Python would swallow Ctrl-C."""

    __slots__ = ("buffer", "size")
    buffer: Any
    size: int


@functools.lru_cache(maxsize=4096)
def _size_class(nbytes: int) -> int:
    """`nbytes` rounded up by at most a sixteenth."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - _PRECISION_BITS, 0))
    return max(-(-nbytes // step), 1) * step


def _readable(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.0f} MiB" if nbytes < 2**100 else f"2**{nbytes.bit_length() - 1} bytes"


class Pool:
    def __init__(self, allocate: Callable[[int], Any], wait: Callable[[], None], limits: Limits) -> None:
        """`allocate` gives a buffer, or None if there is no memory; `wait` drains the queue."""
        self._allocate, self._wait, self._limits = allocate, wait, limits
        self._lock = threading.RLock()
        self._leases: set[_Lease] = set()
        self._returns: deque[_Lease] = deque()
        self._give_back = self._returns.append
        self._free: defaultdict[int, list[Any]] = defaultdict(list)
        self._in_use = self._peak = self._cached = self._most_ever = self._peak_reserved = 0
        # The buffers that are lent, and with their sizes those that have come back, which count as cached.
        self._lent: dict[_Lease, Any] = {}
        self._parked: list[tuple[int, Any]] = []
        self._wait_for_others = wait

    def take(self, nbytes: int) -> Storage:
        size, returns = _size_class(nbytes), self._returns
        with self._lock:
            if len(returns) == 1 and (last := returns[0]).size == size and (buffer := last.buffer) is not None:
                # An operator's result usually fits what the one before has dropped.
                del returns[0]
                self._in_use -= size
                self._leases.discard(last)
            else:
                if returns:
                    self._collect()
                if self._parked and not self._free.get(size):
                    self._unpark_if_due()
                if free := self._free.get(size):
                    buffer = free.pop()
                    self._cached -= size
                else:
                    size = max(min(size, self._limits.allocation_bytes), nbytes)
                    buffer = self._fresh(size)
            storage = Storage(buffer, nbytes)
            lease = storage._lease = _Lease(storage, self._give_back)
            lease.buffer, lease.size = buffer, size
            self._in_use = in_use = self._in_use + size
            self._leases.add(lease)
            if in_use > self._peak:
                self._peak = in_use
                self._most_ever = max(self._most_ever, in_use)
        return storage

    def _collect(self) -> None:
        # Python raises KeyboardInterrupt only around calls, so each lease is counted once or not at all.
        while self._returns:
            lease = self._returns[0]
            del self._returns[0]
            self._in_use -= lease.size
            if lease.buffer is not None:
                self._cached += lease.size
                self._free[lease.size].append(lease.buffer)
            elif lease in self._lent:
                self._cached += lease.size
                self._parked += [(lease.size, self._lent[lease])]
                del self._lent[lease]
            self._leases.discard(lease)

    def lend(self, storage: Storage, wait_for_others: Callable[[], None]) -> None:
        """Another library may drop `storage` with work on it still queued, so it is reused only after that wait."""
        with self._lock:
            self._wait_for_others = wait_for_others
            if (lease := storage._lease) is not None and lease.buffer is not None:
                self._lent[lease], lease.buffer = lease.buffer, None

    def _unpark_if_due(self) -> None:
        if len(self._parked) >= _MOST_PARKED or sum(size for size, _ in self._parked) >= _MOST_PARKED_BYTES:
            self._wait_for_others()
            parked, self._parked = self._parked, []
            for size, buffer in parked:
                self._free[size].append(buffer)

    def _fresh(self, size: int) -> Any:
        limits = self._limits
        if size > limits.allocation_bytes:
            raise OutOfMemoryError(
                f"cannot allocate {_readable(size)}: the device's largest buffer is "
                f"{_readable(limits.allocation_bytes)}"
            )
        # Sizes that keep changing would otherwise fill the device with buffers that never fit again.
        room = limits.memory_bytes - self._in_use - size
        if self._cached > min(max(2 * self._most_ever, 2**28), room):
            self.release()
        buffer = self._allocate(size) if room >= 0 else None
        if buffer is None and room >= 0 and self._cached:
            self.release()
            buffer = self._allocate(size)
        if buffer is None:
            # The host, or another library, will need some of what the caller now drops.
            for lease in self._leases:
                lease.buffer = None
            raise OutOfMemoryError(
                f"cannot allocate {_readable(size)}: tensors hold {_readable(self._in_use)} "
                f"of the device's {_readable(limits.memory_bytes)}"
            )
        self._peak_reserved = max(self._peak_reserved, self._in_use + self._cached + size)
        return buffer

    def release(self) -> None:
        """Give the cached buffers back to the driver."""
        with self._lock:
            self._collect()
            # The driver would hold them until the queued work is done, out of our count.
            self._wait()
            if self._parked:
                self._wait_for_others()
            self._free.clear()
            self._parked.clear()
            self._cached = 0

    def buffers_in_use(self) -> list[Any]:
        return [storage.buffer for lease in list(self._leases) if (storage := lease()) is not None]

    def reset_peak(self) -> None:
        with self._lock:
            self._collect()
            self._peak, self._peak_reserved = self._in_use, self._in_use + self._cached

    def peak_reserved(self) -> int:
        """The most bytes that were in use or cached at once."""
        return self._peak_reserved

    def usage(self) -> tuple[int, int, int]:
        """The bytes in use, their peak, and the bytes cached."""
        with self._lock:
            self._collect()
            return self._in_use, self._peak, self._cached
