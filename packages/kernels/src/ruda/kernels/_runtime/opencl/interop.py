"""Shares queues and memory with PyOpenCL."""

import importlib
import threading
from typing import Any

from ruda.core import DeviceError, Metadata, ShapeError
from ruda.core.metadata import extent
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.loan import Loan, layout_in_elements, strides_in_bytes
from ruda.kernels._runtime.opencl import devices
from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime
from ruda.kernels._runtime.pool import Storage

_lock = threading.RLock()


class _EventLoan(Loan):
    """An array with no queue is ordered by the events that it carries."""

    def __init__(self, array: Any, runtime: OpenCLRuntime) -> None:
        super().__init__(array)
        self._array, self._runtime = array, runtime

    def before(self) -> None:
        _wait_for_events(self._array, self._runtime)

    def after(self) -> None:
        self._array.add_event(self._runtime._event())


def runtime_for(queue: Any) -> OpenCLRuntime:
    cl = devices.pyopencl()
    with _lock:
        if queue.int_ptr in OpenCLRuntime._by_queue:
            return OpenCLRuntime._by_queue[queue.int_ptr]
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise DeviceError("runtime_for: ruda needs an in-order queue; drop OUT_OF_ORDER_EXEC_MODE_ENABLE")
        # A reference of our own outlives the caller's `with queue:` block.
        return OpenCLRuntime._on_queue(cl.CommandQueue.from_int_ptr(queue.int_ptr))


def _runtime_in(context: Any, preferred: Runtime | None) -> OpenCLRuntime:
    with _lock:
        for runtime in (preferred, *OpenCLRuntime._by_queue.values()):
            if isinstance(runtime, OpenCLRuntime) and runtime._context == context:
                return runtime
        return runtime_for(devices.pyopencl().CommandQueue(context))


def _wait_for_events(array: Any, runtime: OpenCLRuntime) -> None:
    elsewhere = [event for event in array.events if event.command_queue != runtime.queue]
    if elsewhere:
        for event in elsewhere:
            if event.command_queue is not None:
                event.command_queue.flush()
        devices.pyopencl().enqueue_barrier(runtime.queue, wait_for=elsewhere)


def borrow(array: Any, preferred: Runtime | None, operator: str) -> tuple[Runtime, Storage, Metadata]:
    runtime = _runtime_in(array.context, preferred) if array.queue is None else runtime_for(array.queue)
    meta = layout_in_elements(array.shape, array.strides, array.offset, array.dtype, operator)
    if meta.size == 0:
        return runtime, runtime._new_storage(0), meta._replace(offset=0)
    cl, buffer = devices.pyopencl(), array.base_data
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise DeviceError(f"{operator}: the array is in shared virtual memory; give it a buffer allocator")
    low, high = extent(meta)
    if low < 0 or high * meta.dtype.itemsize > buffer.size:
        raise ShapeError(f"{operator}: the array's shape and strides reach outside its buffer of {buffer.size} bytes")
    storage = Storage(buffer, buffer.size)
    storage.loan = _EventLoan(array, runtime) if array.queue is None else Loan(array)
    storage.loan.read_only = bool(buffer.flags & cl.mem_flags.READ_ONLY)
    _wait_for_events(array, runtime)
    return runtime, storage, meta


def export(runtime: OpenCLRuntime, storage: Storage, meta: Metadata) -> Any:
    runtime._check_exported(storage)
    # Views of an Array share only the buffer, so there is no telling when the last of them is dropped.
    storage.retire()
    storage.loan = storage.loan or Loan(None)
    storage.loan.before()
    array = importlib.import_module("pyopencl.array").Array(
        runtime.queue,
        meta.shape,
        meta.dtype,
        data=storage.buffer,
        offset=meta.offset * meta.dtype.itemsize,
        strides=strides_in_bytes(meta),
        events=[runtime._event()],
    )
    array._ruda_storage = storage
    return array
