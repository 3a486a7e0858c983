"""Tensor maps, by which the copy engine of Hopper and later cards (TMA) finds boxes of an array."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda.core import DeviceError

MAP_BYTES = 128
_ALIGNMENT = 64
# The driver's numbers: unsigned integers by their size, a swizzle of 128 bytes, and fetches of 128 into the L2 cache.
_TYPES, _SWIZZLE, _PROMOTION = {2: 1, 4: 2}, 3, 2
_REMEMBERED_ADDRESSES = 64
# Drivers up to CUDA 13.1 set bit 85 of a map even for an array under 128 KiB, and Blackwell then reads out of bounds.
# Hopper ignores that bit.
_LAST_FAULTY_DRIVER, _LARGE_ARRAY_BIT, _LARGE_ARRAY_BYTES = 13010, 85, 2**17


class Windows(NamedTuple):
    """What an im2col map adds. For each spatial axis: the first window's start, the last's from the end, the step."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


class TensorMap(NamedTuple):
    """Axes are listed from the contiguous one on, which has no entry in `strides`. Everything counts elements.

    With `windows` the axes are the channels, the spatial ones and the samples, and `box` is channels by positions.
    """

    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzled: bool
    windows: Windows | None = None

    def refusal(self) -> str | None:
        if max(self.sizes) >= 2**31 or not all(0 < stride * self.itemsize < 2**40 for stride in self.strides):
            return "a tensor map needs strides above zero and sizes below 2^31"
        if self.windows is not None:
            lower, upper, steps = self.windows
            if len(steps) > 3 or max(steps) > 8:
                return "an im2col tensor map takes up to three spatial axes, and strides up to 8"
            bound = 1 << (16 // len(steps) - 1)
            if not all(-bound <= corner < bound for corner in (*lower, *upper)):
                return f"an im2col tensor map of this rank takes a padding and a window of less than {bound}"
        return None


@functools.cache
def libcuda() -> Any:
    """The driver, for the entry points that PyCUDA does not wrap."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _listed(kind: Any, numbers: Sequence[int]) -> Any:
    return (kind * len(numbers))(*numbers)


def _needs_mending(description: TensorMap) -> bool:
    version = ctypes.c_int()
    libcuda().cuDriverGetVersion(ctypes.byref(version))
    last = sum((size - 1) * stride for size, stride in zip(description.sizes, (1, *description.strides), strict=True))
    return version.value <= _LAST_FAULTY_DRIVER and (last + 1) * description.itemsize < _LARGE_ARRAY_BYTES


def encoder(description: TensorMap, context: Any) -> Callable[[int], bytes]:
    """Gives the map of the array at an address. The pool hands out few addresses, so the maps are remembered."""
    itemsize, sizes, strides, box, swizzled, windows = description
    geometry = [_listed(ctypes.c_uint64, sizes), _listed(ctypes.c_uint64, [stride * itemsize for stride in strides])]
    if windows is None:
        entry = "cuTensorMapEncodeTiled"
        geometry += [_listed(ctypes.c_uint32, box), _listed(ctypes.c_uint32, [1] * len(sizes))]
    else:
        entry = "cuTensorMapEncodeIm2col"
        corners = [_listed(ctypes.c_int, corner) for corner in (windows.lower, windows.upper)]
        geometry += [*corners, *box, _listed(ctypes.c_uint32, (1, *windows.steps, 1))]
    kept_bits = ~(_needs_mending(description) << _LARGE_ARRAY_BIT)

    @functools.lru_cache(maxsize=_REMEMBERED_ADDRESSES)
    def encode(address: int) -> bytes:
        memory = ctypes.create_string_buffer(MAP_BYTES + _ALIGNMENT)
        start = -ctypes.addressof(memory) % _ALIGNMENT
        head = ctypes.byref(memory, start), _TYPES[itemsize], len(sizes), ctypes.c_void_p(address)
        with context:
            status = getattr(libcuda(), entry)(*head, *geometry, 0, _SWIZZLE * swizzled, _PROMOTION, 0)
        if status:
            raise DeviceError(f"{entry} failed with status {status} for {description}")
        encoded = int.from_bytes(memory.raw[start : start + MAP_BYTES], "little")
        return (encoded & kept_bits).to_bytes(MAP_BYTES, "little")

    return encode
