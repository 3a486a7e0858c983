"""What a back end implements, and what all of them share: limits, caches, counters and waiting."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from ruda.core import DeviceError, DTypeError, KernelError, Metadata, OptionError, OutOfMemoryError
from ruda.core.dtypes import DType, complex128, float64
from ruda.kernels._ir import Function, Triple
from ruda.kernels._log import log
from ruda.kernels._render.printer import Printer
from ruda.kernels._runtime import cache, process
from ruda.kernels._runtime.device import Device, Limits
from ruda.kernels._runtime.faults import Faults
from ruda.kernels._runtime.pool import Pool, Storage
from ruda.kernels._runtime.tensor_maps import TensorMap

API_VERSION = 1
ZERO_BYTES = 2**16

# At most about twice this many launches are ever queued.
_LAUNCHES_PER_CHECKPOINT = 256
# A driver's own wait cannot be interrupted, and polling adds latency, so only long waits are polled.
_LONG_WORK = 1e10
_TINY_WORK = 2e6
# A driver that runs out of memory while it loads or compiles a kernel crashes.
_COMPILER_BYTES = 2**25


@dataclass(frozen=True)
class Stats:
    """`compiles` counts the kernels compiled from source, not those found in a cache."""

    bytes_in_use: int
    peak_bytes: int
    cached_bytes: int
    compiles: int
    launches: int
    tunings: int


@dataclass(eq=False)
class Program:
    """A kernel that is ready to launch. `handle` is the back end's."""

    function: Function
    handle: Any
    limits: Limits

    def grid(self, groups: Triple) -> Triple:
        if any(count > most for count, most in zip(groups, self.limits.grid_shape, strict=True)):
            raise KernelError(f"{self.function.name}: grid {groups} exceeds the device's {self.limits.grid_shape}")
        return groups


def _schedule(device: Device) -> str:
    forced = os.environ.get("RUDA_SCHEDULE", "").strip().lower()
    if forced not in ("", "cpu", "gpu"):
        raise OptionError(f'RUDA_SCHEDULE must be "cpu", "gpu" or unset, got {forced!r}')
    return forced or ("cpu" if device.kind == "cpu" else "gpu")


