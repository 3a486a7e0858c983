"""What a back end implements, and what all of them share. `queue` and `compiler` have the rest of both."""

from __future__ import annotations

import contextlib
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from ruda.core import DeviceError, OptionError, OutOfMemoryError
from ruda.kernels._log import log
from ruda.kernels._runtime import first_use, process, profiling
from ruda.kernels._runtime.compiler import Program
from ruda.kernels._runtime.device import Device, Limits
from ruda.kernels._runtime.faults import Faults
from ruda.kernels._runtime.pool import Pool, Storage
from ruda.kernels._runtime.process import State
from ruda.kernels._runtime.queue import Queue
from ruda.kernels._runtime.tensor_maps import TensorMap

__all__ = ["API_VERSION", "ZERO_BYTES", "Program", "Runtime", "Stats"]

API_VERSION = 1
ZERO_BYTES = 2**16

# A driver that runs out of memory while it loads or compiles a kernel crashes.
_COMPILER_BYTES = 2**25


@dataclass(frozen=True)
class Stats:
    """`compiles` counts the kernels compiled from source, not those found in a cache.

    `peak_reserved_bytes` is the most that was in use and cached at once.
    """

    bytes_in_use: int
    peak_bytes: int
    cached_bytes: int
    compiles: int
    launches: int
    tunings: int
    peak_reserved_bytes: int = 0


def _schedule(device: Device) -> str:
    forced = os.environ.get("RUDA_SCHEDULE", "").strip().lower()
    if forced not in ("", "cpu", "gpu"):
        raise OptionError(f'RUDA_SCHEDULE must be "cpu", "gpu" or unset, got {forced!r}')
    return forced or ("cpu" if device.kind == "cpu" else "gpu")


