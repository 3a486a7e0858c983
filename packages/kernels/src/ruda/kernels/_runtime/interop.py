"""Recognises other libraries' queues and arrays, without importing those libraries."""

import functools
import importlib
import sys
from typing import Any, cast

from ruda.core import DeviceError, Metadata
from ruda.kernels._runtime import dlpack
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import Storage

_CUDA_MEMORY = dlpack.CUDA, dlpack.CUDA_MANAGED


def _is_a(data: object, library: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


@functools.cache
def module(backend: str) -> Any:
    return importlib.import_module(f"ruda.kernels._runtime.{backend}.interop")


def runtime_for(queue: Any) -> Runtime:
    """The one runtime that works on the caller's in-order `pyopencl.CommandQueue`, or CUDA stream.

    The stream may be PyCUDA's, PyTorch's, CuPy's, or anything with `__cuda_stream__`.
    """
    return cast(Runtime, module("opencl" if _is_a(queue, "pyopencl", "CommandQueue") else "cuda").runtime_for(queue))


def has_current_stream(data: Any) -> bool:
    """Whether `data` is an array of a library that tells which stream it works on."""
    return _is_a(data, "torch", "Tensor") or _is_a(data, "cupy", "ndarray")


def offers_cuda_dlpack(data: Any) -> bool:
    if isinstance(data, type) or not hasattr(data, "__dlpack_device__"):
        return False
    try:
        return data.__dlpack_device__()[0] in _CUDA_MEMORY
    except (BufferError, ValueError):  # It is on no device that DLPack has a number for.
        return False


def has_own_queue(data: Any) -> bool:
    return _is_a(data, "pyopencl.array", "Array") and data.queue is not None


def backend_of(data: object) -> str | None:
    """The back end whose memory `data` is in, if it is another library's device array."""
    if _is_a(data, "pyopencl.array", "Array"):
        return "opencl"
    try:
        return "cuda" if offers_cuda_dlpack(data) or hasattr(data, "__cuda_array_interface__") else None
    except (RuntimeError, TypeError) as error:
        raise DeviceError(f"this {type(data).__name__} does not share its memory: {error}") from error


def borrow(backend: str, data: Any, preferred: Runtime | None, operator: str) -> tuple[Runtime, Storage, Metadata]:
    """The memory of `data`, on `preferred` if the array has no queue of its own and that runtime can reach it."""
    borrowed: tuple[Runtime, Storage, Metadata] = module(backend).borrow(data, preferred, operator)
    borrowed[0]._require(borrowed[2].dtype, operator)
    return borrowed
