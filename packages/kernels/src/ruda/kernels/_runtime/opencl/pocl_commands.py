"""A command list that is one launch on PoCL's CPU device.

PoCL's workers fall asleep after each kernel, and are woken twice for the next, while the host thread takes a core from
them to queue it. That costs as much as a small layer of a model, and no setting or call of OpenCL avoids it. So the
dispatcher of `_render.pocl_dispatcher` calls the kernels' machine code itself. This relies on three things that PoCL
does not promise: its binaries hold a shared library, the work-group function in that has a known signature, and a
buffer is mapped at the address that kernels see. Versions on which this has not been checked get `BoundKernels`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import struct
import sys
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ruda.core import RudaError
from ruda.kernels._log import log
from ruda.kernels._render.names import entry_point
from ruda.kernels._render.pocl_dispatcher import COUNTER_BYTES, DISPATCHER, MOST_PARAMETERS
from ruda.kernels._runtime import scratch
from ruda.kernels._runtime.commands import Command
from ruda.kernels._runtime.opencl import devices, pocl
from ruda.kernels._runtime.opencl.commands import BoundKernels
from ruda.kernels._runtime.opencl.pocl_worker import variant

if TYPE_CHECKING:
    from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime

_known_address = attrgetter("ruda_address")
_library_numbers = itertools.count()


def can_dispatch(runtime: OpenCLRuntime, commands: Sequence[Command]) -> bool:
    """In a context with other devices, PoCL has to know which buffers a launch uses."""
    functions = {command.program.function for command in commands}
    return (
        runtime._is_pocl_cpu
        and pocl.has_known_calls(runtime._handle.platform.version)
        and (sys.platform, platform.machine()) == ("linux", "x86_64")
        and runtime._context.num_devices == 1
        and devices.shares_host_memory(runtime._handle)
        and all(each.group == (1, 1, 1) for each in functions)
        and all(len(each.pointers) + len(each.locals) + 2 <= MOST_PARAMETERS for each in functions)
    )


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _libc_functions() -> tuple[int, ...]:
    return tuple(_address_of(ctypes.CDLL(None)[name]) for name in ("sched_yield", "usleep", "clock_gettime"))


@functools.cache
def _machine_code(binary: bytes, entry: str) -> int:
    """The address of a kernel's work-group function, in a copy of its library. PoCL unloads its own at any time."""
    # A binary lists files: the path of each, its length and its contents.
    name = f"/{variant((1, 1, 1), 'smallgrid')}/{entry}.so".encode()
    start = binary.index(name) + len(name) + 4
    (length,) = struct.unpack_from("<I", binary, start - 4)
    # The loader would take a path that it has seen before for the same library.
    path = os.path.join(scratch.with_room(), f"kernel-{next(_library_numbers)}.so")
    try:
        with open(path, "xb") as file:
            file.write(binary[start : start + length])
        return _address_of(ctypes.CDLL(path)[f"_pocl_kernel_{entry}_workgroup"])
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


class Pins:
    """Keeps buffers alive for the launches that know them only by address. Use it under the launch lock."""

    def __init__(self, runtime: OpenCLRuntime) -> None:
        self._runtime = runtime
        # The buffers of each launch, and its event unless Ctrl-C came first.
        self.launches: deque[list[Any]] = deque()

    def release_finished(self) -> None:
        while self.launches:
            oldest = self.launches[0]
            oldest[1] = oldest[1] or self._runtime._event()
            if not self._runtime._is_done(oldest[1]):
                return
            del self.launches[0]


class DispatchedKernels(BoundKernels):
    """The kernels and their grids are in a table that is made once. Each launch brings its addresses and structs."""

    def __init__(self, runtime: OpenCLRuntime, commands: Sequence[Command]) -> None:
        super().__init__(runtime, commands)
        # It compiles beside the other kernels. If it cannot, `_prepare` says so.
        with contextlib.suppress(RudaError):
            runtime._program(DISPATCHER)
        self._groups = max(runtime._drawing_groups(command.grid) for command in commands)
        self._counters = bytes(COUNTER_BYTES * (self._groups + 1))
        self._dispatcher: Any = None
        self._code: list[int] = []
        self._table: Any = None

    def _prepare(self) -> None:
        programs = [command.program for command in self.commands]
        try:
            self._dispatcher = self._runtime._program(DISPATCHER)
            if failure := self._runtime._finish(self._dispatcher):
                raise failure.error()
            self._code = [_machine_code(each.handle.binary, entry_point(each.function.name)) for each in programs]
        except (RudaError, OSError, ValueError, AttributeError) as error:
            log.warning("replaying one launch at a time, which is slower: %s", error)

    def _new_buffer(self, contents: bytes | array[int]) -> Any:
        cl = self._runtime._cl
        return cl.Buffer(self._runtime._context, cl.mem_flags.COPY_HOST_PTR, hostbuf=contents)

    def _new_table(self, arguments: Sequence[bytes]) -> Any:
        words = array("Q")
        for (program, grid, slots, _), code, packed in zip(self.commands, self._code, arguments, strict=True):
            sizes, groups = program.handle.local_sizes, self._runtime._drawing_groups(grid)
            words.extend((code, groups, *grid, program.function.flush_denormals, len(packed), len(slots), len(sizes)))
            words.extend((*slots, *(sum(sizes[:position]) for position in range(len(sizes)))))
        return self._new_buffer(words)

    def _addresses(self, buffers: Sequence[Any]) -> array[int] | None:
        """None if another library's buffer cannot be mapped."""
        try:
            return array("Q", list(map(_known_address, buffers)))
        except AttributeError:
            pass
        try:
            return array("Q", list(map(self._runtime._host_address, buffers)))
        except self._runtime._cl.LogicError:
            return None

    def _dispatch(self, buffers: Sequence[Any], arguments: Sequence[bytes], times: bytes = b"") -> Any:
        """Launch the dispatcher if that is possible, and give its state, which ends with the `times` that it fills."""
        runtime = self._runtime
        try:
            if not self._code or (addresses := self._addresses(buffers)) is None:
                return None
            if self._table is None:
                self._table = self._new_table(arguments)
            contents = b"".join((self._counters, addresses, *arguments, times))
            state = self._new_buffer(contents)
        except runtime._cl.Error as error:
            raise runtime._failure(error, "replaying launches") from error
        first = len(self._counters)
        offsets = first, first + 8 * len(addresses), len(contents) - len(times) if times else 0
        scalars = struct.pack("7Q", len(arguments), *offsets, *_libc_functions())
        runtime._pins.release_finished()
        runtime._pins.launches.append(pinned := [buffers, None])
        runtime._enqueue(self._dispatcher, (self._groups, 1, 1), (self._table, state), scalars)
        pinned[1] = runtime._last
        return state

    def send(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        if self._dispatch(buffers, arguments) is None:
            super().send(buffers, arguments)

    def send_timed(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> Callable[[], list[float]]:
        # Seconds and nanoseconds: at the start, and after each launch.
        times = np.zeros((len(arguments) + 1, 2), np.int64)
        if (state := self._dispatch(buffers, arguments, times.tobytes())) is None:
            return super().send_timed(buffers, arguments)

        def seconds() -> list[float]:
            self._runtime._read(state, state.size - times.nbytes, times.reshape(-1).view(np.uint8))
            # A core may be held up between finishing a launch and reading the clock.
            return [max(float(each), 0.0) for each in np.diff(times, axis=0) @ (1, 1e-9)]

        return seconds
