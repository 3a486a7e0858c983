"""How the functions take their operands in: on one device, with the types that NumPy would give them."""

from typing import Any, TypeAlias

import numpy as np

from ruda import kernels
from ruda.array._array import Array
from ruda.core.dtypes import SCALARS, SINGLE, DType, as_dtype
from ruda.kernels import Runtime, Tensor, get_runtime

# Anything that `asarray` takes.
ArrayLike: TypeAlias = Any
Device: TypeAlias = Runtime | str | None


def default(dtype: DType, runtime: Runtime) -> DType:
    """A type that nobody asked for by name: in single precision, on a device without float64."""
    return dtype if runtime.limits.float64 else SINGLE.get(dtype, dtype)


def wrapped(x: Tensor) -> Array:
    return x if type(x) is Array else x.as_subclass(Array)


def runtime_of(*operands: Any) -> Runtime:
    """That of the first tensor, or else the default one."""
    for x in operands:
        if isinstance(x, Tensor):
            return x.runtime
    return get_runtime()


def taken(data: ArrayLike, dtype: DType | None = None, runtime: Runtime | None = None) -> Array:
    """`data` as an array. Python's floats are doubles, and what is on the host goes to `runtime`."""
    if isinstance(data, Tensor):
        return wrapped(data if dtype is None or dtype == data.dtype else Tensor.astype(data, dtype))
    if dtype is None and isinstance(data, (list, tuple, range, *SCALARS)):
        dtype = default(as_dtype(np.asarray(data).dtype, "asarray"), get_runtime(runtime))
    return wrapped(kernels.asarray(data, dtype, runtime=runtime))


def arrays(*operands: ArrayLike) -> list[Array]:
    """The operands as arrays, each of its own type. Those on the host join the others' device."""
    runtime = runtime_of(*operands)
    return [x if type(x) is Array else taken(x, None, runtime) for x in operands]


def common_type(*operands: Any) -> DType:
    """NumPy's promotion of arrays, dtypes and numbers, among which Python's own lend only their kind."""
    found = np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in operands))
    return default(found, runtime_of(*operands))


def promoted(*operands: ArrayLike) -> list[Array]:
    """The operands as arrays of their `common_type`."""
    runtime = runtime_of(*operands)
    given = [x if isinstance(x, SCALARS) else taken(x, None, runtime) for x in operands]
    dtype = common_type(*given)
    return [taken(x, dtype, runtime) for x in given]
