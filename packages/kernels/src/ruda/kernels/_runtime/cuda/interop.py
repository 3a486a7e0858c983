"""Shares streams and memory with PyCUDA, and through DLPack and `__cuda_array_interface__`.

An array interface with a mask or a foreign byte order is refused. One that names no stream is not ordered with a third
library's non-blocking stream.
"""

import ctypes
import functools
import importlib
import threading
from typing import Any, cast

import numpy as np

from ruda.core import DeviceError, DTypeError, Metadata
from ruda.core.dtypes import bfloat16
from ruda.core.metadata import dense, extent, is_dense
from ruda.kernels._runtime import dlpack, interop
from ruda.kernels._runtime.cuda import devices, streams
from ruda.kernels._runtime.cuda.context import Buffer, Context, primary
from ruda.kernels._runtime.cuda.foreign import ForeignStreamRuntime
from ruda.kernels._runtime.cuda.runtime import CudaRuntime
from ruda.kernels._runtime.cuda.streams import DEFAULT_STREAM, PER_THREAD_STREAM, StreamLoan
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.loan import layout_in_elements, strides_in_bytes
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._runtime.selection import get_runtime

_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9
# With this for its stream, DLPack's consumer orders the work itself.
_NO_STREAM = -1
# A borrowed buffer starts at a multiple of this many bytes, so that a tensor's offset shows its alignment.
_ALIGNMENT = 256

Borrowed = tuple[CudaRuntime, Storage, Metadata]

_lock = threading.RLock()
_contexts: dict[int, Context] = {}
_adopted: dict[tuple[Context, int], CudaRuntime] = {}


class _Consumer:
    """What a DLPack capsule holds."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage


def _require_driver(what: str) -> None:
    if reason := devices.missing():
        raise DeviceError(f"{what} is on a CUDA device, but {reason}")


def _query(name: str, kind: Any, *args: Any) -> int:
    """What a driver function writes through the argument given as `...`."""
    result = kind()
    streams.call(name, *(ctypes.byref(result) if arg is ... else arg for arg in args))
    return int(result.value or 0)


def _context(handle: int, index: int | None, what: str) -> Context:
    """Our hold on the context `handle`, which must be a primary one, or current now, or known already."""
    driver = devices.driver()
    current = driver.Context.get_current()
    if current is None or current.handle != handle:
        current = None
    else:
        index = _query("cuCtxGetDevice", ctypes.c_int, ...)
    # The driver reuses the handles of dead contexts, but PyCUDA's hashes differ.
    known = _contexts.get(handle)
    if known is not None and (current is None or hash(current) == hash(known.handle)):
        return known
    for candidate in map(primary, range(driver.Device.count()) if index is None else [index]):
        if candidate.handle.handle == handle:
            return candidate
    if current is None or index is None:
        raise DeviceError(f"{what} belongs to a CUDA context that is neither primary nor current; push it first")
    _contexts[handle] = Context(current, index)
    return _contexts[handle]


def _runtime_on(context: Context, stream: Any = None, handle: int = DEFAULT_STREAM) -> CudaRuntime:
    if stream is None and context.is_primary:
        return cast(CudaRuntime, get_runtime(f"cuda:{context.index}"))
    key = context, handle
    if key not in _adopted:
        is_foreign = not isinstance(stream, devices.driver().Stream | None)
        _adopted[key] = ForeignStreamRuntime(context, stream, handle) if is_foreign else CudaRuntime(context, stream)
    return _adopted[key]


def device_count() -> int:
    return int(devices.driver().Device.count())


def runtime_for(stream: Any) -> CudaRuntime:
    what, handle = "runtime_for: the stream", streams.handle_of(stream)
    if handle is None:
        raise DeviceError(f"runtime_for: needs a pyopencl.CommandQueue or a CUDA stream, got {stream!r}")
    if handle == PER_THREAD_STREAM:
        raise DeviceError(f"{what} is another one in each thread, and a runtime serves all threads; make a stream")
    _require_driver(what)
    if handle == DEFAULT_STREAM:
        # Each device has one. PyTorch says which it means, and CuPy means the current one.
        index = getattr(stream, "device_index", getattr(stream, "device_id", -1))
        if index < 0 and _query("cuCtxGetCurrent", ctypes.c_void_p, ...):
            index = _query("cuCtxGetDevice", ctypes.c_int, ...)
        return _runtime_on(primary(max(index, 0)))
    with _lock:
        context = _query("cuStreamGetCtx", ctypes.c_void_p, ctypes.c_void_p(handle), ...)
        return _runtime_on(_context(context, None, what), stream, handle)


def _runtime_at(address: int, preferred: Runtime | None, what: str) -> CudaRuntime:
    pointer = ctypes.c_uint64(address)
    index = _query("cuPointerGetAttribute", ctypes.c_int, ..., _POINTER_DEVICE, pointer)
    handle = _query("cuPointerGetAttribute", ctypes.c_void_p, ..., _POINTER_CONTEXT, pointer)
    with _lock:
        # Memory from a stream-ordered pool or a virtual mapping has no context: any on its device can use it.
        context = _context(handle, index, what) if handle else None
        fits = isinstance(preferred, CudaRuntime) and preferred.context.index == index
        if fits and context in (None, cast(CudaRuntime, preferred).context):
            return cast(CudaRuntime, preferred)
        return _runtime_on(context or primary(index))


def _wrapped(memory: dlpack.Memory, preferred: Runtime | None, operator: str, stream: int = DEFAULT_STREAM) -> Borrowed:
    owner, address, shape, strides, dtype, read_only = memory
    meta = layout_in_elements(shape, strides, address, dtype, operator)
    if meta.size == 0:
        nowhere = preferred if isinstance(preferred, CudaRuntime) else cast(CudaRuntime, get_runtime("cuda"))
        return nowhere, nowhere._new_storage(0), meta._replace(offset=0)
    runtime = _runtime_at(address, preferred, f"{operator}: the array")
    low, high = (end * dtype.itemsize for end in extent(meta))
    base = low - low % _ALIGNMENT
    storage = Storage(Buffer(runtime.context, base, []), high - base)
    storage.loan = loan = StreamLoan(owner, runtime, stream)
    loan.start, loan.read_only = low - base, read_only
    loan.hold_current()
    return runtime, storage, meta._replace(offset=(address - base) // dtype.itemsize)


def _from_dlpack(data: Any, preferred: Runtime | None, operator: str) -> Borrowed:
    index = int(data.__dlpack_device__()[1])
    is_near = isinstance(preferred, CudaRuntime) and preferred.context.index == index
    asking = cast(CudaRuntime, preferred if is_near else get_runtime(f"cuda:{index}"))
    try:
        # PyTorch exports only from the current device, and CuPy orders only that one's stream.
        with asking.context:
            memory = dlpack.import_device(data, asking._stream_number)
    except BufferError as error:
        raise DeviceError(f"{operator}: this {type(data).__name__} does not share its memory: {error}") from error
    runtime, storage, meta = _wrapped(memory, asking, operator)
    if runtime is not asking:
        asking._drain()
    if isinstance(storage.loan, StreamLoan) and not interop.has_current_stream(data):
        storage.loan.add_stranger(storage)
    return runtime, storage, meta


def borrow(data: Any, preferred: Runtime | None, operator: str) -> Borrowed:
    what = f"{operator}: the array"
    _require_driver(what)
    if interop.offers_cuda_dlpack(data):
        return _from_dlpack(data, preferred, operator)
    interface = data.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise DTypeError(f"{what} has a mask, and tensors have none")
    (address, read_only), shape = interface["data"], interface["shape"]
    # NumPy has no code for bfloat16, and PyTorch and ml_dtypes both call it two raw bytes.
    dtype = bfloat16 if interface["typestr"][1:] == "V2" else np.dtype(interface["typestr"])
    strides = interface.get("strides") or strides_in_bytes(dense(shape, dtype))
    memory = dlpack.Memory(data, address, shape, strides, dtype, read_only)
    return _wrapped(memory, preferred, operator, interface.get("stream") or DEFAULT_STREAM)


def _address(storage: Storage, meta: Metadata) -> int:
    return int(storage.buffer.address + meta.offset * meta.dtype.itemsize) if meta.size else 0


def _loan_of(runtime: CudaRuntime, storage: Storage) -> StreamLoan:
    """Another library is about to get `storage`."""
    runtime._check_exported(storage)
    runtime._pool.lend(storage, runtime._wait_for_all_streams)
    with _lock:
        if not isinstance(storage.loan, StreamLoan):
            loan = StreamLoan(None, runtime)
            loan.read_only = storage.loan is not None and storage.loan.read_only
            storage.loan = loan
        return storage.loan


def _share(runtime: CudaRuntime, storage: Storage) -> None:
    """Order `storage` with the other libraries' streams from now on, for consumers that ignore the one we name."""
    loan = _loan_of(runtime, storage)
    loan.before()
    loan.after()


