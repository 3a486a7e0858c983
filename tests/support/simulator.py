"""What the simulated CUDA driver tells tests."""

import ctypes

import pytest

import ruda.kernels as rk
from ruda.core import DeviceError


def fault_of(action):
    """A fault is an error at the next wait, and it sticks until it is taken."""
    action()
    with pytest.raises(DeviceError, match="failed while running a kernel"):
        rk.synchronize()
    message = ctypes.create_string_buffer(300)
    ctypes.CDLL("libcuda.so.1").simTakeFault(message, len(message))
    return message.value.decode()
