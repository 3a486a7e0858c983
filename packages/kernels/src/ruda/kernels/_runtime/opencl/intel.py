"""What Intel's GPU driver tells through queries that PyOpenCL refuses to pass on, so they are made with ctypes."""

import ctypes
import functools
import sys
from typing import Any

# It doubles a thread's registers, and halves the threads that run at once.
LARGE_REGISTER_FILE = "-cl-intel-256-GRF-per-thread"

_DEVICE_EUS_PER_SUB_SLICE, _KERNEL_SPILL_BYTES = 0x4254, 0x4109


@functools.cache
def _loader() -> ctypes.CDLL:
    """The library through which PyOpenCL reaches the drivers. Outside Windows, its wheel has a copy of its own."""
    return ctypes.CDLL("OpenCL" if sys.platform == "win32" else sys.modules["pyopencl._cl"].__file__)


def _query(function: str, objects: list[Any], name: int, answer: ctypes.c_uint32 | ctypes.c_uint64) -> int:
    """It is 0 if the driver has no answer."""
    pointers, size = (ctypes.c_void_p(each.int_ptr) for each in objects), ctypes.c_size_t(ctypes.sizeof(answer))
    failed = _loader()[function](*pointers, ctypes.c_uint32(name), size, ctypes.byref(answer), None)
    return 0 if failed else answer.value


def units_per_core(handle: Any) -> int:
    """How many of the driver's compute units share local memory and run a work-group, as one does on other GPUs."""
    if "cl_intel_device_attribute_query" not in handle.extensions.split():
        return 1
    return _query("clGetDeviceInfo", [handle], _DEVICE_EUS_PER_SUB_SLICE, ctypes.c_uint32()) or 1


def has_large_register_file(handle: Any) -> bool:
    """No query tells. Every GPU with matrix engines has one."""
    return "cl_intel_subgroup_matrix_multiply_accumulate" in handle.extensions.split()


def spills(program: Any, handle: Any) -> bool:
    """Whether the compiler ran out of registers for a kernel of `program`."""
    kernels = program.all_kernels()
    return any(_query("clGetKernelWorkGroupInfo", [k, handle], _KERNEL_SPILL_BYTES, ctypes.c_uint64()) for k in kernels)
