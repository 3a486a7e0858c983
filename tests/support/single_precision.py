"""Tests on a device without float64, as Apple's and many of Intel's GPUs are."""

import dataclasses
import re

import numpy as np

from ruda.core import complex64, complex128, float32, float64
from ruda.kernels import Runtime, get_runtime
from ruda.kernels._runtime.opencl import devices

# The type, its extension, or a floating literal with no suffix.
DOUBLE_IN_SOURCE = re.compile(r"\bdouble\d*\b|cl_khr_fp64|(?<![\w.])\d+(\.\d*(e[-+]?\d+)?|e[-+]?\d+)(?![\w.])")
_SINGLE = {float64: float32, complex128: complex64}


def supported(dtype):
    """`dtype`, or its twin of single precision if the device lacks it."""
    return dtype if get_runtime().limits.float64 else _SINGLE.get(dtype, dtype)


def names_doubles(value):
    """Whether a test's parameter is one of those types, as NumPy or PyTorch has it, or holds one."""
    if isinstance(value, list | tuple | dict):
        return any(map(names_doubles, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        value = value.dtype
    name = value.__name__ if isinstance(value, type) else str(value)
    return name.removeprefix("torch.") in ("float64", "complex128")


def take_float64_away(patch):
    """From the OpenCL devices that are opened from now on. They refuse any source with a double in it."""
    limits, begin = devices.limits, Runtime._begin

    def checked(runtime, build):
        assert not (found := DOUBLE_IN_SOURCE.search(build.source)), f"{found[0]} in {build.source}"
        return begin(runtime, build)

    patch.setattr(devices, "limits", lambda *args: dataclasses.replace(limits(*args), float64=False))
    patch.setattr(Runtime, "_begin", checked)
