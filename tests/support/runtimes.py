"""Runtimes that stand in for other hardware."""

import dataclasses

from ruda.kernels import Device, Runtime
from ruda.kernels._render import CudaPrinter
from ruda.kernels._runtime.device import Limits

H100 = Limits(132, 16, 32, 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 227 * 1024, 2**36, 2**36, True, 90)
H100 = dataclasses.replace(H100, cache_bytes=50 << 20)
ITEM_REGISTERS = {"gfx1030": 160, "gfx1100": 160, "tgllp": 112, "dg2": 112}


def twin(runtime, schedule=None, **limits):
    """Another runtime on the same device, which claims other limits."""
    other = type(runtime).open(runtime.device)
    other.limits = other._pool._limits = dataclasses.replace(runtime.limits, **limits)
    other.schedule = schedule or other.schedule
    return other


class Planner(Runtime):
    """Plans as for an H100, or for other `limits`, and records the kernels, without memory to run them on."""

    def __init__(self, schedule, capability=90, limits=H100):
        super().__init__(Device("planner", 0, "H100", "gpu"), dataclasses.replace(limits, capability=capability))
        self.schedule, self.functions = schedule, []

    def _printer(self, function):
        self.functions.append(function)
        return CudaPrinter(function)

    def _allocate(self, nbytes):
        return object()

    def _map_encoder(self, description):
        return lambda buffer, offset: b""

    def _nothing(self, *args):
        return None

    discover = open = _write = _toolchain = _build = _binary = _enqueue = _nothing
    _event = _wait = _seconds_between = _nothing

    def _read(self, buffer, offset, data):
        data[:] = 0

    def _is_done(self, event):
        return True

    def _new_storage(self, nbytes):
        return self._pool.take(nbytes)
