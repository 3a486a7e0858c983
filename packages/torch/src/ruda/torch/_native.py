"""All that reaches into the memory of PyTorch's C++ objects, where a device written in Python has no hook.

No extension module of ours could do it instead, since ruda is pure Python. It happens only with the releases whose
layouts are known, and virtual tables are changed only on Linux.
"""

import ctypes
import functools
import mmap
import platform
import struct
import sys
from typing import Any

import torch

from ruda.torch._requirement import IS_KNOWN, RELEASE

_IS_POSSIBLE = IS_KNOWN and sys.platform == "linux"
_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
# endbr64; mov eax, TYPE; xor edx, edx; ret. As a `DeviceType` that returns ours; as a `Device`, its index 0; and as a
# `Stream`, the default one of that device.
_ANSWER = bytes.fromhex("f30f1efa b8") + struct.pack("<i", _TYPE) + bytes.fromhex("31d2 c3")
# In the order of c10's DeviceGuardImplInterface: type, exchangeDevice, getDevice, getStream, getNewStream and
# exchangeStream.
_GUARD_METHODS = (0, 1, 2, 5, 8, 9)
# In the order of ATen's AcceleratorHooksInterface, whose destructor takes two places: getPinnedMemoryAllocator.
_ALLOCATOR_METHOD = 12
# Neither class has more methods. What follows a shorter table is copied too, and never used.
_MOST_METHODS = 32
# Before its methods, a virtual table has an offset and the address of the type's description.
_HEADER = 2
# A StorageImpl has the address of its allocator among its first words.
_STORAGE_WORDS = 10
# After its virtual table and its counts of references, it has five words for its data pointer and its size.
_DATA_OFFSET, _Data = 16, ctypes.c_uint64 * 5


@functools.cache
def _library() -> ctypes.CDLL:
    """Its symbols include those of the libraries that it needs, wherever they are installed."""
    return ctypes.CDLL(torch._C.__file__)


def _lasting(contents: bytes, protection: int) -> int:
    """The address of a page that is never freed, since C++ uses it until the process ends. 0 if it is refused."""
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(contents)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    is_refused = ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), protection)
    return 0 if is_refused else address


def _override(instance: int, methods: dict[int, int]) -> None:
    """Give the object at an address a virtual table of its own, with other code for some methods."""
    table_address = ctypes.c_uint64.from_address(instance)
    table = list((ctypes.c_uint64 * (_HEADER + _MOST_METHODS)).from_address(table_address.value - 8 * _HEADER))
    for method, code in methods.items():
        table[_HEADER + method] = code
    if copy := _lasting(struct.pack(f"{len(table)}Q", *table), mmap.PROT_READ):
        table_address.value = copy + 8 * _HEADER


def _pointer_getter(symbol: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_void_p)((symbol, _library()))


def answer_for_the_guard() -> None:
    """PyTorch asks the device guard for the current device and stream dozens of times in a training step.

    The answers never change, but it calls into Python for each, often from a destructor. An exception there aborts the
    process, and Ctrl-C raises one inside that call's machinery, where Python code cannot catch it. So on x86-64, those
    methods become four instructions, unless the system forbids new code.
    """
    if _IS_POSSIBLE and platform.machine() == "x86_64" and (code := _lasting(_ANSWER, mmap.PROT_READ | mmap.PROT_EXEC)):
        guards = (ctypes.c_uint64 * (_TYPE + 1)).in_dll(_library(), "_ZN3c104impl26device_guard_impl_registryE")
        _override(guards[_TYPE], dict.fromkeys(_GUARD_METHODS, code))


def supply_pinned_allocator() -> int | None:
    """Have `pin_memory=True` take ordinary memory from an allocator that nothing else uses, and give its address.

    DistributedDataParallel asks for pinned memory from C++. The only other way to serve that would be a Python kernel
    for every allocation on the CPU. The getter of the allocator for phones has no arguments, so it fits as a method.
    """
    if not _IS_POSSIBLE:
        return None
    getter = _pointer_getter("_ZN3c1028GetDefaultMobileCPUAllocatorEv")
    hooks = _pointer_getter("_ZN2at6detail19getPrivateUse1HooksEv")()
    _override(hooks, {_ALLOCATOR_METHOD: ctypes.c_uint64.from_address(ctypes.addressof(getter)).value})
    return int(getter())


def is_allocated_by(storage: torch.UntypedStorage, allocator: int | None) -> bool:
    return allocator is not None and allocator in (ctypes.c_uint64 * _STORAGE_WORDS).from_address(storage._cdata)[:]


def _swap_in_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    first: Any = _Data.from_address(a._cdata + _DATA_OFFSET)
    second: Any = _Data.from_address(b._cdata + _DATA_OFFSET)
    first[:], second[:] = second[:], first[:]


# Exchanges the addresses and the sizes of two storages. PyTorch 2.11 has no method for that.
swap_data: Any = _swap_in_memory if RELEASE == (2, 11) else torch.UntypedStorage._swap_data_ptr_  # type: ignore[attr-defined]
