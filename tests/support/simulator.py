"""What the simulated CUDA driver tells tests."""

import ctypes
from typing import NamedTuple

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import DeviceError


class Counts(NamedTuple):
    kernel_launches: int
    graph_launches: int
    node_updates: int
    live_graphs: int
    context_waits: int


def counted(function):
    """How much each of the driver's counts rises during `function`."""
    before, after, read = (ctypes.c_int * 5)(), (ctypes.c_int * 5)(), ctypes.CDLL("libcuda.so.1").simCounts
    read(before)
    function()
    read(after)
    return Counts(*np.subtract(after, before).tolist())


def fault_of(action):
    """A fault is an error at the next wait, and it sticks until it is taken."""
    action()
    with pytest.raises(DeviceError, match="failed while running a kernel"):
        rk.synchronize()
    message = ctypes.create_string_buffer(300)
    ctypes.CDLL("libcuda.so.1").simTakeFault(message, len(message))
    return message.value.decode()
