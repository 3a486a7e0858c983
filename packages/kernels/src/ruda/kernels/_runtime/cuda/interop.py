"""Shares streams and memory with PyCUDA, and with whatever has a `__cuda_array_interface__`."""

import ctypes
import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from ruda.core import DeviceError, DTypeError, Metadata
from ruda.core.dtypes import bfloat16
from ruda.core.metadata import dense, extent, is_dense
from ruda.kernels._runtime.cuda import devices
from ruda.kernels._runtime.cuda.context import Buffer, Context, primary
from ruda.kernels._runtime.cuda.runtime import DEFAULT_STREAM, CudaRuntime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.loan import Loan, layout_in_elements, strides_in_bytes
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels._runtime.tensor_maps import libcuda

_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9
_EVENT_WITHOUT_TIMING = 2
# A borrowed buffer starts at a multiple of this many bytes, so that a tensor's offset shows its alignment.
_ALIGNMENT = 256

_lock = threading.RLock()
_contexts: dict[int, Context] = {}
_adopted: dict[tuple[Context, int | None], CudaRuntime] = {}


def _call(name: str, *args: Any) -> None:
    """The driver functions that PyCUDA does not offer, or not for another library's stream."""
    if status := getattr(libcuda(), name)(*args):
        raise DeviceError(f"{name} failed with CUDA error {status}; is the memory or the stream still alive?")


class _StreamLoan(Loan):
    """The other library works on another stream, so each side waits for the other around our work."""

    def __init__(self, owner: object, runtime: CudaRuntime, stream: int) -> None:
        super().__init__(owner)
        self._runtime, self._ours, self._theirs = runtime, runtime._stream_number, stream

    def _order(self, first: int, then: int) -> None:
        with self._runtime._doing("ordering two streams"), _raw_event() as event:
            _call("cuEventRecord", event, ctypes.c_void_p(first))
            _call("cuStreamWaitEvent", ctypes.c_void_p(then), event, 0)

    def before(self) -> None:
        self._order(self._theirs, self._ours)

    def after(self) -> None:
        self._order(self._ours, self._theirs)


@contextmanager
def _raw_event() -> Iterator[ctypes.c_void_p]:
    """PyCUDA does not show an event's handle. The driver keeps a destroyed event until it has happened."""
    event = ctypes.c_void_p()
    _call("cuEventCreate", ctypes.byref(event), _EVENT_WITHOUT_TIMING)
    try:
        yield event
    finally:
        _call("cuEventDestroy_v2", event)


def _loan(owner: object, runtime: CudaRuntime, stream: int) -> Loan:
    return Loan(owner) if stream == runtime._stream_number else _StreamLoan(owner, runtime, stream)


def _require_driver(what: str) -> None:
    if reason := devices.missing():
        raise DeviceError(f"{what} is on a CUDA device, but {reason}")


def _query(name: str, kind: Any, *args: Any) -> int:
    """What a driver function writes through the argument given as `...`."""
    result = kind()
    _call(name, *(ctypes.byref(result) if arg is ... else arg for arg in args))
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


def _runtime_on(context: Context, stream: Any) -> CudaRuntime:
    if stream is None and context is primary(context.index):
        return cast(CudaRuntime, get_runtime(f"cuda:{context.index}"))
    key = context, None if stream is None else stream.handle
    if key not in _adopted:
        _adopted[key] = CudaRuntime(context, stream)
    return _adopted[key]


def runtime_for(stream: Any) -> CudaRuntime:
    devices.driver()
    with _lock:
        handle = _query("cuStreamGetCtx", ctypes.c_void_p, ctypes.c_void_p(stream.handle), ...)
        return _runtime_on(_context(handle, None, "runtime_for: the stream"), stream)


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
        return _runtime_on(context or primary(index), None)


def borrow(data: Any, preferred: Runtime | None, operator: str) -> tuple[Runtime, Storage, Metadata]:
    what, interface = f"{operator}: the array", data.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise DTypeError(f"{what} has a mask, and tensors have none")
    _require_driver(what)
    (address, read_only), shape = interface["data"], interface["shape"]
    # NumPy has no code for bfloat16, and PyTorch and ml_dtypes both call it two raw bytes.
    dtype = bfloat16 if interface["typestr"][1:] == "V2" else np.dtype(interface["typestr"])
    strides = interface.get("strides") or strides_in_bytes(dense(shape, dtype))
    meta = layout_in_elements(shape, strides, address, dtype, operator)
    if meta.size == 0:
        nowhere = preferred if isinstance(preferred, CudaRuntime) else get_runtime("cuda")
        return nowhere, nowhere._new_storage(0), meta._replace(offset=0)
    runtime = _runtime_at(address, preferred, what)
    low, high = (end * dtype.itemsize for end in extent(meta))
    base = low - low % _ALIGNMENT
    storage = Storage(Buffer(runtime.context, base, []), high - base)
    # PyTorch and PyCUDA name no stream, although they may well have work on the default one.
    storage.loan = _loan(data, runtime, interface.get("stream") or DEFAULT_STREAM)
    storage.loan.start, storage.loan.read_only = low - base, read_only
    return runtime, storage, meta._replace(offset=(address - base) // dtype.itemsize)


def _address(storage: Storage, meta: Metadata) -> int:
    return int(storage.buffer.address + meta.offset * meta.dtype.itemsize) if meta.size else 0


def _share(runtime: CudaRuntime, storage: Storage) -> None:
    """Order `storage` with the default stream from now on, for consumers that ignore the one we name."""
    runtime._check_exported(storage)
    if storage.loan is None:
        storage.loan = _loan(None, runtime, DEFAULT_STREAM)
    storage.loan.before()
    _loan(None, runtime, DEFAULT_STREAM).after()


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
