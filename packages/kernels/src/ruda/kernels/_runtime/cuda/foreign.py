"""A runtime on a stream that PyCUDA has not made, and so cannot use."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruda.kernels._ir import Triple
from ruda.kernels._runtime.cuda import devices, graph
from ruda.kernels._runtime.cuda.context import Buffer, Context, Event
from ruda.kernels._runtime.cuda.runtime import CudaRuntime
from ruda.kernels._runtime.cuda.streams import call, order
from ruda.kernels._runtime.interface import Program

_NON_BLOCKING = 1


class ForeignStreamRuntime(CudaRuntime):
    """Kernels and graphs go to the other library's stream.

    Copies, which the host waits for, and events go to a PyCUDA stream that first waits for that one.
    """

    def __init__(self, context: Context, stream: Any, handle: int) -> None:
        with context:
            super().__init__(context, devices.driver().Stream(_NON_BLOCKING))
        self._foreign, self._stream_number = stream, handle

    @property
    def stream(self) -> Any:
        self._send_backlog()
        return self._foreign

    def _catch_up(self) -> None:
        with self._doing("ordering two streams"):
            order(self._stream_number, [self._stream.handle])

    def _write(self, buffer: Buffer, offset: int, data: NDArray[np.uint8]) -> None:
        self._catch_up()
        super()._write(buffer, offset, data)

    def _read(self, buffer: Buffer, offset: int, data: NDArray[np.uint8]) -> None:
        self._catch_up()
        super()._read(buffer, offset, data)

    def _record(self) -> Event:
        self._catch_up()
        return super()._record()

    def _enqueue(self, program: Program, grid: Triple, buffers: Sequence[Buffer], scalars: bytes) -> None:
        compiled, stream = program.handle, ctypes.c_void_p(self._stream_number)
        parameters = graph.Parameters(compiled.parameters(buffers, scalars))
        with self._doing(f"launching {program.function.name}"):
            function = ctypes.c_void_p(int(graph.function_of(program)))
            launch = function, *grid, *program.function.group, compiled.shared_bytes, stream, None, parameters.extra
            self._is_taken = True
            call("cuLaunchKernel", *launch)