def to_dlpack(
    runtime: CudaRuntime,
    storage: Storage,
    meta: Metadata,
    stream: int | None,
    max_version: tuple[int, int] | None,
    is_copy: bool,
) -> Any:
    loan, consumer, device = _loan_of(runtime, storage), _Consumer(storage), (dlpack.CUDA, runtime.context.index)
    address = _address(storage, meta)
    capsule = dlpack.export(consumer, address, meta, device, max_version, read_only=loan.read_only, is_copy=is_copy)
    if stream != _NO_STREAM:
        stream = stream or DEFAULT_STREAM
        loan.before()
        if stream != runtime._stream_number:
            with runtime._doing("ordering two streams"):
                streams.order(runtime._stream_number, [stream])
        if adopted := _adopted.get((runtime.context, stream)):
            loan.hold({stream: adopted})
        if not loan.follows(stream):
            loan.add_stranger(consumer)
    return capsule


def array_interface(runtime: CudaRuntime, storage: Storage, meta: Metadata) -> dict[str, Any]:
    _share(runtime, storage)
    return {
        "version": 3,
        "shape": meta.shape,
        "strides": None if is_dense(meta) else strides_in_bytes(meta),
        "typestr": meta.dtype.str,
        "data": (_address(storage, meta), storage.loan is not None and storage.loan.read_only),
        "stream": runtime._stream_number,
    }


@functools.cache
def _holder_class() -> Any:
    class Holder(devices.driver().PointerHolderBase):  # type: ignore[misc]
        """A `gpudata` that keeps its memory out of the pool."""

        def __init__(self, storage: Storage, address: int) -> None:
            super().__init__()
            self._storage, self._address = storage, address

        def get_pointer(self) -> int:
            return self._address

        __int__ = __index__ = get_pointer

    return Holder


def export(runtime: CudaRuntime, storage: Storage, meta: Metadata) -> Any:
    _share(runtime, storage)
    holder, arrays = _holder_class()(storage, _address(storage, meta)), importlib.import_module("pycuda.gpuarray")
    with runtime._doing("making a GPUArray"):
        return arrays.GPUArray(meta.shape, meta.dtype, gpudata=holder, base=holder, strides=strides_in_bytes(meta))
