"""Recognises other libraries' queues and arrays, without importing those libraries."""

import functools
import importlib
import sys
from typing import Any, cast

from ruda.core import DeviceError, Metadata
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import Storage


def _is_a(data: object, library: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


@functools.cache
def module(backend: str) -> Any:
    return importlib.import_module(f"ruda.kernels._runtime.{backend}.interop")


def runtime_for(queue: Any) -> Runtime:
    """The one runtime that works on the caller's in-order `pyopencl.CommandQueue` or PyCUDA `Stream`."""
    if _is_a(queue, "pyopencl", "CommandQueue"):
        backend = "opencl"
    elif _is_a(queue, "pycuda.driver", "Stream"):
        backend = "cuda"
    else:
        raise DeviceError(f"runtime_for: needs a pyopencl.CommandQueue or a pycuda.driver.Stream, got {queue!r}")
    return cast(Runtime, module(backend).runtime_for(queue))


def has_own_queue(data: Any) -> bool:
    return _is_a(data, "pyopencl.array", "Array") and data.queue is not None


def backend_of(data: object) -> str | None:
    """The back end whose memory `data` is in, if it is another library's device array."""
    if _is_a(data, "pyopencl.array", "Array"):
        return "opencl"
    try:
        return "cuda" if hasattr(data, "__cuda_array_interface__") else None
    except (RuntimeError, TypeError) as error:
        raise DeviceError(f"this {type(data).__name__} does not share its memory: {error}") from error


def borrow(backend: str, data: Any, preferred: Runtime | None, operator: str) -> tuple[Runtime, Storage, Metadata]:
    """The memory of `data`, on `preferred` if the array has no queue of its own and that runtime can reach it."""
    borrowed: tuple[Runtime, Storage, Metadata] = module(backend).borrow(data, preferred, operator)
    borrowed[0]._require(borrowed[2].dtype, operator)
    return borrowed
