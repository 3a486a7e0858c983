"""The runtime on PyOpenCL."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruda.core import DeviceError, KernelError, OutOfMemoryError
from ruda.kernels._ir import Function, Triple
from ruda.kernels._render import PoclCpuPrinter
from ruda.kernels._render.pocl import COUNTER_PITCH
from ruda.kernels._render.pocl_dispatcher import DISPATCHER, DispatcherPrinter
from ruda.kernels._render.printer import Printer
from ruda.kernels._runtime import cache, process, scratch
from ruda.kernels._runtime.commands import Command, CommandList
from ruda.kernels._runtime.compiler import KernelLimits
from ruda.kernels._runtime.device import Device
from ruda.kernels._runtime.interface import API_VERSION, Program, Runtime
from ruda.kernels._runtime.opencl import devices, huge_pages, intel, pocl, pocl_compiler
from ruda.kernels._runtime.opencl.commands import BoundKernels
from ruda.kernels._runtime.opencl.pocl_commands import DispatchedKernels, Pins, can_dispatch
from ruda.kernels._runtime.opencl.pocl_worker import Request

_MOST_HELD = 32


class _Compiled(NamedTuple):
    program: Any
    kernel: Any
    set_arg: Any
    set_bytes: Any
    group: Triple
    draws_tickets: bool
    binary: bytes | None
    entry: str
    local_sizes: list[int]


@functools.cache
def _safe_vector_bytes(index: int) -> int | str:
    handle = devices.handles()[index]
    native = devices.native_vector_bytes(handle)
    if devices.is_pocl_cpu(handle) and cache.is_cold():
        pocl_compiler.start_early(devices.identity(handle))
    return pocl_compiler.probe(index, devices.identity(handle), native) if devices.is_fragile(handle) else native


class OpenCLRuntime(Runtime):
    api_version = API_VERSION
    _tells_when_taken = True
    _shortest_list = 4
    _by_queue: ClassVar[dict[int, OpenCLRuntime]] = {}

    def __init__(self, queue: Any, device: Device, vector_bytes: int) -> None:
        self._cl = cl = devices.pyopencl()
        self._queue, self._context, self._handle = queue, queue.context, queue.device
        self._held: list[tuple[Program, Triple, Sequence[Any], bytes]] = []
        self._last: Any = None
        self._pins = Pins(self)
        self._unflushed = 0
        self._enqueue_kernel = cl.enqueue_nd_range_kernel
        self._copies: deque[Any] = deque(maxlen=_MOST_HELD)
        self._cores = queue.device.max_compute_units
        self._is_pocl_cpu = devices.is_pocl_cpu(queue.device)
        self._is_avx512 = vector_bytes == 64 and "x86_64" in queue.device.version
        # An old PoCL may compile for AVX2 but link built-ins that take their arguments in AVX-512 registers.
        self._builtin_bytes = min(vector_bytes, 32) if devices.is_fragile(queue.device) else 128
        self._skips_header = self._is_pocl_cpu and pocl.is_pips(queue.device.platform.version)
        self._dialect = devices.dialect(queue.device)
        self._sure_group_items = devices.sure_group_items(queue.device)
        # Without ALLOC_HOST_PTR, a CPU driver that runs out of memory aborts at the buffer's first use.
        self._flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if device.kind == "cpu" else 0)
        super().__init__(device, devices.limits(queue.device, vector_bytes))
        self._has_pairs = self.limits.bfloat16_pairs
        self._by_queue[queue.int_ptr] = self

    @classmethod
    def discover(cls) -> list[Device]:
        return devices.discover()

    @classmethod
    def verify(cls, device: Device) -> Device:
        assert device.index is not None
        width = _safe_vector_bytes(device.index)
        return dataclasses.replace(device, reason=width) if isinstance(width, str) else super().verify(device)

    @classmethod
    def _needs_check(cls, device: Device) -> bool:
        # Oclgrind calls itself a GPU, and would interpret the check for many minutes.
        return super()._needs_check(device) and not device.driver.startswith("Oclgrind")

    @classmethod
    def _identity(cls, device: Device) -> str:
        assert device.index is not None
        return devices.identity(devices.handles()[device.index])

    @classmethod
    def open(cls, device: Device) -> OpenCLRuntime:
        assert device.index is not None
        return cls._unprobed(device.index, int(_safe_vector_bytes(device.index)))

    @classmethod
    def _unprobed(cls, index: int, vector_bytes: int) -> OpenCLRuntime:
        """A runtime with a context and a queue of its own."""
        process.claim_driver()
        cl, handle = devices.pyopencl(), devices.handles()[index]
        try:
            # On Intel's CPU runtime a queue does not keep its context alive.
            context = cl.Context([handle])
            queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        except cl.Error as error:
            raise DeviceError(f"opencl:{index} ({handle.name}) cannot be opened: {error}") from error
        return cls(queue, devices.describe(handle, index), vector_bytes)

    @classmethod
    def _on_queue(cls, queue: Any) -> OpenCLRuntime:
        """A runtime on the caller's queue."""
        process.claim_driver()
        handles, whole = devices.handles(), queue.device
        while whole not in handles:
            whole = whole.parent_device
        device = cls.verify(devices.describe(queue.device, handles.index(whole)))
        if not device.usable:
            raise DeviceError(f"{device.spec} ({device.name}) is not usable: {device.reason}")
        return cls(queue, device, int(_safe_vector_bytes(handles.index(whole))))

    def _locate(self, buffer: Any) -> tuple[Hashable, int]:
        parent = buffer.associated_memobject
        return (buffer.int_ptr, 0) if parent is None else (parent.int_ptr, buffer.offset)

    def _failure(self, error: Exception, doing: str) -> Exception:
        if isinstance(error, self._cl.MemoryError):
            return OutOfMemoryError(f"{self.device.name} ran out of memory while {doing}: {error}")
        return DeviceError(f"{self.device.name} failed while {doing}: {error}")

    def _allocate(self, nbytes: int) -> Any:
        cl = self._cl
        try:
            buffer = cl.Buffer(self._context, self._flags, nbytes)
            buffer.ruda_identity = object()
            if self.device.kind != "cpu":
                # Drivers allocate at first use. Only now can the pool still make room and try again.
                cl.enqueue_migrate_mem_objects(self._queue, [buffer], flags=cl.mem_migration_flags.CONTENT_UNDEFINED)
            elif self._is_pocl_cpu and nbytes >= huge_pages.LEAST_BYTES:
                huge_pages.advise(self._host_address(buffer), nbytes)
        except cl.Error as error:
            if error.code in (
                cl.status_code.OUT_OF_HOST_MEMORY,
                cl.status_code.OUT_OF_RESOURCES,
                cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
            ):
                return None
            raise self._failure(error, "allocating") from error
        return buffer

    def _host_address(self, buffer: Any) -> int:
        """Where a buffer of PoCL's CPU device lies. PoCL maps that very memory, and gives its address at once."""
        if (address := getattr(buffer, "ruda_address", None)) is None:
            cl, queue = self._cl, self._queue
            mapped, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, 1, np.uint8, is_blocking=False)
            address = mapped.ctypes.data
            mapped.base.release(queue)
            if hasattr(buffer, "ruda_identity"):
                buffer.ruda_address = address
        return int(address)

    def _write(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        self._await(self._copy(buffer, data, "copying to it", dst_offset=offset))

    def _write_soon(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        self._copy(buffer, data, "copying to it", dst_offset=offset)

    def _read(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        self._await(self._copy(data, buffer, "copying from it", src_offset=offset))

    _write_in_turn, _read_in_turn = _write, _read

    def _copy(self, target: Any, source: Any, doing: str, **offset: int) -> Any:
        """PoCL's blocking copy waits for an empty queue, which never comes while another thread is filling it."""
        if self._held:
            self._send_held()
        try:
            event = self._cl.enqueue_copy(self._queue, target, source, is_blocking=False, **offset)
            # Dropping the event waits for the copy, which would hold up Ctrl-C.
            self._copies.append(event)
            self._queue.flush()
        except self._cl.Error as error:
            raise self._failure(error, doing) from error
        return event

    def _printer(self, function: Function) -> Printer:
        if function is DISPATCHER:
            return DispatcherPrinter(self._handle.local_mem_size, self._skips_header)
        if self._is_pocl_cpu and function.group == (1, 1, 1):
            return PoclCpuPrinter(function, self._builtin_bytes, self._is_avx512, self._skips_header, self._has_pairs)
        settings = function, self._builtin_bytes, not self._is_pocl_cpu, self._skips_header
        printer = self._dialect(*settings, sub_group_items=self.limits.sub_group_items)
        # A kernel that may shuffle declares the local memory of both its ways.
        return printer if sum(printer.local_sizes()) <= self.limits.local_bytes else self._dialect(*settings)

    @functools.cached_property
    def _tickets(self) -> Any:
        """The counters of `PoclCpuPrinter`. The queue is in order, so all kernels can share them."""
        flags, zeros = self._cl.mem_flags, np.zeros((self._cores + 1, COUNTER_PITCH), np.uint32)
        return self._cl.Buffer(self._context, flags.READ_WRITE | flags.COPY_HOST_PTR, hostbuf=zeros)

    def _options(self, function: Function) -> list[str]:
        shuffles = self.limits.sub_group_items and function.shuffles
        options = [f"-cl-std=CL{devices.shuffle_standard(self._handle) if shuffles else '1.2'}", "-w"]
        if self._skips_header:
            options.append(pocl.SKIP_HEADER)
        if function.flush_denormals and self.device.kind == "cpu":
            options.append("-cl-denorms-are-zero")
        if self._handle.single_fp_config & self._cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        return options

    def _toolchain(self, function: Function) -> str:
        settings = [os.environ.get(name, "") for name in ("POCL_EXTRA_BUILD_FLAGS", "POCL_WORK_GROUP_SPECIALIZATION")]
        identity = devices.identity(self._handle)
        return f"{identity} | {self.limits.vector_bytes} | {self._options(function)} | {settings}"

    def _compile_job(self, printer: Printer, source: str) -> Callable[[], Any] | None:
        function = printer.function
        if self._is_pocl_cpu:
            request = Request(source, self._options(function), printer.entry, function.group)
            return pocl_compiler.job(devices.identity(self._handle), function.name, request)
        # Oclgrind's compiler shares its state with the simulator, without a lock.
        return None if self._handle.platform.name == "Oclgrind" else functools.partial(self._built, function, source)

    def _built(self, function: Function, code: str | bytes) -> Any:
        """A program of the driver's, from a source or a binary. One that spills gets more registers, if it can."""
        build = functools.partial(devices.program, self._context, self._handle, code)
        try:
            program = build(self._options(function))
        except self._cl.Error as error:
            raise self._refusal(function, error) from error
        if isinstance(code, str) and intel.has_large_register_file(self._handle):
            # With half the threads, a core may not hold the largest work-groups.
            has_room = 4 * math.prod(function.group) <= self.limits.group_items
            with contextlib.suppress(self._cl.Error):
                if has_room and intel.spills(program, self._handle):
                    return build([*self._options(function), intel.LARGE_REGISTER_FILE])
        return program

    def _refusal(self, function: Function, error: Exception) -> KernelError:
        said = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return KernelError(f"{function.name}: {self.device.driver} cannot compile it: {said}")

    def _build(self, printer: Printer, source: str, binary: Any) -> _Compiled:
        function, program = printer.function, binary or source
        if self._is_pocl_cpu:
            scratch.with_room()
        if isinstance(program, str | bytes):
            program = self._built(function, program)
        draws_tickets, kept = isinstance(printer, PoclCpuPrinter), binary if isinstance(binary, bytes) else None
        described = function.group, draws_tickets, kept, printer.entry, printer.local_arguments()
        try:
            return self._with_own_kernel(_Compiled(program, None, None, None, *described))
        except self._cl.Error as error:
            raise self._refusal(function, error) from error

    def _kernel_limits(self, handle: _Compiled) -> KernelLimits | None:
        if self._is_pocl_cpu and handle.group == (1, 1, 1):
            return None
        return KernelLimits(*devices.kernel_limits(handle.kernel, self._handle))

    def _with_own_kernel(self, compiled: _Compiled) -> _Compiled:
        """`compiled` with a new kernel object, whose last arguments are set: its local arrays, and the tickets."""
        kernel = devices.kernel(compiled.program, compiled.entry)
        fixed = [*map(self._cl.LocalMemory, compiled.local_sizes), *([self._tickets] if compiled.draws_tickets else [])]
        for index, argument in enumerate(fixed, kernel.num_args - len(fixed)):
            kernel.set_arg(index, argument)
        # set_arg finds out that it has bytes by catching two C++ exceptions, which takes 8 µs.
        set_bytes = getattr(kernel, "_set_arg_buf", kernel.set_arg)
        return compiled._replace(kernel=kernel, set_arg=kernel.set_arg, set_bytes=set_bytes)

    def _binary(self, handle: _Compiled) -> bytes:
        get, names = handle.program.get_info, self._cl.program_info
        try:
            return handle.binary or bytes(get(names.BINARIES)[get(names.DEVICES).index(self._handle)])
        except self._cl.Error:
            return b""

    @property
    def queue(self) -> Any:
        """The `pyopencl.CommandQueue`, with all of this runtime's work so far on it."""
        self._send_backlog()
        if self._held:
            self._send_held()
        return self._queue

    def _enqueue_soon(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes) -> None:
        """PoCL's workers fall asleep between tiny kernels, and waking them costs several launches."""
        held = self._held
        held.append((program, grid, buffers, scalars))
        if not self._is_pocl_cpu:
            self._send_held()
            self._unflushed += 1
            if self._unflushed >= _MOST_HELD:
                self._flush()
        elif len(held) >= _MOST_HELD:
            self._send_held()

    def _enqueue(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes) -> None:
        self._is_taken = True
        self._held.append((program, grid, buffers, scalars))
        self._send_held()
        if not self._is_pocl_cpu:
            self._flush()

    def _command_list(self, commands: Sequence[Command]) -> CommandList:
        return (DispatchedKernels if can_dispatch(self, commands) else BoundKernels)(self, commands)

    def _drawing_groups(self, grid: Triple) -> int:
        """How many work-groups are launched of a kernel that draws tickets."""
        return min(math.prod(grid), int(self._cores))

    def _flush(self) -> None:
        """Some drivers start nothing until they are told to. That has a cost, which tiny launches share."""
        self._unflushed = 0
        try:
            self._queue.flush()
        except self._cl.Error as error:
            raise self._failure(error, "starting its queue") from error

    def _send_held(self) -> None:
        """A launch leaves the list once it is sent: not before, for other threads, and not without, after Ctrl-C."""
        held, enqueue, queue, cores = self._held, self._enqueue_kernel, self._queue, self._cores
        with self._launch_lock:
            while held:
                program, grid, buffers, scalars = held[0]
                _, kernel, set_arg, set_bytes, group, draws_tickets, _, _, _ = program.handle
                offset, index, is_spent = None, 0, False
                if draws_tickets:
                    groups = grid[0] * grid[1] * grid[2]
                    grid, offset = (groups if groups < cores else cores, 1, 1), grid
                try:
                    for buffer in buffers:
                        set_arg(index, buffer)
                        index += 1
                    set_bytes(index, scalars)
                    is_spent = True
                    self._last = enqueue(queue, kernel, grid, group, offset, None, True)
                except Exception as error:
                    is_spent = True
                    raise self._failure(error, f"launching {program.function.name}") from error
                finally:
                    if is_spent:
                        del held[0]

    def _event(self) -> Any:
        if self._held:
            self._send_held()
        event = self._cl.enqueue_marker(self._queue)
        self._flush()
        return event

    def _is_done(self, event: Any) -> bool:
        return bool(event.command_execution_status <= 0)

    def _wait(self, event: Any | None) -> None:
        event, last = event or self._event(), self._last
        try:
            event.wait()
        except self._cl.Error as error:
            raise self._failure(error, "running a kernel") from error
        if self._pins.launches:
            with self._launch_lock:
                self._pins.release_finished()
        # Some drivers skip a kernel that they cannot load, and say so only here.
        if last is not None and (status := last.command_execution_status) < 0:
            self._last = None
            raise DeviceError(f"{self.device.name} failed to run a kernel (status {status})")

    def _seconds_between(self, start: Any, end: Any) -> float | None:
        if not self._queue.properties & self._cl.command_queue_properties.PROFILING_ENABLE:
            return None
        try:
            return float(end.profile.end - start.profile.end) * 1e-9
        except self._cl.Error:  # Not every driver stamps a marker.
            return None
