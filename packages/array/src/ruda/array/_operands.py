"""How the functions take their operands in: on one device, with the types that NumPy would give them."""

import warnings
from typing import Any, TypeAlias

import numpy as np

from ruda import kernels, prim
from ruda.array._array import Array
from ruda.core import DTypeError, NumberOverflowError, OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, SCALARS, SINGLE, DType, as_dtype, bool_, float64
from ruda.kernels import Runtime, Tensor, get_runtime

# Anything that `asarray` takes.
ArrayLike: TypeAlias = Any
Device: TypeAlias = Runtime | str | None

_NUMBERS = (list, tuple, range, *SCALARS)
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


def default(dtype: DType, runtime: Runtime) -> DType:
    """A type that nobody asked for by name: in single precision, on a device without float64."""
    return dtype if runtime.limits.float64 else SINGLE.get(dtype, dtype)


def chosen_type(dtype: Any, runtime: Runtime, name: str, usual: DType = float64) -> DType:
    """The type for a `dtype=`. Like None, Python's `float` and `complex` stand for the device's defaults."""
    if dtype is None:
        return default(usual, runtime)
    found = as_dtype(dtype, name)
    return default(found, runtime) if dtype is float or dtype is complex else found


def check_casting(name: str, casting: Any) -> None:
    if casting not in _CASTINGS:
        raise OptionError(f"{name}: casting must be one of {', '.join(map(repr, _CASTINGS))}; got {casting!r}")


def wrapped(x: Tensor) -> Array:
    return x if type(x) is Array else x.as_subclass(Array)


def _is_variable(x: Any) -> bool:
    """Whether it is a number that `jit` is recording, which only passes for one of Python's or NumPy's."""
    return isinstance(x, SCALARS) and not issubclass(type(x), SCALARS)


def _unread(data: Any) -> list[Any]:
    """The tensors and `jit`'s numbers in nested lists: what the host must not read."""
    if not isinstance(data, list | tuple):
        return [data] if isinstance(data, Tensor) or _is_variable(data) else []
    if all(issubclass(cls, (*SCALARS, np.ndarray)) for cls in set(map(type, data))):
        return []
    return [x for member in data for x in _unread(member)]


def runtime_of(*operands: Any) -> Runtime:
    """That of the first tensor, even in a list, or else the default one."""
    for x in operands:
        if isinstance(x, Tensor):
            return x.runtime
    return next((x.runtime for x in _unread(operands) if isinstance(x, Tensor)), None) or get_runtime()


def stand_in(data: ArrayLike) -> Any:
    """What NumPy can take the shape and the type of `data` from. Nothing is read for it."""
    if isinstance(data, Tensor):
        return np.broadcast_to(np.zeros((), data.dtype), data.shape)
    if _is_variable(data):
        return data.__class__(0)
    return list(map(stand_in, data)) if _unread(data) else data


def castable(x: Tensor, dtype: DType) -> Tensor:
    """`x`, or with NumPy's warning its real part, if a cast to `dtype` drops the other."""
    if x.dtype not in COMPLEX_PART or dtype in COMPLEX_PART or dtype == bool_:
        return x
    warnings.warn(f"a cast to {dtype} discards the imaginary part", np.exceptions.ComplexWarning, stacklevel=4)
    return x.real


def on_host(numbers: Any, dtype: DType | None, name: str = "asarray") -> Any:
    """NumPy's array of a number or of nested lists."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(numbers, dtype)
    except OverflowError as error:
        raise NumberOverflowError(f"{name}: {error}") from None
    except TypeError as error:
        raise DTypeError(f"{name}: {error}") from None
    except ValueError as error:
        raise ShapeError(f"{name}: {error}") from None


def _assembled(data: Any, dtype: DType, runtime: Runtime) -> Tensor:
    """Nested lists with members that must not be read, stacked on the device."""
    if isinstance(data, Tensor):
        return taken(data, dtype)
    if not _unread(data):
        return kernels.asarray(on_host(data, dtype), runtime=runtime)
    if isinstance(data, SCALARS):
        return kernels.full((), data, dtype, runtime=runtime)
    return prim.stack([_assembled(member, dtype, runtime) for member in data])


def _types_in(data: Any) -> set[DType]:
    if isinstance(data, Tensor):
        return {data.dtype}
    if isinstance(data, list | tuple) and _unread(data):
        return set().union(*map(_types_in, data))
    return {on_host(stand_in(data), None).dtype}


def taken(data: ArrayLike, dtype: DType | None = None, runtime: Runtime | None = None) -> Array:
    """`data` as an array. Python's floats are doubles, and what is on the host goes to `runtime`."""
    if isinstance(data, Tensor):
        return wrapped(data if dtype is None or dtype == data.dtype else Tensor.astype(castable(data, dtype), dtype))
    if not isinstance(data, _NUMBERS):
        return wrapped(kernels.asarray(data, dtype, runtime=runtime))
    if _unread(data):
        runtime = runtime or runtime_of(data)
        if dtype is None:
            dtype = default(as_dtype(np.result_type(*_types_in(data)), "asarray"), runtime)
        return wrapped(_assembled(data, dtype, runtime))
    array, runtime = on_host(data, dtype), get_runtime(runtime)
    return wrapped(kernels.asarray(array, default(array.dtype, runtime) if dtype is None else dtype, runtime=runtime))


def downloaded(x: Any) -> Any:
    """A tensor as NumPy's array, or as its scalar if it has no axes. Anything else is left as it is."""
    return x.numpy()[()] if isinstance(x, Tensor) else x


def uploaded(x: Any, runtime: Runtime | None = None) -> Any:
    """What one of NumPy's functions gave, in the device's default types. What is not numbers stays on the host."""
    if isinstance(x, tuple | list):
        return tuple(uploaded(each, runtime) for each in x)
    if not isinstance(x, (np.ndarray, *SCALARS)) or (found := np.asanyarray(x)).dtype.kind not in "biufc":
        return x
    return taken(found, default(as_dtype(found.dtype, "asarray"), get_runtime(runtime)), runtime)


def arrays(*operands: ArrayLike) -> list[Array]:
    """The operands as arrays, each of its own type. Those on the host join the others' device."""
    runtime = runtime_of(*operands)
    return [x if type(x) is Array else taken(x, None, runtime) for x in operands]


def common_type(*operands: Any) -> DType:
    """NumPy's promotion of arrays, dtypes and numbers, among which Python's own lend only their kind."""
    given = [x.dtype if isinstance(x, Tensor) else stand_in(x) if _is_variable(x) else x for x in operands]
    return default(np.result_type(*given), runtime_of(*operands))


def promoted(*operands: ArrayLike) -> list[Array]:
    """The operands as arrays of their `common_type`."""
    runtime = runtime_of(*operands)
    given = [x if isinstance(x, SCALARS) else taken(x, None, runtime) for x in operands]
    dtype = common_type(*given)
    return [taken(x, dtype, runtime) for x in given]


def stored(function: str, result: Tensor, out: Array | None) -> Array:
    """`result`, copied to `out` if there is one."""
    if out is None:
        return wrapped(result)
    if not isinstance(out, Tensor):
        raise DTypeError(f"{function}: out must be an array on the device, not {type(out).__name__}")
    if out.shape != result.shape:
        raise ShapeError(f"{function}: out has shape {out.shape}, but the result has {result.shape}")
    out[...] = result
    return out
