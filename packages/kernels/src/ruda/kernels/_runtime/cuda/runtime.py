"""The runtime on PyCUDA."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import add, attrgetter, mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruda.core import DeviceError, KernelError, OutOfMemoryError
from ruda.kernels._ir import Function, Triple
from ruda.kernels._render import CudaPrinter
from ruda.kernels._render.printer import Printer
from ruda.kernels._runtime.commands import Command, CommandList
from ruda.kernels._runtime.compiler import KernelLimits
from ruda.kernels._runtime.cuda import devices, nvrtc
from ruda.kernels._runtime.cuda.context import Buffer, Context, Event, primary
from ruda.kernels._runtime.cuda.graph import CudaGraph
from ruda.kernels._runtime.cuda.streams import DEFAULT_STREAM
from ruda.kernels._runtime.device import Device
from ruda.kernels._runtime.interface import API_VERSION, Program, Runtime
from ruda.kernels._runtime.process import claim_driver
from ruda.kernels._runtime.tensor_maps import MAP_BYTES, TensorMap, encoder

_address_of = attrgetter("address")


class _Compiled(NamedTuple):
    """`function` is a list, so that it can be emptied while the context is current.

    `for_graphs` gets the same kernel as `cuda-bindings` knows it, when a graph first needs that.
    The last `map_bytes` of a launch's arguments are tensor maps, which the kernel expects at `maps_at`.
    """

    function: list[Any]
    cubin: bytes
    shared_bytes: int
    addresses: struct.Struct
    no_offsets: bytes
    itemsizes: list[int]
    map_bytes: int
    maps_at: int
    for_graphs: list[Any]

    def parameters(self, buffers: Sequence[Buffer], scalars: bytes) -> bytes:
        """What the kernel is called with: its pointers, which include their offsets, its struct and its maps."""
        _, _, _, addresses, no_offsets, itemsizes, map_bytes, maps_at, _ = self
        starts: Iterator[int] = map(_address_of, buffers)
        if not scalars.startswith(no_offsets):
            starts = map(add, starts, map(mul, addresses.unpack_from(scalars), itemsizes))
        packed = addresses.pack(*starts) + scalars
        return packed[:-map_bytes].ljust(maps_at, b"\0") + packed[-map_bytes:] if map_bytes else packed


class CudaRuntime(Runtime):
    """`stream` is a PyCUDA `Stream`, or None for the default stream.

    That is the one PyTorch, CuPy and `GPUArray` use unless told otherwise, and it is ordered with every
    stream that is not marked non-blocking.
    """

    api_version = API_VERSION
    _tells_when_taken = True

    def __init__(self, context: Context, stream: Any = None) -> None:
        self._driver = devices.driver()
        self.context, self._stream = context, stream
        self._stream_number = DEFAULT_STREAM if stream is None else int(stream.handle)
        self._push, self._pop = context.handle.push, self._driver.Context.pop
        self._architecture = devices.architecture(context.index)
        device = devices.describe(context.index)
        if not device.usable or not (device := self.verify(device)).usable:
            raise DeviceError(f"{device.spec} ({device.name}) is not usable: {device.reason}")
        super().__init__(device, devices.limits(context.index))

    @classmethod
    def discover(cls) -> list[Device]:
        return devices.discover()

    @classmethod
    def _identity(cls, device: Device) -> str:
        return f"{super()._identity(device)} | NVRTC {'.'.join(map(str, nvrtc.version()))}"

    @classmethod
    def open(cls, device: Device) -> CudaRuntime:
        assert device.index is not None
        claim_driver()
        try:
            return cls(primary(device.index))
        except devices.driver().Error as error:
            raise DeviceError(f"{device.spec} ({device.name}) cannot be opened: {error}") from error

    @property
    def stream(self) -> Any:
        """The stream, with all of this runtime's work so far on it."""
        self._send_backlog()
        return self._stream

    def _failure(self, error: Exception, doing: str) -> Exception:
        if isinstance(error, self._driver.MemoryError):
            return OutOfMemoryError(f"{self.device.name} ran out of memory while {doing}: {error}")
        return DeviceError(f"{self.device.name} failed while {doing}: {error}")

    @contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        """Make the context current, and turn PyCUDA's errors into ours."""
        try:
            with self.context:
                yield
        except self._driver.Error as error:
            raise self._failure(error, what) from error

    def _allocate(self, nbytes: int) -> Buffer | None:
        try:
            with self._doing("allocating"):
                allocation = self._driver.mem_alloc(nbytes)
                return Buffer(self.context, int(allocation), [allocation])
        except OutOfMemoryError:
            return None

    def _locate(self, buffer: Buffer) -> tuple[Hashable, int]:
        return None, buffer.address

    def _write(self, buffer: Buffer, offset: int, data: NDArray[np.uint8]) -> None:
        with self._doing("copying to it"):
            self._driver.memcpy_htod_async(buffer.address + offset, data, self._stream)
            # From page-locked memory the copy would still be reading `data`.
            self._record().handle.synchronize()

    def _read(self, buffer: Buffer, offset: int, data: NDArray[np.uint8]) -> None:
        with self._doing("copying from it"):
            self._driver.memcpy_dtoh_async(data, buffer.address + offset, self._stream)
            self._record().handle.synchronize()

    def _printer(self, function: Function) -> Printer:
        return CudaPrinter(function)

    def _toolchain(self, function: Function) -> str:
        return f"NVRTC {nvrtc.version()} | {self._architecture} | {self.device.name}"

    def _compile_job(self, printer: Printer, source: str) -> Callable[[], bytes]:
        return lambda: nvrtc.compile_source(source, printer.function.name, self._architecture).cubin

    def _build(self, printer: Printer, source: str, binary: bytes | None) -> _Compiled:
        name, driver, shared_bytes = printer.function.name, self._driver, sum(printer.local_arguments())
        cubin = binary or self._compile_job(printer, source)()
        with self._doing(f"loading {name}"):
            try:
                function = driver.module_from_buffer(cubin).get_function(printer.entry)
                if shared_bytes:
                    function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
            except (driver.LogicError, driver.RuntimeError) as error:
                raise KernelError(f"{name}: the driver cannot load it: {error}") from error
        assert isinstance(printer, CudaPrinter)
        addresses, map_bytes = struct.Struct("q" * len(printer.function.pointers)), printer.tensor_maps * MAP_BYTES
        maps_at = map_bytes and nvrtc.last_parameter_offset(cubin)
        itemsizes = [node.type.dtype.itemsize for node in printer.function.pointers]
        no_offsets = bytes(addresses.size)
        return _Compiled([function], cubin, shared_bytes, addresses, no_offsets, itemsizes, map_bytes, maps_at, [])

    def _kernel_limits(self, handle: _Compiled) -> KernelLimits:
        get, names = handle.function[0].get_attribute, self._driver.function_attribute
        with self._doing("asking for a kernel's limits"):
            return KernelLimits(get(names.MAX_THREADS_PER_BLOCK), get(names.SHARED_SIZE_BYTES) + handle.shared_bytes)

    def _map_encoder(self, description: TensorMap) -> Callable[[Buffer, int], bytes]:
        encode = encoder(description, self.context)
        return lambda buffer, offset: encode(buffer.address + offset * description.itemsize)

    def _binary(self, handle: _Compiled) -> bytes:
        return handle.cubin

    def _enqueue(self, program: Program, grid: Triple, buffers: Sequence[Buffer], scalars: bytes) -> None:
        compiled = program.handle
        function, arguments = compiled.function[0], compiled.parameters(buffers, scalars)
        try:
            self._push()
            try:
                self._is_taken = True
                # This is what prepared_async_call ends in, once it has packed the arguments itself.
                function._launch_kernel(grid, program.function.group, arguments, compiled.shared_bytes, self._stream)
            finally:
                self._pop()
        except self._driver.Error as error:
            raise self._failure(error, f"launching {program.function.name}") from error

    def _command_list(self, commands: Sequence[Command]) -> CommandList:
        return CudaGraph(self, commands)

    def _record(self) -> Event:
        event = Event(self.context)
        event.handle.record(self._stream)
        return event

    def _event(self) -> Event:
        with self._doing("recording an event"):
            return self._record()

    def _is_done(self, event: Event) -> bool:
        with self._doing("running a kernel"):
            return bool(event.handle.query())

    def _wait(self, event: Event | None) -> None:
        with self._doing("running a kernel"):
            awaited = event or self._record()
            awaited.handle.synchronize()

    def _wait_for_all_streams(self) -> None:
        self._drain()
        with self._doing("waiting for other libraries' work"):
            self._driver.Context.synchronize()

    def _seconds_between(self, start: Event, end: Event) -> float:
        with self._doing("timing"):
            return float(end.handle.time_since(start.handle)) * 1e-3

    def _at_exit(self) -> None:
        super()._at_exit()
        # The interpreter would drop these with no context current, perhaps not on the thread that made it.
        self._checkpoint = None
        functions = [build.handle.function for build in self._handles.values() if build.handle is not None]
        for objects in (self.context.events, *functions):
            self.context.release(objects)
