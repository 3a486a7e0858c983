"""What the namespace, its devices and its arrays are like. Nothing here reads an array's values."""

from typing import Any

import numpy as np

from ruda import kernels
from ruda.array._array import is_scalar
from ruda.array._dtypes import isdtype
from ruda.array._operands import ArrayLike, Device, default, stand_in
from ruda.core import OptionError
from ruda.core.dtypes import COMPLEX_PART, INTEGERS, DType, bool_, complex128, float32, float64, int64
from ruda.kernels import Runtime, Tensor, get_runtime, storage

_STANDARD_TYPES = (bool_, *INTEGERS, float32, float64, *COMPLEX_PART)


class Info:
    """The Array API standard's inspection of a namespace. A device is a `Runtime`."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Runtime:
        return get_runtime()

    def devices(self) -> tuple[Runtime, ...]:
        """The default one, and then every other that is usable. This opens them."""
        usable = [get_runtime(device.spec) for device in kernels.devices() if device.usable]
        return tuple(dict.fromkeys([get_runtime(), *usable]))

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        runtime = get_runtime(device)
        return {
            "real floating": default(float64, runtime),
            "complex floating": default(complex128, runtime),
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(self, *, device: Device = None, kind: Any = None) -> dict[str, DType]:
        """Those of the standard's types that the device has, by name."""
        runtime = get_runtime(device)
        present = [dtype for dtype in _STANDARD_TYPES if default(dtype, runtime) == dtype]
        return {dtype.name: dtype for dtype in present if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """The namespace's capabilities, its devices and their types."""
    return Info()


def shape(a: ArrayLike) -> tuple[int, ...]:
    """The shape that `a` has as an array."""
    return a.shape if isinstance(a, Tensor) else np.shape(stand_in(a))


def ndim(a: ArrayLike) -> int:
    """The number of axes that `a` has as an array."""
    return len(shape(a))


def size(a: ArrayLike, axis: Any = None) -> int:
    """The number of elements of `a`, or of those along `axis`."""
    return np.size(stand_in(a), axis)


def isscalar(element: Any) -> bool:
    """Whether it is a number, or a 0-d array that stands for one of NumPy's scalars, as a sum or `a[0]` does."""
    return is_scalar(element) or np.isscalar(element)


def may_share_memory(a: ArrayLike, b: ArrayLike, /, max_work: Any = None) -> bool:
    """Whether the ranges of memory that two arrays span meet. `max_work` cannot make it exact."""
    if max_work:
        raise OptionError("may_share_memory: max_work is not supported; call shares_memory for an exact answer")
    if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        return np.may_share_memory(a, b)
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.runtime is b.runtime and storage.shares_memory(a, b)


def shares_memory(a: ArrayLike, b: ArrayLike, /, max_work: Any = -1) -> bool:
    """Whether two arrays have an element in common. Two imports of one foreign array are judged by their ranges."""
    if not isinstance(a, Tensor):
        return not isinstance(b, Tensor) and np.shares_memory(a, b, max_work=max_work)
    if not may_share_memory(a, b):
        return False
    if storage.storage_of(a) is not storage.storage_of(b):
        return True
    # NumPy decides by addresses alone, so these views of a single byte are never read.
    byte = np.zeros(1, np.uint8)
    return np.shares_memory(_addresses(a, byte), _addresses(b, byte), max_work=max_work)


def _addresses(x: Tensor, start: Any) -> Any:
    """A host array that lies from `start` as the bytes of `x` do in their storage."""
    width, as_strided = x.dtype.itemsize, np.lib.stride_tricks.as_strided
    first = as_strided(start, (2, 1), (x.layout.offset * width, 1))[1]
    return as_strided(first, (*x.shape, width), (*(stride * width for stride in x.layout.strides), 1))


def _check_modes(name: str, modes: dict[str, Any]) -> None:
    for what, mode in modes.items():
        if mode not in (None, "ignore", "warn"):
            raise OptionError(f"{name}: {what}={mode!r} is not supported, as a device reports no floating-point errors")


def errstate(**modes: Any) -> np.errstate:
    """NumPy's context, for the host's numbers. A device never warns, so only "ignore" and "warn" are accepted."""
    _check_modes("errstate", modes)
    return np.errstate(**modes)


def seterr(all: Any = None, divide: Any = None, over: Any = None, under: Any = None, invalid: Any = None) -> Any:
    """Set `errstate` from now on, and give the old settings."""
    modes = {"all": all, "divide": divide, "over": over, "under": under, "invalid": invalid}
    _check_modes("seterr", modes)
    return np.seterr(**modes)


geterr = np.geterr
get_printoptions, printoptions, set_printoptions = np.get_printoptions, np.printoptions, np.set_printoptions
