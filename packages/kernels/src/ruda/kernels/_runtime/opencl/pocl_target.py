"""Names a CPU for pip's PoCL to compile for, where its LLVM is too old to know the real one.

That PoCL calls such a CPU "generic", which its own compiler then refuses. Newer ones fall back on the CPU's
features and take `POCL_LLVM_CPU_NAME`. This one has no setting, so the name is replaced in its record of the device.
"""

import contextlib
import ctypes
import itertools
import os
import struct
from pathlib import Path

_UNKNOWN, _FALLBACK = b"generic\0", b"haswell\0"
_FALLBACK_NEEDS = frozenset(("avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "abm"))
# In PoCL 3.0, the name's address follows the target triple's, 640 bytes into a record more than twice as long.
_TRIPLE, _SEARCHED_BYTES = b"x86_64-", 1024


def _holds(memory: int, address: int, text: bytes) -> bool:
    """Reading through the file makes a word that is no address an error, not a crash."""
    try:
        return os.pread(memory, len(text), address) == text
    except (OSError, OverflowError):
        return False


def cpu_features() -> set[str]:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())
    return set()


def name_cpu(device: int, features: set[str]) -> None:
    """`device` is a `cl_device_id`. If it is not as expected, nothing changes, and the probe reports the device."""
    if not features >= _FALLBACK_NEEDS:
        return
    with contextlib.suppress(OSError), Path("/proc/self/mem").open("rb", buffering=0) as file:
        memory = file.fileno()
        words = (word for (word,) in struct.iter_unpack("P", os.pread(memory, _SEARCHED_BYTES, device)))
        for triple, name in itertools.pairwise(words):
            if _holds(memory, triple, _TRIPLE) and _holds(memory, name, _UNKNOWN):
                ctypes.memmove(name, _FALLBACK, len(_UNKNOWN))
                return
