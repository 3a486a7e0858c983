"""The names of the element types. Each equals NumPy's own and an array's `dtype`, and converts numbers and arrays."""

from __future__ import annotations

import builtins
from typing import Any, TypeVar, cast

import numpy as np

import ruda.array as xp
from ruda.array._array import is_scalar
from ruda.core import dtypes
from ruda.kernels import Tensor

T = TypeVar("T", bound=type)


class _ScalarType(type):
    """The class of a subclass that passes for NumPy's type, which would itself download an array that it converts."""

    def __call__(cls, *args: Any) -> Any:
        if len(args) != 1 or not isinstance(args[0], Tensor | np.ndarray | list | tuple | range):
            return cls.__mro__[1](*args)
        x = xp.asarray(args[0], cls)
        return x if x.ndim else x[()]

    def __eq__(cls, other: object) -> builtins.bool:
        return True if other is cls or other is cls.__mro__[1] else NotImplemented

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])

    def __instancecheck__(cls, x: Any) -> builtins.bool:
        return issubclass(x.dtype.type, cls) if is_scalar(x) else isinstance(x, cls.__mro__[1])

    def __subclasscheck__(cls, other: type) -> builtins.bool:
        return issubclass(other, cls.__mro__[1])


def _like(own: T) -> T:
    doc = f"NumPy's `{own.__name__}`. An array that it converts stays on the device."
    return cast(T, _ScalarType(own.__name__, (own,), {"__module__": "ruda.array", "__doc__": doc, "__slots__": ()}))


dtype = np.dtype

bool = bool_ = _like(np.bool_)
int8, int16, int32, int64 = _like(np.int8), _like(np.int16), _like(np.int32), _like(np.int64)
uint8, uint16, uint32, uint64 = _like(np.uint8), _like(np.uint16), _like(np.uint32), _like(np.uint64)
float16, float32, float64 = _like(np.float16), _like(np.float32), _like(np.float64)
complex64, complex128 = _like(np.complex64), _like(np.complex128)
bfloat16 = _like(dtypes.bfloat16.type)

byte, short, intc, int_, intp, long, longlong = int8, int16, int32, int64, int64, int64, int64
ubyte, ushort, uintc, uint, uintp, ulong, ulonglong = uint8, uint16, uint32, uint64, uint64, uint64, uint64
half, single, double, csingle, cdouble = float16, float32, float64, complex64, complex128

generic, number, inexact = _like(np.generic), _like(np.number), _like(np.inexact)
integer, signedinteger, unsignedinteger = _like(np.integer), _like(np.signedinteger), _like(np.unsignedinteger)
floating, complexfloating = _like(np.floating), _like(np.complexfloating)
