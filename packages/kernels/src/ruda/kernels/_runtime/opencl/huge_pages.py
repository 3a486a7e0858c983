"""Asks Linux for huge pages under a CPU device's large buffers, as NumPy does for its arrays.

A tile touches rows that lie pages apart, so with small pages much of a kernel's wait for memory is for the TLB.
"""

import ctypes
import functools
import mmap
import sys
from typing import Any

LEAST_BYTES = 2**22


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def advise(address: int, nbytes: int) -> None:
    """It is only advice, so a refusal is ignored."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, (nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
