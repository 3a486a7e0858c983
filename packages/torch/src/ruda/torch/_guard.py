"""The device guard, which PyTorch's C++ asks for the current device and stream dozens of times in a training step.

The answers never change, but PyTorch calls into Python for each, often from a destructor. An exception there aborts
the process, and Ctrl-C raises one inside that call's machinery, where Python code cannot catch it. No extension module
of ours could answer in its place. So on x86-64 Linux, the guard's virtual methods are pointed at four instructions.
"""

import ctypes
import mmap
import platform
import struct
import sys
import threading
from pathlib import Path
from typing import Any

import torch

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
# endbr64; mov eax, TYPE; xor edx, edx; ret. As a `DeviceType` that returns ours; as a `Device`, its index 0; and as a
# `Stream`, the default one of that device.
_ANSWER = bytes.fromhex("f30f1efa b8") + struct.pack("<i", _TYPE.value) + bytes.fromhex("31d2 c3")
# In the order of c10's DeviceGuardImplInterface: type, exchangeDevice, getDevice, getStream, getNewStream and
# exchangeStream. `_requirement` holds PyTorch to the version that has this order.
_METHODS, _METHOD_COUNT = (0, 1, 2, 5, 8, 9), 25
# Before its methods, a virtual table has an offset and the address of the type's description.
_HEADER = 2
# A call through `pythonapi` raises the exception that is pending, if there is one.
_raise_pending = ctypes.pythonapi["PyErr_Occurred"]


class _Held(threading.local):
    error: BaseException | None = None


held = _Held()


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        """C++ destructors ask this while a hook's exception is pending. Returning with it still pending would abort."""
        try:
            _raise_pending()
        except BaseException as error:
            held.error = error
        return _TYPE


def _lasting(contents: bytes, protection: int) -> int:
    """The address of a page that is never freed, since C++ uses the guard until the process ends."""
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(contents)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    is_refused = ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), protection)
    return 0 if is_refused else address


def answer_natively() -> None:
    """Call once the guard is registered. Where the system forbids new code, it keeps answering from Python."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    registry = (ctypes.c_uint64 * (_TYPE.value + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    table_address = ctypes.c_uint64.from_address(registry[_TYPE.value])
    table = list((ctypes.c_uint64 * (_HEADER + _METHOD_COUNT)).from_address(table_address.value - 8 * _HEADER))
    if answer := _lasting(_ANSWER, mmap.PROT_READ | mmap.PROT_EXEC):
        for method in _METHODS:
            table[_HEADER + method] = answer
        table_address.value = _lasting(struct.pack(f"{len(table)}Q", *table), mmap.PROT_READ) + 8 * _HEADER