class Runtime(ABC):
    """One in-order queue on one device, with its memory pool and its compiled kernels. Any thread may use it.

    A back end implements the abstract methods, sets `api_version`, and registers its class in the
    entry-point group `ruda.runtimes`.
    """

    api_version: ClassVar[int]

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device = device
        self.limits = limits
        self.schedule = _schedule(device)
        self._pool = Pool(self._allocate, self._drain, limits)
        self._launch_lock, self._compile_lock = threading.RLock(), threading.RLock()
        self._programs: dict[Function, Program] = {}
        self._handles: dict[str, Any] = {}
        self._checkpoint: Any = None
        self._queued_work = 0.0
        self._compiles = self._launches = self._tunings = 0
        self._zeros: Storage | None = None
        self._faults = Faults(self)
        process.at_exit(self._at_exit)

    @classmethod
    @abstractmethod
    def discover(cls) -> list[Device]:
        """Every device of this back end, or one entry that says why there is none. It must be quick."""

    @classmethod
    def verify(cls, device: Device) -> Device:
        """`device` after any slower check that it works."""
        return device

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

    @abstractmethod
    def _write(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Copy to the device, and return once `data` may be changed."""

    @abstractmethod
    def _read(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Copy from the device, and return once `data` is filled."""

    @abstractmethod
    def _printer(self, function: Function) -> Printer:
        """The dialect that this device compiles `function` in."""

    @abstractmethod
    def _toolchain(self, function: Function) -> str:
        """Everything besides the source that a compiled binary depends on."""

    @abstractmethod
    def _build(self, printer: Printer, source: str, binary: bytes | None) -> Any:
        """A handle to launch, from `binary` if it is given. Raises KernelError."""

    @abstractmethod
    def _binary(self, handle: Any) -> bytes:
        """What to keep on disk, if anything."""

    @abstractmethod
    def _enqueue(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes) -> None:
        """Queue a launch. Calls are serialised."""

    def _enqueue_soon(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes) -> None:
        """A back end may hold this launch back, until it is next asked for anything else."""
        self._enqueue(program, grid, buffers, scalars)

    @abstractmethod
    def _event(self) -> Any:
        """An event that follows all the work queued so far."""

    @abstractmethod
    def _is_done(self, event: Any) -> bool: ...

    @abstractmethod
    def _wait(self, event: Any | None) -> None:
        """Block until `event` or, if it is None, all work is done. Raises DeviceError if any has failed."""

    @abstractmethod
    def _seconds_between(self, start: Any, end: Any) -> float | None:
        """The time between two finished events, if the queue records it."""

    def stats(self) -> Stats:
        return Stats(*self._pool.usage(), self._compiles, self._launches, self._tunings)

    def reset_peak(self) -> None:
        """Restart `peak_bytes` from the bytes now in use."""
        self._pool.reset_peak()

    def empty_cache(self) -> None:
        """Give the pool's unused memory back to the driver."""
        self._pool.release()

    def synchronize(self) -> None:
        """Wait for the work queued so far. If this thread's has met a bad value, such as an index, raise that once."""
        self._drain()
        self._faults.check()

    def clear_errors(self) -> None:
        """Forget the bad values met so far, so that the tensors which they spoiled can be read as they are."""
        self._faults.clear()

    def _drain(self) -> None:
        if process.State.is_over:
            process.leave()
        self._await(self._event())

    def _await(self, event: Any) -> None:
        """Wait for an event that has just been queued, in a way that Ctrl-C can end if that may take long."""
        work, self._queued_work = self._queued_work, 0.0
        try:
            (self._poll if work > _LONG_WORK else self._wait)(event)
        except KeyboardInterrupt:
            self._queued_work += work
            raise
        if process.State.is_over:
            process.leave()

    def time(self, call: Callable[[], object]) -> float:
        """The seconds that the device takes over the work that `call` queues, measured by events."""
        self.synchronize()
        began, start = time.perf_counter(), self._event()
        call()
        end = self._event()
        self.synchronize()
        seconds = self._seconds_between(start, end)
        return time.perf_counter() - began if seconds is None else seconds

    def _check_size(self, operator: str, *results: Metadata | None) -> None:
        """Refuse a result that could never be allocated, before any work goes into planning it."""
        for layout in results:
            if layout is not None and layout.size * layout.dtype.itemsize > self.limits.allocation_bytes:
                raise OutOfMemoryError(
                    f"{operator}: a result of shape {layout.shape} exceeds the device's largest buffer, "
                    f"{self.limits.allocation_bytes >> 20:,} MiB"
                )

    def _require(self, dtype: DType, operator: str) -> None:
        if not self.limits.float64 and dtype in (float64, complex128):
            raise DTypeError(f"{operator}: {self.device.name} has no {dtype}; cast to single precision first")

    def _new_storage(self, nbytes: int) -> Storage:
        if process.State.is_over:
            process.leave()
        return self._pool.take(nbytes)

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

    def _upload(self, storage: Storage, offset: int, data: NDArray[np.uint8]) -> None:
        if process.State.is_over:
            process.leave()
        if data.size:
            self._write_in_turn(storage.buffer, offset, data)

    def _download(self, storage: Storage, offset: int, data: NDArray[np.uint8]) -> None:
        """Raises the error of a bad value that has spoiled `storage`, or that this thread has yet to hear of."""
        if process.State.is_over:
            process.leave()
        if storage.loan is not None:
            storage.loan.before()
        if data.size:
            self._read_in_turn(storage.buffer, offset, data)
        self._faults.check(storage.faults)

    def _write_in_turn(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """`_write`, in which Ctrl-C can end the wait for earlier work."""
        if self._queued_work > _LONG_WORK:
            self._drain()
        self._write(buffer, offset, data)

    def _read_in_turn(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """`_read`, in which Ctrl-C can end the wait for earlier work."""
        if self._queued_work > _LONG_WORK:
            self._drain()
        self._read(buffer, offset, data)

    def _launch(
        self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes, work: float, shared: bool = True
    ) -> None:
        """Queue a kernel. `work`, a rough count of its operations, only decides how it is sent and waited for.

        Unless the buffers are `shared` with another library, only this runtime can see their contents.
        """
        if process.State.is_over:
            process.leave()
        with self._launch_lock:
            enqueue = self._enqueue if shared or work > _TINY_WORK else self._enqueue_soon
            enqueue(program, grid, buffers, scalars)
            self._queued_work += work
            self._launches += 1
            if self._launches % _LAUNCHES_PER_CHECKPOINT:
                return
            earlier, self._checkpoint = self._checkpoint, self._event()
        if earlier is not None:
            self._poll(earlier)

    def _poll(self, event: Any) -> None:
        began = time.perf_counter()
        while not self._is_done(event):
            time.sleep(min(max((time.perf_counter() - began) / 200, 1e-4), 0.02))
        self._wait(event)

    def _load_all(self, functions: Sequence[Function]) -> list[Program]:
        """The kernels of a plan, ready to launch."""
        return [self._program(function) for function in functions]

    def _map_encoder(self, description: TensorMap) -> Callable[[Any, int], bytes]:
        """Gives the tensor map of a buffer from an offset on. Only a back end with a copy engine is asked."""
        raise NotImplementedError

    def _program(self, function: Function) -> Program:
        """`function` compiled, or found in memory or on disk."""
        if process.State.is_over:
            process.leave()
        if function not in self._programs:
            with self._compile_lock:
                self._programs[function] = Program(function, self._compile(function), self.limits)
        return self._programs[function]

    def _compile(self, function: Function) -> Any:
        printer = self._printer(function)
        self._check_limits(function, printer)
        source = printer.render()
        key = cache.key(self._toolchain(function), source)
        if key in self._handles:
            return self._handles[key]
        self._host_bytes(_COMPILER_BYTES, f"to compile {function.name}")
        began, handle, binary = time.perf_counter(), None, cache.load(key)
        if binary is not None:
            try:
                handle = self._build(printer, source, binary)
            except KernelError:
                binary = None
        if binary is None:
            handle = self._build(printer, source, None)
            self._compiles += 1
            if compiled := self._binary(handle):
                cache.store(key, compiled)
        how = "compiled" if binary is None else "loaded from the cache"
        log.debug("%s %s in %.0f ms", function.name, how, 1e3 * (time.perf_counter() - began))
        self._handles[key] = handle
        return handle

    def _check_limits(self, function: Function, printer: Printer) -> None:
        limits, name, group = self.limits, function.name, function.group
        if math.prod(group) > limits.group_items or any(map(int.__gt__, group, limits.group_shape)):
            raise KernelError(
                f"{name}: a work-group of {group} exceeds the device's {limits.group_items} items, "
                f"or its {limits.group_shape} along each axis"
            )
        needed = sum(printer.local_sizes())
        if needed > limits.local_bytes:
            raise KernelError(f"{name}: needs {needed} bytes of local memory; the device has {limits.local_bytes}")
        if printer.uses(float64):
            self._require(float64, name)

    def _at_exit(self) -> None:
        # A device that is still running while the interpreter frees its memory crashes the process.
        try:
            self._drain()
            process.stop_other_threads()
            with self._launch_lock:
                self._drain()
            for message in self._faults.unraised():
                log.warning("at exit: %s", message)
        except DeviceError as error:
            log.warning("at exit: %s", error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Runtime cannot be pickled; send runtime.device.spec and call get_runtime with it")

    def __deepcopy__(self, memo: object) -> Runtime:
        return self

    def __repr__(self) -> str:
        return f"<Runtime {self.device.spec} {self.device.name}>"