class Runtime(Queue):
    """One in-order queue on one device, with its memory pool and its compiled kernels. Any thread may use it.

    A back end implements the abstract methods, sets `api_version`, and registers its class in the
    entry-point group `ruda.runtimes`.

    Its `open` passes a `Device` and its `Limits` to this class. The methods with an underscore are not for users, and
    change only with `api_version`. A back end needs:

    - `discover` and `open`, for devices;
    - `_allocate`, `_write` and `_read`, for memory;
    - `_printer`, `_toolchain`, `_build` and `_binary`, to compile;
    - `_enqueue`, `_event`, `_is_done`, `_wait` and `_seconds_between`, to run.

    It may add `verify` and `_identity`, to check a driver; `_compile_job`, to compile in the background;
    `_kernel_limits` and `_sure_group_items`, if a built kernel can have lower limits; `_tells_when_taken`, so that
    Ctrl-C loses no launch; `_enqueue_soon` and `_write_soon`, to hold work back; and `_command_list` and
    `_shortest_list`, for replays.
    """

    api_version: ClassVar[int]

    def __init__(self, device: Device, limits: Limits) -> None:
        super().__init__(device, limits)
        self.schedule = _schedule(device)
        self._pool = Pool(self._allocate, self._release_buffers, limits)
        self._tunings = 0
        self._zeros: Storage | None = None
        self._faults = Faults(self)
        process.at_exit(self._at_exit)

    @classmethod
    @abstractmethod
    def discover(cls) -> list[Device]:
        """Every device of this back end, or one entry that says why there is none. It must be quick."""

    @classmethod
    def verify(cls, device: Device) -> Device:
        """`device` after any slower check that it works. A driver that is new here must pass part of `ruda check`."""
        if not first_use.is_wanted(cls._needs_check(device)):
            return device
        return replace(device, reason=first_use.refusal(device, cls._identity(device)))

    @classmethod
    def _needs_check(cls, device: Device) -> bool:
        return device.kind != "cpu"

    @classmethod
    def _identity(cls, device: Device) -> str:
        """What tells this model of device, with this version of its driver and compiler, from all others."""
        return f"{device.backend} | {device.name} | {device.driver}"

    @classmethod
    @abstractmethod
    def open(cls, device: Device) -> Runtime:
        """A runtime on a usable device."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any:
        """A buffer that is freed when dropped, or None if memory has run out."""

    def _locate(self, buffer: Any) -> tuple[Hashable, int]:
        """An address space, and where in it `buffer` starts. Borrowed buffers may overlap any other."""
        return id(buffer), 0

    def _map_encoder(self, description: TensorMap) -> Callable[[Any, int], bytes]:
        """Gives the tensor map of a buffer from an offset on. Only a back end with a copy engine is asked."""
        raise NotImplementedError

    def stats(self) -> Stats:
        """The counts of memory, compiles, launches and tunings so far."""
        with self._launch_lock:
            launches = self._launches + sum(each.program is not None for each in self._backlog)
        return Stats(*self._pool.usage(), self._compiles, launches, self._tunings, self._pool.peak_reserved())

    def reset_peak(self) -> None:
        """Restart `peak_bytes` from the bytes now in use."""
        self._pool.reset_peak()

    def empty_cache(self) -> None:
        """Give the pool's unused memory back to the driver."""
        self._pool.release()

    def synchronize(self) -> None:
        """Wait for the work queued so far. If this thread's has met a bad value, such as an index, raise that once."""
        self._drain()
        self._check_launches()
        self._faults.check()

    def clear_errors(self) -> None:
        """Forget the bad values met so far, so that the tensors which they spoiled can be read as they are."""
        self._faults.clear()

    def time(self, call: Callable[[], object]) -> float:
        """The seconds that the device takes over the work that `call` queues: by events, or else by the wall clock."""
        self.synchronize()
        began, start = time.perf_counter(), self._event()
        call()
        self._send_backlog()
        end = self._event()
        self.synchronize()
        return self._clock.seconds(start, end, time.perf_counter() - began)

    def profile(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        """The name of each kernel that `call` launches, in order, and the seconds that it takes on the device.

        On a GPU, and for eager calls, each time includes the gap before it.
        """
        self.synchronize()
        timings = profiling.timings(self, call)
        self.synchronize()
        return timings

    def _new_storage(self, nbytes: int) -> Storage:
        if State.is_over:
            process.leave()
        storage = self._pool.take(nbytes)
        if self._writers:
            self._forget_writer(storage.buffer)
        return storage

    def _release_buffers(self) -> None:
        """Wait for the queue, and let go of the buffers that no tensor has, so that the pool can free them."""
        self._drain()
        with self._launch_lock:
            for key in self._writers.keys() - map(id, self._pool.buffers_in_use()):
                del self._writers[key]

    def _make_room(self, name: str) -> None:
        self._host_bytes(_COMPILER_BYTES, f"to compile {name}")

    def _host_bytes(self, nbytes: int, purpose: str) -> NDArray[np.uint8]:
        """Uninitialised memory on the host, which the pool's unused memory may be standing in the way of."""
        with contextlib.suppress(MemoryError):
            return np.empty(nbytes, np.uint8)
        self._pool.release()
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host does not have {nbytes >> 20:,} MiB free {purpose}") from None

    def _new_zeros(self, nbytes: int) -> Storage:
        """Memory of the runtime's own, outside the pool."""
        if (buffer := self._allocate(nbytes)) is None:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes on {self.device.name}")
        storage = Storage(buffer, nbytes)
        self._upload(storage, 0, np.zeros(nbytes, np.uint8))
        return storage

    def _zero_storage(self) -> Storage:
        """`ZERO_BYTES` that always read as zero."""
        if self._zeros is None:
            self._zeros = self._new_zeros(ZERO_BYTES)
        return self._zeros

    def _download(self, storage: Storage, offset: int, data: NDArray[np.uint8]) -> None:
        """Raises the error of a bad value that has spoiled `storage`, or that this thread has yet to hear of."""
        if State.is_over:
            process.leave()
        self._check_launches(storage)
        if storage.loan is not None:
            storage.loan.before()
        if data.size:
            self._read_in_turn(storage.buffer, offset, data)
        self._faults.check(storage.faults)

    def _check_exported(self, storage: Storage) -> None:
        """Queue all work for another library to follow, and raise the error that has spoiled `storage`, if any."""
        self._check_launches(storage)
        if storage.faults:
            self._faults.check(storage.faults)

    def _at_exit(self) -> None:
        # A device that is still running while the interpreter frees its memory crashes the process.
        try:
            if process.is_ending_on_ctrl_c() or any(build.is_compiling() for build in list(self._handles.values())):
                with self._launch_lock:
                    self._backlog.clear()
            self._drain()
            process.stop_other_threads()
            with self._launch_lock:
                self._drain()
            failures = [x.failure.message for each in list(self._unheard.values()) for x in each if x.failure]
            for message in (*dict.fromkeys(failures), *self._faults.unraised()):
                log.warning("at exit: %s", message)
        except DeviceError as error:
            log.warning("at exit: %s", error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Runtime cannot be pickled; send runtime.device.spec and call get_runtime with it")

    def __deepcopy__(self, memo: object) -> Runtime:
        return self

    def __repr__(self) -> str:
        return f"<Runtime {self.device.spec} {self.device.name}>"
