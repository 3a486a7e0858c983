"""Uploads host data of any kind, in one piece."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruda.core import DeviceError, DTypeError, Metadata, OutOfMemoryError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, SCALARS, SINGLE, DType, as_dtype, bool_, category, int64
from ruda.core.metadata import dense, memory_order
from ruda.core.numbers import check_fits, does_not_fit, scalar_converter
from ruda.kernels._runtime import dlpack
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.plan import Recording
from ruda.kernels.plan._tracers import current_tracer, tracers


class _Doubles(list[Any]):
    """Numbers whose floats are not to be narrowed."""


def _from_dlpack(data: Any, what: str) -> NDArray[Any]:
    if data.__dlpack_device__()[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise DeviceError(f"{what} is on another library's device; move it to the CPU first")
    try:
        return dlpack.import_host(data)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"{what} cannot be read through DLPack: {error}") from error


def _is_double(data: Any) -> bool:
    return str(getattr(data, "dtype", "")).endswith(("float64", "complex128"))


def with_weak_floats(operands: Sequence[Any]) -> Sequence[Any]:
    """`operands`, in which lists of Python's floats stay doubles if an array among the others is double."""
    if not any(isinstance(x, list | tuple) for x in operands):
        return operands
    if not any(_is_double(x) and not isinstance(x, SCALARS) for x in operands):
        return operands
    return [_Doubles(x) if isinstance(x, list | tuple) else x for x in operands]


def _has_own_precision(data: Any) -> bool:
    """Whether there are doubles in `data` that are not Python's, and so were chosen as such."""
    if isinstance(data, _Doubles):
        return True
    if isinstance(data, list | tuple):
        return not {float, int, bool, complex}.issuperset(map(type, data)) and any(map(_has_own_precision, data))
    if hasattr(data, "dtype"):
        return _is_double(data)
    return not isinstance(data, numbers.Number)


def _exactly(data: Any, array: NDArray[Any], dtype: DType | None, operator: str) -> NDArray[Any]:
    """`array`, which NumPy made of the numbers `data`, without the floats or objects that it makes of huge integers."""
    is_rounded = array.dtype.kind == "f" and (dtype is None or category(dtype) == 1) and (abs(array) >= 2**53).any()
    if not (is_rounded or array.dtype.kind == "O"):
        return array
    items = np.asarray(data, object)
    if not all(isinstance(item, SCALARS) for item in items.flat):
        return array
    if dtype is None and all(isinstance(item, int | np.integer) for item in items.flat):
        raise does_not_fit(max(map(int, items.flat), key=abs), int64, operator)
    if dtype is None or any(map(np.iscomplexobj, items.flat)):
        return array
    convert = scalar_converter(dtype, operator)
    return np.array([convert(item) for item in items.flat], dtype).reshape(items.shape)


def to_numpy(data: Any, dtype: DType | None, operator: str, name: str) -> tuple[NDArray[np.uint8], Metadata]:
    """The bytes of `data`, and their dense layout. The order of its axes in memory is kept.

    An array is cast to `dtype` as `astype` would. Numbers, and lists of them, must fit it.
    """
    what, is_numbers = f"{operator}: {name}", isinstance(data, (list, tuple, range, *SCALARS))
    if isinstance(data, np.ma.MaskedArray):
        raise DTypeError(f"{what} is a masked array, and tensors have no mask; call .filled() on it")
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        array = _from_dlpack(data, what)
    else:
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ShapeError(f"{what} is not rectangular: {error}") from None
    if is_numbers:
        array = _exactly(data, array, dtype, operator)
    if array.dtype.kind in "OSU":
        raise DTypeError(f"{what} must be an array, a tensor or numbers that fit 64 bits, got {data!r:.80}")
    if dtype is None:
        dtype = as_dtype(array.dtype, operator)
        if dtype in SINGLE and not _has_own_precision(data):
            dtype = SINGLE[dtype]
    if array.dtype.kind == "c" and dtype not in COMPLEX_PART and dtype != bool_:
        raise DTypeError(f"{what} is complex, and {dtype} would lose the imaginary part; take .real first")
    if is_numbers and dtype != array.dtype:
        check_fits(array, dtype, operator)
    # A broadcast array has no order of its own to keep.
    is_broadcast = any(stride == 0 and n > 1 for n, stride in zip(array.shape, array.strides, strict=True))
    order = range(array.ndim) if is_broadcast else memory_order(Metadata(array.shape, array.strides))
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            packed = array.transpose(order).astype(dtype, order="C", copy=False)
    except MemoryError:
        raise OutOfMemoryError(f"{what}, of shape {array.shape}, does not fit the host's memory as {dtype}") from None
    return packed.reshape(-1).view(np.uint8), dense(array.shape, dtype, order)


def upload(data: Any, dtype: DType | None, runtime: Runtime, operator: str, name: str) -> Tensor:
    raw, layout = to_numpy(data, dtype, operator, name)
    runtime._require(layout.dtype, operator)
    tensor = Tensor._empty(runtime, layout)
    Recording.abandon()
    runtime._upload(tensor._storage, 0, raw)
    return trace.uploaded(tensor) if tracers and (trace := current_tracer()) else tensor


def allocate(runtime: Runtime, layout: Metadata, operator: str) -> Tensor:
    runtime._require(layout.dtype, operator)
    if tracers and (trace := current_tracer()):
        return trace.allocate(runtime, layout)  # type: ignore[no-any-return]
    tensor = Tensor._empty(runtime, layout)
    if recording := Recording.current():
        recording._allocated(tensor)
    return tensor


def check_on_device(out: Any, operator: str, name: str) -> None:
    if out is not None and not isinstance(out, Tensor):
        given = type(out).__name__
        raise DTypeError(f"{operator}: {name} must be a tensor or a device array, not {given}; it is written in place")
