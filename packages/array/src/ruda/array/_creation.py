"""Making arrays: of data, as copies, and of one value."""

import functools
from typing import Any

import numpy as np

from ruda import kernels, prim
from ruda.array._array import Array, as_0d_array, is_scalar
from ruda.array._operands import (
    ArrayLike,
    Device,
    castable,
    check_casting,
    chosen_type,
    default,
    runtime_of,
    stand_in,
    taken,
    wrapped,
)
from ruda.core import DTypeError, Metadata, OptionError
from ruda.core.arguments import as_shape
from ruda.core.dtypes import SCALARS, DType
from ruda.core.metadata import is_dense, memory_order
from ruda.kernels import Runtime, Tensor, get_runtime
from ruda.kernels.storage import storage_of


def _letter(order: Any, choices: str, name: str) -> str:
    """The `order`, which by default is the first of `choices`."""
    letter = choices[0] if order is None else str(order).upper()
    if letter not in set(choices):
        raise OptionError(f"{name}: order must be one of {', '.join(map(repr, choices))}; got {order!r}")
    return letter


@functools.lru_cache(maxsize=4096)
def _axes(layout: Metadata, order: str | None, name: str) -> tuple[int, ...]:
    """The axes of a copy, from the slowest in memory to the fastest."""
    letter, forwards = _letter(order, "KCFA", name), tuple(range(layout.ndim))
    if letter == "K":
        return memory_order(layout)
    is_fortran = letter == "F" or (letter == "A" and is_dense(layout, forwards[::-1]) and not is_dense(layout))
    return forwards[::-1] if is_fortran else forwards


def _allocated(shape: tuple[int, ...], dtype: DType, axes: tuple[int, ...], runtime: Runtime) -> Array:
    out = wrapped(kernels.empty([shape[axis] for axis in axes], dtype, runtime=runtime))
    if axes != tuple(range(len(axes))):
        return wrapped(out.permute([axes.index(axis) for axis in range(len(axes))]))
    return as_0d_array(out)


def _has_order(x: Tensor, order: Any, name: str) -> bool:
    return order is None or _letter(order, "KCFA", name) in "KA" or is_dense(x.layout, _axes(x.layout, order, name))


def copied(x: Tensor, dtype: DType, order: Any, name: str) -> Array:
    """A cast and a change of order, in one launch. A scalar's copy is a scalar."""
    source, axes = castable(x, dtype), _axes(x.layout, order, name)
    if axes == _axes(x.layout, "K", name):
        out = wrapped(Tensor.astype(source, dtype))
        return out if is_scalar(x) else as_0d_array(out)
    out = _allocated(x.shape, dtype, axes, x.runtime)
    Tensor.__setitem__(out, ..., source)
    return out


def _converted(name: str, obj: ArrayLike, dtype: Any, order: Any, device: Device, copy: bool | None) -> Array:
    runtime = None if device is None else get_runtime(device)
    wanted = None if dtype is None else chosen_type(dtype, runtime or runtime_of(obj), name)
    x = wrapped(obj) if isinstance(obj, Tensor) else taken(obj, wanted, runtime)
    is_shared = isinstance(obj, Tensor) or storage_of(x).loan is not None
    is_as_asked = (wanted is None or wanted == x.dtype) and _has_order(x, order, name)
    moves = runtime is not None and runtime is not x.runtime
    if copy is False and (moves or not (is_shared and is_as_asked)):
        raise OptionError(f"{name}: copy is False, but another device, type or order needs a copy")
    if runtime is not None and moves:
        x, is_shared = wrapped(x.to(runtime)), False
    # A write to the array that is made of a scalar must not change that scalar.
    if not is_as_asked or (is_shared and (copy or (copy is None and is_scalar(obj)))):
        x = copied(x, x.dtype if wanted is None else wanted, order, name)
    return as_0d_array(x)


def asarray(
    obj: ArrayLike, /, dtype: Any = None, order: Any = None, *, device: Device = None, copy: bool | None = None
) -> Array:
    """An array with the values of `obj`, which shares a tensor's or another device array's memory if it can.

    The host's data is always copied. Lists that hold arrays are stacked on the device.
    """
    if type(obj) is Array and obj.shape and dtype is order is device is None and not copy:
        return obj
    return _converted("asarray", obj, dtype, order, device, copy)


asanyarray = asarray


def array(
    object: ArrayLike,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    device: Device = None,
) -> Array:
    """`asarray`, but a copy by default, and with at least `ndmin` axes."""
    x = _converted("array", object, dtype, order, device, copy)
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def ascontiguousarray(a: ArrayLike, dtype: Any = None) -> Array:
    """`a` without gaps, in row-major order, and with at least one axis. It is copied only if need be."""
    return array(a, dtype, copy=None, order="C", ndmin=1)


def asfortranarray(a: ArrayLike, dtype: Any = None) -> Array:
    """`a` without gaps, in column-major order, and with at least one axis. It is copied only if need be."""
    return array(a, dtype, copy=None, order="F", ndmin=1)


def copy(a: ArrayLike, order: Any = "K", subok: bool = False) -> Array:
    """A copy of `a`."""
    return _converted("copy", a, None, order, None, True)


