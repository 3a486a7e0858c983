"""Making arrays."""

from typing import Any

from ruda.array._array import Array
from ruda.array._operands import ArrayLike, Device, taken
from ruda.core.dtypes import as_dtype
from ruda.kernels import get_runtime


def asarray(obj: ArrayLike, /, dtype: Any = None, *, device: Device = None) -> Array:
    """An array with the values of `obj`. A tensor's memory is shared."""
    wanted = None if dtype is None else as_dtype(dtype, "asarray")
    return taken(obj, wanted, None if device is None else get_runtime(device))
