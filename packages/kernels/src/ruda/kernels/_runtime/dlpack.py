"""DLPack's capsules, which NumPy makes, consumes and frees.

A deleter may be called on any thread, with an exception pending, or after Python has ended. NumPy's, which are in C,
allow for that, and a ctypes callback cannot. But NumPy knows neither a GPU's memory nor bfloat16, so this module
rewrites those fields of its structs.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruda.core import Metadata
from ruda.core.dtypes import DType, bfloat16, uint16

CPU, CUDA, CUDA_HOST, OPENCL, EXTERNAL, CUDA_MANAGED = 1, 2, 3, 4, 12, 13
_VERSION = 1, 0
_UINT, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    """`DLTensor`, with which `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ must give an unused DLPack capsule, and gave {capsule!r:.80}")
    versioned = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if versioned.major > _VERSION[0]:
        raise BufferError(f"its capsule has version {versioned.major} of DLPack, and ruda reads version {_VERSION[0]}")
    return versioned.tensor, versioned


class Memory(NamedTuple):
    """Another library's array, which lives as long as `owner` does. `strides` are in bytes."""

    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    read_only: bool


class _Producer(NamedTuple):
    """Hands NumPy a capsule that is made already."""

    capsule: object

    def __dlpack__(self, **_: object) -> object:
        return self.capsule


def _consume(producer: Any, **options: Any) -> tuple[NDArray[Any], DType, bool]:
    """An array on the producer's memory, wherever that is, its true dtype, and whether it is read-only."""
    # PyTorch refuses to export a tensor whose conjugation is pending, but ignores a pending negation.
    if hasattr(producer, "is_neg") and producer.is_neg():
        raise BufferError("its negative bit is set; call resolve_neg()")
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # It is older than versioned capsules.
        capsule = producer.__dlpack__(**options)
    tensor, versioned = _opened(capsule)
    device_type, code = tensor.device_type, tensor.code
    is_bfloat16 = (code, tensor.bits) == (_BFLOAT, 16)
    tensor.device_type, tensor.code = CPU, _UINT if is_bfloat16 else code
    try:
        array = np.from_dlpack(_Producer(capsule))  # type: ignore[arg-type]
    except RuntimeError as error:  # An older NumPy's class for a type that it lacks.
        raise BufferError(str(error)) from error
    finally:
        tensor.device_type, tensor.code = device_type, code
    return array, bfloat16 if is_bfloat16 else array.dtype, bool(versioned and versioned.flags & _READ_ONLY)


def import_host(producer: Any) -> NDArray[Any]:
    array, dtype, _ = _consume(producer)
    return array.view(dtype)


def import_device(producer: Any, stream: int) -> Memory:
    """The producer makes `stream` wait for its work."""
    array, dtype, read_only = _consume(producer, stream=stream)
    # The array must not outlive this call: to print it would read the device's memory.
    return Memory(array.base, array.ctypes.data, array.shape, array.strides, dtype, read_only)


class _StandIn:
    """An array of one host element, broadcast to a shape, that keeps `owner` alive."""

    def __init__(self, owner: object, meta: Metadata, read_only: bool) -> None:
        self.owner, self.element = owner, np.zeros((), uint16 if meta.dtype == bfloat16 else meta.dtype)
        self.__array_interface__ = self.element.__array_interface__ | {
            "data": (self.element.ctypes.data, read_only),
            "shape": meta.shape,
            "strides": (0,) * meta.ndim,
        }


def export(
    owner: object,
    address: int,
    meta: Metadata,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    *,
    read_only: bool = False,
    is_copy: bool = False,
) -> Any:
    """A capsule of the array whose first element is at `address`. It holds `owner` until its deleter is called."""
    capsule = np.asarray(_StandIn(owner, meta, read_only)).__dlpack__(max_version=max_version)
    tensor, versioned = _opened(capsule)
    # Some consumers ignore `byte_offset`, so it stays 0.
    tensor.data, (tensor.device_type, tensor.device_id) = address, device
    if meta.dtype == bfloat16:
        tensor.code = _BFLOAT
    # An older NumPy gives no strides for an array of at most one element.
    for axis, stride in enumerate(meta.strides if tensor.strides else ()):
        tensor.strides[axis] = stride if meta.shape[axis] > 1 else abs(stride)
    if versioned and is_copy:
        versioned.flags |= _IS_COPIED
    return capsule