def fromiter(iter: Any, dtype: Any, count: int = -1) -> Array:
    """A vector of the first `count` numbers that an iterable gives, or of all."""
    return taken(np.fromiter(iter, chosen_type(dtype, get_runtime(), "fromiter"), count))


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0) -> Array:
    """A vector of the elements in the host's `buffer`, from byte `offset` on. Unlike NumPy's, it is a copy."""
    return taken(np.frombuffer(buffer, dtype, count, offset))


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Array:
    """An array of anything with `__dlpack__`. It shares a tensor's or a CUDA array's memory, and copies the host's."""
    return as_0d_array(wrapped(kernels.from_dlpack(x, runtime=device, copy=copy)))


def _check_cast(source: DType, target: DType, casting: Any, name: str) -> None:
    check_casting(name, casting)
    if casting != "unsafe" and not np.can_cast(source, target, casting):
        raise DTypeError(f"{name}: {source} does not cast to {target} by the rule {casting!r}")


def astype(
    x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Device = None, order: Any = "K", casting: Any = "unsafe"
) -> Array:
    """`x` in another type. It is a copy, unless `copy` is False and nothing changes."""
    given = taken(x)
    moved = given if device is None else wrapped(given.to(device))
    wanted = chosen_type(dtype, moved.runtime, "astype")
    _check_cast(given.dtype, wanted, casting, "astype")
    if wanted == given.dtype and not (copy and moved is given) and _has_order(moved, order, "astype"):
        return moved
    return copied(moved, wanted, order, "astype")


def copyto(dst: Tensor, src: ArrayLike, casting: Any = "same_kind", where: ArrayLike = True) -> None:
    """Write `src`, broadcast, to `dst`: everywhere, or `where` a mask is true."""
    if not isinstance(dst, Tensor):
        raise DTypeError(f"copyto: dst must be an array on the device, not {type(dst).__name__}")
    target = wrapped(dst)
    source: Any = src if isinstance(src, SCALARS) else taken(src, None, dst.runtime)
    own = source.dtype if hasattr(source, "dtype") else np.result_type(dst.dtype, stand_in(source))
    _check_cast(own, dst.dtype, casting, "copyto")
    if where is not True:
        mask = taken(where, None, dst.runtime)
        _check_cast(mask.dtype, np.dtype(bool), "safe", "copyto: where")
        source = prim.where(mask, taken(source, dst.dtype, dst.runtime), target)
    target[...] = source


def _empty(name: str, shape: Any, dtype: Any, order: Any, device: Device) -> Array:
    sizes, runtime = as_shape(shape, name), get_runtime(device)
    axes = tuple(range(len(sizes)))[:: 1 if _letter(order, "CF", name) == "C" else -1]
    return _allocated(sizes, chosen_type(dtype, runtime, name), axes, runtime)


def _empty_like(name: str, a: ArrayLike, dtype: Any, order: Any, shape: Any, device: Device) -> Array:
    x = taken(a, None, None if device is None else get_runtime(device))
    runtime = x.runtime if device is None else get_runtime(device)
    sizes, axes = x.shape if shape is None else as_shape(shape, name), _axes(x.layout, order, name)
    if len(sizes) != x.ndim:
        axes = tuple(range(len(sizes)))[:: -1 if _letter(order, "KCFA", name) == "F" else 1]
    return _allocated(sizes, chosen_type(dtype, runtime, name, x.dtype), axes, runtime)


def _filled(out: Array, value: ArrayLike) -> Array:
    out[...] = value
    return out


def empty(shape: Any, dtype: Any = None, order: Any = "C", *, device: Device = None) -> Array:
    """An array whose values are not set."""
    return _empty("empty", shape, dtype, order, device)


def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Device = None) -> Array:
    """An array of zeros."""
    return _filled(_empty("zeros", shape, dtype, order, device), 0)


def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Device = None) -> Array:
    """An array of ones."""
    return _filled(_empty("ones", shape, dtype, order, device), 1)


def full(shape: Any, fill_value: ArrayLike, dtype: Any = None, order: Any = "C", *, device: Device = None) -> Array:
    """An array of `fill_value`, which is broadcast, and by default gives the type."""
    runtime = runtime_of(fill_value) if device is None else get_runtime(device)
    if not isinstance(fill_value, SCALARS):
        fill_value = asarray(fill_value, dtype, device=runtime)
    if dtype is None:
        dtype = default(np.asarray(stand_in(fill_value)).dtype, runtime)
    return _filled(_empty("full", shape, dtype, order, runtime), fill_value)


def empty_like(
    a: ArrayLike, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Device = None
) -> Array:
    """`empty` with the shape, type, order and device of `a`, unless others are given."""
    return _empty_like("empty_like", a, dtype, order, shape, device)


def zeros_like(
    a: ArrayLike, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Device = None
) -> Array:
    """`zeros` with the shape, type, order and device of `a`, unless others are given."""
    return _filled(_empty_like("zeros_like", a, dtype, order, shape, device), 0)


def ones_like(
    a: ArrayLike, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Device = None
) -> Array:
    """`ones` with the shape, type, order and device of `a`, unless others are given."""
    return _filled(_empty_like("ones_like", a, dtype, order, shape, device), 1)


def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Device = None,
) -> Array:
    """`full` with the shape, type, order and device of `a`, unless others are given."""
    runtime = runtime_of(a, fill_value) if device is None else device
    return _filled(_empty_like("full_like", a, dtype, order, shape, runtime), fill_value)
